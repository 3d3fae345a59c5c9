"""Normal equations of ridge regressions, and their blocked cross-validation.

Each model keeps its own rule for the penalties. This module accumulates, solves and scores the equations.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

FOLD_COUNT = 5
"""The number of folds. They are contiguous blocks, because consecutive samples are autocorrelated."""

_RELATIVE_JITTER = 1e-10
_ABSOLUTE_JITTER = 1e-30


def split_folds(sample_count: int) -> list[slice]:
    """Return the samples of each fold. As in `np.array_split`, the first folds take the remainder."""
    size, remainder = divmod(sample_count, FOLD_COUNT)
    sizes = [size + 1] * remainder + [size] * (FOLD_COUNT - remainder)
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@dataclass(frozen=True, eq=False)
class NormalEquations:
    """The sums X'X and X'Y of a linear regression. Adding or subtracting two instances adds or removes samples.

    Leading axes hold independent regressions, such as folds, leads or locations. If the last leading axis of `gram` has
    length 1, the regressions along it share that matrix, and it is factorized once.
    """

    gram: np.ndarray  # X'X: (..., feature, feature)
    moments: np.ndarray  # X'Y: (..., feature, output)

    @classmethod
    def from_samples(
        cls, features: np.ndarray, outputs: np.ndarray, mask: np.ndarray | None = None
    ) -> "NormalEquations":
        """Sum `features`, (feature, sample), and `outputs`, (output, sample), over the samples where `mask` is true.

        The sums are in float64, because lagged features can be nearly collinear.
        """
        if mask is not None and not mask.all():
            features = features.compress(mask, axis=1)
            outputs = outputs.compress(mask, axis=1)
        features = features.astype(float, copy=False)
        return cls(features @ features.T, features @ outputs.astype(float, copy=False).T)

    @classmethod
    def from_folds(cls, features: np.ndarray, outputs: np.ndarray, mask: np.ndarray | None = None) -> "NormalEquations":
        """Apply `from_samples` to each fold of samples that are in time order. The first axis is the fold."""
        return cls.stack(
            cls.from_samples(features[:, fold], outputs[:, fold], None if mask is None else mask[fold])
            for fold in split_folds(features.shape[1])
        )

    @classmethod
    def stack(cls, equations: Iterable["NormalEquations"]) -> "NormalEquations":
        """Stack `equations` along a new first axis. A shared Gram matrix is repeated only if others are not shared."""
        parts = list(equations)
        grams = np.broadcast_arrays(*(part.gram for part in parts))
        return cls(np.stack(grams), np.stack([part.moments for part in parts]))

    def __getitem__(self, index: int | slice | np.ndarray) -> "NormalEquations":
        """Index the first leading axis."""
        return NormalEquations(self.gram[index], self.moments[index])

    def __add__(self, other: "NormalEquations") -> "NormalEquations":
        return NormalEquations(self.gram + other.gram, self.moments + other.moments)

    def __sub__(self, other: "NormalEquations") -> "NormalEquations":
        return NormalEquations(self.gram - other.gram, self.moments - other.moments)

    def sum(self) -> "NormalEquations":
        """Pool the samples along the first leading axis."""
        return NormalEquations(self.gram.sum(axis=0), self.moments.sum(axis=0))

    def cumsum(self) -> "NormalEquations":
        """Pool the samples of each index of the first leading axis with those of all earlier indices."""
        return NormalEquations(self.gram.cumsum(axis=0), self.moments.cumsum(axis=0))

    @property
    def diagonal(self) -> np.ndarray:
        """Each feature's sum of squares: (..., feature)."""
        return np.diagonal(self.gram, axis1=-2, axis2=-1)

    def select_features(self, indices: np.ndarray) -> "NormalEquations":
        """Return the equations of the regression on the features at `indices` only."""
        return NormalEquations(self.gram[..., indices[:, None], indices], self.moments[..., indices, :])

    def solve(self, penalty: np.ndarray | float, active_features: np.ndarray | None = None) -> np.ndarray:
        """Return the weights w, (..., feature, output), that minimize |Y - Xw|² + sum(penalty * w²).

        If `active_features` is given, only the features at those indices are fitted, and the others have zero weight.
        `penalty` broadcasts to (..., fitted feature).
        """
        if active_features is None:
            return _apply_batched(np.linalg.solve, self._penalize_gram(penalty), self.moments)
        weights = np.zeros_like(self.moments)
        weights[..., active_features, :] = self.select_features(active_features).solve(penalty)
        return weights

    def solve_singular(self, penalty: np.ndarray | float = 0) -> np.ndarray:
        """Like `solve`, with a negligible extra penalty for singular equations. An all-zero feature has zero weight."""
        return self.solve(penalty + _RELATIVE_JITTER * (self.diagonal + penalty) + _ABSOLUTE_JITTER)

    def solve_cholesky(self, penalty: np.ndarray | float) -> np.ndarray:
        """Like `solve`, for one large regression with a positive `penalty`. The factorization costs half as much."""
        from scipy.linalg import cho_factor, cho_solve

        factor = cho_factor(self._penalize_gram(penalty), check_finite=False)
        return cho_solve(factor, self.moments, check_finite=False)

    def compute_cv_error(
        self, test_folds: "NormalEquations", penalty: np.ndarray | float, active_features: np.ndarray | None = None
    ) -> np.ndarray:
        """Solve each fold of these training equations, and return its squared error on `test_folds`: (fold,).

        The error is summed over all outputs and regressions. It omits Y'Y, which is the same for every `penalty`.
        """
        weights = self.solve(penalty, active_features)
        errors = weights * (_apply_batched(np.matmul, test_folds.gram, weights) - 2 * test_folds.moments)
        return errors.sum(axis=tuple(range(1, errors.ndim)))

    def _penalize_gram(self, penalty: np.ndarray | float) -> np.ndarray:
        """Return a copy of `gram` with `penalty` added to its diagonal."""
        penalized = self.gram.copy()
        diagonal = np.einsum("...ii->...i", penalized)  # a writable view
        diagonal += penalty
        return penalized


def _apply_batched(
    operation: Callable[[np.ndarray, np.ndarray], np.ndarray], matrices: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return `operation(matrices, columns)`. Single columns that share a matrix are processed as one matrix."""
    if matrices.ndim > 2 and matrices.shape[-3] == 1 and columns.shape[-1] == 1:
        return operation(matrices, columns.swapaxes(-1, -3)).swapaxes(-1, -3)
    return operation(matrices, columns)
