"""Stack fields that are stored one time step at a time."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.core.errors import DataError
from fieldcast.io.grids import lazy
from fieldcast.io.grids.crs import Georeference
from fieldcast.io.grids.filename_parsing import get_natural_sort_key, get_stem
from fieldcast.io.grids.formats import LabeledDataset


@dataclass(frozen=True)
class Frame:
    """A lazy reference to one variable at one time step."""

    path: Path
    name: str
    time: np.datetime64 | None
    load: Callable[[], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype
    dims: tuple[str, ...] = ("y", "x")
    georeference: Georeference | None = None
    attrs: dict[str, Any] = field(default_factory=dict)


def format_source_label(paths: Sequence[Path]) -> str:
    return str(paths[0]) if paths[0] == paths[-1] else f"{paths[0]} to {paths[-1].name}"


def assemble_frames(frames: Sequence[Frame]) -> Iterator[LabeledDataset]:
    """Yield each variable over its dates, or numbered in the given order. A single undated frame is a static field."""
    series = defaultdict(list)
    for frame in _prefix_with_directory(frames):
        series[frame.name].append(frame)
    for name, variable_frames in series.items():
        undated = [frame for frame in variable_frames if frame.time is None]
        if len(undated) == len(variable_frames):
            values = stack_frames(variable_frames)
            yield (
                format_source_label([frame.path for frame in variable_frames]),
                (values if len(variable_frames) > 1 else values[0]).to_dataset(),
            )
            continue
        if undated:
            raise DataError(
                f"{undated[0].path} has no date, unlike the other files of {name}.\n"
                "Rename it, remove it from the input, or set `date_pattern`."
            )
        # `concatenate_parts` compares the groups, and names the files if grids, units or duplicate steps differ.
        groups, time_counts = defaultdict(list), Counter(frame.time for frame in variable_frames)
        for index, frame in enumerate(variable_frames):
            duplicate_id = index + 1 if time_counts[frame.time] > 1 else 0
            groups[frame.shape, frame.georeference, frame.attrs.get("units"), duplicate_id].append(frame)
        for group in groups.values():
            group.sort(key=attrgetter("time"))
            values = stack_frames(group).assign_coords(time=np.array([frame.time for frame in group]))
            yield format_source_label([frame.path for frame in group]), values.to_dataset()


def stack_frames(frames: Sequence[Frame]) -> xr.DataArray:
    """Stack `frames` along a `time` dimension without a coordinate."""
    first = frames[0]
    for frame in frames:
        if (frame.shape, frame.georeference) != (first.shape, first.georeference):
            difference = "grids" if frame.shape == first.shape else f"shapes, {first.shape} and {frame.shape}"
            raise DataError(
                f"{first.path} and {frame.path} have different {difference}.\nPass only files of one series."
            )
    if first.time is None:
        _warn_uneven_numbering([frame.path for frame in frames])
    dtype = np.result_type(*{frame.dtype for frame in frames})
    values = lazy.stack_files([frame.load for frame in frames], [1] * len(frames), first.shape, dtype)
    coords = first.georeference.build_coords(*first.shape) if first.georeference else {}
    return xr.DataArray(values, coords, ("time", *first.dims), first.name, first.attrs)


def _prefix_with_directory(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Prefix variable names with the directory where only that distinguishes them: ndvi/2020.tif, evi/2020.tif."""
    directories = defaultdict(set)
    for frame in frames:
        directories[frame.name, frame.time, frame.path.name].add(_get_directory_name(frame.path))
    ambiguous_names = {name for (name, _, _), directory_names in directories.items() if len(directory_names) > 1}
    return [
        replace(frame, name=f"{_get_directory_name(frame.path)}_{frame.name}".removesuffix("_value"))
        if frame.name in ambiguous_names
        else frame
        for frame in frames
    ]


def _get_directory_name(path: Path) -> str:
    """Return the name of the nearest parent directory that contains a letter."""
    return next((part for part in reversed(path.parent.parts) if any(map(str.isalpha, part))), "")


def _warn_uneven_numbering(paths: Sequence[Path]) -> None:
    keys = [get_natural_sort_key(Path(get_stem(path))) for path in dict.fromkeys(paths)]
    gaps = np.diff([int(key[-2]) for key in keys if len(key) > 1])
    if len(gaps) and gaps.min() > 0 and np.ptp(gaps):
        logging.getLogger("fieldcast").warning(
            "The numbers in %s are unevenly spaced, but the files are taken as consecutive steps.",
            format_source_label(paths),
        )
