"""Conversion between input variables and record channels, and assignment of thresholds to targets."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any

import numpy as np
import xarray as xr
from pydantic import BeforeValidator

from fieldcast.core.config import parse_numbers
from fieldcast.core.errors import (
    DataError,
    FileError,
    OptionError,
    format_list,
    make_unknown_name_error,
    summarize_exception,
)
from fieldcast.core.record import FloatType
from fieldcast.data.grid import Grid, Interpolation, filter_forecast_attrs
from fieldcast.io import units
from fieldcast.io.coordinates import get_spatial_dims
from fieldcast.io.units import has_unit_conflict
from fieldcast.io.variable_types import is_direction

_MAX_CHANNELS = 256
_MISSING_VALUE_SENTINELS = (-99, -99.9, -99.99, -999, -999.9, -9999, -99999, 9999, 99999, -1e20, 1e20)
_NETCDF_FILL_THRESHOLD = 1e36
"""NetCDF leaves 9.97e36 in cells that were never written, even when no fill value is declared."""

type Reader = Callable[[dict[str, Any]], np.ndarray]
"""Maps indexers along `time` and `sample` to values: (step, channel, location)."""
type ThresholdsLike = Mapping[str, Sequence[float] | float] | Sequence[float] | float | None

_ALL_TARGETS = ""  # the key of the thresholds that name no target


@dataclass(frozen=True, eq=False)
class Variable:
    """An input variable. Each level, member or band is one channel, or two (sine and cosine) for a direction."""

    name: str
    attrs: dict[str, Any]
    layers: Grid  # the dimensions besides time, sample and space
    is_circular: bool
    is_interpolated: bool

    @classmethod
    def from_field(cls, field: xr.DataArray, grid: Grid, is_target: bool) -> "Variable":
        name = str(field.name)
        spatial_dims = grid.dims if set(grid.dims) <= set(field.dims) and grid.dims else get_spatial_dims(field)
        layer_dims = [
            str(dim) for dim, size in field.sizes.items() if dim not in ("sample", "time", *spatial_dims) and size > 1
        ]
        layers = Grid.from_field(field, layer_dims, include_scalars=False)
        if layers.size > _MAX_CHANNELS:
            raise DataError(
                f"{name} has {layers.size} layers along {format_list(layers.dims)}, and the limit is {_MAX_CHANNELS}.\n"
                "Choose some with `select`."
            )
        is_interpolated = False
        try:
            (layers + grid).align(field)
        except DataError:
            if is_target:
                raise
            is_interpolated = True
            logging.getLogger("fieldcast").warning("%s is interpolated to the locations of the target.", name)
        return cls(name, filter_forecast_attrs(field.attrs), layers, is_direction(name, field.attrs), is_interpolated)

    @property
    def units(self) -> str:
        return str(self.attrs.get("units", ""))

    @property
    def labels(self) -> list[str]:
        """The label of each layer, such as `t[level=850]`."""
        labels_by_dim = []
        for dim, size in self.layers.sizes.items():
            values = self.layers.coords[dim].values if dim in self.layers.coords else ()
            labels_by_dim.append([f"{dim}={value}" for value in (values if len(set(values)) == size else range(size))])
        return [
            f"{self.name}[{', '.join(combination)}]" if combination else self.name
            for combination in product(*labels_by_dim)
        ]

    @property
    def channels(self) -> list[str]:
        if not self.is_circular:
            return self.labels
        return [f"{function_name}({label})" for function_name in ("sin", "cos") for label in self.labels]

    def decode(self, channels: np.ndarray) -> np.ndarray:
        """Convert (..., channel, location) to (..., layer, location) in the original units."""
        return np.degrees(np.arctan2(*np.split(channels, 2, axis=-2))) % 360 if self.is_circular else channels

    def build_reader(self, field: xr.DataArray, grid: Grid, is_target: bool, dtype: FloatType = np.float32) -> Reader:
        """Validate `field` and align it with `grid`, and return a function that reads it lazily."""
        if units.has_unit_conflict(field.attrs.get("units"), self.units):
            raise DataError(
                f"{self.name} is in {field.attrs['units']}, but the model was fitted on {self.units}.\n"
                "Convert the values and their `units` attribute."
            )
        source = Grid.from_field(field, get_spatial_dims(field)) if self.is_interpolated else grid
        interpolation = Interpolation.from_grids(self.name, source, grid) if self.is_interpolated else None
        layout = self.layers + source
        aligned = layout.align(field)
        if is_target:
            grid.check_level(field)
        if not set(layout.dims if is_target else self.layers.dims) <= set(aligned.dims):
            raise DataError(
                f"{self.name} is over {format_list(field.dims)}, not {format_list(('time', *layout.dims))}.\n"
                "Provide it on the model's grid."
            )

        def read(indexers: dict[str, Any]) -> np.ndarray:
            part = aligned.isel(indexers, missing_dims="ignore")
            clips = indexers.get("sample")  # the clips of a slice are concatenated along time
            sizes = {"sample": clips.stop - clips.start} if isinstance(clips, slice) else {}
            # A time series is broadcast over the locations.
            sizes |= {"time": part.sizes.get("time", 1), **layout.sizes}
            values = xr.Variable(part.dims, read_masked_values(self.name, part, dtype)).set_dims(sizes).values
            values = values.reshape(sizes.get("sample", 1) * sizes["time"], self.layers.size, -1)
            if self.is_circular:
                values = np.concatenate([np.sin(np.radians(values)), np.cos(np.radians(values))], axis=1)
            return interpolation(values) if interpolation else values

        return read


def read_masked_values(name: object, variable: xr.Variable, dtype: FloatType = np.float32) -> np.ndarray:
    """Read `variable` into a new array of `dtype`, with fill values and sentinels replaced by NaN."""
    if variable.dtype.kind not in "biuf":
        raise DataError(f"{name} holds {variable.dtype} values, not numbers.\nChoose another variable.")
    try:
        raw = variable.values
    except MemoryError:
        raise
    except Exception as error:  # a corrupt lazy file fails only here, with a backend-specific exception
        raise FileError(
            f"Cannot read the values of {name}: {summarize_exception(error)}.\n"
            "If its file is truncated or damaged, download or copy it again."
        ) from error
    with np.errstate(over="ignore"):
        values: np.ndarray = raw.astype(dtype)
    if not -_NETCDF_FILL_THRESHOLD <= values.min(initial=0) <= values.max(initial=0) <= _NETCDF_FILL_THRESHOLD:
        values[np.abs(values) > _NETCDF_FILL_THRESHOLD] = np.nan
    if raw.dtype.kind == "i" and raw.itemsize > 1:
        values[raw == np.iinfo(raw.dtype).min + 1] = np.nan  # NetCDF's default integer fill value
    if sentinels := _find_sentinels(variable.attrs):
        values[np.isin(values.astype(np.float32, copy=False), sentinels)] = np.nan
    return values


def _find_sentinels(attrs: dict[Any, Any]) -> list[np.float32]:
    """Return the common missing-value sentinels that lie outside the valid range in `attrs`.

    Other out-of-range values are not masked, because the range is often stale after a unit conversion.
    """
    valid_range = np.ravel(attrs.get("valid_range", [attrs.get("valid_min", -np.inf), attrs.get("valid_max", np.inf)]))
    if valid_range.dtype.kind not in "iuf" or len(valid_range) != 2:
        return []
    return [
        np.float32(sentinel)
        for sentinel in _MISSING_VALUE_SENTINELS
        if not valid_range[0] <= sentinel <= valid_range[1]
    ]


def _parse_thresholds(value: Any) -> Any:
    """Convert `value` to thresholds by target name. Also accepts `0,30`, `t2m=0,30`, or a list of such strings."""
    if isinstance(value, Mapping):
        return {name: parse_numbers(values) for name, values in value.items()}
    thresholds: dict[str, tuple[Any, ...]] = {}
    for item in (value,) if isinstance(value, str) else parse_numbers(value):
        name, _, values = item.rpartition("=") if isinstance(item, str) else (_ALL_TARGETS, "", item)
        thresholds[name.strip()] = thresholds.get(name.strip(), ()) + parse_numbers(values)
    return thresholds


Thresholds = Annotated[dict[str, tuple[float, ...]], BeforeValidator(_parse_thresholds)]


def assign_thresholds(thresholds: Thresholds, targets: Sequence[Variable]) -> dict[float, list[str]]:
    """Map each threshold, in ascending order, to the names of its targets. Directions are excluded."""
    units_by_target = {target.name: target.units for target in targets if not target.is_circular}
    if unknown_names := [name for name in thresholds if name not in (_ALL_TARGETS, *units_by_target)]:
        raise make_unknown_name_error("target for a threshold called", unknown_names[0], units_by_target)
    if _ALL_TARGETS in thresholds and any(
        has_unit_conflict(first, second) for first in units_by_target.values() for second in units_by_target.values()
    ):
        raise OptionError(
            f"The threshold {thresholds[_ALL_TARGETS][0]:g} names no target, and their units differ: "
            f"{format_list(f'{name} ({unit})' for name, unit in units_by_target.items())}.\n"
            f"Specify thresholds by target, as in {next(iter(units_by_target))}={thresholds[_ALL_TARGETS][0]:g}."
        )
    return {
        value: [
            name for name in units_by_target if value in thresholds.get(_ALL_TARGETS, ()) + thresholds.get(name, ())
        ]
        for value in sorted({value for values in thresholds.values() for value in values})
    }


def format_threshold(value: float) -> str:
    return f"{value:.12g}"
