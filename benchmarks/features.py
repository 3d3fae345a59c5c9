"""Time every feature through Python and the command line, against its floor. The largest overhead is listed first.

A floor is the unavoidable work of a feature, done directly with the underlying libraries.
`overhead` is the time beyond it.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import floors
import pandas as pd
import xarray as xr
from timing import ClockFunction, get_cpu_time, measure_fastest, measure_seconds

import fieldcast as fc
from fieldcast.data.datasets.simulated import simulate_temperature

SIZES = {"small": (30, (32, 48)), "large": (90, (96, 128))}
"""Days of hourly steps, and the grid."""

HISTORY = HORIZON = 12
FORECAST_COUNT = 64
MODELS = {"linear": {}, "gstarima": {}, "mslkstnet": {"max_steps": 30, "validation": 0}}
"""Without validation, a network's correction has full weight, so the network runs in every forecast."""

LIBRARIES = {"gstarima": ("numba", "scipy.sparse"), "mslkstnet": ("numba", "torch")}
INTERFACES = ("Python", "command")
LOCATION = {"row": 16, "column": 40}

TimedFunction = Callable[[], object]


@dataclass
class Benchmark:
    """One feature to time, built on demand.

    `floors` maps names to floor components; network passes are added to them.
    """

    call: TimedFunction
    cli_args: list[object]
    floors: dict[str, TimedFunction]
    libraries: tuple[str, ...] = ()


@dataclass
class BenchmarkData:
    """One dataset. Models are fitted on all but its last steps, on which they make `FORECAST_COUNT` forecasts."""

    directory: Path
    source: Path | tuple[int, tuple[int, int]]
    _models: dict[str, fc.Model] = field(default_factory=dict)

    @cached_property
    def data_path(self) -> Path:
        if isinstance(self.source, Path):
            return self.source
        simulate_temperature(*self.source)[["t2m"]].to_netcdf(path := self.directory / "data.nc")
        return path

    @cached_property
    def data(self) -> xr.Dataset:
        return fc.read(self.data_path).load()

    @property
    def field(self) -> xr.DataArray:
        return next(iter(self.data.data_vars.values()))

    @cached_property
    def training_path(self) -> Path:
        self.data.isel(time=slice(1 - FORECAST_COUNT - HORIZON)).to_netcdf(path := self.directory / "training.nc")
        return path

    def fit_model(self, name: str) -> None:
        self._models[name] = fc.fit(self.training_path, name, progress=False, **_get_options(name))

    def load_model(self, name: str) -> tuple[fc.Model, Path]:
        """Return the model `name` as loaded from its file, and the file's path. Fit and save it first if needed."""
        if not (path := self.directory / f"{name}.fieldcast").exists():
            if name not in self._models:
                self.fit_model(name)
            self._models[name].save(path)
        return fc.load(path), path

    def get_load_floor(self, last_steps: int = 0) -> dict[str, TimedFunction]:
        return {"load": partial(floors.load_dataset, self.data_path, last_steps)}

    def get_forecast_floors(self) -> dict[str, TimedFunction]:
        values = FORECAST_COUNT * HORIZON * self.field[0].size
        return self.get_load_floor(HISTORY + FORECAST_COUNT + HORIZON) | {"memory": partial(floors.fill_memory, values)}


def _get_options(name: str) -> dict[str, object]:
    return {"history": HISTORY, "horizon": HORIZON, **MODELS[name]}


def _format_flags(name: str) -> list[str]:
    return [f"--{key.replace('_', '-')}={value}" for key, value in {"model": name, **_get_options(name)}.items()]


def build_read_benchmark(case: BenchmarkData, _: str) -> Benchmark:
    return Benchmark(lambda: fc.read(case.data_path).load(), ["inspect", case.data_path], case.get_load_floor())


def build_fit_benchmark(case: BenchmarkData, name: str) -> Benchmark:
    floor_parts = case.get_load_floor() | {
        "lag products": partial(floors.compute_lag_products, case.field.values, HISTORY + HORIZON)
    }
    return Benchmark(
        partial(case.fit_model, name),
        ["fit", case.training_path, "-o", case.directory / "fitted", *_format_flags(name)],
        floor_parts,
    )


def build_predict_benchmark(case: BenchmarkData, name: str) -> Benchmark:
    """Build the `predict` benchmark. The Python call uses the in-memory Dataset."""
    model, path = case.load_model(name)
    cli_args = ["predict", path, case.data_path, "-o", case.directory / "out.nc"]
    return Benchmark(partial(model.predict, case.data), cli_args, case.get_load_floor(HISTORY))


def build_backtest_benchmark(case: BenchmarkData, name: str) -> Benchmark:
    model, path = case.load_model(name)
    cli_args = ["backtest", path, case.data_path, "-o", case.directory / "out.nc"]
    return Benchmark(partial(fc.backtest, model, case.data_path), cli_args, case.get_forecast_floors())


def build_evaluate_benchmark(case: BenchmarkData, name: str) -> Benchmark:
    model, path = case.load_model(name)
    return Benchmark(
        partial(fc.evaluate, model, case.data_path), ["evaluate", path, case.data_path], case.get_forecast_floors()
    )


