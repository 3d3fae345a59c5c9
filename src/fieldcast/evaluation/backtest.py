"""Backtesting several forecasters from the same origins and on the same cells, locally or on a cluster."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from fieldcast.core.context import Executor
from fieldcast.core.errors import DataError
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.prediction import PredictionRequest, ProbabilisticForecast
from fieldcast.core.record import Record
from fieldcast.data.normals import Normals, ReferenceClimatology
from fieldcast.data.schema import Schema
from fieldcast.evaluation.aggregation import AccumulatorSet, MetricAccumulator
from fieldcast.evaluation.forecast_batch import ForecastBatch
from fieldcast.runtime.partitions import map_steps


@dataclass(frozen=True)
class EvaluatedModel:
    """A model to be scored. Without a `distribution`, it is scored as a point forecast."""

    forecaster: Forecaster
    distribution: Callable[[Record, np.ndarray, PredictionRequest], ProbabilisticForecast] | None = None
    request: PredictionRequest = field(default_factory=PredictionRequest)
    history: int = 0  # the past steps that `distribution` reads, which may exceed the forecaster's context

    @property
    def field_count(self) -> int:
        """The number of fields predicted for each lead."""
        return 1 + len(self.request.levels) + self.request.members

    def predict_batch(self, record: Record, origins: np.ndarray, truth: np.ndarray, schema: Schema) -> ForecastBatch:
        if self.distribution is None:
            return ForecastBatch(*schema.decode_for_scoring(self.forecaster.predict(record, origins), truth))
        prediction = self.distribution(record, origins, self.request)
        quantiles = dict(zip(self.request.levels, schema.decode(prediction.quantiles), strict=True))
        members = schema.decode(prediction.members) if self.request.members else None
        return ForecastBatch(*schema.decode_for_scoring(prediction.forecast, truth), quantiles, members)


type BatchCallback = Callable[[np.ndarray, dict[str, ForecastBatch]], None]
"""Called with each batch of origins and every model's forecasts for it."""


def iter_backtest_batches(
    models: Mapping[str, EvaluatedModel],
    record: Record,
    origins: np.ndarray,
    horizon: int,
    scored: np.ndarray,
    schema: Schema,
    climate: ReferenceClimatology | None = None,
    climatology: Forecaster | None = None,
) -> Iterator[dict[str, ForecastBatch]]:
    """Yield every model's forecasts for each batch of `origins`, for the cells in `scored`, (target, location).

    `record` is streamed once. The caller aggregates the batches.
    """
    history = max(model.history for model in models.values())
    for origin_batch in record.iter_batches(origins, horizon * max(model.field_count for model in models.values())):
        window = load_required_steps(
            record, origin_batch, horizon, *(model.forecaster for model in models.values()), history=history
        )
        truth = window.read_targets(origin_batch, horizon)
        truth[:, :, ~scored] = np.nan
        normals = expected = None
        if climatology is not None:
            expected = schema.decode(climatology.predict(window, origin_batch))
        if climate is not None:
            time_indices = origin_batch[:, None] + np.arange(horizon)
            times = record.time_axis.to_times(time_indices.ravel()).reshape(time_indices.shape)
            normals = Normals(*map(schema.decode, climate.compute_normals(times)))
        shared_fields: dict[str, Any] = {"origins": origin_batch, "normals": normals, "expected": expected}
        yield {
            name: replace(model.predict_batch(window, origin_batch, truth, schema), **shared_fields)
            for name, model in models.items()
        }


def load_required_steps(
    record: Record, origins: np.ndarray, horizon: int, *forecasters: Forecaster, history: int = 0
) -> Record:
    """Load the steps that forecasts from `origins` can read, including at least `history` steps before them."""
    return record.select_steps(find_required_steps(record, origins, horizon, *forecasters, history=history)).load()


