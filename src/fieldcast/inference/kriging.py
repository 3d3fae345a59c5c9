"""GSTAR-Kriging: a model's forecast, quantiles and coefficients at locations without a station."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from fieldcast.core import limits
from fieldcast.core.errors import DataError, OptionError, format_list
from fieldcast.core.geometry import Geometry
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, subsample
from fieldcast.data.grid import Grid
from fieldcast.data.schema import Schema
from fieldcast.io.options import TableOptions
from fieldcast.io.tables.formats import load_tables
from fieldcast.io.tables.numbers import NumberParser
from fieldcast.io.tables.stations import parse_coordinate
from fieldcast.io.tables.table import RawTable
from fieldcast.runtime.atomic_write import PathLike, expand_user_path
from fieldcast.spatial.kriging import MIN_SOURCES, Kriging, fit_variogram
from fieldcast.spatial.points import Points

type LocationSource = PathLike | pd.DataFrame | Mapping[str, Sequence[float]] | Sequence[Sequence[float]] | np.ndarray

_MAX_VARIOGRAM_STEPS = 512
_FOURIER_FEATURE_COUNT = 128
_TERM_COLUMNS = ["term", "lag", "spatial_lag", "variable", "source"]
_COORDINATE_COLUMNS = ({"lat", "lon"}, {"latitude", "longitude"}, {"y", "x"})
_DEGREE_ATTRS = {
    "lat": {"standard_name": "latitude", "units": "degrees_north"},
    "lon": {"standard_name": "longitude", "units": "degrees_east"},
}


@dataclass(frozen=True, eq=False)
class TargetLocations:
    """Locations to forecast at, in the same coordinate system as the data's locations and near enough to them."""

    names: np.ndarray
    coordinates: np.ndarray  # (location, 2)
    geographic: bool

    @classmethod
    def from_source(cls, locations: "LocationSource | TargetLocations", geometry: Geometry) -> "TargetLocations":
        """Parse a table or its path, a mapping of names to pairs, or pairs: (lat, lon), or (y, x) on a plane."""
        if isinstance(locations, TargetLocations):
            return locations
        if np.sum(geometry.mask & geometry.has_coordinates) < MIN_SOURCES:
            raise DataError(
                f"Kriging needs {MIN_SOURCES} locations with coordinates, and the model has "
                f"{np.sum(geometry.mask & geometry.has_coordinates)}.\n"
                f"Fit it with a table of coordinates as `stations`."
            )
        axes = _get_axis_names(geometry.is_geographic)
        table = _load_table(locations, axes)
        result = cls(_infer_names(table), _parse_coordinates(table, axes), geometry.is_geographic)
        result._check_extrapolation(Points.from_geometry(geometry, geometry.mask & geometry.has_coordinates))
        return result

    @property
    def points(self) -> Points:
        return Points.from_coordinates(self.coordinates, self.geographic)

    def to_grid(self, source: Grid) -> Grid:
        """Return a station grid that keeps the scalar coordinates of `source`, such as its level."""
        axes = zip(_get_axis_names(self.geographic), self.coordinates.T, strict=True)
        coords = {"station": self.names} | {axis: ("station", values, _DEGREE_ATTRS.get(axis)) for axis, values in axes}
        scalars = {name: coord for name, coord in source.coords.items() if not coord.dims and name not in source.axes}
        return Grid({}, scalars, {}) + Grid.from_field(xr.DataArray(self.names, coords, "station"), ["station"])

    def _check_extrapolation(self, sources: Points) -> None:
        """Warn about locations beyond the typical source spacing, and reject those beyond the network's extent."""
        chords, is_outlying = _measure_source_distances(sources, self.points)
        if not is_outlying.any():
            return
        first, second = _get_axis_names(self.geographic)
        is_swapped = not _measure_source_distances(
            sources, Points.from_coordinates(self.coordinates[is_outlying, ::-1], self.geographic)
        )[1].any()
        remedy = f"Check that {first} and {second} are not swapped." if is_swapped else "Check the coordinates."
        is_too_far = is_outlying & (chords > np.linalg.norm(np.ptp(sources.vectors, axis=0)))
        distance_text = f"{sources.to_distance(chords[is_outlying]).max():,.5g}{' km' if self.geographic else ''}"
        description = (
            f"{format_list(self.names[is_too_far if is_too_far.any() else is_outlying], 10)}, up to "
            f"{distance_text} from the nearest location"
        )
        if is_too_far.any():
            raise DataError(
                f"Cannot krige to {description}: that exceeds the extent of the model's locations.\n{remedy}"
            )
        logging.getLogger("fieldcast").warning("Kriging extrapolates to %s. %s", description, remedy)


