"""Descriptive statistics and correlations that ignore missing values."""

import numpy as np

from fieldcast.core.sampling import sample_stratified
from fieldcast.forecasters.starima.diagnostics.correlogram import divide_where_positive


def describe_columns(values: np.ndarray) -> dict[str, np.ndarray]:
    """Return the count, mean, standard deviation, minimum and maximum of each column."""
    is_observed = ~np.isnan(values)
    count = is_observed.sum(axis=0)
    mean = divide_where_positive(values.sum(axis=0, dtype=np.float64, where=is_observed), count)
    deviations = values - mean
    squares = np.square(deviations, out=deviations).sum(axis=0, where=is_observed)
    return {
        "count": count,
        "mean": mean,
        "std": np.sqrt(divide_where_positive(squares, count - 1)),
        "min": np.fmin.reduce(values).astype(np.float64),
        "max": np.fmax.reduce(values).astype(np.float64),
    }


def pool_descriptions(parts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Combine results of `describe_columns` that are stacked along the first axis."""
    count = parts["count"].sum(axis=0)
    mean = divide_where_positive(np.nansum(parts["count"] * parts["mean"], axis=0), count)
    within = np.nansum((parts["count"] - 1) * parts["std"] ** 2, axis=0)
    between = np.nansum(parts["count"] * (parts["mean"] - mean) ** 2, axis=0)
    return {
        "count": count,
        "mean": mean,
        "std": np.sqrt(divide_where_positive(within + between, count - 1)),
        "min": np.fmin.reduce(parts["min"]),
        "max": np.fmax.reduce(parts["max"]),
    }


def compute_correlations(values: np.ndarray) -> np.ndarray:
    """Compute Pearson's correlation of each pair of columns, over the rows where both are observed."""
    is_observed = (~np.isnan(values)).astype(np.float64)
    filled = np.nan_to_num(values - describe_columns(values)["mean"])
    counts, sums = is_observed.T @ is_observed, filled.T @ is_observed
    squares = (np.square(filled).T @ is_observed - divide_where_positive(sums**2, counts, 0)).clip(min=0)
    products = filled.T @ filled - divide_where_positive(sums * sums.T, counts, 0)
    return divide_where_positive(products, np.sqrt(squares * squares.T)).clip(-1, 1)


def standardize_columns(values: np.ndarray) -> np.ndarray:
    """Scale each column to mean 0 and standard deviation 1. A constant column becomes NaN."""
    statistics = describe_columns(values)
    return divide_where_positive(
        values - statistics["mean"], np.where(statistics["max"] > statistics["min"], statistics["std"], 0)
    )


def sample_varying_locations(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of at most `max_count` non-constant columns."""
    return sample_stratified(np.flatnonzero(np.fmax.reduce(values) > np.fmin.reduce(values)), max_count)


def has_nonzero_mean(values: np.ndarray) -> bool:
    """Return whether the column means are clearly nonzero, relative to the variation between means of long blocks."""
    blocks = np.array_split(values, min(8, len(values)))
    means = describe_columns(np.stack([describe_columns(block)["mean"] for block in blocks]))
    return bool(np.nansum(means["mean"] ** 2) > 6 * np.nansum(divide_where_positive(means["std"] ** 2, means["count"])))
