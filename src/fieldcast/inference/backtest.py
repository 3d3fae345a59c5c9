"""Forecasts from many past origins, as a Dataset over `init_time` and `lead_time`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.core.context import Executor
from fieldcast.core.errors import OptionError
from fieldcast.core.prediction import PredictionRequest
from fieldcast.core.record import Record
from fieldcast.core.time_axis import TimeAxis, get_clip_index
from fieldcast.data.schema import Schema
from fieldcast.evaluation.backtest import find_required_steps, load_required_steps
from fieldcast.evaluation.forecast_batch import ForecastBatch
from fieldcast.inference.model import FittedModel
from fieldcast.runtime.partitions import map_steps

MAX_BACKTEST_VALUES = 2**28
"""The size limit of a backtest, which is held in memory: 1 GiB of float32."""


def compute_backtest(
    model: FittedModel,
    prediction_request: PredictionRequest,
    stride: int,
    record: Record,
    origins: np.ndarray,
    executor: Executor | None,
) -> xr.Dataset:
    """Return the forecasts from `origins`, which are `stride` steps apart, with any requested quantiles."""
    schema, levels = model.schema, list(prediction_request.levels)
    values = _collect_forecasts(model, prediction_request, stride, record, origins, executor)
    result = _build_dataset(schema, record.time_axis, origins, values[0])
    if levels:
        quantiles = _build_dataset(schema, record.time_axis, origins, values[1:], quantile=levels)
        names = [target.name for target in schema.targets if not target.is_circular]
        result = result.assign({f"{name}_quantile": quantiles[name] for name in names})
    result.attrs |= model.attrs
    return result


def _collect_forecasts(
    model: FittedModel,
    prediction_request: PredictionRequest,
    stride: int,
    record: Record,
    origins: np.ndarray,
    executor: Executor | None,
) -> np.ndarray:
    """Forecast from `origins`, partition by partition, and concatenate the results."""

    def find_partition_steps(partition: np.ndarray) -> np.ndarray:
        return find_required_steps(record, partition, model.horizon, model.forecaster, history=model.history)

    values, offset = _allocate_output(model, prediction_request, len(origins)), 0
    for part in map_steps(
        partial(_predict_partition, model, prediction_request, stride), record, origins, executor, find_partition_steps
    ):
        if part.shape == values.shape:
            return part
        values[:, offset : offset + part.shape[1]] = part
        offset += part.shape[1]
    return values


def _predict_partition(
    model: FittedModel, prediction_request: PredictionRequest, stride: int, record: Record, origins: np.ndarray
) -> np.ndarray:
    values, decode = _allocate_output(model, prediction_request, len(origins)), model.schema.decode
    for rows in record.iter_batches(np.arange(len(origins)), max(stride, model.horizon * len(values))):
        context = load_required_steps(record, origins[rows], model.horizon, model.forecaster, history=model.history)
        distribution = model.predict_distribution(context, origins[rows], prediction_request)
        values[0, rows], values[1:, rows] = decode(distribution.forecast), decode(distribution.quantiles)
    return values


def _allocate_output(model: FittedModel, prediction_request: PredictionRequest, origin_count: int) -> np.ndarray:
    """Allocate the forecast and each quantile, over (origin, lead, layer, location). Unwritten pages use no memory."""
    layer_count = sum(target.layers.size for target in model.schema.targets)
    shape = 1 + len(prediction_request.levels), origin_count, model.horizon, layer_count, model.schema.grid.size
    _check_size(int(np.prod(shape)))
    return np.empty(shape, np.float32)


@dataclass
class ForecastCollector:
    """A batch callback that stores the forecasts of every evaluated model."""

    schema: Schema
    time_axis: TimeAxis
    _origins: list[np.ndarray] = field(default_factory=list)
    _forecasts: dict[str, list[np.ndarray]] = field(default_factory=dict)

    def __call__(self, origins: np.ndarray, batches: Mapping[str, ForecastBatch]) -> None:
        self._origins.append(origins)
        for name, batch in batches.items():
            self._forecasts.setdefault(name, []).append(batch.forecast.astype(np.float32))
        _check_size(sum(part.size for parts in self._forecasts.values() for part in parts))

    def to_dataset(self) -> xr.Dataset:
        """Return the stored forecasts over (model, init_time, lead_time, *space)."""
        values = np.stack([np.concatenate(parts) for parts in self._forecasts.values()])
        result = _build_dataset(
            self.schema, self.time_axis, np.concatenate(self._origins), values, model=list(self._forecasts)
        )
        for variable in self.schema.targets:
            if variable.is_circular:  # scoring unwrapped the angle to lie near the observation
                result[variable.name].values %= 360
        return result


def _check_size(value_count: int) -> None:
    if value_count > MAX_BACKTEST_VALUES:
        raise OptionError(
            f"The backtest has {value_count:,} values or more, and the limit is {MAX_BACKTEST_VALUES:,}.\n"
            "Keep fewer forecasts with `every`, or select a shorter `period`."
        )


def _build_dataset(
    schema: Schema, time_axis: TimeAxis, origins: np.ndarray, values: np.ndarray, **leading_coords: list[Any]
) -> xr.Dataset:
    """Build a Dataset from decoded `values` of shape (*leading_coords, origin, lead, layer, location)."""
    leads, has_dates = np.arange(1, values.shape[-3] + 1), time_axis.calendar.name != "number"
    times = time_axis.to_times((origins[:, None] + leads - 1).ravel()).reshape(len(origins), -1)

    def build_attrs(standard_name: str) -> dict[str, str]:
        return {"standard_name": standard_name} if has_dates else {}

    coords: dict[str, Any] = {
        **leading_coords,
        "init_time": ("init_time", time_axis.to_times(origins - 1), build_attrs("forecast_reference_time")),
        "lead_time": ("lead_time", *_build_lead_coordinate(time_axis, leads)),
        "time": (("init_time", "lead_time"), times, build_attrs("time")),
    }
    if get_clip_index(origins).any():
        coords["sample"] = "init_time", get_clip_index(origins), {"long_name": "position of the clip"}
    sizes = {name: len(labels) for name, labels in leading_coords.items()} | {
        "init_time": len(origins),
        "lead_time": len(leads),
    }
    return schema.to_dataset(values, sizes, coords)


def _build_lead_coordinate(time_axis: TimeAxis, leads: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
    """Return lead times and their attributes: durations, or step counts if steps vary in length, as months do."""
    if time_axis.calendar.name == "number":
        return leads * time_axis.step, {}
    if time_axis.anchor:
        return leads, {"long_name": f"steps of {time_axis.step_label} ahead", "units": "1"}
    return (leads * time_axis.step).astype("timedelta64[us]"), {"standard_name": "forecast_period"}
