"""Tiled training and prediction, and the choice of batch and tile sizes under a memory limit."""

from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
import xarray as xr
from support.fields import compute_rmse, fit_quickly, generate_red_noise, make_grid, make_temperature
from torch import nn

import fieldcast as fc
from fieldcast.forecasters.neural import memory_planner
from fieldcast.forecasters.neural.network_wrapper import NetworkWrapper
from fieldcast.forecasters.neural.tiling import Tiling, extract_tiles
from fieldcast.forecasters.pipeline import get_networks
from fieldcast.nn.network import Batch, Network, Prediction, Shapes


class LocalNetwork(Network):
    """A network with a receptive radius of two cells."""

    def __init__(self, shapes):
        super().__init__()
        self.first = nn.Conv2d(shapes.history * shapes.inputs + shapes.static, 8, 3, padding=1)
        self.head, self.horizon = nn.Conv2d(8, shapes.horizon * shapes.outputs, 3, padding=1), shapes.horizon

    def forward(self, batch):
        features = self.first(torch.cat([batch.history.flatten(1, 2), batch.static], 1)).tanh()
        return Prediction(self.head(features).unflatten(1, (self.horizon, -1)))


def fit_custom(data, network, **options):
    defaults = {"history": 4, "horizon": 3, "max_steps": 4, "validation": 0, "calibration": False}
    return fc.fit(data, network, **defaults | options)


def build_full_and_tiled(size, wraps):
    torch.manual_seed(0)
    shapes = Shapes(2, 3, 1, 1, size, static=3, wraps=wraps)
    network, scale = LocalNetwork(shapes), np.ones((3, 1), np.float32)
    full, tiled = (
        NetworkWrapper(network, shapes, 2, scale, tiling=tiling) for tiling in (None, Tiling(size, wraps, 16))
    )
    tiled.load_state_dict(full.state_dict())
    return full, tiled, Batch(torch.randn(2, 2, 1, *size), torch.empty(2, 3, 0, *size), torch.randn(2, 1, *size))


@pytest.mark.parametrize("wraps", [(False, False), (False, True)])
@pytest.mark.parametrize("size", [(37, 50), (17, 17), (9, 40), (40, 12)])
def test_blended_tiles_of_local_network_equal_full_grid(size, wraps):
    full, tiled, batch = build_full_and_tiled(size, wraps)
    torch.testing.assert_close(tiled(batch).value, full(batch).value)


def test_training_tile_crops_every_field():
    full, tiled, batch = build_full_and_tiled((30, 40), (False, True))
    target = torch.arange(1200.0).view(30, 40).expand(2, 3, 1, -1, -1)
    batch = Batch(batch.history, batch.known, batch.static, origins=np.array([5, 6]))
    tile, target_tile = tiled.tiling.sample_tiles(batch, target, np.array([29 * 40 + 1]), (0, 0))
    assert target_tile[0, 0, 0, 0].tolist() == [14 * 40 + column % 40 for column in range(-7, 9)]
    inside = (..., slice(2, None), slice(2, -2))
    torch.testing.assert_close(tiled(tile).value[inside], extract_tiles(full(batch).value, tile.cells)[inside])


def test_blending_of_different_tiles_is_continuous():
    blended = np.zeros(200)
    for index, (cells, weights) in enumerate(Tiling((1, 200), (False, True), 64).iter_tiles()):
        blended[cells] += index % 2 * weights
    assert np.ptp(blended) == pytest.approx(1)
    assert np.abs(blended - np.roll(blended, 1)).max() < 0.2


def test_tiled_training_learns_shift_across_periodic_boundary(tmp_path):
    first = np.random.default_rng(0).normal(size=(20, 48))
    data = make_grid(np.stack([np.roll(first, step, 1) for step in range(60)])).assign_coords(lon=7.5 * np.arange(48))
    options = {"history": 1, "horizon": 1, "max_steps": 150, "learning_rate": 0.02, "batch_size": 4}
    model = fit_custom(data.isel(time=slice(40)), LocalNetwork, preset="paper", tile=16, **options)
    assert model.plan["tile"] == 16
    assert compute_rmse(model, data) < 0.25
    model.save(tmp_path / "model")
    xr.testing.assert_identical(fc.load(tmp_path / "model", network=LocalNetwork).predict(data), model.predict(data))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("unet", {"objective": "quantile", "mc_dropout": 0.2, "ensemble": 2}),
        ("convlstm", {}),
        ("flow-matching", {"draws": 2, "sampling_steps": 2}),
    ],
)
def test_tiled_members_respect_mask_with_static_fields(model, options):
    data = make_temperature(60, (18, 24))
    data["t2m"][:, :5] = np.nan
    data["height"] = data["t2m"][0].fillna(0).drop_vars("time")
    fitted = fit_quickly(data, model, tile=16, static="height", batch_size=2, max_steps=2, validation=0.2, **options)
    members = fitted.predict(data, members=2)["t2m_member"]
    assert (members.notnull() == data["t2m"][0].notnull().values).all()
    assert fitted.plan["tile"] == 16


