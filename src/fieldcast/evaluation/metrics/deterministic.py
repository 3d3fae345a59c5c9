"""The `Metric` type, and the metrics of point forecasts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fieldcast.evaluation.forecast_batch import ForecastBatch, ObservationStatistics
from fieldcast.evaluation.metrics import specs
from fieldcast.evaluation.metrics.specs import MetricSpec

type Statistic = Callable[[ForecastBatch], np.ndarray]
"""Returns a value at each point of the truth, or several along a first axis. The caller may modify the array."""


@dataclass(frozen=True)
class Metric:
    """A score, defined by pointwise `statistics` and a `formula`. A statistic shared by metrics is summed once.

    `formula` receives the `ObservationStatistics`, and then the mean of each statistic.
    """

    spec: MetricSpec
    statistics: tuple[Statistic, ...]
    formula: Callable[..., np.ndarray] = lambda observed, mean: mean
    supports_circular: bool = True  # whether it is defined for directions, whose zero is arbitrary
    supports_deterministic: bool = True  # whether it is defined for a point forecast
    is_local: bool = True  # whether it is defined at a single location


def index_by_column(*metrics: Metric) -> dict[str, Metric]:
    return {metric.spec.column: metric for metric in metrics}


def compute_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def propagate_missing(values: np.ndarray, forecast: np.ndarray) -> np.ndarray:
    """Return `values` with NaN where `forecast` is NaN. A comparison with NaN is False, which would hide it."""
    return np.where(np.isnan(forecast), np.float32(np.nan), values)


def restrict_to_targets(targets: np.ndarray, metric: Metric) -> Metric:
    """Return `metric` with its result set to NaN outside the mask `targets`."""
    return replace(metric, formula=lambda *means: np.where(targets, metric.formula(*means), np.nan))


def get_error(batch: ForecastBatch) -> np.ndarray:
    return batch.error


def compute_absolute_error(batch: ForecastBatch) -> np.ndarray:
    return np.abs(batch.error)


def compute_squared_error(batch: ForecastBatch) -> np.ndarray:
    return np.square(batch.error, dtype=float)


def compute_relative_error(batch: ForecastBatch) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.abs(batch.error / batch.truth)


def _compute_mape(observed: ObservationStatistics, relative_error: np.ndarray) -> np.ndarray:
    """Return MAPE, or NaN if the truth touches or crosses zero, where the smallest values would dominate it."""
    return np.where((observed.low > 0) | (observed.high < 0), 100 * relative_error, np.nan)


def _compute_r2(observed: ObservationStatistics, mse: np.ndarray) -> np.ndarray:
    """Return R2 pooled over all values, as scikit-learn's `r2_score` does, or NaN if the truth is constant.

    The variance is about one mean, so differences between locations and seasons count as explained.
    """
    return 1 - mse * observed.weight / np.where(observed.high > observed.low, observed.sum_of_squares, np.nan)


def compute_anomaly_products(batch: ForecastBatch) -> np.ndarray:
    """Return the product of the forecast and observed anomalies, and the square of each, along a first axis."""
    assert batch.expected is not None
    predicted, actual = batch.forecast - batch.expected, batch.truth - batch.expected
    return np.stack([predicted * actual, predicted * predicted, actual * actual])


def _compute_anomaly_correlation(observed: ObservationStatistics, means: np.ndarray) -> np.ndarray:
    """Return the uncentered anomaly correlation, which penalizes bias. It is NaN for a climatological forecast."""
    cross_product, predicted_square, actual_square = means
    correlation = compute_ratio(cross_product, np.sqrt(predicted_square * actual_square))
    return np.where(predicted_square > 1e-8 * actual_square, correlation, np.nan)


ANOMALY_CORRELATION = Metric(
    specs.ACC, (compute_anomaly_products,), _compute_anomaly_correlation, supports_circular=False
)

METRICS: Mapping[str, Metric] = index_by_column(
    Metric(specs.MSE, (compute_squared_error,)),
    Metric(specs.RMSE, (compute_squared_error,), lambda observed, mse: np.sqrt(mse)),
    Metric(specs.MAE, (compute_absolute_error,)),
    Metric(specs.BIAS, (get_error,)),
    Metric(specs.MAPE, (compute_relative_error,), _compute_mape, supports_circular=False),
    Metric(specs.R2, (compute_squared_error,), _compute_r2, supports_circular=False),
)
"""The metrics that are always computed, by column."""
