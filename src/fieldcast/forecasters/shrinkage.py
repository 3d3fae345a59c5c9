"""The rule that weights a correction to a baseline forecast by how far held-out data supports it."""

from collections.abc import Callable

import numpy as np

_MAX_BLOCKS = 8
_MIN_BLOCKS = 2  # for a standard error
_CONFIDENCE = 0.95


def get_min_validation_steps(horizon: int) -> int:
    """Return the length of the shortest validation period that has two blocks at every lead."""
    return 3 * horizon + 1


def count_validated_leads(origins: np.ndarray, horizon: int) -> int:
    """Return the number of leads at which `origins` span enough blocks to estimate a weight."""
    return sum(_count_blocks(origins, lead) >= _MIN_BLOCKS for lead in range(horizon))


def compute_correction_sums(
    residuals: np.ndarray, corrections: np.ndarray, aggregate: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums of correction times residual, and of correction squared, for `estimate_correction_weights`.

    `aggregate` sums an array shaped like `residuals` to (origin, lead, target). Missing residuals are skipped.
    """
    is_missing = np.isnan(residuals)
    if is_missing.any():
        residuals = np.where(is_missing, 0, residuals)
        corrections = np.where(is_missing, 0, corrections)
    return aggregate(corrections * residuals), aggregate(corrections * corrections)


def estimate_correction_weights(
    origins: np.ndarray, cross_products: np.ndarray, squared_corrections: np.ndarray
) -> np.ndarray:
    """Return the weights of a correction, (lead, target), from its sums over locations, (origin, lead, target).

    `cross_products` is correction times residual and `squared_corrections` is correction squared, so their ratio is the
    optimal weight on validation; no weight between zero and that ratio increases the error there. The weight is shrunk
    toward zero by its uncertainty, which is estimated across blocks longer than the lead because overlapping forecasts
    have correlated errors.
    """
    from scipy.special import stdtrit

    weights = np.zeros(cross_products.shape[1:], np.float32)
    for lead in range(count_validated_leads(origins, len(weights))):
        block_count = _count_blocks(origins, lead)
        starts = np.linspace(0, len(origins), block_count, endpoint=False).astype(int)
        block_cross_products = np.add.reduceat(cross_products[:, lead], starts)
        block_squares = np.add.reduceat(squared_corrections[:, lead], starts)
        total = block_squares.sum(axis=0).clip(min=1e-30)
        optimal_weights = block_cross_products.sum(axis=0) / total
        block_deviations = block_cross_products - optimal_weights * block_squares
        standard_error = np.sqrt(block_count) * block_deviations.std(axis=0, ddof=1) / total
        margin = stdtrit(block_count - 1, _CONFIDENCE) * standard_error
        weights[lead] = (optimal_weights - margin**2 / optimal_weights.clip(min=1e-9)).clip(0, 1)
    return weights


def _count_blocks(origins: np.ndarray, lead: int) -> int:
    """Return the number of blocks, at most `_MAX_BLOCKS`, that are each longer than `lead` and fit in `origins`."""
    return int(min(_MAX_BLOCKS, len(origins), (origins[-1] - origins[0] + 1) // (lead + 2)))
