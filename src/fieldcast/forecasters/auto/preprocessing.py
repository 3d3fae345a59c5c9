"""Selection of the history length and of deseasonalization for `auto`, by cross-validating `linear`."""

from dataclasses import dataclass, replace
from time import monotonic

import numpy as np

from fieldcast.core.context import FitContext
from fieldcast.core.errors import FieldcastError
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.evaluation.cross_validation import cross_validate
from fieldcast.evaluation.significance import compute_overlap
from fieldcast.forecasters.auto.folds import FoldBuilder, TransformedFold
from fieldcast.forecasters.linear.ridge import LinearForecaster, LinearSettings

_MIN_HISTORY_IMPROVEMENT = 0.01
_MIN_CLIMATOLOGY_IMPROVEMENT = 0.03
"""Relative error reduction required to replace a default. The margin for the climatology is larger, because the
final climatology is fitted on more data than those of the folds.
"""

_PRIOR_FORECAST_COUNT = 1.5
"""Prior weight of the default (deseasonalizing), in units of non-overlapping validation forecasts.

Whether a short record reverts to its trend is mostly sampling noise, so the default retains this weight even if the
folds reject it.
"""

_MIN_HEDGE_WEIGHT = 0.05
_TIME_FRACTION = 0.12  # fraction of the time budget after which no further alternative is evaluated


@dataclass(frozen=True)
class PreprocessingChoice:
    """The history length and whether to deseasonalize."""

    history: int
    climatology: bool
    hedge_weight: float = 0  # weight of the deseasonalized `linear` in an ensemble that is not deseasonalized
    notes: tuple[str, ...] = ()


def select_preprocessing(
    builder: FoldBuilder, context: FitContext, is_history_fixed: bool, fixed_climatology: bool | None
) -> PreprocessingChoice:
    """Select the options that the user did not fix. All alternatives are scored on the same origins."""
    deadline = context.with_time_fraction(_TIME_FRACTION).deadline
    history = builder.task.history
    choice = PreprocessingChoice(history, climatology=fixed_climatology is not False)
    max_history = history
    if not is_history_fixed and 2 * history <= _get_history_limit(builder.record, builder.task.horizon):
        max_history = 2 * history
    if max_history == history and fixed_climatology is not None:
        return choice
    folds = builder.build_folds(max_history, choice.climatology)
    if not folds:
        return choice
    mse = _cross_validate_linear(builder, folds, history)

    if fixed_climatology is None and context.record_decision(
        "time to try without the climatology", bool(monotonic() < deadline)
    ):
        alternative_folds = builder.build_folds(max_history, climatology=False)
        alternative_mse = _cross_validate_linear(builder, alternative_folds, history)
        improvement = _compute_min_improvement(mse, alternative_mse)
        if improvement > _MIN_CLIMATOLOGY_IMPROVEMENT:
            folds, mse = alternative_folds, alternative_mse
            note = f"Not removing the trend and cycles lowered linear's error by at least {improvement:.0%}."
            choice = PreprocessingChoice(history, False, _compute_hedge_weight(folds, builder.task.horizon), (note,))

    if max_history > history and context.record_decision("time to try a longer history", bool(monotonic() < deadline)):
        improvement = _compute_min_improvement(mse, _cross_validate_linear(builder, folds, max_history))
        if improvement > _MIN_HISTORY_IMPROVEMENT:
            note = (
                f"A history of {max_history} steps, not {history}, lowered linear's error by at least "
                f"{improvement:.0%}."
            )
            choice = replace(choice, history=max_history, notes=(*choice.notes, note))
    return choice


def _get_history_limit(record: Record, horizon: int) -> int:
    """Return the longest history that `auto` may select."""
    return record.span - horizon if record.n_clips > 1 else len(record.time_indices) // 12


def _cross_validate_linear(builder: FoldBuilder, folds: list[TransformedFold], history: int) -> np.ndarray:
    """Return the MSE of `linear`, with shape (fold, target), or infinity if it cannot be fitted."""

    def fit_linear(training: Record) -> Forecaster:
        linear = LinearForecaster(LinearSettings(neighbours=False))
        linear.fit(training, replace(builder.task, history=history), builder.context)
        return linear

    def compute_mse(linear: Forecaster, fold: TransformedFold) -> np.ndarray:
        return fold.compute_mse(fold.predict(linear)).mean(axis=0)

    try:
        return np.array([result.score for result in cross_validate(fit_linear, compute_mse, folds)])
    except FieldcastError:
        return np.array(np.inf)


def _compute_min_improvement(default_mse: np.ndarray, alternative_mse: np.ndarray) -> float:
    """Return the relative RMSE reduction of the alternative, on the fold where it is smallest."""
    if not np.isfinite(default_mse).all() or not np.isfinite(alternative_mse).all():
        return 0
    ratios = np.log((alternative_mse + 1e-30) / (default_mse + 1e-30)) / 2
    return float(1 - np.exp(ratios.mean(axis=1).max()))


def _compute_hedge_weight(folds: list[TransformedFold], horizon: int) -> float:
    """Return the weight of the deseasonalized `linear`, which decreases with the folds' effective sample size."""
    origins = np.sort(np.concatenate([fold.test_origins for fold in folds]))
    weight = _PRIOR_FORECAST_COUNT / (_PRIOR_FORECAST_COUNT + len(origins) / compute_overlap(origins, horizon))
    return round(weight, 2) if weight >= _MIN_HEDGE_WEIGHT else 0
