"""Transfer learning: initializing a network from pretrained weights, and freezing layers.

The network keeps the source's input channels. Static fields are matched by name: one that the new data lacks is held at
its mean, and one that the source lacks is omitted. Layers whose shapes differ are reinitialized, as is the head if
`objective` changes, and a reinitialized layer is never frozen. Batch normalization statistics follow the new data even
in frozen layers. `s-rnn` has weights per edge type, so it cannot transfer between a grid and stations.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from math import ceil

import numpy as np
import torch

from fieldcast.core.errors import DataError, OptionError, format_list, make_unknown_name_error
from fieldcast.core.geometry import Geometry
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.core.time_axis import CYCLES, DAY, TimeAxis
from fieldcast.data.schema import Schema
from fieldcast.forecasters.neural.encoding import InputEncoder, build_edge_matrices
from fieldcast.forecasters.neural.network_wrapper import NetworkWrapper
from fieldcast.nn.network import Network
from fieldcast.spatial.matrix import SparseMatrix

type FreezeSpec = float | tuple[str, ...]
"""The fraction of leading layers to freeze, or the names of layers and groups of layers."""

_BODY = "body"

_ALL_EDGE_TYPES = 4
_MASK_CHANNEL_NAME = "the mask"


def freeze_layers(module: NetworkWrapper, spec: FreezeSpec, transferred: Container[str]) -> list[str]:
    """Freeze the parameters in `spec` and return their layers.

    Only `transferred` ones qualify: others are untrained.
    """
    parameters = dict(module.network.named_parameters())
    selected = [
        name
        for name in _select_parameters(spec, list(parameters), get_head_parameter_names(module.network))
        if name in transferred
    ]
    if spec and not selected:
        raise OptionError(
            f"freeze={spec!r} names only newly initialized layers.\nFreeze layers that come from `init`, such as body."
        )
    for name in selected:
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise OptionError(f"freeze={spec!r} leaves nothing to train.\nKeep at least one layer unfrozen.")
    return get_layer_names(selected)


def get_head_parameter_names(network: Network) -> set[str]:
    head = set(network.head.parameters())
    return {name for name, parameter in network.named_parameters() if parameter in head}


def get_layer_names(parameter_names: Iterable[str]) -> list[str]:
    """Return the names of the modules that own `parameter_names`, in order."""
    return list(dict.fromkeys(map(_get_layer_name, parameter_names)))


def _get_layer_name(parameter_name: str) -> str:
    return parameter_name.rpartition(".")[0] or parameter_name


def _select_parameters(spec: FreezeSpec, parameter_names: list[str], head: set[str]) -> list[str]:
    body = [name for name in parameter_names if name not in head]
    if not isinstance(spec, tuple):
        layers = get_layer_names(body)
        first = layers[: ceil(round(spec * len(layers), 6))]
        return [name for name in body if _get_layer_name(name) in first]
    matched: set[str] = set()
    for prefix in spec:
        members = body if prefix == _BODY else [name for name in parameter_names if f"{name}.".startswith(f"{prefix}.")]
        if not members:
            raise _make_unknown_layer_error(prefix, parameter_names)
        matched.update(members)
    return [name for name in parameter_names if name in matched]


def _make_unknown_layer_error(prefix: str, parameter_names: list[str]) -> OptionError:
    """Build the error for `prefix`, listing outer groups first, since a deep network has too many layers to list."""
    paths = [layer.split(".") for layer in get_layer_names(parameter_names)]
    groups = [".".join(path[:depth]) for depth in range(1, max(map(len, paths)) + 1) for path in paths]
    return make_unknown_name_error("layer to freeze called", prefix, dict.fromkeys([_BODY, *groups]))


@dataclass(eq=False)
class PretrainedWeights:
    """A trained network and the schema of its training data.

    The new record is encoded in the source's channel layout, so every weight reads the input that it was trained on,
    in any architecture.
    """

    name: str
    weights: dict[str, np.ndarray]
    encoder: InputEncoder
    graph: tuple[SparseMatrix, ...] | None
    schema: Schema
    should_keep_head: bool  # false if the source's output meant something else
    freeze_spec: FreezeSpec = ()
    notes: tuple[str, ...] = ()  # for the model's notes
    _input_notes: list[str] = field(default_factory=list, init=False)

    def adapt_encoder(self, encoder: InputEncoder, record: Record, task: ForecastTask) -> InputEncoder:
        """Return `encoder` with the source's channel layout. A missing static field is set to its mean."""
        if self.graph is not None:
            self._check_graph(task.select_training_steps(record))
        source_encoder = self.encoder
        names = [channel for name in self.schema.roles.static for channel in self.schema.variables[name].channels]
        expected_names = [*names, _MASK_CHANNEL_NAME][: len(source_encoder.static)]
        fields = dict(zip([*record.roles.static, _MASK_CHANNEL_NAME], encoder.static, strict=False))
        static = np.zeros((len(expected_names), record.geometry.size), np.float32)
        for row, name in zip(static, expected_names, strict=True):
            row[:] = fields.get(name, name == _MASK_CHANNEL_NAME)
        unused_inputs = [
            *(name for name in fields if name not in expected_names),
            *(
                f"the gaps in {record.roles.variables[index]}"
                for index in np.setdiff1d(encoder.masked_variables, source_encoder.masked_variables)
            ),
            *(f"the time of {CYCLES[index]}" for index in np.setdiff1d(encoder.cycles, source_encoder.cycles)),
        ]
        missing_inputs = [name for name in expected_names if name not in (*fields, _MASK_CHANNEL_NAME)]
        notes = []
        if unused_inputs:
            notes.append(f"The source network has no input for {format_list(unused_inputs)}, so nor has this one.")
        if missing_inputs:
            notes.append(f"The source network read {format_list(missing_inputs)}, which is now held at its mean.")
        self._input_notes = notes + _describe_spacing_mismatch(self.schema.geometry, record.geometry)
        phase_offsets = (
            source_encoder.phase_offsets
            + _compute_initial_phases(record.time_axis)
            - _compute_initial_phases(self.schema.time_axis)
        ) % (2 * np.pi)
        return replace(
            encoder,
            masked_variables=source_encoder.masked_variables,
            cycles=source_encoder.cycles,
            static=static,
            phase_offsets=tuple(phase_offsets.tolist()),
        )

    def apply(self, module: NetworkWrapper) -> None:
        """Load the compatible weights, freeze the requested layers, and report both in the network's notes."""
        network, head = module.network, get_head_parameter_names(module.network)
        source_weights = {name.removeprefix("network."): value for name, value in self.weights.items()}
        current_weights = {
            name: value for name, value in network.state_dict().items() if self.should_keep_head or name not in head
        }
        transferred = {
            name: torch.tensor(source_weights[name])
            for name, value in current_weights.items()
            if name in source_weights and source_weights[name].shape == value.shape
        }
        if not transferred.keys() - head:
            raise OptionError(
                "No layer of this network has the name and shape of one in `init`.\n"
                "Give the network that `init` was fitted with, with layers that don't depend on the grid."
            )
        network.load_state_dict(transferred, strict=False)
        if module.locations is not None:
            self._init_location_embeddings(module.locations)
        new_layers = get_layer_names(name for name in current_weights if name not in transferred)
        unused_layers = get_layer_names(source_weights.keys() - network.state_dict().keys() - {"locations"})
        frozen_layers = freeze_layers(module, self.freeze_spec, transferred)
        notes = [*network.notes, *self.notes, *self._input_notes]
        if new_layers:
            notes.append(f"These layers don't match the source's, and are reinitialized: {format_list(new_layers, 8)}.")
        if unused_layers:
            notes.append(f"These layers of the source are unused: {format_list(sorted(unused_layers), 8)}.")
        if frozen_layers:
            notes.append(f"Frozen: {format_list(frozen_layers, 8)}.")
        network.notes = tuple(notes)

    @torch.no_grad()
    def _init_location_embeddings(self, locations: torch.Tensor) -> None:
        """Set every location embedding to the source's mean. Random values would be read as real features."""
        source_embeddings = self.weights["locations"].reshape(len(locations), -1)[:, self.schema.geometry.mask]
        locations.copy_(torch.tensor(source_embeddings.mean(axis=1))[:, None, None])

    def _check_graph(self, record: Record) -> None:
        """Raise `DataError` unless the edge types match the source's.

        Each has its own weights; empty types are omitted.
        """
        assert self.graph is not None
        source_geometry, new_geometry = self.schema.geometry, record.geometry
        counts = len(self.graph), len(build_edge_matrices(record))
        has_same_order = (
            _describe_edge_type(new_geometry) == "rank"
            or counts[0] == _ALL_EDGE_TYPES
            or _has_same_layout(source_geometry, new_geometry)
        )
        if (
            _describe_edge_type(source_geometry) != _describe_edge_type(new_geometry)
            or counts[0] != counts[1]
            or not has_same_order
        ):
            raise DataError(
                f"{self.name} has weights for each type of edge. `init` has {counts[0]} types, by "
                f"{_describe_edge_type(source_geometry)}, and they are not this data's {counts[1]}, by "
                f"{_describe_edge_type(new_geometry)}.\n"
                "Start from a model with the same layout of locations, or remove `init`."
            )


