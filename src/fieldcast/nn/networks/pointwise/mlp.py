"""The multilayer perceptron of the GSTARIMA-DNN paper's section 2.3.5."""

from itertools import pairwise

from pydantic import Field
from torch import nn

from fieldcast.core.config import Settings
from fieldcast.nn.architecture import Architecture
from fieldcast.nn.layers.series import Dense, MultiHorizonHead, concatenate_features
from fieldcast.nn.network import Batch, Network, Prediction, Shapes
from fieldcast.nn.networks.presets import get_default_paper_preset, get_residual_hybrid_preset, get_small_network_preset


class MLPSettings(Settings):
    """Settings of `MLP`. The paper shows two hidden layers and does not specify their width."""

    layers: int = Field(2, ge=1, le=16, description="Hidden layers.")
    width: int = Field(64, ge=1, le=4096, description="Neurons in each hidden layer.")
    dropout: float = Field(0, ge=0, lt=1, description="Dropout probability of the hidden activations.")


class MLP(Network):
    """Maps all inputs of a location to all of its leads (equation 5)."""

    wraps = True

    def __init__(self, shapes: Shapes, settings: MLPSettings) -> None:
        super().__init__()
        widths = [shapes.stacked, *[settings.width] * settings.layers]
        self.hidden = nn.Sequential(*(Dense(*pair, settings.dropout) for pair in pairwise(widths)))
        self.head = MultiHorizonHead(settings.width, shapes.horizon, shapes.outputs)

    def forward(self, batch: Batch) -> Prediction:
        return Prediction(self.head(self.hidden(concatenate_features(batch.history, batch.known, batch.static))))


ARCHITECTURE = Architecture(MLP, MLPSettings, {"auto": get_small_network_preset, "paper": get_default_paper_preset})
HYBRID = Architecture(MLP, MLPSettings, {"auto": get_small_network_preset, "paper": get_residual_hybrid_preset})
