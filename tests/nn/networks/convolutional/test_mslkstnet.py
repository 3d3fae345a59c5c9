"""Compare MSLKSTNet with the benchmarks' reference network and with torch's operators in float64."""

import copy
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError
from support.networks import make_batch

from fieldcast.nn.layers import convolution, normalization
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.convolutional import simvp
from fieldcast.nn.networks.convolutional.mslkstnet import MSLKSTNet, MSLKSTNetSettings
from fieldcast.nn.ops import gating

SHAPES = Shapes(history=3, horizon=2, inputs=2, outputs=3, grid=(8, 12), known=2, static=1)
CASES = {
    "every input": (SHAPES, {}),
    "history alone": (Shapes(2, 2, 1, 1, (8, 4)), {}),
    "stacked": (SHAPES, {"stack_time": True, "encoder_layers": 2}),
    "odd widths": (replace(SHAPES, horizon=5), {"encoder_width": 3, "width": 7, "mlp_ratio": 1.5, "encoder_layers": 3}),
    "fewer channels than scales": (SHAPES, {"stack_time": True, "encoder_width": 3, "width": 2}),
    "no downsampling": (replace(SHAPES, grid=(5, 7)), {"encoder_layers": 1, "blocks": 1}),
    **{f"variant {variant}": (SHAPES, {"variant": variant}) for variant in range(1, 5)},
}
parametrize_cases = pytest.mark.parametrize(("shapes", "options"), CASES.values(), ids=CASES)


def build_mslkstnet(shapes, **options):
    settings = MSLKSTNetSettings(**{"encoder_width": 4, "blocks": 2, "width": 20, "layer_scale": 0.5} | options)
    return MSLKSTNet(shapes, settings).to(memory_format=torch.channels_last)


def map_batch(batch, function):
    return Batch(function(batch.history), function(batch.known), function(batch.static))


def compute_value_and_gradient(network, batch, *, bfloat16=False):
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        value = network(batch).value
    gradients = torch.autograd.grad(value.square().mean(), list(network.parameters()))
    return value, torch.cat([gradient.flatten() for gradient in gradients])


def assert_relative_error(results, expected_values, tolerance):
    for result, expected in zip(results, expected_values, strict=True):
        assert (result - expected).norm() <= tolerance * expected.norm()


def test_mslkstnet_matches_reference_values_and_gradients():
    path = Path(__file__).parents[4] / "benchmarks" / "plain_mslkstnet.py"
    reference = runpy.run_path(str(path))["PlainMSLKSTNet"](12)
    shapes = Shapes(12, 12, 1, 1, (16, 24))
    network, batch = MSLKSTNet(shapes, MSLKSTNetSettings()), make_batch(shapes, 2)
    pairs = list(zip(network.named_parameters(), reference.parameters(), strict=True))

    def convert_layout(name, parameter, reference_parameter):
        if name.startswith(("decoder.0.convolution", "decoder.2.convolution")):
            reference_parameter = reference_parameter.unflatten(0, (-1, 4)).transpose(0, 1)
        return reference_parameter.reshape(parameter.shape)

    with torch.no_grad():
        for (name, parameter), reference_parameter in pairs:
            reference_parameter.add_(0.02 * torch.randn_like(reference_parameter))
            parameter.copy_(convert_layout(name, parameter, reference_parameter))
    value, expected = network(batch).value[:, :, 0], reference(batch.history[:, :, 0])
    torch.testing.assert_close(value, expected)
    (value.square().sum() + expected.square().sum()).backward()
    for (name, parameter), reference_parameter in pairs:
        assert_relative_error([parameter.grad], [convert_layout(name, parameter, reference_parameter.grad)], 1e-3)
    assert sum(parameter.numel() for parameter in network.parameters()) == 7_567_121


@parametrize_cases
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-4), (True, 0.1)])
def test_mslkstnet_optimized_ops_match_torch_float64(shapes, options, bfloat16, tolerance):
    network, batch = build_mslkstnet(shapes, **options), make_batch(shapes)
    exact = compute_value_and_gradient(copy.deepcopy(network).double(), map_batch(batch, torch.Tensor.double))
    value, gradient = compute_value_and_gradient(network, batch, bfloat16=bfloat16)
    assert value.shape == (3, shapes.horizon, shapes.outputs, *shapes.grid)
    assert value.dtype == torch.float32
    assert_relative_error((value, gradient), exact, tolerance)


def test_mslkstnet_fallback_ops_support_autocast(monkeypatch):
    network, batch = build_mslkstnet(SHAPES), make_batch(SHAPES)
    expected = compute_value_and_gradient(network, batch)
    for module in (convolution, normalization, gating):
        monkeypatch.setattr(module, "can_use_custom_kernels", lambda _: False)
    value, gradient = compute_value_and_gradient(network, batch, bfloat16=True)
    assert value.dtype == torch.float32
    assert_relative_error((value, gradient), expected, 0.1)


