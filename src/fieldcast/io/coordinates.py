"""Classify coordinates and dimensions by their names and CF attributes."""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import xarray as xr

TIME_BOUNDS = ("time_start", "time_end")
"""Coordinates with the start and end of the interval that each time step represents."""

LATITUDE_ATTRS = {"standard_name": "latitude", "units": "degrees_north"}
LONGITUDE_ATTRS = {"standard_name": "longitude", "units": "degrees_east"}

_LEVEL_PATTERN = re.compile(r"(?!elev)\w*(level|lev)|isobaric\w*|depth|height|bottom_top")
_MEMBER_NAMES = ("member", "number", "realization", "realisation", "ens", "ensemble")
_GEOGRAPHIC_NAMES = {"latitude": ("lat", "latitude"), "longitude": ("lon", "long", "longitude")}
# The names, standard names and `axis` attributes of rotated and projected coordinates, in lower case.
PROJECTED_NAMES = {
    "y": {"y", "rlat", "northing", "grid_latitude", "projection_y_coordinate", "projection_y_angular_coordinate"},
    "x": {"x", "rlon", "easting", "grid_longitude", "projection_x_coordinate", "projection_x_angular_coordinate"},
}


def strip_grid_suffix(name: Hashable) -> str:
    """Return `name` without the `_grid<n>` suffix that distinguishes the dimensions of additional grids."""
    stem, separator, number = str(name).rpartition("_grid")
    return stem if separator and number.isdigit() else str(name)


def is_level(name: Hashable) -> bool:
    return bool(_LEVEL_PATTERN.fullmatch(strip_grid_suffix(name).lower()))


def is_member(name: Hashable) -> bool:
    return strip_grid_suffix(name).lower() in _MEMBER_NAMES


def is_layer(name: Hashable, dims: Collection[Hashable]) -> bool:
    """Return whether `name` denotes levels, members or channels. `height` is spatial if `dims` has `width`."""
    base_name = strip_grid_suffix(name).lower()
    if base_name == "height" and any(strip_grid_suffix(dim).lower() == "width" for dim in dims):
        return False
    return is_level(base_name) or is_member(base_name) or base_name in ("channel", "band")


def is_crs(attrs: Mapping[Any, Any]) -> bool:
    return "grid_mapping_name" in attrs or "crs_wkt" in attrs or "proj4_params" in attrs


def get_geographic_axis(name: Hashable, attrs: Mapping[Any, Any]) -> str | None:
    """Return "latitude", "longitude" or None for a coordinate, from its CF attributes or its name."""
    from cf_xarray.criteria import coordinate_criteria

    for axis, names in _GEOGRAPHIC_NAMES.items():
        is_declared = any(str(attrs.get(key)) in values for key, values in coordinate_criteria[axis].items())
        if is_declared or strip_grid_suffix(name).lower() in names:
            return axis
    return None


def get_projected_axis(name: Hashable, attrs: Mapping[Any, Any]) -> str | None:
    """Return "y" or "x" for a coordinate of a projected or rotated grid, and otherwise None."""
    identifiers = {
        str(identifier).lower()
        for identifier in (strip_grid_suffix(name), attrs.get("standard_name"), attrs.get("axis"))
    }
    return next((axis for axis, names in PROJECTED_NAMES.items() if identifiers & names), None)


def find_horizontal_coords(coords: Mapping[Any, Any], geographic: bool) -> tuple[str, str] | None:
    """Return the names of the non-scalar (latitude, longitude) coordinates if `geographic`, else of (y, x)."""
    get_axis = get_geographic_axis if geographic else get_projected_axis
    names_by_axis: dict[str | None, str] = {}
    for name, coord in coords.items():
        if coord.dims and "time" not in coord.dims:
            names_by_axis.setdefault(get_axis(name, coord.attrs), str(name))
    first, second = _GEOGRAPHIC_NAMES if geographic else PROJECTED_NAMES
    return (names_by_axis[first], names_by_axis[second]) if first in names_by_axis and second in names_by_axis else None


def get_spatial_dims(field: xr.DataArray) -> list[str]:
    """Return the spatial dimensions of `field`, in its order. There are at most two."""
    names = find_horizontal_coords(field.coords, True) or find_horizontal_coords(field.coords, False)
    spanned = {dim for name in names or () for dim in field[name].dims}
    spanned = spanned or {dim for dim in field.dims if strip_grid_suffix(dim) == "station"}
    candidates = {dim for dim in field.dims if strip_grid_suffix(dim).lower() not in ("time", "sample")}
    spanned = spanned or {dim for dim in candidates if not is_layer(dim, field.dims)}
    dims = [str(dim) for dim in field.dims if dim in spanned]
    while len(dims) > 2:
        dims.remove(next((dim for dim in dims if field.sizes[dim] == 1), dims[0]))
    return dims
