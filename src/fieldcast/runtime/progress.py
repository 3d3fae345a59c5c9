"""The progress bar, on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Display

from fieldcast.core.context import ProgressCallback, ignore_progress
from fieldcast.runtime.process_group import is_main_process


@contextmanager
def show_progress(title: str, show: bool | None) -> Iterator[ProgressCallback]:
    """Display a progress bar on standard error, and yield the callback that updates it.

    If `show` is None, the bar is displayed only in a terminal or a notebook. Only rank 0 displays it.
    """
    console = Console(stderr=True)
    if show is None:
        show = console.is_terminal or console.is_jupyter
    if not (show and is_main_process()):
        yield ignore_progress
        return
    columns = TextColumn(title), BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}")
    with Display(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as display:
        task_id = display.add_task("fitting the non-neural stages", total=1)
        yield lambda fraction, status: display.update(task_id, completed=min(fraction, 0.99), description=status)
        display.update(task_id, completed=1)
