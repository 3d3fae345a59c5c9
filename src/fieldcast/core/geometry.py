"""The spatial layout of a record's locations."""

from dataclasses import dataclass
from itertools import product

import numpy as np


@dataclass(frozen=True, eq=False)
class Geometry:
    """Locations under one flat index, in C order: grid cells if `shape` has two axes, otherwise stations."""

    shape: tuple[int, ...]
    mask: np.ndarray  # (location,), true where a target was ever observed
    periodic_axes: tuple[bool, ...]  # for each axis, whether it spans 360 degrees
    areas: np.ndarray  # (location,), relative; all equal for stations
    coordinates: np.ndarray | None = None  # (location, 2): latitude and longitude, or y and x; NaN if unknown
    is_geographic: bool = False  # whether the coordinates are latitude and longitude, in degrees
    names: np.ndarray | None = None  # (location,), the stations' names as text

    @property
    def size(self) -> int:
        return len(self.mask)

    @property
    def is_grid(self) -> bool:
        return len(self.shape) == 2

    @property
    def has_coordinates(self) -> np.ndarray:
        """Whether each location has coordinates."""
        return np.zeros(self.size, bool) if self.coordinates is None else np.isfinite(self.coordinates).all(axis=1)

    def get_labels(self, locations: np.ndarray) -> np.ndarray:
        """Return the names of `locations` for messages, or their flat indices if they are unnamed."""
        return locations if self.names is None else self.names[locations]

    def find_neighbors(self, distance: int) -> np.ndarray:
        """Return the index of the cell `distance` away in each of four directions: (direction, location).

        Indices beyond a non-periodic edge are clamped. A masked neighbor is replaced by the location itself.
        """
        cells = np.arange(self.size).reshape(self.shape)
        neighbors = []
        for axis, shift in product((0, 1), (-distance, distance)):
            indices = np.arange(self.shape[axis]) + shift
            shifted = (
                cells.take(indices, axis, mode="wrap")
                if self.periodic_axes[axis]
                else cells.take(indices, axis, mode="clip")
            )
            neighbors.append(np.where(self.mask[shifted], shifted, cells).ravel())
        return np.stack(neighbors)
