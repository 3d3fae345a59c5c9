"""ConvLSTM (Shi et al., 2015)."""

from functools import partial

from pydantic import Field
from torch import Tensor

from fieldcast.nn.architecture import Architecture
from fieldcast.nn.layers.cells import CellState, LSTMStack
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses, RecurrentNetwork, make_zero_state
from fieldcast.nn.networks.recurrent.stack import StackSettings, get_auto_preset, get_paper_preset


class ConvLSTMSettings(StackSettings):
    """Settings of `ConvLSTM`."""

    peepholes: bool = Field(False, description="Add peephole connections from the cell state to the gates.")


class ConvLSTM(RecurrentNetwork[list[CellState]]):
    """A stack of convolutional LSTM cells."""

    def __init__(self, shapes: Shapes, settings: ConvLSTMSettings) -> None:
        super().__init__(shapes, settings, settings.width)
        widths = [settings.width] * settings.layers
        self.stack = LSTMStack(
            self.inputs, widths, settings.kernel_size, peepholes=settings.peepholes, norm=settings.layer_norm
        )

    def initial_state(self, frame: Tensor) -> list[CellState]:
        return self.stack.initial_state(partial(make_zero_state, frame))

    def step(self, frame: Tensor, state: list[CellState], losses: AuxiliaryLosses) -> list[CellState]:
        return self.stack(frame, state)

    def decode(self, state: list[CellState], losses: AuxiliaryLosses) -> Tensor:
        return state[-1].hidden


ARCHITECTURE = Architecture(ConvLSTM, ConvLSTMSettings, {"auto": get_auto_preset, "paper": get_paper_preset})
