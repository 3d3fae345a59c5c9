"""Moving MNIST (Srivastava, Mansimov and Salakhutdinov, 2015): loading digits, and rendering clips lazily.

Each digit starts at a random position and direction, and moves a tenth of its free range per frame, which is 3.6 pixels
at size 64. A step that would cross a wall stops at it, and the direction is reflected. Where digits overlap, the
brighter pixel is kept. A CSV source has 784 integers from 0 to 255 per row, with an optional header and an optional
label in the first or last column.
"""

import gzip
import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pooch
import xarray as xr
from pydantic import Field
from xarray.backends import BackendArray
from xarray.core import indexing

from fieldcast.core import limits
from fieldcast.core.config import Settings
from fieldcast.core.errors import DataError, FileError, OptionError, summarize_exception
from fieldcast.io.paths import SuffixRule, attach_input_paths, validate_output_path
from fieldcast.runtime.atomic_write import PathLike, expand_user_path, write_atomically

# As listed by TensorFlow Datasets, in url_checksums/mnist.txt. The second mirror is torchvision's.
MIRRORS = ("https://storage.googleapis.com/cvdf-datasets/mnist/", "https://ossci-datasets.s3.amazonaws.com/mnist/")
SHA256 = {
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
}


DIGIT_SIZE = 28
SPLITS = ("train", "test")
_TEST_HASH_MODULUS = 6  # one image in 6 is for testing, about the same as in MNIST
_IDX_PATTERNS = ("train-images?idx3-ubyte*", "t10k-images?idx3-ubyte*")
_IDX_MAGIC = b"\0\0\x08\x03"
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK"

MnistSource = PathLike | Sequence[PathLike] | None

_SPEED = 0.1
"""The displacement per frame, as a fraction of a digit's range: 3.6 pixels in a 64-pixel frame."""


@dataclass(eq=False, repr=False)
class MovingDigits(BackendArray):
    """A lazy array over (sample, time, y, x). A clip depends only on `images`, `seed` and its index.

    It uses xarray's lazy indexing, because the overhead of a Dask task exceeds the cost of rendering a clip.
    """

    images: np.ndarray  # (image, y, x), uint8
    shape: tuple[int, int, int, int]
    digit_count: int
    seed: tuple[int, ...]
    dtype = np.dtype(np.float32)

    def to_dataset(self) -> xr.Dataset:
        sizes = dict(zip(("sample", "time", "y", "x"), self.shape, strict=True))
        attrs = {"long_name": "fraction of full brightness", "units": "1"}
        pixels = xr.Variable(tuple(sizes), indexing.LazilyIndexedArray(self), attrs)
        return xr.Dataset({"pixels": pixels}, {dim: np.arange(size) for dim, size in sizes.items()})

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[int | slice | np.ndarray, ...]) -> np.ndarray:
        clips, times = (_resolve_indices(index, size) for index, size in zip(key[:2], self.shape[:2], strict=True))
        frames = np.zeros((clips.size, times.size, *self.shape[2:]), np.uint8)
        for clip, canvas in zip(clips.ravel().tolist(), frames, strict=True):
            self._render_clip(clip, times.ravel().tolist(), canvas)
        frames = frames.reshape(*clips.shape, *times.shape, *self.shape[2:])
        return frames[..., key[2], :][..., key[3]] / np.float32(255)

    def _render_clip(self, clip: int, times: list[int], canvas: np.ndarray) -> None:
        digit_size, steps = self.images.shape[-1], max(times, default=0) + 1
        for choice, y, x, direction in np.random.default_rng([*self.seed, clip]).random((self.digit_count, 4)).tolist():
            image = self.images[int(choice * len(self.images))]
            tops = _simulate_trajectory(y, _SPEED * math.sin(math.tau * direction), steps, self.shape[2] - digit_size)
            lefts = _simulate_trajectory(x, _SPEED * math.cos(math.tau * direction), steps, self.shape[3] - digit_size)
            for frame, time in zip(canvas, times, strict=True):
                region = frame[tops[time] : tops[time] + digit_size, lefts[time] : lefts[time] + digit_size]
                np.maximum(region, image, out=region)


def download_mnist() -> list[Path]:
    """Return the cached train and test image files, downloading them if needed.

    Only complete downloads are cached, and checksums are verified on every use.
    """
    return [_fetch_file(name) for name in SHA256]


