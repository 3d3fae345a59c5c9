"""The `auto` forecaster, which selects candidate models and combines them in a weighted ensemble."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import AfterValidator, Field, NonNegativeInt

from fieldcast.core.config import NameList, Settings, TupleOf
from fieldcast.core.context import FitContext, ProgressCallback
from fieldcast.core.errors import format_list
from fieldcast.core.forecaster import OutOfFoldPredictions
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.core.text import format_count
from fieldcast.data.schema import Schema
from fieldcast.forecasters.auto.candidates import CANDIDATES, REFERENCE_NAME
from fieldcast.forecasters.auto.ensemble_weights import EnsembleFit, fit_ensemble_weights
from fieldcast.forecasters.auto.folds import FoldBuilder
from fieldcast.forecasters.auto.preprocessing import select_preprocessing
from fieldcast.forecasters.auto.selector import CandidateResult, CandidateStatus, ModelSelector
from fieldcast.forecasters.composite import WeightedEnsemble, remove_networks
from fieldcast.forecasters.config import ForecasterConfig
from fieldcast.forecasters.linear.ridge import LinearForecaster
from fieldcast.forecasters.pipeline import Pipeline, PipelineSelector
from fieldcast.forecasters.transforms import ConstraintTransform, build_anomaly_transforms

_FIRST_NETWORK_TIME_FRACTION = 0.7  # fraction of the remaining time
_MIN_NETWORK_SECONDS = 10  # less is too little to start a network, so it is not reserved


def _validate_candidate_names(names: tuple[str, ...]) -> tuple[str, ...]:
    if unknown_names := set(names) - CANDIDATES.keys():
        raise ValueError(f"{format_list(sorted(unknown_names))} is not among {', '.join(CANDIDATES)}")
    return names


class AutoSettings(Settings):
    candidates: Annotated[NameList, AfterValidator(_validate_candidate_names)] = Field(
        (), description="Models to evaluate in addition to linear. Default: all that suit the data and time budget."
    )
    network_steps: TupleOf[NonNegativeInt] = Field(
        (), description="Optimizer steps for each candidate network. If set, the time budget is not enforced."
    )
    hedge: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="Weight of linear with climatology. Default: nonzero if only a few folds rejected the climatology.",
    )


@dataclass(eq=False)
class AutoForecaster(PipelineSelector):
    """Forecaster whose `fit` builds a pipeline of deseasonalization, scaling and a `WeightedEnsemble`."""

    stage_label = "auto"

    pipeline: Pipeline = field(default_factory=lambda: Pipeline((), LinearForecaster()))
    settings: AutoSettings = field(default_factory=AutoSettings)
    selected_options: dict[str, Any] = field(default_factory=dict)
    candidate_results: dict[str, dict[str, Any]] = field(default_factory=dict)  # the table rows, by candidate name
    selection_notes: tuple[str, ...] = ()
    config: ForecasterConfig = field(default=None, repr=False, metadata={"saved": False})  # type: ignore[assignment]
    schema: Schema = field(default=None, repr=False, metadata={"saved": False})  # type: ignore[assignment]

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> OutOfFoldPredictions | None:
        start_time = monotonic()
        fold_builder = FoldBuilder(record, task, context.with_executor_only())
        preprocessing = select_preprocessing(
            fold_builder,
            context,
            is_history_fixed=self.config.task.history is not None,
            fixed_climatology=self.config.pipeline.explicit_values.get("climatology"),
        )
        self.selected_options = {"history": preprocessing.history, "climatology": preprocessing.climatology}
        folds = fold_builder.build_folds(preprocessing.history, preprocessing.climatology)
        del fold_builder  # frees the records of the rejected transforms
        if not folds:
            self.pipeline = Pipeline(build_anomaly_transforms(preprocessing.climatology), LinearForecaster())
            self.selection_notes = (
                "The record, or one of its variables, is too short for cross-validation, so auto uses linear.",
            )
            self.refit(record, task, context)
            return None

        task = replace(task, history=preprocessing.history)
        context = replace(context, progress=_make_time_based_progress(context, start_time))
        bounds = self._compute_bounds(record, task, context)
        selector = ModelSelector(
            record, task, context, self.schema, folds, bounds, is_time_limited=not self.settings.network_steps
        )
        self._evaluate_candidates(selector, start_time)
        hedge_weight = preprocessing.hedge_weight if self.settings.hedge is None else self.settings.hedge
        if hedge_weight:
            selector.evaluate_hedge()
            self.selected_options["hedge"] = hedge_weight

        ensemble_fit = fit_ensemble_weights(selector.active_results, folds, hedge_weight)
        ensemble = _build_ensemble(selector, ensemble_fit)
        self.pipeline = Pipeline(selector.newest_fold.transforms, ensemble)
        self.candidate_results = _tabulate_candidates(selector, ensemble_fit)
        self.selection_notes = (
            _describe_ensemble(selector, ensemble, ensemble_fit),
            *preprocessing.notes,
            *_describe_skipped_candidates(selector.results.values()),
        )
        predictions = OutOfFoldPredictions(
            [fold.test_origins for fold in reversed(folds)],
            ensemble_fit.forecasts[::-1],
            deepcopy(remove_networks(self.pipeline) or self.pipeline),
        )
        self.refit(record, task, context)
        return predictions

    def refit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        self.pipeline.refit(
            record,
            ForecastTask(self.selected_options["history"], task.horizon, seed=task.seed),
            context.with_executor_only(),
        )

    def _compute_bounds(self, record: Record, task: ForecastTask, context: FitContext) -> np.ndarray:
        """Return the bounds of the targets, with shape (low and high, target, 1)."""
        constraints = ConstraintTransform.from_constraints(self.schema, self.config.constraints)
        constraints.fit(record, task, context)
        return np.array(list(constraints.bounds.values()), np.float32).T[:, :, None]

    def _evaluate_candidates(self, selector: ModelSelector, start_time: float) -> None:
        """Evaluate the non-neural candidates, then the networks, and record which were fitted."""
        requested = self.settings.candidates or CANDIDATES
        names = [name for name in CANDIDATES if name == REFERENCE_NAME or name in requested]
        networks = [name for name in names if CANDIDATES[name].is_network]
        applicable_networks = [name for name in networks if not selector.get_skip_reason(name)]
        reserved_seconds = selector.compute_reserved_seconds(start_time)
        if not applicable_networks or reserved_seconds <= _MIN_NETWORK_SECONDS:
            reserved_seconds = 0
        for name in names:
            if name not in networks:
                selector.evaluate_non_neural(name, reserved_seconds)

        step_limits = dict(zip(networks, self.settings.network_steps, strict=False))
        step_counts = []
        for name in networks:
            training = self.config.training
            if step_limits.get(name):
                training = training.model_copy(update={"max_steps": step_limits[name]})
            time_fraction = _FIRST_NETWORK_TIME_FRACTION if name in applicable_networks[:-1] else 1
            selector.evaluate_network(name, time_fraction, training, self.config.runtime)
            if (network := selector.results[name].forecaster) is not None:
                step_counts.append(network.resolved_options.get("max_steps") or 0)
        fitted_names = tuple(name for name, result in selector.results.items() if result.forecaster is not None)
        self.selected_options |= {"candidates": fitted_names, "network_steps": tuple(step_counts) or (0,)}

    def get_candidate_table(self) -> pd.DataFrame:
        """Return one row per candidate. `rmse` is relative to `linear`, on the folds that the candidate completed."""
        rows = [{"model": name, **result} for name, result in self.candidate_results.items()]
        return pd.DataFrame(rows, columns=["model", "rmse", "weight", "seconds", "outcome"])

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes on the selection. Those of the candidates do not apply to their ensemble."""
        return self.selection_notes

    @property
    def resolved_options(self) -> dict[str, object]:
        return self.selected_options

    def describe(self) -> str:
        candidate_count = len(self.selected_options.get("candidates", ()))
        return (
            f"tried {format_count(candidate_count, 'model')}, with {self.selected_options['history']} steps of history"
        )


