"""Cross-validation over folds, with models simple enough to score by hand."""

from functools import partial

import numpy as np
import pytest
from support.fields import make_grid, make_record

from fieldcast.core.context import FitContext
from fieldcast.core.errors import DataError
from fieldcast.core.task import ForecastTask
from fieldcast.evaluation.cross_validation import cross_validate, refit_copy
from fieldcast.evaluation.splitters import TemporalSplitter
from fieldcast.forecasters.naive import Persistence


@pytest.fixture(scope="module")
def folds():
    """Folds of a series whose value is its time index, which start at 10, 14 and 17."""
    record = make_record(make_grid(np.arange(20.0)[:, None, None] * np.ones((2, 2))))
    return TemporalSplitter(2, 1, 20).split_rolling(record, [10, 14, 17])


def fit_maximum(training):
    return training.read(training.time_indices).max()


def compute_mean_error(maximum, fold):
    return (fold.record.read_targets(fold.test_origins, 1) - maximum).mean()


def test_cross_validate_fits_before_each_fold_and_scores_on_it(folds):
    results = list(cross_validate(fit_maximum, compute_mean_error, folds))
    assert [(result.model, result.score) for result in results] == [(9, 2.5), (13, 2), (16, 2)]


def test_cross_validate_fits_no_fold_until_its_result_is_requested(folds):
    training_records = []
    next(cross_validate(training_records.append, lambda model, fold: None, folds))
    assert training_records == [folds[0].training]


def test_cross_validate_omits_a_fold_only_for_skipped_errors(folds):
    def fit_long_record(training):
        if len(training.time_indices) < 12:
            raise DataError("Too few steps.")
        return fit_maximum(training)

    results = cross_validate(fit_long_record, compute_mean_error, folds, skipped_errors=(DataError,))
    assert [result.fold for result in results] == folds[1:]
    with pytest.raises(DataError, match="Too few"):
        list(cross_validate(fit_long_record, compute_mean_error, folds))


def test_refit_copy_leaves_the_forecaster_unchanged(folds):
    forecaster, task = Persistence(), ForecastTask(2, 1)
    forecaster.fit(folds[0].record, task, FitContext())
    fit = partial(refit_copy, forecaster, task, FitContext())
    results = cross_validate(fit, lambda clone, fold: clone.means[0, 0], folds)
    assert [result.score for result in results] == [4.5, 6.5, 8]
    assert forecaster.means[0, 0] == 9.5
