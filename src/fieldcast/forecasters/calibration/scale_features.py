"""Inputs of the error scale model: per-forecast features, and curves of error growth beyond the fitted horizon."""

from dataclasses import dataclass, fields, replace
from math import prod

import numpy as np

from fieldcast.core import limits
from fieldcast.core.prediction import RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, subsample
from fieldcast.data.subsampling import select_latest_steps

SPREAD_LEVELS = (0.1, 0.9)
"""The quantile levels at which a forecaster's uncalibrated spread is requested."""

_RECENT_STEPS = 2
_UNOBSERVED_AGE = 10**9

_PAIR_LIMIT = SampleLimit(2**17, min_count=12, max_count=256)  # pairs of steps at each lag
_LOCATION_LAG_HORIZONS = 16  # maximum lag, in horizons, used for the location factors


@dataclass(frozen=True)
class ErrorScaleFeatures:
    """One target's forecasts, with predictors of their error magnitude that are known at the origin.

    Arrays have shape (origin, lead, location), with length 1 on any axis along which they are constant.
    """

    forecast: np.ndarray
    change: np.ndarray  # absolute difference between the forecast and the last observation
    volatility: np.ndarray  # mean absolute step change over the history; NaN if none was observed
    recent_volatility: np.ndarray  # the same over the last `_RECENT_STEPS` steps
    observation_age: np.ndarray  # steps since the last observation; `_UNOBSERVED_AGE` if the history has none
    day_phase: np.ndarray  # phase of the forecast's valid time
    year_phase: np.ndarray
    lower_spread: np.ndarray  # the forecaster's uncalibrated spread on each side; NaN if it has none
    upper_spread: np.ndarray

    @classmethod
    def from_prediction(
        cls, record: Record, origins: np.ndarray, prediction: RawPrediction, history: int
    ) -> list["ErrorScaleFeatures"]:
        """Return the features of each target. The offsets of `prediction` are at `SPREAD_LEVELS`."""
        lead_count = prediction.forecast.shape[1]
        past = record.read_history(origins, history)[:, :, : record.n_targets].astype(np.float32, copy=False)
        step_changes, is_observed = np.abs(np.diff(past, axis=1)), ~np.isnan(past[:, ::-1])
        observation_age = np.where(is_observed.any(axis=1), is_observed.argmax(axis=1), _UNOBSERVED_AGE)[:, None]
        last_value = np.take_along_axis(past, (history - 1 - observation_age).clip(min=0), axis=1)
        valid_indices = (origins[:, None] + np.arange(lead_count)).ravel()
        day, _, year = record.time_axis.compute_phases(valid_indices).T.astype(np.float32)
        phases = [array.reshape(len(origins), lead_count, 1) for array in (day, year)]
        forecast = prediction.forecast.astype(np.float32, copy=False)
        spreads = np.full((2, len(origins), 1, record.n_targets, 1), np.nan, np.float32)
        if prediction.offsets is not None:
            low, high = prediction.offsets[:, :, :lead_count].astype(np.float32, copy=False)
            spreads = np.maximum([-low, high], (high - low) / 10)
        target_features = (
            forecast,
            np.abs(forecast - last_value),
            compute_nanmean(step_changes, 1),
            compute_nanmean(step_changes[:, -_RECENT_STEPS:], 1),
            observation_age,
        )
        return [
            cls(*(array[:, :, target] for array in target_features), *phases, *spreads[:, :, :, target])
            for target in range(record.n_targets)
        ]

    @classmethod
    def concatenate(cls, batches: list["ErrorScaleFeatures"]) -> "ErrorScaleFeatures":
        """Concatenate `batches` along the origin axis."""
        return cls(*(np.concatenate([getattr(batch, field.name) for batch in batches]) for field in fields(cls)))

    def select_origins(self, origins: np.ndarray | slice) -> "ErrorScaleFeatures":
        return replace(self, **{field.name: getattr(self, field.name)[origins] for field in fields(self)})


def compute_nanmean(values: np.ndarray, axis: int | tuple[int, ...] | None = None) -> np.ndarray:
    """Return the mean of the non-NaN `values`, keeping dimensions. An all-NaN slice gives NaN without a warning."""
    present = ~np.isnan(values)
    counts = np.count_nonzero(present, axis=axis, keepdims=True)
    totals = np.where(present, values, 0).sum(axis=axis, keepdims=True)
    return (totals / np.where(counts > 0, counts, np.nan)).astype(np.float32)


