"""Ridge estimation of a vector autoregression on principal components, and selection of its hyperparameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from fieldcast.core.linalg import FOLD_COUNT, NormalEquations, split_folds
from fieldcast.core.sampling import SampleLimit, subsample
from fieldcast.forecasters.coordinate_search import search_coordinates
from fieldcast.forecasters.linear.autoregression import (
    compute_pooled_products,
    compute_propagator,
    fit_univariate_weights,
    iterate_autoregression,
)

_SCORED_ORIGIN_LIMIT = SampleLimit(2**16)
_MAX_SEARCH_INPUTS = 512  # inputs per equation; the cost of a candidate is cubic in this number


class VarHyperparameters(NamedTuple):
    """The number of EOF modes, the order and the ridge penalty of a vector autoregression."""

    modes: int
    lags: int
    penalty: float

    @property
    def input_count(self) -> int:
        """The number of lagged inputs of each equation."""
        return self.modes * self.lags


@dataclass(frozen=True)
class VarSearchSpace:
    """The candidate values of each hyperparameter. The search starts from the first value of each."""

    modes: Sequence[int]
    lags: Sequence[int]
    penalties: Sequence[float]

    @property
    def start(self) -> VarHyperparameters:
        return VarHyperparameters(self.modes[0], self.lags[0], self.penalties[0])

    def vary_penalty(self, best: VarHyperparameters) -> list[VarHyperparameters]:
        return [best._replace(penalty=penalty) for penalty in self.penalties]

    def vary_lags(self, best: VarHyperparameters) -> list[VarHyperparameters]:
        return _filter_by_cost([best._replace(lags=lags) for lags in self.lags], best)

    def vary_modes(self, best: VarHyperparameters) -> list[VarHyperparameters]:
        return _filter_by_cost([best._replace(modes=modes) for modes in self.modes], best)


@dataclass(frozen=True, eq=False)
class PrincipalComponents:
    """Principal components at sorted time indices, with missing values and short runs of missing steps imputed."""

    time_indices: np.ndarray
    values: np.ndarray  # (step, mode)
    is_observed: np.ndarray  # (step,), False at missing time steps

    def find_rows(self, lags: int) -> np.ndarray:
        """Return the observed rows that are preceded by `lags` consecutive steps."""
        is_consecutive = self.time_indices[lags:] - self.time_indices[:-lags] == lags
        return lags + np.flatnonzero(is_consecutive & self.is_observed[lags:])

    def extract_windows(self, rows: np.ndarray, start: int, stop: int, modes: slice = slice(None)) -> np.ndarray:
        """Return the steps from offset `start` to `stop` (exclusive) of each row, as (row, step, mode)."""
        return self.values[:, modes][rows[:, None] + np.arange(start, stop)]


class VarRegression:
    """The regression of the leading `modes` of `components` on their lags and a constant."""

    def __init__(self, components: PrincipalComponents, modes: int, lags: int) -> None:
        self.components = components
        self.modes = modes
        self.lags = lags
        self.rows = components.find_rows(lags)
        windows = components.extract_windows(self.rows, -lags, 1, slice(modes))
        features = np.pad(windows[:, :-1].reshape(len(windows), lags * modes), ((0, 0), (0, 1)), constant_values=1)
        self.folds = NormalEquations.from_folds(features.T, windows[:, -1].T)

    def fit(self, penalty: float, held_out_fold: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights, (lag, mode, mode), and the constants.

        As in the Minnesota prior, older lags are shrunk more strongly toward each mode's univariate autoregression.
        """
        lags, modes = self.lags, self.modes
        equations = self.folds[np.arange(FOLD_COUNT) != held_out_fold].sum()
        univariate = NormalEquations(  # each mode on its own lags, pooled over the modes
            np.einsum("imjm->ij", equations.gram[:-1, :-1].reshape(lags, modes, lags, modes)),
            np.einsum("imm->i", equations.moments[:-1].reshape(lags, modes, modes))[:, None],
        )
        prior = np.pad(np.kron(univariate.solve_singular(), np.eye(modes)), ((0, 1), (0, 0)))
        scale = univariate.gram[-1, -1] / max(modes, 1)
        penalties = np.append(np.repeat(penalty * scale * np.arange(lags, 0, -1) ** 2, modes), 0)
        with_prior = NormalEquations(equations.gram, equations.moments + penalties[:, None] * prior)
        solution = with_prior.solve_singular(penalties)
        return solution[:-1].reshape(lags, modes, modes), solution[-1]

    def compute_out_of_fold_errors(self, penalty: float, rows: np.ndarray, horizon: int) -> np.ndarray:
        """Return the errors, (row, lead, mode), of forecasts from sorted `rows`, each fitted on the other folds."""
        fold_rows = (self.rows[fold] for fold in split_folds(len(self.rows)))
        starts = [block[0] if len(block) else np.inf for block in fold_rows]
        errors = []
        for fold, test_rows in enumerate(np.split(rows, np.searchsorted(rows, starts[1:]))):
            weights, constant = self.fit(penalty, held_out_fold=fold)
            windows = self.components.extract_windows(test_rows, -self.lags, horizon, slice(self.modes))
            forecast = iterate_autoregression(windows[:, : self.lags], weights, horizon, constant)
            errors.append(windows[:, self.lags :] - forecast)
        return np.concatenate(errors)


