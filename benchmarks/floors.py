"""Minimal implementations of each feature's unavoidable work: the baselines of `features.py`."""

import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from timing import ClockFunction, measure_fastest
from torch.nn.modules.module import register_module_forward_pre_hook

from fieldcast.nn.network import Batch, Network


def import_modules(*modules: str) -> None:
    subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"], check=True)


def load_dataset(path: Path, last_steps: int = 0) -> xr.Dataset:
    """Load the `last_steps` final steps of `path`, or all if it is 0, with xarray only."""
    with xr.open_dataset(path, **({"indexpath": ""} if path.suffix == ".grib" else {})) as dataset:
        return dataset.isel(time=slice(-last_steps, None)).load()


def compute_lag_products(values: np.ndarray, lags: int) -> None:
    """Compute the lagged inner products that a least-squares fit on `lags` lags requires."""
    flat = values.reshape(len(values), -1)
    for lag in range(lags):
        np.vdot(flat[lag:], flat[: len(flat) - lag])


def fill_memory(count: int) -> None:
    """Write `count` float32 values once, which is bound by memory bandwidth."""
    np.ones(count, np.float32)


class NetworkPassRecorder:
    """Records the network passes of a benchmark, to replay them on prepared batches."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[torch.Size, bool, bool]] = Counter()
        self.calls: dict[tuple[torch.Size, bool, bool], tuple[Network, Batch]] = {}

    @contextmanager
    def record_passes(self) -> Iterator[None]:
        with register_module_forward_pre_hook(self._record_pass):
            yield

    def _record_pass(self, module: torch.nn.Module, inputs: tuple[Batch, ...]) -> None:
        if isinstance(module, Network) and inputs[0].history.is_cpu:
            pass_key = inputs[0].history.shape, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
            self.counts[pass_key] += 1
            self.calls[pass_key] = module, inputs[0]

    def measure_seconds(self, clock: ClockFunction) -> float:
        return sum(
            count * measure_fastest(partial(self._replay_pass, pass_key), clock, 0.3)
            for pass_key, count in self.counts.items()
        )

    def _replay_pass(self, pass_key: tuple[torch.Size, bool, bool]) -> None:
        (network, batch), (_, backward, use_autocast) = self.calls[pass_key], pass_key
        parts = {name: getattr(batch, name).detach().clone() for name in ("history", "known", "static")}
        parts["history"].requires_grad_(backward)
        with torch.set_grad_enabled(backward), torch.autocast("cpu", enabled=use_autocast):
            value = network(replace(batch, **parts)).value
        if backward:
            value.square().mean().backward()
