"""Filtering a fitted model up to many forecast origins, forecasting from each, and inverse differencing.

An invertible model forgets its initial state, so its context is the number of steps after which that state's effect is
below 1e-10, from 200 to 20,000. A backtest therefore takes linear time without keeping state between calls. A
differenced model declares the whole past as its context, but reads back only to each series' last value.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fieldcast.core import limits
from fieldcast.core.record import Record
from fieldcast.core.time_axis import get_clip_index
from fieldcast.forecasters.starima.config import Orders
from fieldcast.forecasters.starima.error_covariance import ImpulseResponses
from fieldcast.forecasters.starima.kernels import Recursion, Y, compile_kernel
from fieldcast.forecasters.starima.panel import Panel, classify_rows
from fieldcast.forecasters.starima.structure import ModelStructure

_DIFFUSE_VARIANCE = 1e4
"""The prior variance of an unobserved level, in units of the one-step variance."""


MIN_CONTEXT_STEPS = 200
"""The number of steps after which an imputed value no longer affects a model without MA terms."""

_MAX_GAP_AGE = 64
"""The number of steps of a gap whose errors are propagated. Older ones affect only a differenced model."""

_PASS_OVERHEAD_VALUES = 2**17
"""The overhead of starting another pass, as the equivalent number of filtered values."""


def estimate_last_levels(
    orders: Orders, values: np.ndarray, differences: np.ndarray, fallback: np.ndarray, rows: np.ndarray, horizon: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `orders.differencing_steps` levels before each row, and the variance that their gaps add by lead.

    The variance is in units of the one-step variance. `values` has NaN gaps, and `differences` has the model's estimate
    of every difference; both are (row, series). Values after a gap update the levels within it. Otherwise the drift
    over the entire gap would be attributed to the slope of the last step.
    """
    levels = values[rows + np.arange(-orders.differencing_steps, 0)[:, None]]
    gap_variance = np.zeros((horizon, len(rows), values.shape[1]))
    lags, factors = (np.array(column) for column in zip(*orders.difference_factors.items(), strict=True))
    incomplete_series = np.flatnonzero(np.isnan(levels).any(axis=(0, 1)))
    if len(incomplete_series):
        level_responses = orders.integrate_differences(
            np.zeros((horizon, orders.differencing_steps)), np.eye(orders.differencing_steps)
        )  # (lead, level)
        _run_kalman_filter(
            values, differences, fallback, incomplete_series, rows, lags, factors, level_responses, levels, gap_variance
        )
    return levels, gap_variance


@compile_kernel
def _run_kalman_filter(
    values: np.ndarray,
    differences: np.ndarray,
    fallback: np.ndarray,
    incomplete_series: np.ndarray,
    rows: np.ndarray,
    lags: np.ndarray,
    factors: np.ndarray,
    level_responses: np.ndarray,
    levels: np.ndarray,
    gap_variance: np.ndarray,
) -> None:
    """Fill `levels` and `gap_variance` by a Kalman filter on a ring buffer of each series' last levels.

    The errors of the differences are assumed to be white noise.
    """
    level_count = len(levels)
    for series in incomplete_series:
        state = np.empty(level_count)
        covariance = np.zeros((level_count, level_count))
        cross_covariance = np.empty(level_count)
        origin_index = 0
        for row in range(rows[-1]):
            value, slot = values[row, series], row % level_count
            mean, variance = fallback[series], _DIFFUSE_VARIANCE
            cross_covariance[:] = 0
            if row >= level_count:
                mean, variance = differences[row, series], 1.0
                for k in range(len(lags)):
                    mean -= factors[k] * state[(row - lags[k]) % level_count]
                    for a in range(level_count):
                        cross_covariance[a] -= factors[k] * covariance[(row - lags[k]) % level_count, a]
                for k in range(len(lags)):
                    variance -= factors[k] * cross_covariance[(row - lags[k]) % level_count]
            state[slot], cross_covariance[slot] = mean, variance
            for a in range(level_count):
                covariance[slot, a] = covariance[a, slot] = cross_covariance[a]
            for a in range(0 if np.isnan(value) else level_count):
                if cross_covariance[a]:
                    state[a] += cross_covariance[a] / variance * (value - mean)
                    for b in range(level_count):
                        covariance[a, b] -= cross_covariance[a] / variance * cross_covariance[b]
            while origin_index < len(rows) and rows[origin_index] == row + 1:
                for a in range(level_count):
                    ring_index = (row + 1 + a) % level_count
                    levels[a, origin_index, series] = state[ring_index]
                    for b in range(level_count if covariance[ring_index, ring_index] > 1e-9 else 0):
                        for lead in range(len(level_responses)):
                            contribution = (
                                level_responses[lead, a]
                                * level_responses[lead, b]
                                * covariance[ring_index, (row + 1 + b) % level_count]
                            )
                            gap_variance[lead, origin_index, series] += contribution
                origin_index += 1


