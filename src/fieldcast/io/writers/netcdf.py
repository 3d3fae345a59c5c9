"""Write a forecast as CF NetCDF 4."""

import re
from pathlib import Path

import xarray as xr

from fieldcast.core.errors import summarize_exception
from fieldcast.io.writers import UnsupportedOutputError
from fieldcast.io.writers.metadata import prepare_cf_storage

_VALID_NAME = re.compile(r"[\w\x80-\U0010ffff][^/\x00-\x1f\x7f]*(?<! )")
_MAX_NAME_BYTES = 255


def check_forecast(forecast: xr.Dataset) -> None:
    attributes = [*forecast.attrs, *(key for variable in forecast.variables.values() for key in variable.attrs)]
    for name in (*forecast.variables, *forecast.dims, *attributes):
        if not _VALID_NAME.fullmatch(str(name)) or len(str(name).encode()) > _MAX_NAME_BYTES:
            raise UnsupportedOutputError(f"NetCDF cannot store the name {name!r}")


def write_forecast(forecast: xr.Dataset, path: Path) -> None:
    numeric = [name for name, field in forecast.data_vars.items() if field.dtype.kind in "iuf"]
    encoding = {name: {"zlib": True, "complevel": 1} for name in numeric}
    try:
        prepare_cf_storage(forecast).to_netcdf(path, engine="netcdf4", encoding=encoding)
    except RuntimeError as error:  # how netCDF4 reports a full disk
        raise OSError(f"{summarize_exception(error)}, which can mean a full disk") from error