def test_mslkstnet_exported_graph_matches_eager_forecast():
    class TensorInputAdapter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = build_mslkstnet(SHAPES, blocks=1, encoder_layers=2)

        def forward(self, *parts):
            return self.network(Batch(*parts)).value

    module = TensorInputAdapter().eval()
    example, test_inputs = (
        (batch.history, batch.known, batch.static) for batch in (make_batch(SHAPES), make_batch(SHAPES))
    )
    torch.testing.assert_close(torch.export.export(module, example).module()(*test_inputs), module(*test_inputs))


@parametrize_cases
def test_mslkstnet_parameters_get_gradients(shapes, options):
    network = build_mslkstnet(shapes, **options)
    network(make_batch(shapes)).value.square().mean().backward()
    for name, parameter in network.named_parameters():
        assert parameter.grad.any(), name


@parametrize_cases
def test_mslkstnet_forecast_is_independent_of_batch(shapes, options):
    network, batch = build_mslkstnet(shapes, dropout=0.3, **options).eval(), make_batch(shapes)
    with torch.inference_mode():
        single = network(map_batch(batch, lambda part: part[1:2])).value
        torch.testing.assert_close(single, network(batch).value[1:2])


@parametrize_cases
def test_mslkstnet_chunked_forward_matches_full_batch(shapes, options, monkeypatch):
    network, batch = build_mslkstnet(shapes, **options), make_batch(shapes)
    unchunked = compute_value_and_gradient(network, batch)
    monkeypatch.setattr(simvp, "compute_chunk_size", lambda *_: 2)
    assert_relative_error(compute_value_and_gradient(network, batch), unchunked, 1e-4)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_mslkstnet_training_step_is_bitwise_deterministic(bfloat16):
    network, batch = build_mslkstnet(SHAPES), make_batch(SHAPES)
    assert_relative_error(*(compute_value_and_gradient(network, batch, bfloat16=bfloat16) for _ in range(2)), 0)


@pytest.mark.parametrize("stack_time", [False, True])
@pytest.mark.parametrize("part", ["history", "known", "static"])
def test_mslkstnet_every_input_affects_every_lead(stack_time, part):
    network, batch = build_mslkstnet(SHAPES, stack_time=stack_time).eval(), make_batch(SHAPES)
    changed = replace(batch, **{part: getattr(make_batch(SHAPES), part)})
    assert (network(batch).value != network(changed).value).any(dim=(2, 3, 4)).all()


def test_mslkstnet_known_input_affects_only_its_lead():
    network, batch = build_mslkstnet(SHAPES).eval(), make_batch(SHAPES)
    before = network(batch).value
    batch.known[:, 1] += 1
    assert (network(batch).value != before).any(dim=(0, 2, 3, 4)).tolist() == [False, True]


@pytest.mark.parametrize(("horizon", "sources"), [(3, [[0], [1], [2]]), (2, [[2], [2]])])
def test_skip_connection_uses_matching_or_last_frame(horizon, sources):
    shapes = replace(SHAPES, horizon=horizon)
    network, batch = build_mslkstnet(shapes), make_batch(shapes)
    network.translator.register_forward_hook(lambda _module, _inputs, output: output.detach())
    batch.history.requires_grad_()
    for lead, frames in enumerate(sources):
        (gradient,) = torch.autograd.grad(network(batch).value[:, lead].sum(), batch.history)
        assert gradient.any(dim=(0, 2, 3, 4)).nonzero().flatten().tolist() == frames


def test_mslkstnet_zero_head_forecasts_zero():
    network = build_mslkstnet(SHAPES)
    for parameter in network.head.parameters():
        torch.nn.init.zeros_(parameter)
    assert not network(make_batch(SHAPES)).value.any()


@pytest.mark.parametrize(("layers", "stride"), [(1, 1), (2, 2), (3, 2), (4, 4), (6, 8)])
def test_mslkstnet_trains_on_single_sample_of_minimum_grid(layers, stride):
    shapes = replace(SHAPES, grid=(stride, stride))
    network = build_mslkstnet(shapes, encoder_layers=layers)
    assert network.stride == stride
    assert all(part.isfinite().all() for part in compute_value_and_gradient(network, make_batch(shapes, 1)))


def test_mslkstnet_applies_dropout_in_training():
    network, batch = build_mslkstnet(SHAPES, dropout=0.5), make_batch(SHAPES)
    assert not torch.equal(network(batch).value, network(batch).value)


@pytest.mark.parametrize("options", [{"variant": 6}, {"blocks": 0}, {"dropout": 1}, {"layer_scale": 0}, {"depth": 3}])
def test_mslkstnet_settings_reject_invalid_values(options):
    with pytest.raises(ValidationError):
        MSLKSTNetSettings(**options)
