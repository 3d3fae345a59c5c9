"""Compiled kernels for the recursion of a space-time ARMA model, its adjoint, and its normal equations.

A model is a table of terms. Each multiplies a signal, some steps back and under a weight matrix, by a coefficient per
location, and adds that to one of three sums. With `y` the series and `e` its errors:

    e = y - (seasonal AR) - (AR, inputs and MA) - (seasonal MA)
    u = y - (seasonal AR)        is what the AR terms read
    w = e + (seasonal MA)        is what the MA terms read

so the seasonal and the ordinary polynomials multiply without being expanded. Here MA terms are added.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

SIGNAL, SOURCE, LAG, ORDER, SUM = range(5)  # the columns of a table of terms
INPUTS, Y, E = -1, 0, 1  # signals; u and w follow where the model has them
PADDING, CONDITIONING, FITTED, FORECAST = range(4)  # row kinds: zeros; conditioned on; has an error; to be forecast
COUNTED, RESUMED, MISSING = range(3)  # value states: its error is in the loss; it follows a gap; it is missing

TILE_SIZE = 512
"""The number of locations that are processed together, small enough for the L1 cache."""

_JIT_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}}
compile_kernel = njit(**_JIT_OPTIONS)
_compile_without_refcounts = njit(**_JIT_OPTIONS, _nrt=False)
"""Disables reference counting of array slices, which for few locations takes three times as long as the sums.

