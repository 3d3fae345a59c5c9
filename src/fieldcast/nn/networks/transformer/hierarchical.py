"""Base classes of the hierarchical transformers, whose stages each halve the grid and increase the width."""

from typing import Annotated, Any, Self

from pydantic import Field
from torch import Tensor, nn

from fieldcast.core.config import TupleOf
from fieldcast.nn.architecture import PUBLISHED_OPTIONS
from fieldcast.nn.layers.patches import PatchHead, Pyramid, TubeletEmbedding
from fieldcast.nn.layers.transformer import TokenGrouping, TransformerBlock
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.transformer.base import TransformerNetwork, TransformerSettings

PVT_SCALES = (1, 2, 5, 8)
"""Each stage's width relative to the first, in the pyramid vision transformer and in UniFormer."""


class HierarchicalSettings(TransformerSettings):
    """Settings shared by the hierarchical transformers."""

    depths: TupleOf[Annotated[int, Field(ge=1, le=32)]] = Field(
        (2, 2, 2, 2),
        min_length=1,
        max_length=4,
        description="Blocks in each stage. Each stage after the first halves the grid and is wider.",
    )

    def get_stage_settings(self, level: int) -> list[Self]:
        """Return the settings of each block in stage `level`."""
        return self.schedule_drop_path(sum(self.depths))[sum(self.depths[:level]) :][: self.depths[level]]

    def build_block_with_mixer(self, mixer: nn.Module, scale: int) -> TransformerBlock:
        """Build a transformer block in which `mixer` replaces self-attention."""
        block = self.build_block(TokenGrouping(), scale)
        block.register_module("attention", mixer)
        return block


class HierarchicalTransformer(TransformerNetwork):
    """A transformer whose stride doubles with each stage after the first."""

    def __init__(self, settings: HierarchicalSettings) -> None:
        super().__init__(settings)
        self.stride <<= len(settings.depths) - 1
        self.min_side = 2 * self.stride  # attention requires more than one token


class VideoBackbone(HierarchicalTransformer):
    """Adapts a video classifier's stages to forecasting, with a tubelet embedding and a decoder with skips."""

    def __init__(self, shapes: Shapes, settings: HierarchicalSettings, frames: int, pyramid: Pyramid) -> None:
        super().__init__(settings)
        patch, width = settings.patch, settings.width
        self.embedding = TubeletEmbedding(
            shapes, patch, width, frames=frames, overlap=settings.patch_overlap, positions=False
        )
        self.norm, self.pyramid = nn.LayerNorm(width), pyramid
        self.head = PatchHead(self.embedding.steps * width, shapes, patch)

    def forecast(self, batch: Batch) -> Tensor:
        return self.head(self.pyramid(self.norm(self.embedding(batch))))


def get_cosine_schedule_options(
    learning_rate: float, weight_decay: float, batch_size: int, epochs: int
) -> dict[str, Any]:
    """Return options for AdamW with warm-up and cosine decay, approximated by the one-cycle schedule."""
    optimizer_options = {"learning_rate": learning_rate, "weight_decay": weight_decay, "schedule": "one-cycle"}
    return {**PUBLISHED_OPTIONS, **optimizer_options, "batch_size": batch_size, "epochs": epochs}
