"""Stationarity and invertibility: testing them, and enforcing them by damping or by shrinkage priors.

Estimates with a root up to 2% outside the unit circle are damped. Beyond that, pooled estimates get a ridge penalty on
their spatial, cross and MA terms, and per-location estimates are shrunk toward the pooled ones. Smooth grids nearly
always need this, because least squares would amplify checkerboard patterns.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy.sparse import coo_array, csr_array, eye_array

from fieldcast.core.sampling import sample_stratified
from fieldcast.forecasters.starima.config import POLYNOMIALS
from fieldcast.forecasters.starima.quadratic import (
    Prior,
    Quadratic,
    get_diagonals,
    has_information,
    invert_grams,
    multiply_vectors,
)
from fieldcast.forecasters.starima.structure import ModelStructure

_MAX_DENSE_SIZE = 300
"""Up to this size, the radius is computed from eigenvalues. Above it, from the decay rate of simulated noise."""

_PEAK_WINDOW_STEPS = 20


MAX_DAMPED_RADIUS = 1.02
"""A spectral radius up to this is fixed by damping alone, which changes the coefficients less than a penalty."""

_MIN_RIDGE = 1e-8
"""The smallest ridge, as a fraction of a term's sum of squares."""

_MAX_PENALTY_ROUNDS = 30
_SIMULATION_STEPS = 600


class LagPolynomial:
    """One of a model's four lag polynomials, as a state transition matrix. A seasonal lag counts as one step."""

    def __init__(self, structure: ModelStructure, coefficients: np.ndarray, kind: str) -> None:
        self.structure = structure
        self.term_indices = [k for k, term in enumerate(structure.terms) if term.kind == kind]
        self.lags = np.array([structure.terms[k].lag for k in self.term_indices], int)
        self.lags //= max(structure.orders.season, 1) if kind.startswith("seasonal") else 1
        self.factors = coefficients[..., self.term_indices] * (-1 if kind.endswith("ma") else 1)

    def compute_radius(self, max_steps: int = 4000) -> float:
        """Return the spectral radius, or an upper bound on it if that is below 0.98."""
        if (bound := self._compute_radius_bound()) < 0.98:
            return bound
        matrix = self._build_transition_matrix()
        if matrix.shape[1] > _MAX_DENSE_SIZE:
            return self._simulate_growth(matrix, max_steps)[0]
        return _compute_companion_radius(matrix.toarray().astype(float).tobytes(), matrix.shape[1])

    def find_unstable_series(self, max_steps: int) -> np.ndarray:
        """Return the mask of the series in which simulated noise grows, or decays slowest."""
        amplitude = self._simulate_growth(self._build_transition_matrix(), max_steps)[1].reshape(self.structure.shape)
        return amplitude >= min(1, 0.1 * amplitude.max())

    def _compute_radius_bound(self) -> float:
        """Bound the radius by the largest row sum. The bound is valid but loose for cross terms, whose units differ."""
        if not self.term_indices:
            return 0.0
        row_sums = [np.ones(self.structure.shape[1]), *(abs(matrix).sum(axis=1) for matrix in self.structure.matrices)]
        weights = np.stack([row_sums[self.structure.terms[k].spatial_lag] for k in self.term_indices], axis=-1)
        largest = float((np.abs(self.factors) * weights).sum(axis=-1).max())
        return float(largest ** (1 / self.lags.max())) if largest < 1 else np.inf

    def _build_transition_matrix(self) -> csr_array:
        """Build the transition matrix in units of each variable's range, so that one noise scale suits them all."""
        equation_count, location_count = self.structure.shape
        variable_scales = self.structure.series_statistics.ranges[:equation_count].max(axis=1)
        variable_scales = np.where(variable_scales > 0, variable_scales, 1)
        weights = [eye_array(location_count, format="coo"), *(matrix.tocoo() for matrix in self.structure.matrices)]
        factors = self.factors * self.structure.series_statistics.is_active[..., None]
        entries = []
        for v in range(equation_count):
            for index, (k, lag) in enumerate(zip(self.term_indices, self.lags, strict=True)):
                weight_matrix = weights[self.structure.terms[k].spatial_lag]
                source = (v + self.structure.terms[k].source) % equation_count
                values = factors[v, weight_matrix.row, index] * weight_matrix.data
                values = values * variable_scales[source] / variable_scales[v]
                rows = v * location_count + weight_matrix.row
                columns = ((lag - 1) * equation_count + source) * location_count + weight_matrix.col
                entries.append((values, rows, columns))
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        series_count = equation_count * location_count
        return coo_array((values, (rows, columns)), (series_count, series_count * self.lags.max())).tocsr()

    @staticmethod
    def _simulate_growth(matrix: csr_array, max_steps: int) -> tuple[float, np.ndarray]:
        """Propagate noise until it has clearly decayed or grown.

        Return its growth rate and each series' last amplitude.
        """
        size = matrix.shape[0]
        state = np.random.default_rng(0).normal(size=matrix.shape[1])
        peaks = [np.abs(state).max()]
        while _PEAK_WINDOW_STEPS * len(peaks) <= max_steps and 1e-7 < peaks[-1] < 1e5:
            amplitude = np.zeros(size)
            for _ in range(_PEAK_WINDOW_STEPS):
                state = np.concatenate([matrix @ state, state[:-size]])
                np.maximum(amplitude, np.abs(state[:size]), out=amplitude)
            peaks.append(amplitude.max())
        half = len(peaks) // 2
        return float((peaks[-1] / peaks[-1 - half]) ** (1 / (_PEAK_WINDOW_STEPS * half))), amplitude


