"""Imputation of missing model inputs."""

import numpy as np


def fill_gaps(windows: np.ndarray) -> np.ndarray:
    """Impute NaN in `windows`, (origin, step, variable, location), in place, using each window only.

    Interior gaps are interpolated linearly, and leading or trailing gaps take the nearest value. An all-NaN series
    becomes zero, the mean of a standardized variable.
    """
    is_missing = np.isnan(windows)
    if not is_missing.any():
        return windows
    has_gaps = is_missing.any(axis=1) & ~is_missing.all(axis=1)
    windows[is_missing] = 0
    by_series = np.moveaxis(windows, 1, -1)
    series, series_missing = by_series[has_gaps], np.moveaxis(is_missing, 1, -1)[has_gaps]
    steps = np.arange(windows.shape[1], dtype=np.int16)
    previous_index = np.maximum.accumulate(np.where(series_missing, -1, steps), axis=1)
    next_index = np.minimum.accumulate(np.where(series_missing, len(steps), steps)[:, ::-1], axis=1)[:, ::-1]
    previous_index = np.where(previous_index < 0, next_index, previous_index)
    next_index = np.where(next_index == len(steps), previous_index, next_index)
    start, end = np.take_along_axis(series, previous_index, 1), np.take_along_axis(series, next_index, 1)
    fraction = (steps - previous_index) / (next_index - previous_index).clip(min=1).astype(np.float32)
    by_series[has_gaps] = start + (end - start) * fraction
    return windows
