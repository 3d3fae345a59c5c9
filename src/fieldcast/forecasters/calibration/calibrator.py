"""Collection of a fitted forecaster's out-of-sample errors, and fitting of the calibration to them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fieldcast.core import limits
from fieldcast.core.capabilities import NeuralModel, count_forward_passes, get_spread
from fieldcast.core.context import FitContext
from fieldcast.core.errors import FieldcastError
from fieldcast.core.forecaster import Forecaster, OutOfFoldPredictions
from fieldcast.core.prediction import CALIBRATION_MEMBERS, PredictionRequest, RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.sampling import sample_stratified
from fieldcast.core.task import ForecastTask
from fieldcast.data.statistics import Statistics
from fieldcast.data.subsampling import select_latest_steps
from fieldcast.evaluation.cross_validation import FoldResult, cross_validate, refit_copy
from fieldcast.evaluation.splitters import Fold, TemporalSplitter, compute_max_origins
from fieldcast.forecasters.calibration.calibration import Calibration, GaussianCopula, ZeroProbabilityModel
from fieldcast.forecasters.calibration.conformal import StratifiedQuantiles
from fieldcast.forecasters.calibration.error_scale import ErrorScaleModel
from fieldcast.forecasters.calibration.rollouts import FittedFold, compute_rollout_mae
from fieldcast.forecasters.calibration.scale_features import (
    SPREAD_LEVELS,
    ErrorGrowthCurve,
    ErrorScaleFeatures,
    PersistenceErrorCurve,
)
from fieldcast.forecasters.composite import has_fixed_weights, remove_networks
from fieldcast.forecasters.naive import ClimatologyForecaster
from fieldcast.forecasters.pipeline import Pipeline, iter_stages
from fieldcast.forecasters.registry import ModelSpec
from fieldcast.forecasters.transforms import Deseasonalizer
from fieldcast.runtime.memory import get_host_memory_limit

_CALIBRATION_REQUEST = PredictionRequest(SPREAD_LEVELS, CALIBRATION_MEMBERS)
_RETAINED_GAIN_FRACTION = 0.75
"""Fraction of a network's validation gain that is expected on new data, allowing for selection bias."""

_MIN_REFIT_STEPS = 2000

_BYTES_PER_VALUE = 60
"""Approximate peak memory of calibration per forecast value, for `compute_max_origins` forecasts."""


@dataclass(frozen=True)
class _ErrorBatch:
    """The errors and features of forecasts from consecutive origins."""

    features: list[ErrorScaleFeatures]
    errors: np.ndarray  # (origin, lead, target, location)
    draw_sum_squares: np.ndarray  # (lead, target): the sum of squares of a draw, over the cells that have an error
    is_zero: np.ndarray  # whether the observation is zero
    min_positive_value: np.ndarray  # (target,)


