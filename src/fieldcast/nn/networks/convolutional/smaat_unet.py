"""SmaAt-UNet, the small attention U-Net (Trebing et al., 2021)."""

from itertools import pairwise
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from fieldcast.nn.architecture import PUBLISHED_OPTIONS, Architecture, ProblemSize
from fieldcast.nn.layers.attention import CBAM
from fieldcast.nn.layers.convolution import Depthwise
from fieldcast.nn.layers.normalization import BatchNorm
from fieldcast.nn.layers.periodic_padding import BilinearUpsample, PeriodicAxes, apply_periodic
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.convolutional.unet import UNetBase, UNetBaseSettings, choose_unet_sizes
from fieldcast.nn.ops.kernel import to_channels_first, to_channels_last
from fieldcast.nn.ops.precision import get_compute_dtype


class SmaAtUNetSettings(UNetBaseSettings):
    """Settings of `SmaAtUNet`. The defaults are the paper's."""

    kernels: int = Field(2, ge=1, le=8, description="Depthwise kernels for each channel.")
    reduction: int = Field(16, ge=1, le=256, description="Reduction ratio of the channel attention's hidden layer.")


class SeparableConvolution(nn.Module):
    """A depthwise 3 x 3 convolution with `kernels` filters per channel, then channel mixing, batch norm and ReLU."""

    def __init__(self, inputs: int, outputs: int, kernels: int, periodic_axes: PeriodicAxes) -> None:
        super().__init__()
        self.kernels, self.periodic_axes = kernels, periodic_axes
        self.depthwise = Depthwise(kernels * inputs, 3)
        # On coarse grids, a linear layer is faster than a 1 x 1 convolution.
        self.output_projection = nn.Linear(kernels * inputs, outputs, bias=False)
        self.norm = BatchNorm(outputs)
        for parameter in self.parameters():
            if parameter.ndim > 1:  # with torch's smaller default, the initial running variance would be too large
                nn.init.kaiming_normal_(parameter, nonlinearity="linear")

    def forward(self, features: Tensor) -> Tensor:
        features = features.to(get_compute_dtype(features))
        return self.norm(apply_periodic(self._convolve, features, self.periodic_axes)).relu_()

    def _convolve(self, features: Tensor) -> Tensor:
        filtered = self.depthwise(torch.cat([features] * self.kernels, 1))
        return to_channels_first(self.output_projection(to_channels_last(filtered)))


class SmaAtUNet(UNetBase):
    """Separable convolutions, with CBAM on each skip and the bottom level. The encoder uses the ungated features.

    Unlike a transposed convolution, interpolation cannot halve the channels, so the level below halves them.
    """

    def __init__(self, shapes: Shapes, settings: SmaAtUNetSettings) -> None:
        def build_level(*widths: int) -> nn.Module:
            return nn.Sequential(
                *(SeparableConvolution(*pair, settings.kernels, shapes.wraps) for pair in pairwise(widths))
            )

        skip_widths = [settings.width << halvings for halvings in range(settings.depth)]
        widths = [*skip_widths, skip_widths[-1]]
        super().__init__(
            shapes,
            settings.width,
            encoder=[build_level(inputs, width, width) for inputs, width in pairwise([shapes.stacked, *widths])],
            gates=[CBAM(width, settings.reduction, shapes.wraps) for width in widths],
            upsamplers=[BilinearUpsample(shapes.wraps) for _ in skip_widths],
            decoder=[
                build_level(2 * width, width, finer_width)
                for finer_width, width in pairwise([settings.width, *skip_widths])
            ],
        )


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return choose_unet_sizes(problem_size) | {"reduction": 4}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return {**PUBLISHED_OPTIONS, "batch_size": 16, "learning_rate": 1e-3, "epochs": 200, "patience": 15}


ARCHITECTURE = Architecture(SmaAtUNet, SmaAtUNetSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
