"""Convolutional LSTM cells and their stacks. Cell states stay in float32 under autocast, since each update is small."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fieldcast.nn.layers.convolution import Pointwise
from fieldcast.nn.ops import winograd
from fieldcast.nn.ops.kernel import can_use_custom_kernels
from fieldcast.nn.ops.precision import get_compute_dtype

_TRANSFORMED_WEIGHTS: ContextVar[dict[nn.Module, winograd.TransformedWeight] | None] = ContextVar(
    "transformed_weights", default=None
)

_WINOGRAD_MIN_CHANNELS, _WINOGRAD_MIN_TILES = 48, 16
"""Below these sizes, the Winograd transforms cost more than the multiplications that they save."""


@contextmanager
def cache_transformed_weights() -> Iterator[None]:
    """Transform each weight only once for Winograd convolution. Weights must not change inside this context."""
    if torch.compiler.is_compiling():  # a context variable would break the graph, which has no custom kernels
        yield
        return
    token = _TRANSFORMED_WEIGHTS.set({})
    try:
        yield
    finally:
        _TRANSFORMED_WEIGHTS.reset(token)


class GateConvolution(nn.Conv2d):
    """A same-padded convolution of its arguments, concatenated along the channels.

    With `norm`, each sample's output is normalized over its channels and cells.
    """

    def __init__(self, inputs: int, outputs: int, kernel_size: int, *, bias: bool = True, norm: bool = False) -> None:
        super().__init__(inputs, outputs, kernel_size, padding=kernel_size // 2, bias=bias and not norm)
        self.norm = nn.GroupNorm(1, outputs) if norm else nn.Identity()

    def forward(self, *parts: Tensor) -> Tensor:
        dtype = get_compute_dtype(self.weight)
        features = torch.cat([part.to(dtype) for part in parts], 1) if len(parts) > 1 else parts[0]
        weight_cache = None if torch.compiler.is_compiling() else _TRANSFORMED_WEIGHTS.get()
        if weight_cache is None or not self._should_use_winograd(features):
            return self.norm(super().forward(features))
        if self not in weight_cache:
            weight_cache[self] = winograd.TransformedWeight(self.weight, dtype)
        return self.norm(weight_cache[self](features, self.bias))

    def _should_use_winograd(self, features: Tensor) -> bool:
        is_wide = min(self.in_channels, self.out_channels) >= _WINOGRAD_MIN_CHANNELS
        if not (self.kernel_size[0] == winograd.KERNEL_SIZE and is_wide and can_use_custom_kernels(features)):
            return False
        # The two algorithms round differently, so at inference the choice must not depend on the batch size.
        samples = features if torch.is_grad_enabled() else features[:1]
        return winograd.count_tiles(samples) >= _WINOGRAD_MIN_TILES


class CellState(NamedTuple):
    """The hidden and cell state of a recurrent layer."""

    hidden: Tensor
    cell: Tensor


def update_memory(gates: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    """Return `f * memory + i * g` and `i * g`, given the input, forget and candidate pre-activations in `gates`."""
    input_gate, forget_gate, candidate = gates.chunk(3, 1)
    increment = input_gate.sigmoid() * candidate.tanh()
    return torch.addcmul(increment, forget_gate.sigmoid(), memory), increment


def init_forget_bias(gates: GateConvolution, width: int) -> GateConvolution:
    """Set the bias of the forget gate, the second group of `width` channels, to 1 (Gers et al., 2000)."""
    bias = gates.norm.bias if gates.bias is None else gates.bias
    nn.init.ones_(bias[width : 2 * width])  # type: ignore[index]
    return gates


class ConvLSTMCell(nn.Module):
    """Shi et al. (2015), equation 3. Its peepholes have a weight for each channel, so that it fits any grid."""

    def __init__(
        self, inputs: int, width: int, kernel_size: int, *, peepholes: bool = False, norm: bool = False
    ) -> None:
        super().__init__()
        self.width = width
        self.gates = init_forget_bias(GateConvolution(inputs + width, 4 * width, kernel_size, norm=norm), width)
        self.peepholes = nn.Parameter(torch.zeros(3, width, 1, 1)) if peepholes else None

    def forward(self, features: Tensor, memory: CellState) -> CellState:
        gates, output_gate = self.gates(features, memory.hidden).split([3 * self.width, self.width], 1)
        if self.peepholes is not None:
            input_gate, forget_gate, candidate = gates.chunk(3, 1)
            input_gate = input_gate + self.peepholes[0] * memory.cell
            forget_gate = forget_gate + self.peepholes[1] * memory.cell
            gates = torch.cat([input_gate, forget_gate, candidate], 1)
        cell = update_memory(gates, memory.cell)[0]
        output_gate = output_gate if self.peepholes is None else output_gate + self.peepholes[2] * cell
        return CellState(output_gate.sigmoid() * cell.tanh(), cell)


class LSTMStack(nn.Module):
    """Stacked ConvLSTM cells. With `kernel_size=1`, it is a fully connected LSTM applied to each location."""

    def __init__(self, inputs: int, widths: Sequence[int], kernel_size: int, **options: bool) -> None:
        """Build one cell per entry of `widths`, passing `options` to each."""
        super().__init__()
        self.widths = widths
        self.cells = nn.ModuleList(
            ConvLSTMCell(*sizes, kernel_size, **options) for sizes in pairwise([inputs, *widths])
        )

    def initial_state(self, make_zeros: Callable[[int], Tensor]) -> list[CellState]:
        """Return the zero state. `make_zeros` maps a channel count to a zero tensor."""
        return [CellState(zero_state, zero_state) for zero_state in map(make_zeros, self.widths)]

    def forward(self, features: Tensor, state: list[CellState]) -> list[CellState]:
        next_state: list[CellState] = []
        for cell, memory in zip(self.cells, state, strict=True):
            next_state.append(cell(next_state[-1].hidden if next_state else features, memory))
        return next_state


class CellOutput(NamedTuple):
    """The output of a cell with a temporal memory C and a spatiotemporal memory M."""

    state: CellState
    spatial_memory: Tensor  # M, which is passed up the layers and then to the next step
    increments: tuple[Tensor, Tensor]  # the increments of C and M


class DualOutput(nn.Module):
    """The hidden state from two memories: an output gate times their 1 x 1 fusion. `signed` makes the gate a tanh."""

    def __init__(self, inputs: int, width: int, kernel_size: int, *, norm: bool = False, signed: bool = False) -> None:
        super().__init__()
        self.gate = GateConvolution(inputs + 3 * width, width, kernel_size, norm=norm)
        self.fusion = Pointwise(2 * width, width, bias=False)
        self.activation = torch.tanh if signed else torch.sigmoid
        if signed:  # a tanh gate is closed at 0, and a few such layers would pass no gradient
            nn.init.ones_(self.gate.norm.bias if norm else self.gate.bias)  # type: ignore[arg-type]

    def forward(self, features: Tensor, hidden: Tensor, cell: Tensor, spatial_memory: Tensor) -> Tensor:
        memories = torch.cat([cell, spatial_memory], 1)
        return self.activation(self.gate(features, hidden, memories)) * self.fusion(memories).tanh()


class SpatioTemporalCell(nn.Module):
    """PredRNN's ST-LSTM (Wang et al., 2017, equation 4)."""

    def __init__(self, inputs: int, width: int, kernel_size: int, *, norm: bool = False) -> None:
        super().__init__()
        self.temporal = init_forget_bias(GateConvolution(inputs + width, 3 * width, kernel_size, norm=norm), width)
        self.spatial = init_forget_bias(GateConvolution(inputs + width, 3 * width, kernel_size, norm=norm), width)
        self.output = DualOutput(inputs, width, kernel_size, norm=norm)

    def forward(self, features: Tensor, memory: CellState, spatial_memory: Tensor) -> CellOutput:
        cell, cell_increment = update_memory(self.temporal(features, memory.hidden), memory.cell)
        spatial_memory, spatial_increment = update_memory(self.spatial(features, spatial_memory), spatial_memory)
        hidden = self.output(features, memory.hidden, cell, spatial_memory)
        return CellOutput(CellState(hidden, cell), spatial_memory, (cell_increment, spatial_increment))


