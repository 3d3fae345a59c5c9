"""User-defined regions, mapped to the locations of a forecast."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike
from typing import Annotated, Any

import numpy as np
import pandas as pd
import xarray as xr
from pydantic import BeforeValidator
from scipy import sparse

from fieldcast.core.config import Settings, parse_names, parse_numbers
from fieldcast.core.errors import DataError, OptionError, format_list, make_unknown_name_error
from fieldcast.core.geometry import Geometry
from fieldcast.core.optional import import_optional
from fieldcast.data.grid import Grid
from fieldcast.io.grids.open import open_grids
from fieldcast.io.options import ReadOptions
from fieldcast.io.sources import expand_path
from fieldcast.io.writers import UnsupportedOutputError
from fieldcast.io.writers.metadata import find_crs_name
from fieldcast.spatial.regions import CellExtents, Regions, read_polygons

_MAX_REGIONS = 10_000
_FRACTION_TOLERANCE = 1e-3  # allows for the packing error of a land fraction

type RegionFractions = Iterator[tuple[str, np.ndarray]]
"""Each region's name, and the fraction of each location that lies in it."""


def _parse_named_values(value: Any) -> Any:
    """Parse a mapping, a command-line string `NAME=a,b,c`, or a list of such strings."""
    if isinstance(value, Mapping):
        return {str(name): [entry] if isinstance(entry, str) else parse_numbers(entry) for name, entry in value.items()}
    pairs = [str(item).rpartition("=") for item in ([value] if isinstance(value, str) else value or ())]
    parsed = {name.strip(): parse_names(values) for name, _, values in pairs}
    if "" in parsed or len(parsed) < len(pairs):
        raise ValueError("each should have a name of its own, as in NAME=...")
    return parsed


class RegionOptions(Settings):
    """The options of `products` that define regions."""

    domain: bool = False
    boxes: Annotated[dict[str, tuple[float, float, float, float]], BeforeValidator(_parse_named_values)]
    groups: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(_parse_named_values)]
    mask: Any = None
    mask_variable: str | None = None
    polygons: Any = None
    name_property: str | None = None

    @property
    def has_regions(self) -> bool:
        return bool(self.domain or self.boxes or self.groups) or self.mask is not None or self.polygons is not None

    def build_regions(self, field: xr.DataArray, grid: Grid, valid_mask: np.ndarray) -> Regions:
        """Build the regions on `grid`, skipping those outside `valid_mask`, as a world map has many."""
        cells = CellExtents(grid.build_geometry())
        rows: dict[str, sparse.csr_array] = {}
        for name, fractions in self._iter_fractions(field, grid, cells):
            if name in rows:
                raise OptionError(f"Two regions are called {name!r}.\nRename one.")
            rows[name] = sparse.csr_array((fractions * cells.geometry.areas * valid_mask)[None])
        empty = [name for name, row in rows.items() if not row.nnz]
        if len(empty) == len(rows):
            raise DataError(
                f"No location of the forecast lies in any region ({format_list(empty, 5)}).\n"
                "Check their coordinates: longitude comes first, and a box is west, south, east, north."
            )
        if empty:
            logging.getLogger("fieldcast").warning(
                "Skipped regions in which the forecast has no values: %s.", format_list(empty, 5)
            )
        return Regions.from_weights({name: row for name, row in rows.items() if row.nnz})

    def _iter_fractions(self, field: xr.DataArray, grid: Grid, cells: CellExtents) -> RegionFractions:
        if self.domain:
            yield "domain", np.ones(grid.size)
        for name, box in self.boxes.items():
            yield name, _compute_box_fractions(name, box, cells)
        for name, stations in self.groups.items():
            yield name, _select_stations(stations, cells.geometry)
        if self.mask is not None:
            yield from _iter_mask_regions(_load_mask(self.mask, self.mask_variable, field), grid)
        if self.polygons is not None:
            if not cells.geometry.is_geographic:
                cells = CellExtents(to_geographic(field, cells.geometry))
            for name, polygon in read_polygons(self.polygons, self.name_property).items():
                yield name, cells.compute_coverage(polygon)


def _compute_box_fractions(name: str, box: tuple[float, float, float, float], cells: CellExtents) -> np.ndarray:
    west, south, east, north = box
    if cells.geometry.coordinates is None:
        raise DataError(f"The forecast has no coordinates to find the box {name} by.\nName stations in `groups`.")
    is_valid = west != east and max(-south, north) <= 90 if cells.geometry.is_geographic else west < east
    if not (is_valid and south < north):
        raise OptionError(f"The box {name}={format_list(box)} encloses no area.\nGive west, south, east, north.")
    return cells.compute_box_coverage(*box)


