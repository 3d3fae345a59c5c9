"""The covariance of the errors between locations, and the forecast variance that it implies."""

from dataclasses import dataclass, field, replace

import numpy as np

from fieldcast.core.sampling import SampleLimit, sample_stratified, subsample
from fieldcast.forecasters.starima.kernels import COUNTED, FITTED, RESUMED, E, Recursion
from fieldcast.forecasters.starima.panel import Panel
from fieldcast.forecasters.starima.structure import ModelStructure

_MAX_EXACT_SERIES = 256
"""Up to this many series, the full covariance is stored. Above it, `_SHOCK_FIELD_COUNT` error fields are."""

_SHOCK_FIELD_COUNT = 128
_GAIN_STEP_LIMIT = SampleLimit(2**19, min_count=32)
_RESUMED_STEP_LIMIT = SampleLimit(2**21, min_count=32)
_PRIOR_STEP_COUNT = 20
"""Each location's gain is shrunk toward the pooled gain, which has the weight of this many steps."""


def _sample_errors(panel: Panel, max_count: int) -> np.ndarray:
    return panel.get_errors(sample_stratified(np.flatnonzero(panel.kinds == FITTED), max_count))


def fit_imputation(structure: ModelStructure, panel: Panel) -> ModelStructure:
    """Return `structure` with imputation parameters estimated from the errors in `panel`."""
    return replace(
        structure, gain=_estimate_gains(structure, panel), resumed_weights=_estimate_resumed_weights(structure, panel)
    )


def _estimate_resumed_weights(structure: ModelStructure, panel: Panel) -> np.ndarray:
    """Estimate, for each variable, the ratio of the ordinary error variance to the error variance after a gap."""
    resumed_weights = np.ones(structure.shape[0])
    if not len(panel.states):
        return resumed_weights
    rows = subsample(np.flatnonzero(panel.kinds == FITTED), structure.gain.size, _RESUMED_STEP_LIMIT)
    for v in range(len(resumed_weights)):
        squares, states = np.square(panel.signals[E, rows, v], dtype=float), panel.states[rows, v]
        baseline_variance = squares.sum(axis=0, where=states == COUNTED) / np.sum(states == COUNTED, axis=0).clip(min=1)
        if (resumed := (states == RESUMED) & (baseline_variance > 0)).sum() >= _PRIOR_STEP_COUNT:
            ratios = squares[resumed] / np.broadcast_to(baseline_variance, squares.shape)[resumed]
            resumed_weights[v] = structure.resumed_weights[v] ** 2 / max(ratios.mean(), 1e-9)
    return resumed_weights.clip(0.05, 1)


def _estimate_gains(structure: ModelStructure, panel: Panel) -> np.ndarray:
    """Estimate the slope of each series' errors on the weighted mean of its neighbors' errors."""
    if not structure.matrices:
        return np.zeros(structure.shape)
    weights = abs(structure.matrices[0])
    gains = np.zeros(structure.shape)
    step_count = _GAIN_STEP_LIMIT.compute_count(structure.gain.size)
    for v, errors in enumerate(_sample_errors(panel, step_count).transpose(1, 2, 0)):
        is_observed = ~np.isnan(errors)
        if is_complete := is_observed.all():
            total = weights.sum(axis=1)[:, None]
        else:
            errors, total = np.where(is_observed, errors, 0), weights @ is_observed.astype(float)
        neighbor_mean = (weights @ errors) / np.where(total > 0, total, 1)
        if not is_complete:
            neighbor_mean *= is_observed
        cross_products = np.einsum("lt,lt->l", neighbor_mean, errors)
        neighbor_squares = np.einsum("lt,lt->l", neighbor_mean, neighbor_mean)
        if neighbor_squares.any():
            prior_weight = _PRIOR_STEP_COUNT / is_observed.sum()
            gains[v] = (cross_products + prior_weight * cross_products.sum()) / (
                neighbor_squares + prior_weight * neighbor_squares.sum()
            )
    return gains.clip(-1.5, 1.5)


def compute_shocks(panel: Panel, variance: np.ndarray) -> np.ndarray:
    """Return fields, (field, variable, location), whose outer products sum to the error covariance.

    The diagonal of that sum equals `variance` exactly.
    """
    is_exact = variance.size <= _MAX_EXACT_SERIES
    errors = _sample_errors(panel, 20_000 if is_exact else _SHOCK_FIELD_COUNT).reshape(-1, variance.size)
    is_observed = ~np.isnan(errors)
    fields = errors if is_observed.all() else np.where(is_observed, errors, 0)
    if is_exact:
        pair_counts = is_observed.T.astype(float) @ is_observed
        covariance = fields.T.astype(float) @ fields / pair_counts.clip(min=1)
        std = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
        correlation = (covariance / np.outer(std, std)).clip(-1, 1)
        np.fill_diagonal(correlation, 1)
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        fields = np.sqrt(eigenvalues.clip(min=0))[:, None] * eigenvectors.T
    is_zero = ~fields.any(axis=0)
    fields[:, is_zero] = np.random.default_rng(0).normal(size=(len(fields), is_zero.sum()))
    fields *= np.sqrt(variance.ravel() / np.einsum("fs,fs->s", fields, fields, dtype=float)).astype(fields.dtype)
    return fields.reshape(-1, *variance.shape).astype(float if is_exact else np.float32, copy=False)


@dataclass(eq=False)
class ImpulseResponses:
    """The impulse responses of a model. They take one run for each field of `shocks`, so their variances are cached."""

    structure: ModelStructure
    recursion: Recursion
    shocks: np.ndarray
    _variances: np.ndarray = field(default_factory=lambda: np.empty(0))

    def compute_variances(self, step_count: int) -> np.ndarray:
        """Return the variance that an error 0 to `step_count - 1` steps earlier adds to the undifferenced series."""
        if len(variances := self._variances) < step_count:
            variances = np.zeros((step_count, *self.structure.shape))
            for shock in self.shocks:
                variances += np.square(self._compute_response(shock, step_count))
            self._variances = variances
        return variances[:step_count]

    def _compute_response(self, shock: np.ndarray, step_count: int) -> np.ndarray:
        structure, orders = self.structure, self.structure.orders
        past = np.zeros((structure.n_signals, orders.max_lag, *structure.shape))
        past[:, -1] = shock
        known_count = len(structure.series_statistics.means) - structure.shape[0]
        inputs = np.zeros((orders.max_lag + step_count - 1, known_count, structure.shape[1]))
        response = np.concatenate([shock[None], structure.extrapolate_series(self.recursion, past, inputs)])
        return orders.integrate_differences(response, np.zeros((orders.differencing_steps, *structure.shape)))
