"""PhyDNet (Le Guen and Thome, 2020): physical dynamics in a latent space, plus a ConvLSTM for the residual dynamics."""

from functools import partial
from typing import Any, NamedTuple

from pydantic import Field
from torch import Tensor, nn

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.cells import CellState, LSTMStack
from fieldcast.nn.layers.convolution import ConvStage, build_frame_decoder, build_frame_encoder
from fieldcast.nn.layers.special_cells import PhyCell
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import (
    AuxiliaryLosses,
    KernelSize,
    RecurrentNetwork,
    RecurrentSettings,
    make_zero_state,
)
from fieldcast.nn.networks.recurrent.stack import get_auto_preset, get_paper_preset


class PhyDNetSettings(RecurrentSettings):
    """Settings of `PhyDNet`. The defaults are the Moving MNIST configuration."""

    halvings: int = Field(2, ge=0, le=6, description="How many times the encoder halves the grid.")
    outer_width: int = Field(32, ge=4, le=1024, description="Channels within the shared encoder and decoder.")
    width: int = Field(64, ge=4, le=1024, description="Channels of the latent space.")
    branch_layers: int = Field(2, ge=0, le=8, description="Convolutions of each branch's own encoder and decoder.")
    layers: int = Field(3, ge=1, le=16, description="ConvLSTM cells. All but the last have twice the latent width.")
    kernel_size: KernelSize = Field(7, ge=3, description="PhyCell's kernel size: the highest derivative order plus 1.")
    moment_loss: float = Field(1.0, ge=0, description="Weight of the loss that constrains kernels to be derivatives.")


class PhyDNetState(NamedTuple):
    """The recurrent state of `PhyDNet`."""

    physical: Tensor
    residual: list[CellState]


class PhyDNet(RecurrentNetwork[PhyDNetState]):
    """A PhyCell branch and a ConvLSTM branch whose outputs are summed in the latent space."""

    def __init__(self, shapes: Shapes, settings: PhyDNetSettings) -> None:
        super().__init__(shapes, settings, settings.outer_width)
        self.settings, width = settings, settings.width
        self.stride <<= settings.halvings
        self.encoder = build_frame_encoder(self.inputs, settings.outer_width, width, settings.halvings)
        self.to_physical, self.to_residual, self.from_physical, self.from_residual = (
            nn.Sequential(*(ConvStage(width, width) for _ in range(settings.branch_layers))) for _ in range(4)
        )
        self.physical = PhyCell(width, settings.kernel_size)
        self.residual = LSTMStack(width, [*[2 * width] * (settings.layers - 1), width], kernel_size=3)
        self.decoder = build_frame_decoder(width, settings.outer_width, settings.halvings)

    def initial_state(self, frame: Tensor) -> PhyDNetState:
        make_zeros = partial(make_zero_state, frame, downsampling_factor=2**self.settings.halvings)
        return PhyDNetState(make_zeros(self.settings.width), self.residual.initial_state(make_zeros))

    def step(self, frame: Tensor, state: PhyDNetState, losses: AuxiliaryLosses) -> PhyDNetState:
        latent = self.encoder(frame)
        physical = self.physical(self.to_physical(latent), state.physical)
        return PhyDNetState(physical, self.residual(self.to_residual(latent), state.residual))

    def decode(self, state: PhyDNetState, losses: AuxiliaryLosses) -> Tensor:
        return self.decoder(self.from_physical(state.physical) + self.from_residual(state.residual[-1].hidden))

    def compute_weight_losses(self) -> dict[str, Tensor]:
        return {"moments": self.settings.moment_loss * self.physical.compute_moment_loss()}


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    stack_preset = get_auto_preset(problem_size)
    return stack_preset | {
        "halvings": 0,
        "outer_width": stack_preset["width"],
        "branch_layers": 1,
        "layers": stack_preset["layers"] - 1,
    }


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_paper_preset(problem_size) | {"learning_rate": 1e-3, "sampling_share": 1}


ARCHITECTURE = Architecture(PhyDNet, PhyDNetSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
