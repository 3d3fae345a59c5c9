"""PredRNN (Wang et al., 2017), PredRNN++ (2018) and PredRNN-v2 (2022)."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.cells import CausalCell, SpatioTemporalCell, Zigzag, ZigzagState
from fieldcast.nn.layers.convolution import Pointwise
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses, RecurrentNetwork, make_zero_state
from fieldcast.nn.networks.recurrent.stack import StackSettings, get_auto_preset, get_paper_preset


class PredRNN(RecurrentNetwork[ZigzagState]):
    """A stack of spatiotemporal LSTM cells with a zigzag memory."""

    is_causal = False

    def __init__(self, shapes: Shapes, settings: StackSettings) -> None:
        super().__init__(shapes, settings, settings.width)
        cell = CausalCell if self.is_causal else SpatioTemporalCell
        sizes = self.inputs, settings.width, settings.layers, settings.kernel_size
        self.stack = Zigzag(cell, *sizes, norm=settings.layer_norm, highway=self.is_causal)

    def initial_state(self, frame: Tensor) -> ZigzagState:
        return self.stack.initial_state(make_zero_state(frame, self.stack.width))

    def step(self, frame: Tensor, state: ZigzagState, losses: AuxiliaryLosses) -> ZigzagState:
        return self.stack(frame, state)

    def decode(self, state: ZigzagState, losses: AuxiliaryLosses) -> Tensor:
        return state.top_hidden


class PredRNNPlusPlusSettings(StackSettings):
    """Settings of `PredRNNPlusPlus`."""

    layers: int = Field(4, ge=2, le=16, description="Cells, with the highway between the first two.")


class PredRNNPlusPlus(PredRNN):
    """PredRNN with Causal LSTM cells and a gradient highway."""

    is_causal = True


class PredRNNv2Settings(StackSettings):
    """Settings of `PredRNNv2`."""

    decoupling_loss: float = Field(0.1, gt=0, description="Weight of the two memory increments' cosine similarity.")


class PredRNNv2(PredRNN):
    """PredRNN with a decoupling loss that drives the two memories' increments to be orthogonal in each channel."""

    def __init__(self, shapes: Shapes, settings: PredRNNv2Settings) -> None:
        super().__init__(shapes, settings)
        self.decoupling_weight = settings.decoupling_loss
        self.projection = Pointwise(settings.width, settings.width, bias=False)

    def step(self, frame: Tensor, state: ZigzagState, losses: AuxiliaryLosses) -> ZigzagState:
        state = super().step(frame, state, losses)
        if losses.is_enabled:
            # Cosine similarity sums products, so each factor is scaled by the square root of the weight.
            sqrt_weights = losses.compute_cell_weights(frame).sqrt().repeat(len(state.increments), 1, 1, 1)
            temporal, spatial = (
                (self.projection(torch.cat(increments)) * sqrt_weights).flatten(2)
                for increments in zip(*state.increments, strict=True)
            )
            similarity = functional.cosine_similarity(temporal, spatial, dim=2)
            losses.add("decoupling", self.decoupling_weight * similarity.abs().mean())
        return state


def _get_plus_plus_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_paper_preset(problem_size) | {"learning_rate": 1e-4}


def _get_v2_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_paper_preset(problem_size) | {"sampling": "reverse"}


ARCHITECTURE = Architecture(PredRNN, StackSettings, {"auto": get_auto_preset, "paper": get_paper_preset})
PLUS_PLUS = Architecture(
    PredRNNPlusPlus, PredRNNPlusPlusSettings, {"auto": get_auto_preset, "paper": _get_plus_plus_paper_preset}
)
V2 = Architecture(PredRNNv2, PredRNNv2Settings, {"auto": get_auto_preset, "paper": _get_v2_paper_preset})
