"""Write a forecast as a long CSV table, for `pandas.read_csv` and spreadsheets."""

import codecs
import gzip
import re
from io import BufferedIOBase
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import xarray as xr

from fieldcast.io.writers.metadata import format_values
from fieldcast.io.writers.table import FlatColumn, LongTable

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
_MAX_REPEATED_CRS_LENGTH = 100
"""The definition of a CRS without an EPSG code takes up to a kilobyte, far more than the rest of a row."""


def check_forecast(forecast: xr.Dataset) -> None:
    """Accept any forecast."""


def write_forecast(forecast: xr.Dataset, path: Path) -> None:
    with path.open("wb") as file:
        _write_table(LongTable.from_forecast(forecast), file)


def write_gzipped(forecast: xr.Dataset, path: Path) -> None:
    with gzip.open(path, "wb", compresslevel=1) as file:
        _write_table(LongTable.from_forecast(forecast), file)


def _write_table(table: LongTable, file: BufferedIOBase) -> None:
    columns = {
        _escape_formula(name): FlatColumn(column.dims, _format_cells(column.values))
        for name, column in table.columns.items()
    }
    constants = {_escape_formula(name): _escape_formula(value) for name, value in table.constants.items()}
    long_constants = {
        name: value
        for name, value in constants.items()
        if name.rstrip("_") == "crs" and len(value) > _MAX_REPEATED_CRS_LENGTH
    }
    labels = [
        cell for column in columns.values() if column.values.type == pa.string() for cell in column.values.to_pylist()
    ]
    if not all(str(text).isascii() for text in (*columns, *constants.values(), *labels)):
        file.write(codecs.BOM_UTF8)  # without it, Excel assumes a Windows encoding
    placeholders = dict.fromkeys(long_constants, "as in the first row")
    batches = LongTable(table.sizes, columns, constants | placeholders).iter_batches()
    first = next(batches)
    head = first.slice(0, 1)
    for name, value in long_constants.items():
        head = head.set_column(head.schema.get_field_index(name), name, pa.array([value]))
    pyarrow.csv.write_csv(head, file)
    pyarrow.csv.write_csv(first.slice(1), file, pyarrow.csv.WriteOptions(include_header=False))
    for batch in batches:
        pyarrow.csv.write_csv(batch, file, pyarrow.csv.WriteOptions(include_header=False))


def _format_cells(values: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(values.type):
        return pa.array(format_values(values.to_numpy(zero_copy_only=False), " "))  # spreadsheets do not parse a T
    if values.type == pa.string():
        return pa.array([text and _escape_formula(text) for text in values.to_pylist()], pa.string())
    return values


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula, even if quoted."""
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
