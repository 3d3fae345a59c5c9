"""Normalize a dataset: identify its time axis and order its dimensions."""

import re
from collections.abc import Hashable
from contextlib import suppress

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.core.errors import DataError, format_list
from fieldcast.io.coordinates import TIME_BOUNDS, find_horizontal_coords, is_crs, is_layer
from fieldcast.io.grids import crs, era5
from fieldcast.io.grids.dates import decode_times, is_date
from fieldcast.io.grids.stations import normalize_stations

_TIME_NAMES = ("valid_time", "time", "times", "t", "date", "datetime", "timestep")
_POSITION_PATTERN = re.compile(r"x?(lat|lon|long)(itude)?(_[uvm])?", re.IGNORECASE)
_SPATIAL_DIM_PATTERN = re.compile(
    r"[xyij]|[rn]?(lat|lon)\w*|station|(south_north|west_east)(_stag)?|row|col(umn)?", re.IGNORECASE
)


def normalize_dataset(dataset: xr.Dataset) -> xr.Dataset:
    """Return `dataset` over (sample, time, other dimensions, space), without time-varying coordinates except bounds."""
    variables = dataset.variables
    bounds_names = [get_bounds_name(variable) for variable in variables.values()]
    auxiliary = [key for key, variable in variables.items() if is_crs(variable.attrs) or key in bounds_names]
    if not set(auxiliary) <= set(dataset.coords):
        dataset = dataset.set_coords(auxiliary)
    dataset = normalize_stations(era5.merge_versions(era5.annotate_mars_class(_with_global_crs(dataset))))
    name = find_time_coord(dataset)
    return _order_dims(dataset if name is None else _normalize_time(dataset, name))


def _with_global_crs(dataset: xr.Dataset) -> xr.Dataset:
    """Copy a PROJ string from the global attributes to a coordinate, so that each variable retains it."""
    candidates = (str(dataset.attrs.get(name)) for name in ("proj4", "proj4_params", "proj4string", "projection"))
    projection = next((text for text in candidates if text.startswith("+proj=")), None)
    if not projection or any(is_crs(variable.attrs) for variable in dataset.variables.values()):
        return dataset
    if axes := find_horizontal_coords(dataset.coords, geographic=False):
        projection_in_meters = crs.convert_radii_to_meters(projection)
        # If the radii are in kilometers, axes without units could be in meters or kilometers.
        if projection_in_meters == projection or all(dataset[axis].attrs.get("units") for axis in axes):
            with suppress(RuntimeError):  # raised by pyproj for an invalid projection
                return dataset.assign_coords(spatial_ref=crs.build_grid_mapping(projection_in_meters))
    return dataset


def get_bounds_name(variable: xr.Variable) -> str | None:
    name = variable.attrs.get("bounds", variable.encoding.get("bounds"))
    return name if isinstance(name, str) else None


def find_time_coord(dataset: xr.Dataset) -> Hashable | None:
    """Return the name of the time coordinate, preferring dates to numbers, axes to scalars, and valid time."""
    candidates = {}
    for name in dict.fromkeys([*dataset.variables, *dataset.dims]):
        variable = dataset.variables[name] if name in dataset.variables else dataset[name].variable
        if variable.ndim > 1:
            continue
        lower_name, attrs = str(name).lower(), variable.attrs
        is_time_text = variable.dtype.kind in "SUO" and lower_name in _TIME_NAMES
        has_dates = is_date(variable) or " since " in str(attrs.get("units"))
        has_dates = has_dates or (is_time_text and decode_times(name, variable).dtype.kind == "M")
        has_time_name = lower_name in _TIME_NAMES and (has_dates or name in dataset.dims)
        is_declared = attrs.get("standard_name") == "time" or attrs.get("axis") == "T"
        if has_time_name or is_declared or (has_dates and name in dataset.dims):
            rank = _TIME_NAMES.index(lower_name) if has_time_name else len(_TIME_NAMES)
            candidates[name] = (not has_dates, variable.size == 1, rank)
    return min(candidates, key=candidates.__getitem__, default=None)


def _normalize_time(dataset: xr.Dataset, name: Hashable) -> xr.Dataset:
    """Convert the coordinate `name` to a decoded `time` dimension with its bounds."""
    time_coord = dataset[name].variable
    times = _decode_time_coord(name, time_coord)
    bounds = _extract_time_bounds(dataset, time_coord, times)
    dataset = _drop_time_from_positions(dataset, time_coord.dims)
    labels = [
        key for key, label in dataset.variables.items() if _is_time_metadata(key, label, dataset, time_coord.dims)
    ]
    dataset = dataset.drop_vars([*labels, name], errors="ignore")
    if time_coord.ndim == 0:
        fields = {key: field.expand_dims("time") for key, field in dataset.data_vars.items() if field.ndim}
        dataset = dataset.assign(fields)
    elif time_coord.dims != ("time",) and time_coord.dims[0] in dataset.dims:
        dataset = dataset.squeeze([dim for dim in ("time",) if dataset.sizes.get(dim) == 1])
        dataset = dataset.rename_dims({time_coord.dims[0]: "time"})
    return dataset.assign_coords({"time": times} | {key: ("time", edge) for key, edge in bounds.items()})


