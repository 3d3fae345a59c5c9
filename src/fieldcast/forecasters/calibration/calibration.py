"""The fitted calibration, which converts a raw prediction into calibrated quantiles and ensemble members."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldcast.core.errors import DataError
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, subsample
from fieldcast.forecasters.calibration.conformal import StratifiedQuantiles, get_min_sample_size
from fieldcast.forecasters.calibration.error_scale import ErrorScaleModel
from fieldcast.forecasters.calibration.scale_features import ErrorScaleFeatures, compute_nanmean

_MAX_FORECAST_BINS = 24
_MIN_ZERO_FRACTION = 0.005

_COPULA_FIELD_LIMIT = SampleLimit(2**21, min_count=8, max_count=256)
_QUANTIZATION_SCALE = 32  # int8 steps per standard deviation

_MAX_INFLATION = 1.3
_NORMAL_90_INTERVAL_WIDTH = 4.12
"""The width of a normal distribution's 90% interval, in mean absolute errors."""


@dataclass(frozen=True, eq=False)
class ZeroProbabilityModel:
    """The probability that a non-negative target is exactly zero, which a continuous distribution cannot represent."""

    edges: np.ndarray  # edges of the forecast bins
    probabilities: np.ndarray  # (lead, bin)
    min_positive_value: float

    @classmethod
    def fit(
        cls, forecast: np.ndarray, is_zero: np.ndarray, is_observed: np.ndarray, min_positive_value: float
    ) -> "ZeroProbabilityModel | None":
        """Fit on arrays of shape (origin, lead, location).

        Return None if the target is almost never, or always, zero.
        """
        zero_count = np.count_nonzero(is_zero & is_observed)
        if np.isinf(min_positive_value) or zero_count <= _MIN_ZERO_FRACTION * np.count_nonzero(is_observed):
            return None
        sample = np.random.default_rng(0).choice(forecast[is_observed], 2**16)
        bin_count = int(np.clip(np.count_nonzero(is_observed[:, 0]) // 50, 2, _MAX_FORECAST_BINS))
        edges = np.unique(np.quantile(sample[sample > sample.min()].tolist() or [0], np.arange(bin_count) / bin_count))
        probabilities = np.empty((forecast.shape[1], len(edges) + 1), np.float32)
        for lead, present in enumerate(is_observed.swapaxes(0, 1)):
            bin_indices = np.digitize(forecast[:, lead][present], edges)
            zeros, counts = (
                np.bincount(bin_indices, weights, len(edges) + 1) for weights in (is_zero[:, lead][present], None)
            )
            probabilities[lead] = (zeros + 0.5) / (counts + 1)
        return cls(edges.astype(np.float32), probabilities, min_positive_value)

    def predict_probability(self, forecast: np.ndarray) -> np.ndarray:
        """Return the zero probability for `forecast` (..., lead, location). Later leads use the last fitted lead."""
        leads = np.arange(forecast.shape[-2]).clip(max=len(self.probabilities) - 1)
        return self.probabilities[leads[:, None], np.digitize(forecast, self.edges)]

    def censor_offsets(self, offsets: np.ndarray, forecast: np.ndarray, is_zero: np.ndarray) -> np.ndarray:
        """Return offsets that give zero where `is_zero`, and at least `min_positive_value` elsewhere."""
        return np.where(is_zero, -forecast, np.maximum(offsets, self.min_positive_value - forecast))


@dataclass(frozen=True, eq=False)
class GaussianCopula:
    """A Gaussian copula over locations, leads and targets, from a bounded sample of normal-score error fields.

    Random linear combinations of the fields give any number of distinct members, whose marginal distribution at each
    cell matches the quantiles.
    """

    fields: np.ndarray  # (field, lead, target, location), int8

    @classmethod
    def fit(
        cls, scaled: Sequence[tuple[np.ndarray, np.ndarray]], quantile_models: Sequence[StratifiedQuantiles]
    ) -> "GaussianCopula":
        """Fit to each target's scaled errors and relative scales, both of shape (origin, lead, location)."""
        origins, leads, locations = scaled[0][0].shape
        selected = subsample(np.arange(origins), leads * len(scaled) * locations, _COPULA_FIELD_LIMIT)
        fields = np.stack(
            [
                quantile_model.to_normal(scores[selected], relative_scales[selected])
                for quantile_model, (scores, relative_scales) in zip(quantile_models, scaled, strict=True)
            ],
            axis=2,
        )
        fields = (_QUANTIZATION_SCALE * fields).clip(-127, 127).round()
        # A location without errors takes the spatial mean, or a random sign if that is zero or missing too.
        fields = np.where(np.nan_to_num(fields).any(axis=0), fields, compute_nanmean(fields, 3).round())
        fields = np.nan_to_num(fields)
        random_signs = np.random.default_rng(0).choice(
            [-_QUANTIZATION_SCALE, _QUANTIZATION_SCALE], (len(selected), 1, 1, 1)
        )
        return cls(np.where(fields.any(axis=0), fields, random_signs).astype(np.int8))

    @cached_property
    def _normalized_fields(self) -> np.ndarray:
        fields = self.fields.astype(np.float32)
        return fields / np.sqrt(np.einsum("k...,k...->...", fields, fields))

    def draw(self, members: int, leads: int, rng: np.random.Generator) -> np.ndarray:
        """Draw standard normal values, (member, lead, target, location). Later leads continue as a random walk."""
        blocks: list[np.ndarray] = []
        fitted_horizon = self.fields.shape[1]
        for start in range(0, leads, fitted_horizon):
            block = np.tensordot(
                rng.standard_normal((members, len(self.fields)), np.float32), self._normalized_fields, 1
            )
            if blocks:
                block_leads = np.arange(1, fitted_horizon + 1, dtype=np.float32)[:, None, None]
                retained_variance = start / (start + block_leads)
                block = np.sqrt(retained_variance) * blocks[-1][:, -1:] + np.sqrt(1 - retained_variance) * block
            blocks.append(block)
        return np.concatenate(blocks, axis=1)[:, :leads]


@dataclass(frozen=True, eq=False)
class Calibration:
    """The error scale, error quantiles and zero probability of each target, and the copula that links them."""

    history: int
    forecast_count: int  # number of forecasts that it was fitted on
    scale_models: tuple[ErrorScaleModel, ...]  # one per target, as are `quantile_models` and `zero_models`
    quantile_models: tuple[StratifiedQuantiles, ...]
    copula: GaussianCopula
    variance_fractions: np.ndarray  # (lead, target): variance of the forecaster's draws divided by that of its errors
    zero_models: tuple[ZeroProbabilityModel | None, ...]

    def validate_request(self, request: PredictionRequest, targets: tuple[str, ...]) -> None:
        """Raise `DataError` if the effective sample size is too small for a requested quantile.

        Ensemble members require the 10% quantile.
        """
        required_counts = {f"quantile {level:g}": get_min_sample_size(level) for level in request.levels}
        required_counts |= {"members": get_min_sample_size(0.1)} if request.members else {}
        limiting_output = max(required_counts, key=required_counts.__getitem__)
        for name, quantile_model in zip(targets, self.quantile_models, strict=True):
            counts = quantile_model.effective_counts[: request.horizon or None]
            if (count := int(counts.min())) < required_counts[limiting_output]:
                min_level = np.ceil(1e4 / (count + 1)) / 1e4
                remedy = (
                    f"Request quantiles from {min_level:g} to {1 - min_level:g}, or fit"
                    if count >= get_min_sample_size(0.5)
                    else "Fit"
                )
                raise DataError(
                    f"There is too little calibration data for {limiting_output}: it requires an effective sample size "
                    f"of {required_counts[limiting_output]:,}, but {name} has {count:,} at lead "
                    f"{counts.argmin() + 1}.\n"
                    f"{remedy} on a longer record."
                )

    def apply(
        self,
        record: Record,
        origins: np.ndarray,
        raw_prediction: RawPrediction,
        forecast: np.ndarray,
        request: PredictionRequest,
    ) -> RawPrediction:
        """Return the requested quantile offsets and members around `forecast`.

        `forecast` is that of `raw_prediction`, truncated or rolled out to the requested leads. The offsets of
        `raw_prediction`, if any, are at `SPREAD_LEVELS`.
        """
        from scipy.special import ndtri

        features = ErrorScaleFeatures.from_prediction(record, origins, raw_prediction, self.history)
        lead_count = forecast.shape[1]
        levels, offsets = np.array(request.levels), np.empty((len(request.levels), *forecast.shape), np.float32)
        draws = np.empty((request.members, *forecast.shape), np.float32)
        for row, origin in enumerate(origins if request.members else ()):
            rng = np.random.default_rng([request.seed, int(origin) % 2**63])
            draws[:, row] = self.copula.draw(request.members, lead_count, rng)
        for target, (scale_model, quantile_model, zero_model) in enumerate(
            zip(self.scale_models, self.quantile_models, self.zero_models, strict=True)
        ):
            scales = self._predict_scales(target, features[target], lead_count)
            relative_scales, center = scale_model.compute_relative_scales(scales), forecast[:, :, target]
            offset = scale_model.to_offsets(quantile_model.compute_quantiles(levels, relative_scales), scales)
            member_offsets = scale_model.to_offsets(
                quantile_model.from_normal(draws[:, :, :, target], relative_scales), scales
            )
            member_offsets = self._mix_model_draws(target, member_offsets, raw_prediction.draws)
            if zero_model:
                zero_probability = zero_model.predict_probability(center)
                zero_threshold = scale_model.to_offsets(
                    quantile_model.from_normal(ndtri(zero_probability), relative_scales), scales
                )
                member_offsets = zero_model.censor_offsets(member_offsets, center, member_offsets <= zero_threshold)
                offset = zero_model.censor_offsets(offset, center, levels[:, None, None, None] <= zero_probability)
            offsets[:, :, :, target], draws[:, :, :, target] = offset, member_offsets
        return RawPrediction(forecast, offsets, draws)

    def _predict_scales(self, target: int, features: ErrorScaleFeatures, lead_count: int) -> np.ndarray:
        """Return the error scales, with shape (below and above, origin, lead, location).

        If the features almost determine the error magnitude, the scaled errors have no tails. The features are much
        less informative beyond the fitted horizon, so there the scales are widened to match a normal distribution.
        """
        scale_model, fitted_horizon = self.scale_models[target], len(self.variance_fractions)
        if lead_count <= fitted_horizon:
            return scale_model.predict_scales(features)[:, :, :lead_count]
        width = np.ptp(
            self.quantile_models[target].compute_quantiles(np.array([0.05, 0.95]), np.ones((fitted_horizon, 1)))[:, -1]
        )
        widening = max(1, _NORMAL_90_INTERVAL_WIDTH / width) if width and not self.zero_models[target] else 1
        return scale_model.extend_scales(scale_model.predict_scales(features), lead_count, widening)

    def _mix_model_draws(self, target: int, errors: np.ndarray, model_draws: np.ndarray | None) -> np.ndarray:
        """Mix in the forecaster's draws, slightly inflated; `errors` supplies the remaining variance."""
        lead_count = errors.shape[2]
        if model_draws is not None and lead_count <= len(self.variance_fractions):
            variance_fractions = self.variance_fractions[:lead_count, target, None]
            inflation = np.minimum(_MAX_INFLATION, 1 / np.sqrt(variance_fractions.clip(min=1e-6)))
            errors[: len(model_draws)] *= np.sqrt((1 - inflation**2 * variance_fractions).clip(min=0))
            errors[: len(model_draws)] += inflation * model_draws[:, :, :lead_count, target]
        return errors
