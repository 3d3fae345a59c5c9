"""Printing of results to standard output, as text or JSON.

The renderers are imported on use, so that `--help` does not load pandas.
"""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fieldcast.reporting.tables import Part


def print_output(*parts: "Part") -> None:
    """Print each of `parts`, a line of text or a table."""
    from fieldcast.reporting.tables import write_text

    write_text(parts, sys.stdout)


def print_json(**content: Any) -> None:
    """Print `content` as one JSON object. A table or DataFrame becomes a list of its rows."""
    from fieldcast.reporting.tables import render_json

    print(render_json(content))


def print_written_paths(*paths: object) -> None:
    """Print a line for each of `paths` that is not None."""
    print_output(*(f"Wrote {path}." for path in paths if path is not None))
