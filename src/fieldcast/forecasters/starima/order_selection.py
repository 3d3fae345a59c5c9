"""Order selection by an information criterion that accounts for correlated locations.

Candidates are ranked by BIC on Hannan-Rissanen regressions, using the effective number of independent locations. A term
must also reduce the error variance by 0.1%.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product, zip_longest

import numpy as np

from fieldcast.core.record import Record
from fieldcast.data.statistics import Statistics
from fieldcast.data.subsampling import select_latest_steps
from fieldcast.forecasters.starima.config import Orders, StarimaSettings
from fieldcast.forecasters.starima.diagnostics.stationarity import choose_differences
from fieldcast.forecasters.starima.estimation import (
    MAX_LONG_AR_LAGS,
    build_sampled_regression,
    estimate_initial_coefficients,
    initialize_panel,
    sample_tiles,
)
from fieldcast.forecasters.starima.kernels import FITTED, E
from fieldcast.forecasters.starima.panel import Panel
from fieldcast.forecasters.starima.quadratic import Quadratic
from fieldcast.forecasters.starima.structure import ModelStructure

MAX_AR_LAGS = 6
MAX_SPATIAL_ORDER = 2
_MAX_MA_LAGS = 2
_MAX_TERMS = 40
_MAX_ITERATIVE_TERMS = 80
"""The maximum term count per equation, and over all equations if the fit is iterative."""

_MIN_VARIANCE_REDUCTION = 1e-3
"""Each term must reduce the error variance by this fraction: nearly cancelling terms converge slowly."""

_MIN_SEASON_COUNT = 8
_MAX_SEASON_LENGTH = 168
"""A seasonal term is a candidate only if the season count and the season length are within these limits."""

_MAX_SELECTION_VALUES = 2**23
_MIN_SELECTION_STEPS = 1000
"""Orders are selected on the latest steps, within these limits."""

type OrderRanking = list[tuple[Orders, float]]


def select_difference_order(record: Record, settings: StarimaSettings) -> int:
    """Return the smallest d that any target requires after seasonal differencing.

    Overdifferencing is more harmful than a root near 1.
    """
    record = settings.build_orders((0, 0, 0), (0,), 1).difference_record(record)
    if not len(record.time_indices):
        return 0
    latest = select_latest_steps(record, _MAX_SELECTION_VALUES, _MIN_SELECTION_STEPS)
    clip = max(latest.iter_clips(), key=lambda segment: len(segment.time_indices))
    values = clip.read(clip.time_indices)[:, :, record.geometry.mask]
    return min(choose_differences(values[:, target]) for target in range(record.n_targets))


def rank_orders(
    structure: ModelStructure, record: Record, settings: StarimaSettings, max_lags: int, supports_ma: bool, pooled: bool
) -> OrderRanking:
    """Return candidate orders with up to `max_lags` AR lags, best first, with their criterion above the minimum.

    All candidates are regressions on the same sample, with the same error estimates.
    """
    record = select_latest_steps(record, _MAX_SELECTION_VALUES, _MIN_SELECTION_STEPS)
    fallback = [(structure.orders, 0.0)]
    step_count, known_count = len(record.time_indices) // record.n_clips, len(record.roles.known)
    max_lags = min(max_lags, max(1, step_count // 4))
    max_ma_lags = _MAX_MA_LAGS if supports_ma and step_count >= 40 else 0
    has_gaps = Statistics.from_record(record).has_gaps[: structure.shape[0]].any()

    def is_within_limits(orders: Orders) -> bool:
        max_terms: float = _MAX_TERMS
        if has_gaps or not orders.is_linear:
            max_terms = min(_MAX_TERMS, _MAX_ITERATIVE_TERMS / structure.shape[0])
        return len(orders.list_terms(structure.shape[0], known_count)) <= min(max_terms, len(record.time_indices) / 4)

    all_candidates = dict.fromkeys(_iter_candidates(structure, settings, max_lags, max_ma_lags, known_count))
    candidates = [
        candidate
        for candidate in all_candidates
        if is_within_limits(candidate) or len(candidate.ar + candidate.ma) + candidate.cross <= 1
    ]
    structure = replace(structure, orders=_build_covering_orders(candidates))
    season = 0 if settings.seasonal_order else _select_season(record)
    panel = structure.build_panel(record, max(MAX_LONG_AR_LAGS, season))
    if np.count_nonzero(panel.kinds == FITTED) < 8:
        return fallback
    structure = initialize_panel(structure, panel, estimate_errors=True)
    per_series, varying = build_sampled_regression(structure, panel)
    varying &= (per_series.counts > 0) & (np.arange(len(varying)) < record.n_targets)[:, None]
    if not varying.any():
        return fallback
    criterion = _InformationCriterion(varying, _estimate_effective_locations(structure, panel, pooled), pooled)
    scores = {}
    for candidate in candidates:
        term_indices = [structure.terms.index(term) for term in candidate.list_terms(len(varying), known_count)]
        scores[candidate] = criterion(per_series.select_terms(term_indices), has_ma=bool(candidate.ma))
    seasonal = {candidate: replace(candidate, seasonal_ar=(0,), season=season) for candidate in candidates}
    if base_candidates := [candidate for candidate in candidates if season and is_within_limits(seasonal[candidate])]:
        best = min(base_candidates, key=scores.__getitem__)
        if len(best.ar) < season:
            gain = _compute_seasonal_gain(replace(structure, orders=best), panel, season, criterion)
            scores[seasonal[best]] = scores[best] - gain
    min_score = min(scores.values())
    return [(candidate, scores[candidate] - min_score) for candidate in sorted(scores, key=scores.__getitem__)]


def _compute_seasonal_gain(
    structure: ModelStructure, panel: Panel, season: int, criterion: "_InformationCriterion"
) -> float:
    """Return the decrease in `criterion` from adding a seasonal AR term.

    The seasonal factor is multiplicative, so it is evaluated by regressing the model's errors on their seasonal lag.
    """
    structure.run_recursion(structure.build_recursion(estimate_initial_coefficients(structure, panel)[0]), panel)
    errors = replace(panel, signals=panel.signals[E : E + 1])
    per_series = build_sampled_regression(replace(structure, orders=Orders(seasonal_ar=(0,), season=season)), errors)[0]
    return criterion(per_series.select_terms([])) - criterion(per_series.select_terms([0]))


def _iter_candidates(
    structure: ModelStructure, settings: StarimaSettings, max_lags: int, max_ma_lags: int, known_count: int
) -> Iterator[Orders]:
    """Yield every combination of the orders that `settings` leaves open. Some are yielded more than once."""
    spatial_orders = settings.spatial_order or range(len(structure.matrices) + 1)
    cross_options = (False, True) if settings.cross is None else (settings.cross,)
    known_lag_options = (0, 1) if known_count and settings.known_lags is None else (settings.known_lags or 0,)
    for p, q, spatial_order, cross, known_lags in product(
        range(max_lags + 1), range(max_ma_lags + 1), spatial_orders, cross_options, known_lag_options
    ):
        orders = settings.build_orders((p, structure.orders.d, q), (spatial_order,), structure.shape[0])
        orders = replace(orders, cross=orders.cross and cross, known_lags=known_lags)
        yield orders
        if settings.spatial_order is None:
            yield replace(orders, ar=(orders.ar[:1] + (0,) * p)[:p], ma=(orders.ma[:1] + (0,) * q)[:q])


def _build_covering_orders(candidates: list[Orders]) -> Orders:
    """Return the smallest orders that include the terms of all `candidates`."""

    return replace(
        candidates[0],
        ar=_merge_polynomials(candidate.ar for candidate in candidates),
        ma=_merge_polynomials(candidate.ma for candidate in candidates),
        seasonal_ar=_merge_polynomials(candidate.seasonal_ar for candidate in candidates),
        seasonal_ma=_merge_polynomials(candidate.seasonal_ma for candidate in candidates),
        cross=any(candidate.cross for candidate in candidates),
        known_lags=max(candidate.known_lags for candidate in candidates),
    )


def _merge_polynomials(polynomials: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the highest spatial order that any of `polynomials` has at each time lag."""
    return tuple(max(spatial_orders) for spatial_orders in zip_longest(*polynomials, fillvalue=0))


