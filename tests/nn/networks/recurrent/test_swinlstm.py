"""SwinLSTM's cell, receptive field and resolutions."""

import pytest
import torch

from fieldcast.core.errors import OptionError
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses
from fieldcast.nn.networks.recurrent.swinlstm import SwinLSTM, SwinLSTMSettings


def build_swinlstm(**settings):
    return SwinLSTM(Shapes(1, 1, 1, 1, (12, 12)), SwinLSTMSettings(**{"width": 8, "drop_path": 0} | settings))


def test_swin_cell_matches_simplified_lstm():
    network = build_swinlstm(depths=(4,), heads=(2,))
    cell, (features, hidden, memory) = network.cells[0], torch.randn(3, 2, 6, 6, 8)
    tokens = features
    for index, context in enumerate([hidden, features]):
        block = cell.unshifted[index]
        tokens = tokens + block.attention(cell.fusions[index](torch.cat([block.norm(tokens), block.norm(context)], -1)))
        tokens = cell.shifted[index](tokens + block.feed_forward(tokens))
    expected = tokens.sigmoid() * (memory + tokens.tanh())
    (zero_state,) = network.initial_state(torch.zeros(2, 4, 6, 6)).memories
    new_state = cell(features, zero_state._replace(hidden=hidden, cell=memory))
    torch.testing.assert_close(tuple(new_state), (tokens.sigmoid() * expected.tanh(), expected))


def test_receptive_field_covers_window_and_overlapping_shifted_windows():
    network, frame = build_swinlstm(patch=1, depths=(2,), heads=(2,)), torch.randn(1, 1, 12, 12, requires_grad=True)
    state = network.step(frame, network.initial_state(frame), AuxiliaryLosses(False))
    state.top[0, 3, 0].sum().backward()
    expected = torch.zeros(12, 12, dtype=torch.bool)
    expected[:8, :4] = True
    assert torch.equal(frame.grad[0, 0] != 0, expected)


def test_deep_swinlstm_merges_and_expands_patches():
    network, frame = build_swinlstm(), torch.randn(2, 4, 8, 16)
    state = network.step(frame, network.initial_state(frame), AuxiliaryLosses(False))
    shapes = [cell_state.cell.shape[1:] for cell_state in state.memories]
    assert shapes == [(8, 16, 8), (4, 8, 16), (2, 4, 32), (4, 8, 16)]
    assert state.top.shape == (2, 8, 16, 8)


def test_swinlstm_parameters_get_gradients_on_minimum_grid():
    network = SwinLSTM(Shapes(2, 2, 1, 1, (16, 16)), SwinLSTMSettings(width=8, depths=(2,) * 4, drop_path=0))
    grid = (network.min_side,) * 2
    batch = Batch(torch.randn(2, 2, 1, *grid), torch.zeros(2, 2, 0, *grid), torch.zeros(2, 0, *grid))
    network(batch).value.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())


@pytest.mark.parametrize(("heads", "message"), [((4,), "same length"), ((3, 8, 8, 4), "divide its width")])
def test_swinlstm_settings_reject_incompatible_heads(heads, message):
    with pytest.raises(OptionError, match=message):
        SwinLSTMSettings.parse({"heads": heads})
