"""The figures of a forecast that the report and `fieldcast.plot` share: maps, fan charts and animations."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import shapely

from fieldcast.core.errors import DataError, FieldcastError
from fieldcast.core.geometry import Geometry
from fieldcast.io.coordinates import get_projected_axis
from fieldcast.postprocessing.regions import RegionOptions, to_geographic
from fieldcast.reporting.animation import write_gif
from fieldcast.reporting.color_scales import ColorScale
from fieldcast.reporting.line_plots import draw_fan_charts, draw_location_bars
from fieldcast.reporting.map_extent import MapExtent
from fieldcast.reporting.map_layers import (
    ChoroplethLayer,
    GeoreferencedLayer,
    ScatterLayer,
    SurfaceLayer,
    build_map_layer,
)
from fieldcast.reporting.maps import MapPanel, arrange_panels, draw_maps
from fieldcast.reporting.plot_data import ForecastPlotData
from fieldcast.reporting.style import NotebookFigure, format_label, suppress_glyph_warnings
from fieldcast.runtime.atomic_write import PathLike, write_atomically
from fieldcast.spatial.kriging import Kriging, fit_variogram
from fieldcast.spatial.points import Points
from fieldcast.spatial.regions import Regions, read_polygons

_MAX_GIF_FRAMES = 120
_MIN_KRIGING_STATIONS = 5
_SURFACE_CELLS = 30_000
_SURFACE_NEIGHBORS = 16
_SURFACE_MARGIN = 0.06
"""How far a surface extends past the outermost stations, as a fraction of the map's longer side."""