def test_tiled_explanation_equals_full_grid():
    data = make_temperature(40, (20, 30))
    model = fit_custom(data, LocalNetwork, tile=16, zero_start=False, baseline=None, batch_size=2)
    query = {"at": (54.2, 1.05), "lead": 1}
    tiled = fc.explain(model, data, **query)
    network = get_networks(model.forecaster)[0]
    network.training_result = replace(network.training_result, tile=None)
    network.to_device("cpu")
    xr.testing.assert_allclose(tiled.dataset, fc.explain(model, data, **query).dataset, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("unet", {"tile": 8}, "greater than or equal to 16"),
        ("unet", {"tile": 16, "diffusivity": 1.0}, "require the full grid"),
        ("s-rnn", {"tile": 16}, "graph of the full grid"),
    ],
)
def test_fit_rejects_unsupported_tiling(model, options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fit_quickly(make_temperature(30, (6, 20)), model, **options)


class MemoryHeavyNetwork(LocalNetwork):
    """A network that stores 8 KiB of activations per cell."""

    def forward(self, batch):
        large_activation = (self.first.bias[0] * batch.history[:, :1, :1].expand(-1, 1, 2048, -1, -1)).tanh()
        return Prediction(super().forward(batch).value + 0 * large_activation[:, :, :1])


def test_memory_planner_reduces_batch_size_before_tiling(monkeypatch):
    def resolve_batch_and_tile(mebibytes, side, **options):
        monkeypatch.setattr(memory_planner, "get_device_memory", lambda device: mebibytes * 2**20 / 0.8)
        data = make_grid(generate_red_noise(12, (side, side)))
        fitted = fit_custom(
            data, MemoryHeavyNetwork, history=1, horizon=1, max_steps=1, precision="float32", baseline=None, **options
        )
        return fitted.plan["batch_size"], fitted.plan["tile"]

    assert resolve_batch_and_tile(1000, 32) == (11, None)
    assert resolve_batch_and_tile(28, 32) == (3, None)
    with torch.no_grad():
        assert resolve_batch_and_tile(28, 32) == (3, None)
    assert resolve_batch_and_tile(80, 112, batch_size=1) == (1, 64)
    with pytest.raises(fc.FieldcastError, match=r"would need 0.1 GiB(.|\n)*Set tile=64"):
        resolve_batch_and_tile(80, 112, batch_size=1, tile=None)
    with pytest.raises(fc.FieldcastError, match="Set batch_size=3"):
        resolve_batch_and_tile(28, 32, batch_size=8)


def test_calibration_over_memory_limit_disables_only_intervals(monkeypatch, caplog):
    monkeypatch.setattr("fieldcast.forecasters.calibration.calibrator.get_host_memory_limit", lambda: 10**5)
    model = fit_quickly(data := make_temperature(), "var", calibration=True)
    assert "no quantiles or members" in caplog.text
    assert model.predict(data)["t2m"].notnull().all()
    with pytest.raises(fc.FieldcastError, match="too large"):
        model.predict(data, quantiles=0.9)


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/", "memory.max"), ("0::/job/step", "job/memory.max"), ("4:memory:/unseen", "memory/memory.limit_in_bytes")],
)
def test_device_memory_respects_cgroup_limit(monkeypatch, tmp_path, membership, file):
    monkeypatch.setattr("fieldcast.runtime.memory._CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("fieldcast.runtime.memory._CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    (tmp_path / "cgroup").write_text(f"5:cpu:/\n{membership}\n")
    (tmp_path / file).parent.mkdir(exist_ok=True)
    for text, limit in (("1048576\n", 2**20), ("max\n", psutil.virtual_memory().total)):
        (tmp_path / file).write_text(text)
        assert memory_planner.get_device_memory(torch.device("cpu")) == limit
