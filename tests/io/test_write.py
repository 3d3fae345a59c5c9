"""Each format is read back with its own library, and compared with independently computed values and coordinates."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import xarray as xr
from support.fields import fit_quickly, make_temperature

import fieldcast as fc
from fieldcast.core.errors import FileError
from fieldcast.io.write import check_output
from fieldcast.io.writers import table

SUFFIXES = [".nc", ".zarr", ".tif", ".csv", ".csv.gz", ".parquet"]
PROVENANCE = {"source": "fieldcast 1.2", "fieldcast_model": "linear", "training_period": "2019-01-01 to 2020-01-01"}
TIMES = pd.to_datetime(["2020-01-01 06:00", "2020-01-01 12:00"])
ALBERS = {
    "grid_mapping_name": "albers_conical_equal_area",
    "standard_parallel": np.array([-26.2, -29.3]),
    "longitude_of_central_meridian": 153.24,
    "latitude_of_projection_origin": -27.7178,
    "false_easting": 0.0,
    "false_northing": 0.0,
}
ROTATED = {
    "grid_mapping_name": "rotated_latitude_longitude",
    "grid_north_pole_latitude": 39.25,
    "grid_north_pole_longitude": -162.0,
}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_forecast(times=TIMES, **axes):
    """Return a two-step t2m forecast whose values increase from -3."""
    shape = (2, *map(len, axes.values()))
    values = np.arange(np.prod(shape), dtype="float32").reshape(shape) - 3
    times = np.asarray(times)
    start = times[0] - (times[1] - times[0])
    leads = times - start if times.dtype.kind != "O" else pd.to_timedelta(times - start)
    coords = {"time": times, "lead_time": ("time", leads), "init_time": start, **axes}
    return xr.Dataset({"t2m": (("time", *axes), values, {"units": "degC"})}, coords, PROVENANCE)


def make_grid_forecast(**options):
    return make_forecast(**({"lat": [50.0, 51.0], "lon": [-1.0, 0.0, 1.0]} | options))


def make_station_forecast(*labels):
    positions = np.arange(len(labels)) - 1.5
    return make_forecast(station=list(labels)).assign_coords(lat=("station", positions), lon=("station", 2 * positions))


def make_projected_forecast(crs=None, units="km", y=(-1.0, 0.0, 1.0), x=(-2.0, 0.0, 2.0)):
    forecast = make_forecast(y=list(y), x=list(x))
    forecast["y"].attrs["units"] = forecast["x"].attrs["units"] = units
    return forecast.assign_coords(proj=((), 0, crs)) if crs else forecast


def make_curvilinear_forecast():
    skew = np.add.outer([50.0, 51.0], [0.0, 0.1, 0.3])
    return make_forecast(y=[0, 1], x=[0, 1, 2]).assign_coords(lat=(("y", "x"), skew), lon=(("y", "x"), skew - 45))


def add_quantiles_and_members(forecast):
    """Add quantiles 10 below and above t2m, and members 100 and 200 above it."""
    levels = xr.DataArray(np.float32([-10, 10]), {"quantile": [3 * 0.05, 0.975]})
    members = xr.DataArray(np.float32([100, 200]), dims="member")
    spread = {"t2m_quantile": levels + forecast["t2m"], "t2m_member": members + forecast["t2m"]}
    return forecast.assign({name: field.assign_attrs(units="degC") for name, field in spread.items()})


def check_and_write(forecast, name):
    check_output(name, like=forecast.isel(time=[0]))
    fc.write(forecast, name)
    return name


def sample_bands(tiff, x, y):
    return next(tiff.sample([(x, y)])).tolist()


def read_directory_contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("name", ["out.nc", "out.zarr", "OUT.NC4"])
def test_cf_formats_round_trip_and_declare_wgs84(name):
    forecast = fit_quickly(make_temperature(), "persistence").predict(make_temperature())
    before = forecast.copy(deep=True)
    with xr.open_dataset(check_and_write(forecast, name), decode_coords="all", decode_timedelta=True) as result:
        xr.testing.assert_equal(result.drop_vars("crs"), forecast)
        assert result.attrs == forecast.attrs
        assert result["t2m"].attrs["units"] == "K"
        assert pyproj.CRS.from_cf(result[result["t2m"].encoding["grid_mapping"]].attrs).to_epsg() == 4326
    xr.testing.assert_identical(forecast, before)


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
class TestCF:
    def test_stations_are_time_series(self, name):
        with xr.open_dataset(check_and_write(make_station_forecast("007", "Köln"), name)) as result:
            assert result.attrs["featureType"] == "timeSeries"
            assert result["station"].attrs["cf_role"] == "timeseries_id"
            assert result["lat"].attrs["units"] == "degrees_north"
            assert result["t2m"].sel(station="Köln").values.tolist() == [-2, 0]

    def test_stations_keep_the_columns_of_their_table(self, name):
        columns = {"site name": ("station", ["x", "y"]), "kind": ("station", pd.Categorical(["urban", "rural"]))}
        with xr.open_dataset(check_and_write(make_station_forecast("a", "b").assign_coords(columns), name)) as result:
            assert [result[key].values.tolist() for key in columns] == [["x", "y"], ["urban", "rural"]]

    @pytest.mark.parametrize("forecast", [make_grid_forecast(), make_station_forecast("a", "b")])
    def test_quantiles_and_members_keep_their_dimensions(self, name, forecast):
        forecast = add_quantiles_and_members(forecast).assign_coords(member=[0, 1])
        before = forecast.copy(deep=True)
        with xr.open_dataset(check_and_write(forecast, name), decode_timedelta=True) as result:
            xr.testing.assert_equal(result.drop_vars("crs"), forecast)
            assert result["t2m"].attrs["ancillary_variables"] == "t2m_quantile t2m_member"
            assert result["t2m_quantile"].attrs == {"units": "degC", "grid_mapping": "crs"}
            assert result["quantile"].attrs["units"] == "1"
            assert result["member"].attrs["standard_name"] == "realization"
        xr.testing.assert_identical(forecast, before)

    def test_non_standard_calendar_round_trips(self, name):
        times = xr.date_range("2001-02-29", periods=2, calendar="360_day")
        with xr.open_dataset(check_and_write(make_grid_forecast(times=times), name)) as result:
            assert str(result["time"].values[1]) == "2001-02-30 00:00:00"

    def test_crs_is_preserved_and_not_inferred(self, name):
        with xr.open_dataset(check_and_write(make_projected_forecast(ROTATED, "degrees"), name)) as result:
            assert result[result["t2m"].attrs["grid_mapping"]].attrs == ROTATED
        for forecast in (make_projected_forecast(), make_curvilinear_forecast()):
            with xr.open_dataset(check_and_write(forecast, name)) as result:
                assert "grid_mapping" not in result["t2m"].attrs

    def test_an_inputs_packing_is_not_reused(self, name):
        forecast = make_grid_forecast()
        forecast["t2m"].encoding = {"dtype": "int8", "scale_factor": 100.0}
        with xr.open_dataset(check_and_write(forecast, name)) as result:
            assert result["t2m"].values.ravel().tolist() == list(range(-3, 9))


@pytest.mark.parametrize("dims", [("time", "lat", "lon"), ("lon", "time", "lat")])
@pytest.mark.parametrize("flip", [{}, {"lat": [1, 0]}, {"lon": [2, 1, 0]}])
def test_geotiff_is_north_up(dims, flip):
    with rasterio.open(check_and_write(make_grid_forecast().isel(flip).transpose(*dims), "out.tif")) as tiff:
        assert tiff.crs.to_epsg() == 4326
        assert tiff.bounds == (-1.5, 49.5, 1.5, 51.5)
        assert tiff.read(1).tolist() == [[0, 1, 2], [-3, -2, -1]]


def test_geotiff_bands_have_descriptions_and_tags():
    forecast = make_grid_forecast()
    forecast["rain"] = forecast["t2m"].where(forecast["lon"] < 1).assign_attrs(units="mm")
    with rasterio.open(check_and_write(forecast, "out.tiff")) as tiff:
        assert tiff.descriptions == tuple(
            f"{name} 2020-01-01T{hour}:00:00" for name in ("t2m", "rain") for hour in ("06", "12")
        )
        assert tiff.units == ("degC", "degC", "mm", "mm")
        assert np.isnan(tiff.nodata)
        np.testing.assert_array_equal(sample_bands(tiff, 1, 51), [2, 8, np.nan, np.nan])
        assert tiff.tags().items() >= PROVENANCE.items()
        assert tiff.tags(2).items() >= {"lead_time": "12", "lead_time_units": "hours"}.items()
        assert tiff.tags(2)["init_time"] == "2020-01-01T00:00:00"
    assert list(Path().iterdir()) == [Path("out.tiff")]


def test_geotiff_has_one_band_per_quantile_and_member():
    with rasterio.open(check_and_write(add_quantiles_and_members(make_grid_forecast()), "out.tif")) as tiff:
        names = ["t2m", "t2m_q0.15", "t2m_q0.975", "t2m_m0", "t2m_m1"]
        assert tiff.descriptions[1::2] == tuple(f"{name} 2020-01-01T12:00:00" for name in names)
        assert sample_bands(tiff, 1, 51) == [2, 8, -8, -2, 12, 18, 102, 108, 202, 208]
        assert set(tiff.units) == {"degC"}
        assert tiff.tags(3).items() >= {"target": "t2m", "quantile": "0.15", "lead_time": "6"}.items()
        assert tiff.tags(10)["member"] == "1"
        assert not tiff.tags(1).keys() & {"quantile", "ancillary_variables"}


def test_geotiff_of_one_selected_step_still_names_its_time():
    fc.write(make_grid_forecast().isel(time=1), "out.tif")
    with rasterio.open("out.tif") as tiff:
        assert (tiff.descriptions, sample_bands(tiff, -1, 50)) == (("t2m 2020-01-01T12:00:00",), [3])


def test_geotiff_stacks_levels_in_any_calendar():
    times = xr.date_range("2001-02-29", periods=2, calendar="360_day")
    forecast = make_forecast(times, level=[850, 500], lat=[0.0, 1.0], lon=[0.0, 1.0])
    with rasterio.open(check_and_write(forecast, "out.tif")) as tiff:
        assert tiff.descriptions[2] == "t2m 2001-02-30T00:00:00 level=850"
        assert sample_bands(tiff, 0, 0) == [-3, 1, 5, 9]
        assert tiff.tags()["calendar"] == "360_day"


@pytest.mark.parametrize(
    ("longitudes", "west", "row"),
    [
        ([0, 90, 180, 270], -225, [-1, 0, -3, -2]),
        ([0, 90, 180, 270, 360], -225, [-1, 0, -3, -2]),
        ([45, 135, 225, 315], -180, [-1, 0, -3, -2]),
        ([250, 260, 270], -115, [-3, -2, -1]),
        ([0, 10, 340, 350], -25, [-1, 0, -3, -2]),
        ([170, 180, 190], 165, [-3, -2, -1]),
        ([-175, 165, 175], 160, [-2, -1, -3]),
    ],
)
def test_geotiff_wraps_longitudes(longitudes, west, row):
    with rasterio.open(check_and_write(make_grid_forecast(lon=longitudes), "out.tif")) as tiff:
        assert tiff.bounds.left == west
        assert tiff.read(1)[1].tolist() == row


@pytest.mark.parametrize("false_easting", [0.0, 500.0])
def test_geotiff_converts_kilometers_to_crs_units(false_easting):
    forecast = make_projected_forecast(
        ALBERS | {"false_easting": false_easting}, x=false_easting + np.array([-2, 0, 2])
    )
    with rasterio.open(check_and_write(forecast, "out.tif")) as tiff:
        assert tiff.res == (2000, 1000)
        center = pyproj.Transformer.from_crs(4326, tiff.crs, always_xy=True).transform(153.24, -27.7178)
        assert sample_bands(tiff, *center) == [1, 10]


def test_geotiff_converts_scan_angles_to_meters():
    crs = {"grid_mapping_name": "geostationary", "perspective_point_height": 3.6e7, "sweep_angle_axis": "x"}
    with rasterio.open(
        check_and_write(make_projected_forecast(crs, "rad", y=[0, 1e-4], x=[0, 1e-4]), "out.tif")
    ) as tiff:
        assert tiff.res == pytest.approx((3600, 3600))


def test_geotiff_preserves_epsg_code_and_infers_none():
    with rasterio.open(
        check_and_write(make_projected_forecast({"crs_wkt": pyproj.CRS(32633).to_wkt()}, "m"), "out.tif")
    ) as tiff:
        assert tiff.crs.to_epsg() == 32633
    with rasterio.open(check_and_write(make_projected_forecast(), "out.tif")) as tiff:
        assert tiff.crs is None
        assert sample_bands(tiff, 2, 1) == [5, 14]


def test_geotiff_preserves_image_orientation():
    image = make_forecast([5, 6], y=[0, 1], x=[0, 1]).drop_vars(["y", "x"])
    check_and_write(image, "out.tif")
    with pytest.warns(rasterio.errors.NotGeoreferencedWarning), rasterio.open("out.tif") as tiff:
        assert (tiff.descriptions[0], tiff.read(1).tolist()) == ("t2m 5", [[-3, -2], [-1, 0]])


def test_geotiff_removes_stale_overviews():
    Path("out.tif.ovr").touch()
    check_and_write(make_grid_forecast(), "out.tif")
    assert not Path("out.tif.ovr").exists()


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet"])
class TestTables:
    def write_and_read(self, forecast, name):
        return (pd.read_parquet if name.endswith("parquet") else pd.read_csv)(check_and_write(forecast, name))

    def test_grid_has_one_row_per_time_and_cell(self, name, monkeypatch):
        monkeypatch.setattr(table, "_BATCH_ROWS", 5)
        forecast = make_grid_forecast()
        forecast["t2m"][0, 0, 1] = np.nan
        result = self.write_and_read(forecast, name)
        notes = {"lead_time_units": "hours", "t2m_units": "degC", "crs": "EPSG:4326", **PROVENANCE}
        assert list(result) == ["time", "lead_time", "init_time", "lat", "lon", "t2m", *notes]
        assert result[list(notes)].drop_duplicates().to_dict("records") == [notes]
        np.testing.assert_array_equal(result["t2m"], [-3, np.nan, *range(-1, 9)])
        assert result.loc[8, ["lead_time", "lat", "lon"]].tolist() == [12, 50, 1]
        assert pd.Timestamp(result["time"][8]) == TIMES[1]
        assert pd.Timestamp(result["init_time"][8]) == pd.Timestamp("2020-01-01")

    def test_stations_preserve_labels_and_coordinates(self, name):
        result = self.write_and_read(make_station_forecast("Köln, Süd", 'The "Hill"'), name)
        assert result.loc[2, ["station", "lat", "lon", "t2m"]].tolist() == ["Köln, Süd", -1.5, -3, -1]
        assert result["station"][1] == 'The "Hill"'
        assert result.columns[0] == "time"

    @pytest.mark.parametrize(
        "forecast",
        [make_grid_forecast(), make_station_forecast("a", "b"), make_station_forecast("a").expand_dims(sample=2)],
    )
    def test_quantiles_and_members_are_columns(self, name, forecast):
        result = self.write_and_read(
            add_quantiles_and_members(forecast).transpose("sample", ..., missing_dims="ignore"), name
        )
        added = {"t2m_q0.15": -10, "t2m_q0.975": 10, "t2m_m0": 100, "t2m_m1": 200}
        assert list(result.filter(like="t2m")) == ["t2m", *added, "t2m_units"]
        assert result[list(added)].sub(result["t2m"], axis=0).drop_duplicates().to_dict("records") == [added]
        pd.testing.assert_frame_equal(result.drop(columns=list(added)), self.write_and_read(forecast, name))

    def test_quantile_columns_keep_units_and_avoid_name_collisions(self, name):
        forecast = add_quantiles_and_members(make_forecast()).drop_dims("member").rename(t2m="t2m_q0.15")
        result = self.write_and_read(forecast.assign_coords(quantile=np.float32([0.15, 0.9])), name)
        assert result.loc[0, ["t2m_q0.15", "t2m_q0.15_", "t2m_q0.9", "t2m_units"]].tolist() == [-3, -13, 7, "degC"]

    def test_numeric_and_cftime_times_are_written(self, name):
        result = self.write_and_read(make_forecast([7, 9]), name)
        assert result[["time", "lead_time", "init_time"]].values.tolist() == [[7, 2, 5], [9, 4, 5]]
        result = self.write_and_read(make_forecast(xr.date_range("2001-02-29", periods=2, calendar="360_day")), name)
        assert result.loc[1, ["time", "calendar"]].tolist() == ["2001-02-30 00:00:00", "360_day"]

    def test_projection_is_written(self, name):
        result = self.write_and_read(make_projected_forecast(ALBERS), name)
        assert json.loads(result["crs"][0])["standard_parallel"] == [-26.2, -29.3]
        assert set(result["x_units"]) == {"km"}

    def test_a_target_keeps_its_name_and_is_repeated_over_members(self, name):
        forecast = make_forecast().rename(t2m="source")
        forecast["spread"] = (("member", "time"), [[1.0, 2.0], [3.0, 4.0]])
        result = self.write_and_read(forecast, name)
        assert result[["member", "source", "spread"]].values.tolist() == [
            [0, -3, 1],
            [0, -2, 2],
            [1, -3, 3],
            [1, -2, 4],
        ]
        assert set(result["source_"]) == {"fieldcast 1.2"}


def test_formulas_are_escaped_in_csv_but_not_parquet():
    labels = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t1", "-12", "a=b"]
    forecast = make_station_forecast(*labels).rename(t2m="=t")
    forecast["=t"].attrs["units"] = "-2+3"
    with Path(check_and_write(forecast, "out.csv")).open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["station"] for row in rows[:8]] == [*(f"'{label}" for label in labels[:6]), "-12", "a=b"]
    assert (rows[0]["'=t"], rows[0]["lat"], rows[0]["'=t_units"]) == ("-3", "-1.5", "'-2+3")
    result = pd.read_parquet(check_and_write(forecast, "out.parquet"))
    assert result["station"][:8].tolist() == labels
    assert result.attrs.items() >= PROVENANCE.items()


def test_one_selected_value_is_one_row():
    fc.write(make_station_forecast("a", "b").isel(time=1, station=1), "out.csv")
    assert pd.read_csv("out.csv")[["station", "t2m"]].values.tolist() == [["b", 0]]


def test_non_ascii_csv_has_byte_order_mark():
    assert Path(check_and_write(make_station_forecast("Köln"), "out.csv")).read_bytes().startswith(b"\xef\xbb\xbf")


@pytest.mark.parametrize(
    ("forecast", "name", "cause", "remedy"),
    [
        (make_grid_forecast(), "out.txt", "no known format", ".nc, .zarr, .tif, .csv"),
        (make_station_forecast("a", "b"), "out.tif", "stations", ".nc, .zarr, .csv"),
        (make_forecast(), "out.tif", "is over time", ".nc"),
        (make_curvilinear_forecast(), "out.tif", "curvilinear", ".nc"),
        (make_grid_forecast(lon=[0, 1, 3]), "out.tif", "lon is uneven", ".nc"),
        (make_grid_forecast(lat=[50]), "out.tif", "lat has only one value", ".nc"),
        (make_forecast(distance=[5, 10], lat=[1, 2]), "out.tif", "not marked as its y and x", ".nc"),
        (make_projected_forecast(ROTATED, "degrees"), "out.tif", "rotated_latitude_longitude", ".nc"),
        (make_projected_forecast({"grid_mapping_name": "home-made"}), "out.tif", "CRS in proj", ".nc"),
        (make_projected_forecast(ALBERS, "furlong"), "out.tif", "furlong", ".nc"),
        (make_grid_forecast().rename(t2m="wind m/s"), "out.nc", "'wind m/s'", ".csv"),
        (make_grid_forecast().rename(t2m="wind m/s"), "out.zarr", "'wind m/s'", ".csv"),
        (make_grid_forecast().rename(t2m="% cover"), "out.nc", "'% cover'", ".zarr"),
        (make_grid_forecast().rename(t2m=".."), "out.zarr", "'..'", ".csv"),
        (make_grid_forecast().assign_attrs(notes={"a": 1}), "out.nc", "notes", ".zarr"),
    ],
)
def test_unsupported_output_fails_early_and_suggests_formats(forecast, name, cause, remedy):
    for attempt in (lambda: check_output(name, like=forecast.isel(time=[0])), lambda: fc.write(forecast, name)):
        with pytest.raises(FileError) as error:
            attempt()
        first, second = str(error.value).splitlines()
        assert cause in first
        assert second.startswith(f"End the name in {remedy}")
    assert not read_directory_contents()
    check_and_write(forecast, "out" + remedy.split(",")[0])


def test_missing_library_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rioxarray", None)
    with pytest.raises(FileError, match=r"(?s)extra `geotiff`.*pip install"):
        check_output("out.tif")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_full_disk_preserves_existing_output():
    for suffix in SUFFIXES:
        check_and_write(make_grid_forecast(), f"out{suffix}")
    large = make_grid_forecast(lat=np.arange(200) / 10, lon=np.arange(200) / 10)
    large["t2m"].values = np.random.default_rng(0).random(large["t2m"].shape, "float32")
    check_and_write(large, "large.nc")
    before = read_directory_contents()
    script = f"""