@dataclass(frozen=True, eq=False)
class MapLayerSet:
    """The map layers available for a forecast: its locations, a kriged surface, and the user's regions."""

    layer: GeoreferencedLayer
    geometry: Geometry  # in latitude and longitude if possible
    regions: tuple[Regions, ChoroplethLayer] | None = None

    @classmethod
    def from_plot_data(cls, plot_data: ForecastPlotData, regions: Any = None) -> "MapLayerSet | None":
        """Build the layers for `plot_data`, or return None if its locations cannot be mapped. `regions` is GeoJSON."""
        geometry = _to_geographic(plot_data)
        if (layer := build_map_layer(geometry, _build_planar_extent(plot_data))) is None:
            if regions is not None:
                raise _make_no_map_error()
            return None
        if regions is None:
            return cls(layer, geometry)
        options = RegionOptions(boxes={}, groups={}, polygons=regions)
        region_weights = options.build_regions(plot_data.field, plot_data.grid, geometry.mask)
        if not layer.extent.is_geographic:
            raise DataError(
                "`regions` requires a map in latitude and longitude, and this grid has none.\nRemove `regions`."
            )
        shapes = read_polygons(regions)
        region_layer = ChoroplethLayer(layer.extent, {name: shapes[name] for name in region_weights.names})
        return cls(layer, geometry, (region_weights, region_layer))

    @classmethod
    def from_plot_data_or_raise(cls, plot_data: ForecastPlotData, regions: Any = None) -> "MapLayerSet":
        """Build the layers for `plot_data`, and raise `DataError` if its locations cannot be mapped."""
        if (layers := cls.from_plot_data(plot_data, regions)) is None:
            raise _make_no_map_error()
        return layers

    def build_comparison_panels(self, plot_data: ForecastPlotData) -> list[MapPanel]:
        """Return panels of the observation and the forecast on a shared scale, and of the error."""
        error, truth = plot_data.error, np.where(plot_data.geometry.mask, plot_data.truth, np.nan)
        value_scale = ColorScale.from_values(plot_data.scale_type, plot_data.axis_label, truth, plot_data.forecast)
        error_label = format_label("forecast minus observation", plot_data.variable.units)
        return [
            MapPanel("Observation", self.layer, truth, value_scale),
            MapPanel("Forecast", self.layer, plot_data.forecast, value_scale),
            MapPanel("Error", self.layer, error, ColorScale.from_errors(plot_data.scale_type, error_label, error)),
        ]

    def build_error_panels(self, plot_data: ForecastPlotData, rmse: np.ndarray, bias: np.ndarray) -> list[MapPanel]:
        units = plot_data.variable.units
        rmse_scale = ColorScale.from_magnitudes(format_label("RMSE", units), rmse)
        bias_scale = ColorScale.from_errors("plain", format_label("bias", units), bias)
        return [
            MapPanel("RMSE", self.layer, rmse[None], rmse_scale),
            MapPanel("Bias: mean of forecast minus observation", self.layer, bias[None], bias_scale),
        ]

    def build_forecast_panels(
        self, plot_data: ForecastPlotData, kriged: bool, include_last_observed: bool = False
    ) -> list[MapPanel]:
        """Return panels of the forecast, its kriged surface if `kriged`, and any regional means, on one scale.

        If `include_last_observed`, the first panel is the last observed step.
        """
        panels: dict[str, tuple[Any, np.ndarray]] = {}
        if include_last_observed and len(plot_data.past):
            panels["Last observed"] = self.layer, np.broadcast_to(plot_data.past[-1], plot_data.forecast.shape)
        panels["Forecast"] = self.layer, plot_data.forecast
        fields = [values for _, values in panels.values()]
        scale = ColorScale.from_values(plot_data.scale_type, plot_data.axis_label, *fields)
        if kriged:
            surface, krige = self._build_kriged_surface(plot_data)
            panels["Forecast, kriged"] = surface, _average_forecast(plot_data, krige)
        if self.regions:
            regions, region_layer = self.regions
            means = _average_forecast(plot_data, lambda field: regions.compute_means(field, self.geometry.mask))
            panels["Forecast, regional means"] = region_layer, means
        return [MapPanel(title, layer, values, scale) for title, (layer, values) in panels.items()]

    def can_krige(self, plot_data: ForecastPlotData) -> bool:
        """Return whether the data has enough distinct stations with values for a kriged surface."""
        if self.geometry.is_grid or not isinstance(self.layer, ScatterLayer):
            return False
        coordinates = self._get_coordinates(self._find_usable_stations(plot_data))
        return len(np.unique(coordinates, axis=0)) >= _MIN_KRIGING_STATIONS

    def _find_usable_stations(self, plot_data: ForecastPlotData) -> np.ndarray:
        return self.geometry.has_coordinates & np.isfinite(plot_data.forecast).all(axis=0)

    def _get_coordinates(self, mask: np.ndarray) -> np.ndarray:
        return np.column_stack([self.layer.y[mask], self.layer.x[mask]])

    def _build_kriged_surface(
        self, plot_data: ForecastPlotData
    ) -> tuple[SurfaceLayer, Callable[[np.ndarray], np.ndarray]]:
        """Return the surface layer and a function that kriges station values onto it.

        The surface is limited to the stations' convex hull plus a margin, since kriging is uninformative farther away.
        Its values are clipped to the stations' range.
        """
        if not self.can_krige(plot_data):
            raise DataError(
                f"A kriged map needs {_MIN_KRIGING_STATIONS} stations with coordinates and values.\nRemove `kriged`."
            )
        extent, usable = self.layer.extent, self._find_usable_stations(plot_data)
        rows = round(np.sqrt(_SURFACE_CELLS * extent.aspect_ratio))
        y, x = np.meshgrid(np.linspace(*extent.y, rows), np.linspace(*extent.x, _SURFACE_CELLS // rows), indexing="ij")
        coordinates = self._get_coordinates(usable)
        hull = shapely.multipoints(coordinates * [1, extent.x_scale]).convex_hull
        margin = _SURFACE_MARGIN * max(np.ptp(extent.y), np.ptp(extent.x) * extent.x_scale)
        inside = shapely.contains_xy(hull.buffer(margin), y, x * extent.x_scale)
        sources = Points.from_coordinates(coordinates, extent.is_geographic)
        fields = np.vstack([plot_data.past, plot_data.forecast])[:, usable]
        if plot_data.variable.is_circular:
            fields = np.sin(np.radians(fields))
        variogram = fit_variogram(sources, fields, plot_data.label)
        target_points = Points.from_coordinates(np.column_stack([y[inside], x[inside]]), extent.is_geographic)
        kriging = Kriging.from_points(sources, target_points, variogram, _SURFACE_NEIGHBORS)

        def krige(values: np.ndarray) -> np.ndarray:
            surface = np.full((len(values), x.size), np.nan)
            station_values = values[:, usable]
            low, high = station_values.min(axis=1, keepdims=True), station_values.max(axis=1, keepdims=True)
            surface[:, inside.ravel()] = kriging(station_values).clip(low, high)
            return surface

        cells = np.arange(x.size).reshape(x.shape)
        return SurfaceLayer(extent, cells, x.ravel(), y.ravel(), inside.ravel(), coordinates.T[::-1]), krige


def write_forecast_gif(path: PathLike, plot_data: ForecastPlotData, regions: Any = None) -> None:
    """Write the forecast to `path` as a GIF, with the observations and the error if there are observations."""
    plot_data = plot_data.subsample_leads(_MAX_GIF_FRAMES)
    layers = MapLayerSet.from_plot_data_or_raise(plot_data, regions)
    if np.isfinite(plot_data.truth).any():
        panels = layers.build_comparison_panels(plot_data)
    else:
        panels = layers.build_forecast_panels(plot_data, layers.can_krige(plot_data))
    with write_atomically(path) as temporary_path, suppress_glyph_warnings():
        write_gif(panels, plot_data.captions, temporary_path)


def plot_location_errors(plot_data: ForecastPlotData, rmse: np.ndarray, bias: np.ndarray) -> NotebookFigure:
    """Plot `rmse` and `bias` as maps, or `rmse` as bars if the locations cannot be mapped."""
    if layers := MapLayerSet.from_plot_data(plot_data):
        return draw_maps(arrange_panels(layers.build_error_panels(plot_data, rmse, bias)))[0]
    names = [plot_data.format_location(location) for location in range(len(rmse))]
    return draw_location_bars(pd.Series(rmse, names), format_label("RMSE", plot_data.variable.units))


def plot_fan_charts(plot_data: ForecastPlotData, locations: Iterable[int]) -> NotebookFigure:
    fans = [plot_data.build_fan_chart(location) for location in locations]
    return draw_fan_charts(fans, plot_data.axis_label, plot_data.time_axis_label, plot_data.variable.is_circular)


def _average_forecast(plot_data: ForecastPlotData, average: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply the spatial `average` to the forecast. Directions are averaged as vectors, so 350 and 10 give 0."""
    if not plot_data.variable.is_circular:
        return average(plot_data.forecast)
    angles = np.radians(plot_data.forecast)
    return np.degrees(np.arctan2(average(np.sin(angles)), average(np.cos(angles)))) % 360


def _to_geographic(plot_data: ForecastPlotData) -> Geometry:
    """Return the geometry in latitude and longitude if possible.

    A projected grid stays projected if its CRS is missing or unreadable, or if it extends beyond the Earth.
    """
    if not plot_data.geometry.is_geographic:
        with suppress(FieldcastError):
            geographic_geometry = to_geographic(plot_data.field, plot_data.geometry)
            if np.array_equal(geographic_geometry.has_coordinates, plot_data.geometry.has_coordinates):
                return geographic_geometry
    return plot_data.geometry


def _build_planar_extent(plot_data: ForecastPlotData) -> MapExtent:
    """Return an extent with the axis labels and orientation of a non-geographic grid."""
    coords = {name: coord for name, coord in plot_data.grid.coords.items() if coord.dims}
    names = {
        get_projected_axis(name, coord.attrs): format_label(name, str(coord.attrs.get("units", "")))
        for name, coord in coords.items()
    }
    extent = MapExtent(is_y_inverted=not coords)
    return replace(extent, axis_labels=(names["x"], names["y"]) if {"x", "y"} <= names.keys() else ("column", "row"))


def _make_no_map_error() -> DataError:
    return DataError(
        "A map needs a grid, or two stations with coordinates, and this data has neither.\n"
        "Pass the coordinates as `stations`, or do not request a map, GIF or regions."
    )
