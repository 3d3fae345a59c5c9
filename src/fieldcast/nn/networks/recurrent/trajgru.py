"""TrajGRU (Shi et al., 2017): a ConvGRU whose recurrent connections move with the field."""

from typing import Any

from pydantic import Field
from torch import nn

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.special_cells import TrajectoryTransition
from fieldcast.nn.networks.recurrent.base import KernelSize
from fieldcast.nn.networks.recurrent.convgru import ConvGRU, ConvGRUSettings, get_moving_mnist_plus_preset
from fieldcast.nn.networks.recurrent.stack import get_auto_preset


class TrajGRUSettings(ConvGRUSettings):
    """Settings of `TrajGRU`."""

    kernel_size: KernelSize = Field(5, description="Kernel size of the structure-generating network.")
    links: int = Field(13, ge=1, le=64, description="Number of locations from which a cell reads the previous state.")
    flow_width: int = Field(32, ge=1, le=256, description="Hidden channels of the structure-generating network.")


class TrajGRU(ConvGRU):
    """A ConvGRU whose state-to-state transform warps the state along learned flows."""

    settings: TrajGRUSettings

    def build_state_transition(self, inputs: int) -> nn.Module:
        settings = self.settings
        sizes = inputs, settings.width, settings.kernel_size
        return TrajectoryTransition(
            *sizes, links=settings.links, flow_width=settings.flow_width, norm=settings.layer_norm
        )


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_auto_preset(problem_size) | {"links": 3, "flow_width": 16}


ARCHITECTURE = Architecture(TrajGRU, TrajGRUSettings, {"auto": _get_auto_preset, "paper": get_moving_mnist_plus_preset})
