"""Deterministic subsampling, to bound the time and memory of an estimate."""

import sys
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SampleLimit:
    """A limit on the values in a sample. The bounds on the number of items take precedence over `max_values`."""

    max_values: int
    min_count: int = 1
    max_count: int = sys.maxsize

    def compute_count(self, item_size: int) -> int:
        """Return the number of items to sample, if each has `item_size` values."""
        return min(max(int(self.max_values // item_size), self.min_count), self.max_count)


def subsample(items: np.ndarray, item_size: int, limit: SampleLimit) -> np.ndarray:
    """Return a stratified sample of as many `items`, each of `item_size` values, as `limit` allows."""
    return sample_stratified(items, limit.compute_count(item_size))


def sample_stratified(items: np.ndarray, max_count: int) -> np.ndarray:
    """Sample at most `max_count` of `items`, in order: one from each of that many equal strata.

    The choice within a stratum is random, with a fixed seed, to avoid aliasing with a cycle in the data.
    """
    if len(items) <= max_count:
        return items
    edges = np.linspace(0, len(items), max_count + 1).astype(int)
    return items[np.random.default_rng(0).integers(edges[:-1], edges[1:])]
