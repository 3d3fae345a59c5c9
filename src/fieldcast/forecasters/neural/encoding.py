"""Encoding of a record as a network's inputs, training targets and neighbor graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import coo_array

from fieldcast.core.capabilities import BaselinePredictions
from fieldcast.core.errors import OptionError
from fieldcast.core.geometry import Geometry
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, subsample
from fieldcast.core.task import ForecastTask
from fieldcast.core.time_axis import CYCLES
from fieldcast.data.imputation import fill_gaps
from fieldcast.data.statistics import Statistics
from fieldcast.data.subsampling import filter_origins_by_chunk, read_latest_target
from fieldcast.forecasters.neural.config import TrainingConfig
from fieldcast.spatial.matrix import SparseMatrix
from fieldcast.spatial.weights import WeightSettings, build_spatial_weights, get_max_spatial_order

_MIN_CYCLE_REPEATS = 3
"""Repetitions of a cycle required to use its phase as an input. With fewer, the phase identifies the date."""

_SAMPLED_CHUNKS = 32
_RESIDUAL_ORIGIN_LIMIT = SampleLimit(2**21, min_count=16, max_count=256)

_MAX_NEIGHBOR_RANKS = 4
_DIRECTIONS = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])


@dataclass(frozen=True, eq=False)
class InputEncoder:
    """Converts windows of a record to network inputs and training targets."""

    history: int
    horizon: int
    masked_variables: np.ndarray  # indices of the variables that have a missing-value mask channel
    cycles: np.ndarray  # indices of the `CYCLES` whose phase is an input
    static: np.ndarray  # (channel, location)
    scale: np.ndarray  # the scale of the quantity to predict: (lead, target)
    residuals_only: bool = False
    seasonal_lags: tuple[int, ...] = ()
    phase_offsets: tuple[float, ...] = (0.0,) * len(CYCLES)  # aligns the phases with those of pretrained weights

    @classmethod
    def fit(
        cls, record: Record, task: ForecastTask, config: TrainingConfig, baseline: BaselinePredictions | None
    ) -> "InputEncoder":
        """Choose the input channels and estimate the target scale from the training part of `record`."""
        training = task.select_training_steps(record)
        span = training.span
        if max(config.echoes, default=0) >= span:
            raise OptionError(
                f"echoes={config.echoes} must be below the {span} training steps.\nReduce it, or add data."
            )
        periods = record.time_axis.periods if config.calendar else {}
        cycles = [CYCLES.index(cycle) for cycle, period in periods.items() if 2 <= period <= span / _MIN_CYCLE_REPEATS]
        has_missing_steps = len(training.time_indices) < span * training.n_clips
        masked_variables = np.flatnonzero(
            Statistics.from_record(training.get_untransformed()).has_gaps | has_missing_steps
        )
        scale = np.ones((task.horizon, record.n_targets), np.float32)
        if baseline is not None:
            scale = _estimate_residual_scale(record, task, baseline)
        static = _standardize_static_fields(record)[: 0 if config.residuals_only else None]
        extras = config.residuals_only, config.echoes
        return cls(task.history, task.horizon, masked_variables, np.array(cycles, int), static, scale, *extras)

    @property
    def context_length(self) -> int:
        return max((self.history, *self.seasonal_lags))

    def encode_inputs(
        self, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the history, known and static parts of a batch, with a flat location axis last."""
        return *self._encode_series(record, origins, baseline), self._encode_static(record, origins)

    def _encode_series(
        self, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.residuals_only and baseline is not None:
            empty_known = np.empty((len(origins), self.horizon, 0, record.geometry.size), np.float32)
            return self._encode_residuals(baseline, origins), empty_known
        history = [self.encode_frames(record.read_history(origins, self.history), record.geometry)]
        known = [self._read_seasonal_lag(record, origins, lag) for lag in self.seasonal_lags]
        known.append(fill_gaps(record.read_known_inputs(origins, self.horizon)))
        if baseline is not None:
            history.append(self._encode_residuals(baseline, origins))
            known.append(baseline.forecasts[origins])
        return np.concatenate(history, axis=2), np.concatenate(known, axis=2)

    def encode_frames(self, past: np.ndarray, geometry: Geometry) -> np.ndarray:
        """Return the imputed variables followed by their missing-value masks. `past` is modified in place."""
        gaps = np.isnan(past[:, :, self.masked_variables]) & geometry.mask
        return np.concatenate([fill_gaps(past), gaps], axis=2)

    def _read_seasonal_lag(self, record: Record, origins: np.ndarray, lag: int) -> np.ndarray:
        """Return the targets `lag` steps before each lead, or the smallest multiple of `lag` that is in the past."""
        values = record.read(origins[:, None] + np.arange(self.horizon) % lag - lag)[:, :, : record.n_targets]
        return np.where(np.isnan(values), 0, values)

    def _encode_residuals(self, baseline: BaselinePredictions, origins: np.ndarray) -> np.ndarray:
        residuals = baseline.residuals.read_history(origins, self.history) / self.scale[0, :, None]
        return np.where(np.isnan(residuals), 0, residuals)

    def _encode_static(self, record: Record, origins: np.ndarray) -> np.ndarray:
        phases = (record.time_axis.compute_phases(origins) + self.phase_offsets)[:, self.cycles]
        static = np.empty((len(origins), len(self.static) + 2 * len(self.cycles), record.geometry.size), np.float32)
        static[:, : len(self.static)] = self.static
        static[:, len(self.static) :] = np.concatenate([np.sin(phases), np.cos(phases)], axis=1)[:, :, None]
        return static

    def encode_targets(self, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None) -> np.ndarray:
        """Return the training targets, (origin, lead, target, location), divided by `unit` to weight them equally."""
        return _compute_residuals(record, origins, self.horizon, baseline) / self.unit

    @property
    def unit(self) -> np.ndarray:
        """The root mean square of `scale` over leads, with shape (target, 1)."""
        return np.sqrt(np.square(self.scale).mean(axis=0))[:, None]


def _compute_residuals(
    record: Record, origins: np.ndarray, horizon: int, baseline: BaselinePredictions | None
) -> np.ndarray:
    """Return the observed targets, minus the baseline predictions if there are any."""
    truth = record.read_targets(origins, horizon)
    return truth if baseline is None else truth - baseline.forecasts[origins]


def _estimate_residual_scale(record: Record, task: ForecastTask, baseline: BaselinePredictions) -> np.ndarray:
    """Estimate the baseline's RMSE, (lead, target), from a sample of the training origins."""
    origins = filter_origins_by_chunk(record, task.find_training_origins(record), _SAMPLED_CHUNKS)
    origins = subsample(origins, record.geometry.size, _RESIDUAL_ORIGIN_LIMIT)
    squares, counts = np.zeros((2, task.horizon, record.n_targets))
    for origin_batch in record.iter_batches(origins, task.horizon):
        residuals = _compute_residuals(task.select_training_steps(record), origin_batch, task.horizon, baseline)
        squares += np.nansum(np.square(residuals), axis=(0, 3))
        counts += (~np.isnan(residuals)).sum(axis=(0, 3))
    return np.sqrt(squares / counts.clip(min=1)).clip(min=1e-3).astype(np.float32)


def _standardize_static_fields(record: Record) -> np.ndarray:
    """Return the standardized static fields, followed by the location mask if any location is masked."""
    fields = record.static - np.nanmean(record.static, axis=1, keepdims=True)
    fields = np.nan_to_num(fields / np.nanstd(fields, axis=1, keepdims=True).clip(min=1e-30))
    mask = record.geometry.mask
    return (fields if mask.all() else np.vstack([fields, mask])).astype(np.float32)


def build_edge_matrices(record: Record) -> tuple[SparseMatrix, ...]:
    """Return one adjacency matrix per nonempty edge type. Locations that were never observed have no edges.

    Neighbors are the cells that share a side, or the four nearest stations, and an edge's type is its direction.
    Without coordinates, neighbors are the most cross-correlated stations, and the type is their rank.
    """
    return tuple(matrix for matrix in _iter_edge_matrices(record) if len(matrix.values))


def _iter_edge_matrices(record: Record) -> Iterator[SparseMatrix]:
    geometry, series = record.geometry, partial(read_latest_target, record, 100)
    if geometry.is_grid or geometry.has_coordinates[geometry.mask].all():
        settings = WeightSettings(weights="rook" if geometry.is_grid else "knn")
        for graph in build_spatial_weights(
            settings, geometry, min(1, get_max_spatial_order(settings, geometry)), series
        ):
            yield from _split_by_direction(graph.csr.tocoo(), geometry)
    else:
        settings = WeightSettings(weights="cross-correlation", neighbours=1)
        yield from build_spatial_weights(
            settings, geometry, min(_MAX_NEIGHBOR_RANKS, int(geometry.mask.sum()) - 1), series
        )


def _split_by_direction(edges: coo_array, geometry: Geometry) -> Iterator[SparseMatrix]:
    """Yield a matrix per direction. An edge is split by its squared cosines, or equally if it has zero length."""
    fractions = (_DIRECTIONS @ _compute_displacements(edges, geometry).T).clip(min=0) ** 2
    fractions[:, ~fractions.any(axis=0)] = 1
    for fraction in fractions / fractions.sum(axis=0):
        yield SparseMatrix.from_array(coo_array((fraction, edges.coords), shape=edges.shape))


def _compute_displacements(edges: coo_array, geometry: Geometry) -> np.ndarray:
    """Return the shortest offset to each neighbor, (edge, 2), as (row, column) or (north, east)."""
    if geometry.is_grid:
        cells = np.indices(geometry.shape).reshape(2, -1).T
        steps = cells[edges.col] - cells[edges.row]
        return np.where(abs(steps) > 1, -np.sign(steps), steps).astype(float)
    assert geometry.coordinates is not None
    source_coordinates, neighbor_coordinates = geometry.coordinates[edges.row], geometry.coordinates[edges.col]
    steps = neighbor_coordinates - source_coordinates
    if geometry.is_geographic:
        steps[:, 1] = ((steps[:, 1] + 180) % 360 - 180) * np.cos(
            np.radians(source_coordinates[:, 0] + neighbor_coordinates[:, 0]) / 2
        )
    return steps
