"""The transforms of a pipeline: physical constraints, deseasonalization and standardization."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fieldcast.core.affine import AffineChain, AffineTransform
from fieldcast.core.context import FitContext
from fieldcast.core.errors import OptionError
from fieldcast.core.prediction import RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.core.transform import Transform
from fieldcast.data.constraints import check_bounds, compute_last_totals, infer_bounds, project_to_totals
from fieldcast.data.harmonics import HarmonicRegression, describe_harmonics, fit_harmonics, predict_climatology
from fieldcast.data.schema import Schema
from fieldcast.data.statistics import Statistics
from fieldcast.data.subsampling import sample_chunks
from fieldcast.forecasters.constraint_config import ConstraintConfig

_SCALE_SAMPLE_SIZE = 32, 512
"""Minimum numbers of chunks and steps sampled to estimate the scale of an out-of-core record."""


@dataclass(eq=False)
class ConstraintTransform(Transform):
    """Enforces each target's physical bounds and conserved total, and sets never-observed cells to NaN."""

    stage_label = "bounded"

    attrs: dict[str, dict[str, Any]] = field(default_factory=dict)
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    observed: np.ndarray = field(default_factory=lambda: np.empty((0, 0), bool))  # (variable, location)
    custom_bounds: dict[str, tuple[float, float]] = field(default_factory=dict)  # bounds that replace the inferred ones
    conserved: tuple[str, ...] = ()
    mean_field: np.ndarray | None = None  # (target, location): each cell's mean, if a total is conserved
    lookback_steps: int = 0  # steps searched for the last observed total

    @classmethod
    def from_constraints(cls, schema: Schema, constraints: ConstraintConfig) -> "ConstraintTransform":
        """Return the unfitted transform with the bounds and conserved totals of `constraints`."""
        custom_bounds, conserved = constraints.resolve_bounds(schema), constraints.resolve_conserved_channels(schema)
        return cls(schema.channel_attrs, custom_bounds=custom_bounds, conserved=conserved)

    def fit_transform(self, record: Record, task: ForecastTask, context: FitContext) -> Record:
        """Validate the user's constraints and fit. `record` is returned as is, since it has no cell to mask."""
        statistics = Statistics.from_record(record, context.executor)
        for index, name in enumerate(record.roles.targets):
            if name in self.custom_bounds:
                check_bounds(name, self.custom_bounds[name], statistics.low[index], statistics.high[index])
            if name in self.conserved and np.count_nonzero(statistics.counts[index]) == 1:
                raise OptionError(
                    f"{name} has one location, so conserving its total would only repeat its last value.\n"
                    "Remove `conserve`."
                )
        self.fit(record, task, context)
        return record

    def refit_transform(
        self, record: Record, task: ForecastTask, context: FitContext, *, has_fixed_weights: bool
    ) -> Record:
        self.fit(record, task, context)
        return record

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        """Determine the observed cells, the bounds and the mean field from all steps of `record`."""
        statistics = Statistics.from_record(record, context.executor)
        self.observed = statistics.counts > 0
        zero_fractions = statistics.zero_counts / statistics.counts.sum(axis=1)
        self.bounds = {
            name: infer_bounds(
                name, self.attrs[name], statistics.low[index], statistics.high[index], zero_fractions[index]
            )
            for index, name in enumerate(record.roles.targets)
        } | self.custom_bounds
        if self.conserved:
            self.mean_field, self.lookback_steps = statistics.location_means[: record.n_targets], task.history

    def inverse_transform(self, forecast: np.ndarray, record: Record, origins: np.ndarray) -> np.ndarray:
        """Apply the constraints to `forecast`, which may have a leading member axis."""
        for target, name in enumerate(self.bounds):
            if name in self.conserved:
                self._conserve_total(forecast[..., target, :], record, origins, target)
        forecast = self.clip_to_bounds(forecast)
        forecast[..., ~self.observed[: record.n_targets]] = np.nan
        return forecast

    def _conserve_total(self, fields: np.ndarray, record: Record, origins: np.ndarray, target: int) -> None:
        """Project `fields` (..., origin, lead, location) in place onto the last observed total."""
        assert self.mean_field is not None
        areas = record.geometry.areas
        cells, bounds = self.observed[target], self.bounds[record.roles.targets[target]]
        for batch in record.iter_batches(np.arange(len(origins)), 4 * fields[..., :1, :, 0].size or 1):
            totals = compute_last_totals(
                record, origins[batch], target, areas * cells, self.mean_field[target], self.lookback_steps
            )
            batch_fields = fields[..., batch[0] : batch[-1] + 1, :, :]
            batch_fields[..., cells] = project_to_totals(
                batch_fields[..., cells], areas[cells], totals[:, None], *bounds
            )

    def transform(self, record: Record) -> Record:
        """Mask the cells that were never observed in training, for which no mean or scale exists."""
        return record if self.observed.all() else record.map(lambda _, values: np.where(self.observed, values, np.nan))

    def clip_to_bounds(self, values: np.ndarray) -> np.ndarray:
        """Clip `values` (..., target, location) in place. A bound is rounded inward to their dtype."""
        exact = np.array(list(self.bounds.values())).T[:, :, None]
        low, high = exact.astype(values.dtype)
        low = np.where(low < exact[0], np.nextafter(low, high), low)
        high = np.where(high > exact[1], np.nextafter(high, low), high)
        return values.clip(low, high, out=values)

    @property
    def context_length(self) -> int:
        return self.lookback_steps

    @property
    def min_history(self) -> int:
        return 1 if self.conserved else 0

    def describe(self) -> str:
        limits = [
            f"{name} from {low:g} to {high:g}"
            for name, (low, high) in self.bounds.items()
            if np.isfinite([low, high]).any()
        ]
        totals = [f"{name} keeps its total" for name in self.conserved]
        cells = self.observed[: len(self.bounds)].any(axis=0)
        return "; ".join([f"{cells.sum()} of {cells.size} locations observed", *limits, *totals])


