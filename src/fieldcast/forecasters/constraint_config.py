"""The options `bounds` and `conserve`, and their resolution to the channels of a schema."""

import re
from collections.abc import Mapping
from math import inf
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from fieldcast.core.config import Settings, make_field, parse_names, parse_numbers
from fieldcast.core.errors import OptionError, make_unknown_name_error
from fieldcast.core.options import FIT_OPTIONS
from fieldcast.data.schema import Schema

BoundsPair = tuple[float | None, float | None]
NamedBounds = tuple[tuple[str, BoundsPair], ...]
"""The items of a mapping, as a tuple, so that they are identical in a plan, in JSON and in a model file."""

_OFF_KEYWORDS, _ON_KEYWORDS = ("off", "none", "false", "no"), ("auto", "on", "true", "yes")
_TARGET_NAME_PATTERN = re.compile(r"(?:^|[,;\s])\s*([^\s,;:=\[\]]+(?:\[[^\]]*\])?)\s*=")
_BOUNDS_FORMAT_MESSAGE = (
    "it should be (low, high) with None for an open side, a mapping of targets to such pairs, or off"
)


def _is_keyword(value: Any, keywords: tuple[str, ...]) -> bool:
    return isinstance(value, str | bool | None) and str(value).strip().lower() in keywords


def _parse_bounds(value: Any) -> Any:
    if _is_keyword(value, _ON_KEYWORDS):
        return "auto"
    if isinstance(value, str) and "=" in value:
        prefix, *parts = _TARGET_NAME_PATTERN.split(value)
        if prefix or not parts:
            raise ValueError(_BOUNDS_FORMAT_MESSAGE)
        value = dict(zip(parts[::2], parts[1::2], strict=True))
    if isinstance(value, list | tuple) and all(isinstance(item, list | tuple) and len(item) == 2 for item in value):
        value = {str(name): pair for name, pair in value}
    if isinstance(value, Mapping):
        return tuple((str(name), _parse_pair(pair)) for name, pair in value.items())
    return _parse_pair(value)


def _parse_pair(value: Any) -> BoundsPair:
    if _is_keyword(value, _OFF_KEYWORDS):
        return None, None
    sides = re.split("[,:]", value.strip("()[] ")) if isinstance(value, str) else parse_numbers(value)
    try:
        low, high = (
            default if _is_keyword(side, ("", "none")) else float(side)
            for side, default in zip(sides, (-inf, inf), strict=True)
        )
    except (TypeError, ValueError):
        raise ValueError(_BOUNDS_FORMAT_MESSAGE) from None
    if not low < high:
        raise ValueError("the lower bound should be below the upper one")
    return None if low == -inf else low, None if high == inf else high


def _parse_conserve(value: Any) -> Any:
    return _is_keyword(value, _ON_KEYWORDS) if _is_keyword(value, _ON_KEYWORDS + _OFF_KEYWORDS) else parse_names(value)


class ConstraintConfig(Settings):
    """User-specified constraints that every forecast must satisfy, from Python, TOML or the command line."""

    bounds: Annotated[Literal["auto"] | BoundsPair | NamedBounds, BeforeValidator(_parse_bounds)] = make_field(
        FIT_OPTIONS["bounds"]
    )
    conserve: Annotated[bool | tuple[str, ...], BeforeValidator(_parse_conserve)] = make_field(FIT_OPTIONS["conserve"])

    def resolve_bounds(self, schema: Schema) -> dict[str, tuple[float, float]]:
        """Return the explicit bounds by channel. Those of a single level take precedence over its variable's."""
        custom_bounds: Any = self.bounds
        if custom_bounds == "auto":
            return {}
        if custom_bounds and not isinstance(custom_bounds[0], tuple):
            custom_bounds = [(name, custom_bounds) for name in schema.roles.targets]
        return {
            channel: (-inf if low is None else low, inf if high is None else high)
            for name, (low, high) in sorted(custom_bounds, key=lambda item: item[0] not in schema.roles.targets)
            for channel in _resolve_channels(schema, name, None if low is high is None else "bounds")
        }

    def resolve_conserved_channels(self, schema: Schema) -> tuple[str, ...]:
        """Return the channels whose totals are conserved."""
        names = schema.roles.targets if self.conserve is True else self.conserve or ()
        return tuple(
            dict.fromkeys(channel for name in names for channel in _resolve_channels(schema, name, "conserve"))
        )


def _resolve_channels(schema: Schema, name: str, option: str | None) -> list[str]:
    """Return the channels of a target, or of one of its levels. If `option` is set, reject circular targets."""
    for target in schema.targets:
        if name == target.name or name in target.labels:
            if target.is_circular and option:
                raise OptionError(
                    f"{name} is a direction, so `{option}` cannot apply to it.\nName the other targets in `{option}`."
                )
            return target.channels if name == target.name else [name]
    raise make_unknown_name_error(
        "target", name, [name for target in schema.targets for name in (target.name, *target.labels)]
    )