Such a kernel cannot allocate, so its caller passes in work arrays.
"""

_compile_inline = njit(inline="always")


class SparseOperators(NamedTuple):
    """Sparse matrices, each stored as its dense diagonals, which vectorize, plus the remainder in CSR format."""

    bands: np.ndarray  # where each matrix's diagonals begin
    offsets: np.ndarray
    diagonals: np.ndarray  # (diagonal, row)
    starts: np.ndarray  # (matrix, row + 1)
    columns: np.ndarray
    values: np.ndarray


class ImputationOperator(NamedTuple):
    """Imputes a missing value as its forecast plus `gain` times its observed neighbors' mean error, within limits.

    The error at the first value after a gap includes the errors within the gap, so it is scaled by `resumed_weights`.
    """

    starts: np.ndarray
    neighbors: np.ndarray
    weights: np.ndarray
    resumed_weights: np.ndarray  # (variable,)
    gain: np.ndarray  # (variable, location), as are the limits
    low: np.ndarray
    high: np.ndarray


class Recursion(NamedTuple):
    """A table of terms and their coefficients, in the form that the kernels take."""

    terms: np.ndarray  # (equation, term, column)
    coefficients: np.ndarray  # (equation, term, location)
    u: int  # which signal is u, or 0 if it is the same as y
    w: int  # likewise, or 0 if it is the same as e


@_compile_inline
def _add_product(out: np.ndarray, x: np.ndarray, matrices: SparseOperators, matrix: int, first: int, last: int) -> None:
    """Add rows `first` to `last` of the product of matrix number `matrix` and `x` to `out`."""
    for band in range(matrices.bands[matrix], matrices.bands[matrix + 1]):
        offset = matrices.offsets[band]
        a, b = max(first, -offset), min(last, len(x) - offset)
        if a < b:
            sums = out[a - first : b - first]
            weights = matrices.diagonals[band, a:b]
            x_slice = x[a + offset : b + offset]
            for i in range(b - a):
                sums[i] += weights[i] * x_slice[i]
    starts, columns, values = matrices.starts[matrix, first : last + 1], matrices.columns, matrices.values
    if starts[0] < starts[-1]:
        for i in range(last - first):
            total = 0.0
            for entry in range(starts[i], starts[i + 1]):
                total += values[entry] * x[columns[entry]]
            out[i] += total


@_compile_inline
def _compute_regressor(
    out: np.ndarray,
    term: np.ndarray,
    row: int,
    signals: np.ndarray,
    inputs: np.ndarray,
    matrices: SparseOperators,
    first: int,
    last: int,
) -> None:
    """Write the regressor of `term` at `row`, for locations `first` to `last`, to `out`."""
    back, source = row - term[LAG], term[SOURCE]
    x = inputs[back, source] if term[SIGNAL] == INPUTS else signals[term[SIGNAL], back, source]
    if term[ORDER]:
        for i in range(last - first):
            out[i] = 0
        _add_product(out, x, matrices, term[ORDER] - 1, first, last)
    else:
        local_values = x[first:last]
        for i in range(last - first):
            out[i] = local_values[i]


@_compile_without_refcounts
def _sum_observed_weights(imputation: ImputationOperator, states: np.ndarray, location: int) -> float:
    """Return the total weight of the observed neighbors of `location`."""
    total = 0.0
    for entry in range(imputation.starts[location], imputation.starts[location + 1]):
        total += imputation.weights[entry] * (states[imputation.neighbors[entry]] != MISSING)
    return total


@_compile_without_refcounts
def advance_recursion(
    recursion: Recursion,
    matrices: SparseOperators,
    imputation: ImputationOperator,
    signals: np.ndarray,
    inputs: np.ndarray,
    kinds: np.ndarray,
    states: np.ndarray,
    start: int,
    squares: np.ndarray,
    work: np.ndarray,
) -> None:
    """Compute `signals`, (signal, row, variable, location), from row `start`, and add the squared errors to `squares`.

    `states` has no rows if nothing is missing. `work` is (4, TILE_SIZE).
    """
    terms, location_count, sums, value = recursion.terms, signals.shape[3], work[:3], work[3]
    for row in range(start, len(kinds)):
        kind = kinds[row]
        for v in range(len(terms) if kind != PADDING else 0):
            for first in range(0, location_count, TILE_SIZE):
                last = min(first + TILE_SIZE, location_count)
                count = last - first
                for i in range(count):
                    sums[0, i] = sums[1, i] = sums[2, i] = 0
                for k in range(terms.shape[1]):
                    _compute_regressor(value, terms[v, k], row, signals, inputs, matrices, first, last)
                    total, factors = sums[terms[v, k, SUM]], recursion.coefficients[v, k, first:last]
                    for i in range(count):
                        total[i] += factors[i] * value[i]
                y = signals[Y, row, v, first:last]
                e = signals[E, row, v, first:last]
                square_sums = squares[v, first:last]
                for i in range(count):
                    value[i] = sums[0, i] + sums[1, i] + sums[2, i]
                if kind != FITTED:
                    for i in range(count):
                        e[i] = 0
                        y[i] = value[i] if kind == FORECAST else y[i]
                elif len(states):
                    state, resumed_weight = states[row, v, first:last], imputation.resumed_weights[v]
                    for i in range(count):
                        y[i] = value[i] if state[i] == MISSING else y[i]
                        e[i] = (y[i] - value[i]) * (resumed_weight if state[i] == RESUMED else 1)
                        square_sums[i] += e[i] * e[i] if state[i] == COUNTED else 0
                else:
                    for i in range(count):
                        e[i] = y[i] - value[i]
                        square_sums[i] += e[i] * e[i]
                u, w = signals[recursion.u, row, v, first:last], signals[recursion.w, row, v, first:last]
                for i in range(count if recursion.u else 0):
                    u[i] = sums[0, i]
                for i in range(count if recursion.w else 0):
                    w[i] = sums[2, i]
            y, e = signals[Y, row, v], signals[E, row, v]
            if kind == FITTED and len(states):
                _impute_row(imputation, v, states[row, v], y, e)
            if recursion.u:
                u = signals[recursion.u, row, v]
                for i in range(location_count):
                    u[i] = y[i] - u[i]
            if recursion.w:
                w = signals[recursion.w, row, v]
                for i in range(location_count):
                    w[i] += e[i]


@_compile_without_refcounts
def _impute_row(imputation: ImputationOperator, v: int, states: np.ndarray, y: np.ndarray, e: np.ndarray) -> None:
    """Impute the missing values in one row of `y`, and their errors in `e`, in place."""
    for i in range(len(y)):
        if states[i] == MISSING:
            total = 0.0
            for entry in range(imputation.starts[i], imputation.starts[i + 1]):
                j = imputation.neighbors[entry]
                total += imputation.weights[entry] * e[j] if states[j] != MISSING else 0.0
            if total:
                e[i] = imputation.gain[v, i] * total / _sum_observed_weights(imputation, states, i)
            y[i] = min(max(y[i] + e[i], imputation.low[v, i]), imputation.high[v, i])


@_compile_without_refcounts
def _backpropagate_imputation(
    imputation: ImputationOperator,
    v: int,
    states: np.ndarray,
    y: np.ndarray,
    grad_y: np.ndarray,
    grad_e: np.ndarray,
    out: np.ndarray,
) -> None:
    """Apply the adjoint of `_impute_row`: write the loss gradient with respect to each value's forecast to `out`."""
    for i in range(len(y)):
        if states[i] == MISSING:
            out[i] = grad_y[i] if imputation.low[v, i] < y[i] < imputation.high[v, i] else 0
            weight = _sum_observed_weights(imputation, states, i)
            if weight:
                grad_per_weight = (out[i] + grad_e[i]) * imputation.gain[v, i] / weight
                for entry in range(imputation.starts[i], imputation.starts[i + 1]):
                    if states[imputation.neighbors[entry]] != MISSING:
                        grad_e[imputation.neighbors[entry]] += imputation.weights[entry] * grad_per_weight
    for i in range(len(y)):
        if states[i] != MISSING:
            out[i] = -grad_e[i] * (imputation.resumed_weights[v] if states[i] == RESUMED else 1)


