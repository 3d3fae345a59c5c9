"""Normal equations for every series at once, and their solution under a penalty."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from fieldcast.forecasters.starima import kernels
from fieldcast.forecasters.starima.panel import Panel
from fieldcast.forecasters.starima.structure import ModelStructure

type Regressions = Iterable[tuple[np.ndarray, Panel]]
"""Pairs of a term table, whose last term is regressed on the others, and the panel to regress over."""

_COLLINEARITY_TOLERANCE = 1e-11
"""A term is dropped if earlier terms leave less than this fraction of its variance unexplained."""


@dataclass(frozen=True, eq=False)
class Prior:
    """A penalty on each location's coefficients: adjustable shrinkage toward `center`, and a fixed ridge toward 0."""

    center: np.ndarray  # (equation, 1, term)
    precision: np.ndarray  # (equation, 1, term, term), at a strength of 1
    strength: np.ndarray  # (equation, location)
    ridge: np.ndarray  # (equation, location, term)

    @property
    def is_active(self) -> np.ndarray:
        return (self.strength > 0) | self.ridge.any(axis=-1)

    @property
    def curvature(self) -> np.ndarray:
        return self.strength[..., None, None] * self.precision + self.ridge[..., None] * np.eye(self.ridge.shape[-1])

    def compute_penalty(self, coefficients: np.ndarray) -> float:
        shrinkage = np.vdot(coefficients - self.center, self._compute_shrinkage_gradient(coefficients))
        return float(shrinkage + np.vdot(coefficients, self.ridge * coefficients)) / 2

    def compute_gradient(self, coefficients: np.ndarray) -> np.ndarray:
        return self._compute_shrinkage_gradient(coefficients) + self.ridge * coefficients

    def _compute_shrinkage_gradient(self, coefficients: np.ndarray) -> np.ndarray:
        return self.strength[..., None] * ((coefficients - self.center) @ self.precision[:, 0])


@dataclass(frozen=True, eq=False)
class Quadratic:
    """Each series' sum of squared errors around the coefficients `origin`. Arrays lead with (equation, location)."""

    origin: np.ndarray
    gram: np.ndarray
    moment: np.ndarray
    squares: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_regressions(
        cls, structure: ModelStructure, regressions: Regressions, origin: np.ndarray, tiles: np.ndarray | None = None
    ) -> "Quadratic":
        """Accumulate the normal equations over all locations, or over the location ranges in `tiles`."""
        tiles = np.array([[0, structure.shape[1]]]) if tiles is None else tiles
        products, counts, _ = _accumulate_products(structure, regressions, tiles, np.zeros((0, 0, 0)), np.zeros((0, 0)))
        return cls(origin, products[..., :-1, :-1], products[..., -1, :-1], products[..., -1, -1], counts)

    def select_terms(self, terms: list[int]) -> "Quadratic":
        gram = self.gram[..., terms, :][..., terms]
        return replace(self, origin=self.origin[..., terms], gram=gram, moment=self.moment[..., terms])

    def compute_squared_errors(self, coefficients: np.ndarray) -> np.ndarray:
        step = np.broadcast_to(coefficients - self.origin, self.moment.shape)
        change = np.einsum("vlk,vlk->vl", step, multiply_vectors(self.gram, step) - 2 * self.moment)
        return np.maximum(self.squares + change, 1e-14 * self.squares)

    def apply_weights(self, weights: np.ndarray, pooled: bool) -> "Quadratic":
        """Multiply each series by its weight and, if `pooled`, sum over the locations."""

        def apply_to_array(values: np.ndarray) -> np.ndarray:
            if pooled:
                return np.einsum("vl,vl...->v...", weights, values)[:, None]
            return np.einsum("vl,vl...->vl...", weights, values)

        counts = self.counts * (weights > 0)
        counts = counts.sum(axis=1, keepdims=True) if pooled else counts
        return Quadratic(
            self.origin, apply_to_array(self.gram), apply_to_array(self.moment), apply_to_array(self.squares), counts
        )

    def solve(self, prior: Prior | None = None) -> np.ndarray:
        """Return the coefficients that minimize the squared errors plus the penalty of `prior`."""
        gram, moment = self.gram, self.moment + multiply_vectors(self.gram, self.origin)
        if prior is not None and prior.is_active.any():
            gram, moment = gram + prior.curvature, moment - prior.compute_gradient(np.zeros_like(prior.center))
        return multiply_vectors(invert_grams(gram), moment)


