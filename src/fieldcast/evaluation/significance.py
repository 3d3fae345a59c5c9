"""Significance tests of the difference in error between two models, from the losses of successive forecasts.

Successive forecasts overlap and their errors are autocorrelated, so the effective sample size of a long series may
be small. Both the test and the interval estimate it first, and use it as their degrees of freedom.

The variance of the mean loss difference is estimated from the first terms of its cosine transform, and inflated for
their autocorrelation. For n forecasts, the t distribution has n / (1.5 * max(overlap, memory)) degrees of freedom,
limited to between 2 and 0.4 * n^(2/3). A recurring difference is not noise, so the strongest daily, weekly or annual
cycle is removed first if it occurs three times and explains half of the variance.

The skill interval is a circular block bootstrap with one more block than the degrees of freedom, widened for the t
distribution and the autocorrelation. Its end nearest zero is adjusted so that it excludes zero exactly when p < 0.05.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft, special

SIGNIFICANCE_LEVEL = 0.05
MIN_FORECASTS = 10
MIN_DISJOINT_FORECASTS = 3
"""The number of non-overlapping forecasts that must fit in the scored period."""

_RESAMPLE_COUNT = 2000
_MIN_CYCLES = 3
_MIN_CYCLIC_FRACTION = 0.5
"""The fraction of variance that a cycle must explain. A weaker one may be slow variability, and costs little."""

_TIE_TOLERANCE = 1e-5
"""Losses within this relative tolerance are treated as the same forecast, up to rounding."""


def compute_overlap(origins: np.ndarray, horizon: int) -> float:
    """Return the median number of forecasts that start within one `horizon`: 1 if no two share a step."""
    return float(np.median(np.searchsorted(origins, origins + horizon) - np.arange(len(origins))))


def compute_min_forecasts(overlap: float) -> int:
    """Return the minimum number of forecasts that the test requires at this `overlap`."""
    return max(MIN_FORECASTS, int(np.ceil(MIN_DISJOINT_FORECASTS * overlap)))


@dataclass(frozen=True)
class PairedLossTest:
    """A paired test of two models' squared errors, each (forecast,), in time order."""

    losses: np.ndarray
    reference: np.ndarray
    overlap: float
    phases: Sequence[np.ndarray] = ()  # for each calendar cycle, the phase of each forecast

    @property
    def is_testable(self) -> bool:
        is_finite = bool(np.isfinite(self.losses + self.reference).all())
        return is_finite and len(self.losses) >= compute_min_forecasts(self.overlap)

    @property
    def _is_tied(self) -> bool:
        return np.allclose(self.losses, self.reference, rtol=_TIE_TOLERANCE, atol=0)

    def compute_p_value(self) -> float:
        """Compute the two-sided Diebold-Mariano p-value, or NaN if the losses are not testable.

        This is the equal-weighted cosine test, a fixed-b test: the variance comes from a few cosines, so the statistic
        has a t distribution. With autocorrelated losses, even the lowest-frequency cosines have less variance than the
        mean, so they are inflated by the factor that an AR(1) process implies.
        """
        if not self.is_testable:
            return np.nan
        if self._is_tied:
            return 1.0
        return float(2 * special.stdtr(self._autocorrelation_and_dof[1], -self._statistic))

    def compute_skill_interval(self) -> tuple[float, float]:
        """Compute the interval for the skill, 1 minus the ratio of RMSEs, by a circular block bootstrap of the pairs.

        Percentiles from a few long blocks are too narrow, so they are inflated by the ratio of t to normal quantiles,
        and for autocorrelation beyond a block. If the interval and the test disagree on whether zero is plausible, the
        bound nearer to zero is taken from the test.
        """
        if not (self.is_testable and self.losses.any() and self.reference.any()):
            return np.nan, np.nan
        if self._is_tied:
            return 0.0, 0.0
        (autocorrelation, dof), pairs = self._autocorrelation_and_dof, self._deseasonalized[0]
        block_length = len(self.losses) // (dof + 1)
        cumulative = np.pad(pairs, ((0, 0), (0, block_length)), "wrap").cumsum(axis=1)
        blocks = cumulative[:, block_length:] - cumulative[:, :-block_length]
        starts = np.random.default_rng(0).integers(len(self.losses), size=(_RESAMPLE_COUNT, dof + 1))
        resampled = np.log(blocks[:, starts].sum(axis=2).clip(min=1e-9 * pairs.sum(axis=1, keepdims=True)))
        center = np.log(pairs[0].sum() / pairs[1].sum())
        bounds = np.quantile(resampled[0] - resampled[1], [1 - SIGNIFICANCE_LEVEL / 2, SIGNIFICANCE_LEVEL / 2]) - center
        t_quantile = special.stdtrit(dof, SIGNIFICANCE_LEVEL / 2)
        inflation = t_quantile / special.ndtri(SIGNIFICANCE_LEVEL / 2) * np.sqrt(1 + 1 / dof)
        inflation *= np.sqrt(self._compute_spectral_corrections(autocorrelation, dof).mean())
        bounds = center + inflation * bounds
        if self._statistic and (bounds[0] * bounds[1] > 0) != (self.compute_p_value() < SIGNIFICANCE_LEVEL):
            bounds[int(center > 0)] = center * (1 + t_quantile / self._statistic)
        low, high = 1 - np.exp(bounds / 2)
        return float(low), float(high)

    @cached_property
    def _statistic(self) -> float:
        """The absolute mean difference, in standard errors."""
        differences, (autocorrelation, dof) = np.subtract(*self._deseasonalized[0]), self._autocorrelation_and_dof
        cosines = fft.dct(differences, norm="ortho")[1 : dof + 1]
        long_run_variance = np.mean(cosines**2 * self._compute_spectral_corrections(autocorrelation, dof))
        if long_run_variance:
            return float(abs(differences.mean()) / np.sqrt(long_run_variance / len(differences)))
        return np.inf if differences.mean() else 0.0

    @cached_property
    def _deseasonalized(self) -> tuple[np.ndarray, float]:
        """Both losses without the strongest cycle of their differences, and the number of cosines slower than it.

        An error that recurs every afternoon is systematic, but would count as both variance and autocorrelation. All
        phases have equal weight in the remaining mean, so an incomplete day favors neither model.
        """
        pairs = np.stack([self.losses, self.reference])
        cycles = [np.unique(values, return_inverse=True)[1] for values in self.phases]
        cyclic_fractions = [_compute_cyclic_fraction(self.losses - self.reference, values) for values in cycles]
        if max(cyclic_fractions, default=0) < _MIN_CYCLIC_FRACTION:
            return pairs, np.inf
        phases = cycles[np.argmax(cyclic_fractions)]
        means = np.stack([_compute_phase_means(values, phases) for values in pairs])
        return pairs - (means - means.mean(axis=1, keepdims=True))[:, phases], 2 * len(phases) / means.shape[1] - 2

    def _compute_spectral_corrections(self, autocorrelation: float, dof: int) -> np.ndarray:
        """Return the ratio of the AR(1) spectrum at frequency zero to that at each of the lowest `dof` cosines."""
        angles = np.pi * np.arange(1, dof + 1) / len(self.losses)
        return 1 + 2 * autocorrelation * (1 - np.cos(angles)) / (1 - autocorrelation) ** 2

    @cached_property
    def _autocorrelation_and_dof(self) -> tuple[float, int]:
        """The lag-1 autocorrelation of the loss differences, and the degrees of freedom that it implies.

        Overlap alone correlates adjacent forecasts, so it is also estimated at a lag of one horizon if the series is
        long enough. The deseasonalized differences can be so smooth that they appear to have a unit root, so the lowest
        estimate is used.
        """
        pairs, max_dof = self._deseasonalized
        count, series = len(self.losses), (pairs[0] - pairs[1], self.losses - self.reference)
        lags = {1, round(self.overlap)} if count >= (MIN_DISJOINT_FORECASTS + 1) * self.overlap else {1}
        estimates = [_compute_autocorrelation(values, lag) ** (1 / lag) for values in series for lag in lags]
        autocorrelation = min(1 - 1 / count, *estimates)
        span = max(self.overlap, (1 + autocorrelation) / (1 - autocorrelation))
        return autocorrelation, max(2, int(min(count / (1.5 * span), 0.4 * count ** (2 / 3), max_dof)))


def _compute_phase_means(series: np.ndarray, phases: np.ndarray) -> np.ndarray:
    return np.bincount(phases, series) / np.bincount(phases)


def _compute_cyclic_fraction(series: np.ndarray, phases: np.ndarray) -> float:
    """Return the fraction of variance that the phase means explain, adjusted for their number (adjusted R2)."""
    count = phases.max() + 1
    if len(series) < _MIN_CYCLES * count or not series.var():
        return 0.0
    return float(1 - np.var(series - _compute_phase_means(series, phases)[phases], ddof=count) / series.var(ddof=1))


def _compute_autocorrelation(series: np.ndarray, lag: int) -> float:
    """Return the autocorrelation at `lag`, corrected for small-sample bias and clipped to [0, 1]."""
    deviations = series - series.mean()
    correlation = deviations[lag:] @ deviations[:-lag] / (deviations @ deviations or 1)
    return float(np.clip(correlation + (1 + 3 * correlation) * lag / len(series), 0, 1))


def adjust_p_values_holm(p_values: np.ndarray) -> np.ndarray:
    """Adjust `p_values` by Holm's method, which controls the family-wise error rate. NaN stays NaN."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(p_values), 0, -1))
    return adjusted.clip(max=1)
