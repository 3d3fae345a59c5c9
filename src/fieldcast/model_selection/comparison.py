"""Cross-validation of each candidate of a comparison, and the scores and notes that result."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xarray as xr

from fieldcast.core.context import Executor
from fieldcast.core.errors import DataError, format_failure
from fieldcast.core.record import Record
from fieldcast.evaluation.aggregation import AccumulatorSet, MetricAccumulator
from fieldcast.evaluation.backtest import BatchCallback, EvaluatedModel, Evaluator
from fieldcast.evaluation.cross_validation import cross_validate
from fieldcast.evaluation.scores import Scores
from fieldcast.inference.model import FittedModel
from fieldcast.io.options import ReadOptions
from fieldcast.model_selection.candidates import Candidate
from fieldcast.model_selection.comparison_plan import ComparisonFold, ComparisonPlan
from fieldcast.model_selection.references import NAIVE_REFERENCE_MODELS
from fieldcast.model_selection.scoring import to_evaluated_model
from fieldcast.runtime.memory import limit_blas_threads
from fieldcast.training.config import FitConfig
from fieldcast.training.data import load_training_data
from fieldcast.training.runner import check_fold, fit_model


@dataclass(frozen=True)
class CandidateScores:
    """One candidate's accumulated scores and timings over all folds."""

    accumulator: MetricAccumulator
    predict_seconds: float
    fit_seconds: tuple[float, ...] = ()  # one per fold; none for an external forecast
    notes: tuple[str, ...] = ()  # of the last fit


@dataclass
class Comparison:
    """Cross-validates each of `candidates` on `dataset`, and records its scores or its failure."""

    plan: ComparisonPlan
    candidates: Sequence[Candidate]
    dataset: xr.Dataset
    callbacks: Mapping[str, BatchCallback] = field(default_factory=dict)  # by label; each receives the scored batches
    executor: Executor | None = None
    results: dict[str, CandidateScores] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    is_interrupted: bool = False

    @limit_blas_threads()
    def run(self) -> None:
        """Evaluate the candidates in order, keeping the finished results after a KeyboardInterrupt."""
        try:
            for candidate in self.candidates:
                self._evaluate_candidate(candidate)
        except KeyboardInterrupt:
            if not self.results:
                raise
            self.is_interrupted = True
            for candidate in self.candidates:
                if candidate.label not in self.results:
                    self.failures.setdefault(
                        candidate.label, "The comparison was interrupted before this model finished."
                    )
        if not self.results:
            reasons = [f"{label}: {reason}" for label, reason in self.failures.items()]
            raise DataError("\n".join(["No model could be scored.", *reasons]))

    def _evaluate_candidate(self, candidate: Candidate) -> None:
        try:
            if candidate.config is None:
                self.results[candidate.label] = self._score_external_forecast(candidate.label)
            else:
                self.results[candidate.label] = self._cross_validate_model(candidate.label, candidate.config)
        except Exception as error:  # a custom model can raise any exception
            self.failures[candidate.label] = format_failure(error)
            logging.getLogger("fieldcast").debug("%s failed.", candidate.label, exc_info=True)

    def _score_external_forecast(self, label: str) -> CandidateScores:
        accumulators = self.plan.metric_set.create_accumulators()
        model = EvaluatedModel(self.plan.external_forecasters[label])
        seconds = sum(self._score_fold(label, accumulators, model, fold) for fold in self.plan.folds)
        return CandidateScores(accumulators.models[label], seconds)

    def _cross_validate_model(self, label: str, config: FitConfig) -> CandidateScores:
        """Fit a model on the steps before each fold, and score it on that fold. The fitted models are discarded."""
        # `dataset` is already read, and every model has the same targets, but its other inputs may differ.
        roles = config.data.model_copy(update={"target": config.data.target or self.plan.data.schema.roles.targets})
        config = replace(config, data=roles, read=ReadOptions())
        data = load_training_data(self.dataset, config, self.executor)
        folds = [data.build_splitter(config.task).transfer(fold, data.record) for fold in self.plan.folds]
        for fold in folds:
            check_fold(config, data, fold)
        accumulators = self.plan.metric_set.create_accumulators()

        def fit(training: Record) -> FittedModel:
            return fit_model(config, data, training, config.create_context(self.executor))

        def score(model: FittedModel, fold: ComparisonFold) -> float:
            evaluated_model = to_evaluated_model(model, self.plan.metric_set.score_config.request)
            record = replace(fold.record, geometry=model.schema.geometry)
            return self._score_fold(label, accumulators, evaluated_model, replace(fold, record=record))

        fit_seconds = []
        predict_seconds = 0.0
        for result in cross_validate(fit, score, folds):
            fit_seconds.append(result.fit_seconds)
            predict_seconds += result.score
            notes = result.model.notes
        return CandidateScores(accumulators.models[label], predict_seconds, tuple(fit_seconds), notes)

    def _score_fold(
        self, label: str, accumulators: AccumulatorSet, model: EvaluatedModel, fold: ComparisonFold
    ) -> float:
        """Add the scores of `model` on `fold` to `accumulators`. Return the seconds spent forecasting."""
        evaluator = Evaluator(
            {label: model},
            self.plan.splitter.horizon,
            fold.scored_cells,
            self.plan.data.schema,
            fold.climatologies,
            requires_complete=True,
        )
        callback = self.callbacks.get(label)
        return evaluator.run_backtest(fold.record, fold.test_origins, accumulators, callback, self.executor)

    def build_scores(self) -> Scores:
        """Return the scores of all candidates that finished."""
        accumulators = self.plan.metric_set.create_accumulators()
        accumulators.models = {label: result.accumulator for label, result in self.results.items()}
        return Scores.from_accumulators(self.plan.metric_set, accumulators, self.plan.origins, None)

    @property
    def seconds(self) -> dict[str, tuple[float, float]]:
        """Each finished candidate's total time to fit, which is NaN for an external forecast, and to predict."""
        return {
            label: (sum(result.fit_seconds) or np.nan, result.predict_seconds) for label, result in self.results.items()
        }

    def iter_notes(self, default_budget: float | None) -> Iterator[str]:
        """Yield notes on the conditions of the comparison and on each fit. `default_budget` is the shared one."""
        yield from self.plan.notes
        if len(self.plan.folds) > 1:
            yield f"Each model was fitted {len(self.plan.folds)} times, on all steps before each fold. Times are sums."
        if default_budget:
            yield f"Each fit was allowed {default_budget:g} s."
        for candidate in self.candidates:
            if candidate.config and candidate.label in self.results:
                yield from self._describe_budget(candidate.label, candidate.config.runtime.time_budget, default_budget)
        for label, result in self.results.items():
            if label not in NAIVE_REFERENCE_MODELS:
                yield from (f"{label}: {note}" for note in result.notes)

    def _describe_budget(self, label: str, budget: float | None, default_budget: float | None) -> Iterator[str]:
        """Yield notes if a model had a different budget from the others, or exceeded its budget."""
        if budget != default_budget:
            description = f"a budget of {budget:g} s" if budget else "no budget"
            yield f"{label} had {description}, unlike the others."
        max_fit_seconds = max(self.results[label].fit_seconds)
        if budget and max_fit_seconds > 1.1 * budget + 1:
            yield f"{label} took {max_fit_seconds:.0f} s for a fit, which is over its budget."
