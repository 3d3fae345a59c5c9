"""Comparison of several models on the same data, origins and time budget."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date, timedelta
from typing import Any, Literal

import xarray as xr

from fieldcast.api.backtest import BACKTEST_OUTPUT_RULE
from fieldcast.api.cluster import Scheduler, connect_cluster
from fieldcast.api.model import Model
from fieldcast.api.ranking import Ranking
from fieldcast.core.arguments import (
    UNSET,
    Bounds,
    Box,
    NameOrNames,
    NumberOrNumbers,
    Period,
    Selection,
    StationTable,
    Unset,
    collect_options,
    suggest_parameters,
)
from fieldcast.core.config import select_fields
from fieldcast.core.errors import OptionError
from fieldcast.core.options import FIT_OPTIONS, READ_OPTIONS, SCORE_OPTIONS, SEASON_OPTIONS
from fieldcast.data.variables import ThresholdsLike
from fieldcast.evaluation.options import ScoreOptions
from fieldcast.inference.backtest import MAX_BACKTEST_VALUES, ForecastCollector
from fieldcast.io.options import ReadOptions
from fieldcast.io.paths import get_input_paths
from fieldcast.io.read import Source, read_dataset
from fieldcast.io.write import check_output, write
from fieldcast.model_selection.candidates import build_candidates
from fieldcast.model_selection.comparison import Comparison
from fieldcast.model_selection.comparison_plan import ComparisonConfig, ComparisonPlan, plan_comparison
from fieldcast.runtime.atomic_write import PathLike
from fieldcast.training.config import FitConfig
from fieldcast.training.data import load_training_data

_DEFAULT_TIME_BUDGET = 120.0
_FIT_OPTIONS = FIT_OPTIONS | {"time_budget": replace(FIT_OPTIONS["time_budget"], accepts_none=True)}
"""The options of `fit`, except that time_budget=None removes the default limit."""


@suggest_parameters
def compare(
    data: Source,
    models: Any = (),
    *,
    holdout: float = 0.15,
    folds: int = 1,
    backtest: PathLike | None = None,
    scheduler: Scheduler = None,
    target: NameOrNames | None = None,
    covariates: NameOrNames | None = None,
    known: NameOrNames | None = None,
    static: NameOrNames | None = None,
    history: int | None = None,
    horizon: int | None = None,
    climatology: bool | None = None,
    baseline: Source | Unset | None = UNSET,
    preset: str | None = None,
    validation: float | None = None,
    calibration: bool | None = None,
    bounds: Bounds | Unset | None = UNSET,
    conserve: bool | NameOrNames | None = None,
    init: Model | PathLike | None = None,
    freeze: NameOrNames | float | None = None,
    unrelated: bool | None = None,
    fresh: Callable[[int], Source] | None = None,
    time_budget: float | Unset | None = UNSET,
    max_steps: int | Unset | None = UNSET,
    batch_size: int | Unset | None = UNSET,
    seed: int | None = None,
    device: str | None = None,
    progress: bool | None = None,
    metrics: NameOrNames | None = None,
    quantiles: NumberOrNumbers | None = None,
    members: int | None = None,
    thresholds: ThresholdsLike = None,
    windows: int | Sequence[int] | None = None,
    equal_weights: bool | None = None,
    data_range: float | tuple[float, float] | None = None,
    frame_sums: bool | None = None,
    by: Literal["lead", "season"] | None = None,
    variables: NameOrNames | None = None,
    select: Selection | None = None,
    box: Box | None = None,
    period: Period | None = None,
    resample: str | None = None,
    amounts: NameOrNames | None = None,
    states: NameOrNames | None = None,
    deaccumulate: NameOrNames | None = None,
    stations: StationTable | None = None,
    dayfirst: bool | None = None,
    axes: NameOrNames | None = None,
    start: str | date | None = None,
    step: str | timedelta | None = None,
    **settings: Any,
) -> Ranking:
    """Fit several models with equal time budgets, and score them with persistence, climatology and `linear`.

    All are scored on the same origins and cells. A model that fails is listed in `failures`, and the others continue.
    After Ctrl-C the finished models are ranked, and `interrupted` is true.

    Parameters
    ----------
    data
        Files, or data in memory: anything that `read` accepts.
    models
        A list, or a mapping from labels. Each item is a model as for `fit`, a tuple of a model and its own options, or
        an external forecast: a path or a Dataset over `init_time` and `lead_time`. With an external forecast, only the
        origins and locations that it covers are scored.
    holdout
        The final fraction of the steps to score on.
    folds
        The number of folds in the holdout. Each model is fitted again on all steps before each fold.
    backtest
        A file for all the forecasts, over model, `init_time` and `lead_time`.
    scheduler
        The address of a Dask scheduler, or a `Client`, whose workers make and score the forecasts. The models are
        fitted in this process, one after another.
    time_budget
        Seconds for each fit, or None for no limit. Default: 120, or no limit if `max_steps` is given.
    target, covariates, known, static, history, horizon, climatology, baseline, preset, validation, calibration, bounds
        As for `fit`. Each applies to the models that accept it.
    conserve, init, freeze, unrelated, fresh, max_steps, batch_size, seed, device, progress
        As for `fit`. Each applies to the models that accept it.
    metrics, quantiles, members, thresholds, windows, equal_weights, data_range, frame_sums
        As for `evaluate`.
    by
        Set to season to also score each season separately.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`.
    **settings
        Settings for the models that accept them, and the other options of `read`.

    Returns
    -------
    Ranking
        The leaderboard: a DataFrame that also has the `verdict`, `notes`, `failures` and all the `scores`.

    Raises
    ------
    OptionError
        If an option is invalid, or no model accepts it.
    DataError
        If the data is too short, or no model can be scored.
    FileError
        If a file cannot be read, or an output cannot be written or overlaps an input.
    ClusterError
        If `scheduler` cannot be reached.

    Examples
    --------
    >>> ranking = fc.compare("era5.nc", ["var", ("linear", {"history": 48})], target="t2m", horizon=6)
    >>> sentences = ranking.verdict
    """
    options = collect_options(locals(), _FIT_OPTIONS, SCORE_OPTIONS, SEASON_OPTIONS, READ_OPTIONS) | settings
    comparison_config = ComparisonConfig.parse({"holdout": holdout, "folds": folds})
    score_config = ScoreOptions.parse(select_fields(ScoreOptions, options))
    shared_options = {
        name: value for name, value in options.items() if name == "seed" or name not in ScoreOptions.model_fields
    }
    defaults: dict[str, Any] = {"calibration": bool(score_config.request.levels or score_config.request.members)}
    if not shared_options.get("max_steps"):
        defaults["time_budget"] = _DEFAULT_TIME_BUDGET
    candidates = build_candidates(models, defaults | shared_options)
    configs = [candidate.config for candidate in candidates if candidate.config]
    input_paths = get_input_paths(data, [candidate.external_forecast for candidate in candidates], configs)
    if backtest is not None:
        check_output(backtest, sources=input_paths, rule=BACKTEST_OUTPUT_RULE)
    reference_config = next(candidate.config for candidate in candidates if candidate.label == "persistence")
    assert reference_config is not None
    dataset = _read_dataset(data, reference_config, configs)
    with connect_cluster(scheduler) as executor:
        training_data = load_training_data(dataset, replace(reference_config, read=ReadOptions()), executor)
        splitter = training_data.build_splitter(reference_config.task)
        plan = plan_comparison(training_data, splitter, candidates, comparison_config, score_config)
        collectors = {}
        if backtest is not None:
            _check_backtest_size(plan, len(candidates))
            schema = training_data.schema
            collectors = {candidate.label: ForecastCollector(schema, schema.time_axis) for candidate in candidates}
        comparison = Comparison(plan, candidates, dataset, collectors, executor)
        comparison.run()
    ranking = Ranking.from_scores(
        replace(comparison.build_scores(), input_paths=input_paths),
        comparison.seconds,
        list(comparison.iter_notes(reference_config.runtime.time_budget)),
        comparison.failures,
        comparison.is_interrupted,
    )
    if backtest is not None:
        forecasts = [collectors.pop(label).to_dataset() for label in comparison.results]
        write(xr.concat(forecasts, "model", data_vars="minimal", coords="minimal", compat="override"), backtest)
    return ranking


def _read_dataset(data: Source, reference_config: FitConfig, configs: list[FitConfig]) -> xr.Dataset:
    """Read `data` once, as `reference_config` specifies, with every variable that any of `configs` uses."""
    read_options = reference_config.read
    if reference_config.data.target:
        variables = dict.fromkeys(name for config in configs for name in config.data.variables)
        read_options = read_options.with_variables(tuple(variables))
    return read_dataset(data, read_options)


def _check_backtest_size(plan: ComparisonPlan, model_count: int) -> None:
    frame_count = model_count * len(plan.origins) * plan.splitter.horizon * len(plan.metric_set.targets)
    if (value_count := frame_count * plan.data.record.geometry.size) > MAX_BACKTEST_VALUES:
        raise OptionError(
            f"The backtest would have {value_count:,} values, and the limit is {MAX_BACKTEST_VALUES:,}.\n"
            "Lower `holdout` or `horizon`, select an area with `box`, or remove `backtest`."
        )
