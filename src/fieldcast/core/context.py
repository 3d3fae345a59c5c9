"""The runtime context of a fit: its time budget, process group, executor, checkpoint and progress callback."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from time import monotonic
from typing import Any, Protocol

type ProgressCallback = Callable[[float, str], None]
"""Receives the completed fraction and a short status message."""


def ignore_progress(fraction: float, status: str) -> None:
    """The progress callback that displays nothing."""


class ProcessGroup:
    """The processes that train a network together. This base class implements the single-process case.

    All processes must make the same calls in the same order.
    """

    rank, size = 0, 1

    def broadcast_result[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the main process only, and broadcast its result or `FieldcastError`."""
        return function()

    def all_gather(self, *values: float) -> list[list[float]]:
        """Gather each of `values` from all processes, in rank order."""
        return [[value] for value in values]


class Payload(Protocol):
    """An object in the serialized form in which it travels to an executor's workers."""

    @property
    def content(self) -> Any:
        """The object, which each worker deserializes once."""


class Executor(Protocol):
    """Runs tasks in other processes, such as the workers of a Dask cluster."""

    def map(
        self, function: Callable[..., Any], shared_arguments: Iterable[object], items: Iterable[object]
    ) -> Iterator[Any]:
        """Yield `function(*shared_arguments, item)` for each item, in order."""

    def list_workers(self) -> list[str]:
        """Return the addresses of the workers, of which there is at least one."""

    def serialize(self, content: object, max_bytes: float = inf) -> Payload:
        """Serialize `content` for the workers. Raise `OverflowError` if its arrays exceed `max_bytes`."""


class Checkpoint(Protocol):
    """The storage from which one network resumes its training."""

    def with_suffix(self, suffix: str) -> "Checkpoint":
        """Return the checkpoint of a nested network."""

    def record_decision[T: (bool, int, float)](self, key: str, value: T) -> T:
        """Return the value first recorded for `key` in this run, recording `value` if there is none."""

    def load(self, settings: Mapping[str, object]) -> dict[str, Any] | None:
        """Return the saved training state, or None. Raise `OptionError` if it was saved with other `settings`."""

    def save(self, state: dict[str, Any], settings: Mapping[str, object], seconds: float) -> bool:
        """Save `state`, its `settings` and the elapsed training `seconds`. Return False if the write fails."""


@dataclass(frozen=True)
class FitContext:
    """How a fit runs, as opposed to the problem that it solves, which is a `ForecastTask`.

    The default is a single process with no time limit, checkpoint or progress display.
    """

    deadline: float = inf  # a `time.monotonic` timestamp
    refit_time_factor: float = 1.5  # time reserved to refit the non-neural stages, as a multiple of their first fit
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    executor: Executor | None = None  # None computes everything in this process
    checkpoint: Checkpoint | None = None
    progress: ProgressCallback = ignore_progress

    @property
    def remaining_seconds(self) -> float:
        """The time until `deadline`, which is negative once it has passed."""
        return self.deadline - monotonic()

    def with_time_fraction(self, fraction: float) -> "FitContext":
        """Return a context that may use `fraction` of the remaining time."""
        return replace(self, deadline=monotonic() + fraction * self.remaining_seconds)

    def reserve_refit_time(self, start_time: float) -> "FitContext":
        """Return a context whose deadline leaves time to refit, on all steps, the work done since `start_time`."""
        return replace(self, deadline=self.deadline - self.refit_time_factor * (monotonic() - start_time))

    def with_checkpoint_suffix(self, suffix: str) -> "FitContext":
        """Return the context of one of several networks, which has its own checkpoint entry named by `suffix`."""
        if self.checkpoint is None:
            return self
        return replace(self, checkpoint=self.checkpoint.with_suffix(suffix))

    def with_executor_only(self) -> "FitContext":
        """Return the context of a refit or of a fold's fit, which each process runs by itself and to completion."""
        return FitContext(executor=self.executor)

    def record_decision[T: (bool, int, float)](self, key: str, value: T) -> T:
        """Make a timing- or hardware-dependent decision consistent across processes and restarts.

        Returns the value that the main process first recorded for `key`, or its `value` if there is none.
        """
        return self.process_group.broadcast_result(
            lambda: self.checkpoint.record_decision(key, value) if self.checkpoint else value
        )
