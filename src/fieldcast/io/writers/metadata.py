"""Forecast metadata shared by the writers: CF attributes, georeferencing, probabilistic variables and text labels.

The quantiles and members of a target are the variables `<name>_quantile` and `<name>_member`.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.io import units
from fieldcast.io.coordinates import (
    LATITUDE_ATTRS,
    LONGITUDE_ATTRS,
    PROJECTED_NAMES,
    get_geographic_axis,
    get_projected_axis,
    is_crs,
)

WGS84 = {
    "grid_mapping_name": "latitude_longitude",
    "semi_major_axis": 6378137.0,
    "inverse_flattening": 298.257223563,
    "longitude_of_prime_meridian": 0.0,
    "crs_wkt": 'GEOGCS["WGS 84",DATUM["WGS_1984",SPHEROID["WGS 84",6378137,298.257223563]],PRIMEM["Greenwich",0],'
    'UNIT["degree",0.0174532925199433],AXIS["Latitude",NORTH],AXIS["Longitude",EAST],AUTHORITY["EPSG","4326"]]',
}
_METERS_PER_UNIT = {"m": 1.0, "km": 1000.0, "ft": 0.3048, "foot": 0.3048, "feet": 0.3048, "ussurveyfoot": 1200 / 3937}

_GEOGRAPHIC_AXES = {"y": "latitude", "x": "longitude"}

_PROBABILISTIC_DIM_ATTRS = {
    "quantile": {"long_name": "probability of a value at or below the quantile", "units": "1"},
    "member": {"standard_name": "realization", "units": "1"},
}


def encode_time_metadata(forecast: xr.Dataset) -> xr.Dataset:
    """Encode durations as integers in the largest exact unit, and record a cftime calendar, for non-CF formats."""
    for name, coord in forecast.coords.items():
        if coord.dtype.kind == "m":
            numbers = xr.coders.CFTimedeltaCoder().encode(xr.Variable(coord.dims, coord.values))
            attrs = coord.attrs | {"units": numbers.attrs["units"]}
            forecast = forecast.assign_coords({name: (coord.dims, numbers.values, attrs)})
    if "time" in forecast.coords and (calendar := getattr(forecast["time"].values.flat[0], "calendar", None)):
        forecast = forecast.assign_attrs(calendar=calendar)
    return forecast


def format_values(values: np.ndarray, separator: str = "T") -> list[str]:
    """Format `values` as text. Dates of any calendar use ISO 8601, with `separator` before the time of day."""
    values = values.ravel()
    if values.dtype.kind == "M":
        unit: Any = "s" if (values == values.astype("datetime64[s]")).all() else "us"
        return [timestamp.replace("T", separator) for timestamp in np.datetime_as_string(values, unit)]
    return [_format_value(value, separator) for value in values]


def _format_value(value: Any, separator: str) -> str:
    if hasattr(value, "calendar"):
        return value.isoformat(separator)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def serialize_attrs(attrs: Mapping[Any, Any]) -> str:
    return json.dumps(attrs, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))


def make_unique_name(name: str, used_names: set[object]) -> str:
    """Append underscores to `name` until it is not in `used_names`."""
    while name in used_names:
        name += "_"
    return name


def find_crs_name(forecast: xr.Dataset) -> str | None:
    """Return the name of the CRS variable, preferring one that a field references."""
    names = [str(name) for name, variable in forecast.variables.items() if is_crs(variable.attrs)]
    referenced = [(field.attrs | field.encoding).get("grid_mapping") for field in forecast.data_vars.values()]
    return min(names, key=lambda name: name not in referenced, default=None)


def find_horizontal_axes(forecast: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray] | None:
    """Return the (y, x) coordinates of a grid, stations or a single point, preferring dimension coordinates."""
    numeric = [coord for coord in forecast.coords.values() if coord.ndim <= 1 and coord.dtype.kind in "iuf"]
    y, x = _find_axis_coord(numeric, "y"), _find_axis_coord(numeric, "x")
    return None if y is None or x is None else (y, x)


def _find_axis_coord(coords: list[xr.DataArray], axis: str) -> xr.DataArray | None:
    """Return the coordinate along `axis`, preferring a dimension's, then a non-scalar, then a projected one."""

    def is_projected(coord: xr.DataArray) -> bool:
        return get_projected_axis(coord.name, coord.attrs) == axis

    def rank_coord(coord: xr.DataArray) -> tuple[bool, bool, bool]:
        return coord.name not in coord.dims, coord.ndim == 0, not is_projected(coord)

    candidates = [coord for coord in coords if _is_degrees(coord, axis) or is_projected(coord)]
    return min(candidates, key=rank_coord, default=None)


def is_geographic(y: xr.DataArray, x: xr.DataArray) -> bool:
    """Return whether `y` and `x` are true latitude and longitude, not rotated or projected axes with those names."""
    for axis, coord in (("y", y), ("x", x)):
        is_projected = coord.attrs.get("standard_name") in PROJECTED_NAMES[axis]
        if is_projected or get_meters_per_unit(coord) or is_in_radians(coord) or not _is_degrees(coord, axis):
            return False
    return not (np.abs(y.values) > 90.001).any()


