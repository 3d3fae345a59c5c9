"""Selection of a batch size and tile size with which a training step fits in memory."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, prod

import numpy as np
import torch

from fieldcast.core.context import FitContext
from fieldcast.core.errors import FieldcastError, OptionError
from fieldcast.forecasters.neural.config import PhysicsLossConfig, TrainingConfig
from fieldcast.forecasters.neural.network_builder import NetworkBuilder
from fieldcast.nn.memory_estimate import estimate_training_bytes
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.ops.precision import has_bfloat16
from fieldcast.runtime.memory import get_host_memory_limit

BATCH_CELLS = 2**14
"""Approximate number of cells in a default batch, small enough to stay in the CPU cache."""

_MAX_PATCH_SIZE = 64
_TILE_SIZES = (512, 384, 256, 192, 128, 96, 64)

_MAX_BYTES_PER_CELL = 2**14
"""Upper bound on the bytes per cell and step of a window. If it fits, no estimate is needed."""

_MAX_BYTES_PER_CELL_PAIR = 2**11
"""Additional upper bound for attention, per pair of cells: one score in each of 512 heads."""


def get_device_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else get_host_memory_limit()


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes with which a training step fits in memory."""

    batch_size: int
    tile: int | None  # cells on a side of a tile, or None for the full grid


def plan_memory(
    builder: NetworkBuilder,
    config: TrainingConfig,
    physics: PhysicsLossConfig,
    device: torch.device,
    origin_count: int,
    context: FitContext,
) -> MemoryPlan:
    """Resolve `batch_size` and `tile` for `origin_count` training origins. All processes and restarts agree."""
    grid, process_count = builder.shapes.grid, context.process_group.size
    side = config.tile if isinstance(config.tile, int) else max(grid)
    if (obstacle := _find_tiling_obstacle(builder.shapes, physics)) and side < max(grid):
        raise OptionError(f"tile={side} is not allowed: {obstacle}.\nRemove `tile`.")
    cell_count = prod(min(side, length) for length in grid)
    default_batch_size = np.clip(BATCH_CELLS * (1 if device.type == "cpu" else 16) // cell_count, 2, 16)
    batch_size = min(config.batch_size or max(int(default_batch_size), process_count), origin_count)
    planner = _MemoryPlanner(builder, config, device, process_count)
    batch_size, tile = context.process_group.broadcast_result(
        partial(planner.choose_batch_and_tile, batch_size, can_tile=not obstacle)
    )
    side = context.record_decision("tile", tile or 0)
    return MemoryPlan(context.record_decision("batch size", batch_size), side if 0 < side < max(grid) else None)


def _find_tiling_obstacle(shapes: Shapes, physics: PhysicsLossConfig) -> str:
    """Return the reason why the data cannot be tiled, or an empty string if it can."""
    if shapes.stations:
        return "tiling requires a grid, but the data has stations"
    if (physics.has_equation and physics.physics_weight) or physics.extra_loss:
        return "`velocity`, `diffusivity` and `extra_loss` require the full grid"
    return ""


@dataclass(frozen=True)
class _MemoryPlanner:
    """Estimates the memory of a training step for different batch, tile and patch sizes."""

    builder: NetworkBuilder
    config: TrainingConfig
    device: torch.device
    process_count: int

    def choose_batch_and_tile(self, batch_size: int, can_tile: bool) -> tuple[int, int | None]:
        """Return a batch size and tile size that fit in memory, or raise `OptionError`.

        A default batch size is reduced before the grid is tiled, since the full grid needs no blending.
        """
        tile = self.config.tile if isinstance(self.config.tile, int) else None
        sample_count, capacity = ceil(batch_size / self.process_count), 0.8 * get_device_memory(self.device)
        shapes = self.builder.shapes
        cell_count = prod(min(side, tile or side) for side in shapes.grid) * (shapes.history + shapes.horizon)
        attention_bytes = cell_count * _MAX_BYTES_PER_CELL_PAIR if self.builder.patch else 0
        if sample_count * cell_count * (_MAX_BYTES_PER_CELL + attention_bytes) <= capacity:
            return batch_size, tile
        if (required_bytes := self._estimate_bytes(sample_count, tile=tile)) <= capacity:
            return batch_size, tile
        single_sample_bytes = self._estimate_bytes(1, tile=tile) if sample_count > 1 else required_bytes
        max_samples = (
            1 + int((capacity - single_sample_bytes) * (sample_count - 1) // (required_bytes - single_sample_bytes))
            if single_sample_bytes <= capacity
            else 0
        )
        if max_samples and not self.config.batch_size:
            return max_samples * self.process_count, tile
        side = self._find_largest_tile(sample_count, capacity, tile) if can_tile else None
        if side and self.config.tile == "auto":
            return batch_size, side
        remedies = self._suggest_patch_size(sample_count, capacity, tile)
        if max_samples:
            remedies.append(f"set batch_size={max_samples * self.process_count}")
        if side:
            remedies.append(f"set tile={side}")
        current_settings = ["{}={}".format(*self.builder.patch)] if self.builder.patch else []
        if tile:
            current_settings.append(f"tile={tile}")
        raise OptionError(
            f"With {' and '.join([*current_settings, f'batch_size={batch_size}'])}, {self.builder.name} would need "
            f"{required_bytes / 2**30:,.1f} GiB to train on this data, and {capacity / 2**30:,.1f} GiB can be used.\n"
            f"{', or '.join(remedies or ['take a smaller area, or a shorter history']).capitalize()}."
        )

    def _find_largest_tile(self, sample_count: int, capacity: float, upper_bound: int | None) -> int | None:
        """Return the largest tile size that fits in half of `capacity`, since windows are still read in full."""
        sides = (side for side in _TILE_SIZES if side < (upper_bound or max(self.builder.shapes.grid)))
        with suppress(FieldcastError):  # the network does not support tiling
            return next((side for side in sides if self._estimate_bytes(sample_count, tile=side) <= capacity / 2), None)
        return None

    def _suggest_patch_size(self, sample_count: int, capacity: float, tile: int | None) -> list[str]:
        if self.builder.patch is None:
            return []
        setting, patch = self.builder.patch
        larger_sizes = sorted(
            {ceil(patch * 2 ** (step / 2)) for step in range(1, 13)} & set(range(_MAX_PATCH_SIZE + 1))
        )
        for size in larger_sizes:
            if self._estimate_bytes(sample_count, tile=tile, patch_size=size) <= capacity:
                return [f"set {setting}={size}"]
        return []

    def _estimate_bytes(self, sample_count: int, tile: int | None, patch_size: int | None = None) -> int:
        """Estimate a step's memory. Return 0 if the network cannot run on the meta device, as a custom one may not."""
        precision = self.config.precision
        uses_bfloat16 = precision == "bfloat16" or (precision == "auto" and has_bfloat16(self.device))
        try:
            with torch.random.fork_rng([]), torch.device("meta"):
                module = self.builder.with_sizes(tile, patch_size).build_wrapper().to("meta")
                shapes = module.tiling.get_tile_shapes(module.shapes) if module.tiling else module.shapes
                batch = Batch.make_zeros(replace(shapes, static=shapes.static - module.location_channels), sample_count)
                if module.tiling:
                    batch = replace(batch, cells=torch.zeros(sample_count, *shapes.grid, dtype=torch.long))
                return estimate_training_bytes(module, lambda: module(batch), uses_bfloat16)
        except RuntimeError:
            return 0
