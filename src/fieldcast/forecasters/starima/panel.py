"""Conversion of a differenced record to the arrays that the recursion runs over."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fieldcast.core.record import FloatType, Record
from fieldcast.data.statistics import Statistics
from fieldcast.forecasters.starima.config import Orders
from fieldcast.forecasters.starima.kernels import CONDITIONING, COUNTED, FITTED, MISSING, PADDING, RESUMED, E, Y

_MAX_GAP_STEPS = 256
"""After more consecutive missing steps than this, the recursion restarts, as it does for each clip."""


@dataclass(frozen=True, eq=False)
class Panel:
    """Rows of consecutive time steps. Each segment is preceded by enough padding rows for the maximum lag."""

    time_indices: np.ndarray
    kinds: np.ndarray
    signals: np.ndarray  # (signal, row, variable, location)
    inputs: np.ndarray  # (row, known input, location)
    states: np.ndarray  # (row, variable, location), or no rows if nothing is missing

    @property
    def counts(self) -> np.ndarray:
        """The number of counted errors in each series: (variable, location)."""
        if len(self.states):
            return np.count_nonzero(self.states[self.kinds == FITTED] == COUNTED, axis=0)
        return np.full(self.signals.shape[2:], np.count_nonzero(self.kinds == FITTED))

    def get_errors(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the errors of the last run at `rows`, with NaN where an error is not counted."""
        errors = np.where((self.kinds[rows] == FITTED)[:, None, None], self.signals[E, rows], np.nan)
        return np.where(self.states[rows] == COUNTED, errors, np.nan) if len(self.states) else errors


@dataclass(frozen=True, eq=False)
class SeriesStatistics:
    """Training statistics of each differenced variable. Arrays are (variable, location)."""

    offsets: np.ndarray  # subtracted before the recursion
    means: np.ndarray  # after subtracting the offsets
    ranges: np.ndarray  # 0 for a series that is constant or was never observed
    mask: np.ndarray  # (location,): masked-out locations are always 0, and have no weights
    is_active: np.ndarray  # the series that the coefficients apply to

    @classmethod
    def from_record(cls, record: Record, has_constant: bool) -> "SeriesStatistics":
        """Compute the statistics of `record`.

        A constant station is assumed to stay constant. A constant grid cell stays active: rain, for example, may reach
        it.
        """
        statistics = Statistics.from_record(record)
        ranges = np.nan_to_num(statistics.highs - statistics.lows).astype(float)
        means = np.where((statistics.counts > 0) & (ranges == 0), statistics.lows, statistics.location_means)
        is_modeled = np.arange(len(means))[:, None] < len(record.roles.targets + record.roles.covariates)
        offsets = np.where(has_constant | (is_modeled & (ranges == 0)), means, 0)
        mask = record.geometry.mask
        is_constant_station = (statistics.counts > 0) & (ranges == 0) & (not record.geometry.is_grid)
        return cls(offsets, means - offsets, ranges, mask, (mask & ~is_constant_station)[is_modeled[:, 0]])

    def subtract_offsets(self, values: np.ndarray) -> np.ndarray:
        """Subtract the offsets from `values` and zero the masked-out locations, in place. Return `values`."""
        if self.offsets.any():
            values -= self.offsets.astype(values.dtype)
        if not self.mask.all():
            np.copyto(values, 0, where=~self.mask)
        return values

    def build_panel(
        self, record: Record, time_indices: np.ndarray, kinds: np.ndarray, signal_count: int, dtype: FloatType
    ) -> Panel:
        """Build the panel of `record` at `time_indices`.

        Missing values that the recursion cannot impute, in conditioning rows or known inputs, are set to their means.
        """
        equation_count = record.frame_shape[0] - len(record.roles.known)
        series = np.zeros((signal_count, len(time_indices), equation_count, record.geometry.size), dtype)
        inputs = np.zeros((len(time_indices), len(record.roles.known), record.geometry.size), dtype)
        states = np.zeros((0, *series.shape[2:]), np.uint8)
        means = self.means * self.mask
        series[Y, kinds == PADDING], inputs[kinds == PADDING] = np.split(means, [equation_count])
        for rows in record.iter_batches(np.flatnonzero(kinds != PADDING), 4):
            values = self.subtract_offsets(record.read(time_indices[rows]).astype(dtype, copy=False))
            if np.isnan(values.min()):
                missing = np.isnan(values)
                np.copyto(values, means, where=missing, casting="same_kind")
                if missing[:, :equation_count].any():
                    states = states if len(states) else np.zeros(series.shape[1:], np.uint8)
                    states[rows] = missing[:, :equation_count] * np.uint8(MISSING)
            series[Y, rows], inputs[rows] = values[:, :equation_count], values[:, equation_count:]
        if len(states):
            _mark_resumed_values(states, kinds)
        return Panel(time_indices, kinds, series, inputs, states)