def _select_stations(stations: tuple[Any, ...], geometry: Geometry) -> np.ndarray:
    if geometry.names is None:
        raise DataError("`groups` lists stations, but the forecast has none.\nUse `boxes`, `mask` or `polygons`.")
    names = [str(station) for station in stations]
    if unknown_names := sorted(set(names) - set(geometry.names)):
        raise make_unknown_name_error("station", unknown_names[0], geometry.names.tolist())
    return np.isin(geometry.names, names)


def to_geographic(field: xr.DataArray, geometry: Geometry) -> Geometry:
    """Return a projected `geometry` in latitude and longitude, the coordinates of GeoJSON."""
    forecast, reason = field.to_dataset(), "it has no CRS"
    if geometry.coordinates is not None and find_crs_name(forecast):
        import_optional("rioxarray", "geotiff", "Placing polygons on a projected grid")
        from fieldcast.io.writers.geotiff import convert_to_lat_lon

        try:
            return replace(geometry, coordinates=convert_to_lat_lon(forecast, geometry.coordinates), is_geographic=True)
        except UnsupportedOutputError as error:
            reason = str(error)
    raise DataError(
        f"Polygons are in latitude and longitude, which the forecast lacks, and {reason}.\nUse `boxes` or `mask`."
    )


def _load_mask(mask: Any, variable: str | None, field: xr.DataArray) -> xr.DataArray:
    """Load `mask`: a coordinate of `field` by name, a DataArray, or `variable` of a Dataset or file."""
    if isinstance(mask, str) and mask in field.coords:
        return field[mask].reset_coords(drop=True)
    if isinstance(mask, xr.DataArray):
        return mask.rename("mask" if mask.name is None else mask.name)
    if not isinstance(mask, str | PathLike | xr.Dataset):
        raise OptionError(f"A {type(mask).__name__} is not a mask: it has no coordinates.\nGive a DataArray or a file.")
    parts = open_grids([mask] if isinstance(mask, xr.Dataset) else [*expand_path(mask)], ReadOptions())
    fields = {str(name): array for _, part in parts for name, array in part.data_vars.items()}
    if variable is None and len(fields) != 1:
        raise OptionError(f"The mask's file has the variables {format_list(fields)}.\nChoose one with `mask_variable`.")
    if variable is not None and variable not in fields:
        raise make_unknown_name_error("mask variable", variable, fields)
    return fields[variable or next(iter(fields))]


def _iter_mask_regions(mask: xr.DataArray, grid: Grid) -> RegionFractions:
    """Yield the regions of `mask`. Values in 0..1 are fractions of one region; otherwise each label is a region."""
    values = _align_mask(mask, grid)
    codes, meanings = np.ravel(mask.attrs.get("flag_values", ())), str(mask.attrs.get("flag_meanings", "")).split()
    if len(codes) == len(meanings) > 0:
        return ((name, values == code) for name, code in zip(meanings, codes, strict=True))
    valid_values = values[~pd.isna(values)]
    if values.dtype.kind in "biuf" and ((valid_values >= 0) & (valid_values <= 1 + _FRACTION_TOLERANCE)).all():
        return iter([(str(mask.name), np.nan_to_num(values.astype(float)).clip(max=1))])
    labels = [label for label in np.unique(valid_values).tolist() if label not in (0, "")]
    if len(labels) > _MAX_REGIONS or any(isinstance(label, float) and label % 1 for label in labels):
        raise DataError(
            f"The mask {mask.name} has {len(labels)} values such as {format_list(labels[:3])}, but it should hold "
            f"fractions from 0 to 1, or up to {_MAX_REGIONS} integer codes or labels.\nChoose another variable."
        )
    return ((str(int(label) if isinstance(label, float) else label), values == label) for label in labels)


def _align_mask(mask: xr.DataArray, grid: Grid) -> np.ndarray:
    """Return `mask` flattened on `grid`. It may have a time axis, as archives repeat constant fields at every step."""
    aligned = grid.align(mask).to_base_variable()
    first, last = (aligned.isel(time=end, sample=end, missing_dims="ignore").compute() for end in (0, -1))
    if set(first.dims) != set(grid.dims) or not first.equals(last):
        raise DataError(
            f"The mask {mask.name} is over {format_list(mask.dims)}, but it should vary over "
            f"{format_list(grid.dims)} alone.\nGive one map, on the forecast's locations."
        )
    return first.values.ravel()
