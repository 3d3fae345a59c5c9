"""Tests of the vector autoregression against statsmodels, and on simulations with a known optimal forecast."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import ndtr
from statsmodels.tsa.api import VAR
from support.fields import compute_rmse, generate_red_noise, make_grid, make_record

import fieldcast as fc
from fieldcast.core.context import FitContext
from fieldcast.core.prediction import PredictionRequest
from fieldcast.core.record import LazyArray
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.linear.var import VarForecaster, VarSettings


def simulate_ring(steps, size=6, seed=0):
    """Simulate cells equal to 0.9 times their neighbor's last value plus unit-variance noise, as (step, 1, cell)."""
    values = np.random.default_rng(seed).normal(size=(steps, 1, size))
    for step in range(1, steps):
        values[step] += 0.9 * np.roll(values[step - 1], 1)
    return values


def simulate_waves(steps, side=20):
    """Simulate a traveling wave of random amplitude, plus red noise with unit innovations in each cell."""
    shocks = np.random.default_rng(1).normal(size=(steps, 2)) @ [1, 1j]
    amplitude = lfilter([0.3], [1, -0.98 * np.exp(0.7j)], shocks)
    return (amplitude[:, None, None] * np.exp(2j * np.pi * np.arange(side) / side)).real + generate_red_noise(
        steps, (side, side)
    )


def fit_var(data, **options):
    return fc.fit(data, "var", **{"history": 4, "horizon": 3, "climatology": False, "calibration": False} | options)


def compute_first_lead_rmse(data, steps=1000, **options):
    return fc.evaluate(fit_var(data.isel(time=slice(steps)), **options), data)["rmse"].iloc[0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("lags", [1, 3])
def test_unpenalized_var_matches_statsmodels(lags, dtype):
    values = simulate_ring(400)[:, 0] + np.arange(6)
    data = make_grid(values[:, None, :3]).assign(wind=(("time", "lat", "lon"), 50 * values[:, None, 3:])).astype(dtype)
    forecast = fit_var(data, target="t2m", covariates="wind", lags=lags, penalty=0, horizon=8).predict(data)
    expected = VAR(values).fit(lags).forecast(values[-lags:], 8)
    np.testing.assert_allclose(forecast["t2m"][:, 0], expected[:, :3], atol=1e-4)


def test_var_intervals_match_statsmodels_beyond_fitted_horizon():
    values = simulate_ring(3000) * np.arange(1, 7)
    forecast = fit_var(make_grid(values), lags=2, penalty=0).predict(
        make_grid(values), horizon=10, quantiles=[0.025, 0.975]
    )
    _, *expected = VAR(values[:, 0]).fit(2).forecast_interval(values[-2:, 0], 10)
    np.testing.assert_allclose(np.ptp(forecast["t2m_quantile"].values[:, :, 0], axis=0), np.ptp(expected, axis=0), 0.02)


@pytest.mark.parametrize("simulate", [simulate_ring, simulate_waves])
def test_var_intervals_have_nominal_coverage(simulate):
    record, origins, model = make_record(make_grid(simulate(2500))), np.arange(1000, 2490), VarForecaster()
    model.fit(record, ForecastTask(4, 6, validation_start=1000), FitContext())
    errors = record.read_targets(origins, 6) - model.predict(record, origins)
    low, high = model.predict_distribution(record, origins, PredictionRequest((0.025, 0.975), horizon=6)).offsets
    np.testing.assert_allclose(((low < errors) & (errors < high)).mean(axis=(0, 2, 3)), 0.95, atol=0.015)


@pytest.mark.parametrize("modes", [None, 2])
@pytest.mark.parametrize("gaps", [slice(-150), slice(-50), slice(-10), slice(50, None)])
def test_imputation_does_not_narrow_var_intervals(gaps, modes):
    values, model = generate_red_noise(500, (1, 6), autocorrelation=0.6), VarForecaster(VarSettings(modes=modes))
    values[gaps, 0, 0] = np.nan
    model.fit(record := make_record(make_grid(values)), ForecastTask(4, 3), FitContext())
    deviations = model.predict_distribution(record, np.array([500]), PredictionRequest((ndtr(1),), horizon=3)).offsets[
        0, 0, :, 0
    ]
    expected = np.sqrt(np.cumsum(0.36 ** np.arange(3)))
    np.testing.assert_allclose(deviations / expected[:, None], 1, atol=0.25)


def test_var_recovers_cross_location_dependence():
    assert compute_first_lead_rmse(make_grid(simulate_ring(2000))) == pytest.approx(1, abs=0.03)


def test_var_selects_lag_order():
    values = lfilter([1], [1, 0, 0, -0.8], np.random.default_rng(0).normal(size=(2000, 2, 2)), axis=0)
    assert compute_first_lead_rmse(make_grid(values), history=8) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("memory", "side"), [(0, 5), (0, 8), (0.8, 30)])
