"""Station metadata tables."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fieldcast.core.errors import DataError, format_list
from fieldcast.core.text import normalize_text
from fieldcast.io.options import TableOptions
from fieldcast.io.tables import column_aliases
from fieldcast.io.tables.numbers import NumberParser
from fieldcast.io.tables.pivot import StationArray, describe_value, scatter_rows
from fieldcast.io.tables.table import RawTable, log
from fieldcast.io.tables.times import has_time

_COORD_LIMITS = {"lat": ("a latitude", 90), "lon": ("a longitude", 360)}


def parse_coordinate(parser: NumberParser, axis: str, column: str) -> np.ndarray:
    values = parser[column]
    if axis in _COORD_LIMITS:
        description, max_magnitude = _COORD_LIMITS[axis]
        parser.table.reject_rows(
            column, abs(values) > max_magnitude, description, "Give degrees, or call projected coordinates x and y."
        )
    return values


def is_station_table(table: RawTable, options: TableOptions) -> bool:
    """Return whether `table` is station metadata. It may contain dates, such as each station's opening date."""
    if table.find_column([*column_aliases.TIME, column_aliases.normalize_name(options.time_column or "time")]):
        return False
    axes = table.find_coordinate_columns().values()
    keys = [*table.find_station_columns(), *axes]
    if re.search(r"(?i)stations|sites|sensors|locations|meta", table.stem) and keys:
        return len(table.columns[keys[0]].unique()) == len(table) or not has_time(table)
    return bool(axes) and not has_time(table)


def _normalize_label(label: str) -> str:
    """Strip leading zeros, which spreadsheets drop, and ignore case."""
    return label.lstrip("0") if label.isdigit() else label.casefold()


class StationTable:
    """A table of station labels, coordinates and other static values."""

    def __init__(self, table: RawTable, options: TableOptions) -> None:
        self.table = table
        self.parser = NumberParser(table, options.decimal, options.missing)
        self.axes = table.find_coordinate_columns()

    @cached_property
    def _labels(self) -> dict[str, list[str]]:
        """The cells of each candidate station-name column, the most likely first."""
        table = self.table
        others = [name for name in table.columns if name not in self.axes.values()]
        named = table.find_station_columns()
        text_columns = [name for name in others if not self.parser.is_numeric(name)]
        text_columns = [name for name in text_columns if 2 * len(table.columns[name].unique()) > len(table)]
        labels_by_column = {}
        fallback_columns = [] if named else others[:1]
        for name in (*named, *text_columns, *fallback_columns):
            codes, cells = table.factorize_column(name)
            labels_by_column[name] = [normalize_text(cell) for cell in cells.take(codes).to_pylist()]
        if not labels_by_column:
            raise DataError(f"{table.label} has no column that names the stations.\nAdd one, called `station`.")
        return labels_by_column

    @cached_property
    def _normalized_labels(self) -> dict[str, set[str]]:
        return {name: {_normalize_label(label) for label in labels if label} for name, labels in self._labels.items()}

    def __contains__(self, label: str) -> bool:
        return bool(label) and any(
            _normalize_label(label) in normalized for normalized in self._normalized_labels.values()
        )

    def assign_metadata(self, array: StationArray) -> None:
        """Add the coordinates and other numeric columns of its stations to `array`."""
        table = self.table
        key = max(
            self._normalized_labels,
            key=lambda name: sum(_normalize_label(label) in self._normalized_labels[name] for label in array.stations),
        )
        rows, station_indices = self._match_rows(key, array.stations)
        others = [name for name in table.columns if name not in (key, *self.axes.values())]
        numeric = [name for name in others if name not in self._labels and self.parser.is_numeric(name)]
        numeric = [name for name in numeric if not table.is_empty(name) and name not in table.unnamed]
        table.record_skipped([name for name in others if name not in numeric], "not measurements")
        columns = {axis: parse_coordinate(self.parser, axis, name) for axis, name in self.axes.items()}
        for column in numeric:
            name, unit = column_aliases.split_units(column)
            name = f"station_{name}" if name in array.values or name in ("time", "station") else name
            columns[name] = self.parser.parse_measurements(column)
            array.attrs[name] = ({"units": unit} if unit else {}) | table.attrs.get(column, {})
        matched = table.take_rows(rows)
        for name, values in columns.items():
            self._assign_column(array, name, matched, station_indices, values[rows])

    def _assign_column(
        self, array: StationArray, name: str, matched: RawTable, station_indices: np.ndarray, values: np.ndarray
    ) -> None:
        labels = array.stations
        values = scatter_rows(
            matched,
            station_indices,
            values,
            len(labels),
            lambda station_index: describe_value(name, labels[station_index]),
        )
        existing = array.static_values.get(name, values)
        if (differs := abs(existing - values) > 1e-4).any():
            log.warning("%s overrides %s of %s.", self.table.label, name, format_list(np.array(labels)[differs], 10))
        array.static_values[name] = np.where(np.isnan(values), existing, values)

    def _match_rows(self, key: str, labels: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return matching pairs: row indices in this table, and station indices in `labels`."""
        exact: dict[str, list[int]] = {}
        normalized: dict[str, list[int]] = {}
        for row, label in enumerate(self._labels[key]):
            exact.setdefault(label, []).append(row)
            normalized.setdefault(_normalize_label(label), []).append(row)
        matches = [exact.get(label) or normalized.get(_normalize_label(label), []) for label in labels]
        if absent := [label for label, rows in zip(labels, matches, strict=True) if not rows]:
            raise DataError(
                f"{self.table.label} has no row for {format_list(absent, 10)} in its column {key}.\n"
                "Add a row for each station, or set `columns_are` if these are variables."
            )
        return np.concatenate(matches), np.arange(len(labels)).repeat([len(rows) for rows in matches])
