"""Bi-PredRNN: Causal LSTM stacks in both directions, over a window whose length grows with the motion.

As published, the backward pass starts after the frame that is being predicted. Here it starts at the latest frame,
observed or forecast, and runs backward through the past half of the window.

The window length comes from the mean speed s of the flow between the last two frames, over all cells. Beyond the
history, the flow is that of the baseline's forecast if there is one. The paper maps s through a sigmoid, which never
gives less than the middle length because s is nonnegative. Outside the `paper` preset, s^2 / (s^2 + typical_motion^2)
is used instead. An integer length has no gradient, so the flow network is trained by a separate warping loss of weight
1.
"""

from typing import Any, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.cells import CausalCell, GateConvolution, Zigzag, ZigzagState
from fieldcast.nn.layers.warping import warp_features
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses, RecurrentNetwork, make_zero_state
from fieldcast.nn.networks.recurrent.stack import StackSettings, get_auto_preset, get_moving_mnist_options


class BiPredRNNSettings(StackSettings):
    """Settings of `BiPredRNN`."""

    layer_norm: bool = Field(True, description=StackSettings.model_fields["layer_norm"].description)
    difference_loss: float = Field(0.5, ge=0, description="Weight of the temporal loss, equation 3.")
    consistency_loss: float = Field(0.2, ge=0, description="Weight of the directional consistency loss, equation 4.")
    bidirectional: bool = Field(True, description="If off, only the forward stack runs and there is no window.")
    dynamic_window: bool = Field(True, description="If off, the window is fixed midway between its limits.")
    min_window: int = Field(3, ge=3, le=99, description="Window length for a stationary field.")
    max_window: int = Field(11, ge=3, le=99, description="Window length for fast motion.")
    smoothing: float = Field(0.8, ge=0, lt=1, description="Weight of the previous window length in its moving average.")
    typical_motion: float | None = Field(
        1.0,
        gt=0,
        description="Speed, in cells per step, that gives the middle window length. With none, equation 9 is used as "
        "printed, whose minimum is the middle length.",
    )
    flow_width: int = Field(64, ge=2, le=256, description="Channels of the flow network's first layer.")

    @model_validator(mode="after")
    def _validate_window_limits(self) -> Self:
        if self.min_window > self.max_window or not self.min_window & self.max_window & 1:
            raise ValueError(
                f"min_window={self.min_window} and max_window={self.max_window} should be odd, "
                "with min_window <= max_window"
            )
        return self


class DynamicWindowEstimator(nn.Module):
    """Estimates the optical flow and derives the window length from it (equations 5 to 11)."""

    def __init__(self, channels: int, settings: BiPredRNNSettings) -> None:
        super().__init__()
        self.settings, width = settings, settings.flow_width
        self.flow = nn.Sequential(
            GateConvolution(2 * channels, width, 7),
            nn.ReLU(),
            GateConvolution(width, width // 2, 5),
            nn.ReLU(),
            GateConvolution(width // 2, 2, 3),
        )

    def forward(
        self, previous_frame: Tensor, current_frame: Tensor, window: Tensor | None, losses: AuxiliaryLosses
    ) -> Tensor:
        """Return each sample's smoothed window length. Rounding has no gradient, so a warping loss trains the flow."""
        settings = self.settings
        flow = self.flow(
            torch.cat([previous_frame, current_frame], 1).contiguous(memory_format=torch.channels_last)
        ).float()
        if losses.is_enabled:
            losses.add("warping", losses.compute_mean_square(warp_features(previous_frame, flow) - current_frame))
        speed = torch.hypot(*flow.detach().unbind(1)).mean((1, 2))
        logit = speed if settings.typical_motion is None else 2 * (speed / settings.typical_motion).log()
        raw_window = settings.min_window + (settings.max_window - settings.min_window) * logit.sigmoid()
        return raw_window if window is None else torch.lerp(raw_window, window, settings.smoothing)


class BiPredRNNState(NamedTuple):
    """The recurrent state of `BiPredRNN`."""

    forward: ZigzagState
    frames: tuple[Tensor, ...]  # the newest first
    window: Tensor | None  # (batch,), before rounding


class BiPredRNN(RecurrentNetwork[BiPredRNNState]):
    """Forward and backward stacks. The head is the paper's 1 x 1 convolution over both directions' hidden states."""

    def __init__(self, shapes: Shapes, settings: BiPredRNNSettings) -> None:
        super().__init__(shapes, settings, 2 * settings.width if settings.bidirectional else settings.width)
        self.settings = settings
        sizes = self.inputs, settings.width, settings.layers, settings.kernel_size
        self.forward_stack = Zigzag(CausalCell, *sizes, norm=settings.layer_norm)
        self.backward_stack = Zigzag(CausalCell, *sizes, norm=settings.layer_norm) if settings.bidirectional else None
        self.motion = (
            DynamicWindowEstimator(shapes.targets, settings)
            if settings.bidirectional and settings.dynamic_window
            else None
        )

    def initial_state(self, frame: Tensor) -> BiPredRNNState:
        return BiPredRNNState(self.forward_stack.initial_state(make_zero_state(frame, self.settings.width)), (), None)

    def step(self, frame: Tensor, state: BiPredRNNState, losses: AuxiliaryLosses) -> BiPredRNNState:
        window = state.window
        if self.motion is not None and state.frames:
            window = self.motion(
                self.extract_targets(state.frames[0]).detach(), self.extract_targets(frame).detach(), window, losses
            )
        return BiPredRNNState(self.forward_stack(frame, state.forward), (frame, *state.frames), window)

    def get_window_lengths(self, state: BiPredRNNState) -> Tensor:
        """Return each sample's window length, as an odd number of steps."""
        default_window = (self.settings.min_window + self.settings.max_window) / 2
        window = torch.full_like(state.frames[0][:, 0, 0, 0], default_window) if state.window is None else state.window
        return window.nan_to_num(default_window).round().long() | 1

    def decode(self, state: BiPredRNNState, losses: AuxiliaryLosses) -> Tensor:
        forward_hidden = state.forward.top_hidden
        if self.backward_stack is None:
            return forward_hidden
        half_window = self.get_window_lengths(state)[:, None, None, None] // 2
        backward_state = self.backward_stack.initial_state(make_zero_state(forward_hidden, self.settings.width).float())
        backward_hidden = backward_state.top_hidden
        is_symbolic = torch.compiler.is_exporting() or half_window.is_meta
        max_lag = self.settings.max_window // 2 if is_symbolic else int(half_window.max())
        for lag, frame in enumerate(state.frames[: max_lag + 1]):
            backward_state = self.backward_stack(frame, backward_state)
            backward_hidden = torch.where(lag <= half_window, backward_state.top_hidden, backward_hidden)
        if losses.is_enabled and self.settings.consistency_loss:
            inconsistency = losses.compute_mean_square(forward_hidden - backward_hidden)
            losses.add("consistency", self.settings.consistency_loss * inconsistency)
        return torch.cat([forward_hidden, backward_hidden], 1)


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_auto_preset(problem_size) | {"flow_width": 8}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_moving_mnist_options(1e-3) | {"typical_motion": None}


ARCHITECTURE = Architecture(BiPredRNN, BiPredRNNSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
