"""A forecaster that returns an external forecast, optionally corrected by a regression on observations."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from fieldcast.core.context import FitContext
from fieldcast.core.errors import DataError
from fieldcast.core.external_forecast import ExternalForecast
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import LazyArray, Record, VariableRoles
from fieldcast.core.task import ForecastTask
from fieldcast.data.harmonics import HarmonicRegression, describe_harmonics, fit_harmonics, predict_climatology
from fieldcast.data.statistics import Statistics

MIN_TRAINING_ORIGINS = 20
"""A correction fitted on fewer forecasts mostly fits sampling noise."""


@dataclass(eq=False)
class ExternalForecaster(Forecaster):
    """Returns an external forecast, with NaN where it has no value.

    The external forecast comes from `external_forecast` or else from the record, and is never saved. With a `corrector`
    this is model output statistics: each location's bias, including its seasonal cycles, is removed, and the corrector
    regresses on the debiased forecast, its recent errors and the observations.
    """

    stage_label = "outside"

    corrector: Forecaster | None = None
    horizon: int = 0
    label: str = ""
    bias: tuple[HarmonicRegression, ...] = ()  # observation minus forecast
    means: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # fill values for uncovered cells
    missing_location_count: int = 0  # number of observed locations that the external forecast never covers
    external_forecast: ExternalForecast | None = field(
        default=None, repr=False, metadata={"saved": False, "pickled": True}
    )

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        self.horizon, self.label = task.horizon, self._get_external_forecast(record).label
        if self.corrector is None:
            return
        validate_external_coverage(record, task)
        training, target_count = task.select_training_steps(record), record.n_targets
        errors = self._build_error_record(training)
        statistics = Statistics.from_record(training, context.executor)
        has_errors = Statistics.from_record(errors, context.executor).counts > 0
        if not has_errors.any(axis=1).all():
            raise DataError(f"{self.label} has no value at any location that was observed.\nCheck its area and mask.")
        self.missing_location_count = int(((statistics.counts[:target_count] > 0) & ~has_errors).any(axis=0).sum())
        self.bias = fit_harmonics(errors, target_count, context.executor)
        self.means = np.nan_to_num(statistics.location_means[:target_count]).astype(np.float32)
        self.corrector.fit(self._augment_record(record), task, context)

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        if self.corrector is None:
            return self._read_values(record, origins, np.arange(self.horizon))
        forecast = self.corrector.predict(self._augment_record(record), origins)
        forecast[~self.is_covered(record, origins, self.horizon)] = np.nan
        return forecast

    def is_covered(self, record: Record, origins: np.ndarray, horizon: int) -> np.ndarray:
        """Return, for each origin, whether runs issued before it cover all `horizon` steps."""
        return self._get_external_forecast(record).has_coverage(origins, horizon)

    def _get_external_forecast(self, record: Record) -> ExternalForecast:
        if (external_forecast := self.external_forecast or record.external_forecast) is None:
            raise make_missing_forecast_error(self.label)
        return external_forecast

    def _read_values(self, record: Record, origins: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the external forecast in the record's transformed units, as (origin, step, target, location)."""
        return record.transforms.apply(
            origins[:, None] + steps, self._get_external_forecast(record).read(origins, steps)
        )

    def _build_error_record(self, record: Record) -> Record:
        """Return a record of the errors of the newest earlier run, at the steps that have one."""
        first_lead = np.zeros(1, int)
        record = record.select_steps(
            self._get_external_forecast(record).has_steps(record.time_indices, first_lead)[:, 0]
        )

        def compute_errors(rows: np.ndarray) -> np.ndarray:
            time_indices = record.time_indices[rows]
            return (record.read_targets(time_indices, 1) - self._read_values(record, time_indices, first_lead))[:, 0]

        return replace(record, values=LazyArray(compute_errors), roles=VariableRoles(record.roles.targets)).load()

    def _augment_record(self, record: Record) -> Record:
        """Return `record` with the debiased external forecast as additional known inputs."""

        def read_debiased_forecast(origins: np.ndarray, steps: np.ndarray) -> np.ndarray:
            return self._read_values(record, origins, steps) + predict_climatology(
                self.bias, record.time_axis, origins[:, None] + steps
            )

        targets = record.roles.targets
        padded = record.map(
            lambda _, values: np.concatenate([values, np.zeros_like(values[..., : len(targets), :])], -2)
        )
        roles = replace(record.roles, known=(*record.roles.known, *(f"outside {name}" for name in targets)))
        return _AugmentedRecord(
            **vars(replace(padded, roles=roles)), read_debiased_forecast=read_debiased_forecast, means=self.means
        )

    @property
    def children(self) -> tuple[Forecaster, ...]:
        return () if self.corrector is None else (self.corrector,)

    @property
    def context_length(self) -> int | None:
        return 0 if self.corrector is None else self.corrector.context_length

    @property
    def n_parameters(self) -> int:
        return sum(regression.n_parameters for regression in self.bias)

    @property
    def resolved_options(self) -> dict[str, object]:
        return {"baseline": self.label} | super().resolved_options

    @property
    def notes(self) -> tuple[str, ...]:
        if self.corrector is None:
            return ()
        notes = [f"The model corrects {self.label}, so it needs newer runs as `baseline`."]
        if self.missing_location_count:
            notes.append(
                f"The external forecast lacks {self.missing_location_count} observed locations. "
                "Their mean is used instead, so errors are larger there."
            )
        return *notes, *super().notes

    def describe(self) -> str:
        bias = f", minus each location's bias ({describe_harmonics(self.bias)})" if self.bias else ""
        return f"takes the newest run of {self.label}{bias}"


