"""The HTML report of `forecast`."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.core.errors import FieldcastError, format_list, summarize_exception
from fieldcast.core.record import Record
from fieldcast.core.text import format_count
from fieldcast.evaluation.scores import Scores
from fieldcast.inference.model import FittedModel
from fieldcast.inference.request import PredictOptions, find_next_origin
from fieldcast.reporting.forecast_figures import MapLayerSet, plot_fan_charts, plot_location_errors
from fieldcast.reporting.holdout_diagnostics import (
    FAN_INTERVAL_SETS,
    ErrorMapAccumulator,
    compute_coverage,
    get_training_curves,
    predict_at_origin,
    read_observation_window,
    to_quantile_levels,
    try_interval_sets,
)
from fieldcast.reporting.html_page import Block, ImageBlock, ListBlock, SliderBlock, TableBlock, TextBlock
from fieldcast.reporting.leaderboard import rank_models
from fieldcast.reporting.line_plots import draw_calibration, draw_training_curves
from fieldcast.reporting.maps import MapPanel
from fieldcast.reporting.model_tables import build_candidate_table, build_residual_test_table
from fieldcast.reporting.plot_data import ForecastPlotData
from fieldcast.reporting.report_builder import (
    MAX_TARGETS,
    ReportBuilder,
    build_verdict_blocks,
    format_horizon,
    format_period,
)
from fieldcast.reporting.residual_plots import compute_residual_diagnostics
from fieldcast.reporting.style import truncate_label
from fieldcast.reporting.tables import Table
from fieldcast.runtime.atomic_write import PathLike
from fieldcast.training.config import FitConfig
from fieldcast.training.data import TrainingData

_MAX_OPTION_LENGTH = 200  # characters: enough for all the candidates of auto
_MAX_SLIDER_FRAMES = 24
_KRIGING_NOTE = "The kriged surface is interpolated from the stations, ignores terrain and sea, and is not scored."
_REGIONAL_MEAN_NOTE = "A regional mean covers the locations in the region that have a forecast."
_NO_HOLDOUT_NOTE = "No steps were held out, so this forecast has no scores. Set `holdout` above 0 to evaluate it."


class ForecastReport:
    """The HTML report of a forecast, built in three stages.

    Pass `error_accumulator` to the backtest, call `add_holdout_sections` before the refit, and then call `write`.
    """

    def __init__(self, config: FitConfig, data: TrainingData, regions: Any) -> None:
        self.config, self.data, self.regions = config, data, regions
        self.error_accumulator = ErrorMapAccumulator(config.spec.name)
        self.amount_targets: set[str] = set()  # targets that were often zero in their median-error forecast
        self.builder = ReportBuilder([label for variable in data.schema.targets for label in variable.labels])

    def add_holdout_sections(self, model: FittedModel, scores: Scores) -> None:
        """Add the sections that need `model` as it was before the refit on the holdout."""
        self.builder.add_per_target("A typical forecast", self._build_median_case_blocks, model, scores)
        self.builder.add_blocks("Calibration", self._build_calibration_blocks, model)

    def write(
        self, path: PathLike, model: FittedModel, scores: Scores | None, notes: Sequence[str], command: str | None
    ) -> None:
        """Add the remaining sections for the final `model`, and write the report to `path`."""
        builder, config, data = self.builder, self.config, self.data
        forecast, observed = _predict_first_clip(data, model)
        if scores is None:
            builder.sections["Verdict"].append(ListBlock([_NO_HOLDOUT_NOTE], "verdict"))
        else:
            builder.add_blocks("Verdict", build_verdict_blocks, scores)
            builder.add_scores(scores, rank_models(scores))
            builder.add_per_target("Error by location", self._build_error_map_blocks, forecast, scores)
        if config.spec.selects_models:
            builder.add_blocks("What auto chose", _build_selection_blocks, model)
            notes = [note for note in notes if note not in model.notes]
        builder.add_per_target("The forecast", self._build_forecast_blocks, forecast, observed)
        builder.add_blocks("Training", _build_training_blocks, model)
        if config.spec.has_starima_stage:
            builder.add_blocks("Residuals", _build_residual_blocks, model, data.record)
        builder.add_blocks("The model", _build_stage_blocks, model)
        builder.add_blocks("Reproduce it", _build_option_blocks, model, config.explicit_options)
        names = [str(variable.attrs.get("long_name") or variable.name) for variable in data.schema.targets]
        title = f"Forecast of {truncate_label(format_list(names, 4), 100)}"
        builder.build_page(title, self._build_metadata(model, forecast), notes, command).write(path)

    def _build_metadata(self, model: FittedModel, forecast: xr.Dataset) -> dict[str, str]:
        geometry, plot_data = model.schema.geometry, ForecastPlotData.from_forecast(forecast, None, None)
        count = format_count(geometry.size, "station") if geometry.size > 1 else "one series"
        return {
            "Model": model.name,
            "Starts from": plot_data.init_time_label,
            "Leads": format_horizon(model.horizon, model.schema.time_axis.step_label),
            "Locations": " × ".join(map(str, geometry.shape)) + " cells" if geometry.is_grid else count,  # noqa: RUF001
            "Data": format_period(model.period) if self.data.samples is None else f"{self.data.record.n_clips:,} clips",
        }

    def _build_median_case_blocks(self, model: FittedModel, scores: Scores, target: str) -> Iterator[Block]:
        """Yield plots of the held-out forecast of `target` that has the median error."""
        target_index = self.builder.targets.index(target)
        origin, candidate_count = self.error_accumulator.find_median_origin(scores.losses, target_index)
        record, geometry = self.data.record, model.schema.geometry
        observed = read_observation_window(model.schema, record, origin, model.horizon)
        forecast = predict_at_origin(model, record, origin, with_quantiles=not geometry.is_grid)
        plot_data = ForecastPlotData.from_forecast(forecast, observed, target)
        if plot_data.scale_type == "amount":
            self.amount_targets.add(target)
        candidates = f"the {candidate_count:,} scored forecasts"
        if candidate_count < scores.forecasts:
            candidates += " whose outcome varied and was mostly observed"
        special_cases = {1: "is the only one to show", 2: f"is the worse of {candidates}"}
        rank = special_cases.get(candidate_count, f"has the median error of {candidates}: about half did better")
        yield TextBlock(f"The forecast from {plot_data.init_time_label} {rank}.")
        if layers := MapLayerSet.from_plot_data(plot_data):
            description = f"Observation, forecast and error of {target}"
            yield _build_slider(
                plot_data, layers.build_comparison_panels, description, "Observation and forecast share"
            )
        if not (layers and geometry.is_grid):
            yield _build_fan_block(plot_data)

    def _build_error_map_blocks(self, forecast: xr.Dataset, scores: Scores, target: str) -> Iterator[Block]:
        plot_data = ForecastPlotData.from_forecast(forecast, None, target)
        if plot_data.geometry.size > 1:
            rmse, bias = self.error_accumulator.compute_error_maps(self.builder.targets.index(target))
            figure = plot_location_errors(plot_data, rmse, bias)
            caption = f"Errors of {scores.model} over all leads of {format_count(scores.forecasts, 'scored forecast')}."
            if plot_data.geometry.has_coordinates.any() and np.isnan(rmse).any():
                caption += " Gray locations were never scored."
            yield ImageBlock.from_figure(figure, f"The error of {target} at each location", caption)

    def _build_forecast_blocks(self, forecast: xr.Dataset, observed: xr.Dataset, target: str) -> Iterator[Block]:
        plot_data = ForecastPlotData.from_forecast(forecast, observed, target)
        if self.data.samples is not None:
            yield TextBlock(f"This is the first of the {len(self.data.samples):,} clips that were forecast.")
        if layers := MapLayerSet.from_plot_data(plot_data, self.regions):
            kriged = layers.can_krige(plot_data)
            notes = [_KRIGING_NOTE] if kriged else []
            if layers.regions:
                notes.append(_REGIONAL_MEAN_NOTE)
            build_panels = partial(
                layers.build_forecast_panels, kriged=kriged, include_last_observed=not (kriged and layers.regions)
            )
            yield _build_slider(plot_data, build_panels, f"The forecast of {target}", "The maps share", *notes)
        yield _build_fan_block(plot_data)

    def _build_calibration_blocks(self, model: FittedModel) -> Iterator[Block]:
        if all(variable.is_circular for variable in model.schema.targets):
            return
        origins = np.concatenate(self.error_accumulator.origins)
        try:
            coverage_tables, count = compute_coverage(model, self.data.record, origins)
        except FieldcastError as error:
            yield TextBlock(f"The model gives no intervals to check. {summarize_exception(error)}.")
            return
        boundary_note = " An observation on an interval's bound counts as covered, which inflates coverage at zero."
        for target in list(coverage_tables)[:MAX_TARGETS]:
            if len(self.builder.targets) > 1:
                yield TextBlock(target, "heading")
            coverage = coverage_tables[target]
            nominal = format_list(f"{fraction:.0%}" for fraction in coverage.columns)
            empirical = format_list(f"{fraction:.0%}" for fraction in coverage.mean())
            caption = (
                f"From {count:,} held-out forecasts. The central {nominal} intervals covered {empirical} of the "
                "observations."
            )
            if target in self.amount_targets:
                caption += boundary_note
            figure = draw_calibration(coverage, model.schema.time_axis.step_label)
            yield ImageBlock.from_figure(figure, f"Observed against nominal coverage for {target}", caption)


def _predict_first_clip(data: TrainingData, model: FittedModel) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the first clip's forecast, with fan chart quantiles if available, and the preceding observations."""
    clip = next(data.source.iter_clips())

    def predict_intervals(intervals: Sequence[float]) -> xr.Dataset:
        return model.predict_record(
            clip, PredictOptions(horizon=model.horizon, quantiles=to_quantile_levels(intervals)), None
        )

    origin = find_next_origin(clip, model.forecaster.min_history, model.history, model.horizon)
    forecast = try_interval_sets(predict_intervals, (*FAN_INTERVAL_SETS, ()))
    return forecast, read_observation_window(model.schema, clip, origin, model.horizon)


