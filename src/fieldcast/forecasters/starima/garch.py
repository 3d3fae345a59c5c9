"""GARCH(1,1) variances of errors whose unconditional variance is 1 (Bollerslev, 1986, with variance targeting).

h[t] = 1 - alpha - beta + alpha e[t-1]^2 + beta h[t-1], where h[0] = 1 and h stands in for a missing e^2.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numba import njit

from fieldcast.core.errors import DataError
from fieldcast.forecasters.starima.kernels import compile_kernel

_INITIAL_COEFFICIENTS = ((0.05, 0.9), (0.02, 0.97), (0.1, 0.6), (0.1, 0.0))  # (alpha, beta); there may be local optima
_UPPER_BOUND = -np.log(1e-4)
_MAX_PASSES = 200
_TOLERANCE = 1e-6  # on the gain in deviance, so about a thousandth of a standard error
_NEGLIGIBLE_WEIGHT = 1e-6
_MAX_MEMORY_STEPS = 4000
_BLOCK_SIZE = 128  # the number of series whose state fits in the L1 cache
_LOG_INTERVAL = 16  # variances are multiplied for this many steps per logarithm, which would dominate the run time


# The rows of `_accumulate_block`'s table. A suffix marks a derivative in alpha or beta, D is the deviance, and
# SCALE is h' / h^2, which corrects the scores for the estimated scale of the series.
_D, _D_A, _D_B, _D_AA, _D_AB, _D_BB, _OUTER_AA, _OUTER_AB, _OUTER_BB, _SCALE_A, _SCALE_B, _COUNT = range(12)
_ERROR, _ALPHA, _BETA, _MEAN_SCALE_A, _MEAN_SCALE_B, _PRODUCT, _EXCESS, _H_A, _H_B, _H_AA, _H_AB, _H_BB = range(12, 24)
_SUM_COUNT = 12
_ROW_COUNT = 24

type Derivatives = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For each fit: the deviance, and its gradient and Hessian in (alpha, beta)."""


@dataclass(frozen=True, eq=False)
class Garch:
    """GARCH(1,1) coefficients, each (variable, location), or (variable, 1) if pooled.

    Standard errors are NaN for an estimate on the boundary of the parameter space.
    """

    alpha: np.ndarray
    beta: np.ndarray
    alpha_error: np.ndarray
    beta_error: np.ndarray

    @classmethod
    def fit(cls, errors: np.ndarray, pooled: bool) -> "Garch":
        """Fit `errors`, (step, variable, location) with NaN gaps, by Gaussian quasi-maximum likelihood.

        Standard errors are Bollerslev and Wooldridge's (1992), clustered by step if `pooled`. They allow for each
        series having been scaled by its own standard deviation (Francq, Horváth and Zakoïan, 2011).
        """
        return cls(
            *np.stack([_fit_variable(errors[:, variable], pooled) for variable in range(errors.shape[1])], axis=1)
        )

    def forecast_variance_ratios(self, errors: np.ndarray, rows: np.ndarray, horizon: int) -> np.ndarray:
        """Return the expected h after `errors[:row]` for each of the sorted `rows`: (row, lead, variable, location)."""
        alpha, beta = (np.broadcast_to(coefficient, errors.shape[1:]).copy() for coefficient in (self.alpha, self.beta))
        decay = (self.alpha + self.beta) ** np.arange(horizon)[:, None, None]
        excess_variances = _compute_excess_variances(errors, np.asarray(rows, np.int64), alpha, beta)
        ratios = excess_variances[:, None] * decay.astype(errors.dtype)
        ratios += 1
        return ratios

    @property
    def memory_steps(self) -> int:
        """The number of steps after which the initial variance is negligible, even if all of them are missing."""
        persistence = np.max(self.alpha + self.beta, initial=_NEGLIGIBLE_WEIGHT)
        return int(min(np.ceil(np.log(_NEGLIGIBLE_WEIGHT) / np.log(persistence)), _MAX_MEMORY_STEPS))


