"""Cross-validation of the candidate models of `auto`, within a time budget."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from time import monotonic

import numpy as np

from fieldcast.core.context import FitContext
from fieldcast.core.errors import FieldcastError, summarize_exception
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.data.schema import Schema
from fieldcast.evaluation.cross_validation import cross_validate, refit_copy
from fieldcast.forecasters.auto.candidates import CANDIDATES, HEDGE_NAME, REFERENCE_NAME, build_hedge_forecaster
from fieldcast.forecasters.auto.folds import TransformedFold
from fieldcast.forecasters.composite import ResidualCorrector
from fieldcast.forecasters.config import RuntimeConfig
from fieldcast.forecasters.neural.config import TrainingConfig

_MAX_EXCESS_RMSE = {1: 0.25, 2: 0.12}
"""Maximum relative excess RMSE over the best candidate, at a candidate's best lead, by the number of scored folds."""

_CANDIDATE_ERRORS = (FieldcastError, np.linalg.LinAlgError, MemoryError)
_SECONDS_PER_VALUE = 2.5e-7  # time to ensemble and calibrate one forecast value
_NON_NEURAL_TIME_FRACTION = 0.65  # fraction of the time budget, if a network follows
_FINAL_REFIT_FACTOR = 1.3  # time to refit on all steps, relative to a fold's fit

_LOW_COST_THRESHOLD = 3
"""Up to this relative cost a candidate is more cost-effective than a network, and may use the reserved time."""


class CandidateStatus(Enum):
    """Whether a candidate is still under evaluation, or why it was excluded."""

    ACTIVE = auto()
    NOT_APPLICABLE = auto()
    OUT_OF_TIME = auto()
    DROPPED = auto()
    FAILED = auto()


@dataclass(eq=False)
class CandidateResult:
    """The forecasts, errors and timing of one candidate."""

    name: str
    status: CandidateStatus = CandidateStatus.ACTIVE
    reason: str = ""  # why it was excluded
    forecaster: Forecaster | None = None  # as fitted for the newest fold
    forecasts: list[np.ndarray] = field(default_factory=list)  # on each fold so far, newest first
    fold_mse: list[np.ndarray] = field(default_factory=list)  # each fold's mean squared error: (lead, target)
    seconds: float = 0
    refit_seconds: float = 0

    @property
    def is_active(self) -> bool:
        return self.status is CandidateStatus.ACTIVE

    @property
    def outcome(self) -> str:
        """The `outcome` column of the candidate table, for an excluded candidate."""
        was_tried = self.status in (CandidateStatus.DROPPED, CandidateStatus.FAILED)
        return f"{self.status.name.lower() if was_tried else 'not tried'}: {self.reason}"

    def exclude(self, status: CandidateStatus, reason: str) -> None:
        """Record why the candidate is excluded, and free its forecasts."""
        self.status = status
        self.reason = reason
        self.forecasts = []


