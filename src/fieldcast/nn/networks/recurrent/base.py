"""The time loop shared by all recurrent networks: patching, feedback, scheduled sampling and auxiliary losses."""

from abc import abstractmethod
from collections import defaultdict
from math import e
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator, Field
from torch import Tensor
from torch.nn import functional

from fieldcast.core.config import Settings
from fieldcast.nn.layers.cells import cache_transformed_weights
from fieldcast.nn.layers.convolution import Head
from fieldcast.nn.network import Batch, Network, Prediction, Shapes
from fieldcast.nn.objectives import compute_masked_mse

type Probability = float | Tensor


def _validate_odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError("it should be odd")
    return size


KernelSize = Annotated[int, Field(ge=1, le=15), AfterValidator(_validate_odd)]


class RecurrentSettings(Settings):
    """Settings shared by all recurrent networks."""

    patch: int = Field(1, ge=1, le=16, description="The side of the patches of cells that become channels.")
    sampling: Literal["scheduled", "reverse"] | None = Field(
        None,
        description="Early in training, `scheduled` feeds true frames in place of forecast ones. `reverse` also feeds "
        "forecast frames in place of the history's.",
    )
    sampling_share: float = Field(0.4, gt=0, le=1, description="Fraction of the schedule over which sampling decays.")
    history_loss: bool = Field(False, description="Also train on one-step forecasts within the history.")
    difference_loss: float = Field(0, ge=0, description="Weight of the error in the changes from frame to frame.")


