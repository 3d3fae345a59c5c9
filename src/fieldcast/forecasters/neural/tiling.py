"""Splitting of a grid that is too large for one forward pass into tiles, and blending of their outputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fieldcast.forecasters.neural.devices import move_to_device
from fieldcast.nn.network import Batch, Shapes

_MARGIN_DIVISOR = 8
"""A tile's outer eighth has zero weight, since it lacks context. The weight ramps up over the next eighth."""


@dataclass(frozen=True)
class Tiling:
    """Square tiles of a grid. A tile is a (y, x) array of flat cell indices, and may cross a periodic boundary."""

    grid: tuple[int, ...]
    periodic_axes: tuple[bool, ...]
    side: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(min(self.side, length) for length in self.grid)

    def get_tile_shapes(self, shapes: Shapes) -> Shapes:
        """Return the shapes that the network is built for. An axis stays periodic only if a tile spans it."""
        wraps = tuple(
            wraps and length <= self.side for length, wraps in zip(self.grid, self.periodic_axes, strict=True)
        )
        return replace(shapes, grid=self.shape, wraps=wraps)

    def get_centered_tile(self, location: int) -> np.ndarray:
        """Return the tile that is centered on `location`, as far as the grid's edges allow."""
        axis_indices = []
        for center, side, length, is_periodic in zip(
            np.unravel_index(location, self.grid), self.shape, self.grid, self.periodic_axes, strict=True
        ):
            start = center - side // 2
            start = start if is_periodic and side < length else np.clip(start, 0, length - side)
            axis_indices.append((start + np.arange(side)) % length)
        return self._to_flat_indices(*axis_indices)

    def iter_tiles(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield overlapping tiles with their blending weights, which sum to 1 at every location."""
        for (rows, row_weights), (columns, column_weights) in product(
            *map(_compute_axis_spans, self.shape, self.grid, self.periodic_axes)
        ):
            yield self._to_flat_indices(rows, columns), np.outer(row_weights, column_weights).astype(np.float32)

    def _to_flat_indices(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return rows[:, None] * self.grid[1] + columns

    def sample_tiles(
        self, batch: Batch, target: Tensor, observed: np.ndarray, key: tuple[int, ...]
    ) -> tuple[Batch, Tensor]:
        """Crop each window to a tile around one of the `observed` locations, seeded by its origin and `key`."""
        assert batch.origins is not None
        centers = (np.random.default_rng([*key, int(origin) % 2**63]).choice(observed) for origin in batch.origins)
        cells = move_to_device(
            torch.from_numpy(np.stack([self.get_centered_tile(location) for location in centers])), target.device
        )
        return extract_batch_tiles(batch, cells), extract_tiles(target, cells)


def _compute_axis_spans(side: int, length: int, is_periodic: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices and blending weights of each tile along one axis."""
    if side == length:
        return [(np.arange(length), np.ones(length))]
    margin = side // _MARGIN_DIVISOR
    step, ramp = side - 3 * margin, ((np.arange(side) + 0.5) / margin - 1).clip(0, 1)
    if is_periodic:
        starts = np.linspace(0, length, ceil(length / step), endpoint=False).astype(int)
    else:
        starts = np.linspace(0, length - side, ceil((length - side) / step) + 1).astype(int)
    positions = (starts[:, None] + np.arange(side)) % length
    before, after = np.tile(ramp, (len(starts), 1)), np.tile(ramp[::-1], (len(starts), 1))
    if not is_periodic:
        before[0] = after[-1] = 1
    weights = before * after
    return list(zip(positions, weights / np.bincount(positions.ravel(), weights.ravel())[positions], strict=True))


def extract_tiles(fields: Tensor, cells: Tensor) -> Tensor:
    """Extract one tile per sample from `fields`, (batch, ..., y, x), at the flat indices `cells`, (batch, y, x)."""
    tiles = [
        field.flatten(-2).index_select(-1, tile_cells.flatten())
        for field, tile_cells in zip(fields, cells, strict=True)
    ]
    return torch.stack(tiles).unflatten(-1, cells.shape[1:])


def extract_batch_tiles(batch: Batch, cells: Tensor) -> Batch:
    parts = {name: getattr(batch, name) for name in ("history", "known", "static", "teacher", "observed")}
    tiles: dict[str, Any] = {name: extract_tiles(part, cells) for name, part in parts.items() if part is not None}
    return replace(batch, cells=cells, **tiles)
