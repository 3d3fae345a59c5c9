"""Winograd 5 x 5 convolution, with at most a quarter of the multiplications, for weights reused along a sequence.

Each 8 x 8 input tile and each kernel is evaluated at a few points, where convolution is multiplication, and the
products are interpolated to 4 x 4 outputs (Winograd, 1980). The standard real points need 6.25 times fewer products
but amplify rounding errors 19-fold, which only float32 tolerates. For bfloat16 the points are 0, infinity and the
sixth roots of unity, with three real products per complex pair: 4 times fewer, with an amplification of 1.4.
"""

from functools import cache
from math import ceil, inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from fieldcast.nn.ops.kernel import to_channels_first, to_channels_last

KERNEL_SIZE = 5
_OUTPUT_TILE, _INPUT_TILE = 4, 8
_POINTS = {torch.float32: ((0, inf, 1, -1, 2, -2, 0.5, -0.5), ()), torch.bfloat16: ((0, inf, 1, -1), (60, 120))}

_GRADIENT_BATCH_TILES = 512
"""Tiles per weight-gradient product. With fewer, writing the product takes longer than computing it."""


class _Transforms(NamedTuple):
    """The Winograd transform matrices over both axes, each of shape (point, cell)."""

    inputs: Tensor
    kernel: Tensor
    outputs: Tensor


@cache
def _build_transforms(dtype: torch.dtype) -> _Transforms:
    """Build the transforms.

    Those of the input and output are exact in `dtype`; the float32 kernel's has all fractions.
    """
    reals, angles = _POINTS[dtype]

    def build_evaluation_matrix(size: int) -> np.ndarray:
        powers = np.arange(size)
        rows = [powers == size - 1 if point == inf else point**powers for point in reals]
        rows += [np.cos(np.radians(angle * powers + phase)) for angle in angles for phase in (0, 60, 120)]
        return np.array(rows, float).round(12)

    outputs, kernel = build_evaluation_matrix(_OUTPUT_TILE), build_evaluation_matrix(KERNEL_SIZE)
    products = np.einsum("po,pk->okp", outputs, kernel).reshape(_OUTPUT_TILE * KERNEL_SIZE, -1)
    input_indices = np.add.outer(range(_OUTPUT_TILE), range(KERNEL_SIZE)).ravel()
    inputs = np.linalg.lstsq(products, np.eye(_INPUT_TILE)[input_indices])[0].round(12)
    units = np.abs(inputs).min(axis=1, keepdims=True, where=inputs != 0, initial=inf)
    parts = ((inputs / units).round(6), dtype), (kernel * units, torch.float32), (outputs, dtype)
    with torch.inference_mode(False):
        return _Transforms(*(torch.tensor(np.kron(matrix, matrix)).to(matrix_dtype) for matrix, matrix_dtype in parts))


def count_tiles(features: Tensor) -> int:
    """Return the number of output tiles in the batch `features`."""
    return len(features) * ceil(features.shape[2] / _OUTPUT_TILE) * ceil(features.shape[3] / _OUTPUT_TILE)


class TransformedWeight:
    """A weight transformed once for all steps of a sequence. It batches the steps' gradients into few products."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.store = _WeightStore(weight.detach(), dtype)
        self.token = _WeightGradientFunction.apply(weight, self.store)

    def __call__(self, features: Tensor, bias: Tensor | None) -> Tensor:
        features = features.to(self.store.dtype)
        with torch.autocast("cpu", enabled=False):
            placeholder = _GradientCaptureFunction.apply(self.token, features.detach(), self.store)
            return _ConvolveFunction.apply(features, placeholder, bias, self.store)


class _WeightStore:
    """The transformed weight and its pending gradients.

    The token's graph refers to it, so it must not hold the token.
    """

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.dtype, self.transforms = dtype, _build_transforms(dtype)
        outputs, inputs = weight.shape[:2]
        with torch.autocast("cpu", enabled=False):
            taps = weight.permute(2, 3, 0, 1).reshape(KERNEL_SIZE**2, -1).to(dtype)
            self.points = (self.transforms.kernel.to(dtype) @ taps).view(-1, outputs, inputs)
        self.pending: list[tuple[Tensor, Tensor]] = []
        self.gradient: Tensor | None = None

    def accumulate_gradient(self, features: Tensor, output_gradient: Tensor) -> None:
        self.pending.append((features, output_gradient))
        if sum(count_tiles(tensor) for tensor, _ in self.pending) >= _GRADIENT_BATCH_TILES:
            self.flush_pending()

    def flush_pending(self) -> None:
        if not self.pending:
            return
        features = torch.cat([_transform_input(tensor, self.transforms) for tensor, _ in self.pending], 1)
        output_gradient = torch.cat(
            [_transform_output_gradient(tensor, self.transforms) for _, tensor in self.pending], 1
        )
        self.pending.clear()
        at_points = output_gradient.mT @ features
        taps = self.transforms.kernel.to(self.dtype).T @ at_points.flatten(1)
        self.gradient = taps.float() if self.gradient is None else self.gradient.add_(taps)


class _WeightGradientFunction(torch.autograd.Function):
    """Returns a token whose backward pass yields the weight gradient, once, after those of all steps that use it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, store: _WeightStore) -> Tensor:
        ctx.store = store
        return weight.new_zeros(())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        store = ctx.store
        store.flush_pending()
        gradient, store.gradient = store.gradient, None
        return gradient.view(KERNEL_SIZE, KERNEL_SIZE, *store.points.shape[1:]).permute(2, 3, 0, 1), None