def _fetch_file(name: str) -> Path:
    cache_directory = pooch.os_cache("fieldcast")
    for mirror in MIRRORS:
        try:
            return Path(pooch.retrieve(mirror + name, SHA256[name], name, cache_directory))
        except OSError as error:
            reason = summarize_exception(error) if error.errno else f"{type(error).__name__} from {mirror}"
        except ValueError:
            reason = f"the copy at {mirror} has the wrong checksum"
    raise FileError(
        f"Cannot download {name} to {cache_directory}: {reason}.\n"
        "If this machine is offline, pass a local copy of MNIST as `source`."
    )


def read_digits(source: MnistSource, split: str) -> np.ndarray:
    """Read the images of `split` from `source`: (image, y, x), uint8. The two splits are disjoint."""
    paths = _resolve_source(source)
    image_sets = [image_set for path in paths for image_set in _read_image_sets(path)]
    if len(image_sets) > len(SPLITS):
        raise OptionError(
            f"{source} holds {len(image_sets)} sets of digits.\nProvide one set, or one training and one test set."
        )
    train, test = _split_by_hash(*image_sets) if len(image_sets) == 1 else _remove_test_overlap(*image_sets)
    images = train if split == "train" else test
    if not len(images):
        raise DataError(f"{paths[-1]} has no digits exclusive to the {split} split.\nProvide more MNIST images.")
    return images


