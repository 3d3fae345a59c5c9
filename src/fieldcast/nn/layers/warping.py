"""Sampling of fields at displaced positions: deformable convolution and warping by a flow."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.layers.periodic_padding import FullPrecisionConvolution, PeriodicAxes
from fieldcast.nn.ops.kernel import to_channels_first, to_channels_last


def warp_features(features: Tensor, flow: Tensor) -> Tensor:
    """Sample `features` at each cell plus `flow`, (batch, 2, y, x) in cells with x first.

    Values outside the grid are zero.
    """
    rows, columns = features.shape[2:]
    x, y = (torch.arange(side, device=flow.device) + 0.5 for side in (columns, rows))
    positions = torch.stack([(x + flow[:, 0]) / columns, (y[:, None] + flow[:, 1]) / rows], -1)
    return functional.grid_sample(features.to(positions.dtype), 2 * positions - 1, align_corners=False)


class DeformableConvolution(nn.Conv2d):
    """A 3 x 3 deformable convolution (Dai et al., 2017): another convolution predicts each tap's offset per cell.

    The offsets start at zero, so it starts as an ordinary convolution. Their channels are (tap, axis), y first.
    """

    def __init__(self, inputs: int, outputs: int, periodic_axes: PeriodicAxes, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, bias=bias)
        self.periodic_axes = periodic_axes
        self.offsets = FullPrecisionConvolution(inputs, 18, periodic_axes)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        offsets = to_channels_last(self.offsets(features)).unflatten(3, (9, 2))
        row_offsets, column_offsets = offsets.unbind(4)  # (batch, y, x, tap)
        rows, columns, taps = (torch.arange(size, device=features.device) for size in row_offsets.shape[1:])
        y, x = row_offsets + (rows[:, None, None] + taps // 3 - 1), column_offsets + (columns[:, None] + taps % 3 - 1)
        samples = _sample_bilinear(features, y, x, self.periodic_axes).flatten(3)
        return to_channels_first(functional.linear(samples, to_channels_last(self.weight).flatten(1), self.bias))


def _sample_bilinear(features: Tensor, y: Tensor, x: Tensor, periodic_axes: PeriodicAxes) -> Tensor:
    """Sample `features` bilinearly at `y` and `x`, (batch, y, x, tap), and return the channels as a last axis.

    `embedding_bag` computes the weighted sum of four cells and copies all channels at once, whereas `grid_sample`
    gathers one channel at a time and has no periodic mode.
    """
    samples, channels, rows, columns = features.shape
    (row, row_weights) = _find_bracketing_cells(y, rows, periodic_axes[0])
    (column, column_weights) = _find_bracketing_cells(x, columns, periodic_axes[1])
    first_rows = rows * torch.arange(samples, device=features.device).view(-1, 1, 1, 1, 1)
    corners = (first_rows + row)[..., None] * columns + column[..., None, :]
    weights = row_weights[..., None] * column_weights[..., None, :]
    cells = to_channels_last(features).view(-1, channels).to(weights.dtype)
    sums = functional.embedding_bag(
        corners.reshape(-1, 4), cells, mode="sum", per_sample_weights=weights.reshape(-1, 4)
    )
    return sums.view(*y.shape, channels)


def _find_bracketing_cells(positions: Tensor, side: int, is_periodic: bool) -> tuple[Tensor, Tensor]:
    """Return the two cells around each position on one axis and their weights, which are zero outside the grid."""
    floor = positions.detach().floor()
    cells, fraction = torch.stack([floor, floor + 1], -1).long(), positions - floor
    weights = torch.stack([1 - fraction, fraction], -1)
    wrapped_cells = cells % side
    return wrapped_cells, weights if is_periodic else weights * (wrapped_cells == cells)
