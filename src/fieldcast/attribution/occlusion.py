"""Occlusion: the change in a forecast when some inputs are replaced by their reference values."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fieldcast.attribution.inputs import AttributionInputs
from fieldcast.core.context import ProgressCallback, ignore_progress
from fieldcast.core.geometry import Geometry
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit

type OutputFunction = Callable[[Record, np.ndarray], np.ndarray]
"""Computes the explained value from each origin of a record."""

_DEFAULT_VALUE_BUDGET = 2**26
"""The approximate total number of input values that the model processes by default."""

_FORECAST_COUNT_RANGE = 512, 4096
_MIN_SAMPLED_FORECASTS = 128
_BATCH_VALUES = 2**20
_REFINEMENT_ROUNDS = 64
"""Each round bisects the blocks with the largest effects. About 20 reduce a large window to single values."""

_INHERITED_PRIORITY = 0.25
"""The fraction of its parent's effect that is a block's minimum priority, since effects within it may cancel."""


@dataclass(frozen=True)
class Attribution:
    """Input effects and occlusion block sizes, both of shape (step, layer, location)."""

    effects: np.ndarray
    blocks: np.ndarray  # the number of values occluded together, which share their effect equally


@dataclass(frozen=True, eq=False)
class _Block:
    """A set of inputs that are occluded together."""

    steps: np.ndarray
    layers: np.ndarray
    locations: np.ndarray
    effect: float = 0
    priority: float = 0

    @property
    def index(self) -> tuple[np.ndarray, ...]:
        return np.ix_(self.steps, self.layers, self.locations)

    @property
    def size(self) -> int:
        return len(self.steps) * len(self.layers) * len(self.locations)

    def bisect(self, positions: np.ndarray) -> list["_Block"]:
        """Split the block by layer if it has several, and otherwise along its longest temporal or spatial side."""
        if len(self.layers) > 1:
            return [replace(self, layers=half) for half in np.array_split(self.layers, 2)]
        if len(self.steps) ** 2 > len(self.locations):
            return [replace(self, steps=half) for half in np.array_split(self.steps, 2)]
        coordinates = positions[self.locations]
        axis_values = coordinates[:, np.ptp(coordinates, axis=0).argmax()]
        ordered = self.locations[np.argsort(axis_values, kind="stable")]
        split_index = np.searchsorted(np.sort(axis_values), (axis_values.min() + axis_values.max()) / 2, "right")
        return [
            replace(self, locations=half)
            for half in np.split(ordered, [split_index if split_index < len(axis_values) else split_index // 2])
        ]


@dataclass(frozen=True)
class Occluder:
    """Occludes each value separately if `max_forecasts` allows, and otherwise bisects blocks by largest effect."""

    max_forecasts: int | None = None  # by default, inversely proportional to the cost of one forecast
    forward_pass_count: int = 1  # see `count_forward_passes`
    progress: ProgressCallback = ignore_progress

    def __call__(self, compute_output: OutputFunction, window: AttributionInputs, location: int) -> Attribution:
        is_anomalous = window.sum_by_layer(np.abs(window.values - window.reference) > 0) > 0
        unoccluded = float(compute_output(*window.stack_copies(window.values[None]))[0])
        max_forecasts = self.max_forecasts or self._compute_default_budget(window)

        def measure_effects(blocks: list[_Block], completed_count: int) -> list[_Block]:
            batch_size = max(1, _BATCH_VALUES // (window.values.size * self.forward_pass_count))
            effects: list[float] = []
            for start in range(0, len(blocks), batch_size):
                copies = _occlude_blocks(window, blocks[start : start + batch_size])
                effects.extend(unoccluded - compute_output(*window.stack_copies(copies)))
                self.progress((completed_count + len(effects)) / max_forecasts, "replacing inputs")
            return [replace(block, effect=effect) for block, effect in zip(blocks, effects, strict=True)]

        if is_anomalous.sum() <= max_forecasts:
            blocks = measure_effects([_Block(*index[:, None]) for index in np.argwhere(is_anomalous)], 0)
        else:
            tolerance = 2 * float(np.spacing(np.float32(abs(unoccluded))))
            blocks = _refine_blocks(
                measure_effects,
                is_anomalous,
                _get_positions(window.source.geometry),
                location,
                max_forecasts,
                tolerance,
            )
        return _distribute_effects(blocks, is_anomalous)

    def _compute_default_budget(self, window: AttributionInputs) -> int:
        min_forecasts = max(_FORECAST_COUNT_RANGE[0] // self.forward_pass_count, _MIN_SAMPLED_FORECASTS)
        limit = SampleLimit(_DEFAULT_VALUE_BUDGET, min_forecasts, _FORECAST_COUNT_RANGE[1])
        return limit.compute_count(window.values.size * self.forward_pass_count)


def _occlude_blocks(window: AttributionInputs, blocks: list[_Block]) -> np.ndarray:
    """Return one copy of the window's values per block, with that block set to the reference."""
    copies = np.repeat(window.values[None], len(blocks), axis=0)
    for copy, block in zip(copies, blocks, strict=True):
        index = np.ix_(block.steps, np.flatnonzero(np.isin(window.layers, block.layers)), block.locations)
        copy[index] = window.reference[index]
    return copies


