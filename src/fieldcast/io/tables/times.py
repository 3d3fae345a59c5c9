"""Identify the time columns of a table and parse the time of each row."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

import numpy as np
import pandas as pd
import pyarrow as pa

from fieldcast.core.errors import DataError, format_list
from fieldcast.io.options import TableOptions
from fieldcast.io.tables import column_aliases
from fieldcast.io.tables.numbers import NumberParser
from fieldcast.io.tables.table import RawTable, log

_MONTH = f"(?:{'|'.join(month[:3] for month in column_aliases.MONTHS)})[a-z]*"
_YEAR_FIRST = r"\d{4}(?:[-/.]\d\d?[-/.]\d|-\d\d$|/\d\d$|-?[qm]\d\d?$|\d{4}[t :]\d\d)"
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b,?(.*)"
_WITH_MONTH_NAME = rf".*(?:\d[-/. ]*{_MONTH}[-/., ]*\d\d|\b{_MONTH}\b.*\d{{4}}|\d{{4}}[-/ ]{_MONTH})"
_DATE = re.compile(rf"{_YEAR_FIRST}|{_YEAR_LAST}|\d\d?/\d{{4}}$|(?=.{{,40}}$){_WITH_MONTH_NAME}", re.IGNORECASE)
_TIME_ZONE = r"\d:\d\d(?:\.\d+)?\s*(?:Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?)$"
_FORMATS_BY_DIGIT_COUNT = {
    4: "%Y",
    6: "%Y%m",
    7: "%Y%j",
    8: "%Y%m%d",
    10: "%Y%m%d%H",
    12: "%Y%m%d%H%M",
    14: "%Y%m%d%H%M%S",
}
# Numeric time encodings, identified by their range: minimum, maximum, unit, origin, description.
_EPOCH_ENCODINGS = (
    (1e4, 8e4, "D", "1899-12-30", "spreadsheet day numbers"),
    (1e8, 5e9, "s", "1970-01-01", "seconds since 1970"),
    (1e11, 5e12, "ms", "1970-01-01", "milliseconds since 1970"),
)
FIRST_YEAR, LAST_YEAR = 1678, 2261  # the range of datetime64[ns]


_TIME_OF_DAY = r"(\d\d?):([0-5]\d)(?::([0-5]\d))?\s*([AaPp][Mm])?"
_PACKED_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(\d\d){0,4}")
_INVALID_CELL_REMEDY = "Correct it, or remove the row."


def is_date_text(text: str) -> bool:
    return bool(_DATE.match(text))


def read_dates(table: RawTable, name: str, dayfirst: bool | None) -> tuple[np.ndarray, np.ndarray]:
    """Parse the column `name` into (index of each row, times).

    Times with a zone are converted to naive UTC. Step numbers remain integers.
    """
    column = table.columns[name]
    if pa.types.is_timestamp(column.type):
        codes, timestamps = pd.factorize(column.to_numpy(), use_na_sentinel=False)
        times = _to_naive(pd.Series(timestamps))
    else:
        codes, cells = table.factorize_column(name)
        with suppress(pa.ArrowInvalid):
            return codes, cells.cast(pa.timestamp("ns")).to_numpy()
        texts = cells.to_pandas()
        if texts.str.fullmatch(r"-?\d+(\.\d*)?").mean() > 0.5:
            times = _parse_numeric_dates(table, name, texts.str.replace(r"\.0*$", "", regex=True))
        else:
            has_zone = texts.str.contains(_TIME_ZONE).to_numpy()
            times = _parse_text_dates(_reorder_year_first(table, name, texts, dayfirst))
            if has_zone.any():
                table.reject_rows(
                    name, (~has_zone & times.notna().to_numpy())[codes], "in a time zone", "Add one, as in other rows."
                )
    if times.hasnans:
        expected = f"a date from {FIRST_YEAR} to {LAST_YEAR}" if table.is_text(name) else "a date"
        table.reject_rows(name, times.isna().to_numpy()[codes], expected, "Write it as 2024-01-31, or remove the row.")
    return codes, times.to_numpy()


def _to_naive(times: pd.Series) -> pd.Series:
    times = times.dt.tz_localize(None)
    return times.where(times.dt.year.between(FIRST_YEAR, LAST_YEAR)).dt.as_unit("ns")


def _parse_with_format(texts: pd.Series, date_format: str) -> pd.Series:
    return _to_naive(pd.to_datetime(texts, format=date_format, utc=True, errors="coerce"))


def _parse_numeric_dates(table: RawTable, name: str, texts: pd.Series) -> pd.Series:
    lengths = texts.str.len()
    length = int(lengths.median())
    numbers = pd.to_numeric(texts, errors="coerce")
    if length in _FORMATS_BY_DIGIT_COUNT:
        times = _parse_with_format(texts.where(lengths == length), _FORMATS_BY_DIGIT_COUNT[length])
        if times.notna().mean() > 0.5 and not (length == 4 and numbers.min() < 1000):
            return times
    for lowest, highest, unit, origin, description in _EPOCH_ENCODINGS:
        if lowest <= numbers.min() and numbers.max() <= highest:
            log.warning("%s: column %s is read as %s.", table.label, name, description)
            return _to_naive(pd.Timestamp(origin) + pd.to_timedelta(numbers, unit).dt.round("s"))  # type: ignore[call-overload]
    steps = numbers.where((numbers % 1 == 0) & (numbers.min() < 1000))
    return steps if steps.hasnans else steps.astype(np.int64)


def _reorder_year_first(table: RawTable, name: str, texts: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Rewrite dates such as 31/01/2024 and 1/31/24 year first, with one day-month order for the entire column."""
    is_year_last = texts.str.match(_YEAR_LAST)
    if not is_year_last.any():
        return texts
    first, second, year, rest = (part for _, part in texts[is_year_last].str.extract(_YEAR_LAST).items())
    if dayfirst is None:
        day_first_count, month_first_count = ((part.astype(int) > 12).sum() for part in (first, second))
        if (
            not day_first_count
            and not month_first_count
            and (is_ambiguous := first.astype(int) != second.astype(int)).any()
        ):
            raise DataError(
                f"{table.label}: every date in column {name}, such as {texts[is_year_last][is_ambiguous].iloc[0]}, "
                "fits both day-first and month-first.\nSet `dayfirst` to true or false."
            )
        dayfirst = day_first_count >= month_first_count
    if (is_two_digit := year.str.len() == 2).any():
        log.warning("%s: two-digit years in column %s are read as 1969 to 2068.", table.label, name)
        year = year.mask(is_two_digit, np.where(year >= "69", "19", "20") + year)
    day, month = (first, second) if dayfirst else (second, first)
    return texts.mask(is_year_last, year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + rest)


