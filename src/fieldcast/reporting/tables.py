"""The table model, and its renderers for the terminal, JSON and HTML.

A table keeps its rows as unformatted values, which JSON exposes. Its columns select and format what people read.
Every renderer treats a string as text, since names come from users' files.
"""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from html import escape
from io import StringIO
from typing import Any, TextIO, cast

import numpy as np
import pandas as pd
import rich.box
import rich.console
import rich.table

from fieldcast.core.text import format_number

_REDIRECTED_WIDTH = 200  # characters, for output that is not a terminal

type Row = dict[str, Any]
"""The values of a row by key, with None for a missing value."""


def to_rows(frame: pd.DataFrame) -> list[Row]:
    """Return the rows of `frame`, including its index unless that is unnamed."""
    values = frame.reset_index(drop=frame.index.names == [None]).astype(object)
    return cast(list[Row], values.where(values.notna(), None).to_dict("records"))


def format_cell(value: object) -> str:
    """Format a float with `format_number`, None as an empty string, and anything else with `str`."""
    if value is None:
        return ""
    if isinstance(value, float | np.floating):
        return format_number(float(value))
    return str(value)


@dataclass(frozen=True)
class Column:
    """A displayed column. `format_row` returns its cell in a row. A numeric column is right-aligned."""

    heading: str
    format_row: Callable[[Row], str]
    is_numeric: bool = True

    @classmethod
    def from_numbers(
        cls, key: str, heading: str | None = None, format_value: Callable[[Any], str] = format_cell
    ) -> "Column":
        """Show the number at `key`, under `heading` or else `key`. A missing value is an empty cell."""

        def format_row(row: Row) -> str:
            value = row.get(key)
            return "" if value is None else format_value(value)

        return cls(key.replace("_", " ") if heading is None else heading, format_row)

    @classmethod
    def from_text(cls, key: str, heading: str | None = None) -> "Column":
        """Show the text at `key`, under `heading` or else `key`."""
        column = cls.from_numbers(key, heading)
        return cls(column.heading, column.format_row, is_numeric=False)


@dataclass(frozen=True)
class Table:
    """Rows of values, and the columns that display them.

    Attributes
    ----------
    rows
        All values, including those that no column shows.
    columns
        The displayed columns.
    caption
        A description of the table.
    highlighted_row
        The index of a row to emphasize in HTML.
    section_starts
        The indices of the rows that follow a horizontal rule in text.
    """

    rows: Sequence[Row]
    columns: Sequence[Column]
    caption: str = ""
    highlighted_row: int | None = None
    section_starts: Collection[int] = ()

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, caption: str = "", hidden: Collection[str] = ()) -> "Table":
        """Show any named index of `frame` and each of its columns, except those in `hidden`."""
        frame = frame.reset_index(drop=frame.index.names == [None])
        columns = []
        for key, dtype in frame.dtypes.items():
            if key not in hidden:
                build_column = Column.from_numbers if dtype.kind in "iuf" else Column.from_text
                columns.append(build_column(str(key), str(key)))
        return cls(to_rows(frame), columns, caption)

    @classmethod
    def from_matrix(
        cls, heading: str, matrix: pd.DataFrame, caption: str = "", section_starts: Collection[int] = ()
    ) -> "Table":
        """Show `matrix` with its index under `heading`. Its labels may be any names, even one equal to `heading`."""
        keys = [str(index) for index in range(matrix.shape[1])]
        rows = to_rows(matrix.set_axis(keys, axis=1).rename_axis("label"))
        columns = [Column.from_numbers(key, str(label)) for key, label in zip(keys, matrix.columns, strict=True)]
        return cls(rows, [Column.from_text("label", heading), *columns], caption, section_starts=section_starts)

    def truncate(self, max_rows: int) -> "Table":
        """Return a table of at most the first `max_rows` rows, with a caption that says if any were omitted."""
        if len(self.rows) <= max_rows:
            return self
        note = f"These are the first {max_rows} of {len(self.rows):,} rows."
        return replace(self, rows=self.rows[:max_rows], caption=f"{self.caption} {note}".lstrip())


type Part = str | Table
"""An element of a document: a line of text or a table. An empty string separates paragraphs."""


def write_text(parts: Iterable[Part], stream: TextIO) -> None:
    """Write `parts` to `stream`, with a blank line after each table. Cells wrap to fit a terminal."""
    console = rich.console.Console(file=stream, markup=False, highlight=False, emoji=False, force_jupyter=False)
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    for part in parts:
        if isinstance(part, str):
            console.print(part, soft_wrap=True)
            continue
        if part.caption:
            console.print(part.caption, soft_wrap=True)
        console.print(_to_rich_table(part))
        console.print()


def render_text(parts: Iterable[Part]) -> str:
    """Return `parts` as plain text."""
    stream = StringIO()
    write_text(parts, stream)
    return stream.getvalue().rstrip()


def _to_rich_table(table: Table) -> rich.table.Table:
    result = rich.table.Table(box=rich.box.HORIZONTALS, show_edge=False, pad_edge=False, header_style="")
    for column in table.columns:
        result.add_column(column.heading, justify="right" if column.is_numeric else "left", overflow="fold")
    for index, row in enumerate(table.rows):
        if index in table.section_starts:
            result.add_section()
        result.add_row(*(column.format_row(row) for column in table.columns))
    return result


def render_json(content: object) -> str:
    """Return `content` as strict JSON. A table or DataFrame becomes its rows, and NaN and infinity become null."""
    lenient_json = json.dumps(content, default=_to_json_value)
    return json.dumps(json.loads(lenient_json, parse_constant=lambda _: None), indent=2)


def _to_json_value(value: object) -> object:
    if isinstance(value, Table):
        return list(value.rows)
    if isinstance(value, pd.DataFrame):
        return to_rows(value)
    if isinstance(value, np.generic):
        return value.item()
    return str(value)  # such as a path or a date


def render_html(parts: Iterable[Part]) -> str:
    """Return `parts` as an HTML fragment, with all text escaped."""
    elements = []
    for part in parts:
        if isinstance(part, Table):
            elements.append(_render_html_table(part))
        elif part:
            elements.append(f"<p>{escape(part)}</p>")
    return "\n".join(elements)


def _render_html_table(table: Table) -> str:
    header = "".join(_render_html_cell("th", column.heading, column) for column in table.columns)
    lines = ["<figure>", '<div class="table" tabindex="0"><table>', f"<thead><tr>{header}</tr></thead>", "<tbody>"]
    for index, row in enumerate(table.rows):
        cells = "".join(_render_html_cell("td", column.format_row(row), column) for column in table.columns)
        attributes = ' class="highlighted"' if index == table.highlighted_row else ""
        lines.append(f"<tr{attributes}>{cells}</tr>")
    lines += ["</tbody>", "</table></div>"]
    if table.caption:
        lines.append(f"<figcaption>{escape(table.caption)}</figcaption>")
    return "\n".join([*lines, "</figure>"])


def _render_html_cell(tag: str, text: str, column: Column) -> str:
    scope = ' scope="col"' if tag == "th" else ""
    alignment = ' class="number"' if column.is_numeric else ""
    return f"<{tag}{scope}{alignment}>{escape(text)}</{tag}>"
