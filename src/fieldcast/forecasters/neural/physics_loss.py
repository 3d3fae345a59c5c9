"""Additional loss terms in the data's units: the advection-diffusion residual and the user's `extra_loss`.

With `physics_weight=1`, a residual counts as much as a forecast error of the same size. Lengths are in meters on
geographic grids, and on dated grids whose x and y are in m or km. Otherwise they are in coordinate units or cells. Time
is in seconds if the lengths are in meters and the steps have dates, and otherwise in steps.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fieldcast.core.capabilities import BaselinePredictions
from fieldcast.core.errors import DataError, OptionError, format_list, make_unknown_name_error
from fieldcast.core.record import Record
from fieldcast.core.sampling import sample_stratified
from fieldcast.core.task import ForecastTask
from fieldcast.core.time_axis import SECOND
from fieldcast.data.statistics import Statistics
from fieldcast.forecasters.neural.config import PhysicsLossConfig
from fieldcast.forecasters.neural.encoding import InputEncoder
from fieldcast.forecasters.neural.transport import AdvectionDiffusionOperator
from fieldcast.io import units
from fieldcast.nn.network import Batch, Prediction
from fieldcast.nn.objectives import ForwardFunction, Objective, compute_masked_mean
from fieldcast.nn.ops.precision import disable_autocast

_METERS_PER_UNIT = {"m": 1.0, "km": 1000.0}
_METERS_PER_SECOND = {
    **dict.fromkeys(("", "ms-1"), 1.0),
    **dict.fromkeys(("kt", "kts", "knot", "knots"), 1852 / 3600),
    "kmh-1": 1 / 3.6,
    "cms-1": 0.01,
    **dict.fromkeys(("mph", "milesh-1", "mileh-1"), 0.44704),
}
_MIN_GRID_SIDE = 4
_CHECKED_WINDOW_COUNT = 16

type LossTerm = Callable[[UnscaledBatch], Tensor]


@dataclass(frozen=True)
class LossInputs:
    """The argument of `extra_loss`, keyed by variable name, such as `t2m` or `t[level=850]`.

    Stations form one column.
    """

    forecast: dict[str, Tensor]  # each target, (batch, lead, y, x), before bounds; never NaN, and it has gradients
    future: dict[str, Tensor]  # every variable as observed at those steps, with NaN for gaps
    past: dict[str, Tensor]  # likewise over the history: (batch, step, y, x)
    mask: dict[str, Tensor]  # (y, x): where each target was ever observed; its forecast is undefined elsewhere
    areas: Tensor  # (y, x), relative to the largest


@dataclass(frozen=True, eq=False)
class UnscaledBatch:
    """The windows of a batch in the data's units: transforms are inverted and baseline predictions added back.

    Tensors have shape (batch, step, variable, y, x).
    """

    record: Record
    encoding: InputEncoder
    baseline: BaselinePredictions | None
    origins: np.ndarray
    output: Tensor  # the network's output

    @cached_property
    def forecast(self) -> Tensor:
        record, time_indices = self.record, self.origins[:, None] + np.arange(self.encoding.horizon)
        if self.baseline is None:
            baseline = np.zeros((*time_indices.shape, record.n_targets, record.geometry.size), np.float32)
        else:
            baseline = self.baseline.forecasts[self.origins]
        offset = self.to_grid_tensor(record.transforms.invert(time_indices, baseline))
        return self.output[:, :, : record.n_targets].float() * self.unit + offset

    @cached_property
    def unit(self) -> Tensor:
        """The factor from network units to the data's units, with shape (target, 1, 1)."""
        scale = self.record.scale[: self.record.n_targets]
        return torch.as_tensor(scale * self.encoding.unit, dtype=torch.float32, device=self.output.device)[..., None]

    def read_observations(self, start: int, stop: int) -> Tensor:
        """Return every variable at the steps [`start`, `stop`) relative to the origins."""
        time_indices = self.origins[:, None] + np.arange(start, stop)
        return self.to_grid_tensor(self.record.transforms.invert(time_indices, self.record.read(time_indices)))

    def to_loss_inputs(self, mask: np.ndarray, areas: np.ndarray) -> LossInputs:
        roles, history = self.record.roles, self.encoding.history
        observed = self.read_observations(-history, self.encoding.horizon)
        return LossInputs(
            dict(zip(roles.targets, self.forecast.unbind(2), strict=True)),
            dict(zip(roles.variables, observed[:, history:].unbind(2), strict=True)),
            dict(zip(roles.variables, observed[:, :history].unbind(2), strict=True)),
            dict(zip(roles.targets, self.to_grid_tensor(mask).bool(), strict=True)),
            self.to_grid_tensor(areas),
        )

    def to_grid_tensor(self, values: np.ndarray) -> Tensor:
        tensor = torch.tensor(values, dtype=torch.float32, device=self.output.device)
        return tensor.unflatten(-1, self.output.shape[-2:])


