import os
import subprocess
import sys

import eccodes
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.fields import fit_quickly, make_grid, make_temperature

import fieldcast as fc


def write_grib(path, fields):
    """`fields` holds (paramId, start, step in hours, value of the first cell)."""
    with path.open("wb") as file:
        for parameter, start, step, values in fields:
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib1")
            keys = {"paramId": parameter, "dataDate": int(f"{start:%Y%m%d}"), "dataTime": start.hour * 100}
            for key, value in (keys | {"step": step, "bitsPerValue": 16}).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, values + np.linspace(0, 1, eccodes.codes_get(message, "numberOfPoints")))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    return path


HOURS = pd.date_range("2020-01-01", periods=8, freq="h")


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC", "zarr2", "zarr3"])
@pytest.mark.parametrize("name", ["time", "valid_time", "Zeit"])
def test_read_is_lazy_for_any_time_name(tmp_path, file_format, name):
    data = make_temperature(30)
    stored, path = data.rename(time=name).transpose("lat", name, "lon"), tmp_path / "data [1]"
    if file_format.startswith("zarr"):
        stored.to_zarr(path, zarr_format=int(file_format[-1]), consolidated=False)
    else:
        stored.to_netcdf(path, format=file_format)
    result = fc.read(path)
    assert result["t2m"].chunks
    xr.testing.assert_identical(result, data)


def test_read_normalizes_copernicus_coordinates():
    data = make_temperature(30)
    download = data.rename(time="valid_time").assign_coords(number=0, expver=("valid_time", ["0001"] * 30))
    xr.testing.assert_identical(fc.read(download), data.assign_coords(number=0))


def test_read_combines_files_split_by_time_and_variable(tmp_path):
    data = make_temperature(30).assign(msl=lambda d: 400 * d["t2m"])
    for name, steps, scale in [("t2m", slice(14, 30), 0.002), ("t2m", slice(15), 0.001), ("msl", slice(30), 1)]:
        packing = {
            "dtype": "int16",
            "scale_factor": scale,
            "add_offset": data[name].mean().item(),
            "_FillValue": -32768,
        }
        data[[name]].isel(time=steps).to_netcdf(tmp_path / f"{name}{scale}.nc", encoding={name: packing})
    for source in (tmp_path, tmp_path / "*.nc", sorted(tmp_path.iterdir())):
        xr.testing.assert_allclose(fc.read(source), data, rtol=1e-5)
    fc.write(fit_quickly(source, "persistence", target="t2m").predict(source), tmp_path / "next.nc")
    assert "scale_factor" not in xr.load_dataset(tmp_path / "next.nc")["t2m"].encoding
    with pytest.raises(fc.FieldcastError, match=r"next\.nc is a forecast"):
        fc.read(tmp_path)


def test_read_concatenates_single_step_files(tmp_path):
    data = make_temperature(5)
    for step in range(5):
        data.isel(time=step).rename(time="valid_time").reset_coords().to_netcdf(tmp_path / f"{9 - step}.nc")
    xr.testing.assert_identical(fc.read(tmp_path), data)


def test_read_sorts_and_deduplicates_steps():
    data = make_temperature(6)
    xr.testing.assert_identical(fc.read(data.isel(time=[3, 1, 0, 1, 5, 4, 2])), data)


def test_conflict_error_names_time_and_files(tmp_path):
    data = make_temperature(30)
    data.isel(time=slice(15)).to_netcdf(tmp_path / "a.nc")
    (data + 0.5).isel(time=slice(14, 30)).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(fc.FieldcastError, match=r"2020-01-01 14:00, in .*a\.nc and .*b\.nc"):
        fc.read(tmp_path)
    for keep, shifted in (("first", 15), ("last", 14)):
        expected = data["t2m"].values + 0.5 * (np.arange(30) >= shifted)[:, None, None]
        np.testing.assert_allclose(fc.read(tmp_path, overlap=keep)["t2m"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda d: d.assign_coords(lat=d["lat"] + 1), "lat coordinates"),
        (lambda d: d.isel(lon=slice(2)), "dimensions"),
        (lambda d: d.assign(t2m=d["t2m"].assign_attrs(units="degC")), "units, K and degC"),
        (lambda d: d.convert_calendar("noleap"), "calendars"),
    ],
)
def test_read_rejects_incompatible_parts(modify, message):
    data = make_temperature(30)
    with pytest.raises(fc.FieldcastError, match=message):
        fc.read([data.isel(time=slice(15)), modify(data.isel(time=slice(15, 30)))])


