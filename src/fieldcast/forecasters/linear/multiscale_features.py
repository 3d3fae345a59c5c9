"""Features of the multiscale regression: lags, long-term means, seasonal lags and neighbors of one target."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from math import prod
from typing import Any

import numpy as np

from fieldcast.core import limits
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, subsample
from fieldcast.core.task import ForecastTask
from fieldcast.data.imputation import fill_gaps
from fieldcast.data.statistics import Statistics
from fieldcast.forecasters.linear.features import find_nearest_stations, get_neighbor_distances, standardize_static

_SEASONAL_LAG_GROUPS = (range(1, 2), range(2, 8))  # in periods: the latest, and the six before it
_OCTAVES = 5  # number of long-term means beyond the history, each spanning twice the previous
_LEADING_STATION_COUNT = 4
_MAX_STATIONS = 4000  # above this, lagged cross-correlations are not computed
_MAX_LAGS = 48
_AMPLITUDE_PRIOR_FRACTION = 0.3  # shrinks an amplitude anomaly toward zero, relative to the steps it is estimated on


@dataclass(frozen=True)
class FeatureGroups:
    """Feature groups: `shared` ones of shape (feature, case), and `by_lead` ones of shape (feature, lead, case)."""

    shared: dict[str, np.ndarray]
    by_lead: dict[str, np.ndarray]
    anchor: np.ndarray  # (case,): reference level of the features and the forecast
    climatology: np.ndarray  # (lead + 1, case): from the last observed step on, including the location's mean
    time_indices: np.ndarray  # (case,)

    @classmethod
    def concatenate(cls, parts: list["FeatureGroups"]) -> "FeatureGroups":
        """Concatenate `parts` along the case axis."""

        def join_values(values: list[Any]) -> Any:
            if isinstance(values[0], dict):
                return {name: join_values([groups[name] for groups in values]) for name in values[0]}
            return np.concatenate(values, axis=-1)

        return cls(*(join_values([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True, eq=False)
class MultiscaleFeatures:
    """The fitted statistics from which one target's multiscale features are computed."""

    target: int
    history: int
    horizon: int
    lookback_steps: int  # steps spanned by the longest mean
    is_anchored: bool
    seasons: tuple[int, ...]  # periods that recur within `lookback_steps`
    harmonics: np.ndarray  # (harmonic, 2): cycle index and harmonic number
    means: np.ndarray  # (variable, location)
    center: np.ndarray  # (location,): mean of the climatology; zero for a non-negative, multiplicative target
    seasonal_variance: np.ndarray  # (location,): mean square of the climatology about `center`
    neighbors: np.ndarray  # (neighbor, location)
    location_features: np.ndarray  # (feature, location), standardized

    @classmethod
    def fit(cls, record: Record, task: ForecastTask, target: int, is_anchored: bool) -> "MultiscaleFeatures":
        """Estimate the statistics of `target` at each location, from a sample of the steps of `record`."""
        history, geometry, periods = task.history, record.geometry, record.time_axis.periods
        frame_size = prod(record.frame_shape)
        max_lookback_steps = min(history * 2**_OCTAVES, record.span // 4)
        lookback_steps = max(history, min(max_lookback_steps, limits.SAMPLE_VALUES // frame_size))
        means = Statistics.from_record(record).location_means.astype(np.float32)
        step_limit = SampleLimit(limits.SAMPLE_VALUES // 4, min_count=32, max_count=2000)
        time_indices = subsample(record.time_indices, frame_size, step_limit)
        current, previous, earlier = (
            np.nan_to_num(record.read(time_indices - lag)[:, target] - means[target]) for lag in (0, 1, task.horizon)
        )
        climatology_values = compute_climatology(record, time_indices, target) + means[target]
        is_nonnegative = -0.5 * climatology_values.mean() < climatology_values.min() < 0.2 * climatology_values.mean()
        center = np.zeros_like(climatology_values[0]) if is_nonnegative else climatology_values.mean(axis=0)
        variance = np.mean(current**2, axis=0) + 1e-6
        location_features = [
            np.log(variance),
            *(np.mean(current * lagged, axis=0) / variance for lagged in (previous, earlier)),
        ]
        if geometry.coordinates is not None:
            location_features.extend(geometry.coordinates.T)
        location_features.extend(record.static)
        harmonics = [
            (index, harmonic)
            for index, cycle, harmonic in ((0, "day", 1), (0, "day", 2), (2, "year", 1))
            if 2 * harmonic < periods.get(cycle, 0) <= record.span / 1.2
        ]
        return cls(
            target,
            history,
            task.horizon,
            lookback_steps,
            is_anchored,
            record.time_axis.get_seasonal_periods(lookback_steps),
            np.array(harmonics, int).reshape(-1, 2),
            means,
            center,
            np.mean((climatology_values - center) ** 2, axis=0),
            _find_neighbors(record, current / np.sqrt(variance), previous / np.sqrt(variance)),
            standardize_static(np.array(location_features), geometry.mask).clip(-3, 3),
        )

    def iter_batches(self, record: Record, origins: np.ndarray, cases_per_origin: int) -> Iterator[np.ndarray]:
        """Yield batches of indices into `origins` whose time steps and features fit in memory."""
        order = np.argsort(origins)
        steps = np.cumsum(np.diff(origins[order], prepend=origins.min()).clip(max=self.lookback_steps + self.horizon))
        cumulative_values = (
            steps * np.prod(record.frame_shape) + np.arange(len(order)) * cases_per_origin * 16 * self.horizon
        )
        return iter(np.split(order, np.flatnonzero(np.diff(cumulative_values // limits.CHUNK_VALUES)) + 1))

    def compute_features(self, record: Record, origins: np.ndarray, locations: np.ndarray) -> FeatureGroups:
        """Return the features of each origin and location.

        `locations` is (origin, location), or (1, location) if shared.
        """
        window = LagWindow(self, record, origins, locations)
        history, anchor = self.history, window.anchor
        target_lags = window.read_history(self.target)[:, ::-1] - anchor[:, None]
        target_lags = list(target_lags.swapaxes(0, 1))
        long_term_means = [
            window.compute_mean(span, 2 * span)
            for span in (history << octave for octave in range(_OCTAVES))
            if 2 * span <= self.lookback_steps
        ]
        area = [window.compute_area_mean(*span) for span in ((0, 1), (1, 2), (0, history), (history, 4 * history))]
        neighbor_means = [
            [window.compute_mean(*span, neighbor_indices) for neighbor_indices in self.neighbors]
            for span in ((0, 1), (1, 2), (0, history))
        ]
        local_means = target_lags[0], target_lags[min(1, history - 1)], np.mean(target_lags, axis=0)
        neighbor_means = [
            [feature - local_mean for feature in ring]
            for ring, local_mean in zip(neighbor_means, local_means, strict=True)
        ]
        main_features = [
            target_lags[0],
            target_lags[0] - local_means[1],
            np.mean(target_lags[: max(2, history // 4)], axis=0),
            local_means[2],
            area[0],
        ]
        phases = record.time_axis.compute_phases(origins)[:, self.harmonics[:, 0]] * self.harmonics[:, 1]
        harmonics = np.concatenate([np.sin(phases), np.cos(phases)], axis=1).T[:, :, None].astype(np.float32)
        shared = {
            "target_lags": target_lags[:_MAX_LAGS],
            "long_term_means": long_term_means,
            "neighbors": [feature for ring in neighbor_means for feature in ring],
            "area": area,
            "covariates": window.compute_covariate_features(),
            "phase_interactions": [feature * harmonic for feature in main_features for harmonic in harmonics],
            "location_interactions": [
                feature * location_feature[locations]
                for feature in main_features + neighbor_means[0]
                for location_feature in self.location_features
            ],
        }
        by_lead = {
            "seasonal_lags": window.compute_seasonal_lags(),
            "amplitude": window.compute_amplitude_features(),
            "known": window.compute_known_features(),
        }
        climatology_values = window.get_cycle(np.arange(-1, self.horizon)) + self.center[locations]
        shape = anchor.shape
        return FeatureGroups(
            {name: _stack_features(group, shape) for name, group in shared.items() if group},
            {name: _stack_features(group, (self.horizon, *shape)) for name, group in by_lead.items() if group},
            (anchor + self.means[self.target, locations]).ravel(),
            climatology_values.reshape(len(climatology_values), -1),
            origins.repeat(shape[1]),
        )


class LagWindow:
    """The lookback steps of some origins, read once, as anomalies from each location's mean.

    Results have shape (origin, location), after any lead axis. A missing step is treated as equal to the anchor.
    """

    def __init__(
        self, features: "MultiscaleFeatures", record: Record, origins: np.ndarray, locations: np.ndarray
    ) -> None:
        self.features = features
        self.record = record
        self.locations = locations
        time_indices = np.unique(origins[:, None] + np.arange(-features.lookback_steps, features.horizon))
        self.rows = np.searchsorted(time_indices, origins)[:, None]
        self.anomalies = (record.read(time_indices) - features.means).astype(np.float32, copy=False)
        self.values = self.anomalies[:, features.target]
        is_observed = ~np.isnan(self.values)
        filled = np.where(is_observed, self.values, 0)
        self.cycle = compute_climatology(record, time_indices, features.target) + features.means[features.target]
        self.cycle = self.cycle - features.center
        self.cycle_cross_sums = np.einsum("tl,tl->t", filled, self.cycle)
        self.cycle_square_sums = np.einsum("tl,tl->t", self.cycle, self.cycle * is_observed)
        self.totals = _compute_prefix_sums(filled), _compute_prefix_sums(is_observed)
        counts = is_observed.sum(axis=1, keepdims=True)
        area_means = filled.sum(axis=1, keepdims=True) / counts.clip(min=1)
        self.area_totals = _compute_prefix_sums(area_means), _compute_prefix_sums(counts > 0)
        self.anchor = self._compute_level(self.totals, locations)

    def _compute_level(self, prefix_sums: tuple[np.ndarray, np.ndarray], locations: np.ndarray) -> np.ndarray:
        """Return the mean over the lookback steps, shrunk toward the climatology if over half are missing."""
        total, count = (
            sums[self.rows, locations] - sums[self.rows - self.features.lookback_steps, locations]
            for sums in prefix_sums
        )
        return (total / count.clip(min=self.features.lookback_steps / 2) * self.features.is_anchored).astype(np.float32)

    def compute_mean(self, first: int, last: int, neighbor_indices: np.ndarray | None = None) -> np.ndarray:
        """Return the mean from lag `first` to `last`, minus the level, at each location or at its neighbor."""
        locations = self.locations if neighbor_indices is None else neighbor_indices[self.locations]
        return self._compute_anomaly(self.totals, locations, first, last)

    def compute_area_mean(self, first: int, last: int) -> np.ndarray:
        """Return the mean over all locations from lag `first` to `last`, minus its level: (origin, 1)."""
        return self._compute_anomaly(self.area_totals, np.zeros((1, 1), int), first, last)

    def _compute_anomaly(
        self, prefix_sums: tuple[np.ndarray, np.ndarray], locations: np.ndarray, first: int, last: int
    ) -> np.ndarray:
        ends = [self.rows - min(lag, self.features.lookback_steps) for lag in (first, last)]
        total, count = (sums[ends[0], locations] - sums[ends[1], locations] for sums in prefix_sums)
        return ((total - count * self._compute_level(prefix_sums, locations)) / count.clip(min=1)).astype(np.float32)

    def read_history(self, variable: int) -> np.ndarray:
        """Return the imputed history of `variable`, with shape (origin, step, location)."""
        rows = (self.rows + np.arange(-self.features.history, 0))[:, :, None]
        values = self.anomalies[rows, variable, self.locations[:, None]]
        level = self.anchor[:, None] if variable == self.features.target else np.zeros_like(self.anchor[:, None])
        return fill_gaps((values - level)[:, :, None])[:, :, 0] + level

    def compute_covariate_features(self) -> list[np.ndarray]:
        """Return the last three lags and the mean of every other variable."""
        others = (
            self.read_history(variable)
            for variable in range(self.anomalies.shape[1])
            if variable != self.features.target
        )
        return [feature for past in others for feature in (*past.swapaxes(0, 1)[-3:], past.mean(axis=1))]

    def compute_known_features(self) -> list[np.ndarray]:
        """Return each known input at each lead, at the step before, and averaged up to that lead."""
        first, leads = self.anomalies.shape[1] - len(self.record.roles.known), np.arange(self.features.horizon + 1)
        rows, result = self.rows + leads[:, None, None] - 1, []
        for variable in range(first, self.anomalies.shape[1]):
            values = np.nan_to_num(self.anomalies[rows, variable, self.locations])
            result += [values[1:], values[:-1], values[1:].cumsum(axis=0) / leads[1:, None, None]]
        return result

    def compute_seasonal_lags(self) -> list[np.ndarray]:
        """Return the values at the same time of day, week or year: the latest, and the mean of the earlier ones."""
        leads, result = np.arange(self.features.horizon)[:, None, None], []
        for season in self.features.seasons:
            for repeats in _SEASONAL_LAG_GROUPS:
                if lags := [repeat * season for repeat in repeats if repeat * season <= self.features.lookback_steps]:
                    values = (self.values[self.rows + leads % season - lag, self.locations] for lag in lags)
                    result.append(
                        np.mean([np.nan_to_num(lagged - self.anchor, copy=False) for lagged in values], axis=0)
                    )
        return result

    def get_cycle(self, leads: np.ndarray) -> np.ndarray:
        """Return the climatology about its center at `leads`, which may be negative."""
        return self.cycle[self.rows + leads[:, None, None], self.locations]

    def compute_amplitude_features(self) -> list[np.ndarray]:
        """Return the future cycle times its recent amplitude anomaly, estimated locally and over the area."""
        features = self.features
        if not features.seasonal_variance.max() > 1e-6:
            return []
        result, future_cycle = [], self.get_cycle(np.arange(features.horizon))
        for span in sorted({min(2, features.history), features.history}):
            offsets = np.arange(-span, 0)
            cycle = self.get_cycle(offsets)
            values = self.values[self.rows + offsets[:, None, None], self.locations] - self.anchor
            prior_weight = _AMPLITUDE_PRIOR_FRACTION * span
            local_prior = prior_weight * features.seasonal_variance[self.locations]
            local_amplitude = np.nansum(cycle * values, axis=0) / (np.sum(cycle**2, axis=0) + local_prior + 1e-6)
            area_prior = prior_weight * features.seasonal_variance.sum(where=self.record.geometry.mask)
            cross_sum = self.cycle_cross_sums[self.rows + offsets].sum(axis=1, keepdims=True)
            square_sum = self.cycle_square_sums[self.rows + offsets].sum(axis=1, keepdims=True)
            area_amplitude = cross_sum / (square_sum + area_prior + 1e-6)
            result += [local_amplitude * future_cycle, area_amplitude * future_cycle]
        return result


def _compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    """Return the exclusive prefix sums of `values` along the first axis."""
    sums = np.zeros((len(values) + 1, values.shape[1]))  # float32 would make a forecast depend on its batch
    for row, step in enumerate(values):  # much faster than cumsum along the first axis
        np.add(sums[row], step, out=sums[row + 1])
    return sums


def compute_climatology(record: Record, time_indices: np.ndarray, target: int) -> np.ndarray:
    """Return the value that a zero anomaly represents, in the record's scale, with shape (step, location)."""
    zeros = np.zeros((len(time_indices), target + 1, record.geometry.size), np.float32)
    climatology = record.transforms.invert(time_indices, zeros)[:, target] / record.scale[target]
    return climatology.astype(np.float32, copy=False)


def _find_neighbors(record: Record, current: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Return rings of grid cells, or the nearest stations plus those with the highest lag-1 cross-correlation."""
    geometry = record.geometry
    neighbors = [
        indices for distance in get_neighbor_distances(geometry) for indices in geometry.find_neighbors(distance)
    ]
    if (nearest := find_nearest_stations(geometry)) is not None:
        neighbors += list(nearest)
    if not geometry.is_grid and 1 < geometry.size <= _MAX_STATIONS:
        lagged_correlations = current.T @ previous
        np.fill_diagonal(lagged_correlations, -np.inf)
        leading_count = min(_LEADING_STATION_COUNT, geometry.size - 1)
        neighbors += list(np.argsort(-lagged_correlations, axis=1)[:, :leading_count].T)
    return np.array(neighbors, np.int32).reshape(-1, geometry.size)


def _stack_features(features: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Broadcast each feature to `shape`, stack them, and merge the origin and location axes into cases."""
    stacked = np.empty((len(features), *shape), np.float32)
    for row, feature in zip(stacked, features, strict=True):
        row[...] = feature
    return stacked.reshape(len(features), *shape[:-2], -1)
