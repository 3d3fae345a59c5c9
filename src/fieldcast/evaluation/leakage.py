"""Detection of leakage between a model's training data and the steps it is scored on.

For fine-tuning, two locations are the same if they lie within about one grid cell, or 1 km for stations. Stations
without coordinates are compared by name. A model keeps the coverage of its source and of all earlier sources.
"""

import logging
from dataclasses import dataclass, replace
from hashlib import blake2b

import numpy as np

from fieldcast.core.errors import DataError
from fieldcast.core.geometry import Geometry
from fieldcast.core.record import Record
from fieldcast.core.time_axis import TimeAxis, remove_clip_offset

PretrainingSources = tuple[tuple["TrainingCoverage", TimeAxis, Geometry], ...]
"""The `PretrainingCoverage` fields of each model that a network was fine-tuned from, directly or indirectly."""

_STATION_TOLERANCE_KM = 1.0
"""Allows for two tables that round the coordinates of one station differently."""


@dataclass(frozen=True, eq=False)
class TrainingCoverage:
    """The time steps used for fitting or model selection.

    Dates normally identify them. Arrays are always numbered from 0 and clips may share dates, so for such data a
    fingerprint of each frame is stored too.
    """

    first: int
    last: int
    clips: bool
    fingerprints: np.ndarray  # sorted
    remaining_step_counts: np.ndarray  # per fingerprint, the number of later training steps; unused for clips
    sources: PretrainingSources

    @classmethod
    def from_record(cls, record: Record, clips: bool, sources: PretrainingSources = ()) -> "TrainingCoverage":
        time_indices = remove_clip_offset(record.time_indices)
        fingerprints, remaining_step_counts = np.empty(0, np.uint64), np.empty(0, np.int64)
        if clips or record.time_axis.is_range_index:
            fingerprints, rows = np.unique(record.compute_cached(_hash_frames), return_index=True)
            is_varying = fingerprints > 0
            fingerprints = fingerprints[is_varying]
            remaining_step_counts = record.time_indices[-1] - record.time_indices[rows[is_varying]]
        first, last = int(time_indices.min()), int(time_indices.max())
        return cls(first, last, clips, fingerprints, remaining_step_counts, sources)

    @property
    def direct_coverage(self) -> "TrainingCoverage":
        """This coverage without that of the pretraining sources."""
        return replace(self, sources=())

    def filter_unseen_origins(self, record: Record, origins: np.ndarray, horizon: int) -> np.ndarray:
        """Return the `origins` whose forecast steps were used by neither training nor pretraining."""
        origins = self._exclude_training_origins(record, origins, horizon)
        leaked = find_pretraining_leaks(self.sources, record, origins, horizon)
        if leaked.any() and leaked.all():
            raise DataError(
                "There is nothing to score: the `init` network was trained on all of these steps at these "
                "locations.\nGive other steps or, if its data was a simulation, fit with unrelated=True."
            )
        if leaked.any():
            logging.getLogger("fieldcast").warning(
                "%d forecasts are not scored: the `init` network was trained on their steps at these locations.",
                leaked.sum(),
            )
        return origins[~leaked]

    def _exclude_training_origins(self, record: Record, origins: np.ndarray, horizon: int) -> np.ndarray:
        if not len(self.fingerprints) or (record.time_axis.is_range_index and record.time_indices[0] > 0):
            return origins[remove_clip_offset(origins) > self.last]
        fingerprints = record.compute_cached(_hash_frames)
        rows = np.flatnonzero(np.isin(fingerprints, self.fingerprints))
        if not len(rows):
            logging.getLogger("fieldcast").warning(
                "No frame matches the model's training data, so all are scored. The scores are valid only if no "
                "frame is a modified copy of a training frame."
            )
            return origins
        if self.clips or record.n_clips > 1:  # clips may overlap, so each forecast's frames are checked
            return origins[~_find_forecasts_covering(record.time_indices[rows], origins, horizon)]
        first_match = np.searchsorted(self.fingerprints, fingerprints[rows[0]])
        last_training_index = record.time_indices[rows[0]] + self.remaining_step_counts[first_match]
        return origins[origins > last_training_index]


