"""Infer the type of a variable from its name and attributes."""

import re
from collections.abc import Mapping
from typing import Any

from fieldcast.io import units

_GRIB_AGGREGATIONS = {"accum": "sum", "max": "maximum", "min": "minimum", "avg": "mean"}
_AMOUNT_PATTERN = re.compile(
    r"precip|(?<!ter)(?<![gtd])rain|snowfall|runoff|evaporation|\b(rr|tp|cp|pr|prcp|prec|ppt)\b"
)
_AMOUNT_UNITS = re.compile(r"|m|mm|cm|in(ch(es)?)?|kgm-2|mofwaterequivalent")
_DIRECTION_PATTERN = re.compile(r"direction\b|\b(wd|mwd|wdir|winddir|dir|drct|bearing|heading)(\d+m?)?\b")


def join_variable_names(name: object, attrs: Mapping[Any, Any]) -> str:
    """Join `name`, `standard_name` and `long_name` into lowercase, space-separated words."""
    names = name, attrs.get("standard_name", ""), attrs.get("long_name", "")
    return re.sub(r"[_.]", " ", " ".join(map(str, names)).lower())


def is_direction(name: object, attrs: Mapping[Any, Any]) -> bool:
    """Return whether the variable is a circular quantity in degrees."""
    unit = units.normalize_units(attrs.get("units", ""))
    degrees = re.fullmatch(r"|(deg(rees?)?|°)(true|n|north)?", unit)
    return bool(degrees and _DIRECTION_PATTERN.search(join_variable_names(name, attrs)))


def infer_aggregation(name: object, attrs: Mapping[Any, Any]) -> str:
    """Return the temporal aggregation method: "sum", "maximum", "minimum", "mean" or "circular mean"."""
    if is_direction(name, attrs):
        return "circular mean"
    unit, description = units.normalize_units(attrs.get("units", "")), join_variable_names(name, attrs)
    cell_methods = re.findall(r"time:(?: \w+:)* (sum|maximum|minimum|mean|point)", str(attrs.get("cell_methods", "")))
    if cell_methods:
        return cell_methods[-1].replace("point", "mean")
    for step_type, method in _GRIB_AGGREGATIONS.items():
        if str(attrs.get("GRIB_stepType")).startswith(step_type):
            return method
    is_amount = (_AMOUNT_PATTERN.search(description) and _AMOUNT_UNITS.fullmatch(unit)) or unit == "jm-2"
    is_state = re.search(r"rate\b|precipitable|type|prob|cover|content", description)
    return "sum" if (is_amount and not is_state) or re.search(r"\bcounts?\b|number of", description) else "mean"
