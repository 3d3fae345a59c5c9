"""Real grid files, compared with the reference library of each format."""

import zipfile

import av
import eccodes
import h5py
import numpy as np
import pytest
import rasterio
import xarray as xr

import fieldcast as fc

CF_FILE_PATTERNS = [
    "grids/A1B_north_america.nc",
    "grids/era5_daily_multivar_tunisia_libya.nc",
    "grids/era5_skt_hourly_dhaka/*",
    "grids/era5_t2m_monthly_south_brazil.nc",
    "grids/ncep_air_6h_namerica.zarr",
    "grids/nyc_taxi_pickups_201501.nc",
    "grids/ostia_monthly.nc",
    "grids/radar_bom_brisbane_20201031/*_0[01]????.*",
    "grids/radar_knmi_20100826.nc",
    "grids/sst_noaa_oi_pacific_monthly.nc",
    "formats/cal360_tasmax_hadgem2.nc",
    "formats/cds_uneven_steps_wind.nc",
    "formats/curvilinear_stageiv.nc",
    "formats/no_cf_time_tstorm.cdf",
    "formats/packed_int16_global_0_360.nc",
    "formats/packed_levels_uv.nc",
    "formats/packed_uint16_era5_hourly.nc",
    "formats/rotated_pole_cordex.nc",
    "formats/wrf_per_step/*",
]


@pytest.mark.parametrize("pattern", CF_FILE_PATTERNS)
def test_netcdf_and_zarr_match_xarray(real_data, pattern):
    files = [xr.load_dataset(path, decode_timedelta=False) for path in sorted(real_data.glob(pattern))]
    fields = [field for field in fc.read(real_data / pattern).data_vars.values() if "time" in field.dims]
    assert fields
    for field in fields:
        expected = [file[field.name].values.reshape(-1, *field.shape[1:]) for file in files]
        np.testing.assert_array_equal(field, np.concatenate(expected))


@pytest.mark.parametrize("name", ["grib_lambert", "grib_levels_members", "grib_step_only"])
def test_grib_matches_cfgrib(real_data, name):
    path = real_data / f"formats/{name}.grib"
    expected = xr.load_dataset(path, backend_kwargs={"indexpath": ""}, decode_timedelta=True)
    for field in fc.read(path).data_vars.values():
        np.testing.assert_array_equal(field.squeeze(), expected[field.name].transpose(..., *field.dims[1:]))


def test_lambert_grib_keeps_its_projection(real_data):
    result = fc.read(real_data / "formats/grib_lambert.grib")
    assert result["spatial_ref"].attrs["grid_mapping_name"] == "lambert_conformal_conic"
    np.testing.assert_allclose(np.diff(result["x"]), result["nlwrs"].attrs["GRIB_DxInMetres"], rtol=1e-3)


def test_lagged_ensemble_grib_keeps_latest_run(real_data):
    path = real_data / "formats/grib_number_time_step.grib"
    with pytest.raises(fc.FieldcastError, match="overlap='last'"):
        fc.read(path)
    messages = []
    with path.open("rb") as file:
        while message := eccodes.codes_grib_new_from_file(file):
            keys = [eccodes.codes_get(message, key) for key in ("dataDate", "validityDate", "number")]
            messages.append((*keys, eccodes.codes_get_values(message)))
    newest = {(valid, number): values for _, valid, number, values in sorted(messages, key=lambda entry: entry[0])}
    result = fc.read(path, overlap="last")["t2m"].load()
    for (valid, number), values in newest.items():
        np.testing.assert_allclose(result.sel(time=str(valid), number=number).values.ravel(), values, rtol=1e-6)


def test_copernicus_zip_matches_extracted_file(real_data, tmp_path):
    path = real_data / "formats/cds_zip_named_nc.nc"
    expected = xr.load_dataset(zipfile.ZipFile(path).extract("data_1.nc", tmp_path))
    result = fc.read(path, variables="t2m")
    np.testing.assert_array_equal(result["t2m"], expected["t2m"])
    np.testing.assert_array_equal(result["time"].dt.strftime("%Y%m%d").astype(int), expected["date"])


def test_modis_matches_rasterio(real_data):
    result = fc.read(directory := real_data / "formats/modis_dated_geotiffs").load()
    for step, path in enumerate(sorted(directory.iterdir())):
        with rasterio.open(path) as file:
            np.testing.assert_array_equal(result.isel(time=step).to_dataarray(), file.read(masked=True).filled(np.nan))
            np.testing.assert_allclose((result["x"][3], result["y"][2]), file.xy(2, 3))
        assert result["time"][step].dt.strftime("%Y%m%d").item() in path.name


def test_knmi_matches_h5py(real_data):
    result = fc.read(directory := real_data / "formats/knmi_hdf5_per_step")["accumulated_precipitation"]
    for step, path in enumerate(sorted(directory.iterdir())):
        with h5py.File(path) as file:
            raw = file["image1/image_data"][...]
        np.testing.assert_allclose(result[step], np.where(raw == 65535, np.nan, raw / 100), rtol=1e-6)
    corner = [[result["x"].values[0] - 500], [result["y"].values[0] + 500]]
    transformer = pytest.importorskip("pyproj").Proj(result["spatial_ref"].attrs["crs_wkt"])
    np.testing.assert_allclose(transformer(*corner, inverse=True), [[0], [55.974]], atol=1e-3)  # geo_product_corners


def test_video_matches_pyav(real_data):
    with av.open(path := real_data / "grids/video_carphone.mp4") as file:
        expected = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    np.testing.assert_array_equal(fc.read(path)["value"], expected.transpose(0, 3, 1, 2))


@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
def test_conflicting_cmip_files_require_overlap(real_data):
    directory = real_data / "formats/cmip5_split_files"
    with pytest.raises(fc.FieldcastError, match=r"(?s)2099-12-16.*overlap="):
        fc.read(directory)
    files = [xr.load_dataset(path)["tas"] for path in sorted(directory.iterdir())]
    expected = xr.concat(files, "time").drop_duplicates("time", keep="last")
    np.testing.assert_array_equal(fc.read(directory, overlap="last")["tas"], expected)


def test_global_proj4_attribute_sets_projection(real_data):
    data = fc.read(real_data / "grids/radar_knmi_20100826.nc")
    assert "stere" in data["spatial_ref"].attrs["crs_wkt"].lower()
