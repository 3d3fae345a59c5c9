"""The fingerprint that decides whether a run may resume from the state that an earlier run saved."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from inspect import isclass, isroutine
from typing import Any

import numpy as np
from pydantic import BaseModel

from fieldcast.core.errors import OptionError, format_list
from fieldcast.core.version import __version__

_MAX_TEXT_LENGTH = 80
_MAX_LISTED_DIFFERENCES = 4


@dataclass(frozen=True)
class RunFingerprint:
    """Every input that a run's results depend on, as text by name. Names and texts appear in error messages."""

    texts: dict[str, str]

    @classmethod
    def from_values(cls, values: Mapping[str, object]) -> "RunFingerprint":
        """Return the fingerprint of `values` and of the fieldcast version."""
        texts = {name: format_stable_text(value) for name, value in values.items()}
        return cls(texts | {"the fieldcast version": __version__})

    def find_differences(self, other: "RunFingerprint") -> list[str]:
        """Return the names whose values differ, or that only one of the fingerprints has."""
        return [name for name in self.texts | other.texts if self.texts.get(name) != other.texts.get(name)]

    def check_matches(self, saved: "RunFingerprint", source: str) -> None:
        """Raise `OptionError` if the `saved` fingerprint differs. `source` says where it is from: "study a.json"."""
        differences = [
            f"{name} was {saved.texts.get(name, 'not set')} and is now {self.texts.get(name, 'not set')}"
            for name in self.find_differences(saved)
        ]
        if differences:
            raise OptionError(
                f"The {source} belongs to another run: {format_list(differences, _MAX_LISTED_DIFFERENCES)}.\n"
                "Use the same data and options, choose another path, or delete it to restart."
            )


def format_stable_text(value: object) -> str:
    """Return `value` as JSON that is the same in every process, or as a digest if that JSON is long."""
    text = json.dumps(value, default=_convert_for_json)
    return text if len(text) <= _MAX_TEXT_LENGTH else f"#{compute_digest([text])}"


def _convert_for_json(value: Any) -> object:
    """Convert a value that JSON cannot hold. A function or class is identified by its name, not by its code."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isroutine(value) or isclass(value):
        return value.__qualname__
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(map(format_stable_text, value))
    if isinstance(value, BaseModel):
        return dict(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    if isinstance(value, np.ndarray):
        return [value.shape, compute_digest([value])]
    return re.sub(r" at 0x\w+", "", repr(value))  # a memory address differs between processes


def compute_digest(*groups: Iterable[Any]) -> str:
    """Return a 12-character SHA-256 digest of the arrays in `groups`."""
    hasher = hashlib.sha256()
    for array in (np.asarray(item) for group in groups for item in group):
        hasher.update(np.ascontiguousarray(array.astype(str) if array.dtype == object else array).tobytes())
    return hasher.hexdigest()[:12]
