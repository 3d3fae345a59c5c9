"""The format-independent representation of a raw table."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcast.core.errors import DataError, format_list, make_unknown_name_error
from fieldcast.core.text import normalize_text
from fieldcast.io.tables import column_aliases

log = logging.getLogger("fieldcast")


@dataclass
class RawTable:
    """Columns of text, numbers or times, with the source line number of each row."""

    label: str  # for messages
    stem: str  # names a variable or a station; empty for a DataFrame
    columns: dict[str, pa.ChunkedArray]
    line_numbers: np.ndarray  # (row,)
    line_term: str = "line"
    preamble: Sequence[str] = ()  # the rows above the header
    attrs: dict[str, dict[str, str]] = field(default_factory=dict)  # by column or element
    unnamed: frozenset[str] = frozenset()
    separator: str = ""
    known_stations: frozenset[str] = frozenset()  # columns that are known stations, even if called HR or LON
    skipped_columns: list[str] = field(default_factory=list)  # columns and reasons; shared between copies

    def __len__(self) -> int:
        return len(self.line_numbers)

    @cached_property
    def _columns_by_key(self) -> dict[str, str]:
        return {
            column_aliases.normalize_name(name): name
            for name in reversed(self.columns)
            if name not in self.known_stations
        }

    def find_column(self, aliases: Iterable[str]) -> str | None:
        """Return the column that matches the earliest of `aliases`, if any."""
        return next((self._columns_by_key[alias] for alias in aliases if alias in self._columns_by_key), None)

    def require_column(self, name: str) -> str:
        column = name if name in self.columns else self.find_column([column_aliases.normalize_name(name)])
        if column is None:
            raise make_unknown_name_error(f"column in {self.label} called", name, self.columns)
        return column

    def find_coordinate_columns(self) -> dict[str, str]:
        """Return the `lat` and `lon` columns, or else the `y` and `x` columns, by axis name."""
        for axes in (
            {"lat": column_aliases.LATITUDE, "lon": column_aliases.LONGITUDE},
            {"y": column_aliases.Y, "x": column_aliases.X},
        ):
            columns = {axis: name for axis, aliases in axes.items() if (name := self.find_column(aliases))}
            if len(columns) == 2:
                return columns
        return {}

    def find_station_columns(self) -> list[str]:
        """Return the columns whose names suggest station identifiers, the most likely first."""
        named = [self._columns_by_key[alias] for alias in column_aliases.STATION if alias in self._columns_by_key]
        return named + [
            name for alias, name in self._columns_by_key.items() if column_aliases.STATION_SUFFIX_PATTERN.search(alias)
        ]

    def is_text(self, name: str) -> bool:
        arrow_type = self.columns[name].type
        return bool(pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type))

    def is_empty(self, name: str) -> bool:
        return bool(self.columns[name].null_count == len(self))

    def sample_cells(self, name: str, size: int = 20) -> list[str]:
        """Return up to `size` leading non-empty cells of the column `name`, as text."""
        cells = self.columns[name][: 50 * size].drop_null()[:size]
        return [text for cell in cells.to_pylist() if (text := str(cell).strip())]

    def factorize_column(self, name: str) -> tuple[np.ndarray, pa.Array]:
        """Return each row's code and the unique cells as text, so that each unique cell is parsed once."""
        encoded = pc.dictionary_encode(self.columns[name], null_encoding="encode").combine_chunks()
        cells = encoded.dictionary
        if pa.types.is_floating(cells.type):
            with suppress(pa.ArrowInvalid):  # long identifiers would get exponents
                cells = cells.cast(pa.int64())
        cells = pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))
        # Arrow leaves the quotes on a cell that has a space before them.
        return encoded.indices.to_numpy(), pc.replace_substring_regex(cells, '^"(.*)"$', r"\1")

    def encode_labels(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Return each row's code and the sorted unique labels of the column `name`."""
        codes, cells = self.factorize_column(name)
        texts = [normalize_text(text) for text in cells.to_pylist()]
        if "" in texts:
            self.reject_rows(name, codes == texts.index(""), "a name", "Fill it in, or remove the row.")
        texts = self._merge_spellings(texts, codes)
        ranks = {text: rank for rank, text in enumerate(sorted(set(texts), key=get_label_sort_key))}
        return np.array([ranks[text] for text in texts], np.int32)[codes], list(ranks)

    def _merge_spellings(self, texts: list[str], codes: np.ndarray) -> list[str]:
        """Merge labels that differ only in case or a trailing period, if the variant is at most half as frequent."""
        keys = {text: unicodedata.normalize("NFKC", text).casefold().rstrip(".") for text in texts}
        if len(set(keys.values())) == len(keys):
            return texts
        counts: Counter[str] = Counter()
        for text, count in zip(texts, np.bincount(codes, minlength=len(texts)), strict=True):
            counts[text] += int(count)
        dominant_spelling = {keys[text]: text for text, _ in reversed(counts.most_common())}
        canonical = {text: dominant_spelling[key] for text, key in keys.items() if dominant_spelling[key] != text}
        typos = {text: other for text, other in canonical.items() if 2 * counts[text] <= counts[other]}
        for text, other in list(canonical.items())[:10]:
            log.warning("%s: %r is %s %r.", self.label, text, "read as" if text in typos else "distinct from", other)
        return [typos.get(text, text) for text in texts]

    def take_rows(self, rows: np.ndarray) -> Self:
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, line_numbers=self.line_numbers[rows])

    def drop_columns(self, column_names: Iterable[str | None]) -> Self:
        dropped = set(column_names)
        return replace(self, columns={name: column for name, column in self.columns.items() if name not in dropped})

    def reject_rows(self, name: str, is_invalid: np.ndarray, expected: str, remedy: str) -> None:
        """Raise DataError for the first row in `is_invalid`, if any."""
        if is_invalid.any():
            row = int(is_invalid.argmax())
            cell = self.columns[name][row].as_py()
            description = "an empty cell" if cell is None else repr(str(cell)[:60])
            raise DataError(
                f"{self.label}, {self.line_term} {self.line_numbers[row]}, column {name}: {description} is not "
                f"{expected}.\n{remedy}"
            )

    def record_skipped(self, columns: Sequence[str], reason: str) -> None:
        if columns:
            self.skipped_columns.append(f"{format_list(columns)} ({reason})")


@contextmanager
def warn_skipped_columns(tables: Iterable[RawTable]) -> Iterator[None]:
    """Warn once per set of skipped columns on exit, including after an error, which the warning may explain."""
    # Hold no reference to the tables, which are freed as they are read.
    skipped_by_table = [(table.label, table.skipped_columns) for table in tables]
    try:
        yield
    finally:
        labels = defaultdict(list)
        for label, skipped in skipped_by_table:
            for columns in skipped:
                labels[columns].append(label)
        for columns, table_labels in labels.items():
            log.warning("%s: skipped %s.", format_list(table_labels, 1), columns)


def get_label_sort_key(label: str) -> tuple[str, str]:
    """Return a sort key that is alphabetical, but orders 9 before 10."""
    return label.zfill(30) if label.isdigit() else label, label
