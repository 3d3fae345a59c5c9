"""The inputs of every metric: a batch of forecasts, the spatial weighting, and statistics of the observations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fieldcast.data.normals import Normals


@dataclass(frozen=True)
class SpatialWeighting:
    """Computes weighted sums over the locations. A value is excluded only if its observation is missing."""

    weights: np.ndarray  # (location,)
    missing: np.ndarray | None  # (origin, lead, target, location); None if nothing is missing
    total: np.ndarray  # (origin, lead, target): the weight of each frame

    @classmethod
    def from_truth(cls, truth: np.ndarray, weights: np.ndarray | None = None) -> "SpatialWeighting":
        missing, weights = np.isnan(truth), np.ones(truth.shape[-1]) if weights is None else weights
        if missing.any():
            return cls(weights, missing, np.einsum("...l,l", ~missing, weights))
        return cls(weights, None, np.full(truth.shape[:-1], weights.sum()))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` from (..., origin, lead, target, location) to (..., origin, lead, target), in float64.

        Excluded entries of `values` are set to zero in place, since a copy would cost as much as the sum.
        """
        if self.missing is not None:
            np.copyto(values, 0, where=self.missing)
        return np.einsum("...l,l", values, self.weights)


@dataclass(frozen=True)
class ObservationStatistics:
    """The count, range and variance of the observations over origins and locations, each (lead, target).

    They are computed once for all models. Addition combines two chunks. Squares are taken about each chunk's mean, to
    avoid catastrophic cancellation with an offset such as that of a Kelvin temperature.
    """

    counts: np.ndarray
    weight: np.ndarray
    mean: np.ndarray
    sum_of_squares: np.ndarray  # the weighted sum of squared departures from the mean
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_truth(cls, truth: np.ndarray, weighting: SpatialWeighting) -> "ObservationStatistics":
        """Compute the statistics of `truth`, (origin, lead, target, location)."""
        counts = np.full(truth.shape[1:3], len(truth) * truth.shape[3])
        counts = counts if weighting.missing is None else counts - np.count_nonzero(weighting.missing, axis=(0, 3))
        weight, deviations = weighting.total.sum(axis=0), truth.astype(float)
        mean = weighting(deviations).sum(axis=0) / np.where(weight > 0, weight, 1)
        deviations -= mean[:, :, None]
        sum_of_squares = weighting(np.square(deviations, out=deviations)).sum(axis=0)
        low, high = np.fmin.reduce(truth, axis=(0, 3)), np.fmax.reduce(truth, axis=(0, 3))
        return cls(counts, weight, mean, sum_of_squares, low, high)

    def __add__(self, other: "ObservationStatistics") -> "ObservationStatistics":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return ObservationStatistics(*map(np.stack, pairs)).pool_first_axis()

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> "ObservationStatistics":
        return ObservationStatistics(*map(function, vars(self).values()))

    def pool_first_axis(self) -> "ObservationStatistics":
        """Combine the statistics along the first axis."""
        weight = self.weight.sum(axis=0)
        mean = (self.weight * self.mean).sum(axis=0) / np.where(weight > 0, weight, 1)
        sum_of_squares = (self.sum_of_squares + self.weight * np.square(self.mean - mean)).sum(axis=0)
        low, high = np.fmin.reduce(self.low), np.fmax.reduce(self.high)
        return ObservationStatistics(self.counts.sum(axis=0), weight, mean, sum_of_squares, low, high)


@dataclass(frozen=True)
class ForecastBatch:
    """Forecasts and their observations, in the user's units, each (origin, lead, target, location)."""

    forecast: np.ndarray
    truth: np.ndarray  # NaN where nothing is scored
    quantiles: Mapping[float, np.ndarray] = field(default_factory=dict)  # by level
    members: np.ndarray | None = None  # along a first axis
    normals: Normals | None = None
    expected: np.ndarray | None = None  # the climatology that anomalies are taken from
    origins: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    @cached_property
    def error(self) -> np.ndarray:
        """Forecast minus observation. It is undefined where the observation is missing."""
        return self.forecast - self.truth

    @property
    def is_deterministic(self) -> bool:
        """Whether this is a point forecast, which is scored as a degenerate distribution."""
        return self.members is None and not self.quantiles

    @property
    def ensemble(self) -> np.ndarray:
        return self.forecast[None] if self.members is None else self.members

    def get_quantile(self, level: float) -> np.ndarray:
        return self.forecast if self.is_deterministic else self.quantiles[level]

    def fold_locations(self) -> "ForecastBatch":
        """Merge the location axis into the lead axis, so that totals by lead are also by location."""

        def fold_array(values: np.ndarray) -> np.ndarray:
            return values.swapaxes(-1, -2).reshape(*values.shape[:-3], -1, values.shape[-2], 1)

        return ForecastBatch(
            fold_array(self.forecast),
            fold_array(self.truth),
            {level: fold_array(quantile) for level, quantile in self.quantiles.items()},
            None if self.members is None else fold_array(self.members),
            None if self.normals is None else Normals(*map(fold_array, self.normals)),
            None if self.expected is None else fold_array(self.expected),
        )
