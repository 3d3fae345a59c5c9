"""The registry's description of a network: its constructor, settings and presets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fieldcast.core.config import Settings
from fieldcast.nn.network import Network, Shapes


@dataclass(frozen=True)
class ProblemSize:
    """The quantities that an `auto` preset is sized from.

    None is a timing, so the same call builds the same network.
    """

    grid: tuple[int, ...]
    window_count: int
    has_accelerator: bool
    periods: tuple[int, ...] = ()  # steps per day, week and year, for cycles that occur at least three times

    @property
    def is_large(self) -> bool:
        """Whether a larger network is worth its training time, which requires an accelerator and a long record."""
        return self.has_accelerator and self.window_count >= 10_000


type Preset = Callable[[ProblemSize], Mapping[str, Any]]
"""Returns defaults for any options of `fit`: network settings, training options and pipeline options."""

PUBLISHED_OPTIONS: Mapping[str, Any] = {
    "climatology": False,
    "baseline": None,
    "calendar": False,
    "location_channels": 0,
    "zero_start": False,
    "averaging": 0,
    "weight_decay": 0,
    "clip_norm": None,
    "patience": None,
    "validate_every": None,
}
"""Disables every addition of the default pipeline, so that a network sees only standardized input."""


@dataclass(frozen=True)
class Architecture:
    """A network's constructor, its settings class and its presets by name."""

    network: Callable[[Shapes, Any], Network]
    settings: type[Settings]
    presets: Mapping[str, Preset]