@_compile_without_refcounts
def accumulate_gradient(
    recursion: Recursion,
    matrices: SparseOperators,
    transposes: SparseOperators,
    imputation: ImputationOperator,
    signals: np.ndarray,
    inputs: np.ndarray,
    kinds: np.ndarray,
    states: np.ndarray,
    grad_errors: np.ndarray,
    weights: np.ndarray,
    grad_coefficients: np.ndarray,
    grad_signals: np.ndarray,
    work: np.ndarray,
) -> None:
    """Add the gradient of a loss with respect to the coefficients to `grad_coefficients`.

    The gradient with respect to each counted error is `weights * grad_errors`. `grad_signals` is a zero-initialized
    ring buffer, (maximum lag + 1, signal, variable, location). `work` is (5, location).
    """
    terms, location_count, depth = recursion.terms, signals.shape[3], len(grad_signals)
    grad_sums, value, scaled = work[:3], work[3], work[4]
    for row in range(len(kinds) - 1, -1, -1):
        grad_row = grad_signals[row % depth]
        for v in range(len(terms) if kinds[row] != PADDING else 0):
            grad_y = grad_row[Y, v]
            grad_e = grad_row[E, v]
            grad_u = grad_row[recursion.u, v]
            grad_w = grad_row[recursion.w, v]
            grad_forecast = grad_sums[1]
            for i in range(location_count if recursion.u else 0):
                grad_y[i] += grad_u[i]
            for i in range(location_count if recursion.w else 0):
                grad_e[i] += grad_w[i]
            row_grad_errors, weight = grad_errors[row, v], weights[v]
            if kinds[row] == CONDITIONING:
                grad_forecast[:] = 0
            elif len(states):
                state = states[row, v]
                for i in range(location_count):
                    grad_e[i] += weight[i] * row_grad_errors[i] if state[i] == COUNTED else 0
                _backpropagate_imputation(imputation, v, state, signals[Y, row, v], grad_y, grad_e, grad_forecast)
            else:
                for i in range(location_count):
                    grad_forecast[i] = -grad_e[i] - weight[i] * row_grad_errors[i]
            for i in range(location_count if recursion.u else 0):
                grad_sums[0, i] = grad_forecast[i] - grad_u[i]
            for i in range(location_count if recursion.w else 0):
                grad_sums[2, i] = grad_forecast[i] + grad_w[i]
            for k in range(terms.shape[1]):
                term, grad_sum = terms[v, k], grad_sums[terms[v, k, SUM]]
                for first in range(0, location_count, TILE_SIZE):
                    last = min(first + TILE_SIZE, location_count)
                    _compute_regressor(value, term, row, signals, inputs, matrices, first, last)
                    total, grad_tile = grad_coefficients[v, k, first:last], grad_sum[first:last]
                    for i in range(last - first):
                        total[i] += grad_tile[i] * value[i]
                if term[SIGNAL] > Y or (term[SIGNAL] == Y and len(states)):
                    grad_lagged = grad_signals[(row - term[LAG]) % depth, term[SIGNAL], term[SOURCE]]
                    factors = recursion.coefficients[v, k]
                    if term[ORDER]:
                        for i in range(location_count):
                            scaled[i] = factors[i] * grad_sum[i]
                        _add_product(grad_lagged, scaled, transposes, term[ORDER] - 1, 0, location_count)
                    else:
                        for i in range(location_count):
                            grad_lagged[i] += factors[i] * grad_sum[i]
        for signal in range(len(grad_row)):
            for v in range(len(terms)):
                finished_grad = grad_row[signal, v]
                for i in range(location_count):
                    finished_grad[i] = 0


