"""UniFormer (Li et al., 2022): one kind of block, with local attention in early stages and global attention later."""

from typing import Any

from pydantic import Field
from torch import Tensor, nn

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.convolution import Depthwise3d
from fieldcast.nn.layers.normalization import BatchNorm
from fieldcast.nn.layers.patches import Pyramid, build_downsampler, wrap_framewise
from fieldcast.nn.layers.transformer import TokenGrouping, TransformerBlock
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.transformer.base import get_auto_preset
from fieldcast.nn.networks.transformer.hierarchical import (
    PVT_SCALES,
    HierarchicalSettings,
    VideoBackbone,
    get_cosine_schedule_options,
)


class UniFormerSettings(HierarchicalSettings):
    """Settings of `UniFormer`."""

    frames: int = Field(2, ge=1, le=64, description="The steps that make a token.")
    local_stages: int = Field(2, ge=0, le=4, description="How many stages are local. The later ones are global.")
    radius: int = Field(2, ge=1, le=7, description="Radius of a local block along time, y and x, in tokens.")


class UniFormerBlock(nn.Module):
    """Adds the dynamic position embedding before `block`.

    The embedding is a depthwise convolution, whose zero padding encodes position on a grid of any size.
    """

    def __init__(self, width: int, block: TransformerBlock) -> None:
        super().__init__()
        self.position, self.block = Depthwise3d(width, 3), block

    def forward(self, tokens: Tensor) -> Tensor:
        return self.block(tokens + self.position(tokens))


class UniFormer(VideoBackbone):
    """A video backbone of local and then global UniFormer blocks."""

    def __init__(self, shapes: Shapes, settings: UniFormerSettings) -> None:
        levels = range(len(settings.depths))
        widths = [settings.width * PVT_SCALES[level] for level in levels]
        pyramid = Pyramid([_build_stage(settings, widths, level) for level in levels], widths)
        super().__init__(shapes, settings, settings.frames, pyramid)


def _build_stage(settings: UniFormerSettings, widths: list[int], level: int) -> nn.Module:
    width, scale = widths[level], PVT_SCALES[level]
    stage = nn.Sequential(build_downsampler(widths[level - 1], width) if level else nn.Identity())
    for block_settings in settings.get_stage_settings(level):
        if level < block_settings.local_stages:
            block = _build_local_block(block_settings, scale)
        else:
            block = block_settings.build_block(TokenGrouping(), scale)
        stage.append(UniFormerBlock(width, block))
    return stage


def _build_local_block(settings: UniFormerSettings, scale: int) -> TransformerBlock:
    """Build the local relation aggregator, with batch normalization.

    Each channel is a head whose affinities are learned per relative position and are independent of the tokens'
    content. They are therefore a depthwise convolution between the value and output projections.
    """
    width = settings.width * scale
    affinities = Depthwise3d(width, 2 * settings.radius + 1)
    block = settings.build_block_with_mixer(
        nn.Sequential(nn.Linear(width, width), affinities, nn.Linear(width, width)), scale
    )
    block.register_module("norm", wrap_framewise(BatchNorm(width)))
    block.feed_forward[0] = wrap_framewise(BatchNorm(width))
    return block


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_auto_preset(problem_size) | {"depths": (2, 2), "local_stages": 1, "radius": 1}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the options of UniFormer-S on Kinetics."""
    sizes = {"width": 64, "heads": 1, "depths": (3, 4, 8, 3), "drop_path": 0.1}
    return get_cosine_schedule_options(1e-4, 0.05, 32, 110) | sizes


ARCHITECTURE = Architecture(UniFormer, UniFormerSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
