"""Tests of the two parsers of list-valued options."""

import numpy as np
import pytest

from fieldcast.core.config import parse_names, parse_numbers


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, ()),
        ("u, v,", ("u", "v")),
        ("t[level=850, member=1],q", ("t[level=850, member=1]", "q")),
        (["Washington, DC", -999], ("Washington, DC", "-999")),
        (-999, ("-999",)),
    ],
)
def test_parse_names_splits_text_only(value, expected):
    assert parse_names(value) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [(None, ()), ("(1, 0;1)", ("1", "0", "1")), (0, (0,)), (np.float64(2), (2,)), (np.arange(2), (0, 1))],
)
def test_parse_numbers_accepts_text_scalars_and_arrays(value, expected):
    assert parse_numbers(value) == expected
