"""Imports of optional dependencies."""

import re
import sys
from importlib import import_module, metadata
from types import ModuleType

from fieldcast.core.errors import FileError, summarize_exception


def import_optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise `FileError` explaining that `purpose` requires `extra` and how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        state = (
            "is not installed"
            if isinstance(error, ModuleNotFoundError)
            else f"is broken ({summarize_exception(error)})"
        )
        raise FileError(
            f"{purpose} needs {module}, of the extra `{extra}`, which {state}.\n{_format_install_hint(extra)}"
        ) from error


def _format_install_hint(extra: str) -> str:
    """Return a pip command for `extra` that works from any directory and for any installation method.

    It names the current interpreter and the extra's requirements. fieldcast is not on a package index, so installing it
    by name would fail or fetch an unrelated package.
    """
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    if requirements := _get_extra_requirements(extra):
        return f"Run: {python} -m pip install " + " ".join(f'"{requirement}"' for requirement in requirements)
    return f"""In fieldcast's source directory, run: {python} -m pip install ".[{extra}]\""""


def _get_extra_requirements(extra: str) -> list[str]:
    """Return the requirements of `extra`, or an empty list if fieldcast runs from an uninstalled checkout."""
    try:
        lines = metadata.requires("fieldcast") or []
    except metadata.PackageNotFoundError:
        return []
    return [line.partition(";")[0].strip() for line in lines if re.search(f"""extra == ['"]{extra}['"]""", line)]
