"""Contract tests for every network as `fit` builds it. Registry entries are included automatically."""

from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from support.fields import fit_quickly, generate_red_noise, make_record, make_temperature
from support.space_time import make_station_dataset, simulate_starma

import fieldcast as fc
from fieldcast.core.prediction import PredictionRequest
from fieldcast.forecasters.config import PipelineConfig
from fieldcast.forecasters.neural.config import PhysicsLossConfig, TrainingConfig
from fieldcast.forecasters.registry import MODELS
from fieldcast.io.options import ReadOptions
from fieldcast.nn.architecture import ProblemSize
from fieldcast.nn.objectives import MeanSquaredErrorObjective

NETWORKS = [name for name, spec in MODELS.items() if spec.is_network]
parametrize_all_networks = pytest.mark.parametrize("model", NETWORKS)
parametrize_point_networks = pytest.mark.parametrize(
    "model", [name for name in NETWORKS if not MODELS[name].is_generative]
)


@cache
def get_trained_network(model):
    """Return (network, batch, target) after a few training steps. The batch has every kind of input."""
    data = make_temperature(80, (9, 11))
    data["sun"] = data["t2m"].copy(data=generate_red_noise(80, (9, 11), seed=1)).drop_attrs(deep=False)
    data["t2m"][:, 0, 0], data["t2m"][::7, 3, 3] = np.nan, np.nan
    captured = []

    class CapturingObjective(MeanSquaredErrorObjective):
        def compute_loss(self, network, batch, target):
            captured.append((network, batch, target))
            return super().compute_loss(network, batch, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "fieldcast.forecasters.neural.forecaster.NeuralForecaster._build_objective", lambda _: CapturingObjective()
        )
        fit_quickly(data, model, target="t2m", known="sun", batch_size=4, precision="float32", learning_rate=0.03)
    return captured[-1]


@parametrize_point_networks
def test_network_parameters_get_gradients(model):
    network, batch, target = get_trained_network(model)
    network.train().zero_grad()
    MeanSquaredErrorObjective().compute_loss(network, batch, target).backward()
    without_gradient = [
        name for name, parameter in network.named_parameters() if parameter.grad is None or not parameter.grad.any()
    ]
    assert not without_gradient
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@parametrize_point_networks
@torch.no_grad()
def test_network_forecast_is_independent_of_batch(model):
    network, batch, _ = get_trained_network(model)
    batched = network.eval()(batch).value
    single = replace(batch, history=batch.history[2:3], known=batch.known[2:3], static=batch.static[2:3])
    assert batched.std() > 1e-4
    torch.testing.assert_close(network(single).value, batched[2:3], atol=1e-3 * batched.std(), rtol=0)


@parametrize_point_networks
@torch.no_grad()
def test_network_forecast_ignores_future_frames_in_evaluation(model):
    network, batch, target = get_trained_network(model)
    without_teacher = network.eval()(batch).value
    for teacher in (target, 100 * torch.randn_like(target)):
        torch.testing.assert_close(network(replace(batch, teacher=teacher, progress=1.0)).value, without_teacher)


@parametrize_point_networks
def test_paper_preset_trains_reproducibly(model):
    """Uses the published depth with reduced widths. CrevNet's published width is already 2."""
    data, settings = make_temperature(40, (8, 8)), fc.models(model).index
    narrow_widths = {name: 16 for name in settings if name.endswith("width") and model != "crevnet"}
    fitted = fit_quickly(data, model, preset="paper", history=2, horizon=2, max_steps=2, batch_size=2, **narrow_widths)
    forecast = fitted.predict(data)["t2m"]
    assert np.isfinite(forecast).all()
    np.testing.assert_array_equal(fc.fit(data, model, **fitted.plan).predict(data)["t2m"], forecast)


@parametrize_point_networks
@pytest.mark.parametrize("trainable_layer_type", ["Norm", "Conv"])
def test_network_trains_with_frozen_layers(model, trainable_layer_type):
    """If only the norms are trainable, the first one's input has no gradient, which crashes torch's group norm."""
    network, batch, target = get_trained_network(model)
    network = deepcopy(network).train().requires_grad_(False)
    network.zero_grad()
    for layer in [
        network.network.head,
        *(module for module in network.modules() if trainable_layer_type in type(module).__name__),
    ]:
        layer.requires_grad_(True)
    MeanSquaredErrorObjective().compute_loss(network, batch, target).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.requires_grad)


@parametrize_point_networks
def test_network_supports_quantile_head_and_mc_dropout(model):
    """Uses two targets, and every option that reads or feeds back one output per target."""
    data, settings = make_temperature(40, (5, 6)), fc.models(model).index
    data["dew"] = data["t2m"] - generate_red_noise(40, (5, 6), seed=1).astype("float32")
    data["t2m"][::7, 3, 3] = np.nan
    options = {"sampling": "reverse", "history_loss": True, "difference_loss": 1} if "sampling" in settings else {}
    options |= {"residuals_only": False, "echoes": (5, 6), "batch_size": 2, "max_steps": 2, "calibration": False}
    fitted = fit_quickly(data, model, target=["t2m", "dew"], objective="quantile", mc_dropout=0.2, **options)
    record, origins = make_record(data, target=["t2m", "dew"]), np.array([30, 40])
    prediction = fitted.forecaster.predict_distribution(
        record, origins, PredictionRequest((0.001, 0.3, 0.5, 0.9), members=2)
    )
    np.testing.assert_array_equal(prediction.forecast, fitted.forecaster.predict(record, origins))
    assert prediction.offsets.shape == (4, 2, 3, 2, 30)
    assert (np.diff(prediction.offsets, axis=0) > 0).all()
    assert (prediction.draws[0] != prediction.draws[1]).mean() > 0.9


@parametrize_all_networks
def test_preset_options_exist_and_do_not_collide_with_read_options(model):
    architecture = MODELS[model].load()
    allowed_options = {*architecture.settings.model_fields, *TrainingConfig.model_fields}
    assert set(architecture.settings.model_fields).isdisjoint(
        {*TrainingConfig.model_fields, *PhysicsLossConfig.model_fields}
    )
    assert allowed_options.isdisjoint(ReadOptions.model_fields)
    for preset, accelerated in product(architecture.presets.values(), (False, True)):
        assert set(preset(ProblemSize((64, 64), 20_000, accelerated, (24, 168)))) <= allowed_options | set(
            PipelineConfig.model_fields
        )


@parametrize_all_networks
def test_network_supports_or_rejects_stations(model):
    data = make_station_dataset(simulate_starma(80, 5))
    if MODELS[model].stations:
        assert np.isfinite(fit_quickly(data, model).predict(data)["z"]).all()
    else:
        with pytest.raises(fc.FieldcastError, match="needs a grid"):
            fit_quickly(data, model)
