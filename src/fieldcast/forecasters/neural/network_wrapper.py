"""The wrapper around every network: tiling, padding, location embeddings, per-lead scaling and Monte Carlo dropout."""

from dataclasses import replace
from functools import partial
from math import sqrt

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from fieldcast.core.errors import OptionError
from fieldcast.forecasters.neural.tiling import Tiling, extract_batch_tiles, extract_tiles
from fieldcast.nn.network import Batch, Network, Prediction, Shapes

_TRANSPOSED_LAYER_TYPES = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LINEAR_LAYER_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED_LAYER_TYPES)

type MemberKey = tuple[int, int]
"""A seed and the index of an ensemble member."""


class MonteCarloDropout:
    """Monte Carlo dropout (Gal and Ghahramani, 2016): scales each input channel of the last layer by a random factor.

    The factors multiply the weights, so one sample is one network, identical at every location and step for any
    feature layout, and a member is a coherent field. Only the last layer is perturbed, since it is linear and follows
    every batch norm, which centers the members on the forecast. The factors are Gaussian, with the variance of
    Bernoulli dropout at `rate` (Srivastava et al., 2014). With few channels, binary masks would often repeat a member.
    """

    def __init__(self, network: Network, rate: float) -> None:
        self.std = sqrt(rate / (1 - rate))
        self.input_axes = {
            f"{name}.weight": 0 if isinstance(layer, _TRANSPOSED_LAYER_TYPES) else 1
            for name, layer in _find_output_layers(network)
        }
        if not self.input_axes:
            raise OptionError(
                f"mc_dropout={rate} acts on a last linear or convolutional layer, and this network has none.\n"
                "End it with one, or use `ensemble`."
            )

    def sample_weights(self, network: Network, member_key: MemberKey | None) -> dict[str, Tensor]:
        """Return the perturbed weights by name. Without `member_key`, seed from torch's generator, as in training."""
        generator = np.random.default_rng(member_key or int(torch.randint(2**62, (), device="cpu")))
        perturbed = {}
        for name, axis in self.input_axes.items():
            weight = network.get_parameter(name)
            shape = [side if index == axis else 1 for index, side in enumerate(weight.shape)]
            perturbed[name] = weight * weight.new_tensor(generator.normal(1, self.std, shape))
        return perturbed


def _find_output_layers(network: Network) -> list[tuple[str, nn.Module]]:
    names: dict[nn.Module, str] = {
        layer: name
        for name, layer in network.named_modules()
        if isinstance(layer, _LINEAR_LAYER_TYPES) and isinstance(layer.weight, nn.Parameter)
    }
    return [(names[layer], layer) for layer in network.select_output_layers(list(names))]


