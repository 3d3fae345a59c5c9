"""Pivot table rows into (time, station) arrays, merge the arrays, and convert them to datasets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.core.errors import DataError, format_list
from fieldcast.core.time_axis import format_time
from fieldcast.io import units
from fieldcast.io.coordinates import LATITUDE_ATTRS, LONGITUDE_ATTRS
from fieldcast.io.tables import limits
from fieldcast.io.tables.table import RawTable, log

_AXIS_ATTRS = {"lat": LATITUDE_ATTRS, "lon": LONGITUDE_ATTRS, "y": {}, "x": {}}
_MIN_FILLED_FRACTION = 0.1
_SPACING_TOLERANCE = 0.05  # as a fraction of the grid spacing


@dataclass
class StationArray:
    """Values over (time, station). A table without stations has a single one with an empty label."""

    label: str
    stem: str
    times: np.ndarray
    stations: list[str]
    values: dict[str, np.ndarray] = field(default_factory=dict)  # (time, station)
    static_values: dict[str, np.ndarray] = field(default_factory=dict)  # (station,): coordinates and elevation
    attrs: dict[str, dict[str, str]] = field(default_factory=dict)


def scatter_rows(
    table: RawTable, flat_indices: np.ndarray, values: np.ndarray, size: int, describe_index: Callable[[int], str]
) -> np.ndarray:
    """Scatter `values` into an array of length `size`. Rows that share an index must be equal or missing."""
    if len(flat_indices) == size and (flat_indices[1:] > flat_indices[:-1]).all():
        return np.require(values, requirements="W")
    result, is_assigned = np.full(size, np.nan), np.zeros(size, bool)
    is_assigned[flat_indices] = True
    rows: np.ndarray | slice = slice(None)
    has_duplicates = np.count_nonzero(is_assigned) < len(flat_indices)
    if has_duplicates and (is_missing := np.isnan(values)).any():
        rows = np.flatnonzero(~is_missing)
    flat_indices, values = flat_indices[rows], values[rows]
    result[flat_indices] = values
    if has_duplicates and (differs := result[flat_indices] != values).any():
        flat_index = flat_indices[differs.argmax()]
        duplicate_rows = np.flatnonzero(flat_indices == flat_index)
        pair = [duplicate_rows[0], duplicate_rows[(values[duplicate_rows] != values[duplicate_rows[0]]).argmax()]]
        (first, second), (first_value, second_value) = table.line_numbers[rows][pair], values[pair]
        raise DataError(
            f"{table.label}, {table.line_term}s {first} and {second}: {describe_index(flat_index)} is both "
            f"{first_value} and {second_value}.\n"
            "Remove one of them, or set `station_column` if they are of different stations."
        )
    return result


def describe_value(name: str, station: str, time: object = None) -> str:
    description = name
    if station:
        description += f" at {station}"
    if time is not None:
        description += f" on {format_time(time)}"
    return description


def check_array_size(label: str, *sizes: int) -> None:
    limits.check_limit(
        label, int(np.prod(sizes, dtype=float)), limits.MAX_VALUES, "values over times, stations and variables"
    )


def merge_arrays(arrays: Sequence[StationArray]) -> StationArray:
    """Merge `arrays` over the union of their times and stations. Overlapping values must be equal."""
    first = arrays[0]
    if len(arrays) == 1:
        return first
    if other := next((array for array in arrays if array.times.dtype != first.times.dtype), None):
        raise DataError(f"Only one of {first.label} and {other.label} has dates as times.\nGive both of them dates.")
    times = np.unique(np.concatenate([array.times for array in arrays]))
    stations = pd.Index(dict.fromkeys(station for array in arrays for station in array.stations))
    merged = StationArray(f"{first.label} and {len(arrays) - 1} more", first.stem, times, list(stations))
    check_array_size(merged.label, len(times), len(stations), len({name for array in arrays for name in array.values}))
    for array in arrays:
        rows, columns = times.searchsorted(array.times), stations.get_indexer(pd.Index(array.stations))
        for target, source, shape, index in (
            (merged.values, array.values, (len(times), len(stations)), np.ix_(rows, columns)),
            (merged.static_values, array.static_values, (len(stations),), (columns,)),
        ):
            for name, values in source.items():
                if name not in target:
                    target[name] = np.full(shape, np.nan)
                existing = target[name][index]
                if (conflicts := (existing != values) & ~np.isnan(existing) & ~np.isnan(values)).any():
                    raise _make_conflict_error(arrays, array, name, existing, values, tuple(np.argwhere(conflicts)[0]))
                target[name][index] = np.where(np.isnan(values), existing, values)
        _merge_attrs(merged, array)
    return merged


def _make_conflict_error(
    arrays: Sequence[StationArray],
    array: StationArray,
    name: str,
    existing: np.ndarray,
    values: np.ndarray,
    index: tuple[int, ...],
) -> DataError:
    station = array.stations[index[-1]]
    time = array.times[index[0]] if len(index) == 2 else None
    other = next(
        candidate
        for candidate in arrays
        if name in candidate.values | candidate.static_values
        and station in candidate.stations
        and (time is None or time in candidate.times)
    )
    return DataError(
        f"{describe_value(name, station, time)} is {existing[index]} in {other.label}, but {values[index]} in "
        f"{array.label}.\n"
        "Remove one of them."
    )


def _merge_attrs(merged: StationArray, array: StationArray) -> None:
    for name, attrs in array.attrs.items():
        existing = merged.attrs.get(name, {})
        if units.has_unit_conflict(existing.get("units"), attrs.get("units")):
            raise DataError(
                f"{name} is in {attrs['units']} in {array.label}, but in {existing['units']} elsewhere.\n"
                "Convert them to one unit."
            )
        merged.attrs[name] = attrs | existing


def to_series_dataset(array: StationArray) -> xr.Dataset:
    fields = {name: ("time", values[:, 0], array.attrs.get(name)) for name, values in array.values.items()}
    return xr.Dataset(fields, {"time": array.times})


def to_station_dataset(array: StationArray) -> xr.Dataset:
    labels = np.array(array.stations)
    axes = {
        name: ("station", array.static_values[name], attrs)
        for name, attrs in _AXIS_ATTRS.items()
        if name in array.static_values
    }
    if axes and (lacks_coords := ~np.isfinite([values for _, values, _ in axes.values()]).all(0)).any():
        log.warning("%s: no coordinates for %s.", array.label, format_list(labels[lacks_coords], 10))
    fields = {
        name: (("time", "station")[-values.ndim :], values, array.attrs.get(name))
        for name, values in (array.values | array.static_values).items()
        if name not in axes
    }
    return xr.Dataset(fields, {"time": array.times, "station": labels, **axes})


def to_grid_dataset(array: StationArray) -> xr.Dataset | None:
    """Return `array` on a regular grid, or None unless its points share rows and columns and fill enough cells."""
    dims = ("lat", "lon") if "lat" in array.static_values else ("y", "x")
    first, second = (_fit_regular_axis(array.static_values[dim]) for dim in dims)
    if first is None or second is None:
        return None
    (rows, ys), (columns, xs) = first, second
    line_count = max(len(np.unique(rows)), len(np.unique(columns)))
    if len(rows) < max(1.5 * line_count, _MIN_FILLED_FRACTION * len(ys) * len(xs)):
        return None
    check_array_size(array.label, len(array.times), len(ys), len(xs), len(array.values))
    fields = {}
    for name, values in (array.values | array.static_values).items():
        if name not in dims:
            cells = np.full((*values.shape[:-1], len(ys), len(xs)), np.nan)
            cells[..., rows, columns] = values
            fields[name] = ("time", *dims)[-cells.ndim :], cells, array.attrs.get(name)
    axes = {dim: (dim, values, _AXIS_ATTRS[dim]) for dim, values in zip(dims, (ys, xs), strict=True)}
    return xr.Dataset(fields, {"time": array.times, **axes})


def _fit_regular_axis(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each position's index on an evenly spaced axis, and that axis, including unoccupied values."""
    unique_positions, codes = np.unique(positions, return_inverse=True)
    if len(unique_positions) < 2 or not np.isfinite(unique_positions).all():
        return None
    gaps = np.diff(unique_positions)
    indices = np.r_[0, np.cumsum((gaps / np.median(gaps[gaps < 1.5 * gaps.min()])).round())]
    if indices[-1] >= 2 * len(unique_positions):
        return None
    axis, step = np.linspace(unique_positions[0], unique_positions[-1], int(indices[-1]) + 1, retstep=True)
    indices = indices.astype(int)
    if abs(axis[indices] - unique_positions).max() > _SPACING_TOLERANCE * step:
        return None
    axis[indices] = unique_positions
    return indices[codes], axis
