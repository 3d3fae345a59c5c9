"""Convolutional layers. They use the custom CPU kernels where those apply, and torch's operators elsewhere."""

import math
from functools import reduce
from itertools import pairwise

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.ops.depthwise import convolve_depthwise
from fieldcast.nn.ops.kernel import can_use_custom_kernels, to_channels_first, to_channels_last
from fieldcast.nn.ops.normalization import apply_group_norm_silu
from fieldcast.nn.ops.precision import disable_autocast, get_compute_dtype


class Pointwise(nn.Conv2d):
    """A 1 x 1 convolution."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 1, bias=bias)


class Projection(Pointwise):
    """A 1 x 1 convolution for wide blocks, where it dominates the run time.

    In bfloat16 on the CPU it runs as a matrix product, whose weight gradient is 1.5 times as fast. In float32 it stays
    a convolution, since torch's matrix product is then much slower on some processors.
    """

    def forward(self, features: Tensor) -> Tensor:
        if not (can_use_custom_kernels(features) and get_compute_dtype(features) == torch.bfloat16):
            return super().forward(features)
        return to_channels_first(functional.linear(to_channels_last(features), self.weight.flatten(1), self.bias))


class Head(Pointwise):
    """An output layer that stays in full precision under autocast, since bfloat16 keeps only three digits."""

    def forward(self, features: Tensor) -> Tensor:
        # With few output channels, a matrix product is faster than torch's convolution.
        with disable_autocast(features):
            cells = to_channels_last(features).to(self.weight.dtype)
            return to_channels_first(functional.linear(cells, self.weight.flatten(1), self.bias))


class Depthwise(nn.Module):
    """A same-padded depthwise convolution. Several `kernel_sizes` divide the channels evenly, in order."""

    def __init__(self, width: int, *kernel_sizes: int, dilation: int = 1, gelu: bool = False) -> None:
        super().__init__()
        self.dilation, self.gelu = dilation, gelu
        group_size, remainder = divmod(width, len(kernel_sizes))
        self.group_sizes = [
            group_size + 1 if index < remainder else group_size for index in range(min(width, len(kernel_sizes)))
        ]
        self.scales = nn.ModuleList(
            nn.Conv2d(channels, channels, size, padding=dilation * (size // 2), dilation=dilation, groups=channels)
            for channels, size in zip(self.group_sizes, kernel_sizes, strict=False)
        )

    def forward(self, features: Tensor) -> Tensor:
        if can_use_custom_kernels(features):
            weights, biases = zip(*((scale.weight, scale.bias) for scale in self.scales), strict=True)
            return convolve_depthwise(features, weights, torch.cat(biases), dilation=self.dilation, gelu=self.gelu)
        parts = [scale(part) for scale, part in zip(self.scales, features.split(self.group_sizes, 1), strict=True)]
        output = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return functional.gelu(output) if self.gelu else output


class Depthwise3d(nn.Conv3d):
    """A zero-padded depthwise convolution of (batch, time, y, x, width) over a cube of odd `size`.

    The custom kernel is 2-D, so it runs once per time offset, and the shifted results are summed.
    """

    def __init__(self, width: int, size: int) -> None:
        super().__init__(width, width, size, padding=size // 2, groups=width)

    def forward(self, tokens: Tensor) -> Tensor:
        if not can_use_custom_kernels(tokens):
            return super().forward(tokens.movedim(-1, 1)).movedim(1, -1)
        steps, radius = tokens.shape[1], self.kernel_size[0] // 2
        padded = functional.pad(tokens.to(get_compute_dtype(tokens)), (0, 0, 0, 0, 0, 0, radius, radius))
        taps = self.weight.unbind(2)
        shifted = torch.cat([padded[:, tap : tap + steps] for tap in range(len(taps))], -1)
        bias = functional.pad(self.bias, (0, shifted.shape[-1] - len(self.weight)))  # type: ignore[arg-type]
        planes = to_channels_last(convolve_depthwise(to_channels_first(shifted.flatten(0, 1)), taps, bias))
        return planes.view(*tokens.shape[:-1], len(taps), -1).sum(-2)


class ConvStage(nn.Module):
    """A layer of SimVP's encoder or decoder: convolution, group normalization, SiLU.

    `halve` strides the convolution. `double` follows it with a pixel shuffle, whose channels are ordered
    (y, x, channel) so that whole pixels move in channels-last memory.
    """

    def __init__(
        self, inputs: int, width: int, kernel_size: int = 3, *, halve: bool = False, double: bool = False
    ) -> None:
        super().__init__()
        self.double_grid = double
        outputs = 4 * width if double else width
        self.convolution = nn.Conv2d(inputs, outputs, kernel_size, 2 if halve else 1, kernel_size // 2)
        # Two groups, as in SimVP, where the width allows it.
        self.norm = nn.GroupNorm(math.gcd(2, width), width)

    def forward(self, features: Tensor) -> Tensor:
        features, norm = self.convolution(features), self.norm
        if can_use_custom_kernels(features):
            return apply_group_norm_silu(
                features, norm.num_groups, norm.weight, norm.bias, norm.eps, shuffle=self.double_grid
            )
        if self.double_grid:
            features = rearrange(features, "b (dy dx c) y x -> b c (y dy) (x dx)", dy=2, dx=2)
        return functional.silu(norm(features))


def _get_resampling_flags(halvings: int) -> list[bool]:
    """Return whether each stage resamples the grid.

    Resampling and plain stages alternate; there is at least one stage.
    """
    return [index % 2 == 0 for index in range(2 * halvings - 1)] or [False]


def build_frame_encoder(inputs: int, outer_width: int, width: int, halvings: int) -> nn.Sequential:
    """Build a per-frame encoder whose last stage has `width` channels, and the others `outer_width`."""
    resampling_flags = _get_resampling_flags(halvings)
    widths = [inputs, *[outer_width] * (len(resampling_flags) - 1), width]
    return nn.Sequential(
        *(ConvStage(*widths[index : index + 2], halve=halve) for index, halve in enumerate(resampling_flags))
    )


def build_frame_decoder(width: int, outer_width: int, halvings: int) -> nn.Sequential:
    """Build the matching decoder, from `width` channels to `outer_width` channels on the frame's grid."""
    resampling_flags = _get_resampling_flags(halvings)
    return nn.Sequential(
        *(
            ConvStage(outer_width if index else width, outer_width, double=double)
            for index, double in enumerate(resampling_flags)
        )
    )


