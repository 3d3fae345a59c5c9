"""Memory in Memory (Wang et al., 2019): an ST-LSTM followed by blocks that replace the temporal forget gate."""

from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from fieldcast.nn.architecture import Architecture
from fieldcast.nn.layers.cells import (
    CellState,
    ConvLSTMCell,
    DualOutput,
    GateConvolution,
    SpatioTemporalCell,
    init_forget_bias,
    update_memory,
)
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses, RecurrentNetwork, make_zero_state
from fieldcast.nn.networks.recurrent.stack import StackSettings, get_auto_preset, get_paper_preset


class MIMSettings(StackSettings):
    """Settings of `MIM`."""

    layers: int = Field(4, ge=2, le=16, description="An ST-LSTM and the MIM blocks on top of it.")


class MIMBlockState(NamedTuple):
    """The recurrent state of one `MIMBlock`."""

    memory: CellState  # H and C
    non_stationary: CellState  # D and N
    stationary: Tensor  # S


class MIMBlock(nn.Module):
    """C = T + i g, where T = MIM-S(D, C, S) and D = MIM-N(the change in the layer below, N).

    As in the code behind the published tables, both modules are ConvLSTMs with peepholes, and C and M share the
    input's convolution.
    """

    def __init__(self, width: int, kernel_size: int, *, norm: bool = False) -> None:
        super().__init__()
        self.from_input = GateConvolution(width, 3 * width, kernel_size, bias=False, norm=norm)
        self.from_hidden = GateConvolution(width, 2 * width, kernel_size, norm=norm)
        self.from_shared = init_forget_bias(GateConvolution(width, 3 * width, kernel_size, norm=norm), width)
        self.non_stationary = ConvLSTMCell(width, width, kernel_size, peepholes=True, norm=norm)
        self.stationary = ConvLSTMCell(width, width, kernel_size, peepholes=True, norm=norm)
        self.output = DualOutput(width, width, kernel_size, norm=norm)

    def forward(
        self, features: Tensor, change: Tensor, state: MIMBlockState, shared: Tensor
    ) -> tuple[MIMBlockState, Tensor]:
        """Return the new state and the zigzag memory M."""
        hidden, cell = state.memory
        non_stationary = self.non_stationary(change, state.non_stationary)
        retained, stationary = self.stationary(non_stationary.hidden, CellState(cell, state.stationary))
        gates = self.from_input(features)
        input_write, _, input_candidate = gates.chunk(3, 1)
        hidden_write, hidden_candidate = self.from_hidden(hidden).chunk(2, 1)
        cell = torch.addcmul(
            retained, (input_write + hidden_write).sigmoid(), (input_candidate + hidden_candidate).tanh()
        )
        shared = update_memory(gates + self.from_shared(shared), shared)[0]
        memory = CellState(self.output(features, hidden, cell, shared), cell)
        return MIMBlockState(memory, non_stationary, stationary), shared


class MIMState(NamedTuple):
    """The recurrent state of `MIM`."""

    bottom: CellState
    blocks: list[MIMBlockState]
    shared: Tensor


class MIM(RecurrentNetwork[MIMState]):
    """An ST-LSTM cell followed by `MIMBlock` layers, each of which reads the temporal difference of the layer below."""

    def __init__(self, shapes: Shapes, settings: MIMSettings) -> None:
        super().__init__(shapes, settings, settings.width)
        self.width, kernel_size, norm = settings.width, settings.kernel_size, settings.layer_norm
        self.bottom = SpatioTemporalCell(self.inputs, self.width, kernel_size, norm=norm)
        self.blocks = nn.ModuleList(MIMBlock(self.width, kernel_size, norm=norm) for _ in range(settings.layers - 1))

    def initial_state(self, frame: Tensor) -> MIMState:
        zeros = make_zero_state(frame, self.width)
        memory = CellState(zeros, zeros)
        return MIMState(memory, [MIMBlockState(memory, memory, zeros)] * len(self.blocks), zeros)

    def step(self, frame: Tensor, state: MIMState, losses: AuxiliaryLosses) -> MIMState:
        bottom, shared, _ = self.bottom(frame, state.bottom, state.shared)
        blocks, lower_hidden, previous_lower_hidden = [], bottom.hidden, state.bottom.hidden
        for block, block_state in zip(self.blocks, state.blocks, strict=True):
            new_state, shared = block(lower_hidden, lower_hidden - previous_lower_hidden, block_state, shared)
            blocks.append(new_state)
            lower_hidden, previous_lower_hidden = new_state.memory.hidden, block_state.memory.hidden
        return MIMState(bottom, blocks, shared)

    def decode(self, state: MIMState, losses: AuxiliaryLosses) -> Tensor:
        return state.blocks[-1].memory.hidden


ARCHITECTURE = Architecture(MIM, MIMSettings, {"auto": get_auto_preset, "paper": get_paper_preset})
