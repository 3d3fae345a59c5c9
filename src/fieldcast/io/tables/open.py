"""Combine all tables of one `read` call into datasets."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.core.errors import DataError, OptionError, format_list
from fieldcast.io.options import TableOptions
from fieldcast.io.overwrite import make_mixed_forecast_error
from fieldcast.io.tables import formats
from fieldcast.io.tables.formats import TableSource, load_tables
from fieldcast.io.tables.layout import TableType, pivot_table
from fieldcast.io.tables.pivot import StationArray, merge_arrays, to_grid_dataset, to_series_dataset, to_station_dataset
from fieldcast.io.tables.stations import StationTable, is_station_table
from fieldcast.io.tables.table import RawTable, get_label_sort_key, log, warn_skipped_columns
from fieldcast.runtime.atomic_write import expand_user_path

SUFFIXES = (*formats.TEXT_SUFFIXES, *formats.WORKBOOK_SUFFIXES, *formats.PARQUET_SUFFIXES)

_DATE_IN_NAME = re.compile(r"[-_ .]*(?<![^\W_])(19|20)\d\d([-_]?\d\d){0,2}(?![^\W_])")


def is_table(item: object) -> bool:
    if isinstance(item, Path):
        return item.name.lower().endswith(SUFFIXES + formats.AMBIGUOUS_TEXT_SUFFIXES)
    return isinstance(item, pd.DataFrame | pd.Series)


def open_tables(items: Sequence[TableSource], options: TableOptions) -> list[tuple[str, xr.Dataset]]:
    """Return one dataset of all stations, a grid if points form one, and the series without a location."""
    tables, stations = _load_tables_and_stations(items, options)
    with warn_skipped_columns(chain(tables, [stations.table] if stations else [])):
        return _build_datasets(tables, stations, options)


def _build_datasets(
    tables: list[RawTable], stations: StationTable | None, options: TableOptions
) -> list[tuple[str, xr.Dataset]]:
    arrays_by_type: dict[TableType, list[StationArray]] = defaultdict(list)
    while tables:
        table_type, array = pivot_table(tables.pop(0), stations, options)
        arrays_by_type[table_type].append(array)
    series, one_station = arrays_by_type[TableType.SERIES], arrays_by_type[TableType.ONE_STATION]
    if _has_parallel_series(series) and all(array.stem for array in series):
        series, one_station = [], one_station + series
    segments = defaultdict(list)
    for array in series:
        segments[frozenset(array.values)].append(array)
    parts = [(array.label, to_series_dataset(array)) for array in map(merge_arrays, segments.values())]
    located = [
        *_name_variables(arrays_by_type[TableType.WIDE]),
        *arrays_by_type[TableType.LONG],
        *_name_stations(one_station, stations),
    ]
    if points := arrays_by_type[TableType.POINTS]:
        if all(len(array.stations) == 1 and array.stem for array in points):
            located += _name_points(points)
        elif (grid := to_grid_dataset(merged := merge_arrays(points))) is not None:
            parts.insert(0, (merged.label, grid))
        else:
            located.append(merged)
    if located:
        merged = merge_arrays(located) if arrays_by_type[TableType.WIDE] else _sort_stations(merge_arrays(located))
        if stations:
            stations.assign_metadata(merged)
        parts.insert(0, (merged.label, to_station_dataset(merged)))
    elif stations:
        log.warning("%s is not used: no table names a station in it.", stations.table.label)
    return parts


def _load_tables_and_stations(
    items: Sequence[TableSource], options: TableOptions
) -> tuple[list[RawTable], StationTable | None]:
    """Load the value tables and the station table: `options.stations`, or else one detected among `items`."""
    station_source = options.stations
    if isinstance(station_source, Path):
        station_source = expand_user_path(station_source)
        items = [item for item in items if not (isinstance(item, Path) and item.resolve() == station_source.resolve())]
    tables = [table for item in items for table in load_tables(item, options)]
    station_tables = [table for table in tables if len(tables) > 1 and is_station_table(table, options)]
    tables = [table for table in tables if not any(table is station_table for station_table in station_tables)]
    if not tables:
        raise DataError("The tables list stations, but have no time column.\nPass the table of values too.")
    forecasts = [table for table in tables if table.find_column(["inittime"]) and table.find_column(["leadtime"])]
    if 0 < len(forecasts) < len(tables):
        raise make_mixed_forecast_error(forecasts[0].label)
    if station_source is not None:
        for table in station_tables:
            log.warning("%s is not used, since `stations` is given.", table.label)
        station_tables = load_tables(station_source, options.model_copy(update={"sheet": None}))
        station_tables = [table for table in station_tables if is_station_table(table, options)] or station_tables
        if not station_tables[0].find_coordinate_columns():
            raise OptionError(
                f"{station_tables[0].label} has no coordinates (columns: "
                f"{format_list(station_tables[0].columns, 8)}).\n"
                "Call them `lat` and `lon`, or `x` and `y`."
            )
    if len(station_tables) > 1:
        raise DataError(
            f"{format_list(table.label for table in station_tables)} all list stations.\nChoose with `stations`."
        )
    return tables, StationTable(station_tables[0], options) if station_tables else None


def _has_parallel_series(arrays: Sequence[StationArray]) -> bool:
    """Return whether some arrays have the same columns at mostly the same times, and so are separate series."""
    groups = defaultdict(list)
    for array in sorted(arrays, key=lambda array: array.times[:1].astype(np.int64).item()):
        groups[min(array.values), min(array.stations)].append(array)
    return any(_has_major_overlap(*pair) for group in groups.values() for pair in pairwise(group))


def _has_major_overlap(first: StationArray, second: StationArray) -> bool:
    shared_count = len(np.intersect1d(first.times.astype(np.int64), second.times.astype(np.int64), assume_unique=True))
    is_identical = shared_count == len(first.times) == len(second.times)
    return is_identical or shared_count > max(1, min(len(first.times), len(second.times)) / 2)


def _derive_names(arrays: Sequence[StationArray]) -> list[str]:
    """Return file stems, without dates for files that continue each other: `rain` for `rain_2019` and `rain_2020`."""
    stems = [array.stem or f"value{number}" for number, array in enumerate(arrays, 1)]
    groups = defaultdict(list)
    for stem, array in zip(stems, arrays, strict=True):
        groups[_DATE_IN_NAME.sub("", stem)].append(array)
    continued = {name for name, group in groups.items() if name and len(group) > 1 and not _has_parallel_series(group)}
    return [
        base_name.strip("-_ .") if (base_name := _DATE_IN_NAME.sub("", stem)) in continued else stem for stem in stems
    ]


def _name_variables(wide: list[StationArray]) -> list[StationArray]:
    if not _has_parallel_series(wide):
        return wide
    return [
        replace(array, values={stem: array.values["value"]}, attrs={stem: array.attrs["value"]})
        for stem, array in zip(_derive_names(wide), wide, strict=True)
    ]


def _name_stations(arrays: list[StationArray], stations: StationTable | None) -> list[StationArray]:
    return [
        replace(array, stations=[array.stem if stations and array.stem in stations else stem])
        for stem, array in zip(_derive_names(arrays), arrays, strict=True)
    ]


def _name_points(points: list[StationArray]) -> list[StationArray]:
    """Name each single-point array after the first file of its point, unless the names would collide."""
    labels: dict[str, str] = {}
    for stem, array in zip(_derive_names(points), points, strict=True):
        labels.setdefault(array.stations[0], stem)
    if len(set(labels.values())) < len(labels):
        return points
    return [replace(array, stations=[labels[array.stations[0]]]) for array in points]


def _sort_stations(array: StationArray) -> StationArray:
    order = sorted(range(len(array.stations)), key=lambda index: get_label_sort_key(array.stations[index]))
    if order == list(range(len(order))):
        return array
    values, static_values = (
        {name: data[..., order] for name, data in part.items()} for part in (array.values, array.static_values)
    )
    return replace(
        array, stations=[array.stations[index] for index in order], values=values, static_values=static_values
    )
