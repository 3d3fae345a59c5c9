"""Earthformer (Gao et al., 2022): a hierarchical encoder and decoder of cuboid attention, with global vectors."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.patches import (
    Framewise,
    LeadHead,
    LeadTokens,
    TubeletEmbedding,
    build_patch_merging,
    build_upsampler,
)
from fieldcast.nn.layers.transformer import (
    CuboidCrossAttentionBlock,
    GlobalCuboidBlock,
    TransformerBlock,
    WindowGrouping,
)
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.transformer.base import get_auto_preset
from fieldcast.nn.networks.transformer.hierarchical import (
    HierarchicalSettings,
    HierarchicalTransformer,
    get_cosine_schedule_options,
)


class EarthformerSettings(HierarchicalSettings):
    """Settings of `Earthformer`."""

    pattern: Literal["axial", "local-dilated"] = Field(
        "axial", description="The cuboids after those along time: along y then x, or compact squares then dilated ones."
    )
    cuboid: int = Field(32, ge=2, le=64, description="The longest side of a cuboid in space, in tokens.")
    global_vectors: int = Field(8, ge=1, le=64, description="Vectors that all of the encoder's cuboids read.")
    locality: float = Field(0, ge=0, description="Initial attention bias of each head toward one neighboring token.")

    def build_cuboid_blocks(self, steps: int, level: int, index: int) -> list[TransformerBlock]:
        """Build one repetition of the pattern. Cuboids shift at odd `index`, so that their borders move."""
        side, is_dilated = self.cuboid, self.pattern == "local-dilated"
        first_size, second_size = ((1, side, side),) * 2 if is_dilated else ((1, side, 1), (1, 1, side))
        block_settings, heads = self.get_stage_settings(level)[index], self.heads << level
        cuboids = (
            WindowGrouping(size, heads, shifted=index % 2 == 1, dilated=dilated, locality=self.locality)
            for size, dilated in [((steps, 1, 1), False), (first_size, False), (second_size, is_dilated)]
        )
        return [block_settings.build_block(grouping, 1 << level) for grouping in cuboids]


class EncoderStage(nn.Module):
    """Patch merging, followed by cuboid attention blocks with global vectors."""

    def __init__(self, shapes: Shapes, settings: EarthformerSettings, level: int) -> None:
        super().__init__()
        width, is_coarsest = settings.width << level, level == len(settings.depths) - 1
        self.merge = Framewise(build_patch_merging(width // 2)) if level else nn.Identity()
        self.up_projection = nn.Linear(width // 2, width) if level else nn.Identity()
        pattern_indices = range(settings.depths[level])
        blocks = [
            block for index in pattern_indices for block in settings.build_cuboid_blocks(shapes.history, level, index)
        ]
        # Nothing reads the vectors after the encoder's last block.
        self.blocks = nn.ModuleList(
            GlobalCuboidBlock(block, width, updates=not (is_coarsest and block is blocks[-1])) for block in blocks
        )

    def forward(self, tokens: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        tokens, vectors = self.merge(tokens), self.up_projection(vectors)
        for block in self.blocks:
            tokens, vectors = block(tokens, vectors)
        return tokens, vectors


class DecoderStage(nn.Module):
    """Alternates self-attention of the lead tokens with cross-attention to the encoder's tokens.

    The coarsest stage starts with cross-attention.
    """

    def __init__(self, shapes: Shapes, settings: EarthformerSettings, level: int) -> None:
        super().__init__()
        width = settings.width << level
        is_coarsest = level == len(settings.depths) - 1
        pattern_indices = range(settings.depths[level])
        self.leads = LeadTokens(shapes, settings.patch << level, width)
        self.refine = None if is_coarsest else build_upsampler(2 * width, width)
        self.blocks = nn.ModuleList(
            nn.Identity()
            if is_coarsest and not index
            else nn.Sequential(*settings.build_cuboid_blocks(shapes.horizon, level, index))
            for index in pattern_indices
        )
        self.cross_attention_blocks = nn.ModuleList(
            CuboidCrossAttentionBlock(width, settings.heads << level, settings.build_feed_forward(width))
            for _ in pattern_indices
        )

    def forward(self, coarser: Tensor | None, memory: Tensor, known: Tensor) -> Tensor:
        tokens = self.leads(known) if self.refine is None else self.leads(known) + self.refine(coarser)
        for blocks, cross_attention in zip(self.blocks, self.cross_attention_blocks, strict=True):
            tokens = cross_attention(blocks(tokens), memory)
        return tokens


class Earthformer(HierarchicalTransformer):
    """A hierarchical encoder, and a decoder that generates all leads at once from the coarsest grid to the finest."""

    def __init__(self, shapes: Shapes, settings: EarthformerSettings) -> None:
        super().__init__(settings)
        levels = range(len(settings.depths))
        self.embedding = TubeletEmbedding(shapes, settings.patch, settings.width, overlap=settings.patch_overlap)
        self.vectors = nn.Parameter(0.02 * torch.randn(settings.global_vectors, settings.width))
        self.encoder = nn.ModuleList(EncoderStage(shapes, settings, level) for level in levels)
        self.decoder = nn.ModuleList(DecoderStage(shapes, settings, level) for level in reversed(levels))
        self.head = LeadHead(settings.width, shapes, settings.patch)

    def forecast(self, batch: Batch) -> Tensor:
        tokens, memories, lead_tokens = self.embedding(batch), [], None
        vectors = self.vectors.expand(len(tokens), -1, -1)
        for stage in self.encoder:
            tokens, vectors = stage(tokens, vectors)
            memories.append(tokens)
        for stage in self.decoder:
            lead_tokens = stage(lead_tokens, memories.pop(), batch.known)
        return self.head(lead_tokens)


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    cuboids = {"pattern": "local-dilated", "cuboid": 4, "global_vectors": 4, "locality": 2}
    return get_auto_preset(problem_size) | cuboids | {"depths": (1, 1)}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the paper's options for Moving MNIST."""
    sizes = {"patch": 2, "patch_overlap": 2, "width": 64, "heads": 4, "depths": (4, 4)}
    return get_cosine_schedule_options(1e-3, 1e-5, 32, 100) | sizes | {"clip_norm": 1.0, "patience": 20}


ARCHITECTURE = Architecture(Earthformer, EarthformerSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
