"""The types and grid functions that the preparation of every experiment's data shares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from math import prod
from typing import Any

import xarray as xr

from fieldcast.experiments.config import DatasetSizes
from fieldcast.io.coordinates import get_spatial_dims


@dataclass(frozen=True)
class DatasetRequest:
    """The user's data source, and the window lengths and sizes that the recipe requires."""

    source: Any
    read_options: Mapping[str, Any]  # options of `read`
    targets: tuple[str, ...]
    history: int
    horizon: int
    sizes: DatasetSizes

    @property
    def window_length(self) -> int:
        return self.history + self.horizon


@dataclass(frozen=True)
class TrainTestSplit:
    """The training data for one fit of each row, and its test sets keyed by table name."""

    name: str
    train: xr.Dataset
    tests: Mapping[str, xr.Dataset]
    validation_fraction: float = 0  # the final fraction of `train`
    generate_epoch: Callable[[int], xr.Dataset] | None = None


@dataclass(frozen=True)
class ExperimentData:
    """The splits of an experiment, and a description of their data."""

    splits: tuple[TrainTestSplit, ...]
    properties: Mapping[str, str]  # measured from the data, for comparison with the recipe's `setup`


def format_spatial_shape(values: xr.DataArray) -> str:
    return " x ".join(str(values.sizes[dim]) for dim in get_spatial_dims(values))


def coarsen_grid(values: xr.DataArray, max_cells: int | None) -> xr.DataArray:
    """Average `values` over the smallest square blocks that leave at most `max_cells`. Partial blocks are dropped."""
    sizes = {dim: values.sizes[dim] for dim in get_spatial_dims(values)}
    if max_cells is None or prod(sizes.values()) <= max_cells:
        return values
    factor = next(
        candidate for candidate in count(2) if prod(max(1, size // candidate) for size in sizes.values()) <= max_cells
    )
    blocks = values.coarsen({dim: min(factor, size) for dim, size in sizes.items()}, boundary="trim")
    return blocks.mean(keep_attrs=True).astype("float32")
