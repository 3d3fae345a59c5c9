"""Random forest, support vector, gradient boosting and custom regressor forecasters.

scikit-learn is imported only for fitting. The first three store their parameters as plain arrays and predict without
it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import Field

from fieldcast.core.errors import OptionError, summarize_exception
from fieldcast.forecasters.regressors.adapter import RegressorForecaster, RegressorSettings
from fieldcast.forecasters.regressors.custom import PerOutputEstimators
from fieldcast.forecasters.regressors.trees import TreeEnsemble

_BLOCK_VALUES = 2**18


@dataclass(frozen=True, eq=False)
class SupportVectors:
    """Gaussian-kernel regressions as plain arrays. All outputs share the vectors, so the kernel is evaluated once."""

    center: np.ndarray  # (feature,)
    feature_scale: np.ndarray  # (feature,), multiplies the centered inputs
    vectors: np.ndarray  # (vector, feature), centered and scaled
    weights: np.ndarray  # (vector, output)
    intercepts: np.ndarray  # (output,)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        sums = np.empty((len(inputs), len(self.intercepts)), np.float32)
        doubled, squared_norms = 2 * self.vectors.T, np.sum(self.vectors**2, axis=1)
        block_size = max(16, _BLOCK_VALUES // max(1, len(self.vectors)))
        for start in range(0, len(inputs), block_size):
            block = (inputs[start : start + block_size] - self.center) * self.feature_scale
            exponents = block @ doubled
            exponents -= squared_norms
            exponents -= np.sum(block**2, axis=1, keepdims=True)
            exponents.clip(-60, 0, out=exponents)  # subnormal numbers are slow
            sums[start : start + block_size] = np.exp(exponents, out=exponents) @ self.weights
        return sums + self.intercepts

    @property
    def parameter_count(self) -> int:
        return self.weights.size + self.intercepts.size


class ForestSettings(RegressorSettings):
    trees: int = Field(50, ge=1, le=10_000, description="Trees in the forest.")
    tree_depth: int = Field(12, ge=1, le=64, description="Maximum depth of a tree.")
    leaf_size: int = Field(10, ge=1, description="Minimum number of cases in a leaf.")


@dataclass(eq=False)
class RandomForestForecaster(RegressorForecaster):
    """A single random forest whose leaves hold every lead and target."""

    stage_label = "randomforest"

    title = "a random forest"
    default_sample_size = 30_000

    settings: ForestSettings = field(default_factory=ForestSettings)

    def fit_regressor(self, inputs: np.ndarray, outputs: np.ndarray, seed: int) -> TreeEnsemble:
        from sklearn.ensemble import RandomForestRegressor

        forest = RandomForestRegressor(
            self.settings.trees,
            max_depth=self.settings.tree_depth,
            min_samples_leaf=self.settings.leaf_size,
            max_features=1 / 3,
            max_samples=(len(inputs) + 1) // 2,
            random_state=seed,
        )
        return TreeEnsemble.from_forest(forest.fit(inputs, _impute_outputs(outputs)))


class BoostingSettings(RegressorSettings):
    trees: int = Field(60, ge=1, le=10_000, description="Trees for each lead and target.")
    tree_depth: int = Field(4, ge=1, le=64, description="Maximum depth of a tree.")
    leaf_size: int = Field(20, ge=1, description="Minimum number of cases in a leaf.")
    boosting_rate: float = Field(0.1, gt=0, le=1, description="Learning rate: the factor applied to each tree.")


@dataclass(eq=False)
class GradientBoostingForecaster(RegressorForecaster):
    """Gradient-boosted trees, with one booster per lead and target."""

    stage_label = "gradientboosting"

    title = "gradient boosting"
    default_sample_size = 60_000

    settings: BoostingSettings = field(default_factory=BoostingSettings)

    def fit_regressor(self, inputs: np.ndarray, outputs: np.ndarray, seed: int) -> TreeEnsemble:
        from sklearn.ensemble import HistGradientBoostingRegressor

        boosters = [
            HistGradientBoostingRegressor(
                learning_rate=self.settings.boosting_rate,
                max_iter=self.settings.trees,
                max_depth=self.settings.tree_depth,
                max_leaf_nodes=None,
                min_samples_leaf=self.settings.leaf_size,
                max_bins=63,
                early_stopping=False,  # its random holdout would be correlated with the training cases
                random_state=seed,
            ).fit(inputs[rows], output)
            for rows, output in _iter_observed_outputs(outputs)
        ]
        return TreeEnsemble.from_boosters(boosters)


class SvrSettings(RegressorSettings):
    svr_c: float = Field(1.0, gt=0, description="Inverse regularization strength (C).")
    svr_epsilon: float = Field(0.3, ge=0, description="Errors below this, in standard deviations, are not penalized.")
    svr_gamma: float = Field(0.5, gt=0, description="Gaussian kernel coefficient, for inputs of unit total variance.")


@dataclass(eq=False)
class SvrForecaster(RegressorForecaster):
    """For each lead and target, epsilon-insensitive regression with a Gaussian kernel."""

    stage_label = "svr"

    title = "support vector regression"
    default_sample_size = 3000
    complexity_exponent = 2

    settings: SvrSettings = field(default_factory=SvrSettings)

    def fit_regressor(self, inputs: np.ndarray, outputs: np.ndarray, seed: int) -> SupportVectors:
        from sklearn.svm import SVR

        center = inputs.mean(axis=0)
        importances = _estimate_feature_importances(inputs, outputs, seed)
        feature_scale = np.sqrt(self.settings.svr_gamma) * importances / inputs.std(axis=0).clip(1e-4)
        feature_scale = feature_scale.astype(np.float32)
        vectors = (inputs - center) * feature_scale
        weights, intercepts = np.zeros(outputs.shape, np.float32), np.zeros(outputs.shape[1], np.float32)
        for index, (rows, output) in enumerate(_iter_observed_outputs(outputs)):
            regressor = SVR(C=self.settings.svr_c, epsilon=self.settings.svr_epsilon, gamma=1.0)
            regressor.fit(vectors[rows], output)
            weights[rows[regressor.support_], index] = regressor.dual_coef_[0]
            intercepts[index] = regressor.intercept_[0]
        used = weights.any(axis=1)
        return SupportVectors(center, feature_scale, vectors[used], weights[used], intercepts)


@dataclass(eq=False)
class CustomRegressor(RegressorForecaster):
    """Fits a copy of the user's regressor per lead and target, so it need not support multiple outputs or NaN."""

    stage_label = "ownregressor"

    title = "your regressor"
    default_sample_size = 5000
    complexity_exponent = 2

    source: Any = field(default=None, repr=False, metadata={"saved": False})

    def fit_regressor(self, inputs: np.ndarray, outputs: np.ndarray, seed: int) -> PerOutputEstimators:
        if self.source is None or isinstance(self.source, type):
            raise OptionError(
                "Your own regressor must be given as an object, not as a name or a class.\n"
                "In Python, call for example `fc.fit(data, Ridge())`."
            )
        try:
            return PerOutputEstimators.fit(
                self.source, ((inputs[rows], output) for rows, output in _iter_observed_outputs(outputs)), seed
            )
        except (ValueError, TypeError) as error:
            raise OptionError(
                f"{type(self.source).__name__} could not be fitted on {len(inputs)} cases of {inputs.shape[1]} inputs "
                f"({summarize_exception(error)}).\n"
                "Check its parameters, and that it is a regressor for values of either sign."
            ) from error


