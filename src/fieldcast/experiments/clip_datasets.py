"""Preparation of the experiments' collections of clips: Moving MNIST and KTH."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.core.errors import DataError, OptionError, format_list
from fieldcast.data.datasets.moving_mnist import SPLITS, moving_mnist, read_digits
from fieldcast.experiments.datasets import (
    DatasetRequest,
    ExperimentData,
    TrainTestSplit,
    coarsen_grid,
    format_spatial_shape,
)
from fieldcast.io.read import iter_source_items, read
from fieldcast.runtime.atomic_write import expand_user_path

_CLIP_BATCH_SIZE = 100
_KTH_PERSONS = {"training": range(1, 17), "validation": range(17, 21), "test": range(21, 26)}
_KTH_FILENAME = re.compile(r"person(\d\d)_.*\.(avi|mp4|mkv|mov|mpg|webm)", re.IGNORECASE)


def prepare_moving_mnist(request: DatasetRequest, with_generalization_tests: bool = False) -> ExperimentData:
    """Generate Moving MNIST, with test clips of digits that are not used in training.

    There is no validation set, so the final weights are scored. `with_generalization_tests` adds tests with three
    digits and with three times the horizon.
    """
    _reject_read_options(request)
    sizes = request.sizes
    generate_train = partial(_generate_clips, request, split="train", clips=sizes.clips, frames=request.window_length)
    generate_test = partial(
        _generate_clips, request, split="test", clips=sizes.test_clips, frames=request.window_length
    )
    tests = {"two digits": generate_test()}
    if with_generalization_tests:
        extended_horizon = 3 * request.horizon
        tests |= {
            "three digits": generate_test(digits=3),
            f"{extended_horizon} frames": generate_test(frames=request.history + extended_horizon),
        }
    split = TrainTestSplit(
        "digits",
        generate_train(),
        tests,
        generate_epoch=(lambda epoch: generate_train(seed=epoch)) if sizes.fresh else None,
    )
    properties = {
        "frames": format_spatial_shape(split.train["pixels"]),
        "digits": "{:,} to train on and {:,} to test".format(
            *(len(read_digits(request.source, name)) for name in SPLITS)
        ),
        "training clips": f"{sizes.clips:,}, {'regenerated every epoch' if sizes.fresh else 'generated once'}",
        "test clips": f"{sizes.test_clips:,}",
    }
    return ExperimentData((split,), properties)


def _generate_clips(request: DatasetRequest, **options: Any) -> xr.Dataset:
    """Return clips that are generated lazily at full size, or eagerly if they are coarsened, which costs more."""
    clips = moving_mnist(request.source, **options)
    if request.sizes.cells is None:
        return clips
    starts = range(0, clips.sizes["sample"], _CLIP_BATCH_SIZE)
    parts = [
        coarsen_grid(clips["pixels"][start : start + _CLIP_BATCH_SIZE].load(), request.sizes.cells) for start in starts
    ]
    return xr.concat(parts, "sample").to_dataset()


def prepare_kth(request: DatasetRequest) -> ExperimentData:
    """Cut KTH's videos into grayscale clips, split by person, with a stride that gives about the requested count."""
    _reject_read_options(request)
    files = _split_videos_by_person(request.source)
    videos = {split: [read(path)["value"] for path in paths] for split, paths in files.items()}
    if len(shapes := {format_spatial_shape(video) for split_videos in videos.values() for video in split_videos}) > 1:
        raise DataError(f"The videos' frames differ in size: {format_list(sorted(shapes))}.\nGive videos of one size.")
    requested_count = request.sizes.clips
    video_count = sum(map(len, videos.values()))
    stride = max(1, sum(len(video) for video in videos["training"]) // requested_count)
    train, validation, test = (_extract_clips(videos[split], split, stride, request) for split in _KTH_PERSONS)
    training_data = _to_pixel_dataset([*train, *validation])
    data_split = TrainTestSplit(
        "actions", training_data, {"KTH": _to_pixel_dataset(test)}, len(validation) / training_data.sizes["sample"]
    )
    has_all_videos = 590 <= video_count <= 600  # the six archives may lack a few videos
    is_near_requested = abs(len(train) - requested_count) < requested_count / 10
    properties = {
        "frames": format_spatial_shape(training_data["pixels"]),
        "persons": "{}, {} and {} to train, validate and test".format(
            *(len({_parse_person_id(path) for path in paths}) for paths in files.values())
        ),
        "videos": "about 600" if has_all_videos else f"{video_count:,}",
        "training clips": f"about {requested_count:,}" if is_near_requested else f"{len(train):,}",
        "cutting": f"{len(train):,}, {len(validation):,} and {len(test):,} clips that start {stride} frames apart",
    }
    return ExperimentData((data_split,), properties)


def _parse_person_id(path: Path) -> int | None:
    return int(match[1]) if (match := _KTH_FILENAME.fullmatch(path.name)) else None


def _split_videos_by_person(source: Any) -> dict[str, list[Path]]:
    """Return the video files of each split. Directories are searched recursively, as KTH has one per action."""
    paths: list[Path] = []
    for item in source if isinstance(source, list | tuple) else [source]:
        if not isinstance(item, str | os.PathLike):
            raise OptionError(f"`data` must be a path; got {type(item).__name__}.\nPass the directory of KTH's videos.")
        paths += expand_user_path(item).rglob("*") if expand_user_path(item).is_dir() else iter_source_items(item)
    splits = {
        split: sorted({path for path in paths if _parse_person_id(path) in person_ids})
        for split, person_ids in _KTH_PERSONS.items()
    }
    for split, persons in _KTH_PERSONS.items():
        if not splits[split]:
            raise DataError(
                f"The data has no video of persons {persons[0]} to {persons[-1]}, the {split} split.\n"
                "Pass the directory of KTH's videos, with names such as person01_boxing_d1_uncomp.avi."
            )
    return splits


def _extract_clips(
    videos: Sequence[xr.DataArray], split: str, stride: int, request: DatasetRequest
) -> list[np.ndarray]:
    """Return uint8 clips that start `stride` frames apart. No clip spans two videos."""
    clips: list[np.ndarray] = []
    for video in videos:
        starts = np.arange(0, len(video) - request.window_length + 1, stride)
        frames = video.isel(time=(starts[:, None] + np.arange(request.window_length)).ravel()).load()
        grayscale = (
            coarsen_grid(frames.mean("channel", dtype=np.float32), request.sizes.cells).round().astype(np.uint8).values
        )
        clips += list(grayscale.reshape(len(starts), request.window_length, *grayscale.shape[1:]))
    if not clips:
        raise DataError(
            f"No {split} video has the {request.window_length} frames of a clip.\nPass the complete videos."
        )
    return clips


def _to_pixel_dataset(clips: Sequence[np.ndarray]) -> xr.Dataset:
    """Return `clips` as a Dataset that is scaled to 0..1 on read, because the full set takes 17 GB as floats."""
    packed = xr.Variable(("sample", "time", "y", "x"), np.stack(clips), {"scale_factor": np.float32(1 / 255)})
    return xr.decode_cf(xr.Dataset({"pixels": packed}, {dim: np.arange(size) for dim, size in packed.sizes.items()}))


def _reject_read_options(request: DatasetRequest) -> None:
    if unsupported := [*request.read_options, *(["target"] if request.targets else [])]:
        raise OptionError(
            f"This recipe generates its own clips, so it takes no {format_list(unsupported)}.\n"
            f"Remove {format_list(unsupported)}."
        )
