"""The reference models and climatologies that scores are measured against."""

from collections.abc import Container

import numpy as np

from fieldcast.core.context import Executor, FitContext
from fieldcast.core.errors import DataError, FieldcastError, summarize_exception
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.data.harmonics import MIN_CYCLE_REPEATS
from fieldcast.data.normals import ReferenceClimatology
from fieldcast.evaluation.options import ScoreOptions
from fieldcast.forecasters.naive import ClimatologyForecaster
from fieldcast.forecasters.registry import MODELS
from fieldcast.training.config import FitConfig
from fieldcast.training.data import TrainingData
from fieldcast.training.runner import fit_model

NAIVE_REFERENCE_MODELS = ("persistence", "climatology")
REFERENCE_MODELS = (*NAIVE_REFERENCE_MODELS, "linear")
"""The models that every comparison includes."""


def fit_baselines(
    config: FitConfig, data: TrainingData, record: Record, context: FitContext, excluded: Container[str | None]
) -> tuple[dict[str, Forecaster], list[str]]:
    """Fit every baseline not in `excluded`. Return them, and a note for each that the data cannot support."""
    fitted: dict[str, Forecaster] = {}
    skipped = []
    for name, spec in MODELS.items():
        if spec.is_reference and name not in excluded:
            try:
                fitted[name] = fit_model(config.with_reference_model(name), data, record, context).forecaster
            except (FieldcastError, MemoryError) as error:
                skipped.append(f"{name} is not scored. {summarize_exception(error)}.")
    return fitted, skipped


def describe_weak_climatology(record: Record) -> list[str]:
    """Return a note if `record` is too short for a yearly cycle, which makes climatology a weak reference.

    Sub-daily data gets no note, since its climatology has a daily cycle.
    """
    periods = record.time_axis.periods
    if periods.get("day", 0) > 1 or record.span >= MIN_CYCLE_REPEATS["year"] * periods.get("year", 0):
        return []
    return ["climatology has no yearly cycle, since it was fitted on less than a year."]


def fit_reference_climatologies(
    score_config: ScoreOptions,
    record: Record,
    origins: np.ndarray,
    horizon: int,
    training_step_count: int = 0,
    executor: Executor | None = None,
) -> tuple[ReferenceClimatology | None, Forecaster | None]:
    """Return the normals for RPSS and the climatology for ACC, each None unless that metric is requested.

    Both use only the steps before the first origin, so they are independent of the scored steps and of every model.
    They must not be far shorter than the models' `training_step_count`, or the seasonal cycle would count as skill.
    """
    reference_record, normals, climatology = record.select_before(origins[0]), None, None
    if "rpss" in score_config.metrics:
        normals = ReferenceClimatology(
            reference_record,
            "For rpss the reference is the data before the scored steps: include earlier years, or remove rpss.",
        )
        normals.check_coverage(record.time_axis.to_times(np.unique(origins[:, None] + np.arange(horizon))))
    if "acc" in score_config.metrics:
        min_steps = int(min(training_step_count / 2, 3 * record.time_axis.periods.get("year", np.inf)))
        if len(reference_record.time_indices) < min_steps:
            raise DataError(
                "acc takes its climatology from the steps before the scored ones, and there are "
                f"{len(reference_record.time_indices)} where it needs {min_steps}.\n"
                "Include the data that the model was fitted on, or remove acc."
            )
        climatology = ClimatologyForecaster()
        climatology.fit(reference_record, ForecastTask(1, horizon), FitContext(executor=executor))
    return normals, climatology
