"""Scoring of a fitted model beside its baselines: on a holdout, on new data, or beyond its fitted horizon."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from math import inf

import numpy as np

from fieldcast.core.context import Executor
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.prediction import PredictionRequest, ProbabilisticForecast, RawPrediction
from fieldcast.core.record import Record
from fieldcast.evaluation.backtest import BatchCallback, EvaluatedModel, Evaluator
from fieldcast.evaluation.metric_set import MetricSet
from fieldcast.evaluation.options import ScoreOptions
from fieldcast.evaluation.scores import Scores
from fieldcast.evaluation.splitters import Fold, TemporalSplitter, find_test_origins
from fieldcast.forecasters.composite import remove_networks
from fieldcast.forecasters.external import ExternalForecaster
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.forecasters.rollout import roll_out
from fieldcast.inference.model import FittedModel
from fieldcast.model_selection.references import fit_reference_climatologies
from fieldcast.runtime.memory import limit_blas_threads
from fieldcast.runtime.partitions import map_steps


def score_holdout(
    model: FittedModel,
    holdout: Fold,
    splitter: TemporalSplitter,
    score_config: ScoreOptions,
    reference_models: Mapping[str, Forecaster] | None = None,
    on_batch: BatchCallback | None = None,
    executor: Executor | None = None,
) -> Scores:
    """Score `model`, its baselines and `reference_models`, all fitted on `holdout.training`.

    `splitter` made `holdout`. `on_batch` receives every scored batch.
    """
    origins = splitter.require_history(holdout, _get_required_history(model)).test_origins
    return _score_with_baselines(
        model, holdout.record, origins, score_config, reference_models or {}, on_batch, executor
    )


def score_new_data(
    model: FittedModel,
    record: Record,
    score_config: ScoreOptions,
    on_batch: BatchCallback | None = None,
    executor: Executor | None = None,
) -> Scores:
    """Score `model` and its baselines on the steps of `record` that it was not fitted on."""
    return _score_with_baselines(
        model, record, find_unseen_origins(model, record), score_config, {}, on_batch, executor
    )


def score_rollout(model: FittedModel, record: Record, score_config: ScoreOptions, lead_count: int) -> Scores:
    """Score the point forecasts of `model` over `lead_count` steps, autoregressively beyond its horizon."""

    def predict_rollout(window: Record, origins: np.ndarray, request: PredictionRequest) -> ProbabilisticForecast:
        forecast = roll_out(model.forecaster, window, origins, model.horizon, lead_count)
        return RawPrediction(forecast).to_absolute(np.asarray, np.asarray)

    origins = find_test_origins(record, model.training_coverage, _get_required_history(model), lead_count)
    models = {model.name: EvaluatedModel(model.forecaster, predict_rollout)}
    return _compute_scores(model, models, record, origins, lead_count, score_config)


def find_unseen_origins(model: FittedModel, record: Record) -> np.ndarray:
    """Return the origins of `record` whose forecast steps `model` was not fitted on. Raise DataError if none are."""
    return find_test_origins(record, model.training_coverage, _get_required_history(model), model.horizon)


def _get_required_history(model: FittedModel) -> int:
    """Return the number of steps that must precede an origin for its forecast to be scored."""
    return max(model.history, model.forecaster.min_history)


def _score_with_baselines(
    model: FittedModel,
    record: Record,
    origins: np.ndarray,
    score_config: ScoreOptions,
    reference_models: Mapping[str, Forecaster],
    on_batch: BatchCallback | None,
    executor: Executor | None,
) -> Scores:
    """Score `model` and the models that it is compared with. Only `model` is calibrated."""
    models = {model.name: to_evaluated_model(model, score_config.request)}
    baseline_name = get_baseline_name(model, record)
    if baseline_name and (baseline := remove_networks(model.forecaster)):
        models[baseline_name] = EvaluatedModel(baseline)
    corrector = model.forecaster.external_forecaster
    external_label = record.external_forecast.label if record.external_forecast else None
    if corrector and external_label and not corrector.missing_location_count:
        uncorrected = ExternalForecaster(horizon=model.horizon, label=external_label)
        models.setdefault(external_label, EvaluatedModel(uncorrected))
    for name, reference_model in {"persistence": model.persistence_model, **reference_models}.items():
        models.setdefault(name, EvaluatedModel(reference_model))

    scores = _compute_scores(model, models, record, origins, model.horizon, score_config, on_batch, executor)
    if external_label in models and scores.overall["rmse"].loc[:, external_label].isna().any():
        logging.getLogger("fieldcast").warning(
            "%s lacks some of the scored values, so it has no score. The model used their means instead.",
            external_label,
        )
    return scores


@limit_blas_threads()
def _compute_scores(
    model: FittedModel,
    models: Mapping[str, EvaluatedModel],
    record: Record,
    origins: np.ndarray,
    lead_count: int,
    score_config: ScoreOptions,
    on_batch: BatchCallback | None = None,
    executor: Executor | None = None,
) -> Scores:
    """Backtest `models` from `origins`, on the cells that `model` was fitted on."""
    record = replace(record, geometry=model.schema.geometry)
    score_mask = model.forecaster.constraints.observed[: record.n_targets]
    metric_set = MetricSet.from_config(model.schema, score_config, model.target_range, score_mask)
    training_step_count = model.training_coverage.last - model.training_coverage.first + 1
    climatologies = fit_reference_climatologies(
        score_config, record, origins, lead_count, training_step_count, executor
    )
    accumulators = metric_set.create_accumulators()
    evaluator = Evaluator(models, lead_count, score_mask, model.schema, climatologies)
    evaluator.run_backtest(record, origins, accumulators, on_batch, executor)
    baseline_name = get_baseline_name(model, record)
    return Scores.from_accumulators(
        metric_set, accumulators, origins, model.name, baseline_name if baseline_name in models else None
    )


def to_evaluated_model(model: FittedModel, request: PredictionRequest) -> EvaluatedModel:
    """Return `model` as a backtest takes it: with its calibration if `request` asks for quantiles or members."""
    if request.levels or request.members:
        return EvaluatedModel(model.forecaster, model.predict_distribution, request, model.history)
    return EvaluatedModel(model.forecaster)


def get_baseline_name(model: FittedModel, record: Record | None = None) -> str | None:
    """Return the name of the baseline that the model's network corrects, or None.

    A baseline applied to anomalies, such as persistence, is a different forecast and gets the prefix "anomaly". An
    external forecast is named after the one in `record`, which usually differs from the one used in training.
    """
    if model.forecaster.baseline is None:
        return None
    if model.forecaster.external_forecaster:
        return f"corrected {((record and record.external_forecast) or model.forecaster.external_forecaster).label}"
    spec = get_model_spec(model.options.get("baseline") or get_model_spec(model.name).baseline)
    return f"anomaly {spec.name}" if model.forecaster.deseasonalizer and not spec.anomalies else spec.name


def select_required_steps(model: FittedModel, record: Record, score_config: ScoreOptions) -> Record:
    """Return `record` without the steps that are too old to affect the scores, so that they are never read."""
    coverage = model.training_coverage
    uses_old_steps = len(coverage.fingerprints) or {"rpss", "acc"} & set(score_config.metrics)
    if uses_old_steps or record.n_clips > 1:
        return record
    is_required = record.time_indices > coverage.last - max(model.forecaster.context_length or inf, model.history)
    return record.select_steps(is_required) if is_required.any() else record


def drop_empty_steps(record: Record, executor: Executor | None) -> Record:
    """Return `record` without the steps at which every target is missing.

    With an `executor` the record stays lazy, because the workers read it.
    """
    if executor is None:
        record = record.load()
    is_observed = np.concatenate(list(map_steps(_find_observed_steps, record, record.time_indices, executor)))
    # A first index of 0 marks the steps as an array's own numbering, so that step is retained.
    is_observed[0] |= record.time_axis.is_range_index or not is_observed.any()
    return record.select_steps(is_observed)


def _find_observed_steps(record: Record, time_indices: np.ndarray) -> np.ndarray:
    return np.concatenate([record.has_target(batch) for batch in record.iter_batches(time_indices)])
