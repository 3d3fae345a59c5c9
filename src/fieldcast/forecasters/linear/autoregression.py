"""Array routines for autoregressions: iteration, error covariances, stabilization and univariate estimation.

Weights have shape (lag, source, series) and, like windows, are ordered from oldest to newest.
"""

import numpy as np

from fieldcast.core.linalg import NormalEquations


def iterate_autoregression(
    past: np.ndarray, weights: np.ndarray, horizon: int, constant: np.ndarray | float = 0
) -> np.ndarray:
    """Iterate the autoregression from `past` (origin, step, series) to a forecast (origin, lead, series)."""
    lags, size = weights.shape[:2]
    steps = np.empty((len(past), lags + horizon, size), past.dtype)
    steps[:, :lags] = past[:, -lags:]
    stacked = weights.reshape(lags * size, size).astype(past.dtype)
    for lead in range(horizon):
        steps[:, lags + lead] = steps[:, lead : lead + lags].reshape(len(past), lags * size) @ stacked + constant
    return steps[:, lags:]


def compute_propagator(lag_weights: np.ndarray, horizon: int) -> np.ndarray:
    """Return the weight of each past step at each lead, (lead, lag), for univariate `lag_weights`, (lag,)."""
    return iterate_autoregression(np.eye(len(lag_weights))[:, :, None], lag_weights[:, None, None], horizon)[:, :, 0].T


def compute_error_covariances(weights: np.ndarray, innovation_covariance: np.ndarray, horizon: int) -> np.ndarray:
    """Return the forecast error covariances, (lead, series, series), given the one-step covariance."""
    past = np.zeros((len(innovation_covariance), len(weights), len(innovation_covariance)))
    past[:, -1] = np.eye(len(innovation_covariance))
    later_responses = iterate_autoregression(past, weights, horizon - 1)
    responses = np.concatenate([past[:, -1:], later_responses], axis=1).swapaxes(0, 1)
    return np.cumsum(responses.swapaxes(1, 2) @ innovation_covariance @ responses, axis=0)


def stabilize_weights(weights: np.ndarray) -> np.ndarray:
    """Rescale `weights` so that no root lies outside the unit circle. All roots shrink by the same factor."""
    lags, size = weights.shape[:2]
    companion = np.eye(lags * size, k=-size)
    companion[:, (lags - 1) * size :] = weights.reshape(lags * size, size)
    radius = np.abs(np.linalg.eigvals(companion)).max(initial=1)
    return weights / radius ** np.arange(lags, 0, -1)[:, None, None]


def compute_pooled_products(windows: np.ndarray) -> np.ndarray:
    """Return the cross products, (step, step), of `windows` (origin, step, series), pooled over the other axes."""
    steps = windows.swapaxes(0, 1).astype(float, order="C").reshape(windows.shape[1], -1)
    return steps @ steps.T


def fit_univariate_weights(products: np.ndarray) -> np.ndarray:
    """Return stable weights, (lag,), of the last step on the earlier ones, from `compute_pooled_products`."""
    weights = NormalEquations(products[:-1, :-1], products[:-1, -1:]).solve_singular()
    return stabilize_weights(weights[:, :, None])[:, 0, 0]
