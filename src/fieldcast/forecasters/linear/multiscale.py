"""Ridge regression on features at several temporal and spatial scales, with optional boosted trees on the residuals."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from fieldcast.core import limits
from fieldcast.core.config import Settings
from fieldcast.core.context import FitContext
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.optional import import_optional
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, sample_stratified
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.linear.group_ridge import fit_group_ridge
from fieldcast.forecasters.linear.multiscale_features import FeatureGroups, MultiscaleFeatures

if TYPE_CHECKING:
    from fieldcast.forecasters.regressors.trees import TreeEnsemble


_MAX_CASES = 60_000
_MAX_TREE_CASES = 120_000
_TREE_FEATURE_COUNTS = {"target_lags": 4, "long_term_means": 4, "neighbors": 12, "area": 3, "covariates": 24}
"""The number of leading features of each shared group that the trees use."""


class MultiscaleSettings(Settings):
    anchored: bool = Field(True, description="Revert to each location's recent mean, not to its mean over the record.")
    trees: int = Field(0, ge=0, le=10_000, description="Boosted trees fitted to the residuals of the regression.")


@dataclass(frozen=True, eq=False)
class TargetRegression:
    """The multiscale regression of one target."""

    features: MultiscaleFeatures
    weights: np.ndarray  # (lead, feature)
    trees: "TreeEnsemble | None" = None

    @classmethod
    def fit(cls, record: Record, task: ForecastTask, target: int, settings: MultiscaleSettings) -> "TargetRegression":
        """Fit the ridge regression of `target`, and then any trees on its residuals."""
        features = MultiscaleFeatures.fit(record, task, target, settings.anchored)
        rng = np.random.default_rng(task.seed)
        inputs, locations, truth = _draw_sample(record, task, features, rng)
        groups = [*inputs.shared.values(), *inputs.by_lead.values()]
        group_indices = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        regression = cls(features, fit_group_ridge(*_concatenate_groups(inputs), truth, group_indices))
        leads, cases = np.nonzero(~np.isnan(truth))
        if not settings.trees or not len(cases):
            return regression
        selected = rng.permutation(len(cases))[:_MAX_TREE_CASES]
        leads, cases, linear = leads[selected], cases[selected], regression._predict_linear(inputs)
        rows = regression._build_tree_features(record, inputs, locations, linear, leads, cases)
        return replace(
            regression, trees=_fit_boosted_trees(rows, (truth - linear)[leads, cases], settings.trees, task.seed)
        )

    def predict(self, record: Record, origins: np.ndarray, locations: np.ndarray) -> np.ndarray:
        """Return the forecast, with shape (origin, lead, location)."""
        inputs = self.features.compute_features(record, origins, locations[None])
        linear = self._predict_linear(inputs)
        forecast = linear + inputs.anchor
        if self.trees is not None:
            case_locations = np.tile(locations, len(origins))
            for lead, row in enumerate(forecast):
                tree_features = self._build_tree_features(record, inputs, case_locations, linear, lead, slice(None))
                row += self.trees(tree_features)[:, 0]
        return forecast.reshape(-1, len(origins), len(locations)).swapaxes(0, 1)

    def _predict_linear(self, inputs: FeatureGroups) -> np.ndarray:
        shared, by_lead = _concatenate_groups(inputs)
        # Avoid einsum: when summing over zero features it still reads one uninitialized value, which may be NaN.
        lead_terms = self.weights[:, None, len(shared) :] @ by_lead.swapaxes(0, 1)
        return self.weights[:, : len(shared)] @ shared + lead_terms[:, 0]

    def _build_tree_features(
        self,
        record: Record,
        inputs: FeatureGroups,
        locations: np.ndarray,
        linear: np.ndarray,
        leads: np.ndarray | int,
        cases: np.ndarray | slice,
    ) -> np.ndarray:
        """Return the trees' features, (case, feature). The lead is a feature, so one ensemble serves all leads.

        Absolute values are included, because regimes such as congestion or a dry spell depend on the level, not the
        anomaly.
        """
        time_indices, target_lags = inputs.time_indices[cases] + leads, inputs.shared["target_lags"][:, cases]
        distinct, rows = np.unique(time_indices, return_inverse=True)
        periods = record.time_axis.periods
        calendar = [
            record.time_axis.compute_phases(distinct)[rows, cycle] for cycle in np.unique(self.features.harmonics[:, 0])
        ]
        if periods.get("day", 0) >= 1 and record.time_axis.calendar.cf_name == "standard":
            calendar.append(record.time_axis.is_weekend(distinct)[rows])
        level = inputs.anchor[cases] - self.features.means[self.features.target, locations[cases]]
        future_climatology, last_climatology = inputs.climatology[leads + 1, cases], inputs.climatology[0, cases]
        future_value = future_climatology + level + linear[leads, cases]
        last_value = last_climatology + level + target_lags[0]
        columns = [
            np.broadcast_to(leads, time_indices.shape),
            *(linear[lead, cases] for lead in (leads, 0, -1)),
            *(
                row[cases]
                for name, max_count in _TREE_FEATURE_COUNTS.items()
                for row in inputs.shared.get(name, target_lags[:0])[:max_count]
            ),
            *(row[leads, cases] for group in inputs.by_lead.values() for row in group),
            *(target_lags[0] - lagged for lagged in target_lags[1:3]),
            last_value,
            future_climatology,
            future_climatology - last_climatology,
            future_value,
            future_value - last_value,
            *calendar,
            *self.features.location_features[:, locations[cases]],
        ]
        return np.ascontiguousarray(np.array(columns, np.float32).T)


@dataclass(eq=False)
class MultiscaleForecaster(Forecaster):
    """One regression for each target and lead, shared by all locations."""

    stage_label = "multiscale"

    settings: MultiscaleSettings = field(default_factory=MultiscaleSettings)
    regressions: tuple[TargetRegression, ...] = ()

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        record = task.select_training_steps(record)
        self.regressions = tuple(
            TargetRegression.fit(record, task, target, self.settings) for target in range(record.n_targets)
        )

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        features, locations = self.regressions[0].features, np.flatnonzero(record.geometry.mask)
        forecast = np.zeros((len(origins), features.horizon, record.n_targets, record.geometry.size), np.float32)
        for batch in features.iter_batches(record, origins, len(locations)):
            for target, regression in enumerate(self.regressions):
                target_forecast = regression.predict(record, origins[batch], locations)
                forecast[batch[:, None], :, target, locations] = target_forecast.swapaxes(1, 2)
        return forecast

    @property
    def context_length(self) -> int:
        return self.regressions[0].features.lookback_steps

    @property
    def min_history(self) -> int:
        return self.regressions[0].features.history

    @property
    def n_parameters(self) -> int:
        return sum(
            int(np.count_nonzero(regression.weights)) + (regression.trees.parameter_count if regression.trees else 0)
            for regression in self.regressions
        )

    def describe(self) -> str:
        inputs = np.count_nonzero(self.regressions[0].weights.any(axis=0))
        level = ", relative to the recent mean" if self.settings.anchored else ""
        trees = f", and {self.settings.trees} boosted trees" if self.settings.trees else ""
        return f"ridge regression on {inputs} inputs from {self.context_length} steps{level}{trees}"


def _draw_sample(
    record: Record, task: ForecastTask, features: MultiscaleFeatures, rng: np.random.Generator
) -> tuple[FeatureGroups, np.ndarray, np.ndarray]:
    """Return the inputs and locations of cases in time order, and their targets minus the anchor, (lead, case)."""
    max_count = min(_MAX_CASES, 2 * limits.SAMPLE_VALUES // (8 * task.horizon))
    origins = sample_stratified(record.find_origins(task.history, task.horizon), max_count // 4)
    observed = np.flatnonzero(record.geometry.mask)
    location_count = SampleLimit(max_count, max_count=len(observed)).compute_count(len(origins))
    input_batches, location_batches, truths = [], [], []
    for indices in features.iter_batches(record, origins, location_count):
        batch = origins[indices]
        shape = len(batch), location_count
        locations = np.broadcast_to(observed, shape) if location_count == len(observed) else rng.choice(observed, shape)
        inputs = features.compute_features(record, batch, locations)
        time_indices, rows = np.unique(batch + np.arange(-1, task.horizon)[:, None], return_inverse=True)
        values = record.read(time_indices)[rows.reshape(-1, len(batch), 1), features.target, locations]
        values = values.reshape(-1, locations.size)  # (last step and leads, case)
        input_batches.append(inputs)
        location_batches.append(locations.ravel())
        truths.append(np.where(np.isnan(values[0]), np.nan, values[1:] - inputs.anchor))
    return (
        FeatureGroups.concatenate(input_batches),
        np.concatenate(location_batches),
        np.concatenate(truths, axis=1, dtype=np.float32),
    )


def _concatenate_groups(inputs: FeatureGroups) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated shared features and the concatenated per-lead features."""
    empty = np.empty((0, len(inputs.climatology) - 1, len(inputs.anchor)), np.float32)
    return np.concatenate(list(inputs.shared.values())), np.concatenate([empty, *inputs.by_lead.values()])


def _fit_boosted_trees(rows: np.ndarray, residuals: np.ndarray, trees: int, seed: int) -> "TreeEnsemble":
    """Fit `trees` boosted trees that predict `residuals` from `rows`, (case, feature)."""
    from fieldcast.forecasters.regressors.trees import TreeEnsemble

    booster = import_optional("sklearn.ensemble", "sklearn", "Boosting trees").HistGradientBoostingRegressor(
        learning_rate=0.06,
        max_iter=trees,
        max_depth=7,
        min_samples_leaf=200,
        max_features=0.3,
        max_bins=63,
        early_stopping=False,
        random_state=seed % 2**32,
    )
    return TreeEnsemble.from_boosters([booster.fit(rows, residuals)])
