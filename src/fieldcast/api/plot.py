"""Plots of forecasts, scores and fitted models. Save a returned figure with its `savefig` method."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from fieldcast.api.model import Model, check_fitted
from fieldcast.attribution.location import LocationSpec
from fieldcast.core.arguments import (
    UNSET,
    Box,
    NameOrNames,
    Period,
    Selection,
    StationTable,
    Unset,
    collect_options,
    suggest_parameters,
)
from fieldcast.core.errors import DataError, OptionError, make_unknown_name_error
from fieldcast.core.options import MODEL_INPUT_OPTIONS
from fieldcast.core.record import Record
from fieldcast.evaluation.options import ScoreOptions
from fieldcast.evaluation.scores import Scores
from fieldcast.evaluation.splitters import drop_missing_steps
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.io.read import Source, read
from fieldcast.model_selection.scoring import find_unseen_origins, score_new_data
from fieldcast.reporting.forecast_figures import MapLayerSet, plot_fan_charts, plot_location_errors, write_forecast_gif
from fieldcast.reporting.holdout_diagnostics import (
    ErrorMapAccumulator,
    compute_coverage,
    get_training_curves,
    predict_at_origin,
)
from fieldcast.reporting.line_plots import draw_calibration, draw_training_curves
from fieldcast.reporting.maps import arrange_panels, draw_maps
from fieldcast.reporting.output_paths import validate_figure_path
from fieldcast.reporting.plot_data import ForecastPlotData
from fieldcast.reporting.report_builder import plot_scores_by_lead, plot_skill, select_references
from fieldcast.reporting.residual_plots import compute_residual_diagnostics
from fieldcast.runtime.atomic_write import PathLike

__all__ = ["by_lead", "by_location", "calibration", "fan", "gif", "maps", "residuals", "skill", "training"]

_MAX_LEADS = _MAX_FAN_CHARTS = 24


def maps(
    forecast: Any,
    truth: Source | None = None,
    *,
    target: str | None = None,
    leads: Sequence[int] | int | None = None,
    kriged: bool = False,
    regions: Any = None,
    sample: int = 0,
) -> Figure:
    """Map a forecast on a grid or at stations, with one color scale.

    Parameters
    ----------
    forecast
        The result of `Model.predict` or `forecast`.
    truth
        Data that includes the steps of the forecast. It adds maps of the observations and the error.
    target
        A variable, or a layer such as `t[level=850]`. Default: the first.
    leads
        The leads to draw, counted from 1. Default: the first, the middle and the last.
    kriged
        Add a surface interpolated between the stations.
    regions
        GeoJSON or its path. It adds the mean over each polygon.
    sample
        The zero-based index of the clip.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is not registered with pyplot.

    Raises
    ------
    OptionError
        If `target`, `leads` or `sample` is not in the forecast.
    DataError
        If the locations cannot be mapped, or `truth` does not match the forecast.

    Examples
    --------
    >>> result = fc.forecast("era5.nc", "linear", target="t2m")
    >>> fc.plot.maps(result, leads=[1, 6]).savefig("maps.png")
    """
    plot_data = _build_plot_data(forecast, truth, target, sample)
    plot_data = (
        plot_data.subsample_leads(3)
        if leads is None
        else plot_data.select_leads(_to_lead_indices(leads, len(plot_data.times)))
    )
    layers = MapLayerSet.from_plot_data_or_raise(plot_data, regions)
    panels = layers.build_forecast_panels(plot_data, kriged)
    if truth is not None:
        if not np.isfinite(plot_data.truth).any():
            raise DataError(
                f"`truth` has no values at the steps after {plot_data.init_time_label}.\n"
                f"Pass later data, or omit `truth`."
            )
        truth_panel, _, error_panel = layers.build_comparison_panels(plot_data)
        panels = [truth_panel, *(replace(panel, scale=truth_panel.scale) for panel in panels), error_panel]
    rows = [
        [replace(panel, title=f"{panel.title}, {lead}", values=panel.values[index:]) for panel in panels]
        for index, lead in enumerate(plot_data.lead_labels)
    ]
    if len(panels) == 1:
        rows = [
            row for start in range(0, len(rows), 3) for row in arrange_panels([panel for (panel,) in rows[start:][:3]])
        ]
    return draw_maps(rows, f"Forecast from {plot_data.init_time_label}")[0]


def fan(
    forecast: Any,
    truth: Source | None = None,
    *,
    target: str | None = None,
    at: LocationSpec | Sequence[LocationSpec] = None,
    sample: int = 0,
) -> Figure:
    """Plot a forecast against time, with bands between its quantiles.

    Parameters
    ----------
    forecast
        The result of `Model.predict` or `forecast`.
    truth
        Observations before or during the forecast, to draw with it.
    target
        A variable, or a layer such as `t[level=850]`. Default: the first.
    at
        A location as for `explain`, such as a station name or (lat, lon), or a list of locations. Default: four
        locations, from a low forecast to a high one.
    sample
        The zero-based index of the clip.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is not registered with pyplot.

    Raises
    ------
    OptionError
        If `target`, `at` or `sample` is not in the forecast.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
    >>> forecast = model.predict("era5.nc", quantiles=[0.05, 0.95])
    >>> fc.plot.fan(forecast, "era5.nc").savefig("fan.png")
    """
    plot_data = _build_plot_data(forecast, truth, target, sample)
    if at is None:
        return plot_fan_charts(plot_data, plot_data.select_representative_locations())
    locations = _to_location_list(at, plot_data.geometry.names)
    if not 0 < len(locations) <= _MAX_FAN_CHARTS:
        raise OptionError(
            f"`at` has {len(locations)} locations, but a figure holds 1 to {_MAX_FAN_CHARTS}.\n"
            f"Pass a number in that range."
        )
    return plot_fan_charts(plot_data, [plot_data.find_location(location) for location in locations])


def gif(
    forecast: Any,
    path: PathLike,
    truth: Source | None = None,
    *,
    target: str | None = None,
    regions: Any = None,
    sample: int = 0,
) -> None:
    """Write the maps of a forecast as an animation, with one frame per lead.

    Parameters
    ----------
    forecast
        The result of `Model.predict` or `forecast`.
    path
        The file to write, with the extension .gif.
    truth
        Data that includes the steps of the forecast. It adds maps of the observations and the error.
    target
        A variable, or a layer such as `t[level=850]`. Default: the first.
    regions
        GeoJSON or its path. Without `truth`, it adds the mean over each polygon.
    sample
        The zero-based index of the clip.

    Raises
    ------
    FileError
        If `path` cannot be written, or overlaps an input.
    DataError
        If the locations cannot be mapped, or `truth` does not match the forecast.

    Examples
    --------
    >>> result = fc.forecast("era5.nc", "linear", target="t2m")
    >>> fc.plot.gif(result, "forecast.gif")
    """
    validate_figure_path("gif", path, getattr(forecast, "forecast", forecast), truth, regions)
    write_forecast_gif(path, _build_plot_data(forecast, truth, target, sample), regions)


def by_lead(scored: Any, *, target: str | None = None, score: str = "rmse") -> Figure:
    """Plot each model's score against the lead.

    Parameters
    ----------
    scored
        The result of `compare`, or of `forecast` with a holdout.
    target
        A variable, or a layer such as `t[level=850]`. Default: the first.
    score
        Any column of the scores.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is not registered with pyplot.

    Raises
    ------
    OptionError
        If `scored` has no scores, or lacks `target` or `score`.

    Examples
    --------
    >>> result = fc.forecast("era5.nc", "linear", target="t2m")
    >>> fc.plot.by_lead(result, score="mae").savefig("mae.png")
    """
    scores = _get_scores(scored)
    if score not in scores.by_lead:
        raise make_unknown_name_error("score", score, scores.by_lead.columns)
    return plot_scores_by_lead(scores, _resolve_target(target, scores.units), score)


def skill(scored: Any, *, target: str | None = None, reference: str | None = None) -> Figure:
    """Plot each model's skill score with its 95% confidence interval.

    Parameters
    ----------
    scored
        The result of `compare`, or of `forecast` with a holdout.
    target
        A variable, or a layer such as `t[level=850]`. Default: the first.
    reference
        The model to compare with. Default: each of persistence, climatology and linear that was scored.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is not registered with pyplot.

    Raises
    ------
    OptionError
        If `scored` has no scores, or lacks `target` or `reference`.

    Examples
    --------
    >>> result = fc.forecast("era5.nc", "linear", target="t2m")
    >>> fc.plot.skill(result, reference="persistence").savefig("skill.png")
    """
    scores = _get_scores(scored)
    target = _resolve_target(target, scores.units)
    return plot_skill(scores, target, [reference] if reference else select_references(scores, target))


@suggest_parameters
def by_location(
    model: Model,
    data: Source,
    *,
    target: str | None = None,
    baseline: Source | None = None,
    variables: NameOrNames | None = None,
    select: Selection | Unset | None = UNSET,
    box: Box | Unset | None = UNSET,
    period: Period | None = None,
    resample: str | Unset | None = UNSET,
    amounts: NameOrNames | Unset | None = UNSET,
    states: NameOrNames | Unset | None = UNSET,
    deaccumulate: NameOrNames | Unset | None = UNSET,
    stations: StationTable | None = None,
    dayfirst: bool | Unset | None = UNSET,
    axes: NameOrNames | Unset | None = UNSET,
    start: str | date | None = None,
    step: str | timedelta | None = None,
    **format_options: Any,
) -> Figure:
    """Map the RMSE and the bias on the steps of `data` after the training period.

    Parameters
    ----------
    model
        A fitted model, from `fit` or `load`.
    data
        Data that includes steps after the training period: anything that `read` accepts.
    target
        A variable, or a layer such as `t[level=850]`. Default: the first.
    baseline
        The runs of the external forecast that the model was fitted to correct.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`. The options given to `fit` apply by default, except `period`, `start`, `step` and `stations`.
        None cancels an option that was given to `fit`.
    **format_options
        The other options of `read`, such as `encoding` or `date_pattern`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is not registered with pyplot.

    Raises
    ------
    OptionError
        If `model` is not a fitted model, or an option is unknown or invalid.
    DataError
        If the data does not match the model's, or has no forecast period after the training steps.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
    >>> fc.plot.by_location(model, "era5.nc").savefig("errors.png")
    """
    read_options = collect_options(locals(), MODEL_INPUT_OPTIONS) | format_options
    check_fitted(model, "by_location")
    record, accumulator = _read_record(model, data, read_options), ErrorMapAccumulator(model.name)
    labels = list(score_new_data(model, record, ScoreOptions(), on_batch=accumulator).units)
    target = _resolve_target(target, labels)
    plot_data = ForecastPlotData.from_forecast(
        predict_at_origin(model, record, accumulator.origins[0][0], with_quantiles=False), None, target
    )
    return plot_location_errors(plot_data, *accumulator.compute_error_maps(labels.index(target)))


@suggest_parameters
def calibration(
    model: Model,
    data: Source,
    *,
    target: str | None = None,
    baseline: Source | None = None,
    variables: NameOrNames | None = None,
    select: Selection | Unset | None = UNSET,
    box: Box | Unset | None = UNSET,
    period: Period | None = None,
    resample: str | Unset | None = UNSET,
    amounts: NameOrNames | Unset | None = UNSET,
    states: NameOrNames | Unset | None = UNSET,
    deaccumulate: NameOrNames | Unset | None = UNSET,
    stations: StationTable | None = None,
    dayfirst: bool | Unset | None = UNSET,
    axes: NameOrNames | Unset | None = UNSET,
    start: str | date | None = None,
    step: str | timedelta | None = None,
    **format_options: Any,
) -> Figure:
    """Plot the observed against the nominal coverage of central intervals, after the training period.

    Parameters
    ----------
    model
        A fitted model, from `fit` or `load`.
    data
        Data that includes steps after the training period: anything that `read` accepts.
    target
        A variable, or a layer such as `t[level=850]`. Default: the first.
    baseline
        The runs of the external forecast that the model was fitted to correct.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`. The options given to `fit` apply by default, except `period`, `start`, `step` and `stations`.
        None cancels an option that was given to `fit`.
    **format_options
        The other options of `read`, such as `encoding` or `date_pattern`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is not registered with pyplot.

    Raises
    ------
    OptionError
        If `model` is not a fitted model, or an option is unknown or invalid.
    DataError
        If the data does not match the model's, or has no forecast period after the training steps.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
    >>> fc.plot.calibration(model, "era5.nc").savefig("coverage.png")
    """
    read_options = collect_options(locals(), MODEL_INPUT_OPTIONS) | format_options
    check_fitted(model, "calibration")
    record = _read_record(model, data, read_options)
    origins = find_unseen_origins(model, record)
    if not (coverage_tables := compute_coverage(model, record, origins)[0]):
        raise OptionError("Circular targets have no prediction intervals.\nUse a model with a non-circular target.")
    return draw_calibration(coverage_tables[_resolve_target(target, coverage_tables)], record.time_axis.step_label)


def training(model: Model) -> Figure:
    """Plot the validation loss of each of the model's networks.

    Parameters
    ----------
    model
        A fitted model, from `fit` or `load`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is not registered with pyplot.

    Raises
    ------
    OptionError
        If the model has no network with a validation curve.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "mlp", target="t2m", time_budget=30)
    >>> fc.plot.training(model).savefig("loss.png")
    """
    check_fitted(model, "training")
    if not (curves := get_training_curves(model)):
        raise OptionError(f"{model.name} has no network with a validation curve.\nFit a network with `validation` > 0.")
    return draw_training_curves(curves)


@suggest_parameters
def residuals(
    model: Model,
    data: Source,
    *,
    baseline: Source | None = None,
    variables: NameOrNames | None = None,
    select: Selection | Unset | None = UNSET,
    box: Box | Unset | None = UNSET,
    period: Period | None = None,
    resample: str | Unset | None = UNSET,
    amounts: NameOrNames | Unset | None = UNSET,
    states: NameOrNames | Unset | None = UNSET,
    deaccumulate: NameOrNames | Unset | None = UNSET,
    stations: StationTable | None = None,
    dayfirst: bool | Unset | None = UNSET,
    axes: NameOrNames | Unset | None = UNSET,
    start: str | date | None = None,
    step: str | timedelta | None = None,
    **format_options: Any,
) -> Figure:
    """Plot the STACF and STPACF of the data, and the STACF and quantiles of a STARIMA model's residuals.

    Parameters
    ----------
    model
        A fitted model of the STARIMA family, or a hybrid.
    data
        Files, or data in memory: anything that `read` accepts.
    baseline
        The runs of the external forecast that the model was fitted to correct.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`. The options given to `fit` apply by default, except `period`, `start`, `step` and `stations`.
        None cancels an option that was given to `fit`.
    **format_options
        The other options of `read`, such as `encoding` or `date_pattern`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is not registered with pyplot.

    Raises
    ------
    OptionError
        If the model has no STARIMA stage, or an option is unknown or invalid.
    DataError
        If the data does not match the model's.

    Examples
    --------
    >>> model = fc.fit("wind.csv", "gstar", stations="stations.csv", order=(1, 0, 0))
    >>> fc.plot.residuals(model, "wind.csv", stations="stations.csv").savefig("residuals.png")
    """
    read_options = collect_options(locals(), MODEL_INPUT_OPTIONS) | format_options
    check_fitted(model, "residuals")
    if not get_model_spec(model.name).has_starima_stage:
        raise OptionError(f"{model.name} is not of the STARIMA family.\nFit star, starima, gstar or gstarima.")
    return compute_residual_diagnostics(model, _read_record(model, data, read_options))[0]


def _build_plot_data(forecast: Any, truth: Source | None, target: str | None, sample: int) -> ForecastPlotData:
    if isinstance(forecast, xr.DataArray):
        forecast = forecast.to_dataset(name=forecast.name or "value")
    elif not isinstance(forecast, xr.Dataset):
        forecast = getattr(forecast, "forecast", None)
    if not isinstance(forecast, xr.Dataset):
        raise OptionError("There is no forecast to plot.\nPass the result of `predict` or `forecast`.")
    return ForecastPlotData.from_forecast(forecast, None if truth is None else read(truth), target, sample)


def _to_location_list(at: Any, names: np.ndarray | None) -> list[LocationSpec]:
    """Return `at` as a list of locations. Two numbers are one coordinate pair, unless both are station `names`."""
    if isinstance(at, str | Mapping) or not np.iterable(at):
        return [at]
    locations, stations = list(at), () if names is None else names.tolist()
    is_pair = len(locations) == 2 and all(isinstance(item, Real) for item in locations)
    return [locations] if is_pair and not all(str(item) in stations for item in locations) else locations


def _to_lead_indices(leads: Sequence[int] | int, horizon: int) -> np.ndarray:
    """Validate the 1-based `leads` against `horizon`, and return them as sorted 0-based indices."""
    unique_leads = np.unique(leads)
    if not (
        0 < len(unique_leads) <= _MAX_LEADS
        and unique_leads.dtype.kind in "iu"
        and 1 <= unique_leads[0] <= unique_leads[-1] <= horizon
    ):
        raise OptionError(f"leads={leads!r} is not allowed.\nPass up to {_MAX_LEADS} integers from 1 to {horizon}.")
    return unique_leads - 1


def _get_scores(result: Any) -> Scores:
    if not isinstance(scores := getattr(result, "scores", result), Scores):
        raise OptionError(
            "There are no scores to plot.\nPass the result of `compare`, or of `forecast` with a holdout."
        )
    return scores


def _resolve_target(target: str | None, labels: Collection[str]) -> str:
    """Return `target` after checking that it is in `labels`, or the first label if it is None."""
    if target is not None and target not in labels:
        raise make_unknown_name_error("target", target, labels)
    return next(iter(labels)) if target is None else target


def _read_record(model: Model, data: Source, read_options: dict[str, Any]) -> Record:
    record = drop_missing_steps(model.read(data, **read_options).record.load())
    return replace(record, geometry=model.schema.geometry)
