"""Temporal splitting of a record into folds. This module alone decides which forecasts are scored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Annotated

import numpy as np
from pydantic import Field

from fieldcast.core import limits
from fieldcast.core.context import Executor
from fieldcast.core.errors import DataError, format_list
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, sample_stratified
from fieldcast.core.task import ForecastTask
from fieldcast.core.time_axis import get_clip_index, remove_clip_offset
from fieldcast.data.statistics import Statistics
from fieldcast.evaluation.leakage import TrainingCoverage

HoldoutFraction = Annotated[float, Field(ge=0, le=0.5)]
"""The last fraction of a record's steps or clips, which is excluded from fitting."""

_ROLLING_START_FRACTIONS = (0.55, 0.7, 0.85)
_SINGLE_START_FRACTION = 0.7


@dataclass(frozen=True, eq=False)
class Fold:
    """The steps to fit a model on, and the later origins to score it from."""

    record: Record  # all steps, since a test forecast reads the training steps as history
    training: Record  # the steps of `record` before `start`
    start: int  # the earliest time index that can be a test origin
    test_origins: np.ndarray
    history: int  # the steps of history that the test origins allow for

    @property
    def score_mask(self) -> np.ndarray:
        """Whether each (target channel, location) has a training observation. Other cells are not scored."""
        return Statistics.from_record(self.training).counts[: self.record.n_targets] > 0


