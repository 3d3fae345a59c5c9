"""Expand paths, globs and directories to data files."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fieldcast.core.errors import FileError, format_list
from fieldcast.io.grids import formats
from fieldcast.io.tables import open as tables
from fieldcast.runtime.atomic_write import PathLike, expand_user_path

_NON_DATA_PATTERN = re.compile(
    r"(readme|licen[cs]e|thumbs\.db).*|.*\.(md|rst|pdf|html?|py|r|sh|ipynb|log|xml|idx|ovr|msk|prj|[tpj][fg]w|md5|fieldcast)",
    re.IGNORECASE,
)
"""Documentation, scripts and sidecar files."""


def expand_path(pattern: PathLike) -> list[Path]:
    """Return the files and stores that match a path, glob or directory."""
    path = expand_user_path(pattern)
    if os.path.exists(path):  # noqa: PTH110
        matches = [path]
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        matches = [match for match in matches if not _NON_DATA_PATTERN.fullmatch(match.name)] or matches
    if not matches:
        raise FileError(f"No file matches {pattern}.\nCheck the path.")
    directories = {match for match in matches if match.is_dir()}
    outermost = [match for match in matches if not directories or directories.isdisjoint(match.parents)]
    files = [file for match in outermost for file in (find_data_files(match) if match in directories else [match])]
    if not files:
        raise FileError(f"{pattern} holds no data file of a known format.\nCheck the path, or name the files.")
    return files


def find_data_files(directory: Path) -> list[Path]:
    """Find data files in `directory` recursively. Images are skipped as plots if other data is present."""
    paths_by_role: dict[str, list[Path]] = {"data": [], "image": [], "other": []}
    for path in _iter_files(directory, set()):
        paths_by_role[_classify_file(path)].append(path)
    if skipped := paths_by_role["other"] + (paths_by_role["image"] if paths_by_role["data"] else []):
        logging.getLogger("fieldcast").warning(
            "Skipped images and files of unknown format in %s: %s.",
            directory,
            format_list((path.relative_to(directory) for path in skipped), 5),
        )
    return paths_by_role["data"] or paths_by_role["image"]


def _iter_files(path: Path, visited: set[Path]) -> Iterator[Path]:
    if not path.is_dir() or formats.is_zarr(path):
        yield path
    elif (resolved := path.resolve()) not in visited:  # links can form a loop
        visited.add(resolved)
        with formats.wrap_read_errors(path):
            children = sorted(path.iterdir())
        for child in children:
            is_hidden = child.name.startswith((".", "__MACOSX", "~$"))
            if not is_hidden and (not _NON_DATA_PATTERN.fullmatch(child.name) or child.is_dir()):
                yield from _iter_files(child, visited)


def _classify_file(path: Path) -> str:
    """Return "data", "image" or "other"."""
    if path.name.lower().endswith((*formats.SUFFIXES, *tables.SUFFIXES)):
        return "data"
    if path.suffix.lower() in formats.IMAGE_SUFFIXES:
        return "image"
    file_format = formats.detect_format(path) if path.is_file() or path.is_dir() else "other"
    if file_format in ("image", "video"):
        return "image"
    # Office documents are ZIP archives too.
    return "data" if formats.is_readable(file_format) and not (file_format == "zip" and path.suffix) else "other"
