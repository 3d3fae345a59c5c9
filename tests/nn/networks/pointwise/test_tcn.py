"""Compare the strided TCN with dilated convolutions over all steps."""

from dataclasses import replace

import pytest
import torch
from support.networks import build_network, make_batch, make_shapes
from torch.nn import functional


def apply_dilated_convolution(layer, series, dilation):
    """Apply torch's convolution to (series, channel, time), with weight normalization and left padding."""
    taps = layer.weight.unflatten(1, (-1, series.shape[1])).mT
    weight = taps * (layer.magnitude / taps.square().sum((1, 2)).sqrt())[:, None, None]
    padded = functional.pad(series, (dilation * (taps.shape[2] - 1), 0))
    return functional.conv1d(padded, weight, layer.bias, dilation=dilation)


@pytest.mark.parametrize("history", [1, 2, 7, 12, 40])
@pytest.mark.parametrize("kernel_size", [2, 3, 7])
def test_tcn_matches_dilated_network_on_all_steps(history, kernel_size):
    shapes = make_shapes(history, inputs=2, grid=(2, 3))
    network = build_network("tcn", shapes, "paper", blocks=4, width=9, kernel_size=kernel_size)
    batch = make_batch(shapes)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    series = batch.history.permute(0, 3, 4, 2, 1).flatten(0, 2)
    for level, block in enumerate(network.blocks):
        hidden = apply_dilated_convolution(block.first, series, 2**level).relu()
        change = apply_dilated_convolution(block.second, hidden, 2**level).relu()
        series = (block.skip(series.mT).mT + change).relu()
    value, expected = network(batch).value, network.head(series[..., -1].view(3, 2, 3, -1))
    torch.testing.assert_close(value, expected)
    gradients = (
        torch.autograd.grad(output.square().mean(), list(network.parameters())) for output in (value, expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("history", "blocks", "receptive_field"),
    [(40, 2, 13), (40, 3, 29), (13, None, 13), (14, None, 14), (100, None, 100)],
)
def test_tcn_receptive_field_is_local_and_set_by_dilations(history, blocks, receptive_field):
    shapes = make_shapes(history, grid=(2, 2))
    network, batch = build_network("tcn", shapes, blocks=blocks).eval(), make_batch(shapes)
    batch.history.requires_grad_()
    network(batch).value[..., 0, 0].sum().backward()
    is_read = batch.history.grad.any(dim=(0, 2, 3, 4)).tolist()
    assert is_read == [False] * (history - receptive_field) + [True] * receptive_field
    assert batch.history.grad.any(dim=(0, 1, 2)).tolist() == [[True, False], [False, False]]


@pytest.mark.parametrize("part", ["known", "static"])
def test_tcn_known_and_static_inputs_affect_forecast_in_bfloat16(part):
    shapes = make_shapes(known=2, static=1)
    network, batch = build_network("tcn", shapes).eval(), make_batch(shapes)
    with torch.autocast("cpu", torch.bfloat16):
        before, after = (network(inputs).value for inputs in (batch, replace(batch, **{part: -getattr(batch, part)})))
    assert before.dtype == torch.float32
    assert (before != after).any(dim=(2, 3, 4)).all()


def test_tcn_applies_dropout_in_training():
    network, batch = build_network("tcn", make_shapes()), make_batch(make_shapes())
    assert not torch.equal(network(batch).value, network(batch).value)
