"""Find the header row of a table, and parse the metadata in the preamble above it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from fieldcast.core.errors import DataError
from fieldcast.core.text import normalize_text
from fieldcast.io.tables import column_aliases, limits
from fieldcast.io.tables.table import RawTable
from fieldcast.io.tables.times import is_date_text

_NUMBER = r"([-+]?\d+(?:\.\d+)?)(?![\d,]*\d)"
_LATITUDE_PATTERN = re.compile(rf"\blat(?:itude)?\b[\s:=,;]*{_NUMBER}(?:\s*°?\s*([NS])\b)?", re.IGNORECASE)
_LONGITUDE_PATTERN = re.compile(rf"\blon(?:gitude)?\b[\s:=,;]*{_NUMBER}(?:\s*°?\s*([EW])\b)?", re.IGNORECASE)
_ELEVATION_PATTERN = re.compile(rf"^\W*elevation\b.*?[:=]\s*{_NUMBER}\s*m(?:eters|etres)?\b", re.IGNORECASE)
_MISSING_PATTERN = re.compile(r"\bmissing\b.*[:=]\s*(-?\d+(?:\.\d+)?)$", re.IGNORECASE)
_PARAMETER_PATTERN = re.compile(r"([A-Z][A-Z0-9_]*)\s+(.+?)\s*\(((?:[^()]|\([^()]*\))*)\)")


HEADER_SEARCH_ROWS = limits.MAX_PREAMBLE_ROWS + 20
# GHCN-Daily's files by station and by year come without a header.
_GHCN_ROW = re.compile(r"[A-Z]{2}\w{9},\d{8},[A-Z][A-Z0-9]{3},-?\d+,")
_GHCN_NAMES = ["id", "date", "element", "value", "m_flag", "q_flag", "s_flag", "obs_time"]
_STARTS_AS_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d")


@dataclass
class PreambleMetadata:
    """Metadata from the rows above the header, such as the header block of a NASA POWER export."""

    location: dict[str, float]  # lat, lon and optionally elevation, for a single-point table
    missing_markers: list[str]
    attrs: dict[str, dict[str, str]]


def parse_preamble(lines: Sequence[str]) -> PreambleMetadata:
    lines = [*lines, *_pair_names_with_values(lines)]

    def find_matches(pattern: re.Pattern[str]) -> list[re.Match[str]]:
        return [match for line in lines for match in pattern.finditer(line[:500])]

    location = {}
    latitudes, longitudes = find_matches(_LATITUDE_PATTERN), find_matches(_LONGITUDE_PATTERN)
    if len(latitudes) == len(longitudes) == 1:
        for axis, match in (("lat", latitudes[0]), ("lon", longitudes[0])):
            location[axis] = -abs(float(match[1])) if (match[2] or "").upper() in ("S", "W") else float(match[1])
        if elevations := find_matches(_ELEVATION_PATTERN):
            location["elevation"] = float(elevations[0][1])
    parameters = filter(None, (_PARAMETER_PATTERN.fullmatch(line[:500]) for line in lines))
    attrs = {match[1]: {"long_name": match[2], "units": match[3]} for match in parameters}
    return PreambleMetadata(location, [match[1] for match in find_matches(_MISSING_PATTERN)], attrs)


def _pair_names_with_values(lines: Sequence[str]) -> list[str]:
    """Convert a row of names above a row of values, as Open-Meteo writes them, to `name: value` lines."""
    rows = [line.split(",") for line in lines if line.lower().startswith("lat") or line[:1] in "-0123456789"]
    if len(rows) != 2 or len(rows[0]) != len(rows[1]):
        return []
    return [
        f"{name}: {value} m" if name == "elevation" else f"{name}: {value}" for name, value in zip(*rows, strict=True)
    ]


@dataclass
class Header:
    """The preamble, column names and units at the top of a table."""

    preamble: list[str]
    names: list[str]
    units: list[str]
    body_start: int  # the index of the first row after the header

    def build_table(self, label: str, stem: str, columns: Sequence[pa.ChunkedArray], lines: np.ndarray) -> RawTable:
        """Build a table from `columns`, dropping those with neither name nor content."""
        limits.check_limit(label, len(columns), limits.MAX_COLUMNS, "columns")
        named: dict[str, pa.ChunkedArray] = {}
        unnamed = set()
        for index, column in enumerate(columns):
            name = self.names[index] if index < len(self.names) else ""
            if not name:
                if column.null_count == len(column):
                    continue
                if index >= len(self.names):
                    raise DataError(f"{label} has more columns than its header has names.\nName every column.")
                unnamed.add(name := f"column {index + 1}")
            if name in named:
                raise DataError(f"{label} has two columns called {name}.\nRename one of them.")
            named[name] = column
        attrs = {name: {"units": unit} for name, unit in zip(self.names, self.units, strict=False) if unit}
        return RawTable(label, stem, named, lines, preamble=self.preamble, attrs=attrs, unnamed=frozenset(unnamed))


def find_header(label: str, first_rows: Sequence[Sequence[str]], separator: str = " ") -> Header:
    """Find the header among `first_rows`, with the preamble above it and any row of units below it."""
    rows = {index: [cell.strip() for cell in row] for index, row in enumerate(first_rows) if "".join(row).strip()}
    if not rows:
        raise DataError(f"{label} is empty.\nExport it again.")
    limits.check_limit(label, max(map(len, rows.values())), limits.MAX_COLUMNS, "columns")
    if _GHCN_ROW.match(",".join(rows.get(0, []))):
        return Header([], _GHCN_NAMES, [], 0)
    header_index = _find_header_row(rows)
    if header_index is None:
        raise DataError(
            f"{label} has no time column: no row of column names is among its first {limits.MAX_PREAMBLE_ROWS}.\n"
            "Add a header row that names the columns, one of them `time`."
        )
    preamble = [separator.join(row).rstrip(separator) for index, row in rows.items() if index < header_index]
    header = [normalize_text(cell) for cell in rows[header_index]]
    header[0] = header[0].lstrip("# ")
    counts = Counter(header)
    header[1:] = [
        f"{left}_{name}"
        if counts[name] > 1 and column_aliases.normalize_name(name) in column_aliases.QUALIFIERS
        else name
        for left, name in pairwise(header)
    ]
    if _is_units_row(next_row := rows.get(header_index + 1, []), header):
        units = [re.sub(r"^[(\[](.*)[)\]]$", r"\1", cell) for cell in next_row]
        return Header(preamble, header, units, header_index + 2)
    return Header(preamble, header, [], header_index + 1)


def _find_header_row(rows: dict[int, list[str]]) -> int | None:
    """Return the index of the header row.

    It is the first row as wide as the data that names a time column, or else a coordinate, or else is not data.
    """
    width_counts = Counter(_measure_row_width(row) for row in list(rows.values())[-min(10, (len(rows) + 1) // 2) :])
    width = max(width_counts, key=lambda row_width: (width_counts[row_width], row_width))
    candidates, last_index = {}, limits.MAX_PREAMBLE_ROWS
    for index, row in rows.items():
        if index > last_index:
            break
        if _measure_row_width(row) >= max(2, width - 1) and _count_filled_cells(row) >= width - 2:
            candidates[index] = row
            # A preamble row can resemble data, so search a little further.
            if _measure_row_width(row) > 2 and _is_data_row(row):
                last_index = min(last_index, index + 20)
    for aliases in ({*column_aliases.TIME, *column_aliases.YEAR}, {*column_aliases.LATITUDE, *column_aliases.X}):
        for index, row in candidates.items():
            if not aliases.isdisjoint(map(column_aliases.normalize_name, row[:50])) and not _is_data_row(row):
                return index
    full_width_rows = [index for index, row in candidates.items() if _measure_row_width(row) >= width]
    return next((index for index in full_width_rows[:1] if not _is_data_row(rows[index])), None)


def _measure_row_width(row: list[str]) -> int:
    """Return the length of `row` without its trailing empty cells."""
    return next(index for index in range(len(row), 0, -1) if row[index - 1])


def _count_filled_cells(row: list[str]) -> int:
    return len(row) - row.count("")


def _is_data_row(row: list[str]) -> bool:
    """Return whether `row` has one or two dates, or only numbers. More dates indicate a header with date columns."""
    return sum(map(is_date_text, row[:50])) in (1, 2) or all(map(_STARTS_AS_NUMBER.match, row))


def _is_units_row(row: list[str], header: list[str]) -> bool:
    """Return whether `row` lists units: it has text but no numbers, dates or station names."""
    if any(
        cell.strip("-()[]") and column_aliases.normalize_name(name) in column_aliases.STATION
        for name, cell in zip(header, row, strict=False)
    ):
        return False
    words = [cell for cell in row if cell != "1"]
    return any(words[1:]) and not any(_STARTS_AS_NUMBER.match(cell) or is_date_text(cell) for cell in words)