class AuxiliaryLosses:
    """Accumulates a sequence's weighted auxiliary loss terms. Each term is averaged over its calls to `add`."""

    def __init__(self, is_enabled: bool, teacher: Tensor | None = None) -> None:
        self._target_mask = None if teacher is None else (~teacher.isnan()).flatten(1, 2).any(1, keepdim=True).float()
        self.is_enabled = is_enabled  # False outside training, where the terms need not be computed
        self._terms: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, value: Tensor) -> None:
        self._terms[name].append(value.float())

    def compute_cell_weights(self, field: Tensor) -> Tensor:
        """Return the fraction of each cell or patch of `field` that has a target, as (batch, 1, y, x). Padding is 0."""
        if self._target_mask is None:
            return torch.ones_like(field[:, :1], dtype=torch.float32)
        return functional.avg_pool2d(self._target_mask, self._target_mask.shape[-1] // field.shape[-1])

    def compute_mean_square(self, errors: Tensor) -> Tensor:
        """Return the mean square of `errors`, (batch, channel, y, x), weighted by `compute_cell_weights`."""
        weights = self.compute_cell_weights(errors)
        return (errors.float().square().mean(1, keepdim=True) * weights).sum() / weights.sum().clamp(min=1e-6)

    def compute_means(self) -> dict[str, Tensor]:
        return {name: torch.stack(values).mean() for name, values in self._terms.items()}


class RecurrentNetwork[State](Network):
    """Base class of networks that read one patched, channels-last frame per step: (batch, `self.inputs`, y, x).

    A frame holds a step's variables, the static fields and, if the next step is a lead, that lead's known inputs. After
    the history, the previous forecast replaces the target channels, and the other channels keep their last values.
    """

    def __init__(self, shapes: Shapes, settings: RecurrentSettings, features: int) -> None:
        """Initialize the head. `features` is the number of channels that `decode` returns."""
        super().__init__()
        self.shapes, self.recurrent_settings, self.stride = shapes, settings, settings.patch
        self.uses_progress, self.needs_observed_mask = settings.sampling is not None, settings.history_loss
        self.inputs = shapes.frame * settings.patch**2
        self.head = Head(features, shapes.outputs * settings.patch**2)

    @abstractmethod
    def initial_state(self, frame: Tensor) -> State:
        """Return the state before the first step. `frame` provides only the shape, dtype and device."""

    @abstractmethod
    def step(self, frame: Tensor, state: State, losses: AuxiliaryLosses) -> State:
        """Return the state after reading `frame`, adding any auxiliary terms to `losses`."""

    @abstractmethod
    def decode(self, state: State, losses: AuxiliaryLosses) -> Tensor:
        """Return the features from which the head forecasts the next frame. Called only for steps with an output."""

    def compute_weight_losses(self) -> dict[str, Tensor]:
        """Return the loss terms that depend only on the weights."""
        return {}

    def extract_targets(self, frame: Tensor) -> Tensor:
        """Return the target channels of `frame` at full resolution."""
        patch = self.recurrent_settings.patch
        return functional.pixel_shuffle(frame[:, : self.shapes.targets * patch**2], patch)

    def forward(self, batch: Batch) -> Prediction:
        frames = _FrameBuilder(batch, self.shapes, self.recurrent_settings.patch)
        losses, history_length = AuxiliaryLosses(batch.teacher is not None, batch.teacher), len(frames.history)
        history_probability, future_probability = self._get_teacher_forcing_probabilities(batch)
        has_history_loss = losses.is_enabled and self.recurrent_settings.history_loss
        needs_history_outputs = has_history_loss or not _is_constant(history_probability, 1)
        first_output_step = 0 if needs_history_outputs else history_length - 1
        outputs: list[Tensor] = []
        with cache_transformed_weights():
            state = self.initial_state(frames.build_frame(0, None, 1))
            for time in range(history_length + self.shapes.horizon - 1):
                truth_probability = future_probability if time >= history_length else history_probability
                frame = frames.build_frame(time, outputs[-1] if outputs else None, truth_probability)
                state = self.step(frame, state, losses)
                if time >= first_output_step:
                    outputs.append(self.head(self.decode(state, losses)))
        values = functional.pixel_shuffle(torch.stack(outputs, 1).contiguous(), self.recurrent_settings.patch)
        sequence_losses = {} if batch.teacher is None else self._compute_sequence_losses(values, batch, batch.teacher)
        return Prediction(values[:, -self.shapes.horizon :], losses.compute_means() | sequence_losses)

    def _get_teacher_forcing_probabilities(self, batch: Batch) -> tuple[Probability, Probability]:
        """Return the probabilities of feeding the true frame within the history and after it.

        The schedules follow Bengio et al. and Wang et al. (2022).
        """
        settings = self.recurrent_settings
        if batch.teacher is None or settings.sampling is None:
            return 1.0, 0.0
        # Masked by multiplication, because `batch.progress` is a tensor under `torch.compile`.
        remaining = (1 - batch.progress / settings.sampling_share) * (batch.progress < settings.sampling_share)
        if settings.sampling == "reverse":
            return 1 - 0.5 * e ** (-5 * (1 - remaining)) * (remaining > 0), 0.5 * remaining
        return 1.0, remaining

    def _compute_sequence_losses(self, values: Tensor, batch: Batch, teacher: Tensor) -> dict[str, Tensor]:
        """Return the weight losses, plus the history and difference losses if they are enabled."""
        losses, horizon, values = self.compute_weight_losses(), self.shapes.horizon, values[:, :, : self.shapes.targets]
        if self.recurrent_settings.history_loss and values.shape[1] > horizon:
            history_targets = batch.history[:, 1:, _get_feedback_channels(self.shapes)]
            if batch.observed is not None:  # an interpolated gap leaks the value that follows it
                history_targets = history_targets.where(batch.observed[:, 1:] & batch.observed[:, :-1], torch.nan)
            losses["history"] = (
                compute_masked_mse(values[:, :-horizon], history_targets) * history_targets.shape[1] / horizon
            )
        if self.recurrent_settings.difference_loss and horizon > 1:
            changes = values[:, -horizon:].diff(dim=1), teacher.diff(dim=1)
            losses["difference"] = self.recurrent_settings.difference_loss * compute_masked_mse(*changes)
        return losses


def _is_constant(probability: Probability, value: int) -> bool:
    """Return whether `probability` is a Python number equal to `value`.

    Under `torch.compile` it is a tensor, on which code must not branch, so that one graph serves every step.
    """
    return not isinstance(probability, Tensor) and probability == value


def _get_feedback_channels(shapes: Shapes) -> slice:
    """Return the history channels that the output is fed back into: the targets, or a baseline's errors."""
    start = shapes.inputs - shapes.targets if shapes.corrects else 0
    return slice(start, start + shapes.targets)


class _FrameBuilder:
    """Stores a batch as lists of patched frames, and assembles the input frame of each step."""

    def __init__(self, batch: Batch, shapes: Shapes, patch: int) -> None:
        self.history, self.known = _split_into_patches(batch.history, patch), _split_into_patches(batch.known, patch)
        self.static = _split_into_patches(batch.static[:, None], patch)[0]
        self.teacher = [] if batch.teacher is None else _split_into_patches(batch.teacher, patch)
        self.feedback_start = _get_feedback_channels(shapes).start * patch**2
        self.feedback_width = shapes.targets * patch**2
        self.has_baseline_predictions = shapes.corrects and shapes.known > 0

    def build_frame(self, time: int, forecast: Tensor | None, truth_probability: Probability) -> Tensor:
        """Return the input at step `time`.

        Each sample uses the truth instead of `forecast` with `truth_probability`.
        """
        lead, end = time - len(self.history), self.feedback_start + self.feedback_width
        variables = self.history[min(time, len(self.history) - 1)]
        parts = [variables]
        if forecast is not None and (lead >= 0 or not _is_constant(truth_probability, 1)):
            forecast = forecast[:, : self.feedback_width]
            if not _is_constant(truth_probability, 0):
                truth = self.teacher[lead] if lead >= 0 else variables[:, self.feedback_start : end]
                use_truth = torch.rand(len(truth), 1, 1, 1, device=truth.device) < truth_probability
                forecast = torch.where(use_truth & ~truth.isnan(), truth, forecast)
            parts = [variables[:, : self.feedback_start], forecast, variables[:, end:]]
            if self.has_baseline_predictions and lead >= 0:
                parts[:1] = (
                    self.known[lead][:, -self.feedback_width :],
                    variables[:, self.feedback_width : self.feedback_start],
                )
        known = self.known[lead + 1] if lead >= -1 else torch.zeros_like(self.known[0])
        cells = [part.permute(0, 2, 3, 1) for part in (*parts, known, self.static) if part.shape[1]]
        return torch.cat(cells, -1).permute(0, 3, 1, 2)


def _split_into_patches(steps: Tensor, patch: int) -> list[Tensor]:
    """Split (batch, time, channel, y, x) into a patched frame per step, in the channel order of `pixel_unshuffle`."""
    batch_size, step_count, channels, rows, columns = steps.shape
    cells = steps.reshape(batch_size, step_count, channels, rows // patch, patch, columns // patch, patch)
    cells = cells.permute(1, 0, 3, 5, 2, 4, 6).flatten(4).contiguous()
    return list(cells.permute(0, 1, 4, 2, 3))


def make_zero_state(frame: Tensor, channels: int, *, downsampling_factor: int = 1) -> Tensor:
    """Return a zero state on the grid of `frame`, coarsened by `downsampling_factor`."""
    batch_size, _, rows, columns = frame.shape
    zeros = frame.new_zeros(batch_size, rows // downsampling_factor, columns // downsampling_factor, channels)
    return zeros.permute(0, 3, 1, 2)
