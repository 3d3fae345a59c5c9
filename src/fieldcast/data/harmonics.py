"""Harmonic climatology: selection and fitting of each location's mean, trend and seasonal cycles.

Each group of terms is kept, and shrunk toward zero, to the extent that it improves five-fold blocked cross-validation.
A trend must improve each of the last three blocks when it is fitted only on earlier ones. Steps numbered from 0 get no
trend, because new data may be numbered from 0 again. An out-of-core record is sampled in 128 evenly spaced chunks with
at least 4,096 steps, and a location with under 256 sampled values gets a separate pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from fieldcast.core import limits
from fieldcast.core.context import Executor
from fieldcast.core.linalg import FOLD_COUNT, NormalEquations, split_folds
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, sample_stratified, subsample
from fieldcast.core.time_axis import CYCLES, TimeAxis, remove_clip_offset
from fieldcast.data.statistics import Statistics
from fieldcast.data.subsampling import sample_chunks
from fieldcast.runtime.partitions import map_steps

LEVEL_COLUMN = 0
TREND_COLUMN = 1
MIN_CYCLE_REPEATS = {"day": 2, "week": 2, "year": 0.98}  # periods of data required to fit each cycle
_CYCLE_NAMES = {"day": "daily cycle", "week": "weekly cycle", "year": "yearly cycle"}
# Fractions of a term's least-squares coefficient. If the last is best, half of the term is noise.
_SHRINKAGE_FACTORS = (1.0, 0.9, 0.75, 0.5)

_MIN_SAMPLE_SIZE = 128, 4096
"""The minimum chunks and steps sampled from an out-of-core record. Chunks are roughly independent."""

_MIN_SAMPLED_VALUES = 256
"""A location with fewer expected values in that sample is fitted on all steps."""


@dataclass(frozen=True, eq=False)
class HarmonicBasis:
    """The columns of a regression on time: an intercept, a trend, then a sine and cosine per frequency."""

    frequencies: np.ndarray  # (harmonic, cycle): integer cycles per day, week and year
    is_weekend_only: np.ndarray  # (harmonic,)
    shrinkage_factors: np.ndarray  # (column,): 1 is unpenalized, and 0 excludes the column
    span: tuple[int, int]  # the first and last time index of the training period

    def build_design_matrix(self, time_axis: TimeAxis, time_indices: np.ndarray) -> np.ndarray:
        """Build the design matrix, (step, column), with each column's mean square near 1.

        The trend is held constant from one `span` length beyond the training period.
        """
        first, last = self.span
        trend = np.sqrt(12) * ((remove_clip_offset(time_indices) - first) / max(last - first, 1) - 0.5).clip(-1.5, 1.5)
        angles = time_axis.compute_phases(time_indices) @ self.frequencies.T
        waves = np.sqrt(2) * np.stack([np.sin(angles), np.cos(angles)], axis=2)
        if self.is_weekend_only.any():
            waves[:, self.is_weekend_only] *= np.sqrt(7 / 2) * time_axis.is_weekend(time_indices)[:, None, None]
        return np.column_stack([np.ones(len(time_indices)), trend, waves.reshape(len(time_indices), -1)])

    @property
    def names(self) -> list[str]:
        cycles = [cycle for cycle, harmonics in zip(CYCLES, self.frequencies.T, strict=True) if harmonics.any()]
        names = ["level"]
        if self.shrinkage_factors[TREND_COLUMN]:
            names.append("trend")
        names += [_CYCLE_NAMES[cycle] for cycle in cycles]
        if self.is_weekend_only.any():
            names.append("weekends")
        return names


@dataclass(frozen=True, eq=False)
class HarmonicRegression:
    """The climatology of one variable: a regression on time, with separate coefficients per location."""

    basis: HarmonicBasis
    coefficients: np.ndarray  # (column, location)

    @property
    def n_parameters(self) -> int:
        return int(np.count_nonzero(self.basis.shrinkage_factors)) * self.coefficients.shape[1]


def predict_climatology(
    regressions: tuple[HarmonicRegression, ...], time_axis: TimeAxis, time_indices: np.ndarray
) -> np.ndarray:
    """Evaluate the climatology at `time_indices`: (*time_indices.shape, variable, location)."""
    unique_indices, inverse = np.unique(time_indices, return_inverse=True)
    fields = [
        regression.basis.build_design_matrix(time_axis, unique_indices).astype(np.float32) @ regression.coefficients
        for regression in regressions
    ]
    return np.stack(fields, axis=1)[inverse.reshape(time_indices.shape)]


def describe_harmonics(regressions: tuple[HarmonicRegression, ...]) -> str:
    """Return the comma-separated names of the terms that `regressions` use."""
    return ", ".join(dict.fromkeys(name for regression in regressions for name in regression.basis.names))


def fit_harmonics(
    record: Record, variable_count: int, executor: Executor | None = None
) -> tuple[HarmonicRegression, ...]:
    """Fit the climatology of the first `variable_count` variables of `record`."""
    statistics = Statistics.from_record(record, executor)
    fitted = []
    for index in range(variable_count):
        series = _CenteredSeries(record, statistics, index)
        fitted.append(series.fit(series.select_basis(), executor))
    return tuple(fitted)


def build_location_equations(design: np.ndarray, values: np.ndarray) -> NormalEquations:
    """Build each location's regression of `values`, (step, location), on `design`, ignoring NaN in `values`.

    If no value is missing, all locations share one Gram matrix.
    """
    is_observed = ~np.isnan(values)
    if is_observed.all():
        return NormalEquations((design.T @ design)[None], (values.T @ design)[..., None])
    grams = np.stack([is_observed.T @ (design * column[:, None]) for column in design.T], axis=1)
    return NormalEquations(grams, (np.where(is_observed, values, 0).T @ design)[..., None])


def solve_coefficients(equations: NormalEquations, factors: np.ndarray, step_count: int) -> np.ndarray:
    """Return the coefficients, (location, column), shrunk to about `factors` times least squares."""
    penalties = _compute_penalties(equations, factors, step_count)
    return equations.solve(penalties, np.flatnonzero(factors))[..., 0]


def _compute_penalties(equations: NormalEquations, factors: np.ndarray, step_count: int | np.ndarray) -> np.ndarray:
    """Return the ridge penalties, (..., location, column), of the columns whose shrinkage factor is nonzero."""
    active_columns = np.flatnonzero(factors)
    counts = equations.diagonal[..., LEVEL_COLUMN, None]
    # The minimum penalty regularizes harmonics that are collinear over a location's few or clustered steps.
    floor = np.where(active_columns == LEVEL_COLUMN, 1e-9, 1e-3 + 1 - counts / step_count)
    return counts * (1 / factors[active_columns] - 1) + floor


def select_harmonic_basis(time_axis: TimeAxis, time_indices: np.ndarray, values: np.ndarray) -> HarmonicBasis:
    """Select the groups of terms that reduce the blocked cross-validation error.

    `values` is a sample of locations, (step, location), minus the overall mean. Contiguous blocks are held out because
    weather is autocorrelated: with single steps held out, any harmonic would appear significant.
    """
    groups = list(_list_frequency_groups(time_axis, time_indices))
    frequencies = np.array([frequency for group, _ in groups for frequency in group], int).reshape(-1, len(CYCLES))
    weekend_mask = np.array([is_weekend_only for group, is_weekend_only in groups for _ in group], bool)
    factors = np.zeros(2 + 2 * len(frequencies))
    factors[LEVEL_COLUMN] = 1
    steps = remove_clip_offset(time_indices)
    basis = HarmonicBasis(frequencies, weekend_mask, factors, (int(steps.min()), int(steps.max())))
    if len(time_indices) >= 2 * FOLD_COUNT:
        folds = _BlockedCrossValidation(basis.build_design_matrix(time_axis, time_indices), values)
        edges = 2 + 2 * np.cumsum([0, *(len(group) for group, _ in groups)])
        # Two passes, because the first treats the signal of later groups as noise.
        for start, stop in 2 * list(pairwise(edges)):
            factors = folds.try_add_columns(_replace_factors(factors, slice(start, stop), 0), slice(start, stop))
        if not time_axis.is_range_index:  # a range index may restart at 0 in new data, which would invalidate a trend
            factors = folds.try_add_columns(factors, slice(TREND_COLUMN, TREND_COLUMN + 1), forward=True)
        factors = folds.select_level_shrinkage(factors)
    is_selected = factors[2::2] > 0
    return replace(
        basis,
        frequencies=frequencies[is_selected],
        is_weekend_only=weekend_mask[is_selected],
        shrinkage_factors=factors[np.r_[True, True, is_selected.repeat(2)]],
    )


def _list_frequency_groups(
    time_axis: TimeAxis, time_indices: np.ndarray
) -> list[tuple[list[tuple[int, int, int]], bool]]:
    """List the candidate groups of frequencies, most likely first. Each is selected or rejected as a unit.

    A frequency qualifies if the time step resolves it and the record spans enough periods. Each group is paired with a
    flag for weekend-only terms, which one week of data suffices to fit.
    """
    span = np.ptp(remove_clip_offset(time_indices)) + 1
    max_harmonic = dict.fromkeys(CYCLES, 0)
    max_harmonic |= {
        cycle: int(period / 2 + 1e-6)
        for cycle, period in time_axis.periods.items()
        if span >= MIN_CYCLE_REPEATS[cycle] * period
    }
    days = [
        [(k, 0, 0) for k in band if k <= max_harmonic["day"]]
        for band in ([1], [2], [3], [4], range(5, 9), range(9, 13))
    ]
    years = [[(0, 0, k) for k in band if k <= max_harmonic["year"]] for band in ([1], [2], [3], [4, 5, 6])]
    # The daily cycle changes with the season, and between working days and the weekend.
    seasonal = [
        [(k, 0, -m), (k, 0, m)]
        for m in (1, 2)
        for k in (1, 2, 3)
        if k <= max_harmonic["day"] and m <= max_harmonic["year"]
    ]
    weeks = [
        [(0, k, 0) for k in range(7 * day - 3, 7 * day + 4) if 0 < k <= max_harmonic["week"] and k % 7]
        for day in range(7)
    ]
    has_weeks = max_harmonic["day"] and time_axis.calendar.cf_name == "standard"
    # Harmonics fitted on part of a day extrapolate arbitrarily over the rest.
    has_weekdays = (
        has_weeks and min(np.bincount(time_axis.is_weekend(time_indices), minlength=2)) >= time_axis.periods["day"]
    )
    weekends = [[(0, 0, 0), *days[0], *days[1]], days[2] + days[3], days[4]] if has_weekdays else []
    ordered = [([*years[:1], *days, *years[1:], *seasonal], False), (weekends, True), (weeks, False)]
    return [(group, is_weekend_only) for groups, is_weekend_only in ordered for group in groups if group]


class _BlockedCrossValidation:
    """The normal equations of consecutive folds, from which any subset of terms can be scored."""

    def __init__(self, design: np.ndarray, values: np.ndarray) -> None:
        self.folds = NormalEquations.stack(
            build_location_equations(design[fold], values[fold]) for fold in split_folds(len(design))
        )
        self.cumulative_folds = self.folds.cumsum()
        self.other_folds = self.cumulative_folds[-1] - self.folds

    def compute_fold_errors(self, factors: np.ndarray, forward: bool = False) -> np.ndarray:
        """Compute each fold's squared error, up to a constant, when fitting on the other folds.

        With `forward`, fit only on earlier folds.
        """
        training, test = self.other_folds, self.folds
        if forward:  # the first two folds are never scored, because too little data precedes them
            training, test = self.cumulative_folds[1:-1], self.folds[2:]
        step_counts = training.diagonal[..., LEVEL_COLUMN].max(axis=1, initial=1)[:, None, None]
        penalties = _compute_penalties(training, factors, step_counts)
        active_columns = np.flatnonzero(factors)
        return training.select_features(active_columns).compute_cv_error(
            test.select_features(active_columns), penalties
        )

    def try_add_columns(self, factors: np.ndarray, columns: slice, forward: bool = False) -> np.ndarray:
        """Return `factors` with `columns` enabled if they improve most folds, or all folds with `forward`."""
        current_errors = self.compute_fold_errors(factors, forward)
        candidates = [_replace_factors(factors, columns, factor) for factor in _SHRINKAGE_FACTORS]
        gains = np.array([current_errors - self.compute_fold_errors(candidate, forward) for candidate in candidates])
        is_consistent = (gains > 0).all(axis=1) if forward else (gains > 0).mean(axis=1) > 0.5
        totals = gains.sum(axis=1)
        best = totals.argmax()
        return candidates[best] if is_consistent.any() and best < len(candidates) - 1 and totals[best] > 0 else factors

    def select_level_shrinkage(self, factors: np.ndarray) -> np.ndarray:
        """Return `factors` with the intercept shrinkage that minimizes the cross-validation error.

        This removes per-location means that do not persist, such as a single storm's track in a few hours of radar.
        """
        candidates = [
            _replace_factors(factors, slice(LEVEL_COLUMN, LEVEL_COLUMN + 1), factor)
            for factor in (*_SHRINKAGE_FACTORS, 0.25, 0.01)
        ]
        return min(candidates, key=lambda candidate: self.compute_fold_errors(candidate).sum())


def _replace_factors(factors: np.ndarray, columns: slice, factor: float) -> np.ndarray:
    """Return a copy of `factors` with `columns` set to `factor`."""
    result = factors.copy()
    result[columns] = factor
    return result


def _read_centered(
    record: Record, index: int, mean: float, locations: np.ndarray, time_indices: np.ndarray
) -> np.ndarray:
    """Read variable `index` at `locations`, minus `mean`: (step, location)."""
    return record.read(time_indices)[:, index].take(locations, axis=1) - mean


def _accumulate_normal_equations(
    basis: HarmonicBasis, index: int, mean: float, locations: np.ndarray, record: Record, steps: np.ndarray
) -> NormalEquations:
    """Accumulate the normal equations of variable `index`, minus `mean`, over `steps`."""
    equations = NormalEquations(np.zeros(()), np.zeros(()))
    for time_indices in record.iter_batches(steps):
        design = basis.build_design_matrix(record.time_axis, time_indices)
        equations += build_location_equations(design, _read_centered(record, index, mean, locations, time_indices))
    return equations


class _CenteredSeries:
    """One variable minus its overall mean, restricted to the steps where it is observed anywhere."""

    def __init__(self, record: Record, statistics: Statistics, index: int) -> None:
        is_observed = statistics.is_observed[:, index]
        self.record = record.select_steps(is_observed) if is_observed.any() else record
        self.index, self.mean, self.counts = index, statistics.mean[index], statistics.counts[index]
        self.is_complete = self.counts == len(self.record.time_indices)
        self.sample = sample_chunks(self.record, *_MIN_SAMPLE_SIZE)

    def read(self, time_indices: np.ndarray, locations: np.ndarray) -> np.ndarray:
        return _read_centered(self.record, self.index, self.mean, locations, time_indices)

    def select_basis(self) -> HarmonicBasis:
        """Select the basis on a sample of locations.

        The sample is smaller if most locations have gaps, since each then needs its own Gram matrix.
        """
        time_indices, observed = self.sample.time_indices, np.flatnonzero(self.counts)
        if 2 * self.is_complete.sum() >= len(observed):
            limit = SampleLimit(limits.SAMPLE_VALUES, min_count=16, max_count=512)
            sample = subsample(np.flatnonzero(self.is_complete), len(time_indices), limit)
        else:
            sample = sample_stratified(observed, 48)
        values = np.concatenate([self.read(batch, sample) for batch in self.record.iter_batches(time_indices)])
        return select_harmonic_basis(self.record.time_axis, time_indices, values)

    def fit(self, basis: HarmonicBasis, executor: Executor | None) -> HarmonicRegression:
        """Fit the coefficients of `basis` at every location."""
        columns = len(basis.shrinkage_factors)
        coefficients = np.zeros((self.record.geometry.size, columns))
        for locations, steps in self._iter_location_groups(max(1, 4 * limits.CHUNK_VALUES // columns**2)):
            equations = NormalEquations(np.zeros((1, columns, columns)), np.zeros((len(locations), columns, 1)))
            for partial_sums in map_steps(
                partial(_accumulate_normal_equations, basis, self.index, self.mean, locations),
                self.record,
                steps,
                executor,
            ):
                equations += partial_sums
            coefficients[locations] = solve_coefficients(equations, basis.shrinkage_factors, len(steps))
        coefficients[:, LEVEL_COLUMN] += self.mean
        return HarmonicRegression(basis, np.ascontiguousarray(coefficients.T, np.float32))

    def _iter_location_groups(self, max_locations: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the locations to fit together, and the time indices to use.

        Locations with gaps each need a Gram matrix, so their groups are limited to `max_locations`.
        """
        sampled_indices, all_indices = self.sample.time_indices, self.record.time_indices
        has_gaps = (self.counts > 0) & ~self.is_complete
        is_undersampled = self.counts * len(sampled_indices) < _MIN_SAMPLED_VALUES * len(all_indices)
        is_undersampled &= len(sampled_indices) < len(all_indices)
        if self.is_complete.any():
            yield np.flatnonzero(self.is_complete), sampled_indices
        for mask, time_indices in (
            (has_gaps & ~is_undersampled, sampled_indices),
            (has_gaps & is_undersampled, all_indices),
        ):
            locations = np.flatnonzero(mask)
            for start in range(0, len(locations), max_locations):
                yield locations[start : start + max_locations], time_indices
