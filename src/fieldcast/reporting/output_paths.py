"""Validation of report and figure paths, and formatting of the call that a report quotes. Needs no matplotlib."""

from collections.abc import Mapping
from os import PathLike as OsPath
from os import fspath
from typing import Any

import numpy as np

from fieldcast.core.errors import OptionError
from fieldcast.io.paths import SuffixRule, validate_output_path
from fieldcast.runtime.atomic_write import PathLike

IMAGE_EXTENSIONS = ".png", ".pdf", ".svg"
_FIGURE_RULES = {
    "report": SuffixRule((".html", ".htm"), "`report` is an HTML page", OptionError),
    "gif": SuffixRule((".gif",), "`gif` is an animated GIF", OptionError),
    "plot": SuffixRule(IMAGE_EXTENSIONS, "`plot` is an image", OptionError),
}
_MAX_LITERAL_ARRAY_SIZE = 100
_MAX_LITERAL_LENGTH = 1000  # characters


def validate_figure_path(kind: str, path: PathLike, *sources: Any) -> None:
    """Apply `validate_output_path` with the extensions of `kind`: "report", "gif" or "plot".

    The extension check also prevents overwriting an output of another kind.
    """
    validate_output_path(path, *sources, rule=_FIGURE_RULES[kind])


def format_python_call(function: str, data: Any, options: Mapping[str, Any]) -> str:
    """Return Python source that calls `fc.<function>` with `data` and `options`.

    A value without a literal form, such as a Dataset, appears as a variable named after its argument.
    """
    arguments = [_format_literal(data) or "data"]
    arguments += [f"{name}={_format_literal(value) or name}" for name, value in options.items()]
    return f"import fieldcast as fc\n\nfc.{function}({', '.join(arguments)})"


def _format_literal(value: Any) -> str | None:
    """Return `value` as Python source, or None if it has no short literal form."""
    if isinstance(value, np.ndarray | np.generic) and value.size <= _MAX_LITERAL_ARRAY_SIZE:
        value = value.tolist()
    if isinstance(value, OsPath):
        return repr(fspath(value))
    if isinstance(value, float) and not np.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(value, str | int | float | range):
        return repr(value)
    if not isinstance(value, dict | list | tuple):
        return None
    text = _format_collection(value)
    return text if text is not None and len(text) <= _MAX_LITERAL_LENGTH else None


def _format_collection(collection: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> str | None:
    """Return `collection` as Python source, or None if any of its keys or items has no literal form."""
    literals = [_format_literal(item) for item in collection]
    if isinstance(collection, dict):
        values = [_format_literal(value) for value in collection.values()]
        literals = [f"{key}: {value}" if key and value else None for key, value in zip(literals, values, strict=True)]
    if None in literals:
        return None
    text = ", ".join(map(str, literals))
    if isinstance(collection, dict):
        return f"{{{text}}}"
    if isinstance(collection, list):
        return f"[{text}]"
    return f"({text},)" if len(collection) == 1 else f"({text})"
