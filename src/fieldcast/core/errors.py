"""User-facing errors. Each message states the invalid value, the rule and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class FieldcastError(Exception):
    """The base class of all errors caused by input or options."""


class FileError(FieldcastError):
    """A file cannot be found, read or written."""


class DataError(FieldcastError):
    """The data is invalid or insufficient for the request."""


class OptionError(FieldcastError):
    """An option is unknown, or its value is not allowed."""


class ClusterError(FieldcastError):
    """A Dask cluster is unreachable, or cannot run the computation."""


class ExportError(FieldcastError):
    """A model cannot be exported as an ONNX graph that reproduces its forecast."""


def format_list(names: Iterable[object], max_count: int = 40) -> str:
    """Join up to `max_count` of `names` with commas, and count the rest. Return "none" if there are none."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix or "none"


def find_nearest_names(name: object, valid_names: Iterable[object]) -> list[object]:
    """Return up to three of `valid_names` that resemble `name`, the nearest first. Case is ignored."""
    names = {str(valid_name).lower(): valid_name for valid_name in valid_names}
    return [names[match] for match in get_close_matches(str(name).lower(), names)]


def _format_suggestion(nearest_names: list[object]) -> str:
    return f"Did you mean {' or '.join(map(repr, nearest_names))}?"


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[object]) -> OptionError:
    """Build the error for an unknown `name`, which suggests the nearest of `valid_names` and lists them all."""
    valid_names = list(dict.fromkeys(valid_names))
    nearest_names = find_nearest_names(name, valid_names)
    hint = f" {_format_suggestion(nearest_names)}" if nearest_names else ""
    return OptionError(f"There is no {kind} {name!r}.{hint}\nChoose from: {format_list(valid_names, 60)}.")


class UnknownOptionError(OptionError):
    """A function or model has no option `name`. The message gives the nearest of `valid_names`, or else `remedy`."""

    def __init__(self, name: str, valid_names: Iterable[str], subject: str = "", remedy: str = "") -> None:
        self.name, self.valid_names, self.subject, self.remedy = name, list(valid_names), subject, remedy
        super().__init__(name, self.valid_names, subject, remedy)

    def add_caller(self, caller_name: str, parameter_names: Iterable[str]) -> None:
        """Also suggest the caller's own parameters, and name the caller unless the message has a subject."""
        self.subject = self.subject or caller_name
        self.valid_names.extend(parameter_names)

    def __str__(self) -> str:
        nearest_names = find_nearest_names(self.name, set(self.valid_names) - {self.name})
        hint = _format_suggestion(nearest_names) if nearest_names else self.remedy or f"Remove `{self.name}`."
        return f"{self.subject or 'This call'} has no option {self.name!r}.\n{hint}"


def summarize_exception(error: BaseException) -> str:
    """Return the first line of the message of `error`, truncated to 200 characters."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0].rstrip(".")[:200]


def format_failure(error: Exception) -> str:
    """Return the reason for a model's failure as one line."""
    if isinstance(error, FieldcastError):
        return " ".join(str(error).splitlines())
    if isinstance(error, MemoryError):
        return f"It ran out of memory ({summarize_exception(error)})." if str(error) else "It ran out of memory."
    return f"{type(error).__name__}: {summarize_exception(error)}."
