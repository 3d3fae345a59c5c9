"""U-Net (Ronneberger et al., 2015), with the steps as channels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.core.config import Settings
from fieldcast.nn.architecture import PUBLISHED_OPTIONS, Architecture, ProblemSize
from fieldcast.nn.layers.convolution import Head
from fieldcast.nn.layers.normalization import BatchNorm
from fieldcast.nn.layers.periodic_padding import PeriodicConvolution
from fieldcast.nn.layers.series import concatenate_features
from fieldcast.nn.layers.warping import DeformableConvolution
from fieldcast.nn.network import Batch, Network, Prediction, Shapes
from fieldcast.nn.ops.kernel import to_channels_first


class UNetBaseSettings(Settings):
    """Sizes shared by all U-shaped networks."""

    width: int = Field(64, ge=1, le=512, description="Channels at full resolution. Each halving doubles them.")
    depth: int = Field(4, ge=1, le=6, description="How many times the grid is halved.")


class UNetSettings(UNetBaseSettings):
    """Settings of `UNet`. The defaults are the paper's."""

    norm: bool = Field(False, description="Batch normalization after each convolution.")
    deformable: bool = Field(
        False, description="Make each level's second convolution deformable, with learned per-cell offsets. Slower."
    )


class UNetBase(Network):
    """An encoder with max pooling, and a decoder whose levels concatenate the upsampled features with a skip.

    Every sequence of modules is ordered from the finest level to the coarsest. `gates` transform the decoder's inputs.
    """

    wraps = True

    def __init__(
        self,
        shapes: Shapes,
        width: int,
        *,
        encoder: Sequence[nn.Module],
        gates: Sequence[nn.Module],
        upsamplers: Sequence[nn.Module],
        decoder: Sequence[nn.Module],
    ) -> None:
        super().__init__()
        self.horizon, self.stride = shapes.horizon, 2 ** len(decoder)
        self.encoder, self.gates = nn.ModuleList(encoder), nn.ModuleList(gates)
        self.upsamplers, self.decoder = nn.ModuleList(upsamplers), nn.ModuleList(decoder)
        self.head = Head(width, shapes.horizon * shapes.outputs)

    def forward(self, batch: Batch) -> Prediction:
        features = to_channels_first(concatenate_features(batch.history, batch.known, batch.static))
        skips: list[Tensor] = []
        for level, gate in zip(self.encoder, self.gates, strict=True):
            features = level(functional.max_pool2d(features, 2) if skips else features)
            skips.append(gate(features))
        features = skips.pop()
        for upsample, level in zip(reversed(self.upsamplers), reversed(self.decoder), strict=True):
            features = level(torch.cat([skips.pop(), upsample(features)], 1))
        return Prediction(self.head(features).unflatten(1, (self.horizon, -1)))


class UNet(UNetBase):
    """Two 3 x 3 convolutions per level. The 2 x 2 transposed convolutions never cross a periodic boundary."""

    def __init__(self, shapes: Shapes, settings: UNetSettings) -> None:
        def build_layer(
            convolution_class: type[PeriodicConvolution | DeformableConvolution], inputs: int, outputs: int
        ) -> nn.Module:
            convolution = convolution_class(inputs, outputs, shapes.wraps, bias=not settings.norm)
            if settings.norm:
                return nn.Sequential(convolution, BatchNorm(outputs), nn.ReLU(inplace=True))
            nn.init.kaiming_normal_(convolution.weight)  # preserves the variance, as there is no normalization layer
            return nn.Sequential(convolution, nn.ReLU(inplace=True))

        def build_level(inputs: int, outputs: int) -> nn.Module:
            second_class = DeformableConvolution if settings.deformable else PeriodicConvolution
            return nn.Sequential(
                build_layer(PeriodicConvolution, inputs, outputs), build_layer(second_class, outputs, outputs)
            )

        widths = [settings.width << halvings for halvings in range(settings.depth + 1)]
        super().__init__(
            shapes,
            settings.width,
            encoder=[build_level(*pair) for pair in pairwise([shapes.stacked, *widths])],
            gates=[nn.Identity() for _ in widths],
            upsamplers=[nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in widths[:-1]],
            decoder=[build_level(2 * width, width) for width in widths[:-1]],
        )


def choose_unet_sizes(problem_size: ProblemSize) -> dict[str, Any]:
    """Choose depth and width. A large grid gets one more level, and half the width if there is no accelerator."""
    is_large_grid = max(problem_size.grid) > 64
    return {
        "depth": 3 if is_large_grid else 2,
        "width": 16 if is_large_grid and not problem_size.has_accelerator else 32,
    }


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return choose_unet_sizes(problem_size) | {"norm": True}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return generic forecasting options, because the paper trains single-image segmentation with SGD."""
    return {**PUBLISHED_OPTIONS, "batch_size": 16, "learning_rate": 1e-4, "patience": 15}


ARCHITECTURE = Architecture(UNet, UNetSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
