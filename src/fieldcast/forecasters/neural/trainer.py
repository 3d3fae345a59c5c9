"""The training loop of every network, and its timer."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from math import ceil, inf, isfinite
from statistics import median
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fieldcast.core.context import FitContext
from fieldcast.core.errors import OptionError
from fieldcast.forecasters.neural.checkpointing import SNAPSHOT_INTERVAL, TrainingCheckpoint, WeightSnapshot
from fieldcast.forecasters.neural.config import TrainingConfig
from fieldcast.forecasters.neural.data_loader import Example, WindowDataset
from fieldcast.forecasters.neural.data_parallel import synchronize_batch_norms, validate_batch_size, wrap_data_parallel
from fieldcast.forecasters.neural.devices import make_autocast, seed_generators, use_device
from fieldcast.forecasters.neural.train_state import TrainState, should_compile
from fieldcast.nn.objectives import Objective
from fieldcast.nn.ops.memory import retain_freed_memory
from fieldcast.runtime.signals import DeferredSignalHandler

_CHECKPOINT_INTERVAL_SECONDS = 5.0
_MAX_CHECKPOINT_TIME_FRACTION = 0.025
"""Checkpoints are saved at this interval, unless saving would exceed this fraction of the time."""

_TIMING_STEPS = 3
"""Steps timed to fit a schedule into the budget. Their learning rate is independent of the schedule length."""

_DEFAULT_SCHEDULE_STEPS = 1000
"""Schedule length reported to a network under a constant learning rate, when the run's length is unknown."""

_MIN_RELATIVE_IMPROVEMENT = 1e-3
"""The relative decrease in validation loss that resets the early-stopping counter."""


