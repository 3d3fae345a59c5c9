"""Structural-RNN (Jain et al., 2016). The locations are nodes of one type, and the graph gives the types of edges."""

from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.cells import CellState
from fieldcast.nn.layers.series import EdgeSums, GroupedLinear, LSTMCell, to_series
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.presets import get_default_paper_preset, get_small_network_preset
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses
from fieldcast.nn.networks.recurrent.series import SeriesRecurrentNetwork, SeriesSettings


class StructuralRNNSettings(SeriesSettings):
    """Settings of `StructuralRNN`. The defaults are the forecasting network of the paper's section 4.1."""

    width: int = Field(512, ge=1, le=4096, description="Units in the node LSTM.")
    edge_width: int = Field(512, ge=1, le=4096, description="Units in each edge LSTM.")
    dense_layers: int = Field(
        2, ge=0, le=8, description="Fully connected layers before each edge LSTM, and after the node LSTM."
    )
    dense_width: int = Field(256, ge=1, le=4096, description="Neurons in those layers.")
    last_width: int = Field(100, ge=1, le=4096, description="Neurons in the last of them after the node LSTM.")


class StructuralRNNState(NamedTuple):
    """The recurrent state of `StructuralRNN`."""

    features: Tensor  # node features of the latest step
    edges: CellState  # a group for each type of spatial edge, then one for the temporal edge
    nodes: CellState


class StructuralRNN(SeriesRecurrentNetwork[StructuralRNNState]):
    """The forward pass of the paper's section 3.3.

    An edge LSTM reads the summed features of a node's edges of its type, and the node LSTM reads the node's features
    and every edge LSTM's output. The temporal edge connects a node to itself at the previous step.

    Skip connections bypass the edge embedding layers and the node LSTM.
    """

    def __init__(self, shapes: Shapes, settings: StructuralRNNSettings) -> None:
        spatial, features = EdgeSums(shapes.graph(), prod(shapes.grid)), shapes.frame
        edge_type_count = spatial.types + 1
        node_input_width = features + edge_type_count * settings.edge_width
        embedding_widths = [settings.dense_width] * settings.dense_layers
        decoder_widths = [settings.width + node_input_width, *embedding_widths[1:]]
        if embedding_widths:
            decoder_widths.append(settings.last_width)
        super().__init__(shapes, settings, decoder_widths[-1])
        self.spatial = spatial
        self.embedding = _build_dense_layers([2 * features, *embedding_widths], edge_type_count)
        self.edges = LSTMCell(2 * features + sum(embedding_widths[-1:]), settings.edge_width, edge_type_count)
        self.nodes = LSTMCell(node_input_width, settings.width)
        self.decoder = _build_dense_layers(decoder_widths)

    def initial_state(self, frame: Tensor) -> StructuralRNNState:
        features = to_series(frame)
        return StructuralRNNState(features, self.edges.initial_state(features), self.nodes.initial_state(features))

    def step(self, frame: Tensor, state: StructuralRNNState, losses: AuxiliaryLosses) -> StructuralRNNState:
        features = to_series(frame)
        edge_features = torch.cat([self.spatial(features), torch.cat([features, state.features], 1)])
        if self.embedding:
            edge_features = torch.cat([edge_features, self.embedding(edge_features)], 1)
        edges = self.edges(edge_features, state.edges)
        return StructuralRNNState(features, edges, self.nodes(_build_node_input(features, edges), state.nodes))

    def decode(self, state: StructuralRNNState, losses: AuxiliaryLosses) -> Tensor:
        return self.decoder(torch.cat([state.nodes.hidden, _build_node_input(state.features, state.edges)], 1))


def _build_dense_layers(widths: list[int], groups: int = 1) -> nn.Sequential:
    return nn.Sequential(*(nn.Sequential(GroupedLinear(*pair, groups), nn.ReLU()) for pair in pairwise(widths)))


def _build_node_input(features: Tensor, edges: CellState) -> Tensor:
    """Concatenate the node features with the hidden states of all edge LSTMs."""
    return torch.cat([features, edges.hidden.flatten(0, 1)[None]], 1)


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_small_network_preset(problem_size) | {"width": 32, "edge_width": 8, "dense_layers": 0, "dropout": 0}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the learning rate and gradient clipping of the authors' code, with a loss on every step of a sequence."""
    return get_default_paper_preset(problem_size) | {"clip_norm": 25, "history_loss": True}


ARCHITECTURE = Architecture(
    StructuralRNN, StructuralRNNSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset}
)
