"""Estimation of a model with fixed orders: initial values, the optimum and its standard errors.

Both methods condition on the first p + P * season steps, and take earlier errors to be zero. Without MA terms, seasonal
AR terms or missing values, one streaming pass gives the normal equations. Otherwise L-BFGS starts from a
Hannan-Rissanen estimate. Least squares weights locations equally, or by their inverse variance if there are spatial MA
terms. A missing value is replaced by its forecast plus a fraction of its neighbors' errors, and the error that follows
it is excluded from the loss.

With an explicit order, shrinkage is applied only if the plain fit is unstable or does not converge, if a series has
almost no values, or if there are over 64 series and an MA standard error exceeds 0.25. Per-location standard errors are
classical, or White's under GARCH. With spatial MA terms or missing values, they ignore a coefficient's effect through
the neighbors.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fieldcast.core.errors import DataError
from fieldcast.core.record import Record
from fieldcast.data.statistics import Statistics
from fieldcast.data.subsampling import select_latest_steps
from fieldcast.forecasters.starima.config import Orders, StarimaSettings
from fieldcast.forecasters.starima.error_covariance import fit_imputation
from fieldcast.forecasters.starima.kernels import FITTED
from fieldcast.forecasters.starima.likelihood import (
    CovarianceType,
    EstimationProblem,
    LeastSquaresLoss,
    Likelihood,
    compute_precisions,
)
from fieldcast.forecasters.starima.optimizer import OptimizerTimeout, minimize_loss
from fieldcast.forecasters.starima.panel import Panel, find_complete_steps
from fieldcast.forecasters.starima.quadratic import (
    Prior,
    Quadratic,
    compute_score_products,
    get_diagonals,
    has_information,
    invert_grams,
)
from fieldcast.forecasters.starima.stability import (
    build_pooling_prior,
    build_ridge_prior,
    damp_coefficients,
    penalize_until_stable,
    strengthen_prior,
)
from fieldcast.forecasters.starima.structure import ModelStructure

MAX_LONG_AR_LAGS = 16
"""The maximum lag count of the long autoregression whose residuals approximate the model's errors."""

_SAMPLE_TILE_COUNT = 16
_SAMPLE_TILE_SIZE = 16


_MAX_ATTEMPTS = 8
_MAX_INITIAL_VALUES = 2**21
_MIN_INITIAL_STEPS = 200
"""The maximum value count, and the minimum step count, of the sample used for the initial estimate."""

_RIDGE_REUSE_MIN_VALUES = 2**18
"""If an initial estimate from more values than this is unstable, optimization starts with its ridge penalty."""

_MAX_JOINT_PARAMETERS = 2000
"""The maximum of series count times term count for which maximum likelihood estimates a full covariance."""

_MIN_CORRELATION_EIGENVALUE = 1e-7
"""At or below this eigenvalue, the series are too collinear for a likelihood with a full covariance."""

_MAX_UNPENALIZED_SERIES = 64
_MAX_MA_STANDARD_ERROR = 0.25
"""A penalty is applied by default if both the series count and an MA standard error exceed these limits."""


@dataclass(frozen=True, eq=False)
class Estimates:
    """Fitted coefficients, in the layout of `ModelStructure`, with standard errors and error variances."""

    coefficients: np.ndarray
    std_errors: np.ndarray  # NaN for a term that was dropped
    is_penalized: np.ndarray  # (equation, location), with one location if pooled
    variance: np.ndarray  # of each series' errors
    radii: dict[str, float]  # each polynomial's spectral radius before any damping
    covariance: str
    is_clustered: bool

    @property
    def scale(self) -> np.ndarray:
        """The standard deviation of each series' errors, with NaN where all errors are zero."""
        return np.sqrt(np.where(self.variance > 0, self.variance, np.nan))


class ConvergenceError(DataError):
    """The optimizer did not converge, even with a penalty."""


class _InitialEstimate(NamedTuple):
    """Initial pooled coefficients, and the ridge strength that was required to make them stable."""

    coefficients: np.ndarray
    strength: np.ndarray | float = 0.0


