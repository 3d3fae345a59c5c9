"""Per-variable summary statistics of a record, computed in one pass."""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from math import prod

import numpy as np

from fieldcast.core.context import Executor
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit
from fieldcast.runtime.partitions import map_steps

_CPU_CACHE_VALUES = 2**18
"""The number of values per batch, chosen to fit in the CPU cache."""

_MAX_FLOAT32_SUM_LENGTH = 64
"""The number of float32 values that can be summed with negligible rounding error."""

_SEGMENT_LIMIT = SampleLimit(2**22, min_count=4, max_count=64)
"""Bounds the segments of an out-of-core record, for each of which one frame of sums is stored."""


@dataclass(frozen=True, eq=False)
class Statistics:
    """Summary statistics. The first axis of every array except `is_observed` is the variable."""

    counts: np.ndarray  # (variable, location), as are the next three
    sums: np.ndarray
    lows: np.ndarray
    highs: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    zero_counts: np.ndarray  # the number of values that are exactly zero
    is_observed: np.ndarray  # (step, variable): whether any location has a value

    @classmethod
    def from_record(cls, record: Record, executor: Executor | None = None) -> "Statistics":
        """Compute exact statistics of `record`, with caching.

        Selections of an out-of-core record reuse its per-segment results; only partially selected segments are reread.
        The workers of `executor` read the segments that are not cached. A transformed record is read locally.
        """
        if record.source is None:
            return record.compute_cached(cls._compute_in_one_pass)
        return record.compute_cached(cls._from_segments, executor)

    @classmethod
    def _from_segments(cls, record: Record, executor: Executor | None) -> "Statistics":
        source = record.source
        if source is None or len(source.transforms.steps) != len(record.transforms.steps):
            return cls._compute_in_one_pass(record)
        cache = source.compute_cached(_create_segment_cache)
        is_selected = np.isin(source.time_indices, record.time_indices)
        keys = []
        uncached = {}
        count = _SEGMENT_LIMIT.compute_count(prod(record.frame_shape))
        for start, stop in pairwise(np.linspace(0, len(is_selected), count + 1).astype(int).tolist()):
            if not (mask := is_selected[start:stop]).any():
                continue
            full_segment = cache.get((start, np.ones_like(mask).tobytes()))
            keys.append(key := (start, mask.tobytes()))
            if full_segment and not full_segment.is_observed[~mask].any():
                cache[key] = replace(full_segment, is_observed=full_segment.is_observed[mask])
            elif key not in cache:
                uncached[key] = source.time_indices[start:stop][mask]
        cache.update(
            zip(uncached, map_steps(cls._compute_at_steps, source, list(uncached.values()), executor), strict=True)
        )
        return reduce(cls._merge, map(cache.__getitem__, keys))

    @classmethod
    def _compute_at_steps(cls, record: Record, time_indices: np.ndarray) -> "Statistics":
        return cls._compute_in_one_pass(record.select_steps(np.isin(record.time_indices, time_indices)))

    def _merge(self, later: "Statistics") -> "Statistics":
        """Combine with the statistics of the `later` steps."""
        fraction = later.counts.sum(axis=1) / (self.counts + later.counts).sum(axis=1).clip(min=1)
        mean_difference = later.mean - self.mean
        variance = (
            (1 - fraction) * self.std**2 + fraction * later.std**2 + fraction * (1 - fraction) * mean_difference**2
        )
        return Statistics(
            self.counts + later.counts,
            self.sums + later.sums,
            np.fmin(self.lows, later.lows),
            np.fmax(self.highs, later.highs),
            self.mean + fraction * mean_difference,
            np.sqrt(variance),
            self.zero_counts + later.zero_counts,
            np.concatenate([self.is_observed, later.is_observed]),
        )

    @classmethod
    def _compute_in_one_pass(cls, record: Record) -> "Statistics":
        counts, sums = np.zeros((2, *record.frame_shape))
        squares, zeros = np.zeros((2, record.frame_shape[0]))
        lows, highs, reference = np.full((3, *record.frame_shape), np.nan, record.dtype)
        observed = []
        rows = max(16, _CPU_CACHE_VALUES // (record.frame_shape[0] * record.frame_shape[1]))
        batches = (
            chunk[start : start + rows] for _, chunk in record.iter_chunks() for start in range(0, len(chunk), rows)
        )
        for values in batches:
            low, high = values.min(axis=0), values.max(axis=0)
            missing = np.isnan(values) if np.isnan(low).any() else None
            if missing is not None:
                low, high = np.fmin.reduce(values), np.fmax.reduce(values)
            observed.append(np.ones(values.shape[:2], bool) if missing is None else ~missing.all(axis=2))
            counts += len(values) if missing is None else len(values) - np.count_nonzero(missing, axis=0)
            lows, highs = np.fmin(lows, low), np.fmax(highs, high)
            # Shift each series by one of its values, to avoid catastrophic cancellation in the variance.
            reference = np.where(np.isnan(reference), low, reference)
            zeros += [np.count_nonzero(variable_values == 0) for variable_values in values.swapaxes(0, 1)]
            values -= reference
            if missing is not None:
                np.copyto(values, 0, where=missing)
            sums += values.sum(axis=0, dtype=None if rows <= _MAX_FLOAT32_SUM_LENGTH else float)
            squares += [_sum_squares(variable_values) for variable_values in values.swapaxes(0, 1)]
        reference = np.nan_to_num(reference).astype(float)
        total = counts.sum(axis=1).clip(min=1)
        mean = (sums + counts * reference).sum(axis=1) / total
        offset = reference - mean[:, None]
        std = np.sqrt(((squares + (offset * (2 * sums + counts * offset)).sum(axis=1)) / total).clip(min=0))
        return cls(counts, sums + counts * reference, lows, highs, mean, std, zeros, np.concatenate(observed))

    @property
    def low(self) -> np.ndarray:
        return np.fmin.reduce(self.lows, axis=1)

    @property
    def high(self) -> np.ndarray:
        return np.fmax.reduce(self.highs, axis=1)

    @property
    def location_means(self) -> np.ndarray:
        """The mean over time, (variable, location). Unobserved locations take the variable's mean."""
        return np.where(self.counts > 0, self.sums / self.counts.clip(min=1), self.mean[:, None])

    @property
    def scale(self) -> np.ndarray:
        """The standard deviation, or 1 for a variable that is constant."""
        return np.where(self.std > 1e-30, self.std, 1)

    @property
    def has_gaps(self) -> np.ndarray:
        """Whether each variable has missing steps at locations where it is otherwise observed."""
        return np.any((self.counts > 0) & (self.counts < len(self.is_observed)), axis=1)


def _create_segment_cache(source: Record) -> dict[tuple[int, bytes], Statistics]:
    """Create a record's cache of segment statistics, keyed by first row and row selection mask."""
    return {}


def _sum_squares(values: np.ndarray) -> float:
    """Return the sum of squares, in float32 unless that would overflow or underflow."""
    total = float(np.vdot(values, values))
    return total if 1e-20 < total < 1e30 else float(np.einsum("tl,tl->", values, values, dtype=float))
