"""One target of an ensemble forecast: loading, regional averaging and alignment with reference data."""

import logging
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.core.errors import DataError, FileError, format_list, make_unknown_name_error
from fieldcast.core.geometry import Geometry
from fieldcast.core.record import LazyArray, Record, VariableRoles
from fieldcast.core.time_axis import Calendar, TimeAxis, infer_time_axis
from fieldcast.data.grid import Grid, filter_forecast_attrs
from fieldcast.data.schema import Schema
from fieldcast.data.variables import Variable
from fieldcast.io.coordinates import get_spatial_dims, is_crs
from fieldcast.io.grids import formats
from fieldcast.io.variable_types import is_direction
from fieldcast.io.writers.metadata import iter_probabilistic_variables
from fieldcast.runtime.atomic_write import expand_user_path
from fieldcast.spatial.regions import Regions

_LOGGER = logging.getLogger("fieldcast")
_ENGINES = {"netcdf": "netcdf4", "zarr": "zarr"}


def open_forecast(source: Any) -> xr.Dataset:
    """Open a forecast unchanged, unlike `read`, which drops `lead_time` and `init_time`."""
    if isinstance(source, xr.Dataset):
        return source
    if not isinstance(source, str | PathLike):
        raise DataError(f"A {type(source).__name__} is not a forecast.\nGive the Dataset or file from `predict`.")
    path = expand_user_path(source)
    if not path.exists():
        raise FileError(f"There is no file {source}.\nCheck the path of the forecast.")
    with formats.wrap_read_errors(path):
        if (engine := _ENGINES.get(formats.detect_format(path))) is None:
            raise FileError(f"{source} is neither NetCDF nor Zarr.\nWrite the forecast to a .nc or .zarr name.")
        return xr.load_dataset(path, engine=engine, decode_coords="all", decode_timedelta=True)


