"""The discrete residual of the advection-diffusion equation.

Advection is semi-Lagrangian and diffusion is Crank-Nicolson, so the residual stays accurate and bounded at any
Courant number.
"""

from collections.abc import Sequence
from itertools import product
from math import ceil

import numpy as np
import torch
from torch import Tensor

from fieldcast.core.geometry import Geometry
from fieldcast.spatial.cells import compute_cell_jacobians

_MAX_LATITUDE = 80
"""Closer to a pole, trajectories curve too sharply in latitude and longitude to be traced."""

_MAX_SUBSTEPS = 8
_SUBSTEP_CELLS = 2
_LINEAR_NODES, _CUBIC_NODES = (0, 1), (-1, 0, 1, 2)


class AdvectionDiffusionOperator:
    """The operator on an orthogonal grid. Lengths are in meters, or in coordinate units times `lengths`."""

    def __init__(self, geometry: Geometry, lengths: Sequence[float] = (1, 1)) -> None:
        """Precompute the grid metrics. `lengths` holds the length of one unit of y and of one unit of x."""
        self.periodic_axes = geometry.periodic_axes
        sides = compute_cell_jacobians(geometry) * np.array(lengths)[:, None]
        usable = np.abs(np.linalg.det(np.nan_to_num(sides))) > 0
        if geometry.is_geographic and geometry.coordinates is not None:
            usable &= np.abs(geometry.coordinates[:, 0].reshape(geometry.shape)) <= _MAX_LATITUDE
        inverse = np.full(sides.shape, np.nan)
        inverse[usable] = np.linalg.inv(sides[usable])
        self.to_cells = torch.tensor(inverse, dtype=torch.float32).permute(2, 3, 0, 1)  # (side, direction, y, x)
        self.couplings = torch.tensor(
            _compute_laplacian_weights(sides, usable, self.periodic_axes), dtype=torch.float32
        )

    def compute_residual(self, fields: Tensor, velocity: Tensor, durations: Tensor, diffusivity: float) -> Tensor:
        """Return the residual of each step, (batch, step, target, y, x), in the units of `fields`.

        `fields` has one more step, `velocity` is (northward, eastward) with shape (batch, step, 2, y, x), and
        `durations` is (batch, step). The last two broadcast over batch and step. The result is NaN wherever it depends
        on a NaN or on a value outside the grid.
        """
        durations = durations[..., None, None, None]
        displacements = (self.to_cells.to(fields.device) * velocity[:, :, None]).sum(3) * durations
        before, after, stiffness = fields[:, :-1], fields[:, 1:], fields.new_ones(())
        if diffusivity:
            couplings = self.couplings.to(fields.device)
            diffusion_weights = diffusivity * durations / 2 * couplings.nan_to_num()[:, None, None, None]
            flows = self._compute_neighbor_differences(fields).masked_fill(
                couplings.isnan()[:, None, None, None], torch.nan
            )
            before = before + (diffusion_weights * flows[:, :, :-1]).sum(0)
            after = after - (diffusion_weights * flows[:, :, 1:]).sum(0)
            stiffness = 1 + diffusion_weights.sum(0)  # or small cells would outweigh all others
        departure_points = self._compute_departure_points(displacements)
        return (after - self._interpolate_fields(before, departure_points, _CUBIC_NODES)) / stiffness

    def _compute_neighbor_differences(self, fields: Tensor) -> Tensor:
        return torch.stack([fields.roll(shift, side - 2) - fields for side, shift in product((0, 1), (1, -1))])

    def _compute_departure_points(self, displacements: Tensor) -> Tensor:
        """Trace each cell back one step by the midpoint rule. `displacements` is in cells per step."""
        axes = (
            torch.arange(side, dtype=displacements.dtype, device=displacements.device)
            for side in displacements.shape[-2:]
        )
        positions = torch.stack(torch.meshgrid(*axes, indexing="ij")).expand_as(displacements)
        substeps = min(_MAX_SUBSTEPS, max(1, ceil(displacements.nan_to_num().abs().max().item() / _SUBSTEP_CELLS)))
        displacements = displacements / substeps
        for _ in range(substeps):
            midpoints = positions - self._interpolate_fields(displacements, positions, _LINEAR_NODES) / 2
            positions = positions - self._interpolate_fields(displacements, midpoints, _LINEAR_NODES)
        return positions

    def _interpolate_fields(self, fields: Tensor, positions: Tensor, nodes: tuple[int, ...]) -> Tensor:
        """Lagrange-interpolate `fields`, (batch, step, channel, y, x), at `positions`, (batch, step, 2, y, x)."""
        sizes, is_undefined = fields.shape[-2:], positions.isnan().any(2, keepdim=True).flatten(3)
        missing, values = fields.isnan().flatten(3), fields.nan_to_num().flatten(3)
        rows, columns = (
            _build_stencil(
                positions[:, :, side, None].nan_to_num().flatten(3), nodes, sizes[side], self.periodic_axes[side]
            )
            for side in (0, 1)
        )
        total = torch.zeros_like(values)
        for (row, row_weight, row_out), (column, column_weight, column_out) in product(rows, columns):
            cells, weight = (row * sizes[1] + column).expand_as(values), row_weight * column_weight
            total = total + weight * values.gather(3, cells)
            is_undefined = is_undefined | ((row_out | column_out | missing.gather(3, cells)) & (weight != 0))
        return total.masked_fill(is_undefined, torch.nan).unflatten(3, sizes)


def _build_stencil(
    positions: Tensor, nodes: tuple[int, ...], size: int, is_periodic: bool
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return, for each node along one axis, its index, its weight and whether it is outside the grid."""
    base, stencil = positions.floor(), []
    for node in nodes:
        weight = torch.stack(
            [(positions - base - other_node) / (node - other_node) for other_node in nodes if other_node != node]
        ).prod(0)
        index = base.clamp(-(2**30), 2**30).long() + node
        stencil.append((index % size, weight, (index % size != index) & (not is_periodic)))
    return stencil


def _compute_laplacian_weights(sides: np.ndarray, usable: np.ndarray, periodic_axes: tuple[bool, ...]) -> np.ndarray:
    """Return the finite-volume Laplacian's weight on the difference from each neighbor, with shape (4, y, x)."""
    lengths = np.where(usable[..., None], np.linalg.norm(sides, axis=-2), np.nan)
    couplings = []
    for side, shift in product((0, 1), (1, -1)):
        faces = (lengths + np.roll(lengths, shift, side)) / 2
        coupling = faces[..., 1 - side] / faces[..., side] / lengths.prod(axis=-1)
        if not periodic_axes[side]:
            np.moveaxis(coupling, side, 0)[0 if shift == 1 else -1] = np.nan
        couplings.append(coupling)
    return np.stack(couplings)