def estimate_model(
    structure: ModelStructure,
    record: Record,
    settings: StarimaSettings,
    pooled: bool,
    penalty: float | None,
    timeout: OptimizerTimeout,
) -> Estimates:
    """Estimate the coefficients and their standard errors from a differenced `record`.

    `penalty` is the strength of the shrinkage toward the pooled fit. If None, shrinkage is applied only if required.
    """
    clustered = settings.standard_errors == "clustered" or (
        settings.standard_errors == "auto"
        and (settings.garch or (pooled and structure.is_varying.sum(axis=1).max() > 1))
    )
    pooled = pooled or structure.shape[1] == 1
    counts = Statistics.from_record(record).counts[: structure.shape[0], structure.series_statistics.mask]
    is_complete = (counts == len(record.time_indices)).all()
    covariance = _select_covariance_type(structure, record, settings.method, pooled, is_complete)
    has_default_covariance = covariance == ("common" if pooled else "own") or not structure.terms
    step_count = len(record.time_indices) - structure.orders.conditioning_steps * record.n_clips
    # If at most 10% of the steps lack their lags, the regression just drops those steps.
    has_missing_steps = len(find_complete_steps(record, structure.orders)) < 0.9 * step_count
    problem: EstimationProblem
    sample: EstimationProblem
    if structure.orders.is_linear and is_complete and has_default_covariance and not has_missing_steps:
        problem = sample = LeastSquaresLoss(structure, record, covariance)
        start = _InitialEstimate(problem.origin)
    else:
        problem, sample, start = _build_likelihoods(structure, record, covariance)
    if pooled:
        return build_estimates(problem, *_fit_pooled(problem, start, timeout), clustered)
    with timeout.limit_to_half():
        center, ridge = _fit_pooled(sample, start, timeout)
    center = damp_coefficients(sample.structure, center)[0]
    sample_quadratic = sample.get_quadratic(center)
    coefficients, prior = _fit_per_location(problem, sample_quadratic, center, ridge, penalty, timeout)
    center_covariance = None
    if prior.strength.any():
        center_covariance = compute_coefficient_covariances(sample, sample_quadratic, center, ridge, clustered=True)
    return build_estimates(problem, coefficients, prior, clustered, center_covariance)


def sample_tiles(structure: ModelStructure) -> np.ndarray:
    """Return index ranges that cover a few hundred observed locations, evenly distributed over the domain."""
    observed = np.flatnonzero(structure.series_statistics.mask)
    if len(observed) <= _SAMPLE_TILE_COUNT * _SAMPLE_TILE_SIZE:
        return np.array([[0, structure.shape[1]]])
    starts = observed[np.linspace(0, len(observed) - _SAMPLE_TILE_SIZE, _SAMPLE_TILE_COUNT).astype(int)]
    return np.stack([starts, starts + _SAMPLE_TILE_SIZE], axis=1)


def build_sampled_regression(structure: ModelStructure, panel: Panel) -> tuple[Quadratic, np.ndarray]:
    """Return the normal equations at the sampled locations, and the mask of their non-constant series."""
    tiles = sample_tiles(structure)
    origin = np.zeros((structure.shape[0], 1, len(structure.terms)))
    varying = np.concatenate([structure.is_varying[:, slice(*tile)] for tile in tiles], axis=1)
    return Quadratic.from_regressions(structure, [structure.build_regression(panel)], origin, tiles), varying


def estimate_initial_coefficients(structure: ModelStructure, panel: Panel) -> tuple[np.ndarray, np.ndarray]:
    """Return stable pooled coefficients and their ridge strength, by regression (Hannan and Rissanen, 1982).

    They initialize the optimizer and are used in order selection. `panel` must be filled by `initialize_panel`.
    """
    per_series, varying = build_sampled_regression(structure, panel)
    pooled = per_series.apply_weights(varying, pooled=True)
    coefficients, prior = penalize_until_stable(
        structure, pooled.gram, pooled.solve(), build_ridge_prior(structure, pooled)
    )
    return damp_coefficients(structure, coefficients, 0.98)[0], prior.strength


