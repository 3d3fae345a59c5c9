"""Load text files, workbooks, Parquet files and DataFrames as tables.

For text, charset-normalizer detects the encoding, CleverCSV detects the separator, and Arrow parses.
"""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fieldcast.core.errors import DataError, FileError, make_unknown_name_error, summarize_exception
from fieldcast.core.optional import import_optional
from fieldcast.core.text import convert_to_utf8, normalize_text
from fieldcast.io.options import TableOptions
from fieldcast.io.tables import column_aliases, limits
from fieldcast.io.tables.header import HEADER_SEARCH_ROWS, Header, find_header
from fieldcast.io.tables.table import RawTable, log

_BLOCK_BYTES = 2**23  # must exceed the longest line


WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
TEXT_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
AMBIGUOUS_TEXT_SUFFIXES = (".txt", ".dat", ".tab", ".txt.gz", ".dat.gz")  # in a directory, these may be documentation


type TableSource = Path | pd.DataFrame | pd.Series


def load_tables(item: TableSource, options: TableOptions) -> list[RawTable]:
    """Load the tables in `item`, dropping empty rows and `options.ignore_columns`."""
    tables = _from_file(item, options) if isinstance(item, Path) else [_from_frame(pd.DataFrame(item), "The DataFrame")]
    ignored = {column_aliases.normalize_name(name) for name in options.ignore_columns}
    return [
        _drop_empty_rows(
            table.drop_columns(name for name in table.columns if column_aliases.normalize_name(name) in ignored)
        )
        for table in tables
    ]


def _from_file(path: Path, options: TableOptions) -> list[RawTable]:
    stem = normalize_text(Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem)
    try:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            return list(_from_workbook(path, stem, options.sheet))
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return [_from_parquet(path, stem)]
        return [read_text(path, stem, options.encoding)]
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, csv.Error, pa.ArrowException) as error:
        raise _make_read_error(path, error) from error


def _make_read_error(path: Path, error: Exception) -> FileError:
    return FileError(
        f"{path} cannot be read as a table ({summarize_exception(error)}).\nCheck the path, or export it again."
    )


def read_text(path: Path, stem: str, encoding: str | None) -> RawTable:
    """Read the delimited text file `path`, detecting its separator and header. Every column is text."""
    label = str(path)
    content = convert_to_utf8(label, _read_bytes(path), "Name its encoding with `encoding`.", encoding)
    separator = _detect_separator(head := _read_first_lines(content))
    if separator == " ":  # columns aligned with spaces
        content = re.sub(rb"(?m)^ +| +(?=[ \r\n]|\Z)", b"", content)
        head = _read_first_lines(content)
    rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in head]
    header = find_header(label, rows, separator)
    widths = [len(row) for row in rows[header.body_start :] if "".join(row).strip()]
    if not widths:
        raise DataError(f"{label} has a header, but no rows.\nExport it again.")
    width = len(header.names) if len(header.names) in widths else widths[0]
    if any(header.names[width:]):
        width = len(header.names)
    start = len("".join(head[: header.body_start]).encode())
    columns, lines = _parse_body(label, pa.py_buffer(content)[start:], separator, width, header.body_start)
    table = header.build_table(label, stem, columns, lines)
    table.separator = separator
    if content.find(b'"', start) >= 0:
        _check_quotes(table)
    return table


def _check_quotes(table: RawTable) -> None:
    """Reject an unclosed quote in the last column, which absorbs the following rows without a parse error."""
    for name in list(table.columns)[-1:]:
        row = rf"[\r\n]([^\r\n]*[{table.separator}]){{{min(len(table.columns) - 1, 100)}}}"
        spans_rows = pc.match_substring_regex(table.columns[name], row).fill_null(False).to_numpy()
        table.reject_rows(name, spans_rows, "one cell", "Close or remove its quote.")


