"""The layers that draw values on a map: grid cells, station markers and region polygons."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import Collection, PathCollection
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from fieldcast.core.geometry import Geometry
from fieldcast.reporting.map_extent import MapExtent, unwrap_longitudes
from fieldcast.reporting.style import MISSING_COLOR, TEXT_COLOR, truncate_label
from fieldcast.spatial.cells import compute_cell_edges

_MAX_CELLS_PER_SIDE = 1024
"""A finer grid is subsampled to this size, since a map has no more pixels."""

_MAX_LABELS = 16
_MAX_LONGITUDE_JUMP = 60
"""The longitude difference in degrees between adjacent cells at which a grid is treated as discontinuous."""


@dataclass(frozen=True, eq=False)
class MapLayer(ABC):
    """Base class of layers that draw one value per location or region."""

    extent: MapExtent

    def draw(self, axis: Axes, values: np.ndarray, scale: ScalarMappable) -> Collection:
        """Draw `values` on `axis` with the colors of `scale`, and return the color-mapped artist."""
        artist = self._draw_values(axis, values, {"norm": scale.norm, "cmap": scale.get_cmap()})
        self.extent.draw(axis)
        return artist

    def has_missing_values(self, values: np.ndarray) -> bool:
        """Return whether any of `values` is drawn in the missing-value color."""
        return bool(np.isnan(values).any())

    @abstractmethod
    def _draw_values(self, axis: Axes, values: np.ndarray, color_options: dict[str, Any]) -> Collection: ...


@dataclass(frozen=True, eq=False)
class GeoreferencedLayer(MapLayer):
    """A layer whose locations have x and y coordinates."""

    cells: np.ndarray  # indices of the drawn locations, in their drawing layout
    x: np.ndarray  # (location,)
    y: np.ndarray


@dataclass(frozen=True, eq=False)
class MeshLayer(GeoreferencedLayer):
    """A layer that draws grid cells as quadrilaterals."""

    @classmethod
    def from_cells(cls, extent: MapExtent, cells: np.ndarray, x: np.ndarray, y: np.ndarray) -> "MeshLayer":
        return cls(extent.fit_bounds(_compute_cell_corners(x[cells]), _compute_cell_corners(y[cells])), cells, x, y)

    def _draw_values(self, axis: Axes, values: np.ndarray, color_options: dict[str, Any]) -> Collection:
        cells = self.cells[tuple(slice(None, None, ceil(side / _MAX_CELLS_PER_SIDE)) for side in self.cells.shape)]
        x, y = _compute_cell_corners(self.x[cells]), _compute_cell_corners(self.y[cells])
        self._fill_exterior(axis, np.stack([x, y], axis=-1))
        return axis.pcolormesh(x, y, values[cells], rasterized=True, **color_options)

    def _fill_exterior(self, axis: Axes, corners: np.ndarray) -> None:
        """Fill the area outside a curvilinear grid with the missing-value color, so that it does not read as zero."""
        outline = np.vstack([corners[0], corners[:, -1], corners[-1, ::-1], corners[::-1, 0]])
        exterior = _make_bounding_box(self.extent) - shapely.make_valid(shapely.Polygon(outline), method="structure")
        if exterior.area > 1e-6 * _make_bounding_box(self.extent).area:
            axis.add_patch(PathPatch(_to_path(exterior), facecolor=MISSING_COLOR, linewidth=0, zorder=0.5))


@dataclass(frozen=True, eq=False)
class SurfaceLayer(MeshLayer):
    """A mesh interpolated between stations, and transparent far from them."""

    is_inside: np.ndarray  # (location,)
    station_coordinates: np.ndarray  # (2, station): x and y

    def has_missing_values(self, values: np.ndarray) -> bool:
        return False

    def _draw_values(self, axis: Axes, values: np.ndarray, color_options: dict[str, Any]) -> Collection:
        axis.plot(
            *self.station_coordinates,
            "o",
            markersize=2.5,
            color=TEXT_COLOR,
            markeredgecolor="white",
            markeredgewidth=0.4,
            zorder=3,
        )
        transparent_missing = {"cmap": color_options["cmap"].with_extremes(bad="none")}
        return super()._draw_values(axis, np.where(self.is_inside, values, np.nan), color_options | transparent_missing)


@dataclass(frozen=True, eq=False)
class ScatterLayer(GeoreferencedLayer):
    """A layer that draws a marker at each station."""

    names: np.ndarray | None = None  # (location,), drawn only if there are few

    def _draw_values(self, axis: Axes, values: np.ndarray, color_options: dict[str, Any]) -> Collection:
        cells, size = self.cells, float(np.clip(5000 / len(self.cells), 10, 150))
        style: dict[str, Any] = {"edgecolors": "0.25", "linewidths": 0.5, "plotnonfinite": True, "zorder": 3}
        if self.names is not None and len(cells) <= _MAX_LABELS:
            for name, x, y in zip(self.names[cells], self.x[cells], self.y[cells], strict=True):
                _draw_label(axis, name, x, y, -11)
        return axis.scatter(self.x[cells], self.y[cells], size, values[cells], **style, **color_options)


@dataclass(frozen=True, eq=False)
class ChoroplethLayer(MapLayer):
    """A layer that fills a polygon for each region."""

    shapes: Mapping[str, shapely.Geometry]  # in the order of the values, with longitudes in -180..180

    def _draw_values(self, axis: Axes, values: np.ndarray, color_options: dict[str, Any]) -> Collection:
        shapes = {name: self._clip_to_extent(shape) for name, shape in self.shapes.items()}
        paths = [_to_path(shape) for shape in shapes.values()]
        artist = PathCollection(paths, edgecolors="white", linewidths=0.7, **color_options)
        artist.set(array=values, transform=axis.transData)
        axis.add_collection(artist, autolim=False)
        for name, shape in shapes.items():
            if len(shapes) <= _MAX_LABELS and not shape.is_empty:
                anchor = shape.representative_point()
                _draw_label(axis, name, anchor.x, anchor.y, 0)
        return artist

    def _clip_to_extent(self, shape: shapely.Geometry) -> shapely.Geometry:
        extent, densified = self.extent, shapely.segmentize(shape, 1)
        copies = [
            shapely.transform(densified, lambda x, y, offset=offset: extent.project(x + offset, y), interleaved=False)
            for offset in extent.longitude_offsets
        ]
        return shapely.union_all(shapely.make_valid(copies)) & _make_bounding_box(extent)


def build_map_layer(
    geometry: Geometry, extent: MapExtent, center_location: int | None = None
) -> GeoreferencedLayer | None:
    """Return the layer that suits `geometry`, or None if fewer than two locations have coordinates.

    `extent` supplies the axes of non-geographic data. A global grid is centered on `center_location`.
    """
    cells = np.flatnonzero(geometry.has_coordinates)
    if geometry.coordinates is None or len(cells) < 2:
        return None
    y, x = geometry.coordinates.T.copy()
    if geometry.is_geographic:
        extent = MapExtent(is_geographic=True)
        x[cells] = unwrap_longitudes(x[cells])
    if not (geometry.is_grid and min(geometry.shape) > 1 and geometry.has_coordinates.all()):
        return ScatterLayer(extent.fit_with_margin(x[cells], y[cells]), cells, x, y, geometry.names)
    cells = cells.reshape(geometry.shape)
    if compute_cell_edges(geometry) is None:
        return _build_curvilinear_layer(extent, cells, x, y)
    if geometry.is_geographic and center_location is not None and any(geometry.periodic_axes):
        x = x[center_location] + (x - x[center_location] + 180) % 360 - 180
    cells = cells.T if np.ptp(y[cells[0]]) else cells
    return MeshLayer.from_cells(extent, cells[np.ix_(y[cells[:, 0]].argsort(), x[cells[0]].argsort())], x, y)


def _build_curvilinear_layer(extent: MapExtent, cells: np.ndarray, x: np.ndarray, y: np.ndarray) -> MeshLayer:
    """Build the mesh of a curvilinear grid.

    A grid over a pole uses a polar projection, and one that wraps around the globe is drawn by row and column.
    """
    largest_jump = max(np.abs(np.diff(x[cells], axis=dimension)).max() for dimension in (0, 1))
    if not extent.is_geographic or largest_jump < _MAX_LONGITUDE_JUMP:
        return MeshLayer.from_cells(extent, cells, x, y)
    if (y > 0).all() or (y < 0).all():
        extent = replace(extent, pole=int(np.sign(y[0])))
        return MeshLayer.from_cells(extent, cells, *extent.project(x, y))
    rows, columns = np.indices(cells.shape, float).reshape(2, -1)
    return MeshLayer.from_cells(MapExtent(axis_labels=("column", "row")), cells, columns, rows)


def _draw_label(axis: Axes, name: str, x: float, y: float, vertical_offset: float) -> None:
    background = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.8}
    style: dict[str, Any] = {"ha": "center", "va": "center", "size": 6.5, "bbox": background, "zorder": 2.5}
    label = truncate_label(name, 16)
    axis.annotate(label, (x, y), (0, vertical_offset), textcoords="offset points", in_layout=False, **style)


def _make_bounding_box(extent: MapExtent) -> shapely.Geometry:
    return shapely.box(extent.x[0], extent.y[0], extent.x[1], extent.y[1])


def _compute_cell_corners(centers: np.ndarray) -> np.ndarray:
    padded = np.pad(centers, 1, "reflect", reflect_type="odd")
    return (padded[:-1, :-1] + padded[1:, :-1] + padded[:-1, 1:] + padded[1:, 1:]) / 4


def _to_path(shape: shapely.Geometry) -> Path:
    """Convert `shape` to a path. Interior rings are oriented oppositely, so they stay unfilled."""
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(shape)))
    return Path.make_compound_path(*(Path(shapely.get_coordinates(ring), closed=True) for ring in rings))
