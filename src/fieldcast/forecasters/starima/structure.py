"""A model's structure, in the form that the kernels take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from fieldcast.core.record import FloatType, Record
from fieldcast.forecasters.starima import kernels
from fieldcast.forecasters.starima.config import Orders, Term
from fieldcast.forecasters.starima.kernels import FORECAST, INPUTS, LAG, ORDER, SIGNAL, SOURCE, E, Y
from fieldcast.forecasters.starima.panel import Panel, SeriesStatistics, build_rows

_SUM_INDICES = {"seasonal_ar": 0, "seasonal_ma": 2}
_MIN_DIAGONAL_ENTRIES = 32
_MAX_TANGENT_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class ModelStructure:
    """The structure of a model. Coefficients are (equation, location, term), with one location if pooled.

    MA terms are added, not subtracted.
    """

    orders: Orders
    matrices: tuple[csr_array, ...]
    series_statistics: SeriesStatistics
    gain: np.ndarray  # (variable, location); this and `resumed_weights` are as in `ImputationOperator`
    resumed_weights: np.ndarray
    dtype: FloatType = np.float64

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of (equation, location)."""
        return self.gain.shape

    @property
    def is_varying(self) -> np.ndarray:
        """The mask of observed, non-constant series, which are those used in estimation."""
        return (self.series_statistics.ranges[: len(self.gain)] > 0) & self.series_statistics.mask

    @cached_property
    def terms(self) -> list[Term]:
        return self.orders.list_terms(len(self.gain), len(self.series_statistics.means) - len(self.gain))

    @cached_property
    def signal_indices(self) -> dict[str, int]:
        """The index of the signal that each kind of term reads."""
        u = 2 if self.orders.seasonal_ar else Y
        w = max(u, E) + 1 if self.orders.seasonal_ma else E
        return {"seasonal_ar": Y, "ar": u, "ma": w, "seasonal_ma": E, "known": INPUTS}

    @property
    def n_signals(self) -> int:
        return max(self.signal_indices.values()) + 1

    @cached_property
    def term_table(self) -> np.ndarray:
        """The terms as the kernels read them: (equation, term, column), with the columns that `kernels` names."""
        equation_count = len(self.gain)
        rows = [
            (
                self.signal_indices[kind],
                source if kind == "known" else (v + source) % equation_count,
                lag,
                order,
                _SUM_INDICES.get(kind, 1),
            )
            for v in range(equation_count)
            for kind, lag, order, source in self.terms
        ]
        return np.array(rows, np.int64).reshape(equation_count, len(self.terms), 5)

    @cached_property
    def operators(self) -> kernels.SparseOperators:
        return _build_operators(self.matrices, self.shape[1], self.dtype)

    @cached_property
    def _transposes(self) -> kernels.SparseOperators:
        return _build_operators([matrix.T.tocsr() for matrix in self.matrices], self.shape[1], self.dtype)

    @cached_property
    def _imputation(self) -> kernels.ImputationOperator:
        """The imputation operator. Its limits only take effect if consecutive imputed values diverge."""
        first_order_weights = self.matrices[0] if self.matrices else csr_array((self.shape[1],) * 2)
        means, ranges = self.series_statistics.means[: len(self.gain)], self.series_statistics.ranges[: len(self.gain)]
        low, high = ((means + sign * 2 * ranges.max(axis=1, keepdims=True)).astype(self.dtype) for sign in (-1, 1))
        indices = first_order_weights.indptr.astype(np.uint32), first_order_weights.indices.astype(np.uint32)
        return kernels.ImputationOperator(
            *indices, np.abs(first_order_weights.data), self.resumed_weights, self.gain, low, high
        )

    def build_panel(self, record: Record, padding: int = 0) -> Panel:
        """Build the panel of an entire differenced `record`."""
        rows = build_rows(record.time_indices, self.orders, max(padding, self.orders.max_lag))
        return self.series_statistics.build_panel(record, *rows, self.n_signals, self.dtype)

    def build_recursion(self, coefficients: np.ndarray, table: np.ndarray | None = None) -> kernels.Recursion:
        """Pair each location's `coefficients` with `table`, which is `term_table` by default."""
        table = self.term_table if table is None else table
        per_location = coefficients.swapaxes(1, 2) * self.series_statistics.is_active[:, None]
        w = self.signal_indices["ma"] if self.orders.seasonal_ma else 0
        return kernels.Recursion(table, np.array(per_location, self.dtype, order="C"), self.signal_indices["ar"], w)

    def run_recursion(self, recursion: kernels.Recursion, panel: Panel, start: int = 0) -> np.ndarray:
        """Compute the errors and impute the gaps of `panel` in place. Return each series' sum of squared errors."""
        return self._advance_recursion(recursion, self._imputation, panel, start)

    def _advance_recursion(
        self, recursion: kernels.Recursion, imputation: kernels.ImputationOperator, panel: Panel, start: int
    ) -> np.ndarray:
        squares, work = np.zeros(self.shape), np.empty((4, kernels.TILE_SIZE), self.dtype)
        arrays = panel.signals, panel.inputs, panel.kinds, panel.states
        kernels.advance_recursion(recursion, self.operators, imputation, *arrays, start, squares, work)
        return squares

    def compute_gradient(
        self, recursion: kernels.Recursion, panel: Panel, grad_errors: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Compute the gradient of a loss whose derivative in each error of the last run is `grad_errors * weights`."""
        if not self.terms:
            return np.zeros((*self.shape, 0))
        arrays = panel.signals, panel.inputs, panel.kinds, panel.states, grad_errors, weights.astype(self.dtype)
        gradient, work = np.zeros(recursion.coefficients.shape), np.empty((5, self.shape[1]), self.dtype)
        ring = np.zeros((recursion.terms[:, :, LAG].max() + 1, len(panel.signals), *self.shape), self.dtype)
        kernels.accumulate_gradient(
            recursion, self.operators, self._transposes, self._imputation, *arrays, gradient, ring, work
        )
        return gradient.swapaxes(1, 2) * self.series_statistics.is_active[..., None]

    def extrapolate_series(self, recursion: kernels.Recursion, past: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Continue the series with zero errors from `past`, the last rows of the signals, to the end of `inputs`."""
        signals = np.empty((len(past), len(inputs), *self.shape), self.dtype)
        signals[:, : past.shape[1]] = past
        kinds = np.full(len(inputs), FORECAST, np.int8)
        self.run_recursion(
            recursion, Panel(kinds, kinds, signals, inputs, np.zeros((0, *self.shape), np.uint8)), past.shape[1]
        )
        return signals[Y, past.shape[1] :]

    def build_regression(self, panel: Panel) -> tuple[np.ndarray, Panel]:
        """Return the term table that regresses y on all terms, as if they read y and e directly, with `panel`."""
        table = self.term_table.copy()
        table[:, :, SIGNAL] = [{"known": INPUTS, "ma": E, "seasonal_ma": E}.get(term.kind, Y) for term in self.terms]
        response = [[(Y, v, 0, 0, 0)] for v in range(len(table))]
        return np.concatenate([table, response], axis=1), panel

    def iter_linearized_regressions(self, coefficients: np.ndarray, panel: Panel) -> Iterator[tuple[np.ndarray, Panel]]:
        """Yield regressions of the last run's errors on their derivatives in each term, for chunks of rows.

        A derivative is the recursion itself, driven by that term's regressor. All equations are driven at once,
        so effects on other variables are ignored, as are effects on other locations unless the model is pooled.
        """
        term_count, max_lag = len(self.terms), self.orders.max_lag
        pooled, has_gaps = coefficients.shape[1] == 1, len(panel.states) > 0
        propagated_terms = [
            k
            for k, term in enumerate(self.terms)
            if not term.source
            and (pooled or not term.spatial_lag)
            and self.signal_indices[term.kind] >= (Y if has_gaps else E)
        ]
        factors = np.concatenate([coefficients[..., propagated_terms], -np.ones_like(coefficients[..., :1])], axis=-1)
        recursions = []
        for k in range(term_count):
            table = np.ascontiguousarray(self.term_table[:, [*propagated_terms, k]])
            table[:, -1, SIGNAL] = INPUTS
            recursions.append(self.build_recursion(factors, table))
        unlimited = np.full(self.shape, np.inf, self.dtype)
        imputation = self._imputation._replace(gain=self.gain * pooled, low=-unlimited, high=unlimited)
        table = np.zeros((self.shape[0], term_count + 1, 5), np.int64)
        table[:, :, SIGNAL] = [*(E + self.n_signals * np.arange(term_count)), INPUTS]
        table[:, :, SOURCE], table[:, :, ORDER] = np.arange(self.shape[0])[:, None], 0
        chunk_size = max(2 * max_lag, 8, _MAX_TANGENT_VALUES // (max(term_count, 1) * self.n_signals * self.gain.size))
        tangents = np.zeros((term_count, self.n_signals, max_lag, *self.shape), self.dtype)
        for start in range(max_lag, len(panel.kinds), chunk_size):
            rows = slice(start - max_lag, start + chunk_size)
            kinds = panel.kinds[rows].copy()
            kinds[:max_lag] = kernels.PADDING
            previous_tangents = tangents[:, :, -max_lag:]
            tangents = np.zeros((*tangents.shape[:2], len(kinds), *self.shape), self.dtype)
            tangents[:, :, :max_lag] = previous_tangents
            flat = tangents.reshape(-1, *tangents.shape[2:])
            panel_chunk = Panel(panel.time_indices[rows], kinds, flat, panel.signals[E, rows], panel.states[rows])
            for recursion, signals, term in zip(recursions, tangents, self.terms, strict=True):
                is_input = term.kind == "known"
                forcing = panel.inputs[rows] if is_input else panel.signals[self.signal_indices[term.kind], rows]
                self._advance_recursion(
                    recursion, imputation, replace(panel_chunk, signals=signals, inputs=forcing), max_lag
                )
            yield table, panel_chunk


def _build_operators(matrices: Sequence[csr_array], size: int, dtype: FloatType) -> kernels.SparseOperators:
    """Split each of `matrices` into dense diagonals and a CSR remainder."""
    bands = [0]
    offsets, diagonals, columns, values = [], [], [], []
    entry_count = 0
    starts: list[np.ndarray] = [np.zeros((0, size + 1))]
    for matrix in matrices:
        coo_matrix = matrix.tocoo()
        shifts = coo_matrix.col.astype(np.int64) - coo_matrix.row
        is_dense = np.bincount(shifts + size, minlength=2 * size) >= max(_MIN_DIAGONAL_ENTRIES, size // 5)
        is_banded, dense_offsets = is_dense[shifts + size], np.flatnonzero(is_dense) - size
        dense = np.zeros((len(dense_offsets), size), dtype)
        dense[np.searchsorted(dense_offsets, shifts[is_banded]), coo_matrix.row[is_banded]] = coo_matrix.data[is_banded]
        remainder = csr_array(
            (coo_matrix.data[~is_banded], (coo_matrix.row[~is_banded], coo_matrix.col[~is_banded])), shape=matrix.shape
        )
        bands.append(bands[-1] + len(dense_offsets))
        offsets.append(dense_offsets)
        diagonals.append(dense)
        starts.append(remainder.indptr[None] + entry_count)
        entry_count += remainder.nnz
        columns.append(remainder.indices)
        values.append(remainder.data)
    return kernels.SparseOperators(
        np.array(bands, np.int64),
        np.concatenate([[], *offsets]).astype(np.int64),
        np.concatenate([np.zeros((0, size), dtype), *diagonals]),
        np.concatenate(starts).astype(np.uint32),
        np.concatenate([[], *columns]).astype(np.uint32),
        np.concatenate([[], *values]).astype(dtype),
    )
