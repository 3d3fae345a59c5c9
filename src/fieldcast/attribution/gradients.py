"""Integrated gradients of a forecast that is a baseline plus a weighted network correction.

The network's inputs are linear in the record and in the baseline's forecasts. Its gradients are therefore averaged
once, along the straight path from the reference to the data, and then backpropagated. With a linear baseline this
gives the exact integrated gradients. The contribution of any other baseline is estimated by occluding it alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fieldcast.attribution.inputs import AttributionInputs, OutputIndex
from fieldcast.attribution.occlusion import Attribution, Occluder
from fieldcast.core.capabilities import BaselinePredictions
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.data.imputation import fill_gaps
from fieldcast.forecasters.composite import ResidualCorrector, remove_networks
from fieldcast.forecasters.linear.features import NEIGHBOR_LAGS
from fieldcast.forecasters.linear.ridge import LinearForecaster
from fieldcast.forecasters.pipeline import Pipeline, get_networks

if TYPE_CHECKING:
    from fieldcast.forecasters.neural.encoding import InputEncoder

type BaselineGradients = dict[int, np.ndarray]
"""Per origin, the gradient with respect to the first leads of the baseline's forecast: (lead, target, location)."""


@dataclass(frozen=True, eq=False)
class InputGradients:
    """Gradients of the explained value with respect to a window's values: (step, channel, location).

    Each `add_*` method is the transpose of a linear NumPy operation that builds a forecaster's inputs, and must match
    that operation's layout.
    """

    window: AttributionInputs
    record: Record
    values: np.ndarray

    @classmethod
    def from_zeros(cls, window: AttributionInputs) -> "InputGradients":
        return cls(window, window.endpoints[0], np.zeros(window.values.shape))

    @property
    def effects(self) -> np.ndarray:
        """Gradient times deviation from the reference: (step, layer, location)."""
        return self.window.sum_by_layer(np.nan_to_num(self.values * (self.window.values - self.window.reference)))

    def add_gradients(self, time_indices: np.ndarray, gradients: np.ndarray, first_channel: int = 0) -> None:
        """Backpropagate through `Record.read`, for the channels starting at `first_channel`."""
        for row, gradient in zip(time_indices - self.window.time_indices[0], gradients, strict=True):
            if 0 <= row < len(self.values):
                self.values[row, first_channel : first_channel + len(gradient)] += gradient

    def add_filled(self, time_indices: np.ndarray, gradients: np.ndarray, first_channel: int = 0) -> None:
        """Backpropagate through gap filling, attributing each imputed value to the values it derives from."""
        missing = np.isnan(self.record.read(time_indices)[:, first_channel : first_channel + gradients.shape[1]])
        has_gaps = missing.any(axis=0) & ~missing.all(axis=0)
        if has_gaps.any():
            filled_gradients, gaps, gradients = gradients[:, has_gaps], missing[:, has_gaps], gradients.copy()
            for step, impulse in enumerate(np.eye(len(time_indices))):
                weights = fill_gaps(np.where(gaps, np.nan, impulse[:, None])[None, :, None])[0, :, 0]
                gradients[step, has_gaps] = (weights * filled_gradients).sum(axis=0)
        self.add_gradients(time_indices, gradients, first_channel)

    def add_series(self, origin: int, past: np.ndarray, known: np.ndarray) -> None:
        """Backpropagate to all variables before `origin` and the known inputs from it on, both gap-filled."""
        self.add_filled(origin + np.arange(-len(past), 0), past)
        if known.size:
            self.add_filled(origin + np.arange(len(known)), known, past.shape[1] - known.shape[1])

    def add_linear(self, linear: LinearForecaster, origin: int, gradients: np.ndarray) -> None:
        """Backpropagate through `LinearForecaster.predict` and its features.

        `gradients` covers the first leads of the forecast: (lead, target, location).
        """
        record, geometry = self.record, self.record.geometry
        features = np.tensordot(linear.weights[: len(gradients)], gradients, axes=([0, 1], [0, 1]))
        recent_shape = min(NEIGHBOR_LAGS, linear.history), record.n_targets
        neighbor_indices = [geometry.find_neighbors(distance) for distance in linear.distances]
        shapes = [(linear.history, record.frame_shape[0]), (linear.horizon, len(record.roles.known))]
        groups = np.split(
            features,
            np.cumsum([*map(np.prod, shapes), *(np.prod(recent_shape) * len(indices) for indices in neighbor_indices)]),
        )
        past, known = (group.reshape(*shape, geometry.size) for group, shape in zip(groups, shapes, strict=False))
        recent = past[-recent_shape[0] :, : recent_shape[1]]
        for neighbors, group in zip(neighbor_indices, groups[2:], strict=False):
            differences = group.reshape(*recent_shape, *neighbors.shape)
            np.add.at(recent.transpose(2, 0, 1), neighbors, differences.transpose(2, 3, 0, 1))
            recent -= differences.sum(axis=2)
        if linear.settings.neighbours:
            area = groups[-1][:-1].reshape(*recent_shape, -1)
            recent += area.sum(axis=-1, keepdims=True) * geometry.mask / geometry.mask.sum() - area
        self.add_series(origin, past, known)


def compute_integrated_gradients(
    pipeline: Pipeline, window: AttributionInputs, output_index: OutputIndex, horizon: int, occluder: Occluder
) -> Attribution:
    """Attribute the forecast value at `output_index` to the inputs in `window`, in the target's units.

    If a bound clips the change in the forecast, all effects are scaled down by the same factor.
    """
    pipeline = pipeline.flatten()
    attribution = _attribute_forecaster(
        pipeline.forecaster, window.apply_transform(pipeline.transform), output_index, horizon, occluder
    )
    scale = pipeline.transform(window.source).scale[output_index.channel, 0]
    factor = scale * _compute_unclipped_fraction(pipeline, window, output_index)
    return replace(attribution, effects=attribution.effects * factor)


