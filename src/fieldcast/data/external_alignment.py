"""Alignment of an external forecast with a model's targets, grid and time axis."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xarray as xr

from fieldcast.core import limits
from fieldcast.core.errors import DataError, OptionError, format_list
from fieldcast.core.external_forecast import ExternalForecast, FieldStore
from fieldcast.core.time_axis import DAY, TimeAxis, format_time
from fieldcast.data.grid import Grid
from fieldcast.data.schema import Schema
from fieldcast.data.variables import Reader, Variable
from fieldcast.io import units
from fieldcast.io.coordinates import is_member
from fieldcast.io.external_forecast import ForecastFile, describe_source, open_forecast_files
from fieldcast.io.read import Source
from fieldcast.io.selection import select_labels
from fieldcast.io.variable_types import infer_aggregation

_TIME_TOLERANCE = 1e-3
"""The maximum distance, in steps, between a time and the step that it is matched to."""

_logger = logging.getLogger("fieldcast")


def open_external_forecast(source: Source, schema: Schema) -> ExternalForecast:
    """Open `source` lazily, after validating its names, units, locations and times against `schema`."""
    label, files = describe_source(source), open_forecast_files(source)
    for file in files:
        if file.calendar.cf_name != schema.time_axis.calendar.cf_name:
            raise DataError(
                f"The times of {file.label} are in the {file.calendar.cf_name!r} calendar, and the data's in "
                f"{schema.time_axis.calendar.cf_name!r}.\nConvert them."
            )
    segments, channels = [], 0
    for variable in schema.targets:
        segments += _find_segments(label, files, variable, channels, schema)
        channels += len(variable.channels)
    times = [_get_valid_and_issue_times(segment, schema.time_axis) for segment in segments]
    _check_no_duplicates(segments, times, schema.time_axis)
    unique_times, fields = np.unique(np.concatenate(times), axis=0, return_inverse=True)
    segment_fields = np.split(fields.ravel(), np.cumsum([len(segment_times) for segment_times in times])[:-1])
    issue_steps = schema.time_axis.to_fractional_indices(unique_times[:, 1])
    issue_indices = np.ceil(issue_steps - _TIME_TOLERANCE).astype(np.int64)
    frame_shape = channels, schema.grid.size
    return ExternalForecast(
        label,
        unique_times[:, 0].astype(np.int64),
        issue_indices,
        FieldStore(partial(_load_ensemble_mean, segments, segment_fields, schema.grid, frame_shape), frame_shape),
    )


@dataclass(frozen=True, eq=False)
class _FileSegment:
    """The forecasts of one target in one file."""

    file: ForecastFile
    field: xr.DataArray
    variable: Variable
    channels: slice
    cells: np.ndarray  # flat (run, lead) indices whose valid times are on the model's time axis

    @property
    def member_sizes(self) -> dict[str, int]:
        """The size of each ensemble dimension that the target itself does not have."""
        sizes = {str(dim): size for dim, size in self.field.sizes.items()}
        return {dim: size for dim, size in sizes.items() if is_member(dim) and dim not in self.variable.layers.dims}

    @property
    def member_labels(self) -> str:
        return str([coord.values.tolist() for name, coord in self.field.coords.items() if is_member(name)])

    def needs_interpolation(self, grid: Grid) -> bool:
        try:
            (self._layers + grid).align(self.field)
        except DataError:
            return True
        return False

    @property
    def _layers(self) -> Grid:
        return self.variable.layers + Grid(self.member_sizes, {}, {})

    def build_reader(self, grid: Grid) -> Reader:
        with _prefix_errors(self.file.label):
            variable = replace(self.variable, layers=self._layers, is_interpolated=self.needs_interpolation(grid))
            return variable.build_reader(self.field, grid, True)

    def read(self, cells: np.ndarray, grid: Grid) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each batch's slice of `cells`, and its values: (cell, channel, member, location)."""
        read = self.build_reader(grid)
        size = max(1, limits.CHUNK_VALUES * self.file.valid_instants.size // self.field.size)
        for start in range(0, len(cells), size):
            rows, columns = np.unravel_index(cells[start : start + size], self.file.valid_instants.shape)
            values = read({"sample": xr.Variable("time", rows), "time": xr.Variable("time", columns)})
            yield slice(start, start + size), values.reshape(len(rows), len(self.variable.channels), -1, grid.size)


def _load_ensemble_mean(
    segments: list[_FileSegment],
    segment_fields: list[np.ndarray],
    grid: Grid,
    frame_shape: tuple[int, int],
    fields: np.ndarray,
) -> np.ndarray:
    """Load the ensemble mean of `fields`. The members may be in one file or in several."""
    total, count = np.zeros((2, len(fields), *frame_shape), np.float32)
    for segment, field_indices in zip(segments, segment_fields, strict=True):
        if (is_requested := np.isin(field_indices, fields)).any():
            rows = np.searchsorted(fields, field_indices[is_requested])
            for batch, values in segment.read(segment.cells[is_requested], grid):
                total[rows[batch], segment.channels] += np.nansum(values, axis=2)
                count[rows[batch], segment.channels] += (~np.isnan(values)).sum(axis=2)
    return total / np.where(count > 0, count, np.nan)


def _find_segments(
    label: str, files: list[ForecastFile], variable: Variable, first_channel: int, schema: Schema
) -> list[_FileSegment]:
    """Return the segments of `files` that forecast `variable` at the model's time steps."""
    name = _match_variable_name(label, files, variable, is_only_target=len(schema.targets) == 1)
    channels = slice(first_channel, first_channel + len(variable.channels))
    segments = [
        _FileSegment(
            file,
            _select_field(file, name, variable, schema.grid),
            variable,
            channels,
            _find_aligned_cells(file, schema.time_axis),
        )
        for file in files
        if name in file.dataset.data_vars
    ]
    usable = [segment for segment in segments if len(segment.cells)]
    if not usable:
        example = format_time(segments[0].file.calendar.to_times(segments[0].file.valid_instants.ravel()[:1])[0])
        raise DataError(
            f"No time that {label} forecasts, such as {example}, is one of the data's steps, which come every "
            f"{schema.time_axis.step_label} from {schema.time_axis.format_index(0)}.\n"
            "Shift or resample the forecast or the data."
        )
    for segment in usable:
        _check_lead_spacing(segment, schema.time_axis)
    usable[0].build_reader(schema.grid)
    if usable[0].needs_interpolation(schema.grid):
        _logger.warning("%s in %s is interpolated to the locations of the data.", name, label)
    if usable[0].field.attrs.get("GRIB_stepType") == "accum":
        _logger.warning(
            "%s in %s is taken as the amount in each step. If it is a running total, difference it.", name, label
        )
    return usable


def _match_variable_name(label: str, files: list[ForecastFile], variable: Variable, is_only_target: bool) -> str:
    """Return the name in `files` that forecasts `variable`: its own name, or else the only possible match."""
    available = {str(name): field.attrs for file in files for name, field in file.dataset.data_vars.items()}
    if variable.name in available:
        return variable.name
    standard_name = variable.attrs.get("standard_name")
    matches = [
        name for name, attrs in available.items() if standard_name and attrs.get("standard_name") == standard_name
    ]
    if len(candidates := matches or (list(available) if is_only_target else [])) != 1:
        raise DataError(
            f"{label} has no variable {variable.name}; it has {format_list(available)}.\n"
            f"Rename the one that forecasts {variable.name}."
        )
    _logger.warning("%s in %s is taken as the forecast of %s.", candidates[0], label, variable.name)
    return candidates[0]


def _select_field(file: ForecastFile, name: str, variable: Variable, grid: Grid) -> xr.DataArray:
    """Select variable `name` from `file`, at the level or station that was selected in the data."""
    field = file.dataset[name]
    if units.has_unit_conflict(field.attrs.get("units"), variable.units):
        raise DataError(
            f"{name} in {file.label} is in {field.attrs['units']}, but the data is in {variable.units}.\n"
            "Convert the values and their `units` attribute."
        )
    if field.sizes.get("model", 1) > 1 and "model" not in variable.layers.dims:
        raise DataError(
            f"{file.label} holds the forecasts of several models: {format_list(map(str, field['model'].values))}.\n"
            "Pick one with xarray's `.sel(model=...)`."
        )
    selection = {dim: coord.values for dim, coord in grid.coords.items() if not coord.dims and dim in field.dims}
    selection = {dim: value for dim, value in selection.items() if not is_member(dim)}
    with _prefix_errors(file.label):
        return select_labels([(file.label, field.to_dataset())], selection)[0][1][name]


def _find_aligned_cells(file: ForecastFile, time_axis: TimeAxis) -> np.ndarray:
    """Return the flat (run, lead) indices whose valid times are steps of `time_axis`."""
    steps = time_axis.to_fractional_indices(file.valid_instants.ravel())
    return np.flatnonzero(np.abs(steps - np.round(steps)) <= _TIME_TOLERANCE)


def _check_lead_spacing(segment: _FileSegment, time_axis: TimeAxis) -> None:
    """Raise `DataError` if the leads are finer than the data's step and the target is a mean or total.

    Finer leads are subsampled, which is valid only for instantaneous values.
    """
    file = segment.file
    first_run_times = np.unique(file.valid_instants[file.init_instants == file.init_instants.flat[0]])
    lead_spacings = np.diff(time_axis.to_fractional_indices(first_run_times))
    is_finer = (lead_spacings < 0.6).any()  # the last step of a year can be shorter
    is_daily_or_longer = time_axis.calendar.name != "number" and (time_axis.is_monthly or time_axis.step >= DAY)
    if is_finer and (is_daily_or_longer or infer_aggregation(segment.variable.name, segment.variable.attrs) == "sum"):
        raise DataError(
            f"The leads of {file.label} are closer than the data's steps of {time_axis.step_label}, "
            f"and a single lead cannot represent a full step of {segment.variable.name}.\n"
            "Average or sum each run to the data's steps."
        )


def _get_valid_and_issue_times(segment: _FileSegment, time_axis: TimeAxis) -> np.ndarray:
    """Return the valid time index and the issue instant of each cell: (cell, 2)."""
    valid_instants = segment.file.valid_instants.ravel()[segment.cells]
    time_indices = np.round(time_axis.to_fractional_indices(valid_instants)).astype(np.int64)
    return np.stack([time_indices, segment.file.init_instants.ravel()[segment.cells]], axis=1)


def _check_no_duplicates(segments: list[_FileSegment], times: list[np.ndarray], time_axis: TimeAxis) -> None:
    """Raise `DataError` if a run forecasts a step twice. Duplicates would be averaged as ensemble members."""
    groups: dict[tuple[str, str], list[np.ndarray]] = {}
    for segment, segment_times in zip(segments, times, strict=True):
        groups.setdefault((segment.variable.name, segment.member_labels), []).append(segment_times)
    for (name, _), group in groups.items():
        unique_times, counts = np.unique(np.concatenate(group), axis=0, return_counts=True)
        for duplicate in unique_times[counts > 1][:1]:
            labels = (
                other.file.label
                for other, other_times in zip(segments, times, strict=True)
                if (other_times == duplicate).all(1).any()
            )
            raise DataError(
                f"The run of {format_time(time_axis.calendar.to_times(duplicate[1:])[0])} "
                f"forecasts {name} for {time_axis.format_index(int(duplicate[0]))} more than once, "
                f"in {format_list(dict.fromkeys(labels), 3)}.\nRemove the duplicates."
            )


@contextmanager
def _prefix_errors(label: str) -> Iterator[None]:
    """Re-raise data and option errors as `DataError`, prefixed with `label`."""
    try:
        yield
    except (DataError, OptionError) as error:
        raise DataError(f"In {label}: {error}") from error
