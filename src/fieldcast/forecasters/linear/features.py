"""Lag and neighborhood features for regressions that are shared by all locations."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from fieldcast.core import limits
from fieldcast.core.errors import OptionError
from fieldcast.core.geometry import Geometry
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, sample_stratified
from fieldcast.data.imputation import fill_gaps
from fieldcast.data.subsampling import filter_origins_by_chunk
from fieldcast.spatial.points import Points

INPUT = -1
NEIGHBOR = -2
CONSTANT = -3
LEVEL = -4
"""The type codes of features that are not a target's lags."""

NEIGHBOR_LAGS = 2
_DISTANCES = (1, 3, 9)
_NEAREST_STATIONS = 6
_MAX_FEATURES = 2000
_MIN_CHUNKS = 64


def get_neighbor_distances(geometry: Geometry) -> tuple[int, ...]:
    """Return the neighbor distances of a grid, in cells, or an empty tuple for stations."""
    return tuple(distance for distance in _DISTANCES if geometry.is_grid and distance < max(geometry.shape))


def find_nearest_stations(geometry: Geometry) -> np.ndarray | None:
    """Return the nearest observed stations with coordinates, (rank, location). Other stations map to themselves."""
    located = np.flatnonzero(geometry.mask & geometry.has_coordinates)
    if geometry.is_grid or len(located) < 2:
        return None
    count = min(_NEAREST_STATIONS, len(located) - 1)
    nearest = np.tile(np.arange(geometry.size), (count, 1))
    nearest[:, located] = located[Points.from_geometry(geometry, located).find_neighbors(count)[0]].T
    return nearest


