"""Sequential imputation of a record's missing values, from the earliest step to the latest."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fieldcast.core.errors import DataError, format_list
from fieldcast.core.prediction import PredictionRequest
from fieldcast.core.record import Record
from fieldcast.core.time_axis import get_clip_index
from fieldcast.data.harmonics import predict_climatology
from fieldcast.forecasters.pipeline import Pipeline

_MAX_CONTEXT_STEPS = 200
"""The context of a baseline with unbounded memory, so that the cost per step is independent of record length."""

_VALIDATION_SAMPLE_COUNT = 16
_CANDIDATE_STEP_COUNT = 32


class MaskedValidationSample(NamedTuple):
    """One step with some observations masked. Each field is (target, location), and NaN outside the mask."""

    truth: np.ndarray
    filled: np.ndarray
    interpolated: np.ndarray  # linearly in time; also NaN without an observation on both sides


class Imputer:
    """Imputes the missing targets of a record, at the cells that a generative forecaster was trained on."""

    def __init__(self, forecaster: Pipeline, record: Record, history: int, horizon: int) -> None:
        self.forecaster, self.horizon, self.min_history = forecaster, horizon, max(history, forecaster.min_history)
        values = record.read(record.time_indices)
        self.record, targets = replace(record, values=values), values[:, : record.n_targets]
        missing, is_observed = np.isnan(targets), forecaster.constraints.observed[: record.n_targets]
        if len(empty := np.flatnonzero((missing | ~is_observed).all(axis=(0, 2)))):
            raise DataError(
                f"Every value of {format_list(record.roles.targets[index] for index in empty)} is missing.\n"
                "Give a period in which some were observed."
            )
        self.rows = np.flatnonzero((missing & is_observed).any(axis=(1, 2)))
        self.original_values = targets[self.rows]  # (row, target, location)
        self.missing_mask = missing[self.rows] & is_observed
        self.segment_starts = record.time_indices[np.diff(record.time_indices, prepend=record.time_indices[0] - 2) > 1]

    def iter_imputed_frames(self, seed: int | None, member: int) -> Iterator[np.ndarray]:
        """Yield each frame of `original_values`, imputed with the mean or, if `seed` is set, with one sample.

        Only the first step of each sampled window is used, since it is conditioned on the most later steps.
        """
        values = self.record.read(self.record.time_indices)
        record = replace(self.record, values=values)
        for row in self.rows:
            request = PredictionRequest(is_imputation=True)
            if seed is not None:
                request = replace(
                    request, members=1, seed=seed + int(get_clip_index(record.time_indices[row])), member_index=member
                )
            values[row, : record.n_targets] = frame = self._impute_frame(record, record.time_indices[row], request)
            yield frame

    def iter_validation_samples(self) -> Iterator[MaskedValidationSample]:
        """Yield validation samples that apply the record's missing-value patterns to observed steps.

        Each uses the best-observed step among some random candidates.
        """
        time_indices, rng = self.record.time_indices, np.random.default_rng(0)
        interior_rows = np.flatnonzero(time_indices[2:] - time_indices[:-2] == 2) + 1
        incomplete_rows = [np.flatnonzero(is_missing) for is_missing in self.missing_mask.any(axis=2).T]
        for sample_index in range(min(_VALIDATION_SAMPLE_COUNT, len(interior_rows)) if len(self.rows) else 0):
            rows = [
                target_rows[sample_index * len(target_rows) // _VALIDATION_SAMPLE_COUNT] if len(target_rows) else 0
                for target_rows in incomplete_rows
            ]
            mask = self.missing_mask[rows, np.arange(len(rows))]
            candidate_rows = rng.choice(interior_rows, min(_CANDIDATE_STEP_COUNT, len(interior_rows)), replace=False)
            observed_counts = [
                np.isfinite(self.record.read_targets(origins, 1)[0, 0][mask]).sum()
                for origins in time_indices[candidate_rows, None]
            ]
            row = candidate_rows[np.argmax(observed_counts)]
            interior_rows = interior_rows[interior_rows != row]
            yield self._build_validation_sample(int(time_indices[row]), mask)

    def _build_validation_sample(self, origin: int, mask: np.ndarray) -> MaskedValidationSample:
        """Mask and impute the step `origin`. The previous step is imputed too, without the masked values."""
        radius = max(self.forecaster.context_length or _MAX_CONTEXT_STEPS, self.min_history, self.horizon) + 1
        target_count = len(mask)
        time_indices = origin + np.arange(-radius, radius + 1)
        values = self.record.read(time_indices)
        record, targets = replace(self.record, time_indices=time_indices, values=values), values[:, :target_count]
        truth = np.where(mask, targets[radius], np.nan)
        targets[radius][mask] = np.nan
        interpolated = _interpolate_linearly(targets[radius - 1 :: -1], targets[radius + 1 :])
        if (np.isnan(targets[radius - 1]) & self.forecaster.constraints.observed[:target_count]).any():
            targets[radius - 1] = self._impute_frame(record, origin - 1, PredictionRequest(is_imputation=True))
        filled = self._impute_frame(record, origin, PredictionRequest(is_imputation=True))
        return MaskedValidationSample(
            truth, *(np.where(np.isnan(truth), np.nan, estimate) for estimate in (filled, interpolated))
        )

    def _impute_frame(self, record: Record, origin: int, request: PredictionRequest) -> np.ndarray:
        observed = record.read_targets(np.array([origin]), 1)[0, 0]
        prediction = self.forecaster.predict_distribution(
            self._read_context(record, origin), np.array([origin]), request
        )
        estimate = prediction.forecast if prediction.draws is None else prediction.forecast + prediction.draws[0]
        return np.where(np.isnan(observed), self.forecaster.constraints.clip_to_bounds(estimate[0, 0]), observed)

    def _read_context(self, record: Record, origin: int) -> Record:
        """Return the context of `origin`, with estimates for any required steps before its segment."""
        start = self.segment_starts[np.searchsorted(self.segment_starts, origin, "right") - 1]
        context = max(self.forecaster.context_length or _MAX_CONTEXT_STEPS, self.min_history)
        time_indices = np.arange(max(origin - context, min(start, origin - self.min_history)), origin + self.horizon)
        values = record.read(time_indices)
        if (is_before_segment := time_indices < start).any():
            climatology = self._compute_climatology(time_indices[is_before_segment])
            values[is_before_segment, : record.n_targets] = self._find_first_anomalies(start) + climatology
        return replace(record, time_indices=time_indices, values=values)

    def _find_first_anomalies(self, start: int) -> np.ndarray:
        """Return each cell's first anomaly observed soon after `start`. An empty history biases toward 0."""
        time_indices = start + np.arange(self.min_history + self.horizon)
        anomalies = self.record.read(time_indices)[:, : self.record.n_targets] - self._compute_climatology(time_indices)
        return np.take_along_axis(anomalies, np.isnan(anomalies).argmin(axis=0)[None], 0)

    def _compute_climatology(self, time_indices: np.ndarray) -> np.ndarray | float:
        if (deseasonalizer := self.forecaster.deseasonalizer) is None:
            return 0.0
        cycles = deseasonalizer.cycles[: self.record.n_targets]
        return predict_climatology(cycles, self.record.time_axis, time_indices)


def _interpolate_linearly(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Interpolate between the nearest observations. `before` and `after` are ordered from the nearest step."""
    steps_before, steps_after = (np.isnan(side).argmin(axis=0)[None] for side in (before, after))
    first, last = np.take_along_axis(before, steps_before, 0), np.take_along_axis(after, steps_after, 0)
    return (first + (last - first) * (steps_before + 1) / (steps_before + steps_after + 2))[0]
