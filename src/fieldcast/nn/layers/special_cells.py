"""The cells of ConvGRU, TrajGRU, PhyDNet and SwinLSTM, and the reversible layers of CrevNet."""

from collections.abc import Callable, Sequence
from math import factorial

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.layers.cells import CellState, GateConvolution, SpatioTemporalCell
from fieldcast.nn.layers.convolution import ConvStage, Pointwise
from fieldcast.nn.layers.transformer import TransformerBlock
from fieldcast.nn.layers.warping import warp_features
from fieldcast.nn.ops.precision import disable_autocast

type ChannelHalves = tuple[Tensor, Tensor]


def apply_leaky_relu(features: Tensor) -> Tensor:
    return functional.leaky_relu(features, 0.2)


class ConvTransition(nn.Module):
    """ConvGRU's state-to-state term (Shi et al., 2017): a fixed square neighborhood, independent of the input."""

    def __init__(self, width: int, kernel_size: int, *, norm: bool = False) -> None:
        super().__init__()
        self.gates = GateConvolution(width, 3 * width, kernel_size, norm=norm)

    def forward(self, features: Tensor, hidden: Tensor) -> Tensor:
        return self.gates(hidden)


class TrajectoryTransition(nn.Module):
    """TrajGRU's state-to-state term (Shi et al., 2017): each cell samples the state along `links` flow fields.

    The structure-generating network, the paper's gamma, computes the flows from the input and the state.
    """

    def __init__(
        self, inputs: int, width: int, kernel_size: int, *, links: int, flow_width: int, norm: bool = False
    ) -> None:
        super().__init__()
        self.links = links
        self.structure = GateConvolution(inputs + width, flow_width, kernel_size)
        self.flows = GateConvolution(flow_width, 2 * links, kernel_size)
        self.gates = GateConvolution(links * width, 3 * width, 1, norm=norm)

    def forward(self, features: Tensor, hidden: Tensor) -> Tensor:
        flows = self.flows(apply_leaky_relu(self.structure(features, hidden))).to(hidden.dtype)
        flows = rearrange(flows, "b (link xy) y x -> (b link) xy y x", xy=2)
        warped = warp_features(hidden.repeat_interleave(self.links, 0), flows)
        return self.gates(rearrange(warped, "(b link) c y x -> b (link c) y x", link=self.links))


