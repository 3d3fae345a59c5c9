"""ConvGRU (Ballas et al., 2016), in the form used for forecasting by Shi et al. (2017)."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from fieldcast.nn.architecture import PUBLISHED_OPTIONS, Architecture, ProblemSize
from fieldcast.nn.layers.cells import GateConvolution
from fieldcast.nn.layers.special_cells import ConvGRUCell, ConvTransition, apply_leaky_relu
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses, KernelSize, RecurrentNetwork, make_zero_state
from fieldcast.nn.networks.recurrent.stack import StackSettings, get_auto_preset


class ConvGRUSettings(StackSettings):
    """Settings of `ConvGRU`."""

    input_kernel_size: KernelSize = Field(3, description="Kernel size of the input convolution.")
    activation: Literal["tanh", "leaky-relu"] = Field(
        "tanh", description="Activation of the candidate state. Only `tanh` bounds the state over a long horizon."
    )


class ConvGRU(RecurrentNetwork[list[Tensor]]):
    """A stack of convolutional GRU cells."""

    def __init__(self, shapes: Shapes, settings: ConvGRUSettings) -> None:
        super().__init__(shapes, settings, settings.width)
        self.settings = settings
        self.cells = nn.ModuleList(
            ConvGRUCell(
                GateConvolution(inputs, 3 * settings.width, settings.input_kernel_size, norm=settings.layer_norm),
                self.build_state_transition(inputs),
                torch.tanh if settings.activation == "tanh" else apply_leaky_relu,
            )
            for inputs in [self.inputs, *[settings.width] * (settings.layers - 1)]
        )

    def build_state_transition(self, inputs: int) -> nn.Module:
        """Build the state-to-state transform of a layer with `inputs` input channels."""
        return ConvTransition(self.settings.width, self.settings.kernel_size, norm=self.settings.layer_norm)

    def initial_state(self, frame: Tensor) -> list[Tensor]:
        return [make_zero_state(frame, self.settings.width)] * len(self.cells)

    def step(self, frame: Tensor, state: list[Tensor], losses: AuxiliaryLosses) -> list[Tensor]:
        outputs = [frame]
        for cell, hidden in zip(self.cells, state, strict=True):
            outputs.append(cell(outputs[-1], hidden))
        return outputs[1:]

    def decode(self, state: list[Tensor], losses: AuxiliaryLosses) -> Tensor:
        return state[-1]


def get_moving_mnist_plus_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return Shi et al.'s MovingMNIST++ options. Their three layers use three scales; here all use the middle one."""
    sizes = {"patch": 2, "layers": 3, "width": 96, "activation": "leaky-relu"}
    return {
        **PUBLISHED_OPTIONS,
        **sizes,
        "batch_size": 4,
        "learning_rate": 1e-4,
        "clip_norm": 1.0,
        "max_steps": 200_000,
    }


ARCHITECTURE = Architecture(ConvGRU, ConvGRUSettings, {"auto": get_auto_preset, "paper": get_moving_mnist_plus_preset})
