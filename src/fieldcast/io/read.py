"""Read any supported source into one lazy Dataset."""

import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.core.arguments import (
    Box,
    NameOrNames,
    Period,
    Selection,
    StationTable,
    collect_options,
    suggest_parameters,
)
from fieldcast.core.errors import DataError, format_list, make_unknown_name_error
from fieldcast.core.options import FORMAT_OPTIONS, READ_OPTIONS
from fieldcast.io.combine import concatenate_parts, merge_fields
from fieldcast.io.grids.open import open_grids
from fieldcast.io.options import ReadOptions
from fieldcast.io.overwrite import MODEL_ATTRIBUTE, make_mixed_forecast_error
from fieldcast.io.paths import attach_input_paths
from fieldcast.io.resampling import deaccumulate_field, resample_field
from fieldcast.io.selection import LabeledDatasets, crop_to_box, select_labels, select_period
from fieldcast.io.sources import expand_path
from fieldcast.io.tables.open import is_table, open_tables
from fieldcast.runtime.atomic_write import PathLike

type SingleSource = PathLike | xr.Dataset | xr.DataArray | pd.DataFrame | np.ndarray
type Source = SingleSource | Sequence[SingleSource]


@suggest_parameters
def read(
    source: Source,
    *,
    variables: NameOrNames | None = None,
    select: Selection | None = None,
    box: Box | None = None,
    period: Period | None = None,
    resample: str | None = None,
    amounts: NameOrNames | None = None,
    states: NameOrNames | None = None,
    deaccumulate: NameOrNames | None = None,
    stations: StationTable | None = None,
    dayfirst: bool | None = None,
    axes: NameOrNames | None = None,
    start: str | date | None = None,
    step: str | timedelta | None = None,
    date_pattern: str | None = None,
    variable_name: str | None = None,
    overlap: Literal["first", "last"] | None = None,
    restarts: Mapping[str, Sequence[float]] | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    time_column: str | None = None,
    station_column: str | None = None,
    columns_are: Literal["stations", "variables"] | None = None,
    ignore_columns: NameOrNames | None = None,
    missing: str | float | Sequence[str | float] | None = None,
    sheet: str | None = None,
) -> xr.Dataset:
    """Open gridded or station data as one Dataset in time order, lazily where the format allows.

    The options apply in this order: `select`, `variables`, `deaccumulate`, `resample`, `box` and `period`.

    Parameters
    ----------
    source
        A file, Zarr store, glob or directory; a Dataset, DataArray, DataFrame or array; or a list of these.
    variables
        The variables to read. Default: all.
    select
        The levels, members or stations to keep, by dimension. For example, `{"level": 850}`.
    box
        The area to keep: west, south, east and north.
    period
        The first and last time to keep. Pass a pair, or a string such as "2020-01/2022-06".
    resample
        A longer step, such as 6h, 1D or 1MS. Amounts are summed and states averaged.
    amounts
        Variables to sum when resampling, regardless of their attributes.
    states
        Variables to average when resampling, regardless of their attributes.
    deaccumulate
        Running totals to convert to amounts per step.
    stations
        A table of the stations and their coordinates.
    dayfirst
        Whether 01/02/2024 is 1 February, and not 2 January.
    axes
        The axis names of an unlabeled array.
    start
        The time of the first step, for data without dates.
    step
        The time step, such as 5min, 1D or 1MS, for data without dates.
    date_pattern
        The date format in file names, such as %d-%m-%Y.
    variable_name
        The name of unnamed arrays or images, which then form one series.
    overlap
        Which copy of a step to keep where grid files or GRIB runs overlap: first or last.
    restarts
        For each running total, the hours at which it restarts. Default: detected.
    decimal
        The decimal mark, if a table is ambiguous.
    encoding
        The encoding of a text table, such as cp1252.
    time_column
        The column that holds the times.
    station_column
        The column that names each row's station.
    columns_are
        What the value columns of a table without a station column are: stations or variables.
    ignore_columns
        Columns to ignore.
    missing
        Additional markers of a missing value in a table, such as -999 or M.
    sheet
        The sheet of a workbook to read.

    Returns
    -------
    xarray.Dataset
        The variables, over `time` and their spatial dimensions.

    Raises
    ------
    FileError
        If a file cannot be read.
    DataError
        If the data has no time axis, or its parts cannot be combined.
    OptionError
        If an option is unknown or invalid.

    Examples
    --------
    >>> data = fc.read("era5.nc", variables="t2m", period="2021/2022", resample="1D")
    """
    options = collect_options(locals(), READ_OPTIONS, FORMAT_OPTIONS)
    return read_dataset(source, ReadOptions.parse(options))


