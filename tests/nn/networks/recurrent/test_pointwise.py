"""Compare `rnn`, `lstm` and `gru` with torch's modules and the survey's equations."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from torch import nn

import fieldcast as fc
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.nn.network import Batch, Shapes

NAMES = ["rnn", "lstm", "gru"]
GRID = Shapes(history=4, horizon=3, inputs=2, outputs=1, grid=(3, 5), known=1, static=2)
STATIONS = replace(GRID, grid=(5, 1), stations=True)
ONE_LEAD = Shapes(history=5, horizon=1, inputs=2, outputs=2, grid=(3, 4))


def build_network(name, shapes, **settings):
    architecture = get_model_spec(name).load()
    return architecture.network(shapes, architecture.settings(width=6, **settings))


def make_batch(shapes):
    return Batch(
        torch.randn(2, shapes.history, shapes.inputs, *shapes.grid, requires_grad=True),
        torch.randn(2, shapes.horizon, shapes.known, *shapes.grid),
        torch.randn(2, shapes.static, *shapes.grid),
    )


def assert_forecast_matches_hidden_state(hidden, network, batch):
    expected = network.head.weight.flatten(1) @ hidden + network.head.bias
    torch.testing.assert_close(network(batch).value[1, 0, :, 2, 1], expected)


@pytest.mark.parametrize(("name", "module"), [("rnn", nn.RNN), ("lstm", nn.LSTM)])
def test_two_layer_network_matches_torch(name, module):
    network, reference, batch = build_network(name, ONE_LEAD, layers=2), module(2, 6, 2), make_batch(ONE_LEAD)
    for cell, layer_weights in zip(network.cells, reference.all_weights, strict=True):
        weight, bias = cell.parameters()
        cell_weights = weight[0, :, :-6], weight[0, :, -6:], bias, 0 * bias
        for reference_weight, values in zip(layer_weights, cell_weights, strict=True):
            reference_weight.data.copy_(values)
    assert_forecast_matches_hidden_state(reference(batch.history[1, :, :, 2, 1])[0][-1], network, batch)


def test_gru_matches_equations_12_to_14():
    network, batch, hidden = build_network("gru", ONE_LEAD), make_batch(ONE_LEAD), torch.zeros(6)
    gates, gates_bias, candidate, candidate_bias = network.cells[0].parameters()
    for values in batch.history[1, :, :, 2, 1]:
        reset, update = (gates[0] @ torch.cat([values, hidden]) + gates_bias).sigmoid().chunk(2)
        proposed = (candidate[0] @ torch.cat([values, reset * hidden]) + candidate_bias).tanh()
        hidden = update * hidden + (1 - update) * proposed
    assert_forecast_matches_hidden_state(hidden, network, batch)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shapes", [GRID, STATIONS])
@pytest.mark.parametrize("use_bfloat16", [False, True])
def test_forecast_depends_on_all_parameters_and_only_local_history(name, shapes, use_bfloat16):
    network, batch = build_network(name, shapes, layers=2, dropout=0.1), make_batch(shapes)
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
        value = network(batch).value
    assert (value.shape, value.dtype) == ((2, 3, 1, *shapes.grid), torch.float32)
    value[1, :, :, 2, 0].sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())
    assert batch.history.grad[1, :, :, 2, 0].all()
    assert batch.history.grad.count_nonzero() == shapes.history * shapes.inputs


@pytest.mark.parametrize("name", NAMES)
def test_forecast_is_equivariant_to_station_order(name):
    network, batch, order = build_network(name, STATIONS), make_batch(STATIONS), [3, 0, 4, 2, 1]
    permuted = Batch(*(part[..., order, :] for part in (batch.history, batch.known, batch.static)))
    torch.testing.assert_close(network(permuted).value, network(batch).value[..., order, :])


def make_oscillation_data():
    values = np.sin(0.9 * np.arange(200)[:, None] + np.arange(4))
    coords = {"time": pd.date_range("2020", periods=200, freq="h"), "station": list("abcd")}
    return xr.Dataset({"level": (("time", "station"), values)}, coords)


@pytest.mark.parametrize("name", NAMES)
def test_network_learns_oscillation_at_stations(name):
    data = make_oscillation_data()
    options = {"baseline": None, "climatology": False, "max_steps": 150, "learning_rate": 0.01}
    past = data.isel(time=slice(-2))
    forecast = fc.fit(past, name, history=4, horizon=2, calibration=False, **options).predict(past)
    np.testing.assert_allclose(forecast["level"], data["level"][-2:], atol=0.2)


@pytest.mark.parametrize("name", NAMES)
def test_paper_preset_fits_and_patch_is_rejected(name):
    options = {"history": 4, "horizon": 2, "max_steps": 2}
    model = fc.fit(make_oscillation_data(), name, preset="paper", **options)
    assert model.n_parameters == {"rnn": 1, "lstm": 4, "gru": 3}[name] * 64 * (1 + 64 + 1) + 65
    with pytest.raises(fc.FieldcastError, match="patch=2 is not allowed"):
        fc.fit(make_oscillation_data(), name, patch=2, **options)
