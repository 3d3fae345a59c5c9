"""Quantile and Gaussian heads, deep ensembles and Monte Carlo dropout, before any calibration."""

from itertools import count

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.optimize import brentq
from support.fields import fit_quickly, generate_red_noise, make_grid, make_record, make_temperature
from torch import nn

import fieldcast as fc
from fieldcast.core.capabilities import get_spread
from fieldcast.core.prediction import PredictionRequest
from fieldcast.forecasters import pipeline
from fieldcast.forecasters.neural.ensemble import compute_mixture_quantiles
from fieldcast.nn.network import Prediction
from fieldcast.nn.objectives import QUANTILE_LEVELS, GaussianObjective, QuantileObjective

NETWORK_ONLY = {"baseline": None, "climatology": False, "calendar": False, "location_channels": 0, "calibration": False}
ORIGINS = np.array([60, 70, 80])


class TinyNetwork(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.horizon = shapes.horizon
        self.layers = nn.Sequential(
            nn.Conv2d(shapes.history * shapes.inputs, 16, 1),
            nn.BatchNorm2d(16, affine=False),
            nn.GELU(),
            nn.Conv2d(16, shapes.horizon * shapes.outputs, 1),
        )

    def forward(self, frames):
        return self.layers(frames.flatten(1, 2)).unflatten(1, (self.horizon, -1))


def fit_tiny(data, **options):
    return fc.fit(
        data, TinyNetwork, **{"history": 4, "horizon": 3, "max_steps": 4, "validation": 0} | NETWORK_ONLY | options
    )


def predict_distribution(model, data, origins=ORIGINS, **request_options):
    return model.forecaster.predict_distribution(make_record(data), origins, PredictionRequest(**request_options))


def get_networks(model):
    return pipeline.get_networks(model.forecaster)


def compute_next_std(value):
    return 3 * (1 + 0.7 * np.tanh(value / 3))


def simulate_heteroscedastic(noise, steps=200, shape=(12, 12)):
    """Simulate an AR(1) process with coefficient 0.6, whose noise scale varies over fivefold with the last value."""
    values = noise.rvs((steps, *shape), random_state=np.random.default_rng(0))
    for step in range(1, steps):
        values[step] = 0.6 * values[step - 1] + compute_next_std(values[step - 1]) * values[step]
    return make_grid(values, name="z")


@pytest.mark.parametrize(
    ("objective", "noise", "options"),
    [
        ("gaussian", stats.norm(), {}),
        ("gaussian", stats.norm(), {"baseline": "linear", "ensemble": 2, "mc_dropout": 0.05}),
        ("quantile", stats.gamma(4, loc=-2, scale=0.5), {}),
    ],
)
def test_head_recovers_known_mean_and_spread(objective, noise, options):
    data, levels, origins = simulate_heteroscedastic(noise), (0.03, 0.25, 0.5, 0.9), np.arange(170, 200)
    sizes = {"history": 1, "horizon": 1, "max_steps": 250, "width": 32, "dropout": 0, "batch_size": 8}
    model = fc.fit(data, "mlp", objective=objective, **NETWORK_ONLY | sizes | options)
    prediction = predict_distribution(model, data, origins, levels=levels)
    previous = data["z"].values[origins - 1].reshape(len(origins), -1)
    std = compute_next_std(previous)
    errors = prediction.offsets[:, :, 0, 0] / std - noise.ppf(levels)[:, None, None]
    assert np.abs(errors).mean((1, 2)).max() < 0.1
    assert np.abs((prediction.forecast[:, 0, 0] - 0.6 * previous) / std).mean() < 0.08


@pytest.mark.parametrize("head", [GaussianObjective, QuantileObjective])
def test_zero_output_gives_zero_mean_and_normal_spread(head):
    scale, levels = np.array([[1, 2], [3, 4], [5, 6]], np.float32), (1e-6, 0.05, 0.42, 0.5, 0.999)
    objective = head(scale)
    zeros = Prediction(torch.zeros(1, 3, objective.count_output_channels(2), 1, 1))
    prediction = objective.predict_mean_and_offsets(lambda _: zeros, None, levels)[:, 0, :, :, 0, 0]
    assert not prediction[0].any()
    np.testing.assert_allclose(prediction[1:], np.multiply.outer(stats.norm.ppf(levels), scale), atol=1e-5)


def test_quantiles_never_cross():
    raw = 30 * torch.randn(len(QUANTILE_LEVELS), 50, 1, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    head, levels = (
        QuantileObjective(np.ones((1, 1), np.float32)),
        tuple(sorted({1e-5, 0.03, 0.6, 0.9999, *QUANTILE_LEVELS})),
    )
    offsets = head.compute_offsets(raw, levels)
    assert (offsets.diff(dim=0) >= 0).all()
    torch.testing.assert_close(
        offsets[[levels.index(level) for level in QUANTILE_LEVELS]], head.compute_offsets(raw, QUANTILE_LEVELS)
    )


@pytest.mark.parametrize("objective", ["gaussian", "quantile"])
def test_head_narrows_on_constant_field_with_gaps(objective):
    values = np.zeros((90, 3, 3))
    values[::5, 0], values[:, 1, 1], values[:, 2, 2] = np.nan, np.nan, generate_red_noise(90, ())
    data = make_grid(values, name="z")
    prediction = predict_distribution(
        fit_tiny(data, objective=objective, max_steps=60, learning_rate=0.1), data, levels=(0.1, 0.9)
    )
    assert np.isfinite(prediction.offsets).all()
    assert np.median(np.abs(prediction.offsets)) < 0.5 * np.nanstd(values)


@pytest.mark.parametrize("known_levels", [(0.25, 0.75), QUANTILE_LEVELS])
def test_mixture_quantiles_match_inverse_cdf(known_levels):
    parts, levels = stats.norm([-3, 0, 4], [0.5, 2, 1]), (0.001, 0.2, 0.5, 0.95)
    knots = parts.ppf(np.array(known_levels)[:, None]).T[:, :, None].repeat(5000, 2).astype(np.float32)
    truth = [brentq(lambda value, level: parts.cdf(value).mean() - level, -50, 50, args=level) for level in levels]
    np.testing.assert_allclose(
        compute_mixture_quantiles(knots, known_levels, levels).T, np.tile(truth, (5000, 1)), atol=0.01
    )


def test_ensemble_averages_distinct_networks_and_caps_member_count():
    data = make_temperature(80)
    model = fit_quickly(data, "mlp", ensemble=3, calibration=False)
    prediction = predict_distribution(model, data, levels=(0.1, 0.9), members=5)
    assert prediction.offsets is None
    assert len(np.unique(prediction.draws, axis=0)) == len(prediction.draws) == 3
    np.testing.assert_allclose(prediction.draws.mean(0), 0, atol=1e-6)
    np.testing.assert_array_equal(prediction.forecast, model.forecaster.predict(make_record(data), ORIGINS))
    assert model.n_parameters > 3 * get_networks(model)[0].n_parameters


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_ensemble_divides_budget_and_plan_reproduces_it(schedule, monkeypatch):
    """The clock slows down, so each network trains for more steps than the previous one."""
    data, clock_reads, times = make_temperature(80), count(), []

    def read_clock():
        times.append(next(clock_reads) ** 0.7)
        return times[-1]

    with monkeypatch.context() as patch:
        for target in (
            "fieldcast.training.config.monotonic",
            "fieldcast.core.context.monotonic",
            "fieldcast.forecasters.neural.trainer.monotonic",
            "fieldcast.forecasters.neural.ensemble.monotonic",
        ):
            patch.setattr(target, read_clock)
        model = fit_tiny(data, ensemble=3, time_budget=60, max_steps=500, schedule=schedule, objective="gaussian")
    steps = model.plan["member_steps"]
    assert 3 < steps[0] < steps[1] < steps[2] < 500
    assert 45 < times[-1] < 63
    repeated = fc.fit(data, TinyNetwork, **model.plan)
    assert repeated.plan == model.plan
    np.testing.assert_array_equal(repeated.predict(data)["t2m"], model.predict(data)["t2m"])
    with pytest.raises(fc.FieldcastError, match="member_steps needs an ensemble"):
        fc.fit(data, TinyNetwork, **model.plan | {"ensemble": 4})


def test_dropout_members_depend_only_on_seed_and_center_on_forecast():
    data = make_temperature(80)
    model = fit_tiny(data, mc_dropout=0.2, precision="float32")
    state = torch.get_rng_state()
    prediction = predict_distribution(model, data, members=200, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(np.unique(prediction.draws, axis=0)) == 200
    assert np.abs(prediction.draws.mean(0) / prediction.draws.std(0)).max() < 0.3
    single_origin, other_seed = (
        predict_distribution(model, data, ORIGINS[1:2], members=2, seed=1),
        predict_distribution(model, data, members=2, seed=2),
    )
    np.testing.assert_allclose(single_origin.draws, prediction.draws[:2, 1:2], atol=1e-3 * prediction.draws.std())
    assert (other_seed.draws != prediction.draws[:2]).all()
    np.testing.assert_array_equal(other_seed.forecast, prediction.forecast)


def test_mc_dropout_affects_training_and_layer_dropout_gives_no_members():
    data = make_temperature(80)
    models = [fit_quickly(data, "mlp", dropout=0, mc_dropout=rate, calibration=False) for rate in (0, 1e-9, 0.5)]
    none, weak, strong = (get_networks(model)[0].weights["network.head.weight"] for model in models)
    np.testing.assert_allclose(weak, none, atol=1e-5)
    assert np.abs(strong - none).max() > 1e-4
    assert get_spread(fit_quickly(data, "mlp", dropout=0.3, calibration=False).forecaster) is None


def test_head_ensemble_and_dropout_survive_saving_with_custom_module(tmp_path):
    data, request_options = make_temperature(80), {"levels": (0.05, 0.95), "members": 5, "seed": 3}
    model = fit_tiny(data, objective="quantile", ensemble=2, mc_dropout=0.1)
    model.save(tmp_path / "model")
    before, after = (
        predict_distribution(model, data, **request_options),
        predict_distribution(fc.load(tmp_path / "model", network=TinyNetwork), data, **request_options),
    )
    assert len(np.unique(before.draws, axis=0)) == 5
    np.testing.assert_array_equal(after.draws, before.draws)
    np.testing.assert_array_equal(after.offsets, before.offsets)


def test_cli_passes_distribution_options_to_model(command_line, tmp_path):
    make_temperature(80).to_netcdf(tmp_path / "data.nc")
    options = "--objective gaussian --ensemble 2 --mc-dropout 0.1 --max-steps 2 --history 4 --horizon 2"
    command_line(f"fit {tmp_path / 'data.nc'} -o {tmp_path / 'model'} --model mlp {options}")
    configs = [network.training_config for network in get_networks(fc.load(tmp_path / "model"))]
    assert [(config.objective, config.mc_dropout) for config in configs] == [("gaussian", 0.1)] * 2


def test_mc_dropout_rejects_module_without_linear_layer():
    class Scaled(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.factor = nn.Parameter(torch.ones(1))

    with pytest.raises(fc.FieldcastError, match="acts on a last linear"):
        fc.fit(make_temperature(80), Scaled, mc_dropout=0.1, **NETWORK_ONLY)


def test_frozen_layers_keep_weights_and_running_statistics():
    def build_partly_frozen(shapes):
        module = TinyNetwork(shapes)
        module.layers = nn.Sequential(module.layers[:2].requires_grad_(False), nn.BatchNorm2d(16), *module.layers[2:])
        nn.init.constant_(module.layers[0][0].weight, 0.25)
        return module

    options = {"history": 4, "horizon": 1, "max_steps": 20, "validate_every": 5, **NETWORK_ONLY}
    weights = get_networks(fc.fit(make_grid(generate_red_noise(80), name="z"), build_partly_frozen, **options))[
        0
    ].weights
    assert (weights["network.module.layers.0.0.weight"] == 0.25).all()
    assert (weights["network.module.layers.0.1.running_var"] == 1).all()
    assert (weights["network.module.layers.1.running_var"] != 1).all()