def _parse_text_dates(texts: pd.Series) -> pd.Series:
    times = _parse_with_format(texts.where(texts.str.match(r"\d{4}.")), "ISO8601")
    if not times.hasnans:
        return times
    unparsed = texts[times.isna()]
    unparsed = unparsed[unparsed.map(is_date_text).astype(bool)]
    is_hour_24 = unparsed.str.contains(r"[ T]24:00")
    for pattern, replacement in (
        (r"([ T])24:00", r"\g<1>00:00"),
        (r"^(\d{4})-?[Mm](\d+)$", r"\1-\2"),
        *((rf"^(\d{{4}})-?[Qq]{quarter}$", rf"\1-{3 * quarter - 2:02}") for quarter in range(1, 5)),
        (r"^(\d\d?)/(\d{4})$", r"\2-\1"),
        (r"^(\d{8}):(\d\d)", r"\1 \2"),
        (r"^\d{4}[-/.](1[3-9]|[2-9]\d).*", ""),  # the lenient parser would swap month and day
    ):
        unparsed = unparsed.str.replace(pattern, replacement, regex=True)
    return times.fillna(_parse_with_format(unparsed, "mixed") + pd.to_timedelta(is_hour_24.astype(int), "D"))


def find_date_columns(table: RawTable) -> list[str]:
    """Return the columns of complete dates, identified by name or else by content."""
    named = [
        name
        for name in table.columns
        if column_aliases.normalize_name(name) in column_aliases.TIME and not _is_time_of_day(table, name)
    ]
    return named or [name for name in table.columns if _contains_dates(table, name)]


def has_time(table: RawTable) -> bool:
    return bool(table.find_column(column_aliases.YEAR) or _find_date_headers(table) or find_date_columns(table))


