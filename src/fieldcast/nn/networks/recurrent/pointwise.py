"""The vanilla RNN, LSTM and GRU of the survey's section 4, applied to each location's own history."""

from functools import partial
from typing import Any

from pydantic import Field
from torch import Tensor, nn

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.cells import CellState
from fieldcast.nn.layers.series import GRUCell, LSTMCell, RNNCell, to_series
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.presets import get_default_paper_preset, get_small_network_preset
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses
from fieldcast.nn.networks.recurrent.series import SeriesRecurrentNetwork, SeriesSettings


class PointwiseRecurrentSettings(SeriesSettings):
    """Settings of `PointwiseRecurrent`. The survey specifies no sizes."""

    layers: int = Field(1, ge=1, le=16, description="Stacked recurrent cells.")
    width: int = Field(64, ge=1, le=4096, description="Units in each cell.")


class PointwiseRecurrent(SeriesRecurrentNetwork[list[CellState]]):
    """A stack of RNN, LSTM or GRU cells whose weights are shared by all locations."""

    def __init__(
        self, cell: type[RNNCell | LSTMCell | GRUCell], shapes: Shapes, settings: PointwiseRecurrentSettings
    ) -> None:
        super().__init__(shapes, settings, settings.width)
        widths = [self.inputs, *[settings.width] * (settings.layers - 1)]
        self.cells = nn.ModuleList(cell(inputs, settings.width) for inputs in widths)

    def initial_state(self, frame: Tensor) -> list[CellState]:
        return [cell.initial_state(to_series(frame)) for cell in self.cells]  # type: ignore[operator]

    def step(self, frame: Tensor, state: list[CellState], losses: AuxiliaryLosses) -> list[CellState]:
        new_state: list[CellState] = []
        for cell, memory in zip(self.cells, state, strict=True):
            new_state.append(cell(new_state[-1].hidden if new_state else to_series(frame), memory))
        return new_state

    def decode(self, state: list[CellState], losses: AuxiliaryLosses) -> Tensor:
        return state[-1].hidden


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_small_network_preset(problem_size) | {"width": 32, "dropout": 0}


RNN, LSTM, GRU = (
    Architecture(
        partial(PointwiseRecurrent, cell),
        PointwiseRecurrentSettings,
        {"auto": _get_auto_preset, "paper": get_default_paper_preset},
    )
    for cell in (RNNCell, LSTMCell, GRUCell)
)
