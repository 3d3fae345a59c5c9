"""Depthwise convolution, for which torch's CPU operator is slow with dilation, large kernels or gradients.

A task copies one vector of channels of one sample into a float32 plane with zero margins, so the inner loop stays in
cache and handles no edges, dtypes or channel counts. With dilation d, the grid decomposes into d * d independent
interleaved planes, each convolved without dilation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fieldcast.nn.ops import activations
from fieldcast.nn.ops.kernel import (
    TensorView,
    claim_tasks,
    compile_kernel,
    inline,
    read_vector,
    to_channels_first,
    to_channels_last,
    write_vector,
)
from fieldcast.nn.ops.vectors import (
    LANES,
    STRIP,
    VECTOR_BYTES,
    add_products,
    broadcast_strip,
    broadcast_vector,
    load_vector,
    reduce_max,
    store_strip,
    store_vector,
)


def convolve_depthwise(
    features: Tensor, weights: Sequence[Tensor], bias: Tensor, *, dilation: int = 1, gelu: bool = False
) -> Tensor:
    """Apply a zero-padded depthwise convolution that preserves the grid, optionally followed by GELU.

    Each of `weights` is (channels, 1, size, size), with its own odd size, and applies to the next group of channels.
    """
    if not features.shape[1] == len(bias) == sum(map(len, weights)):
        raise ValueError(f"The convolution has {len(bias)} channels, but its input has {features.shape[1]}.")
    return _DepthwiseFunction.apply(features, dilation, gelu, bias, *weights)


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, dilation: int, gelu: bool, bias: Tensor, *weights: Tensor) -> Tensor:
        source = to_channels_last(features)
        taps, radii, ctx.windows = _pack_weights(weights)
        ctx.save_for_backward(source, taps, radii, bias)
        ctx.options = dilation, gelu
        output = torch.empty_like(features, memory_format=torch.channels_last)
        _run_forward(source, taps, radii, bias, *ctx.options, _allocate_scratch(source, taps), to_channels_last(output))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        source, taps, radii, bias = ctx.saved_tensors
        source_gradient = torch.empty_like(source)
        # One sum per sample, so that the result doesn't depend on how threads share the work.
        tap_gradient, bias_gradient = taps.new_zeros(len(source), *taps.shape), taps.new_zeros(len(source), len(bias))
        scratch = _allocate_scratch(source, taps)
        _run_backward(
            source,
            taps,
            radii,
            bias,
            *ctx.options,
            scratch,
            to_channels_last(gradient),
            source_gradient,
            tap_gradient,
            bias_gradient,
        )
        weight_gradient = tap_gradient.sum(0).permute(2, 0, 1)[:, None]
        return (
            to_channels_first(source_gradient),
            None,
            None,
            bias_gradient.sum(0),
            *(weight_gradient[window] for window in ctx.windows),
        )


def _pack_weights(weights: Sequence[Tensor]) -> tuple[Tensor, Tensor, list[tuple[slice, ...]]]:
    """Return the weights centered in a (size, size, channels) array, the channel radii, and each weight's slices."""
    size, width = max(weight.shape[-1] for weight in weights), sum(map(len, weights))
    taps, radii = np.zeros((size, size, width), np.float32), np.empty(width, np.float32)
    windows: list[tuple[slice, ...]] = []
    start = 0
    for weight in weights:
        count, _, _, side = weight.shape
        channels, middle = slice(start, start + count), slice((size - side) // 2, (size + side) // 2)
        taps[middle, middle, channels] = weight.detach().float().numpy()[:, 0].transpose(1, 2, 0)
        radii[channels] = side // 2
        windows.append((channels, slice(None), middle, middle))
        start += count
    return torch.from_numpy(taps), torch.from_numpy(radii), windows


def _allocate_scratch(source: Tensor, taps: Tensor) -> Tensor:
    """Allocate four buffers per thread, each large enough for a plane or filter plus the overrun of a strip."""
    _, rows, columns, _ = source.shape
    area = (max(rows, len(taps)) + 1) * (columns + len(taps) + STRIP)
    return taps.new_empty(torch.get_num_threads(), 4, area, LANES)


class _Plane(NamedTuple):
    """The pixels of a tensor that one plane holds. Its rows are separated by `radius` zero vectors."""

    first: int
    row_step: int
    column_step: int
    rows: int
    columns: int
    channel: int
    radius: int


@inline
def _make_plane(view: TensorView, sample: int, channel: int, radius: int, dilation: int, phase: int) -> _Plane:
    row, column = phase // dilation, phase % dilation
    first = (sample * view.rows + row) * view.columns + column
    rows, columns = (view.rows - row + dilation - 1) // dilation, (view.columns - column + dilation - 1) // dilation
    return _Plane(first, dilation * view.columns, dilation, rows, columns, channel, radius)


@inline
def _get_pixel_index(plane: _Plane, row: int, column: int) -> int:
    return plane.first + row * plane.row_step + column * plane.column_step


@inline
def _get_byte_offset(plane: _Plane, row: int, column: int) -> int:
    return (row * (plane.columns + plane.radius) + plane.radius + column) * VECTOR_BYTES


@inline
def _get_scratch_addresses(scratch: TensorView, thread: int) -> tuple[int, int, int, int]:
    size = scratch.columns * VECTOR_BYTES
    start = scratch.address + 4 * thread * size
    return start, start + size, start + 2 * size, start + 3 * size


@inline
def _copy_plane(view: TensorView, plane: _Plane, image: int) -> None:
    for row in range(plane.rows + 1):
        for column in range(-plane.radius, 0):
            store_vector(image + _get_byte_offset(plane, row, column), 0.0)
    for row in range(plane.rows):
        for column in range(plane.columns):
            value = read_vector(view, _get_pixel_index(plane, row, column), plane.channel)
            store_vector(image + _get_byte_offset(plane, row, column), value)


@inline
def _get_tap_index(taps: TensorView, radius: int, row: int, column: int) -> int:
    """Return the index in the packed `taps` of (`row`, `column`) of a filter with this `radius`."""
    margin = taps.columns // 2 - radius
    return (margin + row) * taps.columns + margin + column


@inline
def _copy_filter(taps: TensorView, channel: int, radius: int, weights: int, flip: bool) -> None:
    size = 2 * radius + 1
    for row in range(size):
        for column in range(size):
            index = size * size - 1 - row * size - column if flip else row * size + column
            weight = read_vector(taps, _get_tap_index(taps, radius, row, column), channel)
            store_vector(weights + index * VECTOR_BYTES, weight)


@inline
def _correlate_strip(image: int, image_pitch: int, weights: int, weights_pitch: int, rows: int, columns: int) -> Any:
    """Sum a (rows, columns) window of products at `STRIP` adjacent positions: the inner loop of all three passes."""
    sums = broadcast_strip(0.0)
    for row in range(rows):
        for column in range(columns):
            weight = load_vector(weights + (row * weights_pitch + column) * VECTOR_BYTES)
            sums = add_products(sums, image + (row * image_pitch + column) * VECTOR_BYTES, weight)
    return sums


@inline
def _convolve_row(plane: _Plane, image: int, weights: int, row: int, line: int) -> None:
    """Convolve one row, skipping the taps outside the plane, which are the majority on a small grid."""
    radius, size = plane.radius, 2 * plane.radius + 1
    top, bottom = max(0, radius - row), min(size, plane.rows + radius - row)
    for column in range(0, plane.columns, STRIP):
        left = max(0, radius + 1 - min(column + STRIP, plane.columns))
        right = min(size, plane.columns + radius - column)
        corner = image + _get_byte_offset(plane, row + top - radius, column + left - radius)
        first = weights + (top * size + left) * VECTOR_BYTES
        sums = _correlate_strip(corner, plane.columns + radius, first, size, bottom - top, right - left)
        store_strip(line + column * VECTOR_BYTES, sums)


@inline
def _add_filter_gradient(
    plane: _Plane, image: int, gradient: int, line: int, tap_gradient: TensorView, sample: int
) -> None:
    """Accumulate the input convolved with the output gradient. A strip is here part of a row of taps."""
    radius, size, pitch = plane.radius, 2 * plane.radius + 1, plane.columns + plane.radius
    max_offset = min(radius, plane.columns - 1)
    first_tap = sample * tap_gradient.rows * tap_gradient.columns
    for row in range(size):
        top, bottom = max(0, radius - row), min(plane.rows, plane.rows + radius - row)
        for column in range(radius - max_offset, radius + max_offset + 1, STRIP):
            corner = image + _get_byte_offset(plane, top + row - radius, column - radius)
            first = gradient + _get_byte_offset(plane, top, 0)
            store_strip(line, _correlate_strip(corner, pitch, first, pitch, bottom - top, plane.columns))
            for step in range(min(STRIP, radius + max_offset + 1 - column)):
                tap = first_tap + _get_tap_index(tap_gradient, radius, row, column + step)
                total = read_vector(tap_gradient, tap, plane.channel) + load_vector(line + step * VECTOR_BYTES)
                write_vector(tap_gradient, tap, plane.channel, total)


@compile_kernel(TensorView, TensorView, TensorView, TensorView, int, int, TensorView, TensorView)
def _run_forward(arguments: Any) -> None:
    thread_group, source, taps, radii, biases, dilation, gelu, scratch, output = arguments[0]
    blocks = (source.channels + LANES - 1) // LANES
    thread, start, stop = claim_tasks(thread_group, source.samples * blocks)
    image, weights, line, _ = _get_scratch_addresses(scratch, thread)
    for task in range(start, stop):
        sample, channel = task // blocks, task % blocks * LANES
        radius, bias = reduce_max(read_vector(radii, 0, channel)), read_vector(biases, 0, channel)
        _copy_filter(taps, channel, radius, weights, False)
        for phase in range(dilation * dilation):
            plane = _make_plane(source, sample, channel, radius, dilation, phase)
            _copy_plane(source, plane, image)
            for row in range(plane.rows):
                _convolve_row(plane, image, weights, row, line)
                for column in range(plane.columns):
                    value = load_vector(line + column * VECTOR_BYTES) + bias
                    if gelu:
                        value = activations.compute_gelu(value)[0]
                    write_vector(output, _get_pixel_index(plane, row, column), channel, value)


@compile_kernel(
    TensorView, TensorView, TensorView, TensorView, int, int, TensorView, TensorView, TensorView, TensorView, TensorView
)
def _run_backward(arguments: Any) -> None:
    (
        thread_group,
        source,
        taps,
        radii,
        biases,
        dilation,
        gelu,
        scratch,
        output_gradient,
        source_gradient,
        tap_gradient,
        bias_gradient,
    ) = arguments[0]
    blocks = (source.channels + LANES - 1) // LANES
    thread, start, stop = claim_tasks(thread_group, source.samples * blocks)
    image, weights, line, gradient = _get_scratch_addresses(scratch, thread)
    for task in range(start, stop):
        sample, channel = task // blocks, task % blocks * LANES
        radius = reduce_max(read_vector(radii, 0, channel))
        bias = read_vector(biases, 0, channel)
        total = broadcast_vector(0.0)
        for phase in range(dilation * dilation):
            plane = _make_plane(source, sample, channel, radius, dilation, phase)
            _copy_plane(source, plane, image)
            _copy_plane(output_gradient, plane, gradient)
            if gelu:  # convolving again is cheaper than keeping the GELU's input in memory
                _copy_filter(taps, channel, radius, weights, False)
                for row in range(plane.rows):
                    _convolve_row(plane, image, weights, row, line)
                    for column in range(plane.columns):
                        derivative = activations.compute_gelu(load_vector(line + column * VECTOR_BYTES) + bias)[1]
                        address = gradient + _get_byte_offset(plane, row, column)
                        store_vector(address, load_vector(address) * derivative)
            _copy_filter(taps, channel, radius, weights, True)
            for row in range(plane.rows):
                _convolve_row(plane, gradient, weights, row, line)
                for column in range(plane.columns):
                    value = load_vector(line + column * VECTOR_BYTES)
                    write_vector(source_gradient, _get_pixel_index(plane, row, column), channel, value)
                    total += load_vector(gradient + _get_byte_offset(plane, row, column))
            _add_filter_gradient(plane, image, gradient, line, tap_gradient, sample)
        write_vector(bias_gradient, sample, channel, total)