def _build_ensemble(selector: ModelSelector, ensemble_fit: EnsembleFit) -> WeightedEnsemble:
    """Build the ensemble of the candidates that have any weight, and exclude the others."""
    forecasters = {}
    for name, weights in ensemble_fit.weights.items():
        result = selector.results[name]
        if weights.any() and result.forecaster is not None:
            forecasters[name] = result.forecaster
        else:
            result.exclude(CandidateStatus.DROPPED, "it did not improve the ensemble")
    selected_weights = np.array([ensemble_fit.weights[name] for name in forecasters], np.float32)
    return WeightedEnsemble(tuple(forecasters.values()), tuple(forecasters), selected_weights)


def _tabulate_candidates(selector: ModelSelector, ensemble_fit: EnsembleFit) -> dict[str, dict[str, Any]]:
    """Return each candidate's row of the candidate table."""
    return {
        name: {
            "rmse": _compute_relative_rmse(result.fold_mse, selector.results[REFERENCE_NAME].fold_mse),
            "weight": float(ensemble_fit.weights[name].mean()) if result.is_active else 0.0,
            "seconds": result.seconds,
            "outcome": "blended" if result.is_active else result.outcome,
        }
        for name, result in selector.results.items()
    }


def _describe_ensemble(selector: ModelSelector, ensemble: WeightedEnsemble, ensemble_fit: EnsembleFit) -> str:
    """Return a note on the ensemble's weights, and on its error relative to `linear`."""
    fold_mse = [
        fold.compute_mse(forecast) for fold, forecast in zip(selector.folds, ensemble_fit.forecasts, strict=True)
    ]
    ratio = _compute_relative_rmse(fold_mse, selector.results[REFERENCE_NAME].fold_mse)
    if ensemble.names == (REFERENCE_NAME,) or not ratio < 1:
        return f"auto chose {ensemble.describe()}. In cross-validation, no ensemble outperformed linear alone."
    first_time = selector.record.time_axis.format_index(min(fold.start for fold in selector.folds))
    return (
        f"auto chose {ensemble.describe()}, averaged over leads. On "
        f"{format_count(selector.forecast_count, 'validation forecast')} from {first_time} onward, its RMSE was "
        f"{ratio:.0%} of linear's. The weights were fitted on those forecasts, so expect a slightly higher error on "
        "new data."
    )


def _compute_relative_rmse(fold_mse: list[np.ndarray], linear_mse: list[np.ndarray]) -> float:
    """Return the ratio of a candidate's RMSE to that of `linear`, averaged over targets."""
    if not fold_mse:
        return np.nan
    actual, reference = (np.sum(mse[: len(fold_mse)], axis=(0, 1)) + 1e-30 for mse in (fold_mse, linear_mse))
    return float(np.sqrt(actual / reference).mean())


def _describe_skipped_candidates(results: Collection[CandidateResult]) -> list[str]:
    """Return notes on the candidates that failed or did not fit in the time budget."""
    timed_out = [result.name for result in results if result.status is CandidateStatus.OUT_OF_TIME]
    failed = [f"{result.name} {result.outcome}" for result in results if result.status is CandidateStatus.FAILED]
    if not timed_out:
        return failed
    return [f"The time budget was too short to try {format_list(timed_out)}. Increase `time_budget`.", *failed]


def _make_time_based_progress(context: FitContext, start_time: float) -> ProgressCallback:
    """Return a progress callback that reports the elapsed fraction of the time budget."""
    return lambda fraction_done, status: context.progress(
        (monotonic() - start_time) / max(context.deadline - start_time, 1e-9), status
    )