@dataclass(frozen=True)
class Calibrator:
    """Fits a `Calibration`. Create it before the fit, to reserve time, and run it after the fit, before any refit."""

    forecaster: Pipeline
    record: Record
    task: ForecastTask
    fold_starts: list[int]  # first time index of each fold, for the non-neural stages
    is_enabled: bool

    @classmethod
    def from_model(
        cls, forecaster: Pipeline, spec: ModelSpec, record: Record, task: ForecastTask, is_enabled: bool
    ) -> "Calibrator":
        is_enabled = is_enabled and _has_enough_memory(record, task)
        is_expensive = not spec.is_network and spec.cost not in ("instant", "low")
        fold_starts = []
        if is_enabled and not spec.selects_models:  # model selection provides out-of-fold predictions
            splitter = TemporalSplitter(task.history, task.horizon, len(record.time_indices))
            fold_starts = splitter.find_rolling_starts(record, is_expensive, task.validation_start)
        return cls(forecaster, record, task, fold_starts, is_enabled)

    def reserve_time(self, context: FitContext) -> FitContext:
        """Return `context` with time reserved for the refits that calibration requires."""
        if self.task.validation_start is not None:
            return replace(
                context, refit_time_factor=context.refit_time_factor + len(self.fold_starts) + int(self.is_enabled)
            )
        is_non_neural = remove_networks(self.forecaster) is self.forecaster
        fit_count = 1 + len(self.fold_starts) if is_non_neural else 1
        return context.with_time_fraction(1 / fit_count)

    def fit_calibration(self, predictions: OutOfFoldPredictions | None, context: FitContext) -> Calibration | None:
        """Return the calibration, or None if it is disabled or no out-of-sample step exists.

        `predictions` is the result of the forecaster's `fit`. Without them, the errors are those of the whole model on
        its validation steps, and those of its non-neural stages on rolling folds.
        """
        if not self.is_enabled:
            return None
        if predictions is not None:
            return self._fit_from_predictions(predictions)
        validation_origins = sample_stratified(
            self.task.sample_validation_origins(self.record, count_forward_passes(self.forecaster)),
            compute_max_origins(self.record, self.task.horizon),
        )
        non_neural = remove_networks(self.forecaster)
        if non_neural is not self.forecaster and not len(validation_origins):
            return None
        validation_batches = self._collect_error_batches(self.forecaster, validation_origins)
        rolling_batches: list[_ErrorBatch] = []
        fitted_folds = []
        if len(validation_origins):
            fitted_folds.append(FittedFold(non_neural or self.forecaster, validation_origins))
        if non_neural is not None and not _has_neural_spread(self.forecaster):
            for result in self._cross_validate(non_neural, context):
                rolling_batches += result.score
                fitted_folds.append(FittedFold(result.model, result.fold.test_origins))
            if validation_batches and rolling_batches and has_fixed_weights(self.forecaster):
                error_ratio = self._compute_error_ratio(
                    validation_batches, self._collect_error_batches(non_neural, validation_origins)
                )
                rolling_batches = [replace(batch, errors=batch.errors * error_ratio) for batch in rolling_batches]
        batches = rolling_batches + validation_batches
        return self._fit_from_errors(batches, fitted_folds) if batches else None

    def _cross_validate(
        self, forecaster: Forecaster, context: FitContext
    ) -> Iterator[FoldResult[Forecaster, list[_ErrorBatch]]]:
        """Yield a refitted copy of `forecaster` and its errors, for each rolling fold that it can be fitted for."""

        def collect_errors(clone: Forecaster, fold: Fold) -> list[_ErrorBatch]:
            return self._collect_error_batches(clone, fold.test_origins)

        record, task = self.record, self.task
        splitter = TemporalSplitter(task.history, task.horizon, len(record.time_indices))
        test_splitter = replace(splitter, history=max(task.history, forecaster.min_history))
        folds = (
            replace(fold, training=_limit_training_steps(forecaster, fold.training))
            for fold in test_splitter.split_rolling(record, self.fold_starts, task.validation_start)
        )
        return cross_validate(
            partial(refit_copy, forecaster, replace(task, validation_start=None), context.with_executor_only()),
            collect_errors,
            (fold for fold in folds if splitter.can_fit(fold.training)),
            skipped_errors=(FieldcastError,),
        )

    def _fit_from_predictions(self, predictions: OutOfFoldPredictions) -> Calibration:
        batches = [
            self._build_error_batch(self.record, origins, RawPrediction(forecast))
            for origins, forecast in zip(predictions.origins, predictions.forecasts, strict=True)
        ]
        newest_fold = FittedFold(predictions.non_neural_forecaster, predictions.origins[-1])
        return self._fit_from_errors(batches, [newest_fold])

    def _collect_error_batches(self, forecaster: Forecaster, origins: np.ndarray) -> list[_ErrorBatch]:
        window, batches = self.task.history + self.task.horizon, []
        for origin_batch in self.record.iter_batches(origins, window):
            # The cache makes an out-of-core record read each step once.
            record = self.record.with_cache(window) if self.record.is_out_of_core else self.record
            prediction = forecaster.predict_distribution(record, origin_batch, _CALIBRATION_REQUEST)
            batches.append(self._build_error_batch(record, origin_batch, prediction))
        return batches

    def _build_error_batch(self, record: Record, origins: np.ndarray, prediction: RawPrediction) -> _ErrorBatch:
        truth = record.read_targets(origins, self.task.horizon)
        min_positive_value = truth.min(axis=(0, 1, 3), where=truth > 0, initial=np.inf)
        errors = (truth - prediction.forecast).astype(np.float32)
        squares = 0 if prediction.draws is None else np.square(prediction.draws, dtype=float).mean(axis=0)
        draw_sum_squares = np.where(np.isnan(errors), 0, squares).sum(axis=(0, 3))
        features = ErrorScaleFeatures.from_prediction(record, origins, prediction, self.task.history)
        return _ErrorBatch(features, errors, draw_sum_squares, truth == 0, min_positive_value)

    @staticmethod
    def _compute_error_ratio(full_batches: list[_ErrorBatch], non_neural_batches: list[_ErrorBatch]) -> np.ndarray:
        """Return the factor, (lead, target, 1), from the non-neural stages' errors to those of the full model."""
        full_errors, non_neural_errors = (
            sum(np.nansum(np.abs(batch.errors), axis=(0, 3)) for batch in batches)
            for batches in (full_batches, non_neural_batches)
        )
        has_errors = non_neural_errors > 0
        ratio = np.where(has_errors, full_errors / np.where(has_errors, non_neural_errors, 1), 1)[:, :, None]
        return np.maximum(ratio, 1 - _RETAINED_GAIN_FRACTION * (1 - ratio)).astype(np.float32)

    def _fit_from_errors(self, batches: list[_ErrorBatch], fitted_folds: list[FittedFold]) -> Calibration:
        record, statistics = self.record, Statistics.from_record(self.record)
        errors = np.concatenate([batch.errors for batch in batches])
        rollout_errors = compute_rollout_mae(fitted_folds, record, self.task)
        persistence_curves = PersistenceErrorCurve.fit_per_target(self.forecaster.transform(record), self.task.horizon)
        is_zero = np.concatenate([batch.is_zero for batch in batches])
        min_positive_value = np.min([batch.min_positive_value for batch in batches], axis=0)
        scale_models, scaled, quantile_models, zero_models = [], [], [], []
        nonnegative_mask = np.array([low == 0 for low, _ in self.forecaster.constraints.bounds.values()])
        for target, is_nonnegative in enumerate(nonnegative_mask):
            features = ErrorScaleFeatures.concatenate([batch.features[target] for batch in batches])
            ranges = statistics.highs[target] - statistics.lows[target]
            cycles = (
                _is_cycle_covered(features.day_phase, record, "day", 6),
                _is_cycle_covered(features.year_phase, record, "year", 2),
            )
            fit_growth_curve = partial(
                ErrorGrowthCurve.fit,
                rollout_errors=rollout_errors[:, target],
                persistence_curve=persistence_curves[target],
            )
            scale_model, scores, relative_scales = ErrorScaleModel.fit(
                features, errors[:, :, target], ranges, fit_growth_curve, is_nonnegative, cycles
            )
            scale_models.append(scale_model)
            scaled.append((scores, relative_scales))
            quantile_model = StratifiedQuantiles.fit(scores, relative_scales, is_nonnegative)
            # Errors of exactly zero, as in a dry season, carry no information on the errors of varying values.
            if np.nanmax(ranges):
                quantile_model = quantile_model.limit_effective_counts((np.abs(scores) > 0).sum(axis=(0, 2)))
            quantile_models.append(quantile_model)
            zero_model = None
            if is_nonnegative:
                zero_model = ZeroProbabilityModel.fit(
                    features.forecast, is_zero[:, :, target], ~np.isnan(scores), float(min_positive_value[target])
                )
            zero_models.append(zero_model)
        squares = np.nansum(np.square(errors, dtype=float), axis=(0, 3))
        variance_fractions = (
            sum(batch.draw_sum_squares for batch in batches) / np.where(squares > 0, squares, np.inf)
        ).astype(np.float32)
        copula = GaussianCopula.fit(scaled, quantile_models)
        return Calibration(
            self.task.history,
            len(errors),
            tuple(scale_models),
            tuple(quantile_models),
            copula,
            variance_fractions,
            tuple(zero_models),
        )


