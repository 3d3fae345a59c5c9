"""MSLKSTNet's attention against its paper, and batch normalization against torch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fieldcast.nn.layers.normalization import BatchNorm
from fieldcast.nn.networks.convolutional.mslkstnet import build_mssta


def test_mssta_matches_equation_1():
    unit, x = build_mssta(12), torch.randn(2, 12, 15, 22)

    def apply_convolution(layer, features, **options):
        return functional.conv2d(features, layer.weight, layer.bias, padding="same", **options)

    def compute_gate(layer, pooled):
        return functional.conv1d(pooled.view(2, 1, 12), layer.weight, layer.bias, padding=1).sigmoid().view(2, 12, 1, 1)

    y = torch.cat(
        [apply_convolution(*pair, groups=3) for pair in zip(unit.local.scales, x.chunk(4, 1), strict=True)], 1
    )
    mssa = apply_convolution(unit.output_projection, apply_convolution(unit.wide.scales[0], y, groups=12, dilation=2))
    gtea = compute_gate(unit.temporal.gradual, functional.adaptive_avg_pool2d(x, 1))
    atea = compute_gate(unit.temporal.abrupt, functional.adaptive_max_pool2d(x, 1))
    torch.testing.assert_close(unit(x), (mssa * gtea + mssa * atea) * x)


def get_impulse_offsets(layer):
    """Return, for each of four channels, the offsets along a row at which the impulse response is nonzero."""
    impulse = torch.zeros(1, 4, 1, 31)
    impulse[..., 15] = 1
    response = (layer(impulse) - layer(0 * impulse))[0, :, 0]
    return [(row.nonzero().flatten() - 15).tolist() for row in response]


@pytest.mark.parametrize(
    ("variant", "local", "wide"),
    [
        (1, [5, 5, 5, 5], range(-9, 10, 3)),
        (2, [3, 5, 7, 9], range(-9, 10, 3)),
        *((variant, [3, 5, 7, 9], range(-10, 11, 2)) for variant in (3, 4, 5)),
    ],
)
def test_mssta_variant_has_kernels_of_table_4(variant, local, wide):
    unit = build_mssta(4, variant)
    assert [len(offsets) for offsets in get_impulse_offsets(unit.local)] == local
    assert get_impulse_offsets(unit.wide) == [list(wide)] * 4


@pytest.mark.parametrize(
    ("variant", "uses_mean", "uses_max"),
    [(1, False, False), (2, False, False), (3, False, False), (4, True, False), (5, True, True)],
)
def test_mssta_variant_has_temporal_attention_of_table_4(variant, uses_mean, uses_max):
    """Outside the receptive field, an input affects the output only through global pooling."""
    unit = build_mssta(4, variant)

    def compute_first_cell(*last_two):
        features = torch.ones(1, 4, 1, 32)
        features[..., -2:] = torch.tensor(last_two)
        return unit(features)[..., 0]

    assert torch.equal(compute_first_cell(4, 0), compute_first_cell(4, -16)) != uses_mean
    assert torch.equal(compute_first_cell(4, 0), compute_first_cell(8, -4)) != uses_max


def test_batch_norm_running_statistics_match_torch():
    layer, reference = BatchNorm(5), nn.BatchNorm2d(5)
    for training in (True, True, False):
        features = 3 * torch.randn(2, 5, 3, 4) + 1
        torch.testing.assert_close(layer.train(training)(features), reference.train(training)(features))
