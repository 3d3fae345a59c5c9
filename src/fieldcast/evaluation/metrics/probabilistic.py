"""Metrics of quantile and ensemble forecasts.

Ensemble metrics are *fair* (Ferro, 2014): they estimate the score of an infinite ensemble from the same
distribution, so that ensembles of different sizes can be compared.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fieldcast.data.normals import TERCILE_LEVELS
from fieldcast.evaluation.forecast_batch import ForecastBatch
from fieldcast.evaluation.metrics import specs
from fieldcast.evaluation.metrics.deterministic import (
    Metric,
    compute_ratio,
    index_by_column,
    propagate_missing,
    restrict_to_targets,
)

_make_metric = partial(Metric, supports_circular=False)
_make_spread_metric = partial(Metric, supports_circular=False, supports_deterministic=False)


def compute_crps(batch: ForecastBatch) -> np.ndarray:
    """Compute the fair CRPS. The mean distance between members is a weighted sum of the sorted members."""
    errors = batch.ensemble - batch.truth
    errors.sort(axis=0)
    member_count = len(errors)
    weights = (2 * np.arange(member_count) - member_count + 1) / max(member_count * (member_count - 1), 1)
    return np.abs(errors).mean(axis=0) - np.tensordot(weights.astype(errors.dtype), errors, 1)


def compute_pinball_loss(levels: Sequence[float], batch: ForecastBatch) -> np.ndarray:
    errors = ((level, batch.truth - batch.get_quantile(level)) for level in levels)
    return np.mean([np.maximum(level * error, (level - 1) * error) for level, error in errors], axis=0)


def compute_coverage(low: float, high: float, batch: ForecastBatch) -> np.ndarray:
    lower, upper = batch.get_quantile(low), batch.get_quantile(high)
    return propagate_missing((lower <= batch.truth) & (batch.truth <= upper), lower + upper)


def compute_interval_width(low: float, high: float, batch: ForecastBatch) -> np.ndarray:
    return batch.get_quantile(high) - batch.get_quantile(low)


def compute_ensemble_variance(batch: ForecastBatch) -> np.ndarray:
    """Return the expected squared error of the ensemble mean, if the truth is exchangeable with the members."""
    return batch.ensemble.var(axis=0, ddof=1, dtype=float) * (1 + 1 / len(batch.ensemble))


def compute_squared_error_of_mean(batch: ForecastBatch) -> np.ndarray:
    return np.square(batch.ensemble.mean(axis=0, dtype=float) - batch.truth)


def compute_ranks(batch: ForecastBatch) -> np.ndarray:
    """Return the rank of the truth among the members, one-hot along a first axis. Ties are split evenly."""
    members = batch.ensemble
    lowest_rank = np.count_nonzero(members < batch.truth, axis=0)
    highest_rank = np.count_nonzero(members <= batch.truth, axis=0)
    weights = propagate_missing(1 / (highest_rank - lowest_rank + 1), members.sum(axis=0))
    ranks = np.arange(len(members) + 1).reshape(-1, 1, 1, 1, 1)
    return ((lowest_rank <= ranks) & (ranks <= highest_rank)) * weights


def compute_brier(threshold: float, batch: ForecastBatch) -> np.ndarray:
    return _compute_fair_brier(propagate_missing(batch.ensemble > threshold, batch.ensemble), batch.truth > threshold)


def compute_ranked_probability(batch: ForecastBatch) -> np.ndarray:
    """Return the RPS of the ensemble and of climatology, along a first axis.

    Both are 0 where terciles are undefined.
    """
    normals = batch.normals
    assert normals is not None
    outcomes = list(normals.iter_cumulative_indicators(batch.truth))
    forecast_score = sum(map(_compute_fair_brier, normals.iter_cumulative_indicators(batch.ensemble), outcomes))
    climatology_score = sum(
        probability**2 + (1 - 2 * probability) * outcome
        for probability, outcome in zip(TERCILE_LEVELS, outcomes, strict=True)
    )
    return np.where(normals.has_distinct_terciles, np.stack(np.broadcast_arrays(forecast_score, climatology_score)), 0)


def _compute_fair_brier(member_events: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Compute (p - outcome)^2, with p^2 taken over pairs of distinct members. Ties make the inputs fractional."""
    member_count, total = len(member_events), member_events.sum(axis=0, dtype=float)
    if member_count == 1:
        squared_probability = total
    else:
        pair_total = total**2 - np.square(member_events).sum(axis=0, dtype=float)
        squared_probability = pair_total / (member_count * (member_count - 1))
    return squared_probability + (1 - 2 * total / member_count) * outcome


MEMBER_SCORES = {
    "crps": index_by_column(_make_metric(specs.CRPS, (compute_crps,))),
    "spread": index_by_column(
        _make_spread_metric(specs.SPREAD, (compute_ensemble_variance,), lambda observed, variance: np.sqrt(variance)),
        _make_spread_metric(
            specs.SPREAD_SKILL,
            (compute_ensemble_variance, compute_squared_error_of_mean),
            lambda observed, variance, mse: np.sqrt(compute_ratio(variance, mse)),
        ),
    ),
    "rank": index_by_column(_make_spread_metric(specs.RANK, (compute_ranks,))),
    "rpss": index_by_column(
        _make_metric(specs.RPSS, (compute_ranked_probability,), lambda observed, means: 1 - compute_ratio(*means))
    ),
}
"""The output columns for each name that `metrics` accepts."""


def build_quantile_metrics(levels: Sequence[float]) -> dict[str, dict[str, Metric]]:
    """Build the quantile metrics, in the layout of `MEMBER_SCORES`.

    The interval is from the first level to the last.
    """
    interval_levels = levels[0], levels[-1]
    return {
        "pinball": index_by_column(_make_metric(specs.PINBALL, (partial(compute_pinball_loss, levels),))),
        "coverage": index_by_column(
            _make_spread_metric(specs.COVERAGE, (partial(compute_coverage, *interval_levels),)),
            _make_spread_metric(specs.WIDTH, (partial(compute_interval_width, *interval_levels),)),
        ),
    }


def build_brier_metric(threshold: float, targets: np.ndarray) -> Metric:
    """Build the Brier score for exceeding `threshold`, with NaN outside the mask `targets`."""
    metric = _make_metric(replace(specs.BRIER, threshold=threshold), (partial(compute_brier, threshold),))
    return restrict_to_targets(targets, metric)
