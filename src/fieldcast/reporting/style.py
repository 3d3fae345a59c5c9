"""The matplotlib style, figure class and label helpers that all plots share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from fieldcast.runtime.atomic_write import PathLike, write_atomically

PAGE_WIDTH = 10.0
"""The width of a full-page figure, in inches."""

ACCENT_COLOR, TEXT_COLOR, MUTED_COLOR, MISSING_COLOR = "#1f5fa8", "#22272e", "#8a939e", "#b8b8b8"

_DPI = 120
_MAX_LABEL_LENGTH = 36
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names come from users' files
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.linewidth": 0.6,
    "axes.edgecolor": "0.35",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.limits": (-5, 7),
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "grid.color": "0.92",
    "legend.frameon": False,
}


class NotebookFigure(Figure):
    """A figure that displays in a notebook without being registered with pyplot."""

    def __init__(self, width: float, height: float, layout: Any = "constrained") -> None:
        super().__init__(figsize=(width, height), layout=layout)

    def _repr_png_(self) -> bytes:
        buffer = BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the plot style, and restore matplotlib's settings on exit. Also usable as a decorator."""
    with rc_context(_STYLE):
        yield


@contextmanager
def suppress_glyph_warnings() -> Iterator[None]:
    """Suppress warnings about glyphs that the font lacks. Such names remain readable in the accompanying text."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def save_figure(figure: Figure, path: PathLike) -> None:
    """Write `figure` atomically, in the format given by the extension of `path`."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=Path(path).suffix[1:].lower(), dpi=_DPI)


def truncate_label(name: object, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Return `name` on one line, with its middle elided if it is longer than `max_length`."""
    text = " ".join(str(name).split())
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"


def format_label(name: str, units: str) -> str:
    """Return the label "name (units)", or only the name if `units` is empty."""
    return f"{truncate_label(name)} ({truncate_label(units)})" if units else truncate_label(name)
