"""Group and batch normalization fused with adjacent operations, in two passes over memory in each direction.

Kernels reduce each row of the grid, and torch merges the rows. Sums are therefore short enough for float32, and
independent of how the work is divided among threads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fieldcast.nn.ops import activations
from fieldcast.nn.ops.kernel import (
    TensorView,
    claim_rows,
    compile_kernel,
    inline,
    read_vector,
    to_channels_first,
    to_channels_last,
    write_vector,
)
from fieldcast.nn.ops.vectors import LANES, broadcast_vector

# The axes of (sample, row, group, channel in group) that one mean and variance are reduced over.
_GROUP_NORM_AXES, _BATCH_NORM_AXES = (1, 3), (0, 1, 3)


def apply_group_norm_silu(
    features: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, *, shuffle: bool = False
) -> Tensor:
    """Apply group normalization followed by SiLU.

    With `shuffle`, a pixel shuffle first doubles the grid. The channels must then be ordered (y, x, channel), whereas
    torch's pixel shuffle uses (channel, y, x).
    """
    return _NormalizeFunction.apply(
        features, weight, bias, groups, _GROUP_NORM_AXES, eps, True, shuffle, features.dtype
    )[0]


def apply_batch_norm(
    features: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Return training-mode batch normalization as `dtype`, with the batch's mean and biased variance."""
    output, mean, variance = _NormalizeFunction.apply(
        features, weight, bias, len(weight), _BATCH_NORM_AXES, eps, False, False, dtype
    )
    return output, mean.flatten(), variance.flatten()


