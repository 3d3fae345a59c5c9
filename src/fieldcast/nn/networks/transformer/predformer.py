"""PredFormer (Tang et al., 2024): gated transformer blocks that alternate between temporal and spatial attention."""

from typing import Any, Literal

from pydantic import Field
from torch import nn

from fieldcast.nn.architecture import PUBLISHED_OPTIONS, Architecture, ProblemSize
from fieldcast.nn.layers.patches import LeadHead
from fieldcast.nn.layers.transformer import TokenGrouping
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.transformer.base import (
    SPACE,
    TIME,
    IsotropicTransformer,
    TransformerSettings,
    get_auto_preset,
)


class PredFormerSettings(TransformerSettings):
    """Settings of `PredFormer`. The defaults are the Moving MNIST network of 8 quadruplet layers."""

    patch: int = Field(8, ge=1, le=64, description=TransformerSettings.model_fields["patch"].description)
    layers: int = Field(8, ge=1, le=64, description="Layers, each with a block for every t and s of the variant.")
    variant: Literal["ts", "st", "tst", "sts", "tsst", "stts", "fac-ts", "fac-st", "full"] = Field(
        "tsst",
        description="A layer's blocks: t attends along time, and s across space. fac- puts all blocks of one kind "
        "before all of the other. full has one block a layer, over all tokens.",
    )
    framewise: bool = Field(
        True, description="Where history equals horizon, decode each lead from the tokens of one step, and not of all."
    )

    @property
    def groupings(self) -> list[TokenGrouping]:
        """The token grouping of each block, in order."""
        if self.variant == "full":
            return [TokenGrouping()] * self.layers
        layer: list[TokenGrouping] = [{"t": TIME, "s": SPACE}[letter] for letter in self.variant.removeprefix("fac-")]
        if self.variant.startswith("fac-"):
            return [grouping for grouping in layer for _ in range(self.layers)]
        return layer * self.layers


class PredFormer(IsotropicTransformer):
    """Each block has a SwiGLU feed-forward network and a normalized output. The final norm serves the last block."""

    def __init__(self, shapes: Shapes, settings: PredFormerSettings) -> None:
        blocks: list[nn.Module] = []
        for grouping in settings.groupings:
            blocks += [settings.build_block(grouping, gated=True), nn.LayerNorm(settings.width)]
        super().__init__(shapes, settings, blocks[:-1])
        if settings.framewise and shapes.history == shapes.horizon:
            self.head = LeadHead(settings.width, shapes, settings.patch)  # as in the paper: step n gives lead n


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_auto_preset(problem_size) | {"layers": 1, "variant": "tst", "framewise": False}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    training_options = {
        "batch_size": 16,
        "learning_rate": 1e-3,
        "weight_decay": 0.01,
        "schedule": "one-cycle",
        "epochs": 2000,
    }
    return {**PUBLISHED_OPTIONS, **training_options}


ARCHITECTURE = Architecture(PredFormer, PredFormerSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
