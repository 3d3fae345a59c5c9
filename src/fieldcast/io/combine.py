"""Combine datasets: concatenate the segments of each variable, then merge the variables on one time axis."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.core.errors import DataError
from fieldcast.core.time_axis import DAY, Calendar, format_time, infer_time_axis, to_time_indices
from fieldcast.io import units
from fieldcast.io.coordinates import TIME_BOUNDS, is_crs, is_layer, strip_grid_suffix

log = logging.getLogger("fieldcast")


class VariableSegment(NamedTuple):
    """The data of one variable from one source."""

    source: str
    field: xr.DataArray


def concatenate_parts(parts: list[tuple[str, xr.Dataset]]) -> list[xr.DataArray]:
    """Return each variable in time order, from (source label, normalized dataset) pairs."""
    segments: dict[Hashable, list[VariableSegment]] = defaultdict(list)
    for source, part in parts:
        for name, field in part.data_vars.items():
            segments[name].append(VariableSegment(source, field))
    return [_concatenate_segments(variable_segments) for variable_segments in segments.values()]


def drop_overlap(parts: list[tuple[str, xr.Dataset]], keep: str) -> list[tuple[str, xr.Dataset]]:
    """Keep each time step only in the part that starts "first" or "last", according to `keep`."""
    starts = [_get_instants(part).min() if "time" in part.dims else 0 for _, part in parts]
    order = np.argsort(starts, kind="stable")
    instants_by_layer: dict[object, set[float]] = defaultdict(set)
    selected: dict[int, list[tuple[str, xr.Dataset]]] = {}
    for index in order if keep == "first" else order[::-1]:
        source, part = parts[index]
        selected[index] = []
        for name, field in part.data_vars.items():
            if "time" in field.dims:
                instants = pd.Index(_get_instants(part))
                labels = (_get_labels(VariableSegment(source, field), layer) for layer in _list_layer_coords(field))
                used_instants = instants_by_layer[name, *labels]
                is_duplicate = instants.duplicated("first" if keep == "first" else "last")
                is_new = ~is_duplicate & [instant not in used_instants for instant in instants]
                used_instants.update(instants)
                field = field if is_new.all() else field.isel(time=is_new)
            if field.size:
                selected[index].append((source, field.to_dataset().assign_attrs(part.attrs)))
    return [part for index in sorted(selected) for part in selected[index]]


def _get_instants(part: xr.Dataset) -> np.ndarray:
    times = part.variables["time"].values
    return Calendar.from_times(times).to_instants(times)


def _concatenate_segments(segments: list[VariableSegment]) -> xr.DataArray:
    """Concatenate the segments of one variable along time and along stations, levels or members."""
    dim = _find_split_coord(segments) if len(segments) > 1 else None
    if dim is None:
        return _concatenate_in_time(segments)
    groups = defaultdict(list)
    for segment in segments:
        groups[_get_labels(segment, dim)].append(segment)
    labels = [label for group in groups for label in group]
    if len(set(labels)) < len(labels):
        return _concatenate_in_time(_reindex_to_all_stations(segments) if dim == "station" else segments)
    layers = [VariableSegment(group[0].source, _concatenate_segments(group)) for group in groups.values()]
    first = layers[0].field
    axis = sum(name in first.dims for name in ("sample", "time"))
    layers = [
        VariableSegment(source, field if dim in field.dims else field.expand_dims(dim, axis))
        for source, field in layers
    ]
    for layer in layers[1:]:
        first_layer, other_layer = (
            VariableSegment(source, field.isel({dim: 0}, drop=True)) for source, field in (layers[0], layer)
        )
        _check_compatible(first_layer, other_layer, compare_values=False)
    fields = [layer.field for layer in layers]
    if "time" in first.dims and not all(field.indexes["time"].equals(first.indexes["time"]) for field in fields):
        fields = [field.drop_vars(TIME_BOUNDS, errors="ignore") for field in fields]
    # The grids are equal up to rounding, which an outer join would treat as different cells.
    grid = {name: fields[0][name].variable for name in fields[0].indexes if name not in ("time", dim)}
    joined = xr.concat(
        [field.assign_coords(grid) for field in fields], dim, coords="minimal", compat="override", join="outer"
    )
    return joined if dim == "station" else joined.sortby(dim)


def _get_labels(segment: VariableSegment, dim: Hashable) -> tuple[object, ...]:
    labels = np.atleast_1d(segment.field.coords.variables[dim].values)
    return tuple((labels.astype(np.float32) if labels.dtype.kind == "f" else labels).tolist())


def _list_layer_coords(field: xr.DataArray) -> list[Hashable]:
    """Return the names of the station, level, member and channel coordinates of `field`."""
    return [
        name
        for name, label in field.coords.variables.items()
        if label.dims in ((), (name,))
        and (name == "station" or is_layer(name, field.dims) or _is_vertical(name, label))
    ]


def _is_vertical(name: Hashable, label: xr.Variable) -> bool:
    return str(name).lower() == "z" or label.attrs.get("axis") == "Z" or "positive" in label.attrs


def _find_split_coord(segments: list[VariableSegment]) -> Hashable | None:
    """Return the station, level or member coordinate in which `segments` differ, if any."""
    for name in _list_layer_coords(segments[0].field):
        is_shared = all(name in segment.field.coords for segment in segments)
        if is_shared and len({_get_labels(segment, name) for segment in segments}) > 1:
            return name
    return None


def _reindex_to_all_stations(segments: list[VariableSegment]) -> list[VariableSegment]:
    """Reindex `segments` to the union of their stations, which can change between periods."""
    station_coords = [segment.field["station"].coords.to_dataset() for segment in segments]
    all_stations = xr.concat(station_coords, "station", data_vars="minimal", coords="minimal", compat="override")
    all_stations = all_stations.drop_duplicates("station")
    for segment, segment_stations in zip(segments, station_coords, strict=True):
        reference = all_stations.sel(station=segment_stations["station"])
        for name in segment_stations.coords:
            if name in ("lat", "lon", "x", "y") and _has_coord_mismatch(name, segment_stations, reference):
                raise DataError(
                    f"A station has a different {name} in {segment.source} than in earlier files.\n"
                    "Correct the coordinate."
                )
    return [
        VariableSegment(
            source, field.reindex(station=all_stations["station"].values).assign_coords(all_stations.coords)
        )
        for source, field in segments
    ]


def _concatenate_in_time(segments: list[VariableSegment]) -> xr.DataArray:
    first = segments[0]
    for segment in segments[1:]:
        _check_compatible(first, segment)
    if "time" not in first.field.dims:
        return first.field
    field = first.field
    if len(segments) > 1:
        stacked = xr.Variable.concat([segment.field.variable for segment in segments], "time")
        coords = {name: coord for name, coord in field.coords.variables.items() if "time" not in coord.dims}
        for name in ("time", *TIME_BOUNDS):
            if all(name in segment.field.coords for segment in segments):
                timestamps = [segment.field.coords.variables[name].values for segment in segments]
                coords[name] = xr.Variable("time", np.concatenate(timestamps))
        field = xr.DataArray(stacked, coords, name=field.name)
        field.encoding = first.field.encoding
    index = field.indexes["time"]
    return field if index.is_monotonic_increasing and index.is_unique else _sort_and_deduplicate(field, segments)


def _check_compatible(first: VariableSegment, other: VariableSegment, compare_values: bool = True) -> None:
    """Raise DataError if two segments differ in dimensions, coordinates, units, calendar or static values."""
    first_field, other_field = first.field, other.field
    if {**first_field.sizes, "time": 0} != {**other_field.sizes, "time": 0} or first_field.dims != other_field.dims:
        difference = f"dimensions, {dict(first_field.sizes)} and {dict(other_field.sizes)}"
    elif mismatched := [name for name in first_field.coords if _has_coord_mismatch(name, first_field, other_field)]:
        difference = f"{mismatched[0]} coordinates"
    elif units.has_unit_conflict(first_field.attrs.get("units"), other_field.attrs.get("units")):
        difference = f"units, {first_field.attrs['units']} and {other_field.attrs['units']}"
    elif "time" not in first_field.dims:
        is_equal = not compare_values or first_field.variable.equals(other_field.variable)
        difference = "" if is_equal else "values, and no time coordinate to distinguish them"
    else:
        calendars = [
            Calendar.from_times(field.coords.variables["time"].values).cf_name for field in (first_field, other_field)
        ]
        difference = f"calendars, {calendars[0]} and {calendars[1]}" if calendars[0] != calendars[1] else ""
    if difference:
        raise DataError(
            f"{first.source} and {other.source} hold {first_field.name} with different {difference}.\n"
            "Pass only files that belong to one series."
        )


def _has_coord_mismatch(
    name: Hashable, reference: xr.DataArray | xr.Dataset, candidate: xr.DataArray | xr.Dataset
) -> bool:
    """Return whether the coordinate `name` differs by more than float32 rounding."""
    if name in ("time", *TIME_BOUNDS) or name not in candidate.coords:
        return False
    reference_coord, candidate_coord = reference.coords.variables[name], candidate.coords.variables[name]
    if is_crs(reference_coord.attrs):
        text_keys = {"crs_wkt", "spatial_ref", "GeoTransform"}
        shared_keys = (reference_coord.attrs.keys() & candidate_coord.attrs.keys()) - text_keys
        return not all(
            np.array_equal(reference_coord.attrs[key], candidate_coord.attrs[key])
            for key in shared_keys
            if not key.endswith("name")
        )
    if not reference_coord.ndim or "time" in reference_coord.dims:
        return False
    first, second = reference_coord.values, candidate_coord.values
    if first.dtype.kind == second.dtype.kind == "f":
        return not np.allclose(first, second, rtol=0, atol=2e-7 * np.nanmax(np.abs(first)), equal_nan=True)
    return not np.array_equal(first, second)


def _sort_and_deduplicate(field: xr.DataArray, segments: list[VariableSegment]) -> xr.DataArray:
    """Sort by time and drop duplicate steps, which must be equal up to their packing precision."""
    times, first_indices, inverse = np.unique(field["time"].values, return_index=True, return_inverse=True)
    duplicates = np.setdiff1d(np.arange(len(inverse)), first_indices)
    if len(duplicates) and field.dtype.kind in "biuf":
        originals = first_indices[inverse[duplicates]]
        scale_factor = max(float(segment.field.encoding.get("scale_factor", 0)) for segment in segments)
        original_values, duplicate_values = (
            field.variable.isel(time=steps).astype(float) for steps in (originals, duplicates)
        )
        is_close = abs(original_values - duplicate_values) <= scale_factor + 1e-6 * abs(original_values)
        is_equal = is_close | (original_values.isnull() & duplicate_values.isnull())
        differing = np.flatnonzero(~is_equal.all([dim for dim in field.dims if dim != "time"]).values)
        if len(differing):
            sources = np.repeat(
                [segment.source for segment in segments], [segment.field.sizes["time"] for segment in segments]
            )
            duplicate, original = duplicates[differing[0]], originals[differing[0]]
            raise DataError(
                f"{field.name} has two different fields for {format_time(times[inverse[duplicate]])}, "
                f"in {' and '.join(dict.fromkeys(sources[[original, duplicate]]))}.\n"
                "Remove one of them; in grid files, overlap='first' or 'last' chooses one."
            )
    return field.isel(time=first_indices)


def merge_fields(fields: list[xr.DataArray], attrs: Mapping[Any, Any], is_ordered: bool) -> xr.Dataset:
    """Merge `fields` into one Dataset on one time axis, without changing any value.

    The reference field supplies the timestamps and keeps its dimension names. It is the first field if `is_ordered` (by
    the user), and otherwise the first on the most common grid.
    """
    names = [field.name for field in fields]
    if not is_ordered:
        shapes = Counter(field.shape for field in fields if field.ndim > 2)
        fields = sorted(fields, key=lambda field: ("time" not in field.dims, -shapes[field.shape]))
    fields = _rename_conflicting_dims(_align_stations(fields))
    reference = next((field for field in fields if field.sizes.get("time", 0) > 1), None)
    if reference is not None:
        fields = [_align_times(reference, field) if "time" in field.dims else field for field in fields]
    # "minimal" drops labels on which variables differ, such as the heights of 2 m temperature and 10 m wind.
    dataset = xr.merge(fields, join="outer", compat="minimal", combine_attrs="override")
    dataset.attrs = dict(attrs)
    return dataset[names] if list(dataset.data_vars) != names else dataset


def _align_stations(fields: list[xr.DataArray]) -> list[xr.DataArray]:
    """Reindex the fields that share a station with the first to one station list, with common coordinates."""
    station_indexes = {
        index: field.indexes["station"] for index, field in enumerate(fields) if "station" in field.indexes
    }
    overlapping = [
        index for index, labels in station_indexes.items() if labels.isin(station_indexes[min(station_indexes)]).any()
    ]
    if len(overlapping) < 2:
        return fields
    labels = station_indexes[overlapping[0]].append([station_indexes[index] for index in overlapping[1:]]).unique()
    fields = [
        field.reindex(station=labels) if index in overlapping and not station_indexes[index].equals(labels) else field
        for index, field in enumerate(fields)
    ]
    station_coords: dict[Hashable, xr.Variable] = {}
    for index in overlapping:
        for name, label in fields[index].coords.variables.items():
            if label.dims == ("station",) and name != "station":
                existing = station_coords.get(name)
                station_coords[name] = label if existing is None else existing.where(existing.notnull(), label)
    return [
        field.assign_coords(station_coords) if index in overlapping else field for index, field in enumerate(fields)
    ]


def _rename_conflicting_dims(fields: list[xr.DataArray]) -> list[xr.DataArray]:
    """Rename a dimension or coordinate that conflicts with an earlier one to `<name>_grid2`, and so on."""
    versions_by_name: dict[str, list[xr.Variable]] = {}
    separated = []
    for field in fields:
        names: dict[Hashable, str] = {}
        for name in dict.fromkeys([*field.dims, *field.coords]):
            coord = field.coords.variables[name] if name in field.coords else field[name].variable
            if not coord.ndim or "time" in coord.dims:
                continue
            if coord.dims != (name,):
                coord = xr.Variable([names[dim] for dim in coord.dims], coord.data)
            versions = versions_by_name.setdefault(strip_grid_suffix(name), [])
            matches = (_is_same_coord(version, coord, coord.dims == (name,)) for version in versions)
            index = next((index for index, is_match in enumerate(matches) if is_match), len(versions))
            if index == len(versions):
                versions.append(coord)
            elif name in field.coords and versions[index].dtype != coord.dtype:
                field = field.assign_coords({name: field[name].variable.copy(data=versions[index].values)})
            names[name] = strip_grid_suffix(name) + (f"_grid{index + 1}" if index else "")
        renames = {old: new for old, new in names.items() if old != new}
        separated.append(field.to_dataset().rename(renames)[field.name] if renames else field)
    return separated


def _is_same_coord(first: xr.Variable, second: xr.Variable, is_dimension: bool) -> bool:
    """Return whether two coordinates are equal. If `is_dimension`, their `_grid<n>` suffixes may differ."""
    if first.shape != second.shape or (
        first.dims != second.dims
        and not (is_dimension and strip_grid_suffix(first.dims[0]) == strip_grid_suffix(second.dims[0]))
    ):
        return False
    if first.dtype != second.dtype and first.dtype.kind == second.dtype.kind == "f":
        return np.array_equal(first.values.astype(np.float32), second.values.astype(np.float32), equal_nan=True)
    return xr.Variable(first.dims, second.data).equals(first.to_base_variable())


def _align_times(reference: xr.DataArray, field: xr.DataArray) -> xr.DataArray:
    """Assign the timestamps of `reference` to `field`.

    Daily or monthly steps match regardless of the timestamp within the day or month. Any other difference raises
    DataError.
    """
    reference_times, field_times = reference["time"].values, field["time"].values
    if reference_times.dtype == field_times.dtype and reference.indexes["time"].equals(field.indexes["time"]):
        return field
    if (
        len(field_times) == 1
        and field.name != reference.name
        and not np.isin(field_times.astype(str), reference_times.astype(str)).any()
    ):
        log.warning("%s has the single time %s, so it is taken as constant.", field.name, format_time(field_times[0]))
        return field.isel(time=0, drop=True).drop_vars(TIME_BOUNDS, errors="ignore")
    try:
        time_axis = infer_time_axis(reference_times)
        aligned_times = field_times
        if time_axis.step == DAY and len(field_times) > 1 and infer_time_axis(field_times).step == DAY:
            field_axis = infer_time_axis(field_times)
            midnights = field_axis.to_instants(to_time_indices(field_axis, field_times)) // DAY * DAY
            aligned_times = field_axis.calendar.to_times(midnights + int(time_axis.epoch % DAY))
        elif time_axis.is_monthly and (calendar := Calendar.from_times(field_times)).name != "number":
            instants = calendar.to_instants(field_times)
            aligned_times = time_axis.calendar.to_times(
                time_axis.calendar.get_month_anchors(calendar.to_months(instants), "start")
            )
            if len(np.unique(aligned_times)) < len(aligned_times):
                raise DataError("several steps in one month")
        time_indices = to_time_indices(time_axis, aligned_times)
    except DataError as error:
        raise DataError(
            f"{reference.name} ({_describe_time_steps(reference_times)}) and {field.name} "
            f"({_describe_time_steps(field_times)}) are not on the same time steps.\n"
            "Align them with `resample`, or select variables with `target` or `variables`."
        ) from error
    timestamps, reference_indices = time_axis.to_times(time_indices), to_time_indices(time_axis, reference_times)
    timestamps[np.isin(time_indices, reference_indices)] = reference_times[np.isin(reference_indices, time_indices)]
    for step in range(min(len(field_times), 24)):
        original, aligned = format_time(field_times[step]), format_time(timestamps[step])
        if original != aligned:
            log.warning("%s takes the time stamps of %s: %s becomes %s.", field.name, reference.name, original, aligned)
            break
    return field.assign_coords(time=timestamps)


def _describe_time_steps(times: np.ndarray) -> str:
    try:
        time_axis = infer_time_axis(times)
    except DataError:
        return f"uneven, from {format_time(times[0])}"
    return f"every {time_axis.step_label} from {format_time(times[0])}, {time_axis.calendar.cf_name} calendar"