def _read_bytes(path: Path) -> bytes:
    size = path.stat().st_size
    limits.check_limit(str(path), size, limits.MAX_BYTES, "bytes")
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    max_bytes, content = limits.compute_max_uncompressed_bytes(size), io.BytesIO()
    with gzip.open(path) as stream:
        while content.write(stream.read(_BLOCK_BYTES)):
            limits.check_limit(str(path), content.tell(), max_bytes, "bytes once unpacked")
    return content.getvalue()


def _read_first_lines(content: bytes) -> list[str]:
    lines = islice(
        re.finditer(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", memoryview(content)[: 2 * _BLOCK_BYTES]), HEADER_SEARCH_ROWS
    )
    return [str(line[0], "utf-8", "ignore") for line in lines]  # the last line may end mid-character


def _detect_separator(head: list[str]) -> str:
    """Detect the separator from the last lines of `head`, which follow any preamble."""
    from clevercsv import Detector

    lines = [re.sub("[ \0]+", " ", line[:300]).strip(" \r\n") for line in head if re.search(r"\w", line)]
    separators = [candidate for candidate in ";\t|," if candidate in "".join(lines[-3:])] or [" "]
    dialect = Detector().detect("\n".join(lines[-12:]), delimiters=separators)
    return dialect.delimiter if dialect and dialect.delimiter in separators else separators[0]


def _parse_body(
    label: str, body: pa.Buffer, separator: str, width: int, header_line_count: int
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Return every column as text, and the line number of each row."""
    skipped: list[int] = []
    invalid_rows = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f"{separator} \t\x1a`") and not row.text.startswith("#"):
            invalid_rows.append(row)
            return "error"
        skipped.append(row.number - 1)
        return "skip"

    try:
        parsed = _read_arrow_table(body, separator, width, None)
    except pa.ArrowInvalid:
        try:
            parsed = _read_arrow_table(body, separator, width, handle_invalid_row)
        except pa.ArrowInvalid:
            if not invalid_rows:
                raise
            raise DataError(
                f"{label}, line {header_line_count + invalid_rows[0].number} has "
                f"{invalid_rows[0].actual_columns} cells, not {width}: "
                f"{invalid_rows[0].text[:60]!r}.\nFix or remove that line."
            ) from None
    lines = np.arange(header_line_count + 1, header_line_count + 1 + len(parsed) + len(skipped), dtype=np.uint32)
    return parsed.columns, np.delete(lines, skipped) if skipped else lines


def _read_arrow_table(
    body: pa.Buffer, separator: str, width: int, handle_invalid_row: Callable[..., str] | None
) -> pa.Table:
    """Parse `body` with Arrow. With `handle_invalid_row` it runs on one thread, since threads lose line numbers."""
    columns = [str(index) for index in range(width)]
    if body.size < _BLOCK_BYTES:
        # Arrow's threads may release a small buffer only at exit, which aborts the process if Python owns it.
        (copy := pa.BufferOutputStream()).write(body)
        body = copy.getvalue()
    return pyarrow.csv.read_csv(
        body,
        pyarrow.csv.ReadOptions(column_names=columns, use_threads=not handle_invalid_row, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=handle_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(columns, pa.string()), null_values=["", " "], strings_can_be_null=True
        ),
    )


def _from_parquet(path: Path, stem: str) -> RawTable:
    import pyarrow.parquet

    with path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        limits.check_limit(str(path), file.metadata.num_rows * file.metadata.num_columns, limits.MAX_VALUES, "cells")
        return _from_frame(file.read().to_pandas(), str(path), stem)


def _from_workbook(path: Path, stem: str, sheet: str | None) -> Iterator[RawTable]:
    calamine = import_optional("python_calamine", "excel", f"Reading {path.name}")
    if zipfile.is_zipfile(path):
        _check_workbook_size(path)
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise make_unknown_name_error("sheet", sheet, book.sheet_names)
            sheets = {name: _read_sheet_cells(book, name) for name in ([sheet] if sheet else book.sheet_names)}
    except calamine.CalamineError as error:
        raise _make_read_error(path, error) from error
    sheets = {name: rows for name, rows in sheets.items() if rows}
    tabular = {name: rows for name, rows in sheets.items() if len(rows[0]) > 1}
    if not tabular:
        raise DataError(f"{path} has no sheet with two columns or more.\nPut times and values in separate columns.")
    for name, rows in sheets.items():
        if name not in tabular:
            log.warning("%s: skipped the sheet %s (one column).", path, name)
        elif len(tabular) > 1:
            yield _from_sheet(rows, f"{path}, sheet {name}", name)
        else:
            yield _from_sheet(rows, str(path), stem)


def _read_sheet_cells(book: Any, name: str) -> list[list[Any]]:
    """Read the sheet `name`, preserving errors such as #DIV/0!, which would otherwise become empty cells."""
    return book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False, preserve_errors=True)


def _check_workbook_size(path: Path) -> None:
    """Reject oversized workbooks. Calamine allocates a sheet's bounding box, so one distant cell can exhaust memory."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        limits.check_limit(
            str(path), size, limits.compute_max_uncompressed_bytes(path.stat().st_size), "bytes once unpacked"
        )
        for member in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            with archive.open(member) as sheet:
                corner = re.search(rb'dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', sheet.read(4096))
            if corner:
                columns = reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, corner[1], 0)
                limits.check_limit(str(path), columns * int(corner[2]), limits.MAX_SHEET_CELLS, "cells in a sheet")


def _from_sheet(rows: list[list[Any]], label: str, stem: str) -> RawTable:
    texts = [[_format_cell(cell) for cell in row] for row in rows]
    header = find_header(label, texts[:HEADER_SEARCH_ROWS])
    body = texts[header.body_start :]
    columns = [pa.chunked_array([[cell or None for cell in cells]], pa.string()) for cells in zip(*body, strict=True)]
    table = header.build_table(label, stem, columns, np.arange(header.body_start, len(rows)) + 1)
    table.line_term = "row"
    return table


def _format_cell(cell: object) -> str:
    """Format `cell` as text. Three decimals are padded to four, so the point is not read as a thousands separator."""
    if isinstance(cell, float):
        return re.sub(r"\.\d{3}$", r"\g<0>0", str(cell).removesuffix(".0"))
    return str(getattr(cell, "value", cell)).strip()  # an error cell has its text, such as #DIV/0!, as its value


def _from_frame(frame: pd.DataFrame, label: str, stem: str = "") -> RawTable:
    if frame.columns.nlevels > 1:
        raise DataError(f"{label} has several levels of column names.\nMove the stations' level to rows with `stack`.")
    limits.check_limit(label, frame.shape[1], limits.MAX_COLUMNS, "columns")
    columns = [(normalize_text(str(name)), values) for name, values in frame.items()]
    for level, name in enumerate(frame.index.names):
        index = frame.index.get_level_values(level)
        is_row_counter = name is None and frame.index.nlevels == 1 and index.dtype.kind in "iu"
        if not is_row_counter and name not in frame.columns:
            default_name = _get_default_index_name(index, level)
            if default_name in frame.columns:
                default_name = ""
            columns.insert(level, (str(name or default_name), pd.Series(index)))
    header = Header([], [name for name, _ in columns], [], 0)
    table = header.build_table(label, stem, [_to_arrow_column(values) for _, values in columns], np.arange(len(frame)))
    table.line_term = "row"
    return table


def _get_default_index_name(index: pd.Index, level: int) -> str:
    """Return the column name for an unnamed level of a DataFrame's index, or "" if its role is unknown."""
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
        return "time"
    return "station" if level else ""


def _to_arrow_column(values: pd.Series) -> pa.ChunkedArray:
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    if values.dtype.kind not in "biufM":
        values = values.astype("string")
    column = pa.array(values, from_pandas=True)
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _drop_empty_rows(table: RawTable) -> RawTable:
    is_empty = np.ones(len(table), bool)
    for column in table.columns.values():
        if not column.null_count:
            is_empty[:] = False
            break
        is_empty &= column.is_null().to_numpy()
    if is_empty.all():
        raise DataError(f"{table.label} has no rows of data.\nExport it again.")
    return table.take_rows(np.flatnonzero(~is_empty)) if is_empty.any() else table
