"""Tests of the echo state network on processes with known dynamics or forecast distributions."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.ndimage import gaussian_filter
from scipy.stats import norm
from support.fields import compute_rmse, fit_quickly, generate_red_noise, make_grid

import fieldcast as fc
from fieldcast.core.prediction import PredictionRequest
from fieldcast.forecasters.reservoir.reservoir import Reservoir, ReservoirHyperparameters

SMALL_ESN_OPTIONS = {"reservoirs": 4, "reservoir_size": 60, "calibration": False, "climatology": False}


def make_station_data(values):
    times = pd.date_range("2020-01-01", periods=len(values), freq="D")
    return xr.Dataset({"x": (("time", "station"), values.astype("float32"))}, {"time": times})


def simulate_lorenz96(steps, size, forcing=8, interval=0.1):
    def compute_tendency(x):
        return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + forcing

    x, states, h = np.random.default_rng(0).normal(size=size), [], interval / 2
    for _ in range(2 * (steps + 100)):
        a = compute_tendency(x)
        b = compute_tendency(x + h / 2 * a)
        c = compute_tendency(x + h / 2 * b)
        states.append(x := x + h / 6 * (a + 2 * b + 2 * c + compute_tendency(x + h * c)))
    return np.array(states[200::2])


def simulate_advection(steps):
    """Simulate a decaying field that moves one cell east per step, forced by smooth noise of unit variance."""
    shocks = gaussian_filter(np.random.default_rng(0).normal(size=(steps, 16, 16)), (0, 1.5, 1.5), mode="wrap")
    transition = 0.9 * np.roll(np.eye(256).reshape(256, 16, 16), 1, axis=2).reshape(256, 256)
    values = simulate_autoregression(transition, shocks.reshape(steps, -1) / shocks.std())
    return make_grid(values.reshape(steps, 16, 16), name="x"), transition, np.eye(256)


def simulate_coupled_stations(steps):
    """Simulate eight stations, each driven by the previous one, with correlated innovations."""
    transition, covariance = 0.3 * np.eye(8) + 0.6 * np.roll(np.eye(8), 1, axis=1), 0.7 * np.eye(8) + 0.3
    shocks = np.random.default_rng(0).multivariate_normal(np.zeros(8), covariance, steps, method="cholesky")
    return make_station_data(simulate_autoregression(transition, shocks)), transition, covariance


def simulate_autoregression(transition, shocks):
    for step in range(1, len(shocks)):
        shocks[step] += shocks[step - 1] @ transition
    return shocks


def compute_crps_ratio(model, data, transition, covariance, origins, members=40):
    """Return the members' fair CRPS divided by that of the true Gaussian forecast, for each lead."""
    record = model.schema.to_record(data)
    prediction = model.forecaster.predict_distribution(record, origins, PredictionRequest(members=members))
    sorted_members, truth = (
        np.sort(prediction.forecast + prediction.draws, axis=0)[:, :, :, 0],
        record.read_targets(origins, 3)[:, :, 0],
    )
    ranks = (2 * np.arange(members) - members + 1) / (members * (members - 1))
    actual_crps = (np.abs(sorted_members - truth).mean(axis=0) - np.tensordot(ranks, sorted_members, 1)).mean(
        axis=(0, 2)
    )
    mean, error_covariance, optimal_crps = record.read_history(origins, 1)[:, 0, 0], 0 * covariance, []
    for lead in range(3):
        mean, error_covariance = mean @ transition, transition.T @ error_covariance @ transition + covariance
        z = (truth[:, lead] - mean) / (deviation := np.sqrt(np.diag(error_covariance)))
        optimal_crps.append(np.mean(deviation * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)))
    return actual_crps / optimal_crps


@pytest.mark.parametrize("process", [simulate_advection, simulate_coupled_stations])
def test_esn_members_approach_optimal_crps(process):
    data, transition, covariance = process(1400)
    model = fit_quickly(data.isel(time=slice(1200)), "esn", **SMALL_ESN_OPTIONS)
    assert (compute_crps_ratio(model, data, transition, covariance, np.arange(1200, 1397, 2)) < 1.1).all()


