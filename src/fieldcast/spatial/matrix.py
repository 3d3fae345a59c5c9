"""A serializable sparse matrix, and operations on sparse weights."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csr_array


@dataclass(frozen=True, eq=False, repr=False)
class SparseMatrix:
    """A square CSR matrix. Row i holds the weights of location i on the other locations."""

    values: np.ndarray
    columns: np.ndarray
    row_starts: np.ndarray  # (row + 1,)

    @classmethod
    def from_array(cls, sparse: csr_array | coo_array | np.ndarray) -> "SparseMatrix":
        """Copy `sparse`, with sorted columns and no explicit zeros."""
        csr = csr_array(sparse).astype(np.float64, copy=True)
        csr.sum_duplicates()
        csr.eliminate_zeros()
        return cls(csr.data, csr.indices, csr.indptr)

    @property
    def size(self) -> int:
        return len(self.row_starts) - 1

    @property
    def csr(self) -> csr_array:
        """A SciPy view that shares this matrix's arrays, and must not be modified in place."""
        return csr_array((self.values, self.columns, self.row_starts), shape=(self.size, self.size))

    def __repr__(self) -> str:
        return f"<{self.size} x {self.size} matrix>"


def build_csr_from_rows(columns: np.ndarray, values: np.ndarray, width: int) -> csr_array:
    """Build a CSR matrix of `width` columns from `columns` and `values`, both (row, entry)."""
    starts = np.arange(len(columns) + 1) * columns.shape[1]
    return csr_array((values.ravel(), columns.ravel(), starts), shape=(len(columns), width))


def apply_matrix(matrix: csr_array, values: np.ndarray) -> np.ndarray:
    """Multiply by `matrix` along the last axis of `values`: from (..., column) to (..., row)."""
    return (matrix @ values.reshape(-1, values.shape[-1]).T).T.reshape(*values.shape[:-1], -1)


def normalize_rows(matrix: csr_array) -> csr_array:
    """Scale each nonzero row so that its absolute values sum to 1."""
    totals = abs(matrix).sum(axis=1)
    values = matrix.data / np.where(totals > 0, totals, 1).repeat(np.diff(matrix.indptr))
    return csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def embed_matrix(matrix: csr_array, locations: np.ndarray, size: int) -> csr_array:
    """Embed `matrix`, which is over `locations`, in a `size` by `size` matrix."""
    entries = matrix.tocoo()
    return csr_array((entries.data, (locations[entries.row], locations[entries.col])), shape=(size, size))
