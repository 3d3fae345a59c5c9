"""Compare ConvLSTM and the PredRNN family with their papers' equations."""

from dataclasses import replace

import pytest
import torch
from support.networks import build_network, make_batch, make_shapes
from torch import sigmoid, tanh
from torch.nn import functional

from fieldcast.nn.layers.cells import CausalCell, CellState, ConvLSTMCell, SpatioTemporalCell
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses
from fieldcast.nn.networks.recurrent.bi_predrnn import BiPredRNNSettings, DynamicWindowEstimator


def compute_gates(gates, *parts):
    """Return the sum of a convolution of each of `parts`, split into gates."""
    weights = gates.weight.split([part.shape[1] for part in parts], 1)
    total = sum(functional.conv2d(part, weight, padding="same") for part, weight in zip(parts, weights, strict=True))
    return (total if gates.bias is None else total + gates.bias[:, None, None]).split(4, 1)


@pytest.mark.parametrize("peepholes", [False, True])
def test_convlstm_cell_matches_equations(peepholes):
    cell, (x, h, c) = ConvLSTMCell(4, 4, 3, peepholes=peepholes), torch.randn(3, 2, 4, 5, 6)
    peephole_weights = torch.nn.init.normal_(cell.peepholes) if peepholes else torch.zeros(3)
    i, f, g, o = compute_gates(cell.gates, x, h)
    memory = sigmoid(f + peephole_weights[1] * c) * c + sigmoid(i + peephole_weights[0] * c) * tanh(g)
    torch.testing.assert_close(
        tuple(cell(x, CellState(h, c))), (sigmoid(o + peephole_weights[2] * memory) * tanh(memory), memory)
    )


@pytest.mark.parametrize("causal", [False, True])
def test_dual_memory_cells_match_equations(causal):
    cell, (x, h, c, m) = (CausalCell if causal else SpatioTemporalCell)(4, 4, 3), torch.randn(4, 2, 4, 5, 6)
    i, f, g = compute_gates(cell.temporal, *((x, h, c) if causal else (x, h)))
    temporal = sigmoid(f) * c + sigmoid(i) * tanh(g)
    i, f, g = compute_gates(cell.spatial, *((x, temporal, m) if causal else (x, m)))
    spatial = sigmoid(f) * (tanh(*compute_gates(cell.memory_projection, m)) if causal else m) + sigmoid(i) * tanh(g)
    gate = (tanh if causal else sigmoid)(*compute_gates(cell.output.gate, x, h, temporal, spatial))
    hidden = gate * tanh(*compute_gates(cell.output.fusion, temporal, spatial))
    actual = cell(x, CellState(h, c), m)
    torch.testing.assert_close((*actual.state, actual.spatial_memory), (hidden, temporal, spatial))


def test_convlstm_supports_patch_size_1():
    network = build_network("convlstm", make_shapes(), patch=1).to(memory_format=torch.channels_last)
    assert network(make_batch(make_shapes())).value.shape == (3, 3, 1, 8, 12)


def record_calls(module):
    recorded_calls = []
    module.register_forward_hook(lambda _, inputs, result: recorded_calls.append((inputs, result)))
    return recorded_calls


@pytest.mark.parametrize("name", ["predrnn", "predrnn++", "predrnn-v2"])
def test_predrnn_passes_memory_in_zigzag_order(name):
    network = build_network(name, make_shapes(), layers=3)
    bottom, middle, top = map(record_calls, network.stack.cells)
    network(make_batch(make_shapes()))
    assert middle[2][0][2] is bottom[2][1].spatial_memory
    assert bottom[3][0][2] is top[2][1].spatial_memory
    assert (middle[2][0][0] is bottom[2][1].state.hidden) == (name != "predrnn++")


def test_gradient_highway_matches_equations_and_feeds_second_layer():
    network = build_network("predrnn++", make_shapes(), width=4)
    highway, (x, z) = network.stack.highway, torch.randn(2, 2, 4, 5, 6)
    p, s = compute_gates(highway.gates, x, z)
    torch.testing.assert_close(highway(x, z), sigmoid(s) * tanh(p) + (1 - sigmoid(s)) * z)
    recorded_calls, second = record_calls(highway), record_calls(network.stack.cells[1])
    network(make_batch(make_shapes()))
    assert recorded_calls[3][0][1] is recorded_calls[2][1] is second[2][0][0]


def test_decoupling_loss_measures_similarity_of_increments():
    network, batch = build_network("predrnn-v2", make_shapes(), layers=1), make_batch(make_shapes(), teacher=True)
    cell = network.stack.cells[0]
    initial_loss = network(batch).losses["decoupling"]
    cell.spatial.load_state_dict(cell.temporal.state_dict())
    for gates in (cell.temporal, cell.spatial):  # both then write the same function of the frame
        gates.weight.data[:, network.inputs :] = 0
    assert network(batch).losses["decoupling"].item() == pytest.approx(0.1, rel=1e-4)
    assert initial_loss < 0.05
    assert build_network("predrnn-v2", make_shapes(), "paper", width=4).recurrent_settings.sampling == "reverse"


