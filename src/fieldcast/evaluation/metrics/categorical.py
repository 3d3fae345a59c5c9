"""Metrics for binary forecasts that a value exceeds a threshold."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import ndimage

from fieldcast.core.geometry import Geometry
from fieldcast.evaluation.forecast_batch import ForecastBatch
from fieldcast.evaluation.metrics import specs
from fieldcast.evaluation.metrics.deterministic import Metric, compute_ratio, propagate_missing

CONTINGENCY_METRICS = ("csi", "pod", "far")


def compute_contingency_table(threshold: float, batch: ForecastBatch) -> np.ndarray:
    """Return hits, misses and false alarms, stacked along a new first axis."""
    predicted, actual = batch.forecast > threshold, batch.truth > threshold
    return propagate_missing(np.stack([predicted & actual, actual & ~predicted, predicted & ~actual]), batch.forecast)


def build_contingency_metrics(threshold: float) -> dict[str, Metric]:
    """Build the critical success index, probability of detection and false alarm ratio, on one contingency table."""
    statistics = (partial(compute_contingency_table, threshold),)
    formulas = {
        specs.CSI: lambda observed, table: compute_ratio(table[0], table.sum(axis=0)),
        specs.POD: lambda observed, table: compute_ratio(table[0], table[0] + table[1]),
        specs.FAR: lambda observed, table: compute_ratio(table[2], table[0] + table[2]),
    }
    return {
        spec.name: Metric(replace(spec, threshold=threshold), statistics, formula, supports_circular=False)
        for spec, formula in formulas.items()
    }


def compute_fraction_statistics(threshold: float, window: int, geometry: Geometry, batch: ForecastBatch) -> np.ndarray:
    """Return the squared difference of the event fractions around each cell, and the sum of their squares.

    Fractions are over a window's observed cells, in the forecast too. Both results are 0 where the window leaves the
    grid.
    """
    is_observed = ~np.isnan(batch.truth)
    cell_counts = window**2 if is_observed.all() else _count_window_events(is_observed, window, geometry).clip(min=1)
    predicted, actual = (
        _count_window_events(is_observed & (field > threshold), window, geometry) / cell_counts
        for field in (batch.forecast, batch.truth)
    )
    statistics = np.stack([(predicted - actual) ** 2, predicted**2 + actual**2])
    return propagate_missing(statistics * _build_interior_mask(window, geometry), batch.forecast)


def _count_window_events(events: np.ndarray, window: int, geometry: Geometry) -> np.ndarray:
    frames = events.reshape(-1, *geometry.shape)
    fractions = ndimage.uniform_filter(frames, window, output=np.float32, mode="wrap", axes=(1, 2))
    return np.rint(fractions * window**2).reshape(events.shape)


def _build_interior_mask(window: int, geometry: Geometry) -> np.ndarray:
    """Return the mask of the locations whose window lies within the grid. A periodic axis has no edge."""
    rows, columns = (
        is_periodic | ((np.arange(size) >= window // 2) & (np.arange(size) < size - (window - 1) // 2))
        for size, is_periodic in zip(geometry.shape, geometry.periodic_axes, strict=True)
    )
    return np.outer(rows, columns).ravel()


def build_fss_metric(threshold: float, window: int, geometry: Geometry) -> Metric:
    """Build the fractions skill score of Roberts and Lean (2008), summed over all forecasts before the ratio."""
    statistic = partial(compute_fraction_statistics, threshold, window, geometry)
    return Metric(
        replace(specs.FSS, threshold=threshold, window=window),
        (statistic,),
        lambda observed, means: 1 - compute_ratio(means[0], means[1]),
        supports_circular=False,
        is_local=False,
    )
