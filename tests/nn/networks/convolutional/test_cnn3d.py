"""C3D's convolutions along time and space."""

from dataclasses import replace

import pytest
import torch
from support.networks import build_network, make_batch, make_shapes
from torch import nn

from fieldcast.nn.layers.periodic_padding import PeriodicConvolution3d


def test_cnn3d_matches_published_size_and_shapes():
    shapes = make_shapes(16, 1, inputs=3, grid=(112, 112))
    with torch.device("meta"):
        network = build_network("cnn3d", shapes, "paper")
        stages = [tuple(stage.shape[1:4]) for stage in network.encode(make_batch(shapes))]
    assert stages == [(64, 16, 112), (128, 16, 56), (256, 8, 28), (512, 4, 14), (512, 2, 7)]
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv3d)]
    assert [convolution.kernel_size for convolution in convolutions] == [(3, 3, 3)] * 8
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(27.7e6, rel=0.05)


@torch.no_grad()
def test_cnn3d_kernel_is_local_and_time_equivariant():
    shapes = make_shapes(9)
    network, batch = build_network("cnn3d", shapes, width=8), make_batch(shapes, samples=3)
    history = torch.zeros_like(batch.history)
    history[1, 3, 0, 4, 5] = history[2, 6, 0, 4, 5] = 1
    no_impulse, early, late = network.encode(replace(batch, history=history))[0]
    expected_mask = torch.zeros(9, 8, 12, dtype=torch.bool)
    expected_mask[2:5, 3:6, 4:7] = True
    assert torch.equal((early != no_impulse).any(0), expected_mask)
    torch.testing.assert_close(late, early.roll(3, 1))


@pytest.mark.parametrize("history", [1, 2, 5, 7])
def test_cnn3d_stages_read_latest_step_and_affect_forecast(history):
    shapes = make_shapes(history, grid=(16, 16))
    network, batch = build_network("cnn3d", shapes, "paper", width=4, head_width=8), make_batch(shapes)
    network(batch).value.square().mean().backward()
    assert all(projection.weight.grad.any() for projection in network.level_projections)
    batch.history.requires_grad_()
    for stage in network.encode(batch):
        assert torch.autograd.grad(stage.sum(), batch.history, retain_graph=True)[0][:, -1].any()


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("inputs", [1, 16])
def test_convolution3d_handles_short_sequences_in_bfloat16(inputs, steps):
    layer = PeriodicConvolution3d(inputs, 16, (False, False)).to(memory_format=torch.channels_last_3d)
    features = torch.randn(2, inputs, steps, 4, 4).to(memory_format=torch.channels_last_3d)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(features).float()
    exact = nn.functional.conv3d(features, layer.weight, layer.bias, padding=1)
    gradients = [torch.autograd.grad(result.square().sum(), layer.weight)[0] for result in (output, exact)]
    for actual, expected in ((output, exact), gradients):
        assert (actual - expected).norm() < 0.02 * expected.norm()
