"""The metrics that apply to each target, their tables, and the reasons for undefined scores."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fieldcast.core.errors import DataError
from fieldcast.data.schema import Schema
from fieldcast.data.variables import Variable, assign_thresholds
from fieldcast.evaluation.aggregation import SEASONS, AccumulatorSet, AggregationState, Aggregator
from fieldcast.evaluation.metrics import specs
from fieldcast.evaluation.metrics.categorical import CONTINGENCY_METRICS
from fieldcast.evaluation.metrics.deterministic import METRICS, Metric
from fieldcast.evaluation.metrics.spatial import IMAGE_SCORES, SSIM_WINDOW, compute_spectrum_ratio
from fieldcast.evaluation.metrics.specs import MetricSpec
from fieldcast.evaluation.options import ScoreOptions


@dataclass(frozen=True)
class MetricSet:
    """The requested metrics, resolved for the targets and the geometry of `schema`."""

    schema: Schema
    score_config: ScoreOptions
    targets: Mapping[str, Variable]  # by the label of each layer
    aggregator: Aggregator
    ranges: np.ndarray  # (target, 2), for the scores of frames
    cell_counts: np.ndarray | None  # the size of each target's frame, if errors are to be summed over it

    @classmethod
    def from_config(
        cls, schema: Schema, score_config: ScoreOptions, target_range: np.ndarray, scored: np.ndarray
    ) -> "MetricSet":
        """Resolve `score_config`. `target_range` is each channel's training low and high; `scored` masks its cells."""
        if "season" in score_config.by and not schema.time_axis.periods:
            raise DataError("Scores by season require dates, but the data has none.\nSet `start` and `step`.")
        targets = {label: variable for variable in schema.targets for label in variable.labels}
        geometry = schema.geometry
        ranges = score_config.resolve_ranges(schema.decode(target_range))
        ranges = np.where([[variable.is_circular] for variable in targets.values()], np.nan, ranges)
        cell_counts = None
        if score_config.frame_sums:
            cell_counts = np.isfinite(schema.decode(np.where(scored, 0, np.nan))).sum(axis=1)
        frames = score_config.build_frame_statistics(geometry, ranges)
        aggregator = Aggregator(
            score_config.build_pointwise_metrics(schema.targets, geometry),
            frames,
            score_config.get_location_weights(geometry),
        )
        return cls(schema, score_config, targets, aggregator, ranges, cell_counts)

    @property
    def weighting(self) -> str:
        return "equally weighted" if self.aggregator.weights is None else "area-weighted"

    @property
    def is_circular(self) -> np.ndarray:
        return np.array([variable.is_circular for variable in self.targets.values()])

    def create_accumulators(self) -> AccumulatorSet:
        return AccumulatorSet(self.aggregator, self.schema.time_axis, self.score_config.by)

    def explain_missing(self, state: AggregationState) -> dict[str, str]:
        """Return, for each target that has undefined scores in `state`, the reasons as sentences."""
        state, metrics = state.sum_over_leads(), self.aggregator.metrics
        names_by_threshold = assign_thresholds(self.score_config.thresholds, self.schema.targets)
        explanations = {}
        for index, (label, variable) in enumerate(self.targets.items()):
            low, high = state.observed.low[index], state.observed.high[index]
            frame_counts = {name: totals[index, 1] for name, totals in state.frames.items() if name in IMAGE_SCORES}
            thresholds = [value for value, names in names_by_threshold.items() if variable.name in names]
            is_rpss_missing = "rpss" in metrics and np.isnan(state.compute_score(metrics["rpss"])[index])
            reasons = [
                _explain_missing_pointwise(variable, low, high),
                _explain_missing_image(variable, self.ranges[index], frame_counts),
                _explain_missing_event(high, thresholds, metrics.values()),
                _explain_missing_probabilistic(variable, metrics, is_rpss_missing),
            ]
            if any(reasons):
                explanations[label] = " ".join(f"{label} has no {reason}." for reason in reasons if reason)
        return explanations

    def collect_specs(self, states: Iterable[AggregationState]) -> dict[str, MetricSpec]:
        """Return the metric of each column that `build_table` gives for `states`."""
        return {spec.column: spec for state in states for spec in self._compute_columns(state)}

    def build_table(self, states: Mapping[str, AggregationState], **leads: range) -> pd.DataFrame:
        """Return scores indexed by target, model and any `leads`, with NaN where a metric does not apply to a model.

        The column axis is named after the weighting.
        """
        index = pd.MultiIndex.from_product([list(self.targets), *leads.values()], names=["target", *leads])
        model_tables = {}
        for model, state in states.items():
            columns = self._compute_columns(state if leads else state.sum_over_leads())
            model_tables[model] = pd.DataFrame(
                {spec.column: values.T.ravel() for spec, values in columns.items()}, index
            )
        axes = {"target": list(self.targets), "model": list(states), **leads}
        table = pd.concat(model_tables, names=["model"]).reorder_levels(list(axes))
        table = table.reindex(pd.MultiIndex.from_product(list(axes.values()), names=list(axes)))
        return table.rename_axis(columns=self.weighting)

    def build_seasonal_table(self, accumulators: AccumulatorSet, **leads: range) -> pd.DataFrame:
        """Return scores as `build_table` does, with a season level after the model. Unscored seasons are omitted."""
        models = accumulators.models
        seasons = [season for season in SEASONS if season in next(iter(models.values())).seasons]
        tables = {
            season: self.build_table(
                {name: accumulator.seasons[season] for name, accumulator in models.items()}, **leads
            )
            for season in seasons
        }
        axes = {"target": list(self.targets), "model": list(models), "season": seasons, **leads}
        table = pd.concat(tables, names=["season"]).reorder_levels(list(axes))
        return table.reindex(pd.MultiIndex.from_product(list(axes.values()), names=list(axes)))

    def compute_pointwise_scores(self, state: AggregationState) -> dict[MetricSpec, np.ndarray]:
        """Compute one model's scores, each (..., target). A histogram has a column for each bin, numbered from 1."""
        columns = {}
        for metric in filter(state.has_metric, self.aggregator.metrics.values()):
            values = np.where(self.is_circular & (not metric.supports_circular), np.nan, state.compute_score(metric))
            if values.ndim > state.observed.counts.ndim:
                for number, bin_values in enumerate(values, 1):
                    columns[replace(metric.spec, bin_number=number)] = bin_values
            else:
                columns[metric.spec] = values
        return columns

    def _compute_columns(self, state: AggregationState) -> dict[MetricSpec, np.ndarray]:
        """Compute one model's pointwise scores, scores of entire frames, and count."""
        columns, counts = self.compute_pointwise_scores(state), state.observed.counts
        if self.cell_counts is not None:
            columns[specs.FRAME_MSE] = self.cell_counts * columns[specs.MSE]
            columns[specs.FRAME_MAE] = self.cell_counts * columns[specs.MAE]
        if image_specs := [spec for spec in (specs.SSIM, specs.PSNR) if spec.name in state.frames]:
            columns |= {spec: state.compute_frame_score(spec.name) for spec in image_specs}
            columns[specs.RANGE_LOW], columns[specs.RANGE_HIGH], _ = np.broadcast_arrays(*self.ranges.T, counts)
        if "spectrum" in state.frames:
            ratio = compute_spectrum_ratio(state.frames["spectrum"])
            columns[specs.SPECTRUM_RATIO] = np.where(self.is_circular, np.nan, ratio)
        return columns | {specs.COUNT: counts}


