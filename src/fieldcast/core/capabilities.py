"""Optional interfaces of a `Forecaster`, and the functions that apply them to a tree of forecasters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fieldcast.core.context import FitContext
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.record import LazyArray, Record
from fieldcast.core.task import ForecastTask

if TYPE_CHECKING:
    import pandas as pd


class Composite(ABC):
    """A forecaster that can be copied with different children."""

    @abstractmethod
    def with_children(self, *children: Any) -> Self:
        """Return a copy whose `children` are replaced, in order, and that shares all other state."""


def map_children[T: Forecaster](forecaster: T, function: Callable[[Forecaster], Forecaster]) -> T:
    """Return `forecaster` with `function` applied to each child. It is copied only if a child changes."""
    if not isinstance(forecaster, Composite):
        return forecaster
    children = tuple(map(function, forecaster.children))
    return forecaster if children == forecaster.children else forecaster.with_children(*children)


@dataclass(frozen=True)
class Spread:
    """The properties of a forecaster's own, uncalibrated predictive distribution."""

    sample_size: int | None = None  # the number of draws or error fields behind its quantiles; None if analytic
    is_epistemic_only: bool = False  # whether its members represent parameter uncertainty, and not the total error


class Probabilistic(ABC):
    """A forecaster that determines whether `predict_distribution` returns quantiles or members."""

    @property
    @abstractmethod
    def spread(self) -> Spread | None:
        """The properties of its distribution, or None if it was fitted without one."""


def get_spread(forecaster: Forecaster) -> Spread | None:
    """Return the spread of `forecaster`, or else of its last child that has one. None means a point forecast."""
    if isinstance(forecaster, Probabilistic):
        return forecaster.spread
    for child in reversed(forecaster.children):
        if spread := get_spread(child):
            return spread
    return None


@dataclass(frozen=True)
class BaselinePredictions:
    """A baseline's forecasts and past one-step residuals, as inputs to the network that corrects it."""

    forecasts: LazyArray  # indexed by origins: (origin, lead, target, location)
    residuals: Record


@dataclass(eq=False)
class NeuralModel(Forecaster):
    """A neural network or an ensemble of them. Testing for this class does not import torch.

    If it is fitted with a `baseline`, it predicts that baseline's errors, and every prediction requires one too.
    """

    @abstractmethod
    def fit(
        self, record: Record, task: ForecastTask, context: FitContext, baseline: BaselinePredictions | None = None
    ) -> None:
        """Train on `task.select_training_steps(record)`, and validate on the later steps."""

    def predict(self, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None = None) -> np.ndarray:
        return self.predict_distribution(record, origins, PredictionRequest(), baseline).forecast

    @abstractmethod
    def predict_distribution(
        self,
        record: Record,
        origins: np.ndarray,
        request: PredictionRequest,
        baseline: BaselinePredictions | None = None,
    ) -> RawPrediction:
        """Return the forecast or correction, with the requested quantiles and members that the network provides."""

    def refit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        """Keep the weights: retraining would be expensive and would have no validation data."""

    @property
    @abstractmethod
    def forward_pass_count(self) -> int:
        """The number of network forward passes per forecast."""


def count_forward_passes(forecaster: Forecaster) -> int:
    """Return the forward passes per forecast of the most expensive `NeuralModel` in `forecaster`, or 1 if it has none.

    Expensive models are validated on fewer origins.
    """
    if isinstance(forecaster, NeuralModel):
        return forecaster.forward_pass_count
    return max(map(count_forward_passes, forecaster.children), default=1)


class Generative(ABC):
    """A forecaster whose sampler can be changed after training."""

    @abstractmethod
    def with_sampling_options(self, options: Mapping[str, Any]) -> Self:
        """Return a copy with the same weights and a different `sampler`, `sampling_steps` or `draws`."""


def with_sampling_options[T: Forecaster](forecaster: T, options: Mapping[str, Any]) -> T:
    """Return a copy of `forecaster` in which every generative network samples with `options`."""
    if isinstance(forecaster, Generative):
        return forecaster.with_sampling_options(options)
    return map_children(forecaster, lambda child: with_sampling_options(child, options))


class HasCoefficients(ABC):
    """A statistical model whose estimates `Model.summary` reports."""

    @abstractmethod
    def get_coefficients(self) -> "pd.DataFrame":
        """Return one row per estimate. `location` is the flat index, or -1 if all locations share the estimate."""
