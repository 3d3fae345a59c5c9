"""Torch implementations of each stage's `predict` for one origin, using the stage's fitted arrays and networks.

A stage takes `values` of shape (step, variable, location), covering the context and then the horizon, and their
`time_indices`. Only known inputs have values over the horizon. It returns shape (lead, target, location).
"""

from dataclasses import dataclass
from math import pi

import numpy as np
import torch
from torch import Tensor, nn

from fieldcast.core.capabilities import BaselinePredictions
from fieldcast.core.errors import ExportError
from fieldcast.core.forecaster import Forecaster, Stage
from fieldcast.core.record import Record
from fieldcast.core.transform import Transform
from fieldcast.data.harmonics import HarmonicRegression
from fieldcast.forecasters.composite import ResidualCorrector
from fieldcast.forecasters.linear.features import NEIGHBOR_LAGS
from fieldcast.forecasters.linear.ridge import LinearForecaster
from fieldcast.forecasters.neural.ensemble import DeepEnsemble
from fieldcast.forecasters.neural.forecaster import NeuralForecaster
from fieldcast.forecasters.pipeline import Pipeline, get_networks
from fieldcast.forecasters.transforms import ConstraintTransform, Deseasonalizer, StandardScaler
from fieldcast.nn.network import Batch
from fieldcast.onnx_export.compatibility import DEPLOYMENT_HINT
from fieldcast.onnx_export.layout import TimeAxisModule, to_float64_tensor, to_radians

_STEP_AXIS = -3
"""The time axis, counted from the end so that leading axes are allowed."""


@dataclass(frozen=True)
class BaselineTensors:
    """The baseline's forecast and its past one-step residuals, which are inputs of the correcting network."""

    forecast: Tensor  # (lead, target, location)
    residuals: Tensor  # (step, target, location), over the network's history


def build_stage(
    forecaster: Forecaster, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None = None
) -> nn.Module:
    """Build the torch module equivalent to `forecaster`.

    `forecaster` must be able to predict from `record` at `origins`: a loaded network infers its shapes from them.
    """
    match forecaster:
        case Pipeline():
            transformed, steps = forecaster.trace_transforms(record)
            stage = build_stage(forecaster.forecaster, transformed, origins)
            for transform, transform_input in reversed(steps):
                stage = build_transform_stage(transform, transform_input, stage)
            return stage
        case ResidualCorrector(baseline=LinearForecaster() as linear) if forecaster.correction_weights.any():
            return _ResidualStage(forecaster, linear, record, origins)
        case ResidualCorrector():
            return build_stage(forecaster.baseline, record, origins)
        case LinearForecaster():
            return _LinearStage(forecaster, record)
        case DeepEnsemble():
            return _EnsembleMeanStage(
                [build_stage(network, record, origins, baseline) for network in forecaster.networks]
            )
        case NeuralForecaster():
            return _NetworkStage(forecaster, record, origins, baseline)
    raise _make_unsupported_stage_error(forecaster)


def build_transform_stage(transform: Transform, record: Record, inner: nn.Module) -> nn.Module:
    """Build the torch module that applies `transform`, then `inner`, then the inverse of `transform`."""
    match transform:
        case ConstraintTransform():
            return _ConstraintStage(transform, record, inner)
        case Deseasonalizer():
            return _DeseasonalizerStage(transform, record, inner)
        case StandardScaler():
            return _ScalerStage(transform, inner)
    raise _make_unsupported_stage_error(transform)


def _make_unsupported_stage_error(stage: Stage) -> ExportError:
    return ExportError(
        f"The stage {stage.stage_label} has no ONNX implementation.\nFit another model, {DEPLOYMENT_HINT}"
    )