def _is_time_metadata(name: Hashable, variable: xr.Variable, dataset: xr.Dataset, dims: tuple[Hashable, ...]) -> bool:
    """Return whether `variable` is a timestamp, a bound or a label such as `expver`, unknown for future steps."""
    is_along_time = name in dataset.coords and not set(dims).isdisjoint(variable.dims)
    return is_along_time or is_date(variable) or (variable.dtype.kind == "m" and variable.ndim == 0) or name == "time"


def _decode_time_coord(name: Hashable, time_coord: xr.Variable) -> np.ndarray:
    values = decode_times(name, time_coord)
    if not len(values):
        raise DataError(f"The time axis {name!r} has no steps.\nCheck the period that you selected.")
    if values.dtype.kind not in "iufM" and not is_date(xr.Variable((), values[:1].reshape(()))):
        raise DataError(
            f"The time axis {name!r} holds {format_list(values[:2])}, which are neither dates nor numbers.\n"
            "Convert it with pandas.to_datetime, and pass the Dataset."
        )
    if pd.isna(values).any():
        raise DataError(f"The time axis {name!r} has a missing value.\nSet the time of that step, or drop it.")
    return values.astype(np.int64) if values.dtype.kind in "iu" else values


def _extract_time_bounds(dataset: xr.Dataset, time_coord: xr.Variable, times: np.ndarray) -> dict[str, np.ndarray]:
    """Return time bounds from an earlier `read`, from CF bounds, or from a radar accumulation's `start_time`."""
    variables = dataset.variables
    bounds_key = next(
        (key for key in (get_bounds_name(time_coord), "time_bnds", "time_bounds") if key in variables), None
    )
    if all(key in variables and variables[key].dims == time_coord.dims for key in TIME_BOUNDS):
        edges = [np.atleast_1d(variables[key].values) for key in TIME_BOUNDS]
    elif (
        bounds_key
        and variables[bounds_key].size == 2 * len(times)
        and set(time_coord.dims) <= set(variables[bounds_key].dims)
    ):
        pairs = decode_times(bounds_key, variables[bounds_key].transpose(*time_coord.dims, ...), time_coord.attrs)
        edges = list(pairs.reshape(-1, 2).T)
    elif "start_time" in variables and variables["start_time"].dims == time_coord.dims:
        edges = [np.atleast_1d(variables["start_time"].values), times]
    else:
        return {}
    is_valid = all(edge.dtype.kind == times.dtype.kind in "MO" and not pd.isna(edge).any() for edge in edges)
    return dict(zip(TIME_BOUNDS, edges, strict=True)) if is_valid else {}


def _drop_time_from_positions(dataset: xr.Dataset, dims: tuple[Hashable, ...]) -> xr.Dataset:
    """Remove the time dimension from latitudes and longitudes, which WRF repeats at every step."""
    for name, variable in list(dataset.variables.items()):
        if dims and variable.ndim > 1 and dims[0] in variable.dims and _POSITION_PATTERN.fullmatch(str(name)):
            first, last = (variable.isel({dims[0]: index}).compute() for index in (0, -1))
            if not first.equals(last):
                raise DataError(f"{name} changes with time, so the grid moves.\nRegrid the data to a fixed grid.")
            dataset = dataset.drop_vars([name]).assign_coords({name: first})
    return dataset


def _order_dims(dataset: xr.Dataset) -> xr.Dataset:
    """Transpose each variable to (sample, time, layers, other dimensions, space)."""

    def rank_dim(dim: Hashable, sort_spatial: bool) -> int:
        if dim in ("sample", "time"):
            return -2 if dim == "sample" else -1
        if is_layer(dim, dataset.dims):
            return 0
        attrs = dataset.variables[dim].attrs if dim in dataset.variables else {}
        is_declared = attrs.get("axis") in ("X", "Y") or str(attrs.get("units")).startswith("degree")
        return 2 if sort_spatial and (is_declared or _SPATIAL_DIM_PATTERN.fullmatch(str(dim))) else 1

    transposed = {}
    for name in dataset.data_vars:
        variable = dataset.variables[name]
        # If only one of two spatial dimensions is recognized, sorting would swap them.
        sort_spatial = "station" in variable.dims or sum(rank_dim(dim, True) == 2 for dim in variable.dims) > 1
        order = tuple(sorted(variable.dims, key=lambda dim: rank_dim(dim, sort_spatial)))
        if order != variable.dims:
            transposed[name] = variable.transpose(*order)
    return dataset.assign(transposed) if transposed else dataset