def _split_by_hash(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `images` into train and test by content hash, so that file order and duplicates cannot cause leakage."""
    is_test = np.array([zlib.crc32(image.tobytes()) % _TEST_HASH_MODULUS == 0 for image in images], bool)
    return images[~is_test], images[is_test]


def _remove_test_overlap(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `train`, and `test` without the images that also occur in `train`."""
    training_images = {image.tobytes() for image in train}
    return train, test[[image.tobytes() not in training_images for image in test]]


def _resolve_source(source: MnistSource) -> list[Path]:
    """Resolve `source` to file paths. Download MNIST if it is None."""
    if source is None:
        return download_mnist()
    paths: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise OptionError(f"source, of type {type(source).__name__}, names no file.\nSpecify the path of MNIST.")
    if len(paths) == 1:
        return _expand_idx_path(expand_user_path(paths[0]))
    return [expand_user_path(path) for path in paths]


def _expand_idx_path(path: Path) -> list[Path]:
    """Expand a directory to its IDX files, or one IDX file to the train and test pair."""
    if path.is_file() and any(path.match(pattern) for pattern in _IDX_PATTERNS):
        return [path if path.match(pattern) else sibling for pattern, sibling in _find_idx_files(path.parent).items()]
    if not path.is_dir():
        return [path]
    if not (files := _find_idx_files(path)):
        raise FileError(f"{path} holds no train-images-idx3-ubyte, gzipped or not.\nName the file of digits itself.")
    return list(files.values())


def _find_idx_files(directory: Path) -> dict[str, Path]:
    return {
        pattern: min(matches)
        for pattern in _IDX_PATTERNS
        if (matches := list(filter(Path.is_file, directory.glob(pattern))))
    }


def _read_image_sets(path: Path) -> list[np.ndarray]:
    """Read one image set, or the train and test sets, detecting the format from the file's content."""
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(_GZIP_MAGIC) else content
        if content.startswith(_IDX_MAGIC):
            image_sets = _parse_idx(content)
        elif content.startswith(_ZIP_MAGIC):
            image_sets = _parse_npz(content)
        else:
            image_sets = _parse_csv(content)
        return [_validate_images(values) for values in image_sets]
    except (OSError, EOFError, ValueError, BadZipFile, zlib.error) as error:
        raise FileError(
            f"Cannot read MNIST from {path}: {summarize_exception(error)}.\n"
            "Provide an IDX image file, mnist.npz, or a CSV file with one digit per row."
        ) from error


def _parse_idx(content: bytes) -> list[np.ndarray]:
    shape = np.frombuffer(content, ">u4", count=3, offset=4)
    return [np.frombuffer(content, np.uint8, offset=16).reshape(shape)]


def _parse_npz(content: bytes) -> list[np.ndarray]:
    with np.load(BytesIO(content), allow_pickle=False) as arrays:
        image_sets = [arrays[name] for name in ("x_train", "x_test") if name in arrays]
    if not image_sets:
        raise ValueError("it has neither x_train nor x_test")
    return image_sets


def _parse_csv(content: bytes) -> list[np.ndarray]:
    separator = max(",;\t", key=lambda candidate: content.count(candidate.encode(), 0, 2**12))
    first_row = pd.read_csv(BytesIO(content), sep=separator, header=None, nrows=1).iloc[0].dropna()
    has_header = not pd.to_numeric(first_row, errors="coerce").le(255).all()  # column names or column numbers
    table = pd.read_csv(BytesIO(content), sep=separator, header=0 if has_header else None, dtype=np.float32)
    rows = table.dropna(how="all").dropna(axis=1, how="all").to_numpy()
    if rows.shape[1] == DIGIT_SIZE**2 + 1:  # corner pixels are zero, so the nonzero end column is the label
        rows = rows[:, 1:] if np.count_nonzero(rows[:, 0]) > np.count_nonzero(rows[:, -1]) else rows[:, :-1]
    return [rows]


def _validate_images(values: np.ndarray) -> np.ndarray:
    """Convert `values` to (image, y, x), uint8. Raise `ValueError` for an invalid shape or pixel value."""
    if values.shape[1:] not in ((DIGIT_SIZE, DIGIT_SIZE), (DIGIT_SIZE**2,)):
        raise ValueError(f"its shape is {values.shape}, but a digit has {DIGIT_SIZE} x {DIGIT_SIZE} pixels")
    with np.errstate(invalid="ignore"):
        images = values.astype(np.uint8)
    if not np.array_equal(images, values):
        raise ValueError("its pixels are not integers from 0 to 255")
    return images.reshape(-1, DIGIT_SIZE, DIGIT_SIZE)


def _resolve_indices(index: int | slice | np.ndarray, size: int) -> np.ndarray:
    return np.arange(*index.indices(size)) if isinstance(index, slice) else np.asarray(index) % size


def _simulate_trajectory(position: float, velocity: float, steps: int, max_offset: int) -> list[int]:
    """Return a digit's pixel offsets along one axis.

    As in the published data, it is clamped and reflected at the edges.
    """
    offsets = []
    for _ in range(steps):
        position += velocity
        if not 0 < position < 1:
            position, velocity = float(position >= 1), -velocity
        offsets.append(int(position * max_offset))
    return offsets


class _MovingMnistConfig(Settings):
    """The validated options of `moving_mnist`."""

    split: Literal["train", "test"]
    clips: int = Field(ge=1, le=2**22)
    frames: int = Field(ge=1, le=10_000)
    digits: int = Field(ge=1, le=1_000)
    size: int = Field(gt=DIGIT_SIZE, le=1_024)
    seed: int = Field(ge=0, lt=2**32)


def moving_mnist(
    source: MnistSource = None,
    *,
    split: str = "train",
    clips: int = 10_000,
    frames: int = 20,
    digits: int = 2,
    size: int = 64,
    seed: int = 0,
) -> xr.Dataset:
    """Generate clips of handwritten digits that move and bounce.

    Frames are rendered when they are read. Requesting more clips, frames or digits extends the same clips.

    Parameters
    ----------
    source
        MNIST: an IDX file of images or its directory, mnist.npz, a CSV file, or a pair of training and test files. Any
        may be gzipped. By default it is downloaded once, to the user's cache directory.
    split
        "train" or "test", which use disjoint sets of digits.
    clips
        The number of clips.
    frames
        The number of frames per clip.
    digits
        The number of digits per clip.
    size
        The width and height of a frame, in pixels.
    seed
        The random seed. Another seed gives other clips from the same digits.

    Returns
    -------
    xarray.Dataset
        `pixels` from 0 to 1, over (sample, time, y, x).

    Raises
    ------
    OptionError
        If an option is invalid.
    FileError
        If MNIST cannot be read or downloaded.

    Examples
    --------
    >>> clips = fc.moving_mnist("mnist.npz", split="test", clips=100)
    """
    config = _MovingMnistConfig.parse(
        {"split": split, "clips": clips, "frames": frames, "digits": digits, "size": size, "seed": seed}
    )
    shape = config.clips, config.frames, config.size, config.size
    dataset = MovingDigits(
        read_digits(source, split), shape, config.digits, (config.seed, SPLITS.index(split))
    ).to_dataset()
    credit = "Srivastava, Mansimov and Salakhutdinov (2015), from MNIST by LeCun, Cortes and Burges"
    dataset = dataset.assign_attrs(title=f"Moving MNIST, {split} split, seed {config.seed}", references=credit)
    return attach_input_paths(dataset, source)


def save_clips(dataset: xr.Dataset, path: Path) -> None:
    """Write `dataset` as NetCDF in chunks of clips, unlike `write`, which loads all of them."""
    validate_output_path(path, dataset, rule=SuffixRule((".nc",), "clips are saved as NetCDF"))
    clip = dataset["pixels"][0]
    encoding = {"pixels": {"zlib": True, "complevel": 1, "shuffle": False, "chunksizes": (1, *clip.shape)}}
    with write_atomically(path) as temporary_path:
        dataset.chunk(sample=max(1, limits.CHUNK_VALUES // clip.size)).to_netcdf(
            temporary_path, engine="netcdf4", encoding=encoding
        )
