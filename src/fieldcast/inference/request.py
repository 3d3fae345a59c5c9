"""The options of a forecast, its origin, and checks that the data has the inputs it requires."""

import logging
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from fieldcast.core.config import Settings, StepCount
from fieldcast.core.errors import DataError, OptionError, format_list
from fieldcast.core.prediction import PredictionRequest
from fieldcast.core.record import Record
from fieldcast.data.schema import Schema

_MAX_VALUES = 2**31

QuantileLevels = Annotated[
    tuple[Annotated[float, Field(gt=0, lt=1)], ...],
    BeforeValidator(lambda levels: () if levels is None else np.ravel(np.array(levels, object)).tolist()),
    AfterValidator(lambda levels: tuple(sorted(set(levels)))),
]


class PredictOptions(Settings):
    """The validated options of `Model.predict`."""

    horizon: StepCount
    quantiles: QuantileLevels = ()
    members: Annotated[int, Field(ge=1, le=10_000)] | None = None
    seed: int = Field(0, ge=0, lt=2**63)

    @property
    def prediction_request(self) -> PredictionRequest:
        return PredictionRequest(self.quantiles, self.members or 0, self.horizon, self.seed)

    def check_feasible(self, schema: Schema, record: Record) -> None:
        """Raise OptionError if the output would be too large, or if no target can have quantiles."""
        field_count = 1 + len(self.quantiles) + (self.members or 0)
        if record.n_clips * self.horizon * field_count * record.frame_shape[0] * record.frame_shape[1] > _MAX_VALUES:
            detail = f" with {field_count - 1} quantiles and members" if field_count > 1 else ""
            raise OptionError(
                f"horizon={self.horizon}{detail} on this data is over the limit of 2**31 values.\n"
                "Reduce `horizon`, `quantiles` or `members`."
            )
        if self.quantiles and all(target.is_circular for target in schema.targets):
            raise OptionError(
                f"{format_list(schema.roles.targets)} is a direction, which has no quantiles.\nRemove `quantiles`."
            )


def find_next_origin(record: Record, min_history: int, history: int, horizon: int) -> int:
    """Return the origin after the last step of one clip, and check that its inputs are available.

    With covariates or known inputs, which may extend past the targets, it follows the last observed target.
    """
    origin, last_observed = int(record.time_indices[-1]) + 1, _find_last_observed(record)
    if record.roles.variables != record.roles.targets:
        origin = last_observed + 1
    steps = origin - record.time_indices[0]
    if steps < min_history:
        raise DataError(
            f"The data has {steps} time steps, but the model forecasts from the last {min_history}.\n"
            f"Give at least that many."
        )
    if min_history:
        _check_history(record, origin, max(min_history, history))
    _check_known_inputs(record, origin, horizon)
    check_external_coverage(record, origin, horizon)
    return origin


def check_external_coverage(record: Record, origin: int, horizon: int) -> None:
    """Raise DataError if the record's external forecast does not cover `horizon` steps from `origin`."""
    if record.external_forecast is None:
        return
    is_available = record.external_forecast.has_steps(np.array([origin]), np.arange(horizon))[0]
    if is_available.all():
        return
    raise DataError(
        f"{record.external_forecast.label} has no forecast of "
        f"{record.time_axis.format_index(origin + int(is_available.argmin()))} from a run that "
        f"began by {record.time_axis.format_index(origin - 1)}, the last observed step. "
        f"{record.external_forecast.describe_extent(record.time_axis)}\n"
        f"Give as `baseline` a run that covers the next {horizon} steps, or end the data earlier with `period`."
    )


def warn_if_stale(record: Record, origin: int, history: int) -> None:
    """Warn if recent targets, covariates or external forecasts are missing before `origin`."""
    logger = logging.getLogger("fieldcast")
    if (
        record.external_forecast is not None
        and not record.external_forecast.has_steps(np.array([origin]), np.arange(-history, 0)).any()
    ):
        logger.warning(
            "%s has none of the last %d steps, so the correction cannot use its recent errors. Add earlier runs.",
            record.external_forecast.label,
            history,
        )
    if record.roles.covariates:
        is_missing = np.isnan(record.read_history(np.array([origin]), history)[0]).all(axis=(0, 2))
        if names := [name for name in record.roles.covariates if is_missing[record.roles.variables.index(name)]]:
            logger.warning(
                "%s has no value in the last %d steps, so the forecast cannot use it.", format_list(names), history
            )
    if (last_observed := _find_last_observed(record)) < origin - 1:
        logger.warning(
            "The last value is at %s, %d steps before the data ends, so the scores understate this forecast's error.",
            record.time_axis.format_index(last_observed),
            origin - 1 - last_observed,
        )


def _find_last_observed(record: Record) -> int:
    for time_indices in (record.time_indices[-1:], *record.iter_batches(record.time_indices[-2::-1], 4)):
        is_observed = record.has_target(time_indices)
        if is_observed.any():
            return int(time_indices[is_observed.argmax()])
    raise DataError(f"Every value of {format_list(record.roles.targets)} is missing.\nGive its recent past.")


def _check_history(record: Record, origin: int, steps: int) -> None:
    is_missing = np.ones(record.n_targets, bool)
    for time_indices in (np.array([origin - 1]), np.arange(origin - steps, origin)):
        if is_missing.any():
            is_missing &= np.isnan(record.read(time_indices)[:, : record.n_targets]).all(axis=(0, 2))
    if is_missing.any():
        raise DataError(
            f"{record.roles.targets[is_missing.argmax()]} has no value in the {steps} steps up to "
            f"{record.time_axis.format_index(origin - 1)}, so there is nothing to forecast from.\n"
            "End the data at its last observed step, with `period`."
        )


def _check_known_inputs(record: Record, origin: int, horizon: int) -> None:
    """Raise DataError if a known input is missing within the horizon. Gaps in its history are allowed."""
    is_missing = np.isnan(record.read_known_inputs(np.array([origin]), horizon)[0]).all(axis=-1)
    for lead, index in np.argwhere(is_missing)[:1]:
        raise DataError(
            f"{record.roles.known[index]} is a known input, but has no value for "
            f"{record.time_axis.format_index(origin + lead)}.\n"
            f"Extend it over the {horizon} steps to forecast, with {format_list(record.roles.targets)} missing there."
        )
