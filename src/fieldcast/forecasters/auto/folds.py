"""Validation folds for `auto`, each with transforms fitted only on earlier time steps."""

from dataclasses import dataclass, replace

import numpy as np

from fieldcast.core.context import FitContext
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.core.transform import Transform, apply_transforms
from fieldcast.evaluation.splitters import Fold, TemporalSplitter
from fieldcast.forecasters.transforms import build_anomaly_transforms


@dataclass(frozen=True, eq=False)
class TransformedFold(Fold):
    """A fold whose `record` and `training` have passed through `transforms`, which all candidates share."""

    transforms: tuple[Transform, ...]
    truth: np.ndarray  # (origin, lead, target, location), in the original units; NaN where it is not scored

    def predict(self, forecaster: Forecaster) -> np.ndarray:
        """Return the forecasts from the test origins, in the original units."""
        horizon = self.truth.shape[1]
        batches = self.record.iter_batches(self.test_origins, horizon)
        forecast = np.concatenate([forecaster.predict(self.record, origin_batch) for origin_batch in batches])
        time_indices = self.test_origins[:, None] + np.arange(horizon)
        return self.record.transforms.invert(time_indices, forecast).astype(np.float32, copy=False)

    def compute_mse(self, forecast: np.ndarray) -> np.ndarray:
        """Return the MSE, with shape (lead, target). It is infinite if `forecast` is NaN at an observed value."""
        is_observed = ~np.isnan(self.truth)
        sums = np.square(forecast - self.truth, dtype=float).sum(axis=(0, 3), where=is_observed)
        return np.nan_to_num(sums, nan=np.inf, posinf=np.inf) / is_observed.sum(axis=(0, 3)).clip(min=1)


class FoldBuilder:
    """Builds the rolling folds of a record for any history and transforms, fitting each set of transforms once."""

    def __init__(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        self.record = record
        self.task = task
        self.context = context
        self._training_records: dict[int, Record] = {}  # by start, so that their statistics are computed once
        self._transformed: dict[tuple[int, bool], tuple[tuple[Transform, ...], Record]] = {}

    def build_folds(self, history: int, climatology: bool) -> list[TransformedFold]:
        """Return the folds that a model with `history` can be fitted for, newest first."""
        splitter = TemporalSplitter(history, self.task.horizon, len(self.record.time_indices))
        folds = [
            replace(fold, training=self._training_records.setdefault(fold.start, fold.training))
            for fold in splitter.split_rolling(self.record, splitter.find_rolling_starts(self.record))
        ]
        return [self._transform_fold(fold, climatology) for fold in reversed(folds) if splitter.can_fit(fold.training)]

    def _transform_fold(self, fold: Fold, climatology: bool) -> TransformedFold:
        key = fold.start, climatology
        if key not in self._transformed:
            self._transformed[key] = self._fit_transforms(fold.training, climatology)
        transforms, record = self._transformed[key]
        truth = self.record.read_targets(fold.test_origins, self.task.horizon).astype(np.float32, copy=False)
        truth[:, :, ~fold.score_mask] = np.nan
        training = record.select_before(fold.start)
        return TransformedFold(record, training, fold.start, fold.test_origins, fold.history, transforms, truth)

    def _fit_transforms(self, training: Record, climatology: bool) -> tuple[tuple[Transform, ...], Record]:
        """Return the transforms fitted on `training`, and the transformed full record."""
        transforms = build_anomaly_transforms(climatology)
        for transform in transforms:
            transform.fit(training, self.task, self.context)
            training = transform.transform(training)
        return transforms, apply_transforms(transforms, self.record).with_cache(0)
