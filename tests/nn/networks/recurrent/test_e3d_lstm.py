"""Compare E3D-LSTM with its paper's equations."""

import pytest
import torch
from einops import rearrange
from torch.nn import functional

from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.recurrent.e3d_lstm import E3DLSTM, E3DLSTMSettings


def build_e3d_lstm(**settings):
    return E3DLSTM(Shapes(4, 3, 2, 2, (4, 6)), E3DLSTMSettings(patch=1, layers=2, width=4, kernel_size=3, **settings))


def apply_conv3d(layer, *parts):
    """Apply `layer` as a 3D convolution to (batch, channel, time, y, x) tensors, oldest step first."""
    weight = rearrange(layer.weight, "o (t c) y x -> o c t y x", t=2).flip(2)
    return functional.conv3d(functional.pad(torch.cat(parts, 1), (1, 1, 1, 1, 1, 0)), weight, layer.bias)


def compute_recall(gate, past, tile):
    queries, memories = gate.flatten(2).mT, torch.cat(past, 2).flatten(2).mT
    tile_ids = (torch.arange(4)[:, None] // tile * 6 + torch.arange(6) // tile).ravel()
    is_other_tile = tile_ids.repeat(2)[:, None] != tile_ids.repeat(2 * len(past))
    weights = (queries @ memories.mT).masked_fill(is_other_tile, -torch.inf).softmax(2)
    return (weights @ memories).mT.reshape(gate.shape)


def apply_eidetic_cell(cell, x, h, past, m, tile):
    i, r, g = apply_conv3d(cell.temporal, x, h).chunk(3, 1)
    total = past[-1] + compute_recall(r.sigmoid(), past, tile)
    c = i.sigmoid() * g.tanh() + functional.layer_norm(total, total.shape[1:])
    i, f, g = apply_conv3d(cell.spatial, x, m).chunk(3, 1)
    m = i.sigmoid() * g.tanh() + f.sigmoid() * m
    fused = functional.conv3d(torch.cat([c, m], 1), cell.output.fusion.weight[..., None])
    return apply_conv3d(cell.output.gate, x, h, c, m).sigmoid() * fused.tanh(), c, m


@pytest.mark.parametrize(("steps", "tile"), [(None, None), (2, None), (None, 2)])
def test_e3d_lstm_matches_equations(steps, tile):
    network = build_e3d_lstm(recall_steps=steps, recall_tile=tile).double()
    clip = functional.pad(torch.randn(3, 2, 5, 4, 6).double(), (0, 0, 0, 0, 1, 0))
    state = network.initial_state(clip[:, :, 0])
    m = clip.new_zeros(3, 4, 2, 4, 6)
    hidden, past = [m, m], [[m], [m]]
    for time in range(5):
        x = clip[:, :, time : time + 2]
        for layer, cell in enumerate(network.cells):
            x, c, m = apply_eidetic_cell(cell, x, hidden[layer], past[layer][-(steps or 99) :], m, tile or 99)
            hidden[layer], past[layer] = x, [*past[layer], c]
        state = network.step(clip[:, :, time + 1], state, None)
        torch.testing.assert_close(network.decode(state, None), torch.cat([x[:, :, 1], x[:, :, 0]], 1))


def test_e3d_lstm_parameters_get_gradients():
    network = build_e3d_lstm()
    batch = Batch(torch.randn(2, 4, 2, 4, 6), torch.zeros(2, 3, 0, 4, 6), torch.zeros(2, 0, 4, 6))
    network(batch).value.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())


def test_e3d_lstm_matches_published_size():
    """A layer has 7 kernels of 2 x 5 x 5 on its input and 9 on its states."""
    with torch.device("meta"):
        network = E3DLSTM(Shapes(10, 10, 1, 1, (64, 64)), E3DLSTMSettings())
    kernels = sum(50 * 128 * (7 * inputs + 9 * 128) for inputs in (16, 128, 128, 128))
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(kernels, rel=0.005)