class _NormalizeFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        groups: int,
        axes: tuple[int, ...],
        eps: float,
        silu: bool,
        shuffle: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor]:
        source = to_channels_last(features)
        samples, rows, columns, _ = ctx.shape = source.shape
        if shuffle:
            rows, columns = 2 * rows, 2 * columns
        source = source.view(samples, rows, columns, *weight.shape)
        ctx.grouped, ctx.axes, ctx.options = (samples, rows, groups, source.shape[3] // groups), axes, (silu, shuffle)

        means, variances = (torch.empty(ctx.grouped, dtype=torch.float32) for _ in range(2))
        _compute_moments(source, means.flatten(2), variances.flatten(2))
        mean = means.mean(axes, keepdim=True)
        deviations = means - mean
        variance = variances.addcmul(deviations, deviations).mean(axes, keepdim=True)

        inputs = (
            source,
            _expand_statistic(mean, ctx.grouped),
            _expand_statistic((variance + eps).rsqrt(), ctx.grouped),
            weight,
            bias,
        )
        output = torch.empty_like(to_channels_first(source), dtype=dtype, memory_format=torch.channels_last)
        _run_forward(*inputs, *ctx.options, to_channels_last(output))
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        return output, mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        source, _mean, _scale, weight, _bias = inputs = ctx.saved_tensors
        arguments = *inputs, *ctx.options, to_channels_last(gradient)
        samples, rows, columns, channels = source.shape
        sums = torch.empty(2, samples, rows, channels, dtype=torch.float32)
        _sum_gradients(*arguments, *sums.unbind())
        sums = sums.sum(2, keepdim=True)
        bias_gradient, weight_gradient = sums.sum((1, 2)).unbind()
        weighted = (sums * weight / (rows * columns)).view(2, samples, 1, *ctx.grouped[2:])
        mean_term, variance_term = (
            _expand_statistic(part.mean(ctx.axes, keepdim=True), ctx.grouped) for part in weighted.unbind()
        )
        source_gradient = torch.empty_like(source)
        _run_backward(*arguments, mean_term, variance_term, source_gradient)
        return to_channels_first(source_gradient.view(ctx.shape)), weight_gradient, bias_gradient, *[None] * 6


def _expand_statistic(statistic: Tensor, grouped: tuple[int, ...]) -> Tensor:
    """Repeat `statistic` for each (sample, channel)."""
    return statistic.expand(grouped[0], 1, *grouped[2:]).contiguous().flatten(1)


@inline
def _get_source_pixel(view: TensorView, row: int, column: int, shuffle: int) -> int:
    """Return the input pixel for (`row`, `column`). Before a pixel shuffle, each 2 x 2 square is contiguous."""
    if shuffle:
        return (row & ~1) * view.columns + 2 * (row & 1) + 2 * (column & ~1) + (column & 1)
    return row * view.columns + column


@inline
def _backpropagate_silu(gradient: Any, affine: Any, silu: int) -> Any:
    return gradient * activations.compute_silu(affine)[1] if silu else gradient


@compile_kernel(TensorView, TensorView, TensorView)
def _compute_moments(arguments: Any) -> None:
    thread_group, source, means, variances = arguments[0]
    start, stop = claim_rows(thread_group, source)
    for row in range(start, stop):
        first = row * source.columns
        for channel in range(0, source.channels, LANES):
            # Shifting by the first value avoids catastrophic cancellation when the mean is large.
            shift, total, squares = read_vector(source, first, channel), broadcast_vector(0.0), broadcast_vector(0.0)
            for pixel in range(first, first + source.columns):
                value = read_vector(source, pixel, channel) - shift
                total += value
                squares += value * value
            mean = total / source.columns
            write_vector(means, row, channel, shift + mean)
            write_vector(variances, row, channel, squares / source.columns - mean * mean)


@compile_kernel(TensorView, TensorView, TensorView, TensorView, TensorView, int, int, TensorView)
def _run_forward(arguments: Any) -> None:
    thread_group, source, means, scales, weights, biases, silu, shuffle, output = arguments[0]
    start, stop = claim_rows(thread_group, source)
    for row in range(start, stop):
        sample = row // source.rows
        for channel in range(0, source.channels, LANES):
            mean, bias = read_vector(means, sample, channel), read_vector(biases, 0, channel)
            slope = read_vector(scales, sample, channel) * read_vector(weights, 0, channel)
            for column in range(source.columns):
                pixel = _get_source_pixel(source, row, column, shuffle)
                value = (read_vector(source, pixel, channel) - mean) * slope + bias
                if silu:
                    value = activations.compute_silu(value)[0]
                write_vector(output, row * source.columns + column, channel, value)


@compile_kernel(
    TensorView, TensorView, TensorView, TensorView, TensorView, int, int, TensorView, TensorView, TensorView
)
def _sum_gradients(arguments: Any) -> None:
    (
        thread_group,
        source,
        means,
        scales,
        weights,
        biases,
        silu,
        shuffle,
        output_gradient,
        bias_gradients,
        weight_gradients,
    ) = arguments[0]
    start, stop = claim_rows(thread_group, source)
    for row in range(start, stop):
        sample = row // source.rows
        for channel in range(0, source.channels, LANES):
            mean, scale = read_vector(means, sample, channel), read_vector(scales, sample, channel)
            weight, bias = read_vector(weights, 0, channel), read_vector(biases, 0, channel)
            bias_gradient, weight_gradient = broadcast_vector(0.0), broadcast_vector(0.0)
            for column in range(source.columns):
                pixel = _get_source_pixel(source, row, column, shuffle)
                standardized = (read_vector(source, pixel, channel) - mean) * scale
                gradient = read_vector(output_gradient, row * source.columns + column, channel)
                gradient = _backpropagate_silu(gradient, standardized * weight + bias, silu)
                bias_gradient += gradient
                weight_gradient += gradient * standardized
            write_vector(bias_gradients, row, channel, bias_gradient)
            write_vector(weight_gradients, row, channel, weight_gradient)


@compile_kernel(
    TensorView, TensorView, TensorView, TensorView, TensorView, int, int, TensorView, TensorView, TensorView, TensorView
)
def _run_backward(arguments: Any) -> None:
    """Compute the input gradient. `mean_terms` and `variance_terms` are the parts that only change those statistics."""
    (
        thread_group,
        source,
        means,
        scales,
        weights,
        biases,
        silu,
        shuffle,
        output_gradient,
        mean_terms,
        variance_terms,
        source_gradient,
    ) = arguments[0]
    start, stop = claim_rows(thread_group, source)
    for row in range(start, stop):
        sample = row // source.rows
        for channel in range(0, source.channels, LANES):
            mean, scale = read_vector(means, sample, channel), read_vector(scales, sample, channel)
            weight, bias = read_vector(weights, 0, channel), read_vector(biases, 0, channel)
            mean_term = read_vector(mean_terms, sample, channel)
            variance_term = read_vector(variance_terms, sample, channel)
            for column in range(source.columns):
                pixel = _get_source_pixel(source, row, column, shuffle)
                standardized = (read_vector(source, pixel, channel) - mean) * scale
                gradient = read_vector(output_gradient, row * source.columns + column, channel)
                gradient = _backpropagate_silu(gradient, standardized * weight + bias, silu)
                gradient = (gradient * weight - mean_term - standardized * variance_term) * scale
                write_vector(source_gradient, pixel, channel, gradient)