@dataclass(frozen=True, eq=False)
class FilterState:
    """The result of one filter pass over the steps before a group of origins. No row depends on later rows."""

    structure: ModelStructure
    recursion: Recursion
    record: Record
    panel: Panel
    origin_indices: np.ndarray  # indices into the requested origins
    rows: np.ndarray  # their panel rows, in ascending order

    def compute_forecasts(self, horizon: int, fallback: np.ndarray) -> np.ndarray:
        """Return forecasts, (origin, lead, variable, location).

        `fallback` is the level of a series with no observations.
        """
        structure, panel, orders = self.structure, self.panel, self.structure.orders
        forecast = np.empty((len(self.rows), horizon, *structure.shape))
        for origin_forecast, row in zip(forecast, self.rows, strict=True):
            past = panel.signals[:, row - orders.max_lag : row]
            origin_forecast[:] = structure.extrapolate_series(
                self.recursion, past, panel.inputs[row - orders.max_lag : row + horizon]
            )
        forecast += structure.series_statistics.offsets[: structure.shape[0]]
        if not orders.difference_factors:
            return forecast
        levels, _ = self._estimate_levels(0, fallback)
        return orders.integrate_differences(forecast.swapaxes(0, 1), levels).swapaxes(0, 1)

    def compute_variances(
        self, horizon: int, responses: ImpulseResponses, variance_ratios: np.ndarray | None
    ) -> np.ndarray:
        """Return the forecast variances, from the errors since each series' last observation.

        `variance_ratios` scales the variances of future errors.
        """
        rows = self.rows
        may_have_gaps = len(self.panel.states) or self.structure.orders.difference_factors
        missing = np.isnan(self._values) if may_have_gaps else np.array(False)
        ages, is_in_gap = np.zeros((len(rows), 1, *self.structure.shape), int), np.array(True)
        for lag in range(1, _MAX_GAP_AGE + 1 if missing.any() else 0):
            is_in_gap = is_in_gap & missing[np.maximum(rows - lag, 0)]
            ages[:, 0] += is_in_gap
        leads = np.arange(horizon)[:, None, None]
        contributions = responses.compute_variances(horizon + ages.max())
        variances = np.take_along_axis(contributions.cumsum(axis=0)[None], ages + leads, axis=1)
        if variance_ratios is not None:
            for lead in range(horizon):
                excess_ratios = variance_ratios[:, : lead + 1] - 1
                variances[:, lead] += np.einsum("oavl,avl->ovl", excess_ratios, contributions[lead::-1])
        if (orders := self.structure.orders).difference_factors:  # older gaps also add variance to the levels
            impulse = np.eye(len(contributions))[0]
            impulse_response = orders.integrate_differences(impulse, np.zeros(orders.differencing_steps))
            white_noise_variance = np.square(impulse_response).cumsum()
            gap_variance = self._estimate_levels(horizon, np.zeros(self.structure.shape))[1].swapaxes(0, 1)
            excess_variance = gap_variance - white_noise_variance[ages + leads] + white_noise_variance[leads]
            variances += excess_variance.clip(min=0) * contributions.sum(axis=0) / white_noise_variance[-1]
        return variances

    @cached_property
    def _values(self) -> np.ndarray:
        values = self.record.read(self.panel.time_indices[: self.rows[-1]])[:, : self.structure.shape[0]].astype(float)
        return np.where(self.structure.series_statistics.mask, values, 0)

    def _estimate_levels(self, horizon: int, fallback: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the undifferenced values before each origin, and the variance that their gaps add."""
        offsets = self.structure.series_statistics.offsets[: self.structure.shape[0]]
        differences = self.panel.signals[Y, : self.rows[-1]] + offsets
        values, differences = (array.reshape(len(array), -1) for array in (self._values, differences))
        estimates = estimate_last_levels(
            self.structure.orders, values, differences, fallback.ravel(), self.rows, horizon
        )
        levels, gap_variance = (array.reshape(*array.shape[:2], *self.structure.shape) for array in estimates)
        return levels, gap_variance


def iter_filter_states(
    structure: ModelStructure, recursion: Recursion, record: Record, origins: np.ndarray, horizon: int, context: int
) -> Iterator[FilterState]:
    """Yield a filter pass for each group of nearby `origins`, starting `context` steps before its first origin."""
    orders, series = structure.orders, structure.orders.difference_record(record)
    series = series if len(series.time_indices) else record.map(lambda _, values: values * np.nan)
    order = np.argsort(origins, kind="stable")
    max_span = max(4 * context, limits.CHUNK_VALUES // structure.gain.size)
    max_separation = max(context, min(_PASS_OVERHEAD_VALUES // structure.gain.size, MIN_CONTEXT_STEPS))
    breaks = (np.diff(origins[order]) > max_separation) | (np.diff((origins[order] - origins.min()) // max_span) > 0)
    for origin_indices in np.split(order, np.flatnonzero(breaks) + 1):
        first, last = origins[origin_indices[[0, -1]]]
        clip_row = np.searchsorted(get_clip_index(record.time_indices), get_clip_index(first))
        clip_start = record.time_indices[clip_row.clip(max=len(record.time_indices) - 1)]
        start = _find_start_index(structure, record, first, context, clip_start) + orders.differencing_steps
        stop = last + horizon if record.roles.known else last
        time_indices = np.arange(min(start, first) - max(orders.max_lag, orders.differencing_steps), stop)
        panel = structure.series_statistics.build_panel(
            series, time_indices, classify_rows(time_indices, start, orders), structure.n_signals, structure.dtype
        )
        structure.run_recursion(recursion, panel)
        if not record.roles.known:
            panel = replace(panel, inputs=np.empty((len(time_indices) + horizon, 0, structure.shape[1])))
        yield FilterState(
            structure, recursion, record, panel, origin_indices, origins[origin_indices] - time_indices[0]
        )


def _find_start_index(structure: ModelStructure, record: Record, origin: int, context: int, earliest: int) -> int:
    """Return the time index at which to start filtering.

    The effect of a level never decays, so the pass includes each differenced series' last observation, however old.
    """
    is_unobserved = structure.is_varying & bool(structure.orders.difference_factors)
    stop = origin
    while is_unobserved.any() and stop > earliest:
        time_indices = np.arange(max(stop - context, earliest), stop)
        is_unobserved = is_unobserved & np.isnan(record.read(time_indices)[:, : len(is_unobserved)]).all(axis=0)
        stop = time_indices[0]
    return max(min(stop, origin - context), earliest)
