import itertools

import numpy as np
import pytest
import torch
import xarray as xr
from scipy.ndimage import gaussian_filter
from support.fields import compute_rmse, fit_quickly, generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.forecasters.neural.config import TrainingConfig
from fieldcast.forecasters.pipeline import iter_stages
from fieldcast.nn.objectives import compute_masked_mse

NETWORK_ONLY = {"baseline": None, "climatology": False}
SMALL_PAPER_PRESET = {"preset": "paper", "blocks": 2, "width": 16, "encoder_width": 4}


def test_network_learns_advection_without_baseline():
    strip = gaussian_filter(np.random.default_rng(0).normal(size=(8, 608)), 0.7)
    data = make_grid(np.stack([strip[:, step : step + 8] for step in range(600)]))
    model = fit_quickly(data.isel(time=slice(500)), "mslkstnet", horizon=1, max_steps=60, **NETWORK_ONLY)
    assert compute_rmse(model, data) < 0.6 * strip.std()


@pytest.mark.parametrize(("role", "lag"), [("covariates", 3), ("known", 0)])
def test_network_corrects_nonlinear_residual_of_linear_baseline(role, lag):
    driver = generate_red_noise(600, autocorrelation=0)
    data = make_grid(np.roll(abs(driver), lag, axis=0)).assign(driver=(("time", "lat", "lon"), driver))
    train, inputs = data.isel(time=slice(500)), {role: "driver"}
    hybrid = fit_quickly(train, "mslkstnet", blocks=1, max_steps=100, validation=0.15, **inputs)
    assert compute_rmse(hybrid, data) < 0.7 * compute_rmse(fit_quickly(train, "linear", **inputs), data)


def test_static_fields_affect_forecast():
    height = np.random.default_rng(0).normal(size=(6, 6))
    data = make_grid(height + 0 * generate_red_noise(40, (6, 6))).assign(height=(("lat", "lon"), height))
    forecasts = [
        fit_quickly(dataset, "mslkstnet", static="height", **NETWORK_ONLY).predict(dataset)["t2m"]
        for dataset in (data, data.assign(height=-data["height"]))
    ]
    assert not np.allclose(*forecasts)


def test_training_without_signal_stops_early_and_equals_baseline():
    data = make_grid(generate_red_noise(300))
    model = fit_quickly(data, "mslkstnet", blocks=1, max_steps=5000, validation=0.15, patience=2)
    assert model.plan["max_steps"] < 500
    assert "no significant improvement" in " ".join(model.notes)
    xr.testing.assert_equal(model.predict(data), fit_quickly(data, "linear").predict(data))


@pytest.mark.parametrize("options", [{"blocks": 1}, SMALL_PAPER_PRESET])
def test_plan_reproduces_fit_with_time_budget(options, monkeypatch):
    """The clock is a counter, so the budget expires after a fixed number of reads."""
    clock_reads = itertools.count()
    for target in (
        "fieldcast.training.config.monotonic",
        "fieldcast.core.context.monotonic",
        "fieldcast.forecasters.pipeline.monotonic",
        "fieldcast.forecasters.composite.monotonic",
        "fieldcast.forecasters.neural.trainer.monotonic",
    ):
        monkeypatch.setattr(target, lambda: next(clock_reads))
    data = make_temperature()
    model = fc.fit(data, "mslkstnet", history=4, horizon=3, batch_size=2, time_budget=150, **options)
    assert 100 < next(clock_reads) <= 155
    assert 10 < model.plan["max_steps"] < 75
    repeated = fc.fit(data, "mslkstnet", **model.plan)
    weights = [
        next(
            forecaster.weights
            for forecaster in iter_stages(fitted.forecaster)
            if hasattr(forecaster, "weights") and isinstance(forecaster.weights, dict)
        )
        for fitted in (model, repeated)
    ]
    np.testing.assert_equal(*weights)
    xr.testing.assert_identical(repeated.predict(data), model.predict(data))


def test_seed_determines_fit_and_preserves_global_generator():
    data, state = make_temperature(), torch.get_rng_state()
    first, same, other = (fit_quickly(data, "mslkstnet", seed=seed).predict(data) for seed in (1, 1, 2))
    assert first.equals(same)
    assert not first.equals(other)
    assert torch.equal(state, torch.get_rng_state())


def test_paper_preset_builds_published_network_on_standardized_input():
    model = fit_quickly(make_temperature(30, (8, 8)), "mslkstnet", preset="paper", history=12, horizon=12, max_steps=1)
    assert list(model.summary()["stage"]) == ["bounded", "standardised", "neural"]
    assert model.n_parameters == 7_567_121  # counted on the same network in plain torch.nn


@pytest.mark.parametrize(("history", "horizon"), [(7, 3), (3, 10)])
def test_paper_preset_accepts_any_shapes_and_inputs(history, horizon):
    data = make_temperature(40, (5, 9))
    data = data.assign(wind=data["t2m"] ** 2, sun=data["t2m"] ** 3, height=data["t2m"][0].drop_vars("time"))
    data["t2m"][-horizon:] = np.nan
    inputs = {"covariates": "wind", "known": "sun", "static": "height", "batch_size": 1}
    model = fit_quickly(data, "mslkstnet", history=history, horizon=horizon, **inputs, **SMALL_PAPER_PRESET)
    assert np.isfinite(model.predict(data)["t2m"]).sum() == horizon * 45


def test_immediate_divergence_raises_error():
    with pytest.raises(fc.FieldcastError, match="diverged"):
        fit_quickly(make_temperature(), "mslkstnet", learning_rate=1e30, max_steps=10)


def test_masked_mse_ignores_missing_targets():
    value = torch.tensor([1.0, 5.0, 2.0], requires_grad=True)
    loss = compute_masked_mse(value, torch.tensor([0.0, torch.nan, 5.0]))
    loss.backward()
    assert loss.item() == 5
    assert value.grad.tolist() == [1, 0, -3]


def test_one_cycle_schedule_matches_torch():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=1000)
    config = TrainingConfig(schedule="one-cycle", learning_rate=1e-3)
    for step in range(999):
        assert config.compute_learning_rate(step, step / 1000) == pytest.approx(schedule.get_last_lr()[0], abs=1e-5)
        optimizer.step()
        schedule.step()
