"""Resolution of the `at` argument of `explain` to one location."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fieldcast.core.config import parse_numbers
from fieldcast.core.errors import DataError, OptionError, make_unknown_name_error
from fieldcast.core.geometry import Geometry
from fieldcast.spatial.points import Points

type LocationSpec = str | int | Sequence[float] | np.ndarray | Mapping[str, float] | None

_AXIS_ALIASES = {"latitude": "lat", "longitude": "lon", "col": "column"}
_NEARBY_STATIONS = 3


@dataclass(frozen=True)
class Location:
    """A resolved location."""

    index: int
    note: str = ""  # states the distance from the requested coordinates


def resolve_location(at: LocationSpec, geometry: Geometry) -> Location:
    """Resolve a station name, coordinates or indices. A string may hold any of them, as on the command line."""
    if at is None and geometry.size == 1:
        return Location(0)
    if geometry.names is not None and isinstance(at, str | int | np.integer) and str(at) in geometry.names:
        return Location(geometry.names.tolist().index(str(at)))
    numbers = _parse_numbers(at, geometry)
    if numbers.keys() == set(_get_index_names(geometry)):
        return Location(_to_flat_index([numbers[name] for name in _get_index_names(geometry)], geometry))
    if numbers.keys() == set(_get_axis_names(geometry)) and geometry.has_coordinates.any():
        return _find_nearest(np.array([numbers[name] for name in _get_axis_names(geometry)]), geometry)
    raise _make_invalid_location_error(at, geometry)


def format_location(location: int, geometry: Geometry) -> str:
    """Return the station name, coordinates or index of `location` as text."""
    if geometry.names is not None:
        return str(geometry.names[location])
    if geometry.coordinates is not None and geometry.has_coordinates[location]:
        return _format_coordinates(geometry.coordinates[location], geometry)
    return f"index {location}"


def _get_axis_names(geometry: Geometry) -> tuple[str, str]:
    return ("lat", "lon") if geometry.is_geographic else ("y", "x")


def _get_index_names(geometry: Geometry) -> tuple[str, ...]:
    return ("row", "column") if geometry.is_grid else ("index",)


def _format_coordinates(point: np.ndarray, geometry: Geometry) -> str:
    return ", ".join(
        f"{axis} {round(value, 4):.9g}" for axis, value in zip(_get_axis_names(geometry), point, strict=True)
    )


def _parse_numbers(at: LocationSpec, geometry: Geometry) -> dict[str, float]:
    """Parse `at` into finite numbers by axis name. Return an empty dict if it is malformed."""
    try:
        if isinstance(at, str) and "=" in at:
            at = dict(part.split("=") for part in at.split(","))  # type: ignore[assignment]
        pairs = (
            at.items() if isinstance(at, Mapping) else zip(_get_axis_names(geometry), parse_numbers(at), strict=True)
        )
        values = {str(name).strip().lower(): float(value) for name, value in pairs}
    except (TypeError, ValueError):
        return {}
    return {_AXIS_ALIASES.get(name, name): value for name, value in values.items() if np.isfinite(value)}


def _make_invalid_location_error(at: LocationSpec, geometry: Geometry) -> OptionError:
    if geometry.names is not None and isinstance(at, str | int) and not {",", "="} & set(str(at)):
        return make_unknown_name_error("station", str(at), geometry.names.tolist())
    formats = [f"indices from 0, as in {','.join(f'{name}=0' for name in _get_index_names(geometry))}"]
    if geometry.has_coordinates.any():
        formats.insert(0, f"coordinates, as {','.join(_get_axis_names(geometry)).upper()}")
    if geometry.names is not None:
        formats.insert(0, "a station's name")
    return OptionError(f"at={at!r} is not a location of this model.\nGive {', or '.join(formats)}.")


def _to_flat_index(indices: list[float], geometry: Geometry) -> int:
    shape = geometry.shape if geometry.is_grid else (geometry.size,)
    for name, index, size in zip(_get_index_names(geometry), indices, shape, strict=True):
        if not (index.is_integer() and 0 <= index < size):
            raise OptionError(f"There is no {name} {index:g}.\nGive an integer from 0 to {size - 1}.")
    return int(np.ravel_multi_index(tuple(map(int, indices)), shape))


def _find_nearest(point: np.ndarray, geometry: Geometry) -> Location:
    """Return the location nearest to `point`.

    Cells without observations are included, so that a point on land does not resolve to a distant ocean cell.
    """
    if geometry.is_geographic and abs(point[0]) > 90:
        raise OptionError(f"lat {point[0]:g} is not between -90 and 90.\nGive the latitude first, then the longitude.")
    located = np.flatnonzero(geometry.has_coordinates)
    points = Points.from_geometry(geometry, located)
    rank, chord = (
        array.item() for array in points.find_nearest(Points.from_coordinates(point[None], geometry.is_geographic), 1)
    )
    location = int(located[rank])
    distance_text = f"{points.to_distance(np.array(chord)):,.4g}{' km' if geometry.is_geographic else ''}"
    if chord > _compute_spacing(points, rank, location, geometry):
        raise DataError(
            f"{_format_coordinates(point, geometry)} is {distance_text} from the nearest location, "
            f"{format_location(location, geometry)}, which exceeds the local spacing.\n"
            f"Give a point within the data's extent, {_get_axis_names(geometry)[0]} first."
        )
    is_exact = _format_coordinates(point, geometry) == format_location(location, geometry) or not chord
    if is_exact:
        return Location(location)
    note = f"This is the nearest location to {_format_coordinates(point, geometry)}, {distance_text} away."
    return Location(location, note)


def _compute_spacing(points: Points, rank: int, location: int, geometry: Geometry) -> float:
    """Return the local spacing as a chord. On a grid, use the cell's longest side.

    Near a pole a cell's nearest neighbors all lie on one parallel, so their distance would be too small.
    """
    if geometry.is_grid:
        neighbors = replace(geometry, mask=geometry.has_coordinates).find_neighbors(1)[:, location]
        return float(
            np.linalg.norm(Points.from_geometry(geometry, neighbors).vectors - points.vectors[rank], axis=1).max()
        )
    if len(points) == 1:
        return np.inf
    return float(points.find_neighbors(min(_NEARBY_STATIONS, len(points) - 1), np.array([rank]))[1].max())
