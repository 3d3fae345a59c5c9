"""Terminal output that describes forecasts and imputed records."""

from collections.abc import Iterator
from typing import Any

import xarray as xr

from fieldcast.core.text import format_number
from fieldcast.core.time_axis import format_time


def describe_forecast(forecast: xr.Dataset) -> str:
    """Return the variable names and time range of `forecast`."""
    return f"{', '.join(map(str, forecast.data_vars))} for {format_time_range(forecast['time'])}"


def format_time_range(times: xr.DataArray) -> str:
    """Return the first and last of `times`, or the only one."""
    first, last = map(format_time, times.values[[0, -1]])
    return first if first == last else f"{first} to {last}"


def describe_imputation_skill(skill: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yield a sentence for each target in `skill`, which compares the model with temporal interpolation."""
    for name, statistics in skill.items():
        yield (
            f"On {statistics['values_checked']:,} masked values of {name}, the RMSE is "
            f"{format_number(statistics['fill_rmse'])}, and that of interpolation in time is "
            f"{format_number(statistics['interpolation_rmse'])}."
        )