def test_var_does_not_overfit_independent_cells(memory, side):
    assert compute_first_lead_rmse(make_grid(generate_red_noise(600, (side, side), memory)), 200) == pytest.approx(
        1, abs=0.03
    )


@pytest.mark.parametrize("modes", [None, 2])
def test_var_forecasts_leading_eofs_and_residuals(modes):
    assert compute_first_lead_rmse(make_grid(simulate_waves(1500)), modes=modes) == pytest.approx(
        np.hypot(1, 0.3), abs=0.03
    )


@pytest.mark.parametrize("inputs", ["local", "index"])
def test_var_fits_location_specific_input_responses(inputs):
    forcing = 3 * generate_red_noise(1500, (12, 12) if inputs == "local" else (1, 1), autocorrelation=0.5, seed=1)
    gain = np.random.default_rng(2).normal(size=(12, 12))
    data = make_grid(gain * (forcing + 0.5 * np.roll(forcing, 1, axis=0)) + generate_red_noise(1500, (12, 12)))
    data["sun"] = ("time", "lat", "lon")[: forcing.squeeze().ndim], 100 + forcing.squeeze()
    assert compute_first_lead_rmse(data, target="t2m", known="sun") == pytest.approx(1, abs=0.04)


def test_var_forecasts_missing_station_from_others():
    values = generate_red_noise(1500, (1, 1), autocorrelation=0.95) + 0.3 * generate_red_noise(
        1500, (1, 10), autocorrelation=0, seed=1
    )
    incomplete = np.where(np.random.default_rng(2).random(values.shape) < 0.5, np.nan, values)
    incomplete[:700, 0, 0] = incomplete[1000:, 0, 0] = np.nan
    origins = np.arange(1010, 1500)
    forecast = fit_var(make_grid(incomplete[:1000])).forecaster.predict(make_record(make_grid(incomplete)), origins)
    assert np.sqrt(np.mean((forecast[:, 0, 0, 0] - values[origins, 0, 0]) ** 2)) < 1.25  # its spread is 3.2


def test_var_forecast_is_bounded_for_explosive_record():
    data = make_grid(1.05 ** np.arange(100)[:, None, None] + generate_red_noise(100, (2, 2)))
    assert abs(fit_var(data, lags=2, penalty=0).predict(data, horizon=300)["t2m"]).max() < 20 * data["t2m"].max()


def test_var_subsamples_long_record_and_reads_in_chunks(monkeypatch):
    monkeypatch.setattr("fieldcast.core.limits.CHUNK_VALUES", 2000)
    monkeypatch.setattr("fieldcast.core.limits.SAMPLE_VALUES", 2000)
    record, read_sizes, model = make_record(make_grid(simulate_ring(30_000))).load(), [], VarForecaster()
    model.fit(
        replace(record, values=LazyArray(lambda rows: read_sizes.append(len(rows)) or record.values[rows])),
        ForecastTask(4, 1),
        FitContext(),
    )
    assert max(read_sizes) * 6 <= 2000
    assert sum(read_sizes) < 1.5 * 30_000
    origins = np.arange(10, 3000)
    assert (model.predict(record, origins) - record.read_targets(origins, 1)).std() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lags": 5}, "beyond history=4"),
        ({"lags": 4, "penalty": 0}, "too few for least squares"),
        ({"lags": 25, "history": 25, "modes": 100}, "its limit is 2000"),
        ({"penalty": -1}, "not allowed"),
    ],
)
def test_var_rejects_unsupported_settings(options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fit_var(make_grid(generate_red_noise(150, (10, 10))), **options)


def test_var_outperforms_other_linear_models_on_irish_wind(real_data):
    data = fc.read(real_data / "stations/irish_wind")
    training_data = data.sel(time=slice("1975"))
    errors = {
        name: compute_rmse(fc.fit(training_data, name, horizon=1), data) for name in ("var", "linear", "star", "gstar")
    }
    assert min(errors, key=errors.get) == "var"