def krige_to_locations(
    schema: Schema, record: Record, forecast: np.ndarray, locations: LocationSource | TargetLocations
) -> tuple[Schema, np.ndarray, np.ndarray]:
    """Krige `forecast`, (..., channel, location), with one variogram per channel fitted on `record`.

    Return the schema of the result, the values over (..., channel, target location), and the kriging variance over
    (channel, target location). That variance adds to the error of nearby forecasts, and includes the unknown mean.
    """
    locations = TargetLocations.from_source(locations, schema.geometry)
    limit = SampleLimit(limits.SAMPLE_VALUES, min_count=8, max_count=_MAX_VARIOGRAM_STEPS)
    past = record.read(subsample(record.time_indices, prod(record.frame_shape), limit))
    parts = [
        _krige_channel(schema.geometry, past[:, channel], forecast[..., channel, :], locations, name)
        for channel, name in enumerate(record.roles.targets)
    ]
    values, variances = (np.stack(array, axis=-2).astype(forecast.dtype) for array in zip(*parts, strict=True))
    grid = locations.to_grid(schema.grid)
    static = np.empty((0, grid.size), np.float32)
    return replace(schema, grid=grid, geometry=grid.build_geometry(), static=static), values, variances


def krige_fields(geometry: Geometry, values: np.ndarray, locations: LocationSource | TargetLocations) -> np.ndarray:
    """Krige (field, location) `values`, with NaN for missing, to (field, target location), one variogram per field."""
    locations = TargetLocations.from_source(locations, geometry)
    fields = [_krige_channel(geometry, field[None], field, locations, "this field")[0] for field in values]
    return np.reshape(fields, (len(values), len(locations.names)))


def _krige_channel(
    geometry: Geometry, past: np.ndarray, values: np.ndarray, locations: TargetLocations, name: str
) -> tuple[np.ndarray, np.ndarray]:
    usable = geometry.mask & geometry.has_coordinates & np.isfinite(values).reshape(-1, geometry.size).all(axis=0)
    if usable.sum() < MIN_SOURCES:
        raise DataError(
            f"Kriging needs {MIN_SOURCES} locations with coordinates and values, and {name} has {usable.sum()}.\n"
            "Remove that target, or add stations."
        )
    sources = Points.from_geometry(geometry, usable)
    kriging = Kriging.from_points(sources, locations.points, fit_variogram(sources, past[:, usable], name))
    return kriging(values[..., usable]), kriging.variance


def _measure_source_distances(sources: Points, locations: Points) -> tuple[np.ndarray, np.ndarray]:
    """Return each location's chord to its nearest source, and whether that is long relative to the source spacing."""
    nearest, chords = (array[:, 0] for array in sources.find_nearest(locations, 1))
    return chords, chords > 2 * sources.find_neighbors(min(8, len(sources) - 1), nearest)[1][:, -1]


def _get_axis_names(geographic: bool) -> tuple[str, str]:
    return ("lat", "lon") if geographic else ("y", "x")


def _load_table(locations: LocationSource, axes: tuple[str, str]) -> RawTable:
    if isinstance(locations, str | os.PathLike):
        tables = load_tables(expand_user_path(locations), TableOptions())
        return next((table for table in tables if table.find_coordinate_columns()), tables[0])
    frame = locations if isinstance(locations, pd.DataFrame) else _to_dataframe(locations, axes)
    if frame.empty:
        raise OptionError("`at` has no locations.\nGive at least one, or remove `at`.")
    return replace(load_tables(frame, TableOptions())[0], label="`at`")


def _to_dataframe(locations: object, axes: tuple[str, str]) -> pd.DataFrame:
    try:
        if not isinstance(locations, Mapping):
            pairs = np.array(locations, float, ndmin=2)
            return pd.DataFrame(pairs, columns=list(axes)) if pairs.size else pd.DataFrame()
        if any(pair <= {str(key).lower() for key in locations} for pair in _COORDINATE_COLUMNS):
            return pd.DataFrame({key: np.atleast_1d(column) for key, column in locations.items()})
        return _to_dataframe(list(locations.values()), axes).assign(station=list(locations))
    except (TypeError, ValueError):
        raise OptionError(
            f"`at` is not a table of locations, nor pairs of ({format_list(axes)}).\n"
            "Give a DataFrame, a path, a list of pairs, or a mapping from names to pairs."
        ) from None


