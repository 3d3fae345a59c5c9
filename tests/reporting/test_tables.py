import io
import json
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

from fieldcast.core.text import format_number, format_p_value
from fieldcast.reporting.tables import Column, Table, render_html, render_json, render_text, write_text

FRAME = pd.DataFrame({"rmse": [1.23456, np.nan], "count": [7, 12000]}, pd.Index(["var", "linear"], name="model"))
MARKUP = '[bold]<img src="x" onerror="run()">[/x] :smile: &amp;'


class HtmlContent(HTMLParser):
    """The tags and the text of an HTML fragment, as a browser would parse them."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1.23456, "1.235"),
        (0.5, "0.5000"),
        (-0.0, "0.000"),
        (999.94, "999.9"),
        (999.96, "1,000"),
        (-123456.7, "-123,457"),
        (1.5e-7, "1.500e-07"),
        (2e12, "2.000e+12"),
        (np.inf, "inf"),
        (np.nan, ""),
        (None, ""),
    ],
)
def test_format_number_keeps_four_significant_digits(value, expected):
    assert format_number(value) == expected


def test_format_p_value_gives_an_upper_bound_for_small_values():
    assert [format_p_value(value) for value in (0.0204, 0.0009, np.nan)] == ["0.020", "<0.001", ""]
    assert [format_p_value(value, is_labeled=True) for value in (0.0204, 0.0009)] == ["p=0.020", "p<0.001"]


def test_render_text_aligns_numbers_right_and_text_left():
    assert render_text([Table.from_frame(FRAME, "Errors"), "Done."]).splitlines() == [
        "Errors",
        "model     rmse   count",
        "─" * 22,
        "var      1.235       7",
        "linear           12000",
        "",
        "Done.",
    ]


def test_write_text_uses_ascii_rules_on_an_ascii_stream():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    write_text([Table.from_frame(FRAME)], stream)
    stream.flush()
    assert b"1.235" in stream.buffer.getvalue()


def test_render_json_keeps_full_precision_and_hidden_columns():
    table = Table.from_frame(FRAME, hidden=["count"])
    expected = [{"model": "var", "rmse": 1.23456, "count": 7}, {"model": "linear", "rmse": None, "count": 12000}]
    assert json.loads(render_json({"table": table, "frame": FRAME})) == {"table": expected, "frame": expected}
    assert "count" not in render_text([table])


def test_render_html_has_the_cells_of_the_text():
    content = HtmlContent(render_html([Table.from_frame(FRAME, "Errors")]))
    assert content.texts == ["model", "rmse", "count", "var", "1.235", "7", "linear", "12000", "Errors"]


def test_renderers_do_not_interpret_markup():
    parts = [MARKUP, Table([{"name": MARKUP}], [Column.from_text("name", MARKUP)], MARKUP)]
    content = HtmlContent(render_html(parts))
    assert content.texts == [MARKUP] * 4
    assert "img" not in content.tags
    assert render_text(parts).count(MARKUP) == 4


def test_truncate_states_how_many_rows_there_are():
    table = Table.from_frame(FRAME, "Errors.")
    assert table.truncate(2) == table
    assert [row["model"] for row in table.truncate(1).rows] == ["var"]
    assert table.truncate(1).caption == "Errors. These are the first 1 of 2 rows."


def test_from_matrix_accepts_labels_that_equal_its_heading():
    matrix = pd.DataFrame([[1.0, 2.0]], pd.Index(["a"], name="lead"), ["lead", "label"])
    content = HtmlContent(render_html([Table.from_matrix("lead", matrix)]))
    assert content.texts == ["lead", "lead", "label", "a", "1.000", "2.000"]
