"""Conversion from a Dataset to a `Record`, and from forecast arrays back to a Dataset."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.core import limits
from fieldcast.core.cache import BlockReader
from fieldcast.core.errors import DataError, OptionError
from fieldcast.core.external_forecast import ExternalForecast
from fieldcast.core.geometry import Geometry
from fieldcast.core.record import LazyArray, Record, Units, VariableRoles
from fieldcast.core.time_axis import CLIP_STRIDE, TimeAxis, infer_time_axis, to_time_indices
from fieldcast.data.chunks import compute_chunk_edges
from fieldcast.data.grid import Grid
from fieldcast.data.variables import Reader, Variable
from fieldcast.io.coordinates import find_horizontal_coords, get_spatial_dims, is_crs


@dataclass(frozen=True, eq=False)
class Schema:
    """The metadata of a model's training data, used to validate new data and to label forecasts.

    `roles` holds the names of the input variables, whereas a record's roles hold the names of their channels.
    """

    roles: VariableRoles
    variables: dict[str, Variable]
    time_axis: TimeAxis
    grid: Grid
    geometry: Geometry
    static: np.ndarray  # (channel, location)
    is_float64: bool = False  # whether records are float64

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset, roles: VariableRoles, preserve_float64: bool = False) -> "Schema":
        """Infer the schema of `dataset`. With `preserve_float64`, float64 data is not cast to float32."""
        first_target = dataset[roles.targets[0]]
        spatial_dims = get_spatial_dims(first_target)
        retained_dims = ("sample", "time", *spatial_dims)
        singleton_dims = [dim for dim, size in first_target.sizes.items() if size == 1 and dim not in retained_dims]
        first_target = first_target.squeeze(singleton_dims)
        grid = Grid.from_field(first_target, spatial_dims)
        if not grid.size:
            raise DataError(
                f"{first_target.name} has no cells: its sizes are {grid.sizes}.\nCheck the area you selected."
            )
        variables = {
            name: Variable.from_field(dataset[name], grid, name in roles.targets)
            for name in roles.variables + roles.static
        }
        static = [
            variables[name].build_reader(_reduce_to_static(dataset[name]), grid, False)({})[0] for name in roles.static
        ]
        for name, values in zip(roles.static, static, strict=True):
            if np.isnan(values).all(axis=1).any():
                raise DataError(f"Every value of {name} is missing.\nRemove it from `static`, or check the file.")
        stacked = np.concatenate([np.empty((0, grid.size), np.float32), *static])
        is_float64 = preserve_float64 and any(dataset[name].dtype == np.float64 for name in roles.variables)
        return cls(
            roles, variables, infer_time_axis(dataset["time"].values), grid, grid.build_geometry(), stacked, is_float64
        )

    @property
    def targets(self) -> list[Variable]:
        return [self.variables[name] for name in self.roles.targets]

    @property
    def channel_attrs(self) -> dict[str, dict[str, Any]]:
        """Each target channel's attributes. The sine and cosine channels of a direction have none."""
        return {name: {} if target.is_circular else target.attrs for target in self.targets for name in target.channels}

    @property
    def channel_roles(self) -> VariableRoles:
        """The roles by channel name, as used by a record."""
        return VariableRoles(
            *(
                tuple(channel for name in names for channel in self.variables[name].channels)
                for names in astuple(self.roles)
            )
        )

    @property
    def units(self) -> Units:
        """The units of each channel, and of the coordinates if they are projected."""
        variables = {channel: variable.units for variable in self.variables.values() for channel in variable.channels}
        if (plane := find_horizontal_coords(self.grid.coords, geographic=False)) is None:
            return Units(variables)
        y, x = (str(self.grid.coords[name].attrs.get("units", "")) for name in plane)
        return Units(variables, (y, x))

    def to_record(self, dataset: xr.Dataset, external_forecast: ExternalForecast | None = None) -> Record:
        """Convert `dataset`, and any runs to correct, to a lazy record on this schema's grid and time axis."""
        for name in self.roles.variables:
            if "time" not in dataset[name].dims:
                raise DataError(f"{name} has no time axis.\nA field that is constant in time can be given as `static`.")
        dtype = np.float64 if self.is_float64 else np.float32
        readers = [
            self.variables[name].build_reader(dataset[name], self.grid, name in self.roles.targets, dtype)
            for name in self.roles.variables
        ]
        steps = to_time_indices(self.time_axis, dataset["time"].values)
        time_indices = (CLIP_STRIDE * np.arange(dataset.sizes.get("sample", 1))[:, None] + steps).ravel()
        values = LazyArray(partial(_load_rows, readers, len(steps)))
        roles = self.channel_roles
        record = Record(
            time_indices,
            values,
            roles,
            self.time_axis,
            self.geometry,
            self.static,
            dtype=dtype,
            units=self.units,
            external_forecast=external_forecast,
        )
        if not record.is_out_of_core:
            return record
        fields = [dataset[name] for name in self.roles.variables]
        edges = compute_chunk_edges(fields, len(time_indices) // len(steps), len(steps), prod(record.frame_shape))
        values = LazyArray(BlockReader(values.compute, edges, limits.BUFFER_VALUES // 4))
        return replace(record, values=values, chunk_starts=time_indices[edges[:-1]])

    def _decode_targets(self, values: np.ndarray) -> Iterator[tuple[Variable, np.ndarray]]:
        """Yield each target with its decoded part of `values`."""
        edges = np.cumsum([len(target.channels) for target in self.targets])[:-1]
        return (
            (target, target.decode(part))
            for target, part in zip(self.targets, np.split(values, edges, axis=-2), strict=True)
        )

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Convert target channels, (..., channel, location), to layers in the original units."""
        return np.concatenate([part for _, part in self._decode_targets(values)], axis=-2)

    def decode_for_scoring(self, forecast: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Decode `forecast` and `truth`, wrapping forecast directions to within 180 degrees of `truth`."""
        if not any(target.is_circular for target in self.targets):
            return forecast, truth
        pairs = [
            (observed + (predicted - observed + 180) % 360 - 180 if variable.is_circular else predicted, observed)
            for (variable, predicted), (_, observed) in zip(
                self._decode_targets(forecast), self._decode_targets(truth), strict=True
            )
        ]
        predicted, observed = (np.concatenate(parts, axis=-2) for parts in zip(*pairs, strict=True))
        return predicted, observed

    def to_forecast_dataset(
        self, forecast: np.ndarray, origin: int, time_axis: TimeAxis, has_clips: bool
    ) -> xr.Dataset:
        """Convert `forecast`, (clip, lead, channel, location), to a Dataset with the input's metadata."""
        time_indices = np.arange(origin - 1, origin + forecast.shape[1])
        times, instants = time_axis.to_times(time_indices), time_axis.to_instants(time_indices)
        has_dates = time_axis.calendar.name != "number"
        leads = (instants[1:] - instants[0]).astype("timedelta64[us]" if has_dates else instants.dtype)
        coords: dict[str, Any] = {
            "time": ("time", times[1:], {"standard_name": "time", "axis": "T"} if has_dates else {}),
            "lead_time": ("time", leads, {"standard_name": "forecast_period"} if has_dates else {}),
            "init_time": ((), times[0], {"standard_name": "forecast_reference_time"} if has_dates else {}),
        }
        values = self.decode(forecast)
        sizes = {"sample": len(forecast)} if has_clips else {}
        return self.to_dataset(values, sizes | {"time": forecast.shape[1]}, coords)

    def to_dataset(self, values: np.ndarray, sizes: dict[str, int], coords: dict[str, Any]) -> xr.Dataset:
        """Build a Dataset from decoded `values`, (..., layer, location).

        `sizes` and `coords` describe the leading axes.
        """
        no_fill = {"_FillValue": None}  # CF allows no missing coordinates
        stored_coords = sum((target.layers for target in self.targets), self.grid).coords
        coords = coords | {
            name: (coord.dims, np.copy(coord.values), coord.attrs, no_fill) for name, coord in stored_coords.items()
        }
        mappings = [name for name, coord in stored_coords.items() if is_crs(coord.attrs)]
        encoding = {"zlib": True, "complevel": 1} | ({"grid_mapping": mappings[0]} if mappings else {})
        edges, variables = np.cumsum([target.layers.size for target in self.targets])[:-1], {}
        for variable, part in zip(self.targets, np.split(values, edges, axis=-2), strict=True):
            shape = sizes | variable.layers.sizes | self.grid.sizes
            variables[variable.name] = tuple(shape), part.reshape(tuple(shape.values())), variable.attrs, encoding
        return xr.Dataset(variables, coords, {"Conventions": "CF-1.11"})

    def with_stack(self, forecast: xr.Dataset, dim: str, labels: np.ndarray, stack: np.ndarray) -> xr.Dataset:
        """Add `<name>_quantile` or `<name>_member` variables from `stack`, (dim, clip, lead, channel, location).

        Directions have members but no quantiles.
        """
        if not len(labels):
            return forecast
        if dim in forecast.dims:
            raise OptionError(f"The data has a `{dim}` dimension of its own.\nChoose one with `select`, or rename it.")
        attrs = {"long_name": dim} | ({"standard_name": "realization"} if dim == "member" else {})
        forecast = forecast.assign_coords({dim: (dim, labels, attrs, {"_FillValue": None})})
        for variable, values in self._decode_targets(stack):
            point = forecast[variable.name].variable
            if dim == "member" or not variable.is_circular:
                stacked = xr.Variable((dim, *point.dims), values.reshape(-1, *point.shape), point.attrs, point.encoding)
                forecast[f"{variable.name}_{dim}"] = stacked.transpose("sample", ..., missing_dims="ignore")
        return forecast


def _load_rows(readers: list[Reader], steps_per_clip: int, rows: np.ndarray) -> np.ndarray:
    """Read `rows` from all `readers`: (row, channel, location)."""
    is_contiguous = np.ptp(rows) < len(rows)
    if is_contiguous and rows[0] % steps_per_clip == len(rows) % steps_per_clip == 0:  # complete clips: one read
        indexers: dict[str, Any] = {"sample": slice(rows[0] // steps_per_clip, rows[-1] // steps_per_clip + 1)}
        return _concatenate_parts([read(indexers) for read in readers], 1)
    parts = []
    for clip_rows in np.split(rows, np.flatnonzero(np.diff(rows // steps_per_clip)) + 1):
        clip, times = int(clip_rows[0] // steps_per_clip), clip_rows % steps_per_clip
        indexers = {"sample": clip, "time": slice(times[0], times[-1] + 1) if np.ptp(times) < len(times) else times}
        parts.append(_concatenate_parts([read(indexers) for read in readers], 1))
    return _concatenate_parts(parts, 0)


def _concatenate_parts(parts: list[np.ndarray], axis: int) -> np.ndarray:
    """Concatenate `parts` along `axis`. A single part is not copied if it is contiguous and writable."""
    return np.concatenate(parts, axis) if len(parts) > 1 else np.require(parts[0], requirements=["C", "W"])


def _reduce_to_static(field: xr.DataArray) -> xr.DataArray:
    """Drop the time and sample dimensions of a static `field`. Raise `DataError` if it varies along them.

    Archives repeat static fields at every step, or store them at one step only.
    """
    dims = [dim for dim in ("sample", "time") if dim in field.dims]
    if not dims:
        return field
    highest = field.max(dims, keep_attrs=True).compute()
    if not highest.variable.equals(field.min(dims).variable.compute()):
        raise DataError(f"{field.name} changes in time, so it cannot be static.\nGive it as `covariates` or `known`.")
    return highest
