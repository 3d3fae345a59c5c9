"""Collection of the keyword arguments of a public function, and the types that its signature shares with others."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import wraps
from os import PathLike
from typing import TYPE_CHECKING, Any

from fieldcast.core.errors import UnknownOptionError
from fieldcast.core.options import OptionGroup

if TYPE_CHECKING:
    import pandas as pd

type NameOrNames = str | Sequence[str]
type NumberOrNumbers = float | Sequence[float]
type Bounds = str | tuple[float | None, float | None] | Mapping[str, tuple[float | None, float | None]]
type Selection = Mapping[str, Any] | NameOrNames
type Box = Sequence[float] | str
type Period = str | int | slice | Sequence[Any]
type StationTable = str | PathLike[str] | pd.DataFrame


class Unset(Enum):
    """The type of `UNSET`, the default of a parameter for which None is a value of its own."""

    UNSET = "UNSET"

    def __repr__(self) -> str:
        return self.name


UNSET = Unset.UNSET


def collect_options(arguments: Mapping[str, Any], *groups: OptionGroup) -> dict[str, Any]:
    """Return the options of `groups` that the caller gave. `arguments` are the `locals()` of a public function.

    An option was not given if it is `UNSET`, or if it is None and None is not one of its values.
    """
    options = {}
    for group in groups:
        for name, option in group.items():
            value = arguments.get(name, UNSET)
            if value is not UNSET and (value is not None or option.accepts_none):
                options[name] = value
    return options


def suggest_parameters[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a public function so that an unknown keyword raises `UnknownOptionError` with the nearest names.

    Those include the function's own parameters, which the code that validates its `**` parameter does not know.
    """
    parameters = inspect.signature(function).parameters.values()
    parameter_names = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    has_variable_keywords = len(parameter_names) < len(parameters)

    @wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for name in kwargs:
            if name not in parameter_names and not has_variable_keywords:
                raise UnknownOptionError(name, parameter_names, function.__name__)
        try:
            return function(*args, **kwargs)
        except UnknownOptionError as error:
            if error.name in kwargs:
                error.add_caller(function.__name__, parameter_names)
            raise

    return call_function
