"""Fixed random recurrent layers (Jaeger, 2001), stacked as in McDermott and Wikle (2019), and their ridge readout."""

from dataclasses import dataclass
from math import ceil, log
from typing import NamedTuple

import numpy as np

from fieldcast.core.linalg import NormalEquations, split_folds
from fieldcast.forecasters.linear.eofs import compute_leading_eofs
from fieldcast.spatial.matrix import SparseMatrix, build_csr_from_rows

_IN_DEGREE = 6
"""Number of recurrent connections into each unit."""

_BIAS_SCALE = 0.5
"""Without a bias the states would be odd functions of the input."""

_INTERLAYER_COMPONENTS = 20
"""Number of principal components of a layer's states that are input to the next layer."""

_DIRECT_STEPS = 4
"""Number of latest steps passed directly to the readout, so that it can adjust the linear forecast's lag weights."""

_CONSTANT_PENALTY = 1e-3
_WASHOUT_TOLERANCE = 0.02
_MAX_WASHOUT = 48


class ReservoirHyperparameters(NamedTuple):
    """The resolved values of the `EsnSettings` fields of the same names."""

    reservoir_size: int
    reservoir_layers: int
    quadratic: bool
    modes: int
    input_scale: float
    spectral_radius: float
    leak: float


@dataclass(frozen=True, eq=False)
class Reservoir:
    """A stack of recurrent layers. Each forecast starts from a zero state `washout` steps before its origin."""

    input_weights: tuple[np.ndarray, ...]  # for each layer, (unit, input)
    biases: tuple[np.ndarray, ...]  # (unit, 1)
    recurrent_weights: tuple[SparseMatrix, ...]
    reductions: tuple[np.ndarray, ...]  # for each layer but the last, (component, unit)
    leak: float
    washout: int
    quadratic: bool

    @classmethod
    def initialize(
        cls, hyperparameters: ReservoirHyperparameters, windows: np.ndarray, rng: np.random.Generator
    ) -> "Reservoir":
        """Draw random weights. `windows`, (step, mode, origin), sets each layer's input scale and output components."""
        size, washout = hyperparameters.reservoir_size, min(_compute_washout(hyperparameters), len(windows))
        input_weights, biases, recurrent_weights, reductions = [], [], [], []
        signal = windows[-washout:, : hyperparameters.modes]
        for layer in range(hyperparameters.reservoir_layers):
            gain = hyperparameters.input_scale / np.sqrt(max(signal[-1].var(axis=1).sum(), 1e-12))
            weights = (gain * rng.standard_normal((size, signal.shape[1]))).astype(np.float32)
            input_weights.append(weights)
            input_offset = weights @ signal[-1].mean(axis=1, keepdims=True)
            biases.append(_BIAS_SCALE * rng.standard_normal((size, 1), np.float32) - input_offset)
            recurrent_weights.append(_draw_recurrent_weights(size, hyperparameters.spectral_radius, rng))
            if layer < hyperparameters.reservoir_layers - 1:
                states = _run_layer(signal, weights, biases[-1], recurrent_weights[-1], hyperparameters.leak)
                reductions.append(
                    compute_leading_eofs(states[-1].T - states[-1].mean(axis=1), _INTERLAYER_COMPONENTS)[0]
                )
                signal = reductions[-1] @ states
        layers = tuple(input_weights), tuple(biases), tuple(recurrent_weights), tuple(reductions)
        return cls(*layers, hyperparameters.leak, washout, hyperparameters.quadratic)

    def compute_states(self, windows: np.ndarray) -> np.ndarray:
        """Return the components of each earlier layer, and the last layer's final states: (feature, origin)."""
        signal = windows[-self.washout :, : self.input_weights[0].shape[1]]
        features = []
        for layer, input_weights in enumerate(self.input_weights):
            signal = _run_layer(signal, input_weights, self.biases[layer], self.recurrent_weights[layer], self.leak)
            if layer < len(self.reductions):
                signal = self.reductions[layer] @ signal
                features.append(signal[-1] / np.float32(np.sqrt(len(input_weights) / _INTERLAYER_COMPONENTS)))
        features.append(signal[-1])
        if self.quadratic:
            features.append(signal[-1] ** 2)
        return np.concatenate(features)


class ReadoutPenalties(NamedTuple):
    """The resolved values of the `EsnSettings` fields of the same names."""

    state_penalty: float
    mode_penalty: float


