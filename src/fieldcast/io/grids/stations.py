"""Station data in CF's timeSeries layouts."""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.core.errors import DataError, format_list
from fieldcast.core.time_axis import format_time
from fieldcast.io.coordinates import LATITUDE_ATTRS, LONGITUDE_ATTRS
from fieldcast.io.grids.dates import is_date
from fieldcast.io.grids.lazy import check_size

_STATION_DIM_PATTERN = re.compile(r"(n_?|num_)?(station|stn|site|location|gauge)s?(_?(id|name|index))?", re.IGNORECASE)
_POSITIONS = {
    "lat": (r"(station_)?lat(itude)?", LATITUDE_ATTRS),
    "lon": (r"(station_)?lon(g|gitude)?", LONGITUDE_ATTRS),
}


def normalize_stations(dataset: xr.Dataset) -> xr.Dataset:
    """Return station data with a `station` dimension, string labels, `lat` and `lon`, and other data unchanged."""
    feature_type = str(dataset.attrs.get("featureType", "")).lower()
    if feature_type in ("point", "profile", "trajectory", "trajectoryprofile"):
        raise DataError(
            f"The data's featureType is {feature_type}, not timeSeries.\nGrid it, or arrange it by station."
        )
    identifier = _find_by_attribute(dataset, "cf_role", "timeseries_id")
    positions = {
        name: variable_name for name in _POSITIONS if (variable_name := _find_position(dataset, name)) is not None
    }
    if identifier is None and len(positions) < 2:
        positions = {}
    candidate_dims = [dataset.variables[name].dims for name in ([identifier] if identifier else positions.values())]
    is_declared = identifier or feature_type.startswith("timeseries")
    named_dims = [(dim,) for dim in dataset.dims if _STATION_DIM_PATTERN.fullmatch(str(dim))]
    if (
        len(set(candidate_dims)) == 1
        and len(candidate_dims[0]) <= 1
        and (is_declared or _has_names(dataset, candidate_dims[0]))
    ):
        dims = candidate_dims[0]
    elif named_dims:
        dims = named_dims[0]
    else:
        return dataset
    dataset = dataset.rename(
        {old: new for new, old in positions.items() if new not in dataset.variables and dataset[old].dims == dims}
    )
    if not dims:
        if "station" in dataset.coords and identifier is None:  # a single station selected from many
            return dataset
        dataset, dims = _add_station_dim(dataset, identifier), ("station",)
    return _expand_ragged(_label_stations(dataset, dims[0], identifier))


def _has_names(dataset: xr.Dataset, dims: tuple[Hashable, ...]) -> bool:
    """Return whether `dims` has text labels and no dates, unlike unstructured grid cells and trajectories."""
    station_variables = [variable for variable in dataset.variables.values() if dims and variable.dims == dims]
    has_text = any(variable.dtype.kind in "SUOT" for variable in station_variables)
    return has_text and not any(map(is_date, station_variables))


def _find_by_attribute(dataset: xr.Dataset, attribute: str, value: str | None = None) -> Hashable | None:
    candidates = (name for name, variable in dataset.variables.items() if attribute in variable.attrs)
    return next((name for name in candidates if value in (None, dataset.variables[name].attrs[attribute])), None)


def _find_position(dataset: xr.Dataset, axis: str) -> Hashable | None:
    pattern, attrs = _POSITIONS[axis]
    named = (name for name in dataset.variables if re.fullmatch(pattern, str(name), re.IGNORECASE))
    declared = (_find_by_attribute(dataset, key, value) for key, value in attrs.items())
    return next(filter(None, (*named, *declared)), None)


def _add_station_dim(dataset: xr.Dataset, identifier: Hashable | None) -> xr.Dataset:
    """Add a `station` dimension to a single-station file, which stores scalars instead."""
    scalar_names = [name for name in dict.fromkeys((identifier, "lat", "lon")) if name in dataset.variables]
    fields = [name for name, field in dataset.data_vars.items() if field.ndim]
    expanded = {name: dataset.variables[name] for name in (*scalar_names, *fields)}
    expanded = {name: variable.set_dims((*variable.dims, "station")) for name, variable in expanded.items()}
    dataset = dataset.drop_vars(expanded).assign(expanded)
    if identifier is None and {"lat", "lon"} <= set(scalar_names):
        return dataset.assign_coords(station=[f"{dataset['lat'].values[0]:g},{dataset['lon'].values[0]:g}"])
    return dataset


