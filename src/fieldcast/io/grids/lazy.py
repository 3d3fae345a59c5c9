"""Lazy file-backed arrays that keep no file open between reads."""

import math
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr
from xarray.backends import CachingFileManager, NetCDF4DataStore
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

from fieldcast.core.errors import FileError

BLOCK_BYTES = 2**25
MAX_ARRAY_BYTES = 2**46
MAX_AXIS_LENGTH = 10**8
_MAX_FILES_PER_BLOCK = 32


def open_handle(path: Path, mode: Literal["r"] = "r") -> Any:
    """Open a NetCDF handle that shares no HDF5 state with other handles.

    HDF5 shares state between the handles to one file. If the file has variable-length strings, as Copernicus downloads
    and most station files do, closing one handle can crash the process at the next open
    (github.com/HDFGroup/hdf5/issues/5359). A memory map shares no state.

    `mode` exists because a CachingFileManager without a mode passes an invalid one after unpickling.
    """
    import netCDF4

    memory_map = np.memmap(path, mode="r")
    is_classic = memory_map[:3].tobytes() == b"CDF"
    return netCDF4.Dataset(path, mode, memory=None if is_classic else memory_map)


def open_groups(path: Path, **open_options: Any) -> dict[str, xr.Dataset]:
    """Open groups as `xarray.open_groups` does. Only files with strings stay mapped, as a map holds no file lock."""
    with open_handle(path) as file:
        groups = list(_iter_groups(file))
        names = [group.path for group in groups]
        has_strings = any(variable.dtype is str for group in groups for variable in group.variables.values())
    if not has_strings:
        return xr.open_groups(path, engine="netcdf4", **open_options)
    manager = CachingFileManager(open_handle, path.absolute(), mode="r", lock=NETCDF4_PYTHON_LOCK)
    return {name: xr.open_dataset(NetCDF4DataStore(manager, group=name, mode="r"), **open_options) for name in names}


def _iter_groups(group: Any) -> Iterator[Any]:
    yield group
    for child in group.groups.values():
        yield from _iter_groups(child)


def check_size(source: object, shape: Sequence[int], dtype: Any, max_bytes: int = MAX_ARRAY_BYTES) -> None:
    """Reject an oversized declared `shape`, whose index or task graph alone could exhaust memory."""
    if max(shape, default=0) > MAX_AXIS_LENGTH or math.prod(shape) * np.dtype(dtype).itemsize > max_bytes:
        raise FileError(
            f"{source} declares an array of shape {tuple(shape)}, which exceeds the limit of "
            f"{max_bytes >> 30:,} GiB or {MAX_AXIS_LENGTH:,} elements per axis.\nIf the file is valid, split it."
        )


@dataclass(frozen=True)
class FileBackedArray:
    """An array in a file. `read` takes a NumPy index."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Any], np.ndarray]
    attrs: dict[str, Any]
    requires_full_read: bool = False
    """Whether reading a slice costs as much as reading the entire array."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        return self.read(key)

    def to_dask(self, chunks: Any) -> Any:
        import dask.array

        return dask.array.from_array(self, chunks, name=False, fancy=False, meta=np.empty((0,) * self.ndim, self.dtype))


def build_block_array(
    loaders: Sequence[Callable[[], np.ndarray]], lengths: Sequence[int], shape: Sequence[int], dtype: Any
) -> Any:
    """Build a Dask array with one block per loader. Each loader returns an array of shape `(length, *shape)`."""
    import dask.array

    name = f"read-{uuid.uuid4().hex}"
    graph = {(name, index, *[0] * len(shape)): (loader,) for index, loader in enumerate(loaders)}
    return dask.array.Array(graph, name, (tuple(lengths), *((size,) for size in shape)), dtype=dtype)


def stack_files(
    loaders: Sequence[Callable[[], np.ndarray]], lengths: Sequence[int], shape: Sequence[int], dtype: Any
) -> Any:
    """Like `build_block_array`, but batch small files per task, since a task costs about as much as reading one."""
    bytes_per_file = max(lengths) * math.prod(shape) * np.dtype(dtype).itemsize
    files_per_task = max(1, min(_MAX_FILES_PER_BLOCK, BLOCK_BYTES // max(bytes_per_file, 1)))
    batches = [slice(first, first + files_per_task) for first in range(0, len(loaders), files_per_task)]
    tasks = [partial(_load_and_concatenate, loaders[batch], shape, dtype) for batch in batches]
    return build_block_array(tasks, [sum(lengths[batch]) for batch in batches], shape, dtype)


def _load_and_concatenate(loaders: Sequence[Callable[[], np.ndarray]], shape: Sequence[int], dtype: Any) -> np.ndarray:
    return np.concatenate([loader().reshape(-1, *shape) for loader in loaders]).astype(dtype, copy=False)


def unpack_values(raw: np.ndarray, fill_values: Sequence[float], scale: float, offset: float) -> np.ndarray:
    """Convert `raw` to floats, masking `fill_values` and applying `scale` and `offset`."""
    values = raw.astype(get_unpacked_dtype(raw.dtype))
    values[np.isin(raw, np.asarray(fill_values, raw.dtype if raw.dtype.kind == "f" else float))] = np.nan
    return values if (scale, offset) == (1, 0) else (values * np.float64(scale) + offset).astype(values.dtype)


def get_unpacked_dtype(dtype: Any) -> np.dtype:
    return np.result_type(dtype, np.float32)


class TemporaryStore:
    """A temporary directory that is removed when no lazy array references it, or at exit."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="fieldcast-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def bind_dataset(self, dataset: xr.Dataset) -> xr.Dataset:
        """Return `dataset` with a reference to this directory in the task graph of each lazy variable."""
        dataset = dataset.copy()
        for variable in dataset.variables.values():
            if variable.chunks:
                name = f"unpacked-{uuid.uuid4().hex}"
                variable.data = variable.data.map_blocks(self._forward_block, name=name, dtype=variable.dtype)
            else:
                variable.load()
        return dataset

    def _forward_block(self, block: np.ndarray) -> np.ndarray:
        return block
