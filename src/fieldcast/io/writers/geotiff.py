"""Write a forecast as a north-up GeoTIFF, with one band per target, time, quantile and member."""

import shutil
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import rasterio
import xarray as xr
from rasterio import Affine
from rasterio.errors import NotGeoreferencedWarning

from fieldcast.core.errors import format_list, summarize_exception
from fieldcast.io.coordinates import get_spatial_dims
from fieldcast.io.writers import UnsupportedOutputError
from fieldcast.io.writers.metadata import (
    encode_time_metadata,
    find_crs_name,
    find_horizontal_axes,
    format_values,
    get_meters_per_unit,
    is_curvilinear,
    is_geographic,
    is_in_radians,
    unstack_probabilistic_variables,
)

_SPACING_TOLERANCE = 0.05
"""Maximum deviation from even spacing, in cells. Files round coordinates, and Gaussian grids deviate by 0.01."""


_MAX_BANDS = 65535
_REFERENCE_ATTRS = ("grid_mapping", "ancillary_variables")  # attributes that name variables, which a GeoTIFF lacks
_CREATION_OPTIONS = {"interleave": "band", "tiled": True, "compress": "deflate", "predictor": 3, "zlevel": 1}


@dataclass(frozen=True)
class RasterLayout:
    """The row and column order, affine transform and CRS of a north-up raster."""

    order: dict[Hashable, np.ndarray]  # indices along y from north to south, then along x from west to east
    transform: Affine | None = None
    crs: pyproj.CRS | None = None

    @classmethod
    def from_forecast(cls, forecast: xr.Dataset) -> "RasterLayout":
        axes, name = find_horizontal_axes(forecast), find_crs_name(forecast)
        if "station" in forecast.dims or (axes and axes[0].ndim and axes[0].dims == axes[1].dims):
            raise UnsupportedOutputError("a GeoTIFF holds a grid, and this forecast is for stations")
        if is_curvilinear(forecast) and not (axes and (name or get_meters_per_unit(axes[1]))):
            raise UnsupportedOutputError("a GeoTIFF holds a regular grid, and this one is curvilinear")
        if axes is None or not (axes[0].ndim and axes[1].ndim):
            return cls._from_image(forecast)
        y, x = axes
        crs = _parse_crs(forecast[name], x) if name else None
        if crs and crs.is_projected and is_geographic(y, x):
            crs = crs.geodetic_crs
        y_values, x_values = (
            axis.values.astype(float) * (_compute_unit_scale(axis, crs, forecast[name]) if crs else 1) for axis in axes
        )
        if crs and crs.is_geographic:
            x_values = _wrap_longitudes(x_values)
        rows, south, height = _fit_even_axis(y, y_values)
        columns, west, width = _fit_even_axis(x, x_values)
        transform = Affine(width, 0, west, 0, -height, south + height * len(rows))
        return cls({y.dims[0]: rows[::-1], x.dims[0]: columns}, transform, crs)

    @classmethod
    def _from_image(cls, forecast: xr.Dataset) -> "RasterLayout":
        """Return the layout of a grid without a georeference, such as video, in its original row and column order."""
        field = next(iter(forecast.data_vars.values()))
        spatial_dims = get_spatial_dims(field)
        if len(spatial_dims) < 2:
            raise UnsupportedOutputError(f"a GeoTIFF holds a grid, and this forecast is over {format_list(field.dims)}")
        if any(
            dim in forecast.coords and (forecast[dim] != np.arange(forecast.sizes[dim])).any() for dim in spatial_dims
        ):
            raise UnsupportedOutputError(
                f"a GeoTIFF holds a map, and {spatial_dims[0]} and {spatial_dims[1]} are not marked as its y and x"
            )
        row_and_column_dims = ["y", "x"] if spatial_dims == ["x", "y"] else spatial_dims
        return cls({dim: np.arange(forecast.sizes[dim]) for dim in row_and_column_dims})


