"""The estimation objectives: the conditional Gaussian likelihood of a panel, and linear least squares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fieldcast.core.record import Record
from fieldcast.forecasters.starima.kernels import FITTED, E
from fieldcast.forecasters.starima.panel import Panel, iter_panel_chunks
from fieldcast.forecasters.starima.quadratic import Prior, Quadratic, Regressions, get_diagonals, invert_grams
from fieldcast.forecasters.starima.structure import ModelStructure

type CovarianceType = Literal["common", "own", "full"]
"""The error covariance: one variance per variable (least squares), one per series, or a full matrix."""

type GradientFunction = Callable[[], np.ndarray]


def compute_precisions(
    structure: ModelStructure, squares: np.ndarray, counts: np.ndarray, covariance: CovarianceType
) -> np.ndarray:
    """Return the reciprocal of each series' variance, with 0 for an excluded series.

    An exact fit gets a finite weight.
    """
    is_used = structure.is_varying & (counts > 0)
    squares = np.where(is_used, squares + counts * (1e-7 * structure.series_statistics.ranges[: len(is_used)]) ** 2, 0)
    counts = counts * is_used
    if covariance == "common":
        squares, counts = squares.sum(axis=1, keepdims=True), counts.sum(axis=1, keepdims=True)
    return is_used * counts / np.where(squares > 0, squares, 1)


@dataclass(eq=False)
class Likelihood:
    """The conditional Gaussian likelihood, with the error covariance concentrated out."""

    structure: ModelStructure
    panel: Panel
    covariance: CovarianceType

    def __post_init__(self) -> None:
        self.counts = self.panel.counts * self.structure.is_varying
        self._cached_coefficients = np.empty(0)

    def run_recursion(self, coefficients: np.ndarray) -> np.ndarray:
        """Write the errors under `coefficients` to the panel, and return their sums of squares."""
        if not np.array_equal(coefficients, self._cached_coefficients):
            self._cached_coefficients, self._recursion = coefficients, self.structure.build_recursion(coefficients)
            self._squares = self.structure.run_recursion(self._recursion, self.panel)
        return self._squares

    def build_regressions(self, coefficients: np.ndarray) -> Regressions:
        self.run_recursion(coefficients)
        return self.structure.iter_linearized_regressions(coefficients, self.panel)

    def get_quadratic(self, coefficients: np.ndarray) -> Quadratic:
        """Return the Gauss-Newton approximation of the loss around `coefficients`."""
        return Quadratic.from_regressions(self.structure, self.build_regressions(coefficients), coefficients)

    def compute_loss(self, coefficients: np.ndarray) -> tuple[float, GradientFunction]:
        """Return the negative log likelihood, and a gradient function that is valid until the next `run_recursion`."""
        squares, errors = self.run_recursion(coefficients), self.panel.signals[E]
        if not np.isfinite(squares).all():
            return np.inf, lambda: coefficients
        if self.covariance == "full":
            precision = self._compute_precision_matrix()
            value = -self.counts.max() * np.linalg.slogdet(precision)[1] / 2
            grad_errors, weights = np.zeros_like(errors), np.ones(squares.shape)
            grad_errors[:, self.structure.is_varying] = errors[:, self.structure.is_varying] @ precision
        else:
            grad_errors, weights = errors, compute_precisions(self.structure, squares, self.counts, self.covariance)
            value = -np.vdot(self.counts, np.log(np.where(weights > 0, weights, 1))) / 2

        def compute_gradient() -> np.ndarray:
            gradient = self.structure.compute_gradient(self._recursion, self.panel, grad_errors, weights)
            return gradient.sum(axis=1, keepdims=True) if coefficients.shape[1] == 1 else gradient

        return float(value), compute_gradient

    def _compute_precision_matrix(self) -> np.ndarray:
        """Return the inverse error covariance. Jitter on the diagonal keeps it nonsingular for an exact fit."""
        errors = self.panel.signals[E][self.panel.kinds == FITTED][:, self.structure.is_varying].astype(float)
        covariance = errors.T @ errors / len(errors)
        ranges = self.structure.series_statistics.ranges[: self.structure.shape[0]][self.structure.is_varying]
        floor = (1e-7 * ranges) ** 2
        return np.linalg.inv(covariance + np.diag(1e-9 * covariance.diagonal() + floor))

    def compute_joint_covariances(self, coefficients: np.ndarray, prior: Prior) -> np.ndarray:
        """Compute the covariance of the estimates under a full error covariance, which couples all equations."""
        equation_count, location_count = self.structure.shape
        _, group_count, term_count = coefficients.shape
        is_used = self.structure.is_varying.ravel()
        products = np.zeros((equation_count * location_count * term_count,) * 2)
        for _, panel_chunk in self.build_regressions(coefficients):
            derivatives = panel_chunk.signals[E :: self.structure.n_signals, panel_chunk.kinds == FITTED].astype(float)
            flat = np.moveaxis(derivatives, 0, -1).reshape(-1, len(products))
            products += flat.T @ flat
        precision = np.zeros((equation_count * location_count,) * 2)
        precision[np.ix_(is_used, is_used)] = self._compute_precision_matrix()
        products *= np.kron(precision, np.ones((term_count, term_count)))
        grouped_shape = equation_count, group_count, location_count // group_count, term_count
        information = products.reshape(grouped_shape * 2).sum(axis=(2, 6))
        np.einsum("vgavgb->vgab", information)[:] += prior.curvature
        flat = information.reshape((coefficients.size,) * 2)
        is_estimable = get_diagonals(invert_grams(np.einsum("vgavgb->vgab", information))).ravel() > 0
        covariance = np.zeros_like(flat)
        covariance[np.ix_(is_estimable, is_estimable)] = np.linalg.inv(flat[np.ix_(is_estimable, is_estimable)])
        return np.einsum("vgavgb->vgab", covariance.reshape(information.shape))


@dataclass(eq=False)
class LeastSquaresLoss:
    """The loss of a model that is linear in its coefficients.

    One streaming pass gives the exact quadratic, so the data is not kept in memory.
    """

    structure: ModelStructure
    record: Record
    covariance: CovarianceType

    def __post_init__(self) -> None:
        self.origin = np.zeros((self.structure.shape[0], 1, len(self.structure.terms)))
        self._quadratic = Quadratic.from_regressions(self.structure, self.build_regressions(self.origin), self.origin)

    def build_regressions(self, coefficients: np.ndarray) -> Regressions:
        structure = self.structure
        panels = iter_panel_chunks(self.record, structure.orders, structure.series_statistics, structure.dtype)
        return map(structure.build_regression, panels)

    def get_quadratic(self, coefficients: np.ndarray) -> Quadratic:
        return self._quadratic


type EstimationProblem = LeastSquaresLoss | Likelihood
