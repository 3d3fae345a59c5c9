"""A model's labeled grid, and alignment or interpolation of other data onto it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.core.errors import DataError, format_list
from fieldcast.core.geometry import Geometry
from fieldcast.io.coordinates import (
    find_horizontal_coords,
    get_geographic_axis,
    get_projected_axis,
    is_level,
    strip_grid_suffix,
)
from fieldcast.spatial.cells import compute_cell_areas
from fieldcast.spatial.points import Points

# These describe the input's encoding or range. Readers would use them to mask or rescale a forecast.
_STORAGE_ATTRS = {
    "actual_range",
    "valid_range",
    "valid_min",
    "valid_max",
    "scale_factor",
    "add_offset",
    "missing_value",
}
_REFERENCE_ATTRS = {"bounds", "coordinates", "grid_mapping", "cell_measures", "ancillary_variables"}


type InterpolationWeights = tuple[tuple[np.ndarray, np.ndarray], np.ndarray]
"""Source indices and weights, and a mask of the locations that the source does not cover."""


def filter_forecast_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the `attrs` that remain valid for a forecast, in types that NetCDF and the model file support."""
    result = {}
    for name, value in attrs.items():
        if (
            str(name).startswith("_")
            or name in _STORAGE_ATTRS | _REFERENCE_ATTRS
            or (name, str(value)) == ("standard_name", "unknown")
        ):
            continue
        is_numeric = isinstance(value, int | float | np.number | np.ndarray | list | tuple)
        array = np.asarray(value if is_numeric and np.ndim(np.asarray(value, object)) <= 1 else None)
        result[str(name)] = array[()] if array.dtype.kind in "iuf" else str(value)
    return result


