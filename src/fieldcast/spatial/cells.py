"""The size and shape of a grid's cells."""

import numpy as np

from fieldcast.core.geometry import Geometry
from fieldcast.spatial.points import EARTH_RADIUS

_METERS_PER_DEGREE = 1000 * EARTH_RADIUS * np.pi / 180
"""Along a meridian."""


def compute_cell_areas(geometry: Geometry) -> np.ndarray:
    """Compute cell areas relative to the largest: (location,). Cells end halfway to their neighbors, or at a pole.

    For stations and grids with missing coordinates, return `geometry.areas`.
    """
    if not (geometry.is_grid and geometry.has_coordinates.all() and min(geometry.shape) > 1):
        return geometry.areas.astype(float)
    if (edges := compute_cell_edges(geometry)) is None:
        areas = np.abs(np.linalg.det(compute_cell_jacobians(geometry))).ravel()
    else:
        y, x = np.moveaxis(edges, -1, 0)
        areas = np.ptp(np.sin(np.radians(y)) if geometry.is_geographic else y, axis=0) * np.ptp(x, axis=0)
    return areas / areas.max()


def compute_cell_edges(geometry: Geometry) -> np.ndarray | None:
    """Compute lower and upper cell edges, (2, location, 2), with y before x.

    Return None unless the grid is rectilinear.
    """
    if not geometry.is_grid or geometry.coordinates is None or min(geometry.shape) < 2:
        return None
    axis_edges = []
    for index, values in enumerate(geometry.coordinates.T.reshape(2, *geometry.shape)):
        axis = next((axis for axis in (0, 1) if not np.ptp(values, axis=1 - axis).any()), None)
        if axis is None:
            return None
        edges = _compute_axis_edges(values.take(0, 1 - axis), is_circular=geometry.is_geographic and index == 1)
        edges = edges.clip(-90, 90) if geometry.is_geographic and index == 0 else edges
        axis_edges.append(np.broadcast_to(np.expand_dims(edges, 2 - axis), (2, *geometry.shape)).reshape(2, -1))
    return np.stack(axis_edges, axis=-1)


def compute_cell_jacobians(geometry: Geometry) -> np.ndarray:
    """Compute the north and east displacement per cell along each grid axis: (row, column, direction, axis).

    Geographic displacements are in meters. Planar ones are along y and x, in coordinate units.
    """
    assert geometry.coordinates is not None
    y, x = geometry.coordinates.T.reshape(2, *geometry.shape)
    north, east = (np.stack([np.gradient(coordinate, axis=axis) for axis in (0, 1)], axis=-1) for coordinate in (y, x))
    if not geometry.is_geographic:
        return np.stack([north, east], axis=-2)
    east = np.stack([np.gradient(np.unwrap(x, period=360, axis=axis), axis=axis) for axis in (0, 1)], axis=-1)
    return _METERS_PER_DEGREE * np.stack([north, east * np.cos(np.radians(y))[..., None]], axis=-2)


def _compute_axis_edges(centers: np.ndarray, is_circular: bool) -> np.ndarray:
    """Compute the edges halfway between `centers`, in any order: (2, cell). A duplicate (360 and 0) has zero width."""
    if is_circular:  # start after the widest gap, so that a region across the longitude seam is contiguous
        sorted_angles = np.sort(centers % 360)
        start = sorted_angles[np.diff(sorted_angles, prepend=sorted_angles[-1] - 360).argmax()]
        centers = start + (centers % 360 - start) % 360
    unique_centers, first_indices = np.unique(centers, return_index=True)
    uniform = np.linspace(unique_centers[0], unique_centers[-1], len(unique_centers))
    if np.abs(unique_centers - uniform).max() <= 2 * np.finfo(np.float32).eps * np.abs(unique_centers).max():
        unique_centers = uniform  # the spacing is uniform up to float32 rounding
    padded = np.pad(unique_centers, 1, "reflect", reflect_type="odd")
    midpoints, edges = (padded[:-1] + padded[1:]) / 2, np.stack([centers, centers])
    edges[:, first_indices] = midpoints[:-1], midpoints[1:]
    return edges