import resource, pytest, xarray, fieldcast
large, write = xarray.load_dataset("large.nc"), fieldcast.write
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
for suffix in {SUFFIXES}:
    with pytest.raises(fieldcast.FieldcastError, match="too large|full disk"):
        write(large, "out" + suffix)
"""
    subprocess.run([sys.executable, "-B", "-c", script], check=True)
    assert read_directory_contents() == before


def test_zarr_store_is_fully_replaced():
    check_and_write(make_grid_forecast(), "out.zarr")
    check_and_write(make_grid_forecast().rename(t2m="rain"), "out.zarr/")
    assert list(xr.open_zarr("out.zarr", consolidated=False)) == ["rain"]
    assert list(Path().iterdir()) == [Path("out.zarr")]


@pytest.mark.parametrize("failure", [OSError("busy"), KeyboardInterrupt()])
def test_zarr_store_is_restored_if_replacement_fails(monkeypatch, failure):
    check_and_write(make_grid_forecast(), "out.zarr")
    before, replace = read_directory_contents(), Path.replace

    def replace_or_fail(source, target):
        if source.name == Path(target).name == "out.zarr":
            raise failure
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises((FileError, KeyboardInterrupt)):
        fc.write(make_station_forecast("a"), "out.zarr")
    assert read_directory_contents() == before


def test_zarr_writer_does_not_replace_other_paths():
    Path("thesis.zarr").mkdir()
    Path("thesis.zarr/draft.txt").write_text("precious")
    Path("file.zarr").write_text("precious")
    before = read_directory_contents()
    for name in ("thesis.zarr", "file.zarr"):
        with pytest.raises(FileError, match="is not a Zarr store"):
            check_output(name)
        with pytest.raises(FileError, match="is not a Zarr store"):
            fc.write(make_grid_forecast(), name)
    assert read_directory_contents() == before


def test_geotiff_forecast_among_observations_is_rejected(tmp_path):
    data = make_temperature(30)
    fc.write(data, tmp_path / "observed.tif")
    fc.forecast(tmp_path / "*.tif", "persistence", holdout=0, output=tmp_path / "next.tif")
    with pytest.raises(fc.FieldcastError, match=r"next\.tif is a forecast"):
        fc.read(tmp_path)


@pytest.mark.parametrize("make_source", [str, lambda path: [path.parent], xr.load_dataset, fc.read])
def test_workflows_do_not_overwrite_inputs(tmp_path, make_source):
    data, path = make_temperature(), tmp_path / "data.nc"
    data.to_netcdf(path)
    model, before = fc.fit(data.isel(time=slice(100)), "persistence", calibration=False), path.read_bytes()
    for run_workflow in (
        lambda: fc.forecast(make_source(path), "persistence", output=path),
        lambda: fc.backtest(model, make_source(path), output=path),
        lambda: fc.compare(make_source(path), ["linear"], backtest=path),
    ):
        with pytest.raises(fc.FieldcastError, match="outside the inputs"):
            run_workflow()
    assert path.read_bytes() == before
