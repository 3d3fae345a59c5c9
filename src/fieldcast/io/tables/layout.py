"""Infer the layout of a table and pivot it to a (time, station) array."""

import re
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property

import numpy as np
import pandas as pd

from fieldcast.core.errors import DataError, format_list
from fieldcast.core.text import normalize_text
from fieldcast.io.options import TableOptions
from fieldcast.io.tables import column_aliases
from fieldcast.io.tables.header import parse_preamble
from fieldcast.io.tables.numbers import NumberParser
from fieldcast.io.tables.pivot import StationArray, check_array_size, describe_value, scatter_rows
from fieldcast.io.tables.stations import StationTable, parse_coordinate
from fieldcast.io.tables.table import RawTable
from fieldcast.io.tables.times import read_times, stack_times

_RESERVED_NAMES = ("time", "station")


class TableType(Enum):
    """The way a table identifies its stations."""

    LONG = auto()  # a column contains the station names
    POINTS = auto()  # only coordinates distinguish the locations
    WIDE = auto()  # one column per station
    ONE_STATION = auto()  # the file name is the station name
    SERIES = auto()  # no station information


def pivot_table(
    table: RawTable, stations: StationTable | None, options: TableOptions
) -> tuple[TableType, StationArray]:
    return _TablePivoter(table, stations, options).build_array()


