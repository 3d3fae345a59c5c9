"""The inputs, outputs and time axis of an exported graph."""

from dataclasses import dataclass
from math import pi, sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fieldcast.core.time_axis import CYCLES, DAY, SECOND, TimeAxis
from fieldcast.data.harmonics import HarmonicBasis
from fieldcast.data.schema import Schema
from fieldcast.data.variables import Variable

TIME_INPUT = "init_time"


def to_float64_tensor(values: object) -> Tensor:
    """Convert `values` to a float64 tensor. The exporter would round a Python number to float32."""
    return torch.tensor(np.asarray(values, float))


@dataclass(frozen=True)
class TimeAxisModule:
    """The arithmetic of `TimeAxis` as traceable torch operations.

    Times stay in float64 until they are converted to phases, because float32 cannot resolve minutes. A graph has no
    calendar, so if steps vary in length `init_time` is a count of steps.
    """

    time_axis: TimeAxis

    @property
    def convention(self) -> dict[str, str]:
        """The units and calendar of the `init_time` input."""
        time_axis = self.time_axis
        if time_axis.calendar.name == "number":
            return {"units": "those of the data's time axis"}
        units = "months since 1970-01" if time_axis.is_monthly else "seconds since 1970-01-01 00:00:00"
        if time_axis.anchor == "year":
            units = f"steps since 1970-01-01, {round(time_axis.periods['year'])} to a year"
        return {"units": units, "calendar": time_axis.calendar.cf_name}

    @property
    def _positions_per_unit(self) -> int:
        """The number of time axis positions in one unit of `init_time`."""
        return SECOND if self.time_axis.calendar.name != "number" and self.time_axis.anchor is None else 1

    def to_init_times(self, origins: np.ndarray) -> np.ndarray:
        """Return the `init_time` inputs that correspond to `origins`."""
        return np.asarray(
            self.time_axis.to_positions(self.time_axis.to_instants(origins - 1)) / self._positions_per_unit, float
        )

    def to_origin(self, init_time: Tensor) -> Tensor:
        """Return the time index of the first forecast step after `init_time`."""
        step = 1 if self.time_axis.anchor == "year" else self.time_axis.step
        position = init_time * to_float64_tensor(self._positions_per_unit)
        return ((position - to_float64_tensor(self.time_axis.epoch)) / to_float64_tensor(step)).round() + 1

    def compute_phase_fractions(self, time_indices: Tensor) -> Tensor:
        """Return the phase of each cycle as a fraction of its period, with shape (time, cycle)."""
        return _get_fractional_part(
            time_indices[:, None] / to_float64_tensor([self.time_axis.periods.get(cycle, np.inf) for cycle in CYCLES])
        )

    def build_design_matrix(self, basis: HarmonicBasis, time_indices: Tensor) -> Tensor:
        """Return the float32 design matrix of the `HarmonicBasis` `basis` at `time_indices`."""
        first, last = basis.span
        span_fraction = (time_indices - to_float64_tensor(first)) / to_float64_tensor(max(last - first, 1))
        trend = sqrt(12) * (span_fraction - 0.5).float().clamp(-1.5, 1.5)
        columns = torch.stack([torch.ones_like(trend), trend], 1)
        if not len(basis.frequencies):
            return columns
        angles = to_radians(self.compute_phase_fractions(time_indices) @ to_float64_tensor(basis.frequencies.T))
        harmonics = sqrt(2) * torch.stack([angles.sin(), angles.cos()], 2)
        if basis.is_weekend_only.any():
            weekend_harmonics = harmonics * (sqrt(7 / 2) * self._is_weekend(time_indices).float()[:, None, None])
            harmonics = torch.where(torch.tensor(basis.is_weekend_only)[:, None], weekend_harmonics, harmonics)
        return torch.cat([columns, harmonics.flatten(1)], 1)

    def _is_weekend(self, time_indices: Tensor) -> Tensor:
        """Return whether each step is on a weekend. Only sub-daily steps, which are evenly spaced, use this."""
        instants = to_float64_tensor(self.time_axis.epoch) + time_indices * to_float64_tensor(self.time_axis.step)
        days = (instants / to_float64_tensor(DAY)).floor() + 3  # 1 January 1970 was a Thursday
        return days - 7 * (days / 7).floor() >= 5


def to_radians(turns: Tensor) -> Tensor:
    """Convert `turns`, in periods, to float32 angles in [0, 2 pi)."""
    return 2 * pi * _get_fractional_part(turns).float()


def _get_fractional_part(values: Tensor) -> Tensor:
    return values - values.floor()


