"""The Video Swin Transformer (Liu et al., 2022): attention in shifted 3D windows, with patch merging between stages."""

from typing import Annotated, Any

from pydantic import Field
from torch import nn

from fieldcast.core.config import TupleOf
from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.patches import Framewise, Pyramid, build_patch_merging
from fieldcast.nn.layers.transformer import WindowGrouping
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.transformer.base import get_auto_preset
from fieldcast.nn.networks.transformer.hierarchical import (
    HierarchicalSettings,
    VideoBackbone,
    get_cosine_schedule_options,
)


class VideoSwinSettings(HierarchicalSettings):
    """Settings of `VideoSwin`."""

    width: int = Field(96, ge=1, le=4096, description="Channels of a token, doubled by each merging.")
    heads: int = Field(3, ge=1, le=64, description="Attention heads, doubled by each merging.")
    frames: int = Field(2, ge=1, le=64, description="The steps that make a token.")
    window: TupleOf[Annotated[int, Field(ge=1, le=16)]] = Field(
        (8, 7, 7), min_length=3, max_length=3, description="A window's sides along time, y and x, in tokens."
    )
    locality: float = Field(0, ge=0, description="Initial attention bias of each head toward one neighboring token.")


class VideoSwin(VideoBackbone):
    """A video backbone of shifted-window attention blocks."""

    def __init__(self, shapes: Shapes, settings: VideoSwinSettings) -> None:
        levels = range(len(settings.depths))
        pyramid = Pyramid(
            [_build_stage(settings, level) for level in levels], [settings.width << level for level in levels]
        )
        super().__init__(shapes, settings, settings.frames, pyramid)


def _build_stage(settings: VideoSwinSettings, level: int) -> nn.Module:
    """Build a stage. Patch merging is spatial only. Every second block shifts its windows, including along time."""
    stage = nn.Sequential(Framewise(build_patch_merging(settings.width << level - 1)) if level else nn.Identity())
    for index, block_settings in enumerate(settings.get_stage_settings(level)):
        windows = WindowGrouping(
            block_settings.window,
            block_settings.heads << level,
            shifted=index % 2 == 1,
            locality=block_settings.locality,
        )
        stage.append(block_settings.build_block(windows, 1 << level))
    return stage


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_auto_preset(problem_size) | {"depths": (2, 2), "window": (2, 4, 4), "locality": 2}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the options of Swin-T on Kinetics, at the learning rate of its randomly initialized layers."""
    return get_cosine_schedule_options(1e-3, 0.02, 64, 30) | {"depths": (2, 2, 6, 2), "drop_path": 0.1}


ARCHITECTURE = Architecture(VideoSwin, VideoSwinSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
