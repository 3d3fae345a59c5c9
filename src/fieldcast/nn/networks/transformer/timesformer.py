"""TimeSformer (Bertasius et al., 2021), with divided space-time attention."""

from typing import Any

from torch import nn

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.transformer import DividedBlock, SelfAttention
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.transformer.base import (
    SPACE,
    TIME,
    IsotropicTransformer,
    ViTSettings,
    get_auto_preset,
    get_kinetics_options,
)


class TimeSformer(IsotropicTransformer):
    """In each block, a token attends to all steps of its location and then to all locations of its step."""

    def __init__(self, shapes: Shapes, settings: ViTSettings) -> None:
        super().__init__(shapes, settings, map(_build_block, settings.get_layer_settings()))


def _build_block(settings: ViTSettings) -> DividedBlock:
    """Build a divided attention block. As published, temporal attention is followed by an extra linear layer."""
    time_attention = nn.Sequential(
        SelfAttention(settings.width, settings.heads, TIME), nn.Linear(settings.width, settings.width)
    )
    return DividedBlock(time_attention, settings.build_block(SPACE))


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_auto_preset(problem_size) | {"layers": 2}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_kinetics_options(epochs=15, batch_size=16) | {"drop_path": 0.1}


ARCHITECTURE = Architecture(TimeSformer, ViTSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