@dataclass(frozen=True)
class GraphLayout:
    """The graph's signature: one input per variable, one input for the time, and one output per target."""

    schema: Schema
    context_length: int
    horizon: int

    @property
    def variables(self) -> list[Variable]:
        return [self.schema.variables[name] for name in self.schema.roles.variables]

    @property
    def input_names(self) -> list[str]:
        return [*self.schema.roles.variables, TIME_INPUT]

    @property
    def output_names(self) -> list[str]:
        """The output names, suffixed with underscores if an input has the same name, such as `t2m_forecast`."""
        names = [f"{name}_forecast" for name in self.schema.roles.targets]
        while set(names) & set(self.input_names):
            names = [f"{name}_" for name in names]
        return names

    def count_steps(self, variable: Variable) -> int:
        """Return the number of input steps of `variable`, which includes the horizon for a known input."""
        is_known = variable.name in self.schema.roles.known
        return self.context_length + self.horizon if is_known else self.context_length

    def get_frame_sizes(self, variable: Variable) -> dict[str, int]:
        return variable.layers.sizes | self.schema.grid.sizes

    def to_metadata(self) -> dict[str, Any]:
        """Return the JSON metadata needed to feed the graph and label its outputs. Step 0 is `init_time`."""
        schema = self.schema
        inputs = {
            variable.name: self._describe_array(variable, 1 - self.context_length, self.count_steps(variable))
            for variable in self.variables
        }
        time = {"dims": ["batch"], "dtype": "float64", "meaning": "the time of the last observed step"}
        coords = sum((variable.layers for variable in self.variables), schema.grid).coords
        return {
            "step": schema.time_axis.step_label,
            "inputs": inputs | {TIME_INPUT: time | TimeAxisModule(schema.time_axis).convention},
            "outputs": {
                name: self._describe_array(variable, 1, self.horizon)
                for name, variable in zip(self.output_names, schema.targets, strict=True)
            },
            "coords": {
                name: {"dims": coord.dims, "values": _to_json_list(coord.values)} for name, coord in coords.items()
            },
        }

    def _describe_array(self, variable: Variable, first_step: int, step_count: int) -> dict[str, Any]:
        frame_sizes = self.get_frame_sizes(variable)
        return {
            "dims": ["batch", "time", *frame_sizes],
            "shape": [None, step_count, *frame_sizes.values()],
            "dtype": "float32",
            "units": variable.units,
            "steps": [first_step, first_step + step_count - 1],
        }


def _to_json_list(values: np.ndarray) -> Any:
    """Convert `values` to a JSON-compatible list, with None for non-finite numbers."""
    values = np.asarray(values)
    if values.dtype.kind not in "biuf":
        return values.astype(str).tolist()
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()


class ExportedPipeline(nn.Module):
    """A module that computes one forecast in the user's array layout, without the batch axis."""

    def __init__(self, layout: GraphLayout, stages: nn.Module) -> None:
        super().__init__()
        self.layout, self.stages = layout, stages

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        layout, (*fields, init_time) = self.layout, inputs
        values = torch.cat([self._encode_variable(*pair) for pair in zip(layout.variables, fields, strict=True)], 1)
        time_indices = TimeAxisModule(layout.schema.time_axis).to_origin(init_time) + to_float64_tensor(
            np.arange(-layout.context_length, layout.horizon)
        )
        targets = layout.schema.targets
        target_channels = self.stages(values, time_indices).split([len(target.channels) for target in targets], 1)
        return tuple(map(self._decode_variable, targets, target_channels))

    def _encode_variable(self, variable: Variable, field: Tensor) -> Tensor:
        """Convert `field` to channels as `Variable` does when reading, and pad future steps with NaN."""
        values = field.reshape(len(field), variable.layers.size, -1)
        values = torch.where(values.isinf(), torch.nan, values)
        if variable.is_circular:
            values = torch.cat([values.deg2rad().sin(), values.deg2rad().cos()], 1)
        future_steps = self.layout.context_length + self.layout.horizon - len(field)
        return nn.functional.pad(values, (0, 0, 0, 0, 0, future_steps), value=torch.nan)

    def _decode_variable(self, variable: Variable, channels: Tensor) -> Tensor:
        """Convert forecast `channels` back to the shape of `variable`, and to degrees if it is circular."""
        if variable.is_circular:
            sine, cosine = channels.chunk(2, 1)
            channels = torch.where(sine.isnan(), torch.nan, torch.atan2(sine, cosine).rad2deg() % 360)
        return channels.reshape(len(channels), *self.layout.get_frame_sizes(variable).values())