def check_forecast(forecast: xr.Dataset) -> None:
    forecast = unstack_probabilistic_variables(forecast)
    raster = RasterLayout.from_forecast(forecast)
    for name, field in forecast.data_vars.items():
        if not raster.order.keys() <= set(field.dims):
            raise UnsupportedOutputError(
                f"a GeoTIFF holds one grid, and {name} is not over {format_list(raster.order)}"
            )
    if (count := _count_bands(forecast, raster)) > _MAX_BANDS:
        raise UnsupportedOutputError(f"a GeoTIFF holds {_MAX_BANDS} bands, and this forecast needs {count}")
    if raster.crs and not _can_store_crs(raster):
        mapping_name = forecast[find_crs_name(forecast)].attrs.get("grid_mapping_name", raster.crs.name)
        raise UnsupportedOutputError(f"a GeoTIFF cannot store this grid's CRS, {mapping_name}")


def write_forecast(forecast: xr.Dataset, path: Path) -> None:
    forecast = unstack_probabilistic_variables(forecast)
    raster, forecast = RasterLayout.from_forecast(forecast), encode_time_metadata(forecast)
    height, width = map(len, raster.order.values())
    with _open_memory_file() as memory:
        with _create_tiff(
            memory, raster, height=height, width=width, count=_count_bands(forecast, raster), **_CREATION_OPTIONS
        ) as tiff:
            _write_tags(tiff, 0, forecast.attrs)
            for number, (band, description, tags) in enumerate(_iter_bands(forecast, raster), 1):
                tiff.write(band[np.ix_(*raster.order.values())].astype(np.float32, copy=False), number)
                tiff.set_band_description(number, description)
                tiff.set_band_unit(number, str(tags.get("units", "")))
                _write_tags(tiff, number, tags)
        with path.open("wb") as file:
            shutil.copyfileobj(memory, file)


def convert_to_lat_lon(forecast: xr.Dataset, points: np.ndarray) -> np.ndarray:
    """Convert `points`, (y, x) pairs of shape (point, 2) in the CRS of `forecast`, to latitude and longitude."""
    axes, mapping = find_horizontal_axes(forecast), forecast[find_crs_name(forecast)]
    if axes is None:
        raise UnsupportedOutputError("its y and x are not marked as such")
    crs = _parse_crs(mapping, axes[1])
    y, x = (values * _compute_unit_scale(axis, crs, mapping) for values, axis in zip(points.T, axes, strict=True))
    lon, lat = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform(x, y)
    return np.nan_to_num(np.column_stack([lat, lon]), nan=np.nan, posinf=np.nan, neginf=np.nan)


def _parse_crs(mapping: xr.DataArray, x: xr.DataArray) -> pyproj.CRS:
    attrs = dict(mapping.attrs)
    try:
        for offset in attrs.keys() & {"false_easting", "false_northing"}:  # CF gives these in the units of x and y
            attrs[offset] = float(attrs[offset]) * (get_meters_per_unit(x) or 1)
        return pyproj.CRS.from_cf(attrs)
    except (pyproj.exceptions.CRSError, KeyError, ValueError, TypeError) as error:
        raise UnsupportedOutputError(
            f"the CRS in {mapping.name} is incomplete or unknown ({summarize_exception(error)})"
        ) from error


def _compute_unit_scale(axis: xr.DataArray, crs: pyproj.CRS, mapping: xr.DataArray) -> float:
    """Return the factor that converts `axis` to the units of `crs`, or 1 if `axis` has no units."""
    units, length = str(axis.attrs.get("units", "")), get_meters_per_unit(axis)
    if not units or (crs.is_geographic and not length and not is_in_radians(axis)):
        return 1.0
    if is_in_radians(axis):  # a geostationary satellite's scanning angles
        length = mapping.attrs.get("perspective_point_height")
    if crs.is_geographic or not length:
        raise UnsupportedOutputError(
            f"{axis.name} is in {units}, which does not convert to the {crs.axis_info[0].unit_name} of its CRS"
        )
    return float(length) / crs.axis_info[0].unit_conversion_factor