def _parse_coordinates(table: RawTable, axes: tuple[str, str]) -> np.ndarray:
    columns = table.find_coordinate_columns()
    if tuple(columns) != axes:
        raise OptionError(
            f"{table.label} has the columns {format_list(table.columns, 8)}, but the model's locations are in "
            f"{axes[0]} and {axes[1]}.\nGive the locations in those coordinates."
        )
    numbers = NumberParser(table, None, ())
    values = [parse_coordinate(numbers, axis, column) for axis, column in columns.items()]
    for column, array in zip(columns.values(), values, strict=True):
        table.reject_rows(column, ~np.isfinite(array), "a coordinate", "Fill it in, or remove the row.")
    return np.stack(values, axis=1, dtype=float)


def _infer_names(table: RawTable) -> np.ndarray:
    """Return names from the first station or text column with unique values, or generate numbered names."""
    text_columns = [
        name for name in table.columns if table.is_text(name) and name not in table.find_coordinate_columns().values()
    ]
    for column in (columns := table.find_station_columns() or text_columns):
        codes, labels = table.encode_labels(column)
        if len(labels) == len(table):
            return np.array(labels)[codes]
    if table.find_station_columns():
        repeated = pd.Index(table.encode_labels(columns[0])[0]).duplicated()
        table.reject_rows(columns[0], repeated, "a new name", "Give each location a unique name.")
    return np.array([f"place{number + 1}" for number in range(len(table))])


def krige_forecast(
    schema: Schema, record: Record, prediction: RawPrediction, request: PredictionRequest, at: LocationSource
) -> tuple[Schema, RawPrediction]:
    """Krige `prediction` to `at`. The error is that of nearby forecasts plus the independent kriging error."""
    values, level_count = prediction.forecast, len(request.levels)
    deviations = [array + 0 * values for array in (prediction.offsets, prediction.draws) if array is not None]
    schema, stacked, variance = krige_to_locations(schema, record, np.concatenate([values[None], *deviations]), at)
    offsets, draws = stacked[1 : 1 + level_count], stacked[1 + level_count :]
    z_scores = ndtri(request.levels).reshape(-1, 1, 1, 1, 1)
    offsets = offsets + np.sign(z_scores) * (np.sqrt(offsets**2 + z_scores**2 * variance) - np.abs(offsets))
    noise_shape = len(draws), 1, 1, len(variance)
    local_noise = _sample_local_noise(record.geometry, schema.geometry, noise_shape, request.seed) * np.sqrt(variance)
    return schema, RawPrediction(stacked[0].astype(values.dtype), np.sort(offsets, axis=0), draws + local_noise)


def _sample_local_noise(sources: Geometry, locations: Geometry, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Sample standard normal fields, (*shape, location), correlated over the median distance to a source.

    They are sums of random Fourier features, so the cost is linear in the number of locations.
    """
    points, rng = Points.from_geometry(locations, locations.has_coordinates), np.random.default_rng(seed)
    length_scale = np.median(
        Points.from_geometry(sources, sources.mask & sources.has_coordinates).find_nearest(points, 1)[1]
    )
    phases = (
        rng.normal(size=(_FOURIER_FEATURE_COUNT, points.vectors.shape[1])) @ points.vectors.T / max(length_scale, 1e-9)
    )
    return (
        rng.normal(size=(*shape, 2 * _FOURIER_FEATURE_COUNT))
        @ np.vstack([np.sin(phases), np.cos(phases)])
        / np.sqrt(_FOURIER_FEATURE_COUNT)
    )


def krige_coefficients(table: pd.DataFrame | None, schema: Schema, at: LocationSource) -> pd.DataFrame:
    """Krige the per-location estimates in `table` to the locations `at`."""
    if table is None or (table["location"] < 0).all():
        raise OptionError("This model has no coefficients that differ by location.\nFit gstar with at least one lag.")
    locations = TargetLocations.from_source(at, schema.geometry)
    fields = table.assign(estimate=table["estimate"].where(table["std_error"].notna()))
    wide = fields.pivot(index=_TERM_COLUMNS, columns="location", values="estimate").reindex(
        columns=range(schema.geometry.size)
    )
    estimates = pd.DataFrame(krige_fields(schema.geometry, wide.to_numpy(), locations), wide.index, locations.names)
    return estimates.melt(var_name="location", value_name="estimate", ignore_index=False).reset_index()
