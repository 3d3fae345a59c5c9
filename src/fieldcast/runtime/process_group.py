"""The process ranks of a `torchrun` launch, read without importing torch."""

import os
from typing import NamedTuple

_ENVIRONMENT_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


class ProcessRank(NamedTuple):
    """The position of this process in a distributed launch."""

    rank: int = 0  # global; only rank 0, the main process, writes and prints
    local_rank: int = 0  # within this machine
    size: int = 1


def get_process_rank() -> ProcessRank:
    """Read this process's rank from the environment.

    All three variables are required, because job schedulers set some of them for non-distributed jobs.
    """
    values = [os.environ.get(name, "") for name in _ENVIRONMENT_VARIABLES]
    return ProcessRank(*map(int, values)) if all(map(str.isdecimal, values)) else ProcessRank()


def is_main_process() -> bool:
    """Return whether this process writes and prints the results of a distributed fit. A single process does."""
    return get_process_rank().rank == 0


def clear_distributed_environment() -> None:
    """Unset the launcher's variables, so that this process and its children run as single processes."""
    for name in _ENVIRONMENT_VARIABLES:
        os.environ.pop(name, None)
