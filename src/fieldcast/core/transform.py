"""The `Transform` interface: a fitted mapping of a forecaster's inputs, and its inverse for the forecasts."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fieldcast.core.context import FitContext
from fieldcast.core.forecaster import Stage
from fieldcast.core.prediction import RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask


@dataclass(eq=False)
class Transform(Stage):
    """The base class of the stages that precede a forecaster in a `Pipeline`."""

    has_costly_refit: ClassVar[bool] = False
    """Whether a fit with a validation period must reserve time to refit this transform."""

    @abstractmethod
    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        """Estimate the transform's parameters from `record`."""

    @abstractmethod
    def transform(self, record: Record) -> Record:
        """Return `record` as the next stage receives it. The values are computed lazily."""

    @abstractmethod
    def inverse_transform(self, forecast: np.ndarray, record: Record, origins: np.ndarray) -> np.ndarray:
        """Map the next stage's `forecast` to the units of the untransformed `record`. May modify it in place."""

    def inverse_transform_prediction(
        self, prediction: RawPrediction, record: Record, origins: np.ndarray
    ) -> RawPrediction:
        """Like `inverse_transform`, for a forecast with deviations. A transform that rescales must override it."""
        return replace(prediction, forecast=self.inverse_transform(prediction.forecast, record, origins))

    def fit_transform(self, record: Record, task: ForecastTask, context: FitContext) -> Record:
        """Fit on `record`, and return the record to fit the next stage on."""
        self.fit(record, task, context)
        return self.transform(record)

    def refit_transform(
        self, record: Record, task: ForecastTask, context: FitContext, *, has_fixed_weights: bool
    ) -> Record:
        """Like `fit_transform`, for a refit. `has_fixed_weights` is true if a later stage keeps its weights."""
        return self.fit_transform(record, task, context)

    @property
    def context_length(self) -> int:
        """The number of steps before an origin that `inverse_transform` reads."""
        return 0

    @property
    def min_history(self) -> int:
        """The minimum number of steps that `inverse_transform` requires before an origin."""
        return 0


def apply_transforms(transforms: Iterable[Transform], record: Record) -> Record:
    """Return `record` after each of the fitted `transforms`, in order."""
    for transform in transforms:
        record = transform.transform(record)
    return record
