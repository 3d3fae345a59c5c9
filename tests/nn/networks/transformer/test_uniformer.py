"""UniFormer's local and global blocks."""

import pytest
import torch
from support.networks import build_network, make_shapes
from support.receptive_field import compute_receptive_field, make_box_mask

from fieldcast.nn.layers.convolution import Depthwise3d
from fieldcast.nn.ops.kernel import disable_custom_kernels

AXES = (7, 8, 8)


def build_first_blocks():
    """Return the first block of each stage."""
    network = build_network("uniformer", make_shapes(), "paper", width=4, depths=(1, 1, 1, 1)).eval()
    return [stage[1] for stage in network.pyramid.stages]


@pytest.mark.parametrize(("size", "steps"), [(3, 4), (5, 1), (5, 2), (5, 6)])
def test_depthwise3d_matches_torch_3d_convolution(size, steps):
    layer, tokens = Depthwise3d(6, size), torch.randn(2, steps, 5, 7, 6, requires_grad=True)
    with disable_custom_kernels():
        expected = layer(tokens)
    actual, gradient, inputs = layer(tokens), torch.randn_like(expected), (tokens, *layer.parameters())
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(output, inputs, gradient) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_uniformer_has_two_local_and_two_global_stages():
    local_mask, full_mask = make_box_mask(AXES, slice(1, 6), slice(2, 7), slice(0, 4)), make_box_mask(AXES)
    expected_masks = local_mask, local_mask, full_mask, full_mask
    for block, width, expected in zip(build_first_blocks(), (4, 8, 20, 32), expected_masks, strict=True):
        assert torch.equal(compute_receptive_field(block.block, torch.randn(1, *AXES, width), (3, 4, 1)), expected)


def test_local_affinities_are_independent_of_content():
    aggregator, (first, second) = build_first_blocks()[0].block.attention, torch.randn(2, 1, *AXES, 4)
    torch.testing.assert_close(aggregator((first + second) / 2), (aggregator(first) + aggregator(second)) / 2)


def test_position_embedding_distinguishes_edge_from_interior_tokens():
    tokens = build_first_blocks()[2](torch.randn(20).expand(1, *AXES, 20))[0]
    torch.testing.assert_close(tokens[2, 2, 2], tokens[4, 5, 3])
    for edge in (tokens[0, 2, 2], tokens[2, 0, 2], tokens[2, 2, 0]):
        assert (edge - tokens[2, 2, 2]).abs().max() > 0.01