def read_times(table: RawTable, options: TableOptions) -> tuple[np.ndarray, np.ndarray, RawTable]:
    """Return each row's time index, the sorted unique times, and the table without its time columns."""
    codes: np.ndarray | slice = slice(None)
    if date := _select_date_column(table, options):
        codes, times = read_dates(table, date, options.dayfirst)
        used = [date]
    elif year := table.find_column(column_aliases.YEAR):
        month = table.find_column(column_aliases.MONTH)
        day = table.find_column(column_aliases.DAY if month else column_aliases.DAY_OF_YEAR + column_aliases.DAY)
        times, used = _build_dates(table, year, month, day), [name for name in (year, month, day) if name]
    else:
        raise DataError(
            f"{table.label} has no time column (columns: {format_list(table.columns, 8)}).\n"
            "Name it with `time_column`, or add one."
        )
    if times.dtype.kind == "M":
        time_of_day_columns = _find_time_of_day_columns(
            table.drop_columns(used), bool(date) and len(times) == len(table)
        )
        if time_of_day_columns and (times == times.astype("M8[D]")).all():
            if _is_time_of_day(table, time_of_day_columns[0]):
                seconds = _parse_time_of_day(table, time_of_day_columns[0])
            else:
                seconds = _combine_time_components(table, *time_of_day_columns)
            times = times[codes] + seconds.astype("m8[s]")
            codes = slice(None)
            used += time_of_day_columns
    ranks, unique_times = pd.factorize(times, sort=True)
    time_indices, unique_times = ranks.astype(np.int32)[codes], np.asarray(unique_times)
    redundant = _find_redundant_columns(table.drop_columns(used), unique_times[time_indices[:20]])
    table.record_skipped(redundant, f"the time is in {format_list(used)}")
    return time_indices, unique_times, table.drop_columns(used + redundant)


def _find_time_of_day_columns(table: RawTable, has_unique_dates: bool) -> list[str]:
    """Return a time-of-day column, or the hour, minute and second columns.

    If `has_unique_dates`, only `hour` counts as an hour column, since HR could be a station such as Croatia.
    """
    if column := next((name for name in list(table.columns)[:20] if _is_time_of_day(table, name)), None):
        return [column]
    hour = table.find_column(["hour"] if has_unique_dates else column_aliases.HOUR)
    minute = table.find_column(
        alias for alias in column_aliases.MINUTE if alias != "min" or not table.find_column(["max"])
    )
    if hour and not minute and column_aliases.normalize_name(hour) == "hh":
        minute = table.find_column(["mm"])
    return list(takewhile(bool, (hour or "", minute or "", table.find_column(column_aliases.SECOND) or "")))


def _find_redundant_columns(table: RawTable, first_times: np.ndarray) -> list[str]:
    """Return the columns, such as `year`, that only repeat a component of the time."""
    if first_times.dtype.kind != "M":
        return []
    redundant = []
    for component, aliases in column_aliases.DATE_PARTS.items():
        if name := table.find_column(aliases):
            cells = table.columns[name][: len(first_times)].cast(pa.string()).fill_null("").to_pylist()
            if (_parse_component(cells) == getattr(pd.DatetimeIndex(first_times), component)).all():
                redundant.append(name)
    return redundant


def _parse_component(cells: list[str]) -> np.ndarray:
    numbers = pd.Series([column_aliases.parse_month(cell) or cell for cell in cells])
    return pd.to_numeric(numbers, errors="coerce").to_numpy(float)


def stack_times(table: RawTable, parser: NumberParser) -> RawTable:
    """Reshape one column per month or date into one row for each. Other tables are returned unchanged."""
    months = {name: number for name in list(table.columns)[:50] if (number := column_aliases.parse_month(name))}
    if (
        not months
        and all(str(number) in table.columns for number in range(1, 13))
        and not table.find_column(column_aliases.MONTH)
    ):
        months = {str(number): number for number in range(1, 13)}
    if table.find_column(column_aliases.YEAR) and len(set(months.values())) == len(months) == 12:
        time_columns, heading, labels = list(months), "month", pa.array(months.values())
    elif time_columns := _find_date_headers(table):
        heading, labels = "time", pa.array(time_columns)
    else:
        return table
    roles = (column_aliases.YEAR, column_aliases.DAY, column_aliases.ELEMENT, column_aliases.ELEVATION)
    retained = {
        *map(table.find_column, roles),
        *table.find_station_columns(),
        *table.find_coordinate_columns().values(),
        *time_columns,
    }
    summaries = [name for name in table.columns if name not in retained and parser.is_numeric(name)]
    table.record_skipped(summaries, f"not a {heading}")
    values = np.concatenate([parser[name] for name in time_columns])
    stacked = table.drop_columns(time_columns + summaries).take_rows(np.tile(np.arange(len(table)), len(time_columns)))
    added = {heading: labels.take(np.arange(len(time_columns)).repeat(len(table))), "value": pa.array(values)}
    stacked = replace(
        stacked, columns=stacked.columns | {name: pa.chunked_array([array]) for name, array in added.items()}
    )
    # With one row per day, nonexistent dates such as 30 February have empty cells.
    return stacked.take_rows(np.flatnonzero(~np.isnan(values))) if table.find_column(column_aliases.DAY) else stacked


def _find_date_headers(table: RawTable) -> list[str]:
    dated = [name for name in table.columns if is_date_text(name)]
    if not dated and not table.find_column(column_aliases.TIME + column_aliases.YEAR):
        dated = [name for name in table.columns if re.fullmatch(r"(19|20)\d\d", name)]
        dated = dated if len(dated) > 2 and not find_date_columns(table) else []
    return dated if len(dated) > 2 else []