class CausalCell(nn.Module):
    """PredRNN++'s Causal LSTM (Wang et al., 2018, equation 1): M is updated after C, and from it."""

    def __init__(self, inputs: int, width: int, kernel_size: int, *, norm: bool = False) -> None:
        super().__init__()
        self.temporal = init_forget_bias(GateConvolution(inputs + 2 * width, 3 * width, kernel_size, norm=norm), width)
        self.spatial = init_forget_bias(GateConvolution(inputs + 2 * width, 3 * width, kernel_size, norm=norm), width)
        self.memory_projection = GateConvolution(width, width, kernel_size, norm=norm)
        self.output = DualOutput(inputs, width, kernel_size, norm=norm, signed=True)

    def forward(self, features: Tensor, memory: CellState, spatial_memory: Tensor) -> CellOutput:
        cell, cell_increment = update_memory(self.temporal(features, *memory), memory.cell)
        spatial_memory, spatial_increment = update_memory(
            self.spatial(features, cell, spatial_memory), self.memory_projection(spatial_memory).tanh()
        )
        hidden = self.output(features, memory.hidden, cell, spatial_memory)
        return CellOutput(CellState(hidden, cell), spatial_memory, (cell_increment, spatial_increment))


class ZigzagState(NamedTuple):
    """The state of a `Zigzag` stack between steps."""

    memories: tuple[CellState, ...]
    spatial_memory: Tensor
    highway: Tensor
    increments: tuple[tuple[Tensor, Tensor], ...] = ()  # each layer's latest increments of its two memories

    @property
    def top_hidden(self) -> Tensor:
        return self.memories[-1].hidden


