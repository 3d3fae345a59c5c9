"""GPU-specific logic, run on the CPU. `test_cuda.py` has the tests that require a GPU."""

from functools import partial

import numpy as np
import pytest
import torch
from support.small_runs import CPU_OPTIONS, DATA, NETWORKS, get_validation_curve
from support.training_hooks import assert_same_training, get_networks

import fieldcast as fc
from fieldcast.forecasters.neural.config import TrainingConfig
from fieldcast.forecasters.neural.data_loader import DeviceBatchCache
from fieldcast.forecasters.neural.train_state import should_compile
from fieldcast.nn.network import Batch


def set_compile_backend(backend, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))


@pytest.mark.parametrize("name", NETWORKS)
def test_compiled_run_uses_one_graph_and_matches_eager(name, monkeypatch):
    graphs = []
    set_compile_backend(lambda graph, inputs: graphs.append(graph) or graph.forward, monkeypatch)
    compiled, eager = (
        fc.fit(DATA, name, compile=compile_option, **CPU_OPTIONS, **NETWORKS[name]) for compile_option in (True, "auto")
    )
    assert len(graphs) == 1
    assert (compiled.plan["compile"], eager.plan["compile"]) == (True, False)
    np.testing.assert_allclose(get_validation_curve(compiled), get_validation_curve(eager), rtol=1e-4)


def test_compile_failure_falls_back_to_eager_with_note(monkeypatch):
    def fail_compilation(graph, inputs):
        raise RuntimeError("no C compiler")

    set_compile_backend(fail_compilation, monkeypatch)
    failed, eager = (fc.fit(DATA, "mlp", compile=compile_option, **CPU_OPTIONS) for compile_option in (True, False))
    assert "could not be compiled, so it was trained without: no C compiler." in " ".join(failed.notes)
    assert failed.plan == eager.plan
    np.testing.assert_equal(get_networks(failed)[0].weights, get_networks(eager)[0].weights)


@pytest.mark.parametrize(
    ("options", "device", "steps", "seconds", "expected"),
    [
        ({}, "cuda", 10**5, np.inf, True),
        ({}, "cuda", 300, np.inf, False),
        ({}, "cuda", 10**5, 120, False),
        ({}, "cpu", 10**5, np.inf, False),
        ({"compile": "false"}, "cuda", 10**5, np.inf, False),
        ({"compile": "true"}, "cpu", 1, 1, True),
    ],
)
def test_auto_compiles_only_long_gpu_runs(options, device, steps, seconds, expected):
    assert should_compile(TrainingConfig.parse(options), torch.device(device), steps, seconds) is expected


@pytest.mark.parametrize(("capacity", "load_count"), [(10 * 4 * 4, 2), (10 * 4 * 4 - 1, 3)])
def test_device_cache_loads_windows_once_if_all_fit(capacity, load_count):
    requested = []

    def load(origins):
        requested.append(origins)
        values = torch.tensor(origins, dtype=torch.float32).view(-1, 1, 1, 1, 1)
        return Batch(values, 2 * values, 3 * values[:, 0], origins=origins), -values

    cache = DeviceBatchCache(load, np.arange(10, 20), capacity)
    for origins in ([19, 12], [12, 10], [10, 19]):
        batch, target = cache(np.array(origins))
        parts = batch.history, batch.known / 2, batch.static / 3, -target, batch.origins
        assert [part.flatten().tolist() for part in parts] == [origins] * 5
    assert len(requested) == load_count


@pytest.mark.parametrize("function", [fc.fit, fc.pretrain])
def test_device_cache_and_sync_interval_do_not_change_weights(function, monkeypatch):
    options = {name: value for name, value in CPU_OPTIONS.items() if name != "calibration"} | {"max_steps": 23}
    reference = function(DATA, "mlp", **options)
    monkeypatch.setattr("fieldcast.forecasters.neural.data_loader.get_device_cache_capacity", lambda device: 2**30)
    monkeypatch.setattr(
        "fieldcast.forecasters.neural.trainer.Trainer._get_sync_interval", lambda _, step: 10 if step > 10 else 1
    )
    assert_same_training(function(DATA, "mlp", **options), reference)