class ConvGRUCell(nn.Module):
    """The reset gate R scales the state's part in the candidate H', and the update gate Z gives Z H + (1 - Z) H'.

    `from_state` takes the input and the state, and gives the state's terms of R, Z and H'.
    """

    def __init__(
        self, from_input: GateConvolution, from_state: nn.Module, activation: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.from_input, self.from_state, self.activation = from_input, from_state, activation

    def forward(self, features: Tensor, hidden: Tensor) -> Tensor:
        sizes = [2 * hidden.shape[1], hidden.shape[1]]
        input_gates, input_term = self.from_input(features).split(sizes, 1)
        state_gates, state_term = self.from_state(features, hidden).split(sizes, 1)
        reset, update = (input_gates + state_gates).sigmoid().chunk(2, 1)
        candidate = self.activation(torch.addcmul(input_term, reset, state_term))
        return torch.addcmul(candidate, update, hidden - candidate)


class PhyCell(nn.Module):
    """PhyDNet's cell (Le Guen and Thome, 2020): a learned differential equation, corrected by observations.

    It predicts `h~ = h + Phi(h)`, and corrects that to `h~ + K * (E(u) - h~)` with a gain K between 0 and 1. Phi
    combines a bank of k x k kernels. The moment loss makes kernel `i * k + j` the derivative of order i along y and j
    along x.
    """

    powers: Tensor

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.derivatives = GateConvolution(width, kernel_size**2, kernel_size)
        self.combine = nn.Sequential(nn.GroupNorm(kernel_size, kernel_size**2), Pointwise(kernel_size**2, width))
        self.gain = GateConvolution(2 * width, width, 3)
        offsets = torch.arange(kernel_size) - kernel_size // 2
        powers = torch.stack([offsets.float() ** order / factorial(order) for order in range(kernel_size)])
        self.register_buffer("powers", torch.kron(powers, powers), persistent=False)  # (moment, tap)

    def forward(self, observed: Tensor, hidden: Tensor) -> Tensor:
        predicted = hidden + self.combine(self.derivatives(hidden))
        return torch.addcmul(predicted, self.gain(predicted, observed).sigmoid(), observed - predicted)

    def compute_moment_loss(self) -> Tensor:
        """Return the squared distance of the kernels' moments from the identity, averaged per channel and summed."""
        with disable_autocast(self.powers):
            moments = self.derivatives.weight.flatten(2) @ self.powers.T  # (kernel, channel, moment)
        identity = torch.eye(len(moments), device=moments.device)[:, None]
        return (moments - identity).square().mean((0, 2)).sum()


class SwinCell(nn.Module):
    """SwinLSTM's simplified LSTM (Tang et al., 2023) on (batch, y, x, width), in which one filter F is every gate.

    F comes from pairs of blocks: windows, then shifted windows. The attention of a pair's first block reads a
    projection of the tokens concatenated with the hidden state or, after the first pair, with the cell's input.
    """

    def __init__(self, width: int, blocks: Sequence[TransformerBlock]) -> None:
        super().__init__()
        self.width = width
        self.unshifted, self.shifted = nn.ModuleList(blocks[::2]), nn.ModuleList(blocks[1::2])
        self.fusions = nn.ModuleList(nn.Linear(2 * width, width) for _ in self.unshifted)

    def forward(self, features: Tensor, memory: CellState) -> CellState:
        tokens, context = features, memory.hidden
        for fusion, unshifted, shifted in zip(self.fusions, self.unshifted, self.shifted, strict=True):
            fused = fusion(unshifted.norm(torch.stack([tokens, context], -2)).flatten(-2))  # type: ignore[operator]
            tokens, context = shifted(unshifted(tokens, fused)), features
        gate = tokens.sigmoid()
        cell = gate * (memory.cell + tokens.tanh())
        return CellState(gate * cell.tanh(), cell)


class AdditiveCoupling(nn.Module):
    """CrevNet's additive coupling (Yu et al., 2020): `x2 + F(x1)`, then a swap of the halves.

    F is a conv bottleneck.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        bottleneck_width = max(4, width // 2)
        self.residual_branch = nn.Sequential(
            ConvStage(width, bottleneck_width),
            ConvStage(bottleneck_width, bottleneck_width),
            GateConvolution(bottleneck_width, width, 3, bias=False),
        )

    def forward(self, first: Tensor, second: Tensor) -> ChannelHalves:
        return second + self.residual_branch(first), first

    def inverse(self, first: Tensor, second: Tensor) -> ChannelHalves:
        return second, first - self.residual_branch(second)


class Unshuffle(nn.Module):
    """Halves the grid losslessly by moving each 2 x 2 cells into channels."""

    def forward(self, first: Tensor, second: Tensor) -> ChannelHalves:
        return functional.pixel_unshuffle(first, 2), functional.pixel_unshuffle(second, 2)

    def inverse(self, first: Tensor, second: Tensor) -> ChannelHalves:
        return functional.pixel_shuffle(first, 2), functional.pixel_shuffle(second, 2)


class TwoWayAutoencoder(nn.Module):
    """A bijection on `2 * width` channels: the decoder is the encoder, run backwards.

    `blocks` gives the couplings at each resolution. The grid is halved between one and the next.
    """

    def __init__(self, width: int, blocks: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for level, count in enumerate(blocks):
            if level:
                self.layers.append(Unshuffle())
            self.layers.extend(AdditiveCoupling(width * 4**level) for _ in range(count))

    def forward(self, features: Tensor) -> ChannelHalves:
        first, second = features.chunk(2, 1)
        for layer in self.layers:
            first, second = layer(first, second)
        return first, second

    def inverse(self, halves: ChannelHalves) -> Tensor:
        for layer in reversed(self.layers):
            halves = layer.inverse(*halves)  # type: ignore[operator]
        return torch.cat(halves, 1)


class ReversiblePredictor(nn.Module):
    """CrevNet's reversible predictive module: `(1 - g) * x2 + g * h`, then a swap of the halves.

    An ST-LSTM on x1 gives h, and h gives the attention gate g, so x2 is recoverable from the previous step's memories.
    """

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.cell = SpatioTemporalCell(width, width, kernel_size)
        self.attention = nn.Sequential(Pointwise(width, width), nn.ReLU(), Pointwise(width, width), nn.Sigmoid())

    def forward(
        self, halves: ChannelHalves, memory: CellState, spatial_memory: Tensor
    ) -> tuple[ChannelHalves, CellState, Tensor]:
        first, second = halves
        memory, spatial_memory, _ = self.cell(first, memory, spatial_memory)
        second = torch.addcmul(second, self.attention(memory.hidden), memory.hidden - second)
        return (second, first), memory, spatial_memory
