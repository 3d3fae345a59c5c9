"""Open external forecasts and identify their initialization and lead time axes."""

import os
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.core.errors import DataError, FileError, format_list
from fieldcast.core.time_axis import DAY, HOUR, SECOND, Calendar
from fieldcast.io.grids import formats
from fieldcast.io.grids.cf import open_cf
from fieldcast.io.grids.dates import decode_times
from fieldcast.io.grids.grib import open_grib_runs
from fieldcast.io.grids.stations import normalize_stations
from fieldcast.io.read import Source, iter_source_items

_INIT_TIME_NAMES = ("init_time", "forecast_reference_time", "reference_time", "reftime", "initial_time", "init")
_LEAD_TIME_NAMES = ("lead_time", "forecast_period", "prediction_timedelta", "step", "leadtime", "lead")
_DURATIONS = {
    "d(ays?)?": DAY,
    "weeks?": 7 * DAY,
    "h(ours?|rs?)?": HOUR,
    "min(ute)?s?": 60 * SECOND,
    "s(ec(ond)?s?)?": SECOND,
    "milliseconds": 1e3,
    "microseconds": 1,
    "nanoseconds": 1e-3,
}


@dataclass(frozen=True, eq=False)
class ForecastFile:
    """Lazy forecasts over (sample, time, ...), where `sample` and `time` index the two arrays of instants."""

    label: str
    dataset: xr.Dataset
    calendar: Calendar
    init_instants: np.ndarray
    valid_instants: np.ndarray


def open_forecast_files(source: Source) -> list[ForecastFile]:
    files = [
        _build_forecast_file(label, part) for item in iter_source_items(source) for label, part in _iter_parts(item)
    ]
    if not files:
        raise DataError("The list of forecasts is empty.\nCheck the paths used to build it.")
    return files


def describe_source(source: Source) -> str:
    """Return a label for the forecast `source`, for use in messages."""
    if isinstance(source, list | tuple):
        return format_list(dict.fromkeys(map(describe_source, source)), 2)
    return str(source) if isinstance(source, str | os.PathLike) else f"the forecast {type(source).__name__}"


def _iter_parts(item: object) -> Iterator[formats.LabeledDataset]:
    if isinstance(item, xr.DataArray):
        item = item.to_dataset(name=item.name or "value")
    if isinstance(item, xr.Dataset):
        yield describe_source(item), item
    elif not isinstance(item, Path):
        raise DataError(f"Cannot read a forecast from a {type(item).__name__}.\nGive a path, a glob or a Dataset.")
    elif (file_format := formats.detect_format(item)) == "grib":
        yield from open_grib_runs(item)
    elif file_format in ("netcdf", "zarr"):
        yield from open_cf(item, "netcdf4" if file_format == "netcdf" else file_format)
    else:
        raise FileError(
            f"Cannot read {item} as a forecast: it is not NetCDF, Zarr or GRIB.\nConvert it to one of those."
        )


def _build_forecast_file(label: str, dataset: xr.Dataset) -> ForecastFile:
    init_name, lead_name, valid_name = _find_time_coords(label, dataset)
    calendar, init_instants = _decode_instants(label, init_name, dataset[init_name].variable)
    if valid_name is not None:
        valid_instants = _decode_instants(label, valid_name, dataset[valid_name].variable)[1]
    else:
        valid_instants = _add_lead_times(label, calendar, init_instants, dataset[lead_name])
    init_instants, valid_instants = (
        array.variable for array in xr.broadcast(xr.DataArray(init_instants), xr.DataArray(valid_instants))
    )
    if init_instants.ndim > 2 or "sample" in dataset.variables or "sample" in dataset.dims:
        raise DataError(
            f"{label} has a `sample` axis, or its times span more than two dimensions.\n"
            "Pass one series over initialization time and lead time."
        )
    time_coords = [name for name, array in dataset.coords.items() if not set(array.dims).isdisjoint(init_instants.dims)]
    dataset = dataset.drop_vars([*time_coords, init_name, lead_name, valid_name, "time"], errors="ignore")
    names = dict(zip(init_instants.dims, ("sample", "time"), strict=False))
    dataset = dataset.rename_dims({old: f"_{new}" for old, new in names.items() if old in dataset.dims})
    dataset = dataset.rename_dims({f"_{new}": new for new in names.values() if f"_{new}" in dataset.dims})
    fields = {
        name: field.expand_dims([dim for dim in ("sample", "time") if dim not in field.dims])
        for name, field in dataset.data_vars.items()
        if field.dtype.kind in "iuf" and set(names.values()) <= set(field.dims)
    }
    dataset = dataset.set_coords([name for name in dataset.data_vars if name not in fields]).assign(fields)
    shape = (*init_instants.shape, 1, 1)[:2]
    return ForecastFile(
        label,
        normalize_stations(dataset),
        calendar,
        init_instants.values.reshape(shape),
        valid_instants.values.reshape(shape),
    )


