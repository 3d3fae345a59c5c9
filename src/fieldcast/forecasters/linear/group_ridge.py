"""Ridge regression with one penalty per feature group, selected by blocked cross-validation."""

import numpy as np

from fieldcast.core.linalg import FOLD_COUNT, NormalEquations

_TARGET_LAG_PENALTIES = (1e-4, 1e-6, 1e-2)  # of group 0, which starts at the first value
_GROUP_PENALTIES = (3, 0.3, 3e-2, 3e-3, 1e-4)  # of the other groups, in the order tried
_EARLY_STOP_PENALTY = 3e-2  # a group's search ends at the first rejected penalty that is at most this
_MIN_GAIN_STANDARD_ERRORS = 0.3  # improvement required to accept a penalty


def fit_group_ridge(shared: np.ndarray, by_lead: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the weights, (lead, feature), of `shared` (feature, case) followed by `by_lead` (feature, lead, case).

    `truth` is (lead, case), in time order, with NaN where missing. `groups` has each feature's group index. Group 0 is
    always used; the others start excluded, and are added in turn if they reduce the error consistently across folds.
    """
    folds = _build_lead_equations(shared, by_lead, truth)
    total = folds.sum()
    training = total - folds
    scales = total.diagonal + 1e-6 * truth.shape[1]

    def scale_penalties(penalties: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the absolute penalties, (lead, feature), and the indices, of the features with a finite penalty."""
        active_features = np.flatnonzero(np.isfinite(penalties))
        return (penalties * scales)[:, active_features], active_features

    penalties = np.where(groups == 0, _TARGET_LAG_PENALTIES[0], np.inf)
    errors = training.compute_cv_error(folds, *scale_penalties(penalties))
    for group in np.unique(groups):
        for penalty in _GROUP_PENALTIES if group else _TARGET_LAG_PENALTIES[1:]:
            candidate = np.where(groups == group, penalty, penalties)
            candidate_errors = training.compute_cv_error(folds, *scale_penalties(candidate))
            gains = errors - candidate_errors
            if gains.mean() > _MIN_GAIN_STANDARD_ERRORS * gains.std(ddof=1) / np.sqrt(FOLD_COUNT):
                penalties, errors = candidate, candidate_errors
            elif group and penalty <= _EARLY_STOP_PENALTY:
                break
    return total.solve(*scale_penalties(penalties))[..., 0].astype(np.float32)


def _build_lead_equations(shared: np.ndarray, by_lead: np.ndarray, truth: np.ndarray) -> NormalEquations:
    """Return the equations of each fold and lead, with one output.

    The products of the shared features are computed once, and the cases that a lead lacks are subtracted from them.
    """
    shared_count, no_outputs = len(shared), shared[:0]
    is_observed = ~np.isnan(truth)
    lead_columns = np.where(is_observed, np.concatenate([by_lead, truth[None]]), 0)  # (column, lead, case)
    shared_sums = NormalEquations.from_folds(shared, lead_columns.reshape(-1, lead_columns.shape[-1]))
    cross_sums = shared_sums.moments.reshape(FOLD_COUNT, shared_count, *lead_columns.shape[:2])
    column_count = shared_count + len(lead_columns)
    sums = np.empty((FOLD_COUNT, len(truth), column_count, column_count))  # the last column is `truth`
    head, tail = slice(shared_count), slice(shared_count, None)
    for lead, has_truth in enumerate(is_observed):
        sums[:, lead, head, head] = shared_sums.gram
        if not has_truth.all():
            sums[:, lead, head, head] -= NormalEquations.from_folds(shared, no_outputs, ~has_truth).gram
        sums[:, lead, head, tail] = cross_sums[..., lead]
        sums[:, lead, tail, head] = cross_sums[..., lead].swapaxes(1, 2)
        sums[:, lead, tail, tail] = NormalEquations.from_folds(lead_columns[:, lead], no_outputs).gram
    return NormalEquations(sums[..., :-1, :-1], sums[..., :-1, -1:])