class _TablePivoter:
    """Assigns column roles in order: time, element, station, coordinates. The remaining columns are values."""

    def __init__(self, table: RawTable, stations: StationTable | None, options: TableOptions) -> None:
        self.stations, self.options = stations, options
        self.preamble = parse_preamble(table.preamble)
        missing = [*options.missing, *self.preamble.missing_markers]
        if stations:
            table = replace(table, known_stations=frozenset(name for name in table.columns if name in stations))
        table = stack_times(table, NumberParser(table, options.decimal, missing))
        self.time_indices, times, self.table = read_times(table, options)
        self.parser = NumberParser(self.table, options.decimal, missing)
        self.array = StationArray(table.label, table.stem, times, [""])
        self.station_indices = np.zeros(len(self.table), np.intp)
        self.unassigned_columns = dict.fromkeys(self.table.columns)

    def build_array(self) -> tuple[TableType, StationArray]:
        element = self._find_element_column()
        table_type = self._assign_locations(self._find_station_column(element))
        columns = self._find_value_columns()
        if table_type is TableType.SERIES and not element and self._is_wide(columns):
            self._pivot_wide(columns)
            return TableType.WIDE, self.array
        if element:
            self._pivot_elements(element, columns)
        else:
            self._pivot_variables(columns)
        if table_type is TableType.SERIES and self.table.stem and (element or self._is_known_station(self.table.stem)):
            table_type = TableType.ONE_STATION
        return table_type, self.array

    def _assign_column(self, name: str | None) -> str | None:
        self.unassigned_columns.pop(name or "", None)
        return name

    def _is_known_station(self, label: str) -> bool:
        return self.stations is not None and label in self.stations

    def _find_element_column(self) -> str | None:
        """Return the column that contains each row's variable name, if any."""
        table, name = self.table, self.table.find_column(column_aliases.ELEMENT)
        if (
            not name
            or self.parser.is_numeric(name)
            or column_aliases.normalize_name(name) == column_aliases.normalize_name(self.options.station_column or "")
        ):
            return None
        lists_station_names = not table.find_station_columns() and all(
            map(self._is_known_station, table.sample_cells(name))
        )
        return None if lists_station_names else self._assign_column(name)

    def _find_station_column(self, element: str | None) -> str | None:
        table = self.table
        if self.options.station_column:
            return table.require_column(self.options.station_column)
        for name in table.find_station_columns():
            if not self._is_row_id(name) and not self._has_fractions(name):
                return name
        if not self._has_duplicate_times:
            return None
        text_columns = [
            name
            for name in self.unassigned_columns
            if not self.parser.is_numeric(name) and not table.columns[name].null_count
        ]
        text_columns = [
            name
            for name in text_columns
            if len(table.columns[name].unique()) > 1 and column_aliases.normalize_name(name) not in column_aliases.UNITS
        ]
        station_id_columns = [
            name
            for name in self.unassigned_columns
            if (cells := table.sample_cells(name)) and all(map(self._is_known_station, cells))
        ]
        if station_id_columns:
            return station_id_columns[0]
        candidates = [] if element or table.find_coordinate_columns() else text_columns
        if len(candidates) > 1:
            raise DataError(
                f"{table.label}: any of {format_list(candidates)} may name the stations.\nSet `station_column`."
            )
        return candidates[0] if candidates else None

    @property
    def _has_duplicate_times(self) -> bool:
        return len(self.array.times) < len(self.table)

    def _is_row_id(self, name: str) -> bool:
        """Return whether `name` is an `id` column that is unique per row, and so not a station identifier."""
        if (
            column_aliases.normalize_name(name) != "id"
            or name in self.table.known_stations
            or len(self.array.times) < 3
        ):
            return False
        return not self._has_fractions(name) and len(self.table.columns[name].unique()) == len(self.table)

    def _has_fractions(self, name: str) -> bool:
        """Return whether the column has fractional values, and so is a measurement (such as ID, for Idaho)."""
        cells = [] if self._has_duplicate_times else self.table.sample_cells(name)
        return len(set(cells)) > 1 and any(re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in cells)

    def _assign_locations(self, station: str | None) -> TableType:
        """Assign each row's station from the column `station`, coordinates or the preamble. Return the table type."""
        table, array = self.table, self.array
        axes = {} if station in table.find_coordinate_columns().values() else table.find_coordinate_columns()
        if "x" in axes and not (station or self._has_duplicate_times) and len(table.columns[axes["x"]].unique()) > 1:
            axes = {}  # stations or variables that are called X and Y
        coords = {axis: parse_coordinate(self.parser, axis, name) for axis, name in axes.items()}
        if station:
            self.station_indices, array.stations = table.encode_labels(station)
        elif axes:
            for axis, name in axes.items():
                table.reject_rows(name, ~np.isfinite(coords[axis]), "a coordinate", "Fill it in, or remove the row.")
            (rows, ys), (columns, xs) = (pd.factorize(values, sort=True) for values in coords.values())
            self.station_indices, cells = pd.factorize(rows * len(xs) + columns, sort=True)
            array.stations = [f"{ys[cell // len(xs)]},{xs[cell % len(xs)]}" for cell in cells]
        elif location := self.preamble.location:
            array.stations = [f"{location['lat']},{location['lon']}"]
        else:
            return TableType.SERIES
        if not axes and len(array.stations) == 1:
            array.static_values = {name: np.array([value]) for name, value in self.preamble.location.items()}
        for column in (station, *axes.values()):
            self._assign_column(column)
        for axis, values in coords.items():
            array.static_values[axis] = self._collect_by_station(axis, values)
        self._read_elevation()
        return TableType.LONG if station else TableType.POINTS

    def _collect_by_station(self, name: str, values: np.ndarray) -> np.ndarray:
        labels = self.array.stations
        return scatter_rows(
            self.table,
            self.station_indices,
            values,
            len(labels),
            lambda flat_index: describe_value(name, labels[flat_index]),
        )

    def _read_elevation(self) -> None:
        """Read elevation as a static value, unless it varies in time, as a water level does."""
        if "elevation" in self.array.static_values:
            self.array.attrs["elevation"] = {"units": "m"}
        if (
            (name := self.table.find_column(column_aliases.ELEVATION))
            and len(self.unassigned_columns) > 1
            and self.parser.is_numeric(name)
        ):
            values = self.parser[name]
            if (pd.Series(values).groupby(self.station_indices).nunique() <= 1).all():
                self._assign_column(name)
                self.array.static_values[self._register_variable(name)] = self._collect_by_station(name, values)

    def _find_value_columns(self) -> list[str]:
        table = self.table
        text_columns = [name for name in self.unassigned_columns if not self.parser.is_numeric(name)]
        excluded = [
            name
            for name in self.unassigned_columns
            if name in table.unnamed or name in _RESERVED_NAMES or self._is_row_id(name)
        ]
        columns = [name for name in self.unassigned_columns if name not in text_columns and name not in excluded]
        if not columns:
            for name in text_columns[-1:]:
                self.parser[name]  # raises DataError for the first non-numeric cell
            raise DataError(f"{table.label} has no column of values.\nAdd one beside the times.")
        table.record_skipped(
            [name for name in text_columns if column_aliases.normalize_name(name) not in column_aliases.UNITS],
            "not numbers",
        )
        table.record_skipped([name for name in excluded if name not in text_columns], "not named as a variable")
        return columns

    def _get_column_attrs(self, column: str) -> dict[str, str]:
        name, unit = column_aliases.split_units(column)
        return self.preamble.attrs.get(name, {}) | ({"units": unit} if unit else {}) | self.table.attrs.get(column, {})

    def _register_variable(self, column: str) -> str:
        """Store the attributes of `column`, and return its name without units unless that is ambiguous."""
        name = column_aliases.split_units(column)[0]
        if sum(column_aliases.split_units(other)[0] == name for other in self.table.columns) > 1:
            name = column
        self.array.attrs[name] = self._get_column_attrs(column)
        return name

    def _is_wide(self, columns: list[str]) -> bool:
        if self.options.columns_are:
            return self.options.columns_are == "stations"
        if self.table.known_stations or any(
            self._is_known_station(column_aliases.split_units(name)[0]) for name in columns
        ):
            return True
        if len(columns) == 1 or self._is_known_station(self.table.stem):
            return False
        units = {self._get_column_attrs(name).get("units") for name in columns} - {None}
        return len(units) < 2 and not any(map(column_aliases.is_quantity, columns))

    @cached_property
    def _flat_indices(self) -> np.ndarray:
        """Each row's index in a flat (time, station) array. The size limit keeps it within 32 bits."""
        flat_indices = self.time_indices * len(self.array.stations)
        flat_indices += self.station_indices
        return flat_indices

    def _scatter_values(self, name: str, values: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        times, stations = self.array.times, self.array.stations
        station_count = len(stations)
        flat_indices = self._flat_indices
        if rows is not None:
            flat_indices, values = flat_indices[rows], values[rows]
        filled = scatter_rows(
            self.table if rows is None else self.table.drop_columns(self.table.columns).take_rows(rows),
            flat_indices,
            values,
            len(times) * station_count,
            lambda flat_index: describe_value(
                name, stations[flat_index % station_count], times[flat_index // station_count]
            ),
        )
        return filled.reshape(-1, station_count)

    def _pivot_wide(self, columns: list[str]) -> None:
        series = [self._scatter_values(name, self.parser.parse_measurements(name)).T for name in columns]
        self.array.values["value"] = np.ascontiguousarray(np.concatenate(series).T)
        units = {self._get_column_attrs(name).get("units") for name in columns}
        common_units = units.pop() if len(units) == 1 else None
        self.array.stations = [column_aliases.split_units(name)[0] if common_units else name for name in columns]
        self.array.attrs["value"] = {"units": common_units} if common_units else {}

    def _pivot_variables(self, columns: list[str]) -> None:
        check_array_size(self.table.label, len(self.array.times), len(self.array.stations), len(columns))
        for column in columns:
            name = self._register_variable(column)
            self.array.values[name] = self._scatter_values(name, self.parser.parse_measurements(column))
        if len(columns) == 1:
            self._read_units(name, slice(None))
        elif (units := self.table.find_column(column_aliases.UNITS)) and units not in columns:
            self.table.record_skipped([units], "not numbers")

    def _pivot_elements(self, element: str, columns: list[str]) -> None:
        table = self.table
        filled = [name for name in columns if not table.is_empty(name)] or columns
        column = table.find_column(column_aliases.VALUE) or (filled[0] if len(filled) == 1 else None)
        if column is None:
            raise DataError(
                f"{table.label} names variables in {element}, but any of {format_list(filled)} may contain "
                f"their values.\n"
                "Exclude the others with `ignore_columns`."
            )
        table.record_skipped([name for name in filled if name != column], f"the values are in {column}")
        codes, elements = table.encode_labels(element)
        check_array_size(table.label, len(self.array.times), len(self.array.stations), len(elements))
        values = self.parser.parse_measurements(column)
        for code, rows in sorted(pd.Series(codes).groupby(codes).indices.items()):
            name = elements[code]  # type: ignore[call-overload]
            self.array.attrs[name] = self._get_column_attrs(column) | self.preamble.attrs.get(name, {})
            self.array.values[name] = self._scatter_values(name, values, np.asarray(rows))
            self._read_units(name, np.asarray(rows))

    def _read_units(self, name: str, rows: np.ndarray | slice) -> None:
        """Set the units of the variable `name` from a units column, which must be constant over `rows`."""
        if (column := self.table.find_column(column_aliases.UNITS)) and not self.parser.is_numeric(column):
            cells = self.table.columns[column]
            cells = cells if isinstance(rows, slice) else cells.take(rows)
            unique_units = sorted({normalize_text(str(unit)) for unit in cells.unique().drop_null().to_pylist()})
            if len(unique_units) > 1:
                raise DataError(
                    f"{self.table.label} has {name} in {format_list(unique_units)}.\nConvert them to one unit."
                )
            if unique_units:
                self.array.attrs[name]["units"] = unique_units[0]
