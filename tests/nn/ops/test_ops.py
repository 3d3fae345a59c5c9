"""Compare the values and gradients of each optimized op with torch's in float64."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from fieldcast.nn.ops.depthwise import convolve_depthwise
from fieldcast.nn.ops.gating import add_scaled, multiply_scaled, pool_mean_and_max
from fieldcast.nn.ops.normalization import apply_batch_norm, apply_group_norm_silu

DTYPES = [torch.float32, torch.bfloat16]
SHAPES = [(2, 32, 8, 16), (3, 19, 7, 11), (1, 5, 2, 3), (4, 3, 1, 1), (2, 1, 1, 21), (1, 41, 19, 1)]
LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "channels-last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "strided": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
}


@pytest.fixture(params=list(product(SHAPES, DTYPES, LAYOUTS)), ids=str)
def features(request):
    shape, dtype, layout = request.param
    return LAYOUTS[layout](torch.randn(shape).to(dtype))


def assert_same_function(apply_optimized, apply_reference, *inputs, tolerance=2e-5):
    """Compare outputs and gradients, relative to the largest value. bfloat16 results may have one extra rounding."""
    actual_inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    float64_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    output, expected = apply_optimized(*actual_inputs), apply_reference(*float64_inputs)
    gradient = torch.randn(output.shape).to(output.dtype)
    results = output, *torch.autograd.grad(output, actual_inputs, gradient)
    expected_results = expected, *torch.autograd.grad(expected, float64_inputs, gradient.double())
    for result, expected_result in zip(results, expected_results, strict=True):
        rounding = 2**-8 if result.dtype == torch.bfloat16 else 0
        scale = max(1, expected_result.abs().max().item())
        torch.testing.assert_close(result.double(), expected_result, rtol=rounding, atol=tolerance * scale)


def check_depthwise(features, sizes, dilation, gelu):
    def apply_reference(features, bias, *weights):
        parts = features.split([len(weight) for weight in weights], 1)
        convolved = [
            functional.conv2d(part, weight, padding="same", dilation=dilation, groups=len(weight))
            for part, weight in zip(parts, weights, strict=True)
        ]
        output = torch.cat(convolved, 1) + bias[:, None, None]
        return functional.gelu(output) if gelu else output

    def apply_optimized(features, bias, *weights):
        return convolve_depthwise(features, weights, bias, dilation=dilation, gelu=gelu)

    bias = torch.randn(features.shape[1])
    weights = [
        torch.randn(len(bias_chunk), 1, n, n) / n for bias_chunk, n in zip(bias.chunk(len(sizes)), sizes, strict=False)
    ]
    assert_same_function(apply_optimized, apply_reference, features, bias, *weights)


@pytest.mark.parametrize(("sizes", "dilation", "gelu"), [([3], 1, True), ([11], 2, False), ([3, 5, 7, 9], 1, False)])
def test_depthwise_matches_torch(features, sizes, dilation, gelu):
    check_depthwise(features, sizes, dilation, gelu)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 20), st.integers(1, 20)),
    sizes=st.lists(st.integers(0, 9).map(lambda radius: 2 * radius + 1), min_size=1, max_size=3),
    dilation=st.integers(1, 4),
    gelu=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_depthwise_matches_torch_for_arbitrary_sizes(shape, sizes, dilation, gelu, dtype):
    torch.manual_seed(0)
    check_depthwise(torch.randn(shape).to(dtype), sizes, dilation, gelu)


def test_depthwise_rejects_wrong_channel_count():
    with pytest.raises(ValueError, match="has 4 channels, but its input has 5"):
        convolve_depthwise(torch.ones(1, 5, 3, 3), [torch.ones(4, 1, 3, 3)], torch.ones(4))


def test_gelu_matches_torch_and_propagates_nan():
    values = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e6, 1e6, torch.nan])])
    output = convolve_depthwise(values.view(1, 1, 1, -1), [torch.ones(1, 1, 1, 1)], torch.zeros(1), gelu=True)
    torch.testing.assert_close(output.flatten(), functional.gelu(values), rtol=1e-6, atol=2e-6, equal_nan=True)


def test_bfloat16_rounding_matches_torch():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])
    values = torch.cat([torch.randn(999), ties, torch.tensor([torch.inf, torch.nan, 3.4e38])])
    ones = torch.ones(1, len(values), 1, 1, dtype=torch.bfloat16)
    output = multiply_scaled(ones, ones, values)
    torch.testing.assert_close(output.flatten(), values.bfloat16(), rtol=0, atol=0, equal_nan=True)


def make_affine_parameters(channels):
    return torch.randn(channels), torch.randn(channels)


def test_group_norm_silu_matches_torch(features):
    groups = 2 - features.shape[1] % 2
    assert_same_function(
        lambda features, weight, bias: apply_group_norm_silu(features, groups, weight, bias, 1e-5),
        lambda features, weight, bias: functional.silu(functional.group_norm(features, groups, weight, bias)),
        features,
        *make_affine_parameters(features.shape[1]),
    )


def test_group_norm_silu_with_pixel_shuffle_matches_torch(features):
    def apply_reference(features, weight, bias):
        in_torch_order = features.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2)
        return functional.silu(functional.group_norm(functional.pixel_shuffle(in_torch_order, 2), 1, weight, bias))

    assert_same_function(
        lambda features, weight, bias: apply_group_norm_silu(features, 1, weight, bias, 1e-5, shuffle=True),
        apply_reference,
        torch.cat([features, features.flip(2) + 1, -features, 2 * features.flip(3)], 1),
        *make_affine_parameters(features.shape[1]),
    )


def test_group_norm_silu_is_stable_with_large_mean():
    assert_same_function(
        lambda features, weight, bias: apply_group_norm_silu(features, 2, weight, bias, 1e-5),
        lambda features, weight, bias: functional.silu(functional.group_norm(features, 2, weight, bias)),
        3000 + torch.randn(2, 6, 20, 50),
        *make_affine_parameters(6),
        tolerance=2e-3,
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_batch_norm_matches_torch(features, dtype):
    assert_same_function(
        lambda features, weight, bias: apply_batch_norm(features, weight, bias, 1e-5, dtype)[0],
        lambda features, weight, bias: functional.batch_norm(features, None, None, weight, bias, training=True),
        features,
        *make_affine_parameters(features.shape[1]),
    )


@pytest.mark.parametrize("tied", [False, True])
def test_mean_and_max_pooling_matches_torch(features, tied):
    assert_same_function(
        lambda features: torch.stack(pool_mean_and_max(features)),
        lambda features: torch.stack([features.mean((2, 3)), features.amax((2, 3))]),
        features.round() if tied else features,
    )


def test_multiply_scaled_matches_torch(features):
    assert_same_function(
        multiply_scaled,
        lambda features, other, scale: torch.einsum("bcyx,bcyx,bc->bcyx", features, other, scale),
        features,
        torch.randn_like(features),
        torch.randn(features.shape[:2]),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_add_scaled_matches_torch(features, dtype):
    assert_same_function(
        add_scaled,
        lambda features, other, scale: features + torch.einsum("bcyx,c->bcyx", other, scale),
        features,
        torch.randn(features.shape).to(dtype),
        torch.randn(features.shape[1]),
    )


def test_add_scaled_preserves_small_updates_to_bfloat16():
    ones = torch.ones(1, 1, 1, 1, dtype=torch.bfloat16)
    assert add_scaled(ones, ones, torch.tensor([1e-4])).item() == pytest.approx(1.0001)
