"""The JSON file from which a fit, a hyperparameter search or an experiment resumes."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fieldcast.core.errors import FileError, summarize_exception
from fieldcast.runtime.atomic_write import PathLike, expand_user_path, write_atomically
from fieldcast.runtime.fingerprint import RunFingerprint

_MAX_FILE_BYTES = 2**26
"""More than any state requires. It limits the read if the path names a large unrelated file."""


class _StoreContent(BaseModel):
    """The top level of the file."""

    format: Literal[2]
    fingerprint: dict[str, str]
    state: dict[str, Any]


class RunStore[State: BaseModel]:
    """A file that holds the state of one run, with the fingerprint of that run.

    The file is replaced atomically, so it is complete after a crash. A file that the store cannot parse, or that
    another run changes in the meantime, is never overwritten.
    """

    def __init__(self, path: PathLike, kind: str, state_type: type[State], fingerprint: RunFingerprint) -> None:
        """Read the file at `path`, if it exists. `kind` is its name in messages, such as "study".

        Raises `FileError` if it is unreadable, damaged, unrelated or in the format of another fieldcast version.
        """
        self.path, self.kind, self.fingerprint = expand_user_path(path), kind, fingerprint
        self._file_content = self._read_file()
        self._saved = None if self._file_content is None else self._parse_content(self._file_content, state_type)

    def load(self) -> State | None:
        """Return the state that the file held when it was opened, or None if there was no file.

        Raises `OptionError` if that state belongs to a run with another fingerprint.
        """
        if self._saved is None:
            return None
        saved_fingerprint, state = self._saved
        self.fingerprint.check_matches(saved_fingerprint, f"{self.kind} {self.path}")
        return state

    def save(self, state: State) -> None:
        """Replace the file. Raise `FileError` if that fails, or if another run has written it since this one did."""
        content = _StoreContent(format=2, fingerprint=self.fingerprint.texts, state=state.model_dump(mode="json"))
        file_content = content.model_dump_json(indent=1).encode()
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(file_content)
            if self._read_file() not in (self._file_content, None):
                raise FileError(
                    f"The {self.kind} {self.path} was changed by another run.\nUse it for one run at a time."
                )
        self._file_content = file_content

    def _read_file(self) -> bytes | None:
        try:
            with self.path.open("rb") as file:
                return file.read(_MAX_FILE_BYTES)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise FileError(f"Cannot read {self.path}: {summarize_exception(error)}.\nChoose another path.") from error

    def _parse_content(self, file_content: bytes, state_type: type[State]) -> tuple[RunFingerprint, State]:
        try:
            content = _StoreContent.model_validate(json.loads(file_content))
            return RunFingerprint(content.fingerprint), state_type.model_validate(content.state)
        except ValidationError as error:
            raise FileError(
                f"{self.path} was written by another version of fieldcast, or is not a fieldcast {self.kind}. It is "
                "left unchanged.\nResume it with the version that wrote it, or choose another path."
            ) from error
        except (ValueError, RecursionError) as error:
            raise make_damaged_file_error(self.kind, self.path, "it is not valid JSON") from error


def make_damaged_file_error(kind: str, path: PathLike, reason: str) -> FileError:
    """Return the exception for a file with unusable saved state. `kind` is its name, such as "study"."""
    return FileError(
        f"The {kind} {path} is damaged: {reason}.\nDelete it to repeat the work that it held, or choose another path."
    )
