"""The SimVP family for Moving MNIST in eager PyTorch: the speed and correctness reference for the optimized ones."""

from collections.abc import Callable

import torch
from plain_mslkstnet import PlainSimVP, build_van_translator
from torch import Tensor, nn

STEPS, FRAME_WIDTH, WIDTH, BLOCKS, MLP_RATIO = 10, 64, 512, 8, 8
STACKED = STEPS * FRAME_WIDTH


def _build_large_kernel(width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(width, width, 5, padding=2, groups=width),
        nn.Conv2d(width, width, 7, padding=9, dilation=3, groups=width),
        nn.Conv2d(width, outputs, 1),
    )


class _VAN(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.kernel = _build_large_kernel(width, width)

    def forward(self, features: Tensor) -> Tensor:
        return features * self.kernel(features)


class _Gated(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.kernel = _build_large_kernel(width, 2 * width)

    def forward(self, features: Tensor) -> Tensor:
        value, gate = self.kernel(features).chunk(2, dim=1)
        return value * torch.sigmoid(gate)


class _TAU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.static = _build_large_kernel(width, width)
        self.dynamic = nn.Sequential(
            nn.Linear(width, 16, bias=False), nn.ReLU(), nn.Linear(16, width, bias=False), nn.Sigmoid()
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.dynamic(features.mean(dim=(2, 3)))[:, :, None, None] * self.static(features) * features


class _Inception(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(inputs, WIDTH // 2, 1)
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(WIDTH // 2, outputs, size, padding=size // 2, groups=8),
                nn.GroupNorm(8, outputs),
                nn.LeakyReLU(0.2, inplace=True),
            )
            for size in (3, 5, 7, 11)
        )

    def forward(self, features: Tensor) -> Tensor:
        reduced = self.reduce(features)
        return sum(branch(reduced) for branch in self.branches)


class _InceptionU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(_Inception(WIDTH if index else STACKED, WIDTH) for index in range(BLOCKS))
        self.up = nn.ModuleList(
            _Inception(2 * WIDTH if index else WIDTH, STACKED if index == BLOCKS - 1 else WIDTH)
            for index in range(BLOCKS)
        )

    def forward(self, features: Tensor) -> Tensor:
        outputs = []
        for block in self.down:
            features = block(features)
            outputs.append(features)
        for index, block in enumerate(self.up):
            features = block(torch.cat([features, outputs[-1 - index]], dim=1) if index else features)
        return features


def _make_network_factory(attention: Callable[[int], nn.Module]) -> Callable[[], nn.Module]:
    return lambda: PlainSimVP(
        FRAME_WIDTH, build_van_translator(STACKED, WIDTH, BLOCKS, MLP_RATIO, attention, shortcut=True)
    )


SIMVP: dict[str, Callable[[], nn.Module]] = {
    "simvp": lambda: PlainSimVP(FRAME_WIDTH, _InceptionU()),
    "simvp-gsta": _make_network_factory(_Gated),
    "simvp-van": _make_network_factory(_VAN),
    "tau": _make_network_factory(_TAU),
}
