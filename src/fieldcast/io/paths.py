"""Tracking of input paths, and validation of output paths: no output may overlap an input.

A result remembers the files that it was computed from: a Dataset in its `encoding`, which is never written to a file,
and any other result in its `input_paths` attribute.
"""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from fieldcast.core.errors import FieldcastError, FileError, OptionError
from fieldcast.runtime.atomic_write import DirectoryFormat, PathLike, check_writable, expand_user_path

type InputPaths = tuple[str, ...]

_ENCODING_KEY = "fieldcast_input_paths"


@dataclass(frozen=True)
class SuffixRule:
    """The file name extensions that one type of output supports, and the error for any other."""

    suffixes: tuple[str, ...]
    reason: str  # follows "Cannot write <path>:"
    error_type: type[FieldcastError] = FileError


def validate_output_path(
    path: PathLike, *sources: Any, rule: SuffixRule | None = None, directory_format: DirectoryFormat | None = None
) -> None:
    """Raise an error unless `path` overlaps no input of `sources`, is writable, and has an extension of `rule`.

    Call it before the work that produces the output. `directory_format` is set if the output is a directory.
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"Cannot write {path!r}: it is not a path.\nPass the name of the file to write.")
    validate_no_overlap(path, *sources)
    check_writable(path, directory_format)
    if rule is not None and not Path(path).name.lower().endswith(rule.suffixes):
        raise rule.error_type(f"Cannot write {path}: {rule.reason}.\n{suggest_suffixes(rule.suffixes)}")


def suggest_suffixes(suffixes: Sequence[str]) -> str:
    """Return the remedy for an output whose name must end in one of `suffixes`."""
    *leading, last = suffixes
    choices = f"{', '.join(leading)} or {last}" if leading else last
    return f"End the name in {choices}."


def get_input_paths(*sources: Any) -> InputPaths:
    """Return the existing files and directories that `sources` name or were computed from, as absolute paths."""
    return tuple(dict.fromkeys(path for source in sources for path in _iter_input_paths(source)))


def attach_input_paths(dataset: xr.Dataset, *sources: Any) -> xr.Dataset:
    """Return a shallow copy of `dataset` that remembers the input paths of `sources`.

    The coordinates remember them too, because arithmetic and `reset_coords` keep only the coordinates' `encoding`.
    """
    entry = {_ENCODING_KEY: get_input_paths(*sources)}
    result = dataset.copy()
    for item in (result, *result.coords.values()):
        item.encoding = item.encoding | entry
    return result


def validate_no_overlap(output: PathLike, *sources: Any) -> None:
    """Raise FileError if `output` equals, contains or lies inside an input of `sources`.

    Paths are compared by device and inode, so links and case-insensitive file systems hide no overlap.
    """
    target = expand_user_path(output).resolve()
    target_id, is_directory = _get_file_id(target), target.is_dir()
    parent_ids = set(map(_get_file_id, target.parents))
    for path in get_input_paths(*sources):
        if (input_id := _get_file_id(path)) is None:
            continue
        if input_id == target_id:
            problem = "it is one of the inputs"
        elif input_id in parent_ids:
            problem = f"it lies inside the input {path}"
        elif is_directory and target_id in map(_get_file_id, (*Path(path).parents, *Path(path).resolve().parents)):
            problem = f"it contains the input {path}"
        elif target_id and any(_overlaps_link(target, link) for link in _iter_links(path)):
            problem = f"the input {path} links to it"
        else:
            continue
        raise FileError(f"Cannot write {output}: {problem}.\nChoose an output path outside the inputs.")


def _iter_input_paths(source: Any) -> Iterator[str]:
    if isinstance(source, list | tuple):
        for item in source:
            yield from _iter_input_paths(item)
    elif isinstance(source, xr.Dataset | xr.DataArray):
        variables = source.variables if isinstance(source, xr.Dataset) else source.coords
        encodings = [item.encoding for item in (source, *variables.values())]
        for paths in {encoding.get(_ENCODING_KEY, ()) for encoding in encodings}:
            yield from paths
        yield from _iter_input_paths(list({encoding.get("source") for encoding in encodings}))
    elif isinstance(source, str | os.PathLike):
        path = str(expand_user_path(source).absolute())
        if source and os.path.exists(path):  # noqa: PTH110 (pathlib raises if the name is too long)
            yield path
        elif source:
            matches = glob.glob(str(expand_user_path(source)), recursive=True)  # noqa: PTH207
            yield from (str(Path(match).absolute()) for match in matches)
    else:
        yield from getattr(source, "input_paths", ())


def _get_file_id(path: PathLike) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _iter_links(directory: str) -> Iterator[Path]:
    """Yield the targets of the symbolic links at any depth in `directory`; none if it is a file."""
    for parent, _, names in Path(directory).walk():  # a link to a directory is among the file names
        yield from ((parent / name).resolve() for name in names if (parent / name).is_symlink())


def _overlaps_link(target: Path, link_target: Path) -> bool:
    return target.is_relative_to(link_target) or link_target.is_relative_to(target)
