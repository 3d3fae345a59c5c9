"""Settings of the echo state network, and selection of its hyperparameters and gains by blocked cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from pydantic import Field

from fieldcast.core.config import Settings
from fieldcast.forecasters.coordinate_search import search_coordinates
from fieldcast.forecasters.reservoir.reservoir import (
    ReadoutPenalties,
    ReadoutRegression,
    Reservoir,
    ReservoirHyperparameters,
)
from fieldcast.forecasters.shrinkage import compute_correction_sums, estimate_correction_weights

MAX_MODES = 64

_SEARCH_SPACE: dict[str, Sequence[float]] = {  # searched in this order, starting from the first value of each
    "state_penalty": (1, 30, 0.1, 0.01, 1e-3, 1e-5),
    "mode_penalty": (0.3, 30, 3, 0.01, 1e-4),
    "modes": (MAX_MODES, 16, 4),
    "input_scale": (0.5, 0.2, 1.2),
    "spectral_radius": (0.3, 0.05, 0.9),
    "leak": (1, 0.4),
    "reservoir_layers": (1, 2),
}
_SEARCH_ORDER = (*_SEARCH_SPACE, "state_penalty")
_ORIGINS_PER_UNIT = 6

_MAX_GAIN = 3
"""Each network captures a random part of the signal, so their mean has the right shape but too small an amplitude."""


class EsnSettings(Settings):
    """The options of the echo state network. Those left at None are cross-validated."""

    reservoirs: int = Field(10, ge=1, le=100, description="How many networks the ensemble has.")
    reservoir_size: int | None = Field(
        None, ge=2, le=1000, description="Units in each layer. By default from the record's length, up to 200."
    )
    reservoir_layers: int | None = Field(
        None, ge=1, le=8, description="More than 1 makes a deep network. By default 1 or 2, cross-validated."
    )
    quadratic: bool = Field(True, description="Whether the readout also sees the squares of the states.")
    modes: int | None = Field(
        None, ge=1, le=256, description="How many EOFs drive the reservoir. By default cross-validated, up to 64."
    )
    input_scale: float | None = Field(
        None, gt=0, le=100, description="The standard deviation of a unit's input. By default cross-validated."
    )
    spectral_radius: float | None = Field(
        None, ge=0, le=2, description="Spectral radius of the recurrent weights. By default cross-validated."
    )
    leak: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Leak rate: the fraction of the state updated per step. By default cross-validated.",
    )
    state_penalty: float | None = Field(
        None,
        ge=1e-8,
        description="Ridge penalty on the states, relative to their variance. By default cross-validated.",
    )
    mode_penalty: float | None = Field(
        None, ge=1e-8, description="Ridge penalty on the readout's direct EOF inputs. By default cross-validated."
    )


@dataclass(frozen=True, eq=False)
class TrainingSamples:
    """The networks' training samples, in time order."""

    origins: np.ndarray
    windows: np.ndarray  # (step, mode, origin)
    errors: np.ndarray  # the linear forecast's: (lead, pattern, origin)

    def build_regression(
        self, hyperparameters: ReservoirHyperparameters, rng: np.random.Generator, block_length: int | None = None
    ) -> ReadoutRegression:
        """Draw a reservoir and build the regression on its states.

        With `block_length`, the origins are weighted by a Bayesian block bootstrap (Rubin, 1981).
        """
        count = len(self.origins)
        weights = np.ones(count)
        if block_length is not None:
            weights = rng.exponential(size=count).repeat(block_length)[:count]
        reservoir = Reservoir.initialize(hyperparameters, self.windows, rng)
        return ReadoutRegression(reservoir, self.windows, self.errors, weights / weights.mean())

    def estimate_gains(self, out_of_fold: np.ndarray) -> np.ndarray:
        """Return the factors for the corrections, (lead, pattern): zero unless the `out_of_fold` corrections help."""
        cross_products, squared_corrections = self._compute_sums(out_of_fold)
        weights = estimate_correction_weights(self.origins, cross_products, _MAX_GAIN * squared_corrections)
        return _MAX_GAIN * weights[:, self._pattern_groups]

    def compute_loss(self, out_of_fold: np.ndarray) -> float:
        """Return the relative change in squared error under the optimal gains, summed over leads."""
        cross_products, squared_corrections = (array.sum(axis=0) for array in self._compute_sums(out_of_fold))
        gains = (cross_products / squared_corrections.clip(min=1e-30)).clip(0, _MAX_GAIN)
        change = (gains * (gains * squared_corrections - 2 * cross_products)).sum(axis=1)
        return float((change / np.square(self.errors).sum(axis=(1, 2), dtype=float).clip(min=1e-30)).sum())

    @property
    def _pattern_groups(self) -> np.ndarray:
        """The gain group of each pattern.

        Groups grow fourfold, since often only the leading patterns are predictable.
        """
        return np.log2(1 + np.arange(self.errors.shape[1])).astype(int) // 2

    def _compute_sums(self, out_of_fold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return correction times error, and correction squared, each with shape (origin, lead, pattern group)."""
        groups = (self._pattern_groups[:, None] == np.unique(self._pattern_groups)).astype(float)
        return compute_correction_sums(
            self.errors, out_of_fold.reshape(self.errors.shape), lambda products: np.moveaxis(products, -1, 0) @ groups
        )


def split_settings(settings: EsnSettings) -> tuple[ReservoirHyperparameters, ReadoutPenalties]:
    """Split fully resolved `settings` into reservoir hyperparameters and readout penalties."""
    values = dict(settings)
    hyperparameters = ReservoirHyperparameters._make(values[name] for name in ReservoirHyperparameters._fields)
    return hyperparameters, ReadoutPenalties._make(values[name] for name in ReadoutPenalties._fields)


def select_settings(settings: EsnSettings, samples: TrainingSamples, seed: int) -> EsnSettings:
    """Resolve the unset fields of `settings` by coordinate search on one network's cross-validation loss."""
    explicit_settings: dict[str, Any] = settings.model_dump(exclude_none=True)
    choices = {
        name: [explicit_settings[name]] if name in explicit_settings else values
        for name, values in _SEARCH_SPACE.items()
    }
    choices["modes"] = [min(modes, samples.windows.shape[1]) for modes in choices["modes"]]

    @lru_cache(maxsize=3)
    def build_regression(hyperparameters: ReservoirHyperparameters) -> ReadoutRegression:
        return samples.build_regression(hyperparameters, np.random.default_rng(seed))

    def compute_loss(candidate: EsnSettings) -> float:
        hyperparameters, penalties = split_settings(candidate)
        return samples.compute_loss(build_regression(hyperparameters).predict_out_of_fold(penalties))

    def vary_setting(name: str, best: EsnSettings) -> list[EsnSettings]:
        return [best.model_copy(update={name: value}) for value in choices[name]]

    size = int(np.clip(len(samples.origins) // _ORIGINS_PER_UNIT, 16, 200))
    initial_values = {name: values[0] for name, values in choices.items()}
    start = EsnSettings(**{"reservoir_size": size} | explicit_settings | initial_values)
    return search_coordinates(start, [partial(vary_setting, name) for name in _SEARCH_ORDER], compute_loss)
