"""Compare Memory in Memory with its paper's equations."""

import pytest
import torch
from torch.nn import functional

from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.recurrent.mim import MIM, MIMSettings


@pytest.fixture
def network():
    return MIM(Shapes(4, 3, 2, 2, (5, 6)), MIMSettings(patch=1, layers=3, width=4, kernel_size=3))


def apply_convolution(layer, *parts):
    return functional.conv2d(torch.cat(parts, 1), layer.weight, layer.bias, padding="same")


def apply_inner_module(module, first, second, memory):
    """Apply MIM-N or MIM-S, and return its output and memory."""
    i, f, g, o = apply_convolution(module.gates, first, second).chunk(4, 1)
    to_i, to_f, to_o = module.peepholes
    memory = (f + to_f * memory).sigmoid() * memory + (i + to_i * memory).sigmoid() * g.tanh()
    return (o + to_o * memory).sigmoid() * memory.tanh(), memory


def apply_mim_block(layer, x, x_before, state, m):
    h, c, d, n, s = state
    d, n = apply_inner_module(layer.non_stationary, x - x_before, d, n)
    t, s = apply_inner_module(layer.stationary, d, c, s)
    x_i, x_f, x_g = apply_convolution(layer.from_input, x).chunk(3, 1)
    h_i, h_g = apply_convolution(layer.from_hidden, h).chunk(2, 1)
    m_i, m_f, m_g = apply_convolution(layer.from_shared, m).chunk(3, 1)
    c = t + (x_i + h_i).sigmoid() * (x_g + h_g).tanh()
    m = (x_f + m_f).sigmoid() * m + (x_i + m_i).sigmoid() * (x_g + m_g).tanh()
    h = apply_convolution(layer.output.gate, x, h, c, m).sigmoid() * apply_convolution(layer.output.fusion, c, m).tanh()
    return (h, c, d, n, s), m


def test_mim_matches_equations(network):
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    frames = torch.randn(4, 2, 2, 5, 6)
    state = network.initial_state(frames[0])
    m = torch.zeros(2, 4, 5, 6)
    first, second, third = state.bottom, (m,) * 5, (m,) * 5
    for frame in frames:
        first_before, second_before = first[0], second[0]
        first, m, _ = network.bottom(frame, first, m)
        second, m = apply_mim_block(network.blocks[0], first[0], first_before, second, m)
        third, m = apply_mim_block(network.blocks[1], second[0], second_before, third, m)
        state = network.step(frame, state, None)
        torch.testing.assert_close(network.decode(state, None), third[0])


def test_mim_parameters_get_gradients(network):
    batch = Batch(torch.randn(2, 4, 2, 5, 6), torch.zeros(2, 3, 0, 5, 6), torch.zeros(2, 0, 5, 6))
    network(batch).value.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())


def test_mim_matches_published_size():
    with torch.device("meta"):
        network = MIM(Shapes(10, 10, 1, 1, (64, 64)), MIMSettings())
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(38.0e6, rel=0.02)
