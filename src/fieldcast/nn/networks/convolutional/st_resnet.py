"""ST-ResNet, the deep spatio-temporal residual network (Zhang et al., 2017)."""

from typing import Any

import torch
from pydantic import Field
from torch import nn

from fieldcast.core.config import Settings
from fieldcast.nn.architecture import PUBLISHED_OPTIONS, Architecture, ProblemSize
from fieldcast.nn.layers.attention import Residual
from fieldcast.nn.layers.convolution import Head, Pointwise
from fieldcast.nn.layers.normalization import BatchNorm
from fieldcast.nn.layers.periodic_padding import FullPrecisionConvolution, PeriodicAxes, PeriodicConvolution
from fieldcast.nn.layers.series import concatenate_features
from fieldcast.nn.network import Batch, Network, Prediction, Shapes
from fieldcast.nn.ops.kernel import to_channels_first


class STResNetSettings(Settings):
    """Settings of `STResNet`. The defaults are the paper's L12-E.

    The second half of `echoes` feeds the trend branch, and the rest the period branch.
    """

    width: int = Field(64, ge=1, le=1024, description="Channels in each branch.")
    blocks: int = Field(12, ge=1, le=64, description="Residual units in each branch.")
    external_width: int = Field(10, ge=1, le=1024, description="Hidden units for the known and static inputs.")
    norm: bool = Field(False, description="Batch normalization before each ReLU of a residual unit.")


class ResidualUnit(Residual):
    """A residual connection around two repetitions of ReLU and convolution."""

    def __init__(self, width: int, periodic_axes: PeriodicAxes, *, norm: bool) -> None:
        super().__init__()
        for bias in (not norm, True):
            if norm:
                self.append(BatchNorm(width))
            self.extend([nn.ReLU(), PeriodicConvolution(width, width, periodic_axes, bias=bias)])


class STResNet(Network):
    """One residual branch each for closeness, period and trend, fused by per-cell weights, plus external inputs.

    The paper's fusion weights are parameters with the grid's shape. Here they are a linear function of the static
    channels, which include the learned location embedding, so the network accepts any grid.
    """

    wraps = True
    head: nn.ModuleList  # the output layer of each branch, followed by that of the external inputs

    def __init__(self, shapes: Shapes, settings: STResNetSettings) -> None:
        super().__init__()
        self.horizon, outputs = shapes.horizon, shapes.horizon * shapes.outputs
        if shapes.echoes < 2:
            missing_branches = "trend branch" if shapes.echoes else "period or trend branch"
            self.notes = (
                f"st-resnet has no {missing_branches}: each requires a seasonal period in the data, or `echoes`.",
            )
        trend_lag_count = shapes.echoes // 2
        self.cycle_channels = [
            lag_count * shapes.targets for lag_count in (shapes.echoes - trend_lag_count, trend_lag_count) if lag_count
        ]
        inputs = [shapes.history * shapes.inputs, *(shapes.horizon * channels for channels in self.cycle_channels)]
        self.branches = nn.ModuleList(_build_branch(channels, shapes.wraps, settings) for channels in inputs)
        self.head = nn.ModuleList(FullPrecisionConvolution(settings.width, outputs, shapes.wraps) for _ in inputs)
        self.fusion = (
            Head(shapes.static, len(inputs) * outputs, bias=False) if self.cycle_channels and shapes.static else None
        )
        self.external = None
        if external_channels := shapes.horizon * (shapes.known - sum(self.cycle_channels)) + shapes.static:
            self.external = nn.Sequential(Pointwise(external_channels, settings.external_width), nn.ReLU())
            self.head.append(Head(settings.external_width, outputs))

    def forward(self, batch: Batch) -> Prediction:
        *cycle_inputs, known = batch.known.split(
            [*self.cycle_channels, batch.known.shape[2] - sum(self.cycle_channels)], 2
        )
        branch_outputs = [
            head(branch(to_channels_first(concatenate_features(frames))))
            for frames, branch, head in zip([batch.history, *cycle_inputs], self.branches, self.head, strict=False)
        ]
        if self.fusion is not None:
            weights = (1 + self.fusion(batch.static)).chunk(len(branch_outputs), 1)
            branch_outputs = list(map(torch.mul, weights, branch_outputs))
        if self.external is not None:
            external_inputs = to_channels_first(concatenate_features(known, batch.static))
            branch_outputs.append(self.head[-1](self.external(external_inputs)))
        return Prediction(sum(branch_outputs[1:], branch_outputs[0]).unflatten(1, (self.horizon, -1)))


def _build_branch(inputs: int, periodic_axes: PeriodicAxes, settings: STResNetSettings) -> nn.Module:
    units = (ResidualUnit(settings.width, periodic_axes, norm=settings.norm) for _ in range(settings.blocks))
    return nn.Sequential(PeriodicConvolution(inputs, settings.width, periodic_axes), *units, nn.ReLU())


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the `auto` preset. Two lags per period reduce noise, if the record is long enough for most to exist."""
    cycles = problem_size.periods[:2]
    repeats = (1, 2) if len(cycles) == 2 and problem_size.window_count >= 6 * cycles[1] else (1,)
    seasonal_lags = tuple(repeat * cycle for cycle in cycles for repeat in repeats)
    width, blocks = (64, 4) if problem_size.is_large else (32, 2)
    return {"echoes": seasonal_lags, "width": width, "blocks": blocks, "external_width": width}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the authors' TaxiBJ configuration. The location embedding replaces their per-cell parameters."""
    training_options = {"batch_size": 32, "learning_rate": 2e-4, "epochs": 500, "patience": 2}
    return {**PUBLISHED_OPTIONS, **training_options, "echoes": problem_size.periods[:2], "location_channels": 16}


ARCHITECTURE = Architecture(STResNet, STResNetSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
