"""The command-line entry point."""

import atexit
import gc
import logging
import sys
from typing import Annotated

import typer

from fieldcast.cli.app import app
from fieldcast.cli.commands import analysis, evaluation, experiments, fitting, prediction  # noqa: F401
from fieldcast.cli.distributed import configure_process, print_error
from fieldcast.core.errors import FieldcastError
from fieldcast.core.version import __version__


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fieldcast {__version__}")
        raise typer.Exit


@app.callback(epilog="Begin with `fieldcast demo`, or with `fieldcast inspect DATA`, which suggests a forecast.")
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Forecast gridded or station data, write georeferenced output, and verify it against baselines."""


def _freeze_garbage_collector() -> None:
    """Skip garbage collection at interpreter exit, which takes 0.3 to 0.7 s.

    Does nothing if triton is loaded (torch loads it for training), because triton reports every remaining object as a
    leak.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the command line. Exit with status 2 on a `FieldcastError`."""
    logging.basicConfig(format="note: %(message)s")
    atexit.register(_freeze_garbage_collector)
    try:
        with configure_process(sys.argv[1:]):
            app(prog_name="fieldcast")
    except FieldcastError as error:
        print_error(error)
        sys.exit(2)