def is_curvilinear(forecast: xr.Dataset) -> bool:
    """Return whether a latitude or longitude varies along both axes."""
    return any(coord.ndim > 1 and get_geographic_axis(coord.name, coord.attrs) for coord in forecast.coords.values())


def get_meters_per_unit(coord: xr.DataArray) -> float | None:
    """Return the meters per unit of `coord`, or None if its unit is not a length."""
    return _METERS_PER_UNIT.get(units.normalize_units(coord.attrs.get("units")))


def is_in_radians(coord: xr.DataArray) -> bool:
    return str(coord.attrs.get("units")).startswith("rad")


def _is_degrees(coord: xr.DataArray, axis: str) -> bool:
    return get_geographic_axis(coord.name, coord.attrs) == _GEOGRAPHIC_AXES[axis]


def iter_probabilistic_variables(forecast: xr.Dataset) -> Iterator[tuple[str, str, str]]:
    """Yield (variable name, target name, dimension) for each quantile or member variable."""
    for name, field in forecast.data_vars.items():
        target, _, dim = str(name).rpartition("_")
        if target and dim in _PROBABILISTIC_DIM_ATTRS and dim in field.dims:
            yield str(name), target, dim


def annotate_probabilistic_variables(forecast: xr.Dataset) -> None:
    """Add CF attributes, in place, to the quantile and member dimensions, and link their variables to the targets."""
    for name, target, dim in iter_probabilistic_variables(forecast):
        if dim in forecast.coords and forecast[dim].dtype.kind in "iuf":
            forecast[dim].attrs = _PROBABILISTIC_DIM_ATTRS[dim] | forecast[dim].attrs
        if target in forecast.data_vars and " " not in name:  # CF lists names with spaces between them
            attrs = forecast[target].attrs
            listed = [
                variable_name
                for variable_name in str(attrs.get("ancillary_variables", "")).split()
                if variable_name in forecast
            ]
            attrs["ancillary_variables"] = " ".join(dict.fromkeys([*listed, name]))


def unstack_probabilistic_variables(forecast: xr.Dataset) -> xr.Dataset:
    """Return `forecast` with one variable per quantile and member, such as `t2m_q0.05` and `t2m_m3`."""
    fields = {name: field.variable for name, field in forecast.data_vars.items()}
    used_names: set[object] = {*forecast.variables, *forecast.dims}
    for name, target, dim in iter_probabilistic_variables(forecast):
        variable = fields.pop(name)
        for index, label in enumerate(_format_labels(forecast[dim])):
            layer = variable.isel({dim: index})
            layer.attrs = variable.attrs | {"target": target, dim: label}
            fields[layer_name := make_unique_name(f"{target}_{dim[0]}{label}", used_names)] = layer
            used_names.add(layer_name)
    dims = {dim for field in fields.values() for dim in field.dims}
    coords = {name: coord.variable for name, coord in forecast.coords.items() if set(coord.dims) <= dims}
    return xr.Dataset(fields, coords, forecast.attrs)


def _format_labels(coord: xr.DataArray) -> list[str]:
    """Format `coord` as text, without the rounding error of a level such as 3 * 0.05."""
    return [f"{float(text):.12g}" if coord.dtype.kind == "f" else text for text in format_values(coord.values)]


def add_cf_metadata(forecast: xr.Dataset) -> xr.Dataset:
    """Return a shallow copy with CF attributes for its CRS, stations, quantiles and members, and no input packing."""
    forecast = _with_crs(forecast.copy())
    for name, variable in forecast.variables.items():
        variable.encoding = {"_FillValue": None} if name in forecast.coords else {}  # CF has no missing coordinates
    annotate_probabilistic_variables(forecast)
    if "station" in forecast.dims:
        forecast.attrs["featureType"] = "timeSeries"
        if "station" in forecast.coords:
            forecast["station"].attrs["cf_role"] = "timeseries_id"
    return forecast


def prepare_cf_storage(forecast: xr.Dataset) -> xr.Dataset:
    """Convert pandas extension dtypes and demote coordinates with spaces in their names, for NetCDF and Zarr."""
    coords = forecast.coords.items()
    converted = {
        name: (coord.dims, np.asarray(coord), coord.attrs)
        for name, coord in coords
        if not isinstance(coord.dtype, np.dtype)
    }
    names_with_spaces = [name for name in forecast.coords if " " in str(name) and name not in forecast.dims]
    return forecast.assign_coords(converted).reset_coords(names_with_spaces)


def _with_crs(forecast: xr.Dataset) -> xr.Dataset:
    name, axes = find_crs_name(forecast), find_horizontal_axes(forecast)
    is_rotated = name is not None and "rotated" in str(forecast[name].attrs.get("grid_mapping_name"))
    if axes and is_geographic(*axes) and not is_rotated:
        for axis, attrs in zip(axes, (LATITUDE_ATTRS, LONGITUDE_ATTRS), strict=True):
            forecast[axis.name].attrs.update(attrs)
        if name is None:
            name = make_unique_name("crs", {*forecast.variables, *forecast.dims})
            forecast = forecast.assign_coords({name: ((), 0, WGS84)})
    if name is None:
        return forecast
    forecast = forecast.set_coords(name)
    for field in forecast.data_vars.values():
        field.attrs["grid_mapping"] = name
    return forecast
