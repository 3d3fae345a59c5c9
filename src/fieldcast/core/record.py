"""`Record`, the data structure that forecasters fit on and predict from."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from fieldcast.core import limits
from fieldcast.core.affine import AffineChain, AffineTransform
from fieldcast.core.cache import BlockReader, Memo
from fieldcast.core.external_forecast import ExternalForecast
from fieldcast.core.geometry import Geometry
from fieldcast.core.time_axis import CLIP_STRIDE, TimeAxis, get_clip_index, remove_clip_offset

FloatType = type[np.floating[Any]]


@dataclass(frozen=True)
class VariableRoles:
    """Variable names by role. A record's variables are the targets, covariates and known inputs, in that order."""

    targets: tuple[str, ...]
    covariates: tuple[str, ...] = ()
    known: tuple[str, ...] = ()
    static: tuple[str, ...] = ()

    @property
    def variables(self) -> tuple[str, ...]:
        return self.targets + self.covariates + self.known


@dataclass(frozen=True)
class LazyArray:
    """An array whose rows are read or computed on access. `compute` receives sorted, unique row indices."""

    compute: Callable[[np.ndarray], np.ndarray]
    source: "Record | None" = None  # the out-of-core record that the rows derive from, by affine transforms only

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        values = self.compute(unique_rows)
        if np.array_equal(unique_rows, rows.ravel()):
            return values.reshape(*rows.shape, *values.shape[1:])
        return values[inverse.reshape(rows.shape)]

    @classmethod
    def from_rows(cls, rows: np.ndarray, values: np.ndarray) -> "LazyArray":
        """Wrap precomputed `values`, whose row indices `rows` may be in any order."""
        order = np.argsort(rows)
        return cls(lambda requested_rows: values[order[np.searchsorted(rows, requested_rows, sorter=order)]])


@dataclass(frozen=True)
class Units:
    """The units of the input data, for physical constraints. Unknown units are empty."""

    variables: Mapping[str, str] = field(default_factory=dict)
    coordinate_units: tuple[str, str] = ("", "")  # of the coordinates y and x


