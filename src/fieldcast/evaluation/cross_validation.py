"""Cross-validation: fitting a model on the training steps of each fold, and scoring it on the fold's test origins."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from time import monotonic

from fieldcast.core.context import FitContext
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.evaluation.splitters import Fold


@dataclass(frozen=True, eq=False)
class FoldResult[ModelType, ScoreType]:
    """A model that was fitted for one fold, and what scoring it on that fold returned."""

    fold: Fold
    model: ModelType
    score: ScoreType
    fit_seconds: float


def cross_validate[FoldType: Fold, ModelType, ScoreType](
    fit: Callable[[Record], ModelType],
    score: Callable[[ModelType, FoldType], ScoreType],
    folds: Iterable[FoldType],
    skipped_errors: tuple[type[Exception], ...] = (),
) -> Iterator[FoldResult[ModelType, ScoreType]]:
    """Yield the result of each fold, in the order of `folds`.

    `fit` receives only a fold's training steps, so nothing that it fits can depend on the scored ones. `score` receives
    the fitted model and the fold. A fold is omitted if `fit` raises one of `skipped_errors`.

    Each fold is fitted when its result is requested, so a caller can stop early, and can discard each model before the
    next one is fitted.
    """
    for fold in folds:
        start_time = monotonic()
        try:
            model = fit(fold.training)
        except skipped_errors:
            continue
        fit_seconds = monotonic() - start_time
        yield FoldResult(fold, model, score(model, fold), fit_seconds)
        del model


def refit_copy(forecaster: Forecaster, task: ForecastTask, context: FitContext, training: Record) -> Forecaster:
    """Return a copy of `forecaster` that is refitted on `training`. `forecaster` is unchanged."""
    clone = deepcopy(forecaster)
    clone.refit(training, task, context)
    return clone