def _mark_resumed_values(states: np.ndarray, kinds: np.ndarray) -> None:
    """Mark the first value after each gap as RESUMED, which excludes its multi-step error from the loss.

    A series with few other errors is left unmarked.
    """
    is_after_gap = (states[1:] == COUNTED) & (states[:-1] == MISSING)
    counted_errors = np.count_nonzero(states[kinds == FITTED] == COUNTED, axis=0)
    is_after_gap &= 4 * np.count_nonzero(is_after_gap, axis=0) < 3 * counted_errors
    states[1:][is_after_gap] = RESUMED


def build_rows(time_indices: np.ndarray, orders: Orders, padding: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the time indices and kinds of the panel rows that cover the sorted `time_indices`."""
    segments = np.split(time_indices, np.flatnonzero(np.diff(time_indices) > _MAX_GAP_STEPS) + 1)
    rows = [np.arange(segment[0] - padding, segment[-1] + 1) for segment in segments]
    kinds = [
        classify_rows(segment_rows, segment[0], orders) for segment_rows, segment in zip(rows, segments, strict=True)
    ]
    return np.concatenate(rows), np.concatenate(kinds)


def classify_rows(time_indices: np.ndarray, start: int, orders: Orders) -> np.ndarray:
    """Return the kind of each row of a segment that begins at the time index `start`."""
    conditions = [time_indices < start, time_indices < start + orders.conditioning_steps]
    return np.select(conditions, [PADDING, CONDITIONING], FITTED).astype(np.int8)


def find_complete_steps(record: Record, orders: Orders) -> np.ndarray:
    """Return the time indices of `record` for which all AR lags are present."""
    count = orders.conditioning_steps
    later = record.time_indices[count:]
    return later[later - record.time_indices[: len(later)] == count]


def iter_panel_chunks(
    record: Record, orders: Orders, series_statistics: SeriesStatistics, dtype: FloatType
) -> Iterator[Panel]:
    """Yield panels over chunks of a `record` without missing values, for a model that is linear in its coefficients."""
    equation_count = record.frame_shape[0] - len(record.roles.known)
    for fitted_indices in record.iter_batches(find_complete_steps(record, orders)):
        time_indices = np.unique(fitted_indices[:, None] - np.arange(orders.max_lag + 1))
        values = series_statistics.subtract_offsets(record.read(time_indices).astype(dtype, copy=False))
        for rows in np.flatnonzero(~np.isin(time_indices, record.time_indices)):
            values[rows] = series_statistics.means
        inputs = values[:, equation_count:]
        inputs = np.where(np.isnan(inputs), series_statistics.means[equation_count:], inputs).astype(dtype)
        kinds = np.where(np.isin(time_indices, fitted_indices), FITTED, CONDITIONING).astype(np.int8)
        series = np.ascontiguousarray(values[None, :, :equation_count])
        yield Panel(time_indices, kinds, series, inputs, np.zeros((0, *series.shape[2:]), np.uint8))