class _GradientCaptureFunction(torch.autograd.Function):
    """Returns a placeholder for a step's output, to capture that output's gradient.

    It depends only on the weight, so a backward pass that does not reach the weight skips it and accumulates nothing.
    """

    @staticmethod
    def forward(ctx: Any, token: Tensor, features: Tensor, store: _WeightStore) -> Tensor:
        ctx.store = store
        ctx.save_for_backward(features)
        return features.new_zeros(()).expand(len(features), store.points.shape[1], *features.shape[2:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.store.accumulate_gradient(*ctx.saved_tensors, output_gradient)
        return torch.zeros(()), None, None


class _ConvolveFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, placeholder: Tensor, bias: Tensor | None, store: _WeightStore) -> Tensor:
        ctx.store, ctx.shape = store, features.shape
        samples, _, rows, columns = features.shape
        products = _transform_input(features, store.transforms) @ store.points.mT
        cells = store.transforms.outputs.T @ products.flatten(1)
        tile_grid = ceil(rows / _OUTPUT_TILE), ceil(columns / _OUTPUT_TILE)
        cells = cells.view(_OUTPUT_TILE, _OUTPUT_TILE, samples, *tile_grid, -1).permute(2, 3, 0, 4, 1, 5)
        output = cells.new_empty(cells.shape)
        torch.add(cells, 0 if bias is None else bias.to(cells.dtype), out=output)
        return to_channels_first(output.flatten(3, 4).flatten(1, 2)[:, :rows, :columns])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        store, needs_gradient = ctx.store, ctx.needs_input_grad
        output_gradient = to_channels_first(to_channels_last(output_gradient))
        feature_gradient = None
        if needs_gradient[0]:
            at_points = _transform_output_gradient(output_gradient, store.transforms) @ store.points
            feature_gradient = _overlap_add(store.transforms.inputs.T @ at_points.flatten(1), ctx.shape)
        bias_gradient = output_gradient.sum((0, 2, 3), dtype=torch.float32) if needs_gradient[2] else None
        return feature_gradient, output_gradient if needs_gradient[1] else None, bias_gradient, None


def _extract_tiles(features: Tensor, size: int) -> Tensor:
    """Return (cell in tile, tile x channel), for tiles of side `size` that are centered on the output tiles."""
    margin, (rows, columns) = (size - _OUTPUT_TILE) // 2, features.shape[2:]
    sides = (0, 0, margin, margin + -columns % _OUTPUT_TILE, margin, margin + -rows % _OUTPUT_TILE)
    cells = functional.pad(to_channels_last(features), sides) if any(sides) else to_channels_last(features)
    tiles = cells.unfold(1, size, _OUTPUT_TILE).unfold(2, size, _OUTPUT_TILE)
    return tiles.permute(4, 5, 0, 1, 2, 3).reshape(size**2, -1)


def _transform_input(features: Tensor, transforms: _Transforms) -> Tensor:
    """Evaluate the input tiles at the points, returning (point, tile, channel)."""
    return (transforms.inputs @ _extract_tiles(features, _INPUT_TILE)).unflatten(1, (-1, features.shape[1]))


def _transform_output_gradient(output_gradient: Tensor, transforms: _Transforms) -> Tensor:
    """Apply the adjoint of the output interpolation, returning (point, tile, channel)."""
    at_points = transforms.outputs @ _extract_tiles(output_gradient, _OUTPUT_TILE)
    return at_points.unflatten(1, (-1, output_gradient.shape[1]))


def _overlap_add(cells: Tensor, shape: torch.Size) -> Tensor:
    """Apply the adjoint of input tile extraction. Each tile covers 2 x 2 blocks of `_OUTPUT_TILE` cells."""
    samples, channels, rows, columns = shape
    tile_rows = ceil(rows / _OUTPUT_TILE)
    tile_columns = ceil(columns / _OUTPUT_TILE)
    margin = (_INPUT_TILE - _OUTPUT_TILE) // 2
    quarters = cells.view(2, _OUTPUT_TILE, 2, _OUTPUT_TILE, samples, tile_rows, tile_columns, channels)
    quarters = quarters.permute(0, 2, 4, 5, 1, 6, 3, 7)
    total = cells.new_zeros(samples, tile_rows + 1, _OUTPUT_TILE, tile_columns + 1, _OUTPUT_TILE, channels)
    for y, x in np.ndindex(2, 2):
        total[:, y : y + tile_rows, :, x : x + tile_columns] += quarters[y, x]
    return to_channels_first(total.flatten(3, 4).flatten(1, 2)[:, margin : margin + rows, margin : margin + columns])
