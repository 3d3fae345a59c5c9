"""Open individual NetCDF files and Zarr stores."""

from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.io.grids.arrays import FileArrays, open_arrays
from fieldcast.io.grids.formats import LabeledDataset, suppress_reader_warnings, wrap_read_errors
from fieldcast.io.grids.lazy import FileBackedArray, check_size, open_groups
from fieldcast.io.options import GridOptions

_MIN_CHUNK_BYTES = 2**22
_MAX_CHUNK_BYTES = 2**26
_MIN_CHUNK_COUNT = 16
_MAX_CHUNK_COUNT = 2**12
"""Slicing a Dask array costs about a microsecond per chunk."""


def open_cf(path: Path, engine: str) -> list[LabeledDataset]:
    """Return one labeled dataset for each group that has variables."""
    with wrap_read_errors(path), suppress_reader_warnings():
        opener = open_groups if engine == "netcdf4" else partial(xr.open_groups, engine=engine)
        groups = _decode_groups(partial(opener, path), chunks="auto")
        if chunks := _choose_chunks(groups):
            groups = _decode_groups(partial(opener, path), chunks=chunks)
        for group in groups.values() if engine == "netcdf4" else ():
            for field in group.data_vars.values():
                mask_unwritten(field.variable)
        parts = [
            (f"{path}{name.rstrip('/')}", _inherit_coords(name, groups))
            for name, group in groups.items()
            if group.data_vars
        ]
    return parts or [(str(path), groups["/"])]


def _choose_chunks(groups: dict[str, xr.Dataset]) -> dict[Any, Any]:
    """Return Dask chunks spanning a few file chunks along the first dimension (usually time), or {} for small data.

    Dask's default chunks are 128 MiB, and after slicing or arithmetic, reading one step loads an entire chunk.
    """
    fields = [field for group in groups.values() for field in group.data_vars.values() if field.ndim > 1]
    largest = max(fields, key=lambda field: field.nbytes, default=None)
    if largest is None or largest.nbytes <= _MIN_CHUNK_COUNT * _MIN_CHUNK_BYTES:
        return {}
    leading_dim = largest.dims[0]
    target_bytes = min(max(_MIN_CHUNK_BYTES, largest.nbytes // _MAX_CHUNK_COUNT), _MAX_CHUNK_BYTES)
    file_chunk_length = largest.encoding.get("preferred_chunks", {}).get(leading_dim, 1)
    chunk_length = file_chunk_length * max(1, target_bytes * len(largest) // (largest.nbytes * file_chunk_length))
    return {dim: "auto" for group in groups.values() for dim in group.dims} | {leading_dim: chunk_length}


def mask_unwritten(variable: xr.Variable) -> xr.Variable:
    """Mask, in place, the unwritten cells of a packed variable that declares no fill value.

    They contain NetCDF's default fill value, which xarray unpacks to a plausible measurement.
    """
    from netCDF4 import default_fillvals

    packing = variable.encoding
    stored_dtype = np.dtype(packing.get("dtype", float))
    if (
        "scale_factor" in packing
        and stored_dtype.kind == "i"
        and stored_dtype.itemsize > 1
        and packing.get("_FillValue") is None
    ):
        stored_fill_value = float(default_fillvals[stored_dtype.str[1:]])
        fill_value = stored_fill_value * float(packing["scale_factor"]) + float(packing.get("add_offset", 0))
        variable.data = variable.where(abs(variable - fill_value) > abs(packing["scale_factor"]) / 2).data
    return variable


def _decode_groups(opener: Callable[..., dict[str, xr.Dataset]], **open_options: Any) -> dict[str, xr.Dataset]:
    """Call `opener`, retrying without time decoding or without chunks if either fails."""
    try:
        return opener(decode_coords="all", decode_timedelta=False, **open_options)
    except ValueError as error:
        if "decode time" not in str(error) or "decode_times" in open_options:
            raise
        return _decode_groups(opener, **open_options, decode_times=False)  # `normalize_dataset` decodes "months since"
    except NotImplementedError:  # dask cannot size the chunks of text that is stored as characters
        if open_options["chunks"] is None:
            raise
        groups = _decode_groups(opener, **open_options | {"chunks": None})
        for variable in (group_variable for group in groups.values() for group_variable in group.variables.values()):
            if variable.ndim and variable.dtype.kind != "O" and not isinstance(variable, xr.IndexVariable):
                variable.data = variable.chunk("auto").data
        return groups


def _inherit_coords(name: str, groups: dict[str, xr.Dataset]) -> xr.Dataset:
    """Return the group `name` with its parents' coordinates, loaded because grid comparisons need them."""
    group = groups[name]
    for parent in PurePosixPath(name).parents:
        inherited = groups[str(parent)].coords.variables.items()
        compatible = {key: coord for key, coord in inherited if coord.sizes.items() <= group.sizes.items()}
        group = group.assign_coords({key: coord for key, coord in compatible.items() if key not in group.variables})
    for coordinate in group.coords.variables.values():
        if coordinate.chunks and coordinate.ndim <= 2:
            coordinate.load(scheduler="synchronous")
    return group


def open_zarrs(paths: list[Path], options: GridOptions) -> list[LabeledDataset]:
    """Open Zarr stores, with or without dimension names."""
    import zarr

    parts: list[LabeledDataset] = []
    unlabeled_stores: dict[Path, FileArrays] = {}
    for path in paths:
        with wrap_read_errors(path), suppress_reader_warnings():
            root: Any = zarr.open(path.absolute(), mode="r")
            nodes = dict(root.members(max_depth=None)) if isinstance(root, zarr.Group) else {"": root}
            arrays = {name: node for name, node in nodes.items() if isinstance(node, zarr.Array)}
            for array in arrays.values():
                check_size(path, array.shape, array.dtype)
            if "" in arrays and (dims := _get_zarr_dims(root)):
                values = _wrap_zarr_array(root).to_dask(root.chunks)
                attrs = {key: value for key, value in root.attrs.items() if key != "_ARRAY_DIMENSIONS"}
                part = xr.Dataset({options.variable_name or path.stem: (dims, values, attrs)})
                parts.append((str(path), xr.decode_cf(part)))
            elif any(map(_get_zarr_dims, arrays.values())):
                parts += open_cf(path, "zarr")
            else:
                unlabeled_stores[path] = {
                    name.replace("/", "_"): _wrap_zarr_array(array) for name, array in arrays.items()
                }
    return [*parts, *open_arrays(unlabeled_stores, options)]


def _get_zarr_dims(array: Any) -> Any:
    return array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None)


def _wrap_zarr_array(array: Any) -> FileBackedArray:
    return FileBackedArray(array.shape, np.dtype(array.dtype), array.__getitem__, dict(array.attrs))
