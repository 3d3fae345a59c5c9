"""Timing helpers for the benchmarks."""

import os
from collections.abc import Callable
from time import perf_counter, process_time

ClockFunction = Callable[[], float]


def get_cpu_time() -> float:
    """Return the CPU time of this process and its finished children. With one thread, it equals idle-core wall time."""
    times = os.times()
    return process_time() + times.children_user + times.children_system


def measure_seconds(function: Callable[[], object], clock: ClockFunction = perf_counter) -> float:
    start_time = clock()
    function()
    return clock() - start_time


def measure_fastest(function: Callable[[], object], clock: ClockFunction, timeout: float, max_runs: int = 5) -> float:
    """Return the shortest duration of up to `max_runs` runs that start within `timeout` seconds."""
    durations = [measure_seconds(function, clock)]
    while len(durations) < max_runs and sum(durations) < timeout:
        durations.append(measure_seconds(function, clock))
    return min(durations)