class GradientHighway(nn.Module):
    """PredRNN++'s GHU (its equation 2): a switch between a new input and the last state."""

    def __init__(self, width: int, kernel_size: int, *, norm: bool = False) -> None:
        super().__init__()
        self.gates = GateConvolution(2 * width, 2 * width, kernel_size, norm=norm)

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        candidate, switch = self.gates(features, state).chunk(2, 1)
        return torch.addcmul(state, switch.sigmoid(), candidate.tanh() - state)


class Zigzag(nn.Module):
    """A stack whose spatiotemporal memory flows up the layers, then from the top layer to the next step's bottom layer.

    With `highway`, a gradient highway follows the first layer.
    """

    def __init__(
        self,
        cell: type[SpatioTemporalCell | CausalCell],
        inputs: int,
        width: int,
        layers: int,
        kernel_size: int,
        *,
        norm: bool,
        highway: bool = False,
    ) -> None:
        super().__init__()
        self.width = width
        self.cells = nn.ModuleList(
            cell(input_width, width, kernel_size, norm=norm) for input_width in [inputs, *[width] * (layers - 1)]
        )
        self.highway = GradientHighway(width, kernel_size, norm=norm) if highway else None

    def initial_state(self, zeros: Tensor) -> ZigzagState:
        return ZigzagState((CellState(zeros, zeros),) * len(self.cells), zeros, zeros)

    def forward(self, features: Tensor, state: ZigzagState) -> ZigzagState:
        updates, spatial_memory, highway = [], state.spatial_memory, state.highway
        for cell, memory in zip(self.cells, state.memories, strict=True):
            updates.append(update := cell(features, memory, spatial_memory))
            features, spatial_memory = update.state.hidden, update.spatial_memory
            if self.highway is not None and len(updates) == 1:
                features = highway = self.highway(features, highway)
        memories, _, increments = zip(*updates, strict=True)
        return ZigzagState(memories, spatial_memory, highway, increments)