def compute_score_products(
    structure: ModelStructure, regressions: Regressions, step: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Compute the outer products of the scores, summed over time, at the regressions' origin plus `step`.

    If `step` is pooled, scores are first summed within each time step, which allows any correlation between locations.
    """
    broadcast_step = np.array(np.broadcast_to(step, (*weights.shape, step.shape[-1])).swapaxes(1, 2), order="C")
    products, _, scores = _accumulate_products(
        structure, regressions, np.array([[0, structure.shape[1]]]), broadcast_step, weights
    )
    if step.shape[1] == 1:
        return np.einsum("tva,tvb->vab", scores, scores)[:, None]
    return products[..., :-1, :-1] * weights[..., None, None] ** 2


def _accumulate_products(
    structure: ModelStructure,
    regressions: Regressions,
    tiles: np.ndarray,
    coefficients: np.ndarray,
    weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the products of all pairs of terms, the error counts, and the scores of each row."""
    locations = np.concatenate([np.arange(*tile) for tile in tiles])
    products, counts, scores = np.empty(0), np.zeros(structure.shape, np.int64), []
    for table, panel in regressions:
        equation_count, term_count = table.shape[:2]
        products = products if products.size else np.zeros((equation_count, term_count, term_count, len(locations)))
        scores.append(np.zeros((len(panel.kinds) if len(weights) else 0, equation_count, term_count - 1)))
        arrays = panel.signals, panel.inputs, panel.kinds, panel.states, tiles, products, coefficients, weights
        kernels.add_products(table, structure.operators, *arrays, scores[-1], np.empty((term_count, kernels.TILE_SIZE)))
        counts += panel.counts
    lower = np.ascontiguousarray(np.moveaxis(products, -1, 1))
    return lower + np.tril(lower, -1).swapaxes(-1, -2), counts[:, locations], np.concatenate(scores)


def has_information(grams: np.ndarray) -> np.ndarray:
    """Return the mask of nonzero Gram matrices, where the data constrains the coefficients."""
    return np.asarray(grams.any(axis=(-2, -1)))


def get_diagonals(matrices: np.ndarray) -> np.ndarray:
    return np.einsum("...kk->...k", matrices)


def multiply_vectors(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply each of a stack of `matrices` by the corresponding one of `vectors`."""
    return np.einsum("...ab,...b->...a", matrices, vectors)


def invert_grams(grams: np.ndarray) -> np.ndarray:
    """Invert a stack of Gram matrices, with a zero row and column for each collinear term, which R's `lm` also drops.

    Collinearity occurs at an isolated location, or for an input that is the same everywhere. LAPACK has no such solver
    for stacks of matrices, so this uses the sweep operator.
    """
    swept = np.array(np.moveaxis(grams, (-2, -1), (0, 1)), order="C")
    min_pivots = [_COLLINEARITY_TOLERANCE * swept[k, k].copy() for k in range(len(swept))]
    for k in range(len(swept)):
        is_independent = swept[k, k] > min_pivots[k]
        reciprocal = is_independent / np.where(is_independent, swept[k, k], 1)
        column = swept[k] * reciprocal
        swept -= swept[k][:, None] * column
        swept[k] = swept[:, k] = column
        swept[k, k] = -reciprocal
    return np.ascontiguousarray(np.moveaxis(-swept, (0, 1), (-2, -1)))
