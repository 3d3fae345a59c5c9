"""Layers on each location's series: dense, causal convolutional and recurrent layers, and sums over graph edges.

Recurrent layers work on (group, feature, series), where a series is one location of one sample, and each group has its
own weights. With the series last, each gate is contiguous, which on the CPU is faster than torch's cells. Causal
convolutions work on (..., time, channel).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from einops import rearrange
from scipy.sparse import coo_array, csr_array, vstack
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.layers.cells import CellState, update_memory
from fieldcast.nn.ops.precision import disable_autocast


def concatenate_features(*parts: Tensor) -> Tensor:
    """Concatenate `parts`, each (batch, ..., y, x), to (batch, y, x, feature)."""
    return torch.cat([part.flatten(1, -3).movedim(1, -1) for part in parts], -1)


class Dense(nn.Sequential):
    """A hidden layer on (batch, y, x, feature): linear, ReLU and dropout."""

    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__(nn.Linear(inputs, width), nn.ReLU(inplace=True), nn.Dropout(dropout))


class MultiHorizonHead(nn.Linear):
    """An output layer that predicts all leads at once, as (batch, horizon, outputs, y, x), in full precision."""

    def __init__(self, inputs: int, horizon: int, outputs: int) -> None:
        super().__init__(inputs, horizon * outputs)
        self.horizon = horizon

    def forward(self, features: Tensor) -> Tensor:
        with disable_autocast(features):
            return super().forward(features.to(self.weight.dtype)).movedim(-1, 1).unflatten(1, (self.horizon, -1))


class CausalConvolution(nn.Linear):
    """A zero-padded convolution over the current step and earlier steps, `dilation` apart.

    It is one matrix product over all series and steps. The weight's columns are ordered (tap, channel), oldest first.
    """

    def __init__(self, inputs: int, outputs: int, kernel_size: int, *, dilation: int = 1) -> None:
        super().__init__(kernel_size * inputs, outputs)
        self.tap_offsets = range(0, kernel_size * dilation, dilation)

    def forward(self, series: Tensor) -> Tensor:
        return super().forward(self.extract_windows(series))

    def extract_windows(self, series: Tensor, stride: int = 1) -> Tensor:
        """Return the filter inputs of each step, with shape (..., time, tap x channel)."""
        padded = functional.pad(series, (0, 0, self.tap_offsets[-1], 0))
        return torch.cat(
            [_subsample_steps(padded.narrow(-2, start, series.shape[-2]), stride) for start in self.tap_offsets], -1
        )


class WeightNormConvolution(CausalConvolution):
    """A causal convolution with weight normalization (Salimans and Kingma, 2016).

    It outputs every `stride`-th step, counted back from the newest.
    """

    def __init__(self, inputs: int, outputs: int, kernel_size: int, *, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel_size)
        self.stride, self.magnitude = stride, nn.Parameter(self.weight.detach().norm(dim=1))

    def forward(self, series: Tensor) -> Tensor:
        weight = self.magnitude[:, None] * functional.normalize(self.weight)
        return functional.linear(self.extract_windows(series, self.stride), weight, self.bias)


class CausalBlock(nn.Module):
    """The TCN block of Bai et al. (2018), with stride 2 counted back from the newest step, and channel-wise dropout."""

    def __init__(self, inputs: int, width: int, kernel_size: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.first = WeightNormConvolution(inputs, width, kernel_size)
        self.second = WeightNormConvolution(width, width, kernel_size, stride=2)
        self.skip = nn.Identity() if inputs == width else nn.Linear(inputs, width)

    def forward(self, series: Tensor) -> Tensor:
        update = self._apply_activation(self.second(self._apply_activation(self.first(series))))
        return (self.skip(_subsample_steps(series, 2)) + update).relu_()

    def _apply_activation(self, series: Tensor) -> Tensor:
        if not (self.training and self.dropout):
            return series.relu()
        return series.relu() * functional.dropout(torch.ones_like(series[..., :1, :]), self.dropout)


def _subsample_steps(series: Tensor, stride: int) -> Tensor:
    return series[..., (series.shape[-2] - 1) % stride :: stride, :]


def pool_steps(series: Tensor, size: int) -> Tensor:
    """Max-pool over windows of `size` steps, aligned to the newest step, so that only the oldest can be partial."""
    if padding := -series.shape[-2] % size:
        series = functional.pad(series, (0, 0, padding, 0), value=-torch.inf)
    return series.unflatten(-2, (-1, size)).amax(-2)


def to_series(frame: Tensor) -> Tensor:
    """Reshape `frame` from (batch, channel, y, x) to (1, feature, series)."""
    return rearrange(frame, "b c y x -> 1 c (y x b)")


class GroupedLinear(nn.Module):
    """A linear layer per group on the concatenated features of its arguments, initialized like `nn.Linear`."""

    def __init__(self, inputs: int, outputs: int, groups: int = 1) -> None:
        super().__init__()
        self.groups, bound = groups, inputs**-0.5
        self.weight = nn.Parameter(torch.empty(groups, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(groups * outputs).uniform_(-bound, bound))  # 1-D: no weight decay

    def forward(self, *parts: Tensor) -> Tensor:
        features = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return torch.baddbmm(self.bias.view(self.groups, -1, 1), self.weight, features)


class SeriesCell(nn.Module, ABC):
    """One step of a recurrent layer. Its memory stays in float32 under autocast."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.width, self.groups = width, groups

    def initial_state(self, series: Tensor) -> CellState:
        zeros = series.new_zeros(self.groups, self.width, series.shape[-1])
        return CellState(zeros, zeros)

    @abstractmethod
    def forward(self, features: Tensor, memory: CellState) -> CellState: ...


