"""L-BFGS, preconditioned with each location's Gauss-Newton block.

SciPy's optimizers accept no preconditioner, and without one real data requires hundreds of evaluations. They also
cannot handle the infinite loss of a trial step that is not invertible.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

import numpy as np

from fieldcast.forecasters.starima.likelihood import GradientFunction, Likelihood
from fieldcast.forecasters.starima.quadratic import Prior, get_diagonals, invert_grams, multiply_vectors

_HISTORY_SIZE = 20
_SMALL_PARAMETER_COUNT = 64
"""Up to this many unpenalized coefficients are solved to high precision, for comparison with other programs."""

_LONG_SEARCH_MAX_VALUES = 2**22
"""Up to this product of value count and term count, a model with few coefficients gets more iterations.

A fit that needs them is usually near the invertibility boundary, and is faster to restart with a small ridge.
"""

_MAX_DIVERGED_STEPS = 8
"""The number of diverged trial steps after which the optimum is assumed to be on the invertibility boundary."""

type CurvaturePairs = deque[tuple[np.ndarray, np.ndarray]]
type Preconditioner = Callable[[np.ndarray], np.ndarray]


@dataclass(eq=False)
class OptimizerTimeout:
    """The optimizer's deadline, and whether it has stopped a search."""

    deadline: float = np.inf
    has_timed_out: bool = False

    def is_expired(self) -> bool:
        is_expired = bool(monotonic() > self.deadline)
        self.has_timed_out |= is_expired
        return is_expired

    @contextmanager
    def limit_to_half(self) -> Iterator[None]:
        """Limit the enclosed search to half of the remaining time, reserving the rest for a second search."""
        deadline, self.deadline = self.deadline, (monotonic() + self.deadline) / 2
        yield
        self.deadline = deadline


def minimize_loss(
    likelihood: Likelihood,
    start: np.ndarray,
    gram: np.ndarray,
    pooled_gram: np.ndarray,
    prior: Prior,
    timeout: OptimizerTimeout,
) -> tuple[np.ndarray, bool]:
    """Return the penalized optimum, and whether the remaining step is a small fraction of a standard error.

    `gram` is the curvature at each location, and `pooled_gram` the curvature for a step shared by all locations.
    If `timeout` expires, the best point so far is returned as converged.
    """
    precondition, error_count = _build_preconditioner(gram, pooled_gram, prior), likelihood.counts.sum()
    is_float32 = likelihood.structure.dtype == np.float32
    is_high_precision = start.size <= _SMALL_PARAMETER_COUNT and not (is_float32 or prior.is_active.any())
    tolerance = 1e-9 * start.size**2 if is_high_precision else 1e-3 * start.size
    epsilon = np.finfo(likelihood.structure.dtype).eps
    rounding_error = 30 * epsilon * (np.sqrt(error_count) if is_float32 else error_count)

    def evaluate_loss(point: np.ndarray) -> tuple[float, GradientFunction]:
        value, compute_gradient = likelihood.compute_loss(point)
        return value + prior.compute_penalty(point), lambda: compute_gradient() + prior.compute_gradient(point)

    point = start
    value, compute_gradient = evaluate_loss(point)
    if not np.isfinite(value):
        return point, False
    pairs: CurvaturePairs = deque(maxlen=_HISTORY_SIZE)
    gradient, step_size, diverged_count = compute_gradient(), 1.0, 0
    direction = -precondition(gradient)
    is_cheap = start.size <= _SMALL_PARAMETER_COUNT and error_count * start.shape[-1] <= _LONG_SEARCH_MAX_VALUES
    for _ in range(300 if is_cheap else 80):
        newton_decrements = np.einsum("vlk,vlk->vl", gradient, precondition(gradient))
        predicted_decrease = -float(np.vdot(gradient, direction))
        is_converged = max(newton_decrements.sum(), predicted_decrease) <= tolerance and newton_decrements.max() <= 0.25
        if is_converged or timeout.is_expired():
            return point, True
        trial_value, compute_gradient = evaluate_loss(point + step_size * direction)
        if not trial_value <= value - 1e-4 * step_size * predicted_decrease + rounding_error:
            diverged_count += not trial_value < value + 100 * step_size * predicted_decrease + rounding_error
            if diverged_count > _MAX_DIVERGED_STEPS * (1 if start.shape[1] > 1 else 5):
                break
            step_size *= 0.3
            continue
        new_gradient = compute_gradient()
        if np.vdot(new_gradient - gradient, direction) > 0:
            pairs.append((step_size * direction, new_gradient - gradient))
        point = point + step_size * direction
        value = trial_value
        gradient = new_gradient
        step_size = min(1, 3 * step_size)
        direction = -_apply_inverse_hessian(gradient, precondition, pairs)
    return point, False


def _build_preconditioner(gram: np.ndarray, pooled_gram: np.ndarray, prior: Prior) -> Preconditioner:
    """Return the block-diagonal inverse curvature, corrected for steps shared by all locations, which are coupled."""
    blocks, penalty = invert_grams(gram + prior.curvature), prior.curvature.sum(axis=1, keepdims=True)
    is_free = get_diagonals(blocks) > 0
    pooled_correction = invert_grams(pooled_gram + penalty) - invert_grams(gram.sum(axis=1, keepdims=True) + penalty)

    def precondition(gradient: np.ndarray) -> np.ndarray:
        pooled_step = multiply_vectors(pooled_correction, (is_free * gradient).sum(axis=1, keepdims=True))
        return multiply_vectors(blocks, gradient) + is_free * pooled_step

    return precondition


def _apply_inverse_hessian(gradient: np.ndarray, precondition: Preconditioner, pairs: CurvaturePairs) -> np.ndarray:
    """Multiply `gradient` by the approximate inverse Hessian, using the L-BFGS two-loop recursion."""
    alphas = []
    for step, gradient_change in reversed(pairs):
        alphas.append(np.vdot(step, gradient) / np.vdot(step, gradient_change))
        gradient = gradient - alphas[-1] * gradient_change
    result = precondition(gradient)
    if pairs:
        step, gradient_change = pairs[-1]
        result *= np.vdot(step, gradient_change) / np.vdot(gradient_change, precondition(gradient_change))
    for (step, gradient_change), alpha in zip(pairs, reversed(alphas), strict=True):
        result += (alpha - np.vdot(gradient_change, result) / np.vdot(step, gradient_change)) * step
    return result
