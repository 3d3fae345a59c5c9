"""The base class of typed option groups, and parsers for list-valued options."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fieldcast.core.errors import OptionError, UnknownOptionError
from fieldcast.core.options import Option

Names = Annotated[tuple[str, ...], BeforeValidator(lambda names: (names,) if isinstance(names, str) else names or ())]
"""A tuple of names that also accepts a single name, which may contain commas."""


def parse_names(value: Any) -> tuple[str, ...]:
    """Convert None, one name, a collection or comma-separated text to a tuple of names.

    Commas in brackets do not separate names, as in `t[level=850, member=1]`.
    """
    if value is None:
        return ()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(str(item).strip() for item in value)
    return tuple(name.strip() for name in re.split(r",(?![^\[]*\])", str(value)) if name.strip())


def parse_numbers(value: Any) -> tuple[Any, ...]:
    """Convert None, a number, an array or command-line text (`1,0,1`, with optional brackets) to a tuple.

    The items are left for the field's type to convert and validate.
    """
    if value is None:
        return ()
    if isinstance(value, str):
        return tuple(re.split(r"[\s,;]+", value.strip("()[] ,")))
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


NameList = Annotated[tuple[str, ...], BeforeValidator(parse_names)]
"""A tuple of names that also accepts comma-separated text."""

T = TypeVar("T")
TupleOf = Annotated[tuple[T, ...], BeforeValidator(parse_numbers)]


StepCount = Annotated[int, Field(ge=1, le=10_000)]


def make_field(option: Option, **constraints: Any) -> Any:
    """Return the pydantic field with the default and description of `option`, and `constraints` such as `ge`."""
    return Field(option.default, description=option.description, **constraints)


class Settings(BaseModel):
    """An immutable group of options that is validated on construction."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        """Validate the user's `values`. Raise `OptionError` if one is unknown or invalid.

        `defaults`, such as a preset, replace the defaults of the fields that they name. They do not count as explicit.
        """
        for name in values:
            if name not in cls.model_fields:
                raise UnknownOptionError(name, cls.model_fields)
        try:
            settings = cls(**select_fields(cls, defaults or {}) | dict(values))
        except ValidationError as error:
            details = error.errors()[0]
            subject = f"{details['loc'][0]}={details['input']!r} is" if details["loc"] else "These options are"
            rule = details["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            raise OptionError(f"{subject} not allowed: {rule}.") from None
        settings.model_fields_set.intersection_update(values)
        return settings

    @property
    def explicit_values(self) -> dict[str, Any]:
        """The fields that were set explicitly, by name."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy in which the fields that were not set explicitly take their values from `defaults`."""
        return self.parse(self.explicit_values, defaults)


def select_fields(settings_class: type[Settings], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `options` that are fields of `settings_class`."""
    return {name: value for name, value in options.items() if name in settings_class.model_fields}
