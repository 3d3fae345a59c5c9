"""Temporal splitting: hand-worked folds, and properties that hold for any time axis."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from support.fields import make_record, make_temperature

from fieldcast.core.errors import DataError
from fieldcast.core.time_axis import CLIP_STRIDE, get_clip_index
from fieldcast.evaluation.leakage import TrainingCoverage
from fieldcast.evaluation.splitters import TemporalSplitter, find_test_origins

_TEMPLATE = make_record(make_temperature(10, (1, 2)))


def build_record(time_indices):
    time_indices = np.asarray(time_indices)
    values = np.random.default_rng(0).normal(size=(len(time_indices), 1, 2)).astype(np.float32)
    return replace(_TEMPLATE, time_indices=time_indices, values=values)


def build_clips(clip_count, step_count):
    return build_record((CLIP_STRIDE * np.arange(clip_count)[:, None] + np.arange(step_count)).ravel())


@st.composite
def draw_records(draw):
    """Draw a collection of clips, or a series with missing steps."""
    if draw(st.booleans()):
        return build_clips(draw(st.integers(8, 30)), draw(st.integers(10, 14)))
    missing_steps = draw(st.lists(st.integers(1, 119), max_size=30))
    return build_record(np.setdiff1d(np.arange(draw(st.integers(60, 120))), missing_steps))


def build_splitter(record, history, horizon):
    return TemporalSplitter(history, horizon, len(record.time_indices), record.n_clips > 1)


def assert_folds_are_causal_and_disjoint(folds, record):
    for fold in folds:
        assert fold.training.time_indices[-1] < fold.start <= fold.test_origins[0]
        np.testing.assert_array_equal(fold.training.time_indices, record.time_indices[record.time_indices < fold.start])
        if record.n_clips > 1:
            assert not np.isin(get_clip_index(fold.test_origins), get_clip_index(fold.training.time_indices)).any()
    for earlier, later in pairwise(folds):
        assert earlier.test_origins[-1] < later.start


@settings(max_examples=60, deadline=None)
@given(draw_records(), st.integers(1, 5), st.integers(1, 4), st.floats(0.1, 0.5), st.integers(1, 4))
def test_holdout_folds_are_causal_and_partition_the_holdout(record, history, horizon, fraction, fold_count):
    splitter = build_splitter(record, history, horizon)
    try:
        holdout = splitter.split(record, fraction)
        folds = splitter.subdivide(holdout, fraction, fold_count)
    except DataError:
        reject()
    assert_folds_are_causal_and_disjoint(folds, record)
    np.testing.assert_array_equal(np.concatenate([fold.test_origins for fold in folds]), holdout.test_origins)


@settings(max_examples=60, deadline=None)
@given(draw_records(), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.booleans())
def test_rolling_folds_are_causal_and_end_before_validation(record, history, horizon, is_expensive, has_validation):
    splitter = build_splitter(record, history, horizon)
    end = splitter.find_split_point(record, 0.2) if has_validation else None
    folds = splitter.split_rolling(record, splitter.find_rolling_starts(record, is_expensive, end), end)
    assert_folds_are_causal_and_disjoint(folds, record)
    assert len(folds) <= (1 if is_expensive else 3)
    if end is not None:
        assert all(fold.test_origins[-1] < end for fold in folds)


def test_split_holds_out_the_last_fraction():
    record = build_record(range(40))
    splitter = build_splitter(record, 4, 3)
    holdout = splitter.split(record, 0.25)
    assert holdout.training.time_indices.tolist() == list(range(30))
    assert holdout.test_origins.tolist() == list(range(30, 38))
    assert [fold.test_origins.tolist() for fold in splitter.subdivide(holdout, 0.25, 2)] == [
        [30, 31, 32, 33, 34],
        [35, 36, 37],
    ]


def test_split_rolling_starts_at_fixed_fractions():
    record = build_record(range(100))
    splitter = build_splitter(record, 4, 3)
    folds = splitter.split_rolling(record, splitter.find_rolling_starts(record))
    assert [(fold.test_origins[0], fold.test_origins[-1]) for fold in folds] == [(55, 69), (70, 84), (85, 97)]


def test_require_history_drops_origins_with_too_short_a_history():
    record = build_clips(10, 8)
    splitter = build_splitter(record, 3, 2)
    holdout = splitter.split(record, 0.1)
    assert (holdout.test_origins - 9 * CLIP_STRIDE).tolist() == [3, 4, 5, 6]
    assert (splitter.require_history(holdout, 5).test_origins - 9 * CLIP_STRIDE).tolist() == [5, 6]
    with pytest.raises(DataError, match="nothing to score"):
        splitter.require_history(holdout, 7)


def test_transfer_keeps_the_origins_and_trains_on_the_other_record():
    record = build_record(range(40))
    splitter = build_splitter(record, 4, 3)
    other_record = replace(record, values=record.values + 1)
    fold = splitter.transfer(splitter.split(record, 0.25), other_record)
    assert fold.record is other_record
    assert fold.test_origins.tolist() == list(range(30, 38))
    np.testing.assert_array_equal(fold.training.read(fold.training.time_indices), other_record.values[:30])


def test_find_common_history_ignores_histories_that_cannot_be_fitted():
    record = build_record(range(30))
    assert build_splitter(record, 4, 3).find_common_history(record, [None, 2, 27, 28]) == 27


def test_split_excludes_forecasts_of_frames_that_a_training_clip_contains():
    record = build_clips(10, 8)
    record.values[-2] = record.values[0]  # step 6 of the last clip
    assert (build_splitter(record, 3, 2).split(record, 0.1).test_origins - 9 * CLIP_STRIDE).tolist() == [3, 4]


def test_score_mask_excludes_locations_first_observed_in_the_holdout():
    record = build_record(range(40))
    record.values[:30, 0, 1] = np.nan
    assert build_splitter(record, 4, 3).split(record, 0.25).score_mask.tolist() == [[True, False]]


def test_subdivide_rejects_folds_that_start_at_the_same_step():
    record = build_record(range(40))
    splitter = build_splitter(record, 4, 3)
    with pytest.raises(DataError, match="folds=9 is too many"):
        splitter.subdivide(splitter.split(record, 0.1), 0.1, 9)


def test_find_test_origins_follow_the_training_coverage():
    record = build_record(range(40))
    coverage = TrainingCoverage.from_record(record.select_before(33), clips=False)
    assert find_test_origins(record, coverage, 4, 3).tolist() == [33, 34, 35, 36, 37]
    with pytest.raises(DataError, match="nothing to score"):
        find_test_origins(record, coverage, 4, 8)