@dataclass(frozen=True)
class PersistenceErrorCurve:
    """A target's mean absolute change as a function of lag, which is the error of persistence."""

    lags: np.ndarray
    mean_errors: np.ndarray  # (lag,): cumulative maximum of the mean absolute change
    location_factors: np.ndarray  # (location,): relative to `mean_errors`, just beyond the horizon

    @classmethod
    def fit_per_target(cls, record: Record, horizon: int) -> list["PersistenceErrorCurve"]:
        """Fit one curve per target, in the original units. `record` is deseasonalized if the model deseasonalizes."""
        if record.is_out_of_core:  # limit to the cache size, so that each step is read once
            record = select_latest_steps(record, limits.BUFFER_VALUES // 4, 4 * horizon).with_cache(2 * horizon)
        lags = _make_geometric_lags(1, max(1, record.span // 2))
        changes = np.full((record.n_targets, len(lags), record.geometry.size), np.nan, np.float32)
        for index, lag in enumerate(lags):
            has_pair = np.isin(record.time_indices + lag, record.time_indices)
            time_indices = subsample(record.time_indices[has_pair], prod(record.frame_shape), _PAIR_LIMIT)
            if len(time_indices):
                before, after = (
                    record.read(indices)[:, : record.n_targets] for indices in (time_indices, time_indices + lag)
                )
                changes[:, index] = compute_nanmean(np.abs(after - before), 0)[0] * record.scale[: record.n_targets]
        overall = compute_nanmean(changes, 2)
        is_near_horizon = (lags > min(horizon, lags[-1] - 1)) & (lags <= _LOCATION_LAG_HORIZONS * horizon)
        location_factors = compute_nanmean(
            changes[:, is_near_horizon] / np.where(overall > 0, overall, np.nan)[:, is_near_horizon], 1
        )[:, 0]
        mean_errors = np.maximum.accumulate(np.nan_to_num(overall[..., 0]), axis=1)
        return [
            cls(lags, *target_arrays)
            for target_arrays in zip(mean_errors, np.nan_to_num(location_factors, nan=1), strict=True)
        ]

    def __call__(self, lags: np.ndarray) -> np.ndarray:
        """Evaluate the curve at `lags`, extrapolating the power law of the last measured lags."""
        exponent = np.clip(_estimate_growth_exponent(self.lags, self.mean_errors, self.lags[-1] / 4), 0, 1)
        return np.interp(lags, self.lags, self.mean_errors) * np.maximum(lags / self.lags[-1], 1) ** exponent


@dataclass(frozen=True, eq=False)
class ErrorGrowthCurve:
    """A target's mean absolute error at any lead, including those beyond the fitted horizon."""

    leads: np.ndarray  # one-based; includes all fitted leads
    mean_errors: np.ndarray
    location_factors: np.ndarray  # (location,): scales the error that is added beyond the horizon

    @classmethod
    def fit(
        cls, fitted_errors: np.ndarray, rollout_errors: np.ndarray, persistence_curve: PersistenceErrorCurve
    ) -> "ErrorGrowthCurve":
        """Fit the curve to the errors at the fitted leads and those of longer rollouts, if any.

        Rollouts are few, and may come from the non-neural stages alone. The curve therefore takes the larger of the
        rollout errors and the fitted errors scaled by the rollouts' growth.
        """
        horizon, max_error = len(fitted_errors), fitted_errors.max()
        early = rollout_errors[:horizon].max(initial=0)
        later = rollout_errors[horizon:] * (max(max_error / early, 1) if early else 1)
        measured = np.r_[fitted_errors, np.maximum.accumulate(later.clip(min=max_error))]
        extra_leads = _make_geometric_lags(len(measured), 4 * max(persistence_curve.lags[-1], len(measured)))[1:]
        mean_errors = np.r_[
            measured, _extrapolate_errors(np.maximum.accumulate(measured), persistence_curve, extra_leads)
        ]
        return cls(
            np.r_[1 : len(measured) + 1, extra_leads],
            mean_errors.astype(np.float32),
            persistence_curve.location_factors,
        )

    def __call__(self, leads: np.ndarray) -> np.ndarray:
        """Evaluate the curve at zero-based `leads`."""
        return np.interp(leads + 1, self.leads, self.mean_errors).astype(np.float32)


def _extrapolate_errors(
    measured: np.ndarray, persistence_curve: PersistenceErrorCurve, leads: np.ndarray
) -> np.ndarray:
    """Extrapolate the `measured` errors to `leads`.

    The growth rate is the fastest of: that over the second half of the measured leads, that of a random walk, and that
    of the persistence error. The error is capped at the persistence error. Any existing excess over it is a bias, such
    as a wrong trend, and continues to grow.
    """
    last_lead, last_error = len(measured), measured[-1]
    exponent = np.clip(_estimate_growth_exponent(np.arange(1, last_lead + 1), measured, last_lead / 2), 0.5, 2)
    last_persistence_error, persistence_errors = persistence_curve(np.array(last_lead)), persistence_curve(leads)
    factors, bias = (leads / last_lead) ** exponent, np.sqrt(max(last_error**2 - last_persistence_error**2, 0))
    return np.minimum(
        last_error * np.maximum(factors, persistence_errors / last_persistence_error if last_persistence_error else 1),
        np.hypot(persistence_errors, bias * factors),
    )


def _estimate_growth_exponent(leads: np.ndarray, mean_errors: np.ndarray, start: float) -> float:
    """Return the exponent of the power law that `mean_errors` follows from `start` to the last lead."""
    start = max(start, 1)
    first = np.interp(start, leads, mean_errors)
    return float(np.log(mean_errors[-1] / first) / np.log(leads[-1] / start)) if first > 0 and start < leads[-1] else 1


def _make_geometric_lags(first: int, last: int) -> np.ndarray:
    """Return two integers per doubling from `first` to `last`, so that one is near the half period of any cycle."""
    return np.unique(np.geomspace(first, last, 1 + int(np.ceil(2 * np.log2(last / first)))).round().astype(int))
