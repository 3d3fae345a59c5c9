"""Eidetic 3D LSTM (Wang et al., 2019): 3D convolutions, and attention over past memories in place of forgetting.

Inputs and states are short windows of frames, folded into the batch: (window x batch, channel, y, x), the newest first.
"""

from typing import Any, NamedTuple

import torch
from einops import rearrange
from pydantic import Field
from torch import Tensor, nn

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.cells import DualOutput, GateConvolution, init_forget_bias, update_memory
from fieldcast.nn.layers.transformer import compute_fused_attention
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses, RecurrentNetwork, make_zero_state
from fieldcast.nn.networks.recurrent.stack import StackSettings, get_auto_preset, get_paper_preset

WINDOW_FRAMES = 2
"""The frames in a window, and the depth of the kernels."""


class E3DLSTMSettings(StackSettings):
    """Settings of `E3DLSTM`."""

    recall_steps: int | None = Field(None, ge=1, description="Number of past cell states attended to; none for all.")
    recall_tile: int | None = Field(
        None,
        ge=1,
        le=64,
        description="Side, in patches, of the tiles to which attention is restricted. With none it spans the grid, "
        "at a cost that is quadratic in the grid's area.",
    )


class WindowGateConvolution(GateConvolution):
    """A 3D convolution that preserves the window length by stacking each frame on its predecessor, or on zeros."""

    def __init__(self, inputs: int, outputs: int, kernel_size: int, *, norm: bool = False) -> None:
        super().__init__(WINDOW_FRAMES * inputs, outputs, kernel_size, norm=norm)

    def forward(self, *parts: Tensor) -> Tensor:
        frames = torch.cat(parts, 1)
        older = frames.chunk(WINDOW_FRAMES)[1]
        return super().forward(frames, torch.cat([older, torch.zeros_like(older)]))


class RecallAttention(nn.Module):
    """LayerNorm(C + RECALL(R, past)), where RECALL is softmax(R past') past over all cells of all past windows."""

    def __init__(self, width: int, tile: int | None) -> None:
        super().__init__()
        self.tile, self.norm = tile, nn.GroupNorm(1, width)

    def forward(self, gate: Tensor, past_cells: tuple[Tensor, ...]) -> Tensor:
        """Attend from `gate` to `past_cells`, whose first element is the latest cell state, C."""
        rows, columns = gate.shape[2:]
        y, x = self.tile or rows, self.tile or columns
        sizes = {"b": len(gate) // WINDOW_FRAMES, "down": rows // y, "y": y, "x": x}
        grid_pattern, token_pattern = "(t b) c (down y) (across x)", "b (down across) (t y x) c"
        queries, memories = (
            rearrange(tensor, f"{grid_pattern} -> {token_pattern}", **sizes) for tensor in (gate, torch.cat(past_cells))
        )
        recalled = compute_fused_attention(queries, memories, memories, scale=1.0)
        total = memories[:, :, : queries.shape[2]] + recalled
        return rearrange(self.norm(total.movedim(3, 1)).movedim(1, 3), f"{token_pattern} -> {grid_pattern}", **sizes)


class EideticCellState(NamedTuple):
    """The recurrent state of one layer."""

    hidden: Tensor
    cells: tuple[Tensor, ...]  # the newest first


class EideticCell(nn.Module):
    """A 3D ST-LSTM whose temporal forget gate is replaced by a recall gate R: C = I G + Recall(R, past)."""

    def __init__(self, inputs: int, settings: E3DLSTMSettings) -> None:
        super().__init__()
        width, kernel_size, norm = settings.width, settings.kernel_size, settings.layer_norm
        self.recall_steps, self.recall = settings.recall_steps, RecallAttention(width, settings.recall_tile)
        self.temporal = WindowGateConvolution(inputs + width, 3 * width, kernel_size, norm=norm)
        self.spatial = init_forget_bias(WindowGateConvolution(inputs + width, 3 * width, kernel_size, norm=norm), width)
        self.output = DualOutput(inputs, width, kernel_size, norm=norm)
        self.output.gate = WindowGateConvolution(inputs + 3 * width, width, kernel_size, norm=norm)

    def forward(self, features: Tensor, state: EideticCellState, shared: Tensor) -> tuple[EideticCellState, Tensor]:
        """Return the new state and the zigzag memory M."""
        input_gate, recall_gate, candidate = self.temporal(features, state.hidden).chunk(3, 1)
        cell = torch.addcmul(self.recall(recall_gate.sigmoid(), state.cells), input_gate.sigmoid(), candidate.tanh())
        shared = update_memory(self.spatial(features, shared), shared)[0]
        hidden = self.output(features, state.hidden, cell, shared)
        return EideticCellState(hidden, (cell, *state.cells)[: self.recall_steps]), shared


class E3DLSTMState(NamedTuple):
    """The recurrent state of `E3DLSTM`."""

    frame: Tensor  # the previous input frame
    layers: list[EideticCellState]
    shared: Tensor


class E3DLSTM(RecurrentNetwork[E3DLSTMState]):
    """A stack of eidetic cells. The head is the paper's decoder: a 3D convolution from the top window to one frame."""

    def __init__(self, shapes: Shapes, settings: E3DLSTMSettings) -> None:
        super().__init__(shapes, settings, WINDOW_FRAMES * settings.width)
        self.width, self.stride = settings.width, settings.patch * (settings.recall_tile or 1)
        self.cells = nn.ModuleList(
            EideticCell(inputs, settings) for inputs in [self.inputs, *[self.width] * (settings.layers - 1)]
        )

    def initial_state(self, frame: Tensor) -> E3DLSTMState:
        zeros = torch.cat([make_zero_state(frame, self.width)] * WINDOW_FRAMES)
        return E3DLSTMState(torch.zeros_like(frame), [EideticCellState(zeros, (zeros,))] * len(self.cells), zeros)

    def step(self, frame: Tensor, state: E3DLSTMState, losses: AuxiliaryLosses) -> E3DLSTMState:
        layers, features, shared = [], torch.cat([frame, state.frame]), state.shared
        for cell, layer_state in zip(self.cells, state.layers, strict=True):
            new_state, shared = cell(features, layer_state, shared)
            layers.append(new_state)
            features = new_state.hidden
        return E3DLSTMState(frame, layers, shared)

    def decode(self, state: E3DLSTMState, losses: AuxiliaryLosses) -> Tensor:
        return torch.cat(state.layers[-1].hidden.chunk(WINDOW_FRAMES), 1)


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the `auto` preset at half the width, since a 3D layer costs about four 2D layers of equal width."""
    sizes = get_auto_preset(problem_size)
    return sizes | {"width": sizes["width"] // 2, "recall_steps": 4, "recall_tile": 2}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_paper_preset(problem_size) | {"learning_rate": 1e-4}


ARCHITECTURE = Architecture(E3DLSTM, E3DLSTMSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
