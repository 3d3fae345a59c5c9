"""External forecasts, as candidates in a comparison and as baselines to correct."""

import os
import re

import numpy as np
import xarray as xr

from fieldcast.core.errors import DataError, OptionError
from fieldcast.core.external_forecast import ExternalForecast
from fieldcast.core.time_axis import to_time_indices
from fieldcast.data.external_alignment import open_external_forecast
from fieldcast.data.schema import Schema
from fieldcast.forecasters.external import ExternalForecaster
from fieldcast.forecasters.registry import MODELS, ModelSpec
from fieldcast.io.read import Source

CORRECTION_MODEL = "linear"
"""The model that corrects an external forecast, alone or as a network's baseline."""


def open_external_forecaster(source: Source, schema: Schema, horizon: int | None = None) -> ExternalForecaster:
    """Open `source` uncorrected, on the schema's grid and time axis. Without `horizon`, `fit` uses the task's."""
    external_forecast = open_external_forecast(source, schema)
    return ExternalForecaster(
        horizon=horizon or int(np.max(external_forecast.time_indices - external_forecast.issue_indices)),
        label=external_forecast.label,
        external_forecast=external_forecast,
    )


def is_external_forecast(value: object) -> bool:
    """Return whether `value` denotes the files or Dataset of a forecast rather than a model."""
    if isinstance(value, str):
        return value.lower() not in MODELS and bool(re.search(r"[./\\*?]", value) or os.path.exists(value))  # noqa: PTH110
    return isinstance(value, os.PathLike | xr.Dataset | xr.DataArray | list | tuple)


def check_can_correct(spec: ModelSpec) -> None:
    if not spec.can_correct_external:
        raise OptionError(
            f"{spec.name} cannot correct an external forecast.\n"
            f"Choose {CORRECTION_MODEL}, or a network other than the STARIMA hybrids, such as mlp or unet."
        )


def open_baseline_forecast(
    dataset: xr.Dataset, source: Source, schema: Schema, last_training_index: int | None = None
) -> ExternalForecast:
    """Open the external forecast `source`, which a model of `dataset` corrects.

    If the data extends past `last_training_index`, the forecast must too. This catches the common mistake of passing
    the training runs again.
    """
    if "sample" in dataset.dims:
        raise DataError("The data is a collection of clips, which no run can be matched to.\nRemove `baseline`.")
    external_forecast = open_external_forecast(source, schema)
    if (
        last_training_index is not None
        and external_forecast.time_indices[-1]
        <= last_training_index
        < to_time_indices(schema.time_axis, dataset["time"].values)[-1]
    ):
        raise DataError(
            f"{external_forecast.label} has no forecast of any step after "
            f"{schema.time_axis.format_index(last_training_index)}, the last training step. "
            f"{external_forecast.describe_extent(schema.time_axis)}\nGive newer runs as `baseline`."
        )
    return external_forecast
