"""Naive reference forecasters: persistence, seasonal naive and climatology."""

from dataclasses import dataclass, field

import numpy as np
from pydantic import Field

from fieldcast.core.config import Settings
from fieldcast.core.context import FitContext
from fieldcast.core.errors import DataError
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.data.harmonics import HarmonicRegression, describe_harmonics, fit_harmonics, predict_climatology
from fieldcast.data.statistics import Statistics


@dataclass(eq=False)
class _NaiveForecaster(Forecaster):
    """Repeats the last `period` steps.

    A missing value is taken from the latest of `lookback_periods` periods that has it, or else is the location's mean.
    """

    horizon: int = 0
    period: int = 1
    lookback_periods: int = 1
    means: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (target, location)

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        self.horizon = task.horizon
        statistics = Statistics.from_record(task.select_training_steps(record), context.executor)
        self.means = statistics.location_means[: record.n_targets].astype(np.float32)

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        time_indices = origins[:, None] + np.arange(min(self.horizon, self.period))
        latest = record.read(time_indices - self.period)[:, :, : record.n_targets]
        for periods_back in range(2, self.lookback_periods + 1):
            if not (np.isnan(latest) & record.geometry.mask).any():
                break
            earlier = record.read(time_indices - periods_back * self.period)[:, :, : record.n_targets]
            latest = np.where(np.isnan(latest), earlier, latest)
        return np.where(np.isnan(latest), self.means, latest)[:, np.arange(self.horizon) % self.period]

    @property
    def context_length(self) -> int:
        return self.period * self.lookback_periods

    @property
    def min_history(self) -> int:
        return self.period


@dataclass(eq=False)
class Persistence(_NaiveForecaster):
    """Repeats the last observed value."""

    stage_label = "persistence"

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        self.lookback_periods = task.history
        super().fit(record, task, context)

    def describe(self) -> str:
        return "repeats the last observed value"


class SeasonalNaiveSettings(Settings):
    season: int | None = Field(None, ge=1, description="Steps in a season. By default a day, else a week, else a year.")


@dataclass(eq=False)
class SeasonalNaive(_NaiveForecaster):
    """Repeats the last observed season."""

    stage_label = "seasonalnaive"

    lookback_periods: int = 3
    settings: SeasonalNaiveSettings = field(default_factory=SeasonalNaiveSettings)

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        periods = record.time_axis.get_seasonal_periods()
        if not (self.settings.season or periods):
            raise DataError(
                f"Steps of {record.time_axis.step_label} have no daily, weekly or yearly season.\n"
                "Set its length with `season`."
            )
        self.period = self.settings.season or periods[0]
        if len(record.time_indices) < self.period:
            raise DataError(
                f"The data has {len(record.time_indices)} time steps, but a season has {self.period}.\n"
                "Set a shorter `season`, or add more data."
            )
        super().fit(record, task, context)

    def describe(self) -> str:
        return f"repeats the values of {self.period} steps earlier"


@dataclass(eq=False)
class ClimatologyForecaster(Forecaster):
    """Forecasts each location's trend and seasonal cycles, which depend only on the date."""

    stage_label = "climatology"

    horizon: int = 0
    cycles: tuple[HarmonicRegression, ...] = ()

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        self.horizon = task.horizon
        self.cycles = fit_harmonics(task.select_training_steps(record), record.n_targets, context.executor)

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        return predict_climatology(self.cycles, record.time_axis, origins[:, None] + np.arange(self.horizon))

    @property
    def context_length(self) -> int:
        return 0

    @property
    def n_parameters(self) -> int:
        return sum(regression.n_parameters for regression in self.cycles)

    def describe(self) -> str:
        return f"each location's {describe_harmonics(self.cycles)}"