@dataclass(frozen=True, eq=False)
class Readout:
    """The only fitted part of an echo state network: a ridge regression on the reservoir's states."""

    reservoir: Reservoir
    weights: np.ndarray  # (output, feature)

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        """Map `windows` (step, mode, origin) to outputs (output, origin)."""
        return self.weights @ np.concatenate(_compute_features(self.reservoir, windows))


class ReadoutRegression:
    """The regression of `errors`, (lead, pattern, origin), on one reservoir's features, with weighted origins.

    A fold's training equations also exclude the origins whose leads overlap that fold, to prevent leakage.
    """

    def __init__(
        self, reservoir: Reservoir, windows: np.ndarray, errors: np.ndarray, origin_weights: np.ndarray
    ) -> None:
        groups = _compute_features(reservoir, windows)
        self.reservoir = reservoir
        self.features = np.concatenate(groups)
        self.group_sizes = [len(group) for group in groups]
        self.variances = [max(group.var(axis=1).sum() / max(len(group), 1), 1e-6) for group in groups[:2]]
        inputs = self.features * np.sqrt(origin_weights)
        outputs = np.concatenate(errors) * np.sqrt(origin_weights)
        folds = NormalEquations.from_folds(inputs, outputs)
        self.total = folds.sum()
        self.training_folds: list[NormalEquations] = []
        rows, overlap = np.arange(len(origin_weights)), len(errors) - 1
        for index, fold in enumerate(split_folds(len(rows))):
            margin = np.r_[rows[max(fold.start - overlap, 0) : fold.start], rows[fold.stop : fold.stop + overlap]]
            margin_equations = NormalEquations.from_samples(inputs[:, margin], outputs[:, margin])
            self.training_folds.append(self.total - folds[index] - margin_equations)

    def fit_readout(self, penalties: ReadoutPenalties) -> Readout:
        return Readout(self.reservoir, self._solve_weights(self.total, penalties))

    def predict_out_of_fold(self, penalties: ReadoutPenalties) -> np.ndarray:
        """Return the outputs, (output, origin), each from a fit to the other folds."""
        folds = zip(self.training_folds, split_folds(self.features.shape[1]), strict=True)
        return np.hstack(
            [self._solve_weights(equations, penalties) @ self.features[:, fold] for equations, fold in folds]
        )

    def _solve_weights(self, equations: NormalEquations, penalties: ReadoutPenalties) -> np.ndarray:
        """Return the weights, (output, feature), with `penalties` scaled by their groups' variances."""
        group_penalties = [*np.multiply(penalties, self.variances) * self.features.shape[1], _CONSTANT_PENALTY]
        return equations.solve_cholesky(np.repeat(group_penalties, self.group_sizes)).T.astype(np.float32)


def _compute_features(reservoir: Reservoir, windows: np.ndarray) -> list[np.ndarray]:
    """Return the states, the latest modes and a constant, each with shape (feature, origin)."""
    direct = windows[-_DIRECT_STEPS:, : reservoir.input_weights[0].shape[1]]
    return [reservoir.compute_states(windows), np.concatenate(direct), np.ones((1, windows.shape[-1]), np.float32)]


def _run_layer(
    signal: np.ndarray, input_weights: np.ndarray, bias: np.ndarray, recurrent_weights: SparseMatrix, leak: float
) -> np.ndarray:
    """Return h(t) = (1 - leak) h(t - 1) + leak tanh(W h(t - 1) + U x(t) + b), with shape (step, unit, origin)."""
    states, recurrent = input_weights @ signal, recurrent_weights.csr.astype(np.float32)
    previous = np.zeros_like(states[0])
    for state in states:
        state += bias + recurrent @ previous
        np.tanh(state, out=state)
        if leak < 1:
            state += (1 - leak) * (previous - state)
        previous = state
    return states


def _draw_recurrent_weights(size: int, radius: float, rng: np.random.Generator) -> SparseMatrix:
    """Draw a sparse recurrent weight matrix with spectral radius `radius`."""
    columns = rng.integers(size, size=(size, _IN_DEGREE))
    weights = build_csr_from_rows(columns, rng.uniform(-1, 1, columns.shape), size)
    return SparseMatrix.from_array(weights * (radius / np.abs(np.linalg.eigvals(weights.toarray())).max()))


def _compute_washout(hyperparameters: ReservoirHyperparameters) -> int:
    """Return the number of steps after which the effect of the initial state is negligible."""
    decay = np.clip(1 - hyperparameters.leak * (1 - hyperparameters.spectral_radius), _WASHOUT_TOLERANCE, 0.99)
    return min(_MAX_WASHOUT, ceil(log(_WASHOUT_TOLERANCE) / log(decay)) + hyperparameters.reservoir_layers)