class NetworkWrapper(nn.Module):
    """Adapts a network to any grid size. It owns the location embeddings, so that the network fits other grids."""

    lead_scale: Tensor

    def __init__(
        self,
        network: Network,
        shapes: Shapes,
        location_channels: int,
        lead_scale: np.ndarray,
        dropout: float = 0,
        tiling: Tiling | None = None,
    ) -> None:
        """Wrap `network`. `shapes` describes the full grid; with `tiling`, the network is built for one tile."""
        super().__init__()
        self.network, self.shapes, self.location_channels, self.tiling = network, shapes, location_channels, tiling
        network_shapes = tiling.get_tile_shapes(shapes) if tiling else shapes
        self.grid, self.periodic_axes = network_shapes.grid, network_shapes.wraps
        self.margins = [
            _compute_margins(network, side, is_periodic)
            for side, is_periodic in zip(self.grid, self.periodic_axes, strict=True)
        ]
        self.locations = nn.Parameter(0.1 * torch.randn(location_channels, *shapes.grid)) if location_channels else None
        self.register_buffer("lead_scale", torch.tensor(lead_scale)[:, :, None, None], persistent=False)
        self.dropout = MonteCarloDropout(network, dropout) if dropout else None
        for layer in network.modules():
            if isinstance(layer, nn.GroupNorm):
                layer.register_forward_pre_hook(_require_input_gradient)

    def forward(self, batch: Batch, member_key: MemberKey | None = None, location: int | None = None) -> Prediction:
        """Run the network. `member_key` selects a dropout member; without it, dropout is active only in training.

        With `location`, only the output at that location is valid, and tiles that do not contribute to it are skipped.
        """
        if self.tiling is None or batch.cells is not None:
            return self._run_network(batch, member_key)
        batch_size, shapes = len(batch.history), self.shapes
        blended = batch.history.new_zeros(batch_size, shapes.horizon, shapes.outputs, shapes.grid[0] * shapes.grid[1])
        for positions, weights in self.tiling.iter_tiles():
            if location is None or weights[positions == location].any():
                cells = torch.tensor(positions, device=blended.device)
                tile = extract_batch_tiles(batch, cells.expand(batch_size, -1, -1))
                should_recompute = torch.is_grad_enabled() and batch.history.requires_grad  # bounds memory
                run_tile = (
                    partial(checkpoint, self._run_network, use_reentrant=False)
                    if should_recompute
                    else self._run_network
                )
                blended.index_add_(
                    -1, cells.flatten(), (run_tile(tile, member_key).value * blended.new_tensor(weights)).flatten(-2)
                )
        return Prediction(blended.unflatten(-1, shapes.grid))

    def _run_network(self, batch: Batch, member_key: MemberKey | None) -> Prediction:
        static = batch.static
        if self.locations is not None:
            locations = self.locations.expand(len(static), -1, -1, -1)
            static = torch.cat([static, locations if batch.cells is None else extract_tiles(locations, batch.cells)], 1)
        teacher = None if batch.teacher is None else self._pad_constant(batch.teacher / self.lead_scale, torch.nan)
        history, known, static = map(self._pad_input, (batch.history, batch.known, static))
        observed = None if batch.observed is None else self._pad_constant(batch.observed, False)
        batch = replace(batch, history=history, known=known, static=static, teacher=teacher, observed=observed)
        if self.dropout and (self.training or member_key):
            prediction = functional_call(self.network, self.dropout.sample_weights(self.network, member_key), (batch,))
        else:
            prediction = self.network(batch)
        ((top, _), (left, _)), (rows, columns) = self.margins, self.grid
        scale = F.pad(self.lead_scale, (0, 0, 0, 0, 0, self.shapes.extras), value=1)  # the objective scales the spread
        return replace(prediction, value=prediction.value[..., top : top + rows, left : left + columns] * scale)

    def _pad_constant(self, field: Tensor, value: float) -> Tensor:
        """Pad a loss input with `value`, since periodic padding would count the halo's cells twice."""
        return F.pad(field, (*self.margins[1], *self.margins[0]), value=value)

    def _pad_input(self, field: Tensor) -> Tensor:
        """Pad `field` periodically along periodic axes, and with trailing zeros along the others."""
        for axis, (before, after), is_periodic in zip((-2, -1), self.margins, self.periodic_axes, strict=True):
            if is_periodic and before + after:
                side = field.shape[axis]
                field = field.index_select(axis, torch.arange(-before, side + after, device=field.device) % side)
            elif after:
                field = F.pad(field, (0, after) if axis == -1 else (0, 0, 0, after))
        return field


def _require_input_gradient(norm: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Make `inputs` require gradients if `norm` is being trained.

    On the CPU, the backward pass of torch's group norm crashes on a channels-last input that requires no gradient.
    This occurs at the first trainable norm after frozen layers.
    """
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in norm.parameters()):
        return tuple(tensor if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in inputs)
    return inputs


def _compute_margins(network: Network, side: int, is_periodic: bool) -> tuple[int, int]:
    """Return the padding before and after an axis. Padding moves a periodic boundary, so it always requires a halo."""
    has_exact_period = network.wraps and side % network.stride == 0 and side >= network.min_side
    halo = network.halo if is_periodic and not has_exact_period else 0
    padded = max(side + 2 * halo, network.min_side)
    return halo, padded + -padded % network.stride - side - halo
