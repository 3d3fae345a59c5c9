"""Climatological normals: the mean and terciles of a reference record, by location, day of year and time of day."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fieldcast.core import limits
from fieldcast.core.errors import DataError
from fieldcast.core.record import Record
from fieldcast.core.time_axis import DAY, Calendar, format_time

WINDOW_DAYS = 15
MIN_VALUES = 10
MIN_YEARS = 3
"""The days in one year's window are correlated, so several years are required."""

TERCILE_LEVELS = (1 / 3, 2 / 3)
_DAYS_BEFORE_MONTH = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30])

type Season = tuple[int, int]
"""The day of the year in a 365-day calendar, and the time of day."""


class Normals(NamedTuple):
    """Arrays over (..., target, location), with NaN where the reference has too few values."""

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    lower_tie_fraction: np.ndarray  # the fraction of a value equal to the tercile that counts as below it
    upper_tie_fraction: np.ndarray

    @property
    def has_distinct_terciles(self) -> np.ndarray:
        """Where three categories exist. The terciles coincide where it is almost always dry."""
        return self.lower < self.upper

    def iter_cumulative_indicators(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the indicator of `values` being below the lower tercile, then below the upper.

        Ties, such as zero precipitation, count fractionally, so that each category holds a third of the reference.
        """
        for tercile, tie_fraction in ((self.lower, self.lower_tie_fraction), (self.upper, self.upper_tie_fraction)):
            yield np.where(np.isnan(values), np.nan, (values < tercile) + tie_fraction * (values == tercile))


class ReferenceClimatology:
    """The normals of a record's targets. They can be evaluated at times of any calendar."""

    def __init__(self, record: Record, remedy: str, window: int = WINDOW_DAYS) -> None:
        """Initialize from `record`. `remedy` is appended to the error for a record that is too short."""
        self.record, self.remedy = record, remedy
        periods = record.time_axis.periods
        self.has_dates = bool(periods)
        self.is_subdaily = self.has_dates and periods["day"] > 1
        self.half_window_days = 0.0
        if self.has_dates and not record.time_axis.is_monthly:
            self.half_window_days = max(window, 0.5 / periods["day"])
        self._cache: dict[Season, np.ndarray] = {}

    def check_coverage(self, times: np.ndarray) -> None:
        """Raise `DataError` if the reference has too few steps or years for any of `times`. Reads no values."""
        for season, time in dict(zip(self._to_seasons(times), times, strict=True)).items():
            rows = self._find_rows(season)
            years = len(np.unique(np.round((self._days[rows] - season[0]) / 365)))
            if len(rows) < MIN_VALUES or (self.has_dates and years < MIN_YEARS):
                actual_text = f" from {years} years for the season of {format_time(time)}" if self.has_dates else ""
                required_text = f" from {MIN_YEARS} years" if self.has_dates else ""
                raise DataError(
                    f"The reference is too short: it has {len(rows)} steps{actual_text}, and a climatology "
                    f"requires at least {MIN_VALUES}{required_text}.\n{self.remedy}"
                )

    def compute_normals(self, times: np.ndarray) -> Normals:
        """Compute normals over (*times.shape, target, location). Seasons are cached, since backtests repeat them."""
        unique_times, inverse = np.unique(times, return_inverse=True)
        seasons = self._to_seasons(unique_times)
        if sum(statistics.size for statistics in self._cache.values()) > limits.MEMORY_VALUES // 2:
            self._cache = {season: self._cache[season] for season in seasons if season in self._cache}
        if uncached_seasons := sorted(set(seasons) - self._cache.keys()):
            samples = [self._find_rows(season) for season in uncached_seasons]
            self._cache |= zip(uncached_seasons, self._summarize_samples(samples), strict=True)
        return Normals(*np.stack([self._cache[season] for season in seasons], axis=1)[:, inverse.reshape(times.shape)])

    def _split_dates(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the days since 1970 in a 365-day calendar, and the times of day. Each is 0 if unresolved."""
        zeros = np.zeros(len(times), int)
        if not (self.has_dates and len(times)):
            return zeros, zeros
        calendar = Calendar.from_times(times)
        instants = calendar.to_instants(times)
        months, inverse = np.unique(calendar.to_months(instants), return_inverse=True)
        elapsed = zeros
        if not self.record.time_axis.is_monthly:
            elapsed = instants - calendar.get_month_anchors(months, "start")[inverse]
        days = (365 * (months // 12) + _DAYS_BEFORE_MONTH[months % 12])[inverse] + elapsed // DAY
        return days, elapsed % DAY if self.is_subdaily else zeros

    def _to_seasons(self, times: np.ndarray) -> list[Season]:
        days, hours = self._split_dates(times)
        return list(zip((days % 365).tolist(), hours.tolist(), strict=True))

    @cached_property
    def _reference_dates(self) -> tuple[np.ndarray, np.ndarray]:
        return self._split_dates(self.record.time_axis.to_times(self.record.time_indices))

    @property
    def _days(self) -> np.ndarray:
        return self._reference_dates[0]

    @cached_property
    def _rows_by_hour(self) -> dict[int, np.ndarray]:
        hours = self._reference_dates[1]
        return {int(hour): np.flatnonzero(hours == hour) for hour in np.unique(hours)}

    def _find_rows(self, season: Season) -> np.ndarray:
        """Return the reference rows within `half_window_days` of `season`, at the same time of day."""
        day, hour = season
        rows = self._rows_by_hour.get(hour, np.empty(0, int))
        return rows[np.abs((self._days[rows] - day + 182) % 365 - 182) <= self.half_window_days]

    def _summarize_samples(self, samples: Sequence[np.ndarray]) -> np.ndarray:
        """Compute the statistics of each set of rows in `samples`: (sample, statistic, target, location).

        Rows that exceed memory are reread for each block of locations.
        """
        record, rows = self.record, np.unique(np.concatenate(samples))
        targets, size = record.n_targets, record.geometry.size
        result = np.empty((len(samples), len(Normals._fields), targets, size), record.dtype)
        width = max(1, limits.MEMORY_VALUES // 2 // (len(rows) * targets))
        for start in range(0, size, width):
            locations = slice(start, start + width)
            block = np.concatenate(
                [record.values[batch][:, :targets, locations].copy() for batch in record.iter_batches(rows)]
            )
            for index, sample in enumerate(samples):
                result[index, :, :, locations] = _compute_statistics(block[np.searchsorted(rows, sample)])
        return result


def _compute_statistics(sample: np.ndarray) -> np.ndarray:
    """Compute the fields of `Normals` from `sample`, (step, target, location), which is sorted in place.

    This avoids `np.nanquantile`, which loops over locations.
    """
    sample.sort(axis=0)
    is_observed = ~np.isnan(sample)
    counts = np.count_nonzero(is_observed, axis=0).clip(min=1)
    terciles, tie_fractions = [], []
    for level in TERCILE_LEVELS:
        position = level * (counts - 1)
        low, high = (
            np.take_along_axis(sample, round_position(position).astype(int)[None], 0)[0]
            for round_position in (np.floor, np.ceil)
        )
        tercile = (low + (position % 1) * (high - low)).astype(sample.dtype)
        below, equal = (np.count_nonzero(mask, axis=0) for mask in (sample < tercile, sample == tercile))
        terciles.append(tercile)
        tie_fractions.append(((level * counts - below) / equal.clip(min=1)).clip(0, 1))
    mean = sample.sum(axis=0, dtype=float, where=is_observed) / counts
    return np.where(counts >= MIN_VALUES, [mean, *terciles, *tie_fractions], np.nan)
