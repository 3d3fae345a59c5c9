"""The folds, origins and cells that all models in a comparison share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import Field

from fieldcast.core.config import Settings
from fieldcast.core.errors import DataError, format_list
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.data.normals import ReferenceClimatology
from fieldcast.data.statistics import Statistics
from fieldcast.evaluation.metric_set import MetricSet
from fieldcast.evaluation.options import ScoreOptions
from fieldcast.evaluation.splitters import Fold, HoldoutFraction, TemporalSplitter
from fieldcast.forecasters.external import ExternalForecaster
from fieldcast.model_selection.candidates import Candidate
from fieldcast.model_selection.references import fit_reference_climatologies
from fieldcast.runtime.memory import limit_blas_threads
from fieldcast.training.data import TrainingData
from fieldcast.training.external import open_external_forecaster


class ComparisonConfig(Settings):
    """The holdout fraction, and the number of folds that it is divided into."""

    holdout: HoldoutFraction = Field(gt=0)
    folds: int = Field(ge=1, le=100)


@dataclass(frozen=True, eq=False)
class ComparisonFold(Fold):
    """A fold with the cells that every model is scored on, and the climatologies of its training steps."""

    scored_cells: np.ndarray  # (target channel, location)
    climatologies: tuple[ReferenceClimatology | None, Forecaster | None]


@dataclass(frozen=True)
class ComparisonPlan:
    """The folds and metrics of a comparison, fixed before fitting so that no failure changes another model's score."""

    data: TrainingData  # of the reference models
    splitter: TemporalSplitter
    metric_set: MetricSet
    folds: tuple[ComparisonFold, ...]
    external_forecasters: Mapping[str, ExternalForecaster]  # by the label of the candidate that is or corrects each
    notes: tuple[str, ...]

    @property
    def origins(self) -> np.ndarray:
        """The test origins of all folds."""
        return np.concatenate([fold.test_origins for fold in self.folds])


@limit_blas_threads()
def plan_comparison(
    data: TrainingData,
    splitter: TemporalSplitter,
    candidates: Sequence[Candidate],
    config: ComparisonConfig,
    score_config: ScoreOptions,
) -> ComparisonPlan:
    """Divide the holdout into folds, whose origins and cells every one of `candidates` can forecast."""
    record, horizon = data.record, splitter.horizon
    holdout = splitter.split(record, config.holdout)
    histories = [candidate.config.task.history for candidate in candidates if candidate.config]
    holdout = splitter.require_history(holdout, splitter.find_common_history(holdout.training, histories))
    external_forecasters = {
        candidate.label: open_external_forecaster(candidate.external_forecast, data.schema, horizon)
        for candidate in candidates
        if candidate.external_forecast is not None
    }
    origins, cells, notes = _find_common_coverage(external_forecasters, record, holdout.test_origins, horizon)
    folds = tuple(
        ComparisonFold(
            record,
            fold.training,
            fold.start,
            fold.test_origins,
            fold.history,
            scored_cells=cells & fold.score_mask,
            climatologies=fit_reference_climatologies(score_config, fold.training, fold.test_origins, horizon),
        )
        for fold in splitter.subdivide(replace(holdout, test_origins=origins), config.holdout, config.folds)
    )
    statistics = Statistics.from_record(holdout.training)
    target_range = np.stack([statistics.low, statistics.high], axis=1)[: record.n_targets]
    metric_set = MetricSet.from_config(data.schema, score_config, target_range, folds[0].scored_cells)
    return ComparisonPlan(data, splitter, metric_set, folds, external_forecasters, notes)


def _find_common_coverage(
    external_forecasters: Mapping[str, ExternalForecaster], record: Record, origins: np.ndarray, horizon: int
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Return the origins and (target channel, location) cells that all external forecasts cover, and notes."""
    selected = origins
    cells = np.ones((record.n_targets, record.geometry.size), bool)
    notes = []
    for label, forecaster in external_forecasters.items():
        covered = selected[forecaster.is_covered(record, selected, horizon)]
        complete, available_cells = _find_complete_origins(forecaster, record, covered)
        if not len(complete):
            first, last = map(record.time_axis.format_index, (selected[0] - 1, selected[-1] - 1))
            raise DataError(
                f"{label} has no complete forecast of {horizon} steps from any of the {len(selected)} scored origins, "
                f"{first} to {last}.\nShorten the horizon, or move the scored steps with `holdout` or `period`."
            )
        selected = complete
        if missing_count := np.count_nonzero((cells & ~available_cells).any(axis=0) & record.geometry.mask):
            notes.append(f"No model is scored at the {missing_count} locations where {label} has no forecast.")
        cells &= available_cells
    if external_forecasters:
        verb = "covers" if len(external_forecasters) == 1 else "cover"
        description = f"the {len(selected)} of {len(origins)} origins that {format_list(external_forecasters)} {verb}"
        notes.insert(0, f"Every model is scored on {description}.")
    return selected, cells, tuple(notes)


def _find_complete_origins(
    forecaster: ExternalForecaster, record: Record, origins: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the origins with a value at every lead in every cell that `forecaster` ever covers, and those cells."""
    available_cells, counts = np.zeros((record.n_targets, record.geometry.size), bool), []
    for origin_batch in record.iter_batches(origins, forecaster.horizon):
        finite = np.isfinite(forecaster.predict(record, origin_batch)) & record.geometry.mask
        available_cells |= finite.any(axis=(0, 1))
        counts += np.count_nonzero(finite, axis=(1, 2, 3)).tolist()
    return origins[np.equal(counts, max(1, forecaster.horizon * available_cells.sum()))], available_cells
