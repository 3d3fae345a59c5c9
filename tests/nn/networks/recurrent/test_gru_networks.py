"""Compare ConvGRU and TrajGRU with their paper's equations."""

import pytest
import torch
from torch.nn import functional

from fieldcast.nn.architecture import ProblemSize
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.recurrent import convgru, trajgru

SHAPES = Shapes(history=4, horizon=3, inputs=2, outputs=2, grid=(5, 6))
SIZES = {"patch": 1, "layers": 2, "width": 4, "kernel_size": 3}


def compute_gru_update(from_input, from_state, hidden, activation):
    """Apply Shi et al.'s equations to the input and state terms of R, Z and H'."""
    (x_r, x_z, x_h), (h_r, h_z, h_h) = from_input.chunk(3, 1), from_state.chunk(3, 1)
    reset, update = torch.sigmoid(x_r + h_r), torch.sigmoid(x_z + h_z)
    return (1 - update) * activation(x_h + reset * h_h) + update * hidden


def apply_convolution(layer, features):
    return functional.conv2d(features, layer.weight, layer.bias, padding="same")


def warp_bilinear(field, u, v):
    """Apply the paper's warp: a sum over all cells (m, n) with triangular weights."""
    rows, columns = (torch.arange(side) for side in field.shape[2:])
    row_weights = (1 - ((rows[:, None] + v)[..., None] - rows).abs()).relu()
    column_weights = (1 - ((columns + u)[..., None] - columns).abs()).relu()
    return torch.einsum("bcmn,bijm,bijn->bcij", field, row_weights, column_weights)


@pytest.mark.parametrize(
    ("name", "activation"), [("tanh", torch.tanh), ("leaky-relu", lambda values: torch.maximum(values, values / 5))]
)
def test_convgru_matches_equations(name, activation):
    cell = convgru.ConvGRU(SHAPES, convgru.ConvGRUSettings(**SIZES, activation=name)).cells[0]
    frame, hidden = torch.randn(2, 2, 5, 6), torch.randn(2, 4, 5, 6)
    expected = compute_gru_update(
        apply_convolution(cell.from_input, frame), apply_convolution(cell.from_state.gates, hidden), hidden, activation
    )
    torch.testing.assert_close(cell(frame, hidden), expected)


def test_trajgru_warps_state_along_generated_flows():
    cell = trajgru.TrajGRU(SHAPES, trajgru.TrajGRUSettings(**SIZES, links=3)).cells[0]
    links, frame, hidden = cell.from_state, torch.randn(2, 2, 5, 6), torch.randn(2, 4, 5, 6)
    links.flows.weight.data *= 10
    flows = apply_convolution(
        links.flows, functional.leaky_relu(apply_convolution(links.structure, torch.cat([frame, hidden], 1)), 0.2)
    )
    assert flows.abs().max() > 2
    from_state = links.gates.bias[:, None, None] + sum(
        functional.conv2d(warp_bilinear(hidden, *flow.unbind(1)), weight)
        for flow, weight in zip(flows.chunk(3, 1), links.gates.weight.chunk(3, 1), strict=True)
    )
    expected = compute_gru_update(apply_convolution(cell.from_input, frame), from_state, hidden, torch.tanh)
    torch.testing.assert_close(cell(frame, hidden), expected)


@pytest.mark.parametrize("architecture", [convgru.ARCHITECTURE, trajgru.ARCHITECTURE])
def test_gru_network_inputs_and_parameters_get_gradients(architecture):
    network = architecture.network(SHAPES, architecture.settings(**SIZES))
    history = torch.randn(2, 4, 2, 5, 6, requires_grad=True)
    network(Batch(history, torch.zeros(2, 3, 0, 5, 6), torch.zeros(2, 0, 5, 6))).value.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())
    assert history.grad.all()


@pytest.mark.parametrize(
    ("architecture", "state_weights"),
    [
        (convgru.ARCHITECTURE, lambda inputs: 25 * 96 * 288),
        (trajgru.ARCHITECTURE, lambda inputs: 13 * 96 * 288 + 25 * 32 * (inputs + 96 + 2 * 13)),
    ],
)
def test_gru_network_matches_published_size(architecture, state_weights):
    preset = architecture.presets["paper"](ProblemSize((64, 64), 10_000, False))
    settings = architecture.settings(**{key: preset[key] for key in preset.keys() & architecture.settings.model_fields})
    network = architecture.network(Shapes(10, 10, 1, 1, (64, 64)), settings)
    weights = sum(9 * inputs * 288 + state_weights(inputs) for inputs in (4, 96, 96))
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(weights, rel=0.002)
