"""`Pipeline`: a sequence of transforms followed by a forecaster, and access to the stages of a fitted model."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from time import monotonic
from typing import TYPE_CHECKING, Self, cast

import numpy as np
import pandas as pd

from fieldcast.core.capabilities import Composite, NeuralModel
from fieldcast.core.context import FitContext
from fieldcast.core.errors import OptionError
from fieldcast.core.forecaster import Forecaster, OutOfFoldPredictions, Stage
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.core.transform import Transform, apply_transforms
from fieldcast.forecasters.composite import ResidualCorrector, has_fixed_weights
from fieldcast.forecasters.external import ExternalForecaster
from fieldcast.forecasters.transforms import ConstraintTransform, Deseasonalizer
from fieldcast.runtime.memory import release_memory

if TYPE_CHECKING:
    from fieldcast.forecasters.neural.forecaster import NeuralForecaster


@dataclass(eq=False)
class Pipeline(Forecaster, Composite):
    """Applies `transforms` in order, forecasts with `forecaster`, and inverts the transforms in reverse order."""

    stage_label = "pipeline"

    transforms: tuple[Transform, ...]
    forecaster: Forecaster

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> OutOfFoldPredictions | None:
        transformed = record
        for transform in self.transforms:
            start_time = monotonic()
            transformed = transform.fit_transform(transformed, task, context)
            if transform.has_costly_refit and task.validation_start is not None:
                context = context.reserve_refit_time(start_time)
        predictions = self.forecaster.fit(transformed, task, context)
        if transformed.is_out_of_core:
            del transformed  # frees its block cache
            release_memory()
        if predictions is None:
            return None
        _, steps = self.trace_transforms(record)
        forecasts = [
            _invert_transforms(steps, forecast, origins)
            for origins, forecast in zip(predictions.origins, predictions.forecasts, strict=True)
        ]
        return OutOfFoldPredictions(
            predictions.origins, forecasts, self.with_children(predictions.non_neural_forecaster)
        )

    def refit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        is_fixed = has_fixed_weights(self.forecaster)
        for transform in self.transforms:
            record = transform.refit_transform(record, task, context, has_fixed_weights=is_fixed)
        self.forecaster.refit(record, task, context)

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        record, steps = self.trace_transforms(record)
        return _invert_transforms(steps, self.forecaster.predict(record, origins), origins)

    def predict_distribution(self, record: Record, origins: np.ndarray, request: PredictionRequest) -> RawPrediction:
        record, steps = self.trace_transforms(record)
        prediction = self.forecaster.predict_distribution(record, origins, request)
        for transform, transform_input in reversed(steps):
            prediction = transform.inverse_transform_prediction(prediction, transform_input, origins)
        return prediction

    def trace_transforms(self, record: Record) -> tuple[Record, list[tuple[Transform, Record]]]:
        """Return the input record of `forecaster`, and each of `transforms` paired with its own input record."""
        steps = []
        for transform in self.transforms:
            steps.append((transform, record))
            record = transform.transform(record)
        return record, steps

    def flatten(self) -> "Pipeline":
        """Return the equivalent pipeline in which a `PipelineSelector` is replaced by the stages that it selected."""
        if not isinstance(self.forecaster, PipelineSelector):
            return self
        selected = self.forecaster.pipeline
        return Pipeline(self.transforms + selected.transforms, selected.forecaster)

    def transform(self, record: Record) -> Record:
        """Return `record` as the forecaster of the flattened pipeline receives it."""
        return apply_transforms(self.flatten().transforms, record)

    @property
    def context_length(self) -> int | None:
        length = self.forecaster.context_length
        if length is None:
            return None
        return max([length, *(transform.context_length for transform in self.transforms)])

    @property
    def min_history(self) -> int:
        return max([self.forecaster.min_history, *(transform.min_history for transform in self.transforms)])

    @property
    def children(self) -> tuple[Forecaster]:
        return (self.forecaster,)

    def with_children(self, *children: Forecaster) -> Self:
        (forecaster,) = children
        return replace(self, forecaster=forecaster)

    def describe(self) -> str:
        return " -> ".join(stage.stage_label for stage in (*self.transforms, self.forecaster))

    @property
    def constraints(self) -> ConstraintTransform:
        """The bounds and observed cells. The pipeline of every `Model` has them; a nested pipeline does not."""
        return self._find_stages(ConstraintTransform)[0]

    @property
    def deseasonalizer(self) -> Deseasonalizer | None:
        """The outermost stage that removes a climatology, or None."""
        return next(iter(self._find_stages(Deseasonalizer)), None)

    @property
    def baseline(self) -> Forecaster | None:
        """The forecaster that the model's network corrects. None if there is no such pair, or it is one of several."""
        return self.forecaster.baseline if isinstance(self.forecaster, ResidualCorrector) else None

    @property
    def external_forecaster(self) -> ExternalForecaster | None:
        """The stage that supplies an external forecast, or None if the model corrects none."""
        forecaster = self.baseline or self.forecaster
        return forecaster if isinstance(forecaster, ExternalForecaster) else None

    def check_can_forecast(self) -> None:
        """Raise `OptionError` if the forecaster is a pretrained network that has not been fine-tuned."""
        for network in get_networks(self):
            if not network.can_forecast:
                raise OptionError(
                    f"This {network.name} is pretrained to restore masked values, and has not learned to forecast.\n"
                    "Give it to `fit` or `forecast` as `init`."
                )

    def _find_stages[T](self, stage_class: type[T]) -> list[T]:
        return [stage for stage in iter_stages(self) if isinstance(stage, stage_class)]


@dataclass(eq=False)
class PipelineSelector(Forecaster, Composite):
    """A forecaster whose `fit` builds `pipeline` from candidate models, and that delegates prediction to it."""

    pipeline: Pipeline

    @abstractmethod
    def get_candidate_table(self) -> pd.DataFrame:
        """Return the score and outcome of each candidate."""

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        return self.pipeline.predict(record, origins)

    def predict_distribution(self, record: Record, origins: np.ndarray, request: PredictionRequest) -> RawPrediction:
        return self.pipeline.predict_distribution(record, origins, request)

    @property
    def context_length(self) -> int | None:
        return self.pipeline.context_length

    @property
    def children(self) -> tuple[Pipeline]:
        return (self.pipeline,)

    def with_children(self, *children: Pipeline) -> Self:
        (pipeline,) = children
        return replace(self, pipeline=pipeline)


def _invert_transforms(steps: list[tuple[Transform, Record]], forecast: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Map `forecast` back through the `steps` of `Pipeline.trace_transforms`. May modify it in place."""
    for transform, transform_input in reversed(steps):
        forecast = transform.inverse_transform(forecast, transform_input, origins)
    return forecast


def get_networks(forecaster: Forecaster) -> list["NeuralForecaster"]:
    """Return every single network in `forecaster`, including the members of ensembles."""
    if isinstance(forecaster, NeuralModel) and not forecaster.children:
        return [cast("NeuralForecaster", forecaster)]
    return [network for child in forecaster.children for network in get_networks(child)]


def iter_stages(forecaster: Forecaster) -> Iterator[Stage]:
    """Yield the stages of `forecaster` depth first, outermost first. A pipeline is represented by its transforms."""
    if isinstance(forecaster, Pipeline):
        yield from forecaster.transforms
    else:
        yield forecaster
    for child in forecaster.children:
        yield from iter_stages(child)
