"""The 3D convolutions of C3D (Tran et al., 2015), with a forecasting head in place of its classifier."""

from itertools import pairwise
from math import ceil
from typing import Any

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.core.config import Settings
from fieldcast.nn.architecture import PUBLISHED_OPTIONS, Architecture, ProblemSize
from fieldcast.nn.layers.convolution import Head, Pointwise
from fieldcast.nn.layers.periodic_padding import (
    BilinearUpsample,
    PeriodicAxes,
    PeriodicConvolution,
    PeriodicConvolution3d,
)
from fieldcast.nn.layers.series import concatenate_features
from fieldcast.nn.network import Batch, Network, Prediction, Shapes
from fieldcast.nn.ops.kernel import to_channels_first

_STAGE_WIDTH_FACTORS = ((1,), (2,), (4, 4), (8, 8), (8, 8))
"""The channels of each stage's convolutions, in units of the first one's."""


class CNN3DSettings(Settings):
    """Settings of `CNN3D`. The defaults are C3D's."""

    width: int = Field(64, ge=1, le=512, description="Channels of the first stage. Later ones have up to 8 times it.")
    stages: int = Field(5, ge=1, le=5, description="How many of C3D's stages are used. Pooling lies between them.")
    head_width: int = Field(64, ge=1, le=1024, description="Channels in which the head gathers the stages.")


class CNN3D(Network):
    """Stages of 3 x 3 x 3 convolutions. The first pooling halves only the grid; later ones also halve time.

    A forecast needs the detail that pooling loses, so the head reads every stage, with its steps as channels, and sums
    them from coarse to fine. Known and static inputs are added to the first convolution's output at every step.
    """

    wraps = True

    def __init__(self, shapes: Shapes, settings: CNN3DSettings) -> None:
        super().__init__()
        self.horizon, self.stride = shapes.horizon, 2 ** (settings.stages - 1)
        stage_widths = [
            [settings.width * factor for factor in stage] for stage in _STAGE_WIDTH_FACTORS[: settings.stages]
        ]
        self.first = _build_convolution(shapes.inputs, settings.width, shapes.wraps)
        self.context = (
            PeriodicConvolution(shapes.context, settings.width, shapes.wraps, bias=False) if shapes.context else None
        )
        self.stages = nn.ModuleList(
            _build_stage([previous_widths[-1], *widths], shapes.wraps, pool_time=index > 0)
            for index, (previous_widths, widths) in enumerate(pairwise(stage_widths))
        )
        self.level_projections = nn.ModuleList(
            Pointwise(ceil(shapes.history / 2 ** max(0, index - 1)) * widths[-1], settings.head_width)
            for index, widths in enumerate(stage_widths)
        )
        self.upsample = BilinearUpsample(shapes.wraps)
        self.merge = PeriodicConvolution(settings.head_width, settings.head_width, shapes.wraps)
        self.head = Head(settings.head_width, shapes.horizon * shapes.outputs)

    def forward(self, batch: Batch) -> Prediction:
        levels = [
            projection(_merge_time_into_channels(stage_output))
            for projection, stage_output in zip(self.level_projections, self.encode(batch), strict=True)
        ]
        features = levels.pop()
        while levels:
            features = levels.pop() + self.upsample(features)
        return Prediction(self.head(self.merge(features.relu()).relu_()).unflatten(1, (self.horizon, -1)))

    def encode(self, batch: Batch) -> list[Tensor]:
        """Return each stage's output, of shape (batch, channel, time, y, x)."""
        features = self.first(batch.history.transpose(1, 2))
        if self.context is not None:
            context = to_channels_first(concatenate_features(batch.known, batch.static))
            features = features + self.context(context)[:, :, None]
        outputs = [functional.relu(features, inplace=True)]
        for stage in self.stages:
            outputs.append(stage(outputs[-1]))
        return outputs


def _build_convolution(inputs: int, outputs: int, periodic_axes: PeriodicAxes) -> nn.Module:
    convolution = PeriodicConvolution3d(inputs, outputs, periodic_axes)
    nn.init.kaiming_normal_(convolution.weight)  # preserves the variance, as there is no normalization layer
    return convolution


def _build_stage(widths: list[int], periodic_axes: PeriodicAxes, *, pool_time: bool) -> nn.Module:
    """Build max pooling followed by convolutions. Pooling rounds the step count up to keep the latest step."""
    stage = nn.Sequential(nn.MaxPool3d((2 if pool_time else 1, 2, 2), ceil_mode=True))
    for pair in pairwise(widths):
        stage.extend([_build_convolution(*pair, periodic_axes), nn.ReLU(inplace=True)])
    return stage


def _merge_time_into_channels(features: Tensor) -> Tensor:
    """Reshape (batch, channel, time, y, x) to channels-last (batch, time * channel, y, x) in one copy."""
    return to_channels_first(features.permute(0, 3, 4, 2, 1).flatten(3))


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    width, stages = (32, 4) if problem_size.is_large else (16, 3)
    return {"width": width, "stages": stages, "head_width": 2 * width}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return generic forecasting options, because the paper trains a clip classifier with SGD."""
    return {**PUBLISHED_OPTIONS, "batch_size": 30, "learning_rate": 1e-4, "patience": 15}


ARCHITECTURE = Architecture(CNN3D, CNN3DSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
