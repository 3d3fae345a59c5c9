"""CrevNet (Yu et al., 2020): reversible predictive modules within a two-way autoencoder.

The paper's decoder outputs the next frame directly. Here `RecurrentNetwork`'s linear head follows it, to select the
targets from a frame's channels and so that a zero-initialized head forecasts zero.
"""

from typing import Annotated, Any, NamedTuple

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.core.config import TupleOf
from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.cells import CellState
from fieldcast.nn.layers.special_cells import ChannelHalves, ReversiblePredictor, TwoWayAutoencoder
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import (
    AuxiliaryLosses,
    KernelSize,
    RecurrentNetwork,
    RecurrentSettings,
    make_zero_state,
)
from fieldcast.nn.networks.recurrent.stack import get_auto_preset, get_paper_preset


class CrevNetSettings(RecurrentSettings):
    """Settings of `CrevNet`. The defaults are the Moving MNIST configuration."""

    patch: int = Field(2, ge=1, le=16, description=RecurrentSettings.model_fields["patch"].description)
    width: int = Field(
        2, ge=1, le=1024, description="Minimum channels in each half of a patched frame, reached by zero padding."
    )
    blocks: TupleOf[Annotated[int, Field(ge=1, le=32)]] = Field(
        (4, 5, 3), min_length=1, max_length=4, description="Coupling blocks on the patches, and after each halving."
    )
    layers: int = Field(8, ge=1, le=16, description="Reversible predictive modules.")
    kernel_size: KernelSize = Field(3, description="Kernel size of the predictive modules' gate convolutions.")


class CrevNetState(NamedTuple):
    """The recurrent state of `CrevNet`."""

    halves: ChannelHalves  # the next frame, encoded
    memories: list[CellState]
    shared: Tensor


class CrevNet(RecurrentNetwork[CrevNetState]):
    """Encodes a frame invertibly, advances it with reversible predictors, and decodes it with the encoder's inverse."""

    def __init__(self, shapes: Shapes, settings: CrevNetSettings) -> None:
        half_channels = max(settings.width, (shapes.frame * settings.patch**2 + 1) // 2)
        super().__init__(shapes, settings, 2 * half_channels)
        self.downsampling_factor = 2 ** (len(settings.blocks) - 1)
        self.stride *= self.downsampling_factor
        self.width, self.padding_channels = half_channels * self.downsampling_factor**2, 2 * half_channels - self.inputs
        self.autoencoder = TwoWayAutoencoder(half_channels, settings.blocks)
        self.predictors = nn.ModuleList(
            ReversiblePredictor(self.width, settings.kernel_size) for _ in range(settings.layers)
        )

    def initial_state(self, frame: Tensor) -> CrevNetState:
        zeros = make_zero_state(frame, self.width, downsampling_factor=self.downsampling_factor)
        return CrevNetState((zeros, zeros), [CellState(zeros, zeros)] * len(self.predictors), zeros)

    def step(self, frame: Tensor, state: CrevNetState, losses: AuxiliaryLosses) -> CrevNetState:
        padded = functional.pad(frame.movedim(1, -1), (0, self.padding_channels)).movedim(-1, 1)
        halves, memories, shared = self.autoencoder(padded), [], state.shared
        for predictor, memory in zip(self.predictors, state.memories, strict=True):
            halves, new_memory, shared = predictor(halves, memory, shared)
            memories.append(new_memory)
        return CrevNetState(halves, memories, shared)

    def decode(self, state: CrevNetState, losses: AuxiliaryLosses) -> Tensor:
        return self.autoencoder.inverse(state.halves)


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the `auto` preset. The encoder is lossless, so larger patches would widen every layer and cost more."""
    stack_preset = get_auto_preset(problem_size)
    return stack_preset | {
        "patch": 2,
        "blocks": (2,),
        "width": stack_preset["width"] // 2,
        "layers": 2 * stack_preset["layers"] - 2,
    }


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_paper_preset(problem_size) | {"learning_rate": 5e-3}


ARCHITECTURE = Architecture(CrevNet, CrevNetSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
