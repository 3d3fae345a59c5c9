"""Base classes of the recurrent networks that support stations.

Each location is a separate series, without patching.
"""

import torch
from einops import rearrange
from pydantic import Field
from torch import Tensor, nn

from fieldcast.nn.layers.convolution import Head
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import RecurrentNetwork, RecurrentSettings
from fieldcast.nn.ops.precision import disable_autocast


class SeriesSettings(RecurrentSettings):
    """Settings shared by the recurrent networks that support stations."""

    patch: int = Field(1, ge=1, le=1, description="Always 1: locations are never merged.")
    dropout: float = Field(0, ge=0, lt=1, description="Dropout probability of the last layer's inputs.")


class SeriesHead(Head):
    """Maps (1, feature, series) to a frame, so that only the output channels change memory layout."""

    def __init__(self, features: int, shapes: Shapes, dropout: float) -> None:
        super().__init__(features, shapes.outputs)
        self.rows, self.columns = shapes.grid
        self.dropout = nn.Dropout(dropout)

    def forward(self, features: Tensor) -> Tensor:
        with disable_autocast(features):
            series = self.dropout(features.squeeze(0).to(self.weight.dtype))
            values = torch.addmm(self.bias[:, None], self.weight.flatten(1), series)  # type: ignore[index]
        return rearrange(values, "c (y x b) -> b c y x", y=self.rows, x=self.columns)


class SeriesRecurrentNetwork[State](RecurrentNetwork[State]):
    """A recurrent network whose `decode` returns a tensor of shape (1, feature, series)."""

    wraps = True

    def __init__(self, shapes: Shapes, settings: SeriesSettings, features: int) -> None:
        super().__init__(shapes, settings, features)
        self.head = SeriesHead(features, shapes, settings.dropout)