def _fit_variable(errors: np.ndarray, pooled: bool) -> np.ndarray:
    """Return alpha, beta and their standard errors, (4, fit), from (step, location). All-zero series are excluded."""
    max_magnitudes = np.fmax(np.fmax.reduce(errors, initial=0), -np.fmin.reduce(errors, initial=0))
    if np.isinf(max_magnitudes).any():
        raise DataError("GARCH cannot be fitted because some of the model's errors are infinite.\nOmit `garch`.")
    columns = np.flatnonzero(max_magnitudes)
    estimates = np.repeat([[0], [0], [np.nan], [np.nan]], 1 if pooled else len(max_magnitudes), axis=1)
    if not len(columns):
        return estimates

    def compute_derivatives(fit_indices: np.ndarray, points: np.ndarray) -> Derivatives:
        sums = _compute_sums(errors, columns if pooled else columns[fit_indices], _to_coefficients(points))[0]
        sums = sums.sum(axis=0, keepdims=True) if pooled else sums
        return sums[:, _D], sums[:, [_D_A, _D_B]], sums[:, [[_D_AA, _D_AB], [_D_AB, _D_BB]]]

    points, hessians = _minimize_deviance(compute_derivatives, 1 if pooled else len(columns))
    coefficients = _to_coefficients(points)
    coefficients[coefficients[:, 0] == 0] = 0  # without alpha, beta has no effect
    is_interior = ((points > 0) & (points < _UPPER_BOUND)).all(axis=1) & (np.linalg.eigvalsh(hessians)[:, 0] > 0)
    inverses = np.linalg.inv(hessians[is_interior])
    products = _compute_score_products(errors, columns, coefficients, pooled)
    variances = np.full(points.shape, np.nan)
    variances[is_interior] = np.einsum("nij,njk,nki->ni", inverses, products[is_interior], inverses)
    estimates[:, [0] if pooled else columns] = np.hstack([coefficients, np.sqrt(variances.clip(min=0))]).T
    return estimates


def _to_coefficients(points: np.ndarray) -> np.ndarray:
    """Map `points` in the box [0, `_UPPER_BOUND`] to (alpha, beta), (fit, 2), in the triangle of stationary models."""
    fractions = -np.expm1(-points)
    return np.stack([fractions[:, 0] * (1 - fractions[:, 1]), fractions[:, 1]], axis=1)


