"""Settings, base classes and presets shared by the transformers, including the experts' load-balancing loss."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from math import gcd, prod, sqrt
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from fieldcast.core.config import Settings
from fieldcast.nn.architecture import PUBLISHED_OPTIONS, ProblemSize
from fieldcast.nn.layers.patches import PatchHead, TubeletEmbedding
from fieldcast.nn.layers.transformer import (
    AxialGrouping,
    FeedForward,
    MixtureOfExperts,
    TokenGrouping,
    TransformerBlock,
)
from fieldcast.nn.network import Batch, Network, Prediction, Shapes

TIME, SPACE = AxialGrouping(0), AxialGrouping(1, 2)
"""Groupings of tokens over (time, y, x): all steps of one location, and all locations of one step."""


class TransformerSettings(Settings):
    """Settings shared by all transformers."""

    patch: int = Field(4, ge=1, le=64, description="The side of the patch of cells that makes a token.")
    patch_overlap: int = Field(0, ge=0, le=16, description="Cells around its patch that a token also reads.")
    width: int = Field(256, ge=1, le=4096, description="Channels of a token.")
    heads: int = Field(8, ge=1, le=64, description="Attention heads.")
    mlp_ratio: float = Field(4, gt=0, le=16, description="Ratio of the feed-forward width to the token width.")
    drop_path: float = Field(0, ge=0, lt=1, description="Probability that a training sample skips a residual branch.")
    experts: int = Field(1, ge=1, le=64, description="Experts per feed-forward layer. Above 1, it is a sparse mixture.")
    active_experts: int = Field(2, ge=1, le=64, description="Experts that a token is routed to; at most experts - 1.")
    balance_loss: float = Field(0.01, ge=0, description="Weight of the experts' load-balancing loss.")

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        if "heads" not in self.model_fields_set:  # the default head count adapts to the requested width
            self.__dict__["heads"] = gcd(self.heads, self.width)
        if self.width % self.heads:
            raise ValueError(f"width={self.width} should be a multiple of heads={self.heads}")
        return self

    def schedule_drop_path(self, layer_count: int) -> list[Self]:
        """Return per-layer settings whose stochastic depth grows linearly from 0 to `drop_path`."""
        rates = (self.drop_path * (layer / (layer_count - 1) if layer_count > 1 else 1) for layer in range(layer_count))
        return [self.model_copy(update={"drop_path": rate}) for rate in rates]

    def build_feed_forward(self, width: int, *, gated: bool = False) -> nn.Module:
        build_dense = partial(FeedForward, width, self.mlp_ratio, gated=gated)
        active_count = min(self.active_experts, self.experts - 1)
        return build_dense() if self.experts == 1 else MixtureOfExperts(width, build_dense, self.experts, active_count)

    def scale_sizes(self, scale: float) -> tuple[int, int]:
        """Return (width, heads) multiplied by `scale`, with fewer heads if needed to divide the width."""
        width = max(1, round(self.width * scale))
        return width, gcd(width, max(1, round(self.heads * scale)))

    def build_block(self, grouping: TokenGrouping, scale: float = 1, *, gated: bool = False) -> TransformerBlock:
        width, heads = self.scale_sizes(scale)
        return TransformerBlock(
            width, heads, grouping, self.build_feed_forward(width, gated=gated), drop_path=self.drop_path
        )


class ViTSettings(TransformerSettings):
    """The defaults are ViT-Base (Dosovitskiy et al., 2021), which the video classifiers start from."""

    patch: int = Field(16, ge=1, le=64, description=TransformerSettings.model_fields["patch"].description)
    width: int = Field(768, ge=1, le=4096, description=TransformerSettings.model_fields["width"].description)
    heads: int = Field(12, ge=1, le=64, description=TransformerSettings.model_fields["heads"].description)
    layers: int = Field(12, ge=1, le=64, description="Layers of the encoder.")

    def get_layer_settings(self) -> list[Self]:
        return self.schedule_drop_path(self.layers)


class TransformerNetwork(Network):
    """Base class of the transformers. It adds the load-balancing loss of any mixture-of-experts layers."""

    patch_setting = "patch"

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        self.stride, self.balance_loss = settings.patch, settings.balance_loss

    @abstractmethod
    def forecast(self, batch: Batch) -> Tensor:
        """Return the float32 forecast, of shape (batch, horizon, outputs, y, x)."""

    def forward(self, batch: Batch) -> Prediction:
        value, imbalances = self.forecast(batch), []
        for module in self.modules():
            if isinstance(module, MixtureOfExperts) and module.load_balancing_loss is not None:
                imbalances.append(module.load_balancing_loss)
                module.load_balancing_loss = None
        return Prediction(value, {"balance": self.balance_loss * torch.stack(imbalances).mean()} if imbalances else {})


class IsotropicTransformer(TransformerNetwork):
    """Tubelets of `frames` steps pass through blocks of constant token count and width, then a linear head."""

    def __init__(
        self, shapes: Shapes, settings: TransformerSettings, blocks: Iterable[nn.Module], frames: int = 1
    ) -> None:
        super().__init__(settings)
        self.embedding = TubeletEmbedding(
            shapes, settings.patch, settings.width, frames=frames, overlap=settings.patch_overlap
        )
        self.blocks, self.norm = nn.Sequential(*blocks), nn.LayerNorm(settings.width)
        self.head = PatchHead(self.embedding.steps * settings.width, shapes, settings.patch)

    def forecast(self, batch: Batch) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(batch))))


def get_kinetics_options(epochs: int, batch_size: int) -> dict[str, Any]:
    """Return options for the video classifiers.

    They fine-tune ImageNet weights with SGD; this uses Adam from scratch.
    """
    return {
        **PUBLISHED_OPTIONS,
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": 1e-4,
        "schedule": "cosine",
    }


def get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return a size that trains in a minute on two cores, with about 128 tokens per frame.

    A long record and an accelerator give more tokens and a wider network.
    """
    patch = max(2, round(sqrt(prod(problem_size.grid) / (1024 if problem_size.is_large else 128))))
    sizes = {"width": 128, "heads": 8} if problem_size.is_large else {"width": 32, "heads": 2}
    return {"patch": min(patch, 16), "patch_overlap": 2, "mlp_ratio": 2, "weight_decay": 0.3, **sizes}
