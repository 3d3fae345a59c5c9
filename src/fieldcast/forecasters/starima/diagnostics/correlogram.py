"""The space-time autocorrelation and partial autocorrelation functions of Pfeifer and Deutsch (1980).

Both are built from products of a field with its time and spatial lags, summed over locations but not over steps.
Locations may be arbitrarily correlated, so the steps are the replicates: every standard error here comes from the
variation of these products between steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.sparse import csr_array

type WeightMatrices = Sequence[csr_array]
"""W(1), W(2) and so on. Row i holds the weights that location i gives the others."""

_CHUNK_VALUES = 2**20


NORMAL_975 = 1.959963984540054


@dataclass(frozen=True, eq=False)
class LagProducts:
    """Inner products of a field's spatial lags, for each step and time lag."""

    by_step: np.ndarray  # (step, time lag from 0, l, k): the inner product of W(l) z(step - lag) and W(k) z(step)
    pair_counts: np.ndarray  # (time lag from 0,): the number of observed pairs in each lag's sum

    @classmethod
    def from_values(cls, values: np.ndarray, matrices: WeightMatrices, lags: int) -> "LagProducts":
        by_step = np.zeros((len(values), lags + 1, len(matrices) + 1, len(matrices) + 1))
        pair_counts = np.zeros(lags + 1)
        chunk_size = max(_CHUNK_VALUES // values.shape[1], 4 * lags)
        for start in range(0, len(values), chunk_size):
            first, stop = max(start - lags, 0), min(start + chunk_size, len(values))
            fields = compute_spatial_lags(values[first:stop], matrices)
            is_observed = ~np.isnan(values[first:stop])
            for lag in range(min(lags + 1, stop)):
                begin = max(start, lag)
                current, lagged = slice(begin - first, stop - first), slice(begin - first - lag, stop - first - lag)
                by_step[begin:stop, lag] = fields[lagged] @ fields[current].mT
                pair_counts[lag] += np.count_nonzero(is_observed[lagged] & is_observed[current])
        return cls(by_step, pair_counts)

    @property
    def covariances(self) -> np.ndarray:
        """Pfeifer and Deutsch's gamma_lk(s), as (s, l, k). The mean is not removed."""
        return divide_where_positive(self.by_step.sum(axis=0), self.pair_counts[:, None, None], 0)


@dataclass(frozen=True, eq=False)
class Correlogram:
    """Correlations and their 95% band, each (time lag from 1, spatial lag from 0)."""

    values: np.ndarray
    band: np.ndarray  # the half-width of the 95% interval around a true value of 0


def compute_spatial_lags(values: np.ndarray, matrices: WeightMatrices) -> np.ndarray:
    """Compute z, W(1) z and so on: (step, spatial lag, location), with 0 where the location has no value.

    The weights of missing neighbors are redistributed to the observed ones.
    """
    is_observed = ~np.isnan(values)
    fields = np.empty((len(values), len(matrices) + 1, values.shape[1]))
    fields[:, 0] = np.where(is_observed, values, 0)
    for order, matrix in enumerate(matrices, 1):
        fields[:, order] = (matrix @ fields[:, 0].T).T
        if not is_observed.all():
            observed_weights = (abs(matrix) @ is_observed.T).T
            fields[:, order] *= is_observed * divide_where_positive(abs(matrix).sum(axis=1), observed_weights, 0)
    return fields


def divide_where_positive(numerator: np.ndarray, denominator: np.ndarray, fill_value: float = np.nan) -> np.ndarray:
    """Return `numerator / denominator` where `denominator` is positive, and `fill_value` elsewhere."""
    quotient = np.full(np.broadcast_shapes(numerator.shape, denominator.shape), fill_value, np.float64)
    return np.divide(numerator, denominator, out=quotient, where=denominator > 0)


def compute_stacf(products: LagProducts, classical: bool = False) -> Correlogram:
    """Compute the correlation of each value with each earlier spatial lag, with the band for white noise."""
    variances = products.covariances[0].diagonal()
    scale = products.pair_counts[1:, None] * np.sqrt(variances * variances[0])
    by_step = products.by_step[:, 1:, :, 0]
    band = NORMAL_975 * divide_where_positive(np.linalg.norm(by_step, axis=0), scale)
    return Correlogram(
        divide_where_positive(by_step.sum(axis=0), scale), _compute_classical_band(products) if classical else band
    )


def compute_stpacf(products: LagProducts, classical: bool = False) -> Correlogram:
    """Compute the last coefficient of nested Yule-Walker systems, ordered by time lag and then by spatial lag.

    The band is that of a regression clustered by time, under the null hypothesis that the earlier terms are sufficient.
    """
    lag_count, spatial_lag_count = len(products.pair_counts) - 1, products.by_step.shape[-1]
    terms = np.array([(0, 0), *product(range(1, lag_count + 1), range(spatial_lag_count))])
    covariances = products.covariances[_get_covariance_indices(terms, terms)]
    innovations, errors = _compute_innovations(covariances)
    variances = np.einsum("an,ab,bn->n", innovations, covariances, innovations, optimize=True)
    variances[variances <= 1e-12 * covariances.diagonal()[1:]] = 0  # the term is collinear with earlier ones
    values = divide_where_positive(covariances[0] @ innovations, variances).reshape(lag_count, spatial_lag_count)
    if classical:
        return Correlogram(values, _compute_classical_band(products))
    score_norms = np.linalg.norm(_compute_step_scores(products, terms, innovations, errors), axis=0)
    band = NORMAL_975 * divide_where_positive(score_norms, variances * products.pair_counts[terms[1:, 0]])
    return Correlogram(values, band.reshape(lag_count, spatial_lag_count))


def _compute_classical_band(products: LagProducts) -> np.ndarray:
    return NORMAL_975 * divide_where_positive(
        np.ones(products.by_step.shape[-1]), np.sqrt(products.pair_counts[1:, None])
    )


def _get_covariance_indices(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For pairs of (time lag, spatial lag), return their time distance, and the earlier and the later spatial lag."""
    lag_differences = rows[:, :1] - columns[:, 0]
    row, column = rows[:, 1:], columns[:, 1]
    return (
        np.abs(lag_differences),
        np.where(lag_differences >= 0, row, column),
        np.where(lag_differences >= 0, column, row),
    )


def _compute_innovations(covariances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the residuals of each term, and of the value itself (term 0), on all preceding terms.

    Each residual is a column of weights on all terms. This is Gram-Schmidt, with `covariances` as the inner product.
    """
    residual_weights = np.eye(len(covariances))
    errors = np.empty((len(residual_weights), len(residual_weights) - 1))
    for term in range(1, len(residual_weights)):
        errors[:, term - 1] = residual_weights[:, 0]
        inner_products = residual_weights[:, term] @ covariances @ residual_weights
        if abs(inner_products[term]) > 1e-12 * covariances[term, term]:
            remaining = np.r_[0, term + 1 : len(residual_weights)]
            residual_weights[:, remaining] -= np.outer(
                residual_weights[:, term], inner_products[remaining] / inner_products[term]
            )
    return residual_weights[:, 1:], errors


def _compute_step_scores(
    products: LagProducts, terms: np.ndarray, innovations: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """Compute each step's inner product of the two residuals, (step, term), from the lag products."""
    steps = np.arange(terms[-1, 0], len(products.by_step))[:, None]
    scores = np.zeros((len(steps), innovations.shape[1]))
    for term, weights in zip(terms[1:], innovations[1:], strict=True):
        later_steps = steps - np.minimum(term[0], terms[:, 0])
        moments = products.by_step[later_steps, *_get_covariance_indices(term[None], terms)]
        scores += moments @ errors * weights
    return scores * np.sqrt(divide_where_positive(np.array(len(products.by_step) - terms[1:, 0]), np.array(len(steps))))
