"""Text summaries of scores and of the statistical significance of their differences."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from fieldcast.core.errors import format_list
from fieldcast.core.text import format_count, format_number
from fieldcast.evaluation.scores import Scores
from fieldcast.evaluation.significance import SIGNIFICANCE_LEVEL, adjust_p_values_holm, compute_min_forecasts

_LOW_POWER_HORIZON_COUNT = 30
_MIN_REPORTED_CHANGE = 5e-4  # a smaller one would print as 0.0%


def summarize_scores(scores: Scores) -> tuple[str, ...]:
    """Return a few sentences per target, prefixed with its name if there are several targets."""
    prefixes = {target: f"{target}: " if len(scores.units) > 1 else "" for target in scores.units}
    return tuple(
        prefix + sentence for target, prefix in prefixes.items() for sentence in summarize_target(scores, target)
    )


def summarize_target(scores: Scores, target: str) -> list[str]:
    """Return sentences on the model's RMSE for `target`, and on the significance of its differences."""
    rmse = scores.overall["rmse"].xs(target).dropna()
    model = str(rmse.idxmin()) if scores.is_selected and len(rmse) else scores.model
    if model not in rmse:
        return [f"There is no score: {model} gave no forecast of some values, or none was observed."]
    if len(rmse) == 1:
        return [f"Over all leads, {model} has an RMSE of {format_number(rmse[model])}."]
    return [_describe_relative_rmse(model, rmse), *_describe_significance(scores, target, model, rmse)]


def summarize_many_targets(scores: Scores) -> str:
    """Return one sentence for many targets, each tested separately."""
    win_count = 0
    for target in scores.units:
        rmse = scores.overall["rmse"].xs(target).dropna()
        if len(rmse) > 1 and rmse.idxmin() == scores.model:
            p_values = _compute_adjusted_p_values(scores, target, scores.model, list(rmse.index))
            if (p_values < SIGNIFICANCE_LEVEL).all():
                win_count += 1
    return (
        f"{scores.model} is significantly better than every other model for {win_count} of the "
        f"{len(scores.units)} targets."
    )


def _describe_relative_rmse(model: str, rmse: pd.Series) -> str:
    other_rmse = rmse.drop(model)
    best = str(other_rmse.idxmin())
    change = rmse[model] / other_rmse[best] - 1 if other_rmse[best] else 0
    if rmse[model] > other_rmse[best] == 0:
        relation = "above"
    elif abs(change) < _MIN_REPORTED_CHANGE:
        relation = "equal to"
    else:
        relation = f"{abs(change):.1%} {'below' if change < 0 else 'above'}"
    runner_up = f"the best of the other models, {best}" if len(other_rmse) > 1 else best
    return f"Over all leads, the RMSE of {model} is {relation} that of {runner_up}."


def _describe_significance(scores: Scores, target: str, model: str, rmse: pd.Series) -> Iterator[str]:
    """Yield sentences on which differences between `model` and the others are statistically significant."""
    p_values = _compute_adjusted_p_values(scores, target, model, list(rmse.sort_values(kind="stable").index))
    if p_values.isna().all():
        forecast_count = len(scores.build_paired_test(target, model, model).losses)
        yield (
            f"The scored period is too short for a significance test: it has "
            f"{format_count(forecast_count, 'forecast')}, and the test requires "
            f"{compute_min_forecasts(scores.overlap)}."
        )
        return
    is_significant, is_better = p_values < SIGNIFICANCE_LEVEL, rmse[p_values.index] > rmse[model]
    if (is_significant & is_better).any():
        yield f"{model} is significantly better than {_join_with_and(p_values.index[is_significant & is_better])}."
    if (is_significant & ~is_better).any():
        yield f"{model} is significantly worse than {_join_with_and(p_values.index[is_significant & ~is_better])}."
    if not is_significant.all():
        yield (
            f"The difference between {model} and {format_list(p_values.index[~is_significant])} is not "
            f"statistically significant."
        )
        if unadjusted_significant := [
            name
            for name in p_values.index[~is_significant]
            if scores.build_paired_test(target, model, name).compute_p_value() < SIGNIFICANCE_LEVEL
        ]:
            yield (
                f"Against {format_list(unadjusted_significant)}, p is below {SIGNIFICANCE_LEVEL} only before "
                f"correcting for multiple comparisons."
            )
        if (horizon_count := scores.forecasts / scores.overlap) < _LOW_POWER_HORIZON_COUNT:
            yield f"The scored period is only {horizon_count:.0f} horizons long, so the test has low power."
    if scores.is_selected and len(rmse) > 2:
        yield (
            f"The test accounts for selecting {model} as the best of {len(rmse)}, but its score is slightly optimistic."
        )


def _join_with_and(names: pd.Index) -> str:
    return f"{format_list(names[:-1])} and {names[-1]}" if len(names) > 1 else str(names[0])


def _compute_adjusted_p_values(scores: Scores, target: str, model: str, models: list[str]) -> pd.Series:
    """Return the Holm-adjusted p-value of `model` against each other model.

    If `model` was selected by its score, any pair could have been reported, so the adjustment counts all pairs.
    """
    pairs = [pair for pair in combinations(models, 2) if scores.is_selected or model in pair]
    p_values = np.array([scores.build_paired_test(target, *pair).compute_p_value() for pair in pairs])
    by_other_model = {}
    for (first, second), p_value in zip(pairs, adjust_p_values_holm(p_values), strict=True):
        if model in (first, second):
            by_other_model[second if first == model else first] = p_value
    return pd.Series(by_other_model)