def _describe_edge_type(geometry: Geometry) -> str:
    if geometry.is_grid:
        return "direction on a grid"
    return "bearing" if geometry.has_coordinates[geometry.mask].all() else "rank"


def _has_same_layout(first: Geometry, second: Geometry) -> bool:
    return np.array_equal(first.mask, second.mask) and np.array_equal(first.coordinates, second.coordinates)  # type: ignore[arg-type]


def _compute_initial_phases(time_axis: TimeAxis) -> np.ndarray:
    """Return the phase of each of `CYCLES` at time index 0, which differs between time axes."""
    if not time_axis.periods:
        return np.zeros(len(CYCLES))
    if time_axis.is_monthly:  # whether a month is stamped at its start or its end
        return 2 * np.pi * np.array([0, 0, time_axis.epoch / 12 % 1])
    periods = np.array([DAY, 7 * DAY, time_axis.calendar.year_length])
    return 2 * np.pi * (time_axis.to_instants(np.zeros(1, int)) / periods % 1)


def _describe_spacing_mismatch(source_geometry: Geometry, new_geometry: Geometry) -> list[str]:
    """Return a note if the grids differ in spacing or orientation, which a network cannot detect from its inputs."""
    spacings = [
        _compute_grid_spacing(geometry)
        for geometry in (source_geometry, new_geometry)
        if geometry.is_grid and min(geometry.shape) > 1
    ]
    if len(spacings) < 2 or source_geometry.is_geographic != new_geometry.is_geographic:
        return []
    if np.linalg.norm(spacings[0] - spacings[1]) <= 0.25 * np.linalg.norm(spacings[0]):
        return []
    return ["The grid's spacing or orientation differs from the source's, so motion must be relearned."]


def _compute_grid_spacing(geometry: Geometry) -> np.ndarray:
    """Return the median coordinate change per row and per column."""
    assert geometry.coordinates is not None
    cells = geometry.coordinates.reshape(*geometry.shape, 2)
    return np.array([np.median(np.diff(cells, axis=axis), axis=(0, 1)) for axis in (0, 1)])