def _minimize_deviance(
    compute_derivatives: Callable[[np.ndarray, np.ndarray], Derivatives], fit_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the optima and their Hessians, by box-constrained Newton steps. Each pass updates all unconverged fits."""
    points, step_sizes = np.zeros((fit_count, 2)), np.ones(fit_count)
    best = np.full(fit_count, np.inf), np.zeros((fit_count, 2)), np.zeros((fit_count, 2, 2))

    def try_points(fit_indices: np.ndarray, trials: np.ndarray) -> np.ndarray:
        trial_derivatives = compute_derivatives(fit_indices, trials)
        is_improved = trial_derivatives[0] < best[0][fit_indices]
        for old, new in zip((points, *best), (trials, *trial_derivatives), strict=True):
            old[fit_indices[is_improved]] = new[is_improved]
        return is_improved

    for alpha, beta in _INITIAL_COEFFICIENTS:
        try_points(np.arange(fit_count), np.tile(-np.log([1 - alpha / (1 - beta), 1 - beta]), (fit_count, 1)))
    for _ in range(_MAX_PASSES):
        steps, gains = _compute_newton_steps(points, best[1], best[2])
        fit_indices = np.flatnonzero(~(gains < _TOLERANCE + 1e-12 * np.abs(best[0])) | np.isinf(best[0]))
        if not len(fit_indices):
            return points, best[2]
        is_improved = try_points(fit_indices, (points + step_sizes[:, None] * steps)[fit_indices].clip(0, _UPPER_BOUND))
        step_sizes[fit_indices] = np.where(
            is_improved, np.minimum(2 * step_sizes[fit_indices], 1), step_sizes[fit_indices] / 4
        )
    raise DataError(
        f"The GARCH fit did not converge in {_MAX_PASSES} passes for {len(fit_indices)} of {fit_count} series.\n"
        "Omit `garch`, or add more data."
    )


def _compute_newton_steps(
    points: np.ndarray, gradients: np.ndarray, hessians: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return descent steps of bounded length, and their predicted gains. A coordinate at an active bound is fixed."""
    alpha, beta = _to_coefficients(points).T
    omega, zero = np.exp(-points.sum(axis=1)), np.zeros_like(alpha)
    jacobians = np.array([[omega, -alpha], [zero, 1 - beta]])
    second_derivatives = np.array([[[-omega, -omega], [-omega, alpha]], [[zero, zero], [zero, beta - 1]]])
    box_gradients = np.einsum("na,ain->ni", gradients, jacobians)
    box_hessians = np.einsum("ain,nab,bjn->nij", jacobians, hessians, jacobians)
    box_hessians += np.einsum("na,aijn->nij", gradients, second_derivatives)
    is_free = np.where(box_gradients > 0, points > 0, points < _UPPER_BOUND)
    eigenvalues, eigenvectors = np.linalg.eigh(box_hessians * is_free[:, :, None] * is_free[:, None])
    projections = np.einsum("ni,nij->nj", box_gradients * is_free, eigenvectors)
    eigen_steps = projections / np.maximum(np.abs(eigenvalues), np.abs(projections) + 1e-30)
    return -np.einsum("nij,nj->ni", eigenvectors, eigen_steps), np.sum(projections * eigen_steps, axis=1)


def _compute_score_products(
    errors: np.ndarray, columns: np.ndarray, coefficients: np.ndarray, pooled: bool
) -> np.ndarray:
    """Compute the middle factor of the sandwich covariance estimator, (fit, 2, 2).

    Through the estimate of a series' scale, each step also adds (e^2 - h) times the mean of h' / h^2 to its score.
    """
    sums = _compute_sums(errors, columns, coefficients)[0]
    sums, scores = _compute_sums(errors, columns, coefficients, sums[:, [_SCALE_A, _SCALE_B]] / sums[:, [_COUNT]])
    return (scores.T @ scores)[None] if pooled else sums[:, [[_OUTER_AA, _OUTER_AB], [_OUTER_AB, _OUTER_BB]]]


def _compute_sums(
    errors: np.ndarray, columns: np.ndarray, coefficients: np.ndarray, scale_terms: np.ndarray | float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's sums over the steps, (column, sum), and each step's scores over the columns, (step, 2)."""
    parameters = np.hstack([np.broadcast_to(array, (len(columns), 2)) for array in (coefficients, scale_terms)])
    scores = np.zeros((len(errors), 2))
    blocks = [slice(start, start + _BLOCK_SIZE) for start in range(0, len(columns), _BLOCK_SIZE)]
    block_sums = [_accumulate_block(errors, columns[block], parameters[block], scores) for block in blocks]
    return np.concatenate(block_sums), scores


@njit(inline="always")
def _advance_variance(excess: float, error: float, alpha: float, beta: float) -> tuple[float, float]:
    """Return the next h - 1, and the innovation e^2 - 1 that it was computed from."""
    innovation = excess if np.isnan(error) else error * error - 1
    return alpha * innovation + beta * excess, innovation


@compile_kernel
def _compute_excess_variances(errors: np.ndarray, rows: np.ndarray, alpha: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """Return h - 1 at each of the sorted `rows`: (row, variable, location)."""
    excesses, excess = np.empty((len(rows), *alpha.shape), errors.dtype), np.zeros(alpha.shape)
    for index, row in enumerate(rows):
        for step in range(rows[index - 1] if index else 0, min(row, len(errors))):
            for v in range(alpha.shape[0]):
                for i in range(alpha.shape[1]):
                    excess[v, i] = _advance_variance(excess[v, i], errors[step, v, i], alpha[v, i], beta[v, i])[0]
        excesses[index] = excess
    return excesses


@compile_kernel
def _accumulate_block(
    errors: np.ndarray, columns: np.ndarray, parameters: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """Accumulate the deviance, the sum of log h + e^2 / h, and its derivatives for one block of `columns`.

    All state is in one table of fixed size, so that the loop vectorizes.
    """
    table = np.zeros((_ROW_COUNT, _BLOCK_SIZE))
    table[_ALPHA:_PRODUCT, : len(columns)], table[_ERROR], table[_PRODUCT] = parameters.T, np.nan, 1
    for step in range(len(errors)):
        for i, column in enumerate(columns):
            table[_ERROR, i] = errors[step, column]
        total_a = total_b = 0.0
        for i in range(_BLOCK_SIZE):
            score_a, score_b = _add_step(table, i)
            total_a, total_b = total_a + score_a, total_b + score_b
            _advance_derivatives(table, i)
        scores[step, 0] += total_a
        scores[step, 1] += total_b
        if step % _LOG_INTERVAL == 0 or step == len(errors) - 1:
            for i in range(len(columns)):
                table[_D, i], table[_PRODUCT, i] = table[_D, i] + np.log(table[_PRODUCT, i]), 1
    return table[:_SUM_COUNT, : len(columns)].T.copy()


@njit(inline="always")
def _add_step(table: np.ndarray, i: int) -> tuple[float, float]:
    """Add one error to its series' sums, and return its scores."""
    error, h, h_a, h_b = table[_ERROR, i], 1 + table[_EXCESS, i], table[_H_A, i], table[_H_B, i]
    missing = np.isnan(error)
    square = h if missing else error * error
    inverse = (1 - missing) / h
    ratio = square * inverse
    slope, curvature = (1 - ratio) * inverse, (2 * ratio - 1) * inverse * inverse
    score_a = slope * h_a + (square - h) * table[_MEAN_SCALE_A, i]
    score_b = slope * h_b + (square - h) * table[_MEAN_SCALE_B, i]
    table[_PRODUCT, i] *= 1.0 if missing else h
    table[_D, i] += ratio
    table[_D_A, i] += slope * h_a
    table[_D_B, i] += slope * h_b
    table[_D_AA, i] += curvature * h_a * h_a + slope * table[_H_AA, i]
    table[_D_AB, i] += curvature * h_a * h_b + slope * table[_H_AB, i]
    table[_D_BB, i] += curvature * h_b * h_b + slope * table[_H_BB, i]
    table[_OUTER_AA, i] += score_a * score_a
    table[_OUTER_AB, i] += score_a * score_b
    table[_OUTER_BB, i] += score_b * score_b
    table[_SCALE_A, i] += h_a * inverse * inverse
    table[_SCALE_B, i] += h_b * inverse * inverse
    table[_COUNT, i] += 1 - missing
    return score_a, score_b


@njit(inline="always")
def _advance_derivatives(table: np.ndarray, i: int) -> None:
    """Advance h and its first and second derivatives by one step for series `i`."""
    alpha, beta, excess, h_a, h_b = table[_ALPHA, i], table[_BETA, i], table[_EXCESS, i], table[_H_A, i], table[_H_B, i]
    missing = 1.0 if np.isnan(table[_ERROR, i]) else 0.0
    decay = beta + missing * alpha
    table[_EXCESS, i], innovation = _advance_variance(excess, table[_ERROR, i], alpha, beta)
    table[_H_A, i] = decay * h_a + innovation
    table[_H_B, i] = decay * h_b + excess
    table[_H_AA, i] = decay * table[_H_AA, i] + 2 * missing * h_a
    table[_H_AB, i] = decay * table[_H_AB, i] + missing * h_b + h_a
    table[_H_BB, i] = decay * table[_H_BB, i] + 2 * h_b