def _refine_blocks(
    measure_effects: Callable[[list[_Block], int], list[_Block]],
    is_anomalous: np.ndarray,
    positions: np.ndarray,
    location: int,
    max_forecasts: int,
    tolerance: float,
) -> list[_Block]:
    """Bisect blocks in order of effect until `max_forecasts` is reached.

    A block that contains `location` is split even if it has no effect, which happens when the forecast is at a bound.
    """
    steps, layers, locations = map(np.arange, is_anomalous.shape)
    finished: list[_Block] = []
    pending, completed_count = [_trim_block(_Block(steps, layers, locations), is_anomalous)], 0
    while pending and (
        count := min(max(max_forecasts // (2 * _REFINEMENT_ROUNDS), 1), (max_forecasts - completed_count) // 2)
    ):
        selected, pending = pending[:count], pending[count:]
        halves = [
            replace(_trim_block(half, is_anomalous), priority=_INHERITED_PRIORITY * abs(block.effect))
            for block in selected
            for half in block.bisect(positions)
        ]
        for block in measure_effects(halves, completed_count):
            is_relevant = abs(block.effect) > tolerance or location in block.locations
            (pending if is_relevant and block.size > 1 else finished).append(block)
        completed_count += len(halves)
        pending.sort(key=lambda block: -max(abs(block.effect), block.priority))
    return finished + pending


def _trim_block(block: _Block, is_anomalous: np.ndarray) -> _Block:
    """Return `block` without the steps, layers and locations whose values all equal the reference."""
    block_mask = is_anomalous[block.index]
    steps, layers, locations = (block_mask.any(axis=other_axes) for other_axes in ((1, 2), (0, 2), (0, 1)))
    return _Block(block.steps[steps], block.layers[layers], block.locations[locations])


def _get_positions(geometry: Geometry) -> np.ndarray:
    """Return the (location, axis) positions used to keep blocks spatially compact."""
    if geometry.coordinates is not None and not geometry.is_grid:
        return np.nan_to_num(geometry.coordinates)
    return np.indices(geometry.shape or (1,)).reshape(-1, geometry.size).T


def _distribute_effects(blocks: list[_Block], is_anomalous: np.ndarray) -> Attribution:
    """Divide each block's effect equally among its values that differ from the reference."""
    effects, sizes = np.zeros(is_anomalous.shape), np.ones(is_anomalous.shape, np.int32)
    for block in blocks:
        block_mask = is_anomalous[block.index]
        effects[block.index] = block_mask * (block.effect / block_mask.sum())
        sizes[block.index] = np.where(block_mask, block_mask.sum(), 1)
    return Attribution(effects, sizes)
