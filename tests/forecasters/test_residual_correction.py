"""Tests of the GSTARIMA-DNN hybrids, and of networks on station data."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.ndimage import gaussian_filter
from support.fields import compute_rmse, fit_quickly, generate_red_noise, make_grid

import fieldcast as fc
from fieldcast.forecasters.pipeline import iter_stages

parametrize_hybrids = pytest.mark.parametrize("model", ["gstarima-mlp", "gstarima-cnn"])
TARGETS = ["a", "b"]


def make_station_data(freq="D", **variables):
    """Return a dataset over (time, station), with the stations on a ring."""
    steps, count = next(iter(variables.values())).shape
    angles = 2 * np.pi * np.arange(count) / count
    coords = {
        "time": pd.date_range("1950-01-01", periods=steps, freq=freq),
        "station": [f"s{index}" for index in range(count)],
        "lat": ("station", np.sin(angles)),
        "lon": ("station", np.cos(angles)),
    }
    return xr.Dataset({name: (("time", "station"), values) for name, values in variables.items()}, coords)


def simulate_process(dynamics, steps=1000, count=6):
    """Simulate two variables with noise of 0.3. `dynamics` takes their last values and the neighbor mean of `a`."""
    values = np.random.default_rng(0).normal(0, 0.3, (steps, 2, count))
    for step in range(1, steps):
        a, b = values[step - 1]
        values[step] += dynamics(a, b, (np.roll(a, 1) + np.roll(a, -1)) / 2)
    return make_station_data(a=10 + values[:, 0], b=10 + values[:, 1])


def apply_nonlinear_dynamics(a, b, neighbor_mean):
    return np.sin(2.5 * a) + 0.2 * neighbor_mean + 0.2 * b, 0.5 * b + abs(a) - 0.7


def apply_linear_dynamics(a, b, neighbor_mean):
    return 0.6 * a + 0.2 * neighbor_mean + 0.1 * b, 0.5 * b + 0.3 * a


def compute_holdout_rmse(data, model, **options):
    """Return the one-step RMSE on the last 200 steps, by target and model."""
    fitted = fc.fit(data.isel(time=slice(-200)), model, calibration=False, **options)
    return fc.evaluate(fitted, data)["rmse"].xs(1, level="lead").unstack("model")


@cache
def compute_gstarima_rmse(dynamics):
    return compute_holdout_rmse(simulate_process(dynamics), "gstarima", target=TARGETS)


@parametrize_hybrids
def test_hybrid_outperforms_gstarima_on_nonlinear_process(model):
    hybrid, reference = (
        compute_holdout_rmse(simulate_process(apply_nonlinear_dynamics), model, target=TARGETS, max_steps=200),
        compute_gstarima_rmse(apply_nonlinear_dynamics),
    )
    assert (hybrid[model] < 0.85 * reference["gstarima"]).all()
    np.testing.assert_allclose(hybrid["gstarima"], reference["gstarima"], rtol=0.02)


@parametrize_hybrids
def test_hybrid_matches_gstarima_on_linear_process(model):
    hybrid, reference = (
        compute_holdout_rmse(simulate_process(apply_linear_dynamics), model, target=TARGETS),
        compute_gstarima_rmse(apply_linear_dynamics),
    )
    assert (hybrid[model] < 1.01 * reference["gstarima"]).all()


@parametrize_hybrids
def test_paper_preset_learns_from_residuals_of_other_variable(model):
    a, noise = np.random.default_rng(0).normal(size=(2, 800, 6))
    data = make_station_data(a=a, b=np.roll(abs(a), 1, axis=0) + 0.1 * noise)
    scores = compute_holdout_rmse(
        data, model, target=TARGETS, preset="paper", order=(1, 0, 0), history=2, horizon=1
    ).loc["b"]
    assert scores[model] < 0.6 * scores["gstarima"]


@parametrize_hybrids
def test_paper_preset_network_uses_only_residuals(model):
    data = simulate_process(apply_nonlinear_dynamics, 200).assign(height=("station", np.arange(6.0)))
    data["sun"] = data["a"].copy(data=generate_red_noise(200, (6,)))
    data["a"][50, 0] = np.nan
    parameter_counts = []
    for inputs in ({}, {"known": "sun", "static": "height"}):
        fitted = fit_quickly(data, model, target=TARGETS, preset="paper", order=(1, 0, 0), **inputs)
        *transforms, baseline, network = iter_stages(fitted.forecaster)
        assert [type(stage).__name__ for stage in (*transforms, baseline)] == [
            "ConstraintTransform",
            "StandardScaler",
            "ResidualCorrector",
            "Gstarima",
        ]
        parameter_counts.append(network.n_parameters)
    hidden_parameter_counts = {
        "gstarima-mlp": (4 * 2 + 1) * 64 + 65 * 64,
        "gstarima-cnn": (3 * 2 + 1) * 16 + (2 * 16 + 1) * 64,
    }
    assert parameter_counts == [hidden_parameter_counts[model] + 65 * 3 * 2] * 2


@parametrize_hybrids
def test_hybrid_forecasts_120_monthly_steps(model):
    season = 5 * np.sin(2 * np.pi * np.arange(840) / 12)[:, None]
    data = make_station_data("MS", t=20 + season + generate_red_noise(840, (4,), autocorrelation=0.5))
    past = data.isel(time=slice(720))
    forecast = fc.fit(past, model, horizon=120, calibration=False).predict(past)["t"]
    np.testing.assert_array_equal(forecast["time"], data["time"][720:])
    assert np.sqrt(np.square(forecast - data["t"]).mean()) < 1.1 * (data["t"] - season).std()


def test_cnn_hybrid_uses_grid_neighbors():
    strip = gaussian_filter(np.random.default_rng(0).normal(size=(8, 408)), 0.5)
    data = make_grid(np.stack([strip[:, step : step + 8] for step in range(400)]))
    options = {"order": (1, 0, 0), "spatial_order": 0, "history": 1, "horizon": 1, "max_steps": 150}
    scores = compute_holdout_rmse(data, "gstarima-cnn", **options).loc["t2m"]
    assert scores["gstarima-cnn"] < 0.6 * scores["gstarima"]


@pytest.mark.parametrize("model", ["mlp", "gstarima-mlp", "gstarima-cnn"])
@pytest.mark.parametrize("is_single_series", [False, True])
def test_networks_handle_stations_and_single_series_with_gaps(model, is_single_series, tmp_path):
    values = generate_red_noise(200, (3,))
    values[np.random.default_rng(0).random(values.shape) < 0.1] = np.nan
    data = make_station_data(t=values).isel(station=0, drop=True) if is_single_series else make_station_data(t=values)
    fitted = fit_quickly(data, model, history=1)
    fitted.save(tmp_path / "model")
    forecast = fitted.predict(data)
    assert forecast["t"].dims == data["t"].dims
    assert np.isfinite(forecast["t"]).all()
    xr.testing.assert_identical(fc.load(tmp_path / "model").predict(data), forecast)


def test_mlp_learns_four_stations_without_baseline():
    data = simulate_process(apply_nonlinear_dynamics, count=4)
    options = {"target": "a", "covariates": "b", "history": 2, "horizon": 1, "calibration": False, "max_steps": 250}
    assert (
        compute_rmse(fc.fit(data.isel(time=slice(800)), "mlp", baseline=None, climatology=False, **options), data)
        < 0.36
    )


@parametrize_hybrids
def test_hybrid_requires_starima_baseline(model):
    data = simulate_process(apply_linear_dynamics, 100)[["a"]]
    for baseline in (None, "linear"):
        with pytest.raises(fc.FieldcastError, match="use mlp"):
            fit_quickly(data, model, baseline=baseline)
    scores = fc.evaluate(fit_quickly(data.isel(time=slice(80)), model, baseline="starima"), data, by_lead=False)
    assert list(scores.loc["a"].index) == [model, "starima", "persistence"]
    assert fc.models(model).index.is_unique
    assert {"width", "order"} <= set(fc.models(model).index)


def test_residuals_only_requires_baseline():
    with pytest.raises(fc.FieldcastError, match="there is no baseline"):
        fit_quickly(simulate_process(apply_linear_dynamics, 100)[["a"]], "mlp", baseline=None, residuals_only=True)
