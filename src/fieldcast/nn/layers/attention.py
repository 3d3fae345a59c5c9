"""Convolutional attention: VAN's large kernel and block, its variants in MSLKSTNet, TAU and SimVPv2, and CBAM."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.layers.convolution import Depthwise, Projection
from fieldcast.nn.layers.normalization import BatchNorm
from fieldcast.nn.layers.periodic_padding import PeriodicAxes, PeriodicConvolution
from fieldcast.nn.ops.gating import add_scaled, multiply_scaled, pool_mean_and_max
from fieldcast.nn.ops.kernel import to_channels_first, to_channels_last

_MIN_HIDDEN_UNITS = 4
"""With fewer units, all ReLUs of a narrow layer can be inactive at initialization."""


class ChannelConv1d(nn.Conv1d):
    """A size-3 convolution along the channels of (batch, channel), unrolled to avoid `Conv1d`'s call overhead."""

    bias: Tensor

    def __init__(self) -> None:
        super().__init__(1, 1, 3, padding=1)

    def forward(self, pooled: Tensor) -> Tensor:
        return (functional.pad(pooled, (1, 1)).unfold(1, 3, 1) * self.weight).sum(2) + self.bias


class TemporalEvolutionAttention(nn.Module):
    """Channel attention from mean (gradual) and max (abrupt) pooling: GTEA + ATEA in MSLKSTNet's equation 1."""

    def __init__(self, *, abrupt: bool = True) -> None:
        super().__init__()
        self.gradual = ChannelConv1d()
        self.abrupt = ChannelConv1d() if abrupt else None

    def forward(self, features: Tensor) -> Tensor:
        mean, peak = pool_mean_and_max(features)  # (batch, channel)
        weights = self.gradual(mean).sigmoid()
        return weights if self.abrupt is None else weights + self.abrupt(peak).sigmoid()


class SqueezeExcitation(nn.Sequential):
    """Channel attention from mean pooling and a bottleneck: TAU's dynamic attention."""

    def __init__(self, width: int, hidden: int = 16) -> None:
        squeeze, excite = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)
        super().__init__(squeeze, nn.ReLU(), excite, nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(pool_mean_and_max(features)[0])


class LargeKernelAttention(nn.Module):
    """Gates its input by a large kernel, factored into a local, a dilated and a 1 x 1 convolution.

    The defaults are VAN's. Several `local` sizes make it MSLKSTNet's MSSA. `temporal` gives a weight for each
    (sample, channel), as in MSLKSTNet's MSSTA and in TAU.
    """

    def __init__(
        self,
        width: int,
        *,
        local: tuple[int, ...] = (5,),
        wide: int = 7,
        dilation: int = 3,
        temporal: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.local = Depthwise(width, *local)
        self.wide = Depthwise(width, wide, dilation=dilation)
        self.output_projection = Projection(width, width)
        self.temporal = temporal

    def forward(self, features: Tensor) -> Tensor:
        spatial = self.output_projection(self.wide(self.local(features)))
        if self.temporal is None:
            return features * spatial
        return multiply_scaled(features, spatial, self.temporal(features))


class GatedAttention(nn.Module):
    """SimVPv2's gSTA: VAN's large kernel gives twice the channels, and the sigmoid of one half gates the other."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.local, self.wide = Depthwise(width, 5), Depthwise(width, 7, dilation=3)
        self.output_projection = Projection(width, 2 * width)

    def forward(self, features: Tensor) -> Tensor:
        projected = self.output_projection(self.wide(self.local(features)))
        return to_channels_first(functional.glu(to_channels_last(projected)))


class Residual(nn.Sequential):
    """Adds the output of its layers to their input."""

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class VANBlock(nn.Module):
    """The block of the Visual Attention Network (Guo et al., 2023), around any attention that keeps its shape.

    Each branch is scaled per channel, from `layer_scale`, so that a deep stack starts close to the identity.
    With `shortcut`, the attention's branch also passes on its normalized input, as in the authors' code.
    """

    def __init__(
        self,
        width: int,
        attention: nn.Module,
        *,
        mlp_ratio: float,
        dropout: float,
        layer_scale: float,
        shortcut: bool = False,
    ) -> None:
        super().__init__()
        hidden = max(1, round(width * mlp_ratio))
        layers = [Projection(width, width), nn.GELU(), attention, Projection(width, width)]
        self.attention = nn.Sequential(BatchNorm(width), *([Residual(*layers)] if shortcut else layers))
        self.feed_forward = nn.Sequential(
            BatchNorm(width),
            Projection(width, hidden),
            Depthwise(hidden, 3, gelu=True),
            nn.Dropout(dropout),
            Projection(hidden, width),
        )
        self.attention_scale = nn.Parameter(layer_scale * torch.ones(width))
        self.feed_forward_scale = nn.Parameter(layer_scale * torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        features = add_scaled(features, self.attention(features), self.attention_scale)
        return add_scaled(features, self.feed_forward(features), self.feed_forward_scale)


class CBAM(nn.Module):
    """The convolutional block attention module (Woo et al., 2018): a channel gate, then a spatial gate."""

    def __init__(self, width: int, reduction: int, periodic_axes: PeriodicAxes) -> None:
        super().__init__()
        hidden = max(_MIN_HIDDEN_UNITS, width // reduction)
        self.channels = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
        self.cells = nn.Sequential(PeriodicConvolution(2, 1, periodic_axes, 7, bias=False), BatchNorm(1))

    def forward(self, features: Tensor) -> Tensor:
        weights = self.channels(torch.stack(pool_mean_and_max(features))).sum(0).sigmoid()
        features = features * weights[:, :, None, None]
        summary = torch.stack([features.mean(1), features.max(1).values], 1)
        return features * self.cells(summary).sigmoid()
