"""Diagnostics on the held-out steps for a report. They must be computed before the model is refitted on those steps.

The typical forecast is the one with the median error, excluding forecasts whose outcome is constant or has under half
as many observed values as the best-observed one. Interval coverage is measured on up to 400 forecasts, and on as few as
3 for a large grid.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.core.capabilities import count_forward_passes
from fieldcast.core.errors import FieldcastError
from fieldcast.core.prediction import PredictionRequest
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, subsample
from fieldcast.data.schema import Schema
from fieldcast.evaluation.backtest import iter_backtest_batches, load_required_steps
from fieldcast.evaluation.forecast_batch import ForecastBatch
from fieldcast.evaluation.metrics.deterministic import compute_ratio
from fieldcast.forecasters.pipeline import get_networks
from fieldcast.inference.model import FittedModel
from fieldcast.model_selection.scoring import to_evaluated_model
from fieldcast.reporting.plot_data import count_context_steps
from fieldcast.runtime.memory import limit_blas_threads

FAN_INTERVAL_SETS = ((0.5, 0.9), (0.5, 0.8), (0.5,))
"""The central intervals of a fan chart, followed by fallbacks for a calibration that cannot support them."""

_COVERAGE_INTERVAL_SETS = tuple((0.25, 0.5, 0.8, 0.9, 0.95)[:count] for count in (5, 4, 3, 2))
_COVERAGE_ORIGIN_LIMIT = SampleLimit(2**22, min_count=3, max_count=400)


@dataclass
class ErrorMapAccumulator:
    """A `BatchCallback` that sums one model's errors per location, and records where the truth varies."""

    model_name: str
    sums: np.ndarray | int = 0  # (3, target, location): count, sum and sum of squares
    origins: list[np.ndarray] = field(default_factory=list)
    has_variation: list[np.ndarray] = field(default_factory=list)  # each (origin, target)

    def __call__(self, origins: np.ndarray, batches: dict[str, ForecastBatch]) -> None:
        truth = batches[self.model_name].truth
        errors = batches[self.model_name].forecast - truth
        is_observed = np.isfinite(errors)
        errors[~is_observed] = 0
        sums = [values.sum(axis=(0, 1), dtype=float) for values in (is_observed, errors, errors**2)]
        self.sums = self.sums + np.stack(sums)
        self.origins.append(origins)
        self.has_variation.append(np.fmax.reduce(truth, axis=(1, 3)) > np.fmin.reduce(truth, axis=(1, 3)))

    def compute_error_maps(self, target: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the RMSE and the bias at each location for the target with index `target`."""
        count, total, squares = np.asarray(self.sums)[:, target]
        return np.sqrt(compute_ratio(squares, count)), compute_ratio(total, count)

    def find_median_origin(self, losses: xr.DataArray, target: int) -> tuple[int, int]:
        """Return the origin with the median error for `target`, and the number of candidate origins.

        Origins whose truth is constant, as in a dry period, or mostly missing are candidates only if there are no
        others.
        """
        model_losses = losses.sel(model=self.model_name).isel(target=target)
        weights = model_losses["weight"].values
        errors = compute_ratio(np.nansum(model_losses.values * weights, axis=1), weights.sum(axis=1))
        is_scored = np.isfinite(errors)
        is_informative = is_scored & np.concatenate(self.has_variation)[:, target]
        is_informative &= 2 * weights.sum(axis=1) >= weights.sum(axis=1).max()
        if is_informative.any():
            candidates = np.flatnonzero(is_informative)
        elif is_scored.any():
            candidates = np.flatnonzero(is_scored)
        else:
            candidates = np.arange(len(errors))
        median = candidates[np.argsort(errors[candidates])[len(candidates) // 2]]
        return int(np.concatenate(self.origins)[median]), len(candidates)


def to_quantile_levels(intervals: Sequence[float]) -> tuple[float, ...]:
    """Return the sorted quantile levels that bound the central `intervals`."""
    return tuple(sorted(round(0.5 + sign * interval / 2, 6) for interval in intervals for sign in (-1, 1)))


def try_interval_sets[T](compute: Callable[[Sequence[float]], T], interval_sets: Sequence[Sequence[float]]) -> T:
    """Return `compute(intervals)` for the first of `interval_sets` that raises no `FieldcastError`.

    An error from the last set propagates.
    """
    for intervals in interval_sets[:-1]:
        with suppress(FieldcastError):
            return compute(intervals)
    return compute(interval_sets[-1])


@limit_blas_threads()
def predict_at_origin(model: FittedModel, record: Record, origin: int, with_quantiles: bool) -> xr.Dataset:
    """Return the forecast from `origin`, with fan chart quantiles if `with_quantiles` and the model has them."""
    origins, schema = np.array([origin]), model.schema
    record = replace(record, geometry=schema.geometry)
    window = load_required_steps(record, origins, model.horizon, model.forecaster, history=model.history)

    def predict_intervals(intervals: Sequence[float]) -> xr.Dataset:
        levels = to_quantile_levels(intervals)
        distribution = model.predict_distribution(window, origins, PredictionRequest(levels))
        forecast = schema.to_forecast_dataset(distribution.forecast, origin, record.time_axis, False)
        return schema.with_stack(forecast, "quantile", np.array(levels), distribution.quantiles)

    return try_interval_sets(predict_intervals, (*FAN_INTERVAL_SETS, ()) if with_quantiles else ((),))


def read_observation_window(schema: Schema, record: Record, origin: int, horizon: int) -> xr.Dataset:
    """Return the observed targets before `origin` and over `horizon`, labeled like a forecast."""
    first = max(origin - count_context_steps(horizon), int(record.get_clip_bounds(np.array([origin - 1]))[0][0]))
    values = record.read(np.arange(first, origin + horizon))[None, :, : record.n_targets]
    return schema.to_forecast_dataset(values, first, record.time_axis, False).drop_vars(["init_time", "lead_time"])


@limit_blas_threads()
def compute_coverage(model: FittedModel, record: Record, origins: np.ndarray) -> tuple[dict[str, pd.DataFrame], int]:
    """Return each target's empirical interval coverage, as (lead, interval), and the number of origins used.

    `origins` is subsampled to limit the cost. Circular targets have no intervals and are omitted.
    """
    schema, horizon = model.schema, model.horizon
    record = replace(record, geometry=schema.geometry)
    cost = horizon * record.n_targets * record.geometry.size * count_forward_passes(model.forecaster)
    origins = subsample(origins, cost, _COVERAGE_ORIGIN_LIMIT)
    is_scored, areas = model.forecaster.constraints.observed[: record.n_targets], schema.geometry.areas
    labels = {label: target for target in schema.targets for label in target.labels}

    def measure_coverage(intervals: Sequence[float]) -> dict[str, pd.DataFrame]:
        models = {model.name: to_evaluated_model(model, PredictionRequest(to_quantile_levels(intervals)))}
        chunks = iter_backtest_batches(models, record, origins, horizon, is_scored, schema)
        sums = np.sum([_sum_covered_area(chunk[model.name], intervals, areas) for chunk in chunks], axis=0)
        fractions = np.moveaxis(compute_ratio(sums[1:], sums[0]), 0, -1)
        return {
            label: pd.DataFrame(fractions[:, index], range(1, horizon + 1), list(intervals))
            for index, (label, variable) in enumerate(labels.items())
            if not variable.is_circular
        }

    return try_interval_sets(measure_coverage, _COVERAGE_INTERVAL_SETS), len(origins)


def _sum_covered_area(batch: ForecastBatch, intervals: Sequence[float], areas: np.ndarray) -> np.ndarray:
    """Return the observed area and the area covered by each interval, with shape (1 + interval, lead, target)."""
    bounds = ([batch.quantiles[level] for level in to_quantile_levels([interval])] for interval in intervals)
    masks = [np.isfinite(batch.truth), *((low <= batch.truth) & (batch.truth <= high) for low, high in bounds)]
    return np.stack([mask.sum(axis=0) @ areas for mask in masks])


def get_training_curves(model: FittedModel) -> dict[str, np.ndarray]:
    """Return each validated network's (step, validation loss), keyed by name. Duplicate names are numbered."""
    networks = [network for network in get_networks(model.forecaster) if len(network.training_result.curve)]
    names = [network.name for network in networks]
    curves = {}
    for index, (name, network) in enumerate(zip(names, networks, strict=True)):
        label = f"{name} {names[: index + 1].count(name)}" if names.count(name) > 1 else name
        curves[label] = network.training_result.curve
    return curves
