"""A summary of a dataset's time axis, grid and variables."""

from typing import Any

import numpy as np
import xarray as xr

from fieldcast.core import limits
from fieldcast.core.errors import DataError
from fieldcast.core.sampling import sample_stratified
from fieldcast.core.time_axis import format_time, infer_time_axis, to_time_indices
from fieldcast.data.variables import read_masked_values
from fieldcast.io.coordinates import find_horizontal_coords, get_spatial_dims, is_crs


def summarize_dataset(dataset: xr.Dataset) -> dict[str, Any]:
    """Describe `dataset` in plain values, and suggest options for `forecast`."""
    summaries = {str(name): _describe_variable(field) for name, field in dataset.data_vars.items() if field.ndim}
    series = [name for name, summary in summaries.items() if "time" in summary["dims"] and "min" in summary]
    main_field = dataset[max(series, key=lambda name: _rank_variable(dataset[name]))] if series else None
    time = _describe_time_axis(dataset["time"].values)
    suggestion = None
    if main_field is not None and time["steps"] >= 3:
        suggestion = _suggest_options(main_field, time, len(summaries) > 1)
    return {
        "time": time,
        "grid": "none" if main_field is None else _describe_grid(main_field),
        "dimensions": {str(dim): _describe_dimension(dataset, str(dim)) for dim in dataset.dims if dim != "time"},
        "variables": summaries,
        "next": suggestion,
    }


def _rank_variable(field: xr.DataArray) -> tuple[int, bool, bool]:
    """Return a sort key that is highest for the most likely target."""
    return len(get_spatial_dims(field)), bool(find_horizontal_coords(field.coords, True)), "units" in field.attrs


def _describe_grid(field: xr.DataArray) -> str:
    dims = get_spatial_dims(field)
    if len(dims) < 2:
        return f"{field.sizes[dims[0]]} stations" if dims else "a single series"
    mapping: dict[str, Any] = next((coord.attrs for coord in field.coords.values() if is_crs(coord.attrs)), {})
    geographic_dims = find_horizontal_coords(field.coords, True)
    if geographic_dims and set(geographic_dims) == set(dims):
        kind = "latitude-longitude"
    elif mapping:
        kind = str(mapping.get("grid_mapping_name", "projected")).replace("_", " ")
    else:
        kind = "curvilinear" if geographic_dims else "no coordinate reference system"
    return f"{field.sizes[dims[0]]} x {field.sizes[dims[1]]}, {kind}"


def _suggest_options(field: xr.DataArray, time: dict[str, Any], is_ambiguous: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"target": str(field.name)} if is_ambiguous else {}
    if "problem" in time:
        options["resample"] = "1D"
    return options


def _describe_time_axis(times: np.ndarray) -> dict[str, Any]:
    summary: dict[str, Any] = {"steps": len(times), "first": format_time(times[0]), "last": format_time(times[-1])}
    try:
        time_axis = infer_time_axis(times)
    except DataError as error:
        return summary | {"problem": str(error).splitlines()[0]}
    gaps = np.diff(to_time_indices(time_axis, times)) - 1
    gap_summary = {"holes": int(np.count_nonzero(gaps)), "missing_steps": int(gaps.sum())}
    return summary | {"step": time_axis.step_label, "calendar": time_axis.calendar.cf_name} | gap_summary


def _describe_dimension(dataset: xr.Dataset, dim: str) -> dict[str, Any]:
    summary: dict[str, Any] = {"size": dataset.sizes[dim]}
    if dim in dataset.coords and dataset[dim].notnull().any():
        summary |= {"first": _format_label(dataset[dim].values[0]), "last": _format_label(dataset[dim].values[-1])}
    return summary


def _format_label(value: object) -> str:
    return np.format_float_positional(value, 5, trim="-") if isinstance(value, np.floating) else str(value)


def _describe_variable(field: xr.DataArray) -> dict[str, Any]:
    summary: dict[str, Any] = {name: str(field.attrs.get(name, "")) for name in ("long_name", "units")}
    summary["dims"] = list(map(str, field.dims))
    if field.dtype.kind not in "biuf" or not field.size:
        return summary
    rows = sample_stratified(np.arange(len(field)), max(1, len(field) * (limits.MEMORY_VALUES // 4) // field.size))
    is_sampled = len(rows) < len(field)
    values = read_masked_values(field.name, field.variable[rows] if is_sampled else field.variable)
    if field.dims[0] == "time" and len(
        observed_rows := np.flatnonzero(~np.isnan(values).reshape(len(values), -1).all(axis=1))
    ):
        values = values[observed_rows[0] : observed_rows[-1] + 1]  # another variable may span a longer period
    valid_values = values[~np.isnan(values)]
    extremes = {"min": float(valid_values.min()), "max": float(valid_values.max())} if valid_values.size else {}
    return summary | {"missing": 1 - valid_values.size / values.size, **extremes, "sampled": is_sampled}