def find_required_steps(
    record: Record, origins: np.ndarray, horizon: int, *forecasters: Forecaster, history: int = 0
) -> np.ndarray:
    """Return the mask of the steps that forecasts from `origins` can read.

    If the range begins within missing time steps, the step before them is included. Otherwise the gap would be treated
    as the start of the record, and a forecast would depend on the other origins in its batch.
    """
    context = max(
        np.inf if forecaster.context_length is None else max(forecaster.context_length, history, 1)
        for forecaster in forecasters
    )
    first = record.time_indices[record.time_indices <= origins[0] - context].max(initial=record.time_indices[0])
    return (record.time_indices >= first) & (record.time_indices < origins[-1] + horizon)


@dataclass(frozen=True)
class Evaluator:
    """Runs and scores a backtest. Its fields are the arguments of `iter_backtest_batches`, except the data."""

    models: Mapping[str, EvaluatedModel]
    horizon: int
    scored: np.ndarray
    schema: Schema
    climatologies: tuple[ReferenceClimatology | None, Forecaster | None]
    requires_complete: bool = False  # whether a missing forecast at a scored value raises an error

    def run_backtest(
        self,
        record: Record,
        origins: np.ndarray,
        accumulators: AccumulatorSet,
        callback: BatchCallback | None,
        executor: Executor | None = None,
    ) -> float:
        """Add the scores to `accumulators`. Return the seconds spent reading and forecasting, summed over workers.

        With an `executor`, `callback` receives only the point forecasts and the truth.
        """
        if executor is None:
            return self._accumulate_scores(record, origins, accumulators, callback)
        evaluate_partition = partial(self._accumulate_partition, replace(accumulators, models={}), callback is not None)
        total_seconds = 0.0
        for indexed, callback_batches, seconds in map_steps(
            evaluate_partition, record, origins, executor, partial(self._find_required_steps, record)
        ):
            accumulators.merge_indexed(indexed)
            total_seconds += seconds
            for origin_batch, batches in callback_batches:
                assert callback is not None
                callback(origin_batch, batches)
        return total_seconds

    def _find_required_steps(self, record: Record, origins: np.ndarray) -> np.ndarray:
        models = self.models.values()
        history = max(model.history for model in models)
        return find_required_steps(
            record, origins, self.horizon, *(model.forecaster for model in models), history=history
        )

    def _accumulate_scores(
        self, record: Record, origins: np.ndarray, accumulators: AccumulatorSet, callback: BatchCallback | None
    ) -> float:
        seconds, start_time = 0.0, monotonic()
        for batches in iter_backtest_batches(
            self.models, record, origins, self.horizon, self.scored, self.schema, *self.climatologies
        ):
            seconds += monotonic() - start_time
            origin_batch = next(iter(batches.values())).origins
            if self.requires_complete:
                for batch in batches.values():
                    _validate_complete(batch, record)
            accumulators.add_batches(origin_batch, batches)
            if callback:
                callback(origin_batch, batches)
            start_time = monotonic()
        return seconds

    def _accumulate_partition(
        self, template: AccumulatorSet, has_callback: bool, record: Record, origins: np.ndarray
    ) -> tuple[dict[str, MetricAccumulator], list[tuple[np.ndarray, dict[str, ForecastBatch]]], float]:
        """Score one partition into empty accumulators, so that a retried task returns the same result."""
        accumulators, callback_batches = replace(template, models={}), []

        def collect_batches(origin_batch: np.ndarray, batches: dict[str, ForecastBatch]) -> None:
            point_batches = {
                name: ForecastBatch(batch.forecast, batch.truth, origins=origin_batch)
                for name, batch in batches.items()
            }
            callback_batches.append((origin_batch, point_batches))

        seconds = self._accumulate_scores(record, origins, accumulators, collect_batches if has_callback else None)
        return accumulators.to_indexed(), callback_batches, seconds


def _validate_complete(batch: ForecastBatch, record: Record) -> None:
    if (is_missing := ~np.isfinite(batch.forecast) & ~np.isnan(batch.truth)).any():
        start = record.time_axis.format_index(batch.origins[is_missing.any(axis=(1, 2, 3))][0] - 1)
        raise DataError(f"Its forecast from {start} is missing or infinite where there is a value to score.")
