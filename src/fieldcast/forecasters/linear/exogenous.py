"""Each location's linear response to the known inputs of a vector autoregression."""

import numpy as np

from fieldcast.core.linalg import NormalEquations
from fieldcast.core.record import Record

_PRIOR_STEPS = 10  # weight of the pooled fit, in steps of one location
_RELATIVE_PENALTY = 1e-3


def fit_responses(
    record: Record, origins: np.ndarray, lags: int, mean: np.ndarray, autocorrelation: np.ndarray
) -> np.ndarray:
    """Return the weights, (lag, known, variable, location), of the known inputs at the latest `lags` steps.

    Both sides are first quasi-differenced with `autocorrelation`, (variable,), to avoid spurious regression between
    drifting series (Cochrane and Orcutt, 1949). Each location is shrunk toward the pooled fit.
    """
    known_count, variable_count = len(record.roles.known), len(autocorrelation)
    size = lags * known_count
    sums = np.zeros((variable_count, record.geometry.size, size + 1, size + 1))
    counts = np.zeros(sums.shape[:2])
    for origin_batch in record.iter_batches(origins if known_count else origins[:0], 4 * (lags + 1)):
        windows = record.read_history(origin_batch, lags + 1) - mean
        for variable, coefficient in enumerate(autocorrelation):
            changes = windows[:, 1:] - coefficient * windows[:, :-1]
            inputs = changes[:, :, variable_count:].reshape(len(origin_batch), size, -1)
            columns = np.concatenate([inputs, changes[:, -1:, variable]], axis=1).T
            is_complete = ~np.isnan(columns).any(axis=1, keepdims=True)
            columns = np.where(is_complete, columns, 0).astype(float, order="C")
            sums[variable] += columns @ columns.swapaxes(1, 2)
            counts[variable] += is_complete.sum(axis=(1, 2))
    pooled_sums = sums.sum(axis=1, keepdims=True) / counts.sum(axis=1).clip(min=1)[:, None, None, None]
    sums += _PRIOR_STEPS * pooled_sums
    equations = NormalEquations(sums[..., :-1, :-1], sums[..., :-1, -1:])
    weights = equations.solve_singular(_RELATIVE_PENALTY * equations.diagonal)[..., 0]
    return np.moveaxis(weights, -1, 0).reshape(lags, known_count, *counts.shape).astype(np.float32)


def apply_responses(known: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Return the effects of centered `known` inputs, (origin, step, known, location), at steps with all lags."""
    lagged = np.lib.stride_tricks.sliding_window_view(np.nan_to_num(known), len(responses), axis=1)
    return np.einsum("otkli,ikvl->otvl", lagged, responses)
