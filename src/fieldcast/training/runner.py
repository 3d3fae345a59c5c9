"""Fitting and refitting a model from its `FitConfig` and `TrainingData`."""

from dataclasses import replace
from typing import Any

import numpy as np

from fieldcast.core.context import FitContext
from fieldcast.core.errors import DataError
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.data.statistics import Statistics
from fieldcast.evaluation.leakage import PretrainingSources, TrainingCoverage, find_pretraining_leaks
from fieldcast.evaluation.splitters import Fold
from fieldcast.forecasters.builder import build_pipeline
from fieldcast.forecasters.calibration.calibrator import Calibrator
from fieldcast.forecasters.external import validate_external_coverage
from fieldcast.forecasters.naive import Persistence
from fieldcast.forecasters.shrinkage import get_min_validation_steps
from fieldcast.inference.model import FittedModel
from fieldcast.runtime.memory import limit_blas_threads
from fieldcast.runtime.progress import show_progress
from fieldcast.training.config import FitConfig
from fieldcast.training.data import TrainingData, get_role_options


@limit_blas_threads()
def fit_model(config: FitConfig, data: TrainingData, record: Record, context: FitContext) -> FittedModel:
    """Fit and calibrate a model on `record`, which is `data.record` or a prefix of it."""
    record = _drop_unused_external_forecast(config, record)
    spec, schema, task = config.spec, data.schema, build_task(config, data, record)
    pretrained_weights = (
        config.init.build_pretrained_weights(config, config.fine_tuning, schema, record, task) if config.init else ()
    )
    forecaster = build_pipeline(config, schema, record, task, pretrained_weights, data.epoch_loader)
    calibrator = Calibrator.from_model(forecaster, spec, record, task, config.task.calibration)
    with show_progress(f"Training {spec.name}", config.runtime.progress if spec.is_iterative else False) as progress:
        predictions = forecaster.fit(record, task, replace(calibrator.reserve_time(context), progress=progress))
    calibration = calibrator.fit_calibration(predictions, context)
    if task.validation_start is not None:
        forecaster.refit(record, _build_refit_task(config, data), context.with_executor_only())

    history = forecaster.resolved_options.get("history", task.history)
    options = _get_saved_options(config, data) | {"history": history, "horizon": task.horizon, "seed": task.seed}
    time_varying_attrs = {
        name: variable.attrs for name, variable in schema.variables.items() if name not in schema.roles.static
    }
    return FittedModel(
        spec.name,
        options,
        config.read.get_persistent_options(time_varying_attrs),
        forecaster=forecaster,
        calibration=calibration,
        input_paths=data.input_paths,
        **_summarize_training_data(config, data, record),
    )


@limit_blas_threads()
def refit_model[Model: FittedModel](config: FitConfig, data: TrainingData, model: Model, context: FitContext) -> Model:
    """Refit `model`, which was fitted on a prefix of `data`, through the last step. This mutates its forecaster."""
    record = _drop_unused_external_forecast(config, data.record)
    model.forecaster.refit(record, _build_refit_task(config, data), context.with_executor_only())
    return replace(model, **_summarize_training_data(config, data, data.record))


def build_task(config: FitConfig, data: TrainingData, record: Record) -> ForecastTask:
    """Build the task with its validation split. Raise DataError if `record` is too short for it."""
    splitter, task = data.build_splitter(config.task), _build_refit_task(config, data)
    if config.spec.is_network and config.task.validation:
        is_explicit = "validation" in config.task.model_fields_set
        preferred_steps = 0 if is_explicit else get_min_validation_steps(task.horizon)
        task = replace(
            task, validation_start=splitter.find_split_point(record, config.task.validation, preferred_steps)
        )
    splitter.check_length(replace(record, external_forecast=None), task)
    if config.external_forecast is not None:
        validate_external_coverage(record, task)
    return task


def _build_refit_task(config: FitConfig, data: TrainingData) -> ForecastTask:
    """Build the task without a validation split."""
    splitter = data.build_splitter(config.task)
    return ForecastTask(splitter.history, splitter.horizon, seed=config.task.seed)


def split_holdout(config: FitConfig, data: TrainingData, record: Record, fraction: float) -> Fold:
    """Hold out the last `fraction` of `record`, which is `data.record` or a prefix of it, and check the fold."""
    holdout = data.build_splitter(config.task).split(record, fraction)
    check_fold(config, data, holdout)
    return holdout


def check_fold(config: FitConfig, data: TrainingData, fold: Fold) -> None:
    """Raise DataError if `fold` has too few training steps for the model, or `init` was trained on its test steps."""
    task = build_task(config, data, fold.training)
    is_leaked = find_pretraining_leaks(_get_pretraining_sources(config), fold.record, fold.test_origins, task.horizon)
    if is_leaked.any():
        raise DataError(
            f"init was trained on the steps of {is_leaked.sum()} of the {len(is_leaked)} forecasts to be scored, at "
            "these locations.\nLower `holdout` or set it to 0, or start from a model trained on earlier steps. "
            "If its data was a simulation, set unrelated=True."
        )


def _get_pretraining_sources(config: FitConfig) -> PretrainingSources:
    return config.init.get_pretraining_sources(config.fine_tuning) if config.init else ()


def _drop_unused_external_forecast(config: FitConfig, record: Record) -> Record:
    """Remove the external forecast unless this model corrects it, so that other models train on every step."""
    if config.external_forecast is None and record.external_forecast is not None:
        return replace(record, external_forecast=None)
    return record


def _get_saved_options(config: FitConfig, data: TrainingData) -> dict[str, Any]:
    """Return the explicit options that a model file can hold, and the roles that were inherited from `init`."""
    options = {name: value for name, value in config.result_options.items() if not callable(value)}
    if config.init:
        options |= {role: names for role, names in get_role_options(data.schema.roles).items() if names}
    return options


def _summarize_training_data(config: FitConfig, data: TrainingData, record: Record) -> dict[str, Any]:
    """Return the fields of `FittedModel` that derive from the training steps, as keyword arguments."""
    persistence_model = Persistence()
    persistence_model.fit(record, _build_refit_task(config, data), FitContext())
    coverage = TrainingCoverage.from_record(record, data.samples is not None, _get_pretraining_sources(config))
    statistics = Statistics.from_record(record)
    return {
        "schema": replace(data.schema, geometry=record.geometry),
        "training_coverage": coverage,
        "persistence_model": persistence_model,
        "target_range": np.stack([statistics.low, statistics.high], axis=1)[: record.n_targets],
    }