def _label_stations(dataset: xr.Dataset, dim: Hashable, identifier: Hashable | None) -> xr.Dataset:
    station_variables = [name for name, variable in dataset.variables.items() if variable.dims == (dim,)]
    text_names = [name for name in station_variables if dataset.variables[name].dtype.kind in "SUOT"]
    id_names = [
        name
        for name in station_variables
        if re.fullmatch(r"(station|site|stn)(_?(id|name))?|id|name", str(name).lower())
    ]
    source = identifier or next((name for name in (dim, *id_names, *text_names) if name in station_variables), None)
    metadata_names = [
        name
        for name in station_variables
        if name in (*text_names, *id_names, "lat", "lon", "x", "y") and name != source
    ]
    if source == dim == "station" and dataset.variables[dim].dtype.kind in "UOT" and dataset.indexes[dim].is_unique:
        return dataset if set(metadata_names) <= set(dataset.coords) else dataset.set_coords(metadata_names)
    values = np.arange(dataset.sizes[dim]) if source is None else dataset.variables[source].values
    labels = pd.Index(
        [(value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip() for value in values]
    )
    if not labels.is_unique:
        raise DataError(
            f"Stations share the label {format_list(labels[labels.duplicated()], 3)}.\nMake the labels unique."
        )
    dataset = dataset.set_coords(metadata_names).drop_vars([source, dim, "station"], errors="ignore")
    dataset = dataset if dim == "station" else dataset.rename_dims({dim: "station"})
    return dataset.assign_coords(station=np.array(labels, str))


def _expand_ragged(dataset: xr.Dataset) -> xr.Dataset:
    """Expand ragged observations to a dense (time, station) array. This loads the values."""
    counts, index = _find_by_attribute(dataset, "sample_dimension"), _find_by_attribute(dataset, "instance_dimension")
    date_names = [name for name, variable in dataset.variables.items() if variable.ndim and is_date(variable)]
    name = _find_by_attribute(dataset, "standard_name", "time") or next(
        (date_name for date_name in date_names if date_name == "time"), None
    )
    if name is None or not (counts or index or dataset.variables[name].ndim == 2):
        return dataset
    time_coord, stations = dataset.variables[name], np.arange(dataset.sizes["station"])
    if (counts and index) or (time_coord.ndim == 2 and "station" not in time_coord.dims):
        raise DataError("The data has ragged profiles, not one series per station.\nSelect one level with xarray.")
    if counts:
        station_indices = np.repeat(stations, dataset.variables[counts].values.astype(int))
    else:
        station_index = (
            dataset.variables[index] if index else xr.Variable("station", stations).set_dims(dict(time_coord.sizes))
        )
        station_indices = station_index.values.ravel()
    values = time_coord.values.ravel()[: len(station_indices)]
    present = np.flatnonzero(~pd.isna(values) & ~pd.isna(station_indices))
    times, rows = np.unique(values[present], return_inverse=True)
    columns = station_indices[present].astype(int)
    check_size("The ragged station data", (len(times), len(stations)), float, 2**36)
    if len(duplicates := np.flatnonzero(pd.Index(rows * len(stations) + columns).duplicated())):
        station, time = dataset["station"].values[columns[duplicates[0]]], format_time(times[rows[duplicates[0]]])
        raise DataError(f"Station {station} has two observations for {time}.\nRemove one of them.")
    observation_dims = [dim for dim in time_coord.dims if dim != "station"]
    fields = {}
    for key, field in dataset.data_vars.items():
        if observation_dims[0] in field.dims and key not in (name, index):
            if set(field.dims) != set(time_coord.dims):
                raise DataError(f"{key} is ragged and over {format_list(field.dims)}.\nSelect one level with xarray.")
            dtype = np.result_type(field.dtype, np.float32) if field.dtype.kind in "biuf" else object
            dense = np.full((len(times), len(stations)), np.nan, dtype)
            dense[rows, columns] = field.variable.transpose(*time_coord.dims).values.ravel()[present]
            fields[key] = (("time", "station"), dense, field.attrs)
    static = dataset.drop_dims(observation_dims).drop_vars([counts], errors="ignore")
    return static.assign_coords(time=("time", times, time_coord.attrs)).assign(fields)
