"""Caching of arrays and statistics that are expensive to read or compute."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from threading import Lock
from typing import Any

import numpy as np

type RowLoader = Callable[[np.ndarray], np.ndarray]
"""Maps sorted, unique row indices to their values."""

_MIN_ENTRY_COUNT = 2
"""The entries that are retained whatever their size, so that a window which spans two blocks reads each once."""


class LRUCache:
    """Arrays by integer key, limited to `capacity` values. The least recently used are evicted first.

    The arrays of the latest request are never evicted, so a sliding window computes each key once. The cache is
    thread-safe, and is copied and pickled without its arrays.
    """

    def __init__(self, compute: Callable[[np.ndarray], Iterable[np.ndarray]], capacity: int) -> None:
        """Create an empty cache. `compute` maps the missing keys of one request to one array each."""
        self._compute, self._capacity = compute, capacity
        self._entries: OrderedDict[int, np.ndarray] = OrderedDict()
        self._value_count = 0
        self._lock = Lock()

    def get_arrays(self, keys: list[int]) -> list[np.ndarray]:
        """Return the array of each of the unique `keys`. The caller must not modify them."""
        with self._lock:
            if missing_keys := [key for key in keys if key not in self._entries]:
                for key, array in zip(missing_keys, self._compute(np.array(missing_keys)), strict=True):
                    # A view would keep its whole batch in memory after the other rows are evicted.
                    self._entries[key] = array.copy() if len(missing_keys) > 1 else array
                    self._value_count += array.size
            for key in keys:
                self._entries.move_to_end(key)
            while self._value_count > self._capacity and len(self._entries) > max(len(keys), _MIN_ENTRY_COUNT):
                _, evicted = self._entries.popitem(last=False)
                self._value_count -= evicted.size
            return [self._entries[key] for key in keys]

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the arrays with the keys `rows`, stacked into a new array. This is a `RowLoader`."""
        return np.stack(self.get_arrays(rows.tolist()))

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> tuple[type["LRUCache"], tuple[object, ...]]:
        return LRUCache, (self._compute, self._capacity)


class BlockReader:
    """A `RowLoader` that loads whole blocks of rows, and caches up to `capacity` values of them.

    A row is always computed as part of the same block, so even its rounding is independent of the access order.
    """

    def __init__(self, load: RowLoader, edges: np.ndarray, capacity: int) -> None:
        """Create the reader. `edges` holds the first row of each block, followed by the row count."""
        self._load, self._edges = load, edges
        self._blocks = LRUCache(partial(_load_blocks, load, edges), capacity)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return self._load(rows)
        block_indices = np.searchsorted(self._edges, rows, "right") - 1
        starts = np.flatnonzero(np.diff(block_indices, prepend=-1)).tolist()
        values = None
        # Request one block at a time, so that a long read does not hold all its blocks at once.
        for start, stop in pairwise([*starts, len(rows)]):
            block_index = int(block_indices[start])
            (block,) = self._blocks.get_arrays([block_index])
            if values is None:
                values = np.empty((len(rows), *block.shape[1:]), block.dtype)
            block.take(rows[start:stop] - self._edges[block_index], axis=0, out=values[start:stop], mode="clip")
        assert values is not None
        return values


def _load_blocks(load: RowLoader, edges: np.ndarray, block_indices: np.ndarray) -> list[np.ndarray]:
    return [load(np.arange(edges[index], edges[index + 1])) for index in block_indices]


class Memo:
    """The results of functions of one array, `source`, by function. It is copied and pickled without them."""

    def __init__(self, source: object = None) -> None:
        self.source = source
        self.results: dict[Callable[..., Any], Any] = {}

    def copy_for(self, source: object) -> "Memo":
        """Return a memo for `source`, which starts with these results if `source` is the same object."""
        memo = Memo(source)
        if source is self.source:
            memo.results.update(self.results)
        return memo

    def __reduce__(self) -> tuple[type["Memo"], tuple[()]]:
        return Memo, ()
