"""The adapter from scikit-learn regressors to the `Forecaster` interface."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import ClassVar, Protocol

import numpy as np
from pydantic import Field

from fieldcast.core.config import Settings
from fieldcast.core.context import FitContext
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.optional import import_optional
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.linear.features import (
    LEVEL,
    LagFeatures,
    RegressionSample,
    find_nearest_stations,
    get_neighbor_distances,
    standardize_static,
)
from fieldcast.forecasters.linear.ridge import fit_weights
from fieldcast.forecasters.shrinkage import compute_correction_sums, estimate_correction_weights

_HOLDOUT_FRACTION = 0.2
_MIN_CASES = 250
_CASES_PER_ORIGIN = 100  # further locations at the same time are mostly redundant
_REFERENCE_PROBLEM_SIZE = 50 * 12  # features times outputs, above which the default sample size is reduced


class FittedRegressor(Protocol):
    """A fitted multi-output regression function."""

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Map `inputs` (case, feature) to outputs (case, output)."""

    @property
    def parameter_count(self) -> int:
        """The number of fitted parameters."""


class RegressorSettings(Settings):
    neighbours: bool = Field(
        True, description="Also learn from the latest values of nearby cells or stations, and of the whole area."
    )
    on_residuals: bool = Field(
        True,
        description="Fit the residuals of a linear model, and weight the correction on the last fifth of the data.",
    )
    samples: int | None = Field(None, ge=10, description="Maximum number of training cases (one location at one time).")


