"""Compare the Winograd convolution with torch's in float64."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fieldcast.nn.layers.cells import GateConvolution, cache_transformed_weights
from fieldcast.nn.ops import winograd


def compute_relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def run_sequence(convolve, frames):
    """Run three recurrent steps that share one weight, each reading the previous output."""
    outputs = [frames[0]]
    for frame in frames:
        outputs.append(convolve(frame + outputs[-1][:, :3].tanh()))
    return torch.stack(outputs[1:])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
@given(rows=st.integers(1, 19), columns=st.integers(1, 19), samples=st.sampled_from([1, 2, 40]))
def test_winograd_matches_torch_values_and_gradients(dtype, tolerance, rows, columns, samples):
    torch.manual_seed(0)
    leaves = [torch.randn(3, samples, 3, rows, columns), 0.1 * torch.randn(16, 3, 5, 5), torch.randn(16)]
    actual_inputs, float64_inputs = (
        [leaf.to(leaf_dtype, copy=True).requires_grad_() for leaf in leaves]
        for leaf_dtype in (torch.float, torch.double)
    )
    transformed_weight = winograd.TransformedWeight(actual_inputs[1], dtype)
    actual = run_sequence(lambda frame: transformed_weight(frame, actual_inputs[2]), actual_inputs[0])
    expected = run_sequence(lambda frame: functional.conv2d(frame, *float64_inputs[1:], padding=2), float64_inputs[0])
    output_gradient = torch.randn_like(expected)
    for output in (actual, expected):
        (output * output_gradient).sum().backward()
    assert compute_relative_error(actual, expected) < tolerance
    for actual_input, reference in zip(actual_inputs, float64_inputs, strict=True):
        assert compute_relative_error(actual_input.grad, reference.grad) < tolerance


@pytest.mark.parametrize("samples", [1, 200])
def test_input_only_backward_pass_does_not_affect_weight_gradient(samples):
    frames, weight = torch.randn(3, samples, 3, 6, 6, requires_grad=True), torch.randn(4, 3, 5, 5, requires_grad=True)
    transformed, gradients = winograd.TransformedWeight(weight, torch.float32), []
    for convolve in (lambda frame: transformed(frame, None), lambda frame: functional.conv2d(frame, weight, padding=2)):
        loss = run_sequence(convolve, frames).square().sum()
        torch.autograd.grad(loss, frames, retain_graph=True)
        gradients += torch.autograd.grad(loss, weight)
    assert compute_relative_error(*gradients) < 1e-3


def test_winograd_bfloat16_error_is_close_to_direct_convolution():
    gates, features = GateConvolution(64, 64, 5), torch.randn(4, 64, 16, 16)
    expected = functional.conv2d(features.double(), gates.weight.double(), gates.bias.double(), padding=2)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        direct = gates(features)
        with cache_transformed_weights():
            fast = gates(features)
    assert not torch.equal(fast, direct)
    assert compute_relative_error(fast, expected) < 3 * compute_relative_error(direct, expected)


def test_weight_cache_is_refreshed_and_freed_per_sequence(monkeypatch):
    transformed_weights, original_class = [], winograd.TransformedWeight

    def transform_and_record(*args):
        transformed_weights.append(original_class(*args))
        return transformed_weights[-1]

    monkeypatch.setattr(winograd, "TransformedWeight", transform_and_record)
    gates, features = GateConvolution(48, 48, 5), torch.randn(1, 48, 16, 16)
    for _ in range(2):
        with cache_transformed_weights():
            output = gates(gates(features))
        torch.testing.assert_close(output, gates(gates(features)), atol=1e-4, rtol=0)
        output.square().sum().backward()
        gates.weight.data *= 2
    stores = [weakref.ref(transformed.store) for transformed in transformed_weights]
    gc.disable()
    del output, transformed_weights[:]
    is_alive = [reference() is not None for reference in stores]
    gc.enable()
    assert is_alive == [False, False]
