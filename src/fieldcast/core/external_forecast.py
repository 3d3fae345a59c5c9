"""An external forecast, and the selection of the runs that are available at each origin."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from fieldcast.core import limits
from fieldcast.core.cache import LRUCache, RowLoader
from fieldcast.core.time_axis import TimeAxis, remove_clip_offset


class FieldStore:
    """Loads the fields of an external forecast on demand, and caches them because training reads them repeatedly."""

    def __init__(self, load: RowLoader, frame_shape: tuple[int, int]) -> None:
        """Create the store. `load` maps sorted field indices to (field, target, location)."""
        self.frame_shape = frame_shape
        self._cache = LRUCache(load, limits.BUFFER_VALUES)
        self._is_empty: dict[int, bool] = {}

    def read(self, field_indices: np.ndarray) -> list[np.ndarray]:
        """Return the field, (target, location), at each of the sorted `field_indices`. Do not modify them."""
        return self._cache.get_arrays(field_indices.tolist())

    def select_empty(self, field_indices: np.ndarray) -> np.ndarray:
        """Return the `field_indices` at which some target is entirely NaN, loading the fields not yet checked."""
        unchecked = [index for index in field_indices.tolist() if index not in self._is_empty]
        batch_size = max(1, limits.CHUNK_VALUES // prod(self.frame_shape))
        for start in range(0, len(unchecked), batch_size):
            batch = unchecked[start : start + batch_size]
            for index, values in zip(batch, self._cache.get_arrays(batch), strict=True):
                self._is_empty[index] = bool(np.isnan(values).all(axis=1).any())
        return field_indices[[self._is_empty[index] for index in field_indices.tolist()]]


@dataclass(frozen=True, eq=False)
class ExternalForecast:
    """The runs of an external forecast, as *fields*: one run's forecast of one step, in the original units.

    Fields are sorted by valid time, then by issue time. For each step, an origin uses the latest run that was issued at
    or before its last observed step and has a value for that step. A short or NaN-padded run thus falls back to an
    older one, and later runs never leak.
    """

    label: str
    time_indices: np.ndarray  # (field,): the valid time
    issue_indices: np.ndarray  # (field,): the first step at or after the start of its run
    fields: FieldStore
    max_issue_index: int | None = None  # runs issued after this step are excluded

    def select_before(self, origin: int) -> "ExternalForecast":
        """Return a copy that excludes the runs issued at or after `origin`."""
        last = int(remove_clip_offset(np.array(origin))) - 1
        return replace(self, max_issue_index=last if self.max_issue_index is None else min(last, self.max_issue_index))

    def has_steps(self, origins: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return whether a forecast exists for each of `steps`, relative to each origin: (origin, step)."""
        return self._find_nonempty_fields(origins, steps) >= 0

    def has_coverage(self, origins: np.ndarray, horizon: int) -> np.ndarray:
        """Return whether a forecast exists for all `horizon` steps from each origin."""
        return np.asarray(self.has_steps(origins, np.arange(horizon)).all(axis=1))

    def describe_extent(self, time_axis: TimeAxis) -> str:
        """Return a sentence with the range of issue times and the last valid time."""
        first, last, end = map(
            time_axis.format_index, (self.issue_indices.min(), self.issue_indices.max(), self.time_indices[-1])
        )
        return f"Its runs are from {first} to {last}, and reach {end}."

    def read(self, origins: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Read the forecast, with NaN where there is none: (origin, step, target, location)."""
        field_indices = self._find_nonempty_fields(origins, steps)
        fields, rows = np.unique(field_indices, return_inverse=True)
        values = np.full((len(fields), *self.fields.frame_shape), np.nan, np.float32)
        present_rows = np.flatnonzero(fields >= 0)
        for row, field_values in zip(present_rows, self.fields.read(fields[present_rows]), strict=True):
            values[row] = field_values
        return values[rows.reshape(field_indices.shape)]

    @cached_property
    def _search_keys(self) -> tuple[np.ndarray, int, int]:
        """An ascending search key for each field, the first issue index, and the key stride per time step."""
        first, stride = int(self.issue_indices.min()), int(np.ptp(self.issue_indices)) + 2
        return self.time_indices * stride + self.issue_indices - first, first, stride

    def _lookup_fields(self, origins: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the field index for each origin and step, or -1 if there is none."""
        (keys, first, stride), origins = self._search_keys, remove_clip_offset(origins)[:, None]
        latest_issue = (origins - 1).clip(max=self.max_issue_index) - first
        field_indices = (
            np.searchsorted(keys, (origins + steps) * stride + latest_issue.clip(-1, stride - 2), "right") - 1
        )
        return np.where(self.time_indices[field_indices] == origins + steps, field_indices, -1)

    def _find_nonempty_fields(self, origins: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return field indices as `_lookup_fields` does, but fall back to older runs for empty fields."""
        field_indices = self._lookup_fields(origins, steps)
        while len(empty := self.fields.select_empty(np.unique(field_indices[field_indices >= 0]))):
            older = np.where(
                self.time_indices[field_indices - 1] == self.time_indices[field_indices], field_indices - 1, -1
            )
            field_indices = np.where(np.isin(field_indices, empty), older, field_indices)
        return field_indices
