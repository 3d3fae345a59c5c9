import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from support.fields import fit_quickly, generate_red_noise, make_grid, make_record

import fieldcast as fc
from fieldcast.core.time_axis import infer_time_axis, to_time_indices


def predict_times(times, steps=3):
    data = make_grid(generate_red_noise(len(times)), times)
    return fit_quickly(data, "persistence", horizon=steps).predict(data)["time"].values


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "all_leap", "julian"])
@pytest.mark.parametrize("freq", ["10min", "6h", "D", "7D", "28D", "30D", "MS", "ME", "QS-DEC", "YS", "YE"])
def test_forecast_times_continue_the_axis(calendar, freq):
    times = xr.date_range("1999-12-30", periods=29, freq=freq, calendar=calendar).values
    np.testing.assert_array_equal(predict_times(times[:26]), times[26:])


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
@pytest.mark.parametrize("stamp", ["middle", "fifteenth"])
def test_monthly_axis_supports_mid_month_timestamps(calendar, stamp):
    starts = xr.date_range("2000-01-01", periods=29, freq="MS", calendar=calendar).values
    fortnight = pd.Timedelta(days=14).to_pytimedelta() if starts.dtype == object else np.timedelta64(14, "D")
    times = starts[:-1] + (np.diff(starts) / 2 if stamp == "middle" else fortnight)
    np.testing.assert_array_equal(predict_times(times[:25]), times[25:])


def test_monthly_forecast_uses_timestamp_convention_of_input():
    starts, ends = (pd.date_range("2000-01-01", periods=43, freq=freq) for freq in ("MS", "ME"))
    values = generate_red_noise(40)
    model = fit_quickly(make_grid(values, starts[:40]), "linear")
    forecast = model.predict(make_grid(values, ends[:40]))
    np.testing.assert_array_equal(forecast["time"], ends[40:])
    np.testing.assert_array_equal(forecast["t2m"], model.predict(make_grid(values, starts[:40]))["t2m"])


@pytest.mark.parametrize("times", [np.arange(0, 180, 6), np.arange(30) / 10])
def test_numeric_time_axis_is_continued(times):
    np.testing.assert_allclose(predict_times(times[:27]), times[27:])


def test_jittered_timestamps_give_round_step():
    exact = pd.date_range("2020-01-01", periods=203, freq="5min")
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(-4, 5, 200), "s")
    np.testing.assert_array_equal(predict_times(exact[:200] + jitter), exact[200:])


def test_time_zones_are_converted_to_utc():
    times = pd.date_range("2020-03-28", periods=60, freq="h", tz="Europe/Paris")
    assert predict_times(times)[0] == np.datetime64("2020-03-30T11:00")


@given(st.sampled_from(["15min", "h", "D", "MS", "ME"]), st.sets(st.integers(1, 58), max_size=15))
def test_missing_steps_preserve_time_indices(freq, dropped):
    remaining = np.array(sorted(set(range(60)) - dropped))
    times = pd.date_range("2001-01-31", periods=60, freq=freq).values[remaining]
    time_axis = infer_time_axis(times)
    np.testing.assert_array_equal(to_time_indices(time_axis, times), remaining)
    np.testing.assert_array_equal(time_axis.to_times(remaining), times)


def test_error_names_misaligned_timestamp():
    times = pd.date_range("2020-01-01", periods=40, freq="h").insert(11, pd.Timestamp("2020-01-01 10:30"))
    with pytest.raises(fc.FieldcastError, match="most are 1 hour apart, but 2020-01-01 10:30"):
        predict_times(times)


def test_steps_across_gap_are_not_adjacent():
    steps = np.r_[0:10, 30:40]
    record = make_record(make_grid(np.arange(40.0).reshape(40, 1, 1)).isel(time=steps))
    np.testing.assert_array_equal(record.read_history(np.array([32]), 4).ravel(), [np.nan, np.nan, 30, 31])
    np.testing.assert_array_equal(record.find_origins(4, 2), [*range(4, 10), *range(32, 39)])


@pytest.mark.parametrize(("days", "offset"), [(16, 0), (16, 8), (8, 0)])
@pytest.mark.parametrize("count", [20, 45])
def test_composite_axis_restarts_every_year(days, offset, count):
    years = [pd.date_range(f"{year}-01-{1 + offset}", f"{year}-12-31", freq=f"{days}D") for year in (2011, 2012, 2013)]
    times = np.concatenate(years)
    np.testing.assert_array_equal(predict_times(times[:count], 6), times[count : count + 6])
