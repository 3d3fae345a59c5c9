"""Temporal resampling and de-accumulation of running totals.

Resampling sums amounts, preserves extremes and averages state variables.
"""

import logging
import re
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

from fieldcast.core.errors import DataError, OptionError
from fieldcast.core.time_axis import (
    DAY,
    HOUR,
    SECOND,
    Calendar,
    TimeAxis,
    format_time,
    infer_time_axis,
    to_time_indices,
)
from fieldcast.io.coordinates import TIME_BOUNDS
from fieldcast.io.grids import era5
from fieldcast.io.variable_types import infer_aggregation

PER_STEP_ATTRIBUTE = "accumulated_over"
"""Attribute that marks a variable as de-accumulated, which makes de-accumulation idempotent."""

RESTART_HOURS_ATTRIBUTE = "running_total_restarted_at"
"""Attribute with the comma-separated hours of the day at which a running total restarted."""

_WRF_TOTALS = ("RAINC", "RAINNC", "RAINSH", "SNOWNC", "GRAUPELNC", "HAILNC")
_PACKING_NOISE_FRACTION = 1e-4  # the largest decrease that packing can cause, as a fraction of the largest total


_MONTHS_PER_UNIT = {"ms|me|months?": 1, "q|qs|qe": 3, "y|ys|ye|years?": 12}
_FIXED_DURATIONS = {"s": SECOND, "min|minutes?": 60 * SECOND, "h|hours?": HOUR, "d|days?": DAY, "w|weeks?": 7 * DAY}
_MIN_COVERAGE = 0.75
"""Fraction of a resampled step that must be observed for a mean or an extreme. A sum requires all of it."""

log = logging.getLogger("fieldcast")


def deaccumulate_field(field: xr.DataArray, restart_hours: tuple[float, ...] | None = None) -> xr.DataArray:
    """Convert a running total to amounts per time step.

    Totals restart at `restart_hours` (1 for ERA5-Land), which are detected from the data by default. A decrease alone
    does not identify a restart: a wet first hour can exceed the total of the preceding dry day.
    """
    if PER_STEP_ATTRIBUTE in field.attrs:
        return field
    statistics = _StepStatistics.from_field(field)
    restart_hours = statistics.detect_restart_hours() if restart_hours is None else restart_hours
    if restart_hours is None or (
        not statistics.is_signed and not np.isin(statistics.hours[statistics.is_decreasing], restart_hours).all()
    ):
        raise DataError(
            f"{field.name} is not a running total: it decreases outside its restart hours.\n"
            "Remove it from `deaccumulate`, or pass the unmodified totals."
        )
    totals = field.variable.astype(np.result_type(field.dtype, np.float32))
    change = (totals - totals.shift(time=1)).where(xr.Variable("time", statistics.has_previous))
    change = change.where(~((change * totals < 0) & (abs(change) <= statistics.noise_threshold)), 0)
    amounts = totals.where(xr.Variable("time", np.isin(statistics.hours, restart_hours)), change).transpose(*field.dims)
    attrs = {
        PER_STEP_ATTRIBUTE: "the step that ends at each time",
        RESTART_HOURS_ATTRIBUTE: ",".join(map(str, restart_hours)),
    }
    field = field.copy(data=amounts.data).drop_vars(TIME_BOUNDS, errors="ignore")
    return field.assign_attrs(attrs, cell_methods="time: sum")


def is_running_total(field: xr.DataArray) -> bool:
    """Return whether `field` is a WRF total, or accumulates and resets only at fixed hours of the day."""
    if PER_STEP_ATTRIBUTE in field.attrs or "time: sum" in str(field.attrs.get("cell_methods")):
        return False
    if field.name in _WRF_TOTALS:
        return _StepStatistics.from_field(field).detect_restart_hours() is not None
    if (time_axis := infer_time_axis(field["time"].values)).periods["day"] <= 1:
        return False
    for subset in (field.isel(time=slice(1000)), field):  # the first weeks suffice unless they are dry
        statistics = _StepStatistics.from_field(subset)
        if (restart_hours := statistics.detect_restart_hours()) is None:
            return False
        if restart_hours and (statistics.has_previous_total & ~np.isin(statistics.hours, restart_hours)).sum() >= 12:
            return True
    # Too little precipitation to decide. An ERA5-Land field is a total if it decreases only just after midnight.
    return (
        era5.is_land(field)
        and bool(statistics.has_previous_total.any())
        and set(restart_hours or ()) <= {time_axis.step / HOUR}
    )


