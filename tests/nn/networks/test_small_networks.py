"""The MLP and the residual CNN of the GSTARIMA hybrids."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from fieldcast.nn.layers.series import CausalConvolution, pool_steps
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.convolutional.residual_cnn import ResidualCNN, ResidualCNNSettings
from fieldcast.nn.networks.pointwise.mlp import MLP, MLPSettings

GRID = Shapes(history=7, horizon=2, inputs=2, outputs=3, grid=(5, 6), known=2, static=1)
STATIONS = replace(GRID, grid=(5, 1), stations=True)
NETWORKS = {
    "mlp": lambda shapes: MLP(shapes, MLPSettings()),
    "cnn": lambda shapes: ResidualCNN(shapes, ResidualCNNSettings(layers=2, keep_newest=True)),
}


def make_batch(shapes):
    return Batch(
        torch.randn(3, shapes.history, shapes.inputs, *shapes.grid, requires_grad=True),
        torch.randn(3, shapes.horizon, shapes.known, *shapes.grid, requires_grad=True),
        torch.randn(3, shapes.static, *shapes.grid, requires_grad=True),
    )


@pytest.mark.parametrize(("steps", "size", "dilation"), [(9, 3, 1), (9, 2, 4), (1, 3, 2), (5, 1, 1)])
def test_causal_convolution_matches_left_padded_torch_convolution(steps, size, dilation):
    layer, series = CausalConvolution(2, 5, size, dilation=dilation), torch.randn(4, steps, 2)
    padded = functional.pad(series.mT, ((size - 1) * dilation, 0))
    expected = functional.conv1d(padded, layer.weight.unflatten(1, (size, 2)).mT, layer.bias, dilation=dilation)
    torch.testing.assert_close(layer(series), expected.mT)


def test_pooling_aligns_to_latest_step():
    assert pool_steps(torch.tensor([-7.0, 1, 4, 3, 2])[:, None], 2).ravel().tolist() == [-7, 4, 3]


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("shapes", [GRID, STATIONS, Shapes(1, 120, 1, 1, (1, 1))])
def test_all_inputs_and_parameters_get_gradients(name, shapes):
    network, batch = NETWORKS[name](shapes), make_batch(shapes)
    value = network(batch).value
    assert value.shape == (3, shapes.horizon, shapes.outputs, *shapes.grid)
    value.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())
    assert all(part.grad.abs().sum(0).all() for part in (batch.history, batch.known, batch.static))


@pytest.mark.parametrize(
    ("name", "shapes", "expected_location_count"),
    [("mlp", GRID, 1), ("mlp", STATIONS, 1), ("cnn", STATIONS, 1), ("cnn", replace(STATIONS, stations=False), 3)],
)
def test_only_cnn_on_grid_reads_other_locations(name, shapes, expected_location_count):
    batch = make_batch(shapes)
    NETWORKS[name](shapes)(batch).value[0, :, :, 2, 0].sum().backward()
    assert batch.history.grad.abs().sum((1, 2)).count_nonzero() == expected_location_count
    assert batch.history.grad[0, :, :, 2, 0].any()


def test_mlp_matches_equation_5_per_location():
    network, batch = NETWORKS["mlp"](GRID), make_batch(GRID)
    first, first_bias, second, second_bias, last, last_bias = network.parameters()
    inputs = torch.cat([part[1, ..., 3, 4].ravel() for part in (batch.history, batch.known, batch.static)])
    expected = last @ (second @ (first @ inputs + first_bias).relu() + second_bias).relu() + last_bias
    torch.testing.assert_close(network(batch).value[1, ..., 3, 4].ravel(), expected)


def test_cnn_matches_convolution_relu_pooling_and_dense_layers():
    shapes = Shapes(8, 2, 3, 1, (5, 1), stations=True)
    network, batch = ResidualCNN(shapes, ResidualCNNSettings()), make_batch(shapes)
    kernel, bias, hidden, hidden_bias, last, last_bias = network.parameters()
    series = functional.pad(batch.history[1, :, :, 3, 0].T, (2, 0))
    pooled = functional.max_pool1d(functional.conv1d(series, kernel.unflatten(1, (3, 3)).mT, bias).relu(), 2)
    expected = last @ (hidden @ pooled.T.ravel() + hidden_bias).relu() + last_bias
    torch.testing.assert_close(network(batch).value[1, :, 0, 3, 0], expected)


def test_dilation_widens_cnn_receptive_field():
    network = ResidualCNN(STATIONS, ResidualCNNSettings(layers=3, kernel_size=2))
    series = torch.randn(20, 10, 2, requires_grad=True)
    network.temporal(series)[:, -1].sum().backward()
    assert series.grad.any(2).any(0).tolist() == [False] * 2 + [True] * 8


@pytest.mark.parametrize("keep_newest", [False, True])
def test_cnn_pooling_is_order_invariant_unless_keep_newest(keep_newest):
    shapes = Shapes(2, 1, 1, 1, (5, 1), stations=True)
    network = ResidualCNN(shapes, ResidualCNNSettings(kernel_size=1, keep_newest=keep_newest))
    batch = make_batch(shapes)
    swapped = replace(batch, history=batch.history.flip(1))
    assert torch.allclose(network(batch).value, network(swapped).value, atol=1e-6) != keep_newest
