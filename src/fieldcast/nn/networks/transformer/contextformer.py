"""Contextformer (Benson et al., 2024): a pyramid vision transformer on each frame, then attention along time."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from fieldcast.nn.architecture import PUBLISHED_OPTIONS, Architecture, ProblemSize
from fieldcast.nn.layers.convolution import Depthwise
from fieldcast.nn.layers.patches import (
    LeadHead,
    LeadTokens,
    Pyramid,
    TubeletEmbedding,
    build_downsampler,
    compute_sinusoidal_encoding,
    wrap_framewise,
)
from fieldcast.nn.layers.transformer import AxialGrouping, CrossAttention
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.transformer.base import get_auto_preset
from fieldcast.nn.networks.transformer.hierarchical import PVT_SCALES, HierarchicalSettings, HierarchicalTransformer


class ContextformerSettings(HierarchicalSettings):
    """Settings of `Contextformer`."""

    encoder_width: int = Field(32, ge=1, le=512, description="Channels of the encoder's first stage, and of its heads.")
    blocks: int = Field(3, ge=1, le=32, description="Blocks of attention along time.")


class SpatialReductionAttention(nn.Module):
    """A frame's tokens attend to a copy of that frame that is `ratio` times coarser (Wang et al., 2021)."""

    def __init__(self, width: int, heads: int, ratio: int) -> None:
        super().__init__()
        self.reduce = build_downsampler(width, width, ratio) if ratio > 1 else nn.Identity()
        self.attention = CrossAttention(width, heads)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.attention(tokens.flatten(2, 3), self.reduce(tokens).flatten(2, 3)).unflatten(2, tokens.shape[2:4])


class Contextformer(HierarchicalTransformer):
    """Each patch's series is its encoded frames, then one masked token per lead with that lead's known inputs.

    Attention along the series reconstructs the masked tokens, which are decoded as the forecast.
    """

    def __init__(self, shapes: Shapes, settings: ContextformerSettings) -> None:
        super().__init__(settings)
        patch, width, encoder_width = settings.patch, settings.width, settings.encoder_width
        widths = [encoder_width * scale for scale in PVT_SCALES[: len(settings.depths)]]
        self.embedding = TubeletEmbedding(
            replace(shapes, known=0), patch, encoder_width, overlap=settings.patch_overlap, positions=False
        )
        self.encoder = Pyramid([_build_stage(settings, widths, level) for level in range(len(widths))], widths, width)
        self.masked = LeadTokens(shapes, patch, width)
        self.temporal = nn.Sequential(*(settings.build_block(AxialGrouping(0)) for _ in range(settings.blocks)))
        self.hidden = nn.Sequential(nn.Linear(width, width), nn.GELU())
        self.head = LeadHead(width, shapes, patch)

    def forecast(self, batch: Batch) -> Tensor:
        frames = self.encoder(self.embedding(replace(batch, known=batch.known[:, :, :0])))
        series = torch.cat([frames, self.masked(batch.known)], 1)
        time_encoding = compute_sinusoidal_encoding((series.shape[1],), series.shape[-1], series.device)
        series = series + time_encoding[:, None, None]
        return self.head(self.hidden(self.temporal(series)[:, frames.shape[1] :]))


def _build_stage(settings: ContextformerSettings, widths: list[int], level: int) -> nn.Module:
    """Build a stage of PVTv2 (Wang et al., 2022), whose keys have the last stage's resolution.

    Patches overlap, depthwise convolutions replace position encodings, and the first two stages have twice the
    feed-forward ratio.
    """
    width, scale, ratio = widths[level], PVT_SCALES[level], 1 << len(widths) - 1 - level
    sizes = {"width": widths[0], "heads": 1, "mlp_ratio": settings.mlp_ratio * (2 if level < 2 else 1)}
    stage = nn.Sequential(build_downsampler(widths[level - 1], width, overlap=1) if level else nn.LayerNorm(width))
    for block_settings in settings.model_copy(update=sizes).get_stage_settings(level):
        stage.append(block_settings.build_block_with_mixer(SpatialReductionAttention(width, scale, ratio), scale))
        stage[-1].feed_forward.insert(1, wrap_framewise(Depthwise(width, 3)))  # type: ignore[operator,union-attr]
    return stage.append(nn.LayerNorm(width))


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    sizes = get_auto_preset(problem_size)
    return sizes | {"encoder_width": sizes["width"], "depths": (1, 1), "blocks": 2}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the options of the 6M-parameter model on GreenEarthNet."""
    training_options = {"learning_rate": 4e-5, "weight_decay": 0.01, "clip_norm": 1.0, "batch_size": 32, "epochs": 100}
    return {**PUBLISHED_OPTIONS, **training_options, "patch_overlap": 2}


ARCHITECTURE = Architecture(
    Contextformer, ContextformerSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset}
)
