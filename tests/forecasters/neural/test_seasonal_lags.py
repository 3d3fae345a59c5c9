"""The `echoes` option, which gives each lead the targets from one cycle earlier."""

from functools import cache

import numpy as np
import pytest
import xarray as xr
from support.fields import compute_rmse, fit_quickly, generate_red_noise, make_grid, make_record, make_temperature

import fieldcast as fc
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.neural.config import TrainingConfig
from fieldcast.forecasters.neural.encoding import InputEncoder

NETWORK_ONLY = {"baseline": None, "climatology": False}


def make_weekly_data(weeks=40):
    """Return daily data that is highly correlated at a lag of one week, and uncorrelated at shorter lags."""
    values = generate_red_noise(weeks + 100, (7, 4, 4), autocorrelation=0.98)[100:].reshape(-1, 4, 4)
    return make_grid(values, freq="D")


@cache
def fit_cached(is_network_only):
    return fit_quickly(
        make_temperature(100),
        "st-resnet",
        echoes=(2, 24),
        width=8,
        max_steps=12,
        **NETWORK_ONLY if is_network_only else {},
    )


def test_each_lead_reads_latest_observed_step_in_phase():
    record = make_record(make_grid(np.arange(1.0, 61)[:, None, None] * np.ones((2, 2))))
    encoder = InputEncoder.fit(record, ForecastTask(2, 5), TrainingConfig(echoes=(2, 24)), None)
    known = encoder.encode_inputs(record, np.array([40, 22]), None)[1][..., 0]
    np.testing.assert_array_equal(known[0].T, [[39, 40, 39, 40, 39], [17, 18, 19, 20, 21]])
    np.testing.assert_array_equal(known[1, :, 1], [0, 0, 1, 2, 3])  # steps before the record are the mean


@pytest.mark.parametrize(("model", "options"), [("st-resnet", {"width": 16}), ("mlp", {"echoes": 7})])
def test_echoes_learn_weekly_pattern_from_short_history(model, options):
    data = make_weekly_data()
    options = options | NETWORK_ONLY | {"history": 2, "horizon": 2, "max_steps": 100, "precision": "float32"}
    past, std = data.isel(time=slice(230)), float(data["t2m"].std())
    assert compute_rmse(fc.fit(past, model, **options), data) < 0.4 * std
    assert compute_rmse(fc.fit(past, model, **options | {"echoes": ()}), data) > 0.7 * std


@pytest.mark.parametrize("is_network_only", [True, False])
def test_forecast_reads_lagged_steps_but_not_future(is_network_only):
    model, data = fit_cached(is_network_only), make_temperature(160)

    def predict_perturbed(steps):
        perturbed = data.copy(deep=True)
        perturbed["t2m"][steps] += 5
        return model.forecaster.predict(model.schema.to_record(perturbed), np.array([130]))

    np.testing.assert_array_equal(predict_perturbed(slice(130, None)), predict_perturbed(slice(0)))
    assert abs(predict_perturbed(130 - 24) - predict_perturbed(slice(0))).max() > 1e-3


@pytest.mark.parametrize("is_network_only", [True, False])
def test_backtest_equals_single_forecasts(is_network_only):
    model, data = fit_cached(is_network_only), make_temperature(108)
    errors = [
        model.predict(data.isel(time=slice(origin)))["t2m"].values - data["t2m"].values[origin : origin + 3]
        for origin in range(100, 106)
    ]
    assert compute_rmse(model, data) == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=1e-3)
    batched = model.forecaster.predict(model.schema.to_record(data), np.arange(100, 106))
    truth = np.stack([data["t2m"].values[origin : origin + 3] for origin in range(100, 106)])
    np.testing.assert_allclose(batched.reshape(truth.shape) - truth, errors, atol=1e-4)


def test_echoes_survive_saving_and_reject_short_record(tmp_path):
    model, data = fit_cached(True), make_temperature(100)
    model.save(tmp_path / "model.fieldcast")
    xr.testing.assert_identical(fc.load(tmp_path / "model.fieldcast").predict(data), model.predict(data))
    with pytest.raises(fc.FieldcastError, match="from the last 24"):
        model.predict(data.isel(time=slice(-4, None)))


@pytest.mark.parametrize("lag", [0, -24])
def test_echoes_reject_nonpositive_lag(lag):
    with pytest.raises(fc.FieldcastError, match="echoes"):
        fit_quickly(make_temperature(), "st-resnet", echoes=(24, lag))
