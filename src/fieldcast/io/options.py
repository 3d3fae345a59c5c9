"""Options of `read` and of the grid and table readers."""

import codecs
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pandas as pd
from pandas.tseries.frequencies import to_offset
from pydantic import BeforeValidator, ConfigDict, field_validator

from fieldcast.core.config import NameList, Names, Settings, make_field, parse_names, parse_numbers
from fieldcast.core.options import FORMAT_OPTIONS, READ_OPTIONS
from fieldcast.io.resampling import RESTART_HOURS_ATTRIBUTE

_VARIABLE_NAME_OPTIONS = ("amounts", "states", "deaccumulate")


class GridOptions(Settings):
    """Options of the grid readers. Inapplicable options are ignored, because a saved model reuses them on new data."""

    axes: tuple[str, ...] | None = make_field(READ_OPTIONS["axes"])
    start: str | None = make_field(READ_OPTIONS["start"])
    step: str | None = make_field(READ_OPTIONS["step"])
    date_pattern: str | None = make_field(FORMAT_OPTIONS["date_pattern"])
    variable_name: str | None = make_field(FORMAT_OPTIONS["variable_name"])
    overlap: Literal["first", "last"] | None = make_field(FORMAT_OPTIONS["overlap"])

    @field_validator("axes", mode="before")
    @classmethod
    def _split_axes(cls, axes: Any) -> Any:
        return re.findall(r"[^\s,()]+", axes) if isinstance(axes, str) else axes

    @field_validator("axes")
    @classmethod
    def _validate_axes(cls, axes: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if axes is not None and (not axes or len(set(axes)) < len(axes)):
            raise ValueError("it should give each axis its own name, as in time,y,x")
        return axes

    @field_validator("start", mode="before")
    @classmethod
    def _validate_start(cls, start: Any) -> str | None:
        if start is None:
            return None
        if not re.match(r"\d{4}", str(start)) or pd.isna(pd.to_datetime(str(start), format="ISO8601", errors="coerce")):
            raise ValueError("it should be a date such as 2020-01-31 or 2020-01-31T06:00")
        return str(start)

    @field_validator("step", mode="before")
    @classmethod
    def _validate_step(cls, step: Any) -> str | None:
        if step is None:
            return None
        # A bare number has no unit, and "1m" could be a minute or a month.
        if not re.fullmatch(r"[\d.\s]*m?", str(step), re.IGNORECASE):
            for parse in (lambda text: text, pd.to_timedelta):
                with suppress(ValueError, TypeError):
                    offset: Any = to_offset(parse(step))
                    if offset.n > 0:
                        return offset.freqstr
        raise ValueError("it should be a time step such as 5min, 6h, 1D, 1MS (months) or 1YS (years)")

    @field_validator("date_pattern")
    @classmethod
    def _validate_date_pattern(cls, pattern: str | None) -> str | None:
        if pattern is not None and (not re.search("%[Yy]", pattern) or re.search("%(?![YymdjHMSb])", pattern)):
            raise ValueError("it should contain %Y or %y, and may contain %m, %b, %d, %j, %H, %M and %S")
        return pattern


class TableOptions(Settings):
    """Options of the table readers."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    stations: Path | pd.DataFrame | None = make_field(READ_OPTIONS["stations"])
    dayfirst: bool | None = make_field(READ_OPTIONS["dayfirst"])
    decimal: Literal[".", ","] | None = make_field(FORMAT_OPTIONS["decimal"])
    encoding: str | None = make_field(FORMAT_OPTIONS["encoding"])
    time_column: str | None = make_field(FORMAT_OPTIONS["time_column"])
    station_column: str | None = make_field(FORMAT_OPTIONS["station_column"])
    columns_are: Literal["stations", "variables"] | None = make_field(FORMAT_OPTIONS["columns_are"])
    ignore_columns: NameList = make_field(FORMAT_OPTIONS["ignore_columns"])
    missing: NameList = make_field(FORMAT_OPTIONS["missing"])
    sheet: str | None = make_field(FORMAT_OPTIONS["sheet"])

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name.removesuffix("-sig")
        except LookupError:
            raise ValueError("it should name an encoding, such as utf-8 or cp1252") from None


def _parse_selection(raw_value: Any) -> Any:
    """Parse a mapping, "level=850", or a list of such strings. Multiple values are comma-separated."""
    if isinstance(raw_value, Mapping):
        return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in raw_value.items()}
    items = raw_value if isinstance(raw_value, list | tuple | set) else filter(None, [raw_value])
    pairs = [str(item).partition("=") for item in items]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("it should look like level=850")
    return {name.strip(): list(parse_names(values)) if "," in values else values for name, _, values in pairs}


def _parse_period(raw_value: Any) -> Any:
    """Parse a pair, a slice, "2020-01/2020-06" (either bound may be empty), or a single year, month or day."""
    if raw_value is None:
        return None
    if isinstance(raw_value, slice):
        raw_value = raw_value.start, raw_value.stop
    bounds = raw_value if isinstance(raw_value, list | tuple) else str(raw_value).split("/")
    bounds = bounds * 2 if len(bounds) == 1 else bounds
    return tuple(None if bound in (None, "") else str(bound).strip() for bound in bounds)


def _parse_box(raw_value: Any) -> Any:
    if raw_value is None:
        return None
    numbers = parse_numbers(raw_value)
    if len(numbers) != 4:
        raise ValueError("it should be four numbers: west, south, east, north")
    return numbers


class ReadOptions(GridOptions, TableOptions):
    """All options of `read`."""

    variables: Names = make_field(READ_OPTIONS["variables"])
    select: Annotated[dict[str, Any], BeforeValidator(_parse_selection)] = make_field(READ_OPTIONS["select"])
    box: Annotated[tuple[float, float, float, float] | None, BeforeValidator(_parse_box)] = make_field(
        READ_OPTIONS["box"]
    )
    period: Annotated[tuple[str | None, str | None] | None, BeforeValidator(_parse_period)] = make_field(
        READ_OPTIONS["period"]
    )
    resample: str | None = make_field(READ_OPTIONS["resample"])
    amounts: Names = make_field(READ_OPTIONS["amounts"])
    states: Names = make_field(READ_OPTIONS["states"])
    restarts: dict[str, tuple[float, ...]] = make_field(FORMAT_OPTIONS["restarts"])
    deaccumulate: Names = make_field(READ_OPTIONS["deaccumulate"])

    def with_variables(self, variables: tuple[str, ...]) -> Self:
        """Return a copy that reads only `variables`."""
        return self.model_copy(update={"variables": variables})

    def get_persistent_options(self, attrs: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Return the options that also apply to later data, plus the detected restart hours of running totals.

        `attrs` are the attributes of the variables as read. The hours are stored because a short dry period would not
        reveal a running total.
        """
        options = self.model_dump(include=self.model_fields_set - {"variables", "period", "start", "step", "stations"})
        options |= {
            key: tuple(name for name in options[key] if name in attrs)
            for key in _VARIABLE_NAME_OPTIONS
            if key in options
        }
        restart_hours = {
            name: variable_attrs[RESTART_HOURS_ATTRIBUTE]
            for name, variable_attrs in attrs.items()
            if RESTART_HOURS_ATTRIBUTE in variable_attrs
        }
        if restart_hours and (self.resample or self.deaccumulate):
            options["restarts"] = {name: tuple(map(float, parse_names(hours))) for name, hours in restart_hours.items()}
        return options
