"""Tests of the rule that weights a correction."""

import numpy as np
import pytest

from fieldcast.forecasters.shrinkage import compute_correction_sums, estimate_correction_weights


def test_correction_sums_skip_missing_residuals():
    residuals, corrections = np.array([1.0, np.nan, -2.0]), np.array([3.0, 100.0, 4.0])
    assert compute_correction_sums(residuals, corrections, np.sum) == (3 - 8, 9 + 16)


@pytest.mark.parametrize(("true_weight", "low", "high"), [(0, 0, 0.02), (0.5, 0.45, 0.51), (2, 1, 1)])
def test_correction_weights_estimate_true_weight(true_weight, low, high):
    correction, noise = np.random.default_rng(0).normal(size=(2, 200, 1, 100, 10))
    residuals = true_weight * correction + noise
    weights = estimate_correction_weights(
        np.arange(200), (residuals * correction).sum(-1), np.square(correction).sum(-1)
    )
    assert low <= weights.mean() <= high


def test_correction_weights_are_zero_when_all_forecasts_overlap():
    perfect = np.ones((6, 12, 1))
    assert estimate_correction_weights(np.arange(6), perfect, perfect).ravel().tolist() == [1, 1] + [0] * 10
