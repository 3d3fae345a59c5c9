"""Forecasters that combine other forecasters: residual correction and weighted ensembles."""

from dataclasses import dataclass, field, replace
from functools import reduce
from time import monotonic
from typing import Any, Self

import numpy as np

from fieldcast.core import limits
from fieldcast.core.cache import LRUCache
from fieldcast.core.capabilities import (
    BaselinePredictions,
    Composite,
    NeuralModel,
    Probabilistic,
    count_forward_passes,
    get_spread,
)
from fieldcast.core.context import FitContext
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.record import LazyArray, Record, VariableRoles
from fieldcast.core.task import ForecastTask
from fieldcast.evaluation.backtest import load_required_steps
from fieldcast.forecasters.shrinkage import (
    compute_correction_sums,
    count_validated_leads,
    estimate_correction_weights,
    get_min_validation_steps,
)


@dataclass(eq=False)
class ResidualCorrector(Forecaster, Composite):
    """A baseline plus a second model's correction, weighted by how far validation supports it.

    The corrector receives the baseline's forecasts and past errors, and predicts the errors of those forecasts.
    """

    stage_label = "hybrid"

    baseline: Forecaster
    corrector: NeuralModel
    correction_weights: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (lead, target)
    validated_lead_count: int = 0  # number of leads for which the validation period was long enough
    has_correction: bool = field(default=False, metadata={"saved": False})  # whether it was nonzero on validation

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        start_time = monotonic()
        self.baseline.fit(record, task, context)
        if task.validation_start is not None:
            context = context.reserve_refit_time(start_time)
        baseline_predictions = self._cache_baseline_predictions(record, task)
        self.corrector.fit(record, task, context, baseline_predictions)
        origins = task.sample_validation_origins(record, count_forward_passes(self))
        self.correction_weights = np.ones((task.horizon, record.n_targets), np.float32)
        self.validated_lead_count = task.horizon
        if len(origins):
            cross_products, squared_corrections = self._sum_corrections(
                record, origins, baseline_predictions, task.horizon
            )
            self.correction_weights = estimate_correction_weights(origins, cross_products, squared_corrections)
            self.validated_lead_count = count_validated_leads(origins, task.horizon)
            self.has_correction = bool(squared_corrections.any())

    def _sum_corrections(
        self, record: Record, origins: np.ndarray, baseline: BaselinePredictions, horizon: int
    ) -> np.ndarray:
        """Return correction times residual and correction squared, summed over locations: (2, origin, lead, target)."""
        sums = []
        for origin_batch in record.iter_batches(origins, horizon):
            residuals = record.read_targets(origin_batch, horizon) - baseline.forecasts[origin_batch]
            corrections = self.corrector.predict(record, origin_batch, baseline)
            sums.append(compute_correction_sums(residuals, corrections, lambda terms: np.nansum(terms, -1, float)))
        return np.concatenate(sums, axis=1)

    def refit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        self.baseline.refit(record, task, context)

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        return self.predict_distribution(record, origins, PredictionRequest()).forecast

    def predict_distribution(self, record: Record, origins: np.ndarray, request: PredictionRequest) -> RawPrediction:
        """Return the corrected forecast, with the corrector's unweighted spread if it has one, else the baseline's."""
        use_corrector_spread = get_spread(self.corrector) is not None and bool(request.levels or request.members)
        base = self.baseline.predict_distribution(
            record, origins, PredictionRequest() if use_corrector_spread else request
        )
        if not (self.correction_weights.any() or use_corrector_spread or request.is_imputation):
            return base
        correction = self.corrector.predict_distribution(
            record, origins, request, self.build_baseline_predictions(record, origins, base.forecast)
        )
        weights = 1 if request.is_imputation else self.correction_weights[:, :, None]
        return replace(
            correction if use_corrector_spread else base, forecast=base.forecast + weights * correction.forecast
        )

    def build_baseline_predictions(
        self, record: Record, origins: np.ndarray, forecast: np.ndarray
    ) -> BaselinePredictions:
        """Return the corrector's inputs, given the baseline's `forecast` from `origins`."""
        forecasts = LazyArray(lambda requested_origins: self.baseline.predict(record, requested_origins))
        residuals = self._build_residual_record(record, forecasts, len(self.correction_weights))
        residuals = replace(
            residuals, values=LazyArray(LRUCache(residuals.values.__getitem__, limits.BUFFER_VALUES).read_rows)
        )
        return BaselinePredictions(LazyArray.from_rows(origins, forecast), residuals)

    def _cache_baseline_predictions(self, record: Record, task: ForecastTask) -> BaselinePredictions:
        """Return the baseline's forecasts and errors, cached as far as memory allows since training reuses them."""
        origins, horizon = np.union1d(record.time_indices, record.time_indices + 1), task.horizon
        forecasts = LazyArray(lambda requested_origins: self.baseline.predict(record, requested_origins))
        if len(origins) * horizon * record.n_targets * record.geometry.size <= limits.MEMORY_VALUES:
            forecasts = LazyArray.from_rows(origins, self.baseline.predict(record, origins))
        residuals = self._build_residual_record(record, forecasts, horizon)
        return BaselinePredictions(
            forecasts, residuals.with_cache(task.history) if record.is_out_of_core else residuals.load()
        )

    def _build_residual_record(self, record: Record, forecasts: LazyArray, horizon: int) -> Record:
        """Return a record of the baseline's one-step errors, with NaN where its history was too short."""
        min_history = self.baseline.min_history

        def compute_errors(rows: np.ndarray) -> np.ndarray:
            time_indices = record.time_indices[rows]
            residuals = np.concatenate(
                [
                    record.read_targets(origin_batch, 1)[:, 0] - forecasts[origin_batch][:, 0]
                    for origin_batch in record.iter_batches(time_indices, horizon)
                ]
            )
            residuals[time_indices - min_history < record.get_clip_bounds(time_indices)[0]] = np.nan
            return residuals

        return replace(record, values=LazyArray(compute_errors), roles=VariableRoles(record.roles.targets))

    @property
    def children(self) -> tuple[Forecaster, ...]:
        return self.baseline, self.corrector

    def with_children(self, *children: Any) -> Self:
        baseline, corrector = children
        return replace(self, baseline=baseline, corrector=corrector)

    @property
    def context_length(self) -> int | None:
        baseline_length = self.baseline.context_length
        corrector_length = self.corrector.context_length if self.uses_corrector else 0
        if baseline_length is None or corrector_length is None:
            return None
        return baseline_length + corrector_length

    @property
    def uses_corrector(self) -> bool:
        """Whether the corrector contributes to the point forecast or to the distribution."""
        return bool(self.correction_weights.any()) or get_spread(self.corrector) is not None

    @property
    def notes(self) -> tuple[str, ...]:
        notes = []
        if self.validated_lead_count and not self.correction_weights.any():
            notes.append(
                "The network gave no significant improvement on validation, so the forecast is its baseline's."
            )
        if self.validated_lead_count < len(self.correction_weights):
            required_steps = get_min_validation_steps(len(self.correction_weights))
            notes.append(
                f"Validation was too short to evaluate the network from lead {self.validated_lead_count + 1} on, so "
                f"there the forecast is its baseline's. It requires {required_steps} steps: shorten the horizon, or "
                "add data."
            )
        return *notes, *super().notes

    def describe(self) -> str:
        mean_weight = self.correction_weights.mean()
        return f"adds {mean_weight:.0%} of the network's correction to the baseline, on average over leads"