def standardize_static(static: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Standardize `static` over the `observed` locations. Missing values become zero."""
    fields = np.ma.masked_array(static, ~(np.isfinite(static) & observed), float)
    centered = fields - fields.mean(axis=1, keepdims=True)
    return (centered / centered.std(axis=1, keepdims=True)).filled(0).astype(np.float32)


@lru_cache(maxsize=2)
def _find_neighbor_rings(geometry: Geometry, distances: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Return the neighbor indices at each distance. Cached, because this costs as much as a forecast."""
    return tuple(map(geometry.find_neighbors, distances))


@dataclass(frozen=True)
class RegressionSample:
    """Training samples in time order. A case is one location at one origin."""

    origins: np.ndarray  # (case,)
    features: np.ndarray  # (feature, case)
    truth: np.ndarray  # (lead, target, case), NaN where missing

    def __getitem__(self, indices: np.ndarray) -> "RegressionSample":
        return RegressionSample(self.origins[indices], self.features[:, indices], self.truth[..., indices])


@dataclass(frozen=True, eq=False)
class LagFeatures:
    """A location's lags of every variable, its known and static inputs, and recent differences from its neighbors."""

    history: int = 0
    horizon: int = 0
    distances: tuple[int, ...] = ()
    use_area_mean: bool = False  # whether the mean over all locations is treated as a neighbor
    nearest_stations: np.ndarray | None = None  # (rank, location): neighbor indices of stations
    static: np.ndarray | None = None  # (field, location), scaled
    use_neighbor_levels: bool = False  # adds the nearest neighbors' latest values, since a tree cannot sum differences

    def compute_features(self, record: Record, origins: np.ndarray, locations: np.ndarray | slice) -> np.ndarray:
        """Return the features, (origin, feature, location), in the order of `get_sources`."""
        past = fill_gaps(record.read_history(origins, self.history))
        recent = past[:, -NEIGHBOR_LAGS:, : record.n_targets]
        local_values = recent[..., None, locations]
        groups = [past[..., locations], fill_gaps(record.read_known_inputs(origins, self.horizon)[..., locations])]
        if self.static is not None:
            groups.append(np.tile(self.static[:, locations], (len(origins), 1, 1)))
        nearby = [
            recent.take(indices[:, locations], -1, mode="clip") for indices in self._get_neighbors(record.geometry)
        ]
        levels = [nearby[0][:, -1].copy()] if self.use_neighbor_levels and nearby else []
        groups += [np.subtract(neighbor_values, local_values, out=neighbor_values) for neighbor_values in nearby]
        if self.use_area_mean:
            mask = record.geometry.mask
            area_mean = recent.mean(axis=-1, keepdims=True, where=True if mask.all() else mask)
            groups.append(area_mean[..., None] - local_values)
        groups += [np.ones_like(local_values[:, 0, 0]), *levels]
        return np.concatenate([group.reshape(len(origins), -1, local_values.shape[-1]) for group in groups], axis=1)

    def get_sources(self, record: Record) -> np.ndarray:
        """Return, for each feature, the index of the target that it lags, or else its negative type code."""
        lags = np.tile(np.arange(record.frame_shape[0]), self.history)
        inputs = self.horizon * len(record.roles.known) + (0 if self.static is None else len(self.static))
        rings = [len(ring) for ring in self._get_neighbors(record.geometry)]
        nearby = (sum(rings) + self.use_area_mean) * min(NEIGHBOR_LAGS, self.history) * record.n_targets
        levels = rings[0] * record.n_targets if self.use_neighbor_levels and rings else 0
        other_sources = np.repeat([INPUT, NEIGHBOR, CONSTANT, LEVEL], [inputs, nearby, 1, levels])
        return np.concatenate([np.where(lags < record.n_targets, lags, INPUT), other_sources])

    def draw_sample(self, record: Record, origins: np.ndarray) -> RegressionSample:
        """Draw a training sample in bounded time and memory.

        Neighboring cells are more redundant than consecutive steps, so locations are subsampled before origins.
        """
        feature_count = self._validate_feature_count(record)
        origin_limit = SampleLimit(16 * limits.SAMPLE_VALUES, min_count=200, max_count=20_000)
        max_origins = origin_limit.compute_count(self.history * prod(record.frame_shape))
        origins = sample_stratified(
            filter_origins_by_chunk(record, origins, max(_MIN_CHUNKS, max_origins // 4)), max_origins
        )
        observed = np.flatnonzero(record.geometry.mask)
        width = feature_count + self.horizon * record.n_targets
        location_limit = SampleLimit(4 * limits.SAMPLE_VALUES, max_count=len(observed))
        location_count = location_limit.compute_count(width * len(origins))
        rng = np.random.default_rng(0)
        features, truth = [], []
        for group in np.array_split(origins, min(len(origins), 50)):
            locations = np.sort(rng.choice(observed, location_count, replace=False))
            for origin_batch in record.iter_batches(group, self.history + self.horizon):
                batch_features = self.compute_features(record, origin_batch, locations)
                features.append(batch_features.swapaxes(0, 1).reshape(feature_count, -1))
                future = record.read_targets(origin_batch, self.horizon)[..., locations]
                truth.append(future.transpose(1, 2, 0, 3).reshape(self.horizon, record.n_targets, -1))
        return RegressionSample(
            origins.repeat(location_count), np.concatenate(features, axis=-1), np.concatenate(truth, axis=-1)
        )

    def _get_neighbors(self, geometry: Geometry) -> list[np.ndarray]:
        """Return the neighbor indices, (neighbor, location), of each ring of cells and of the nearest stations."""
        neighbors = list(_find_neighbor_rings(geometry, self.distances))
        if self.nearest_stations is not None:
            neighbors.append(self.nearest_stations)
        return neighbors

    def _validate_feature_count(self, record: Record) -> int:
        """Return the number of features. Raise `OptionError` if it exceeds `_MAX_FEATURES`."""
        count = len(self.get_sources(record))
        if count > _MAX_FEATURES:
            raise OptionError(
                f"history={self.history} with {len(record.roles.variables)} variables gives the regression "
                f"{count} inputs, and its limit is {_MAX_FEATURES}.\nShorten history, or use fewer variables."
            )
        return count
