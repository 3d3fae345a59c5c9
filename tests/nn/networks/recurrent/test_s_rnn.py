"""Compare Structural-RNN with torch's LSTM, and its graph with manually computed values."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy.sparse import csr_array
from support.fields import fit_quickly, generate_red_noise, make_grid, make_record
from torch import nn

import fieldcast as fc
from fieldcast.forecasters.neural.encoding import build_edge_matrices
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.recurrent.s_rnn import StructuralRNN, StructuralRNNSettings

CHAIN = np.stack([np.eye(8, k=-1), np.eye(8, k=1)])


def build_structural_rnn(types, history=4, horizon=3, dense_layers=2):
    shapes = Shapes(history, horizon, 2, 1, (types.shape[1], 1), stations=True)
    settings = StructuralRNNSettings(width=5, edge_width=3, dense_layers=dense_layers, dense_width=16, last_width=12)
    return StructuralRNN(replace(shapes, graph=lambda: [csr_array(matrix) for matrix in types]), settings)


def compute_forecast(network, history):
    samples, _, _, *grid_shape = history.shape
    empty = torch.empty(samples, network.shapes.horizon, 0, *grid_shape)
    return network(Batch(history, empty, empty[:, 0])).value


def make_station_data(values, **coordinates):
    coords = {name: ("station", np.array(coordinate, float)) for name, coordinate in coordinates.items()}
    coords["time"] = pd.date_range("2020", periods=len(values), freq="h")
    coords["station"] = [f"s{index}" for index in range(values.shape[1])]
    return xr.Dataset({"level": (("time", "station"), values)}, coords)


def make_drifting_noise(steps=300, size=12):
    """Return white noise that advances by one station per step."""
    strip = np.random.default_rng(0).normal(size=steps + size)
    return np.lib.stride_tricks.sliding_window_view(strip, size)[:steps, ::-1].copy()


def get_edge_matrices(data):
    record = replace(make_record(data), geometry=fit_quickly(data, "persistence").schema.geometry)
    return np.array([matrix.csr.toarray() for matrix in build_edge_matrices(record)])


def apply_dense_layers(layers, values, group=0):
    for affine, _ in layers:
        values = (values @ affine.weight[group].T + affine.bias.view(affine.groups, -1)[group]).relu()
    return values


def apply_reference_lstm(cell, values, group=0):
    weight, bias = cell.gates.weight[group], cell.gates.bias.view(cell.groups, -1)[group]
    reference = nn.LSTM(values.shape[1], cell.width)
    weights = weight[:, : -cell.width], weight[:, -cell.width :], bias, 0 * bias
    reference.load_state_dict(dict(zip(reference.state_dict(), weights, strict=True)))
    return reference(values)[0]


def test_structural_rnn_matches_edge_and_node_lstms():
    types = np.zeros((2, 4, 4))
    types[0, 1, 0], types[0, 1, 3], types[1, 1, 2], types[1, 0, 1] = 1, 0.5, 1, 1
    network, history = build_structural_rnn(types, horizon=1), torch.randn(2, 4, 2, 4, 1)
    first, second, third, fourth = history[1, ..., 0].unbind(-1)
    links = [
        torch.cat([second, first], 1) + 0.5 * torch.cat([second, fourth], 1),
        torch.cat([second, third], 1),
        torch.cat([second, second[[0, 0, 1, 2]]], 1),
    ]
    edges = []
    for group, edge_features in enumerate(links):
        embedded = apply_dense_layers(network.embedding, edge_features, group)
        edges.append(apply_reference_lstm(network.edges, torch.cat([edge_features, embedded], 1), group))
    node_input = torch.cat([second, *edges], 1)
    node_output = apply_reference_lstm(network.nodes, node_input)
    features = apply_dense_layers(network.decoder, torch.cat([node_output, node_input], 1))[-1]
    expected = network.head.weight.flatten(1) @ features + network.head.bias
    torch.testing.assert_close(compute_forecast(network, history)[1, 0, :, 1, 0], expected)


@pytest.mark.parametrize(
    ("types", "lead", "expected_stations"),
    [(CHAIN, 0, [3, 4, 5]), (CHAIN, 1, [2, 3, 4, 5, 6]), (CHAIN[:1], 2, [1, 2, 3, 4]), (CHAIN[:0], 2, [4])],
)
def test_receptive_field_grows_one_edge_per_lead(types, lead, expected_stations):
    history = torch.randn(2, 4, 2, 8, 1, requires_grad=True)
    compute_forecast(build_structural_rnn(types), history)[0, lead, 0, 4].backward()
    assert history.grad[0].abs().sum((0, 1, 3)).nonzero().ravel().tolist() == expected_stations
    assert not history.grad[1].any()


def test_structural_rnn_is_equivariant_to_station_order():
    order, history = np.random.default_rng(0).permutation(8), torch.randn(2, 4, 2, 8, 1)
    network, permuted = build_structural_rnn(CHAIN), build_structural_rnn(CHAIN[:, order][:, :, order])
    permuted.load_state_dict(network.state_dict())
    torch.testing.assert_close(
        compute_forecast(permuted, history[..., order, :]), compute_forecast(network, history)[..., order, :]
    )


@pytest.mark.parametrize("types", [CHAIN, np.zeros((0, 1, 1))])
@pytest.mark.parametrize("dense_layers", [0, 1, 2])
@pytest.mark.parametrize("use_bfloat16", [False, True])
def test_parameters_of_every_edge_type_get_gradients(types, dense_layers, use_bfloat16):
    network = build_structural_rnn(types, dense_layers=dense_layers)
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
        value = compute_forecast(network, torch.randn(2, 4, 2, types.shape[1], 1))
    assert value.dtype == torch.float32
    value.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())
    assert network.edges.gates.weight.grad.flatten(1).any(1).all()


def test_edges_wrap_on_global_grid_and_skip_unobserved_cells():
    data = make_grid(generate_red_noise(20, (2, 4)))
    data = data.assign_coords(lon=data["lon"].copy(data=[0.0, 90, 180, 270]))
    data["t2m"][:, 0, 1] = np.nan
    assert [list(zip(*matrix.nonzero(), strict=True)) for matrix in get_edge_matrices(data)] == [
        [(4, 0), (6, 2), (7, 3)],
        [(0, 4), (2, 6), (3, 7)],
        [(0, 3), (3, 2), (4, 7), (5, 4), (6, 5), (7, 6)],
        [(2, 3), (3, 0), (4, 5), (5, 6), (6, 7), (7, 4)],
    ]


def test_station_edge_weight_is_split_between_directions():
    data = make_station_data(generate_red_noise(20, (5,)), y=[0, 3, 0, 0, -2], x=[0, 4, -1, 0, 0])
    expected = [[0, 0, 0, 0.25, 1], [0, 0.36, 0, 0.25, 0], [0, 0, 1, 0.25, 0], [0, 0.64, 0, 0.25, 0]]
    np.testing.assert_allclose(get_edge_matrices(data)[:, 0], expected)


def test_edge_direction_uses_shortest_path_across_date_line():
    west, east = get_edge_matrices(make_station_data(generate_red_noise(20, (2,)), lat=[10, 10], lon=[179, -179]))
    assert (east[0, 1], west[1, 0]) == (1, 1)


def test_edges_without_coordinates_follow_lagged_correlation():
    types = get_edge_matrices(make_station_data(make_drifting_noise()))
    assert len(types) == 4
    np.testing.assert_allclose(types[0, 1:], np.eye(12, k=-1)[1:])


def test_isolated_locations_have_no_edges():
    assert not len(get_edge_matrices(make_station_data(generate_red_noise(20, (1,)))))
    assert not len(get_edge_matrices(make_grid(generate_red_noise(20, (2, 2)) * [[1, np.nan], [np.nan, 1]])))


@pytest.mark.parametrize("has_coordinates", [True, False])
def test_structural_rnn_learns_drift_and_saves_graph(has_coordinates, tmp_path):
    coordinates = {"y": np.zeros(12), "x": np.arange(12) ** 1.1} if has_coordinates else {}
    data = make_station_data(make_drifting_noise(), **coordinates)
    past = data.isel(time=slice(-1))
    model = fc.fit(past, "s-rnn", history=2, horizon=1, baseline=None, climatology=False, max_steps=100)
    expected = model.predict(past)
    assert (expected["level"] - data["level"][-1].values)[0, 1:].std() < 0.8
    model.save(tmp_path / "model")
    shuffled = past.isel(time=slice(-2, None), station=np.random.default_rng(0).permutation(12))
    xr.testing.assert_allclose(fc.load(tmp_path / "model").predict(shuffled), expected)


def test_paper_preset_fits_and_patch_is_rejected():
    data = make_station_data(generate_red_noise(16, (2,)))
    assert np.isfinite(fit_quickly(data, "s-rnn", preset="paper", max_steps=1).predict(data)["level"]).all()
    with pytest.raises(fc.FieldcastError, match="patch=2 is not allowed"):
        fit_quickly(data, "s-rnn", patch=2)


def test_graph_is_not_built_for_other_networks(monkeypatch):
    monkeypatch.delattr("fieldcast.forecasters.neural.forecaster.build_edge_matrices")
    fit_quickly(make_station_data(generate_red_noise(40, (3,))), "lstm")
