"""STRNN (Zhang et al., 2019): RNNs that scan each frame from its four corners, then a bidirectional temporal RNN.

The paper classifies entire clips. For forecasting, each cell keeps its own features, and the backward pass starts at
the latest frame, observed or forecast, and covers `history` frames.
"""

from typing import Any, NamedTuple

import torch
from einops import rearrange
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.architecture import PUBLISHED_OPTIONS, Architecture, ProblemSize
from fieldcast.nn.layers.convolution import Pointwise
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses, RecurrentNetwork, RecurrentSettings, make_zero_state
from fieldcast.nn.networks.recurrent.stack import choose_patch_size

_CORNER_FLIP_AXES = (), (-1,), (-2,), (-2, -1)
"""The axes whose reversal brings each corner to the first row and column."""


class STRNNSettings(RecurrentSettings):
    """Settings of `STRNN`."""

    spatial_width: int = Field(50, ge=1, le=1024, description="Channels of each of the four spatial RNNs.")
    temporal_width: int = Field(150, ge=1, le=1024, description="Channels of each of the two temporal RNNs.")


class SpatialRNN(nn.Module):
    """From each corner, h(y, x) = tanh(U input(y, x) + W [h(y, x - 1), h(y - 1, x), h(y - 1, x - 1)] + b).

    The cells of a diagonal don't depend on each other, so a step computes one diagonal for all four corners.
    """

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.from_input = Pointwise(inputs, len(_CORNER_FLIP_AXES) * width)
        bound = (3 * width) ** -0.5
        self.from_neighbors = nn.Parameter(
            torch.empty(len(_CORNER_FLIP_AXES), 3 * width, width).uniform_(-bound, bound)
        )

    def forward(self, frame: Tensor) -> Tensor:
        """Return each cell's four hidden states, concatenated along the channels."""
        input_term = torch.stack(_flip_corners(self.from_input(frame).chunk(len(_CORNER_FLIP_AXES), 1)))
        states = self._scan_diagonals(rearrange(input_term, "corner b c y x -> y x corner b c"))
        return torch.cat(_flip_corners(rearrange(states, "y x corner b c -> corner b c y x").unbind()), 1)

    def _scan_diagonals(self, input_term: Tensor) -> Tensor:
        """Run the recurrence with row y delayed by y steps, so each diagonal is a column. Unstarted rows stay zero."""
        rows, columns, _, batch_size, _ = input_term.shape
        skewed = functional.pad(input_term, (0, 0) * 3 + (0, rows)).flatten(0, 1)[:-rows]
        diagonals = rearrange(skewed, "(y step) corner b c -> step corner (y b) c", y=rows)
        weight, states = self.from_neighbors.to(input_term.dtype), []
        left = above = above_left = torch.zeros_like(diagonals[0])
        for diagonal in diagonals:
            left = torch.baddbmm(diagonal, torch.cat([left, above, above_left], 2), weight).tanh()
            above, above_left = functional.pad(left, (0, 0, batch_size, -batch_size)), above
            states.append(left)
        skewed = rearrange(torch.stack(states), "step corner (y b) c -> (y step) corner b c", y=rows)
        return functional.pad(skewed, (0, 0) * 3 + (0, rows)).unflatten(0, (rows, -1))[:, :columns]


def _flip_corners(fields: tuple[Tensor, ...]) -> list[Tensor]:
    """Flip each of the four `fields` so that its corner is at the origin. The operation is its own inverse."""
    return [field.flip(axes) for field, axes in zip(fields, _CORNER_FLIP_AXES, strict=True)]


class STRNNState(NamedTuple):
    """The recurrent state of `STRNN`."""

    forward_hidden: Tensor  # the forward RNN's state
    backward_inputs: tuple[Tensor, ...]  # the backward RNN's input terms, the newest first


class STRNN(RecurrentNetwork[STRNNState]):
    """Spatial and temporal RNNs. The head reads the final state of each temporal RNN."""

    def __init__(self, shapes: Shapes, settings: STRNNSettings) -> None:
        super().__init__(shapes, settings, 2 * settings.temporal_width)
        self.width = width = settings.temporal_width
        self.spatial = SpatialRNN(self.inputs, settings.spatial_width)
        self.projection = Pointwise(len(_CORNER_FLIP_AXES) * settings.spatial_width, 2 * width)
        self.forward_rnn, self.backward_rnn = Pointwise(width, width, bias=False), Pointwise(width, width, bias=False)

    def initial_state(self, frame: Tensor) -> STRNNState:
        return STRNNState(make_zero_state(frame, self.width), ())

    def step(self, frame: Tensor, state: STRNNState, losses: AuxiliaryLosses) -> STRNNState:
        to_forward, to_backward = self.projection(self.spatial(frame)).chunk(2, 1)
        forward_hidden = (to_forward + self.forward_rnn(state.forward_hidden)).tanh()
        return STRNNState(forward_hidden, (to_backward, *state.backward_inputs)[: self.shapes.history])

    def decode(self, state: STRNNState, losses: AuxiliaryLosses) -> Tensor:
        backward_hidden = state.backward_inputs[0].tanh()
        for input_term in state.backward_inputs[1:]:
            backward_hidden = (input_term + self.backward_rnn(backward_hidden)).tanh()
        return torch.cat([state.forward_hidden, backward_hidden], 1)


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return {"patch": choose_patch_size(problem_size), "spatial_width": 16, "temporal_width": 32, "weight_decay": 0.3}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return Adam at its default rate with a patience of 10 epochs; the paper's classifier options do not apply."""
    return {**PUBLISHED_OPTIONS, "learning_rate": 1e-3, "patience": 10}


ARCHITECTURE = Architecture(STRNN, STRNNSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