def initialize_panel(structure: ModelStructure, panel: Panel, estimate_errors: bool) -> ModelStructure:
    """Impute the missing values of `panel` in place and, if `estimate_errors`, estimate its errors.

    Return `structure` with fitted imputation parameters.
    """
    spatial_order = min(len(structure.matrices), 1)
    if len(panel.states):
        for _ in range(2):
            short_ar = replace(structure, orders=Orders(ar=(spatial_order, 0)))
            short_ar.run_recursion(short_ar.build_recursion(estimate_initial_coefficients(short_ar, panel)[0]), panel)
            structure = fit_imputation(structure, panel)
    if estimate_errors:
        step_count = np.count_nonzero(panel.kinds == FITTED)
        lag_count = int(np.clip(min(np.log(step_count) ** 2 / 3, step_count / 8), 1, MAX_LONG_AR_LAGS))
        long_ar = replace(
            structure, orders=Orders(ar=(spatial_order,) * lag_count, known_lags=structure.orders.known_lags)
        )
        per_series, varying = build_sampled_regression(long_ar, panel)
        filled_panel = replace(panel, states=panel.states[:0])
        long_ar.run_recursion(
            long_ar.build_recursion(per_series.apply_weights(varying, pooled=True).solve()), filled_panel
        )
    return structure


def _compute_residual_dof(structure: ModelStructure, per_series: Quadratic, pooled: bool) -> np.ndarray:
    """Return each series' residual degrees of freedom: its error count minus its part of the coefficient count."""
    series_per_fit = structure.is_varying.sum(axis=1, keepdims=True).clip(min=1) if pooled else 1
    return per_series.counts - len(structure.terms) / series_per_fit


def compute_coefficient_covariances(
    problem: EstimationProblem,
    per_series: Quadratic,
    coefficients: np.ndarray,
    prior: Prior,
    clustered: bool,
    center_covariance: np.ndarray | None = None,
) -> np.ndarray:
    """Compute the covariance of each location's coefficients: the posterior covariance if they are penalized.

    `center_covariance` is the covariance of the estimate that `prior` is centered on.
    """
    structure, pooled = problem.structure, coefficients.shape[1] == 1
    residual_dof = np.maximum(_compute_residual_dof(structure, per_series, pooled), per_series.counts / 4)
    weights = compute_precisions(
        structure, per_series.compute_squared_errors(coefficients), residual_dof, problem.covariance
    )
    covariance = bread = invert_grams(per_series.apply_weights(weights, pooled).gram + prior.curvature)
    if isinstance(problem, Likelihood) and problem.covariance == "full":
        covariance = problem.compute_joint_covariances(coefficients, prior)
    elif clustered and structure.terms:
        meat = compute_score_products(
            structure, problem.build_regressions(coefficients), coefficients - per_series.origin, weights
        )
        covariance = bread @ (meat + prior.curvature) @ bread
    if center_covariance is None:
        return covariance
    center_sensitivity = bread @ (prior.strength[..., None, None] * prior.precision)
    return covariance + center_sensitivity @ center_covariance @ center_sensitivity.swapaxes(-1, -2)


def build_estimates(
    problem: EstimationProblem,
    coefficients: np.ndarray,
    prior: Prior,
    clustered: bool,
    center_covariance: np.ndarray | None = None,
) -> Estimates:
    """Stabilize `coefficients`, and compute their standard errors and the error variances."""
    structure = problem.structure
    coefficients, radii = damp_coefficients(structure, coefficients)
    per_series = problem.get_quadratic(coefficients)
    variances = get_diagonals(
        compute_coefficient_covariances(problem, per_series, coefficients, prior, clustered, center_covariance)
    )
    squares = per_series.compute_squared_errors(coefficients)
    residual_dof = _compute_residual_dof(structure, per_series, coefficients.shape[1] == 1)
    has_own_variance = (residual_dof >= 3) & structure.series_statistics.is_active
    pooled_dof = (residual_dof * has_own_variance).sum(axis=1, keepdims=True).clip(min=1)
    pooled_variance = (squares * has_own_variance).sum(axis=1, keepdims=True) / pooled_dof
    error_variance = np.where(has_own_variance, squares / residual_dof.clip(min=1), pooled_variance)
    return Estimates(
        coefficients,
        std_errors=np.sqrt(np.where(variances > 0, variances, np.nan)),
        is_penalized=prior.is_active | (max(radii.values()) >= 1),
        variance=error_variance * structure.series_statistics.is_active,
        radii=radii,
        covariance=problem.covariance,
        is_clustered=clustered and problem.covariance != "full",
    )


