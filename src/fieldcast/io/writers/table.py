"""Convert a forecast to a long table in batches of rows, so that the table need not fit in memory."""

import math
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xarray as xr

from fieldcast.io.writers.metadata import (
    encode_time_metadata,
    find_crs_name,
    format_values,
    iter_probabilistic_variables,
    make_unique_name,
    serialize_attrs,
    unstack_probabilistic_variables,
)

_BATCH_ROWS = 2**18
_LEADING_COLUMNS = ("sample", "time", "lead_time", "init_time")
_CONSTANT_ATTRS = ("calendar", "source", "fieldcast_model", "training_period", "reference_period")
_EPSG = re.compile(r'(?:AUTHORITY|ID)\["EPSG",\s*"?(\d+)"?\]\s*\]\s*$')


@dataclass(frozen=True)
class FlatColumn:
    """The flattened values of one variable, and the dimensions that they vary over."""

    dims: tuple[Hashable, ...]
    values: pa.Array


@dataclass(frozen=True)
class LongTable:
    """One row per combination of the dimensions. `constants` are the columns with one value for all rows."""

    sizes: dict[Hashable, int]
    columns: dict[str, FlatColumn]
    constants: dict[str, str]

    @classmethod
    def from_forecast(cls, forecast: xr.Dataset) -> "LongTable":
        encoded, crs = encode_time_metadata(forecast), find_crs_name(forecast)
        forecast = unstack_probabilistic_variables(encoded)
        targets = {name: target for name, target, _ in iter_probabilistic_variables(encoded)}
        fields = sorted(forecast.data_vars.values(), key=lambda field: -field.ndim)
        sizes = {dim: size for field in fields for dim, size in field.sizes.items()}
        coords = [name for name, coord in forecast.coords.items() if name != crs and set(coord.dims) <= sizes.keys()]
        leading = [name for name in _LEADING_COLUMNS if name in coords or name in sizes]
        variables = {str(name): forecast[name] for name in (*leading, *sizes, *coords, *forecast.data_vars)}
        names_with_units = [name for name in (*variables, *targets) if name in encoded and _needs_units(encoded[name])]
        constants = {f"{targets.get(name, name)}_units": encoded[name].attrs["units"] for name in names_with_units}
        constants["crs"] = crs and _format_crs(forecast[crs])
        constants |= {key: forecast.attrs.get(key) for key in _CONSTANT_ATTRS}
        return cls(
            sizes,
            {name: FlatColumn(variable.dims, _to_arrow_array(variable.values)) for name, variable in variables.items()},
            {make_unique_name(name, set(variables)): str(value) for name, value in constants.items() if value},
        )

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        count = math.prod(self.sizes.values())
        for start in range(0, count, _BATCH_ROWS):
            rows = np.arange(start, min(start + _BATCH_ROWS, count))
            indices = np.unravel_index(rows, tuple(self.sizes.values())) if self.sizes else ()
            positions = dict(zip(self.sizes, indices, strict=True))
            arrays = {}
            for name, column in self.columns.items():
                flat_indices = np.zeros_like(rows)
                for dim in column.dims:
                    flat_indices = flat_indices * self.sizes[dim] + positions[dim]
                arrays[name] = column.values.take(flat_indices)
            first = np.zeros(len(rows), np.int8)
            constants = {name: pa.DictionaryArray.from_arrays(first, [value]) for name, value in self.constants.items()}
            yield pa.record_batch(arrays | constants)


def _to_arrow_array(values: np.ndarray) -> pa.Array:
    """Convert `values` to Arrow, with nulls for missing values. cftime dates, such as 30 February, become text."""
    if values.dtype.kind == "M":
        return pa.array(values.ravel().astype("datetime64[us]"))
    if values.dtype.kind in "biuf":
        return pa.array(values.ravel().astype(values.dtype.newbyteorder("="), copy=False), from_pandas=True)
    missing = [value is None or value != value for value in values.flat]
    return pa.array(format_values(values, " "), pa.string(), mask=np.array(missing))


def _needs_units(variable: xr.DataArray) -> bool:
    """Return whether `variable` has units and is not a latitude or longitude."""
    return "units" in variable.attrs and variable.attrs.get("standard_name") not in ("latitude", "longitude")


def _format_crs(crs: xr.DataArray) -> str:
    """Return the EPSG code of `crs`, or else its WKT, or else its CF parameters as JSON."""
    wkt = str(crs.attrs.get("crs_wkt", ""))
    code = _EPSG.search(wkt)
    return f"EPSG:{code[1]}" if code else wkt or serialize_attrs(crs.attrs)
