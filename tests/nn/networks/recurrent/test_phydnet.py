"""PhyDNet's cell and moment loss."""

import pytest
import torch
from torch.nn import functional

from fieldcast.nn.layers.special_cells import PhyCell
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.recurrent.phydnet import PhyDNet, PhyDNetSettings

SHAPES = Shapes(4, 3, 2, 2, (8, 8))


def test_moment_loss_trains_derivative_kernels():
    cell = PhyCell(1, 3)
    optimizer = torch.optim.LBFGS([cell.derivatives.weight], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        (value := cell.compute_moment_loss()).backward()
        return value

    optimizer.step(compute_loss)
    y, x = torch.meshgrid(*[torch.arange(-1.0, 2)] * 2, indexing="ij")
    field = 1 + 2 * x + 3 * x**2 + 4 * y + 5 * x * y - y**2
    at_origin = functional.conv2d(field[None], cell.derivatives.weight).view(3, 3)
    torch.testing.assert_close(at_origin, torch.tensor([[1.0, 2, 6], [4, 5, 0], [-2, 0, 0]]), atol=0.02, rtol=0)


def test_phycell_matches_prediction_correction_equations():
    cell, (observed, hidden) = PhyCell(4, 5), torch.randn(2, 3, 4, 6, 7)
    predicted = hidden + cell.combine(functional.conv2d(hidden, *cell.derivatives.parameters(), padding=2))
    gain = functional.conv2d(torch.cat([predicted, observed], 1), *cell.gain.parameters(), padding=1).sigmoid()
    torch.testing.assert_close(cell(observed, hidden), (1 - gain) * predicted + gain * observed)


def test_moment_loss_ignores_autocast():
    cell = PhyCell(4, 7)
    with torch.autocast("cpu", torch.bfloat16):
        autocast_loss = cell.compute_moment_loss()
    assert autocast_loss == cell.compute_moment_loss()


def test_phydnet_trains_both_branches_and_returns_moment_loss():
    network = PhyDNet(SHAPES, PhyDNetSettings(width=4, outer_width=4, moment_loss=0.5))
    history, teacher = torch.randn(2, 7, 2, 8, 8).split([4, 3], 1)
    prediction = network(Batch(history, torch.zeros(2, 3, 0, 8, 8), torch.zeros(2, 0, 8, 8), teacher))
    prediction.value.square().sum().backward()
    assert all(parameter.grad is not None and parameter.grad.any() for parameter in network.parameters())
    assert prediction.losses == {"moments": 0.5 * network.physical.compute_moment_loss()}


def test_phydnet_matches_published_size():
    assert sum(map(torch.numel, PhyDNet(SHAPES, PhyDNetSettings()).parameters())) == pytest.approx(3.1e6, rel=0.05)
