"""Direct multi-step ridge regression, with penalties selected by blocked cross-validation.

There is one set of weights per target and lead, shared by all locations.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

import numpy as np
from pydantic import Field

from fieldcast.core.config import Settings
from fieldcast.core.context import FitContext
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.linalg import FOLD_COUNT, NormalEquations, split_folds
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.linear.features import INPUT, NEIGHBOR, LagFeatures, RegressionSample, get_neighbor_distances

_TARGET_LAG_PENALTIES = (1e-6, 1e-4, 1e-2)  # small, because these lags must track a level that drifts after the fit
_OTHER_PENALTIES = (1e9, 1.0, 1e-1, 1e-2, 1e-4)  # the first value disables the features


class LinearSettings(Settings):
    neighbours: bool = Field(
        True, description="Also regress on the latest values of nearby cells, and of the whole area."
    )


@dataclass(eq=False)
class LinearForecaster(Forecaster):
    """Ridge regression on a target's lags, and on the other features as far as cross-validation supports them."""

    stage_label = "linear"

    settings: LinearSettings = field(default_factory=LinearSettings)
    history: int = 0
    horizon: int = 0
    distances: tuple[int, ...] = ()
    weights: np.ndarray = field(default_factory=lambda: np.empty((0, 0, 0)))  # (lead, target, feature)

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        self.history, self.horizon = task.history, task.horizon
        self.distances = get_neighbor_distances(record.geometry) if self.settings.neighbours else ()
        sample = self._features.draw_sample(task.select_training_steps(record), task.find_training_origins(record))
        self.weights = fit_weights(sample, self._features.get_sources(record))

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        forecast = np.empty((len(origins), self.horizon, record.n_targets, record.geometry.size), np.float32)
        weights = self.weights.reshape(-1, self.weights.shape[-1])
        flat = forecast.reshape(len(origins), len(weights), record.geometry.size)
        for origin_batch in record.iter_batches(np.arange(len(origins)), 8 * weights.shape[1]):
            np.matmul(
                weights,
                self._features.compute_features(record, origins[origin_batch], slice(None)),
                out=flat[origin_batch[0] : origin_batch[-1] + 1],
            )
        return forecast

    @property
    def _features(self) -> LagFeatures:
        return LagFeatures(self.history, self.horizon, self.distances, self.settings.neighbours)

    @property
    def context_length(self) -> int:
        return self.history

    @property
    def min_history(self) -> int:
        return self.history

    @property
    def n_parameters(self) -> int:
        return self.weights.size

    def describe(self) -> str:
        return f"ridge regression on {self.weights.shape[-1]} inputs from {self.history} steps"


def fit_ridge(features: np.ndarray, outputs: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the weights, (output, feature), for the best row of `candidates`: per-sample penalties by feature.

    `features` is (feature, sample) and `outputs` is (output, sample), in time order. A missing output excludes the
    sample from that output's regression only. The first candidate within one standard error of the best is selected, so
    list the simplest first.
    """
    errors = np.zeros((len(candidates), FOLD_COUNT))
    weights = np.zeros((len(candidates), len(outputs), len(features)))
    for group, is_observed in _group_by_missing_pattern(outputs):
        folds = NormalEquations.from_folds(features, outputs[group], is_observed)
        total = folds.sum()
        training = total - folds
        fold_sizes = np.array([np.count_nonzero(is_observed[fold]) for fold in split_folds(len(is_observed))])
        size = fold_sizes.sum() + 1  # the extra sample keeps the penalties positive if no output is observed
        for index, penalties in enumerate(candidates):
            weights[index, group] = total.solve(size * penalties).T
            errors[index] += training.compute_cv_error(folds, (size - fold_sizes)[:, None] * penalties)
    excess = errors - errors[errors.sum(axis=1).argmin()]
    return weights[np.argmax(excess.mean(axis=1) <= excess.std(axis=1, ddof=1) / np.sqrt(FOLD_COUNT))]


def fit_weights(sample: RegressionSample, sources: np.ndarray) -> np.ndarray:
    """Fit one ridge regression per target and return the weights, with shape (lead, target, feature)."""
    weights = [
        fit_ridge(sample.features, truth, _build_penalty_candidates(sources, target))
        for target, truth in enumerate(sample.truth.swapaxes(0, 1))
    ]
    return np.stack(weights, axis=1).astype(np.float32)


def _build_penalty_candidates(sources: np.ndarray, target: int) -> np.ndarray:
    """Return candidate penalties, (candidate, feature), ordered from the fewest effective inputs to the most."""
    is_other_input, is_neighbor = (sources != target) & (sources >= INPUT), sources == NEIGHBOR
    neighbor_penalties = _OTHER_PENALTIES if is_neighbor.any() else _OTHER_PENALTIES[:1]
    input_penalties = _OTHER_PENALTIES if is_other_input.any() else _OTHER_PENALTIES[:1]
    combinations = product(neighbor_penalties, input_penalties, _TARGET_LAG_PENALTIES)
    return np.array(
        [
            np.select([is_other_input, is_neighbor], [input_penalty, neighbor_penalty], target_penalty)
            for neighbor_penalty, input_penalty, target_penalty in combinations
        ]
    )


def _group_by_missing_pattern(outputs: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield each group of outputs that are missing at the same samples, and its mask of observed samples."""
    is_observed = ~np.isnan(outputs)
    groups: dict[bytes, list[int]] = {}
    for index, row in enumerate(is_observed):
        groups.setdefault(np.packbits(row).tobytes(), []).append(index)
    return ((group, is_observed[group[0]]) for group in groups.values())