@_compile_without_refcounts
def add_products(
    terms: np.ndarray,
    matrices: SparseOperators,
    signals: np.ndarray,
    inputs: np.ndarray,
    kinds: np.ndarray,
    states: np.ndarray,
    tiles: np.ndarray,
    products: np.ndarray,
    coefficients: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
    values: np.ndarray,
) -> None:
    """Add the product of each pair of terms to the lower triangle of `products`: (equation, term, term, location).

    The last term is the response. `tiles` are the location ranges that `products` covers. If `scores`,
    (row, equation, term), has rows, each term is first multiplied by the error under `coefficients`, and its sum over
    locations, weighted by `weights`, is added to `scores`. `values` is a work array of shape (term, TILE_SIZE).
    """
    term_count = terms.shape[1]
    offset = 0
    for range_start, range_stop in tiles:
        for first in range(range_start, range_stop, TILE_SIZE):
            last = min(first + TILE_SIZE, range_stop)
            count = last - first
            for v in range(len(terms)):
                for row in range(len(kinds)):
                    if kinds[row] != FITTED:
                        continue
                    for k in range(term_count):
                        _compute_regressor(values[k], terms[v, k], row, signals, inputs, matrices, first, last)
                    if len(states):
                        state = states[row, v, first:last]
                        for k in range(term_count):
                            for i in range(count):
                                values[k, i] *= state[i] == COUNTED
                    if len(scores):
                        _accumulate_scores(
                            values, coefficients[v, :, first:last], weights[v, first:last], scores[row, v]
                        )
                    for a in range(term_count):
                        for b in range(a + 1):
                            total = products[v, a, b, offset : offset + count]
                            for i in range(count):
                                total[i] += values[a, i] * values[b, i]
            offset += count


@_compile_inline
def _accumulate_scores(values: np.ndarray, coefficients: np.ndarray, weights: np.ndarray, scores: np.ndarray) -> None:
    """Multiply each regressor in `values` by the error in place, and add its weighted sum to `scores`."""
    error = values[-1]
    for k in range(len(scores)):
        for i in range(len(weights)):
            error[i] -= coefficients[k, i] * values[k, i]
    for k in range(len(scores)):
        total = 0.0
        for i in range(len(weights)):
            values[k, i] *= error[i]
            total += weights[i] * values[k, i]
        scores[k] += total
