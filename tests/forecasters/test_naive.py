"""Tests of the naive, climatology and linear forecasters."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.fields import compute_rmse, fit_quickly, generate_red_noise, make_grid, make_record, make_temperature

import fieldcast as fc
from fieldcast.data.constraints import infer_bounds
from fieldcast.data.imputation import fill_gaps
from fieldcast.forecasters.linear.ridge import fit_ridge


def test_persistence_repeats_last_observed_value():
    data = make_temperature()
    data["t2m"][-1, 0, 0] = np.nan
    expected = data["t2m"][-1].fillna(data["t2m"][-2]).values
    np.testing.assert_array_equal(fit_quickly(data, "persistence").predict(data)["t2m"], [expected] * 3)


@pytest.mark.parametrize(("freq", "period"), [("h", 24), ("6h", 4), ("D", 7), ("MS", 12)])
def test_seasonal_naive_repeats_the_last_season(freq, period):
    data = make_grid(generate_red_noise(100), freq=freq)
    forecast = fit_quickly(data, "seasonal-naive", horizon=30).predict(data)["t2m"]
    np.testing.assert_array_equal(forecast, np.resize(data["t2m"][-period:], forecast.shape))


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_climatology_recovers_a_trend_and_three_cycles(missing_fraction):
    times = pd.date_range("2010-01-01", periods=4 * 365 * 6, freq="6h")
    days = np.arange(len(times))[:, None, None] / 4
    sizes = np.random.default_rng(0).uniform(1, 3, (5, 3, 3))
    waves = [
        size * np.sin(2 * np.pi * days / period + size) for size, period in zip(sizes, (1, 7, 365.25), strict=False)
    ]
    truth = 100 * sizes[3] + sizes[4] * days / 1000 + sum(waves)
    values = truth + 0.3 * generate_red_noise(len(times), (3, 3))
    values[np.random.default_rng(1).random(values.shape) < missing_fraction] = np.nan
    data = make_grid(values, times).isel(time=slice(-200))
    model = fit_quickly(data, "climatology", horizon=200)
    np.testing.assert_allclose(model.predict(data)["t2m"], truth[-200:], atol=0.2)
    assert "trend, daily cycle, weekly cycle, yearly cycle" in model.summary()["description"].iloc[-1]


def test_climatology_separates_weekends_from_weekdays_within_two_weeks():
    times = pd.date_range("2024-01-03", periods=24 * 20, freq="h")
    rush = np.where(times.day_of_week < 5, 10 - 8 * np.cos(2 * np.pi * times.hour.to_numpy() / 12), 3)
    data = make_grid(rush[:, None, None] + 0.5 * generate_red_noise(len(times), autocorrelation=0), times)
    assert compute_rmse(fit_quickly(data.isel(time=slice(24 * 13)), "climatology"), data) < 0.55


def test_climatology_detects_accelerating_trend():
    values = 6 * np.linspace(0, 1, 200)[:, None, None] ** 3 + 0.1 * generate_red_noise(200)
    assert "trend" in fit_quickly(make_grid(values, freq="YS"), "climatology").summary()["description"].iloc[-1]


def test_climatology_rarely_detects_cycles_in_noise():
    models = [
        fit_quickly(make_grid(generate_red_noise(1000, autocorrelation=0.95, seed=seed)), "climatology")
        for seed in range(10)
    ]
    assert sum(model.summary()["description"].iloc[-1] != "each location's level" for model in models) <= 1


def test_linear_matches_theoretical_error_of_autoregression():
    data = make_grid(generate_red_noise(3000, autocorrelation=0.8))
    scores = fc.evaluate(fit_quickly(data.isel(time=slice(2000)), "linear"), data).loc["t2m"].loc["linear"]
    np.testing.assert_allclose(scores["mse"], np.cumsum(0.8 ** (2 * np.arange(3))), rtol=0.04)


def test_linear_tracks_drift_across_periodic_longitude():
    ring = np.random.default_rng(0).normal(size=(3, 36))
    values = [
        ring := 0.99 * np.roll(ring, 1, 1) + 0.1 * noise
        for noise in generate_red_noise(400, (3, 36), autocorrelation=0)
    ]
    data = make_grid(np.array(values)).assign_coords(lon=np.arange(0, 360, 10))
    errors = [
        compute_rmse(
            fit_quickly(data.isel(time=slice(300)), "linear", horizon=1, climatology=False, neighbours=use_neighbors),
            data,
        )
        for use_neighbors in (True, False)
    ]
    assert errors[0] < 0.105
    assert errors[1] > 0.5


@pytest.mark.parametrize(("role", "lag"), [("covariates", 3), ("known", 0)])
def test_linear_uses_covariates_and_known_inputs(role, lag):
    driver = generate_red_noise(500, autocorrelation=0)
    data = make_grid(np.roll(driver, lag, axis=0)).assign(driver=(("time", "lat", "lon"), driver))
    assert compute_rmse(fit_quickly(data.isel(time=slice(400)), "linear", **{role: "driver"}), data) < 0.05


def test_ridge_with_missing_outputs_matches_least_squares():
    rng = np.random.default_rng(0)
    features, outputs = rng.normal(size=(4, 200)), rng.normal(size=(2, 200))
    outputs[rng.random(outputs.shape) < 0.4] = np.nan
    for weights, output in zip(fit_ridge(features, outputs, np.zeros((1, 4))), outputs, strict=True):
        is_observed = ~np.isnan(output)
        np.testing.assert_allclose(weights, np.linalg.lstsq(features.T[is_observed], output[is_observed])[0])


@given(arrays("float32", (2, 6, 1, 3), elements=st.one_of(st.just(np.nan), st.floats(-9, 9, width=32))))
def test_fill_gaps_matches_pandas_interpolation(windows):
    for filled, window in zip(fill_gaps(windows.copy()), windows, strict=True):
        expected = pd.DataFrame(window[:, 0]).interpolate(limit_direction="both").fillna(0)
        np.testing.assert_allclose(filled[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "attrs", "low", "high", "zeros", "expected"),
    [
        ("tp", {"units": "m"}, -1e-9, 0.05, 0, (0, np.inf)),
        ("pickups", {}, 0, 900, 0.4, (0, np.inf)),
        ("x", {"units": "ug/m3"}, 2, 90, 0, (0, np.inf)),
        ("r", {"units": "%", "long_name": "Relative humidity"}, 12, 100, 0, (0, 100)),
        ("r", {"units": "%", "long_name": "Relative humidity"}, 12, 130, 0, (0, np.inf)),
        ("sst", {"units": "degC"}, 0, 30, 0.1, (-np.inf, np.inf)),
        ("field", {}, 3, 30, 0, (-np.inf, np.inf)),
        ("rain", {}, -3, 30, 0, (-np.inf, np.inf)),
        ("precip_anomaly", {}, 1, 30, 0, (-np.inf, np.inf)),
    ],
)
def test_infer_bounds_from_name_units_and_range(name, attrs, low, high, zeros, expected):
    assert infer_bounds(name, attrs, low, high, zeros) == expected


def test_cell_areas_shrink_toward_poles():
    geometry = make_record(make_grid(np.ones((3, 2, 1))).assign_coords(lat=[0, 60])).geometry
    np.testing.assert_allclose(geometry.areas, [1, 0.5])


def test_climatology_fits_no_weekend_cycle_from_partial_day():
    times = pd.date_range("2024-03-07", periods=24 * 12 * 4, freq="5min")
    hours = (times.hour + times.minute / 60).to_numpy()
    rush = 20 * np.exp(-((hours - 8) ** 2) / 2) * (times.day_of_week < 5)
    data = make_grid(60 - rush[:, None, None] + generate_red_noise(len(times)), times)
    assert compute_rmse(fc.fit(data.isel(time=slice(12 * 59)), "climatology", calibration=False), data) < 8
