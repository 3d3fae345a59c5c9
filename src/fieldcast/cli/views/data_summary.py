"""Terminal output of `inspect`."""

import shlex
from collections.abc import Iterator
from typing import Any

from fieldcast.reporting.tables import Column, Part, Row, Table


def describe_data(summary: dict[str, Any], paths: list[str], read_options: dict[str, Any]) -> Iterator[Part]:
    """Yield the time axis, grid and variables in `summary`, and a suggested `forecast` command."""
    yield from _describe_time_axis(summary["time"])
    yield f"grid: {summary['grid']}"
    for name, dimension in summary["dimensions"].items():
        extent = f" from {dimension['first']} to {dimension['last']}" if "first" in dimension else ""
        yield f"  {name}: {dimension['size']}{extent}"
    columns = [
        Column.from_text("variable"),
        Column.from_text("long_name", "name"),
        Column.from_text("units"),
        Column("dimensions", lambda row: ", ".join(row["dims"]), is_numeric=False),
        Column("missing", _format_missing_fraction),
        Column.from_numbers("min"),
        Column.from_numbers("max"),
    ]
    yield ""
    yield Table([variable | {"variable": name} for name, variable in summary["variables"].items()], columns)
    if (suggested_options := summary["next"]) is None:
        return
    if "target" in suggested_options:
        yield from (f"The target {suggested_options['target']} was inferred: use --target to select another.", "")
    flags = _iter_flags(read_options | suggested_options)
    yield f"Next: {shlex.join(['fieldcast', 'forecast', *paths, *flags, '-o', 'forecast.nc'])}"


def _describe_time_axis(time: dict[str, Any]) -> Iterator[str]:
    yield f"time: {time['steps']} steps from {time['first']} to {time['last']}"
    if "problem" in time:
        yield f"  {time['problem']}"
    else:
        gaps = f"{time['missing_steps']} steps missing in {time['holes']} gaps" if time["holes"] else "no gaps"
        yield f"  step {time['step']}, {time['calendar']} calendar, {gaps}"


def _format_missing_fraction(row: Row) -> str:
    if "missing" not in row:
        return ""
    return f"{row['missing']:.1%}{' (sampled)' if row['sampled'] else ''}"


def _iter_flags(options: dict[str, Any]) -> Iterator[str]:
    """Yield `options` as command-line flags. A list repeats its flag."""
    for name, values in options.items():
        flag = name.replace("_", "-")
        for value in values if isinstance(values, list) else [values]:
            if value is True:
                yield f"--{flag}"
            elif value is False:
                yield f"--no-{flag}"
            else:
                yield f"--{flag}={value}"
