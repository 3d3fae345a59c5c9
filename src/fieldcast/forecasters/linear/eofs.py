"""Empirical orthogonal functions (EOFs), and EOF-based imputation of missing values."""

import numpy as np

from fieldcast.core.linalg import NormalEquations

_OVERSAMPLING = 10
_POWER_ITERATIONS = 2
_MAX_FACTORS = 12
_IMPUTATION_ITERATIONS = 3
_PRIOR_STEPS = 3


def compute_leading_eofs(frames: np.ndarray, max_modes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the EOFs, (mode, series), of centered `frames`, (step, series), and the variance along each.

    Uses a randomized SVD (Halko, Martinsson and Tropp, 2011). Modes that contain only rounding error are dropped.
    """
    basis = np.random.default_rng(0).standard_normal((len(frames), max_modes + _OVERSAMPLING), frames.dtype)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(frames @ (frames.T @ basis))[0]
    _, singular_values, eofs = np.linalg.svd(basis.T @ frames, full_matrices=False)
    count = min(max_modes, np.count_nonzero(singular_values > 1e-5 * singular_values[0]))
    return eofs[:count].copy(), singular_values[:count] ** 2 / len(frames)


def impute_with_ppca(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Impute the NaNs of centered `frames` in place, by probabilistic PCA (Tipping and Bishop, 1999).

    Return the loadings, (factor, series), and the shift of each series' mean due to the imputed values. The shift is
    subtracted from `frames`.
    """
    missing, shift = np.isnan(frames), np.zeros(frames.shape[1], frames.dtype)
    frames[missing] = 0
    center, factors = frames.mean(axis=0), _estimate_factors(frames)
    for _ in range(_IMPUTATION_ITERATIONS if missing.any() else 0):
        _impute_by_regression(frames, missing, _impute_from_factors(frames, missing, factors) @ factors.T)
        change = frames.mean(axis=0) - center
        frames -= change
        shift += change
        factors = _estimate_factors(frames)
    _impute_from_factors(frames, missing, factors)
    return factors, shift


def fill_forward(windows: np.ndarray, factors: np.ndarray, autocorrelation: np.ndarray) -> np.ndarray:
    """Impute the NaNs of centered `windows` (origin, step, series) in place, from the same and earlier steps.

    An imputed value is `autocorrelation` times the previous value, plus an anomaly inferred from the observed series.
    """
    missing = np.isnan(windows)
    for step in np.flatnonzero(missing.any(axis=(0, 2))):
        predicted = autocorrelation * windows[:, step - 1] if step else 0
        anomalies = _impute_from_factors(windows[:, step] - predicted, missing[:, step], factors)
        np.copyto(windows[:, step], predicted + anomalies, where=missing[:, step])
    return windows


def _impute_from_factors(frames: np.ndarray, missing: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Replace each missing value of `frames` (step, series) with its expectation given the rest of its frame."""
    for step in np.flatnonzero(missing.any(axis=1)):
        observed_factors = factors * ~missing[step]
        moments = observed_factors @ np.where(missing[step], 0, frames[step])
        scores = NormalEquations(observed_factors @ observed_factors.T, moments[:, None]).solve(1)[:, 0]
        np.copyto(frames[step], scores @ factors, where=missing[step])
    return frames


def _estimate_factors(frames: np.ndarray) -> np.ndarray:
    """Return the EOFs whose variance exceeds the noise level (the mean series variance), in units of that noise."""
    eofs, variances = compute_leading_eofs(frames, _MAX_FACTORS)
    excess = variances * frames.size / max(float(np.vdot(frames, frames)), 1e-30) - 1
    return eofs[excess > 0] * np.sqrt(excess[excess > 0, None])


def _impute_by_regression(frames: np.ndarray, missing: np.ndarray, scores: np.ndarray) -> None:
    """Impute each series from a regression on its observed steps, so that sparse series converge quickly."""
    inputs = np.pad(scores / scores.std(axis=0).clip(min=1e-30), ((0, 0), (0, 1)), constant_values=1)
    size, observed = inputs.shape[1], (~missing).astype(frames.dtype)
    grams = (observed.T @ (inputs[:, :, None] * inputs[:, None]).reshape(len(inputs), -1)).reshape(-1, size, size)
    observed *= frames
    weights = NormalEquations(grams, (observed.T @ inputs)[:, :, None]).solve(_PRIOR_STEPS)
    np.copyto(frames, inputs @ weights[:, :, 0].T, where=missing)
