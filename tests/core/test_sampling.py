"""Tests of subsampling."""

import numpy as np
import pytest

from fieldcast.core.sampling import SampleLimit, sample_stratified, subsample


@pytest.mark.parametrize(("item_size", "expected_count"), [(1, 50), (30, 33), (5000, 4)])
def test_subsample_fills_limit_within_count_bounds(item_size, expected_count):
    limit = SampleLimit(1000, min_count=4, max_count=50)
    assert len(subsample(np.arange(500), item_size, limit)) == expected_count


def test_subsample_returns_all_items_within_limit():
    assert subsample(np.arange(3), 10, SampleLimit(1000, min_count=4)).tolist() == [0, 1, 2]


def test_sample_stratified_draws_once_per_stratum_without_aliasing():
    hours = sample_stratified(np.arange(24 * 200), 200)
    assert (hours // 24).tolist() == list(range(200))
    assert len(np.unique(hours % 24)) == 24
