"""Decode time coordinates from text, YYYYMMDD integers, months since a date, or step numbers."""

import logging
import re
from collections.abc import Hashable
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.core.errors import DataError, OptionError, summarize_exception
from fieldcast.core.time_axis import DAY, Calendar
from fieldcast.io.grids.formats import LabeledDataset
from fieldcast.io.grids.lazy import MAX_AXIS_LENGTH
from fieldcast.io.options import GridOptions

_CALENDAR_ALIASES = {"360": "360_day", "365": "noleap", "365_day": "noleap", "366_day": "all_leap"}


def is_date(variable: xr.Variable | xr.DataArray) -> bool:
    if variable.dtype.kind == "O" and variable.size and variable.ndim <= 1:
        return isinstance(variable.values.flat[0], cftime.datetime)
    return variable.dtype.kind == "M"


def decode_times(name: Hashable, time_coord: xr.Variable, attrs: dict[Any, Any] | None = None) -> np.ndarray:
    """Return `time_coord` as dates, or unchanged if it encodes none. For time bounds, pass their axis's `attrs`."""
    if isinstance(time_coord.dtype, pd.DatetimeTZDtype):
        return pd.DatetimeIndex(time_coord.to_index()).tz_convert(None).to_numpy()
    values, attrs = np.atleast_1d(time_coord.values), attrs or time_coord.attrs
    if not values.size or values.dtype.kind == "M" or isinstance(values.flat[0], cftime.datetime):
        return values
    if values.dtype.kind in "SUO":
        texts = np.strings.replace(np.strings.strip(values.astype(str)), "_", "T")  # WRF writes 2020-01-31_06:00:00
        return _parse_dates(texts, "ISO8601", values)
    units = str(attrs.get("units", ""))
    if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        return values
    if " since " in units:
        calendar = str(attrs.get("calendar", "standard")).lower()
        try:
            return _decode_offsets(values, units, _CALENDAR_ALIASES.get(calendar, calendar))
        except (ValueError, OverflowError) as error:
            logging.getLogger("fieldcast").warning(
                "%s is read as step numbers (%s); assign dates with `start` and `step`.",
                name,
                summarize_exception(error),
            )
            return values
    return _decode_digits(values, str(name).lower(), units.lower())


def _parse_dates(texts: np.ndarray, date_format: str, fallback: np.ndarray) -> np.ndarray:
    times = pd.to_datetime(texts.ravel(), format=date_format, errors="coerce", utc=True)
    return fallback if times.hasnans else times.tz_convert(None).to_numpy().reshape(texts.shape)


def _decode_digits(values: np.ndarray, name: str, units: str) -> np.ndarray:
    """Decode YYYYMMDD, optionally with CDO's day fraction, or YYYYMM and YYYYMMDDHH if `name` or `units` say so."""
    integers = np.floor(values).astype(np.int64)
    date_formats = {8: "%Y%m%d"} | ({6: "%Y%m", 10: "%Y%m%d%H"} if name == "date" or "yyyymm" in units else {})
    digit_count = len(str(integers.flat[0]))
    is_exact = (integers == values).all() or "%y%m%d" in units
    if (
        not is_exact
        or digit_count not in date_formats
        or not 10 ** (digit_count - 1) <= integers.min() <= integers.max() < 3 * 10 ** (digit_count - 1)
    ):
        return values
    times = _parse_dates(integers.astype(str), date_formats[digit_count], values)
    return values if times is values else times + np.round((values - integers) * 86400).astype("timedelta64[s]")


def _decode_offsets(values: np.ndarray, units: str, calendar_name: str) -> np.ndarray:
    """Decode CF "<unit> since <date>" offsets, including months and years."""
    unit, _, origin = units.partition(" since ")
    if not (month_match := re.fullmatch(r"(?:calendar[ _])?(mon|month|yr|year)s?", unit.strip().lower())):
        encoded = xr.Variable(
            [f"axis{n}" for n in range(values.ndim)], values, {"units": units, "calendar": calendar_name}
        )
        return xr.coders.CFDatetimeCoder().decode(encoded).values
    # Use calendar months, as producers intend, rather than the fixed twelfth of a year that UDUNITS defines.
    is_standard = calendar_name in ("standard", "gregorian", "proleptic_gregorian")
    calendar = Calendar("datetime64[us]" if is_standard else calendar_name)
    origin = re.sub(r"^(\d+)(-\d+)?$", lambda match: f"{match[1]}{match[2] or '-1'}-1", origin.strip())
    date = cftime.num2date(
        [0], f"days since {origin}", "proleptic_gregorian" if is_standard else calendar_name, has_year_zero=True
    )
    origin_instant = calendar.to_instants(np.asarray(date))
    offset = origin_instant - calendar.get_month_anchors(calendar.to_months(origin_instant), "start")
    counts = np.round(values.ravel().astype(float) * (12 if month_match[1].startswith("y") else 1), 2)
    months = calendar.to_months(origin_instant) + np.floor(counts).astype(np.int64)
    first, last = (calendar.get_month_anchors(months, anchor) for anchor in ("start", "end"))
    fraction_offsets = (counts % 1 * (last - first)).astype(np.int64)
    month_offsets = np.minimum(offset, last - first - DAY + offset % DAY) + fraction_offsets
    return calendar.to_times(first + month_offsets).reshape(values.shape)


def assign_dates(parts: list[LabeledDataset], options: GridOptions) -> list[LabeledDataset]:
    """Assign dates to numbered steps from `start` and `step`. Skipped numbers become missing time steps."""
    numbered = [part["time"].values for _, part in parts if _is_numbered(part)]
    if not numbered or not (options.start or options.step):
        return parts
    if not (options.start and options.step):
        raise OptionError(
            "The steps have no dates, and dating them needs both `start` and `step`.\n"
            "Give both, such as start='2020-01-01' and step='1h', or neither."
        )
    numbers = np.unique(np.concatenate(numbered))
    counts = (numbers - numbers[0]) / (np.diff(numbers).min() if len(numbers) > 1 else 1)
    time_indices = np.round(np.cumsum(np.round(np.diff(counts, prepend=0)))).astype(np.int64)
    if np.abs(np.diff(counts) - np.diff(time_indices)).max(initial=0) > 0.15 or time_indices[-1] > MAX_AXIS_LENGTH:
        raise DataError(
            f"The steps are numbered unevenly, from {numbers[0]} to {numbers[-1]}, so `step` cannot date them.\n"
            "Assign their dates with xarray, and pass the Dataset."
        )
    times = _build_date_range(options.start, options.step, int(time_indices[-1]) + 1)[time_indices]
    return [
        (label, part.assign_coords(time=times[np.searchsorted(numbers, part["time"])]) if _is_numbered(part) else part)
        for label, part in parts
    ]


def _is_numbered(part: xr.Dataset) -> bool:
    return "time" in part.dims and part.variables["time"].dtype.kind in "iuf"


def _build_date_range(start: str, step: str, count: int) -> np.ndarray:
    first = pd.to_datetime(start, utc=True).tz_convert(None)
    try:
        times = pd.date_range(first, periods=count, freq=step, unit="us")
    except (ValueError, OverflowError) as error:
        raise OptionError(
            f"{count} steps of {step} cannot be dated: {summarize_exception(error)}.\nCheck `step`."
        ) from error
    if times[0] != first:
        raise OptionError(f"Steps of {step} do not fall on {start}.\nUse an aligned `start`, such as {times[0]}.")
    return times.to_numpy()