@dataclass(frozen=True)
class _StepStatistics:
    """Changes between consecutive time steps, reduced over all other dimensions. Arrays have shape (time,)."""

    hours: np.ndarray
    has_previous: np.ndarray  # the previous time step is present
    has_previous_total: np.ndarray  # the previous time step has a nonzero total
    is_decreasing: np.ndarray  # the magnitude of a total decreases
    squared_changes: np.ndarray  # the sum of squared changes
    squared_totals: np.ndarray  # the sum of squared totals
    is_signed: bool
    noise_threshold: float

    @classmethod
    def from_field(cls, field: xr.DataArray) -> "_StepStatistics":
        totals, spatial_dims = field.variable.astype(float), [dim for dim in field.dims if dim != "time"]
        previous = totals.shift(time=1)
        summary = xr.Dataset(
            {
                "high": totals.fillna(0).max(spatial_dims),
                "low": totals.fillna(0).min(spatial_dims),
                "decrease": (abs(previous) - abs(totals)).fillna(0).max(spatial_dims),
                "squared_changes": ((totals - previous) ** 2).sum(spatial_dims),
                "squared_totals": (totals**2).sum(spatial_dims),
            }
        ).compute()
        high, low = summary["high"].values, summary["low"].values
        magnitude = np.maximum(high, -low)
        noise_threshold = _PACKING_NOISE_FRACTION * magnitude.max()
        time_axis = infer_time_axis(field["time"].values)
        time_indices = to_time_indices(time_axis, field["time"].values)
        has_previous = np.diff(time_indices, prepend=time_indices[0] - 2) == 1
        has_previous_total = has_previous & (np.roll(magnitude, 1) > noise_threshold)
        is_signed = min(high.max(), -low.min()) > noise_threshold
        hours = time_axis.to_instants(time_indices) % DAY / HOUR
        return cls(
            hours,
            has_previous,
            has_previous_total,
            has_previous & (summary["decrease"].values > noise_threshold),
            summary["squared_changes"].values * has_previous,
            summary["squared_totals"].values * has_previous,
            is_signed,
            noise_threshold,
        )

    def detect_restart_hours(self) -> tuple[float, ...] | None:
        """Return the hours at which the totals restart, or None if the values are not running totals."""
        hours, hour_indices = np.unique(self.hours, return_inverse=True)
        if self.is_signed:  # a signed total can decrease at any hour, so a restart is a daily jump toward zero
            squared_changes = np.bincount(hour_indices, self.squared_changes)
            squared_totals = np.bincount(hour_indices, self.squared_totals)
            peak_index = squared_changes.argmax()
            if len(hours) <= 2:
                return None
            background = max(squared_totals[peak_index], np.delete(squared_changes, peak_index).max())
            is_distinct = squared_changes[peak_index] > 4 * background
            return (float(hours[peak_index]),) if is_distinct else None
        restart_hours = np.unique(self.hours[self.is_decreasing])
        is_regular = (
            2 * self.is_decreasing.sum() >= (np.isin(self.hours, restart_hours) & self.has_previous_total).sum()
        )
        return tuple(restart_hours.tolist()) if is_regular and 2 * len(restart_hours) <= len(hours) else None


