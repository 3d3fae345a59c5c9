"""Global pooling and per-channel scaling, for which torch makes many passes over memory with mixed dtypes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fieldcast.nn.ops.kernel import (
    TensorView,
    can_use_custom_kernels,
    claim_rows,
    compile_kernel,
    read_vector,
    to_channels_first,
    to_channels_last,
    write_vector,
)
from fieldcast.nn.ops.vectors import LANES, broadcast_vector, select_if_less


def pool_mean_and_max(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and maximum over the grid, each (batch, channel). Tied maxima share their gradient."""
    if can_use_custom_kernels(features):
        return _PoolFunction.apply(features)
    return features.mean((2, 3)), features.amax((2, 3))


def multiply_scaled(features: Tensor, other: Tensor, scale: Tensor) -> Tensor:
    """Return `features * (other * scale)`, where `scale` has shape (batch, channel) or (channel,)."""
    if can_use_custom_kernels(features) and features.shape == other.shape:
        return _CombineFunction.apply(features, other, scale, True, torch.result_type(features, other))
    return features * (other * scale[..., None, None])


def add_scaled(features: Tensor, other: Tensor, scale: Tensor) -> Tensor:
    """Return `features + other * scale` in the precision of `scale`, since bfloat16 would lose a small update."""
    if can_use_custom_kernels(features) and features.shape == other.shape:
        return _CombineFunction.apply(features, other, scale, False, torch.result_type(features, scale))
    return features + other * scale[..., None, None]


class _PoolFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> tuple[Tensor, Tensor]:
        source = to_channels_last(features)
        samples, rows, _, channels = source.shape
        means, peaks, ties = torch.empty(3, samples, rows, channels, dtype=torch.float32)
        _run_pool_forward(source, means, peaks, ties)
        peak = peaks.amax(1)
        ctx.save_for_backward(source, peak, (ties * (peaks == peak[:, None])).sum(1))
        return means.mean(1), peak

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, mean_gradient: Tensor, peak_gradient: Tensor) -> Tensor:
        source, peak, ties = ctx.saved_tensors
        source_gradient = torch.empty_like(source)
        _run_pool_backward(
            source, peak, mean_gradient.contiguous(), (peak_gradient / ties).contiguous(), source_gradient
        )
        return to_channels_first(source_gradient)


class _CombineFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, other: Tensor, scale: Tensor, multiply: bool, dtype: torch.dtype) -> Tensor:
        left, right = to_channels_last(features), to_channels_last(other)
        scales = scale.expand(features.shape[:2]).contiguous()
        output = torch.empty_like(features, dtype=dtype, memory_format=torch.channels_last)
        _run_combine_forward(left, right, scales, multiply, to_channels_last(output))
        ctx.save_for_backward(left if multiply else right, right, scales)  # a sum's gradient needs no `left`
        ctx.multiply = multiply
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        left, right, scales = ctx.saved_tensors
        output_gradient, right_gradient = to_channels_last(gradient), torch.empty_like(right)
        left_gradient = torch.empty_like(left) if ctx.multiply else output_gradient
        scale_gradients = torch.empty(*right.shape[:2], right.shape[3], dtype=torch.float32)
        _run_combine_backward(
            left, right, scales, ctx.multiply, output_gradient, left_gradient, right_gradient, scale_gradients
        )
        return to_channels_first(left_gradient), to_channels_first(right_gradient), scale_gradients.sum(1), None, None


@compile_kernel(TensorView, TensorView, TensorView, TensorView)
def _run_pool_forward(arguments: Any) -> None:
    thread_group, source, means, peaks, ties = arguments[0]
    start, stop = claim_rows(thread_group, source)
    for row in range(start, stop):
        first = row * source.columns
        for channel in range(0, source.channels, LANES):
            total, peak, tie_count = broadcast_vector(0.0), read_vector(source, first, channel), broadcast_vector(0.0)
            for pixel in range(first, first + source.columns):
                value = read_vector(source, pixel, channel)
                total += value
                tie_count = select_if_less(value, peak, tie_count, select_if_less(peak, value, 1.0, tie_count + 1))
                peak = select_if_less(value, peak, peak, value)
            write_vector(means, row, channel, total / source.columns)
            write_vector(peaks, row, channel, peak)
            write_vector(ties, row, channel, tie_count)


@compile_kernel(TensorView, TensorView, TensorView, TensorView, TensorView)
def _run_pool_backward(arguments: Any) -> None:
    thread_group, source, peaks, mean_gradients, peak_gradients, source_gradient = arguments[0]
    start, stop = claim_rows(thread_group, source)
    for row in range(start, stop):
        sample = row // source.rows
        for channel in range(0, source.channels, LANES):
            peak = read_vector(peaks, sample, channel)
            base_gradient = read_vector(mean_gradients, sample, channel) / (source.rows * source.columns)
            peak_gradient = base_gradient + read_vector(peak_gradients, sample, channel)
            for pixel in range(row * source.columns, (row + 1) * source.columns):
                gradient = select_if_less(read_vector(source, pixel, channel), peak, base_gradient, peak_gradient)
                write_vector(source_gradient, pixel, channel, gradient)


@compile_kernel(TensorView, TensorView, TensorView, int, TensorView)
def _run_combine_forward(arguments: Any) -> None:
    thread_group, left, right, scales, multiply, output = arguments[0]
    start, stop = claim_rows(thread_group, left)
    for row in range(start, stop):
        for channel in range(0, left.channels, LANES):
            scale = read_vector(scales, row // left.rows, channel)
            for pixel in range(row * left.columns, (row + 1) * left.columns):
                value, scaled = read_vector(left, pixel, channel), read_vector(right, pixel, channel) * scale
                write_vector(output, pixel, channel, value * scaled if multiply else value + scaled)


@compile_kernel(TensorView, TensorView, TensorView, int, TensorView, TensorView, TensorView, TensorView)
def _run_combine_backward(arguments: Any) -> None:
    thread_group, left, right, scales, multiply, output_gradient, left_gradient, right_gradient, scale_gradients = (
        arguments[0]
    )
    start, stop = claim_rows(thread_group, left)
    for row in range(start, stop):
        for channel in range(0, left.channels, LANES):
            scale, scale_gradient = read_vector(scales, row // left.rows, channel), broadcast_vector(0.0)
            for pixel in range(row * left.columns, (row + 1) * left.columns):
                gradient, value = read_vector(output_gradient, pixel, channel), read_vector(right, pixel, channel)
                if multiply:
                    write_vector(left_gradient, pixel, channel, gradient * value * scale)
                    gradient *= read_vector(left, pixel, channel)
                write_vector(right_gradient, pixel, channel, gradient * scale)
                scale_gradient += gradient * value
            write_vector(scale_gradients, row, channel, scale_gradient)
