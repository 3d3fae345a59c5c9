"""Selection of the differencing order by the augmented Dickey-Fuller (ADF) and KPSS tests combined.

A variable is differenced, up to twice, while ADF does not reject a unit root at 5% and KPSS rejects stationarity about
a level at 5% or about a trend at 2.5%. KPSS alone would difference any long, persistent record, and its trend variant
detects a random walk whose trend the climatology removed. The decision uses the median of up to 63 locations with at
least 20 values each, which is valid under any spatial correlation.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial.polynomial import polyval
from scipy.special import gamma, kv, ndtr

from fieldcast.core.sampling import SampleLimit, subsample

MIN_TEST_STEPS = 20
_MAX_DIFFERENCES = 2
_SIGNIFICANCE_LEVEL = 0.05
_KPSS_TREND_CRITICAL_VALUE = 0.176  # the 2.5% point, from table 1 of Kwiatkowski et al. (1992)
_STEP_LIMIT = SampleLimit(2**20, min_count=64)  # steps read to find the non-constant locations
_LOCATION_LIMIT = SampleLimit(2**17, min_count=15, max_count=63)


@dataclass(frozen=True)
class StationarityResult:
    """The medians over locations of the ADF and KPSS statistics, after `differences` differences.

    A median is valid for any correlation between locations: copies of one series give that series' own test, whereas
    summed evidence would count it many times.
    """

    differences: int
    locations: int
    adf: float
    adf_p_value: float
    kpss: float
    kpss_p_value: float
    kpss_trend: float  # around a linear trend: the level test cannot detect a detrended random walk

    @property
    def is_stationary(self) -> bool:
        """False only if both ADF and KPSS indicate a unit root. On a long record KPSS rejects any persistent series."""
        return self.adf_p_value < _SIGNIFICANCE_LEVEL or (
            self.kpss_p_value >= _SIGNIFICANCE_LEVEL and self.kpss_trend <= _KPSS_TREND_CRITICAL_VALUE
        )


def choose_differences(values: np.ndarray) -> int:
    """Return d, from 0 to 2, for one variable's `values`, (step, location). Return 0 if they are too short to test."""
    tests = run_stationarity_tests(values)
    return tests[-1].differences if tests else 0


def run_stationarity_tests(values: np.ndarray) -> list[StationarityResult]:
    """Test `values`, and then their successive differences until those are stationary or constant."""
    sample = _sample_locations(values)
    tests = []
    for differences in range(_MAX_DIFFERENCES + 1):
        columns = map(_drop_missing_values, np.diff(sample, differences, axis=0).T)
        series = [column for column in columns if len(column)]
        if not series:
            break
        varying = [location_series for location_series in series if np.ptp(location_series)]
        tests.append(_run_median_tests(varying, differences))
        if tests[-1].is_stationary:
            break
    return tests


def compute_adf_statistic(series: np.ndarray, lags: int) -> float:
    """Compute the Dickey-Fuller t statistic, with a constant and `lags` lagged differences. The null is a unit root."""
    series = (series - series.mean()) / series.std()
    differences = sliding_window_view(np.diff(series), lags + 1)
    design = np.column_stack([series[lags:-1], differences[:, :-1], np.ones(len(differences))])
    inverse = np.linalg.pinv(design.T @ design, rcond=1e-13, hermitian=True)
    coefficients = inverse @ (design.T @ differences[:, -1])
    errors = differences[:, -1] - design @ coefficients
    variance = max(errors @ errors / (len(design) - design.shape[1]), 1e-12)  # a straight line leaves only rounding
    return float(coefficients[0] / np.sqrt(variance * max(inverse[0, 0], 1e-300)))


def compute_kpss_statistic(series: np.ndarray, lags: int, trend: bool = False) -> float:
    """Compute the KPSS statistic, with a Bartlett window of `lags`. The null is level or `trend` stationarity."""
    series = (series - series.mean()) / series.std()
    if trend:
        steps = np.linspace(-1, 1, len(series))
        series -= steps * (steps @ series) / (steps @ steps)
    covariances = sum((1 - lag / (lags + 1)) * (series[lag:] @ series[:-lag]) for lag in range(1, lags + 1))
    return float(np.square(series.cumsum()).mean() / max(series @ series + 2 * covariances, 1e-12))


def compute_adf_p_value(statistic: float) -> float:
    """Compute MacKinnon's (1994) approximate p-value, for the test with a constant."""
    terms = (2.1659, 1.4412, 0.038269) if statistic <= -1.61 else (1.7339, 0.93202, -0.12745, -0.010368)
    return float(ndtr(polyval(np.clip(statistic, -18.83, 2.74), terms)))


def compute_kpss_p_value(statistic: float) -> float:
    """Compute the p-value from the limiting Cramer-von Mises distribution, as a series of Bessel functions."""
    statistic = min(statistic, 5)
    terms = np.arange(12)
    argument = (4 * terms + 1) ** 2 / (16 * statistic)
    series = gamma(terms + 0.5) / gamma(terms + 1) * np.sqrt(4 * terms + 1) * np.exp(-argument) * kv(0.25, argument)
    return float(1 - series.sum() / np.sqrt(np.pi**3 * statistic))


def _sample_locations(values: np.ndarray) -> np.ndarray:
    """Return the values at a sample of the non-constant locations, without reading all of a large array."""
    sampled_rows = values[subsample(np.arange(len(values)), values.shape[1], _STEP_LIMIT)]
    varying = np.flatnonzero(np.fmax.reduce(sampled_rows) > np.fmin.reduce(sampled_rows))
    return values[:, subsample(varying, len(values), _LOCATION_LIMIT)].astype(np.float64)


def _drop_missing_values(column: np.ndarray) -> np.ndarray:
    """Return the finite values of `column`, or an empty array if too few to test. A random walk remains one."""
    observed = column[np.isfinite(column)]
    return observed if len(observed) >= MIN_TEST_STEPS else observed[:0]


def _run_median_tests(series: list[np.ndarray], differences: int) -> StationarityResult:
    """Test each of `series` and return the median statistics. With no series, the result is stationary."""
    if not series:
        return StationarityResult(differences, 0, np.nan, 0, np.nan, 1, np.nan)
    statistics = []
    for values in series:
        adf_lags = int((len(values) - 1) ** (1 / 3))
        kpss_lags = int(4 * (len(values) / 100) ** 0.25)
        kpss_statistics = [compute_kpss_statistic(values, kpss_lags, trend) for trend in (False, True)]
        statistics.append([compute_adf_statistic(values, adf_lags), *kpss_statistics])
    adf_statistic, kpss_level, kpss_trend = np.median(statistics, axis=0).tolist()
    return StationarityResult(
        differences,
        len(series),
        adf_statistic,
        compute_adf_p_value(adf_statistic),
        kpss_level,
        compute_kpss_p_value(kpss_level),
        kpss_trend,
    )