def _build_slider(
    plot_data: ForecastPlotData,
    build_panels: Callable[[ForecastPlotData], list[MapPanel]],
    description: str,
    scale_subject: str,
    *notes: str,
) -> SliderBlock:
    """Build a slider over the panels from `build_panels`, with a caption that explains their colors."""
    subsampled = plot_data.subsample_leads(_MAX_SLIDER_FRAMES)
    panels = build_panels(subsampled)
    sentences = [f"{scale_subject} one color scale, which is the same at every lead."]
    if plot_data.scale_type == "amount":
        sentences.append(f"White is below {panels[0].scale.edges[1]:g}, and the scale is logarithmic.")
    if any(panel.layer.has_missing_values(panel.values) for panel in panels):
        sentences.append("Gray is missing.")
    if any(any(panel.scale.is_clipped) for panel in panels):
        sentences.append("An arrow on a colorbar marks out-of-range values.")
    if len(subsampled.times) < len(plot_data.times):
        sentences.append(f"{len(subsampled.times)} of the {len(plot_data.times)} leads are shown.")
    caption = " ".join([*sentences, *notes])
    return SliderBlock.from_panels(panels, subsampled.captions, description, caption)


def _build_fan_block(plot_data: ForecastPlotData) -> ImageBlock:
    locations = plot_data.select_representative_locations()
    caption = "The model gives no intervals here."
    if plot_data.quantiles:
        caption = "The bands are between quantiles of the forecast."
    if len(locations) > 1:
        caption = f"Locations range from a low forecast to a high one, each on its own scale. {caption}"
    figure = plot_fan_charts(plot_data, locations)
    return ImageBlock.from_figure(figure, f"The forecast of {plot_data.label} through time", caption)


