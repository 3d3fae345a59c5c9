"""ViViT (Arnab et al., 2021): attention on tubelets, joint or factorized in one of three ways."""

from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.transformer import DividedBlock, SelfAttention, TokenGrouping, compute_attention
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.transformer.base import (
    SPACE,
    TIME,
    IsotropicTransformer,
    ViTSettings,
    get_auto_preset,
    get_kinetics_options,
)


class ViViTSettings(ViTSettings):
    """Settings of `ViViT`. The defaults are ViViT-B/16x2 with the factorized encoder."""

    tubelet: int = Field(2, ge=1, le=64, description="The steps that a token spans.")
    variant: Literal["joint", "encoder", "self-attention", "dot-product"] = Field(
        "encoder",
        description="What is factorized. joint: nothing. encoder: layers across space, then layers along time. "
        "self-attention: space and then time in each layer. dot-product: half of the heads for each.",
    )
    time_layers: int = Field(4, ge=1, le=64, description="Layers along time that end the factorized encoder.")

    @model_validator(mode="after")
    def _validate_even_heads(self) -> Self:
        if self.variant == "dot-product" and self.heads % 2:
            raise ValueError(f"heads={self.heads} should be even, for variant='dot-product' to halve them")
        return self


class ViViT(IsotropicTransformer):
    """A transformer on tubelets whose attention is factorized according to `variant`."""

    def __init__(self, shapes: Shapes, settings: ViViTSettings) -> None:
        blocks = [_build_block(layer) for layer in settings.get_layer_settings()]
        if settings.variant == "encoder":
            # The paper pools each step to one token here. A forecast needs every location, so each keeps its series.
            blocks += [nn.LayerNorm(settings.width), *(settings.build_block(TIME) for _ in range(settings.time_layers))]
        super().__init__(shapes, settings, blocks, settings.tubelet)


class FactorizedDotProductAttention(SelfAttention):
    """Half of the heads attend across space and half along time, with the parameters of one joint attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, TokenGrouping())

    def forward(self, tokens: Tensor) -> Tensor:
        axes, halves = tuple(tokens.shape[1:-1]), []
        for grouping, half in zip((SPACE, TIME), self.qkv_projection(tokens).chunk(2, -1), strict=True):
            query, key, value = grouping.split(half).chunk(3, -1)
            halves.append(grouping.join(compute_attention(query, key, value, self.heads // 2), axes))
        return self.output_projection(torch.cat(halves, -1))


def _build_block(settings: ViViTSettings) -> nn.Module:
    if settings.variant == "self-attention":
        return DividedBlock(SelfAttention(settings.width, settings.heads, SPACE), settings.build_block(TIME))
    block = settings.build_block(SPACE if settings.variant == "encoder" else TokenGrouping())
    if settings.variant == "dot-product":
        block.attention = FactorizedDotProductAttention(settings.width, settings.heads)
    return block


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_auto_preset(problem_size) | {"layers": 2, "time_layers": 1}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_kinetics_options(epochs=30, batch_size=64) | {"clip_norm": 1}


ARCHITECTURE = Architecture(ViViT, ViViTSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