@dataclass(frozen=True, eq=False)
class Coordinate:
    """The dimensions, values and attributes of an xarray coordinate."""

    dims: tuple[str, ...]
    values: np.ndarray
    attrs: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Grid:
    """Dimensions in the input's order, with their coordinates. Describes locations, or a variable's channels."""

    sizes: dict[str, int]
    coords: dict[str, Coordinate]
    axes: dict[str, str]  # the coordinates that are a latitude or a longitude

    @classmethod
    def from_field(cls, field: xr.DataArray, dims: Sequence[str], include_scalars: bool = True) -> "Grid":
        """Build from `dims` of `field`, with the coordinates that depend on no other dimension."""
        coords = {
            str(name): Coordinate(tuple(map(str, coord.dims)), coord.values, filter_forecast_attrs(coord.attrs))
            for name, coord in field.coords.items()
            if set(coord.dims) <= set(dims)
            and (coord.ndim or include_scalars)
            and not str(name).startswith("forecast_")
        }
        axes = {name: axis for name, coord in coords.items() if (axis := get_geographic_axis(name, coord.attrs))}
        return cls({dim: field.sizes[dim] for dim in dims}, coords, axes)

    def __add__(self, other: "Grid") -> "Grid":
        return Grid(self.sizes | other.sizes, self.coords | other.coords, self.axes | other.axes)

    @property
    def size(self) -> int:
        return prod(self.sizes.values())

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.sizes)

    def build_geometry(self) -> Geometry:
        """Build the grid's `Geometry`, with every location marked as observed."""
        areas = xr.DataArray(np.ones(tuple(self.sizes.values()), np.float32), dims=self.dims)
        periodic_axes = []
        for dim in self.dims:
            degrees = self.coords[dim].values if dim in self.axes else np.zeros(1)
            if self.axes.get(dim) == "latitude":
                areas *= xr.DataArray(np.cos(np.radians(degrees)).clip(min=0), dims=dim)
            steps = np.abs((np.diff(degrees, append=degrees[0]) + 180) % 360 - 180)
            periodic_axes.append(bool(len(steps) > 3 and np.allclose(steps, 360 / len(steps), rtol=0.01)))
        geographic_coordinates = self._get_coordinate_pair(self.axes, ("latitude", "longitude"))
        geometry = Geometry(
            areas.shape,
            np.ones(areas.size, bool),
            tuple(periodic_axes),
            areas.values.ravel(),
            coordinates=self._get_planar_coordinates() if geographic_coordinates is None else geographic_coordinates,
            is_geographic=geographic_coordinates is not None,
            names=self._get_station_names(),
        )
        return replace(geometry, areas=compute_cell_areas(geometry))

    def _get_coordinate_pair(self, axes: Mapping[str, str | None], axis_names: tuple[str, str]) -> np.ndarray | None:
        """Return each location's coordinates along `axis_names`: (location, 2).

        Returns None unless both coordinates exist and together span all of the grid's dimensions.
        """
        numeric_names = [name for name in axes if self.coords[name].values.dtype.kind in "iuf"]
        names_by_axis = {
            axes[name]: name for name in sorted(numeric_names, key=lambda name: len(self.coords[name].dims))
        }
        pair = [names_by_axis[axis] for axis in axis_names if axis in names_by_axis]
        if len(pair) < 2 or {dim for name in pair for dim in self.coords[name].dims} != set(self.dims):
            return None
        return np.ascontiguousarray(self.broadcast_coordinates(pair).T)

    def broadcast_coordinates(self, names: Sequence[str]) -> np.ndarray:
        """Broadcast the coordinates `names` to every location: (name, location)."""
        coords = (xr.Variable(self.coords[name].dims, self.coords[name].values) for name in names)
        return np.array([coord.set_dims(self.sizes).values.ravel() for coord in coords], float)

    def _get_planar_coordinates(self) -> np.ndarray | None:
        """Return each location's y and x. A 2-D grid without them uses cell indices."""
        pair = self._get_coordinate_pair(
            {name: get_projected_axis(name, coord.attrs) for name, coord in self.coords.items()}, ("y", "x")
        )
        if pair is None and len(self.dims) == 2:
            return np.indices(tuple(self.sizes.values()), float).reshape(2, -1).T
        return pair

    def _get_station_names(self) -> np.ndarray | None:
        has_labels = len(self.dims) == 1 and self.dims[0] in self.coords
        return self.coords[self.dims[0]].values.astype(str) if has_labels else None

    def align(self, field: xr.DataArray) -> xr.Variable:
        """Reindex `field` to this grid by coordinates: (sample, time, *dims), omitting dimensions that it lacks."""
        field = self._rename_to_match(field)
        extra_dims = [dim for dim in field.dims if dim not in ("sample", "time", *self.sizes)]
        if any(field.sizes[dim] > 1 for dim in extra_dims):
            raise self._make_mismatch_error(
                field, f"has the dimensions {format_list(field.dims)}, not {format_list(('time', *self.dims))}"
            )
        field = field.squeeze(extra_dims) if extra_dims else field
        indexers = {
            dim: rows for dim in self.dims if dim in field.dims and (rows := self._find_indices(field, dim)) is not None
        }
        field = field.isel(indexers) if indexers else field
        for name in self.axes.keys() & field.coords.keys() - self.sizes.keys():
            expected, actual = self.coords[name], field[name]
            if (
                set(actual.dims) == set(expected.dims)
                and self._is_mismatched(name, expected.values, actual.transpose(*expected.dims).values, 1e-3).any()
            ):
                raise self._make_mismatch_error(field, f"has other {name} coordinates")
        return field.variable.transpose("sample", "time", *self.dims, missing_dims="ignore")

    def _rename_to_match(self, field: xr.DataArray) -> xr.DataArray:
        """Rename the dimensions and coordinates of `field` to their equivalents in this grid."""
        grid_names = {self.axes.get(name, strip_grid_suffix(name)): name for name in (*self.sizes, *self.axes)}
        field_keys = {
            name: get_geographic_axis(name, coord.attrs) or strip_grid_suffix(name)
            for name, coord in field.coords.items()
            if coord.ndim
        }
        field_keys = {dim: strip_grid_suffix(dim) for dim in field.dims} | field_keys
        names = {
            old: grid_names[key]
            for old, key in field_keys.items()
            if key in grid_names and grid_names[key] not in (*field.coords, *field.dims)
        }
        return field.to_dataset().rename(names)[field.name] if names else field

    def check_level(self, field: xr.DataArray) -> None:
        """Raise `DataError` if `field` is at a different vertical level than this grid."""
        for name, expected in self.coords.items():
            has_scalar_level = is_level(name) and name in field.coords and not expected.dims and field[name].size == 1
            if (
                has_scalar_level
                and expected.values.dtype.kind in "iuf"
                and not np.allclose(field[name].values, expected.values)
            ):
                raise self._make_mismatch_error(field, f"is at {name} {field[name].item():g}, not {expected.values:g}")

    def _find_indices(self, field: xr.DataArray, dim: str) -> np.ndarray | None:
        """Return the index in `field` of each grid position along `dim`, or None if no reindexing is needed."""
        if dim not in self.coords or dim not in field.coords:
            if field.sizes[dim] != self.sizes[dim]:
                raise self._make_mismatch_error(
                    field, f"has {field.sizes[dim]} positions along {dim}, not {self.sizes[dim]}"
                )
            return None
        expected, actual = self.coords[dim].values, field[dim].values
        if np.array_equal(expected, actual):
            return None
        if expected.dtype.kind in "iuf" and actual.dtype.kind in "iuf":
            expected, actual = expected.astype(float), actual.astype(float)
            spacing = np.diff(np.unique(expected))
            tolerance = 0.01 * spacing.min() if len(spacing) else 1e-4
            # Shifted by the tolerance, so that the first value at or past each position is its match.
            keys, queries = actual, expected - tolerance
            if self.axes.get(dim) == "longitude":
                keys, queries = keys % 360, queries % 360
            rows = _search_unsorted(keys, queries)
            is_missing = self._is_mismatched(dim, expected, actual[rows], tolerance)
        else:
            rows = _search_unsorted(actual.astype(str), expected.astype(str))
            is_missing = actual[rows].astype(str) != expected.astype(str)
        if is_missing.any():
            raise self._make_mismatch_error(
                field, f"lacks {dim} {format_list(expected[is_missing], 3)}; it has {format_list(actual, 3)}"
            )
        return rows

    def _is_mismatched(self, name: str, expected: np.ndarray, actual: np.ndarray, tolerance: float) -> np.ndarray:
        """Return where the coordinate values differ by more than `tolerance`, modulo 360 for longitude."""
        difference = expected - actual
        return np.abs((difference + 180) % 360 - 180 if self.axes.get(name) == "longitude" else difference) > tolerance

    def _make_mismatch_error(self, field: xr.DataArray, difference: str) -> DataError:
        return DataError(
            f"{field.name} is not on the model's grid: it {difference}.\nRegrid it, or fit a model on its own grid."
        )


