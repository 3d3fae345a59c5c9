"""Calendars, the mapping between timestamps and integer time indices, and its inference from data."""

from dataclasses import dataclass, replace
from typing import Any

import cftime
import numpy as np

from fieldcast.core.errors import DataError

SECOND = 10**6
HOUR = 3600 * SECOND
DAY = 24 * HOUR
CYCLES = ("day", "week", "year")

CLIP_STRIDE = 2**40
"""The time index offset between consecutive clips, which is too large for any window to span."""

_UNITS = "microseconds since 1970-01-01"
_YEAR_DAYS = {"360_day": 360, "noleap": 365, "all_leap": 366, "julian": 365.25}
_ANCHORS = {"start": 0.0, "middle": 0.5, "end": 1.0}

_JITTER_TOLERANCE = 0.05
"""The allowed timestamp error, in steps. Floating-point times and radar scan times are never exact."""


@dataclass(frozen=True)
class Calendar:
    """Converts between timestamps and instants (microseconds since 1970, or unitless numbers).

    `name` is a CF calendar for cftime timestamps, a NumPy datetime dtype, or "number".
    """

    name: str

    @classmethod
    def from_times(cls, times: np.ndarray) -> "Calendar":
        if times.dtype.kind == "O":
            return cls(times[0].calendar)
        return cls(str(times.dtype) if times.dtype.kind == "M" else "number")

    @property
    def cf_name(self) -> str:
        """The CF calendar name, which is equal for calendars whose dates are interchangeable."""
        return "standard" if self._is_numpy or self.name == "proleptic_gregorian" else self.name

    @property
    def year_length(self) -> float:
        """The mean length of a year, in microseconds."""
        return _YEAR_DAYS.get(self.name, 365.2425) * DAY

    @property
    def _is_numpy(self) -> bool:
        return self.name.startswith("datetime64")

    def to_instants(self, times: np.ndarray) -> np.ndarray:
        if self.name == "number":
            return times
        if times.dtype.kind == "M":
            return times.astype("datetime64[us]").astype(np.int64)
        return np.asarray(cftime.date2num(times, _UNITS, times[0].calendar), np.int64)

    def to_times(self, instants: np.ndarray) -> np.ndarray:
        if self.name == "number":
            return instants
        if not self._is_numpy:
            return np.asarray(cftime.num2date(instants, _UNITS, self.name))
        exact = instants.astype("datetime64[us]")
        converted = exact.astype(self.name)  # nanoseconds overflow silently past the year 2262
        return converted if np.array_equal(converted.astype(exact.dtype), exact) else exact

    def to_months(self, instants: np.ndarray) -> np.ndarray:
        """Return the month of each instant, counted from January 1970."""
        if self._is_numpy:
            return instants.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)
        return np.array([12 * (time.year - 1970) + time.month - 1 for time in self.to_times(instants)])

    def get_month_anchors(self, months: np.ndarray, anchor: str) -> np.ndarray:
        """Return the instant at `anchor` ("start", "middle" or "end") of each month."""
        start, end = self._get_month_starts(months), self._get_month_starts(months + 1)
        return start + ((end - start) * _ANCHORS[anchor]).astype(np.int64)

    def _get_month_starts(self, months: np.ndarray) -> np.ndarray:
        if self._is_numpy:
            return self.to_instants(months.astype("datetime64[M]"))
        dates = [cftime.datetime(1970 + month // 12, month % 12 + 1, 1, calendar=self.name) for month in months]
        return self.to_instants(np.array(dates))


@dataclass(frozen=True)
class TimeAxis:
    """A regular time axis. Time index 0 is the first step of the training data, also for data supplied later.

    `epoch` and `step` are instants, or months if `anchor` is set. A monthly timestamp lies `offset` after its anchor.
    With the anchor "year", steps restart every 1 January, as satellite composites do, and `epoch` counts steps.
    """

    calendar: Calendar
    epoch: float
    step: float
    anchor: str | None = None
    offset: int = 0

    def to_instants(self, time_indices: np.ndarray) -> np.ndarray:
        time_indices = remove_clip_offset(np.asarray(time_indices, np.int64))
        if self.anchor == "year":
            years, steps = np.divmod(int(self.epoch) + time_indices, self._steps_per_year)
            return self.calendar.get_month_anchors(12 * years, "start") + steps * self.step + self.offset
        positions = self.epoch + time_indices * self.step
        if self.anchor is None:
            return positions
        return self.calendar.get_month_anchors(positions, self.anchor) + self.offset

    def to_times(self, time_indices: np.ndarray) -> np.ndarray:
        return self.calendar.to_times(self.to_instants(time_indices))

    def to_positions(self, instants: np.ndarray) -> np.ndarray:
        """Convert `instants` to the units of `epoch`."""
        if self.anchor != "year":
            return instants if self.anchor is None else self.calendar.to_months(instants)
        years = self.calendar.to_months(instants) // 12
        return (
            years * self._steps_per_year
            + (instants - self.calendar.get_month_anchors(12 * years, "start") - self.offset) / self.step
        )

    def to_fractional_indices(self, instants: np.ndarray) -> np.ndarray:
        """Convert `instants` to time indices, without rounding."""
        return (self.to_positions(instants) - self.epoch) / (1 if self.anchor == "year" else self.step)

    @property
    def is_range_index(self) -> bool:
        """Whether steps are just numbered from 0, as in an array, so equal indices need not mean equal times."""
        return self.calendar.name == "number" and (self.epoch, self.step) == (0, 1)

    @property
    def is_monthly(self) -> bool:
        return self.anchor in _ANCHORS

    @property
    def _steps_per_year(self) -> int:
        return int(np.ceil((365 * DAY - self.offset) / self.step))

    def format_index(self, time_index: int) -> str:
        """Format the timestamp at `time_index`."""
        return format_time(self.to_times(np.array([time_index]))[0])

    @property
    def periods(self) -> dict[str, float]:
        """The length in steps of each of `CYCLES`. Empty for a numeric time axis."""
        if self.calendar.name == "number":
            return {}
        step = self.step * self.calendar.year_length / 12 if self.is_monthly else self.step
        step = self.calendar.year_length / self._steps_per_year if self.anchor == "year" else step
        return dict(zip(CYCLES, (DAY / step, 7 * DAY / step, self.calendar.year_length / step), strict=True))

    def get_seasonal_periods(self, max_period: float = np.inf) -> tuple[int, ...]:
        """Return the rounded period of each cycle that spans 2 to `max_period` steps, shortest first."""
        return tuple(round(period) for period in self.periods.values() if 2 <= period <= max_period)

    def compute_phases(self, time_indices: np.ndarray) -> np.ndarray:
        """Compute the phase of each time index in each of `CYCLES`, in radians: (step, cycle)."""
        periods = [self.periods.get(cycle, np.inf) for cycle in CYCLES]
        return 2 * np.pi * (remove_clip_offset(time_indices)[:, None] / periods % 1)

    def is_weekend(self, time_indices: np.ndarray) -> np.ndarray:
        """Return whether each time index is on a Saturday or Sunday. 1 January 1970 was a Thursday."""
        return (self.to_instants(time_indices) // DAY + 3) % 7 >= 5

    @property
    def step_label(self) -> str:
        """The time step as text, such as "6 hours"."""
        if self.calendar.name == "number":
            return f"{self.step:g}"
        units = {"day": DAY, "hour": HOUR, "minute": 60 * SECOND, "second": SECOND, "microsecond": 1}
        units = {"year": 12, "month": 1} if self.is_monthly else units
        name, count = next((name, self.step // size) for name, size in units.items() if self.step % size == 0)
        return f"{count} {name}" if count == 1 else f"{count} {name}s"


def get_clip_index(time_indices: np.ndarray) -> np.ndarray:
    """Return the clip index of each time index. A record without clips is clip 0."""
    return (time_indices + CLIP_STRIDE // 2) // CLIP_STRIDE


def remove_clip_offset(time_indices: np.ndarray) -> np.ndarray:
    """Return `time_indices` relative to the start of their clips."""
    return time_indices - CLIP_STRIDE * get_clip_index(time_indices)


def format_time(time: Any) -> str:
    text = np.datetime_as_string(time, unit="s").replace("T", " ") if isinstance(time, np.datetime64) else str(time)
    return text.removesuffix(":00")


def infer_time_axis(times: np.ndarray) -> TimeAxis:
    """Infer the time axis of sorted, unique `times`. Its step is their most common spacing."""
    if len(times) < 2:
        raise DataError("The data has a single time step, but at least 2 are required.\nAdd more steps.")
    calendar = Calendar.from_times(times)
    instants = calendar.to_instants(times)
    candidates = [_infer_fixed_step_axis(calendar, instants)]
    if calendar.name != "number" and np.diff(instants).min() >= 27 * DAY:
        monthly = _infer_monthly_axis(calendar, instants)
        # Steps of 28 or 30 days resemble months, but their day of the month drifts.
        exact = [
            time_axis for time_axis in (monthly, *candidates) if time_axis.step and _is_exact_match(time_axis, instants)
        ]
        candidates = exact or [monthly if monthly.step else candidates[0]]
    _, is_misaligned = _round_to_indices(candidates[0], instants)
    if (yearly := _infer_year_anchored_axis(candidates[0], instants)) and (
        is_misaligned.any() or yearly.step in (8 * DAY, 16 * DAY)
    ):
        return yearly
    if is_misaligned.any():
        raise DataError(
            f"The time steps are uneven: most are {candidates[0].step_label} apart, but "
            f"{format_time(times[is_misaligned][0])} falls between two such steps.\n"
            "Use `resample`, such as 1D, or exclude the irregular steps with `period`."
        )
    return candidates[0]


def to_time_indices(time_axis: TimeAxis, times: np.ndarray) -> np.ndarray:
    """Convert `times` to indices on `time_axis`. Raise `DataError` if they are not aligned with its steps."""
    calendar = Calendar.from_times(times)
    if calendar.cf_name != time_axis.calendar.cf_name:
        raise DataError(
            f"The data's times are in the {calendar.cf_name!r} calendar, and the model's in "
            f"{time_axis.calendar.cf_name!r}.\n"
            "Convert them, or fit a model on this data."
        )
    time_indices, is_misaligned = _round_to_indices(time_axis, time_axis.calendar.to_instants(times))
    if len(times) > 1 and (is_misaligned.any() or np.diff(time_indices).min() > 1):
        step = infer_time_axis(times).step_label
        if step != time_axis.step_label:
            raise DataError(
                f"The data's time step is {step}, and the model's is {time_axis.step_label}.\n"
                "Resample the data, or fit a model on it."
            )
    if is_misaligned.any():
        raise DataError(
            f"The data's step at {format_time(times[is_misaligned][0])} falls between the model's steps, which come "
            f"every {time_axis.step_label} from {time_axis.format_index(0)}.\n"
            "Shift or resample the data, or fit a model on it."
        )
    return time_indices


def match_month_anchor(time_axis: TimeAxis, times: np.ndarray) -> TimeAxis:
    """Return `time_axis` with the day-of-month convention of `times`. Time indices are unchanged."""
    instants = time_axis.calendar.to_instants(times)
    if not time_axis.is_monthly or _is_exact_match(time_axis, instants):
        return time_axis
    anchor, offset = _infer_month_anchor(time_axis.calendar, instants)
    return replace(time_axis, anchor=anchor, offset=offset)


def _find_mode(values: np.ndarray) -> tuple[float, int]:
    """Return the most frequent value and its count."""
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()].item(), int(counts.max())


def _infer_fixed_step_axis(calendar: Calendar, instants: np.ndarray) -> TimeAxis:
    """Infer an axis with a constant step, tolerating jitter and missing steps."""
    gaps = np.diff(instants)
    size_bins = np.round(np.log(gaps / gaps.min()) / (4 * _JITTER_TOLERANCE))
    typical_gap = np.median(gaps[size_bins == _find_mode(size_bins)[0]])
    counts = np.round(gaps / typical_gap)
    is_regular = (counts > 0) & (np.abs(gaps / typical_gap - counts) <= 2 * _JITTER_TOLERANCE)
    step = float(gaps[is_regular].sum() / counts[is_regular].sum())
    if calendar.name == "number":
        is_integer = instants.dtype.kind == "i"
        return TimeAxis(calendar, instants[0].item(), round(typical_gap) if is_integer else step)
    # Prefer a round epoch and step, provided that all timestamps stay within the tolerance.
    for unit in (60 * SECOND, SECOND, 1):
        time_axis = TimeAxis(calendar, round(int(instants[0]) / unit) * unit, max(1, round(step / unit)) * unit)
        if (
            abs(time_axis.step - step) <= _JITTER_TOLERANCE * step
            and not _round_to_indices(time_axis, instants)[1].any()
        ):
            return time_axis
    return TimeAxis(calendar, int(instants[0]), round(typical_gap))


def _infer_year_anchored_axis(fixed_axis: TimeAxis, instants: np.ndarray) -> TimeAxis | None:
    """Infer an axis of multi-day steps that restart every 1 January. Return None if `instants` do not fit one."""
    step = _find_mode(np.diff(instants))[0]
    if fixed_axis.calendar.cf_name != "standard" or fixed_axis.anchor or step % DAY or not DAY < step < 27 * DAY:
        return None
    new_year = fixed_axis.calendar.get_month_anchors(fixed_axis.calendar.to_months(instants[:1]) // 12 * 12, "start")
    offset = int((instants[0] - new_year[0]) % step)
    time_axis = TimeAxis(fixed_axis.calendar, 0, step, "year", offset)
    time_axis = replace(time_axis, epoch=round(time_axis.to_positions(instants[:1])[0]))
    return time_axis if offset in (0, step // 2) and _is_exact_match(time_axis, instants) else None


def _infer_monthly_axis(calendar: Calendar, instants: np.ndarray) -> TimeAxis:
    """Infer an axis whose step is in months. The step is 0 if any month has two timestamps."""
    months = calendar.to_months(instants)
    step = _find_mode(np.diff(months))[0] if np.diff(months).all() else 0
    return TimeAxis(calendar, int(months[0]), step, *_infer_month_anchor(calendar, instants))


def _infer_month_anchor(calendar: Calendar, instants: np.ndarray) -> tuple[str, int]:
    """Return the month anchor from which most `instants` have the same offset, and that offset."""
    months = calendar.to_months(instants)
    modal_offsets = {
        name: _find_mode(instants - calendar.get_month_anchors(months, name)) for name in ("start", "middle", "end")
    }
    anchor = max(modal_offsets, key=lambda name: (modal_offsets[name][1], -abs(modal_offsets[name][0])))
    return anchor, int(modal_offsets[anchor][0])


def _round_to_indices(time_axis: TimeAxis, instants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest time indices, and a mask of the instants that exceed the tolerance or share an index."""
    steps = time_axis.to_fractional_indices(instants)
    time_indices = np.round(steps).astype(np.int64)
    is_duplicate = np.diff(time_indices, prepend=time_indices[0] - 1) == 0
    return time_indices, (np.abs(steps - time_indices) > _JITTER_TOLERANCE) | is_duplicate


def _is_exact_match(time_axis: TimeAxis, instants: np.ndarray) -> bool:
    """Return whether every instant is exactly a step of `time_axis`."""
    return np.array_equal(time_axis.to_instants(_round_to_indices(time_axis, instants)[0]), instants)
