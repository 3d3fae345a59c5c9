"""NetCDF, Zarr and ZIP files in the layouts that providers use."""

import gc
import tempfile
import zipfile

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from support.fields import make_temperature

import fieldcast as fc
from fieldcast.io.grids import formats


def write_zip(path, **members):
    with zipfile.ZipFile(path, "w") as file:
        for name, data in members.items():
            file.writestr(f"{name}.nc", bytes(data.to_netcdf(engine="scipy")))
    return path


def write_step_files(directory, data, modify=lambda step, index: step, **keywords):
    for index in range(data.sizes["time"]):
        modify(data.isel(time=[index]), index).to_netcdf(directory / f"step{index}", **keywords)


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("scalar", [False, True])
def test_read_many_files_with_distinct_packing_and_epochs(tmp_path, file_format, calendar, scalar):
    data = make_temperature(12).assign_coords(time=xr.date_range("2020-02-28", periods=12, calendar=calendar))

    def pack_step(step, index):
        step["t2m"].encoding = {"dtype": "i2", "scale_factor": 1e-3 * (1 + index), "add_offset": 280, "_FillValue": -9}
        return step.squeeze("time") if scalar else step

    write_step_files(tmp_path, data, pack_step, format=file_format)
    expected = xr.concat([xr.load_dataset(tmp_path / f"step{index}") for index in range(12)], "time", data_vars="all")
    result = fc.read(tmp_path)
    assert result["t2m"].chunks[0] == (12,)
    xr.testing.assert_identical(result, expected)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda d: d.assign_coords(lat=d["lat"] + 1), "step7.* lat coordinates"),
        (lambda d: d.assign(t2m=d["t2m"].assign_attrs(units="degC")), "step7.* units"),
        (lambda d: d.assign_coords(time=d["time"] - np.timedelta64(1, "h")), "two different fields.*step6.*step7"),
    ],
)
def test_read_names_incompatible_file(tmp_path, modify, message):
    write_step_files(tmp_path, make_temperature(12), lambda step, index: modify(step) if index == 7 else step)
    with pytest.raises(fc.FieldcastError, match=message):
        fc.read(tmp_path)


@pytest.mark.parametrize("count", [3, 12])
def test_read_preserves_time_bounds(tmp_path, count):
    data = make_temperature(count)
    ends = data["time"].values
    data["period"] = (("time", "edge"), np.stack([ends - np.timedelta64(1, "h"), ends], 1))
    data["time"].attrs["bounds"] = "period"
    data["time"].encoding["units"] = "hours since 2000-01-01"
    write_step_files(tmp_path, data)
    for result in (fc.read(tmp_path), fc.read(data), fc.read(fc.read(tmp_path))):
        assert list(result.data_vars) == ["t2m"]
        np.testing.assert_array_equal(result["time_start"], ends - np.timedelta64(1, "h"))
        np.testing.assert_array_equal(result["time_end"], ends)