def _compute_unclipped_fraction(pipeline: Pipeline, window: AttributionInputs, output_index: OutputIndex) -> float:
    """Return the fraction of the forecast's change from the reference that remains after clipping to the bounds."""
    constraints = pipeline.constraints
    transforms = tuple(transform for transform in pipeline.transforms if transform is not constraints)
    forecasts = window.apply_transform(constraints.transform).predict_endpoints(
        replace(pipeline, transforms=transforms)
    )
    index = slice(None), output_index.lead, output_index.channel, output_index.location
    change = float(np.subtract(*forecasts[index]))
    clipped_change = float(np.subtract(*constraints.clip_to_bounds(forecasts)[index]))
    return clipped_change / change if change else 1


def _attribute_forecaster(
    forecaster: Forecaster, window: AttributionInputs, output_index: OutputIndex, horizon: int, occluder: Occluder
) -> Attribution:
    """Attribute an output of `forecaster`, which has no transforms, to `window`, which is in its input space."""
    gradients, origins = InputGradients.from_zeros(window), np.array([window.origin])
    output_gradient = np.zeros((horizon, window.source.n_targets, window.source.geometry.size))
    output_gradient[output_index.lead, output_index.channel, output_index.location] = 1
    baseline_gradients, baseline = {window.origin: output_gradient}, remove_networks(forecaster)
    if baseline is None:
        _add_network_gradients(forecaster, [None, None], 1, output_index, gradients, baseline_gradients)
    elif isinstance(forecaster, ResidualCorrector) and (
        correction_weight := float(forecaster.correction_weights[output_index.lead, output_index.channel])
    ):
        baselines = [
            forecaster.build_baseline_predictions(endpoint, origins, forecaster.baseline.predict(endpoint, origins))
            for endpoint in window.endpoints
        ]
        _add_network_gradients(
            forecaster.corrector, baselines, correction_weight, output_index, gradients, baseline_gradients
        )
    if isinstance(baseline, LinearForecaster):
        for origin, baseline_gradient in baseline_gradients.items():
            gradients.add_linear(baseline, origin, baseline_gradient)
    effects = gradients.effects
    if baseline is None or isinstance(baseline, LinearForecaster):
        return Attribution(effects, np.ones(effects.shape, np.int32))
    occlusion = _occlude_baseline(baseline, baseline_gradients, window, output_index, occluder)
    return Attribution(effects + occlusion.effects, occlusion.blocks)


def _add_network_gradients(
    forecaster: Forecaster,
    baselines: Sequence[BaselinePredictions | None],
    correction_weight: float,
    output_index: OutputIndex,
    gradients: InputGradients,
    baseline_gradients: BaselineGradients,
) -> None:
    """Accumulate the gradients of `forecaster`: one network, or an ensemble that averages its children.

    `baselines` has the baseline predictions, if any, for the window's values and for its reference.
    """
    from fieldcast.forecasters.neural.sensitivity import compute_path_gradients

    networks = get_networks(forecaster)
    for network in networks:
        input_gradients = compute_path_gradients(
            network,
            gradients.window.endpoints,
            baselines,
            gradients.window.origin,
            output_index.lead,
            output_index.channel,
            output_index.location,
        )
        history, known = (gradient * correction_weight / len(networks) for gradient in input_gradients)
        _backpropagate_encoder(network.encoding, baselines[0], history, known, gradients, baseline_gradients)


def _backpropagate_encoder(
    encoder: "InputEncoder",
    baseline: BaselinePredictions | None,
    history: np.ndarray,
    known: np.ndarray,
    gradients: InputGradients,
    baseline_gradients: BaselineGradients,
) -> None:
    """Backpropagate `history` and `known` by applying the transpose of the encoder's input mapping."""
    record, origin, target_count = gradients.record, gradients.window.origin, gradients.record.n_targets
    if baseline is not None:
        time_indices = origin + np.arange(-encoder.history, 0)
        errors = (
            history[:, -target_count:] / encoder.scale[0, :, None] * ~np.isnan(baseline.residuals.read(time_indices))
        )
        gradients.add_gradients(time_indices, errors)
        for time_index, error in zip(time_indices.tolist(), errors, strict=True):
            if error.any():
                baseline_gradients[time_index] = baseline_gradients.get(time_index, 0) - error[None]
        if encoder.residuals_only:
            return
        baseline_gradients[origin] = baseline_gradients[origin] + known[:, -target_count:]
    for lag in encoder.seasonal_lags:
        gradients.add_gradients(origin + np.arange(encoder.horizon) % lag - lag, known[:, :target_count])
        known = known[:, target_count:]
    gradients.add_series(origin, history[:, : record.frame_shape[0]], known[:, : len(record.roles.known)])


def _occlude_baseline(
    baseline: Forecaster,
    baseline_gradients: BaselineGradients,
    window: AttributionInputs,
    output_index: OutputIndex,
    occluder: Occluder,
) -> Attribution:
    """Attribute the gradient-weighted forecasts of a nonlinear `baseline` by occlusion."""
    offsets = np.array(list(baseline_gradients)) - window.origin

    def compute_weighted_sum(record: Record, origin: int) -> float:
        forecasts = np.nan_to_num(baseline.predict(record, origin + offsets))
        return sum(
            float(np.vdot(gradient, forecast[: len(gradient)]))
            for gradient, forecast in zip(baseline_gradients.values(), forecasts, strict=True)
        )

    return occluder(
        lambda record, origins: np.array([compute_weighted_sum(record, copy_origin) for copy_origin in origins]),
        window,
        output_index.location,
    )
