"""File format detection, ZIP extraction, and translation of library errors."""

import re
import shutil
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

import xarray as xr

from fieldcast.core.errors import FieldcastError, FileError, summarize_exception
from fieldcast.io.grids.lazy import TemporaryStore

type LabeledDataset = tuple[str, xr.Dataset]
"""A (source label, dataset) pair."""

SUFFIXES = {
    *(".nc", ".nc3", ".nc4", ".cdf", ".netcdf", ".grib", ".grb", ".grib1", ".grib2", ".grb2"),
    *(".tif", ".tiff", ".h5", ".hdf5", ".he5", ".npy", ".npz", ".zip"),
}
"""A file with one of these suffixes counts as data even if its signature is corrupt."""

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".pgm", ".ppm", ".mp4", ".mov", ".mkv", ".avi"}

_SIGNATURES = {
    "netcdf": rb"CDF[\x01\x02\x05]|(.{512})?\x89HDF",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "npy": rb"\x93NUMPY",
    "tiff": rb"II[*+]\x00|MM\x00[*+]",
    "image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|BM.{4}\x00{4}|RIFF.{4}WEBP|P[56]\s+[\d#]",
    "video": rb".{4}(ftyp|moov|mdat)|\x1a\x45\xdf\xa3|RIFF.{4}AVI |\x00\x00\x01[\xb3\xba]|FLV\x01|OggS|YUV4MPEG2",
    "grib": rb".*?GRIB.{3}[\x01\x02]",
    "hdf4": rb"\x0e\x03\x13\x01",
    "gzip": rb"\x1f\x8b",
}
_UNSUPPORTED_FORMAT_MESSAGES = {
    "hdf4": "it is HDF4.\nConvert it with h4toh5 or gdal_translate.",
    "gzip": "it is compressed with gzip.\nUnpack it first.",
    "empty": "it is empty.\nDownload or copy it again.",
    "other": "its format is not supported.\n"
    "Pass NetCDF, Zarr, GRIB, GeoTIFF, HDF5, NumPy, video, image or table files.",
}


MAX_ARCHIVE_MEMBERS = 100_000
MAX_ARCHIVE_BYTES = 2**38


def is_zarr(path: Path) -> bool:
    return any((path / marker).is_file() for marker in (".zgroup", ".zarray", "zarr.json"))


def detect_format(path: Path) -> str:
    """Return the format of `path` from its signature. "netcdf" includes all HDF5, and "zip" includes .npz."""
    if path.is_dir():
        return "zarr"
    with wrap_read_errors(path), path.open("rb") as file:
        header = file.read(1024)
    matches = (file_format for file_format, signature in _SIGNATURES.items() if re.match(signature, header, re.DOTALL))
    return next(matches, "other" if header else "empty")


def is_readable(file_format: str) -> bool:
    return file_format not in _UNSUPPORTED_FORMAT_MESSAGES


def make_unsupported_format_error(path: Path, file_format: str) -> FileError:
    return FileError(f"Cannot read {path}: {_UNSUPPORTED_FORMAT_MESSAGES[file_format]}")


@contextmanager
def wrap_read_errors(path: object) -> Iterator[None]:
    """Convert any library exception into a FileError that names `path`."""
    try:
        yield
    except FieldcastError:
        raise
    except Exception as error:  # the libraries behind these formats share no base class for a bad file
        raise FileError(
            f"Cannot read {path}: {summarize_exception(error)}.\n"
            f"If it is truncated or damaged, download or copy it again."
        ) from error


@contextmanager
def suppress_reader_warnings() -> Iterator[None]:
    """Suppress harmless reader warnings, such as the fallback to cftime or a reference to an absent variable."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)
        warnings.filterwarnings("ignore", r"Variable\(s\) referenced in|Failed to open Zarr store with consol")
        warnings.filterwarnings("ignore", "Dataset has no geotransform")
        yield


def extract_archive(path: Path) -> TemporaryStore:
    """Extract a ZIP archive, such as a Copernicus download, to a temporary directory.

    The limits are checked against the declared sizes, which `zipfile` never exceeds when extracting.
    """
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        size = sum(member.file_size for member in members)
        if len(members) > MAX_ARCHIVE_MEMBERS or size > MAX_ARCHIVE_BYTES:
            raise FileError(
                f"{path} unpacks to {len(members):,} files and {size / 2**30:,.1f} GiB, which exceeds the limit of "
                f"{MAX_ARCHIVE_MEMBERS:,} files or {MAX_ARCHIVE_BYTES >> 30} GiB.\nIf you trust it, unpack it yourself."
            )
        for name, count in Counter(member.filename for member in members).items():
            member_path = PureWindowsPath(name)  # recognizes both path separators
            if member_path.anchor or ".." in member_path.parts or count > 1:
                problem = "is duplicated" if count > 1 else "points outside the extraction directory"
                raise FileError(f"{path} has a member {name!r} that {problem}.\nDownload the archive again.")
        store = TemporaryStore()
        if size > shutil.disk_usage(store.path).free:
            raise FileError(
                f"{path} unpacks to {size / 2**30:,.1f} GiB, more than the free space in {store.path.parent}.\n"
                "Set TMPDIR to a larger disk, or unpack it yourself."
            )
        archive.extractall(store.path)
    return store