def test_grib_keeps_variables_with_other_time_axes_and_leaves_no_index(tmp_path):
    states = [(167, time, 0, 280 + hour) for hour, time in enumerate(HOURS)]
    amounts = [(228, HOURS[hour // 3 * 3] - pd.Timedelta("1h"), hour % 3 + 1, hour) for hour in range(8)]
    result = fc.read(write_grib(tmp_path / "era5.grib", states + amounts))
    np.testing.assert_array_equal(result["time"], HOURS)
    np.testing.assert_allclose(result["t2m"][:, 0, 0], 280 + np.arange(8))
    np.testing.assert_allclose(result["tp"][:, 0, 0], np.arange(8))
    assert len(list(tmp_path.iterdir())) == 1


def test_predict_scans_grib_once_and_decodes_last_chunk(tmp_path, monkeypatch):
    times = pd.date_range("2020-01-01", periods=200, freq="h")
    path = write_grib(tmp_path / "long.grib", [(167, time, 0, 280 + time.hour) for time in times])
    os.utime(path, (0, 0))
    model, opened, original = fit_quickly(path, "persistence"), [], eccodes.codes_grib_new_from_file
    monkeypatch.setattr(eccodes, "codes_grib_new_from_file", lambda file: opened.append(1) or original(file))
    np.testing.assert_allclose(model.predict(path)["t2m"][:, 0, 0], 280 + times[-1].hour)
    assert len(times) <= len(opened) < 1.5 * len(times)


def test_read_grib_with_future_modification_time(tmp_path, caplog):
    path = write_grib(tmp_path / "run.grib", [(167, time, 0, 280) for time in HOURS])
    os.utime(path, (2**32, 2**32))
    np.testing.assert_array_equal(fc.read(path)["time"], HOURS)
    assert not caplog.text


def test_read_grib_series_along_step(tmp_path):
    path = write_grib(tmp_path / "run.grib", [(167, HOURS[0], step, 280) for step in range(8)])
    np.testing.assert_array_equal(fc.read(path)["time"], HOURS)


def test_overlapping_grib_runs_require_overlap(tmp_path):
    path = write_grib(tmp_path / "runs.grib", [(167, time, step, 280 + step) for time in HOURS[:2] for step in (0, 1)])
    with pytest.raises(fc.FieldcastError, match="overlap"):
        fc.read(path)
    np.testing.assert_allclose(fc.read(path, overlap="last")["t2m"][:, 0, 0], [280, 280, 281])


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA", "grib"])
@pytest.mark.parametrize("retained_fraction", [0, 0.5, 0.97])
def test_read_rejects_truncated_files(tmp_path, file_format, retained_fraction):
    path = tmp_path / "data"
    if file_format == "grib":
        write_grib(path, [(167, time, 0, 280) for time in HOURS[:7]])
    else:
        make_temperature().to_netcdf(path, format=file_format, engine="netcdf4")
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(fc.FieldcastError, match=r"Cannot read .*data"):
        fc.read(path)


def test_fit_reports_corrupt_chunk(tmp_path):
    make_temperature().to_zarr(tmp_path / "data.zarr", zarr_format=2)
    (tmp_path / "data.zarr/t2m/0.0.0").write_bytes(b"not a chunk")
    with pytest.raises(fc.FieldcastError, match="Cannot read the values of t2m"):
        fc.fit(tmp_path / "data.zarr", "linear")


def test_predict_accepts_numpy_array():
    values = make_temperature(30)["t2m"].values
    forecast = fit_quickly(values, "persistence").predict(values)
    np.testing.assert_array_equal(forecast["time"], [30, 31, 32])
    np.testing.assert_array_equal(forecast["value"][2], values[-1])


def test_unwritten_cells_are_missing():
    values = np.ones((20, 2, 2))
    values[:, 0, 0] = 9.969209968386869e36
    assert fc.inspect(make_grid(values))["variables"]["t2m"]["missing"] == 0.25


@pytest.mark.parametrize("files", [1, 10])
def test_unwritten_packed_and_out_of_range_cells_are_missing(tmp_path, files):
    for index in range(files):
        with netCDF4.Dataset(tmp_path / f"{index}.nc", "w") as file:
            for name, size in {"time": 4, "y": 2, "x": 2}.items():
                file.createDimension(name, size)
            time = file.createVariable("time", "i4", ("time",))
            time[:], time.units = 4 * index + np.arange(4), "days since 2020-01-01"
            packed, unpacked, ranged = (
                file.createVariable(name, kind, ("time", "y", "x"))
                for name, kind in zip("abc", ("i2", "i2", "f4"), strict=True)
            )
            packed.scale_factor, packed.add_offset, ranged.valid_range = 0.01, 280.0, [0.0, 400.0]
            packed[[0, 2, 3]], unpacked[[0, 2, 3]], ranged[[0, 2, 3]], ranged[1] = 280, 280, 280, -999
    for result in fc.inspect(tmp_path)["variables"].values():
        assert (result["missing"], result["min"]) == (0.25, 280)


def test_a_file_with_strings_can_be_read_while_it_is_open(tmp_path):
    """Run in a subprocess, because a regression crashes the interpreter."""
    make_temperature(30).assign_coords(expver=("time", ["0001"] * 30)).to_netcdf(tmp_path / "era5.nc")
    code = "import gc, netCDF4, fieldcast as fc; handle = netCDF4.Dataset('era5.nc')\n"
    code += "for _ in range(5): print((fc.read('era5.nc')['t2m'].values == handle['t2m'][:]).all()); gc.collect()"
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.split() == ["True"] * 5
