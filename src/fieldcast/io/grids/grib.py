"""Read GRIB files as time series over valid time."""

import uuid
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.core.errors import DataError
from fieldcast.io.grids import crs, era5
from fieldcast.io.grids.formats import LabeledDataset, suppress_reader_warnings, wrap_read_errors
from fieldcast.io.grids.lazy import TemporaryStore
from fieldcast.io.options import GridOptions

_FIELD_KEYS = ("paramId", "typeOfLevel", "level", "stepType", "number", "validityDate", "validityTime")
_STEPS_PER_CHUNK = 32
"""Messages are decoded individually, so larger chunks save nothing, and a forecast reads only the last."""


def open_gribs(paths: list[Path], options: GridOptions) -> Iterator[LabeledDataset]:
    """Yield the datasets of each file. A file has several if its variables differ in their dimensions."""
    for path in paths:
        with wrap_read_errors(path), suppress_reader_warnings():
            parts = [_assign_projection(part) for part in _open_time_series(path, options)]
        yield from ((str(path), part) for part in parts)


def open_grib_runs(path: Path) -> list[LabeledDataset]:
    """Open forecast runs over initialization time (`time`) and lead time (`step`)."""
    with wrap_read_errors(path), suppress_reader_warnings():
        return [(str(path), _assign_projection(part)) for part in _open_datasets(path)]


def _open_time_series(path: Path, options: GridOptions) -> list[xr.Dataset]:
    datasets = _open_datasets(path)
    valid_times = [part["valid_time"].values for part in datasets if part["valid_time"].ndim > 1]
    if not valid_times:
        return datasets
    if any(len(np.unique(times)) < times.size for times in valid_times):
        byte_ranges, overlap = _select_messages(path, options.overlap)
        if overlap and not options.overlap:
            raise DataError(
                f"{path} holds forecast runs that overlap in time: several give a field for {overlap}.\n"
                "Keep the newest run at each time with overlap='last', or the oldest with 'first'."
            )
        if overlap:
            store = TemporaryStore()
            with path.open("rb") as source, (store.path / path.name).open("wb") as copy:
                for offset, length in byte_ranges:
                    source.seek(offset)
                    copy.write(source.read(length))
            return [
                store.bind_dataset(part) for part in _open_datasets(store.path / path.name, time_dims=["valid_time"])
            ]
    # A (time, step) layout is padded with NaN where no message exists; a single `valid_time` axis is not.
    return _open_datasets(path, time_dims=["valid_time"])


def _open_datasets(path: Path, **keys: object) -> list[xr.Dataset]:
    import cfgrib

    # Without an index file, cfgrib rescans every message for each variable. Its default index is a pickle
    # next to the data. It rejects an index that is older than the data.
    with (
        TemporaryDirectory() as index_directory,
        xr.set_options(use_new_combine_kwarg_defaults=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", FutureWarning)  # cfgrib's own use of xarray.merge
        is_index_newer = path.stat().st_mtime < Path(index_directory).stat().st_mtime
        index_path = str(Path(index_directory, "{hash}")) if is_index_newer else ""
        backend_options = {"indexpath": index_path, "errors": "raise", "read_keys": [era5.CLASS_KEY], **keys}
        parts = cfgrib.open_datasets(
            str(path.absolute()), backend_kwargs=backend_options, cache=False, decode_timedelta=True
        )
    return [_chunk_dataset(part) for part in parts]


def _chunk_dataset(part: xr.Dataset) -> xr.Dataset:
    time_dim = next((dim for dim in ("valid_time", "time", "step") if dim in part.dims), None)
    return part.chunk(
        {dim: _STEPS_PER_CHUNK if dim == time_dim else "auto" for dim in part.dims}, token=uuid.uuid4().hex
    )


def _iter_messages(path: Path) -> Iterator[Any]:
    import cfgrib

    return (message for _, message in cfgrib.FileStream(str(path), errors="raise").items())


def _select_messages(path: Path, keep: str | None) -> tuple[list[tuple[int, int]], str | None]:
    """Return the (offset, length) of each field's first or last run, and one overlapping time, if any."""
    selected: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    overlap = None
    for message in _iter_messages(path):
        field = tuple(message.get(key) for key in _FIELD_KEYS)
        entry = (message["dataDate"], message["dataTime"], int(message["offset"]), message["totalLength"])
        if field in selected:
            overlap = overlap or f"{message['validityDate']} {message['validityTime']:04}"
        selected[field] = (min if keep == "first" else max)(entry, selected.get(field, entry))
    return sorted(entry[2:] for entry in selected.values()), overlap


def _assign_projection(part: xr.Dataset) -> xr.Dataset:
    """Assign the CRS, x and y of a projected grid, if ecCodes supports its projection."""
    if "latitude" not in part.coords or part["latitude"].dims != ("y", "x"):
        return part
    grid_type, projection = next(iter(part.data_vars.values())).attrs.get("GRIB_gridType"), None
    with suppress(KeyError, StopIteration):
        messages = _iter_messages(part.encoding["source"])
        projection = next(message for message in messages if message["gridType"] == grid_type)["projString"]
    if not projection or "longlat" in projection or "ob_tran" in projection:
        return part
    part = part.assign_coords(spatial_ref=crs.build_grid_mapping(projection))
    if not (projected := crs.project_points(projection, part["longitude"].values, part["latitude"].values)):
        return part
    x, y = projected
    if not (np.allclose(x, x[:1], atol=10) and np.allclose(y, y[:, :1], atol=10)):
        return part.drop_vars("spatial_ref")
    return part.assign_coords(
        x=("x", x[0], crs.build_axis_attrs("x", "m")), y=("y", y[:, 0], crs.build_axis_attrs("y", "m"))
    )
