"""One target of a forecast and its surrounding observations, as arrays for plotting."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.attribution.location import LocationSpec, resolve_location
from fieldcast.core.errors import DataError, OptionError, make_unknown_name_error
from fieldcast.core.geometry import Geometry
from fieldcast.core.time_axis import DAY, HOUR, SECOND, Calendar, format_time
from fieldcast.data.constraints import infer_bounds
from fieldcast.data.grid import Grid
from fieldcast.data.variables import Variable
from fieldcast.io.coordinates import get_spatial_dims
from fieldcast.io.variable_types import infer_aggregation
from fieldcast.reporting.color_scales import ScaleType
from fieldcast.reporting.line_plots import FanChartData
from fieldcast.reporting.map_extent import format_degrees
from fieldcast.reporting.style import format_label, truncate_label

_FAN_CHART_COUNT = 4
_UNIT_DURATIONS = {"day": DAY, "hour": HOUR, "minute": 60 * SECOND, "second": SECOND}


@dataclass(frozen=True, eq=False)
class _TimeOffsets:
    """The times of the past steps and of the leads, in `unit` after the initialization time."""

    past: np.ndarray
    leads: np.ndarray
    unit: str  # singular; empty if the times are plain numbers


@dataclass(frozen=True, eq=False)
class ForecastPlotData:
    """One target of a forecast, ready to plot. Arrays have shape (lead, location), with NaN for missing values."""

    label: str
    variable: Variable
    field: xr.DataArray  # for its coordinates
    grid: Grid
    times: np.ndarray  # of the leads
    forecast: np.ndarray
    quantiles: dict[float, np.ndarray]
    truth: np.ndarray
    past_times: np.ndarray
    past: np.ndarray  # (step, location), up to the forecast's start

    @classmethod
    def from_forecast(
        cls, forecast: xr.Dataset, observed: xr.Dataset | None, target: str | None, sample: int = 0
    ) -> "ForecastPlotData":
        """Extract `target`, by default the first, from `forecast` and `observed`.

        `sample` is the clip index in both.
        """
        targets = find_targets(forecast)
        label = next(iter(targets)) if target is None else target
        if label not in targets:
            raise make_unknown_name_error("target", label, targets)
        if not 0 <= sample < forecast.sizes.get("sample", 1):
            count = forecast.sizes.get("sample", 1)
            raise OptionError(f"sample={sample} is out of range.\nPass a clip index from 0 to {count - 1}.")
        variable, grid = targets[label]

        def read_values(field: xr.DataArray) -> np.ndarray:
            channels = variable.build_reader(field, grid, True)({"sample": sample})
            return variable.decode(channels)[:, variable.labels.index(label)]

        field, stack = forecast[variable.name], forecast.get(f"{variable.name}_quantile")
        levels = [] if stack is None else stack["quantile"].values.tolist()
        quantiles = {level: read_values(forecast[f"{variable.name}_quantile"].sel(quantile=level)) for level in levels}
        times, predicted = field["time"].values, read_values(field)
        plot_data = cls(
            label=label,
            variable=variable,
            field=field,
            grid=grid,
            times=times,
            forecast=predicted,
            quantiles=quantiles,
            truth=np.full_like(predicted, np.nan),
            past_times=times[:0],
            past=predicted[:0],
        )
        if observed is None:
            return plot_data
        if variable.name not in observed:
            raise make_unknown_name_error("observed variable", variable.name, observed.data_vars)
        observed_field, steps = observed[variable.name], observed["time"].values
        if Calendar.from_times(steps).cf_name != Calendar.from_times(times).cf_name:
            raise DataError(
                "The observations and the forecast use different calendars.\nPass the data that the forecast came from."
            )
        past = steps[steps <= field["init_time"].values][-count_context_steps(len(times)) :]
        observed_values = read_values(observed_field.reindex(time=np.concatenate([past, times])))
        past_values, truth = np.split(observed_values, [len(past)])
        return replace(plot_data, truth=truth, past_times=past, past=past_values)

    @cached_property
    def geometry(self) -> Geometry:
        return replace(self.grid.build_geometry(), mask=np.isfinite(self.forecast).any(axis=0))

    @property
    def axis_label(self) -> str:
        return format_label(self.label, self.variable.units)

    @cached_property
    def scale_type(self) -> ScaleType:
        """The type of color scale. An amount is bounded below by zero, and often zero."""
        if self.variable.is_circular:
            return "direction"
        values = next((array for array in (self.truth, self.past) if np.isfinite(array).any()), self.forecast)
        values, name, attrs = values[np.isfinite(values)], self.variable.name, self.variable.attrs
        if not len(values):
            return "plain"
        low, high, zero_fraction = values.min(), values.max(), float(np.mean(values == 0))
        is_zero_inflated = zero_fraction >= 0.02 or (infer_aggregation(name, attrs) == "sum" and low < 0.02 * high)
        if is_zero_inflated and infer_bounds(name, attrs, low, high, zero_fraction) == (0, np.inf):
            return "amount"
        return "plain"

    @property
    def error(self) -> np.ndarray:
        """Forecast minus observation. For a direction it is wrapped to -180..180."""
        error = self.forecast - self.truth
        return (error + 180) % 360 - 180 if self.variable.is_circular else error

    @property
    def init_time_label(self) -> str:
        return self._format_time(self.field["init_time"].values[()])

    def _format_time(self, time: Any) -> str:
        label = format_time(time)
        return label.removesuffix(" 00:00") if self._offsets.unit in ("day", "month", "year") else label

    @property
    def lead_labels(self) -> list[str]:
        """A label for each lead, such as `+6 hours`."""
        unit = self._offsets.unit
        if not unit:
            return [f"{lead:+g}" for lead in self._offsets.leads]
        return [f"{lead:+g} {unit}{'' if lead == 1 else 's'}" for lead in self._offsets.leads]

    @property
    def captions(self) -> list[str]:
        return [
            f"{lead}, valid at {self._format_time(time)}"
            for lead, time in zip(self.lead_labels, self.times, strict=True)
        ]

    @property
    def time_axis_label(self) -> str:
        quantity = f"{self._offsets.unit}s" if self._offsets.unit else "time"
        return f"{quantity} after {self.init_time_label}"

    @cached_property
    def _offsets(self) -> _TimeOffsets:
        """The time offsets, in the largest unit that divides the time step."""
        calendar, start = Calendar.from_times(self.times), self.field["init_time"].values.reshape(1)
        instants = calendar.to_instants(np.concatenate([self.past_times, start, self.times]))
        past_count, offsets, unit = len(self.past_times), instants.astype(float), ""
        if calendar.name != "number":
            steps, months = np.diff(instants[past_count:]), calendar.to_months(instants)
            if steps.min() >= 28 * DAY and not np.ptp(np.diff(months[past_count:])) and months[-1] > months[past_count]:
                is_yearly = not (np.diff(months[past_count:]) % 12).any()
                offsets, unit = (months / 12, "year") if is_yearly else (months, "month")
            else:
                unit = next((name for name, length in _UNIT_DURATIONS.items() if not (steps % length).any()), "second")
                offsets = (instants - instants[past_count]) / _UNIT_DURATIONS[unit]
        offsets = offsets - offsets[past_count]
        return _TimeOffsets(offsets[:past_count], offsets[past_count + 1 :], unit)

    def select_leads(self, leads: np.ndarray) -> "ForecastPlotData":
        """Return a copy with only the 0-based `leads`."""
        quantiles = {level: values[leads] for level, values in self.quantiles.items()}
        times, forecast, truth = self.times[leads], self.forecast[leads], self.truth[leads]
        return replace(self, times=times, forecast=forecast, quantiles=quantiles, truth=truth)

    def subsample_leads(self, max_count: int) -> "ForecastPlotData":
        """Return a copy with at most `max_count` leads, evenly spaced from the first to the last."""
        positions = np.linspace(0, len(self.times) - 1, min(max_count, len(self.times)))
        return self.select_leads(np.unique(positions.round().astype(int)))

    def select_representative_locations(self) -> np.ndarray:
        """Return a few locations that span low to high mean forecasts.

        For an amount such as precipitation, locations with a nonzero forecast are preferred.
        """
        candidates, nonzero = np.flatnonzero(self.geometry.mask), np.flatnonzero((self.forecast > 0).any(axis=0))
        candidates = nonzero if self.scale_type == "amount" and len(nonzero) > _FAN_CHART_COUNT else candidates
        ranked = candidates[np.argsort(np.nanmean(self.forecast[:, candidates], axis=0), kind="stable")]
        ranks = np.linspace(0.05, 0.98, _FAN_CHART_COUNT) * (len(ranked) - 1)
        return ranked if len(ranked) <= _FAN_CHART_COUNT else ranked[np.unique(ranks.round().astype(int))]

    def build_fan_chart(self, location: int) -> FanChartData:
        past_offsets, lead_offsets = self._offsets.past, self._offsets.leads
        observed = pd.Series(np.r_[self.past[:, location], self.truth[:, location]], np.r_[past_offsets, lead_offsets])
        quantiles = {level: values[:, location] for level, values in self.quantiles.items()}
        forecast = pd.Series(self.forecast[:, location], lead_offsets)
        return FanChartData(self.format_location(location), forecast, observed, quantiles)

    def find_location(self, at: LocationSpec) -> int:
        """Return the index of the location `at`, which must have a forecast."""
        location = resolve_location(at, self.geometry).index
        if not self.geometry.mask[location]:
            raise DataError(
                f"{self.label} has no forecast at {self.format_location(location)}.\nChoose a location that has values."
            )
        return location

    def format_location(self, location: int) -> str:
        """Return the name or coordinates of `location` as text."""
        geometry = self.geometry
        if geometry.names is not None:
            return truncate_label(geometry.names[location])
        if geometry.coordinates is None or not geometry.has_coordinates[location]:
            return f"location {location}" if geometry.size > 1 else ""
        y, x = geometry.coordinates[location]
        if geometry.is_geographic:
            return f"{format_degrees(round(y, 2), 'NS')} {format_degrees(round(x, 2), 'EW')}"
        return f"x={x:g}, y={y:g}"


def count_context_steps(horizon: int) -> int:
    """Return the number of observed steps that a fan chart shows before the forecast."""
    return max(24, 2 * horizon)


def find_targets(forecast: xr.Dataset) -> dict[str, tuple[Variable, Grid]]:
    """Return the variable and grid of each target in `forecast`, keyed by layer label, such as `t[level=850]`."""
    stacks = {f"{name}_{dim}" for name in forecast.data_vars for dim in ("quantile", "member")}
    fields = [field for name, field in forecast.data_vars.items() if name not in stacks and "time" in field.dims]
    if not fields or "init_time" not in forecast.coords or forecast["init_time"].ndim:
        raise DataError(
            "The dataset is not a single forecast over `time` from one `init_time`.\nPass the result of `predict`."
        )
    grid = Grid.from_field(fields[0], get_spatial_dims(fields[0]))
    variables = [Variable.from_field(field, grid, True) for field in fields]
    return {label: (variable, grid) for variable in variables for label in variable.labels}