def _find_time_coords(label: str, dataset: xr.Dataset) -> tuple[Hashable, Hashable | None, Hashable | None]:
    """Return the names of the initialization, lead and valid time coordinates.

    If there is a lead time but no explicit initialization time, `time` is the initialization time.
    """

    def find_coord(names: tuple[str, ...], standard_name: str, excluded: Hashable = None) -> Hashable | None:
        variables = {name: variable for name, variable in dataset.variables.items() if name != excluded}
        declared = (
            name for name, variable in variables.items() if variable.attrs.get("standard_name") == standard_name
        )
        return next((name for alias in names for name in variables if str(name).lower() == alias), next(declared, None))

    init_name = find_coord(_INIT_TIME_NAMES, "forecast_reference_time")
    lead_name = find_coord(_LEAD_TIME_NAMES, "forecast_period")
    if init_name is None and lead_name is not None and "time" in dataset.variables:
        # A `time` that shares a dimension with the lead time is the valid time.
        shares_lead_dim = dataset["time"].ndim and set(dataset["time"].dims) & set(dataset[lead_name].dims)
        init_name = None if shares_lead_dim else "time"
    valid_name = find_coord(("valid_time", "time"), "time", init_name)
    if init_name is None or (lead_name is None and valid_name is None):
        raise DataError(
            f"{label} has no initialization time or no lead time: its coordinates are "
            f"{format_list(dataset.coords)}.\nGive it `init_time` and `lead_time`, or `time` and `step`."
        )
    return init_name, lead_name, valid_name


def _decode_instants(label: str, name: Hashable, time_coord: xr.Variable) -> tuple[Calendar, xr.Variable]:
    times = decode_times(name, xr.Variable("time", time_coord.values.ravel(), time_coord.attrs))
    if not times.size or pd.isna(times).any() or not (times.dtype.kind in "iufM" or hasattr(times[0], "calendar")):
        raise DataError(f"{name} in {label} is empty or has an invalid time.\nSet the time of every run, or drop it.")
    calendar = Calendar.from_times(times)
    return calendar, xr.Variable(time_coord.dims, calendar.to_instants(times).reshape(time_coord.shape))


def _add_lead_times(label: str, calendar: Calendar, init_instants: xr.Variable, lead: xr.DataArray) -> xr.Variable:
    """Return the valid instants: `init_instants` plus `lead`."""
    values, units = lead.values, str(lead.attrs.get("units", "")).strip().lower()
    if values.dtype.kind not in "iufm" or pd.isna(values).any():
        raise DataError(f"{lead.name} in {label} has an invalid duration.\nSet every lead time, or drop it.")
    if values.dtype.kind == "m":
        values, units = values / np.timedelta64(1, "us"), "microseconds"
    if calendar.name == "number":
        return init_instants + xr.Variable(lead.dims, values)
    if re.fullmatch("months?", units) and not (values % 1).any():
        months = init_instants.copy(data=calendar.to_months(init_instants.values.ravel()).reshape(init_instants.shape))
        months = months + xr.Variable(lead.dims, values.astype(np.int64))
        return months.copy(data=calendar.get_month_anchors(months.values.ravel(), "start").reshape(months.shape))
    if (size := next((size for text, size in _DURATIONS.items() if re.fullmatch(text, units)), None)) is None:
        raise DataError(
            f"{lead.name} in {label} has the units {units!r}, which are not a known duration.\n"
            'Set its `units` attribute, such as "hours" or "days".'
        )
    return init_instants + xr.Variable(lead.dims, np.round(values.astype(float) * size).astype(np.int64))
