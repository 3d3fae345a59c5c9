"""Atomic writes of files and directories: a failed write leaves the existing destination intact."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from fieldcast.core.errors import FileError, summarize_exception

type PathLike = str | os.PathLike[str]

_CONFLICT_ERRNOS = (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST)
_MAX_ATTEMPTS = 64


def expand_user_path(path: PathLike) -> Path:
    """Expand a leading `~` in `path`. An unknown `~user` is left unchanged, whereas pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@dataclass(frozen=True)
class DirectoryFormat:
    """An output format stored as a directory. An existing directory is replaced only if `matches` accepts it."""

    name: str
    matches: Callable[[Path], bool]


def _validate_destination(path: PathLike, destination: Path, directory_format: DirectoryFormat | None) -> None:
    """Raise `FileError` unless `destination` can be created or replaced. `path` is its name in messages."""
    if not destination.parent.is_dir():
        raise FileError(
            f"Cannot write {path}: there is no directory {destination.parent}.\nCreate it, or choose another path."
        )
    if not destination.exists():
        return
    if directory_format is None and not destination.is_file():
        raise FileError(f"Cannot write {path}: it is a directory or a device.\nSpecify a file path.")
    if directory_format is not None and not directory_format.matches(destination):
        raise FileError(f"Cannot write {path}: it exists and is not a {directory_format.name}.\nChoose another name.")
    if not os.access(destination, os.W_OK):
        raise FileError(f"Cannot write {path}: it is read-only.\nChoose another name.")


@contextmanager
def _create_temporary_path(path: PathLike, directory_format: DirectoryFormat | None) -> Iterator[tuple[Path, Path]]:
    """Yield a temporary path on the destination's file system, and the resolved destination."""
    destination = expand_user_path(path).resolve()
    try:
        _retry_on_conflict(partial(_validate_destination, path, destination, directory_format))
        with TemporaryDirectory(dir=destination.parent, prefix=".fieldcast-", ignore_cleanup_errors=True) as directory:
            yield Path(directory, destination.name), destination
    except OSError as error:
        raise FileError(f"Cannot write {path}: {summarize_exception(error)}.\nChoose another path.") from error


def check_writable(path: PathLike, directory_format: DirectoryFormat | None = None) -> None:
    """Raise `FileError` if `path` cannot be written. Call it before starting expensive work."""
    with _create_temporary_path(path, directory_format) as (temporary_path, _):
        temporary_path.write_bytes(b"\0")


@contextmanager
def write_atomically(path: PathLike, directory_format: DirectoryFormat | None = None) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` when the block completes.

    If several processes write to one path, as in a script under `torchrun`, all succeed and the last output remains.
    """
    with _create_temporary_path(path, directory_format) as (temporary_path, destination):
        yield temporary_path
        for file in filter(Path.is_file, temporary_path.rglob("*") if directory_format else [temporary_path]):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())

        def replace_destination() -> None:
            _validate_destination(path, destination, directory_format)  # it may have been created in the meantime
            is_existing = destination.exists()
            if is_existing:
                shutil.copymode(destination, temporary_path)
            if is_existing and directory_format:
                _replace_directory(temporary_path, destination)
            else:
                temporary_path.replace(destination)

        _retry_on_conflict(replace_destination)


def _retry_on_conflict(operation: Callable[[], None]) -> None:
    """Call `operation`, and repeat it if it fails in a way that a concurrent `_replace_directory` can cause."""
    for _ in range(_MAX_ATTEMPTS - 1):
        try:
            return operation()
        except FileError:
            continue
        except OSError as error:
            if error.errno not in _CONFLICT_ERRNOS:
                raise
    return operation()


def _replace_directory(temporary_path: Path, destination: Path) -> None:
    """Replace the directory `destination` with `temporary_path`, and roll back on failure.

    A rename cannot overwrite a directory, so the old one is first moved to a backup path that the cleanup of the
    temporary directory does not delete.
    """
    backup_path = temporary_path.parent.with_name(f"{temporary_path.parent.name}-previous")
    try:
        destination.replace(backup_path)
        temporary_path.replace(destination)
    except BaseException as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            shutil.rmtree(backup_path, ignore_errors=True)  # another process has written a newer directory
        elif backup_path.exists() and not destination.exists():
            backup_path.replace(destination)
        raise
    shutil.rmtree(backup_path, ignore_errors=True)
