"""MSLKSTNet's temperature network in eager PyTorch: the speed and correctness reference for the optimized one."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn


class PlainSimVP(nn.Module):
    """Maps (batch, time, y, x) to the same number of future steps. The grid's sides must be multiples of 4."""

    def __init__(self, width: int, translator: nn.Module) -> None:
        super().__init__()
        self.first = _build_layer(1, width)
        self.encoder = nn.Sequential(*(_build_layer(width, width, stride=stride) for stride in (2, 1, 2)))
        self.translator = translator
        self.decoder = nn.Sequential(
            *(_build_layer(width, width, upsample=upsample) for upsample in (True, False, True))
        )
        self.last = _build_layer(width, width)
        self.readout = nn.Conv2d(width, 1, 1)

    def forward(self, frames: Tensor) -> Tensor:
        batch, steps, rows, columns = frames.shape
        fine = self.first(frames.reshape(batch * steps, 1, rows, columns))
        coarse = self.encoder(fine).reshape(batch, -1, rows // 4, columns // 4)
        coarse = self.translator(coarse).reshape(batch * steps, -1, rows // 4, columns // 4)
        return self.readout(self.last(self.decoder(coarse) + fine)).reshape(frames.shape)


class PlainMSLKSTNet(PlainSimVP):
    def __init__(self, steps: int) -> None:
        super().__init__(16, build_van_translator(16 * steps, 256, 10, 4, _Attention, shortcut=False))


def build_van_translator(
    stacked: int, width: int, blocks: int, mlp_ratio: int, attention: Callable[[int], nn.Module], *, shortcut: bool
) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise([stacked, *[width] * (blocks - 1), stacked]):
        layers.append(_Block(inputs, mlp_ratio * inputs, attention(inputs), shortcut))
        if inputs != outputs:
            layers.append(nn.Conv2d(inputs, outputs, 1))
    return layers


class _Block(nn.Module):
    def __init__(self, width: int, hidden: int, attention: nn.Module, shortcut: bool) -> None:
        super().__init__()
        self.shortcut = shortcut
        self.attention_scale = nn.Parameter(0.01 * torch.ones(width, 1, 1))
        self.mlp_scale = nn.Parameter(0.01 * torch.ones(width, 1, 1))
        self.attention_norm = nn.BatchNorm2d(width)
        self.attention = nn.Sequential(nn.Conv2d(width, width, 1), nn.GELU(), attention, nn.Conv2d(width, width, 1))
        self.mlp_norm = nn.BatchNorm2d(width)
        self.mlp = nn.Sequential(
            nn.Conv2d(width, hidden, 1),
            nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden),
            nn.GELU(),
            nn.Conv2d(hidden, width, 1),
        )

    def forward(self, features: Tensor) -> Tensor:
        normalized = self.attention_norm(features)
        attended = self.attention(normalized)
        features = features + self.attention_scale * (attended + normalized if self.shortcut else attended)
        return features + self.mlp_scale * self.mlp(self.mlp_norm(features))


class _Attention(nn.Module):
    """The paper's equation 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        group_width = width // 4
        self.scales = nn.ModuleList(
            nn.Conv2d(group_width, group_width, size, padding=size // 2, groups=group_width) for size in (3, 5, 7, 9)
        )
        self.dilated = nn.Conv2d(width, width, 11, padding=10, dilation=2, groups=width)
        self.projection = nn.Conv2d(width, width, 1)
        self.mean_attention = nn.Conv1d(1, 1, 3, padding=1)
        self.max_attention = nn.Conv1d(1, 1, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        group_outputs = [scale(group) for scale, group in zip(self.scales, features.chunk(4, dim=1), strict=True)]
        mssa = self.projection(self.dilated(torch.cat(group_outputs, dim=1)))
        gtea = torch.sigmoid(self.mean_attention(features.mean(dim=(2, 3)).unsqueeze(1)))
        atea = torch.sigmoid(self.max_attention(features.amax(dim=(2, 3)).unsqueeze(1)))
        return mssa * (gtea + atea).reshape(len(features), -1, 1, 1) * features


def _build_layer(inputs: int, width: int, *, stride: int = 1, upsample: bool = False) -> nn.Sequential:
    if upsample:
        layers = [nn.Conv2d(inputs, 4 * width, 3, padding=1), nn.PixelShuffle(2)]
    else:
        layers = [nn.Conv2d(inputs, width, 3, stride=stride, padding=1)]
    return nn.Sequential(*layers, nn.GroupNorm(2, width), nn.SiLU())
