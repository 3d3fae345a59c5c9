"""Behavior of the command line when `torchrun` starts it in several processes."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from logging import WARNING, disable
from pathlib import Path
from time import sleep

from fieldcast.core.errors import FieldcastError
from fieldcast.runtime.process_group import clear_distributed_environment, get_process_rank

_DISTRIBUTED_COMMANDS = ("fit", "forecast", "pretrain")
_GRACE_SECONDS = 10


@contextmanager
def configure_process(arguments: list[str]) -> Iterator[None]:
    """Set up this process for the command in `arguments`, according to its rank.

    Training commands run in all processes, with output from rank 0 only. Other commands run on rank 0, and the other
    ranks exit.
    """
    is_distributed = bool(arguments) and arguments[0] in _DISTRIBUTED_COMMANDS
    if not get_process_rank().rank:
        if not is_distributed:
            clear_distributed_environment()
        yield
    elif is_distributed:
        disable(WARNING)
        with Path(os.devnull).open("w") as null_stream, redirect_stdout(null_stream):
            yield
    else:
        sys.exit(0)


def print_error(error: FieldcastError) -> None:
    """Print `error` to standard error, after a delay on ranks other than 0.

    Most errors occur in all processes, and the launcher terminates the rest once one exits. The delay lets rank 0
    report the error once; another rank prints only if it is still running afterwards.
    """
    if rank := get_process_rank().rank:
        sleep(_GRACE_SECONDS)
    print(f"error{f' in process {rank}' if rank else ''}: {error}", file=sys.stderr)