def _select_date_column(table: RawTable, options: TableOptions) -> str | None:
    if options.time_column:
        return table.require_column(options.time_column)
    candidates = find_date_columns(table)
    if len(candidates) > 1:
        candidates = [name for name in candidates if _contains_dates(table, name)] or candidates
    if len(candidates) > 1:
        raise DataError(
            f"{table.label} has several columns of times: {format_list(candidates)}.\nChoose with `time_column`."
        )
    if (
        candidates
        and table.find_column(column_aliases.YEAR)
        and table.find_column(column_aliases.MONTH)
        and not _contains_dates(table, candidates[0])
    ):
        return None
    return candidates[0] if candidates else None


def _contains_dates(table: RawTable, name: str) -> bool:
    if pa.types.is_timestamp(table.columns[name].type):
        return True
    cells = table.sample_cells(name, 5)
    may_be_packed = re.search("dat|time|month|day|period|yyyy", column_aliases.normalize_name(name))
    dates = sum(is_date_text(cell) or bool(may_be_packed and _PACKED_DATE.fullmatch(cell)) for cell in cells)
    return 2 * dates > len(cells)


def _is_time_of_day(table: RawTable, name: str) -> bool:
    normalized_name = column_aliases.normalize_name(name)
    has_time_name = re.search("time|zeit", normalized_name) or normalized_name in column_aliases.HOUR
    return bool(has_time_name) and any(re.fullmatch(_TIME_OF_DAY, cell) for cell in table.sample_cells(name, 5))


def _parse_integers(table: RawTable, name: str, minimum: int, maximum: int, description: str) -> np.ndarray:
    codes, cells = table.factorize_column(name)
    values = _parse_component(cells.to_pylist())
    is_valid = (values >= minimum) & (values <= maximum) & (values == values.round())
    table.reject_rows(name, ~is_valid[codes], f"{description} from {minimum} to {maximum}", _INVALID_CELL_REMEDY)
    return values.astype(np.int64)[codes]


def _build_dates(table: RawTable, year: str, month: str | None, day: str | None) -> np.ndarray:
    """Build dates from component columns. If `month` is None, `day` is the day of the year."""
    starts = (_parse_integers(table, year, FIRST_YEAR, LAST_YEAR, "a year") - 1970).astype("M8[Y]")
    if month:
        starts = starts + (_parse_integers(table, month, 1, 12, "a month") - 1).astype("m8[M]")
    if not day:
        return starts.astype("M8[ns]")
    times = starts + (_parse_integers(table, day, 1, 31 if month else 366, "a day") - 1).astype("m8[D]")
    table.reject_rows(
        day, times.astype(starts.dtype) != starts, f"a day of that {'month' if month else 'year'}", _INVALID_CELL_REMEDY
    )
    return times.astype("M8[ns]")


def _combine_time_components(table: RawTable, hour: str, *sub_hour_columns: str) -> np.ndarray:
    """Return the seconds since midnight, from the hour (or HHMM), minute and second columns."""
    hours = _parse_integers(table, hour, 0, 2400, "an hour")
    if not sub_hour_columns and np.median(hours) >= 100:  # 0630
        table.reject_rows(hour, hours % 100 > 59, "a time of day", _INVALID_CELL_REMEDY)
        return hours // 100 * 3600 + hours % 100 * 60
    table.reject_rows(hour, hours > 24, "an hour from 0 to 24", _INVALID_CELL_REMEDY)
    sub_hour_seconds = (
        _parse_integers(table, name, 0, 59, "a number") * size
        for name, size in zip(sub_hour_columns, (60, 1), strict=False)
    )
    return hours * 3600 + sum(sub_hour_seconds)


def _parse_time_of_day(table: RawTable, name: str) -> np.ndarray:
    """Return the seconds since midnight, from text such as 1:30 PM."""
    codes, cells = table.factorize_column(name)
    parts = cells.to_pandas().str.extract(f"^{_TIME_OF_DAY}$")
    hours, minutes, seconds = parts[[0, 1, 2]].astype(float).fillna({2: 0}).to_numpy().T
    meridiem = parts[3].fillna("").str.lower().to_numpy()
    hours = np.where(meridiem == "", hours, hours % 12 + 12 * (meridiem == "pm"))
    total = hours * 3600 + minutes * 60 + seconds
    table.reject_rows(name, ~(total <= 86400)[codes], "a time of day", _INVALID_CELL_REMEDY)
    return total.astype(np.int64)[codes]