def _select_covariance_type(
    structure: ModelStructure, record: Record, method: str, pooled: bool, is_complete: bool
) -> CovarianceType:
    """Return the error covariance structure that `method` and the data support."""
    if method == "ls":
        return "common" if pooled else "own"
    step_count, series_count = len(record.time_indices), structure.gain.size
    is_contiguous = is_complete and record.span * record.n_clips == step_count
    if not (
        is_contiguous
        and 1 < series_count * len(structure.terms) <= _MAX_JOINT_PARAMETERS
        and step_count >= 5 * series_count
        and structure.is_varying.sum() > 1
    ):
        return "own"
    sample = select_latest_steps(record, _MAX_INITIAL_VALUES, 5 * series_count)
    values = sample.read(sample.time_indices)[:, : structure.shape[0]][:, structure.is_varying]
    values = values[:, np.ptp(values, axis=0) > 0]
    min_eigenvalue = np.linalg.eigvalsh(np.corrcoef(values.T, dtype=float)).min()
    return "full" if min_eigenvalue > _MIN_CORRELATION_EIGENVALUE else "own"


def _build_likelihoods(
    structure: ModelStructure, record: Record, covariance: CovarianceType
) -> tuple[Likelihood, Likelihood, _InitialEstimate]:
    """Return the likelihood of `record`, the likelihood of a sample of it, and the initial estimate.

    The sample is sufficient for the pooled fit that per-location fits are shrunk toward.
    """
    orders = structure.orders
    sample = select_latest_steps(
        record, _MAX_INITIAL_VALUES, _MIN_INITIAL_STEPS + 4 * (orders.conditioning_steps + orders.max_lag)
    )
    panel = structure.build_panel(sample, MAX_LONG_AR_LAGS)
    structure = initialize_panel(structure, panel, estimate_errors=bool(orders.ma or orders.seasonal_ma))
    coefficients, strength = estimate_initial_coefficients(structure, panel)
    start = _InitialEstimate(coefficients, strength if panel.counts.sum() > _RIDGE_REUSE_MIN_VALUES else 0.0)
    if sample is record:
        likelihood = Likelihood(structure, panel, covariance)
        return likelihood, likelihood, start
    return Likelihood(structure, structure.build_panel(record), covariance), Likelihood(structure, panel, "own"), start


def _weight_by_precision(
    problem: EstimationProblem, per_series: Quadratic, coefficients: np.ndarray, pooled: bool
) -> Quadratic:
    """Convert `per_series` to log-likelihood units, using the error variances at `coefficients`."""
    squares = per_series.compute_squared_errors(coefficients)
    precisions = compute_precisions(problem.structure, squares, per_series.counts, problem.covariance)
    return per_series.apply_weights(precisions, pooled)


def _fit_pooled(
    problem: EstimationProblem, initial: _InitialEstimate, timeout: OptimizerTimeout
) -> tuple[np.ndarray, Prior]:
    """Return the coefficients shared by all locations, and the ridge prior that they required."""
    start = initial.coefficients
    per_series = problem.get_quadratic(start)
    if isinstance(problem, LeastSquaresLoss):
        start = per_series.apply_weights(problem.structure.is_varying, pooled=True).solve()
    quadratic = _weight_by_precision(problem, per_series, start, pooled=True)
    start = start * (get_diagonals(invert_grams(quadratic.gram)) > 0)
    prior = build_ridge_prior(problem.structure, quadratic)
    prior = replace(prior, strength=prior.strength + initial.strength)
    return _find_stable_optimum(problem, quadratic, quadratic.gram, start, prior, timeout)


