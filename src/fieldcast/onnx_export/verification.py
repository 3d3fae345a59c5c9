"""Verification, on synthetic inputs, that an exported graph reproduces its model's forecast."""

from dataclasses import dataclass, replace

import numpy as np

from fieldcast.core.capabilities import map_children
from fieldcast.core.errors import ExportError
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.core.time_axis import TimeAxis
from fieldcast.data.variables import Variable
from fieldcast.forecasters.neural.forecaster import NeuralForecaster
from fieldcast.forecasters.pipeline import Pipeline
from fieldcast.onnx_export.compatibility import DEPLOYMENT_HINT
from fieldcast.onnx_export.layout import TIME_INPUT, GraphLayout, TimeAxisModule

TOLERANCE = 1e-3
"""The largest accepted difference, in standard deviations of a target's anomalies."""

_RELATIVE_ROUNDING_ERROR = 8 * np.finfo(np.float32).eps
"""The allowance for float32 rounding, relative to the value."""

_MISSING_FRACTIONS = (0, 0.1, 0.6)
"""The fraction of missing values in each synthetic input."""


@dataclass(frozen=True, eq=False)
class VerificationInputs:
    """Synthetic graph inputs, and the equivalent record for the original model."""

    layout: GraphLayout
    record: Record  # one window per origin, with gaps between them
    origins: np.ndarray
    inputs: dict[str, np.ndarray]
    scale: np.ndarray  # (target, 1): the standard deviation of each target channel's anomalies

    @classmethod
    def from_forecaster(cls, layout: GraphLayout, pipeline: Pipeline, last_time_index: int) -> "VerificationInputs":
        """Generate the climatology plus noise of typical amplitude at three origins.

        The origins are just after `last_time_index`, on a weekend, and much later.
        """
        schema, rng, length = layout.schema, np.random.default_rng(0), layout.context_length + layout.horizon
        weekend = _find_next_weekend(schema.time_axis, last_time_index + length + 2)
        origins = np.array([last_time_index + 1, weekend, weekend + last_time_index + length + 2])
        time_indices = origins[:, None] + np.arange(-layout.context_length, layout.horizon)
        roles = schema.channel_roles
        noise = rng.standard_normal((*time_indices.shape, len(roles.variables), schema.grid.size), np.float32)
        noise_record = Record(
            time_indices.ravel(), np.concatenate(noise), roles, schema.time_axis, schema.geometry, schema.static
        )
        transformed = pipeline.transform(noise_record)
        split_indices = np.cumsum([len(variable.channels) for variable in layout.variables])[:-1]
        inputs, channels = {TIME_INPUT: TimeAxisModule(schema.time_axis).to_init_times(origins)}, []
        for variable, part in zip(
            layout.variables,
            np.split(transformed.transforms.invert(time_indices, noise), split_indices, 2),
            strict=True,
        ):
            values, step_count = variable.decode(part).astype(np.float32), layout.count_steps(variable)
            values[rng.random(values.shape) < np.reshape(_MISSING_FRACTIONS, (-1, 1, 1, 1))] = np.nan
            inputs[variable.name] = values[:, :step_count].reshape(
                len(origins), step_count, *layout.get_frame_sizes(variable).values()
            )
            channels.append(_encode_channels(variable, values))  # includes the future, which the model must not use
        record = replace(noise_record, values=np.concatenate(np.concatenate(channels, 2)))
        return cls(layout, record, origins, inputs, transformed.scale[: record.n_targets])

    def verify_outputs(self, forecaster: Forecaster, outputs: list[np.ndarray]) -> float:
        """Return the largest difference between `outputs` and the forecast of `forecaster`.

        The difference is in standard deviations of the anomalies. Raises `ExportError` if it exceeds `TOLERANCE` after
        allowing for float32 rounding.
        """
        targets = self.layout.schema.targets
        expected = np.concatenate([forecaster.predict(self.record, origin) for origin in self.origins[:, None]])
        expected_by_target = np.split(expected, np.cumsum([len(target.channels) for target in targets])[:-1], 2)
        actual = np.concatenate(list(map(_to_comparable_channels, targets, outputs, expected_by_target)), 2)
        excess = (np.abs(actual - expected) - _RELATIVE_ROUNDING_ERROR * np.abs(expected)) / self.scale
        max_excess = float(np.where(np.isnan(actual) & np.isnan(expected), 0, excess).max())
        if not max_excess <= TOLERANCE:
            detail = (
                "missing values differ"
                if np.isnan(max_excess)
                else f"by {max_excess:.2%} of the anomalies' standard deviation"
            )
            raise ExportError(
                f"Under onnxruntime the graph's forecast differs from the model's ({detail}), so it was not written.\n"
                f"Fit another network, {DEPLOYMENT_HINT}"
            )
        return float(np.nanmax(np.abs(actual - expected) / self.scale))


def to_float32(pipeline: Pipeline) -> Pipeline:
    """Return a copy of `pipeline` whose networks run on the CPU in float32, like the graph.

    Large networks otherwise predict in bfloat16.
    """
    return map_children(pipeline, _convert_networks)


def _convert_networks(forecaster: Forecaster) -> Forecaster:
    if isinstance(forecaster, NeuralForecaster):
        training_config = forecaster.training_config.model_copy(update={"precision": "float32"})
        return replace(forecaster, training_config=training_config, device="cpu", _module=None)
    return map_children(forecaster, _convert_networks)


def _find_next_weekend(time_axis: TimeAxis, time_index: int) -> int:
    """Return a time index on the next weekend, or `time_index` itself if steps are a day or longer."""
    if time_axis.periods.get("day", 0) <= 1:
        return time_index
    days = time_index + np.ceil(np.arange(7) * time_axis.periods["day"]).astype(int)
    return int(days[time_axis.is_weekend(days).argmax()])


def _encode_channels(variable: Variable, values: np.ndarray) -> np.ndarray:
    """Return the sine and cosine of `values` if `variable` is circular, and otherwise `values`."""
    return (
        np.concatenate([np.sin(np.radians(values)), np.cos(np.radians(values))], 2) if variable.is_circular else values
    )


def _to_comparable_channels(variable: Variable, output: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Convert a graph `output` to channels for comparison with `expected`.

    A direction is scaled to the length of the expected vector, because the angle of a short vector is ill-conditioned.
    """
    channels = _encode_channels(variable, output.reshape(*output.shape[:2], variable.layers.size, -1))
    return channels * np.tile(np.hypot(*np.split(expected, 2, 2)), (2, 1)) if variable.is_circular else channels
