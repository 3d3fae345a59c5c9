"""Open grid files and in-memory arrays as normalized datasets."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import xarray as xr

from fieldcast.core.errors import DataError, FieldcastError, FileError, format_list
from fieldcast.io import sources
from fieldcast.io.combine import drop_overlap
from fieldcast.io.grids import arrays, dates, filename_parsing, formats
from fieldcast.io.grids.arrays import open_arrays, resolve_axis_names
from fieldcast.io.grids.axes import normalize_dataset
from fieldcast.io.grids.cf import open_zarrs
from fieldcast.io.grids.formats import LabeledDataset
from fieldcast.io.grids.grib import open_gribs
from fieldcast.io.grids.images import open_geotiffs, open_images, open_videos
from fieldcast.io.grids.netcdf import open_netcdfs
from fieldcast.io.options import GridOptions

_READERS: dict[str, Callable[[list[Path], GridOptions], Iterable[LabeledDataset]]] = {
    "netcdf": open_netcdfs,
    "zarr": open_zarrs,
    "grib": open_gribs,
    "tiff": open_geotiffs,
    "image": open_images,
    "video": open_videos,
}


def open_grids(items: list[object], options: GridOptions) -> list[LabeledDataset]:
    """Return a (source label, normalized dataset) pair for each part of `items`."""
    parts = list(_open_files([item for item in items if isinstance(item, Path)], options))
    parts += [_wrap_in_memory(item, options) for item in items if not isinstance(item, Path)]
    parts = [(label, normalize_dataset(part)) for label, part in parts]
    if not any("time" in part.dims for _, part in parts):
        parts = _infer_time_axis(parts, options)
    parts = dates.assign_dates(parts, options)
    return drop_overlap(parts, options.overlap) if options.overlap else parts


def _wrap_in_memory(source: object, options: GridOptions) -> LabeledDataset:
    default_name = options.variable_name or "value"
    if isinstance(source, xr.Dataset):
        return "the Dataset", source
    if isinstance(source, xr.DataArray):
        return "the DataArray", source.to_dataset(name=default_name if source.name is None else str(source.name))
    if isinstance(source, np.ndarray):
        dims = resolve_axis_names("this one" if options.axes is None else "the array", source.shape, options)
        return "the array", xr.DataArray(source, dims=dims).to_dataset(name=default_name)
    raise DataError(f"Cannot read a {type(source).__name__}.\nGive a path, a glob, a Dataset or a DataArray.")


def _open_files(paths: list[Path], options: GridOptions) -> Iterator[LabeledDataset]:
    paths_by_format = defaultdict(list)
    for path in paths:
        file_format = formats.detect_format(path)
        if not formats.is_readable(file_format):
            raise formats.make_unsupported_format_error(path, file_format)
        paths_by_format["npz" if file_format == "zip" and arrays.is_npz(path) else file_format].append(path)
    if not paths:
        return
    if archives := paths_by_format.pop("zip", None):
        yield from _open_archives(archives, options)
    contents = {path: arrays.open_npy(path) for path in paths_by_format.pop("npy", ())}
    contents |= {path: arrays.open_npz(path) for path in paths_by_format.pop("npz", ())}
    if contents:
        yield from open_arrays(contents, options)
    for file_format, format_paths in paths_by_format.items():
        yield from _READERS[file_format](format_paths, options)


def _open_archives(paths: list[Path], options: GridOptions) -> Iterator[LabeledDataset]:
    for path in paths:
        store = formats.extract_archive(path)
        members = sources.find_data_files(store.path)
        skipped = [member for member in members if not _is_grid(member)]
        skipped_names = format_list((member.relative_to(store.path) for member in skipped), 5)
        if len(skipped) == len(members):
            raise FileError(f"{path} has no grid files (found: {skipped_names}).\nUnpack it, and read its contents.")
        if skipped:
            logging.getLogger("fieldcast").warning("Skipped %s in %s; unpack it to read them.", skipped_names, path)
        try:
            parts = list(_open_files([member for member in members if member not in skipped], options))
        except FieldcastError as error:
            raise type(error)(str(error).replace(str(store.path), str(path))) from error
        yield from ((label.replace(str(store.path), str(path)), store.bind_dataset(part)) for label, part in parts)


def _is_grid(member: Path) -> bool:
    """Return whether `member` is a grid file. Nested archives are excluded, so that extraction limits hold."""
    file_format = formats.detect_format(member)
    if file_format == "zip":
        return arrays.is_npz(member)
    return formats.is_readable(file_format) or member.suffix in formats.SUFFIXES


def _infer_time_axis(parts: list[LabeledDataset], options: GridOptions) -> list[LabeledDataset]:
    """Add a time axis to parts that have none, from their file names or from the `start` and `step` options."""
    variables = [name for _, part in parts for name in part.data_vars]
    if len(variables) == len(set(variables)):
        if not (options.start or options.step):
            return parts
        return [(label, _use_leading_dim_as_time(part)) for label, part in parts]
    parts = sorted(parts, key=lambda part: filename_parsing.get_natural_sort_key(Path(part[0])))
    times: list[object] = [
        parsed.time
        for parsed in filename_parsing.parse_file_dates([Path(label) for label, _ in parts], options.date_pattern)
    ]
    if any(time is None for time in times):
        if not (options.start or options.step):
            return parts
        variable_sets = [tuple(part.data_vars) for _, part in parts]
        counters = {variable_set: iter(range(len(parts))) for variable_set in variable_sets}
        times = [next(counters[variable_set]) for variable_set in variable_sets]
    return [
        (label, normalize_dataset(part.assign_coords(time=((), time, {"axis": "T"}))))
        for (label, part), time in zip(parts, times, strict=True)
    ]


def _use_leading_dim_as_time(part: xr.Dataset) -> xr.Dataset:
    """Rename the first dimension of the highest-rank variable to `time`, if it has a non-spatial dimension."""
    dims = [
        dim for dim in max((field.dims for field in part.data_vars.values()), key=len, default=()) if dim != "sample"
    ]
    spatial_dim_count = 1 if "station" in dims else 2
    return normalize_dataset(part.rename({dims[0]: "time"})) if len(dims) > spatial_dim_count else part