class AdvectionLoss:
    """Mean squared advection-diffusion residual from the last observed step through the forecast, in network units.

    A velocity variable is read from the observations over the horizon. This is not leakage: like the targets, it
    enters only the loss.
    """

    def __init__(self, physics: PhysicsLossConfig, record: Record, mask: np.ndarray) -> None:
        geometry = record.geometry
        if not geometry.is_grid or min(geometry.shape) < _MIN_GRID_SIDE:
            description = " x ".join(map(str, geometry.shape)) + (" cells" if geometry.is_grid else " stations")
            raise DataError(
                f"Advection and diffusion need a grid of at least {_MIN_GRID_SIDE} cells a side, not {description}.\n"
                "Remove `velocity` and `diffusivity`, or implement the equation as `extra_loss`."
            )
        self.physics, self.record = physics, record
        meters = [
            1 if geometry.is_geographic else _METERS_PER_UNIT.get(units.normalize_units(unit_name), 0)
            for unit_name in record.units.coordinate_units
        ]
        self.has_physical_units = all(meters) and record.time_axis.calendar.name != "number"
        if not self.has_physical_units:
            logging.getLogger("fieldcast").warning(
                "The data lacks dates or coordinates in metres, so velocity and diffusivity are in %s and steps.",
                "metres" if geometry.is_geographic else "the grid's own units",
            )
        self.transport = AdvectionDiffusionOperator(geometry, meters if self.has_physical_units else (1, 1))
        self.speed_factors = {
            name: self._get_speed_factor(name) for name in physics.velocity or () if isinstance(name, str)
        }
        self.target_indices = self._select_targets()
        self.unobserved_mask = ~mask[self.target_indices]

    def __call__(self, unscaled: UnscaledBatch) -> Tensor:
        residual = self._compute_residual(unscaled)
        squares = (residual.nan_to_num() / unscaled.unit[self.target_indices]).square()
        return self.physics.physics_weight * compute_masked_mean(squares, residual.isnan())

    def validate_coverage(
        self, encoder: InputEncoder, baseline: BaselinePredictions | None, origins: np.ndarray
    ) -> None:
        """Raise `OptionError` if the residual is undefined in every cell, as with a velocity in the wrong units."""
        zero_output = torch.zeros(1, encoder.horizon, self.record.n_targets, *self.record.geometry.shape)
        windows = (
            UnscaledBatch(self.record, encoder, baseline, origin, zero_output)
            for origin in sample_stratified(origins, _CHECKED_WINDOW_COUNT)[:, None]
        )
        if all(self._compute_residual(window).isnan().all() for window in windows):
            raise OptionError(
                f"With velocity={self.physics.velocity}, no cell can be traced back a step within the observed grid.\n"
                f"Check that it is in {'m/s' if self.has_physical_units else 'grid units per step'}, or use a "
                f"shorter step."
            )

    def _compute_residual(self, unscaled: UnscaledBatch) -> Tensor:
        observed = unscaled.read_observations(-1, unscaled.encoding.horizon if self.speed_factors else 0)
        fields = torch.cat([observed[:, :1, self.target_indices], unscaled.forecast[:, :, self.target_indices]], 1)
        fields = fields.masked_fill(unscaled.to_grid_tensor(self.unobserved_mask).bool(), torch.nan)
        eastward, northward = (
            self._compute_speed(component, observed, unscaled) for component in self.physics.velocity or (0, 0)
        )
        velocity = torch.stack(torch.broadcast_tensors(northward, eastward), 2)
        return self.transport.compute_residual(
            fields, velocity, self._compute_durations(unscaled), self.physics.diffusivity
        )

    def _compute_speed(self, component: float | str, observed: Tensor, unscaled: UnscaledBatch) -> Tensor:
        """Return a velocity component at the midpoint of each time step."""
        if not isinstance(component, str):
            return observed.new_full((1, 1, *observed.shape[-2:]), component)
        if component in (static := self.record.roles.static):
            return (
                unscaled.to_grid_tensor(self.record.static[static.index(component)])[None, None]
                * self.speed_factors[component]
            )
        speeds = observed[:, :, self.record.roles.variables.index(component)] * self.speed_factors[component]
        return (speeds[:, :-1] + speeds[:, 1:]) / 2

    def _compute_durations(self, unscaled: UnscaledBatch) -> Tensor:
        """Return the duration of each step.

        Equal durations collapse to one value, so that all windows share trajectories.
        """
        if not self.has_physical_units:
            return unscaled.output.new_ones((1, 1), dtype=torch.float32)
        time_indices = unscaled.origins[:, None] + np.arange(-1, unscaled.encoding.horizon)
        seconds = np.diff(self.record.time_axis.to_instants(time_indices.ravel()).reshape(time_indices.shape)) / SECOND
        seconds = seconds if np.ptp(seconds) else seconds[:1, :1]
        return torch.tensor(seconds, dtype=torch.float32, device=unscaled.output.device)

    def _get_speed_factor(self, name: str) -> float:
        """Return the factor that converts the variable `name` to the equation's unit of speed."""
        if name not in (inputs := self.record.roles.variables + self.record.roles.static):
            raise OptionError(
                f"velocity names {name}, which is not among the inputs: {format_list(inputs)}.\n"
                "Add it to `covariates`, `known` or `static`, or name one of its levels."
            )
        unit_name = self.record.units.variables.get(name, "")
        factor = _METERS_PER_SECOND.get(units.normalize_units(unit_name))
        if self.has_physical_units and factor is None:
            raise DataError(f"{name} is in {unit_name}, which is no known unit of speed.\nConvert it to m/s.")
        if not self.has_physical_units and factor and unit_name:
            raise DataError(
                f"{name} is in {unit_name}, but the data lacks dates, or coordinates in degrees, m or km.\n"
                "Add those, with their `units` attribute."
            )
        return factor or 1

    def _select_targets(self) -> list[int]:
        """Return the indices of the advected target channels."""
        channels = self.record.roles.targets
        candidates = [name for name in channels if not name.startswith(("sin(", "cos("))]
        selected = [] if self.physics.advected else [name for name in candidates if name not in self.speed_factors]
        for name in self.physics.advected:
            if not (matches := [channel for channel in candidates if name in (channel, channel.partition("[")[0])]):
                raise make_unknown_name_error("target to advect", name, candidates)
            selected += matches
        if not selected:
            raise OptionError(
                f"None of {format_list(channels)} is advected by default: each is the velocity or a direction.\n"
                "Name the targets that follow the law in `advected`."
            )
        return sorted(set(map(channels.index, selected)))