def _fit_per_location(
    problem: EstimationProblem,
    sample_quadratic: Quadratic,
    center: np.ndarray,
    ridge: Prior,
    penalty: float | None,
    timeout: OptimizerTimeout,
) -> tuple[np.ndarray, Prior]:
    """Return the coefficients of each location, and the prior that they were estimated with.

    `center` is the pooled fit to a sample, `sample_quadratic` that sample's loss around it, and `ridge` its prior.
    """
    structure = problem.structure
    per_series = problem.get_quadratic(np.broadcast_to(center, (*structure.shape, center.shape[-1])))
    has_enough_data = per_series.counts >= 2 * len(structure.terms) + 2
    local_coefficients = np.where(has_enough_data[..., None], per_series.solve(), center)
    weights = compute_precisions(
        structure, per_series.compute_squared_errors(local_coefficients), per_series.counts, problem.covariance
    )
    quadratic = per_series.apply_weights(weights, pooled=False)
    is_informative = has_information(quadratic.gram)
    if penalty is None:
        is_ma_term = [term.kind.endswith("ma") for term in structure.terms]
        penalty = 0.0
        if any(is_ma_term) and is_informative.sum() > _MAX_UNPENALIZED_SERIES:
            variances = get_diagonals(invert_grams(quadratic.gram))[is_informative & has_enough_data][:, is_ma_term]
            if np.max(variances, initial=0) > _MAX_MA_STANDARD_ERROR**2:
                penalty = 1.0
    strength = is_informative * np.maximum(penalty, per_series.counts < len(structure.terms) + 2)
    prior = replace(build_pooling_prior(quadratic, center, ridge), strength=strength)
    if isinstance(problem, LeastSquaresLoss):
        return penalize_until_stable(structure, quadratic.gram, quadratic.solve(prior), prior)
    pooled_gram = sample_quadratic.apply_weights(
        weights * per_series.counts.sum() / max(sample_quadratic.counts.sum(), 1), pooled=True
    ).gram
    start, stabilizing_prior = penalize_until_stable(structure, quadratic.gram, quadratic.solve(prior), prior)
    pooled_start = center * is_informative[..., None]
    start = start if problem.compute_loss(pooled_start)[0] > problem.compute_loss(start)[0] else pooled_start
    return _find_stable_optimum(
        problem, quadratic, pooled_gram, start, stabilizing_prior if penalty else prior, timeout
    )


def _find_stable_optimum(
    problem: EstimationProblem,
    quadratic: Quadratic,
    pooled_gram: np.ndarray,
    start: np.ndarray,
    prior: Prior,
    timeout: OptimizerTimeout,
) -> tuple[np.ndarray, Prior]:
    """Return the penalized optimum and its prior, strengthened until the fit converges and is nearly stable."""
    if isinstance(problem, LeastSquaresLoss):
        return penalize_until_stable(problem.structure, quadratic.gram, quadratic.solve(prior), prior)
    pooled = start.shape[1] == 1
    is_informative = has_information(quadratic.gram)
    best = None
    for _ in range(_MAX_ATTEMPTS):
        optimum, converged = minimize_loss(problem, start, quadratic.gram, pooled_gram, prior, timeout)
        if converged:
            start, prior = penalize_until_stable(problem.structure, quadratic.gram, optimum, prior)
            best = start, prior
            if start is optimum:
                break
        elif pooled:
            start = damp_coefficients(problem.structure, optimum, 0.98)[0]
            quadratic = _weight_by_precision(problem, problem.get_quadratic(start), start, pooled)
            prior = replace(prior, strength=is_informative * np.maximum(30 * prior.strength, 300))
            pooled_gram = quadratic.gram
        else:
            start = (optimum + prior.center) / 2 * is_informative[..., None]
            prior = strengthen_prior(prior, is_informative)
    if best is None:
        raise ConvergenceError(
            f"The fit of order {problem.structure.orders} did not converge, even with a penalty: its terms may nearly "
            "cancel, or too many values may be missing.\nUse fewer terms or differences, or omit `order`."
        )
    return best
