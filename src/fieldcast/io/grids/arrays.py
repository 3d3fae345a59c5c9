"""Readers of arrays without dimension names: in memory, or in NumPy, HDF5 and Zarr files.

NumPy files are never unpickled, and uncompressed ones are memory-mapped.
"""

import logging
import math
import struct
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import xarray as xr
from numpy.lib import format as layout

from fieldcast.core.errors import DataError, FileError, OptionError, format_list
from fieldcast.io.grids import dates, filename_parsing
from fieldcast.io.grids.formats import LabeledDataset, wrap_read_errors
from fieldcast.io.grids.frames import Frame, assemble_frames, format_source_label
from fieldcast.io.grids.lazy import FileBackedArray, check_size
from fieldcast.io.options import GridOptions

type FileArrays = dict[str, FileBackedArray]
"""The arrays of a file, by name. A single unnamed array has the key ""."""

_DEFAULT_AXES = ("time", "y", "x")
_COORD_ALIASES = {
    "time": ("times", "t", "date", "dates", "datetime", "timestamp", "timestamps", "valid_time"),
    "y": ("lat", "lats", "latitude"),
    "x": ("lon", "lons", "longitude"),
}


_MAX_COMPRESSED_ARRAY_BYTES = 2**36


def resolve_axis_names(source: object, shape: tuple[int, ...], options: GridOptions) -> tuple[str, ...]:
    """Return the dimension names for an array of `shape`: `options.axes`, or (time, y, x)."""
    if options.axes is None and len(shape) != len(_DEFAULT_AXES):
        example = {1: "time", 2: "time,station", 4: "time,channel,y,x"}.get(len(shape), "sample,time,channel,y,x")
        raise DataError(
            f"The default axes are (time, y, x), but {source} has shape {shape}.\n"
            f"Name its axes with `axes`, such as {example}."
        )
    axes = options.axes or _DEFAULT_AXES
    if len(axes) != len(shape):
        raise OptionError(
            f"`axes` names {len(axes)} axes ({format_list(axes)}), but {source} has shape {shape}.\n"
            f"Name each axis once."
        )
    return axes


def open_arrays(files: dict[Path, FileArrays], options: GridOptions) -> Iterator[LabeledDataset]:
    """Yield datasets from `files`, each of which contains one time step or a sequence of steps."""
    paths = sorted(files, key=filename_parsing.get_natural_sort_key)
    parsed_names = filename_parsing.parse_file_dates(paths, options.date_pattern)
    series = filename_parsing.infer_variable_names(parsed_names)
    frames: list[Frame] = []
    groups: dict[tuple[Any, ...], dict[Path, xr.Dataset]] = defaultdict(dict)
    for path, (time, _), name in zip(paths, parsed_names, series, strict=True):
        default_name = options.variable_name or (name if len(set(series)) > 1 else "") or "value"
        arrays = {key or default_name: array for key, array in files[path].items()}
        numeric_shapes = [array.shape for array in arrays.values() if array.dtype.kind in "biuf" and array.ndim]
        if not numeric_shapes:
            raise DataError(f"{path} has no numeric array (found: {format_list(arrays)}).\nRemove it from the input.")
        rank = len(options.axes or _DEFAULT_AXES)
        shapes = [shape for shape in numeric_shapes if len(shape) == rank] or numeric_shapes
        shape = max(shapes, key=lambda shape: (len(shape), np.prod(shape)))
        frame_axes = tuple(axis for axis in options.axes or _DEFAULT_AXES if axis != "time")
        if len(shape) == len(frame_axes) and (time is not None or len(paths) > 1):
            frames += _iter_frames(path, arrays, dict(zip(frame_axes, shape, strict=True)), time)
            continue
        with wrap_read_errors(path):
            part = _build_dataset(path, arrays, dict(zip(resolve_axis_names(path, shape, options), shape, strict=True)))
        if time is not None and part.sizes.get("time") == 1 and "time" not in part.coords:
            part = part.assign_coords(time=[time])
        groups[tuple(part.data_vars) if "time" not in part.coords or "sample" in part.dims else (path,)][path] = part
    yield from assemble_frames(frames)
    yield from (_concatenate_files(group) for group in groups.values())


def _iter_frames(path: Path, arrays: FileArrays, sizes: dict[str, int], time: np.datetime64 | None) -> Iterator[Frame]:
    shape = tuple(sizes.values())
    fields = {name: array for name, array in arrays.items() if array.shape == shape and array.dtype.kind in "biuf"}
    _warn_unused_arrays(path, [name for name in arrays if name not in fields], sizes)
    for name, array in fields.items():
        yield Frame(path, name, time, partial(array.read, ...), shape, array.dtype, tuple(sizes), attrs=array.attrs)


