"""Builders of small networks and of random batches for them."""

import torch

from fieldcast.core.config import select_fields
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.nn.architecture import ProblemSize
from fieldcast.nn.network import Batch, Shapes


def build_network(name, shapes, preset="auto", **settings):
    """Build the registered network `name` from `preset`, overridden by `settings`."""
    architecture = get_model_spec(name).load()
    defaults = architecture.presets[preset](ProblemSize(shapes.grid, 100, False))
    return architecture.network(
        shapes, architecture.settings.parse(select_fields(architecture.settings, settings), defaults)
    )


def make_shapes(history=4, horizon=3, **overrides):
    """Return `Shapes` for one variable on an 8 x 12 grid, unless `overrides` replaces them."""
    return Shapes(history, horizon, **{"inputs": 1, "outputs": 1, "grid": (8, 12)} | overrides)


def make_batch(shapes, samples=3, teacher=False, progress=1.0):
    """Return a random batch for `shapes`, with targets if `teacher` is true."""

    def make_field(*sizes):
        return torch.randn(samples, *sizes, *shapes.grid)

    target = make_field(shapes.horizon, shapes.outputs) if teacher else None
    parts = (
        make_field(shapes.history, shapes.inputs),
        make_field(shapes.horizon, shapes.known),
        make_field(shapes.static),
    )
    return Batch(*parts, target, progress=progress)