@dataclass(frozen=True)
class TemporalSplitter:
    """Splits a record, or a prefix of it, for windows of `history` and `horizon` steps.

    The scores that users see come from a holdout: `split`, optionally followed by `subdivide`. Model selection and
    calibration inside a fit use `split_rolling`. Clips are never split.
    """

    history: int
    horizon: int
    step_count: int  # of the whole record, for error messages
    has_clips: bool = False  # whether the data is a collection of clips, which may share frames

    def split(self, record: Record, fraction: float) -> Fold:
        """Return the fold that holds out the last `fraction` of `record`.

        Raises DataError if too few steps remain for training, or if no forecast can be scored.
        """
        training = self._select_training_steps(record, self.find_split_point(record, fraction))
        start = int(training.time_indices[-1]) + 1
        return Fold(record, training, start, self._find_holdout_origins(record, training), self.history)

    def require_history(self, holdout: Fold, history: int) -> Fold:
        """Return `holdout`, a result of `split`, with the test origins that suit a model with a longer `history`."""
        if history <= holdout.history:
            return holdout
        origins = replace(self, history=history)._find_holdout_origins(holdout.record, holdout.training)
        return replace(holdout, test_origins=origins, history=history)

    def transfer[FoldType: Fold](self, fold: FoldType, record: Record) -> FoldType:
        """Return `fold` for another `record`, which has the same steps and targets but may have other inputs."""
        return replace(fold, record=record, training=self._select_training_steps(record, fold.start))

    def compute_max_history(self, training: Record) -> int:
        """Return the longest history with which a model can be fitted on `training`."""
        return min(len(training.time_indices), training.span) - self.horizon

    def find_common_history(self, training: Record, histories: Iterable[int | None]) -> int:
        """Return the history that test origins need for models with `histories` to be scored on the same ones.

        None is the default history. A history that is too long for `training` is ignored, since that model fails.
        """
        max_history = self.compute_max_history(training)
        return max([self.history, *(history for history in histories if history and history <= max_history)])

    def subdivide(self, holdout: Fold, fraction: float, fold_count: int) -> list[Fold]:
        """Divide `holdout`, the last `fraction` of its record, into `fold_count` consecutive folds.

        Each fold trains on all earlier steps. A fold without test origins is omitted.
        """
        record = holdout.record
        split_points = [
            self.find_split_point(record, fraction * (fold_count - index) / fold_count)
            for index in range(1, fold_count)
        ]
        starts = [holdout.start, *(_find_previous_step(record, point) + 1 for point in split_points)]
        if len(set(starts)) < fold_count:
            raise DataError(
                f"folds={fold_count} is too many for {len(holdout.test_origins)} forecasts: some folds would begin at "
                "the same step.\nUse fewer folds, or raise the holdout."
            )
        folds = []
        for start, origins in _partition_origins(holdout.test_origins, starts):
            if start == holdout.start:
                folds.append(replace(holdout, test_origins=origins))
                continue
            training = self._select_training_steps(record, start)
            unseen_origins = self._exclude_training_frames(record, training, origins)
            folds.append(replace(holdout, training=training, start=start, test_origins=unseen_origins))
        return [fold for fold in folds if len(fold.test_origins)]

    def find_rolling_starts(self, record: Record, is_expensive: bool = False, end: int | None = None) -> list[int]:
        """Return the first time index of each rolling fold that has more than a horizon before time index `end`."""
        fractions = np.array(_ROLLING_START_FRACTIONS)
        if is_expensive or len(record.time_indices) * prod(record.frame_shape) > limits.LARGE_RECORD_VALUES:
            fractions = np.array([_SINGLE_START_FRACTION])
        starts = record.time_indices[(fractions * len(record.time_indices)).astype(int)]
        if record.n_clips > 1:
            starts, _ = record.get_clip_bounds(starts)
        limit = inf if end is None else end - self.horizon
        return [int(start) for start in np.unique(starts) if record.time_indices[0] < start < limit]

    def split_rolling(self, record: Record, starts: Sequence[int], end: int | None = None) -> list[Fold]:
        """Return the folds that begin at `starts`, oldest first, with test origins before time index `end`.

        The origins are a sample whose forecasts fit in memory. A fold without any is omitted.
        """
        origins = record.find_origins(self.history, self.horizon)
        origins = origins[(origins >= min(starts, default=inf)) & (origins < (inf if end is None else end))]
        origins = sample_stratified(origins, compute_max_origins(record, self.horizon))
        return [
            Fold(record, record.select_before(start), start, fold_origins, self.history)
            for start, fold_origins in _partition_origins(origins, starts)
        ]

    def can_fit(self, training: Record) -> bool:
        """Return whether `training` has a window, and an observation of every variable."""
        if not len(training.find_origins(self.history, self.horizon)):
            return False
        return bool(Statistics.from_record(training).counts.any(axis=1).all())

    def find_split_point(self, record: Record, fraction: float, preferred_steps: int = 0) -> int:
        """Return the first time index of the last `fraction` of the steps or clips. At least one horizon follows it.

        The split moves earlier to reserve `preferred_steps`, up to a third of the record and while enough windows
        precede it.
        """
        step_count = len(record.time_indices)
        if record.n_clips > 1:
            clip_starts = record.time_indices[np.unique(get_clip_index(record.time_indices), return_index=True)[1]]
            return int(clip_starts[-max(1, round(fraction * len(clip_starts)))])
        available_steps = min(step_count // 3, step_count - 2 * (self.history + self.horizon))
        reserved_steps = max(round(fraction * step_count), self.horizon, min(preferred_steps, available_steps))
        if reserved_steps >= step_count:
            raise self._make_too_short_error(record, reserved_steps)
        return int(record.time_indices[-reserved_steps])

    def check_length(self, record: Record, task: ForecastTask) -> None:
        """Raise DataError unless `record` has training and validation windows for `task`."""
        training = task.select_training_steps(record)
        if record.n_clips > 1 and record.span < self.history + self.horizon:
            raise DataError(
                f"The clips have {record.span} steps, but history={self.history} and horizon={self.horizon} need "
                f"{self.history + self.horizon}.\nShorten history or horizon."
            )
        if len(training.time_indices) < self.history + self.horizon:
            raise self._make_too_short_error(record, len(record.time_indices) - len(training.time_indices))
        has_validation = task.validation_start is not None
        if not len(task.find_training_origins(record)) or (
            has_validation and not len(task.sample_validation_origins(record))
        ):
            raise DataError(
                f"The time axis has so many gaps that no window of history={self.history} and horizon={self.horizon} "
                "is even half full, in the training steps or in the validation steps.\n"
                "Shorten history or horizon, or `resample` the data to a longer step."
            )
        if has_validation and record.frame_shape[0] > 1:
            drop_missing_steps(training)

    def _select_training_steps(self, record: Record, split_point: int) -> Record:
        """Return the steps before `split_point`, with a location mask that is computed from those steps only."""
        training = drop_missing_steps(record.select_before(split_point))
        self.check_length(replace(training, external_forecast=None), ForecastTask(self.history, self.horizon))
        return training

    def _find_holdout_origins(self, record: Record, training: Record) -> np.ndarray:
        """Return the origins of `record` that follow its prefix `training`. Raise DataError if there are none."""
        last_training_index = int(training.time_indices[-1])
        origins = record.find_origins(self.history, self.horizon)
        origins = self._exclude_training_frames(record, training, origins[origins > last_training_index])
        if not len(origins):
            raise _make_no_origins_error(
                record, int(remove_clip_offset(training.time_indices).max()), self.history, self.horizon
            )
        return origins

    def _exclude_training_frames(self, record: Record, training: Record, origins: np.ndarray) -> np.ndarray:
        """Return the `origins` whose forecasts cover no frame that a training clip also contains."""
        if not self.has_clips or not len(origins):
            return origins
        return TrainingCoverage.from_record(training, clips=True).filter_unseen_origins(record, origins, self.horizon)

    def _make_too_short_error(self, record: Record, reserved_steps: int) -> DataError:
        """Return the error for too few steps. `reserved_steps` adds to those that `record` already excludes."""
        required_steps = self.history + self.horizon
        reserved_steps += self.step_count - len(record.time_indices)
        reserved_text = (
            f", besides the {reserved_steps} kept for validation or scoring"
            if self.step_count >= required_steps
            else ""
        )
        return DataError(
            f"{format_list(record.roles.targets)} has {self.step_count} time steps, but history={self.history} and "
            f"horizon={self.horizon} need at least {required_steps}{reserved_text}.\n"
            f"Shorten history or horizon, {'set validation or holdout to 0, ' if reserved_text else ''}or add "
            f"more data."
        )


def find_test_origins(record: Record, coverage: TrainingCoverage, history: int, horizon: int) -> np.ndarray:
    """Return the origins from which to score a model that was fitted elsewhere, on the steps in `coverage`.

    Raises DataError if there are none.
    """
    origins = record.find_origins(history, horizon) if len(record.time_indices) else record.time_indices
    if len(origins):
        origins = coverage.filter_unseen_origins(record, origins, horizon)
    if not len(origins):
        raise _make_no_origins_error(record, coverage.last, history, horizon)
    return origins


def compute_max_origins(record: Record, horizon: int) -> int:
    """Return the maximum number of forecasts to hold in memory. It is halved for an out-of-core record."""
    max_values = limits.SAMPLE_VALUES // (2 if record.is_out_of_core else 1)
    limit = SampleLimit(max_values, min_count=24, max_count=1500)
    return limit.compute_count(horizon * record.n_targets * record.geometry.size)


def _partition_origins(origins: np.ndarray, starts: Sequence[int]) -> list[tuple[int, np.ndarray]]:
    """Return each of the ascending `starts` that has origins, with the origins from it up to the next start."""
    parts = np.split(origins, np.searchsorted(origins, starts))[1:]
    return [(start, part) for start, part in zip(starts, parts, strict=True) if len(part)]


def _find_previous_step(record: Record, time_index: int) -> int:
    """Return the last time index of `record` before `time_index`."""
    return int(record.time_indices[np.searchsorted(record.time_indices, time_index) - 1])


def _make_no_origins_error(record: Record, last_training_index: int, history: int, horizon: int) -> DataError:
    return DataError(
        f"There is nothing to score. The model was fitted up to {record.time_axis.format_index(last_training_index)}, "
        f"and a forecast requires {horizon} observed steps outside its training data, with {history} steps of "
        "history.\nGive newer data, or fit on a shorter period."
    )


def drop_missing_steps(record: Record, executor: Executor | None = None) -> Record:
    """Return `record` with its location mask set, and without the steps at which every target is missing."""
    statistics = Statistics.from_record(record, executor)
    for name, counts in zip(record.roles.variables, statistics.counts, strict=True):
        if not counts.any():
            raise DataError(
                f"Every value of {name} from {record.time_axis.format_index(record.time_indices[0])} to "
                f"{record.time_axis.format_index(record.time_indices[-1])} is missing.\n"
                f"Check the variable, area and period."
            )
    geometry = replace(record.geometry, mask=np.any(statistics.counts[: record.n_targets], axis=0))
    return replace(record, geometry=geometry).select_steps(
        np.any(statistics.is_observed[:, : record.n_targets], axis=1)
    )
