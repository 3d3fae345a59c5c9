"""U-Net, its deformable convolutions, and SmaAt-UNet."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates
from support.networks import build_network, make_batch, make_shapes
from torch.nn import functional

from fieldcast.nn.layers.attention import CBAM
from fieldcast.nn.layers.warping import DeformableConvolution
from fieldcast.nn.networks.convolutional.smaat_unet import SeparableConvolution

NON_PERIODIC = (False, False)


@pytest.mark.parametrize(("name", "published"), [("unet", 31.0e6), ("smaat-unet", 4.03e6)])
def test_unets_match_published_sizes(name, published):
    with torch.device("meta"):
        network = build_network(name, make_shapes(12, 1), "paper")
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(published, rel=0.01)


@torch.no_grad()
def test_unet_pools_upsamples_and_concatenates_skip():
    def apply_level(layers, features):
        for convolution, _ in layers:
            features = functional.conv2d(features, convolution.weight, convolution.bias, padding=1).relu()
        return features

    network, batch = build_network("unet", make_shapes(), "paper", width=4, depth=1), make_batch(make_shapes())
    fine = apply_level(network.encoder[0], batch.history[:, :, 0])
    coarse = apply_level(network.encoder[1], functional.max_pool2d(fine, 2))
    upsampled = functional.conv_transpose2d(coarse, *network.upsamplers[0].parameters(), stride=2)
    expected = network.head(apply_level(network.decoder[0], torch.cat([fine, upsampled], 1)))
    torch.testing.assert_close(network(batch).value[:, :, 0], expected)


def test_deformable_convolution_is_initialized_as_standard_convolution():
    layer, features = DeformableConvolution(3, 4, NON_PERIODIC), torch.randn(2, 3, 5, 6)
    torch.testing.assert_close(layer(features), functional.conv2d(features, layer.weight, layer.bias, padding=1))


@pytest.mark.parametrize(("wraps", "mode"), [(NON_PERIODIC, "grid-constant"), ((True, True), "grid-wrap")])
@torch.no_grad()
def test_deformable_convolution_samples_at_offsets(wraps, mode):
    layer, features = DeformableConvolution(2, 3, wraps, bias=False), torch.randn(2, 2, 5, 6)
    layer.offsets.weight.normal_()
    offsets, expected = layer.offsets(features).view(2, 3, 3, 2, 5, 6).numpy(), np.zeros((2, 3, 5, 6))
    for sample, channel, row, column in product(range(2), range(2), range(3), range(3)):
        coordinates = np.mgrid[row - 1 : row + 4, column - 1 : column + 5] + offsets[sample, row, column]
        sampled = map_coordinates(features[sample, channel].numpy(), coordinates, order=1, mode=mode)
        expected[sample] += layer.weight[:, channel, row, column, None, None].numpy() * sampled
    np.testing.assert_allclose(layer(features), expected, atol=1e-5)


def test_deformable_convolution_passes_gradcheck():
    layer = DeformableConvolution(2, 2, (False, True)).double()
    torch.nn.init.normal_(layer.offsets.weight)
    assert torch.autograd.gradcheck(layer, torch.randn(1, 2, 3, 4, dtype=torch.float64, requires_grad=True))


def test_deformable_unet_offsets_get_gradients_at_every_level():
    network = build_network("unet", make_shapes(), width=4, depth=2, deformable=True)
    network(make_batch(make_shapes())).value.square().mean().backward()
    has_gradient = [
        module.offsets.weight.grad.any() for module in network.modules() if isinstance(module, DeformableConvolution)
    ]
    assert has_gradient == [True] * 5


@torch.no_grad()
def test_separable_convolution_matches_torch_with_depth_multiplier():
    layer, features = SeparableConvolution(3, 5, 2, NON_PERIODIC), torch.randn(2, 3, 6, 7)
    by_channel = [0, 3, 1, 4, 2, 5]
    weight, bias = (parameter[by_channel] for parameter in layer.depthwise.parameters())
    filtered = functional.conv2d(features, weight, bias, padding=1, groups=3)
    mixed = functional.conv2d(filtered, layer.output_projection.weight[:, by_channel, None, None])
    torch.testing.assert_close(layer(features), functional.batch_norm(mixed, None, None, training=True).relu())


@torch.no_grad()
def test_cbam_applies_channel_then_spatial_attention():
    layer, features = CBAM(16, 2, NON_PERIODIC), torch.randn(3, 16, 6, 7)
    channels = (layer.channels(features.mean((2, 3))) + layer.channels(features.amax((2, 3)))).sigmoid()
    gated = features * channels[:, :, None, None]
    cells = functional.conv2d(torch.stack([gated.mean(1), gated.amax(1)], 1), layer.cells[0].weight, padding=3)
    torch.testing.assert_close(
        layer(features), gated * functional.batch_norm(cells, None, None, training=True).sigmoid()
    )


@torch.no_grad()
def test_smaat_unet_gates_skips_but_not_encoder():
    network, batch = build_network("smaat-unet", make_shapes(), width=8, depth=1), make_batch(make_shapes())
    assert [type(gate) for gate in network.gates] == [CBAM, CBAM]
    fine = network.encoder[0](batch.history[:, :, 0])
    coarse = network.gates[1](network.encoder[1](functional.max_pool2d(fine, 2)))
    joined = torch.cat([network.gates[0](fine), functional.interpolate(coarse, (8, 12), mode="bilinear")], 1)
    torch.testing.assert_close(network(batch).value[:, :, 0], network.head(network.decoder[0](joined)))
