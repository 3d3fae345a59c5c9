"""DDPM's U-Net (Ho et al., 2020): residual blocks conditioned on the noise level."""

from itertools import pairwise
from math import gcd

from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.layers.attention import Residual
from fieldcast.nn.layers.convolution import Pointwise
from fieldcast.nn.layers.periodic_padding import PeriodicAxes, PeriodicConvolution
from fieldcast.nn.layers.transformer import SelfAttention, TokenGrouping
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.generative.noise_embedding import Modulation
from fieldcast.nn.networks.generative.settings import DenoiserSettings
from fieldcast.nn.ops.kernel import to_channels_first, to_channels_last


class ConditionedResidualBlock(nn.Module):
    """Two convolutions with noise level modulation between them, and a residual connection."""

    def __init__(self, width: int, periodic_axes: PeriodicAxes, norm: bool) -> None:
        super().__init__()
        input_norm, hidden_norm = (
            nn.GroupNorm(gcd(32, width, width // 2), width) if norm else nn.Identity() for _ in range(2)
        )
        self.first = nn.Sequential(input_norm, nn.SiLU(), PeriodicConvolution(width, width, periodic_axes), hidden_norm)
        self.modulation = Modulation(width)
        self.second = nn.Sequential(nn.SiLU(), PeriodicConvolution(width, width, periodic_axes))

    def forward(self, features: Tensor, level_embedding: Tensor) -> Tensor:
        modulated = self.modulation(to_channels_last(self.first(features)), level_embedding)
        return features + self.second(to_channels_first(modulated))


class ConditionedBlockStack(nn.ModuleList):
    """The residual blocks at one resolution, applied in sequence."""

    def forward(self, features: Tensor, level_embedding: Tensor) -> Tensor:
        for block in self:
            features = block(features, level_embedding)
        return features


class DiffusionUNet(nn.Module):
    """Maps (batch, y, x, input) to (batch, y, x, width). All coarser levels are twice as wide as the finest."""

    patch = 1

    def __init__(self, shapes: Shapes, settings: DenoiserSettings) -> None:
        super().__init__()

        def build_level(width: int) -> ConditionedBlockStack:
            return ConditionedBlockStack(
                ConditionedResidualBlock(width, shapes.wraps, settings.norm) for _ in range(settings.blocks)
            )

        self.stride, widths = 2**settings.depth, [settings.width] + [2 * settings.width] * settings.depth
        self.stem = PeriodicConvolution(shapes.stacked, settings.width, shapes.wraps)
        self.encoder, self.decoder = (nn.ModuleList(map(build_level, widths[:-1])) for _ in range(2))
        self.down = nn.ModuleList(Pointwise(fine, coarse) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(Pointwise(coarse, fine) for fine, coarse in pairwise(widths))
        self.middle, self.attention = build_level(widths[-1]), None
        if settings.attention:
            attention = SelfAttention(widths[-1], settings.get_head_count(widths[-1]), TokenGrouping())
            self.attention = Residual(nn.LayerNorm(widths[-1]), attention)

    def forward(self, cells: Tensor, level_embedding: Tensor) -> Tensor:
        features, skips = self.stem(to_channels_first(cells)), []
        for level, down in zip(self.encoder, self.down, strict=True):
            skips.append(level(features, level_embedding))
            features = down(functional.avg_pool2d(skips[-1], 2))
        features = self.middle(features, level_embedding)
        if self.attention is not None:
            features = to_channels_first(self.attention(to_channels_last(features)))
        for level, up in zip(reversed(self.decoder), reversed(self.up), strict=True):
            features = level(skips.pop() + functional.interpolate(up(features), scale_factor=2), level_embedding)
        return to_channels_last(features)
