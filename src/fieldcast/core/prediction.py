"""Requests for probabilistic predictions, and their results before and after calibration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Literal

import numpy as np

type ConstraintFunction = Callable[[np.ndarray], np.ndarray]


CALIBRATION_MEMBERS = 8
"""The number of members that calibration requests to measure a forecaster's own spread."""


@dataclass(frozen=True)
class PredictionRequest:
    """The quantiles and ensemble members requested from `Forecaster.predict_distribution`."""

    levels: tuple[float, ...] = ()  # quantile levels, ascending
    members: int = 0
    horizon: int = 0  # an extended horizon, for forecasters whose offsets go beyond the fitted one
    seed: int = 0  # affects the draws, never the point forecast
    is_imputation: bool = False  # whether to condition on values observed at the forecast steps, as a denoiser can
    member_index: int = 0  # in imputation, selects an ensemble's networks round-robin
    is_final: bool = False  # whether the quantiles are used directly, without calibration


def compute_required_draws(levels: Sequence[float]) -> tuple[float, int]:
    """Return the most extreme of `levels`, and the minimum number of draws that resolves it.

    The k-th of m sorted draws estimates the quantile k / (m + 1).
    """
    extreme_level = min(levels, key=lambda level: min(level, 1 - level))
    return extreme_level, ceil(round(1 / max(min(extreme_level, 1 - extreme_level), 1e-15), 6)) - 1


@dataclass(frozen=True)
class RawPrediction:
    """An uncalibrated prediction.

    `offsets` and `draws` are deviations from `forecast`. Each is None if it was not requested or is unavailable.
    """

    forecast: np.ndarray  # (origin, lead, target, location), as returned by `predict`
    offsets: np.ndarray | None = None  # of the quantiles: (level, origin, lead, target, location)
    draws: np.ndarray | None = None  # (member, origin, lead, target, location); may be fewer than requested

    @classmethod
    def from_members(cls, members: np.ndarray, request: PredictionRequest) -> "RawPrediction":
        """Build from ensemble `members`, using their mean as the point forecast."""
        forecast = members.mean(axis=0)
        draws = members - forecast
        method: Literal["weibull", "linear"] = "weibull" if request.is_final else "linear"
        offsets = (
            np.quantile(draws, request.levels, axis=0, method=method).astype(draws.dtype) if request.levels else None
        )
        return cls(forecast, offsets, draws[: request.members] if request.members else None)

    def scale_spread(self, factor: np.ndarray) -> "RawPrediction":
        """Return a copy with the deviations multiplied by `factor`, and the same point forecast."""
        offsets, draws = (None if deviation is None else deviation * factor for deviation in (self.offsets, self.draws))
        return replace(self, offsets=offsets, draws=draws)

    def to_absolute(
        self, constrain_quantiles: ConstraintFunction, constrain_members: ConstraintFunction
    ) -> "ProbabilisticForecast":
        """Add the deviations to the point forecast, and constrain the resulting quantiles and members."""
        forecast = self.forecast
        quantiles, members = (
            np.empty((0, *forecast.shape), forecast.dtype)
            if deviations is None or not len(deviations)
            else constrain((forecast + deviations).astype(forecast.dtype, copy=False))
            for deviations, constrain in ((self.offsets, constrain_quantiles), (self.draws, constrain_members))
        )
        return ProbabilisticForecast(forecast, quantiles, members)


@dataclass(frozen=True)
class ProbabilisticForecast:
    """A calibrated, bounded forecast in the targets' units. Arrays that were not requested have length 0."""

    forecast: np.ndarray  # (origin, lead, target, location)
    quantiles: np.ndarray  # (level, origin, lead, target, location)
    members: np.ndarray  # (member, origin, lead, target, location)