class Inception(nn.Module):
    """A 1 x 1 bottleneck, then the sum of one grouped convolution per kernel size, each normalized and rectified.

    The group count is the greatest common divisor of `groups` and the widths.
    """

    def __init__(self, inputs: int, hidden: int, outputs: int, kernel_sizes: tuple[int, ...], groups: int) -> None:
        super().__init__()
        groups = math.gcd(groups, hidden, outputs)
        self.bottleneck = Projection(inputs, hidden)
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(hidden, outputs, size, padding=size // 2, groups=groups),
                nn.GroupNorm(groups, outputs),
                nn.LeakyReLU(0.2, inplace=True),
            )
            for size in kernel_sizes
        )

    def forward(self, features: Tensor) -> Tensor:
        reduced = self.bottleneck(features)
        return reduce(torch.add, (branch(reduced) for branch in self.branches))


class InceptionUNet(nn.Module):
    """SimVP's translator (Gao et al., 2022): `blocks` encoder and decoder Inception blocks, with skip connections."""

    def __init__(
        self, inputs: int, outputs: int, *, width: int, blocks: int, kernel_sizes: tuple[int, ...], groups: int
    ) -> None:
        super().__init__()

        def build_block(input_width: int, output_width: int) -> Inception:
            return Inception(input_width, max(1, width // 2), output_width, kernel_sizes, groups)

        self.encoder = nn.ModuleList(build_block(*pair) for pair in pairwise([inputs, *[width] * blocks]))
        input_widths = [width, *[2 * width] * (blocks - 1)]
        output_widths = [*[width] * (blocks - 1), outputs]
        self.decoder = nn.ModuleList(map(build_block, input_widths, output_widths))

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for block in self.encoder:
            skips.append(features := block(features))
        deepest, *remaining_blocks = self.decoder
        features = deepest(skips.pop())
        for block in remaining_blocks:
            features = block(torch.cat([features, skips.pop()], 1))
        return features
