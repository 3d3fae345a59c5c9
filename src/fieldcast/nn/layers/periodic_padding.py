"""Layers with periodic boundaries on global grids. They cost nothing extra if no axis is periodic.

`periodic_axes` is `Shapes.wraps`: one flag for each of the last two axes.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.ops.precision import disable_autocast

type PeriodicAxes = tuple[bool, ...]


def pad_periodic(features: Tensor, periodic_axes: PeriodicAxes, margin: int) -> Tensor:
    """Pad each periodic axis by `margin` cells.

    Torch's circular padding loses the memory format and wraps only once.
    """
    for axis, is_periodic in zip((-3, -2), periodic_axes, strict=True):
        if is_periodic:
            cells = features.movedim(1, -1)
            indices = torch.arange(-margin, cells.shape[axis] + margin, device=cells.device) % cells.shape[axis]
            features = cells.index_select(axis, indices).movedim(-1, 1)
    return features


def apply_periodic(
    layer: Callable[[Tensor], Tensor], features: Tensor, periodic_axes: PeriodicAxes, scale: int = 1
) -> Tensor:
    """Apply `layer`, which reads one cell beyond each edge and upsamples by `scale`, with periodic boundaries."""
    crop = (slice(scale, -scale) if is_periodic else slice(None) for is_periodic in periodic_axes)
    # Cropping with the channels last keeps the gradient channels-last too.
    cells = layer(pad_periodic(features, periodic_axes, 1)).movedim(1, -1)
    return cells[:, *crop].movedim(-1, 1)


def _get_zero_padding(periodic_axes: PeriodicAxes, margin: int) -> tuple[int, int]:
    """Return the zero padding of each axis: `margin`, or 0 if the axis is periodic."""
    return 0 if periodic_axes[0] else margin, 0 if periodic_axes[1] else margin


class PeriodicConvolution(nn.Conv2d):
    """A same-padded convolution, with periodic padding along `periodic_axes` and zeros elsewhere."""

    def __init__(
        self, inputs: int, outputs: int, periodic_axes: PeriodicAxes, size: int = 3, *, bias: bool = True
    ) -> None:
        super().__init__(inputs, outputs, size, padding=_get_zero_padding(periodic_axes, size // 2), bias=bias)
        self.periodic_axes = periodic_axes

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(pad_periodic(features, self.periodic_axes, self.kernel_size[0] // 2))


class FullPrecisionConvolution(PeriodicConvolution):
    """A convolution that stays in full precision under autocast, for values that bfloat16 rounds too coarsely."""

    def forward(self, features: Tensor) -> Tensor:
        with disable_autocast(features):
            return super().forward(features.to(self.weight.dtype))


class PeriodicConvolution3d(nn.Conv3d):
    """A same-padded 3 x 3 x 3 convolution over (time, y, x). The time axis is zero-padded."""

    def __init__(self, inputs: int, outputs: int, periodic_axes: PeriodicAxes) -> None:
        super().__init__(inputs, outputs, 3, padding=(1, *_get_zero_padding(periodic_axes, 1)))
        self.periodic_axes = periodic_axes

    def forward(self, features: Tensor) -> Tensor:
        features = pad_periodic(features, self.periodic_axes, 1)
        if features.shape[2] > 2:
            return super().forward(features)
        # In bfloat16 on the CPU, torch 2.13 gives wrong values and gradients if it pads so few steps itself.
        padded = functional.pad(features, (0, 0, 0, 0, 1, 1))
        return functional.conv3d(padded, self.weight, self.bias, padding=(0, *_get_zero_padding(self.periodic_axes, 1)))


class BilinearUpsample(nn.Module):
    """Doubles the grid by bilinear interpolation between cell centers."""

    def __init__(self, periodic_axes: PeriodicAxes) -> None:
        super().__init__()
        self.periodic_axes = periodic_axes

    def forward(self, features: Tensor) -> Tensor:
        return apply_periodic(_upsample_bilinear, features, self.periodic_axes, scale=2)


def _upsample_bilinear(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2, mode="bilinear")
