"""Forecasts from many past origins, indexed by `init_time` and `lead_time`."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, timedelta
from typing import Any

import xarray as xr
from pydantic import PositiveInt

from fieldcast.api.cluster import Scheduler, connect_cluster
from fieldcast.api.model import Model, check_fitted
from fieldcast.core.arguments import (
    UNSET,
    Box,
    NameOrNames,
    Period,
    Selection,
    StationTable,
    Unset,
    collect_options,
    suggest_parameters,
)
from fieldcast.core.config import Settings
from fieldcast.core.options import MODEL_INPUT_OPTIONS
from fieldcast.inference.backtest import compute_backtest
from fieldcast.inference.request import PredictOptions
from fieldcast.io.paths import SuffixRule, attach_input_paths
from fieldcast.io.read import Source
from fieldcast.io.write import check_output, write
from fieldcast.model_selection.scoring import drop_empty_steps, find_unseen_origins
from fieldcast.runtime.atomic_write import PathLike
from fieldcast.runtime.memory import limit_blas_threads
from fieldcast.training.input_paths import collect_input_paths

BACKTEST_OUTPUT_RULE = SuffixRule((".nc", ".zarr", ".nc4"), "a backtest has two time axes")


class _StrideConfig(Settings):
    """The stride between forecast origins."""

    every: PositiveInt


@limit_blas_threads()
@suggest_parameters
def backtest(
    model: Model,
    data: Source,
    *,
    every: int = 1,
    quantiles: Sequence[float] | float | None = None,
    output: PathLike | None = None,
    scheduler: Scheduler = None,
    baseline: Source | None = None,
    variables: NameOrNames | None = None,
    select: Selection | Unset | None = UNSET,
    box: Box | Unset | None = UNSET,
    period: Period | None = None,
    resample: str | Unset | None = UNSET,
    amounts: NameOrNames | Unset | None = UNSET,
    states: NameOrNames | Unset | None = UNSET,
    deaccumulate: NameOrNames | Unset | None = UNSET,
    stations: StationTable | None = None,
    dayfirst: bool | Unset | None = UNSET,
    axes: NameOrNames | Unset | None = UNSET,
    start: str | date | None = None,
    step: str | timedelta | None = None,
    **format_options: Any,
) -> xr.Dataset:
    """Return the forecasts that `evaluate` scores, one from each step after the training period.

    Parameters
    ----------
    model
        A fitted model, from `fit` or `load`.
    data
        Data that includes steps after the training period: anything that `read` accepts.
    every
        Keep every n-th forecast, starting with the first.
    quantiles
        Levels between 0 and 1. They add `<name>_quantile`.
    output
        A NetCDF file or Zarr store to also write the result to.
    scheduler
        The address of a Dask scheduler to distribute the work on, or in Python a `Client`.
    baseline
        The runs of the external forecast that the model was fitted to correct.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`. The options given to `fit` apply by default, except `period`, `start`, `step` and `stations`.
        None cancels an option that was given to `fit`.
    **format_options
        The other options of `read`, such as `encoding` or `date_pattern`.

    Returns
    -------
    xarray.Dataset
        The forecasts over `init_time`, `lead_time` and the spatial dimensions, with their valid `time`. `init_time` is
        a forecast's last observed step. The result can be used as an external forecast.

    Raises
    ------
    OptionError
        If `model` is not a fitted model, or an option is unknown or invalid.
    DataError
        If the data does not match the model's, or has no forecast period after the training steps.
    FileError
        If a file cannot be read, or an output cannot be written or overlaps an input.
    ClusterError
        If `scheduler` cannot be reached.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
    >>> hindcasts = fc.backtest(model, "era5.nc", every=24)
    """
    read_options = collect_options(locals(), MODEL_INPUT_OPTIONS) | format_options
    check_fitted(model, "backtest")
    stride = _StrideConfig.parse({"every": every}).every
    request = PredictOptions.parse({"horizon": model.horizon, "quantiles": quantiles})
    if output is not None:
        check_output(output, sources=collect_input_paths([data, model], read_options), rule=BACKTEST_OUTPUT_RULE)
    schema, prediction_request = model.schema, replace(request.prediction_request, horizon=0)
    with connect_cluster(scheduler) as executor:
        record = drop_empty_steps(model.read(data, **read_options).relabeled_record, executor)
        request.check_feasible(schema, next(record.iter_clips()))
        origins = find_unseen_origins(model, record)[::stride]
        result = compute_backtest(model, prediction_request, stride, record, origins, executor)
    result = attach_input_paths(result, model, collect_input_paths(data, read_options))
    if output is not None:
        write(result, output)
    return result
