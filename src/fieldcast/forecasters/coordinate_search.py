"""Coordinate search, for selecting a few hyperparameters from lists of values."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache


def search_coordinates[Point: Hashable](
    start: Point, sweeps: Iterable[Callable[[Point], Iterable[Point]]], compute_loss: Callable[[Point], float]
) -> Point:
    """Minimize `compute_loss` from `start`, along one coordinate at a time.

    Each of `sweeps` lists the alternatives to the best point so far, which wins ties. No point is evaluated twice, and
    a sweep without alternatives evaluates none.
    """
    compute_cached_loss = cache(compute_loss)
    best = start
    for list_alternatives in sweeps:
        candidates = list(dict.fromkeys([best, *list_alternatives(best)]))
        if len(candidates) > 1:
            best = min(candidates, key=compute_cached_loss)
    return best
