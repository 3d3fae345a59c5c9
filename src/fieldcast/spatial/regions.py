"""Named regions: reading GeoJSON polygons, their weights over locations, and area-weighted means."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from scipy import sparse
from shapely.affinity import translate

from fieldcast.core.errors import DataError, FileError, make_unknown_name_error, summarize_exception
from fieldcast.core.geometry import Geometry
from fieldcast.runtime.atomic_write import expand_user_path
from fieldcast.spatial.cells import compute_cell_edges
from fieldcast.spatial.matrix import apply_matrix

_NAME_PROPERTIES = ("name", "name_en", "admin", "region", "title", "label", "id")
_FULL_CIRCLE = 360


_MIN_OBSERVED_FRACTION = 0.8
"""The fraction of a region's area that must be observed for its mean to be representative."""

_MIN_OVERLAP_FRACTION = 1e-4
"""Smaller overlaps with a cell can result from rounding alone."""


@dataclass(frozen=True, eq=False)
class Regions:
    """Named regions, as area weights over locations."""

    names: tuple[str, ...]
    weights: sparse.csr_array  # (region, location): the area that each location has in each region

    @classmethod
    def from_weights(cls, rows: Mapping[str, sparse.csr_array]) -> "Regions":
        """Build from each region's weights, (1, location), by name."""
        return cls(tuple(rows), sparse.csr_array(sparse.vstack(list(rows.values()))))

    def compute_means(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Average `values`, (..., location), to (..., region), over the locations in `mask`, which broadcasts.

        Locations outside `mask`, such as land in a sea region, do not count as missing. A region with too many missing
        values is NaN.
        """
        is_observed = mask & ~np.isnan(values)
        observed_area = apply_matrix(self.weights, is_observed)
        totals = apply_matrix(self.weights, np.where(is_observed, values, 0))
        required_area = _MIN_OBSERVED_FRACTION * apply_matrix(self.weights, mask)
        is_sufficient = (observed_area > 0) & (observed_area >= required_area)
        return (totals / np.where(is_sufficient, observed_area, np.nan)).astype(values.dtype)


@dataclass(frozen=True, eq=False)
class CellExtents:
    """The extent of each location: a rectangle on a rectilinear grid, and otherwise a point."""

    geometry: Geometry

    @cached_property
    def _edges(self) -> np.ndarray | None:
        return compute_cell_edges(self.geometry)

    def compute_box_coverage(self, west: float, south: float, east: float, north: float) -> np.ndarray:
        """Compute each location's fraction inside a box.

        A geographic box extends east from `west`, and may cross the antimeridian.
        """
        if not self.geometry.is_geographic:
            return self.compute_coverage(shapely.box(west, south, east, north))
        width = 360 if east - west >= 360 else (east - west) % 360
        return self.compute_coverage(wrap_longitudes(shapely.box(west, south, west + width, north)))

    def compute_coverage(self, shape: shapely.Geometry) -> np.ndarray:
        """Compute each location's fraction inside `shape`, whose longitudes must be in -180..180."""
        assert self.geometry.coordinates is not None
        low, high = (self.geometry.coordinates,) * 2 if self._edges is None else self._edges
        fractions = np.zeros(self.geometry.size)
        if shape.is_empty:
            return fractions
        shapely.prepare(shape)
        west, south, east, north = shape.bounds
        tolerance = 1e-7 * max(map(abs, shape.bounds))  # includes float32 points that lie on the boundary
        rows = np.flatnonzero((high[:, 0] >= south - tolerance) & (low[:, 0] <= north + tolerance))
        base_shift = -360 * ((low[rows, 1] + 180) // 360)
        for shift in (base_shift - 360, base_shift, base_shift + 360) if self.geometry.is_geographic else (0,):
            corners = np.array([low[rows, 1] + shift, low[rows, 0], high[rows, 1] + shift, high[rows, 0]])
            is_near = (corners[2] >= west - tolerance) & (corners[0] <= east + tolerance)
            if self._edges is None:
                fractions[rows[is_near]] += shapely.dwithin(shape, shapely.points(*corners[:2, is_near]), tolerance)
            else:
                fractions[rows[is_near]] += _compute_overlap(shape, shapely.box(*corners[:, is_near]))
        return np.where(fractions > _MIN_OVERLAP_FRACTION * min(1, fractions.max()), fractions.clip(max=1), 0)


def read_polygons(source: Any, name_property: str | None = None) -> dict[str, shapely.Geometry]:
    """Read polygons by name from a path, parsed GeoJSON or an object with `__geo_interface__`.

    Features with the same name are merged. Longitudes are wrapped to -180..180.
    """
    content = getattr(source, "__geo_interface__", source)
    content = content if isinstance(content, Mapping) else _load_geojson(source)
    parts: dict[str, list[shapely.Geometry]] = defaultdict(list)
    try:
        features = _get_features(content)
        for name, feature in zip(_get_feature_names(features, name_property), features, strict=True):
            parts[name] += map(_build_polygon, _iter_polygon_rings(feature["geometry"]))
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise DataError(
            f"The polygons are not valid GeoJSON ({type(error).__name__}: {summarize_exception(error)}).\n"
            "Export them again, as a FeatureCollection."
        ) from error
    if not any(parts.values()):
        raise DataError("The GeoJSON holds no polygon.\nPoints and lines enclose no area; export the areas.")
    return {name: shapely.union_all(shapes) for name, shapes in parts.items()}


def wrap_longitudes(shape: shapely.Geometry) -> shapely.Geometry:
    """Split `shape` at the antimeridian, and shift each piece into -180..180."""
    if shape.is_empty:
        return shape
    west, _, east, _ = shape.bounds
    turns = range(int((west + 180) // _FULL_CIRCLE), int((east + 180) // _FULL_CIRCLE) + 1)
    pieces = [translate(shape, -_FULL_CIRCLE * turn) & shapely.box(-180, -90, 180, 90) for turn in turns]
    return shapely.union_all([part for part in shapely.get_parts(pieces) if part.area])


def _load_geojson(path: Any) -> Any:
    try:
        return json.loads(expand_user_path(path).read_bytes())
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise FileError(
            f"Cannot read polygons from {str(path)[:200]}: {summarize_exception(error)}.\nIt should be a GeoJSON file."
        ) from error


def _get_features(content: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if content["type"] == "FeatureCollection":
        return list(content["features"])
    return [content if content["type"] == "Feature" else {"geometry": content}]


def _get_feature_names(features: list[Mapping[str, Any]], name_property: str | None) -> list[str]:
    """Return each feature's name: its name property, else its id, else its 1-based position in the file."""
    properties = [feature.get("properties") or {} for feature in features]
    available = {key: key for feature_properties in properties for key in feature_properties}
    if name_property is not None and name_property not in available:
        raise make_unknown_name_error("property of the polygons called", name_property, available)
    keys_by_lowercase = {key.lower(): key for key in available}
    key = name_property or next(
        (keys_by_lowercase[name] for name in _NAME_PROPERTIES if name in keys_by_lowercase), None
    )
    return [
        str(next(name for name in (feature_properties.get(key), feature.get("id"), number) if name not in (None, "")))
        for number, (feature, feature_properties) in enumerate(zip(features, properties, strict=True), 1)
    ]


def _iter_polygon_rings(geometry: Any) -> Iterator[list[Any]]:
    """Yield the rings of each polygon in `geometry`: the exterior, then the holes."""
    match geometry:
        case {"type": "Polygon"}:
            yield from filter(None, [geometry["coordinates"]])
        case {"type": "MultiPolygon"}:
            yield from filter(None, geometry["coordinates"])
        case {"type": "GeometryCollection"}:
            for child in geometry["geometries"]:
                yield from _iter_polygon_rings(child)


def _build_polygon(rings: list[Any]) -> shapely.Geometry:
    exterior, *holes = map(_convert_ring, rings)
    return exterior - shapely.union_all(holes) if holes else exterior


def _convert_ring(ring: Any) -> shapely.Geometry:
    """Convert `ring` to a valid polygon. Edges take the shorter arc, unless they span exactly 360 degrees."""
    lon, lat = np.array([point[:2] for point in (*ring, ring[0])], float).T
    if not (np.abs(lat) <= 90.001).all() or not (np.abs(lon) <= 1.5 * _FULL_CIRCLE).all():
        raise DataError(
            f"A polygon reaches x={lon[np.abs(lon).argmax()]:g}, y={lat[np.abs(lat).argmax()]:g}, but GeoJSON has "
            "longitude and then latitude, in degrees.\nExport it in EPSG:4326."
        )
    steps = np.diff(lon, prepend=lon[0])
    crossing = (np.abs(steps) > 180) & ~np.isclose(np.abs(steps), _FULL_CIRCLE)
    if (crossing & (np.abs(steps) < 270)).any():
        logging.getLogger("fieldcast").warning(
            "An edge of a polygon spans over 180 degrees, and is interpreted as the shorter arc. If that is not "
            "intended, add a vertex along it."
        )
    lon = lon - _FULL_CIRCLE * np.cumsum(np.where(crossing, np.round(steps / _FULL_CIRCLE), 0))
    if abs(lon[-1] - lon[0]) > 180:  # the ring encloses a pole
        lon, lat = np.append(lon, lon[[-1, 0]]), np.append(lat, [np.copysign(90, lat.mean())] * 2)
    return wrap_longitudes(shapely.make_valid(shapely.Polygon(np.column_stack([lon, lat])), method="structure"))


def _compute_overlap(shape: shapely.Geometry, boxes: np.ndarray) -> np.ndarray:
    """Compute the fraction of each box inside `shape`. Only boxes on its boundary are intersected."""
    fractions = shapely.contains(shape, boxes).astype(float)
    is_partial = (fractions == 0) & shapely.intersects(shape, boxes) & (shapely.area(boxes) > 0)
    partial_boxes = boxes[is_partial]
    fractions[is_partial] = shapely.area(shapely.intersection(shape, partial_boxes)) / shapely.area(partial_boxes)
    return fractions
