"""Construction of a network's torch module from its registered architecture, its settings and the data's shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from fieldcast.core.config import Settings
from fieldcast.core.errors import OptionError
from fieldcast.forecasters.neural.config import TrainingConfig
from fieldcast.forecasters.neural.network_wrapper import NetworkWrapper
from fieldcast.forecasters.neural.tiling import Tiling
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.nn.network import Network, Shapes
from fieldcast.nn.networks.custom import build_custom_network

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True, eq=False)
class NetworkBuilder:
    """Builds the modules of one network: for training, from saved weights, or with other sizes to estimate memory."""

    name: str
    settings: Settings
    training_config: TrainingConfig
    shapes: Shapes
    lead_scale: np.ndarray  # the scale of the encoded targets: (lead, target)
    source: Any = None  # builds a custom network
    tile: int | None = None  # the side of the tiles; None for the whole grid

    @property
    def patch(self) -> tuple[str, int] | None:
        """The name and value of the setting that sizes the patches of its attention, or None if it has none."""
        network = get_model_spec(self.name).load().network
        if isinstance(network, type) and issubclass(network, Network) and network.patch_setting:
            return network.patch_setting, getattr(self.settings, network.patch_setting)
        return None

    def with_sizes(self, tile: int | None, patch_size: int | None = None) -> "NetworkBuilder":
        """Return a builder for tiles of side `tile`, and for patches of `patch_size` if that is given."""
        if patch_size is None or self.patch is None:
            return replace(self, tile=tile)
        setting_name, _ = self.patch
        return replace(self, tile=tile, settings=self.settings.parse(dict(self.settings) | {setting_name: patch_size}))

    def build_wrapper(self) -> NetworkWrapper:
        """Build the untrained network in its wrapper, on the default device."""
        architecture, shapes, side = get_model_spec(self.name).load(), self.shapes, self.tile
        tiling = Tiling(shapes.grid, shapes.wraps, side) if side and side < max(shapes.grid) else None
        edges = [partial(_reject_tiled_graph, self.name, tiling.side) if tiling else shapes.graph]
        shapes = replace(shapes, graph=lambda: edges[0]())
        network_shapes = tiling.get_tile_shapes(shapes) if tiling else shapes
        if self.source is None:
            network = architecture.network(network_shapes, self.settings)
        else:
            network = build_custom_network(self.source, network_shapes)
        edges.clear()  # `shapes` outlives the fit, and must not keep the record and its caches alive
        location_channels, dropout = self.training_config.location_channels, self.training_config.mc_dropout
        return NetworkWrapper(network, shapes, location_channels, self.lead_scale, dropout, tiling)

    def build_module(self, device: torch.device) -> NetworkWrapper:
        """Build the untrained network on `device`, with its convolution weights in channels-last layout."""
        module = self.build_wrapper()
        for parameter in module.network.parameters():
            if parameter.ndim in _CHANNELS_LAST:
                parameter.data = parameter.data.to(memory_format=_CHANNELS_LAST[parameter.ndim])
        return module.to(device)

    def load_module(self, weights: Mapping[str, np.ndarray], device: torch.device) -> NetworkWrapper:
        """Build the network with `weights`, in evaluation mode. Torch's random state is unchanged."""
        with torch.random.fork_rng([]):
            module = self.build_module(device)
        try:
            module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        except RuntimeError as error:
            if self.source is None:
                raise
            raise OptionError(
                f"The saved weights don't fit this network: {str(error).splitlines()[-1].strip()[:200]}\n"
                "Pass `load` the same `network` that was passed to `fit`."
            ) from error
        return module.eval()


def _reject_tiled_graph(name: str, tile: int) -> NoReturn:
    raise OptionError(f"tile={tile} is not allowed: {name} requires the graph of the full grid.\nRemove `tile`.")