def add_physics_terms(
    objective: Objective,
    physics: PhysicsLossConfig,
    record: Record,
    task: ForecastTask,
    encoder: InputEncoder,
    baseline: BaselinePredictions | None,
) -> Objective:
    """Return `objective` with the loss terms that `physics` enables."""
    has_physics_term = physics.has_equation and physics.physics_weight > 0
    if not (has_physics_term or physics.extra_loss):
        return objective
    mask = Statistics.from_record(record.get_untransformed()).counts[: record.n_targets] > 0
    terms: list[LossTerm] = []
    if has_physics_term:
        terms.append(advection := AdvectionLoss(physics, record, mask))
        advection.validate_coverage(encoder, baseline, task.find_training_origins(record))
    if physics.extra_loss:
        terms.append(_CustomLoss(physics.extra_loss, mask, record.geometry.areas))
    return RegularizedObjective(objective, terms, record, encoder, baseline)


@dataclass(frozen=True, eq=False)
class RegularizedObjective(Objective):
    """An objective plus loss terms. They count in validation too, or early stopping would undo their effect."""

    inner: Objective
    terms: Sequence[LossTerm]
    record: Record
    encoding: InputEncoder
    baseline: BaselinePredictions | None

    def count_output_channels(self, target_count: int) -> int:
        return self.inner.count_output_channels(target_count)

    def compute_loss(self, network: ForwardFunction, batch: Batch, target: Tensor) -> Tensor:
        return self._add_terms(self.inner.compute_loss, network, batch, target)

    def compute_validation_loss(self, network: ForwardFunction, batch: Batch, target: Tensor) -> Tensor:
        return self._add_terms(self.inner.compute_validation_loss, network, batch, target)

    def predict(self, network: ForwardFunction, batch: Batch) -> Tensor:
        return self.inner.predict(network, batch)

    def _add_terms(
        self,
        compute_base_loss: Callable[[ForwardFunction, Batch, Tensor], Tensor],
        network: ForwardFunction,
        batch: Batch,
        target: Tensor,
    ) -> Tensor:
        """Return the base loss plus the terms, which reuse the network output of the base loss."""
        outputs = []

        def capture_output(inputs: Batch) -> Prediction:
            prediction = network(inputs)
            outputs.append(prediction.value)
            return prediction

        loss = compute_base_loss(capture_output, batch, target)
        assert batch.origins is not None
        unscaled = UnscaledBatch(self.record, self.encoding, self.baseline, batch.origins, outputs[0])
        with disable_autocast(target):
            return sum((term(unscaled) for term in self.terms), loss)


@dataclass(frozen=True, eq=False)
class _CustomLoss:
    """Calls the user's `extra_loss` and validates its result."""

    function: Callable[..., object]
    mask: np.ndarray
    areas: np.ndarray

    def __call__(self, unscaled: UnscaledBatch) -> Tensor:
        term = self.function(unscaled.to_loss_inputs(self.mask, self.areas))
        if not isinstance(term, Tensor) or term.numel() != 1:
            description = f"a tensor of shape {tuple(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
            raise OptionError(f"extra_loss returned {description}, not a tensor of one value.\nEnd it with `.mean()`.")
        if unscaled.output.requires_grad and not term.requires_grad:
            raise OptionError(
                "extra_loss returned a value that has no gradient, so it could not change the training.\n"
                "Compute it from `fields.forecast`, with torch alone."
            )
        if not term.isfinite() and unscaled.output.isfinite().all():
            raise OptionError(
                f"extra_loss returned {term.item()} for a finite forecast.\n"
                "`fields.past` and `fields.future` are NaN in gaps: select the other values before any arithmetic."
            )
        return term.reshape(())
