"""Peak memory and time of `fit` and `evaluate` on a Zarr store, and the training rate from disk against memory.

python benchmarks/large_store.py 5gb.zarr
python benchmarks/large_store.py 10gb.zarr --steps 157776

The store is written first, unless it exists. Each measurement runs in a fresh process.
"""

import argparse
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any
from unittest.mock import patch

import dask.array
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from scipy.ndimage import gaussian_filter

import fieldcast as fc
from fieldcast.data import schema

SIDE, PATTERNS, STEPS_PER_WRITE = 128, 24, 960


def write_store(path: Path, steps: int, chunk: int) -> None:
    """Write hourly temperatures: daily and annual cycles, plus smooth autoregressive anomalies that drift east."""
    random = np.random.default_rng(0)
    patterns = gaussian_filter(random.normal(size=(PATTERNS, SIDE, SIDE)), (0, 5, 5), mode="wrap")
    patterns = (patterns / patterns.std()).astype(np.float32)
    coords = {
        "time": pd.date_range("2013-01-01", periods=steps, freq="h"),
        "lat": ("lat", 40 - 0.1 * np.arange(SIDE), {"units": "degrees_north"}),
        "lon": ("lon", 110 + 0.1 * np.arange(SIDE), {"units": "degrees_east"}),
    }
    empty = xr.DataArray(dask.array.empty((steps, SIDE, SIDE), chunks=(chunk, -1, -1), dtype="f4"), coords)
    empty.assign_attrs(units="K").to_dataset(name="t2m").to_zarr(path, compute=False, consolidated=False)
    store, state = zarr.open_array(path / "t2m"), random.normal(size=PATTERNS)
    for start in range(0, steps, STEPS_PER_WRITE):
        hours = np.arange(start, min(start + STEPS_PER_WRITE, steps))
        strengths = [state := 0.98 * state + 0.2 * random.normal(size=PATTERNS) for _ in hours]
        weather = np.tensordot(np.float32(strengths), patterns, 1) * np.float32(3 / np.sqrt(PATTERNS))
        fields = np.stack([np.roll(field, hour, -1) for hour, field in zip(hours, weather, strict=True)])
        cycles = 285 + 4 * np.sin(2 * np.pi * hours / 24) - 10 * np.cos(2 * np.pi * hours / 8766)
        store[start : start + len(hours)] = fields + 2 * patterns[0] + np.float32(cycles)[:, None, None]


def open_store(path: Path, steps: slice) -> xr.Dataset:
    return fc.read(path).isel(time=steps)


def run_fit(path: Path, model: Path, scored_steps: int, steps: int) -> dict[str, float]:
    row_counts, load = [], schema._load_rows
    with patch.object(schema, "_load_rows", lambda *args: row_counts.append(len(args[-1])) or load(*args)):
        data = open_store(path, slice(-scored_steps))
        fc.fit(data, "mslkstnet", max_steps=steps, time_budget=3600, progress=False).save(model)
    return {"passes": sum(row_counts) / data.sizes["time"]}


def run_evaluate(path: Path, model: Path) -> dict[str, float]:
    """Evaluate with full correction weights, because the network is skipped where its weight is zero."""
    fitted = fc.load(model)
    fitted.forecaster.forecaster.correction_weights[:] = 1
    scores = fc.evaluate(fitted, path, by_lead=False)["rmse"].droplevel("target")
    return {f"rmse of {name}": rmse for name, rmse in scores.items()}


def measure_training_rate(path: Path, in_memory_steps: int | None, warm_up: int, steps: int) -> dict[str, float]:
    """Measure the training rate on the full store, or on its first `in_memory_steps` steps, which fit in memory."""
    from fieldcast.forecasters.neural.data_loader import WindowDataset

    timestamps, shuffled = [], WindowDataset.iter_shuffled

    def record_timestamps(*args: Any) -> Any:
        for example in shuffled(*args):
            timestamps.append((perf_counter(), process_time()))
            yield example

    options = {"validation": 0, "calibration": False, "time_budget": 3600, "progress": False}
    with patch.object(WindowDataset, "iter_shuffled", record_timestamps):
        fc.fit(open_store(path, slice(in_memory_steps)), "mslkstnet", max_steps=warm_up + steps + 1, **options)
    wall, cpu = np.subtract(timestamps[-1], timestamps[warm_up])
    return {"steps a second": steps / wall, "steps a CPU second": steps / cpu}


def measure_resources(function: Callable[..., dict[str, float] | None], *args: object) -> dict[str, float]:
    start_time = perf_counter()
    results = function(*args) or {}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts KiB
    return {"peak GB": peak, "seconds": perf_counter() - start_time, "CPU seconds": process_time()} | results


def report_measurement(label: str, function: Callable[..., dict[str, float] | None], *args: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        results = pool.submit(measure_resources, function, *args).result()
    print(f"{label}: " + ", ".join(f"{name} {value:.3g}" for name, value in results.items()), flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    parser.add_argument("--steps", type=int, default=78_888, help="time steps of a new store")
    parser.add_argument("--chunk", type=int, default=24, help="steps in each chunk of a new store")
    parser.add_argument("--scored", type=int, default=2000, help="final time steps held out for `evaluate`")
    parser.add_argument("--max-steps", type=int, default=300, help="training steps")
    parser.add_argument("--warm-up", type=int, default=400, help="steps excluded from the rate while the caches fill")
    parser.add_argument("--only", nargs="*", choices=["fit", "evaluate", "rate"], default=["fit", "evaluate", "rate"])
    args = parser.parse_args()
    if not args.store.exists():
        report_measurement("write", write_store, args.store, args.steps, args.chunk)
    with TemporaryDirectory() as directory:
        model = Path(directory, "model.fieldcast")
        if {"fit", "evaluate"} & {*args.only}:
            report_measurement("fit", run_fit, args.store, model, args.scored, args.max_steps)
        if "evaluate" in args.only:
            report_measurement("evaluate", run_evaluate, args.store, model)
    if "rate" in args.only:
        disk = report_measurement("from disk", measure_training_rate, args.store, None, args.warm_up, args.max_steps)
        for label, in_memory_steps in (("in memory", 2000), ("in memory with the baseline's forecasts", 600)):
            memory = report_measurement(
                label, measure_training_rate, args.store, in_memory_steps, args.warm_up, args.max_steps
            )
            print(f"  from disk reaches {disk['steps a second'] / memory['steps a second']:.0%} of that")


if __name__ == "__main__":
    main()
