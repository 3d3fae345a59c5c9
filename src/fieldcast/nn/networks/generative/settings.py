"""The settings and presets that diffusion and flow matching share."""

from math import gcd, prod
from typing import Any, Literal

from pydantic import Field

from fieldcast.core.config import Settings
from fieldcast.nn.architecture import PUBLISHED_OPTIONS, ProblemSize
from fieldcast.nn.networks.convolutional.unet import choose_unet_sizes
from fieldcast.nn.networks.transformer.base import get_auto_preset as get_transformer_preset


class DenoiserSettings(Settings):
    """Settings of the denoising network. The default sizes are those of DDPM's U-Net for CIFAR-10."""

    denoiser: Literal["unet", "transformer"] = Field("unet", description="The network. Stations need `transformer`.")
    width: int = Field(128, ge=1, le=2048, description="Channels of a token, or of the U-Net at full resolution.")
    depth: int = Field(3, ge=1, le=6, description="How many times the U-Net halves the grid.")
    blocks: int = Field(2, ge=1, le=8, description="The U-Net's residual blocks at each level, each way.")
    norm: bool = Field(True, description="Group normalization in the U-Net's blocks.")
    attention: bool = Field(True, description="Attention across the U-Net's coarsest level.")
    layers: int = Field(3, ge=1, le=64, description="The transformer's layers.")
    patch: int = Field(2, ge=1, le=64, description="The side of the patch of cells that makes a token.")
    heads: int = Field(4, ge=1, le=64, description="Attention heads; fewer if they don't divide the width.")
    draws: int = Field(8, ge=2, le=1000, multiple_of=2, description="Members used to estimate the mean and quantiles.")
    fill_share: float = Field(
        0.3, ge=0, lt=1, description="Fraction of the training windows used to learn imputation; 0 for none."
    )

    def get_head_count(self, width: int) -> int:
        """Return the largest divisor of `heads` that also divides `width`."""
        return gcd(self.heads, width)


def get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return a small network, since a forecast takes many passes.

    Resampled noise regularizes, so weight decay is low.
    """
    sizes = choose_unet_sizes(problem_size) if len(problem_size.grid) == 2 else {"width": 32}
    lightweight_options = {
        "blocks": 1,
        "norm": False,
        "attention": False,
        "patch": get_transformer_preset(problem_size)["patch"],
    }
    training_options = {"weight_decay": 0.1, "validate_every": 100, "epochs": 1000}
    return sizes | lightweight_options | training_options | _get_layout_options(problem_size)


def get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return DDPM's training options for CIFAR-10."""
    training_options = {
        "batch_size": 128,
        "learning_rate": 2e-4,
        "averaging": 0.9999,
        "clip_norm": 1.0,
        "zero_start": True,
    }
    return {**PUBLISHED_OPTIONS, **training_options, **_get_layout_options(problem_size)}


def _get_layout_options(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the overrides for station data, or an empty dict for a grid."""
    if len(problem_size.grid) == 2:
        return {}
    return {"denoiser": "transformer", "precision": "auto" if prod(problem_size.grid) >= 256 else "float32"}
