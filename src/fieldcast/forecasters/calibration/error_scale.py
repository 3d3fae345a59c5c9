"""A model of the expected error magnitude at each lead and location, given `ErrorScaleFeatures`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fieldcast.forecasters.calibration.scale_features import ErrorGrowthCurve, ErrorScaleFeatures, compute_nanmean

_FOLD_COUNT = 5
_PRIOR_ERROR_COUNT = 2  # weight of the prior from a location's range, in errors of that location
_MIN_ERROR_COUNT = 8
_SAMPLE_SIZE = 2**16
_RIDGE = 2.0  # per independent forecast
_FLOORS = (0.01, 0.5)  # relative to a predictor's mean; using both lets the fit choose its sensitivity near zero
_MAX_OFFSET_SCALES = 6
_MAX_LOG_SCALE = np.log(1e5)

type Predictor = tuple[np.ndarray, float, float]
"""The values of a predictor of the error scale, its prior exponent, and its minimum exponent."""


@dataclass(frozen=True, eq=False)
class ErrorScaleModel:
    """A target's mean absolute error at each lead, times powers of a location factor and of other predictors.

    The exponents come from a regression, and are interpolated between those of the first and the last lead.
    """

    lead_errors: np.ndarray  # (lead,): mean absolute error
    growth_curve: ErrorGrowthCurve  # extends `lead_errors` to any lead
    max_error: float  # the largest error, or the largest range of a location's values
    location_factors: np.ndarray  # (lead, location), relative to `lead_errors`
    prior_factors: np.ndarray  # (location,): the part of `location_factors` that comes only from the prior
    is_undersampled: np.ndarray  # (location,): whether it has so few errors that its current volatility is used
    mean_volatility: np.ndarray  # (location,)
    mean_forecast: np.ndarray  # (location,): NaN unless the target is non-negative
    model_spread: np.ndarray  # (lead,): the forecaster's mean uncalibrated spread
    covered_cycles: tuple[bool, bool]  # whether the errors cover enough days, and years, to estimate a cycle
    exponents: np.ndarray  # (first and last lead, predictor)

    @classmethod
    def fit(
        cls,
        features: ErrorScaleFeatures,
        errors: np.ndarray,
        ranges: np.ndarray,
        fit_growth_curve: Callable[[np.ndarray], ErrorGrowthCurve],
        is_nonnegative: bool,
        covered_cycles: tuple[bool, bool],
    ) -> tuple["ErrorScaleModel", np.ndarray, np.ndarray]:
        """Return the fitted model, the scaled errors and their relative scales.

        The location factor of each scaled error is estimated on the other folds. `ranges` is the range of each
        location's values, used as a prior where it has few errors. `fit_growth_curve` extrapolates the mean errors at
        the fitted leads.
        """
        relative_errors = np.abs(errors)
        lead_errors = np.nan_to_num(compute_nanmean(relative_errors, (0, 2)).ravel())
        relative_errors /= np.where(lead_errors > 0, lead_errors, 1)[:, None]
        fold_slices = [
            slice(rows[0], rows[-1] + 1)
            for rows in np.array_split(np.arange(len(relative_errors)), _FOLD_COUNT)
            if len(rows)
        ]
        sums = np.array(
            [
                [np.nansum(relative_errors[rows], axis=0), (~np.isnan(relative_errors[rows])).sum(axis=0)]
                for rows in fold_slices
            ]
        )
        totals = sums.sum(axis=0)
        model = cls(
            lead_errors,
            fit_growth_curve(lead_errors),
            float(max(np.nanmax(np.abs(errors), initial=0), np.nanmax(ranges))),
            *_estimate_location_factors(totals, ranges),
            totals[1, 0] < _MIN_ERROR_COUNT,
            compute_nanmean(features.volatility, (0, 1)).ravel(),
            compute_nanmean(features.forecast if is_nonnegative else features.volatility * np.nan, (0, 1)).ravel(),
            compute_nanmean(features.lower_spread + features.upper_spread, (0, 2)).ravel() / 2,
            covered_cycles,
            np.empty((2, 0)),
        )
        fold_models = [
            replace(model, location_factors=_estimate_location_factors(totals - fold_sums, ranges)[0])
            for fold_sums in sums
        ]
        samples = [
            fold_model._sample_design(features.select_origins(rows), errors[rows])
            for fold_model, rows in zip(fold_models, fold_slices, strict=True)
        ]
        design, relative = (np.concatenate(arrays) for arrays in zip(*samples, strict=True))
        effective_count = len(errors) * min(errors.shape[2], 4)
        exponents = _fit_exponents(
            design, relative, model._get_exponent_limits(features), _RIDGE / effective_count, is_nonnegative
        )
        scores = np.empty_like(errors)
        for fold_model, rows in zip(fold_models, fold_slices, strict=True):
            scales = replace(fold_model, exponents=exponents).predict_scales(features.select_origins(rows))
            scale, relative_errors[rows] = np.where(errors[rows] < 0, *scales), model.compute_relative_scales(scales)
            scores[rows] = errors[rows] / np.where(scale > 0, scale, 1)
        return replace(model, exponents=exponents), scores, relative_errors

    def predict_scales(self, features: ErrorScaleFeatures) -> np.ndarray:
        """Return the error scales, with shape (below and above, origin, lead, location)."""
        exponents = (self._lead_weights @ self.exponents).astype(np.float32)
        total = np.zeros((1, *features.forecast.shape), np.float32)
        for (predictor, _, _), exponent in zip(self._iter_predictors(features), exponents.T, strict=True):
            if exponent.any() and predictor.any():
                total = total + exponent[:, None] * predictor
        scale = self.lead_errors[:, None] * np.exp(total.clip(-_MAX_LOG_SCALE, _MAX_LOG_SCALE))
        return np.broadcast_to(scale, (2, *features.forecast.shape))

    def to_offsets(self, scores: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Convert scaled errors to offsets, clipped to the larger of `max_error` and `_MAX_OFFSET_SCALES` scales."""
        max_offset = np.maximum(np.float32(self.max_error), _MAX_OFFSET_SCALES * scales)
        return (scores * np.where(scores < 0, *scales)).clip(-max_offset[0], max_offset[1])

    def compute_relative_scales(self, scales: np.ndarray) -> np.ndarray:
        """Return `scales` divided by the mean error at each lead, with shape (origin, lead, location)."""
        mean_errors = self.growth_curve(np.arange(scales.shape[2]))
        return (scales[0] + scales[1]) / (2 * np.where(mean_errors > 0, mean_errors, 1)[:, None])

    def extend_scales(self, scales: np.ndarray, lead_count: int, widening: float) -> np.ndarray:
        """Extend `scales` from `predict_scales` to `lead_count` leads.

        Low volatility does not persist, so the additional leads start from at least the mean scale.
        """
        max_lead_error = self.lead_errors.max()
        start = np.maximum(scales.max(axis=2, keepdims=True), widening * max_lead_error * self.location_factors[-1])
        added = np.sqrt(
            (self.growth_curve(np.arange(len(self.lead_errors), lead_count)) ** 2 - max_lead_error**2).clip(min=0)
        )
        later = np.hypot(start, widening * added[:, None] * self.growth_curve.location_factors)
        return np.concatenate([scales, later], axis=2, dtype=np.float32)

    def _iter_predictors(self, features: ErrorScaleFeatures) -> Iterator[Predictor]:
        """Yield each log predictor with its prior exponent and its minimum exponent."""
        leads, has_model_spread = np.arange(len(self.lead_errors))[:, None], bool(np.isfinite(self.model_spread).all())
        yield np.ones((1, 1, 1), np.float32), 0, -np.inf
        yield _compute_log_ratio(self.prior_factors, 1, 1e-5), not has_model_spread, 0
        yield _compute_log_ratio(self.location_factors, self.prior_factors, 1e-5), not has_model_spread, 0
        excess_volatility = _compute_log_ratio(
            features.volatility, compute_nanmean(self.mean_volatility) * self.location_factors[0], 1e-5
        ).clip(min=0)
        yield excess_volatility * self.is_undersampled, 1, 1
        for floor in _FLOORS:
            yield _compute_log_ratio(self.location_factors, self.prior_factors, floor), 0, 0
            yield _compute_log_ratio(features.recent_volatility, self.mean_volatility, floor), 0, 0
            if np.isfinite(self.mean_forecast).any():
                yield _compute_log_ratio(features.forecast, self.mean_forecast, floor), 0, 0
        yield _compute_log_ratio(features.volatility, self.mean_volatility, 0.1), 0, 0
        # Both area means cover the same locations: those whose volatility is observed.
        mean_area_volatility = compute_nanmean(self.mean_volatility + 0 * features.volatility, 2)
        yield _compute_log_ratio(compute_nanmean(features.volatility, 2), mean_area_volatility, 0.1), 0, 0
        yield _compute_log_ratio(features.change, self.lead_errors[:, None] * self.location_factors, 1), 0, 0
        staleness = np.zeros((1, 1, 1), np.float32)
        if features.observation_age.any():  # missing recent observations increase the effective lead time
            staleness = _compute_log_ratio(
                self.growth_curve(leads + features.observation_age), self.lead_errors[:, None], 0.01
            ).clip(min=0)
        if has_model_spread:
            log_spread = _compute_log_ratio(
                np.stack([features.lower_spread, features.upper_spread]), self.model_spread[:, None], 1e-5
            )
            if staleness.any():
                staleness = (
                    staleness - (log_spread - _compute_log_ratio(self.location_factors, 1, 1e-5)).clip(min=0)
                ).clip(min=0)
            yield log_spread, 1, 0
        yield staleness, 1, 0
        for phase, is_covered in zip((features.day_phase, features.year_phase), self.covered_cycles, strict=True):
            yield from (
                (wave(harmonic * phase), 0, -1) for harmonic in (1, 2) if is_covered for wave in (np.sin, np.cos)
            )

    @property
    def _lead_weights(self) -> np.ndarray:
        """The interpolation weights of the exponents, with shape (lead, first and last)."""
        last = np.log(np.arange(1, len(self.lead_errors) + 1)) / np.log(max(2, len(self.lead_errors)))
        return np.stack([1 - last, last], axis=1)

    def _get_exponent_limits(self, features: ErrorScaleFeatures) -> np.ndarray:
        """Return the prior and minimum exponents, with shape (2, predictor)."""
        return np.array([limits for _, *limits in self._iter_predictors(features.select_origins(slice(1)))], float).T

    def _sample_design(self, features: ErrorScaleFeatures, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a sampled design matrix, (case, first and last lead, predictor), and the relative absolute errors."""
        indices = np.random.default_rng(0).choice(
            errors.size, min(errors.size, _SAMPLE_SIZE // _FOLD_COUNT), replace=False
        )
        origin, lead, location = np.unravel_index(indices[~np.isnan(errors.flat[indices])], errors.shape)
        errors, shape = errors[origin, lead, location], (2, *errors.shape)
        index = (errors >= 0).astype(int), origin, lead, location
        predictors = np.stack(
            [np.broadcast_to(predictor, shape)[index] for predictor, _, _ in self._iter_predictors(features)], axis=1
        )
        mean_errors = np.where(self.lead_errors > 0, self.lead_errors, 1)
        return self._lead_weights[lead, :, None] * predictors[:, None], np.abs(errors) / mean_errors[lead]


def _estimate_location_factors(sums: np.ndarray, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the location factors and prior factors, pooled over nearby leads.

    `sums` holds the sums and counts of the relative errors, with shape (2, lead, location).
    """
    leads = np.log(np.arange(1, sums.shape[1] + 1))
    weights = np.exp(-2 * np.square(leads[:, None] - leads))
    totals, counts = weights / weights.sum(axis=1, keepdims=True) @ sums
    mean_range = (counts * np.nan_to_num(ranges)).sum() / max(counts.sum(), 1)
    prior = np.nan_to_num(ranges / mean_range, nan=1) if mean_range else 1
    pooled = totals.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True).clip(min=1)
    relative = totals / np.where(pooled > 0, pooled, 1)
    location_factors = (relative + _PRIOR_ERROR_COUNT * prior) / (counts + _PRIOR_ERROR_COUNT)
    prior_factors = np.where(counts[0] > 0, 1, prior)
    return location_factors.astype(np.float32), prior_factors.astype(np.float32)


