"""The temporal convolutional network of Bai et al. (2018)."""

from math import ceil
from typing import Any

import torch
from pydantic import Field
from torch import nn

from fieldcast.core.config import Settings
from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.series import CausalBlock, Dense, MultiHorizonHead, concatenate_features
from fieldcast.nn.network import Batch, Network, Prediction, Shapes
from fieldcast.nn.networks.presets import get_default_paper_preset, get_small_network_preset


class TCNSettings(Settings):
    """Settings of `TCN`. The defaults are the authors' for the adding problem, the paper's only regression task."""

    blocks: int | None = Field(
        8,
        ge=1,
        le=16,
        description="Residual blocks, with the dilation doubling at each; none uses enough to span the history.",
    )
    width: int = Field(30, ge=1, le=1024, description="Channels of each convolution.")
    kernel_size: int = Field(7, ge=2, le=64, description="Steps that a filter reads.")
    dropout: float = Field(0, ge=0, lt=1, description="Dropout probability of a series' channels.")


class TCN(Network):
    """Residual blocks of causal convolutions (the survey's equation 4), where block i has dilation 2**i.

    Only the latest step is read out, and it depends on block i only at every 2**i-th step. Each block therefore runs
    undilated on every second step of the previous one, which computes the same function with half the steps per level.
    Taps that would only read padding are omitted.
    """

    wraps = True

    def __init__(self, shapes: Shapes, settings: TCNSettings) -> None:
        super().__init__()
        width, size = settings.width, settings.kernel_size
        self.blocks = nn.ModuleList(
            CausalBlock(
                width if level else shapes.inputs, width, min(size, ceil(shapes.history / 2**level)), settings.dropout
            )
            for level in range(settings.blocks or _count_required_blocks(shapes.history, size))
        )
        self.context = Dense(width + shapes.context, width, settings.dropout) if shapes.context else None
        self.head = MultiHorizonHead(width, shapes.horizon, shapes.outputs)

    def forward(self, batch: Batch) -> Prediction:
        series = batch.history.permute(0, 3, 4, 1, 2)  # (batch, y, x, time, channel)
        for block in self.blocks:
            series = block(series)
        features = series[..., -1, :]
        if self.context is not None:
            context = concatenate_features(batch.known, batch.static)
            features = features + self.context(torch.cat([features, context], -1))
        return Prediction(self.head(features))


def _count_required_blocks(history: int, kernel_size: int) -> int:
    """Return the smallest n whose receptive field, 1 + 2 (kernel_size - 1) (2**n - 1), covers `history`."""
    return max(1, ceil((history - 1) / (2 * (kernel_size - 1))).bit_length())


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_small_network_preset(problem_size) | {"blocks": None, "width": 32, "kernel_size": 3}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_default_paper_preset(problem_size) | {"learning_rate": 4e-3}


ARCHITECTURE = Architecture(TCN, TCNSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
