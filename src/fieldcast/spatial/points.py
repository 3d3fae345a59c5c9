"""Distances and nearest neighbors, on the sphere or on a plane."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fieldcast.core.geometry import Geometry

if TYPE_CHECKING:
    from scipy.spatial import KDTree

EARTH_RADIUS = 6371.0088
"""The mean radius, in km."""

_EXTRA_NEIGHBOR_COUNTS = (1, 8, 64)
"""Additional neighbors to query on successive attempts, while the last requested rank is tied."""


@dataclass(frozen=True, eq=False)
class Points:
    """Locations as vectors, in km from the Earth's center or in planar coordinate units.

    The straight line between two points is a *chord*. Chords rank neighbors as great-circle distances do, so one
    KD-tree handles both cases, with no discontinuity at the antimeridian or the poles.
    """

    vectors: np.ndarray  # (point, 3) on the globe, (point, 2) on a plane

    @classmethod
    def from_coordinates(cls, coordinates: np.ndarray, is_geographic: bool) -> "Points":
        if not is_geographic:
            return cls(coordinates)
        lat, lon = np.radians(coordinates).T
        return cls(EARTH_RADIUS * np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=1))

    @classmethod
    def from_geometry(cls, geometry: Geometry, selection: np.ndarray) -> "Points":
        """Build from a `selection` of the locations of `geometry`, which must have coordinates."""
        assert geometry.coordinates is not None
        return cls.from_coordinates(geometry.coordinates[selection], geometry.is_geographic)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, selection: np.ndarray | slice) -> "Points":
        return Points(self.vectors[selection])

    @property
    def is_geographic(self) -> bool:
        return self.vectors.shape[1] == 3

    @cached_property
    def tree(self) -> "KDTree":
        from scipy.spatial import KDTree  # the import takes 0.1 s, and most commands do not need it

        return KDTree(self.vectors, balanced_tree=False)

    @cached_property
    def tolerance(self) -> float:
        """The largest difference between lengths that is attributed to rounding."""
        return 1e-12 * float(np.abs(self.vectors).max())

    def to_distance(self, chords: np.ndarray) -> np.ndarray:
        """Convert `chords` to great-circle distances. Planar chords are returned unchanged."""
        return 2 * EARTH_RADIUS * np.arcsin((chords / (2 * EARTH_RADIUS)).clip(max=1)) if self.is_geographic else chords

    def to_chord(self, distance: float) -> float:
        return 2 * EARTH_RADIUS * np.sin(min(distance / EARTH_RADIUS, np.pi) / 2) if self.is_geographic else distance

    def find_nearest(self, targets: "Points", count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and chords of the `count` points nearest each target: (target, rank).

        Ties are broken by the lower index.
        """
        neighbors, chords = np.empty((len(targets), count), int), np.empty((len(targets), count))
        pending = np.arange(len(targets))
        for extra_count in _EXTRA_NEIGHBOR_COUNTS:
            ranks = list(range(1, min(count + extra_count, len(self)) + 1))
            lengths, indices = map(np.asarray, self.tree.query(targets.vectors[pending], ranks))
            ties = np.cumsum(np.diff(lengths, axis=1, prepend=0) > self.tolerance, axis=1)
            order = np.argsort(ties * len(self) + indices, axis=1)[:, :count]
            neighbors[pending], chords[pending] = (np.take_along_axis(array, order, 1) for array in (indices, lengths))
            pending = pending[ties[:, count - 1] == ties[:, -1]]
            if not len(pending) or len(ranks) == len(self):
                break
        return neighbors, np.where(chords > self.tolerance, chords, 0)

    def find_neighbors(self, count: int, selection: np.ndarray | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Return the `count` nearest other points for each point in `selection`, as `find_nearest` does."""
        neighbors, chords = self.find_nearest(self[selection], count + 1)
        is_other = neighbors != np.arange(len(self))[selection, None]
        is_other[is_other.all(axis=1), -1] = False  # a point with many duplicates may be absent from its own result
        return neighbors[is_other].reshape(-1, count), chords[is_other].reshape(-1, count)
