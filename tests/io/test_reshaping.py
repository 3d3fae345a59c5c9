"""Selecting, cropping, resampling and de-accumulating, and variables that differ in grid or time."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from support.fields import fit_quickly, generate_red_noise, make_grid, make_record, make_temperature

import fieldcast as fc

ONES = np.ones((1, 2, 2))


def make_level_data():
    layers = [make_temperature(seed=level) + level / 10 for level in (850, 500)]
    return xr.concat(layers, pd.Index([850, 500], name="isobaricInhPa")).transpose("time", ...)


@pytest.mark.parametrize("select", [{"level": 500}, "level=500", ["isobaricInhPa=500.0"]])
def test_select_accepts_mapping_string_and_list(select):
    xr.testing.assert_equal(fc.read(make_level_data(), select=select), make_level_data().sel(isobaricInhPa=500))


def test_select_among_parts_of_one_level_each():
    parts = [make_level_data().sel(isobaricInhPa=level) for level in (850, 500)]
    xr.testing.assert_equal(fc.read(parts, select="level=500"), parts[1])


def test_select_several_among_parts_of_one_level_each():
    parts = [make_temperature(seed=level).assign_coords(level=level) for level in (850, 700, 500)]
    xr.testing.assert_equal(fc.read(parts, select="level=500,850").sel(level=850), parts[0])
    with pytest.raises(fc.FieldcastError, match="Choose from: 850, 700, 500"):
        fc.read(parts, select="level=500,300")


@pytest.mark.parametrize(("dim", "alias"), [("ens", "member"), ("isobaricInPa", "level"), ("soil_level", "level")])
def test_layer_aliases_apply_to_combining_and_selection(dim, alias):
    parts = [make_temperature(seed=label).assign_coords({dim: label}) for label in (1, 2)]
    combined = fc.read(parts)
    assert combined["t2m"].dims == ("time", dim, "lat", "lon")
    xr.testing.assert_equal(fc.read(combined, select={alias: 2}), parts[1])


def test_height_with_width_is_spatial():
    data = fc.read(np.ones((5, 4, 6, 3)), axes="time,height,width,channel")
    assert data["value"].dims == ("time", "channel", "height", "width")
    assert make_record(data).geometry.shape == (4, 6)


def test_saved_model_reuses_read_options(tmp_path):
    read_options = {"select": "level=850", "resample": "2h", "box": "-0.15,54.8,0.05,55"}
    fit_quickly(make_level_data(), "linear", period="/2020-01-05", **read_options).save(tmp_path / "model")
    model = fc.load(tmp_path / "model")
    forecast = model.predict(make_level_data())
    assert forecast["t2m"].shape == (3, 3, 3)
    assert forecast["time"][0] == np.datetime64("2020-01-07T06:00")
    xr.testing.assert_identical(model.predict(fc.read(make_level_data(), **read_options)), forecast)


def test_predict_rejects_different_level():
    model = fit_quickly(make_level_data().sel(isobaricInhPa=850), "linear")
    with pytest.raises(fc.FieldcastError, match="is at isobaricInhPa 500, not 850"):
        model.predict(make_level_data().sel(isobaricInhPa=500))


@pytest.mark.parametrize(
    ("lons", "box", "expected"),
    [
        (np.arange(0, 360, 10), (-20, -90, 10, 90), [-20, -10, 0, 10]),
        (np.arange(0, 360, 10), (-40, -90, -20, 90), [320, 330, 340]),
        (np.arange(-180, 180, 10), (170, -90, -170, 90), [170, 180, 190]),
        (np.arange(-180, 180, 10), (-180, -90, 180, 90), np.arange(-180, 180, 10)),
    ],
)
def test_box_supports_both_longitude_conventions(lons, box, expected):
    data = make_grid(np.broadcast_to(lons % 360, (2, 2, 36))).assign_coords(lon=lons)
    cropped = fc.read(data, box=box)
    np.testing.assert_array_equal(cropped["lon"], expected)
    np.testing.assert_array_equal(cropped["t2m"][0, 0], np.array(expected) % 360)


def test_box_crops_stations_and_curvilinear_grid():
    coords = {"lat": ("station", [10, 20, 30]), "lon": ("station", [0, 5, 50]), "station": list("abc")}
    stations = xr.Dataset({"v": (("time", "station"), np.ones((3, 3)))}, coords)
    assert list(fc.read(stations, box=(-1, 15, 60, 40))["station"]) == ["b", "c"]
    y, x = np.mgrid[:5, :5]
    curved = xr.Dataset(
        {"v": (("time", "y", "x"), np.ones((3, 5, 5)))}, {"lat": (("y", "x"), y + 0.1 * x), "lon": (("y", "x"), x)}
    )
    assert fc.read(curved, box=(1, 2, 3, 3.5))["v"].shape == (3, 2, 3)


@pytest.mark.parametrize(("period", "steps"), [("2020-01-02", 24), ("2020-01-06/", 30), (("2020", "2020-01-01T05"), 6)])
def test_period_selects_inclusive_range(period, steps):
    assert fc.read(make_temperature(), period=period).sizes["time"] == steps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"box": (100, 0, 110, 5)}, "contains none of the data"),
        ({"period": "2031"}, "contains no time step"),
        ({"period": "01/02/2020"}, "not allowed"),
        ({"resample": "often"}, "not a time step"),
        ({"resample": "10min"}, "don't fit"),
        ({"select": "level=1"}, "no dimension"),
        ({"deaccumulate": "t2m"}, "not a running total"),
        ({"resampel": "1D"}, "Did you mean 'resample'"),
    ],
)
def test_read_rejects_invalid_options(options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fc.read(make_temperature(), **options)


@given(
    st.sampled_from([("h", "6h"), ("h", "1D"), ("D", "1MS"), ("MS", "1YS")]),
    st.sampled_from(["sum", "mean", "maximum", "minimum"]),
    st.sampled_from(["standard", "360_day"]),
)
def test_resampling_agrees_with_xarray(steps, method, calendar):
    times = xr.date_range("2020-01-01", periods=100, freq=steps[0], calendar=calendar)
    data = make_grid(generate_red_noise(100), times, cell_methods=f"area: mean time: {method}")
    result = fc.read(data, resample=steps[1])["t2m"]
    expected = getattr(data.resample(time=steps[1]), method[:4].rstrip("i"))()["t2m"][:-1]
    weighted = method == "mean" and steps[0] == "MS" and calendar == "standard"  # months count by their length
    xr.testing.assert_allclose(result.compute(), expected, atol=0.05 if weighted else 1e-5)


def test_resample_gap_invalidates_sum_but_not_mean():
    data = make_grid(np.ones((72, 2, 2))).assign(rain=lambda d: d["t2m"].assign_attrs(units="mm")).drop_isel(time=30)
    daily = fc.read(data, resample="1D")
    np.testing.assert_array_equal(daily["rain"][:, 0, 0], [24, np.nan, 24])
    np.testing.assert_array_equal(daily["t2m"][:, 0, 0], [1, 1, 1])


@pytest.mark.parametrize("stated_by", ["bounds", "grib"])
def test_resample_assigns_end_labeled_amount_to_previous_day(stated_by):
    ends = pd.date_range("2020-01-01 06:00", periods=8, freq="6h")
    data = make_grid(np.arange(8)[:, None, None] * ONES, ends, "tp", units="m")
    if stated_by == "grib":
        data["tp"].attrs["GRIB_stepType"] = "accum"
    else:
        data["bounds"] = ("time", "two"), np.stack([ends - pd.Timedelta("6h"), ends], axis=1)
        data["time"].attrs["bounds"] = "bounds"
    np.testing.assert_array_equal(fc.read(data, resample="1D")["tp"][:, 0, 0], [6, 22])


def make_running_total():
    """Return hourly amounts and their ERA5-Land style totals, which reset after each midnight."""
    hourly = np.random.default_rng(0).exponential(size=(5, 24, 2, 2))
    hourly[1] *= 0.001  # so the first hour of the third day exceeds the total before it
    times = pd.date_range("2020-01-01 01:00", periods=120, freq="h")
    return hourly, make_grid(hourly.cumsum(axis=1).reshape(120, 2, 2), times, "tp", units="m")


def test_deaccumulate_recovers_amounts_and_is_idempotent():
    hourly, data = make_running_total()
    deaccumulated = fc.read(data.drop_isel(time=5), deaccumulate="tp")
    expected = np.delete(hourly.reshape(120, 2, 2), 5, axis=0)
    expected[5] = np.nan
    np.testing.assert_allclose(deaccumulated["tp"], expected, atol=1e-5)
    xr.testing.assert_identical(fc.read(deaccumulated, deaccumulate="tp"), deaccumulated)


def test_deaccumulate_total_without_restarts():
    result = fc.read(make_grid(np.arange(30)[:, None, None] ** 2 * ONES, name="RAINNC"), deaccumulate="RAINNC")
    np.testing.assert_array_equal(result["RAINNC"][:, 0, 0], [np.nan, *range(1, 59, 2)])


def test_resample_deaccumulates_running_total(caplog):
    hourly, data = make_running_total()
    np.testing.assert_allclose(fc.read(data, resample="1D")["tp"], hourly.sum(axis=1), rtol=1e-4)
    assert "running total" in caplog.text


def make_era5_download(step, spacing, start="2020-01-01", periods=60):
    """Return amounts in the Copernicus layout: ERA5-Land if `spacing` is 0.1 degrees, and otherwise ERA5."""
    times = pd.date_range(start, periods=periods, freq=step)
    attrs = {"units": "m", "GRIB_stepType": "accum", "GRIB_iDirectionIncrementInDegrees": spacing}
    data = make_grid(np.random.default_rng(0).exponential(size=(periods, 2, 2)), times, "tp", **attrs)
    return data.assign_coords(expver=("time", ["0001"] * periods))


@pytest.mark.parametrize("files", [0, 10])
def test_era5_land_midnight_total_belongs_to_previous_day(files, tmp_path):
    source = data = make_era5_download("D", 0.1)
    for index in range(files):
        data.isel(time=slice(6 * index, 6 * index + 6)).to_netcdf((source := tmp_path) / f"{index}.nc")
    np.testing.assert_allclose(fc.read(source, resample="1MS")["tp"], [data["tp"][1:32].sum("time")], rtol=1e-6)
    daily = fc.read(source, resample="1D")
    np.testing.assert_array_equal(daily["time"], data["time"] - np.timedelta64(1, "D"))
    xr.testing.assert_identical(fc.read(daily, resample="1D"), daily)


@pytest.mark.parametrize(("spacing", "total"), [(0.1, 6), (0.25, 21)])
def test_era5_land_total_is_detected_from_single_event(spacing, total):
    data = make_era5_download("h", spacing, start="2020-01-01", periods=73)
    data["tp"][:] = 0
    data["tp"][43:49] = np.arange(1, 7)[:, None, None]
    np.testing.assert_allclose(fc.read(data, resample="1D")["tp"][:, 0, 0], [0, total, 0])


def test_era5_land_grib_is_detected_by_mars_class(tmp_path):
    import eccodes

    with (tmp_path / "land.grib").open("wb") as file:
        for day in (1, 2, 3):
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib1")
            keys = {"paramId": 228, "marsClass": "l5", "dataDate": 20200100 + day, "dataTime": 0}
            for key, value in (keys | {"stepType": "accum", "endStep": 24}).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    assert fc.read(tmp_path / "land.grib")["time"].dt.day.values.tolist() == [2, 3, 4]
    assert fc.read(tmp_path / "land.grib", resample="1D")["time"].dt.day.values.tolist() == [1, 2, 3]


def test_third_party_daily_sums_are_not_shifted():
    data = make_era5_download("D", 0.1).drop_vars("expver")
    np.testing.assert_allclose(fc.read(data, resample="1MS")["tp"][0], data["tp"][:31].sum("time"), rtol=1e-6)


@pytest.mark.parametrize(
    "data",
    [make_era5_download("6h", 0.25), make_era5_download("D", 0.25), make_era5_download("D", 0.1, "2020-01-01 12:00")],
)
def test_resample_rejects_subsampled_accumulations(data):
    with pytest.raises(fc.FieldcastError, match="their sum is not a total"):
        fc.read(data, resample="1W")
    assert fc.read(data, resample="1W", amounts="tp")["tp"].notnull().all()


@pytest.mark.parametrize(("hours", "spacing"), [(1, 0.25), (3, 0.5)])
def test_resample_sums_complete_era5_accumulations(hours, spacing):
    data = make_era5_download(f"{hours}h", spacing)
    expected = data["tp"][1 : 1 + 24 // hours].sum("time")
    np.testing.assert_allclose(fc.read(data, resample="1D")["tp"][0], expected, rtol=1e-6)


def test_uneven_steps_can_be_resampled():
    times = pd.to_datetime([f"2020-01-{day} {hour}:00" for day in range(10, 20) for hour in (0, 6, 12, 18, 23)])
    data = make_grid(times.day.to_numpy()[:, None, None] * ONES, times)
    np.testing.assert_allclose(fc.read(data, resample="1D")["t2m"][:, 0, 0], range(10, 20))


def test_directions_are_circular():
    angles = 5 * generate_red_noise(400)
    data = make_grid(angles % 360, name="wd", units="degrees", long_name="wind direction")
    daily = fc.read(data, resample="1D")["wd"]
    assert (np.minimum(daily, 360 - daily) < 20).all()
    model = fit_quickly(data.isel(time=slice(300)), "linear")
    forecast = model.predict(data)["wd"]
    assert (np.minimum(forecast, 360 - forecast) < 30).all()
    assert forecast.min() >= 0
    scores = fc.evaluate(model, data).loc[("wd", "persistence", 1)]
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean(np.diff(angles[299:398], axis=0) ** 2)), 1e-3)


@pytest.mark.parametrize("kind", ["coarser", "global", "curvilinear"])
def test_a_covariate_on_another_grid_is_interpolated(kind):
    data = make_temperature(40)
    lat = xr.DataArray(np.arange(54.2, 55.6, 0.3), dims="lat")
    lon = xr.DataArray(np.arange(0, 360, 0.5) if kind == "global" else np.arange(-1, 1, 0.4), dims="lon")
    plane = (xr.DataArray(np.arange(40), {"time": data["time"]}) + lat + (lon + 180) % 360).assign_coords(
        lat=lat, lon=lon
    )
    if kind == "curvilinear":
        y, x = (array.values for array in xr.broadcast(lat, lon))
        plane = xr.DataArray(
            plane.values, {"time": data["time"], "lat": (("y", "x"), y), "lon": (("y", "x"), x)}, ("time", "y", "x")
        )
    combined = fc.read([data, plane.rename("plane")])
    np.testing.assert_array_equal(combined["plane"], plane)
    result = make_record(combined, target="t2m", covariates="plane").read(np.array([7]))[0, 1].reshape(4, 5)
    np.testing.assert_allclose(result, 187 + data["lat"] + data["lon"], atol=0.15 if kind == "curvilinear" else 1e-4)
    model = fit_quickly([plane.rename("plane"), data], "linear", target="t2m", covariates="plane")
    assert model.predict(combined)["t2m"].dims == ("time", "lat", "lon")


def test_fit_rejects_covariate_not_covering_target():
    data = make_temperature(40)
    far = data.rename(t2m="far").assign_coords(lat=data["lat"] - 30)
    with pytest.raises(fc.FieldcastError, match="does not cover 20 of the target's locations"):
        fit_quickly([data, far], "linear", target="t2m", covariates="far")


def test_monthly_index_is_aligned_by_month():
    index = xr.DataArray(
        generate_red_noise(300, (), 0), {"time": pd.date_range("1990-01-01", periods=300, freq="MS")}, name="nino"
    )
    data = make_grid(index.values[48:248, None, None] * ONES, index.indexes["time"][50:250] + pd.Timedelta("14D"))
    model = fit_quickly([data, index], "linear", target="t2m", covariates="nino", horizon=2, climatology=False)
    forecast = model.predict([data, index])["t2m"]
    assert forecast["time"][0] == np.datetime64("2010-11-15")
    np.testing.assert_allclose(forecast[:, 0, 0], index[248:250], atol=0.05)


@pytest.mark.parametrize("steps", [(1, 2), (2, 1)])
def test_read_rejects_variables_with_different_steps(steps):
    first, second = (make_temperature().isel(time=slice(None, None, step)) for step in steps)
    with pytest.raises(fc.FieldcastError, match="not on the same time steps"):
        fc.read([first, second.rename(t2m="wind")])


def test_single_time_field_does_not_change_time_axis():
    data = make_temperature()
    height = data.isel(time=[0]).rename(t2m="z").assign_coords(time=[pd.Timestamp("2024-01-01 00:30")])
    np.testing.assert_array_equal(fc.read([data, height])["time"], data["time"])


def test_model_reuses_detected_restart_hours():
    _, data = make_running_total()
    model = fit_quickly(data, "persistence", resample="1D", history=1, horizon=1)
    shower = np.zeros((2, 24, 2, 2))
    shower[1, 2:5] = 1
    later = make_grid(shower.cumsum(axis=1).reshape(48, 2, 2), data.indexes["time"][:48], "tp", units="m")
    np.testing.assert_allclose(model.predict(later)["tp"], 3)


def test_running_total_is_detected_after_dry_season():
    hourly = np.zeros((60, 24, 2, 2))
    hourly[50, 2:5] = 1
    data = make_grid(
        hourly.cumsum(axis=1).reshape(-1, 2, 2),
        pd.date_range("2020-01-01 01:00", periods=1440, freq="h"),
        "tp",
        units="m",
    )
    np.testing.assert_allclose(fc.read(data, resample="1D")["tp"], hourly.sum(axis=1))


def test_deaccumulate_signed_running_total():
    _, data = make_running_total()
    hourly = np.tile(np.where((np.arange(24) >= 7) & (np.arange(24) < 17), -10.0, 1), (5, 1))
    data["tp"][:] = hourly.cumsum(axis=1).reshape(-1, 1, 1)
    np.testing.assert_allclose(fc.read(data, deaccumulate="tp")["tp"][:, 0, 0], hourly.ravel())
    np.testing.assert_allclose(fc.read(data, resample="1D")["tp"], -86)


def test_resample_deaccumulates_daily_wrf_totals():
    data = make_grid(np.arange(30)[:, None, None] * ONES, name="RAINNC", freq="D", units="mm")
    np.testing.assert_allclose(fc.read(data, resample="1W")["RAINNC"], 7)


@pytest.mark.parametrize(
    ("name", "units", "options", "expected"),
    [
        ("RR", "mm", {}, 24),
        ("TotalRain", "mm", {}, 24),
        ("precipprob", "", {}, 1),
        ("terrain", "m", {}, 1),
        ("rain", "mm/h", {}, 1),
        ("rain", "mm", {"states": "rain"}, 1),
        ("trips", "", {"amounts": "trips"}, 24),
    ],
)
def test_resample_infers_aggregation_method(name, units, options, expected):
    np.testing.assert_allclose(
        fc.read(make_grid(np.ones((48, 2, 2)), name=name, units=units), resample="1D", **options)[name], expected
    )


def make_station_data(name, labels, lats):
    coords = {
        "time": make_temperature()["time"],
        "station": list(labels),
        "lat": ("station", lats),
        "lon": ("station", [0.0] * len(lats)),
    }
    return xr.DataArray(generate_red_noise(150, (len(lats),)) + lats, coords, ("time", "station"), name)


@pytest.mark.parametrize("source", ["grid", "other stations", "some of the same"])
def test_covariate_preserves_station_coordinates(source):
    target = make_station_data("pm", "abc", [54.7, 54.8, 54.9])
    covariate = {
        "grid": make_temperature()["t2m"],
        "other stations": make_station_data("t2m", "xyz", [54.7, 54.85, 55]),
        "some of the same": make_station_data("t2m", "cba", [54.9001, 54.8, 54.7]),
    }[source]
    for data in ([target, covariate], fc.read([covariate, target])):
        model = fit_quickly(data, "linear", target="pm", covariates="t2m")
        assert model.forecaster.constraints.observed.all()
        forecast = model.predict(data).sortby("station")
        assert list(forecast["station"]) == list("abc")
        np.testing.assert_allclose(forecast["lat"], target["lat"], atol=1e-3)


def test_months_match_across_calendars():
    data = make_grid(generate_red_noise(30), xr.date_range("2000-01-01", periods=30, freq="MS", calendar="noleap"))
    index = xr.DataArray(np.arange(30.0), {"time": pd.date_range("2000-01-01", periods=30, freq="ME")}, name="nino")
    xr.testing.assert_equal(fc.read([data, index])["nino"], xr.DataArray(index.values, {"time": data["time"]}))


def test_dropped_variables_and_missing_covariates_are_logged(caplog):
    single_level = make_level_data().sel(isobaricInhPa=500).rename(t2m="z")
    assert list(fc.read([make_level_data(), single_level], select="level=850")) == ["t2m"]
    assert "z has no level=850" in caplog.text
    data = make_temperature().assign(wind=lambda d: d["t2m"].where(d["time"] < d["time"][140]))
    fit_quickly(data, "linear", target="t2m", covariates="wind").predict(data)
    assert "wind has no value in the last 4 steps" in caplog.text


def test_single_wide_table_is_selectable_by_file_name(tmp_path):
    for name in ("rain", "wind"):
        make_station_data(name, "abc", [1, 2, 3]).to_pandas().add(len(name) + ord(name[0])).to_csv(
            tmp_path / f"{name}.csv"
        )
    model = fit_quickly(tmp_path, "persistence", target="rain")
    xr.testing.assert_identical(model.predict(tmp_path / "rain.csv"), model.predict(tmp_path))
