"""Networks and layers on grids with periodic boundaries."""

import numpy as np
import pytest
import torch
from support.fields import fit_quickly, generate_red_noise, make_temperature
from support.networks import build_network, make_batch, make_shapes

from fieldcast.nn.layers.periodic_padding import pad_periodic
from fieldcast.nn.network import Batch

NETWORKS = [("unet", {}), ("unet", {"deformable": True}), ("smaat-unet", {}), ("st-resnet", {}), ("cnn3d", {})]


@pytest.mark.parametrize("margin", [1, 3, 7])
def test_periodic_padding_supports_margin_larger_than_grid(margin):
    field = torch.randn(2, 2, 4, 3)
    expected = np.pad(field, [(0, 0), (0, 0), (0, 0), (margin, margin)], "wrap")
    np.testing.assert_array_equal(pad_periodic(field, (False, True), margin), expected)
    assert pad_periodic(field, (False, False), margin) is field


@pytest.mark.parametrize("wraps", [(False, True), (True, False)])
@pytest.mark.parametrize(("name", "settings"), NETWORKS)
@torch.no_grad()
def test_network_is_shift_equivariant_only_along_periodic_axis(name, settings, wraps):
    shapes = make_shapes(grid=(12, 12), known=3, static=2, echoes=2, wraps=wraps)
    network, batch = build_network(name, shapes, width=8, **settings).train(), make_batch(shapes)
    for key, parameter in network.named_parameters():
        if key.endswith("offsets.bias"):
            parameter.normal_(0, 5)
    forecast = network(batch).value
    for axis, is_periodic in zip((-2, -1), wraps, strict=True):
        rolled = Batch(*(part.roll(network.stride, axis) for part in (batch.history, batch.known, batch.static)))
        difference = (network(rolled).value - forecast.roll(network.stride, axis)).abs().max() / forecast.std()
        assert difference < 1e-3 if is_periodic else difference > 0.1


@pytest.mark.parametrize(("name", "settings"), NETWORKS)
def test_fitted_model_is_shift_equivariant_in_longitude(name, settings):
    data = make_temperature(40, (5, 24)).assign_coords(lon=("lon", 15.0 * np.arange(24), {"units": "degrees_east"}))
    data["t2m"][:] = generate_red_noise(40, (5, 24))
    options = {"baseline": None, "climatology": False, "location_channels": 0, "zero_start": False}
    model = fit_quickly(data, name, width=8, **options, **settings)
    forecast = model.predict(data)["t2m"]
    assert forecast.std("lon").min() > 1e-3
    np.testing.assert_allclose(model.predict(data.roll(lon=4))["t2m"], forecast.roll(lon=4), atol=1e-4)


@pytest.mark.parametrize(("name", "settings"), NETWORKS)
def test_periodic_network_trains_in_bfloat16_and_zero_head_forecasts_zero(name, settings):
    shapes = make_shapes(known=3, static=2, echoes=2, wraps=(False, True))
    network, batch = build_network(name, shapes, width=8, **settings), make_batch(shapes)
    with torch.autocast("cpu", torch.bfloat16):
        forecast = network(batch).value
    forecast.square().mean().backward()
    assert forecast.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    for parameter in network.head.parameters():
        torch.nn.init.zeros_(parameter)
    assert not network(batch).value.any()
