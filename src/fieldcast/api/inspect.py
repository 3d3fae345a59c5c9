"""Inspection of data before fitting."""

from datetime import date, timedelta
from typing import Any

from fieldcast.core.arguments import (
    Box,
    NameOrNames,
    Period,
    Selection,
    StationTable,
    collect_options,
    suggest_parameters,
)
from fieldcast.core.options import READ_OPTIONS
from fieldcast.data.summary import summarize_dataset
from fieldcast.io.read import Source, read


@suggest_parameters
def inspect(
    data: Source,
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
    **format_options: Any,
) -> dict[str, Any]:
    """Describe the time axis, grid and variables of `data`, and suggest a forecast.

    Parameters
    ----------
    data
        Files, or data in memory: anything that `read` accepts.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`.
    **format_options
        The other options of `read`, such as `encoding` or `date_pattern`.

    Returns
    -------
    dict
        Plain values under `time`, `grid`, `dimensions` and `variables`, and under `next` suitable options for
        `forecast`. A variable's `missing` fraction is counted between its first and last value. For a large variable,
        `missing`, `min` and `max` come from a sample of the steps, and `sampled` is true.

    Raises
    ------
    FileError
        If a file cannot be read.
    DataError
        If the data has no time axis.
    OptionError
        If an option is unknown or invalid.

    Examples
    --------
    >>> summary = fc.inspect("era5.nc")
    >>> options = summary["next"]
    """
    read_options = collect_options(locals(), READ_OPTIONS) | format_options
    return summarize_dataset(read(data, **read_options))
