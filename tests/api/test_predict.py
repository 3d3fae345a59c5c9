"""`predict` aligns data to the model where that is exact, and otherwise raises an error that names the difference."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.fields import fit_quickly, make_temperature

import fieldcast as fc

DATA = make_temperature()


@pytest.fixture(scope="module")
def model():
    return fit_quickly(DATA, "linear")


def make_units_setter(units):
    return lambda d: d.assign(t2m=d["t2m"].assign_attrs(units=units))


EQUIVALENT_INPUTS = {
    "flipped": lambda d: d.isel(lat=slice(None, None, -1)),
    "0 to 360": lambda d: d.assign_coords(lon=d["lon"] % 360).sortby("lon"),
    "transposed": lambda d: d.transpose("lon", "time", "lat"),
    "renamed": lambda d: d.rename(lat="latitude", lon="longitude", time="valid_time"),
    "single precision": lambda d: d.assign_coords(lat=d["lat"].astype("float32"), lon=d["lon"].astype("float32")),
    "larger": lambda d: d.reindex(lat=[60, *d["lat"].values], fill_value=0),
    "one level": lambda d: d.expand_dims(level=[2]),
    "unit spelled out": make_units_setter("Kelvin"),
    "history alone": lambda d: d.isel(time=slice(-4, None)),
    "cftime": lambda d: d.convert_calendar("standard", use_cftime=True),
}
INCOMPATIBLE_INPUTS = {
    "in degC, but the model was fitted on K": make_units_setter("degC"),
    "time step is 3 hours, and the model's is 1 hour": lambda d: d.isel(time=slice(None, None, 3)),
    "time step is 30 minutes": lambda d: d.resample(time="30min").nearest(),
    "falls between the model's steps": lambda d: d.assign_coords(time=d["time"] + pd.Timedelta("30min")),
    "'noleap' calendar": lambda d: d.convert_calendar("noleap"),
    "lacks lat 55": lambda d: d.isel(lat=slice(1, None)),
    "lacks lon": lambda d: d.assign_coords(lon=d["lon"] + 0.05),
    "has the dimensions": lambda d: d.expand_dims(level=[1, 2]),
    "is over time, lon": lambda d: d.isel(lat=0),
    "no variable 't2m'": lambda d: d.rename(t2m="air"),
    "has 3 time steps, but the model forecasts from the last 4": lambda d: d.isel(time=slice(-3, None)),
    "no value in the 4 steps": lambda d: d.where(d["time"] < d["time"][-4]),
}


@pytest.mark.parametrize("case", EQUIVALENT_INPUTS)
def test_predict_aligns_equivalent_data(model, case):
    xr.testing.assert_allclose(model.predict(EQUIVALENT_INPUTS[case](DATA)), model.predict(DATA))


@pytest.mark.parametrize("message", INCOMPATIBLE_INPUTS)
def test_predict_rejects_incompatible_data(model, message):
    with pytest.raises(fc.FieldcastError, match=message):
        model.predict(INCOMPATIBLE_INPUTS[message](DATA))


def test_predict_aligns_reordered_stations():
    data = DATA.isel(lat=0, drop=True).rename(lon="station").assign_coords(station=list("edcba"))
    model = fit_quickly(data, "linear")
    xr.testing.assert_identical(model.predict(data.sortby("station")), model.predict(data))
    with pytest.raises(fc.FieldcastError, match=r"needs a grid(?s:.*)linear"):
        fit_quickly(data, "mslkstnet")


def test_predict_preserves_the_crs_and_coordinates_of_a_projected_grid(tmp_path):
    lat, lon = xr.broadcast(DATA["lat"], DATA["lon"])
    data = xr.Dataset(
        {"t2m": (("time", "y", "x"), DATA["t2m"].values, {"grid_mapping": "crs"})},
        {"time": DATA["time"], "lat": (("y", "x"), lat.values), "lon": (("y", "x"), lon.values)},
    ).assign(crs=((), 0, {"grid_mapping_name": "polar_stereographic"}))
    model = fit_quickly(data, "linear")
    fc.write(model.predict(data), tmp_path / "out.nc")
    written = xr.load_dataset(tmp_path / "out.nc")
    assert written[written["t2m"].attrs["grid_mapping"]].attrs["grid_mapping_name"] == "polar_stereographic"
    np.testing.assert_array_equal(written["lat"], lat)
    with pytest.raises(fc.FieldcastError, match="other lat coordinates"):
        model.predict(data.assign_coords(lat=data["lat"] + 1))


def test_known_inputs_must_cover_the_forecast():
    data = DATA.assign(sun=DATA["t2m"] * 2)
    with pytest.raises(fc.FieldcastError, match="sun is a known input, but has no value for 2020-01-07 06:00"):
        fit_quickly(data, "linear", target="t2m", known="sun").predict(data)