@dataclass(eq=False)
class WeightedEnsemble(Forecaster, Composite, Probabilistic):
    """A weighted mean of several forecasters."""

    stage_label = "blend"

    forecasters: tuple[Forecaster, ...]
    names: tuple[str, ...]
    weights: np.ndarray  # (forecaster, lead, target), summing to 1 over forecasters

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        for forecaster in self.forecasters:
            forecaster.fit(record, task, context)

    def refit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        for forecaster in self.forecasters:
            forecaster.refit(record, task, context)

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        record = load_required_steps(record, np.sort(origins), self.weights.shape[1], self)
        terms = (
            forecaster.predict(record, origins) * weights[:, :, None]
            for forecaster, weights in zip(self.children, self.weights, strict=True)
        )
        return reduce(np.add, terms).astype(np.float32, copy=False)

    def with_children(self, *children: Forecaster) -> Self:
        return replace(self, forecasters=children)

    @property
    def children(self) -> tuple[Forecaster, ...]:
        return self.forecasters

    @property
    def context_length(self) -> int | None:
        contexts = [forecaster.context_length for forecaster in self.children]
        return None if None in contexts else max(length or 0 for length in contexts)

    @property
    def spread(self) -> None:
        """None, even if some of `forecasters` have a distribution."""
        return None

    def describe(self) -> str:
        mean_weights = sorted(zip(self.weights.mean(axis=(1, 2)), self.names, strict=True), reverse=True)
        return ", ".join(f"{weight:.0%} {name}" for weight, name in mean_weights)


def has_fixed_weights(forecaster: Forecaster) -> bool:
    """Return whether the forecast depends on weights that `refit` does not update."""
    if isinstance(forecaster, ResidualCorrector):
        return forecaster.uses_corrector
    return isinstance(forecaster, NeuralModel) or any(map(has_fixed_weights, forecaster.children))


def remove_networks(forecaster: Forecaster) -> Forecaster | None:
    """Return the stages of `forecaster` that `refit` updates, or None if a network has no baseline to replace it.

    A forecaster without networks is returned as is, not copied.
    """
    if isinstance(forecaster, ResidualCorrector):
        return forecaster.baseline
    if isinstance(forecaster, NeuralModel):
        return None
    children = tuple(map(remove_networks, forecaster.children))
    if None in children:
        return None
    if isinstance(forecaster, Composite) and children != forecaster.children:
        return forecaster.with_children(*children)
    return forecaster