class TrainingTimer:
    """Measures training speed and the remaining budget, excluding the time between an interruption and its resumption.

    Kernels run asynchronously, so read the timer only after synchronizing with the device.
    """

    def __init__(self, context: FitContext) -> None:
        self.start_time = self.now = self.interval_start_time = self.last_save_time = monotonic()
        self.budget_seconds = (
            context.record_decision("seconds", float(context.deadline - self.now))
            if isfinite(context.deadline)
            else inf
        )
        self.recent_step_seconds: list[float] = []  # seconds per step in the last five intervals
        self.validation_seconds = self.save_seconds = 0.0  # durations of the latest validation and save

    def start_interval(self) -> None:
        self.now = self.interval_start_time = monotonic()

    def finish_interval(self, step_count: int) -> None:
        self.now = monotonic()
        self.recent_step_seconds = [*self.recent_step_seconds[-4:], (self.now - self.interval_start_time) / step_count]

    @contextmanager
    def time_validation(self) -> Iterator[None]:
        start_time = monotonic()
        yield
        self.validation_seconds = monotonic() - start_time

    @contextmanager
    def time_checkpoint(self) -> Iterator[None]:
        start_time = self.now = monotonic()
        yield
        self.last_save_time = monotonic()
        self.save_seconds = self.last_save_time - start_time

    @property
    def step_seconds(self) -> float:
        """Seconds per step.

        The first interval includes setup, so the minimum is used until there are three intervals.
        """
        return median(self.recent_step_seconds) if len(self.recent_step_seconds) > 2 else min(self.recent_step_seconds)

    @property
    def elapsed_seconds(self) -> float:
        return self.now - self.start_time

    @property
    def remaining_seconds(self) -> float:
        """Seconds left for training, after reserving time for final validation, residual weighting and calibration."""
        return self.budget_seconds - self.elapsed_seconds - 5 * self.validation_seconds - self.save_seconds

    @property
    def is_save_due(self) -> bool:
        return self.now - self.last_save_time >= max(
            _CHECKPOINT_INTERVAL_SECONDS, self.save_seconds / _MAX_CHECKPOINT_TIME_FRACTION
        )

    def get_state(self) -> dict[str, Any]:
        return {
            "elapsed_seconds": self.elapsed_seconds,
            "recent_step_seconds": self.recent_step_seconds,
            "validation_seconds": self.validation_seconds,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.start_time -= state["elapsed_seconds"]
        self.recent_step_seconds = list(state["recent_step_seconds"])
        self.validation_seconds = state["validation_seconds"]


@dataclass
class TrainingResult:
    """The progress of a training run, and finally its result."""

    max_steps: int
    schedule_steps: int
    is_compiled: bool
    weights: dict[str, Tensor] = field(default_factory=dict)
    steps: int = 0
    best_step: int = 0
    stop_reason: str = ""  # steps, stalled, time or diverged
    curve: tuple[tuple[int, float], ...] = ()  # validation loss by step
    reference_loss: float = inf  # the validation loss at the last improvement
    stalled_count: int = 0  # validations since the last improvement
    notes: tuple[str, ...] = ()


class Trainer:
    """Trains until the step limit, the deadline or early stopping, and keeps the weights with the best validation loss.

    Time determines only the stopping step and the length of a decaying schedule. Both are in the result, so a run is
    reproducible without a time budget. In distributed training only the main process's timer counts.
    """

    def __init__(
        self,
        module: nn.Module,
        objective: Objective,
        dataset: WindowDataset,
        config: TrainingConfig,
        seed: int,
        context: FitContext,
        is_scheduled: bool,
    ) -> None:
        """Set up a run. `is_scheduled` means that the learning rate or the network depends on training progress."""
        validate_batch_size(dataset.batch_size, context.process_group)
        self.is_scheduled, self.has_validation = is_scheduled, len(dataset.validation_origins) > 0
        self.objective, self.dataset, self.config, self.seed = objective, dataset, config, seed
        self.context, self.process_group = context, context.process_group
        self.train_state, self.snapshot = TrainState(module, objective, config), WeightSnapshot()
        self.checkpoint = TrainingCheckpoint(context, module, config, dataset.batch_size)
        self.timer, self.signal_handler = TrainingTimer(context), DeferredSignalHandler(context.checkpoint is not None)
        self.device = self.train_state.device
        self.validation_interval = config.validate_every or dataset.steps_per_epoch
        max_steps = config.max_steps or config.epochs * dataset.steps_per_epoch
        schedule_steps = config.schedule_steps or (
            min(max_steps, _DEFAULT_SCHEDULE_STEPS) if config.schedule == "constant" else max_steps
        )
        min_steps = (
            min(max_steps, config.patience * self.validation_interval)
            if config.patience and self.has_validation
            else max_steps
        )
        self.result = TrainingResult(
            max_steps, schedule_steps, should_compile(config, self.device, min_steps, self.timer.budget_seconds)
        )

    @retain_freed_memory()
    @torch.enable_grad()
    def run(self) -> TrainingResult:
        self._load_checkpoint()
        if self.result.stop_reason:
            return self.result
        with use_device(self.device, self.config.precision):
            if self.process_group.size > 1:  # unsynchronized first: a failure in one process would block the others
                self._compile_network()
            with synchronize_batch_norms(self.train_state.module, self.process_group):
                self._compile_network()
                with self.signal_handler:
                    self._run_steps()
                    self._save_checkpoint()
        return self.result

    def _compile_network(self) -> None:
        if not self.result.is_compiled:
            return
        with closing(self._iter_batches(0)) as batches:
            batch, target = next(batches)  # prefetching must stop before a CUDA graph is recorded
        if failure := self.train_state.try_compile(batch, target, self.process_group):
            self.result.is_compiled = False
            self.result.notes += (f"The network could not be compiled, so it was trained without: {failure}.",)

    def _run_steps(self) -> None:
        result, train_state, losses = self.result, self.train_state, []
        batches = self._iter_batches(result.steps)
        with (
            closing(batches),
            wrap_data_parallel(train_state.compute_loss, train_state.module, self.process_group) as compute_loss,
        ):
            if self.has_validation and not result.steps:
                self._update_early_stopping()
            self.timer.start_interval()
            while not result.stop_reason:
                # Reseeding at every step means that checkpoints need no generator state.
                seed_generators(self.device, self.seed, result.steps, self.process_group.rank)
                fraction_done = max(0, result.steps + 1 - _TIMING_STEPS) / max(
                    1, result.schedule_steps + 1 - _TIMING_STEPS
                )
                batch, target = next(batches)
                loss = compute_loss(replace(batch, progress=fraction_done), target)
                train_state.apply_gradients(loss, result.steps, fraction_done)
                losses.append(loss.detach())
                result.steps += 1
                if (
                    self._get_sync_interval(result.steps) == 1
                    or result.steps % SNAPSHOT_INTERVAL == 0
                    or self._is_validation_due
                ):
                    self._evaluate_progress(torch.stack(losses).sum().item(), len(losses))
                    losses.clear()

    def _iter_batches(self, first_step: int) -> Generator[Example, None, None]:
        """Return this process's shard of each training batch, from `first_step` on."""
        return self.dataset.iter_shuffled(self.seed, first_step, (self.process_group.rank, self.process_group.size))

    def _get_sync_interval(self, step: int) -> int:
        """Return the maximum steps between reads of the loss and timer at `step`. Each read synchronizes a GPU."""
        return 1 if self.device.type == "cpu" or step <= SNAPSHOT_INTERVAL else SNAPSHOT_INTERVAL

    @property
    def _is_validation_due(self) -> bool:
        return self.result.steps >= self.result.max_steps or (
            self.has_validation and self.result.steps % self.validation_interval == 0
        )

    def _evaluate_progress(self, local_loss_sum: float, step_count: int) -> None:
        """Decide whether to validate, save or stop. Decisions use only gathered values, so all processes agree."""
        result, timer = self.result, self.timer
        timer.finish_interval(step_count)
        losses, signals, *timings = self.process_group.all_gather(
            local_loss_sum,
            self.signal_handler.pending_signal,
            timer.remaining_seconds,
            timer.step_seconds,
            timer.validation_seconds,
            timer.is_save_due,
        )
        remaining_seconds, step_seconds, validation_seconds, is_save_due = (values[0] for values in timings)
        if not isfinite(loss := sum(losses) / self.process_group.size):
            return self._handle_divergence(loss)
        self.snapshot.record_loss(self.train_state.evaluation_module, result.steps, loss)
        if result.steps == _TIMING_STEPS and self.is_scheduled and not self.config.schedule_steps:
            affordable_steps = _TIMING_STEPS + 0.95 * remaining_seconds / (
                step_seconds + validation_seconds / self.validation_interval
            )
            result.schedule_steps = int(np.clip(affordable_steps, _TIMING_STEPS, result.schedule_steps))
            result.max_steps = result.max_steps if self.config.schedule == "constant" else result.schedule_steps
        next_step_count = min(self._get_sync_interval(result.steps + 1), result.max_steps - result.steps)
        required_seconds = step_seconds * next_step_count if result.steps > 1 else 0  # the first step includes setup
        if result.steps >= result.max_steps:
            result.stop_reason = "steps"
        elif remaining_seconds < required_seconds:
            result.stop_reason = "time"
        if result.stop_reason or self._is_validation_due:
            self._update_early_stopping()
        self._report_progress()
        if signal_number := int(max(signals)):
            self._save_checkpoint(f"Saved at step {result.steps}. The same command resumes from there.")
            self.signal_handler.dispatch_signal(signal_number)
        elif is_save_due and not result.stop_reason:
            self._save_checkpoint()
        timer.start_interval()

    def _update_early_stopping(self) -> None:
        """Validate the current weights, and update the early-stopping state."""
        result = self.result
        if not isfinite(loss := self._validate_weights(result.steps)):
            return self._handle_divergence(loss)
        result.stalled_count += 1
        if loss < result.reference_loss * (1 - _MIN_RELATIVE_IMPROVEMENT):
            result.reference_loss, result.stalled_count = loss, 0
        if self.is_scheduled and self.config.schedule == "constant" and result.steps < result.schedule_steps / 2:
            result.stalled_count = 0
        if result.stalled_count == self.config.patience:
            result.stop_reason = "stalled"

    def _validate_weights(self, step: int) -> float:
        """Return the validation loss at `step`, and keep the weights if they are the best so far.

        Without validation data, the loss is 0, or NaN if any weight is NaN.
        """
        result, weights = self.result, self.train_state.evaluation_module.state_dict()
        if self.has_validation:
            loss = self._compute_validation_loss()
        else:
            loss = np.nan if any(value.isnan().any() for value in weights.values()) else 0.0
        if loss < min((previous_loss for _, previous_loss in result.curve), default=inf):
            result.best_step = step
            result.weights = {name: value.to("cpu", copy=True) for name, value in weights.items()}
        if self.has_validation and isfinite(loss):
            result.curve += ((step, loss),)
        return loss

    def _handle_divergence(self, loss: float) -> None:
        """Stop training, and use the last verified snapshot if it beats the best validated weights."""
        result, snapshot = self.result, self.snapshot
        if snapshot.verified_step > (result.curve[-1][0] if result.curve else 0):
            self.train_state.evaluation_module.load_state_dict(snapshot.verified_weights)
            self._validate_weights(snapshot.verified_step)
        if not result.best_step and len(result.curve) < 2:
            raise OptionError(
                f"Training diverged: the loss was {loss} after {result.steps} steps.\n"
                f"Set a learning_rate below {self.config.learning_rate:g}."
            )
        result.stop_reason = "diverged"

    def _compute_validation_loss(self) -> float:
        """Return the validation loss. Processes take batches round-robin, so the batches match a single-process run."""
        origins, module = self.dataset.validation_origins, self.train_state.evaluation_module
        origin_batches = np.array_split(origins, ceil(len(origins) / (2 * self.dataset.batch_size)))
        scores = [torch.zeros(2, device=self.device)]
        module.eval()
        with self.timer.time_validation(), torch.no_grad(), make_autocast(self.device, self.config.precision):
            for origin_batch in origin_batches[self.process_group.rank :: self.process_group.size]:
                batch, target = self.dataset.load(origin_batch)
                loss = self.objective.compute_validation_loss(module, batch, target)
                scores.append(torch.stack([loss, (~target.isnan()).sum()]))
            means, counts = torch.stack(scores).cpu().double().T
            total, observed = map(sum, self.process_group.all_gather(float(means @ counts), float(counts.sum())))
        self.train_state.set_training_mode()
        return total / max(observed, 1)

    def _save_checkpoint(self, success_message: str = "") -> None:
        if not self.context.checkpoint:
            return
        with self.timer.time_checkpoint():
            state = {"result": vars(self.result)}
            if not self.result.stop_reason:
                state |= {
                    "train_state": self.train_state.get_state(),
                    "snapshot": vars(self.snapshot),
                    "timer": self.timer.get_state(),
                }
            self.checkpoint.save(state, self.timer.elapsed_seconds, success_message)

    def _load_checkpoint(self) -> None:
        if (state := self.checkpoint.load()) is None:
            return
        self.result = TrainingResult(**state["result"])
        if not self.result.stop_reason:
            self.train_state.load_state(state["train_state"])
            self.snapshot = WeightSnapshot(**state["snapshot"])
            self.timer.load_state(state["timer"])

    def _report_progress(self) -> None:
        result = self.result
        status = f"step {result.steps}"
        if result.curve and result.curve[0][1]:
            status += f", validation loss {min(loss for _, loss in result.curve) / result.curve[0][1]:.1%} of its start"
        time_used = self.timer.elapsed_seconds / max(self.timer.budget_seconds, 1e-9)
        self.context.progress(
            max(time_used, result.steps / result.max_steps, result.stalled_count / (self.config.patience or inf)),
            status,
        )