def test_extracted_zip_is_removed_with_last_reference(tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    data = make_temperature(3).rename(time="date").assign_coords(date=[20200101, 20200201, 20200301])
    data = data.assign_coords(expver=("date", ["0001", "0001", "0005"]))
    result = fc.read(write_zip(tmp_path / "download.nc", instant=data, accum=data.rename(t2m="tp")))
    np.testing.assert_array_equal(result["time"], pd.date_range("2020-01", periods=3, freq="MS"))
    last = result["tp"][-1]
    del result
    gc.collect()
    np.testing.assert_array_equal(last.values, data["t2m"][-1])
    del last
    gc.collect()
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize("name", ["../outside", "/outside", "a/../../outside", "..\\outside"])
def test_zip_rejects_path_traversal(tmp_path, name):
    with pytest.raises(fc.FieldcastError, match="outside the extraction directory"):
        fc.read(write_zip(tmp_path / "a.zip", **{name: make_temperature(3)}))


@pytest.mark.parametrize("limit", ["MAX_ARCHIVE_MEMBERS", "MAX_ARCHIVE_BYTES"])
def test_zip_enforces_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(formats, limit, 1)
    with pytest.raises(fc.FieldcastError, match="exceeds the limit"):
        fc.read(write_zip(tmp_path / "a.zip", a=make_temperature(3), b=make_temperature(3)))


def test_netcdf_rejects_oversized_header(tmp_path):
    with netCDF4.Dataset(tmp_path / "vast.nc", "w") as file:
        file.createDimension("time", 10**11)
        file.createVariable("time", "f8", ("time",), chunksizes=(10,))
    with pytest.raises(fc.FieldcastError, match="exceeds the limit"):
        fc.read(tmp_path)


def test_read_merges_final_and_preliminary_era5(tmp_path):
    data = make_temperature(6)
    final = data["time"] < data["time"][4]
    xr.concat([data.where(final), data.where(~final)], pd.Index([1, 5], name="expver")).to_netcdf(tmp_path / "a.nc")
    xr.testing.assert_identical(fc.read(tmp_path), data)


def test_read_decodes_wrf_output(tmp_path):
    lat = np.arange(6.0).reshape(1, 2, 3)
    for hour in range(10):
        cells = ("Time", "south_north", "west_east")
        variables = {
            "Times": ("Time", [f"2014-10-01_{hour:02}:00:00".encode()]),
            "T2": (cells, lat + hour),
            "U": (("Time", "bottom_top", "south_north", "west_east_stag"), np.ones((1, 2, 2, 4))),
        }
        xr.Dataset(variables, {"XLAT": (cells, lat), "XLONG": (cells, -lat)}).to_netcdf(tmp_path / f"wrfout_{hour}")
    result = fc.read(tmp_path)
    np.testing.assert_array_equal(result["time"], pd.date_range("2014-10-01", periods=10, freq="h"))
    np.testing.assert_array_equal(result["XLAT"], lat[0])
    np.testing.assert_array_equal(result["T2"][:, 0, 0], range(10))
    assert result["U"].shape == (10, 2, 2, 4)


@pytest.mark.parametrize(
    ("numbers", "attrs", "expected"),
    [
        ([0, 1, 14], {"units": "months since 1960-01-15"}, ["1960-01-15", "1960-02-15", "1961-03-15"]),
        ([0.5, 1.5], {"units": "months since 1960-01-01"}, ["1960-01-16 12", "1960-02-15 12"]),
        ([0.5, 1.5], {"units": "months since 1960-01-01", "calendar": "360"}, ["1960-01-16", "1960-02-16"]),
        ([0, 1], {"units": "years since 2000-7-1 00:00:00"}, ["2000-07-01", "2001-07-01"]),
        ([20200131.5, 20200201.5], {"units": "day as %Y%m%d.%f"}, ["2020-01-31 12", "2020-02-01 12"]),
        (["2020-01-31", "2020-02-01"], {}, ["2020-01-31", "2020-02-01"]),
    ],
)
def test_read_decodes_time_encodings(tmp_path, numbers, attrs, expected):
    make_temperature(len(numbers)).assign_coords(time=("time", numbers, attrs)).to_netcdf(tmp_path / "a.nc")
    result = fc.read(tmp_path).indexes["time"]
    assert [str(time)[: len(expected[0])] for time in result] == expected


def test_start_and_step_apply_only_to_numbered_steps():
    data, options = make_temperature(4), {"start": "1996-01-05", "step": "6h", "axes": "a,b"}
    numbered = data.rename(time="timestep").assign_coords(timestep=[0, 6, 12, 24])
    expected = pd.date_range("1996-01-05", periods=5, freq="6h")
    np.testing.assert_array_equal(fc.read(numbered, **options)["time"], expected[[0, 1, 2, 4]])
    np.testing.assert_array_equal(fc.read(data.drop_vars("time").rename(time="n"), **options)["time"], expected[:4])
    xr.testing.assert_identical(fc.read(data, **options), data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "2020-01-01"}, "both"),
        ({"start": "2020-01-15", "step": "1MS"}, "do not fall on"),
        ({"start": "soon", "step": "1h"}, "start="),
        ({"start": "2020-01-01", "step": "1m"}, "step="),
        ({"start": "2020-01-01", "step": "-1h"}, "step="),
        ({"axes": "time,y"}, "names 2 axes"),
    ],
)
def test_read_rejects_invalid_grid_options(options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fc.read(np.ones((3, 2, 2)), **options)


def test_read_infers_time_from_file_names(tmp_path):
    data = make_temperature(3)
    for hour in range(3):
        data.isel(time=hour, drop=True).to_netcdf(tmp_path / f"t2m_20200101T{hour:02}00.nc")
    xr.testing.assert_identical(fc.read(tmp_path), data)


def test_read_orders_and_concatenates_levels(tmp_path):
    data = xr.concat([make_temperature(3), make_temperature(3, seed=1)], pd.Index([500, 850], name="level"))
    expected = data.transpose("time", "level", "lat", "lon")
    xr.testing.assert_identical(fc.read(data.transpose("lat", "lon", "level", "time")), expected)
    for level in (500, 850):
        data.sel(level=level).to_netcdf(tmp_path / f"{level}.nc")
    xr.testing.assert_identical(fc.read(tmp_path), expected)


def test_read_finds_groups_and_nested_stores(tmp_path):
    data = make_temperature(6)
    data.isel(time=slice(3)).to_netcdf(tmp_path / "a.nc", group="Grid")
    data.isel(time=slice(3, 6)).to_zarr(tmp_path / "later/on/b", group="Grid", consolidated=False)
    for source in (tmp_path, tmp_path / "**/*"):
        xr.testing.assert_identical(fc.read(source), data)


@pytest.mark.parametrize("version", [2, 3])
def test_read_zarr_array_without_dimension_names(tmp_path, version):
    values = np.arange(24.0).reshape(2, 3, 4)
    zarr.save_array(tmp_path / "a.zarr", values, zarr_format=version)
    np.testing.assert_array_equal(fc.read(tmp_path, axes="y,x,time")["value"], values.transpose(2, 0, 1))


def test_read_warns_about_skipped_files(tmp_path, caplog):
    make_temperature(3).to_netcdf(tmp_path / "data")
    for name in ("README.md", "more.bin", "plot.png"):
        (tmp_path / name).write_text("GRIB is a format")
    fc.read(tmp_path)
    assert "more.bin, plot.png" in caplog.text
    assert "README" not in caplog.text


DAYS = pd.date_range("2020-01-01", periods=3)
RAIN = np.array([[1, 4], [2, np.nan], [3, 6]])
SITES = {
    "code": ("site", [b"Oslo", b"Bergen"], {"cf_role": "timeseries_id"}),
    "latitude": ("site", [59.9, 60.4]),
    "longitude": ("site", [10.7, 5.3]),
}
LAYOUTS = {
    "orthogonal": {"time": DAYS, "rain": (("site", "time"), RAIN.T)},
    "incomplete": {
        "time": (("site", "obs"), np.array([DAYS, [DAYS[0], DAYS[2], None]], "M8[ns]")),
        "rain": (("site", "obs"), [[1, 2, 3], [4, 6, np.nan]]),
    },
    "contiguous": {
        "count": ("site", [3, 2], {"sample_dimension": "obs"}),
        "time": ("obs", DAYS[[0, 1, 2, 0, 2]]),
        "rain": ("obs", [1, 2, 3, 4, 6]),
    },
    "indexed": {
        "which": ("obs", [1, 0, 0, 1, 0], {"instance_dimension": "site"}),
        "time": ("obs", DAYS[[0, 0, 1, 2, 2]]),
        "rain": ("obs", [4, 1, 2, 6, 3]),
    },
}


def assert_station_data(result):
    assert list(result.data_vars) == ["rain"]
    assert result["rain"].dims == ("time", "station")
    np.testing.assert_array_equal(result["time"], DAYS)
    np.testing.assert_array_equal(result["rain"].sel(station=["Oslo", "Bergen"]), RAIN)
    assert (result["lat"].sel(station="Oslo"), result["lon"].sel(station="Bergen")) == (59.9, 5.3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_normalizes_station_layouts(tmp_path, layout):
    xr.Dataset(SITES | LAYOUTS[layout], attrs={"featureType": "timeSeries"}).to_netcdf(tmp_path / "a.nc")
    result = fc.read(tmp_path)
    assert_station_data(result)
    xr.testing.assert_identical(fc.read(result), result)


@pytest.mark.parametrize(
    "splits",
    [
        [{"site": 0}, {"site": 1, "time": [0, 2]}],
        [{"time": [0]}, {"time": [1], "site": [0]}, {"time": [2], "site": [1, 0]}],
    ],
)
def test_read_combines_stations_across_files(tmp_path, splits):
    for index, split in enumerate(splits):
        xr.Dataset(SITES | LAYOUTS["orthogonal"]).isel(split).to_netcdf(tmp_path / f"{index}.nc")
    assert_station_data(fc.read(tmp_path))