def _build_selection_blocks(model: FittedModel) -> Iterator[Block]:
    """Yield the notes and the candidate table of an `auto` model."""
    yield ListBlock(model.notes)
    if (candidates := model.get_candidate_table()) is not None and len(candidates):
        yield TableBlock(build_candidate_table(candidates))


def _build_stage_blocks(model: FittedModel) -> Iterator[Block]:
    yield TableBlock(Table.from_frame(model.stages(), "The stages of the pipeline, outermost first."))


def _build_training_blocks(model: FittedModel) -> Iterator[Block]:
    if curves := get_training_curves(model):
        caption = "Loss on the validation steps, which precede the holdout. The ring marks the selected weights."
        yield ImageBlock.from_figure(draw_training_curves(curves), "Validation loss by optimizer step", caption)


def _build_residual_blocks(model: FittedModel, record: Record) -> Iterator[Block]:
    figure, tests = compute_residual_diagnostics(model, record)
    caption = (
        "Space-time autocorrelation (STACF) and partial autocorrelation (STPACF) of the series that the statistical "
        "model fits, and the STACF of its residuals. A dark bar is outside the 95% confidence band."
    )
    yield ImageBlock.from_figure(figure, "STACF, STPACF and residuals", caption)
    yield TableBlock(build_residual_test_table(tests))


def _build_option_blocks(model: FittedModel, user_options: Container[str]) -> Iterator[Block]:
    """Yield the options that the fit resolved automatically.

    One of `user_options` is included only if the fit changed it, as `auto` narrows its candidates.
    """
    formatted = {name: repr(value) for name, value in model.forecaster.resolved_options.items()}
    inferred = {
        name: text
        for name, text in formatted.items()
        if name not in user_options or text != repr(model.options.get(name))
    }
    if assignments := [f"{name}={text}" for name, text in inferred.items() if len(text) <= _MAX_OPTION_LENGTH]:
        yield TextBlock(
            "The fit chose these options automatically. Under a time budget, another run may choose others."
        )
        yield TextBlock(", ".join(assignments), "code")