@lru_cache(maxsize=len(POLYNOMIALS))
def _compute_companion_radius(rows: bytes, width: int) -> float:
    """Return the spectral radius of the companion matrix whose first rows are `rows`.

    It is cached because both the optimization and `build_estimates` need it at the optimum.
    """
    top = np.frombuffer(rows).reshape(-1, width)
    return float(np.abs(np.linalg.eigvals(np.vstack([top, np.eye(width - len(top), width)]))).max())


def build_polynomials(structure: ModelStructure, coefficients: np.ndarray) -> dict[str, LagPolynomial]:
    return {kind: LagPolynomial(structure, coefficients, kind) for kind in POLYNOMIALS}


def damp_coefficients(
    structure: ModelStructure, coefficients: np.ndarray, max_radius: float | None = None
) -> tuple[np.ndarray, dict[str, float]]:
    """Move all roots inside the unit circle, or within `max_radius`. Return the coefficients and the original radii.

    Scaling the terms at lag k by s**k scales every root by s.
    """
    coefficients, radii = coefficients.copy(), {}
    for kind, polynomial in build_polynomials(structure, coefficients).items():
        radius = radii[kind] = polynomial.compute_radius()
        if radius >= (max_radius or 1):
            target = max_radius or 1 - np.clip(radius - 1, 1e-5, 2e-3)
            coefficients[..., polynomial.term_indices] *= (target / radius) ** polynomial.lags
    return coefficients, radii


def build_ridge_prior(structure: ModelStructure, pooled: Quadratic) -> Prior:
    """Return a zero-strength ridge prior for a pooled fit, on all terms except own AR lags and known inputs.

    On a smooth field, least squares gives the own and neighbor terms large coefficients of opposite sign. They fit the
    patterns in the data, but would amplify a checkerboard pattern, which the data does not contain.
    """
    is_penalized = [
        term.kind.endswith("ma") or (term.kind != "known" and term.spatial_lag + term.source > 0)
        for term in structure.terms
    ]
    precision = _MIN_RIDGE * pooled.gram * np.diag(is_penalized)
    return Prior(np.zeros_like(pooled.moment), precision, np.zeros(pooled.squares.shape), np.zeros_like(pooled.moment))


