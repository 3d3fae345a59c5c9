"""Custom spatial weight matrices: parsing, validation, and alignment with the data's locations.

With a single matrix, higher orders give equal weights to the locations two and three links away. On a grid, an
unlabeled matrix may cover all cells or only the observed ones. Weight on a location that was never observed is
redistributed over the rest of its row.
"""

import csv
import os
from dataclasses import dataclass
from io import StringIO
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, diags_array, issparse

from fieldcast.core.errors import FileError, OptionError, format_list, summarize_exception
from fieldcast.core.geometry import Geometry
from fieldcast.core.text import convert_to_utf8, normalize_text
from fieldcast.runtime.atomic_write import PathLike, expand_user_path
from fieldcast.spatial.matrix import SparseMatrix, embed_matrix, normalize_rows


@dataclass(frozen=True, eq=False, repr=False)
class CustomWeights:
    """One matrix per spatial order, starting at order 1, each with optional station labels."""

    matrices: tuple[SparseMatrix, ...]
    labels: tuple[np.ndarray | None, ...]

    @classmethod
    def from_value(cls, value: Any) -> "CustomWeights":
        """Build from an array, a sparse matrix, a DataFrame or a CSV path, or from a list of those."""
        matrices, labels = zip(*map(_parse_matrix, value if _is_matrix_sequence(value) else [value]), strict=True)
        return cls(matrices, labels)

    def align(self, geometry: Geometry) -> list[csr_array]:
        """Return the matrices reordered and restricted to the observed locations of `geometry`."""
        aligned = []
        for matrix, labels in zip(self.matrices, self.labels, strict=True):
            locations = _map_rows_to_locations(matrix.size, labels, geometry)
            _check_entries(matrix, labels)
            aligned.append(_restrict_to_observed(embed_matrix(matrix.csr, locations, geometry.size), geometry.mask))
        return aligned

    def __repr__(self) -> str:
        return format_list(self.matrices)


def _is_matrix_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 3 and len(value) > 0
    if not isinstance(value, list | tuple) or not value:
        return False
    first = value[0]
    if isinstance(first, list | tuple):
        return any(isinstance(row, list | tuple | np.ndarray) for row in first)
    return isinstance(first, str | os.PathLike) or getattr(first, "ndim", 0) == 2


def _parse_matrix(value: Any) -> tuple[SparseMatrix, np.ndarray | None]:
    """Convert `value` to a square matrix and its labels, if it has any."""
    if isinstance(value, str | os.PathLike):
        value = _read_csv(value)
    if hasattr(value, "to_pandas") and getattr(value, "ndim", 0) == 2:
        value = value.to_pandas()
    values, labels = _extract_labels(value) if isinstance(value, pd.DataFrame) else (value, None)
    return SparseMatrix.from_array(_validate_square(values)), labels


def _check_entries(matrix: SparseMatrix, labels: np.ndarray | None) -> None:
    """Raise `OptionError` for non-finite or diagonal weights. Called after the size check, which fails more often."""
    entries = matrix.csr.tocoo()
    names = np.arange(matrix.size) if labels is None else labels
    for is_invalid, rule, remedy in (
        (
            ~np.isfinite(entries.data),
            "every weight must be a finite number",
            "Put 0 where locations are not neighbours.",
        ),
        (
            entries.row == entries.col,
            "its diagonal must be 0",
            "Set it to 0: a location's own past is spatial order 0.",
        ),
    ):
        if is_invalid.any():
            index = is_invalid.argmax()
            position = f"row {names[entries.row[index]]}, column {names[entries.col[index]]}"
            raise OptionError(f"weights has {entries.data[index]:g} in {position}, but {rule}.\n{remedy}")


def _validate_square(values: Any) -> Any:
    remedy = "Provide a numeric row and column for each location, or a weight type such as inverse-distance."
    try:
        values = values if issparse(values) else np.asarray(values)
        if values.dtype.kind not in "biufOU":
            raise TypeError(f"it holds {values.dtype} values")
        values = values.astype(float)
    except (TypeError, ValueError) as error:
        raise OptionError(f"weights is not a matrix of numbers: {summarize_exception(error)}.\n{remedy}") from None
    if values.ndim != 2 or values.shape[0] != values.shape[1] or not values.shape[0]:
        raise OptionError(f"weights has the shape {values.shape}, but must be a square matrix.\n{remedy}")
    return values


