"""Checks on the content of a file that an output would replace.

xarray does not always record where data came from, as with `open_mfdataset` or one variable of a Zarr store. These
checks protect such inputs, whose paths `fieldcast.io.paths` cannot know.
"""

import warnings
from collections.abc import Collection, Hashable
from pathlib import Path

import xarray as xr

from fieldcast.core.errors import DataError, FileError, format_list
from fieldcast.io.grids.formats import detect_format, is_zarr
from fieldcast.runtime.atomic_write import PathLike, expand_user_path

MODEL_ATTRIBUTE = "fieldcast_model"
"""The global attribute that names a forecast's model, and so marks the file as a forecast."""

_REMEDY = "Choose another output path, or delete it first."


def make_mixed_forecast_error(forecast: object) -> DataError:
    """Return the error for a forecast saved among its input data, where it would be read as observations."""
    return DataError(f"{forecast} is a forecast, among observations of the same kind.\nMove it elsewhere.")


def validate_no_observations(path: PathLike, variable_names: Collection[Hashable]) -> None:
    """Raise FileError if `path` is a NetCDF file or Zarr store with observations of any of `variable_names`."""
    observed_names = _list_observed_variables(expand_user_path(path))
    if shared_names := [name for name in variable_names if name in observed_names]:
        raise FileError(
            f"Cannot write {path}: it holds {format_list(shared_names)} and is not a fieldcast forecast.\n{_REMEDY}"
        )


def validate_no_data_file(path: PathLike) -> None:
    """Raise FileError if `path` is a file in one of the binary data formats, which a model file must not replace."""
    target = expand_user_path(path)
    if target.is_file() and detect_format(target) not in ("other", "empty"):
        raise FileError(f"Cannot write {path}: it is a data file, not a model file.\n{_REMEDY}")


def _list_observed_variables(path: Path) -> set[Hashable]:
    """Return the variables of every group in `path` that is not a forecast; none if `path` cannot be opened."""
    if is_zarr(path):
        engine = "zarr"
    elif path.is_file() and detect_format(path) == "netcdf":
        engine = "netcdf4"
    else:
        return set()
    try:
        with warnings.catch_warnings(action="ignore"):
            groups = xr.open_groups(path, engine=engine, decode_cf=False)
    except (OSError, ValueError, KeyError):  # a damaged file may be replaced
        return set()
    names: set[Hashable] = set()
    for group in groups.values():
        with group:
            if MODEL_ATTRIBUTE not in group.attrs:
                names.update(group.data_vars)
    return names
