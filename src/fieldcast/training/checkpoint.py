"""The checkpoint directory from which an interrupted fit resumes.

`checkpoint.json` identifies the run and records its timing-dependent decisions. Each network has one file in the model
file format. Files are replaced atomically, so they are complete after a crash.
"""

import errno
import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fieldcast.core.errors import FileError, summarize_exception
from fieldcast.runtime.atomic_write import PathLike, expand_user_path
from fieldcast.runtime.fingerprint import RunFingerprint, compute_digest
from fieldcast.runtime.run_store import RunStore, make_damaged_file_error
from fieldcast.serialization import model_file

_MANIFEST_FILENAME = "checkpoint.json"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Manifest(BaseModel):
    """The state in `checkpoint.json`."""

    decisions: dict[str, bool | int | float] = {}
    seconds: dict[str, float] = {}  # training time by network name


class CheckpointDirectory:
    """The saved state of one fit: the manifest, the training state of each network, and the final model."""

    def __init__(self, path: PathLike, fingerprint: RunFingerprint) -> None:
        """Create the directory, or verify that its files are intact and match `fingerprint`."""
        self.path = expand_user_path(path).absolute()
        _check_is_dedicated(self.path)
        self.store = RunStore(self.path / _MANIFEST_FILENAME, "checkpoint", _Manifest, fingerprint)
        self.manifest = _Manifest()
        self._logged_warnings: set[str] = set()
        if any(self.path.glob("*.safetensors")):  # a run that saved no weights does not constrain later runs
            self._load_saved_run()
        else:
            self._create()

    @property
    def training_seconds(self) -> float:
        """The total training time of all networks in the checkpoint."""
        return sum(self.manifest.seconds.values())

    @property
    def model_path(self) -> Path:
        """The path of the final model, which is written when the fit completes."""
        return self.path / "finished.safetensors"

    def write(self, content: object, path: Path) -> bool:
        """Write the manifest, then `content` to `path`. If either fails, warn and return False, so training goes on."""
        try:
            self._write_manifest()
            model_file.write(content, path)
        except (FileError, OSError) as error:
            self._warn_once(error)
            return False
        return True

    def _create(self) -> None:
        """Write the first manifest. Raise `FileError` if that fails for any reason other than lack of space."""
        try:
            self._write_manifest()
        except (FileError, OSError) as error:
            cause = error.__cause__ or error
            if not (isinstance(cause, OSError) and cause.errno in _DISK_FULL_ERRNOS):
                raise FileError(f"{self._describe_write_error(error)}\nChoose another directory.") from error
            self._warn_once(error)

    def _load_saved_run(self) -> None:
        """Load the manifest, and verify each network's file, so that damage is reported before any fitting."""
        self.manifest = self.store.load() or _Manifest()
        names = [file.stem for file in self.path.glob("network*.safetensors")]
        for name in names:
            NetworkCheckpoint(self, name).read_file()
        self.manifest.seconds = {name: self.manifest.seconds.get(name, 0) for name in names}
        # Remove temporary files left by a process that was killed while saving.
        for temporary_path in list(self.path.glob(".fieldcast-*/network*.safetensors")):
            shutil.rmtree(temporary_path.parent, ignore_errors=True)

    def _write_manifest(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.store.save(self.manifest)

    def _warn_once(self, error: Exception) -> None:
        message = self._describe_write_error(error)
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logging.getLogger("fieldcast").warning("%s Its files are unchanged, and the fit continues.", message)

    def _describe_write_error(self, error: Exception) -> str:
        return f"Cannot write to the checkpoint {self.path}: {summarize_exception(error.__cause__ or error)}."


@dataclass(frozen=True)
class NetworkCheckpoint:
    """The `Checkpoint` of the network called `name` in `directory`."""

    directory: CheckpointDirectory
    name: str = "network"

    def with_suffix(self, suffix: str) -> "NetworkCheckpoint":
        return NetworkCheckpoint(self.directory, f"{self.name}-{suffix}")

    def record_decision[T: (bool, int, float)](self, key: str, value: T) -> T:
        """Record a decision. It is written with the next saved state, which is the first that depends on it."""
        return type(value)(self.directory.manifest.decisions.setdefault(f"{self.name}: {key}", value))

    def load(self, settings: Mapping[str, object]) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        saved = self.read_file()
        RunFingerprint.from_values(settings).check_matches(
            RunFingerprint(saved["settings"]), f"checkpoint {self.directory.path}"
        )
        state: dict[str, Any] = saved["state"]
        return state

    def save(self, state: dict[str, Any], settings: Mapping[str, object], seconds: float) -> bool:
        self.directory.manifest.seconds[self.name] = seconds
        content = {"owner": self._owner_digest, "settings": RunFingerprint.from_values(settings).texts, "state": state}
        return self.directory.write(content, self._path)

    def read_file(self) -> dict[str, Any]:
        """Return the content of this network's file. Raise `FileError` if it is damaged or from another run."""
        try:
            saved = model_file.read(self._path)
        except FileError as error:
            reason = summarize_exception(error.__cause__ or error)
            raise make_damaged_file_error("checkpoint file", self._path, reason) from error
        if not isinstance(saved, dict) or saved.get("owner") != self._owner_digest:
            raise make_damaged_file_error("checkpoint file", self._path, "it belongs to another run or network")
        return saved

    @property
    def _path(self) -> Path:
        return self.directory.path / f"{self.name}.safetensors"

    @property
    def _owner_digest(self) -> str:
        """A digest that identifies this network and run."""
        return compute_digest([self.name], sorted(self.directory.store.fingerprint.texts.items()))


def _check_is_dedicated(directory: Path) -> None:
    """Raise `FileError` unless `directory` is new, empty or a checkpoint."""
    if (directory / _MANIFEST_FILENAME).exists():
        return
    if directory.is_file() or any(not entry.name.startswith(".") for entry in directory.glob("*")):
        raise FileError(
            f"The checkpoint {directory} is in use, and has no {_MANIFEST_FILENAME}.\nSpecify a new or empty directory."
        )
