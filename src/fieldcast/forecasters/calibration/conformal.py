"""Conformal quantiles of the scaled errors at each lead, and their effective sample size."""

from dataclasses import dataclass, replace

import numpy as np

from fieldcast.core.prediction import compute_required_draws
from fieldcast.forecasters.calibration.scale_features import compute_nanmean

_MAX_EFFECTIVE_COUNT = 10**4
_LOGITS = np.linspace(-np.log(_MAX_EFFECTIVE_COUNT), np.log(_MAX_EFFECTIVE_COUNT), 201)
_LEVELS = np.r_[0, 1 / (1 + np.exp(-_LOGITS)), 1]
_MAX_SCORES_PER_LEAD = 2**17

_STRATUM_EDGES = (16, 4, 1, 1 / 4, 1 / 16)
_MIN_STRATUM_SIZE = 200
_NORMAL_GRID = np.linspace(-4.5, 4.5, 901)


@dataclass(frozen=True, eq=False)
class ConformalQuantiles:
    """Empirical quantiles of the scaled errors at each lead."""

    values: np.ndarray  # (lead, level)
    effective_counts: np.ndarray  # (lead,): effective sample size

    @classmethod
    def fit(cls, scores: np.ndarray, center: bool = True) -> "ConformalQuantiles":
        """Fit to `scores` of shape (origin, lead, location), in time order."""
        locations = np.flatnonzero(~np.isnan(scores).all(axis=(0, 1)))
        location_count = min(len(locations), max(1, _MAX_SCORES_PER_LEAD // len(scores)))
        scores = scores[..., np.random.default_rng(0).choice(locations, location_count, replace=False)]
        scores_by_lead = list(scores.swapaxes(0, 1))
        return cls(
            np.array([_estimate_quantiles(lead_scores, center) for lead_scores in scores_by_lead], np.float32),
            np.array([_estimate_effective_count(lead_scores) for lead_scores in scores_by_lead]),
        )

    def compute_quantiles(self, levels: np.ndarray, lead: int, conformal: bool = True) -> np.ndarray:
        """Return the quantiles at `levels`. Leads beyond the table use its last lead.

        The conformal quantile of n errors is the order statistic of rank (n + 1) x level.
        """
        lead = min(lead, len(self.values) - 1)
        count = max(self.effective_counts[lead], 2)
        correction = (count + 1) / (count - 1) if conformal else 1
        return np.interp(0.5 + (levels - 0.5) * correction, _LEVELS, self.values[lead])

    def compute_levels(self, scores: np.ndarray, lead: int) -> np.ndarray:
        """Return the quantile levels of `scores`. Ties get the midpoint of their range of levels."""
        values = self.values[lead]
        levels = np.interp(scores, values, _LEVELS)
        return levels if np.diff(values).all() else (levels + np.interp(-scores, -values[::-1], _LEVELS[::-1])) / 2


def get_min_sample_size(level: float) -> int:
    """Return the minimum sample size for estimating the quantile at `level`."""
    return max(3, compute_required_draws([level])[1])


def _estimate_quantiles(scores: np.ndarray, center: bool) -> np.ndarray:
    """Return the quantiles of `scores`; with `center`, remove the bias and add it to the spread.

    A bias is specific to one period and one fitted copy of the model. Skewness is not treated as bias: there the mean
    and the median differ in sign, or one is near zero.
    """
    present = scores[~np.isnan(scores)]
    if not present.any():
        return np.zeros(len(_LEVELS))
    quantiles = np.quantile(present, _LEVELS)
    if not center:
        return quantiles
    bias = np.median([0, present.mean(), quantiles[len(quantiles) // 2]])
    variance = np.pi / 2 * np.abs(present - bias).mean() ** 2
    return (quantiles - bias) * np.sqrt(1 + bias**2 / variance) if variance else abs(bias) * np.sign(_LEVELS - 0.5)


def _estimate_effective_count(scores: np.ndarray) -> float:
    """Return the effective sample size of `scores` (origin, location), given temporal and spatial correlation.

    Both correlations are measured on whether an absolute error exceeds the median. The effective number of locations is
    capped at the number of origins.
    """
    scores = scores[~np.isnan(scores).all(axis=1)]
    if not len(scores):
        return 0.0
    exceedance_signs = np.sign(np.abs(scores) - np.nanmedian(np.abs(scores)))
    exceedance_signs -= compute_nanmean(exceedance_signs)
    effective_locations = min(len(scores), np.count_nonzero(~np.isnan(scores)) / len(scores))
    if not (variance := compute_nanmean(exceedance_signs**2).item()):
        return float(len(scores) * effective_locations)
    autocovariance = np.nan_to_num(compute_nanmean(exceedance_signs[1:] * exceedance_signs[:-1]).item(), nan=1)
    autocorrelation = np.clip(autocovariance / variance, 0, 0.99)
    effective_origins = max(1, len(scores) * (1 - autocorrelation) / (1 + autocorrelation))
    spatial_mean_variance = max(np.mean(compute_nanmean(exceedance_signs, 1) ** 2), 1e-12)
    effective_locations = np.clip(variance / spatial_mean_variance, 1, effective_locations)
    return float(min(_MAX_EFFECTIVE_COUNT, effective_origins * effective_locations))


@dataclass(frozen=True, eq=False)
class StratifiedQuantiles:
    """Conformal quantiles of the scaled errors, stratified by relative scale (Mondrian conformal prediction).

    Where a non-negative target such as precipitation is zero, its error is usually zero and occasionally a hundred
    times its scale. Stratification keeps that tail from being applied to large scales. The relative scale is the error
    scale divided by the mean error at that lead. Array shapes end in (lead, location).
    """

    edges: np.ndarray
    tables: tuple[ConformalQuantiles, ...]

    @classmethod
    def fit(cls, scores: np.ndarray, relative_scales: np.ndarray, is_nonnegative: bool) -> "StratifiedQuantiles":
        """Fit one table per stratum, merging a stratum with too few errors into the next.

        Strata are not centered, because their bias is systematic: heavy rain does tend to weaken.
        """
        pooled = ConformalQuantiles.fit(scores)
        min_counts, upper_edge = np.maximum(_MIN_STRATUM_SIZE, pooled.effective_counts / 10), np.inf
        edges: list[float] = []
        tables = [pooled]
        for edge in _STRATUM_EDGES if is_nonnegative else ():
            masks = (relative_scales < edge), (relative_scales >= edge) & (relative_scales < upper_edge)
            split = [ConformalQuantiles.fit(np.where(mask, scores, np.nan), center=False) for mask in masks]
            if all((table.effective_counts >= min_counts).all() for table in split):
                edges, tables, upper_edge = [edge, *edges], split + tables[1:], edge
        return cls(np.array(edges, np.float32), tuple(tables))

    def limit_effective_counts(self, counts: np.ndarray) -> "StratifiedQuantiles":
        """Return a copy whose effective sample sizes are capped at `counts`."""
        tables = (replace(table, effective_counts=np.minimum(table.effective_counts, counts)) for table in self.tables)
        return replace(self, tables=tuple(tables))

    @property
    def effective_counts(self) -> np.ndarray:
        return np.min([table.effective_counts for table in self.tables], axis=0)

    def compute_quantiles(self, levels: np.ndarray, relative_scales: np.ndarray) -> np.ndarray:
        """Return the conformal quantiles at `levels`, with shape (level, *relative_scales.shape)."""
        table = self._build_lookup_table(levels, relative_scales, conformal=True)
        return table[:, self._get_row_indices(relative_scales)]

    def from_normal(self, normal: np.ndarray, relative_scales: np.ndarray) -> np.ndarray:
        """Map standard normal values to scaled errors at the same levels, by interpolation on a uniform grid."""
        from scipy.special import ndtr

        table = self._build_lookup_table(ndtr(_NORMAL_GRID), relative_scales, conformal=False).T.ravel()
        positions = (normal + np.float32(_NORMAL_GRID[-1])) * np.float32(1 / np.diff(_NORMAL_GRID[:2])[0])
        positions = positions.clip(0, len(_NORMAL_GRID) - 2)
        lower_indices = positions.astype(np.int32)
        table_indices = lower_indices + len(_NORMAL_GRID) * self._get_row_indices(relative_scales)
        return table[table_indices] + (positions - np.floor(positions)) * np.diff(table)[table_indices]

    def to_normal(self, scores: np.ndarray, relative_scales: np.ndarray) -> np.ndarray:
        """Map scaled errors to standard normal values at the same levels."""
        from scipy.special import ndtri

        normal, stratum_indices = np.empty_like(scores), np.digitize(relative_scales, self.edges)
        for index, lead in np.ndindex(len(self.tables), scores.shape[1]):
            is_in_stratum = stratum_indices[:, lead] == index
            normal[:, lead][is_in_stratum] = ndtri(
                self.tables[index].compute_levels(scores[:, lead][is_in_stratum], lead)
            )
        return normal

    def _build_lookup_table(self, levels: np.ndarray, relative_scales: np.ndarray, conformal: bool) -> np.ndarray:
        """Return the quantiles of each lead and stratum, with shape (level, row)."""
        rows = [
            table.compute_quantiles(levels, lead, conformal)
            for lead in range(relative_scales.shape[-2])
            for table in self.tables
        ]
        return np.array(rows, np.float32).T

    def _get_row_indices(self, relative_scales: np.ndarray) -> np.ndarray:
        leads = np.arange(relative_scales.shape[-2], dtype=np.int32)[:, None]
        return leads * len(self.tables) + np.digitize(relative_scales, self.edges).astype(np.int32)
