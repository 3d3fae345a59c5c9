"""Adapters that wrap a user-defined torch module as a `Network`."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from inspect import signature

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fieldcast.core.config import Settings
from fieldcast.core.errors import OptionError
from fieldcast.nn.architecture import PUBLISHED_OPTIONS, Architecture
from fieldcast.nn.network import Batch, Network, Prediction, Shapes

type ModuleSource = Callable[[Shapes], nn.Module] | nn.Module
"""A class or function that builds a module from `Shapes`, or a module instance, which is copied."""


class GainHead(nn.Module):
    """Multiplies its input by a learned gain for each lead and output."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shapes.horizon, shapes.outputs, 1))

    def forward(self, value: Tensor) -> Tensor:
        return value.float() * self.weight[..., None]


class CustomModuleAdapter(Network):
    """Wraps a module that maps (batch, history, inputs, y, x) to (batch, horizon, outputs, y, x).

    The known inputs of all leads and the static fields are appended as channels of every step. The head is a per-lead
    gain, so the forecast can be initialized to zero regardless of the module's last layer.
    """

    halo = 0  # no padding, so the module receives the grid that it was built for

    def __init__(self, module: nn.Module, shapes: Shapes) -> None:
        super().__init__()
        self.module, self.shapes, self.head, self.stride = module, shapes, GainHead(shapes), _get_stride(module)

    def forward(self, batch: Batch) -> Prediction:
        frames = torch.cat([batch.history, batch.context[:, None].expand(-1, self.shapes.history, -1, -1, -1)], 2)
        expected_shape = (len(frames), self.shapes.horizon, self.shapes.outputs, *frames.shape[3:])
        class_name = type(self.module).__name__
        input_description = f"(batch, history, inputs, y, x) = {tuple(frames.shape)}"
        try:
            value = self.module(frames)
        except RuntimeError as error:
            error.add_note(
                f"fieldcast called {class_name} with {input_description}. Build it from its `shapes` argument."
            )
            raise
        if getattr(value, "shape", None) != expected_shape:
            actual = tuple(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
            hint = " With this objective, `shapes.outputs` includes the spread channels." if self.shapes.extras else ""
            raise OptionError(
                f"{class_name} returned {actual} for {input_description}.\n"
                f"Return (batch, horizon, outputs, y, x) = {expected_shape}.{hint}"
            )
        return Prediction(self.head(value))

    def select_output_layers(self, layers: list[nn.Module]) -> list[nn.Module]:
        """Return the last layer that the module defines, since the head is only a gain."""
        return layers[-1:]


def build_custom_network(source: ModuleSource, shapes: Shapes) -> Network:
    """Build a `Network` from `source`, wrapping a plain module in `CustomModuleAdapter`.

    The module's type and stride are known only after it is built, so it may be built twice: a `Network` receives the
    unstacked batch, and a plain module receives the padded grid.
    """
    stacked_shapes = replace(shapes, inputs=shapes.inputs + shapes.context, known=0, static=0)
    module = _instantiate_module(source, stacked_shapes)
    padded_grid = tuple(side + -side % _get_stride(module) for side in shapes.grid)
    if isinstance(module, Network):
        network = _instantiate_module(source, shapes)
        assert isinstance(network, Network)
    else:
        if padded_grid != shapes.grid:
            module = _instantiate_module(source, replace(stacked_shapes, grid=padded_grid))
        network = CustomModuleAdapter(module, shapes)
    if any(map(is_lazy, network.parameters())):
        with torch.no_grad():
            network.eval()(Batch.make_zeros(replace(shapes, grid=padded_grid), 2))
    if any(parameter.is_complex() for parameter in network.parameters()):
        raise OptionError(
            f"{type(module).__name__} has complex parameters, which fieldcast cannot train or save.\n"
            "Store them as pairs of real values, and use torch.view_as_complex in `forward`."
        )
    return network.train()


def _instantiate_module(source: ModuleSource, shapes: Shapes) -> nn.Module:
    """Return a copy of `source` if it is a module; otherwise validate its signature and call it with `shapes`."""
    if isinstance(source, nn.Module):
        return deepcopy(source)
    name = getattr(source, "__name__", "The network's builder")
    try:
        signature(source).bind(shapes)
        takes_shapes = getattr(source, "__init__", None) is not nn.Module.__init__
    except TypeError:
        takes_shapes = False
    if not takes_shapes:
        raise OptionError(f"{name} must take one argument, `shapes`.\nAdd it, or pass `lambda shapes: {name}(...)`.")
    if not isinstance(module := source(shapes), nn.Module):
        raise OptionError(f"{name} returned a {type(module).__name__}.\nReturn a torch.nn.Module.")
    return module


def _get_stride(module: nn.Module) -> int:
    return stride if isinstance(stride := getattr(module, "stride", 1), int) else 1


def _raise_missing_module(shapes: Shapes, settings: Settings) -> Network:
    raise OptionError("own-network cannot be selected by name.\nPass your module, or its class, to `fit` as the model.")


ARCHITECTURE = Architecture(
    _raise_missing_module,
    Settings,
    {"auto": lambda _: {"weight_decay": 0.1}, "paper": lambda _: {**PUBLISHED_OPTIONS, "learning_rate": 1e-3}},
)