def _build_dataset(path: Path, arrays: FileArrays, sizes: dict[str, int]) -> xr.Dataset:
    """Build a dataset from `arrays`.

    Arrays of the full shape become variables, those of the grid's shape become static fields, and 1-D arrays can become
    coordinates.
    """
    spatial_dims = [axis for axis in sizes if axis not in ("sample", "time", "channel")][-2:]
    layouts = {tuple(sizes[axis] for axis in dims): tuple(dims) for dims in (spatial_dims, sizes) if len(dims) > 1}
    layouts[tuple(sizes.values())] = tuple(sizes)
    chunks = tuple("auto" if axis not in spatial_dims else -1 for axis in sizes)
    fields: dict[str, xr.Variable] = {}
    coords: dict[str, xr.Variable] = {}
    for name, array in arrays.items():
        axis = _find_labeled_axis(name, sizes)
        if axis and array.shape == (sizes[axis],):
            labels = xr.Variable(axis, array[...], array.attrs)
            if axis != "time":
                coords[name] = labels
            elif (times := dates.decode_times(name, labels)).dtype.kind not in "SU":
                coords["time"] = xr.Variable("time", times)
        elif (dims := layouts.get(array.shape)) and array.dtype.kind in "biuf":
            values = array.to_dask(chunks if not array.requires_full_read and len(dims) == len(sizes) else -1)
            (coords if axis and len(dims) < len(sizes) else fields)[name] = xr.Variable(dims, values, array.attrs)
    used = {
        *fields,
        *coords,
        *(name for name in arrays if "time" in coords and _find_labeled_axis(name, sizes) == "time"),
    }
    _warn_unused_arrays(path, [name for name in arrays if name not in used], sizes)
    return xr.Dataset(fields, coords)


def _find_labeled_axis(name: str, sizes: dict[str, int]) -> str | None:
    """Return the axis for which an array called `name` is the coordinate, if any."""
    if name in sizes:
        return name
    for axis, aliases in _COORD_ALIASES.items():
        if name.lower() in (axis, *aliases):
            return next((candidate for candidate in (axis, *aliases, "station") if candidate in sizes), None)
    return None


def _concatenate_files(datasets: dict[Path, xr.Dataset]) -> LabeledDataset:
    """Concatenate files with the same variables along `sample`, or along a time axis without a coordinate."""
    (first, part), *others = datasets.items()
    concat_dim = "sample" if "sample" in part.dims else "time"
    for path, other in others:
        if concat_dim not in part.dims or {**other.sizes, concat_dim: 0} != {**part.sizes, concat_dim: 0}:
            raise DataError(
                f"{first} and {path} cannot be concatenated: {dict(part.sizes)} and {dict(other.sizes)}.\n"
                "Pass only files that belong to one series."
            )
    if others:
        with wrap_read_errors(format_source_label(list(datasets))):
            part = xr.concat(
                list(datasets.values()), concat_dim, "minimal", coords="minimal", compat="equals", join="exact"
            )
    return format_source_label(list(datasets)), part


def _warn_unused_arrays(path: Path, unused: list[str], sizes: dict[str, int]) -> None:
    if unused:
        logging.getLogger("fieldcast").warning(
            "Skipped %s in %s: neither numeric arrays over %s nor their coordinates.",
            format_list(unused, 8),
            path,
            sizes,
        )


def is_npz(path: Path) -> bool:
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    return bool(members) and path.suffix.lower() != ".zip" and all(name.endswith(".npy") for name in members)


def open_npy(path: Path) -> FileArrays:
    with wrap_read_errors(path), path.open("rb") as file:
        return {"": _map_array(path, file, 0, path.stat().st_size)}


def open_npz(path: Path) -> FileArrays:
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        arrays = {
            member.filename.removesuffix(".npy"): _open_npz_member(path, archive, member) for member in archive.filelist
        }
    return {"": arrays["arr_0"]} if list(arrays) == ["arr_0"] else arrays


def _open_npz_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> FileBackedArray:
    with archive.open(member) as file:
        if member.compress_type != zipfile.ZIP_STORED:
            shape, _, dtype = _read_npy_header(path, file, member.file_size)
            check_size(path, shape, dtype, _MAX_COMPRESSED_ARRAY_BYTES)
            return FileBackedArray(
                shape, dtype, partial(_read_compressed, path.absolute(), member.filename), {}, requires_full_read=True
            )
        # A member's bytes follow a 30-byte header, which ends in the lengths of two more fields.
        lengths = struct.unpack("<HH", np.fromfile(path, "u1", 4, offset=member.header_offset + 26).tobytes())
        return _map_array(path, file, member.header_offset + 30 + sum(lengths), member.file_size)


def _read_npy_header(path: Path, file: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, Fortran order and dtype, rejecting pickled, oversized and truncated arrays."""
    read_header = layout.read_array_header_1_0 if layout.read_magic(file) == (1, 0) else layout.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise FileError(
            f"{path} holds pickled Python objects, and loading those can run code.\n"
            "Save arrays of numbers, dates or strings instead."
        )
    check_size(path, shape, dtype)
    if file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise EOFError("it is shorter than its header declares")
    return shape, fortran_order, dtype


def _map_array(path: Path, file: IO[bytes], start: int, size: int) -> FileBackedArray:
    shape, fortran_order, dtype = _read_npy_header(path, file, size)
    return FileBackedArray(
        shape, dtype, partial(_read_mapped, path.absolute(), start + file.tell(), shape, dtype, fortran_order), {}
    )


def _read_mapped(
    path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype, fortran_order: bool, key: Any
) -> np.ndarray:
    return np.array(np.memmap(path, dtype, "r", offset, shape, "F" if fortran_order else "C")[key])


def _read_compressed(path: Path, member: str, key: Any) -> np.ndarray:
    with wrap_read_errors(path), np.load(path, allow_pickle=False) as archive:
        return archive[member][key]
