"""Reference recurrent networks in the style of research code: eager PyTorch, float32, default memory layout.

Four layers of 128 channels and 5 x 5 kernels on 4 x 4 patches, for one variable: (batch, time, y, x) in and out.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 128
State = tuple[list[tuple[Tensor, Tensor]], Tensor, Tensor]  # each layer's H and C; M; the highway's Z


def build_gates(inputs: int, count: int, norm: bool = False) -> nn.Module:
    convolution = nn.Conv2d(inputs, count * WIDTH, 5, padding=2)
    return nn.Sequential(convolution, nn.GroupNorm(1, count * WIDTH)) if norm else convolution


class LSTMCell(nn.Module):
    def __init__(self, inputs: int, norm: bool) -> None:
        super().__init__()
        self.gates = build_gates(inputs + WIDTH, 4, norm)

    def forward(self, x: Tensor, h: Tensor, c: Tensor, m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        i, f, g, o = self.gates(torch.cat([x, h], 1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c, m


class SpatioTemporalCell(nn.Module):
    causal = False

    def __init__(self, inputs: int, norm: bool) -> None:
        super().__init__()
        state_width = 2 * WIDTH if self.causal else WIDTH
        self.temporal, self.spatial = (build_gates(inputs + state_width, 3, norm) for _ in range(2))
        self.memory_projection = nn.Sequential(build_gates(WIDTH, 1, norm), nn.Tanh()) if self.causal else nn.Identity()
        self.output_gate, self.fusion = build_gates(inputs + 3 * WIDTH, 1, norm), nn.Conv2d(2 * WIDTH, WIDTH, 1)

    def forward(self, x: Tensor, h: Tensor, c: Tensor, m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        i, f, g = self.temporal(torch.cat([x, h, c] if self.causal else [x, h], 1)).chunk(3, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        i, f, g = self.spatial(torch.cat([x, m, c] if self.causal else [x, m], 1)).chunk(3, 1)
        m = f.sigmoid() * self.memory_projection(m) + i.sigmoid() * g.tanh()
        o = self.output_gate(torch.cat([x, h, c, m], 1))
        return (o.tanh() if self.causal else o.sigmoid()) * self.fusion(torch.cat([c, m], 1)).tanh(), c, m


class CausalCell(SpatioTemporalCell):
    causal = True


class Stack(nn.Module):
    def __init__(self, cell: type[nn.Module], norm: bool = False, highway: bool = False) -> None:
        super().__init__()
        self.cells = nn.ModuleList(cell(inputs, norm) for inputs in (16, WIDTH, WIDTH, WIDTH))
        self.highway = build_gates(2 * WIDTH, 2) if highway else None

    def forward(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        zero = x.new_zeros(len(x), WIDTH, *x.shape[2:])
        layers, m, z = state or ([(zero, zero)] * 4, zero, zero)
        new_layer_states = []
        for cell, (h, c) in zip(self.cells, layers, strict=True):
            x, c, m = cell(x, h, c, m)
            new_layer_states.append((x, c))
            if self.highway is not None and len(new_layer_states) == 1:
                p, s = self.highway(torch.cat([x, z], 1)).chunk(2, 1)
                x = z = s.sigmoid() * p.tanh() + (1 - s.sigmoid()) * z
        return x, (new_layer_states, m, z)


class PlainRecurrent(nn.Module):
    """Unrolls `stack`.

    With `backward`, it is Bi-PredRNN at its shortest published window, 7, without the flow network.
    """

    def __init__(self, stack: Stack, backward: Stack | None = None) -> None:
        super().__init__()
        self.stack, self.backward = stack, backward
        self.head = nn.Conv2d(WIDTH * (1 if backward is None else 2), 16, 1)

    def forward(self, frames: Tensor) -> Tensor:
        steps = frames.shape[1]
        input_frames, state = list(F.pixel_unshuffle(frames[:, :, None], 4).unbind(1)), None
        for step in range(2 * steps - 1):
            features, state = self.stack(input_frames[step], state)
            if step >= steps - 1:
                if self.backward is not None:
                    memory = None
                    for frame in input_frames[:-5:-1]:
                        backward_features, memory = self.backward(frame, memory)
                    features = torch.cat([features, backward_features], 1)
                input_frames.append(self.head(features))
        return F.pixel_shuffle(torch.stack(input_frames[steps:], 1), 4)[:, :, 0]


RECURRENT = {
    "convlstm": lambda: PlainRecurrent(Stack(LSTMCell)),
    "predrnn": lambda: PlainRecurrent(Stack(SpatioTemporalCell)),
    "predrnn++": lambda: PlainRecurrent(Stack(CausalCell, highway=True)),
    "bi-predrnn": lambda: PlainRecurrent(Stack(CausalCell, norm=True), Stack(CausalCell, norm=True)),
}