@dataclass(frozen=True, eq=False)
class EnsembleForecast:
    """The point forecast and the members of one target."""

    variable: Variable
    grid: Grid
    point_forecast: xr.DataArray  # over ([sample], time, *layers, *space); products copy its coordinates
    members: np.ndarray  # (member, sample, time, layer, location)
    regions: Regions | None = None  # set if the locations are regions instead of grid cells
    averaging_mask: np.ndarray | None = None  # (layer, grid location): the cells included in regional means

    @classmethod
    def from_dataset(cls, forecast: xr.Dataset, targets: tuple[str, ...]) -> list["EnsembleForecast"]:
        """Return an ensemble for each of `targets`, or by default for every target that has members."""
        if "time" in forecast.coords and not forecast["time"].dims:
            forecast = forecast.expand_dims("time")
        probabilistic_variables = list(iter_probabilistic_variables(forecast))
        members_by_target = {
            target: forecast[name]
            for name, target, dim in probabilistic_variables
            if dim == "member" and "time" in forecast[name].dims and not is_direction(target, forecast[name].attrs)
        }
        if not members_by_target:
            raise DataError(
                f"The forecast has no members over time (variables: {format_list(forecast.data_vars)}), "
                "or only those of a direction.\nPredict with `members`, such as 50."
            )
        if unknown_names := [name for name in targets if name not in members_by_target]:
            raise make_unknown_name_error("target with members called", unknown_names[0], members_by_target)
        used_names = {*members_by_target, *(name for name, _, _ in probabilistic_variables)}
        skipped = sorted(str(name) for name in forecast if name not in used_names and "time" in forecast[name].dims)
        if skipped and not targets:
            _LOGGER.warning("Skipped, as a direction or without members: %s.", format_list(skipped))
        return [cls._from_members(name, members_by_target[name], forecast) for name in targets or members_by_target]

    @classmethod
    def _from_members(cls, name: str, members: xr.DataArray, forecast: xr.Dataset) -> "EnsembleForecast":
        point_forecast = forecast[name] if name in forecast else members.mean("member", keep_attrs=True).rename(name)
        space = get_spatial_dims(point_forecast)
        point_forecast = point_forecast.transpose("sample", "time", ..., *space, missing_dims="ignore")
        grid = Grid.from_field(point_forecast, space)
        variable = Variable.from_field(point_forecast, grid, is_target=True)
        shape = (members.sizes["member"], -1, point_forecast.sizes["time"], variable.layers.size, grid.size)
        member_values = members.transpose("member", *point_forecast.dims).values.reshape(shape)
        return cls(variable, grid, point_forecast, member_values)

    @property
    def forecast(self) -> np.ndarray:
        return self.point_forecast.values.reshape(self.members.shape[1:])

    @property
    def valid_mask(self) -> np.ndarray:
        """Where the forecast has values: (layer, location)."""
        return ~np.isnan(self.forecast).all(axis=(0, 1))

    def to_dataarray(self, values: np.ndarray, **attrs: Any) -> xr.DataArray:
        """Broadcast `values` to the forecast's shape and coordinates, with NaN where the forecast is NaN."""
        values = np.where(np.isnan(self.forecast), np.nan, values).astype(self.members.dtype)
        if self.regions is not None:
            attrs["cell_methods"] = f"{attrs.get('cell_methods', '')} area: mean".strip()
        template = self.point_forecast
        return xr.DataArray(values.reshape(template.shape), template.coords, template.dims, attrs=attrs)

    def average_over_regions(self, regions: Regions) -> "EnsembleForecast":
        """Average each member over `regions` separately, which preserves the spatial correlation of errors."""
        averaging_mask = self.valid_mask
        other_dims = [dim for dim in self.point_forecast.dims if dim not in self.grid.dims]
        coords = {
            name: coord.variable
            for name, coord in self.point_forecast.coords.items()
            if set(coord.dims) <= set(other_dims) and not is_crs(coord.attrs)
        }
        coords["region"] = xr.Variable("region", np.array(regions.names), {"long_name": "region"})
        shape = (*self.point_forecast.shape[: len(other_dims)], -1)
        means = regions.compute_means(self.forecast, averaging_mask).reshape(shape)
        attrs = filter_forecast_attrs(self.point_forecast.attrs)
        point_forecast = xr.DataArray(means, coords, (*other_dims, "region"), self.point_forecast.name, attrs)
        members = np.stack([regions.compute_means(member, averaging_mask) for member in self.members])
        return replace(
            self, point_forecast=point_forecast, members=members, regions=regions, averaging_mask=averaging_mask
        )

    def align_reference(self, reference: xr.Dataset) -> Record:
        """Return `reference` as a lazy record at these locations, on its own time axis."""
        name, time_axis = self.variable.name, infer_time_axis(reference["time"].values)
        self._check_step(time_axis)
        scalar_coords = self.point_forecast.coords.keys() - self.point_forecast.dims
        if scalar_dims := [dim for dim in get_spatial_dims(reference[name]) if dim in scalar_coords]:
            raise DataError(
                f"The forecast was cut to one {' and '.join(map(str, scalar_dims))}, "
                "but the reference still has that as a dimension.\n"
                f"Select with a list, as in `isel({scalar_dims[0]}=[3])`, or select from the products."
            )
        static = np.empty((0, self.grid.size), np.float32)
        is_float64 = self.members.dtype == np.float64
        schema = Schema(
            VariableRoles((name,)),
            {name: self.variable},
            time_axis,
            self.grid,
            self.grid.build_geometry(),
            static,
            is_float64,
        )
        try:
            record = schema.to_record(reference)
        except DataError as error:
            raise DataError(f"In the reference, {error}") from error
        if self.regions is None or self.averaging_mask is None:
            return record
        return _average_record(record, self.regions, self.averaging_mask)

    def _check_step(self, reference: TimeAxis) -> None:
        """Raise DataError if `reference` has a different time step, since terciles depend on it."""
        times = self.point_forecast["time"].values
        if (Calendar.from_times(times).name == "number") != (reference.calendar.name == "number"):
            raise DataError("Only one of the forecast and the reference has dates.\nRead both with `start` and `step`.")
        if len(times) == 1 and "init_time" in self.point_forecast.coords:
            times = np.append(self.point_forecast["init_time"].values, times)
        if len(times) > 1 and (step := infer_time_axis(times).step_label) != reference.step_label:
            raise DataError(
                f"The reference's time step is {reference.step_label}, and the forecast's is {step}.\n"
                "`resample` the reference to that step. If you selected steps of the forecast, pass all of them."
            )


def _average_record(record: Record, regions: Regions, averaging_mask: np.ndarray) -> Record:
    """Return a lazy record of the means of `record` over `regions`."""

    def compute_means(rows: np.ndarray) -> np.ndarray:
        means = [regions.compute_means(record.values[batch], averaging_mask) for batch in record.iter_batches(rows)]
        return np.concatenate(means)

    region_count = len(regions.names)
    geometry = Geometry((region_count,), np.ones(region_count, bool), (False,), np.ones(region_count))
    return replace(record, values=LazyArray(compute_means), geometry=geometry)
