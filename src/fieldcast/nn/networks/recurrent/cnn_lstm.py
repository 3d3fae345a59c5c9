"""CNN-LSTM: convolutions for space and a separate LSTM for time, whereas ConvLSTM convolves inside the LSTM."""

from functools import partial
from typing import Any

from pydantic import Field
from torch import Tensor

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.cells import CellState, LSTMStack
from fieldcast.nn.layers.convolution import build_frame_decoder, build_frame_encoder
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses, RecurrentNetwork, RecurrentSettings, make_zero_state
from fieldcast.nn.networks.recurrent.stack import get_auto_preset, get_paper_preset


class CNNLSTMSettings(RecurrentSettings):
    """Settings of `CNNLSTM`. No single paper defines it; the defaults are sized for Moving MNIST."""

    halvings: int = Field(3, ge=0, le=6, description="How many times the encoder halves the grid.")
    outer_width: int = Field(64, ge=4, le=1024, description="Channels within the encoder and the decoder.")
    width: int = Field(256, ge=4, le=1024, description="Features of an encoded location, and of the LSTM's state.")
    layers: int = Field(2, ge=1, le=16, description="Stacked LSTM cells.")


class CNNLSTM(RecurrentNetwork[list[CellState]]):
    """Runs one fully connected LSTM at each location of the encoded grid, so the weights apply to any grid size."""

    def __init__(self, shapes: Shapes, settings: CNNLSTMSettings) -> None:
        super().__init__(shapes, settings, settings.outer_width)
        self.downsampling_factor = 2**settings.halvings
        self.stride *= self.downsampling_factor
        self.encoder = build_frame_encoder(self.inputs, settings.outer_width, settings.width, settings.halvings)
        self.lstm = LSTMStack(settings.width, [settings.width] * settings.layers, kernel_size=1)
        self.decoder = build_frame_decoder(settings.width, settings.outer_width, settings.halvings)

    def initial_state(self, frame: Tensor) -> list[CellState]:
        return self.lstm.initial_state(partial(make_zero_state, frame, downsampling_factor=self.downsampling_factor))

    def step(self, frame: Tensor, state: list[CellState], losses: AuxiliaryLosses) -> list[CellState]:
        return self.lstm(self.encoder(frame), state)

    def decode(self, state: list[CellState], losses: AuxiliaryLosses) -> Tensor:
        return self.decoder(state[-1].hidden)


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    stack_preset = get_auto_preset(problem_size)
    sizes = {"halvings": 0, "outer_width": stack_preset["width"], "layers": stack_preset["layers"] - 1}
    return sizes | {name: stack_preset[name] for name in ("patch", "width", "weight_decay")}


ARCHITECTURE = Architecture(CNNLSTM, CNNLSTMSettings, {"auto": _get_auto_preset, "paper": get_paper_preset})
