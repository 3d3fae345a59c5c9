"""Time one training step and one forecast batch of a published network, against the same in plain PyTorch.

fieldcast is timed through `fit` and `backtest`, so its times include reading, scaling and labelling.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from time import perf_counter

import numpy as np
import torch
from plain_mslkstnet import PlainMSLKSTNet
from plain_recurrent import RECURRENT
from plain_simvp import SIMVP
from timing import ClockFunction, get_cpu_time, measure_seconds
from torch.optim.optimizer import register_optimizer_step_post_hook

import fieldcast as fc
from fieldcast.forecasters.registry import MODELS
from fieldcast.nn.architecture import ProblemSize
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.ops.kernel import disable_custom_kernels

REFERENCE_NETWORKS = {"mslkstnet": partial(PlainMSLKSTNet, 12), **SIMVP, **RECURRENT}
NETWORKS = [name for name, spec in MODELS.items() if spec.is_network and not spec.requires_starima_baseline]
CASES = ["8x128x128", "4x128x128", "2x192x256", "16x64x64", "16x36x52", "4x64x64", "1x100x60"]

Timer = Callable[[], float]


class UnoptimizedNetwork(torch.nn.Module):
    """The reference if there is no plain implementation: the same layers on torch's operators, in float32."""

    def __init__(self, model: str, shapes: Shapes) -> None:
        super().__init__()
        architecture = MODELS[model].load()
        preset = architecture.presets["paper"](ProblemSize(shapes.grid, 1, False))
        self.network = architecture.network(shapes, architecture.settings.parse({}, preset))

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        history = frames[:, :, None]
        with disable_custom_kernels():
            return self.network(Batch(history, history[:, :, :0], history[:, 0, :0])).value[:, :, 0]


@dataclass
class SpeedComparison:
    """Times fieldcast against the reference for one model and input size. Timers are warmed up when created."""

    model: str
    batch_size: int
    grid: tuple[int, ...]
    device: str
    clock: ClockFunction
    timed_steps: int
    parameter_ratio: float = np.nan  # fieldcast's parameter count divided by the reference network's

    @property
    def steps(self) -> int:
        return 12 if self.model == "mslkstnet" else 10

    def read_clock(self) -> float:
        """Return the clock's time after the device has finished all queued work."""
        if self.device != "cpu":
            torch.accelerator.synchronize(self.device)
        return self.clock()

    def make_warm_timer(self, function: Callable[[], object]) -> Timer:
        function()
        return partial(measure_seconds, function, self.read_clock)

    @cached_property
    def reference_network(self) -> torch.nn.Module:
        build_fallback = partial(UnoptimizedNetwork, self.model, Shapes(self.steps, self.steps, 1, 1, self.grid))
        return REFERENCE_NETWORKS.get(self.model, build_fallback)().to(self.device)

    def make_frames(self) -> torch.Tensor:
        return torch.randn(self.batch_size, self.steps, *self.grid, device=self.device)

    def make_reference_train_timer(self) -> Timer:
        optimizer = torch.optim.Adam(self.reference_network.train().parameters())
        frames = self.make_frames()
        target = self.make_frames()

        def run_step() -> None:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(self.reference_network(frames), target).backward()
            optimizer.step()

        return self.make_warm_timer(run_step)

    def make_reference_predict_timer(self) -> Timer:
        return self.make_warm_timer(partial(torch.inference_mode()(self.reference_network.eval()), self.make_frames()))

    def make_data(self, steps: int) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((steps, *self.grid), np.float32)

    def fit(self, steps: int, **options: object) -> fc.Model:
        lengths = {"history": self.steps, "horizon": self.steps, "validation": 0}
        return fc.fit(self.make_data(steps), self.model, preset="paper", device=self.device, **lengths, **options)

    def make_train_timer(self, precision: str) -> Timer:
        """Return a timer of the last optimizer steps of a fit, which excludes setup and includes data loading."""
        fit = partial(self.fit, 2 * self.steps + 4 * self.batch_size, batch_size=self.batch_size, precision=precision)
        fit = partial(fit, compile=self.device == "cuda")  # these runs are too short to enable it automatically
        self.record_parameter_ratio(fit(max_steps=1, progress=False))

        def time_step() -> float:
            timestamps = []
            with register_optimizer_step_post_hook(lambda *_: timestamps.append(self.read_clock())):
                fit(max_steps=self.timed_steps + self.timed_steps // 2, progress=False)
            return (timestamps[-1] - timestamps[-1 - self.timed_steps]) / self.timed_steps

        return time_step

    def make_predict_timer(self, precision: str) -> Timer:
        model = self.fit(2 * self.steps, batch_size=1, precision=precision, max_steps=1, progress=False)
        self.record_parameter_ratio(model)
        data = self.make_data(3 * self.steps + self.batch_size - 1)

        def run_backtest() -> None:
            assert fc.backtest(model, data).sizes["init_time"] == self.batch_size

        return self.make_warm_timer(run_backtest)

    def record_parameter_ratio(self, model: fc.Model) -> None:
        reference_count = sum(parameter.numel() for parameter in self.reference_network.parameters())
        self.parameter_ratio = model.n_parameters / reference_count

    def compare(self, job: str, precisions: list[str], repeats: int) -> dict[str, float]:
        if job == "train":
            timers = [self.make_reference_train_timer(), *map(self.make_train_timer, precisions)]
        else:
            timers = [self.make_reference_predict_timer(), *map(self.make_predict_timer, precisions)]
        durations = [[timer() for timer in timers] for _ in range(repeats)]
        reference_seconds, *fieldcast_seconds = np.median(durations, axis=0)
        speedups = {
            f"speed-up, {precision}": reference_seconds / duration
            for precision, duration in zip(precisions, fieldcast_seconds, strict=True)
        }
        return {
            "plain s": reference_seconds,
            "fieldcast s": fieldcast_seconds[0],
            **speedups,
            "parameter ratio": self.parameter_ratio,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="BATCHxROWSxCOLUMNS; the sides are multiples of 4")
    parser.add_argument("--models", nargs="+", default=["mslkstnet"], choices=NETWORKS)
    parser.add_argument("--jobs", nargs="+", default=["train", "predict"], choices=["train", "predict"])
    parser.add_argument("--precisions", nargs="+", default=["auto", "float32"])
    parser.add_argument("--device", default="cpu", help="For both sides, such as cuda.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="For a busy machine, with OMP_NUM_THREADS=1.")
    args = parser.parse_args()
    clock, timed_steps = get_cpu_time if args.cpu_time else perf_counter, 2 if args.device == "cpu" else 40
    for model, case, job in product(args.models, args.cases, args.jobs):
        batch, *grid = map(int, case.split("x"))
        comparison = SpeedComparison(model, batch, tuple(grid), args.device, clock, timed_steps)
        results = comparison.compare(job, args.precisions, args.repeats)
        summary = "  ".join(f"{name} {value:.3g}" for name, value in results.items())
        print(f"{model:14}{case:11}{job:8}", summary, flush=True)
