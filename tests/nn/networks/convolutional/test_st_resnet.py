"""ST-ResNet's branches, their fusion, and the seasonal lags that its presets choose."""

import pytest
import torch
from support.networks import build_network, make_batch, make_shapes
from torch.nn import functional

from fieldcast.nn.architecture import ProblemSize
from fieldcast.nn.networks.convolutional.st_resnet import ARCHITECTURE


def test_st_resnet_matches_published_size():
    """Count the authors' TaxiBJ network layer by layer. Here `NetworkWrapper` holds the per-cell weights."""
    cells, layer = 2 * 32 * 32, 64 * 64 * 9 + 64
    branches = sum(2 * frames * 64 * 9 + 64 + 24 * layer + 64 * 2 * 9 + 2 + cells for frames in (3, 1, 1))
    with torch.device("meta"):
        network = build_network(
            "st-resnet", make_shapes(3, 1, inputs=2, outputs=2, known=4 + 28, static=16, echoes=2), "paper"
        )
    count = sum(parameter.numel() for parameter in network.parameters())
    assert count == pytest.approx(branches + 29 * 10 + 11 * cells, rel=0.02)


@torch.no_grad()
def test_st_resnet_fuses_branches_per_cell_and_adds_external_inputs():
    def apply_convolution(layer, features):
        return functional.conv2d(features, layer.weight, layer.bias, padding="same")

    shapes = make_shapes(outputs=2, known=7, static=3, echoes=3)
    network, batch = build_network("st-resnet", shapes, "paper", width=4, blocks=2), make_batch(shapes)
    external = torch.cat([batch.known[:, :, 6], batch.static], 1)
    expected = apply_convolution(network.head[3], apply_convolution(network.external[0], external).relu())
    weights = 1 + apply_convolution(network.fusion, batch.static).unflatten(1, (3, 6))
    for index, frames in enumerate([batch.history, batch.known[:, :, :4], batch.known[:, :, 4:6]]):
        first, *units, _ = network.branches[index]
        features = apply_convolution(first, frames.flatten(1, 2))
        for _, inner, _, outer in units:
            features = features + apply_convolution(outer, apply_convolution(inner, features.relu()).relu())
        expected += weights[:, index] * apply_convolution(network.head[index], features.relu())
    torch.testing.assert_close(network(batch).value.flatten(1, 2), expected)


@pytest.mark.parametrize(("echoes", "branches"), [(0, 1), (1, 2), (2, 3)])
def test_st_resnet_omits_branch_without_frames(echoes, branches):
    shapes = make_shapes(known=echoes, echoes=echoes)
    network = build_network("st-resnet", shapes, width=4, norm=True)
    assert len(network.branches) == len(network.head) == branches
    assert network(make_batch(shapes)).value.shape == (3, 3, 1, 8, 12)


@pytest.mark.parametrize(
    ("preset", "periods", "windows", "echoes"),
    [
        ("paper", (48, 336, 17532), 60_000, (48, 336)),
        ("paper", (), 100, ()),
        ("auto", (24, 168), 2000, (24, 48, 168, 336)),
        ("auto", (24, 168), 600, (24, 168)),
        ("auto", (12,), 600, (12,)),
        ("auto", (), 100, ()),
    ],
)
def test_presets_choose_seasonal_lags_from_periods(preset, periods, windows, echoes):
    assert ARCHITECTURE.presets[preset](ProblemSize((8, 8), windows, False, periods))["echoes"] == echoes