@dataclass(frozen=True)
class PretrainingCoverage:
    """The training coverage of a source model, with that model's time axis and geometry."""

    coverage: TrainingCoverage
    time_axis: TimeAxis
    geometry: Geometry

    def find_leaks(self, record: Record, origins: np.ndarray, horizon: int) -> np.ndarray:
        """Return, per origin, whether the source was trained on a forecast step at any location of `record`."""
        if len(self.coverage.fingerprints):
            is_trained_on = np.isin(record.compute_cached(_hash_frames), self.coverage.fingerprints)
            return _find_forecasts_covering(record.time_indices[is_trained_on], origins, horizon)
        overlaps = self.find_period_overlap(record.time_axis, origins, horizon)
        return overlaps & (overlaps.any() and _has_shared_locations(self.geometry, record.geometry))

    def find_period_overlap(self, time_axis: TimeAxis, origins: np.ndarray, horizon: int) -> np.ndarray:
        """Return, per origin, whether the forecast overlaps the source's period, by month across calendars."""
        if len(self.coverage.fingerprints):
            return np.zeros(len(origins), bool)
        period = self.time_axis.to_instants(np.array([self.coverage.first, self.coverage.last]))
        first, last = time_axis.to_instants(origins), time_axis.to_instants(origins + horizon - 1)
        if len(origins) and (time_axis.is_monthly or time_axis.calendar.cf_name != self.time_axis.calendar.cf_name):
            period = self.time_axis.calendar.to_months(period)
            first, last = time_axis.calendar.to_months(first), time_axis.calendar.to_months(last)
        return (last >= period[0]) & (first <= period[1])


def find_pretraining_leaks(
    sources: PretrainingSources, record: Record, origins: np.ndarray, horizon: int
) -> np.ndarray:
    """Return, per origin, whether any source was trained on the forecast steps. Warn if only the locations differ."""
    leaked, overlaps = np.zeros((2, len(origins)), bool)
    for source in (PretrainingCoverage(*fields) for fields in sources):
        leaked |= source.find_leaks(record, origins, horizon)
        overlaps |= source.find_period_overlap(record.time_axis, origins, horizon)
    if (overlaps & ~leaked).any():
        logging.getLogger("fieldcast").warning(
            "The `init` network was trained on some of the scored steps, at other locations. If those are near "
            "enough to be correlated, the scores are optimistic."
        )
    return leaked


def _find_forecasts_covering(time_indices: np.ndarray, origins: np.ndarray, horizon: int) -> np.ndarray:
    """Return, per origin, whether the forecast covers any of `time_indices`."""
    return np.searchsorted(time_indices, origins) != np.searchsorted(time_indices, origins + horizon)


def _has_shared_locations(first: Geometry, second: Geometry) -> bool:
    """Return whether the geometries share a location, by name or coordinates. Assume so if not comparable."""
    from fieldcast.spatial.points import Points

    has_names = first.names is not None and second.names is not None
    has_coordinates = all(geometry.has_coordinates[geometry.mask].all() for geometry in (first, second))
    if first.is_geographic != second.is_geographic or not has_coordinates:
        return not has_names or bool(np.isin(first.get_labels(first.mask), second.get_labels(second.mask)).any())
    for source, target in ((first, second), (second, first)):
        points = Points.from_geometry(source, source.has_coordinates)
        radius = np.full(len(points), _STATION_TOLERANCE_KM * source.is_geographic)
        if source.is_grid and len(points) > 1:  # includes a cell's corners, but not the next cell's center
            radius = 0.75 * points.find_neighbors(1)[1][:, 0]
        is_observed = source.mask[source.has_coordinates]
        _, distances = Points.from_geometry(target, target.mask).find_nearest(points[is_observed], 1)
        if (distances[:, 0] <= radius[is_observed]).any():
            return True
    return False


def _hash_frames(record: Record) -> np.ndarray:
    """Return a 64-bit hash per frame, or 0 for a constant frame, such as a dry one, which identifies no step."""
    fingerprints: list[int] = []
    for _, values in record.iter_chunks():
        frames = np.ascontiguousarray(values[:, : record.n_targets]).reshape(len(values), -1)
        is_varying = (np.fmin.reduce(frames, 1) < np.fmax.reduce(frames, 1)) | (frames.shape[1] == 1)
        frames[np.isnan(frames)] = 0
        digests = b"".join(blake2b(frame, digest_size=8).digest() for frame in frames)
        fingerprints += (np.frombuffer(digests, "<u8") * is_varying).tolist()
    return np.array(fingerprints, np.uint64)