def _iter_observed_outputs(outputs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each output, the indices of the cases where it is observed and its values there."""
    for output in outputs.T:
        rows = np.flatnonzero(~np.isnan(output))
        yield rows, output[rows]


def _impute_outputs(outputs: np.ndarray) -> np.ndarray:
    """Impute `outputs` for a forest, which requires complete rows. A single output is returned as a vector.

    A missing value becomes the mean, and the other anomalies are inflated so that leaf averages stay unbiased.
    """
    mean = np.nanmean(outputs, axis=0)
    filled = mean + np.nan_to_num(outputs - mean) / np.isfinite(outputs).mean(axis=0)
    return filled[:, 0] if filled.shape[1] == 1 else filled


def _estimate_feature_importances(inputs: np.ndarray, outputs: np.ndarray, seed: int) -> np.ndarray:
    """Return feature importances from a few small trees, normalized to unit length.

    A kernel that weights dozens of lags equally finds all cases equidistant, and underfits.
    """
    from sklearn.ensemble import ExtraTreesRegressor

    trees = ExtraTreesRegressor(20, max_leaf_nodes=32, min_samples_leaf=10, random_state=seed)
    importances = trees.fit(inputs, _impute_outputs(outputs)).feature_importances_ + 1e-6
    return importances / np.linalg.norm(importances)