def _wrap_longitudes(longitudes: np.ndarray) -> np.ndarray:
    """Wrap `longitudes` to -180..180. A region that crosses the date line stays contiguous and exceeds 180."""
    wrapped = (longitudes + 180) % 360 - 180
    unique = np.unique(wrapped)
    gaps = np.diff(unique, prepend=unique[-1] - 360)
    west = unique[gaps.argmax() if gaps.max() > 1.5 * gaps[0] else 0]
    return np.where(wrapped < west, wrapped + 360, wrapped)


def _fit_even_axis(axis: xr.DataArray, centers: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return the sort order, the lower edge and the cell size of an evenly spaced axis. 0 and 360 are one meridian."""
    centers, order = np.unique(centers, return_index=True)
    if len(centers) < 2:
        raise UnsupportedOutputError(f"a GeoTIFF needs the size of a cell, and {axis.name} has only one value")
    even_centers, size = np.linspace(centers[0], centers[-1], len(centers), retstep=True)
    if (
        len(np.unique(axis.values)) < axis.size
        or not (np.abs(centers - even_centers) <= _SPACING_TOLERANCE * size).all()
    ):
        raise UnsupportedOutputError(f"a GeoTIFF holds an evenly spaced grid, and {axis.name} is uneven")
    return order, float(centers[0] - size / 2), float(size)


@contextmanager
def _open_memory_file() -> Iterator[rasterio.MemoryFile]:
    """Open an in-memory file without sidecar files. GDAL only logs write failures, such as a full disk."""
    with rasterio.Env(GDAL_PAM_ENABLED=False), warnings.catch_warnings(), rasterio.MemoryFile() as memory:
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        yield memory


def _create_tiff(memory: rasterio.MemoryFile, raster: RasterLayout, **profile: Any) -> Any:
    georeference = {"crs": raster.crs and raster.crs.to_wkt(), "transform": raster.transform}
    return memory.open(driver="GTiff", dtype="float32", nodata=np.nan, bigtiff="if_safer", **georeference, **profile)


def _can_store_crs(raster: RasterLayout) -> bool:
    """Return whether GeoTIFF can store the CRS. GDAL silently omits an unsupported one, such as a rotated pole."""
    with _open_memory_file() as memory:
        _create_tiff(memory, raster, height=1, width=1, count=1).close()
        with memory.open() as tiff:
            return bool(tiff.crs)


def _count_bands(forecast: xr.Dataset, raster: RasterLayout) -> int:
    cell_count = np.prod([forecast.sizes[dim] for dim in raster.order])
    return int(sum(field.size // cell_count for field in forecast.data_vars.values()))


def _iter_bands(forecast: xr.Dataset, raster: RasterLayout) -> Iterator[tuple[np.ndarray, str, dict[str, Any]]]:
    """Yield the values, description and tags of each band."""
    for name, field in forecast.drop_vars(find_crs_name(forecast) or []).data_vars.items():
        field = field.transpose(..., *raster.order)
        stacked = dict(zip(field.dims[:-2], field.shape, strict=False))
        coords = {key: field[key] for key in (*stacked, *field.coords) if set(field[key].dims) <= stacked.keys()}
        labels = {str(key): format_values(coord.variable.set_dims(stacked).values) for key, coord in coords.items()}
        common_tags = {key: value for key, value in field.attrs.items() if key not in _REFERENCE_ATTRS}
        common_tags["variable"] = name
        common_tags |= {f"{key}_units": coord.attrs["units"] for key, coord in coords.items() if "units" in coord.attrs}
        for number, index in enumerate(np.ndindex(*stacked.values())):
            band_tags = {key: label[number] for key, label in labels.items()}
            words = [name, band_tags.get("time"), *(f"{dim}={band_tags[str(dim)]}" for dim in stacked if dim != "time")]
            yield (
                field.values[index],
                " ".join(str(word) for word in words if word is not None),
                common_tags | band_tags,
            )


def _write_tags(tiff: Any, band: int, tags: dict[Any, Any]) -> None:
    reserved = ("bidx", "ns")  # rasterio's own arguments
    tiff.update_tags(band, **{f"{key}_" if key in reserved else str(key): str(value) for key, value in tags.items()})
