"""Compare the SimVP family's translators with the benchmarks' reference networks and manually computed values."""

import copy
from dataclasses import replace
from importlib import import_module
from math import e, log, nan
from pathlib import Path

import pytest
import torch
from support.networks import build_network, make_batch, make_shapes

from fieldcast.core.errors import OptionError
from fieldcast.nn.networks.convolutional.tau import compute_differential_divergence

PUBLISHED_PARAMETER_COUNTS = {"simvp": 58.0e6, "simvp-gsta": 46.8e6, "simvp-van": 44.5e6, "tau": 44.7e6}
parametrize_models = pytest.mark.parametrize("name", PUBLISHED_PARAMETER_COUNTS)


@pytest.fixture
def reference_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[4] / "benchmarks")
    return import_module("plain_simvp")


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


@parametrize_models
def test_paper_preset_matches_published_size(name, reference_module):
    with torch.device("meta"):
        actual = build_network(name, make_shapes(10, 10, grid=(64, 64)), "paper")
        reference = reference_module.SIMVP[name]()
    assert count_parameters(actual) == count_parameters(reference)
    assert count_parameters(actual) == pytest.approx(PUBLISHED_PARAMETER_COUNTS[name], rel=0.005)


@parametrize_models
def test_translator_matches_reference_values_and_gradients(name, reference_module, monkeypatch):
    for constant, value in {"STACKED": 24, "WIDTH": 32, "BLOCKS": 3}.items():
        monkeypatch.setattr(reference_module, constant, value)
    actual = build_network(name, make_shapes(3, 3), "paper", encoder_width=8, width=32, blocks=3).translator
    reference = reference_module.SIMVP[name]().translator
    pairs = list(zip(actual.parameters(), reference.parameters(), strict=True))
    with torch.no_grad():
        for parameter, reference_parameter in pairs:
            parameter.copy_(reference_parameter.add_(0.2 * torch.randn_like(reference_parameter)).view(parameter.shape))
    features, weights = torch.randn(2, 2, 24, 11, 12)
    value, expected = actual(features), reference(features)
    assert (value - expected).norm() < 1e-4 * expected.norm()
    ((value + expected) * weights).sum().backward()
    gradient, expected_gradient = (
        torch.cat([tensor.grad.flatten() for tensor in side]) for side in zip(*pairs, strict=True)
    )
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


@parametrize_models
@pytest.mark.parametrize(("history", "horizon", "width"), [(1, 1, 16), (3, 2, 7)])
def test_bfloat16_forecast_is_close_to_float64(name, history, horizon, width):
    shapes = make_shapes(history, horizon, known=2, static=1, outputs=2)
    network = build_network(name, shapes, "paper", width=width, encoder_width=4, blocks=2, layer_scale=0.5)
    float64_network, batch = copy.deepcopy(network).double(), make_batch(shapes, teacher=True)
    float64_inputs = {part: getattr(batch, part).double() for part in ("history", "known", "static")}
    expected = float64_network(replace(batch, **float64_inputs)).value
    with torch.autocast("cpu", torch.bfloat16):
        prediction = network.to(memory_format=torch.channels_last)(batch)
    assert prediction.value.dtype == torch.float32
    assert (prediction.value - expected).norm() < 0.1 * expected.norm()
    sum(prediction.losses.values(), prediction.value.square().mean()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("sizes", ["3,4", (), 0])
def test_invalid_kernel_sizes_are_rejected(sizes):
    with pytest.raises(OptionError, match="kernel_sizes"):
        build_network("simvp", make_shapes(), kernel_sizes=sizes)


def make_frames(*rows):
    return torch.tensor(rows)[None, :, None, None]


def test_divergence_matches_kl_of_lead_differences():
    value, truth = make_frames([5.0, 1.0], [5.5, 1.0]), make_frames([0.0, 2.0], [3.0, 5.0])
    probabilities = e / (1 + e), 1 / (1 + e)  # the true change is uniform
    expected = sum(probability * log(probability / 0.5) for probability in probabilities) / 2
    assert compute_differential_divergence(value, truth, 0.5).item() == pytest.approx(expected, rel=1e-5)


def test_divergence_ignores_missing_cells_and_frames():
    value, truth = torch.randn(2, 2, 4, 1, 3, 5)
    expected = compute_differential_divergence(value[:, :3, ..., 1:], truth[:, :3, ..., 1:], 0.1)
    truth[:, 3], truth[..., 0] = nan, nan
    loss = compute_differential_divergence(value.requires_grad_(), truth, 0.1)
    torch.testing.assert_close(loss, expected)
    loss.backward()
    assert value.grad.isfinite().all()
    assert value.grad.any()
    assert not value.grad[truth.isnan()].any()
    assert compute_differential_divergence(value, torch.full_like(truth, nan), 0.1) == 0


def test_tau_adds_weighted_divergence_only_with_targets():
    network = build_network("tau", make_shapes(), width=8, encoder_width=8)
    batch = make_batch(make_shapes(), teacher=True)
    prediction = network(batch)
    expected = 0.1 * compute_differential_divergence(prediction.value, batch.teacher, 0.1)
    assert prediction.losses["divergence"] == expected > 0
    assert not network(replace(batch, teacher=None)).losses
