"""Write a forecast as Zarr, with the same CF metadata as NetCDF."""

import re
from pathlib import Path

import xarray as xr

from fieldcast.io.writers import UnsupportedOutputError
from fieldcast.io.writers.metadata import prepare_cf_storage

# Each variable is a directory, next to the store's .zattrs, .zgroup and .zmetadata.
_VALID_NAME = re.compile(r"(?!\.|zarr\.json$)[^/\\\x00]+")
_MAX_NAME_BYTES = 255
_CHUNK_VALUES = 2**20


def check_forecast(forecast: xr.Dataset) -> None:
    for name in forecast.variables:
        if not _VALID_NAME.fullmatch(str(name)) or len(str(name).encode()) > _MAX_NAME_BYTES:
            raise UnsupportedOutputError(f"Zarr cannot store the name {name!r}")


def write_forecast(forecast: xr.Dataset, path: Path) -> None:
    """Write Zarr format 2.

    Format 3 has fewer readers, and no standard for fixed-width text or consolidated metadata.
    """
    encoding = {name: {"chunks": _choose_chunks(field.shape)} for name, field in forecast.data_vars.items()}
    prepare_cf_storage(forecast).to_zarr(path, mode="w-", zarr_format=2, consolidated=True, encoding=encoding)


def _choose_chunks(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a chunk shape that spans as many trailing dimensions as fit in `_CHUNK_VALUES`."""
    chunks, capacity = [], _CHUNK_VALUES
    for size in reversed(shape):
        chunks.append(max(1, min(size, capacity)))
        capacity //= chunks[-1]
    return tuple(reversed(chunks))