@dataclass(frozen=True, eq=False)
class Record:
    """Values over (step, variable, location), in memory or lazy, with NaN for missing values.

    Steps are addressed by time index, never by row. Consecutive time indices form a segment, and an index between
    segments reads as NaN, so steps on either side of a gap are never adjacent. Clips are segments that lie
    `CLIP_STRIDE` indices apart. An *origin* is the time index of a forecast's first step. Every read returns a copy
    that the caller may modify.
    """

    time_indices: np.ndarray
    values: np.ndarray | LazyArray
    roles: VariableRoles
    time_axis: TimeAxis
    geometry: Geometry
    static: np.ndarray  # (field, location)
    dtype: FloatType = np.float32  # float64 is for estimates that must match other software to many digits
    transforms: AffineChain = field(default_factory=AffineChain)  # from the original values to `values`
    units: Units = field(default_factory=Units)
    external_forecast: ExternalForecast | None = None  # input runs, which an origin reads as it does known inputs
    chunk_starts: np.ndarray | None = None  # the first time index of each chunk, if out of core
    _memo: Memo = field(default_factory=Memo, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_memo", self._memo.copy_for(self.values))

    def compute_cached[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(self, *arguments)`, cached for this record and for later copies with the same values.

        `function` alone is the cache key, so `arguments` must not affect the result.
        """
        if function not in self._memo.results:
            self._memo.results[function] = function(self, *arguments)
        result: T = self._memo.results[function]
        return result

    @property
    def n_targets(self) -> int:
        return len(self.roles.targets)

    @property
    def frame_shape(self) -> tuple[int, int]:
        """The shape of one time step: (variable, location)."""
        return len(self.roles.variables), self.geometry.size

    @property
    def is_out_of_core(self) -> bool:
        """Whether the values are lazy and exceed `limits.MEMORY_VALUES`, so that every read is expensive."""
        return (
            isinstance(self.values, LazyArray)
            and len(self.time_indices) * prod(self.frame_shape) > limits.MEMORY_VALUES
        )

    @property
    def source(self) -> "Record | None":
        """The out-of-core record that this one was selected from (possibly itself), or None."""
        parent = self.values.source if isinstance(self.values, LazyArray) else None
        return parent or (self if self.is_out_of_core else None)

    def get_untransformed(self) -> "Record":
        """Return a record with the same steps and missing values, for analyzing gaps.

        An out-of-core record is returned without its transforms, so the cached statistics of its `source` apply. Any
        other record is returned unchanged.
        """
        source = self.source
        return self if source is None else source.select_steps(np.isin(source.time_indices, self.time_indices))

    def get_chunk_indices(self, time_indices: np.ndarray) -> np.ndarray:
        """Return a nondecreasing chunk index for each time index. Steps in one chunk are read together."""
        if self.chunk_starts is None:
            return time_indices // max(1, limits.BLOCK_VALUES // prod(self.frame_shape))
        return np.searchsorted(self.chunk_starts, time_indices, "right")

    def read(self, time_indices: np.ndarray) -> np.ndarray:
        """Read the values at `time_indices`: (*time_indices.shape, variable, location)."""
        rows = np.searchsorted(self.time_indices, time_indices).clip(max=len(self.time_indices) - 1)
        present = self.time_indices[rows] == time_indices
        if present.all():
            return self.values[rows]
        values = np.full((*time_indices.shape, *self.frame_shape), np.nan, self.dtype)
        if present.any():
            values[present] = self.values[rows[present]]
        return values

    def read_history(self, origins: np.ndarray, steps: int) -> np.ndarray:
        """Read all variables for `steps` steps before each origin: (origin, step, variable, location)."""
        return self.read(origins[:, None] + np.arange(-steps, 0))

    def read_known_inputs(self, origins: np.ndarray, steps: int) -> np.ndarray:
        """Read the known inputs for `steps` steps from each origin: (origin, lead, known, location)."""
        if not self.roles.known:
            return np.empty((len(origins), steps, 0, self.geometry.size), np.float32)
        return self.read(origins[:, None] + np.arange(steps))[:, :, -len(self.roles.known) :]

    def read_targets(self, origins: np.ndarray, steps: int) -> np.ndarray:
        """Read the targets from each origin, for fitting and scoring only: (origin, lead, target, location)."""
        return self.read(origins[:, None] + np.arange(steps))[:, :, : self.n_targets]

    def has_target(self, time_indices: np.ndarray) -> np.ndarray:
        """Return whether any target is observed at any location, for each of `time_indices`."""
        return ~np.isnan(self.read(time_indices)[:, : self.n_targets]).all(axis=(1, 2))

    def find_origins(self, history: int, horizon: int) -> np.ndarray:
        """Return the valid forecast origins for `history` and `horizon`.

        The window must lie within one clip, and the record must contain the step before the origin and at least half of
        both the history and the horizon. If there is an `external_forecast`, it must cover the horizon, since training
        and prediction both require it.
        """
        origins = self.time_indices + 1
        first, last = self.get_clip_bounds(self.time_indices)
        origins = origins[(origins - history >= first) & (origins + horizon - 1 <= last)]
        origins = origins[self.has_coverage(origins - history, history) & self.has_coverage(origins, horizon)]
        if self.external_forecast is None:
            return origins
        return origins[self.external_forecast.has_coverage(origins, horizon)]

    def get_clip_bounds(self, time_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and last time index of the clip that contains each of `time_indices`."""
        start = get_clip_index(time_indices) * CLIP_STRIDE - CLIP_STRIDE // 2
        first_rows = np.searchsorted(self.time_indices, start)
        last_rows = np.searchsorted(self.time_indices, start + CLIP_STRIDE) - 1
        return self.time_indices[first_rows], self.time_indices[last_rows]

    @property
    def span(self) -> int:
        """The number of steps from the earliest to the latest, including missing steps."""
        return int(np.ptp(remove_clip_offset(self.time_indices))) + 1

    @property
    def n_clips(self) -> int:
        return len(np.unique(get_clip_index(self.time_indices)))

    def iter_clips(self) -> Iterator["Record"]:
        edges = np.flatnonzero(np.diff(get_clip_index(self.time_indices), prepend=-1, append=-1))
        return (self._select_rows(np.arange(start, stop)) for start, stop in pairwise(edges))

    def has_coverage(self, starts: np.ndarray, steps: int) -> np.ndarray:
        """Return whether the record contains at least half of the `steps` steps from each of `starts`."""
        return (
            2 * (np.searchsorted(self.time_indices, starts + steps) - np.searchsorted(self.time_indices, starts))
            >= steps
        )

    def iter_batches(self, items: np.ndarray, steps: int = 1) -> Iterator[np.ndarray]:
        """Split time indices or origins into batches for which `steps` steps per item fit in `limits.CHUNK_VALUES`."""
        size = max(1, limits.CHUNK_VALUES // (steps * self.frame_shape[0] * self.frame_shape[1]))
        return (items[start : start + size] for start in range(0, len(items), size))

    def iter_chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Iterate over the entire record in batches of (time indices, values)."""
        return ((time_indices, self.read(time_indices)) for time_indices in self.iter_batches(self.time_indices))

    def select_steps(self, mask: np.ndarray) -> "Record":
        """Return a record restricted to the steps where `mask` is true."""
        return self if mask.all() else self._select_rows(np.flatnonzero(mask))

    def _select_rows(self, rows: np.ndarray) -> "Record":
        values = LazyArray(lambda requested_rows: self.values[rows[requested_rows]], self.source)
        return replace(self, time_indices=self.time_indices[rows], values=values)

    def select_before(self, time_index: int | None) -> "Record":
        """Return a record restricted to the steps before `time_index`, or all steps if it is None."""
        return self if time_index is None else self.select_steps(self.time_indices < time_index)

    def map(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> "Record":
        """Return a record that lazily applies `function(time_indices, values)` to every read."""
        return replace(self, values=LazyArray(lambda rows: function(self.time_indices[rows], self.values[rows])))

    def apply_transform(self, transform: AffineTransform) -> "Record":
        """Return a record with `transform` applied lazily, and appended to `transforms`."""
        values = LazyArray(lambda rows: transform.apply(self.time_indices[rows], self.values[rows]), self.source)
        return replace(self, values=values, transforms=self.transforms.with_step(transform))

    @property
    def scale(self) -> np.ndarray:
        """The size of one of this record's units in the original units: (variable, 1)."""
        scales = (transform.scale for transform in self.transforms.steps if transform.scale is not None)
        return prod(scales, start=np.ones((self.frame_shape[0], 1), self.dtype))

    def load(self) -> "Record":
        """Return the record with its values in memory, for repeated reads. An out-of-core record is unchanged."""
        if isinstance(self.values, np.ndarray) or self.is_out_of_core:
            return self
        values = np.empty((len(self.time_indices), *self.frame_shape), self.dtype)
        for rows in self.iter_batches(np.arange(len(self.time_indices))):
            values[rows] = self.values[rows]
        return replace(self, values=values)

    def with_cache(self, window: int) -> "Record":
        """Load the record or, if it is out of core, add a block cache of at least three `window`-step windows."""
        if not self.is_out_of_core:
            return self.load()
        size = prod(self.frame_shape)
        starts = np.arange(0, len(self.time_indices), max(1, limits.BLOCK_VALUES // 4 // size))
        if self.n_clips > 1 and self.span * size <= limits.BLOCK_VALUES:
            # Short clips have few windows, so parts of a chunk are requested far apart. Cache entire chunks.
            starts = np.unique(self.get_chunk_indices(self.time_indices), return_index=True)[1]
        edges = np.append(starts, len(self.time_indices))
        blocks = BlockReader(self.values.__getitem__, edges, max(limits.BUFFER_VALUES, 3 * window * size))
        return replace(self, values=LazyArray(blocks, self.source))
