"""The scores of one backtest, skill relative to a reference, and score files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.core.errors import OptionError, format_list, make_unknown_name_error
from fieldcast.core.prediction import PredictionRequest
from fieldcast.core.text import format_count, format_number
from fieldcast.core.time_axis import remove_clip_offset
from fieldcast.evaluation import xarray_results
from fieldcast.evaluation.aggregation import AccumulatorSet
from fieldcast.evaluation.metric_set import MetricSet
from fieldcast.evaluation.metrics.deterministic import compute_ratio
from fieldcast.evaluation.metrics.specs import MetricSpec
from fieldcast.evaluation.significance import PairedLossTest, compute_overlap
from fieldcast.io.paths import InputPaths, SuffixRule, attach_input_paths, validate_output_path
from fieldcast.io.write import check_output, write
from fieldcast.io.writers import csv
from fieldcast.runtime.atomic_write import PathLike, write_atomically

_MAP_RULE = SuffixRule((".nc", ".zarr", ".csv", ".csv.gz", ".parquet", ".nc4"), "that format holds no scores")
_TABLE_RULE = SuffixRule((".csv",), "these scores are a table")


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """Errors in the data's units, for several models on the same origins and cells.

    Attributes
    ----------
    by_lead
        The scores, indexed by target, model and lead.
    overall
        The same over all leads, indexed by target and model.
    model
        The name of the evaluated model. In a comparison it is the best one.
    baseline
        The name of the row for the model without its network, if there is one.
    units
        The units of each target.
    step
        The time step, as text.
    period
        The first and last scored time, as text.
    forecasts
        The number of forecasts per model.
    caveats
        The reason for each target that lacks a score.
    weighting
        Of the locations: "area-weighted" or "equally weighted".
    losses
        Each forecast's mean squared error, over (model, init_time, lead, target).
    """

    by_lead: pd.DataFrame
    overall: pd.DataFrame
    model: str
    baseline: str | None
    units: dict[str, str]
    step: str
    period: str
    forecasts: int
    caveats: dict[str, str]
    metrics: dict[str, MetricSpec]  # by column of `overall`
    request: PredictionRequest  # the quantiles and members that were scored
    weighting: str
    losses: xr.DataArray
    overlap: float  # the number of forecasts that start within one horizon
    phases: tuple[np.ndarray, ...]  # each forecast's phase in the day, the week and the year
    is_selected: bool  # whether `model` was selected by its score
    # Each requested breakdown, by name, as a pair: over all leads, and by lead.
    breakdowns: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    input_paths: InputPaths = ()

    @classmethod
    def from_accumulators(
        cls,
        metric_set: MetricSet,
        accumulators: AccumulatorSet,
        origins: np.ndarray,
        model: str | None,
        baseline: str | None = None,
    ) -> "Scores":
        """Compute the scores. If `model` is None, select the one with the best mean rank over the targets.

        :meta private:
        """
        sums = {name: accumulator.total for name, accumulator in accumulators.models.items()}
        losses = xarray_results.build_loss_array(metric_set, accumulators.models, origins)
        overall = metric_set.build_table(sums)
        time_axis, horizon = metric_set.schema.time_axis, losses.sizes["lead"]
        ranks = overall["rmse"].groupby("target").rank(na_option="bottom")
        period = f"{time_axis.format_index(origins[0])} to {time_axis.format_index(origins[-1] + horizon - 1)}"
        primary_model = model or str(ranks.groupby("model", sort=False).mean().idxmin())
        return cls(
            by_lead=metric_set.build_table(sums, lead=range(1, horizon + 1)),
            overall=overall,
            model=primary_model,
            baseline=baseline,
            units={label: target.units for label, target in metric_set.targets.items()},
            step=time_axis.step_label,
            period=period,
            forecasts=len(origins),
            caveats=metric_set.explain_missing(sums[primary_model]),
            metrics=metric_set.collect_specs(sums.values()),
            request=metric_set.score_config.request,
            weighting=metric_set.weighting,
            losses=losses,
            overlap=compute_overlap(origins, horizon),
            phases=tuple(remove_clip_offset(origins) % steps for steps in time_axis.get_seasonal_periods()),
            is_selected=model is None,
            breakdowns=_build_breakdowns(metric_set, accumulators, period, range(1, horizon + 1)),
        )

    @property
    def models(self) -> list[str]:
        """The names of all scored models."""
        return self.losses["model"].values.tolist()

    def by(self, breakdown: str, by_lead: bool = False) -> Any:
        """Return a table by "lead" or "season", or a Dataset by "location" or "wavelength", as `evaluate` does.

        All but "lead" must have been requested with `by`. With `by_lead`, each lead is scored separately.
        """
        breakdowns = {"lead": (self.overall, self.by_lead)} | self.breakdowns
        if breakdown not in breakdowns:
            raise OptionError(
                f"These scores were not taken by {breakdown}.\n"
                f"Request that with `by`, or choose from: {format_list(breakdowns)}."
            )
        overall, per_lead = breakdowns[breakdown]
        result = per_lead if by_lead else overall
        return attach_input_paths(result, self) if isinstance(result, xr.Dataset) else result

    def build_paired_test(self, target: str, model: str, reference: str) -> PairedLossTest:
        """Pair the two models' squared errors, summed over leads, for each forecast that has observations.

        :meta private:
        """
        index = list(self.units).index(target)
        weights = self.losses["weight"].values[..., index]
        pair = self.losses.values[[self.models.index(model), self.models.index(reference)], ..., index]
        is_observed = weights.any(axis=1)
        model_losses, reference_losses = np.sum(pair * weights, axis=2, where=weights > 0)[:, is_observed]
        phases = [phase[is_observed] for phase in self.phases]
        return PairedLossTest(model_losses, reference_losses, self.overlap, phases)

    def skill(self, reference: str) -> pd.DataFrame:
        """Return the skill of each model relative to `reference`, indexed by target and model.

        `skill` is 1 minus the ratio of the RMSEs, with a 95% block-bootstrap interval from `skill_low` to `skill_high`.
        `p_value` is from a two-sided Diebold-Mariano test, unadjusted for multiple comparisons. The interval and the
        p-value are NaN if the period is too short.
        """
        if reference not in self.models:
            raise make_unknown_name_error("scored model", reference, self.models)
        rmse, rows = self.overall["rmse"], []
        references = rmse.xs(reference, level="model")
        for (target, model), error in zip(rmse.index, rmse, strict=True):
            paired_test = self.build_paired_test(target, model, reference)
            skill = float(1 - compute_ratio(error, references[target]))
            rows.append((error, skill, *paired_test.compute_skill_interval(), paired_test.compute_p_value()))
        columns = pd.Index(["rmse", "skill", "skill_low", "skill_high", "p_value"], name=self.weighting)
        return pd.DataFrame(rows, rmse.index, columns)

    def __repr__(self) -> str:
        table = self.overall.to_string(float_format=format_number)
        return f"<fieldcast scores of {format_count(self.forecasts, 'forecast')}, {self.period}>\n{table}"


def _build_breakdowns(
    metric_set: MetricSet, accumulators: AccumulatorSet, period: str, leads: range
) -> dict[str, tuple[Any, Any]]:
    """Return each requested breakdown as a pair: over all leads, and by lead."""
    breakdowns: dict[str, tuple[Any, Any]] = {}
    if "season" in metric_set.score_config.by:
        breakdowns["season"] = (
            metric_set.build_seasonal_table(accumulators),
            metric_set.build_seasonal_table(accumulators, lead=leads),
        )
    if "location" in metric_set.score_config.by:
        pooled, per_lead = (
            xarray_results.build_score_maps(metric_set, accumulators.models, by_lead, period)
            for by_lead in (False, True)
        )
        breakdowns["location"] = pooled, per_lead
    if "spectrum" in metric_set.score_config.metrics:
        breakdowns["wavelength"] = xarray_results.build_spectra(metric_set, accumulators.models)
    return breakdowns


def is_csv_path(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".csv"


def check_scores_output(path: PathLike, by: str = "lead") -> None:
    """Raise FileError if scores broken down `by` cannot be written to `path`."""
    if by == "location":
        check_output(path, rule=_MAP_RULE)
    else:
        validate_output_path(path, rule=_TABLE_RULE)


def write_scores(scores: pd.DataFrame | xr.Dataset, path: PathLike) -> None:
    """Write maps in the format of a forecast, and tables as CSV with a `weighting` column."""
    if isinstance(scores, xr.Dataset) and "wavelength" not in scores.dims:
        return write(scores, path)
    if isinstance(scores, xr.Dataset):
        scores = scores.to_dataframe().rename_axis(columns=scores.attrs["weighting"])
    rows = scores.reset_index().assign(weighting=str(scores.columns.name))
    columns = {name: (rows.columns[0], column.to_numpy()) for name, column in rows.items()}
    with write_atomically(path) as temporary_path:
        return csv.write_forecast(xr.Dataset(columns), temporary_path)
