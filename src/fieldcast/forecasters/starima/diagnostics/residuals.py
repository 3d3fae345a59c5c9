"""Residual tests for whiteness, normality, nonlinearity and ARCH effects.

The last three use a bounded sample of the locations. The classical variants assume independent locations.

- Whiteness is a portmanteau test in which each lag's products are studentized by their own covariance (classical:
  Box-Pierce). It excludes the combinations of lag products that the coefficients were fitted to, and corrects for the
  biases of order 1 / steps that the climatology and estimation cause.
- Normality is a Jarque-Bera test on the summed skewness and kurtosis, with variances from the locations' correlations.
- Nonlinearity is a Terasvirta test on tanh-bounded products and cubes of the last two values and the first spatial lag,
  with scores clustered by time (classical: the plain Lagrange multiplier).
- ARCH is the whiteness test on absolute residuals at 5 lags (classical: McLeod-Li).

Under GARCH, residuals are first divided by their forecast standard deviation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from fieldcast.data.harmonics import build_location_equations, solve_coefficients
from fieldcast.forecasters.starima.diagnostics.correlogram import (
    NORMAL_975,
    Correlogram,
    LagProducts,
    WeightMatrices,
    compute_spatial_lags,
    compute_stacf,
    divide_where_positive,
)
from fieldcast.forecasters.starima.diagnostics.descriptive import sample_varying_locations, standardize_columns

type FittedLags = Sequence[tuple[int, int]]
"""The time lag and spatial lag of each AR and MA coefficient of one equation."""


_MAX_SAMPLED_VALUES = 2**18
ARCH_LAGS = 5
_MIN_VALUES = 8


@dataclass(frozen=True)
class ChiSquaredResult:
    """The result of a chi-squared test. `df` is 0 if the data is insufficient for the test."""

    statistic: float
    df: int

    @property
    def p_value(self) -> float:
        return float(chdtrc(self.df, self.statistic)) if self.df > 0 else np.nan


_UNTESTED = ChiSquaredResult(np.nan, 0)


def run_whiteness_test(
    residuals: np.ndarray,
    matrices: WeightMatrices,
    lags: int,
    fitted_lags: FittedLags = (),
    removed_basis: np.ndarray | None = None,
) -> tuple[ChiSquaredResult, Correlogram]:
    """Run the portmanteau test, studentized by each step's lag products. Return it and the STACF that it tests.

    Each time lag has its own covariance: a joint matrix would require a much longer record. `removed_basis` holds the
    time regressors that were fitted at each location, (step, term), intercept first. The default is the intercept only.
    """
    basis = np.ones((len(residuals), 1)) if removed_basis is None else removed_basis
    products = _compute_unbiased_products(residuals, matrices, lags, basis)
    step_count = max(int(np.count_nonzero(products.by_step[:, 0, 0, 0])), 1)
    # Fitted coefficients bias the first autocorrelations by a few times 1 / steps, which more locations don't
    # average out. That bias is not counted as evidence. Its rate of decay comes from simulation.
    fitted_count = len(fitted_lags) + basis.shape[1] if fitted_lags else 0
    bias = fitted_count / np.arange(1, lags + 1) ** 1.5 / step_count
    lag_zero_products = products.by_step[:, 0].sum(axis=0)
    tests = []
    for lag, is_fitted in enumerate(_mark_fitted_lags(fitted_lags, lags, len(matrices)), 1):
        invariant_directions = _find_invariant_directions(lag_zero_products, is_fitted)
        by_step = products.by_step[:, lag, :, 0] @ invariant_directions
        bias_allowance = bias[lag - 1] * lag_zero_products[0] @ invariant_directions
        tests.append(
            compute_wald_statistic(by_step.sum(axis=0), by_step.T @ by_step + np.outer(bias_allowance, bias_allowance))
        )
    correlogram = compute_stacf(products)
    return (
        ChiSquaredResult(sum(test.statistic for test in tests), sum(test.df for test in tests)),
        replace(correlogram, band=np.hypot(correlogram.band, NORMAL_975 * bias[:, None])),
    )


def run_classical_whiteness_test(
    residuals: np.ndarray, matrices: WeightMatrices, lags: int, fitted_lags: FittedLags = ()
) -> tuple[ChiSquaredResult, Correlogram]:
    """Run the Box-Pierce test as extended by Pfeifer and Deutsch. It is valid only for independent locations."""
    products = LagProducts.from_values(residuals, matrices, lags)
    correlogram = compute_stacf(products, classical=True)
    terms = products.pair_counts[1:, None] * correlogram.values**2
    df = np.count_nonzero(np.isfinite(terms) & ~_mark_fitted_lags(fitted_lags, lags, len(matrices)))
    return ChiSquaredResult(float(np.nansum(terms)), int(df)), correlogram


def run_normality_test(residuals: np.ndarray, classical: bool = False) -> ChiSquaredResult:
    """Run the Jarque-Bera test, with each location's skewness and kurtosis standardized for its sample size.

    Under normality, two locations' skewnesses correlate as the cube of their correlation, and their kurtoses as its
    fourth power. That gives the variance of the sums over locations.
    """
    values = standardize_columns(residuals[:, _sample_locations(residuals)])
    if not values.size:
        return _UNTESTED
    is_observed, filled = (~np.isnan(values)).astype(np.float64), np.nan_to_num(values)
    n = is_observed.sum(axis=0)
    filled *= np.sqrt(n / (n - 1))
    skewness = (filled**2 * filled).sum(axis=0) / n / np.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))
    kurtosis = np.square(filled**2).sum(axis=0) / n - 3 * (n - 1) / (n + 1)
    kurtosis /= np.sqrt(24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5)))
    pair_counts = is_observed.T @ is_observed
    correlations = np.eye(len(n)) if classical else divide_where_positive(filled.T @ filled, pair_counts, 0).clip(-1, 1)
    overlap = pair_counts / np.sqrt(np.outer(n, n))
    skewness_statistic = skewness.sum() ** 2 / np.sum(overlap * correlations**3)
    kurtosis_statistic = kurtosis.sum() ** 2 / np.sum(overlap * correlations**4)
    return ChiSquaredResult(float(skewness_statistic + kurtosis_statistic), 2)


def run_arch_test(residuals: np.ndarray, classical: bool = False) -> ChiSquaredResult:
    """Run the McLeod-Li test: a whiteness test of the residual magnitudes at each location.

    The classical test uses squares. The default uses absolute values, whose tails are light enough to studentize.
    """
    values = standardize_columns(residuals[:, _sample_locations(residuals)])
    if not values.size:
        return _UNTESTED
    if classical:
        return run_classical_whiteness_test(standardize_columns(values**2), (), ARCH_LAGS)[0]
    return run_whiteness_test(np.abs(values), (), ARCH_LAGS)[0]


def run_nonlinearity_test(
    residuals: np.ndarray, series: np.ndarray, matrices: WeightMatrices, classical: bool = False
) -> ChiSquaredResult:
    """Test whether products and cubes of the last two values and of W(1) z explain `residuals`, after Terasvirta.

    `series` is the fitted data at the residuals' steps. The score is clustered by time, so that heteroscedasticity is
    not mistaken for nonlinearity. The inputs pass through tanh, so that a few outliers do not mask it.
    """
    sample = _sample_locations(residuals)
    inputs = _build_lagged_inputs(series, matrices[:1], sample)
    errors = standardize_columns(residuals[2:, sample])
    steps, locations = np.nonzero(~np.isnan(errors + inputs.sum(axis=2)))
    errors, inputs = errors[steps, locations], inputs[steps, locations]
    terms = _build_polynomial_terms(inputs if classical else np.tanh(inputs / 2))
    if len(np.unique(steps)) < 2 * terms.shape[1]:
        return _UNTESTED
    errors, terms = _remove_linear_fit(errors, inputs), _remove_linear_fit(terms, inputs)
    if classical:
        return compute_wald_statistic(errors @ terms, terms.T @ terms * errors.var())
    by_step = np.add.reduceat(terms * errors[:, None], np.flatnonzero(np.diff(steps, prepend=-1)))
    return compute_wald_statistic(by_step.sum(axis=0), by_step.T @ by_step)


def compute_wald_statistic(sums: np.ndarray, covariance: np.ndarray) -> ChiSquaredResult:
    """Compute the squared Mahalanobis distance of `sums` from 0. Collinear sums count once."""
    variances, directions = np.linalg.eigh(covariance)
    is_independent = variances > 1e-11 * variances.max(initial=0)
    return ChiSquaredResult(
        float(np.sum((sums @ directions[:, is_independent]) ** 2 / variances[is_independent])),
        int(is_independent.sum()),
    )


def _mark_fitted_lags(fitted_lags: FittedLags, lags: int, spatial_order: int) -> np.ndarray:
    """Return the mask of the autocorrelations that the fit constrains, (time lag from 1, spatial lag).

    Each term marks its own lag, or the next unmarked one.
    """
    is_fitted = np.zeros((lags, spatial_order + 1), bool)
    for lag, spatial_lag in fitted_lags:
        is_fitted[lag - 1 + np.flatnonzero(~is_fitted[lag - 1 :, spatial_lag])[:1], spatial_lag] = True
    return is_fitted


def _find_invariant_directions(lag_zero_products: np.ndarray, is_fitted: np.ndarray) -> np.ndarray:
    """Return the combinations of one time lag's products that are invariant to errors in its coefficients.

    The result is (spatial lag, combination). Subtracting a degree of freedom for each coefficient would be valid for an
    efficient estimator, which least squares on correlated locations is not.
    """
    variances, directions = np.linalg.eigh(lag_zero_products)
    varying = directions[:, variances > 1e-11 * variances.max()]
    _, singular_values, right_vectors = np.linalg.svd(lag_zero_products[is_fitted] @ varying)
    return varying @ right_vectors[np.count_nonzero(singular_values > 1e-11 * variances.max()) :].T


def _compute_unbiased_products(
    residuals: np.ndarray, matrices: WeightMatrices, lags: int, basis: np.ndarray
) -> LagProducts:
    """Compute the lag products of `residuals`, corrected for the bias from fitting `basis`.

    Each term of `basis` lowers every autocorrelation by up to 1 / steps, which is detectable with many locations. The
    terms are projected out completely, so that this bias is known, and it is then added back.
    """
    coefficients = solve_coefficients(build_location_equations(basis, residuals), np.ones(basis.shape[1]), len(basis))
    products = LagProducts.from_values(residuals - basis @ coefficients.T, matrices, lags)
    is_observed = ~np.isnan(residuals)
    has_observation = is_observed.any(axis=1, keepdims=True)
    directions = np.linalg.qr(basis * has_observation)[0] * has_observation
    observed_fraction = is_observed.sum() / max(has_observation.sum() * is_observed.any(axis=0).sum(), 1)
    degrees_of_freedom = max(has_observation.sum() * observed_fraction - basis.shape[1], 1)
    variances = products.by_step[:, 0].sum(axis=0) * observed_fraction / degrees_of_freedom
    for lag in range(1, min(lags + 1, len(basis))):
        products.by_step[lag:, lag] += (directions[lag:] * directions[:-lag]).sum(axis=1)[:, None, None] * variances
    return products


def _sample_locations(residuals: np.ndarray) -> np.ndarray:
    """Return far fewer locations than steps; otherwise the fit's bias of about 1 / steps at each would accumulate."""
    max_count = min(_MAX_SAMPLED_VALUES // len(residuals), len(residuals) // 4)
    sample = sample_varying_locations(residuals, int(np.clip(max_count, 8, 128)))
    return sample[(~np.isnan(residuals[:, sample])).sum(axis=0) >= _MIN_VALUES]


def _build_lagged_inputs(series: np.ndarray, matrices: WeightMatrices, sample: np.ndarray) -> np.ndarray:
    """Return lagged values, (step from the third, sampled location, input), standardized at each location."""
    local_values = standardize_columns(series[:, sample])
    inputs = [local_values[1:-1], local_values[:-2]]
    for matrix in matrices:
        blocks = np.array_split(series, 1 + series.size // (4 * _MAX_SAMPLED_VALUES))
        neighbor_values = np.concatenate([compute_spatial_lags(block, [matrix])[:, 1, sample] for block in blocks])
        neighbor_values = np.where(np.isnan(local_values), np.nan, neighbor_values)
        inputs.append(np.nan_to_num(standardize_columns(neighbor_values))[1:-1])
    return np.stack(inputs, axis=2)


def _build_polynomial_terms(inputs: np.ndarray) -> np.ndarray:
    first, second = np.triu_indices(inputs.shape[1])
    return np.column_stack([inputs[:, first] * inputs[:, second], inputs**2 * inputs])


def _remove_linear_fit(values: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    design = np.column_stack([np.ones(len(inputs)), inputs])
    return values - design @ np.linalg.lstsq(design.T @ design, design.T @ values)[0]