def read_dataset(source: Source, read_options: ReadOptions) -> xr.Dataset:
    """Open `source` as one Dataset in time order, and apply the selections and conversions of `read_options`."""
    parts = _open_parts(source, read_options)
    parts = select_labels(parts, read_options.select)
    if read_options.variables:
        parts = [(label, part.drop_vars(set(part.data_vars) - set(read_options.variables))) for label, part in parts]
    fields = [
        _apply_time_options(field, read_options) if "time" in field.dims else field
        for field in concatenate_parts(parts)
    ]
    if read_options.variables:
        fields.sort(key=lambda field: read_options.variables.index(str(field.name)))
    dataset = merge_fields(fields, parts[0][1].attrs, bool(read_options.variables))
    if "time" not in dataset.dims:
        raise DataError(
            f"No variable has a time axis (variables: {format_list(dataset.data_vars)}; "
            f"dimensions: {format_list(dataset.dims)}).\nName its dimension `time`, or date the steps "
            "with `start` and `step`."
        )
    if read_options.box:
        dataset = crop_to_box(dataset, read_options.box, read_options.variables[:1] or list(dataset.data_vars))
    if read_options.period:
        dataset = select_period(dataset, read_options.period)
    return attach_input_paths(dataset, source, read_options.stations)


def _open_parts(source: Source, options: ReadOptions) -> LabeledDatasets:
    items = list(iter_source_items(source))
    if not items:
        raise DataError("The list of data is empty.\nCheck the paths used to build it.")
    tables = [item for item in items if is_table(item)]
    grids = [item for item in items if not is_table(item)]
    parts = (open_grids(grids, options) if grids else []) + (open_tables(tables, options) if tables else [])
    _reject_mixed_forecasts(parts)
    # Multiple wide tables are named after their files, but a single one is called `value`. Accept its stem too.
    for index, (label, part) in enumerate(parts):
        stem = Path(label).stem
        if "value" in part and stem in options.variables and stem not in part:
            parts[index] = label, part.rename(value=stem)
    names = dict.fromkeys(name for _, part in parts for name in part.data_vars)
    for name in options.variables + options.deaccumulate + options.amounts + options.states:
        if not any(name in part.variables for _, part in parts):
            raise make_unknown_name_error("variable", name, names)
    return parts


def iter_source_items(source: Source) -> Iterator[Any]:
    """Flatten `source`, expanding paths, globs and directories to files."""
    if isinstance(source, str | os.PathLike):
        yield from expand_path(source)
    elif isinstance(source, list | tuple):
        for item in source:
            yield from iter_source_items(item)
    else:
        yield source


def _reject_mixed_forecasts(parts: LabeledDatasets) -> None:
    """Raise DataError if a saved forecast and observations share a variable."""
    observed = {name for _, part in parts if MODEL_ATTRIBUTE not in part.attrs for name in part.data_vars}
    for label, part in parts:
        if MODEL_ATTRIBUTE in part.attrs and not observed.isdisjoint(part.data_vars):
            raise make_mixed_forecast_error(label)


def _apply_time_options(field: xr.DataArray, options: ReadOptions) -> xr.DataArray:
    """De-accumulate and resample `field` as `options` request."""
    name = str(field.name)
    if name in options.deaccumulate or name in options.restarts:
        field = deaccumulate_field(field, options.restarts.get(name))
    if options.resample and field.sizes["time"] > 1:
        method = None
        if name in options.amounts:
            method = "sum"
        elif name in options.states:
            method = "mean"
        field = resample_field(field, options.resample, method)
    return field
