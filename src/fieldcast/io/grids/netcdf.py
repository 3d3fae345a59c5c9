"""Open many NetCDF files efficiently.

xarray takes milliseconds to open a file, and as long again to compare and concatenate it. Of the files that share a
layout, only the first is opened with xarray. The others contribute their times and a digest of everything that must be
identical.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cftime
import numpy as np
import xarray as xr
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK
from xarray.conventions import decode_cf_variable

from fieldcast.core.time_axis import Calendar
from fieldcast.io.coordinates import is_crs
from fieldcast.io.grids import era5, lazy
from fieldcast.io.grids.axes import find_time_coord, get_bounds_name
from fieldcast.io.grids.cf import mask_unwritten, open_cf
from fieldcast.io.grids.formats import LabeledDataset, wrap_read_errors
from fieldcast.io.grids.frames import format_source_label
from fieldcast.io.grids.hdf5 import open_hdf5
from fieldcast.io.grids.lazy import open_handle
from fieldcast.io.options import GridOptions
from fieldcast.io.overwrite import MODEL_ATTRIBUTE

_MAX_INDIVIDUAL_FILES = 8
_PACKING_KEYS = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


@dataclass(frozen=True)
class _FileMetadata:
    """The dates and packing attributes of one file in a series."""

    path: Path
    dates: dict[str, np.ndarray]
    packing: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class _FileLayout:
    """The first of the files that share their variables, and the role of each variable."""

    template: xr.Dataset
    time_name: str
    dim: str | None
    date_names: list[str]
    field_names: list[str]
    static_names: list[str]

    @classmethod
    def from_template(cls, template: xr.Dataset) -> "_FileLayout | None":
        """Return the layout, or None unless the file is small and has numeric fields over CF time on a fixed grid."""
        time = find_time_coord(template)
        variables = {str(name): variable for name, variable in template.variables.items()}
        dates = [name for name, variable in variables.items() if " since " in variable.encoding.get("units", "")]
        if time not in dates or "featureType" in template.attrs or template.nbytes > lazy.BLOCK_BYTES:
            return None
        dims = variables[str(time)].dims
        varying = [
            name for name, variable in variables.items() if name not in dates and set(dims) <= set(variable.dims)
        ]
        fields = [name for name in varying if name in template.data_vars and variables[name].ndim]
        is_numeric = all(variables[name].dtype.kind in "iuf" for name in fields)
        is_time_leading = all(variables[name].dims[: len(dims)] == dims for name in (*fields, *dates))
        has_moving_coords = dims and any(variables[name].ndim > 1 for name in varying if name not in fields)
        if not (fields and is_numeric and is_time_leading) or has_moving_coords:
            return None
        static_names = [name for name in variables if name not in (*dates, *(varying if dims else fields))]
        return cls(template, str(time), str(dims[0]) if dims else None, dates, fields, static_names)

    def read_metadata(self, path: Path, file: Any, attrs: dict[str, dict[str, Any]]) -> tuple[bytes, _FileMetadata]:
        """Return a digest of the static variables and field shapes of `file`, and its metadata."""
        digest = hashlib.sha256()
        for name in self.static_names:
            values = np.asarray(file[name][...])
            digest.update(repr(values.tolist()).encode() if values.dtype.kind == "O" else values.tobytes())
            digest.update(repr(attrs[name] if is_crs(attrs[name]) else _get_packing(attrs[name])).encode())
        first_axis = 1 if self.dim else 0
        digest.update(repr([size for name in self.field_names for size in file[name].shape[first_axis:]]).encode())
        dates = {}
        for name in self.date_names:
            date_attrs = attrs[name]
            if name == get_bounds_name(self.template.variables[self.time_name]):
                date_attrs = attrs[self.time_name] | date_attrs
            numbers = file[name][...] * date_attrs.get("scale_factor", 1) + date_attrs.get("add_offset", 0)
            numbers = numbers if self.dim else np.asarray(numbers)[None]
            dates[name] = cftime.num2date(numbers, date_attrs["units"], date_attrs.get("calendar", "standard"))
        return digest.digest(), _FileMetadata(
            path, dates, {name: _get_packing(attrs[name]) for name in self.field_names}
        )


def open_netcdfs(paths: list[Path], options: GridOptions) -> Iterator[LabeledDataset]:
    """Yield one dataset for each series of files with the same layout, and the datasets of every other file."""
    layouts: dict[Any, _FileLayout | None] = {}
    series: dict[tuple[Any, bytes], list[_FileMetadata]] = defaultdict(list)
    individual_paths, hdf5_paths = [], []
    for path in paths:
        with wrap_read_errors(path):
            _check_not_truncated(path)
            try:
                file = open_handle(path)
            except (OSError, RuntimeError, AttributeError):
                if path.suffix.lower() not in (".h5", ".hdf5", ".hdf", ".he5", ".mat"):
                    raise
                hdf5_paths.append(path)
                continue
            with file:
                if file.disk_format == "HDF5" and not _is_netcdf(path, file):
                    hdf5_paths.append(path)
                    continue
                is_stackable = len(paths) > _MAX_INDIVIDUAL_FILES and not file.groups
                scan = _scan_file(path, file, layouts) if is_stackable else None
            if scan:
                series[scan[0]].append(scan[1])
            else:
                individual_paths.append(path)
    for (key, _), files in series.items():
        layout = layouts[key]
        disjoint_files = _select_disjoint_files(files, layout.time_name) if layout else []
        if layout and disjoint_files:
            yield _stack_files(layout, disjoint_files)
        stacked_paths = {metadata.path for metadata in disjoint_files}
        individual_paths += [metadata.path for metadata in files if metadata.path not in stacked_paths]
    for path in individual_paths:
        yield from open_cf(path, "netcdf4")
    if hdf5_paths:
        yield from open_hdf5(hdf5_paths, options)


def _is_netcdf(path: Path, group: Any) -> bool:
    """Return whether `group` has real dimensions (netCDF4 invents them for plain HDF5), and check array sizes."""
    for variable in group.variables.values():
        lazy.check_size(path, variable.shape, variable.dtype if variable.dtype is not str else object)
    child_results = [_is_netcdf(path, child) for child in group.groups.values()]
    return any(child_results) or any(not name.startswith("phony_dim") for name in group.dimensions)


def _scan_file(
    path: Path, file: Any, layouts: dict[Any, _FileLayout | None]
) -> tuple[tuple[Any, bytes], _FileMetadata] | None:
    """Return the series key and metadata of `file`, or None if it must be opened individually."""
    file.set_auto_maskandscale(False)
    attrs = {name: variable.__dict__ for name, variable in file.variables.items()}
    key = (
        MODEL_ATTRIBUTE in file.ncattrs(),
        *(
            (
                name,
                variable.dimensions,
                str(variable.dtype),
                _get_units_key(attrs[name]),
                *sorted(_get_packing(attrs[name])),
            )
            for name, variable in sorted(file.variables.items())
        ),
    )
    if key not in layouts:
        layouts[key] = _FileLayout.from_template(open_cf(path, "netcdf4")[0][1])
    if not (layout := layouts[key]):
        return None
    try:
        digest, metadata = layout.read_metadata(path, file, attrs)
    except (ValueError, OverflowError, KeyError):  # xarray will decode these times or report the error
        return None
    return (key, digest), metadata


def _get_units_key(attrs: dict[str, Any]) -> str:
    """Return the units without the reference date, which can differ between files."""
    units = str(attrs.get("units"))
    return f"since {attrs.get('calendar')}" if " since " in units else units


def _get_packing(attrs: dict[str, Any]) -> dict[str, Any]:
    return {key: attrs[key] for key in _PACKING_KEYS if key in attrs}


def _select_disjoint_files(files: list[_FileMetadata], time_key: str) -> list[_FileMetadata]:
    """Return the files that share no time step. The rest are opened individually, so that conflicts name them."""
    date_counts = Counter(date for metadata in files for date in metadata.dates[time_key])
    return [metadata for metadata in files if {date_counts[date] for date in metadata.dates[time_key]} == {1}]


def _stack_files(layout: _FileLayout, files: list[_FileMetadata]) -> LabeledDataset:
    """Stack `files` lazily along time, with the metadata and static variables of the first."""
    source = format_source_label([metadata.path for metadata in files])
    template, dim = era5.annotate_mars_class(open_cf(files[0].path, "netcdf4")[0][1]), layout.dim or "time"
    lengths = [len(metadata.dates[layout.time_name]) for metadata in files]
    variables = {name: template.variables[name] for name in layout.static_names}
    calendar = Calendar.from_times(np.atleast_1d(template[layout.time_name].values))
    for name in (*layout.date_names, *layout.field_names):
        first = template.variables[name]
        frame = first.isel({dim: 0}) if layout.dim else first
        encoding = {key: first.encoding[key] for key in ("bounds", "grid_mapping") if key in first.encoding}
        if name in layout.date_names:
            dates = np.concatenate([metadata.dates[name] for metadata in files])
            values = calendar.to_times(calendar.to_instants(dates.ravel())).reshape(dates.shape)
        else:
            loaders = [
                partial(_read_variable, metadata.path.absolute(), name, metadata.packing[name]) for metadata in files
            ]
            values = lazy.stack_files(loaders, lengths, frame.shape, first.dtype)
            if "scale_factor" in first.encoding:
                encoding["scale_factor"] = max(metadata.packing[name]["scale_factor"] for metadata in files)
        variables[name] = xr.Variable((dim, *frame.dims), values, first.attrs, encoding)
    coords = [name for name in template.coords if name in variables]
    return source, xr.Dataset(variables, attrs=template.attrs).set_coords(coords)


def _read_variable(path: Path, name: str, packing: dict[str, Any]) -> np.ndarray:
    with wrap_read_errors(path):
        with NETCDF4_PYTHON_LOCK, open_handle(path) as file:
            file.set_auto_maskandscale(False)
            raw = xr.Variable(file[name].dimensions, file[name][...], packing)
        return mask_unwritten(decode_cf_variable(name, raw, decode_times=False, decode_timedelta=False)).values


def _check_not_truncated(path: Path) -> None:
    """Raise EOFError for a truncated classic file, whose missing part netCDF4 would read as zeros."""
    import netCDF4
    from scipy.io import netcdf_file

    with path.open("rb") as raw:
        start = raw.read(4)
    if not start.startswith(b"CDF"):
        return
    try:
        if start[3] < 5:
            netcdf_file(path, mmap=True).close()
            return
        # SciPy does not support version 5. In-memory reading fails on tiny files, so it is used only here.
        with netCDF4.Dataset(path, memory=np.memmap(path, mode="r")) as file:
            for variable in file.variables.values():
                variable[(slice(-1, None),) * variable.ndim]
    except (ValueError, IndexError, RuntimeError) as error:
        raise EOFError("it is shorter than its header declares") from error
