"""ERA5 and ERA5-Land conventions: product detection, accumulation periods and experiment versions."""

import logging
from collections.abc import Hashable

import numpy as np
import xarray as xr

from fieldcast.core.time_axis import DAY, HOUR, Calendar

CLASS_KEY = "marsClass"
"""The GRIB key that names one of ECMWF's archives."""

_CLASS_ATTRIBUTE = f"GRIB_{CLASS_KEY}"
_SPACING_ATTRIBUTE = "GRIB_iDirectionIncrementInDegrees"
_ERA5_CLASS = "ea"
_LAND_CLASS = "l5"


def annotate_mars_class(dataset: xr.Dataset) -> xr.Dataset:
    """Add GRIB's MARS class to the accumulated variables of a NetCDF download. Only ERA5-Land has a 0.1 degree grid.

    Third-party daily sums keep the GRIB attributes but use other timestamps. They lack a per-step `expver`, and are
    returned unchanged.
    """
    if "expver" not in dataset.variables or not dataset.variables["expver"].ndim:
        return dataset
    dataset = dataset.copy()
    for attrs in (variable.attrs for variable in dataset.variables.values()):
        if attrs.get("GRIB_stepType") == "accum" and _SPACING_ATTRIBUTE in attrs:
            attrs.setdefault(
                _CLASS_ATTRIBUTE, _LAND_CLASS if np.isclose(attrs[_SPACING_ATTRIBUTE], 0.1) else _ERA5_CLASS
            )
    return dataset


def is_land(field: xr.DataArray) -> bool:
    return field.attrs.get(_CLASS_ATTRIBUTE) == _LAND_CLASS


def get_accumulation_length(field: xr.DataArray) -> int | None:
    """Return the longest accumulation period of an ERA5 or ERA5-Land field, or None for other fields.

    ERA5 accumulates over one hour, its half-degree ensemble over three, and ERA5-Land since the previous midnight.
    """
    is_era5 = field.attrs.get(_CLASS_ATTRIBUTE) in (_ERA5_CLASS, _LAND_CLASS)
    if not is_era5 or field.attrs.get("GRIB_stepType") != "accum":
        return None
    if is_land(field):
        return int(((_get_times_of_day(field) - 1) % DAY).max()) + 1
    return 3 * HOUR if field.attrs.get(_SPACING_ATTRIBUTE) == 0.5 else HOUR


def is_previous_day_total(field: xr.DataArray) -> bool:
    """Return whether `field` is an ERA5-Land accumulation sampled only at 00:00."""
    return get_accumulation_length(field) == DAY and not _get_times_of_day(field).any()


def _get_times_of_day(field: xr.DataArray) -> np.ndarray:
    times = field["time"].values
    return Calendar.from_times(times).to_instants(times) % DAY


def merge_versions(dataset: xr.Dataset) -> xr.Dataset:
    """Merge final and preliminary ERA5, which older Copernicus files store as complementary `expver` slices."""
    if "expver" not in dataset.dims:
        return dataset
    dataset = dataset.sortby("expver") if "expver" in dataset.coords else dataset
    fields = {}
    for name, field in dataset.data_vars.items():
        if "expver" in field.dims:
            versions = [field.variable.isel(expver=index) for index in range(field.sizes["expver"])]
            fields[name] = xr.apply_ufunc(
                _select_first_valid,
                *versions,
                kwargs={"name": name},
                dask="parallelized",
                output_dtypes=[field.dtype],
                keep_attrs=True,
            )
            fields[name].encoding = {key: field.encoding[key] for key in ("scale_factor",) if key in field.encoding}
    return dataset.drop_dims("expver").assign(fields)


def _select_first_valid(values: np.ndarray, *fallbacks: np.ndarray, name: Hashable) -> np.ndarray:
    for fallback in fallbacks:
        if (np.abs(values - fallback) > 0).any():
            logging.getLogger("fieldcast").warning("%s differs between its expver versions; the lowest is used.", name)
        values = np.where(np.isnan(values), fallback, values)
    return values
