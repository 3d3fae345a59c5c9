"""Parse table cells as numbers."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcast.core.errors import DataError
from fieldcast.io.tables.table import RawTable, log

_MISSING_MARKERS = (
    "",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "<na>",
    "nan",
    "null",
    "none",
    "nil",
    "missing",
    "-",
    "--",
    "---",
    ".",
    "?",
)
_MISSING_DASHES = ("\u2013", "\u2014")
_COMMON_FILL_VALUES = (-99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.9, -99999, 9999.9, 99999, 999999)
_SAMPLED_CELLS = 100_000
_THOUSANDS_SEPARATOR = {".": ",", ",": "."}


def _build_number_pattern(decimal_mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{_THOUSANDS_SEPARATOR[decimal_mark]} ']\d{{3}})+"
    return rf"^[-+]?((({grouped}|\d+)([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(e[-+]?\d+)?|inf|infinity)$"


def _normalize_cells(cells: pa.Array) -> pa.Array:
    """Convert `cells` to lowercase, and normalize typographic digits, spaces and minus signs."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(cells, "NFKC")))
    return pc.replace_substring(text, "\u2212", "-")


def _match_numbers(cells: pa.Array, decimal_mark: str) -> np.ndarray:
    return pc.match_substring_regex(cells, _build_number_pattern(decimal_mark)).to_numpy(zero_copy_only=False)


class NumberParser:
    """Parses the columns of one table, with one decimal mark and one set of missing-value markers."""

    def __init__(self, table: RawTable, decimal: str | None, missing: Iterable[str] = ()) -> None:
        self.table = table
        self._decimal = decimal
        markers = [marker.lower() for marker in missing]
        self._missing_markers = pa.array([*_MISSING_MARKERS, *_MISSING_DASHES, *markers])
        self._fill_values = [float(marker) for marker in markers if re.fullmatch(r"[-+]?\d+\.?\d*(e[-+]?\d+)?", marker)]
        self._cache: dict[str, tuple[np.ndarray, np.ndarray | None]] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        values, is_invalid = self._parse_cached(name)
        if is_invalid is not None:
            remedy = "Correct it, or set `missing` (if it marks a missing value), `decimal` or `ignore_columns`."
            self.table.reject_rows(name, is_invalid, "a number", remedy)
        return values

    def is_numeric(self, name: str) -> bool:
        """Return whether at least half of the non-missing cells in the column `name` are numbers."""
        values, is_invalid = self._parse_cached(name)
        return is_invalid is None or bool(is_invalid.sum() <= (~np.isnan(values)).sum())

    def parse_measurements(self, name: str) -> np.ndarray:
        """Parse the column `name`, and warn if an extreme value resembles an undeclared fill value."""
        values = self[name]
        for extreme in {np.fmin.reduce(values), np.fmax.reduce(values)}:
            if extreme in _COMMON_FILL_VALUES:
                message = "%s: column %s contains %g, which is kept as a value. If it is a fill value, set `missing`."
                log.warning(message, self.table.label, name, extreme)
        return values

    def _parse_cached(self, name: str) -> tuple[np.ndarray, np.ndarray | None]:
        if name not in self._cache:
            values, is_invalid = self._parse_column(name)
            if self._fill_values:
                values = np.where(np.isin(values, self._fill_values), np.nan, values)
            self._cache[name] = values, is_invalid
        return self._cache[name]

    def _parse_column(self, name: str) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values, and a mask of the cells that are neither numbers nor missing (None if there are none)."""
        if not self.table.is_text(name) or self._decimal_mark != ",":
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                self.table.columns[name][:20].cast(pa.float64(), safe=False)  # failing is slow on a whole column
                return self.table.columns[name].cast(pa.float64(), safe=False).to_numpy(), None
        codes, cells = self.table.factorize_column(name)
        cells = _normalize_cells(cells)
        decimal_mark = self._decimal_mark or self._detect_decimal_mark(cells) or "."
        is_number = _match_numbers(cells, decimal_mark)
        ungrouped = pc.replace_substring_regex(cells.filter(is_number), f"[{_THOUSANDS_SEPARATOR[decimal_mark]} ']", "")
        values = np.full(len(cells), np.nan)
        values[is_number] = pc.replace_substring(ungrouped, ",", ".").cast(pa.float64()).to_numpy()
        is_invalid = ~is_number & ~pc.is_in(cells, self._missing_markers).to_numpy(zero_copy_only=False)
        return values[codes], is_invalid[codes] if is_invalid.any() else None

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The decimal mark in the first rows of the table, if any."""
        columns = [column for name, column in self.table.columns.items() if self.table.is_text(name)]
        rows = max(20, _SAMPLED_CELLS // len(columns))
        chunks = [chunk.cast(pa.string()) for column in columns for chunk in column[:rows].chunks]
        return self._detect_decimal_mark(pa.concat_arrays(chunks).drop_null().unique())

    def _detect_decimal_mark(self, cells: pa.Array) -> str | None:
        """Detect the decimal mark of `cells`. 1,234 and 1.234 are ambiguous, and are resolved by `decimal`."""
        cells = _normalize_cells(cells.filter(pc.match_substring_regex(cells, r"[.,]\d")))
        matches_point, matches_comma = _match_numbers(cells, "."), _match_numbers(cells, ",")
        point_count, comma_count = (matches_point & ~matches_comma).sum(), (matches_comma & ~matches_point).sum()
        if self._decimal and bool(point_count) == bool(comma_count):
            return self._decimal
        if point_count or comma_count:
            return "," if comma_count > point_count else "."
        label, ambiguous = self.table.label, cells.filter(matches_point).to_pylist()
        if with_comma := [cell for cell in ambiguous if "," in cell]:
            raise DataError(
                f"{label}: the comma in {with_comma[0]} may mark decimals or thousands.\n"
                "Set `decimal` to ',' for decimals, or to '.' for thousands."
            )
        if ambiguous and self.table.separator == ";":
            log.warning(
                "%s: the point in %s is read as a decimal mark. If it is not, set `decimal`.", label, ambiguous[0]
            )
        return "." if ambiguous else None