class RNNCell(SeriesCell):
    """The survey's equation 7, with tanh."""

    def __init__(self, inputs: int, width: int, groups: int = 1) -> None:
        super().__init__(width, groups)
        self.update = GroupedLinear(inputs + width, width, groups)

    def forward(self, features: Tensor, memory: CellState) -> CellState:
        return memory._replace(hidden=self.update(features, memory.hidden).tanh())


class LSTMCell(SeriesCell):
    """The survey's equations 8 to 11. The forget gate starts with a bias of 1 (Gers et al., 2000)."""

    def __init__(self, inputs: int, width: int, groups: int = 1) -> None:
        super().__init__(width, groups)
        self.gates = GroupedLinear(inputs + width, 4 * width, groups)
        nn.init.ones_(self.gates.bias.view(groups, 4, width)[:, 1])

    def forward(self, features: Tensor, memory: CellState) -> CellState:
        gates, output_gate = self.gates(features, memory.hidden).split([3 * self.width, self.width], 1)
        cell = update_memory(gates, memory.cell)[0]
        return CellState(output_gate.sigmoid() * cell.tanh(), cell)


class GRUCell(SeriesCell):
    """The survey's equations 12 to 14. As in Cho et al. (2014), and unlike in torch, the reset precedes the weights."""

    def __init__(self, inputs: int, width: int, groups: int = 1) -> None:
        super().__init__(width, groups)
        self.gates = GroupedLinear(inputs + width, 2 * width, groups)
        self.candidate = GroupedLinear(inputs + width, width, groups)

    def forward(self, features: Tensor, memory: CellState) -> CellState:
        reset, update = self.gates(features, memory.hidden).sigmoid().chunk(2, 1)
        candidate = self.candidate(features, reset * memory.hidden).tanh()
        return memory._replace(hidden=torch.addcmul(candidate, update, memory.hidden - candidate))


class EdgeSums(nn.Module):
    """The weighted sum of edge features for each edge type and location, in time linear in the edge count.

    An edge's features are those of its two ends, concatenated. The input is (1, feature, series), as from `to_series`,
    and the output is (type, 2 * feature, series).
    """

    rows: Tensor
    neighbors: Tensor
    weights: Tensor
    degrees: Tensor

    def __init__(self, types: Sequence[csr_array], locations: int) -> None:
        super().__init__()
        self.types, self.locations = len(types), locations
        edges = vstack([coo_array((0, locations)), *types], "coo")
        for name, values, dtype in (
            ("rows", edges.row, torch.long),
            ("neighbors", edges.col, torch.long),
            ("weights", edges.data[:, None], torch.float32),
            ("degrees", edges.sum(axis=1).reshape(len(types), locations, 1), torch.float32),
        ):
            self.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)

    def forward(self, series: Tensor) -> Tensor:
        nodes = rearrange(series, "1 c (n b) -> n (b c)", n=self.locations)
        self_sums = self.degrees * nodes
        messages = self.weights * nodes.index_select(0, self.neighbors)
        neighbor_sums = torch.zeros_like(self_sums).flatten(0, 1).index_add(0, self.rows, messages).view_as(self_sums)
        return rearrange(torch.stack([self_sums, neighbor_sums]), "end k n (b c) -> k (end c) (n b)", c=series.shape[1])
