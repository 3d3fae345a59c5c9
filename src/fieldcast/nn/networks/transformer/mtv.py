"""MTV, the multiview transformer (Yan et al., 2022): an encoder for each tubelet length, fused across the views."""

from itertools import pairwise
from typing import Any

import torch
from einops import rearrange
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.patches import PatchHead, TubeletEmbedding
from fieldcast.nn.layers.transformer import CrossAttention
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.transformer.base import (
    SPACE,
    TIME,
    TransformerNetwork,
    ViTSettings,
    get_auto_preset,
    get_kinetics_options,
)


class MTVSettings(ViTSettings):
    """Settings of `MTV`. The defaults are MTV-B: ViT-Base on tubelets of 2 steps, Small on 4 and Tiny on 8."""

    tubelet: int = Field(2, ge=1, le=64, description="The steps that a token of the finest view spans.")
    views: int = Field(3, ge=2, le=6, description="Views. Each doubles the tubelet length and halves the width.")
    global_layers: int = Field(12, ge=1, le=64, description="Layers of the encoder that reads all views.")


class CrossViewAttention(nn.Module):
    """A coarser view's tokens attend to those of the next finer view that cover the same steps."""

    def __init__(self, width: int, heads: int, finer_width: int) -> None:
        super().__init__()
        self.norm, self.finer_norm = nn.LayerNorm(width), nn.LayerNorm(finer_width)
        self.attention = CrossAttention(width, heads, finer_width)

    def forward(self, tokens: Tensor, finer: Tensor) -> Tensor:
        # Views are aligned at the latest step, so only the oldest tubelet can be unpaired.
        finer = functional.pad(self.finer_norm(finer), (0, 0, 0, 0, 0, 0, finer.shape[1] % 2, 0))
        pairs = rearrange(finer, "b (t pair) y x w -> b t (pair y x) w", pair=2)
        return tokens + self.attention(self.norm(tokens).flatten(2, 3), pairs).view(tokens.shape)


class MTV(TransformerNetwork):
    """Views, finest first, each attend across space and are fused before the middle and last layers.

    The global encoder attends along time. The paper gives it the views' concatenated class tokens; here it receives the
    concatenated tokens of each location.
    """

    def __init__(self, shapes: Shapes, settings: MTVSettings) -> None:
        super().__init__(settings)
        scales = [0.5**view for view in range(settings.views)]
        sizes = [settings.scale_sizes(scale) for scale in scales]
        widths = [width for width, _ in sizes]
        self.embeddings = nn.ModuleList(
            TubeletEmbedding(
                shapes, settings.patch, width, frames=settings.tubelet << view, overlap=settings.patch_overlap
            )
            for view, width in enumerate(widths)
        )
        self.views = nn.ModuleList(
            nn.ModuleList(layer.build_block(SPACE, scale) for layer in settings.get_layer_settings())
            for scale in scales
        )
        self.fusions = nn.ModuleDict()
        for layer in sorted({(settings.layers - 1) // 2, settings.layers - 1}):
            fusions = (CrossViewAttention(*size, finer) for (finer, _), size in pairwise(sizes))
            self.fusions[str(layer)] = nn.ModuleList(fusions)
        self.norms = nn.ModuleList(map(nn.LayerNorm, widths))
        self.global_encoder = _build_global_encoder(settings, sum(widths))
        self.head = PatchHead(-(-shapes.history // settings.tubelet) * sum(widths), shapes, settings.patch)

    def forecast(self, batch: Batch) -> Tensor:
        views = [embedding(batch) for embedding in self.embeddings]
        for layer, blocks in enumerate(zip(*self.views, strict=True)):
            if str(layer) in self.fusions:
                fusions = self.fusions[str(layer)].children()
                views[1:] = [fuse(view, finer) for fuse, (finer, view) in zip(fusions, pairwise(views), strict=True)]
            views = [block(view) for block, view in zip(blocks, views, strict=True)]
        steps = views[0].shape[1]
        aligned = [
            norm(view).repeat_interleave(1 << index, 1)[:, -steps:]
            for index, (norm, view) in enumerate(zip(self.norms, views, strict=True))
        ]
        return self.head(self.global_encoder(torch.cat(aligned, -1)))


def _build_global_encoder(settings: MTVSettings, width: int) -> nn.Module:
    """Build an encoder as wide as all views together, with feed-forward layers as wide as the finest view's."""
    scale = width / settings.width
    encoder_settings = settings.model_copy(
        update={"mlp_ratio": settings.mlp_ratio / scale, "layers": settings.global_layers}
    )
    return nn.Sequential(
        *(layer.build_block(TIME, scale) for layer in encoder_settings.get_layer_settings()), nn.LayerNorm(width)
    )


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_auto_preset(problem_size) | {"views": 2, "layers": 1, "global_layers": 1}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_kinetics_options(epochs=30, batch_size=64) | {"clip_norm": 1, "drop_path": 0.1}


ARCHITECTURE = Architecture(MTV, MTVSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
