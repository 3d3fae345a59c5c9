"""User-defined modules as documented, periodic grid boundaries, and grids too large for attention."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from support.fields import compute_rmse, fit_quickly, generate_red_noise, make_grid, make_temperature
from support.space_time import make_station_dataset, simulate_starma
from torch import nn

import fieldcast as fc
from fieldcast.forecasters.registry import MODELS
from fieldcast.nn.network import Network, Prediction
from fieldcast.nn.networks.pointwise.mlp import MLP, MLPSettings


@pytest.fixture(scope="module")
def documented_network():
    """Return the `Tiny` class, which the first code block of docs/development.md defines."""
    namespace = {}
    page = (Path(__file__).parents[3] / "docs/development.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], namespace)
    return namespace["Tiny"]


def make_drifting_data(steps=300):
    strip = np.random.default_rng(0).normal(size=(8, 12 + steps))
    return make_grid(np.stack([strip[:, step : step + 12] for step in range(steps)]))


def test_custom_network_learns_saves_and_loads(documented_network, tmp_path):
    data = 280 + make_drifting_data()
    result = fc.forecast(data, documented_network, history=2, horizon=1, baseline="climatology", max_steps=200)
    scores = result.scores.overall["rmse"]["t2m"]
    assert scores["own-network"] < 0.6 * scores["climatology"]
    result.model.save(tmp_path / "model")
    xr.testing.assert_identical(
        fc.load(tmp_path / "model", network=documented_network).predict(data), result.model.predict(data)
    )
    with pytest.raises(fc.FieldcastError, match="network="):
        fc.load(tmp_path / "model")
    with pytest.raises(fc.FieldcastError, match="don't fit this network"):
        fc.load(tmp_path / "model", network=lambda shapes: nn.Linear(1, 1)).predict(data)


def test_custom_module_is_copied_and_output_shape_is_validated():
    module, data = nn.Sequential(nn.Flatten(1, 2), nn.Conv2d(4, 3, 1), nn.Unflatten(1, (3, 1))), make_temperature()
    before = module[1].weight.clone()
    options = {"history": 4, "max_steps": 3, "preset": "paper"}
    assert np.isfinite(fc.fit(data, module, horizon=3, **options).predict(data)["t2m"]).all()
    assert torch.equal(module[1].weight, before)
    with pytest.raises(fc.FieldcastError, match=r"Sequential returned \(\d+, 3, 1, 4, 5\)"):
        fc.fit(data, module, horizon=2, **options)
    with pytest.raises(fc.FieldcastError, match="cannot be selected by name"):
        fc.fit(data, "own-network", **options)


class PerCellModule(nn.Module):
    stride = 4

    def __init__(self, shapes):
        super().__init__()
        self.mix, self.bias = nn.LazyConv2d(shapes.horizon, 1), nn.Parameter(torch.zeros(shapes.grid))

    def forward(self, frames):
        return (self.mix(frames.flatten(1, 2)) + self.bias)[:, :, None]


def test_custom_module_supports_lazy_layers_and_per_cell_weights(tmp_path):
    data = make_temperature(60, (5, 18)).assign_coords(lon=np.arange(18) * 20.0)
    model = fc.fit(data, PerCellModule, history=2, horizon=2, max_steps=3, validation=0)
    model.save(tmp_path / "model")
    xr.testing.assert_identical(fc.load(tmp_path / "model", network=PerCellModule).predict(data), model.predict(data))


def test_builder_function_can_return_network():
    """A `Network` receives the known inputs apart from the history, which a plain module does not."""
    data = make_grid(generate_red_noise(200, autocorrelation=0))
    data["sun"] = -data["t2m"]
    built_shapes = []

    def build_network(shapes):
        built_shapes.append(shapes)
        return MLP(shapes, MLPSettings(width=16))

    options = {"baseline": None, "climatology": False, "max_steps": 80, "learning_rate": 0.02, "averaging": 0}
    model = fc.fit(data.head(time=150), build_network, target="t2m", known="sun", history=2, horizon=1, **options)
    assert built_shapes[-1].known > 0
    assert compute_rmse(model, data) < 0.3 * data["t2m"].std()


@pytest.mark.parametrize(
    ("source", "message"),
    [(nn.Linear, "must take one argument"), (lambda _: nn.Linear(1, 1, dtype=torch.cfloat), "complex parameters")],
)
def test_unsupported_custom_module_is_rejected(source, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fc.fit(make_temperature(), source, max_steps=1)


def test_grid_only_baseline_is_rejected_on_stations():
    with pytest.raises(fc.FieldcastError, match="optical-flow needs a grid"):
        fit_quickly(make_station_dataset(simulate_starma(80, 5)), "tcn", baseline="optical-flow")


@pytest.mark.parametrize("columns", [24, 18])
def test_custom_network_reads_across_periodic_boundary(columns):
    class Shift(Network):
        stride = 4

        def __init__(self, shapes):
            super().__init__()
            self.head = nn.Conv2d(1, 1, 1)

        def forward(self, batch):
            east = nn.functional.pad(batch.history[:, -1], (-1, 1))
            return Prediction((east + 0 * self.head(east))[:, None])

    data = make_grid(generate_red_noise(40, (3, columns))).assign_coords(lon=np.arange(columns) * 360 / columns)
    forecast = fc.fit(data, Shift, history=1, horizon=1, preset="paper", max_steps=1).predict(data)["t2m"]
    np.testing.assert_allclose(forecast[0], np.roll(data["t2m"][-1], -1, axis=-1), atol=1e-5)


@pytest.mark.parametrize("model", [name for name, spec in MODELS.items() if spec.family == "transformer"])
def test_attention_memory_error_suggests_working_patch_size(model, monkeypatch):
    data, memory_limit = make_temperature(10, (96, 96)), 2**26
    monkeypatch.setattr("fieldcast.forecasters.neural.memory_planner.get_device_memory", lambda device: memory_limit)
    with pytest.raises(fc.FieldcastError, match=r"would need [\d,.]+ GiB") as error_info:
        fit_quickly(data, model, patch=1, batch_size=2, tile=None)
    suggested_patch = int(re.search(r"Set patch=(\d+)", str(error_info.value))[1])
    fit_quickly(data, model, patch=suggested_patch, batch_size=2, max_steps=1)
