"""Tests of `NormalEquations` against scikit-learn, and against regressions on the samples themselves."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold

from fieldcast.core.linalg import FOLD_COUNT, NormalEquations, split_folds

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(4, 103))
OUTPUTS = RNG.normal(size=(3, 4)) @ FEATURES + RNG.normal(size=(3, 103))
PENALTY = 7.0


def fit_reference(features, outputs):
    return Ridge(PENALTY, fit_intercept=False).fit(features.T, outputs.T).coef_.T


@pytest.mark.parametrize("sample_count", [0, 3, 5, 103])
def test_split_folds_matches_array_split(sample_count):
    samples = np.arange(sample_count)
    expected = [fold.tolist() for fold in np.array_split(samples, FOLD_COUNT)]
    assert [samples[fold].tolist() for fold in split_folds(sample_count)] == expected


@pytest.mark.parametrize(
    "solve", [NormalEquations.solve, NormalEquations.solve_singular, NormalEquations.solve_cholesky]
)
def test_solvers_match_scikit_learn_and_leave_equations_unchanged(solve):
    equations = NormalEquations.from_samples(FEATURES, OUTPUTS)
    np.testing.assert_allclose(solve(equations, PENALTY), fit_reference(FEATURES, OUTPUTS))
    np.testing.assert_allclose(equations.gram, FEATURES @ FEATURES.T)


def test_solve_applies_one_penalty_per_feature():
    equations = NormalEquations(np.diag([1.0, 2.0]), np.array([[6.0], [12.0]]))
    assert equations.solve(np.array([1.0, 4.0])).tolist() == [[3.0], [2.0]]


def test_solve_gives_inactive_features_zero_weight():
    active_features = np.array([0, 2])
    weights = NormalEquations.from_samples(FEATURES, OUTPUTS).solve(PENALTY, active_features)
    np.testing.assert_allclose(weights[active_features], fit_reference(FEATURES[active_features], OUTPUTS))
    assert not weights[[1, 3]].any()


def test_solve_singular_splits_weight_between_duplicates_and_ignores_zero_feature():
    features = np.stack([FEATURES[0], FEATURES[0], np.zeros(103)])
    weights = NormalEquations.from_samples(features, 2 * FEATURES[:1]).solve_singular()
    np.testing.assert_allclose(weights[:, 0], [1, 1, 0], atol=1e-4)


def test_from_folds_skips_masked_samples():
    mask = np.arange(103) % 3 > 0
    equations = NormalEquations.from_folds(FEATURES, np.where(mask, OUTPUTS, np.nan), mask).sum()
    np.testing.assert_allclose(equations.solve(PENALTY), fit_reference(FEATURES[:, mask], OUTPUTS[:, mask]))


def test_from_samples_sums_float32_in_float64():
    features = np.array([[4096, 1]], np.float32)
    assert NormalEquations.from_samples(features, features).gram.item() == 2**24 + 1


@pytest.mark.parametrize("is_gram_shared", [False, True])
def test_compute_cv_error_matches_refitting_each_fold(is_gram_shared):
    expected = []
    for training, test in KFold(FOLD_COUNT).split(FEATURES.T):
        predictions = fit_reference(FEATURES[:, training], OUTPUTS[:, training]).T @ FEATURES[:, test]
        expected.append(np.sum((OUTPUTS[:, test] - predictions) ** 2) - np.sum(OUTPUTS[:, test] ** 2))
    folds = NormalEquations.from_folds(FEATURES, OUTPUTS)
    if is_gram_shared:  # one regression per output, in place of one regression with three outputs
        folds = NormalEquations(folds.gram[:, None], folds.moments.mT[..., None])
    np.testing.assert_allclose((folds.sum() - folds).compute_cv_error(folds, PENALTY), expected)


def test_cumsum_pools_earlier_folds():
    weights = NormalEquations.from_folds(FEATURES[:, :100], OUTPUTS[:, :100]).cumsum()[1].solve(PENALTY)
    np.testing.assert_allclose(weights, fit_reference(FEATURES[:, :40], OUTPUTS[:, :40]))