@dataclass(frozen=True, eq=False, kw_only=True)
class _AugmentedRecord(Record):
    """A record with one additional known input per target: the forecast after an origin, and its errors before it.

    These depend on the origin as well as the step, so `read` returns zeros for them and cannot leak a later run.
    """

    read_debiased_forecast: Callable[[np.ndarray, np.ndarray], np.ndarray]
    means: np.ndarray

    def read_history(self, origins: np.ndarray, steps: int) -> np.ndarray:
        past, targets = super().read_history(origins, steps), self.n_targets
        past[:, :, -targets:] = past[:, :, :targets] - self.read_debiased_forecast(origins, np.arange(-steps, 0))
        return past

    def read_known_inputs(self, origins: np.ndarray, steps: int) -> np.ndarray:
        known = super().read_known_inputs(origins, steps)
        forecast = self.read_debiased_forecast(origins, np.arange(steps))
        known[:, :, -self.n_targets :] = np.where(np.isnan(forecast), self.means, forecast)
        return known


def validate_external_coverage(record: Record, task: ForecastTask) -> None:
    """Raise `DataError` if the external forecast covers too few training origins, or no validation origin."""
    assert record.external_forecast is not None
    training_origin_count = len(task.find_training_origins(record))
    if training_origin_count >= MIN_TRAINING_ORIGINS and (
        task.validation_start is None or len(task.sample_validation_origins(record))
    ):
        return
    last_training_time = record.time_axis.format_index(task.select_training_steps(record).time_indices[-1])
    coverage_text = f"no forecast after {last_training_time} to validate on"
    if training_origin_count < MIN_TRAINING_ORIGINS:
        coverage_text = (
            f"{training_origin_count} of the forecasts up to {last_training_time}, but training "
            f"requires {MIN_TRAINING_ORIGINS}"
        )
    raise DataError(
        f"{record.external_forecast.label} covers {coverage_text}. "
        f"{record.external_forecast.describe_extent(record.time_axis)}\n"
        f"Give runs with a value for each of the horizon's {task.horizon} steps of "
        f"{record.time_axis.step_label}, shorten the horizon, or restrict the data to their time range with `period`."
    )


def make_missing_forecast_error(label: str) -> DataError:
    return DataError(
        f"This model corrects an external forecast ({label}), which is not stored in the model.\n"
        "Give the runs for these steps as `baseline`."
    )
