"""Fitting, verification and prediction in one call."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import xarray as xr

from fieldcast.api.cluster import Scheduler, connect_cluster
from fieldcast.api.model import Model
from fieldcast.core.arguments import (
    UNSET,
    Bounds,
    Box,
    NameOrNames,
    Period,
    Selection,
    StationTable,
    Unset,
    collect_options,
    suggest_parameters,
)
from fieldcast.core.config import Settings
from fieldcast.core.context import FitContext
from fieldcast.core.errors import DataError, OptionError, format_failure, format_list
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.options import (
    FIT_OPTIONS,
    READ_OPTIONS,
    RUN_OPTIONS,
    SCORE_OPTIONS,
    SEASON_OPTIONS,
    exclude_options,
)
from fieldcast.core.prediction import compute_required_draws
from fieldcast.core.record import Record
from fieldcast.data.variables import ThresholdsLike
from fieldcast.evaluation.cross_validation import cross_validate
from fieldcast.evaluation.metric_set import MetricSet
from fieldcast.evaluation.options import ScoreOptions
from fieldcast.evaluation.scores import Scores
from fieldcast.evaluation.splitters import Fold, HoldoutFraction, TemporalSplitter
from fieldcast.evaluation.summary import summarize_scores
from fieldcast.forecasters.composite import has_fixed_weights
from fieldcast.forecasters.registry import MODELS
from fieldcast.inference.distribution import make_missing_calibration_error
from fieldcast.inference.request import PredictOptions, find_next_origin
from fieldcast.io.paths import attach_input_paths
from fieldcast.io.read import Source
from fieldcast.io.write import check_output, write
from fieldcast.model_selection.references import describe_weak_climatology, fit_baselines
from fieldcast.model_selection.scoring import get_baseline_name, score_holdout
from fieldcast.reporting.output_paths import format_python_call, validate_figure_path
from fieldcast.runtime.atomic_write import PathLike
from fieldcast.runtime.process_group import is_main_process
from fieldcast.training.config import FitConfig, resolve_config
from fieldcast.training.data import TrainingData, load_training_data
from fieldcast.training.input_paths import collect_input_paths
from fieldcast.training.resume import fit_resumably
from fieldcast.training.runner import refit_model, split_holdout

if TYPE_CHECKING:
    from fieldcast.reporting.forecast_report import ForecastReport

_SCORE_OPTIONS = exclude_options(SCORE_OPTIONS, "quantiles", "members") | SEASON_OPTIONS
"""The score options without those that `forecast` also uses for the forecast itself."""

_SCORE_ONLY_OPTIONS = ScoreOptions.model_fields.keys() - {"quantiles", "members", "seed"}
"""The options that affect only the scores."""

_OUTPERFORMANCE_RATIO = 0.9  # a baseline's RMSE divided by the model's, for every target


class _HoldoutConfig(Settings):
    """The validated holdout fraction."""

    holdout: HoldoutFraction


@dataclass(frozen=True, eq=False, repr=False)
class ForecastResult:
    """The result of `forecast`.

    Attributes
    ----------
    forecast
        The steps after the data, as `Model.predict` returns them.
    model
        The model, refitted through the last step.
    scores
        The scores of the model and the baselines on the holdout. None if `holdout` is 0.
    notes
        Notes on the fit and the scores.
    failures
        The reason for each of "metrics", "uncertainty", "report" and "gif" that was requested and failed after
        training. The notes repeat these.
    """

    forecast: xr.Dataset
    model: Model
    scores: Scores | None
    notes: tuple[str, ...]
    failures: dict[str, str]

    @property
    def verdict(self) -> tuple[str, ...]:
        """Sentences on whether the model is significantly better than the baselines. Empty without scores."""
        return () if self.scores is None else summarize_scores(self.scores)

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"<fieldcast forecast of {format_list(self.forecast.data_vars)}, by {self.model.name}>",
                *self.verdict,
                *self.notes,
            ]
        )


@suggest_parameters
def forecast(
    data: Source,
    model: Any = None,
    *,
    holdout: float = 0.15,
    output: PathLike | None = None,
    quantiles: Sequence[float] | float | None = None,
    members: int | None = None,
    report: PathLike | None = None,
    gif: PathLike | None = None,
    regions: Any = None,
    command: str | None = None,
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
    time_budget: float | None = None,
    max_steps: int | Unset | None = UNSET,
    batch_size: int | Unset | None = UNSET,
    seed: int | None = None,
    device: str | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
    scheduler: Scheduler = None,
    metrics: NameOrNames | None = None,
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
) -> ForecastResult:
    """Fit a model, score it against the baselines, and forecast the steps after the data.

    The last `holdout` fraction of the steps is excluded from all fitting and selection, and is used for the scores. The
    non-neural stages are then refitted through the last step. Every path is checked before training.

    Parameters
    ----------
    data
        Files, or data in memory: anything that `read` accepts.
    model
        As for `fit`. Default: "auto".
    holdout
        The final fraction of the steps to score on, up to 0.5. With 0 there are no scores.
    output
        A file for the forecast. It is written before the report, so a later failure cannot lose it.
    quantiles
        Levels between 0 and 1. They add `<name>_quantile`, and any quantile `metrics` score them.
    members
        The number of ensemble members to add as `<name>_member`, and for any ensemble `metrics` to score.
    report
        An HTML file for the scores and the maps.
    gif
        A GIF file for the first target's maps, with one frame per lead.
    regions
        GeoJSON or its path, for maps of regional means in `report` and `gif`.
    command
        The command that the report shows for reproducing it. Default: this call.
    target, covariates, known, static, history, horizon, climatology, baseline, preset, validation, calibration, bounds
        As for `fit`.
    conserve, init, freeze, unrelated, fresh, time_budget, max_steps, batch_size, seed, device, progress, checkpoint
        As for `fit`.
    scheduler
        As for `fit`.
    metrics, thresholds, windows, equal_weights, data_range, frame_sums
        As for `evaluate`.
    by
        Set to season to also score each season separately.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`.
    **settings
        The model's own settings, which `models(name)` lists, and the other options of `read`, such as `encoding`.

    Returns
    -------
    ForecastResult
        The `forecast`, the `model`, the `scores` and the `verdict`. Any other output that fails after training, such as
        a quantile too extreme to calibrate, is omitted with a warning and listed in `failures`.

    Raises
    ------
    OptionError
        If an option is unknown or invalid.
    DataError
        If the data is invalid, or too short for `history` and `horizon`.
    FileError
        If a file cannot be read, or an output cannot be written or overlaps an input.
    ClusterError
        If `scheduler` cannot be reached.

    Examples
    --------
    >>> result = fc.forecast("era5.nc", "linear", target="t2m", horizon=6, output="forecast.nc")
    >>> sentences = result.verdict
    """
    options = collect_options(locals(), FIT_OPTIONS, RUN_OPTIONS, _SCORE_OPTIONS, READ_OPTIONS) | settings
    if not is_main_process():  # under torchrun, only the main process writes
        output = report = gif = regions = None
    plot_paths = {kind: path for kind, path in {"report": report, "gif": gif}.items() if path is not None}
    arguments = {"model": model, "output": output, "quantiles": quantiles, "members": members, "regions": regions}
    arguments = {name: value for name, value in arguments.items() if value is not None} | plot_paths | options
    command = command or format_python_call("forecast", data, arguments | {"holdout": holdout})
    holdout = _HoldoutConfig.parse({"holdout": holdout}).holdout
    input_paths = collect_input_paths([data, regions], options)
    if output is not None:
        check_output(output, sources=input_paths)
    for kind, path in plot_paths.items():
        validate_figure_path(kind, path, input_paths)
    if regions is not None and not plot_paths:
        raise OptionError(
            "`regions` are drawn in a report or a GIF, and neither is requested.\nPass `report` or `gif`."
        )
    score_config, failures = _build_score_config(options, holdout, quantiles, members), dict[str, str]()
    fit_options = {name: value for name, value in options.items() if name not in _SCORE_ONLY_OPTIONS}
    config = resolve_config(model, fit_options, is_resumable=True)
    with connect_cluster(config.runtime.scheduler) as executor:
        context = config.create_context(executor)
        training_data = load_training_data(data, config, executor)
        request = _build_request(config, training_data, score_config, quantiles, members)
        placeholder = _build_placeholder_forecast(training_data, training_data.build_splitter(config.task))
        if output is not None:
            check_output(output, placeholder)
        if gif is not None or regions is not None:
            _check_plottable(placeholder, regions)
        reporter = None if report is None else _create_reporter(config, training_data, regions)
        if holdout:
            fitted, scores, notes = _fit_and_score(
                config, training_data, context, holdout, score_config, reporter, failures
            )
        else:
            fitted = Model.from_fitted(fit_resumably(config, training_data, training_data.record, context))
            scores, notes = None, fitted.notes
    prediction = attach_input_paths(_predict_with_fallback(training_data, fitted, request, failures), fitted)
    if output is not None:
        write(prediction, output)
    if reporter and report is not None:
        with _record_failure(failures, "report", f"{report} was not written."):
            reporter.write(report, fitted, scores, (*notes, *failures.values()), command)
    if gif is not None:
        with _record_failure(failures, "gif", f"{gif} was not written."):
            _write_animation(gif, prediction, regions)
    return ForecastResult(prediction, fitted, scores, (*notes, *failures.values()), failures)


def _build_score_config(
    options: Mapping[str, Any], holdout: float, quantiles: Any, members: int | None
) -> ScoreOptions:
    """Build the score options. Probabilistic metrics use the same `quantiles` and `members` as the forecast."""
    score_options = {name: value for name, value in options.items() if name in _SCORE_ONLY_OPTIONS}
    if score_options and not holdout:
        raise OptionError(
            f"{next(iter(score_options))} is for the scores, and with holdout=0 there are none.\nRaise the holdout."
        )
    request = ScoreOptions.parse(score_options).request
    shared = {"quantiles": quantiles if request.levels else None, "members": members if request.members else None}
    return ScoreOptions.parse(score_options | shared | {"seed": options.get("seed", 0)})


def _build_request(
    config: FitConfig, data: TrainingData, score_config: ScoreOptions, quantiles: Any, members: int | None
) -> PredictOptions:
    """Build the forecast request, and fail before training if it or `score_config` cannot be satisfied."""
    horizon = data.build_splitter(config.task).horizon
    request = PredictOptions.parse(
        {"horizon": horizon, "quantiles": quantiles, "members": members, "seed": config.task.seed}
    )
    request.check_feasible(data.schema, data.source)
    MetricSet.from_config(
        data.schema,
        score_config,
        _build_placeholder_range(data),
        np.ones((data.record.n_targets, data.record.geometry.size), bool),
    )
    is_probabilistic = request.quantiles or members or score_config.request.levels or score_config.request.members
    if is_probabilistic and config.spec.is_network and config.task.calibration and not config.task.validation:
        raise make_missing_calibration_error(True, 0)
    if config.task.calibration:
        _check_quantile_sample_size((*request.quantiles, *score_config.quantiles), data.record)
    return request


def _check_quantile_sample_size(levels: tuple[float, ...], record: Record) -> None:
    """Reject `levels` that need more calibration errors per lead than `record` has values."""
    value_count = len(record.time_indices) * int(record.geometry.mask.sum())
    extreme_level, required_count = compute_required_draws(levels or (0.5,))
    if required_count > value_count:
        raise DataError(
            f"The quantile {extreme_level:g} requires {required_count:,} independent errors to calibrate, but the "
            f"record has only {value_count:,} values.\nUse `quantiles` nearer to 0.5, or give a longer record."
        )


def _build_placeholder_forecast(data: TrainingData, splitter: TemporalSplitter) -> xr.Dataset:
    """Return an all-zero forecast of one lead, for validating the outputs before training."""
    origins = [find_next_origin(clip, 1, splitter.history, splitter.horizon) for clip in data.source.iter_clips()]
    zeros = np.zeros((1, 1, data.record.n_targets, data.record.geometry.size), np.float32)
    return data.schema.to_forecast_dataset(zeros, origins[0], data.schema.time_axis, data.samples is not None)


def _build_placeholder_range(data: TrainingData) -> np.ndarray:
    """Return a dummy range of the training data, for validating the requested metrics."""
    return np.tile([0.0, 1.0], (data.record.n_targets, 1))


def _check_plottable(placeholder: xr.Dataset, regions: Any) -> None:
    """Fail before training if a forecast on these locations cannot be mapped."""
    from fieldcast.reporting.forecast_figures import MapLayerSet
    from fieldcast.reporting.plot_data import ForecastPlotData

    MapLayerSet.from_plot_data_or_raise(ForecastPlotData.from_forecast(placeholder, None, None), regions)


def _create_reporter(config: FitConfig, data: TrainingData, regions: Any) -> "ForecastReport":
    from fieldcast.reporting.forecast_report import ForecastReport

    return ForecastReport(config, data, regions)


def _write_animation(path: PathLike, prediction: xr.Dataset, regions: Any) -> None:
    from fieldcast.reporting.forecast_figures import write_forecast_gif
    from fieldcast.reporting.plot_data import ForecastPlotData

    write_forecast_gif(path, ForecastPlotData.from_forecast(prediction, None, None), regions)


@contextmanager
def _record_failure(failures: dict[str, str], part: str, message: str) -> Iterator[None]:
    """Catch any exception, log it, and store it in `failures[part]` after `message`."""
    try:
        yield
    except Exception as error:  # no failure here should discard the trained model and its forecast
        failures[part] = f"{message} {format_failure(error)}"
        logging.getLogger("fieldcast").warning("%s", failures[part])


def _predict_with_fallback(
    data: TrainingData, model: Model, request: PredictOptions, failures: dict[str, str]
) -> xr.Dataset:
    """Predict, falling back to a point forecast: the calibration's quantile limits are known only after training."""
    if request.quantiles or request.members:
        with _record_failure(failures, "uncertainty", "The forecast has no quantiles or members."):
            return model.predict_record(data.source, request, data.samples)
    return model.predict_record(data.source, PredictOptions(horizon=request.horizon), data.samples)


@dataclass(frozen=True)
class _HoldoutModels:
    """The requested model and the baselines, fitted on the steps before the holdout."""

    model: Model
    baselines: dict[str, Forecaster]
    notes: list[str]  # on the baselines that could not be fitted


def _fit_and_score(
    config: FitConfig,
    data: TrainingData,
    context: FitContext,
    holdout: float,
    score_config: ScoreOptions,
    reporter: "ForecastReport | None",
    failures: dict[str, str],
) -> tuple[Model, Scores | None, tuple[str, ...]]:
    """Fit before the holdout, score on it, and refit on all steps. Return the model, scores and notes."""

    def fit_models(training: Record) -> _HoldoutModels:
        model = Model.from_fitted(fit_resumably(config, data, training, context))
        excluded = model.name, get_baseline_name(model), "persistence"
        return _HoldoutModels(model, *fit_baselines(config, data, training, context, excluded))

    def score_models(models: _HoldoutModels, fold: Fold) -> Scores:
        compute_scores = partial(
            score_holdout,
            models.model,
            fold,
            data.build_splitter(config.task),
            reference_models=models.baselines,
            on_batch=reporter.error_accumulator if reporter else None,
            executor=context.executor,
        )
        if not (score_config.request.levels or score_config.request.members):
            return compute_scores(score_config)
        with _record_failure(failures, "metrics", "Only the default scores are given."):
            return compute_scores(score_config)
        return compute_scores(ScoreOptions(equal_weights=score_config.equal_weights))

    (result,) = cross_validate(fit_models, score_models, [split_holdout(config, data, data.record, holdout)])
    fitted = result.model.model
    scores = replace(result.score, input_paths=data.input_paths)
    if reporter:
        reporter.add_holdout_sections(fitted, scores)
    fitted = refit_model(config, data, fitted, context)
    keeps_network = config.spec.is_network or has_fixed_weights(fitted.forecaster)
    subject = "all but the network was" if keeps_network else "the model was"
    extent = (
        f"through {data.schema.time_axis.format_index(fitted.training_coverage.last)}"
        if data.samples is None
        else "on all clips"
    )
    notes = (
        *_describe_better_baseline(scores),
        *fitted.notes,
        *result.model.notes,
        *describe_weak_climatology(result.fold.training),
    )
    return fitted, scores, (*notes, f"After scoring, {subject} refitted {extent}.")


def _describe_better_baseline(scores: Scores) -> list[str]:
    """Return a note if a baseline scored much better.

    The forecast is not switched, because selecting by the holdout scores would bias them.
    """
    rmse = scores.overall["rmse"].unstack("model")
    ratios = rmse.div(rmse[scores.model], axis=0).max()
    return [
        f"The forecast is still that of {scores.model}. For that of {name}, which scored better, give it as `model`."
        for name in ratios[ratios < _OUTPERFORMANCE_RATIO].nsmallest(1).index
        if name in MODELS
    ]