def resample_field(field: xr.DataArray, step: str, method: str | None = None) -> xr.DataArray:
    """Resample `field` to the longer time step `step`, aggregating with `method` (inferred by default).

    Each new step is labeled with its start time. Incomplete steps at either end of the record are dropped.
    """
    times = field["time"].values
    target_axis = _build_target_axis(step, Calendar.from_times(times))
    native_axis = _infer_native_axis(times)
    is_previous_day_total = era5.is_previous_day_total(field)
    if native_axis and native_axis.step_label == target_axis.step_label and not is_previous_day_total:
        return field.assign_coords(
            time=target_axis.to_times(_compute_bin_indices(target_axis, target_axis.calendar.to_instants(times)))
        )
    if method is None and infer_aggregation(field.name, field.attrs) == "sum" and native_axis:
        field = _to_summable_amounts(field, native_axis)
    method = method or infer_aggregation(field.name, field.attrs)
    offset = DAY if is_previous_day_total else 0
    starts, ends = (edges - offset for edges in _compute_intervals(field, native_axis, method))
    bins, first_indices = np.unique(_compute_bin_indices(target_axis, starts + (ends - starts) // 2), return_index=True)
    bin_starts, bin_ends = target_axis.to_instants(bins), target_axis.to_instants(bins + 1)
    max_duration = (ends - starts).max()
    crosses_boundary = (starts[first_indices] < bin_starts) | (np.maximum.reduceat(ends, first_indices) > bin_ends)
    if max_duration > (bin_ends - bin_starts).max() or (method == "sum" and crosses_boundary.any()):
        raise OptionError(
            f"{field.name} has steps of {native_axis.step_label if native_axis else 'uneven length'}, which "
            f"don't fit into steps of {target_axis.step_label}.\nSet `resample` to a multiple of its time step."
        )
    min_coverage = bin_ends - bin_starts
    if method != "sum":
        min_coverage = np.maximum(_MIN_COVERAGE * min_coverage - max_duration / 2, 1)
    data = _reduce_bins(field.transpose("time", ...), first_indices, ends - starts, min_coverage, method)
    coords = {name: coord for name, coord in field.coords.items() if "time" not in coord.dims}
    attrs = {name: value for name, value in field.attrs.items() if name != "GRIB_stepType"}
    attrs["cell_methods"] = f"time: {method.removeprefix('circular ')}"
    if PER_STEP_ATTRIBUTE in attrs:
        attrs[PER_STEP_ATTRIBUTE] = "the step that starts at each time"
    dims = ("time", *(dim for dim in field.dims if dim != "time"))
    result = xr.DataArray(data, coords | {"time": target_axis.to_times(bins)}, dims, field.name, attrs)
    result = result.transpose(*field.dims)
    is_complete = (starts[0] - bin_starts < max_duration) & (bin_ends - ends[-1] < max_duration)
    if not is_complete.any():
        raise DataError(
            f"{field.name} covers no complete step of {target_axis.step_label}.\nResample to a shorter step."
        )
    for time in target_axis.to_times(bins[~is_complete]) if not is_complete.all() else ():
        log.warning("%s covers only part of the step from %s, which is dropped.", field.name, format_time(time))
    first_interval = " to ".join(map(format_time, target_axis.calendar.to_times(np.array([starts[0], ends[0]]))))
    interval_note = (
        f", with the value at {format_time(times[0])} taken to cover {first_interval}" if method == "sum" else ""
    )
    log.warning(
        "%s: each step of %s is the %s of the original steps%s.",
        field.name,
        target_axis.step_label,
        method,
        interval_note,
    )
    return result.isel(time=slice(is_complete.argmax(), len(is_complete) - is_complete[::-1].argmax()))


def _to_summable_amounts(field: xr.DataArray, native_axis: TimeAxis) -> xr.DataArray:
    """Return `field` with each value covering its entire time step, de-accumulating a running total."""
    if is_running_total(field):
        log.warning("%s is a running total, so it was de-accumulated before summing.", field.name)
        return deaccumulate_field(field)
    if (length := era5.get_accumulation_length(field)) and length < native_axis.step:
        raise DataError(
            f"Each value of {field.name} is accumulated over {length / HOUR:g} h, but the time step is "
            f"{native_axis.step_label}, so their sum is not a total.\n"
            "Download every hour (or 00:00 of ERA5-Land), or force the sum with `amounts`."
        )
    return field


def _build_target_axis(step: str, calendar: Calendar) -> TimeAxis:
    """Parse `step` into a time axis anchored at 1970 (a Monday for weeks), independent of the start of the record."""
    if calendar.name == "number":
        raise DataError(
            "The steps are numbered, not dated, so they cannot be resampled.\nDate them with `start` and `step`."
        )
    for sizes, anchor in ((_MONTHS_PER_UNIT, "start"), (_FIXED_DURATIONS, None)):
        for unit, size in sizes.items():
            if match := re.fullmatch(rf"([1-9]\d{{0,3}})? ?({unit})", step.strip().lower()):
                return TimeAxis(calendar, 4 * DAY if size == 7 * DAY else 0, int(match[1] or 1) * size, anchor)
    raise OptionError(f"resample={step!r} is not a time step.\nUse a value such as 30min, 6h, 1D, 1W, 1MS or 1YS.")


def _infer_native_axis(times: np.ndarray) -> TimeAxis | None:
    """Return the time axis of `times`, or None if they are unevenly spaced."""
    try:
        return infer_time_axis(times)
    except DataError:
        return None


def _compute_bin_indices(time_axis: TimeAxis, instants: np.ndarray) -> np.ndarray:
    return (time_axis.to_positions(instants) - time_axis.epoch) // time_axis.step


def _compute_intervals(field: xr.DataArray, native_axis: TimeAxis | None, method: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end instants of each value, from its time bounds or the convention for its type."""
    times = field["time"].values
    calendar = Calendar.from_times(times)
    if "time_start" in field.coords and not field["time_start"].isnull().any():
        starts, ends = (calendar.to_instants(field[name].values) for name in TIME_BOUNDS)
        if (ends > starts).all() and (starts[1:] >= ends[:-1]).all():
            return starts, ends
    if native_axis is None:
        if method == "sum":
            raise DataError(
                f"{field.name} is an amount, but its steps are uneven and have no bounds.\nGive it time bounds."
            )
        starts = calendar.to_instants(times)
        gaps = np.diff(starts, append=starts[-1] + 1)
        return starts, starts + np.minimum(gaps, int(np.median(gaps)))
    time_indices = to_time_indices(native_axis, times)
    if native_axis.is_monthly:  # any timestamp within a month represents that month
        native_axis = TimeAxis(
            calendar, native_axis.epoch - native_axis.epoch % native_axis.step, native_axis.step, "start"
        )
    elif native_axis.step == DAY:
        native_axis = TimeAxis(calendar, native_axis.epoch - native_axis.epoch % DAY, DAY)
    elif _is_labeled_by_end(field):
        time_indices = time_indices - 1
    return native_axis.to_instants(time_indices), native_axis.to_instants(time_indices + 1)


def _is_labeled_by_end(field: xr.DataArray) -> bool:
    """Return whether each time is the end of its value's interval, as in GRIB and after de-accumulation."""
    is_grib_interval = field.attrs.get("GRIB_stepType") in ("accum", "avg", "max", "min")
    return is_grib_interval or "ends" in str(field.attrs.get(PER_STEP_ATTRIBUTE))


def _reduce_bins(
    field: xr.DataArray, first_indices: np.ndarray, durations: np.ndarray, min_coverage: np.ndarray, method: str
) -> object:
    """Aggregate the bins that start at `first_indices` lazily, in chunks of complete bins."""
    import dask.array

    edges = np.append(first_indices, len(durations))
    bins_per_chunk = max(1, 2**23 * len(first_indices) // field.size)
    chunk_edges = np.append(np.arange(0, len(first_indices), bins_per_chunk), len(first_indices))
    source = dask.array.asarray(field.data).rechunk((tuple(np.diff(edges[chunk_edges])), *field.shape[1:]))
    dtype = np.result_type(field.dtype, np.float32)

    def reduce_chunk(values: np.ndarray, block_id: tuple[int, ...]) -> np.ndarray:
        first, last = chunk_edges[block_id[0] : block_id[0] + 2]
        weights = durations[edges[first] : edges[last]]
        return _reduce_block(
            values, first_indices[first:last] - edges[first], weights, min_coverage[first:last], method
        ).astype(dtype)

    chunks = (tuple(np.diff(chunk_edges)), *source.chunks[1:])
    return source.map_blocks(reduce_chunk, chunks=chunks, meta=np.empty((0,) * field.ndim, dtype))


def _reduce_block(
    values: np.ndarray, first_indices: np.ndarray, durations: np.ndarray, min_coverage: np.ndarray, method: str
) -> np.ndarray:
    """Aggregate one chunk. Bins with an observed duration below `min_coverage` become NaN."""
    broadcast_shape = (-1,) + (1,) * (values.ndim - 1)
    values = values.astype(float)
    weights = np.where(np.isnan(values), 0.0, durations.reshape(broadcast_shape))
    sum_bins = partial(np.add.reduceat, indices=first_indices)
    if method in ("maximum", "minimum"):
        result = (np.fmax if method == "maximum" else np.fmin).reduceat(values, first_indices)
    elif method == "sum":
        result = sum_bins(values)
    elif method == "mean":
        result = sum_bins(weights * np.nan_to_num(values)) / sum_bins(weights).clip(min=1)
    else:
        result = np.angle(sum_bins(weights * np.exp(1j * np.radians(np.nan_to_num(values)))), deg=True).round(9) % 360
    return np.where(sum_bins(weights) >= min_coverage.reshape(broadcast_shape), result, np.nan)
