"""The affine transforms that relate a record's values to the data's original units."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class AffineTransform:
    """The transform `(values - shift) / scale` of a record's values."""

    # Maps time indices to an array that broadcasts to (*time_indices.shape, variable, location).
    shift: Callable[[np.ndarray], np.ndarray]
    scale: np.ndarray | None = None  # (variable, 1)

    def apply(self, time_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        variable_count = values.shape[-2]
        shifted = values - self.shift(time_indices)[..., :variable_count, :]
        return shifted if self.scale is None else shifted / self.scale[:variable_count]

    def invert(self, time_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        variable_count = values.shape[-2]
        scaled = values if self.scale is None else values * self.scale[:variable_count]
        return scaled + self.shift(time_indices)[..., :variable_count, :]


@dataclass(frozen=True)
class AffineChain:
    """The transforms that were applied to the original values, in order.

    Values have the shape (*time_indices.shape, variable, location), and may include only the leading variables.
    """

    steps: tuple[AffineTransform, ...] = ()

    def with_step(self, transform: AffineTransform) -> "AffineChain":
        """Return the chain that applies `transform` last."""
        return AffineChain((*self.steps, transform))

    def apply(self, time_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Convert `values` from the original units to the transformed ones."""
        for step in self.steps:
            values = step.apply(time_indices, values)
        return values

    def invert(self, time_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Convert `values` from the transformed units to the original ones."""
        for step in reversed(self.steps):
            values = step.invert(time_indices, values)
        return values