def build_explain_benchmark(case: BenchmarkData, name: str) -> Benchmark:
    model, path = case.load_model(name)
    location = ",".join(f"{axis}={index}" for axis, index in LOCATION.items())
    cli_args = ["explain", path, case.data_path, "--at", location]
    return Benchmark(
        partial(fc.explain, model, case.data_path, at=LOCATION, progress=False), cli_args, case.get_load_floor(HISTORY)
    )


def build_report_benchmark(case: BenchmarkData, name: str) -> Benchmark:
    """Build the report benchmark, without calibration, which the `fit` benchmarks already time."""
    output, page = case.directory / "out.nc", case.directory / "report.html"
    options = _get_options(name) | {"holdout": 0.05, "calibration": False}
    forecast = partial(fc.forecast, case.data_path, name, output=output, **options)
    cli_args = [
        "forecast",
        case.data_path,
        "-o",
        output,
        "--report",
        page,
        "--holdout=0.05",
        "--no-calibration",
        *_format_flags(name),
    ]
    return Benchmark(partial(forecast, report=page), cli_args, {"forecast alone": forecast}, ("matplotlib.figure",))


FEATURES = {
    "read": (build_read_benchmark, [""]),
    "fit": (build_fit_benchmark, MODELS),
    "predict": (build_predict_benchmark, MODELS),
    "backtest": (build_backtest_benchmark, MODELS),
    "evaluate": (build_evaluate_benchmark, ["linear"]),
    "explain": (build_explain_benchmark, ["linear", "mslkstnet"]),
    "report": (build_report_benchmark, ["linear"]),
}


def run_command(*cli_args: object) -> None:
    program = Path(sys.executable).with_name("fieldcast")
    process = subprocess.run([program, *map(str, cli_args)], capture_output=True, text=True, check=False)
    if process.returncode:
        raise SystemExit(process.stderr)


@cache
def measure_import_time(clock: ClockFunction, *libraries: str) -> float:
    return measure_fastest(partial(floors.import_modules, "xarray", "netCDF4", *libraries), clock, 2, max_runs=2)


def run_benchmark(
    benchmark: Benchmark, name: str, interfaces: list[str], clock: ClockFunction
) -> Iterator[tuple[str, float, dict[str, float]]]:
    """Yield (interface, seconds, floor components). Python is timed after a warm-up, unless a run exceeds 3 seconds."""
    passes = floors.NetworkPassRecorder()
    with passes.record_passes():
        first = measure_seconds(benchmark.call, clock)
    floor_parts = {part: measure_fastest(function, clock, 0.5) for part, function in benchmark.floors.items()}
    if passes.counts:
        floor_parts["network"] = passes.measure_seconds(clock)
    if "Python" in interfaces:
        yield "Python", first if first > 3 else min(first, measure_fastest(benchmark.call, clock, 0.3)), floor_parts
    if "command" in interfaces:
        import_seconds = measure_import_time(clock, *benchmark.libraries, *LIBRARIES.get(name, ()))
        floor_parts = {"imports": import_seconds} | floor_parts
        yield "command", measure_seconds(partial(run_command, *benchmark.cli_args), clock), floor_parts


def iter_result_rows(
    cases: dict[str, BenchmarkData], only: list[str], clock: ClockFunction
) -> Iterator[dict[str, object]]:
    def is_selected(*labels: str) -> bool:
        return not only or any(set(choice.split(",")) <= set(labels) for choice in only)

    for size, case in cases.items():
        for feature, (build_benchmark, names) in FEATURES.items():
            for name in names:
                interfaces = [label for label in INTERFACES if is_selected(feature, name, size, label.lower())]
                if not interfaces:
                    continue
                print(feature, name, size, file=sys.stderr)
                for interface, seconds, parts in run_benchmark(build_benchmark(case, name), name, interfaces, clock):
                    floor = sum(parts.values())
                    labels = {"feature": feature, "model": name, "input": size, "interface": interface}
                    timings = {
                        "seconds": seconds,
                        "floor": floor,
                        "overhead": seconds - floor,
                        "ratio": seconds / floor,
                    }
                    yield labels | timings | {"floor components": " + ".join(parts)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], help="Rows by their labels: fit predict,small,command")
    parser.add_argument("--data", type=Path, help="A file of one variable on a grid, in place of the simulations.")
    parser.add_argument("--cpu-time", action="store_true", help="For a busy machine, with OMP_NUM_THREADS=1.")
    args, start_time = parser.parse_args(), perf_counter()
    with TemporaryDirectory() as directory:
        sources = {"custom": args.data} if args.data else SIZES
        cases = {size: BenchmarkData(Path(directory, size), source) for size, source in sources.items()}
        for case in cases.values():
            case.directory.mkdir()
        table = pd.DataFrame(iter_result_rows(cases, args.only, get_cpu_time if args.cpu_time else perf_counter))
    if table.empty:
        parser.error(f"no row has the labels {' or '.join(args.only)}")
    print(table.sort_values("overhead", ascending=False).round(3).round({"ratio": 1}).to_string(index=False))
    print(f"\nTotal time: {perf_counter() - start_time:.0f} s.")