@dataclass(eq=False)
class RegressorForecaster(Forecaster):
    """Nonlinear autoregression (the survey's equation 2), with one function for all locations and an output per lead.

    Trees and kernels cannot extrapolate beyond the training range, and use most of a small sample to approximate the
    linear part. By default a ridge regression is therefore fitted first, and the regressor is fitted to its residuals.
    """

    title: ClassVar[str]
    default_sample_size: ClassVar[int]
    complexity_exponent: ClassVar[float] = 1.2  # fit time grows as the sample size to this power

    settings: RegressorSettings = field(default_factory=RegressorSettings)
    features: LagFeatures = field(default_factory=LagFeatures)
    weights: np.ndarray = field(default_factory=lambda: np.empty((0, 0, 0)))  # (lead, target, feature), maybe zero
    regressor: FittedRegressor | None = None  # predicts the residuals over `scales`; None if its weights are all zero
    scales: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (lead, target)
    correction_weights: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (lead, target)
    training_sample_size: int = 0

    @abstractmethod
    def fit_regressor(self, inputs: np.ndarray, outputs: np.ndarray, seed: int) -> FittedRegressor:
        """Fit to `inputs` (case, feature) and `outputs` (case, output).

        Outputs have unit scale and may be partly NaN.
        """

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        sample = self._fit_linear(record, task)
        cost_limit = int(self.default_sample_size / max(1, self.weights.size / _REFERENCE_PROBLEM_SIZE))
        redundancy_limit = _CASES_PER_ORIGIN * len(np.unique(sample.origins))
        sizes = [self.settings.samples or max(_MIN_CASES, min(cost_limit, redundancy_limit))]
        while np.isfinite(context.deadline) and sizes[0] >= 3 * _MIN_CASES:
            sizes.insert(0, sizes[0] // 3)
        # Increasing sample sizes predict the cost of the next fit. As a network's baseline, use a quarter of the time.
        deadline = monotonic() + context.remaining_seconds / (1 if task.validation_start is None else 4)
        for size in sizes:
            self.training_sample_size, start_time = size, monotonic()
            self._fit_residuals(sample, task.seed)
            is_out_of_time = bool(monotonic() + (monotonic() - start_time) * 3**self.complexity_exponent > deadline)
            if size >= len(sample.origins) or context.record_decision(f"time limit at {size} cases", is_out_of_time):
                break

    def refit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        """Refit with the sample size that `fit` selected, so that the model's capacity is unchanged."""
        self._fit_residuals(self._fit_linear(record, task), task.seed)

    def _fit_linear(self, record: Record, task: ForecastTask) -> RegressionSample:
        """Fit the ridge regression and return the training sample, with the residuals as its `truth`."""
        import_optional("sklearn", "sklearn", f"Fitting {self.title}")
        self.features = LagFeatures(
            task.history, task.horizon, static=standardize_static(record.static, record.geometry.mask)
        )
        if self.settings.neighbours:
            distances, nearest = get_neighbor_distances(record.geometry), find_nearest_stations(record.geometry)
            self.features = replace(
                self.features,
                distances=distances,
                use_area_mean=True,
                nearest_stations=nearest,
                use_neighbor_levels=True,
            )
        sample = self.features.draw_sample(task.select_training_steps(record), task.find_training_origins(record))
        sources = self.features.get_sources(record)
        self.weights = np.zeros((task.horizon, record.n_targets, len(sources)), np.float32)
        if self.settings.on_residuals:
            used = sources != LEVEL
            self.weights[..., used] = fit_weights(replace(sample, features=sample.features[used]), sources[used])
        return replace(sample, truth=sample.truth - self.weights @ sample.features)

    def _fit_residuals(self, sample: RegressionSample, seed: int) -> None:
        rng = np.random.default_rng(seed)
        is_usable = np.isfinite(sample.truth).any(axis=(0, 1))
        holdout_start = np.inf
        if self.settings.on_residuals:
            holdout_start = sample.origins[int((1 - _HOLDOUT_FRACTION) * len(sample.origins))]
        is_training = is_usable & (sample.origins + self.features.horizon <= holdout_start)
        training_sample = sample[_sample_indices(is_training, self.training_sample_size, rng)]
        self.regressor, self.correction_weights = None, np.zeros(self.weights.shape[:2], np.float32)
        if len(training_sample.origins) < 2:
            return
        training_sample.truth[np.isnan(training_sample.truth).all(axis=-1)] = 0
        self.scales = np.sqrt(np.nanmean(training_sample.truth**2, axis=-1)).clip(min=1e-12)
        outputs = (training_sample.truth / self.scales[..., None]).reshape(self.scales.size, -1)
        regressor = self.fit_regressor(_to_design_matrix(training_sample.features), outputs.T, int(rng.integers(2**31)))
        if self.settings.on_residuals:
            max_count = max(4 * self.training_sample_size, 10_000)
            holdout = sample[_sample_indices(is_usable & (sample.origins >= holdout_start), max_count, rng)]
            self.correction_weights = self._estimate_correction_weights(regressor, holdout)
        else:
            self.correction_weights += 1
        self.regressor = regressor if self.correction_weights.any() else None

    def _estimate_correction_weights(self, regressor: FittedRegressor, holdout: RegressionSample) -> np.ndarray:
        """Return the weight of each output that `holdout` supports, by the rule used for a network's correction."""
        if not len(holdout.origins):
            return np.zeros_like(self.scales)
        residuals = holdout.truth.transpose(2, 0, 1)
        corrections = regressor(_to_design_matrix(holdout.features)).reshape(residuals.shape) * self.scales
        origins, starts = np.unique(holdout.origins, return_index=True)
        sums = compute_correction_sums(
            residuals, corrections, lambda products: np.add.reduceat(products, starts, dtype=float)
        )
        return estimate_correction_weights(origins, *sums)

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        forecast = np.zeros((len(origins), *self.correction_weights.shape, record.geometry.size), np.float32)
        observed = np.flatnonzero(record.geometry.mask)
        weights = self.weights.reshape(self.correction_weights.size, -1)
        for batch in record.iter_batches(np.arange(len(origins)), 4 * max(weights.shape)):
            inputs = _to_design_matrix(self.features.compute_features(record, origins[batch], observed))
            outputs = inputs @ weights.T
            if self.regressor is not None:
                outputs += self.regressor(inputs) * (self.correction_weights * self.scales).ravel()
            by_location = outputs.reshape(len(batch), len(observed), *self.correction_weights.shape)
            forecast[batch[:, None], :, :, observed] = by_location
        return forecast

    @property
    def context_length(self) -> int:
        return self.features.history

    @property
    def min_history(self) -> int:
        return self.features.history

    @property
    def n_parameters(self) -> int:
        linear_count = self.weights.size if self.settings.on_residuals else 0
        return linear_count + (self.regressor.parameter_count if self.regressor else 0)

    @property
    def resolved_options(self) -> dict[str, object]:
        return {"samples": self.training_sample_size}

    @property
    def notes(self) -> tuple[str, ...]:
        if self.regressor is not None or not self.settings.on_residuals:
            return ()
        return (
            f"{self.title.capitalize()} gave no significant improvement on held-out steps, so the forecast is "
            "linear. Set on_residuals=False to use it without the linear model.",
        )

    def describe(self) -> str:
        inputs = f"on {self.weights.shape[-1]} inputs from {self.features.history} steps"
        if not self.settings.on_residuals:
            return f"{self.title} {inputs}"
        return f"ridge regression {inputs}, plus {self.correction_weights.mean():.0%} of a correction by {self.title}"


def _sample_indices(mask: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted indices of at most `max_count` randomly selected True entries of `mask`."""
    indices = np.flatnonzero(mask)
    return indices if len(indices) <= max_count else np.sort(rng.choice(indices, max_count, replace=False))


def _to_design_matrix(features: np.ndarray) -> np.ndarray:
    """Reshape (..., feature, case) to scikit-learn's (case, feature)."""
    return np.ascontiguousarray(features.swapaxes(-1, -2), np.float32).reshape(-1, features.shape[-2])