def test_esn_members_and_quantiles_match_error_covariance():
    data, _, covariance = simulate_coupled_stations(1500)
    data["x"][np.random.default_rng(1).random(1500) < 0.1, 2] = np.nan
    model, origins = fit_quickly(data, "esn", **SMALL_ESN_OPTIONS), np.array([700, 900])
    record = model.schema.to_record(data)
    prediction = model.forecaster.predict_distribution(record, origins, PredictionRequest((0.1, 0.9), members=300))
    np.testing.assert_allclose(np.cov(prediction.draws[:, 0, 0, 0].T), covariance, atol=0.25)
    np.testing.assert_allclose(prediction.offsets[:, :, 0].mean(axis=(1, 2, 3)), norm.ppf([0.1, 0.9]), rtol=0.1)
    np.testing.assert_array_equal(prediction.forecast, model.forecaster.predict(record, origins))
    single_origin, other_seed = (
        model.forecaster.predict_distribution(record, origins[1:], PredictionRequest(members=300, seed=seed))
        for seed in (0, 1)
    )
    np.testing.assert_allclose(single_origin.draws[:, 0], prediction.draws[:, 1], atol=1e-4)
    assert not np.allclose(single_origin.draws, other_seed.draws, atol=0.1)


@pytest.mark.parametrize("layers", [1, 3])
def test_esn_outperforms_var_on_lorenz96(layers):
    data = make_station_data(simulate_lorenz96(1200, 8))
    past = data.isel(time=slice(1000))
    model = fit_quickly(past, "esn", **SMALL_ESN_OPTIONS, reservoir_layers=layers)
    assert f"{layers} x 60 units" in model.stages()["description"].iloc[-1]
    assert compute_rmse(model, data) < 0.75 * compute_rmse(fit_quickly(past, "var", calibration=False), data)


def test_esn_preserves_detail_omitted_by_eofs():
    data = make_grid(generate_red_noise(400, (20, 20), autocorrelation=0.9))
    model = fit_quickly(data.isel(time=slice(300)), "esn", **SMALL_ESN_OPTIONS, modes=4, horizon=1)
    assert compute_rmse(model, data) < 1.02


def test_esn_does_not_overfit_noise():
    data = make_station_data(np.random.default_rng(0).normal(size=(600, 6)))
    esn, linear = (fit_quickly(data.isel(time=slice(200)), name, calibration=False) for name in ("esn", "linear"))
    assert compute_rmse(esn, data) < 1.01 * compute_rmse(linear, data)


def test_esn_notes_linear_fallback():
    assert (
        "no significant improvement"
        in fit_quickly(make_station_data(np.ones((60, 3))), "esn", calibration=False).notes[0]
    )


def test_reservoir_states_follow_update_equation():
    windows = np.random.default_rng(0).normal(size=(5, 3, 7)).astype("float32")
    reservoir = Reservoir.initialize(
        ReservoirHyperparameters(12, 1, True, 3, 0.5, 0.9, 0.4), windows, np.random.default_rng(1)
    )
    recurrent_weights, state = reservoir.recurrent_weights[0].csr.toarray(), np.zeros((12, 7))
    for step in windows:
        state = 0.6 * state + 0.4 * np.tanh(
            recurrent_weights @ state + reservoir.input_weights[0] @ step + reservoir.biases[0]
        )
    np.testing.assert_allclose(reservoir.compute_states(windows), np.vstack([state, state**2]), atol=1e-5)
    assert np.abs(np.linalg.eigvals(recurrent_weights)).max() == pytest.approx(0.9)


def test_saved_esn_forecast_is_independent_of_batch(tmp_path, command_line):
    data = make_station_data(simulate_lorenz96(400, 6))
    data["x"][390, 2], data["x"][397] = np.nan, np.nan
    data.to_netcdf(tmp_path / "x.nc")
    settings = "--model esn --reservoirs 2 --reservoir-layers 2 --history 4 --horizon 2 --no-calibration"
    command_line(f"fit {tmp_path}/x.nc --model linear -o {tmp_path}/x.fieldcast {settings}")
    model = fc.load(tmp_path / "x.fieldcast")
    assert "2 quadratic echo state networks" in model.stages()["description"].iloc[-1]
    batched = model.forecaster.predict(model.schema.to_record(data), np.array([400, 392, 391]))
    for origin, expected in zip((400, 392, 391), batched, strict=True):
        single_origin = model.predict(data.isel(time=slice(origin - 4, origin)))
        np.testing.assert_allclose(single_origin["x"], expected[:, 0], atol=1e-3)