@dataclass(eq=False)
class ModelSelector:
    """Evaluates candidates on the folds while time remains, and prunes those that perform poorly.

    The reference candidate must be evaluated first.
    """

    record: Record
    task: ForecastTask
    context: FitContext
    schema: Schema
    folds: list[TransformedFold]  # newest first
    bounds: np.ndarray  # (low and high, target, 1)
    is_time_limited: bool  # whether the deadline can exclude a candidate
    results: dict[str, CandidateResult] = field(default_factory=dict)

    @property
    def newest_fold(self) -> TransformedFold:
        return self.folds[0]

    @property
    def active_results(self) -> list[CandidateResult]:
        return [result for result in self.results.values() if result.is_active]

    @property
    def forecast_count(self) -> int:
        return sum(len(fold.test_origins) for fold in self.folds)

    @property
    def remaining_seconds(self) -> float:
        """The remaining seconds, minus the estimated time for the final refits and calibration."""
        refit_seconds = _FINAL_REFIT_FACTOR * sum(result.refit_seconds for result in self.active_results)
        value_count = sum(fold.truth.size for fold in self.folds)
        calibration_seconds = value_count * _SECONDS_PER_VALUE * (1 + len(self.active_results) / 8)
        return self.context.remaining_seconds - refit_seconds - self._reference_fold_seconds - calibration_seconds

    @property
    def _reference_fold_seconds(self) -> float:
        """The time that the reference candidate took per fold, or 0 until it has been evaluated."""
        reference = self.results.get(REFERENCE_NAME)
        return 0 if reference is None else reference.seconds / len(self.folds)

    def get_skip_reason(self, name: str) -> str:
        """Return the reason that candidate `name` is not applicable, or an empty string."""
        candidate = CANDIDATES[name]
        if reason := candidate.get_skip_reason(self.record):
            return reason
        if self.forecast_count < candidate.min_forecast_count:
            return f"it needs a record with {candidate.min_forecast_count} validation forecasts"
        return ""

    def compute_reserved_seconds(self, start_time: float) -> float:
        """Return the seconds of the time budget that are reserved for networks."""
        return (1 - _NON_NEURAL_TIME_FRACTION) * (self.context.deadline - start_time) if self.is_time_limited else 0

    def evaluate_non_neural(self, name: str, reserved_seconds: float) -> None:
        """Cross-validate a non-neural candidate. `reserved_seconds` of the budget are reserved for networks."""
        candidate = CANDIDATES[name]
        fold_seconds = candidate.relative_cost * self._reference_fold_seconds
        required_seconds = candidate.overhead_seconds + fold_seconds * (len(self.folds) + _FINAL_REFIT_FACTOR)
        if candidate.relative_cost > _LOW_COST_THRESHOLD:
            required_seconds += reserved_seconds
        result = self._start_candidate(name, required_seconds)
        if not result.is_active:
            return
        start_time = monotonic()
        try:
            self._cross_validate(result)
            if candidate.is_naive and result.is_active and self._compute_excess_rmse(result).max(axis=0).min() >= 0:
                result.exclude(CandidateStatus.DROPPED, "it was not the best on all folds at any lead")
        except _CANDIDATE_ERRORS as error:
            if name == REFERENCE_NAME:
                raise
            result.exclude(CandidateStatus.FAILED, summarize_exception(error))
        self._finish_candidate(result, start_time)

    def _cross_validate(self, result: CandidateResult) -> None:
        """Score a candidate on each fold until it is pruned. Older folds refit a copy of its first fit."""
        fold_context = self.context.with_executor_only()

        def fit_candidate(training: Record) -> Forecaster:
            if result.forecaster is not None:
                return refit_copy(result.forecaster, self.task, fold_context, training)
            candidate = CANDIDATES[result.name]
            result.forecaster = candidate.build(TrainingConfig(), RuntimeConfig(), self.schema, self.record, self.task)
            result.forecaster.fit(training, self.task, fold_context)
            return result.forecaster

        for fold_result in cross_validate(fit_candidate, partial(self._score_fold, result), self.folds):
            if fold_result.fold is self.newest_fold:
                result.refit_seconds = fold_result.fit_seconds
            else:
                result.refit_seconds = min(result.refit_seconds, 1.5 * fold_result.fit_seconds)
            if len(result.fold_mse) < len(self.folds) and self._prune_candidate(result):
                break

    def evaluate_network(
        self, name: str, time_fraction: float, training: TrainingConfig, runtime: RuntimeConfig
    ) -> None:
        """Train a network within `time_fraction` of the remaining time.

        It is evaluated on the newest fold only, which is also used for early stopping.
        """
        candidate, fold = CANDIDATES[name], self.newest_fold
        start_time = monotonic()
        min_seconds = candidate.overhead_seconds + candidate.relative_cost * self._reference_fold_seconds
        result = self._start_candidate(name, min_seconds / time_fraction)
        if not result.is_active:
            return
        deadline = np.inf
        if self.is_time_limited:
            deadline = start_time + time_fraction * self.remaining_seconds - 2 * self._reference_fold_seconds
        task = replace(self.task, validation_start=fold.start)
        context = replace(self.context.with_checkpoint_suffix(name), deadline=deadline, refit_time_factor=1)
        try:
            forecaster = result.forecaster = candidate.build(training, runtime, self.schema, self.record, task)
            forecaster.fit(fold.record, task, context)
            if isinstance(forecaster, ResidualCorrector) and forecaster.has_correction:
                forecaster.correction_weights[:] = 1  # the ensemble weight applies the shrinkage
                self._score_fold(result, forecaster, fold)
                result.refit_seconds = self.results[REFERENCE_NAME].refit_seconds
            else:
                result.exclude(CandidateStatus.DROPPED, "training never improved on linear")
        except _CANDIDATE_ERRORS as error:
            result.exclude(CandidateStatus.FAILED, summarize_exception(error))
        self._finish_candidate(result, start_time)

    def evaluate_hedge(self) -> None:
        """Cross-validate the hedge forecaster. Its weight is fixed, so it is neither time-limited nor pruned."""
        start_time = monotonic()
        result = self.results[HEDGE_NAME] = CandidateResult(HEDGE_NAME)
        fit_hedge = partial(refit_copy, build_hedge_forecaster(), self.task, self.context.with_executor_only())
        for fold_result in cross_validate(fit_hedge, partial(self._score_fold, result), self.folds):
            if fold_result.fold is self.newest_fold:
                result.forecaster = fold_result.model
        self._finish_candidate(result, start_time)

    def _score_fold(self, result: CandidateResult, forecaster: Forecaster, fold: TransformedFold) -> None:
        """Add the forecasts of `forecaster` on `fold`, and their MSE, to `result`."""
        forecast = fold.predict(forecaster).clip(*self.bounds)
        result.forecasts.append(forecast)
        result.fold_mse.append(fold.compute_mse(forecast))

    def _start_candidate(self, name: str, required_seconds: float) -> CandidateResult:
        """Register a result for `name`. It is inactive if the candidate is not applicable or time is insufficient."""
        result = CandidateResult(name)
        is_time_limited = self.is_time_limited and name != REFERENCE_NAME
        if reason := self.get_skip_reason(name):
            result.exclude(CandidateStatus.NOT_APPLICABLE, reason)
        elif is_time_limited and self.context.record_decision(
            f"too late for {name}", bool(required_seconds > self.remaining_seconds)
        ):
            result.exclude(CandidateStatus.OUT_OF_TIME, "there was no time for it")
        else:
            self.context.progress(0, f"trying {name}")
        self.results[name] = result
        return result

    def _finish_candidate(self, result: CandidateResult, start_time: float) -> None:
        result.seconds = monotonic() - start_time
        if result.is_active and not np.isfinite(result.fold_mse).all():
            result.exclude(CandidateStatus.FAILED, "its forecasts were not finite")

    def _prune_candidate(self, result: CandidateResult) -> bool:
        """Exclude the candidate if its RMSE is far above the best. Return whether it is excluded."""
        excess_rmse = self._compute_excess_rmse(result).mean(axis=0).min()
        if excess_rmse > _MAX_EXCESS_RMSE[len(result.fold_mse)]:
            reason = f"RMSE at least {min(excess_rmse, 9.99):.0%} above the best at every lead"
            result.exclude(CandidateStatus.DROPPED, reason)
        return not result.is_active

    def _compute_excess_rmse(self, result: CandidateResult) -> np.ndarray:
        """Return the relative excess RMSE over the best other candidate, with shape (fold, lead, target)."""
        fold_count = len(result.fold_mse)
        other_mse = [other.fold_mse[:fold_count] for other in self.active_results if other is not result]
        best_mse = np.min(other_mse or [result.fold_mse], axis=0)
        return np.sqrt((np.array(result.fold_mse) + 1e-30) / (best_mse + 1e-30)) - 1
