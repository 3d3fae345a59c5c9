"""The convolutional network of the GSTARIMA-DNN paper's section 2.3.6."""

from itertools import pairwise
from math import ceil
from typing import Any

import torch
from pydantic import Field
from torch import nn

from fieldcast.core.config import Settings
from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.series import CausalConvolution, Dense, MultiHorizonHead, concatenate_features, pool_steps
from fieldcast.nn.network import Batch, Network, Prediction, Shapes
from fieldcast.nn.networks.presets import get_residual_hybrid_preset, get_small_network_preset


class ResidualCNNSettings(Settings):
    """Settings of `ResidualCNN`. The paper has one layer of each kind and does not specify their sizes."""

    layers: int = Field(1, ge=1, le=8, description="Temporal convolutions. The dilation doubles at each layer.")
    filters: int = Field(16, ge=1, le=1024, description="Feature maps of each convolution along time.")
    kernel_size: int = Field(3, ge=1, le=64, description="Steps that a filter reads.")
    pool_size: int = Field(2, ge=1, le=64, description="Steps that max pooling merges.")
    keep_newest: bool = Field(
        False, description="Also pass on the newest step's features unpooled, since pooling hides which step peaked."
    )
    width: int = Field(64, ge=1, le=4096, description="Neurons in the fully connected layer.")
    spatial_layers: int = Field(1, ge=0, le=16, description="3 x 3 convolutions across a grid. Stations have none.")
    dropout: float = Field(0, ge=0, lt=1, description="Dropout probability of the fully connected activations.")


class ResidualCNN(Network):
    """Convolution and ReLU (equations 8 and 9), max pooling (10) and fully connected layers (11), along time.

    On a grid, spatial convolutions precede the last layer, where they run once instead of once per step.
    """

    def __init__(self, shapes: Shapes, settings: ResidualCNNSettings) -> None:
        super().__init__()
        self.pool_size, self.keep_newest = settings.pool_size, settings.keep_newest
        self.temporal = nn.Sequential()
        for layer, pair in enumerate(pairwise([shapes.inputs, *[settings.filters] * settings.layers])):
            self.temporal.append(CausalConvolution(*pair, settings.kernel_size, dilation=2**layer))
            self.temporal.append(nn.ReLU())
        steps = ceil(shapes.history / settings.pool_size) + settings.keep_newest
        inputs = steps * settings.filters + shapes.context
        self.dense = Dense(inputs, settings.width, settings.dropout)
        self.spatial = nn.ModuleList(
            nn.Conv2d(settings.width, settings.width, 3, padding=1)
            for _ in range(0 if shapes.stations else settings.spatial_layers)
        )
        self.head = MultiHorizonHead(settings.width, shapes.horizon, shapes.outputs)

    def forward(self, batch: Batch) -> Prediction:
        feature_maps = self.temporal(batch.history.permute(0, 3, 4, 1, 2))  # (batch, y, x, time, filter)
        latest_features = [feature_maps[..., -1, :]] if self.keep_newest else []
        pooled = pool_steps(feature_maps, self.pool_size).flatten(3)
        features = self.dense(
            torch.cat([pooled, *latest_features, concatenate_features(batch.known, batch.static)], -1)
        )
        for convolution in self.spatial:
            features = features + convolution(features.movedim(-1, 1)).relu().movedim(1, -1)
        return Prediction(self.head(features))


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_small_network_preset(problem_size) | {"keep_newest": True}


HYBRID = Architecture(ResidualCNN, ResidualCNNSettings, {"auto": _get_auto_preset, "paper": get_residual_hybrid_preset})
