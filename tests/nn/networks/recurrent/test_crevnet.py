"""Invertibility of CrevNet's autoencoder and predictors."""

import pytest
import torch

from fieldcast.nn.layers.cells import CellState
from fieldcast.nn.layers.special_cells import ReversiblePredictor, TwoWayAutoencoder
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses
from fieldcast.nn.networks.recurrent.crevnet import CrevNet, CrevNetSettings


def test_autoencoder_inverse_recovers_input():
    autoencoder, frame = TwoWayAutoencoder(2, (4, 5, 3)).double(), torch.randn(2, 4, 8, 12).double()
    halves = autoencoder(frame)
    assert [half.shape for half in halves] == [(2, 32, 2, 3)] * 2
    torch.testing.assert_close(autoencoder.inverse(halves), frame)


def test_autoencoder_mixes_cells_and_preserves_volume():
    autoencoder = TwoWayAutoencoder(1, (2, 1)).double()
    jacobian = torch.autograd.functional.jacobian(
        lambda cells: torch.cat(autoencoder(cells.view(1, 2, 4, 4))).flatten(), torch.randn(32).double()
    )
    assert jacobian.count_nonzero() > jacobian.numel() / 2
    assert jacobian.det().abs().item() == pytest.approx(1)


def test_reversible_predictor_is_invertible_given_previous_state():
    predictor, (first, second, hidden, cell, shared) = ReversiblePredictor(4, 3), torch.randn(5, 2, 4, 5, 6)
    (mixed, unchanged), _, _ = predictor((first, second), CellState(hidden, cell), shared)
    new_hidden = predictor.cell(unchanged, CellState(hidden, cell), shared).state.hidden
    gate = predictor.attention[2](predictor.attention[0](new_hidden).relu()).sigmoid()
    torch.testing.assert_close((unchanged, (mixed - gate * new_hidden) / (1 - gate)), (first, second))


def test_crevnet_with_zero_attention_gates_is_identity():
    network = CrevNet(Shapes(1, 1, 3, 1, (4, 4)), CrevNetSettings(patch=1, blocks=(2, 1), layers=2))
    for predictor in network.predictors:
        predictor.attention[2].bias.data.fill_(-100)
    frame, losses = torch.randn(2, 3, 4, 4), AuxiliaryLosses(False)
    decoded = network.decode(network.step(frame, network.initial_state(frame), losses), losses)
    torch.testing.assert_close(decoded, torch.cat([frame, torch.zeros(2, 1, 4, 4)], 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layers", [1, 2])
def test_crevnet_parameters_get_gradients_with_zero_padded_channels(layers):
    network = CrevNet(Shapes(4, 3, 1, 1, (8, 8)), CrevNetSettings(width=8, blocks=(2,), layers=layers))
    batch = Batch(torch.randn(2, 4, 1, 8, 8), torch.zeros(2, 3, 0, 8, 8), torch.zeros(2, 0, 8, 8))
    network(batch).value.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())
