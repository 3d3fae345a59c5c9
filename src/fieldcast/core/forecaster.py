"""The `Forecaster` interface, and the `Stage` interface through which forecasters and transforms are reported."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fieldcast.core.context import FitContext
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask


@dataclass(eq=False)
class Stage(ABC):
    """A transform or forecaster, which is one row of `Model.stages`.

    Its dataclass fields hold settings and fitted state, and are saved in the model file.
    """

    stage_label: ClassVar[str]
    """The name of this stage in `Model.stages`."""

    @abstractmethod
    def describe(self) -> str:
        """Return a one-line description of this fitted stage."""

    @property
    def n_parameters(self) -> int:
        """The number of fitted parameters, excluding those of nested stages."""
        return 0


@dataclass(eq=False)
class Forecaster(Stage):
    """The base class of all models. `fieldcast.core.capabilities` has the interfaces that only some implement."""

    @abstractmethod
    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> "OutOfFoldPredictions | None":
        """Fit on `task.select_training_steps(record)`. Later steps may be used for validation only.

        A forecaster that cross-validates as part of its fit returns those predictions, for calibration to reuse.
        """

    def refit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        """Update the fit with newer steps, in the stages where that is inexpensive."""
        self.fit(record, task, context)

    @abstractmethod
    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        """Forecast from each of `origins`, using only earlier steps and the known inputs.

        Returns a new array that the caller may modify: (origin, lead, target, location).
        """

    def predict_distribution(self, record: Record, origins: np.ndarray, request: PredictionRequest) -> RawPrediction:
        """Return the forecast, with uncalibrated quantiles or members if the forecaster has a distribution."""
        return RawPrediction(self.predict(record, origins))

    @property
    @abstractmethod
    def context_length(self) -> int | None:
        """The number of steps before an origin that can affect its forecast, or None if unbounded."""

    @property
    def min_history(self) -> int:
        """The minimum number of steps required before an origin."""
        return max((child.min_history for child in self.children), default=0)

    @property
    def children(self) -> tuple["Forecaster", ...]:
        """The forecasters nested directly in this one."""
        return ()

    @property
    def notes(self) -> tuple[str, ...]:
        """Messages for the user about the fit, including those of `children`."""
        return tuple(note for child in self.children for note in child.notes)

    @property
    def resolved_options(self) -> dict[str, object]:
        """The `fit` options that it and its `children` resolved. Passing them to `fit` reproduces the result."""
        return {name: value for child in self.children for name, value in child.resolved_options.items()}


@dataclass(frozen=True, eq=False)
class OutOfFoldPredictions:
    """Forecasts that a fit made on its validation folds, each by stages that were fitted on earlier steps."""

    origins: list[np.ndarray]  # of each fold, oldest first
    forecasts: list[np.ndarray]  # of each fold: (origin, lead, target, location)
    non_neural_forecaster: Forecaster  # as fitted for the newest fold
