"""Neighbors of each spatial order, by adjacency, distance band or lag-1 cross-correlation."""

from collections.abc import Iterator
from itertools import count, product

import numpy as np
from scipy.sparse import csr_array, eye_array

from fieldcast.core import limits
from fieldcast.core.errors import OptionError
from fieldcast.core.geometry import Geometry
from fieldcast.spatial.matrix import normalize_rows
from fieldcast.spatial.points import Points

MAX_NEIGHBOR_PAIRS = 2**26
"""The maximum number of neighbors, summed over all locations."""


def standardize_series(series: np.ndarray, locations: np.ndarray) -> np.ndarray:
    """Convert `locations` of `series`, (step, location), to rows of mean 0 and norm 1.

    NaN and constant series become 0.
    """
    rows = np.empty((len(locations), len(series)), np.result_type(series, np.float32))
    for block in _split_rows(len(locations), len(series)):
        values = np.ma.masked_invalid(series[:, locations[block]].T.astype(float))
        centered = (values - values.mean(axis=1, keepdims=True)).filled(0)
        is_variable = np.ma.filled(np.ma.ptp(values, axis=1) > 0, False)
        rows[block] = centered / np.where(is_variable, np.linalg.norm(centered, axis=1), np.inf)[:, None]
    return rows


def compute_lag_correlations(rows: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Compute the lag-1 cross-correlation of each standardized row with its `neighbors`: (location, neighbor)."""
    return np.stack(
        [rows[columns, :-1].astype(float) @ row[1:] for row, columns in zip(rows, neighbors, strict=True)],
    )


def find_top_correlated(rows: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` other rows with the largest absolute lag-1 correlation with each row, in descending order."""
    indices = []
    for block in _split_rows(len(rows), len(rows)):
        strength = np.abs(rows[block, 1:] @ rows[:, :-1].T)
        strength[np.arange(len(block)), block] = -1
        indices.append(np.argsort(-strength, axis=1, kind="stable")[:, :count].copy())
    return np.concatenate(indices)


def _split_rows(row_count: int, width: int) -> list[np.ndarray]:
    return np.array_split(np.arange(row_count), 1 + row_count * width // limits.CHUNK_VALUES)


def build_adjacency(geometry: Geometry, include_corners: bool) -> csr_array:
    """Build the adjacency matrix of a grid's observed cells: rook, or queen with `include_corners`."""
    size = int(geometry.mask.sum())
    cells = np.where(geometry.mask, geometry.mask.cumsum() - 1, -1).reshape(geometry.shape)
    padded = cells
    for is_periodic, widths in zip(geometry.periodic_axes, (((1, 1), (0, 0)), ((0, 0), (1, 1))), strict=True):
        padded = np.pad(padded, widths, "wrap") if is_periodic else np.pad(padded, widths, constant_values=-1)
    height, width = geometry.shape
    shifts = [(y, x) for y, x in product(range(3), repeat=2) if include_corners or 1 in (y, x)]
    neighbors = np.stack([padded[y : y + height, x : x + width] for y, x in shifts])
    cells = np.broadcast_to(cells, neighbors.shape)
    is_adjacent = (cells >= 0) & (neighbors >= 0) & (cells != neighbors)
    return csr_array(
        (np.ones(is_adjacent.sum(), bool), (cells[is_adjacent], neighbors[is_adjacent])), shape=(size, size)
    )


def iter_graph_orders(adjacency: csr_array) -> Iterator[csr_array]:
    """Yield row-normalized weights for the neighbors at graph distance 1, 2, ..., while any exist."""
    size = adjacency.shape[0]
    frontier = adjacency = adjacency.astype(bool)
    visited = eye_array(size, dtype=bool, format="csr")
    while frontier.nnz:
        yield normalize_rows(frontier.astype(float))
        visited = visited + frontier
        if visited.nnz == size**2:
            return
        frontier = (frontier @ adjacency) > visited


def compute_min_band(points: Points) -> float:
    """Return the smallest distance within which every point has a neighbor."""
    return float(points.to_distance(points.find_neighbors(1)[1]).max())


def iter_band_orders(points: Points, band: float) -> Iterator[csr_array]:
    """Yield row-normalized weights for successive distance bands of width `band`, until one is empty."""
    visited = eye_array(len(points), dtype=bool, format="csr")
    for order in count(1):
        radius = points.to_chord(order * band) + points.tolerance
        sample = points[:: max(1, len(points) // 1000)]
        mean_count = np.mean(points.tree.query_ball_point(sample.vectors, radius, return_length=True))
        if mean_count * len(points) > MAX_NEIGHBOR_PAIRS:
            if order > 1:
                return
            raise OptionError(
                f"A band of {band:g} gives each of {len(points):,} locations about {mean_count:,.0f} neighbours, "
                f"and the limit is {MAX_NEIGHBOR_PAIRS:,} in total.\nSet a narrower `band`, or use knn weights."
            )
        first, second = points.tree.query_pairs(radius, output_type="ndarray").T
        within = csr_array((np.ones(len(first), bool), (first, second)), shape=visited.shape)
        frontier = (within + within.T) > visited
        if not frontier.nnz:
            return
        yield normalize_rows(frontier.astype(float))
        visited = visited + frontier