def _explain_missing_pointwise(variable: Variable, low: float, high: float) -> str | None:
    if variable.is_circular:
        return "MAPE or R2: it is a direction, whose zero is arbitrary"
    if low == high:
        return f"{'R2' if low else 'MAPE or R2'}: every scored value is {low:g}"
    return "MAPE: its range includes zero, where a percentage error is undefined" if low <= 0 <= high else None


def _explain_missing_image(variable: Variable, value_range: np.ndarray, frames: Mapping[str, float]) -> str | None:
    """Return why SSIM or PSNR is undefined, or None. `frames` has the valid frame count of each metric."""
    if frames and np.isnan(value_range).any():
        reason = (
            "a direction has no range" if variable.is_circular else "it was constant in training; give `data_range`"
        )
        return f"{' or '.join(frames).upper()}: {reason}"
    if frames.get("ssim") == 0:
        return f"SSIM: no window of {SSIM_WINDOW} x {SSIM_WINDOW} cells is fully observed"
    return None


def _explain_missing_event(high: float, thresholds: Sequence[float], metrics: Iterable[Metric]) -> str | None:
    unreached = [value for value in thresholds if value >= high]
    if unreached and any(metric.spec.name in (*CONTINGENCY_METRICS, "fss") for metric in metrics):
        return f"event to detect above {unreached[0]:g}: its highest scored value is {high:g}"
    return None


def _explain_missing_probabilistic(
    variable: Variable, metrics: Mapping[str, Metric], is_rpss_missing: bool
) -> str | None:
    if variable.is_circular and metrics.keys() - METRICS.keys():
        return "scores of anomalies, events, quantiles or members: a direction has no order"
    return "RPSS: its terciles coincide everywhere, or the reference has too few values" if is_rpss_missing else None
