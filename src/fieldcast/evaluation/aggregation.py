"""Streaming aggregation of statistics, so that no score requires its entire period in memory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fieldcast.core.time_axis import TimeAxis
from fieldcast.evaluation.forecast_batch import ForecastBatch, ObservationStatistics, SpatialWeighting
from fieldcast.evaluation.metrics.deterministic import Metric, Statistic, compute_ratio, compute_squared_error
from fieldcast.evaluation.metrics.spatial import FrameTotals

SEASONS = ("DJF", "MAM", "JJA", "SON")


@dataclass(frozen=True)
class AggregationState:
    """Weighted totals over origins and locations, each (..., lead, target). Addition combines two chunks."""

    observed: ObservationStatistics
    totals: Mapping[Statistic, np.ndarray]
    frames: Mapping[str, np.ndarray]  # by frame metric, (lead, target, ..., 2): numerator and denominator

    def __add__(self, other: "AggregationState") -> "AggregationState":
        totals = {statistic: total + other.totals[statistic] for statistic, total in self.totals.items()}
        frames = {name: total + other.frames[name] for name, total in self.frames.items()}
        return AggregationState(self.observed + other.observed, totals, frames)

    def map_keys(self, keys: Mapping[Any, Any]) -> "AggregationState":
        """Return a copy in which each key of `totals` is replaced by its value in `keys`."""
        return replace(self, totals={keys[statistic]: total for statistic, total in self.totals.items()})

    def sum_over_leads(self) -> "AggregationState":
        totals = {statistic: total.sum(axis=-self.observed.counts.ndim) for statistic, total in self.totals.items()}
        frames = {name: total.sum(axis=0) for name, total in self.frames.items()}
        return AggregationState(self.observed.pool_first_axis(), totals, frames)

    def unfold_locations(self, location_count: int) -> "AggregationState":
        """Reshape the totals of `ForecastBatch.fold_locations` to (..., lead, location, target)."""

        def unfold_array(total: np.ndarray) -> np.ndarray:
            return total.reshape(*total.shape[:-2], -1, location_count, total.shape[-1])

        totals = {statistic: unfold_array(total) for statistic, total in self.totals.items()}
        return AggregationState(self.observed.map_arrays(unfold_array), totals, {})

    def has_metric(self, metric: Metric) -> bool:
        """Return whether all statistics of `metric` were summed. A point forecast has no spread statistics."""
        return self.totals.keys() >= set(metric.statistics)

    def compute_score(self, metric: Metric) -> np.ndarray:
        """Compute `metric`, with NaN where nothing was observed."""
        means = (compute_ratio(self.totals[statistic], self.observed.weight) for statistic in metric.statistics)
        return metric.formula(self.observed, *means)

    def compute_frame_score(self, name: str) -> np.ndarray:
        """Compute the frame metric `name`, with NaN where no frame was valid."""
        return compute_ratio(self.frames[name][..., 0], self.frames[name][..., 1])


@dataclass(frozen=True)
class Aggregator:
    """Sums the statistics of `metrics` and `frames` over a batch, with the locations weighted by `weights`."""

    metrics: Mapping[str, Metric]
    frames: Mapping[str, FrameTotals] = field(default_factory=dict)
    weights: np.ndarray | None = None

    @property
    def statistics(self) -> list[Statistic]:
        """All statistics that may be summed, in an order that is the same in every process."""
        return _list_statistics(self.metrics.values())

    def __call__(self, batches: Mapping[str, ForecastBatch]) -> Iterator[tuple[str, AggregationState, np.ndarray]]:
        """Yield each model's name, its totals, and its losses.

        The losses are each forecast's squared error and weight, (2, origin, lead, target).
        """
        truth = next(iter(batches.values())).truth
        weighting = SpatialWeighting.from_truth(truth, self.weights)
        observed = ObservationStatistics.from_truth(truth, weighting)
        for name, batch in batches.items():
            applicable_metrics = [
                metric
                for metric in self.metrics.values()
                if metric.supports_deterministic or not batch.is_deterministic
            ]
            statistics = _list_statistics(applicable_metrics)
            weighted_sums = {statistic: weighting(statistic(batch)) for statistic in statistics}
            totals = {statistic: values.sum(axis=-3) for statistic, values in weighted_sums.items()}
            frames = {label: statistic(batch.forecast, truth) for label, statistic in self.frames.items()}
            losses = np.stack([weighted_sums[compute_squared_error], weighting.total])
            yield name, AggregationState(observed, totals, frames), losses


@dataclass
class MetricAccumulator:
    """The running totals and per-forecast losses of one model in a backtest."""

    state: AggregationState | None = None
    losses: list[np.ndarray] = field(default_factory=list)  # each (2, origin, lead, target): squared error and weight
    seasons: dict[str, AggregationState] = field(default_factory=dict)
    locations: AggregationState | None = None  # over (lead, location, target)

    @property
    def total(self) -> AggregationState:
        assert self.state is not None
        return self.state

    def map_keys(self, keys: Mapping[Any, Any]) -> "MetricAccumulator":
        seasons = {season: state.map_keys(keys) for season, state in self.seasons.items()}
        locations = None if self.locations is None else self.locations.map_keys(keys)
        return MetricAccumulator(self.total.map_keys(keys), self.losses, seasons, locations)

    def extend(self, later: "MetricAccumulator") -> None:
        """Add the totals and append the losses of `later`, whose origins follow these."""
        self.state = _add_states(self.state, later.total)
        self.losses += later.losses
        for season, state in later.seasons.items():
            self.seasons[season] = _add_states(self.seasons.get(season), state)
        if later.locations is not None:
            self.locations = _add_states(self.locations, later.locations)


@dataclass
class AccumulatorSet:
    """The accumulator of each model, with the breakdowns that are named in `by`."""

    aggregator: Aggregator
    time_axis: TimeAxis
    by: tuple[str, ...] = ()
    models: dict[str, MetricAccumulator] = field(default_factory=dict)

    def add_batches(self, origins: np.ndarray, batches: Mapping[str, ForecastBatch]) -> None:
        for name, state, losses in self.aggregator(batches):
            accumulator = self.models.setdefault(name, MetricAccumulator())
            accumulator.state = _add_states(accumulator.state, state)
            accumulator.losses.append(losses)
        if "season" in self.by:
            self._add_seasons(origins, batches)
        if "location" in self.by:
            self._add_locations(batches)

    def to_indexed(self) -> dict[str, MetricAccumulator]:
        """Return the accumulators keyed by statistic index, since function identity differs between processes."""
        indices = {statistic: index for index, statistic in enumerate(self.aggregator.statistics)}
        return {name: accumulator.map_keys(indices) for name, accumulator in self.models.items()}

    def merge_indexed(self, indexed: Mapping[str, MetricAccumulator]) -> None:
        """Append the `to_indexed` accumulators of the subsequent origins."""
        statistics = dict(enumerate(self.aggregator.statistics))
        for name, accumulator in indexed.items():
            self.models.setdefault(name, MetricAccumulator()).extend(accumulator.map_keys(statistics))

    def _add_seasons(self, origins: np.ndarray, batches: Mapping[str, ForecastBatch]) -> None:
        """Add `batches` to the seasonal totals, by the month of the valid time and not of the origin."""
        truth = next(iter(batches.values())).truth
        time_indices = origins[:, None] + np.arange(truth.shape[1])
        months = self.time_axis.calendar.to_months(self.time_axis.to_instants(time_indices.ravel()))
        seasons = (months.reshape(time_indices.shape) + 1) % 12 // 3
        for index in np.unique(seasons):
            season_truth = np.where((seasons == index)[:, :, None, None], truth, np.nan)
            season_batches = {name: replace(batch, truth=season_truth) for name, batch in batches.items()}
            for name, state, _ in self.aggregator(season_batches):
                season_states = self.models[name].seasons
                season_states[SEASONS[index]] = _add_states(season_states.get(SEASONS[index]), state)

    def _add_locations(self, batches: Mapping[str, ForecastBatch]) -> None:
        aggregator = Aggregator({name: metric for name, metric in self.aggregator.metrics.items() if metric.is_local})
        for name, state, _ in aggregator({name: batch.fold_locations() for name, batch in batches.items()}):
            location_state = state.unfold_locations(batches[name].truth.shape[-1])
            self.models[name].locations = _add_states(self.models[name].locations, location_state)


def _list_statistics(metrics: Iterable[Metric]) -> list[Statistic]:
    """Return the distinct statistics of `metrics`, after the squared error, which significance tests need."""
    statistics = [statistic for metric in metrics for statistic in metric.statistics]
    return list(dict.fromkeys([compute_squared_error, *statistics]))


def _add_states(earlier: AggregationState | None, later: AggregationState) -> AggregationState:
    return later if earlier is None else earlier + later