def _read_csv(path: PathLike) -> pd.DataFrame | np.ndarray:
    """Read a weight matrix from the CSV file `path`.

    It has a header if it has one more row than columns, and row and column labels if its first cell is not numeric.
    """
    remedy = "Provide a CSV file in UTF-8, with a row and a column for each location."
    try:
        text = StringIO(convert_to_utf8(str(path), expand_user_path(path).read_bytes(), remedy).decode(), newline=None)
        cells = pd.read_csv(text, header=None, sep=None, engine="python", dtype=str, keep_default_na=False)
    except (OSError, ValueError, csv.Error) as error:
        raise FileError(f"Cannot read the weights in {path}: {summarize_exception(error)}.\n{remedy}") from error
    cells = _convert_decimal_commas(cells.fillna("").map(normalize_text))
    cells = cells.loc[cells.ne("").any(axis=1), cells.ne("").any(axis=0)]  # drop blank rows and columns
    table = cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1)
    if len(cells) == cells.shape[1] + 1:
        return table.reset_index(drop=True)
    if pd.to_numeric(cells.iloc[:1, 0], errors="coerce").isna().all():
        return table.iloc[:, 1:].set_axis(list(table.iloc[:, 0]), axis=0)
    return cells.to_numpy()


def _convert_decimal_commas(cells: pd.DataFrame) -> pd.DataFrame:
    """Replace decimal commas with points, unless every comma could be a thousands separator (1,234).

    Such ambiguous cells are later rejected as non-numeric.
    """
    if not pd.Series(cells.to_numpy().ravel()).str.fullmatch(r"-?0,\d+|-?\d+,(\d{1,2}|\d{4,})").any():
        return cells
    return cells.replace(r"^(-?\d+),(\d+(?:[eE][-+]?\d+)?)$", r"\1.\2", regex=True)


def _extract_labels(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the values, with columns ordered like the rows, and the labels. One axis may be unlabeled."""
    if isinstance(frame.index, pd.RangeIndex) and frame.shape[1] == len(frame) + 1 > 1:
        names = frame.iloc[:, 0].astype(str)
        if set(names) == set(frame.columns[1:].astype(str)):
            frame = frame.iloc[:, 1:].set_axis(list(names), axis=0)
    if frame.shape[0] != frame.shape[1]:
        return frame.to_numpy(), None
    labeled_axes = [axis for axis in frame.axes if not isinstance(axis, pd.RangeIndex)] or frame.axes
    rows, columns = labeled_axes[0].astype(str), labeled_axes[-1].astype(str)
    if mismatched := [*rows[rows.duplicated()], *rows.symmetric_difference(columns)]:
        labels = dict.fromkeys(label or "an empty label" for label in mismatched)
        raise OptionError(
            f"weights does not have exactly one row and one column for {format_list(labels, 10)}.\n"
            "Label the rows and the columns with the same stations, or label neither."
        )
    return frame.to_numpy()[:, columns.get_indexer(rows)], rows.to_numpy(str)


def _map_rows_to_locations(size: int, labels: np.ndarray | None, geometry: Geometry) -> np.ndarray:
    """Return the location index of each matrix row."""
    if labels is not None:
        return _match_labels(labels, geometry)
    observed = np.flatnonzero(geometry.mask)
    if size not in (geometry.size, len(observed)):
        detail = f", of which {len(observed)} have values" if len(observed) < geometry.size else ""
        raise OptionError(
            f"weights is {size} x {size}, but the data has {geometry.size} locations{detail}.\n"
            "Provide a row and a column for each location, in the data's order."
        )
    return np.arange(size) if size == geometry.size else observed


def _match_labels(labels: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Return the location index of each of `labels`, which must include all observed stations."""
    stations = np.empty(0, str) if geometry.names is None else geometry.names
    index = {name: location for location, name in enumerate(stations)}
    if unknown_names := [label for label in labels if label not in index]:
        if np.array_equal(labels, np.arange(len(labels)).astype(str)):  # pandas' default index
            return _map_rows_to_locations(len(labels), None, geometry)
        raise OptionError(
            f"weights names {format_list(unknown_names, 10)}, but the data's stations are "
            f"{format_list(stations, 10)}.\n"
            "Use those labels, or remove the labels and use the data's order."
        )
    locations = np.array([index[label] for label in labels])
    if len(missing := np.setdiff1d(np.flatnonzero(geometry.mask), locations)):
        raise OptionError(
            f"weights has no row and column for {format_list(stations[missing], 10)}.\n"
            "Add them. Zeros leave a station without neighbours."
        )
    return locations


def _restrict_to_observed(matrix: csr_array, mask: np.ndarray) -> csr_array:
    """Restrict `matrix` to `mask`, redistributing each row's dropped weight in proportion to its absolute weights."""
    observed = np.flatnonzero(mask)
    submatrix = matrix[observed][:, observed]
    dropped_weight = (matrix @ (~mask).astype(float))[observed]
    return csr_array(submatrix + diags_array(dropped_weight) @ normalize_rows(abs(submatrix)))