def build_pooling_prior(per_series: Quadratic, center: np.ndarray, pooled_prior: Prior) -> Prior:
    """Return a zero-strength Gaussian prior around `center`, with its covariance estimated by empirical Bayes.

    The covariance is full, since the sum of two collinear terms may vary far less than their difference.
    Each location inherits the ridge of `pooled_prior`; otherwise all would deviate from `center` in the same direction.
    """
    ridge_fractions = pooled_prior.strength[..., None] * _MIN_RIDGE * (get_diagonals(pooled_prior.precision) > 0)
    ridge = ridge_fractions * get_diagonals(per_series.gram)
    moments = per_series.moment + multiply_vectors(per_series.gram, per_series.origin - center) - ridge * center
    precisions = []
    for grams, moment, diagonal in zip(per_series.gram, moments, ridge, strict=True):
        sample = sample_stratified(np.flatnonzero(has_information(grams)), 256)
        penalized_grams = grams[sample] + diagonal[sample, None] * np.eye(center.shape[-1])
        precisions.append(
            _estimate_prior_precision(penalized_grams, moment[sample]) if len(sample) else np.zeros(grams.shape[1:])
        )
    return Prior(center, np.array(precisions)[:, None], np.zeros(per_series.squares.shape), ridge)


def _estimate_prior_precision(grams: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Estimate the prior precision by EM, in coordinates in which a typical location's estimates have unit variance."""
    term_count = grams.shape[-1]
    squares = get_diagonals(grams)
    term_scales = np.sqrt(np.where(squares.any(axis=0), squares.mean(axis=0), 1))
    traces = (squares / term_scales**2).sum(axis=1)
    mean_gram = np.average(grams, 0, 1 / np.maximum(traces, np.median(traces))) / np.outer(term_scales, term_scales)
    cholesky_factor = term_scales[:, None] * np.linalg.cholesky(mean_gram + 1e-9 * np.eye(term_count))
    whitening = np.linalg.inv(cholesky_factor)
    grams, moments = whitening @ grams @ whitening.T, moments @ whitening.T
    covariance = np.eye(term_count)
    for _ in range(40):
        posterior = invert_grams(grams + np.linalg.inv(covariance))
        means = multiply_vectors(posterior, moments)
        scatter = posterior.sum(axis=0) + means.T @ means
        # A few locations cannot determine a full covariance, so it is shrunk toward an isotropic one.
        covariance = (scatter + np.trace(scatter) / len(grams) * np.eye(term_count)) / (len(grams) + term_count)
    return cholesky_factor @ np.linalg.inv(covariance) @ cholesky_factor.T


def strengthen_prior(prior: Prior, mask: np.ndarray) -> Prior:
    """Return `prior` with its strength tripled, to at least 1, for the series where `mask` is true."""
    return replace(prior, strength=np.where(mask, np.maximum(3 * prior.strength, 1), prior.strength))


def penalize_until_stable(
    structure: ModelStructure, gram: np.ndarray, coefficients: np.ndarray, prior: Prior
) -> tuple[np.ndarray, Prior]:
    """Strengthen `prior` where the model is unstable, until it is stable. Return the new optimum and prior.

    `coefficients` is the optimum under `prior`, and `gram` is the curvature of the unpenalized loss.
    """
    quadratic = Quadratic(
        coefficients, gram, prior.compute_gradient(coefficients), *np.zeros((2, *prior.strength.shape))
    )
    is_informative = has_information(gram)
    for attempt in range(_MAX_PENALTY_ROUNDS):
        limit = 1 if attempt else MAX_DAMPED_RADIUS
        unstable = [
            polynomial
            for polynomial in build_polynomials(structure, coefficients).values()
            if polynomial.compute_radius(_SIMULATION_STEPS) >= limit
        ]
        if not unstable:
            break
        is_local = coefficients.shape[1] > 1 and attempt < 2 * _MAX_PENALTY_ROUNDS // 3
        needs_penalty = is_informative
        if is_local:
            masks = [polynomial.find_unstable_series(_SIMULATION_STEPS) for polynomial in unstable]
            needs_penalty = is_informative & np.any(masks, axis=0)
        prior = strengthen_prior(prior, needs_penalty)
        coefficients = quadratic.solve(prior)
    return coefficients, prior