def test_decoupling_loss_excludes_padding():
    network = build_network("predrnn-v2", make_shapes(grid=(8, 8)), layers=2, patch=2, kernel_size=1)
    batch = make_batch(make_shapes(grid=(8, 8)), teacher=True)
    padded = replace(batch, teacher=batch.teacher.index_fill(-1, torch.arange(4, 8), torch.nan))
    cropped = replace(
        batch, **{name: getattr(batch, name)[..., :4] for name in ("history", "known", "static", "teacher")}
    )
    torch.testing.assert_close(network(padded).losses["decoupling"], network(cropped).losses["decoupling"])


@pytest.mark.parametrize(
    ("name", "millions"), [("convlstm", 11.7), ("predrnn", 23.8), ("predrnn++", 38.6), ("predrnn-v2", 23.9)]
)
def test_predrnn_family_matches_published_sizes(name, millions):
    with torch.device("meta"):
        network = build_network(name, make_shapes(10, 10, grid=(64, 64)), "paper")
    assert sum(parameter.numel() for parameter in network.parameters()) / 1e6 == pytest.approx(millions, rel=0.05)


def set_constant_flow(motion, speed):
    """Make the flow network of `motion` output `speed` at every cell."""
    motion.flow[-1].weight.data.zero_()
    motion.flow[-1].bias.data = torch.tensor([0.6, 0.8]) * speed


@pytest.mark.parametrize(
    ("typical", "speed", "window"), [(1, 0, 3), (1, 1, 7), (1, 50, 11), (None, 0, 7), (None, 1, 8.85)]
)
def test_window_length_tracks_speed_with_smoothing(typical, speed, window):
    motion = DynamicWindowEstimator(1, BiPredRNNSettings(typical_motion=typical, flow_width=4))
    frames = torch.randn(2, 1, 1, 6, 6)
    set_constant_flow(motion, speed)
    assert motion(*frames, None, AuxiliaryLosses(False)).item() == pytest.approx(window, abs=0.01)
    smoothed_window = motion(*frames, torch.tensor([5.0]), AuxiliaryLosses(False))
    assert smoothed_window.item() == pytest.approx(4 + 0.2 * window, abs=0.01)


@pytest.mark.parametrize(("speed", "half_window"), [(0, 1), (0.4, 2), (0.8, 3), (50, 5)])
def test_backward_stack_reads_past_half_window_in_reverse(speed, half_window):
    """The raw window lengths are 3, 4.1, 6.1 and 11. Even lengths round up to the next odd number."""
    shapes = make_shapes(8, 1)
    network, batch = build_network("bi-predrnn", shapes, patch=1), make_batch(shapes)
    set_constant_flow(network.motion, speed)
    recorded_calls = record_calls(network.backward_stack)
    forward_calls = record_calls(network.forward_stack)
    head = record_calls(network.head)
    network(batch)
    torch.testing.assert_close(
        torch.stack([inputs[0] for inputs, _ in recorded_calls], 1), batch.history.flip(1)[:, : half_window + 1]
    )
    torch.testing.assert_close(
        head[0][0][0], torch.cat([forward_calls[-1][1].top_hidden, recorded_calls[-1][1].top_hidden], 1)
    )


def test_window_length_is_computed_per_sample():
    shapes = make_shapes(8, 2)
    network, batch = build_network("bi-predrnn", shapes, typical_motion=0.3), make_batch(shapes)
    batch.history[0] *= 0.01
    batch.history[2] *= 50
    windows = record_calls(network.motion)
    batched = network(batch).value
    assert windows[-1][1][0] < 5 < 9 < windows[-1][1][2]
    for index in range(3):
        single = replace(batch, **{name: getattr(batch, name)[[index]] for name in ("history", "known", "static")})
        torch.testing.assert_close(network(single).value[0], batched[index], atol=1e-4, rtol=0)


def test_warping_loss_trains_flow_network():
    field = functional.avg_pool2d(torch.randn(4, 1, 30, 32), 7, 1) * 7
    motion = DynamicWindowEstimator(1, BiPredRNNSettings(flow_width=4))
    optimizer = torch.optim.Adam(motion.parameters(), 0.02)
    for _ in range(100):
        window = motion(field[..., :-2], field[..., 2:], None, losses := AuxiliaryLosses(True))
        optimizer.zero_grad()
        losses.compute_means()["warping"].backward()
        optimizer.step()
    assert window.mean().item() == pytest.approx(3 + 8 * 4 / 5, abs=0.5)


def test_bi_predrnn_loss_terms_match_ablation_settings():
    shapes = make_shapes(4, 2)
    network, batch = build_network("bi-predrnn", shapes, dynamic_window=False), make_batch(shapes, teacher=True)
    head = record_calls(network.head)
    prediction = network(batch)
    disagreements = [functional.mse_loss(*inputs[0].chunk(2, 1)) for inputs, _ in head]
    torch.testing.assert_close(prediction.losses["consistency"], 0.2 * sum(disagreements) / 2)
    changes = functional.mse_loss(prediction.value.diff(dim=1), batch.teacher.diff(dim=1))
    torch.testing.assert_close(prediction.losses["difference"], 0.5 * changes)
    assert set(prediction.losses) == {"consistency", "difference"}
    assert set(build_network("bi-predrnn", shapes)(batch).losses) == {"consistency", "difference", "warping"}
    assert set(build_network("bi-predrnn", shapes, bidirectional=False)(batch).losses) == {"difference"}
