"""The interface between a network architecture and `NeuralForecaster`, which trains it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn


@dataclass(frozen=True)
class Shapes:
    """The sizes that a network is built from. Channel counts are per step."""

    history: int
    horizon: int
    inputs: int
    outputs: int
    grid: tuple[int, ...]
    known: int = 0
    static: int = 0
    stations: bool = False  # if True, the grid is (n, 1) and its row order is arbitrary
    corrects: bool = False  # if True, the last history channels are baseline residuals; the last known, its forecast
    graph: Callable[[], Sequence[csr_array]] = tuple  # returns (location, neighbor) weights for each edge type
    wraps: tuple[bool, ...] = (False, False)  # whether each axis is periodic
    echoes: int = 0  # the number of seasonal lags (`TrainingConfig.echoes`) that lead the known channels
    extras: int = 0  # the number of trailing outputs that describe the spread; they are never fed back

    @property
    def targets(self) -> int:
        """The number of leading output channels that forecast the targets."""
        return self.outputs - self.extras

    @property
    def frame(self) -> int:
        """The channel count of one step: its inputs, known inputs and static fields."""
        return self.inputs + self.known + self.static

    @property
    def context(self) -> int:
        """The channel count of `Batch.context`."""
        return self.horizon * self.known + self.static

    @property
    def stacked(self) -> int:
        """The channel count of a window whose steps are stacked along the channel axis."""
        return self.history * self.inputs + self.context


@dataclass(frozen=True)
class Batch:
    """A network's input: scaled, free of NaN, on its device, and padded to a multiple of its `stride`.

    An input that a task lacks has zero channels, so that networks need no branch for it.
    """

    history: Tensor  # (batch, history, inputs, y, x)
    known: Tensor  # (batch, horizon, known, y, x)
    static: Tensor  # (batch, static, y, x)
    teacher: Tensor | None = None  # the true future, (batch, horizon, targets, y, x), NaN where unknown; in training
    noise_level: Tensor | None = None  # (batch,), for denoisers
    progress: float | Tensor = 1.0  # completed fraction of the training schedule; a tensor if compiled
    observed: Tensor | None = None  # mask of observed targets, (batch, history, target, y, x); see `Network`
    origins: np.ndarray | None = None  # (batch,): for losses that read the record; networks must not use it
    cells: Tensor | None = None  # (batch, y, x): flat indices into the full grid, if this batch is a tile

    def __post_init__(self) -> None:
        layouts = {(len(part), *part.shape[-2:]) for part in (self.history, self.known, self.static)}
        if len(layouts) > 1:
            raise ValueError(f"The parts of a batch differ in (batch, y, x): {sorted(layouts)}")

    @classmethod
    def make_zeros(cls, shapes: Shapes, sample_count: int) -> "Batch":
        """Return an all-zero batch of `sample_count` windows."""
        parts = (shapes.history, shapes.inputs), (shapes.horizon, shapes.known), (shapes.static,)
        history, known, static = (torch.zeros(sample_count, *part, *shapes.grid) for part in parts)
        return cls(history, known, static)

    @property
    def context(self) -> Tensor:
        """The known inputs of all leads, then the static fields: (batch, channel, y, x)."""
        return torch.cat([self.known.flatten(1, 2), self.static], 1)


@dataclass(frozen=True)
class Prediction:
    """A network's output, and any named, already weighted loss terms that belong to its architecture."""

    value: Tensor  # (batch, horizon, outputs, y, x), float32
    losses: dict[str, Tensor] = field(default_factory=dict)


class Network(nn.Module, ABC):
    """An architecture, built as `Network(shapes, settings)`. It holds no scaling, padding or device logic."""

    stride: int = 1
    """The input grid is padded so that its sides are multiples of this."""

    min_side: int = 1
    """The input grid is padded so that its sides are at least this long."""

    wraps: bool = False
    """Whether the network handles `Shapes.wraps` itself, or is unaffected by it. If not, it gets a `halo`."""

    halo: int = 8
    """The number of cells of periodic padding on each side of a periodic axis."""

    patch_setting: str = ""
    """The setting to increase if attention exceeds the memory. Naming one enables that check before training."""

    needs_observed_mask: bool = False
    """Whether the network also trains on the history, and therefore needs `Batch.observed`."""

    uses_progress: bool = False
    """Whether the network reads `Batch.progress`."""

    notes: tuple[str, ...] = ()
    """Notes for the user on how the network was built."""

    head: nn.Module
    """The last layer. With its parameters at zero, the prediction is zero."""

    @abstractmethod
    def forward(self, batch: Batch) -> Prediction: ...

    def select_output_layers(self, layers: list[nn.Module]) -> list[nn.Module]:
        """Return those of `layers` that produce the output."""
        return [layer for layer in layers if layer in self.head.modules()]
