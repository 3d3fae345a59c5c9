"""The diagnostic figure of a model of the STARIMA family: correlograms and a Q-Q plot."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from fieldcast.core.record import Record
from fieldcast.forecasters.starima.diagnostics.descriptive import sample_varying_locations, standardize_columns
from fieldcast.identification.residual_diagnostics import DiagnosticTests, ResidualAnalysis
from fieldcast.inference.model import FittedModel
from fieldcast.reporting.style import (
    NotebookFigure,
    truncate_label,
    use_plot_style,
)
from fieldcast.runtime.memory import limit_blas_threads

_MAX_PLOTTED_TARGETS = 4
_MAX_PLOTTED_VALUES = 2**20
_QQ_POINT_COUNT = 400
_SIGNIFICANT_COLOR, _INSIGNIFICANT_COLOR, _BAND_COLOR = "#1f4e8c", "#9db4d3", "0.88"


@limit_blas_threads()
def compute_residual_diagnostics(model: FittedModel, record: Record) -> tuple[NotebookFigure, pd.DataFrame]:
    """Return the figure and the residual tests of `identify`, for the first targets of `model`."""
    analysis = ResidualAnalysis.from_model(model, record, DiagnosticTests(lags=None, classical=False))
    tables = analysis.build_diagnostic_tables(_MAX_PLOTTED_TARGETS)
    return plot_diagnostics(analysis, tables.correlogram, tables.residual_correlogram), tables.residual_tests


@use_plot_style()
def plot_diagnostics(
    analysis: ResidualAnalysis, correlogram: pd.DataFrame, residual_correlogram: pd.DataFrame
) -> NotebookFigure:
    """Plot the STACF and STPACF of the data, and the STACF and Q-Q plot of the residuals, for the first targets."""
    targets = analysis.targets[:_MAX_PLOTTED_TARGETS]
    spatial_lags = correlogram["spatial_lag"].nunique()
    figure = NotebookFigure(2.3 * spatial_lags + 3.3, 5 * len(targets))
    blocks = figure.subfigures(len(targets), 1, squeeze=False)[:, 0]
    for target, (name, block) in enumerate(zip(targets, blocks, strict=True)):
        block.suptitle(f"{truncate_label(name)}: {analysis.model.name} {analysis.forecaster.orders}")
        left, right = block.subfigures(1, 2, width_ratios=[2.3 * spatial_lags + 0.6, 2.7])
        data_rows, residual_rows = (frame[frame["variable"] == name] for frame in (correlogram, residual_correlogram))
        rows = {
            "STACF": (data_rows, "stacf"),
            "STPACF": (data_rows, "stpacf"),
            "residual STACF": (residual_rows, "stacf"),
        }
        _draw_correlogram_rows(left, rows)
        _draw_qq_plot(right.subplots(), _sample_residuals(analysis.residuals[:, target]))
    return figure


def _sample_residuals(residuals: np.ndarray) -> np.ndarray:
    """Return the standardized `residuals`, (step, location), of a sample of the locations as one flat array."""
    locations = sample_varying_locations(residuals, max(1, _MAX_PLOTTED_VALUES // len(residuals)))
    values = standardize_columns(residuals[:, locations])
    return values[~np.isnan(values)]


def _draw_correlogram_rows(figure: SubFigure, rows: Mapping[str, tuple[pd.DataFrame, str]]) -> None:
    spatial_lags = max(frame["spatial_lag"].nunique() for frame, _ in rows.values())
    axes = figure.subplots(len(rows), spatial_lags, sharex=True, sharey="row", squeeze=False)
    for axis in axes.flat:
        axis.use_sticky_edges = False
    for row, (label, (frame, column)) in zip(axes, rows.items(), strict=True):
        row[0].set_ylabel(label)
        for axis, (_, group) in zip(row, frame.groupby("spatial_lag"), strict=True):
            _draw_correlation_bars(axis, group["time_lag"], group[column], group[f"{column}_band"])
    for spatial_lag, (top, bottom) in enumerate(zip(axes[0], axes[-1], strict=True)):
        top.set_title(f"spatial lag {spatial_lag}", fontsize="medium")
        bottom.set_xlabel("time lag (grey: 95% band)")
        bottom.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _draw_correlation_bars(axis: Axes, lags: pd.Series, values: pd.Series, band: pd.Series) -> None:
    axis.bar(lags, 2 * band, bottom=-band, width=1, color=_BAND_COLOR)
    axis.bar(lags, values, width=0.5, color=np.where(values.abs() > band, _SIGNIFICANT_COLOR, _INSIGNIFICANT_COLOR))
    axis.axhline(0, color="0.3", linewidth=0.6)
    axis.set_xlim(0.5, lags.max() + 0.5)


def _draw_qq_plot(axis: Axes, sample: np.ndarray) -> None:
    """Draw a normal Q-Q plot of `sample`, with points evenly spaced on the normal scale to resolve the tails."""
    ranks = np.arange(len(sample))
    normal_quantiles = ndtri((ranks + 0.5) / len(sample))
    positions = np.linspace(normal_quantiles.min(initial=0), normal_quantiles.max(initial=0), _QQ_POINT_COUNT)
    indices = np.unique(np.searchsorted(normal_quantiles, positions))
    indices = indices[indices < len(sample)]
    axis.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
    axis.plot(normal_quantiles[indices], np.sort(sample)[indices], ".", color=_SIGNIFICANT_COLOR, markersize=3)
    axis.set(xlabel="normal quantile", ylabel="standardized residual", box_aspect=1)
    axis.set_title("residual Q-Q", fontsize="medium")
