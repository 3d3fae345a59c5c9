"""The LRU cache, block reads and the memo of a record."""

import pickle
from copy import deepcopy
from dataclasses import replace

import numpy as np
from support.fields import make_record, make_temperature

from fieldcast.core.cache import BlockReader, LRUCache


def test_block_reader_evicts_least_recently_used_block():
    computed = []
    blocks = BlockReader(lambda rows: computed.append(rows[0]) or 2 * rows, np.arange(0, 51, 10), capacity=30)
    for rows in ([3, 9, 10], [25], [0], [31], [4, 21], [11]):
        np.testing.assert_array_equal(blocks(np.array(rows)), 2 * np.array(rows))
    assert computed == [0, 10, 20, 30, 10]
    deepcopy(blocks)(np.array([11]))
    assert computed[5:] == [10]


def test_lru_cache_computes_each_row_once_for_window_larger_than_capacity():
    computed = []
    cache = LRUCache(lambda rows: computed.extend(rows) or 2.0 * rows[:, None], capacity=3)
    for start in range(20):
        np.testing.assert_array_equal(cache.read_rows(start + np.arange(5))[:, 0], 2 * (start + np.arange(5)))
    assert computed == list(range(24))
    assert len(cache) == 5


def test_lru_cache_rows_share_no_memory_with_their_batch():
    batch = np.ones((3, 4))
    assert not any(np.shares_memory(row, batch) for row in LRUCache(lambda _: batch, 100).get_arrays([0, 1, 2]))


def test_lru_cache_is_pickled_without_arrays():
    cache = LRUCache(np.diag, capacity=100)
    cache.get_arrays([1, 2])
    restored = pickle.loads(pickle.dumps(cache))
    assert (len(cache), len(restored)) == (2, 0)
    np.testing.assert_array_equal(restored.read_rows(np.array([1, 2])), [[1, 0], [0, 2]])


def test_record_memo_applies_only_to_same_values():
    calls = []

    def sum_values(record):
        calls.append(record)
        return record.values.sum()

    record = make_record(make_temperature(10)).load()
    total = record.compute_cached(sum_values)
    assert replace(record, chunk_starts=None).compute_cached(sum_values) == total
    assert len(calls) == 1
    assert replace(record, values=2 * record.values).compute_cached(sum_values) == 2 * total