@dataclass(eq=False)
class Deseasonalizer(Transform):
    """Subtracts the climatology, so that the forecaster predicts anomalies.

    A refit selects the harmonic terms again, even for a network with fixed weights. A network receives a cycle's phase
    only if the record has three repeats of it, and a term that was rejected on that much data is too weak for double
    counting to matter.
    """

    stage_label = "deseasoned"
    has_costly_refit = True

    cycles: tuple[HarmonicRegression, ...] = ()

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        self.cycles = fit_harmonics(task.select_training_steps(record), record.frame_shape[0], context.executor)

    def inverse_transform(self, forecast: np.ndarray, record: Record, origins: np.ndarray) -> np.ndarray:
        time_indices = origins[:, None] + np.arange(forecast.shape[1])
        forecast += predict_climatology(self.cycles[: record.n_targets], record.time_axis, time_indices)
        return forecast

    def transform(self, record: Record) -> Record:
        return record.apply_transform(
            AffineTransform(lambda time_indices: predict_climatology(self.cycles, record.time_axis, time_indices))
        )

    @property
    def n_parameters(self) -> int:
        return sum(regression.n_parameters for regression in self.cycles)

    def describe(self) -> str:
        return f"removes each location's {describe_harmonics(self.cycles)}"


@dataclass(eq=False)
class StandardScaler(Transform):
    """Scales each variable to mean 0 and variance 1.

    The statistics are per variable, not per location, so that a loss weights locations as the metrics do.
    """

    stage_label = "standardised"

    mean: np.ndarray = field(default_factory=lambda: np.empty((0, 1)))  # (variable, 1)
    scale: np.ndarray = field(default_factory=lambda: np.empty((0, 1)))

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        record = task.select_training_steps(record)
        statistics = Statistics.from_record(sample_chunks(record, *_SCALE_SAMPLE_SIZE), context.executor)
        if not statistics.std.all():  # a sample may miss all of a variable that is rarely observed, or rarely varies
            statistics = Statistics.from_record(record, context.executor)
        self.mean = statistics.mean[:, None].astype(np.float32)
        self.scale = statistics.scale[:, None].astype(np.float32)

    def fit_transform(self, record: Record, task: ForecastTask, context: FitContext) -> Record:
        """Fit, and return the scaled record with a cache, since the forecaster reads each step many times."""
        self.fit(record, task, context)
        return self.transform(record).with_cache(task.history + task.horizon)

    def refit_transform(
        self, record: Record, task: ForecastTask, context: FitContext, *, has_fixed_weights: bool
    ) -> Record:
        """Update the statistics, unless weights that were trained with the current ones are kept."""
        if not has_fixed_weights:
            self.fit(record, task, context)
        return self.transform(record).load()

    def inverse_transform(self, forecast: np.ndarray, record: Record, origins: np.ndarray) -> np.ndarray:
        forecast *= self.scale[: record.n_targets]
        forecast += self.mean[: record.n_targets]
        return forecast

    def inverse_transform_prediction(
        self, prediction: RawPrediction, record: Record, origins: np.ndarray
    ) -> RawPrediction:
        prediction = super().inverse_transform_prediction(prediction, record, origins)
        return prediction.scale_spread(self.scale[: record.n_targets])

    def transform(self, record: Record) -> Record:
        return record.apply_transform(AffineTransform(lambda _: self.mean, self.scale))

    def describe(self) -> str:
        return "scales each variable to unit variance"


@dataclass(eq=False)
class OriginalScale(Transform):
    """Undoes the preceding transforms, for a forecaster of original values in an ensemble that uses anomalies."""

    stage_label = "restored"

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        """Do nothing: the record carries the transforms to undo."""

    def transform(self, record: Record) -> Record:
        return replace(record.map(record.transforms.invert), transforms=AffineChain())

    def inverse_transform(self, forecast: np.ndarray, record: Record, origins: np.ndarray) -> np.ndarray:
        return record.transforms.apply(origins[:, None] + np.arange(forecast.shape[1]), forecast)

    def describe(self) -> str:
        return "restores the climatology and the scale"


def build_anomaly_transforms(climatology: bool, is_standardized: bool = True) -> tuple[Transform, ...]:
    """Return the unfitted deseasonalizer and scaler, each only if it is requested."""
    transforms: list[Transform] = []
    if climatology:
        transforms.append(Deseasonalizer())
    if is_standardized:
        transforms.append(StandardScaler())
    return tuple(transforms)
