"""Compare STRNN with recurrences computed one cell at a time."""

from collections import defaultdict
from itertools import product

import pytest
import torch

from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.recurrent.strnn import STRNN, SpatialRNN, STRNNSettings


@pytest.fixture
def network():
    return STRNN(Shapes(4, 3, 2, 2, (5, 6)), STRNNSettings(spatial_width=3, temporal_width=4))


def scan_cells(input_term, weight, dy, dx):
    """Run the spatial recurrence one cell at a time, in the direction (`dy`, `dx`)."""
    states, output = defaultdict(lambda: torch.zeros(input_term.shape[:2])), torch.empty_like(input_term)
    for y, x in product(range(input_term.shape[2])[::dy], range(input_term.shape[3])[::dx]):
        neighbors = torch.cat([states[y, x - dx], states[y - dy, x], states[y - dy, x - dx]], 1)
        output[:, :, y, x] = states[y, x] = torch.tanh(input_term[:, :, y, x] + neighbors @ weight)
    return output


@pytest.mark.parametrize("grid", [(4, 6), (5, 2), (1, 7), (7, 1), (1, 1)])
def test_spatial_rnn_scans_from_four_corners(grid):
    layer, frame = SpatialRNN(2, 3), torch.randn(2, 2, *grid)
    corners = zip(layer.from_input(frame).chunk(4, 1), layer.from_neighbors, product((1, -1), repeat=2), strict=True)
    expected = [scan_cells(input_term, weight, *direction) for input_term, weight, direction in corners]
    torch.testing.assert_close(layer(frame), torch.cat(expected, 1))


def test_temporal_rnns_run_in_both_directions(network):
    frames = torch.randn(6, 2, 2, 5, 6)
    state = network.initial_state(frames[0])
    for frame in frames:
        state = network.step(frame, state, None)
    to_forward, to_backward = torch.stack([network.projection(network.spatial(frame)) for frame in frames]).chunk(2, 2)
    forward_hidden = backward_hidden = torch.zeros(2, 4, 5, 6)
    for time in range(6):
        forward_hidden = torch.tanh(to_forward[time] + network.forward_rnn(forward_hidden))
    for time in (5, 4, 3, 2):
        backward_hidden = torch.tanh(to_backward[time] + network.backward_rnn(backward_hidden))
    torch.testing.assert_close(network.decode(state, None), torch.cat([forward_hidden, backward_hidden], 1))


def test_strnn_parameters_get_gradients(network):
    batch = Batch(torch.randn(2, 4, 2, 5, 6), torch.zeros(2, 3, 0, 5, 6), torch.zeros(2, 0, 5, 6))
    network(batch).value.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())


def test_strnn_matches_published_size():
    network = STRNN(Shapes(10, 10, 1, 1, (64, 64)), STRNNSettings())
    spatial, temporal, head = 4 * 50 * (1 + 1 + 3 * 50), 2 * 150 * (4 * 50 + 1 + 150), 2 * 150 + 1
    assert sum(parameter.numel() for parameter in network.parameters()) == spatial + temporal + head