def _select_season(record: Record) -> int:
    """Return the shortest seasonal period of `record`, or 0 if it has none within the limits."""
    periods = record.time_axis.get_seasonal_periods()
    max_length = min(_MAX_SEASON_LENGTH, len(record.time_indices) / record.n_clips / _MIN_SEASON_COUNT)
    return periods[0] if periods and periods[0] <= max_length else 0


def _estimate_effective_locations(structure: ModelStructure, panel: Panel, pooled: bool) -> float:
    """Estimate the effective number of independent sampled locations. If `pooled`, large errors have more weight."""
    errors = panel.get_errors(np.flatnonzero(panel.kinds == FITTED)[-1000:])[:, 0]
    errors = np.nan_to_num(np.concatenate([errors[:, slice(*tile)] for tile in sample_tiles(structure)], axis=1))
    errors = errors[:, errors.any(axis=0)].astype(float)
    if errors.shape[1] < 2:
        return 1.0
    errors /= np.linalg.norm(errors, axis=None if pooled else 0)
    products = errors.T @ errors
    total, diagonal_squares = np.trace(products) ** 2, np.square(products.diagonal()).sum()
    return total / max(diagonal_squares, np.square(products).sum() - (total - diagonal_squares) / len(errors))


@dataclass(frozen=True)
class _InformationCriterion:
    """The BIC per series: the lower of the pooled and per-location values, which shrinkage approximately attains."""

    varying: np.ndarray
    effective_locations: float
    is_pooled: bool

    def __call__(self, per_series: Quadratic, has_ma: bool = False) -> float:
        """Return the criterion. If `has_ma`, the penalty is larger: estimated regressors overstate redundant terms."""
        counts, term_count = per_series.counts * self.varying, per_series.gram.shape[-1]
        step_count = counts.sum() / self.varying.sum()

        def compute_score(squares: np.ndarray, term_penalty: float) -> float:
            logs = np.log(np.where(self.varying, squares, 1).clip(min=1e-300))
            penalty = max(term_penalty * (1.5 if has_ma else 1), _MIN_VARIANCE_REDUCTION * step_count)
            return float(np.vdot(counts, logs) / self.varying.sum()) + term_count * penalty

        term_penalty = np.log(step_count * self.effective_locations) / self.effective_locations
        if self.is_pooled:
            pooled_quadratic = per_series.apply_weights(self.varying, pooled=True)
            return compute_score(pooled_quadratic.compute_squared_errors(pooled_quadratic.solve()), term_penalty)
        local_squares = per_series.compute_squared_errors(per_series.solve())
        has_enough_data = counts > 2 * term_count
        weights = np.divide(
            counts,
            np.where(has_enough_data, local_squares, per_series.squares),
            np.zeros(counts.shape),
            where=local_squares > 0,
        )
        pooled_squares = per_series.compute_squared_errors(per_series.apply_weights(weights, pooled=True).solve())
        return min(
            compute_score(pooled_squares, term_penalty),
            compute_score(np.where(has_enough_data, local_squares, pooled_squares), np.log(step_count)),
        )