def _search_unsorted(keys: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of the smallest key >= each query, wrapping around to the smallest key."""
    order = np.argsort(keys, kind="stable")
    return order[np.searchsorted(keys[order], queries) % len(keys)]


@dataclass(frozen=True, eq=False)
class Interpolation:
    """Interpolates each location as a weighted mean of up to four sources, ignoring missing values."""

    sources: np.ndarray  # (corner, location)
    weights: np.ndarray

    @classmethod
    def from_grids(cls, name: str, source: Grid, target: Grid) -> "Interpolation":
        """Build bilinear weights if `source` is a regular grid, and inverse-distance weights otherwise."""
        for is_geographic in (True, False):
            target_names = find_horizontal_coords(target.coords, is_geographic)
            source_names = find_horizontal_coords(source.coords, is_geographic)
            if target_names and source_names:
                break
        else:
            raise DataError(
                f"{name} is on another grid than the target, and they have no coordinates in common.\n"
                "Provide latitude and longitude, or x and y, for both."
            )
        points = target.broadcast_coordinates(target_names)
        if set(source_names) == set(source.dims):
            stencil, is_out_of_range = _compute_bilinear_weights(source, source_names, points, is_geographic)
        else:
            stencil, is_out_of_range = _compute_inverse_distance_weights(
                source.broadcast_coordinates(source_names), points, is_geographic
            )
        if is_out_of_range.any():
            y, x = points[:, is_out_of_range.argmax()]
            raise DataError(
                f"{name} is on another grid, and does not cover {is_out_of_range.sum()} of the target's locations, "
                f"such as {target_names[0]} {y:g}, {target_names[1]} {x:g}.\n"
                "Provide it over a larger area, or crop the target with `box`."
            )
        return cls(stencil[0], stencil[1].astype(np.float32))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        total, weight = np.zeros((2, *values.shape[:-1], self.sources.shape[1]), np.float32)
        for sources, weights in zip(self.sources, self.weights, strict=True):
            corner = values.take(sources, axis=-1)
            total += weights * np.nan_to_num(corner)
            weight += weights * ~np.isnan(corner)
        return total / np.where(weight > 0, weight, np.nan)


def _compute_bilinear_weights(
    source: Grid, names: tuple[str, str], points: np.ndarray, is_geographic: bool
) -> InterpolationWeights:
    axis_stencils, is_out_of_range = {}, np.zeros(points.shape[1], bool)
    periodic_axes = dict(zip(source.dims, source.build_geometry().periodic_axes, strict=True))
    for name, queries in zip(names, points, strict=True):
        values = source.coords[name].values.astype(float)
        if is_geographic and name == names[1]:
            values = np.unwrap(values, period=360)
            middle = (values.min() + values.max()) / 2
            queries = (queries - middle + 180) % 360 + middle - 180
        order = np.argsort(values)
        values = values[order]
        if periodic_axes[name]:
            order, values = np.r_[order[-1], order, order[0]], np.r_[values[-1] - 360, values, values[0] + 360]
        margin = np.diff(values).max(initial=1e-6)  # edge values extend one cell beyond the grid
        is_out_of_range |= ~((queries >= values[0] - margin) & (queries <= values[-1] + margin))
        position = np.nan_to_num(np.interp(queries, values, np.arange(len(values))))
        lower_index = np.floor(position).astype(int)
        axis_stencils[name] = (
            order[[lower_index, np.ceil(position).astype(int)]],
            np.array([1 - position + lower_index, position - lower_index]),
        )
    (rows, row_weights), (columns, column_weights) = (axis_stencils[dim] for dim in source.dims)
    sources = rows[:, None] * source.sizes[source.dims[1]] + columns
    return (sources.reshape(4, -1), (row_weights[:, None] * column_weights).reshape(4, -1)), is_out_of_range


def _compute_inverse_distance_weights(
    sources: np.ndarray, points: np.ndarray, is_geographic: bool
) -> InterpolationWeights:
    source_points = Points.from_coordinates(sources.T, is_geographic)
    target_points = Points.from_coordinates(points.T, is_geographic)
    valid_sources = np.flatnonzero(np.isfinite(source_points.vectors).all(axis=1))
    is_invalid_target = ~np.isfinite(target_points.vectors).all(axis=1)
    tree = source_points[valid_sources].tree
    ranks = list(range(1, min(4, tree.n) + 1))
    distances, indices = map(np.asarray, tree.query(np.nan_to_num(target_points.vectors), ranks))
    spacing = np.max(tree.query(tree.data, [2])[0])
    weights = 1 / np.maximum(distances.T, 1e-12) ** 2
    is_out_of_range = is_invalid_target | (distances[:, 0] > 3 * spacing)
    return (valid_sources[indices.T], weights / weights.sum(axis=0)), is_out_of_range