def _compute_log_ratio(values: np.ndarray, reference: np.ndarray | float, floor: float) -> np.ndarray:
    """Return the log of `values` / `reference`, softened by `floor`. It is zero where the ratio is 1 or unknown."""
    ratio = values / np.where(np.greater(reference, 0), reference, np.nan).astype(np.float32)
    ratio.clip(0, 1e3, out=ratio)
    ratio += floor
    ratio /= 1 + floor
    ratio[np.isnan(ratio)] = 1
    return np.log(ratio, out=ratio)


def _fit_exponents(
    design: np.ndarray, relative_errors: np.ndarray, limits: np.ndarray, penalty: float, is_nonnegative: bool
) -> np.ndarray:
    """Fit the exponents, bounded so that a larger predictor never gives a smaller scale, even for new extremes.

    The loss is the gamma deviance, which weights all cases equally. A non-negative target uses the Poisson deviance,
    because zero-valued cells would otherwise dominate.
    """
    from scipy.optimize import Bounds, minimize

    prior, lower_bounds = np.tile(limits, 2)
    if not relative_errors.any():
        return prior.reshape(2, -1)
    design, ridge = design.reshape(len(design), -1), penalty * np.isfinite(lower_bounds)

    def compute_deviance(exponents: np.ndarray) -> tuple[float, np.ndarray]:
        logs = (design @ exponents).clip(-50, 50)
        expected, prior_deviation = np.exp(logs), exponents - prior
        if is_nonnegative:
            losses, slopes = expected - relative_errors * logs, expected - relative_errors
        else:
            ratios = (relative_errors + 1e-4) / expected
            losses, slopes = logs + ratios, 1 - ratios
        gradient = slopes @ design / len(relative_errors) + ridge * prior_deviation
        return losses.mean() + ridge @ prior_deviation**2 / 2, gradient

    bounds = Bounds(lower_bounds, np.where(np.isfinite(lower_bounds), 1.2, np.inf))
    return minimize(compute_deviance, prior, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-6).x.reshape(2, -1)
