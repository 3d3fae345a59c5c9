"""Fits that `test_torchrun` runs in a single process and, by executing this file, in two."""

import json
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from support.fields import make_temperature
from support.training_hooks import call_at_step, get_networks
from torch import distributed, nn

import fieldcast as fc
from fieldcast.runtime.process_group import get_process_rank


class BatchNormNetwork(nn.Module):
    """A network with a torch batch norm and an unused layer."""

    def __init__(self, shapes):
        super().__init__()
        self.unused = nn.Linear(3, 3)
        self.layers = nn.Sequential(
            nn.Conv2d(shapes.history * shapes.inputs, 6, 1, bias=False),
            nn.BatchNorm2d(6),
            nn.Tanh(),
            nn.Conv2d(6, shapes.horizon, 1),
        )

    def forward(self, history):
        return self.layers(history.flatten(1, 2))[:, :, None]


def make_data_with_gaps():
    """Return data in which the number of observed values varies widely between windows."""
    data = make_temperature(160, (8, 8))
    rng = np.random.default_rng(0)
    return data.where(rng.random((160, 8, 8)) > rng.choice([0, 0.9], (160, 1, 1)))


BASE_OPTIONS = {
    "history": 4,
    "horizon": 2,
    "device": "cpu",
    "precision": "float32",
    "calibration": False,
    "baseline": None,
}
UNEVEN_BATCH_OPTIONS = BASE_OPTIONS | {
    "batch_size": 5,
    "max_steps": 12,
    "validate_every": 4,
    "climatology": False,
    "zero_start": False,
}


def fit_compiled(data, max_graphs):
    """Fit with a compiler that fails after `max_graphs` graphs.

    Return the loss curve and whether it stayed compiled.
    """
    graphs = []

    def compile_graph(graph, inputs):
        graphs.append(graph)
        assert len(graphs) <= max_graphs
        return graph.forward

    with patch("torch.compile", partial(torch.compile, backend=compile_graph)):
        model = fc.fit(data, BatchNormNetwork, compile=True, **UNEVEN_BATCH_OPTIONS)
    return get_networks(model)[0].training_result.curve.tolist(), model.plan["compile"]


def main(directory):
    rank, data, results = get_process_rank().rank, make_data_with_gaps(), {}
    distributed.is_mpi_available = lambda: True  # as in NVIDIA's containers; torchrun cannot use the MPI backend
    fc.fit(data, BatchNormNetwork, **UNEVEN_BATCH_OPTIONS).save(directory / "odd")
    fc.fit(data, BatchNormNetwork, **UNEVEN_BATCH_OPTIONS | {"max_steps": 1}).save(directory / f"written-by-{rank}")

    with call_at_step(6, lambda _: rank and signal.raise_signal(signal.SIGINT)), suppress(KeyboardInterrupt):
        fc.fit(data, BatchNormNetwork, checkpoint=directory / f"run-{rank}", **UNEVEN_BATCH_OPTIONS)
    with call_at_step(None) as steps:
        fc.fit(data, BatchNormNetwork, checkpoint=directory / f"run-{rank}", **UNEVEN_BATCH_OPTIONS).save(
            directory / "resumed"
        )
    results["resumed steps"] = len(steps)

    results["compiled"] = [
        fit_compiled(data, max_graphs) for max_graphs in (2, 1)
    ]  # the second graph has synchronized batch norms

    for name, invalid_fit in {
        "small batch": lambda: fc.fit(data, BatchNormNetwork, **UNEVEN_BATCH_OPTIONS | {"batch_size": 1}),
        "other data": lambda: fc.fit(data + rank, BatchNormNetwork, **UNEVEN_BATCH_OPTIONS),
    }.items():
        try:
            invalid_fit()
        except fc.FieldcastError as error:
            results[name] = str(error)

    from fieldcast.forecasters.auto import preprocessing, selector
    from fieldcast.forecasters.neural import trainer

    if rank:  # make this rank's clock exceed every time budget
        selector.ModelSelector.remaining_seconds = -1
        for module in (preprocessing, trainer):
            module.monotonic = lambda: 1e6 * time.monotonic()
    options = {"history": 4, "horizon": 2, "device": "cpu"}
    results["timed"] = fc.fit(data, BatchNormNetwork, time_budget=0.5, schedule="cosine", **BASE_OPTIONS).plan[
        "max_steps"
    ]
    auto = fc.fit(data, "auto", candidates=("var", "mlp"), max_steps=5, time_budget=1000, **options)
    results["auto"] = auto.plan["candidates"], auto.plan["network_steps"]
    (directory / f"results-{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