def _has_neural_spread(forecaster: Forecaster) -> bool:
    """Return whether a network or an ensemble of networks in `forecaster` has its own distribution."""
    if isinstance(forecaster, NeuralModel):
        return get_spread(forecaster) is not None
    return any(map(_has_neural_spread, forecaster.children))


def _limit_training_steps(forecaster: Forecaster, training: Record) -> Record:
    """Restrict a large record to its latest steps, unless `forecaster` fits a climatology."""
    if any(isinstance(stage, Deseasonalizer | ClimatologyForecaster) for stage in iter_stages(forecaster)):
        return training
    min_steps = max(_MIN_REFIT_STEPS, 20 * forecaster.min_history)
    return select_latest_steps(training, limits.LARGE_RECORD_VALUES, min_steps)


def _has_enough_memory(record: Record, task: ForecastTask) -> bool:
    """Return whether calibration fits in memory. If not, log a warning: point forecasts remain available."""
    origin_count = min(compute_max_origins(record, task.horizon), len(record.time_indices) // 2)
    required_bytes = _BYTES_PER_VALUE * origin_count * task.horizon * record.n_targets * record.geometry.size
    if required_bytes > (available_bytes := get_host_memory_limit()):
        logging.getLogger("fieldcast").warning(
            "This model will have no quantiles or members: calibration would need about %.1f GiB, and there are %.1f.",
            required_bytes / 2**30,
            available_bytes / 2**30,
        )
    return required_bytes <= available_bytes


def _is_cycle_covered(phases: np.ndarray, record: Record, cycle: str, min_repeats: int) -> bool:
    """Return whether the record spans `min_repeats` periods of `cycle` and `phases` cover the cycle evenly."""
    period = record.time_axis.periods.get(cycle, 0)
    return bool(3 < period <= record.span / min_repeats and abs(np.exp(1j * phases).mean()) < 0.25)