class _ConstraintStage(nn.Module):
    """Mask unobserved locations and clip the inner forecast to the physical bounds."""

    def __init__(self, constraint: ConstraintTransform, record: Record, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        float32_limits = np.finfo(np.float32).max * np.array([-1, 1], np.float32)[:, None, None]
        self.low, self.high = map(torch.tensor, constraint.clip_to_bounds(float32_limits.repeat(record.n_targets, 1)))
        self.observed = torch.tensor(constraint.observed)

    def forward(self, values: Tensor, time_indices: Tensor) -> Tensor:
        forecast = self.inner(torch.where(self.observed, values, torch.nan), time_indices).clamp(self.low, self.high)
        return torch.where(self.observed[: forecast.shape[1]], forecast, torch.nan)


class _DeseasonalizerStage(nn.Module):
    """Subtract the climatology from the inputs and add it to the inner forecast."""

    def __init__(self, deseasonalizer: Deseasonalizer, record: Record, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.harmonics, self.time_axis = deseasonalizer.cycles, TimeAxisModule(record.time_axis)

    def forward(self, values: Tensor, time_indices: Tensor) -> Tensor:
        climatology = torch.stack(
            [self._compute_climatology(regression, time_indices) for regression in self.harmonics], 1
        )
        forecast = self.inner(values - climatology, time_indices)
        return forecast + climatology[-len(forecast) :, : forecast.shape[1]]

    def _compute_climatology(self, regression: HarmonicRegression, time_indices: Tensor) -> Tensor:
        design = self.time_axis.build_design_matrix(regression.basis, time_indices)
        return design @ torch.tensor(regression.coefficients)


class _ScalerStage(nn.Module):
    """Standardize the inputs and restore the scale of the inner forecast."""

    def __init__(self, scaler: StandardScaler, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.mean, self.scale = torch.tensor(scaler.mean), torch.tensor(scaler.scale)

    def forward(self, values: Tensor, time_indices: Tensor) -> Tensor:
        forecast = self.inner((values - self.mean) / self.scale, time_indices)
        return forecast * self.scale[: forecast.shape[1]] + self.mean[: forecast.shape[1]]


class _LinearStage(nn.Module):
    """Apply the fitted weights of the `linear` model."""

    def __init__(self, linear: LinearForecaster, record: Record) -> None:
        super().__init__()
        self.history, self.horizon, self.weights = linear.history, linear.horizon, torch.tensor(linear.weights)
        self.target_count, self.known_count, mask = record.n_targets, len(record.roles.known), record.geometry.mask
        self.neighbor_indices = [
            torch.tensor(record.geometry.find_neighbors(distance)) for distance in linear.distances
        ]
        self.area_weights = torch.tensor(mask / mask.sum(), dtype=torch.float32) if linear.settings.neighbours else None

    def forward(self, values: Tensor, time_indices: Tensor) -> Tensor:
        return self.predict_at(values, np.array([len(values) - self.horizon]), self.horizon)[0]

    def predict_at(self, values: Tensor, rows: np.ndarray, lead_count: int) -> Tensor:
        """Return the first `lead_count` leads of the forecasts from `rows`, as (origin, lead, target, location)."""
        forecasts = self.weights[:lead_count].flatten(0, 1) @ self._build_features(values, rows)
        return forecasts.unflatten(1, (lead_count, self.target_count))

    def _build_features(self, values: Tensor, rows: np.ndarray) -> Tensor:
        """Build the same features as the `linear` model for the origins at `rows`."""
        past = fill_gaps(_take_rows(values, rows[:, None] + np.arange(-self.history, 0)))
        recent, groups = past[:, -NEIGHBOR_LAGS:, : self.target_count], [past]
        if self.known_count:
            groups.append(
                fill_gaps(_take_rows(values[:, -self.known_count :], rows[:, None] + np.arange(self.horizon)))
            )
        for cells in self.neighbor_indices:
            groups.append(recent.index_select(-1, cells.flatten()).unflatten(-1, cells.shape) - recent[..., None, :])
        if self.area_weights is not None:
            groups.append((recent * self.area_weights).sum(-1, keepdim=True) - recent)
        groups.append(torch.ones_like(recent[:, 0, :1]))
        return torch.cat([group.flatten(1, -2) for group in groups], 1)


class _ResidualStage(nn.Module):
    """Add a network's weighted correction to the linear baseline."""

    def __init__(
        self, hybrid: ResidualCorrector, linear: LinearForecaster, record: Record, origins: np.ndarray
    ) -> None:
        super().__init__()
        baseline = hybrid.build_baseline_predictions(record, origins, linear.predict(record, origins))
        self.baseline = _LinearStage(linear, record)
        self.corrector = build_stage(hybrid.corrector, record, origins, baseline)
        self.history = get_networks(hybrid)[0].encoding.history
        self.correction_weights = torch.tensor(hybrid.correction_weights)[:, :, None]

    def forward(self, values: Tensor, time_indices: Tensor) -> Tensor:
        forecast = self.baseline(values, time_indices)
        rows = len(values) - len(forecast) + np.arange(-self.history, 0)
        residuals = _take_rows(values[:, : forecast.shape[1]], rows) - self.baseline.predict_at(values, rows, 1)[:, 0]
        return forecast + self.correction_weights * self.corrector(
            values, time_indices, BaselineTensors(forecast, residuals)
        )


class _EnsembleMeanStage(nn.Module):
    """Average the forecasts of several networks."""

    def __init__(self, stages: list[nn.Module]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)

    def forward(
        self, values: Tensor, time_indices: Tensor, baseline_predictions: BaselineTensors | None = None
    ) -> Tensor:
        return torch.stack([stage(values, time_indices, baseline_predictions) for stage in self.stages]).mean(0)


class _NetworkStage(nn.Module):
    """Encode the inputs, run the network and decode its point forecast."""

    def __init__(
        self, forecaster: NeuralForecaster, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None
    ) -> None:
        super().__init__()
        self.network = forecaster.get_module(record, origins, baseline)
        self.encoder, self.time_axis = forecaster.encoding, TimeAxisModule(record.time_axis)
        self.target_count, self.known_count = record.n_targets, len(record.roles.known)
        self.mask = torch.tensor(record.geometry.mask)

    def forward(
        self, values: Tensor, time_indices: Tensor, baseline_predictions: BaselineTensors | None = None
    ) -> Tensor:
        parts = (
            *self._encode_series(values, baseline_predictions),
            self._encode_static(time_indices[-self.encoder.horizon]),
        )
        history, known, static = (part.reshape(1, *part.shape[:-1], *self.network.shapes.grid) for part in parts)
        mean = self.network(Batch(history, known, static)).value[0, :, : self.target_count]
        return mean.flatten(-2) * torch.tensor(self.encoder.unit)

    def _encode_series(self, values: Tensor, baseline_predictions: BaselineTensors | None) -> tuple[Tensor, Tensor]:
        """Return the history and known-input channels, as `InputEncoder` builds them."""
        encoder, origin = self.encoder, len(values) - self.encoder.horizon
        history, known = [], []
        if not encoder.residuals_only:
            past = values[origin - encoder.history : origin]
            history.append(fill_gaps(past))
            history += [
                (past[:, channel : channel + 1].isnan() & self.mask).float()
                for channel in encoder.masked_variables.tolist()
            ]
            for lag in encoder.seasonal_lags:
                rows = origin + np.arange(encoder.horizon) % lag - lag
                known.append(_replace_nan_with_zero(_take_rows(values[:, : self.target_count], rows)))
            known += [fill_gaps(values[origin:, -self.known_count :])] if self.known_count else []
        if baseline_predictions is not None:
            history.append(
                _replace_nan_with_zero(baseline_predictions.residuals / torch.tensor(encoder.scale[0, :, None]))
            )
            known += [] if encoder.residuals_only else [baseline_predictions.forecast]
        return torch.cat(history, 1), torch.cat(known, 1) if known else torch.zeros(encoder.horizon, 0, len(self.mask))

    def _encode_static(self, origin: Tensor) -> Tensor:
        """Return the static channels, followed by the cycle phases at `origin`."""
        encoder, static = self.encoder, torch.tensor(self.encoder.static)
        if not len(encoder.cycles):
            return static
        turns = self.time_axis.compute_phase_fractions(origin[None])[0] + to_float64_tensor(
            np.divide(encoder.phase_offsets, 2 * pi)
        )
        phases = _take_rows(to_radians(turns), encoder.cycles)
        harmonics = torch.cat([phases.sin(), phases.cos()])[:, None].expand(-1, len(self.mask))
        return torch.cat([static, harmonics]) if len(static) else harmonics


def fill_gaps(windows: Tensor) -> Tensor:
    """Interpolate NaN linearly in time in `windows` of shape (..., step, variable, location).

    This matches the NumPy imputation that the models use.
    """
    missing, length = windows.isnan(), windows.shape[_STEP_AXIS]
    steps = torch.arange(length, dtype=torch.float32)[:, None, None]
    before = _compute_running_maximum(torch.where(missing, -1.0, steps))
    after = -_compute_running_maximum(torch.where(missing, -float(length), -steps).flip(_STEP_AXIS)).flip(_STEP_AXIS)
    before, after = torch.where(before < 0, after, before), torch.where(after == length, before, after)
    start, end = (
        _replace_nan_with_zero(windows).gather(_STEP_AXIS, indices.clamp(0, length - 1).long())
        for indices in (before, after)
    )
    return start + (end - start) * ((steps - before) / (after - before).clamp(min=1))


def _compute_running_maximum(values: Tensor) -> Tensor:
    """Return the cumulative maximum over steps by recursive doubling, as ONNX has no such operator."""
    steps = np.arange(values.shape[_STEP_AXIS])
    for doubling in range((len(steps) - 1).bit_length()):
        values = torch.maximum(values, values.index_select(_STEP_AXIS, torch.tensor((steps - 2**doubling).clip(min=0))))
    return values


def _take_rows(values: Tensor, rows: np.ndarray) -> Tensor:
    return values.index_select(0, torch.tensor(rows.ravel())).unflatten(0, rows.shape)


def _replace_nan_with_zero(values: Tensor) -> Tensor:
    return torch.where(values.isnan(), 0.0, values)