def select_hyperparameters(
    components: PrincipalComponents, origins: np.ndarray, horizon: int, overlaps: np.ndarray, space: VarSearchSpace
) -> VarHyperparameters:
    """Minimize the targets' cross-validation error at `origins` over the horizon, by coordinate search.

    `overlaps`, (mode, mode), holds the inner products of the EOFs restricted to the targets. Leads have equal weight.
    """
    rows = np.searchsorted(components.time_indices, subsample(origins, max(len(overlaps), 1), _SCORED_ORIGIN_LIMIT))
    is_scored = components.is_observed[rows[:, None] + np.arange(horizon)]

    @cache
    def build_regression(modes: int, lags: int) -> VarRegression:
        return VarRegression(components, modes, lags)

    @cache
    def compute_omitted_mode_errors(modes: int, lags: int) -> np.ndarray:
        """Return the errors of one univariate autoregression on all modes after the first `modes`."""
        windows = components.extract_windows(rows, -lags, horizon, slice(modes, None))
        lag_weights = fit_univariate_weights(compute_pooled_products(windows[:, : lags + 1]))
        return windows[:, lags:] - compute_propagator(lag_weights, horizon).astype(windows.dtype) @ windows[:, :lags]

    def compute_loss(candidate: VarHyperparameters) -> float:
        regression = build_regression(candidate.modes, candidate.lags)
        omitted_errors = compute_omitted_mode_errors(candidate.modes, candidate.lags)
        with np.errstate(over="ignore", invalid="ignore"):  # a candidate may be explosive
            errors = regression.compute_out_of_fold_errors(candidate.penalty, rows, horizon)
            errors = np.concatenate([errors, omitted_errors], axis=-1)
            squares = np.sum(errors @ overlaps * errors, axis=-1).sum(axis=0, where=is_scored, dtype=float)
        return float(np.nan_to_num(np.log(squares.clip(min=1e-30)).sum(), nan=np.inf))

    sweeps = [space.vary_penalty, space.vary_lags, space.vary_modes, space.vary_penalty, space.vary_lags]
    return search_coordinates(space.start, [*sweeps, space.vary_penalty], compute_loss)


def _filter_by_cost(candidates: list[VarHyperparameters], best: VarHyperparameters) -> list[VarHyperparameters]:
    """Return the `candidates` with at most `_MAX_SEARCH_INPUTS` inputs, or no more than `best`."""
    max_inputs = max(_MAX_SEARCH_INPUTS, best.input_count)
    return [candidate for candidate in candidates if candidate.input_count <= max_inputs]
