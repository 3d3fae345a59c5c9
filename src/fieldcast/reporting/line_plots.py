"""Plots of scores, fan charts, calibration and training curves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from fieldcast.reporting.style import (
    ACCENT_COLOR,
    MUTED_COLOR,
    PAGE_WIDTH,
    TEXT_COLOR,
    NotebookFigure,
    truncate_label,
    use_plot_style,
)

_REFERENCE_COLORS = ("#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255")
_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_BARS = 24


@use_plot_style()
def draw_scores_by_lead(scores: pd.DataFrame, model: str, label: str, step: str) -> NotebookFigure:
    """Plot `scores`, indexed by lead with a column per model, and highlight `model`.

    The y axis includes zero, so that small differences are not exaggerated.
    """
    figure = NotebookFigure(PAGE_WIDTH * 0.8, max(3.3, 0.22 * scores.shape[1]))
    axis, other_models = figure.subplots(), [name for name in scores if name != model]
    lines: dict[str, Artist] = {}
    for name in scores.mean().sort_values(ascending=False).index:
        style: dict[str, Any] = {"color": ACCENT_COLOR, "linewidth": 2.4, "zorder": 3}
        if name != model:
            index = other_models.index(name)
            style = {
                "color": _REFERENCE_COLORS[index % len(_REFERENCE_COLORS)],
                "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)],
                "linewidth": 1.3,
            }
        (lines[name],) = axis.plot(scores[name], marker="o", markersize=3 if len(scores) <= 30 else 0, **style)
    axis.set(xlabel=f"lead, in steps of {step}", ylabel=label)
    axis.axhline(0, linewidth=0).sticky_edges.y.append(0)
    axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axis.grid(axis="y")
    axis.legend(lines.values(), map(truncate_label, lines), loc="upper left", bbox_to_anchor=(1.01, 1))
    return figure


@use_plot_style()
def draw_skill(skills: Mapping[str, pd.DataFrame], model: str) -> NotebookFigure:
    """Plot each model's skill and its confidence interval against each reference.

    `skills` maps a reference to a table of `rmse`, `skill`, `skill_low` and `skill_high` by model. Skill below -100% is
    marked at the edge.
    """
    names = next(iter(skills.values()))["rmse"].sort_values(kind="stable").index
    figure = NotebookFigure(PAGE_WIDTH if len(skills) > 1 else PAGE_WIDTH * 0.7, 1 + 0.26 * len(names))
    axes, rows = figure.subplots(1, len(skills), sharey=True, squeeze=False)[0], np.arange(len(names))
    colors = np.where(names == model, ACCENT_COLOR, MUTED_COLOR)
    for axis, (reference, skill) in zip(axes, skills.items(), strict=True):
        intervals = skill.drop(reference).reindex(names)[["skill", "skill_low", "skill_high"]]
        values, low, high = intervals.clip(lower=-1).to_numpy().T
        axis.axvline(0, color=TEXT_COLOR, linewidth=0.7)
        axis.hlines(rows, low, high, colors=colors.tolist(), linewidth=2)
        for marker, selected in (("o", values > -1), ("<", values <= -1)):
            axis.scatter(values[selected], rows[selected], 30, colors[selected], marker=marker, zorder=3)
        axis.set(title=f"Against {truncate_label(reference)}", xlabel="skill")
        axis.locator_params("x", nbins=5)
        axis.xaxis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{round(100 * fraction, 6):zg}%"))
        axis.grid(axis="x")
    axes[0].set_yticks(rows, [truncate_label(name) for name in names], parse_math=False, size=9)
    axes[0].set_ylim(len(rows) - 0.4, -0.6)
    return figure


@use_plot_style()
def draw_location_bars(values: pd.Series, label: str) -> NotebookFigure:
    """Plot the largest `values` as bars in descending order, for locations without coordinates."""
    largest = values.dropna().nlargest(_MAX_BARS)
    figure = NotebookFigure(PAGE_WIDTH * 0.8, 0.8 + 0.24 * len(largest))
    axis = figure.subplots()
    axis.barh(range(len(largest)), largest, color=ACCENT_COLOR)
    axis.set_yticks(range(len(largest)), [truncate_label(name) for name in largest.index], parse_math=False)
    truncation_note = ""
    if len(largest) < values.count():
        truncation_note = f", at the {len(largest)} of {values.count()} locations where it is largest"
    axis.set(xlabel=label + truncation_note, ylim=(len(largest) - 0.4, -0.6))
    return figure


@dataclass(frozen=True, eq=False)
class FanChartData:
    """The forecast and observations at one location, indexed by the time since initialization."""

    title: str
    forecast: pd.Series
    observed: pd.Series
    quantiles: Mapping[float, np.ndarray]


@use_plot_style()
def draw_fan_charts(fans: Sequence[FanChartData], label: str, time_label: str, is_circular: bool) -> NotebookFigure:
    """Plot a fan chart for each of `fans`, with bands between symmetric pairs of quantiles.

    If `is_circular`, values are drawn as markers, because a line would jump at 360 degrees.
    """
    columns = min(len(fans), 2)
    rows = ceil(len(fans) / columns)
    height = 0.8 + 2.1 * rows
    figure = NotebookFigure(PAGE_WIDTH, height) if columns > 1 else NotebookFigure(PAGE_WIDTH * 0.8, height + 0.5)
    axes = figure.subplots(rows, columns, sharex=True, squeeze=False).ravel()
    for axis in axes[len(fans) :]:
        axis.remove()
    legend_handles: dict[str, Artist] = {}
    for axis, fan in zip(axes, fans, strict=False):
        legend_handles |= _draw_fan_chart(axis, fan, is_circular)
    figure.supxlabel(time_label, size=9)
    figure.supylabel(label, size=9)
    figure.legend(legend_handles.values(), legend_handles, loc="outside upper right", ncols=min(len(legend_handles), 6))
    return figure


def _draw_fan_chart(axis: Axes, fan: FanChartData, is_circular: bool) -> dict[str, Artist]:
    line_style, leads, levels = "" if is_circular else "-", fan.forecast.index.to_numpy(), sorted(fan.quantiles)
    legend_handles: dict[str, Artist] = {}
    if fan.observed.count():
        (legend_handles["observed"],) = axis.plot(
            fan.observed, f".{line_style}", color=TEXT_COLOR, linewidth=1, markersize=3, zorder=4
        )
    (legend_handles["forecast"],) = axis.plot(
        fan.forecast, f".{line_style}", color=ACCENT_COLOR, linewidth=1.8, markersize=4, zorder=3
    )
    pairs = list(zip(levels[: len(levels) // 2], levels[::-1], strict=False))
    for (low, high), intensity in zip(pairs, np.linspace(0.17, 0.45, len(pairs)), strict=True):
        color = tuple(1 - intensity * (1 - np.array([0.12, 0.37, 0.66])))
        band, name = (fan.quantiles[low], fan.quantiles[high]), f"{100 * low:g} to {100 * high:g}%"
        if len(leads) > 1:
            legend_handles[name] = axis.fill_between(leads, *band, color=color, linewidth=0)
        else:
            legend_handles[name] = axis.vlines(leads, *band, colors=[color], linewidth=9)
    axis.axvline(0, color=MUTED_COLOR, linewidth=0.7, linestyle=":")
    axis.set_title(fan.title, loc="left", size=9)
    axis.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 3, 5, 6, 10]))
    if is_circular:
        axis.set(ylim=(0, 360), yticks=range(0, 361, 90))
    return legend_handles


@use_plot_style()
def draw_calibration(coverage: pd.DataFrame, step: str) -> NotebookFigure:
    """Plot observed against nominal `coverage`, which is indexed by lead with a column per nominal level."""
    figure = NotebookFigure(PAGE_WIDTH * 0.85, 3.4)
    overall, by_lead = figure.subplots(1, 2, width_ratios=[1, 1.5])
    overall.plot([0, 1], [0, 1], color=MUTED_COLOR, linewidth=0.8, linestyle="--")
    overall.plot(coverage.mean(), "o-", color=ACCENT_COLOR, markersize=4, clip_on=False)
    overall.text(0.04, 0.95, "too wide", color=MUTED_COLOR, va="top")
    overall.text(0.96, 0.04, "too narrow", color=MUTED_COLOR, ha="right")
    overall.set(xlim=(0, 1), box_aspect=1, xlabel="nominal coverage", ylabel="observed coverage", title="All leads")
    overall.xaxis.set_major_formatter(PercentFormatter(1))
    for nominal, color in zip(coverage.columns[::-1], (ACCENT_COLOR, *_REFERENCE_COLORS), strict=False):
        by_lead.axhline(nominal, color=color, linewidth=0.8, linestyle="--")
        by_lead.plot(coverage[nominal], ".-", color=color, label=f"{nominal:.0%}", clip_on=False)
    by_lead.set(xlabel=f"lead, in steps of {step}", title="By lead (dashed: nominal)")
    by_lead.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    by_lead.legend(loc="upper left", bbox_to_anchor=(1.01, 1), title="interval")
    for axis in (overall, by_lead):
        axis.set_ylim(0, 1)
        axis.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


@use_plot_style()
def draw_training_curves(curves: Mapping[str, np.ndarray]) -> NotebookFigure:
    """Plot `curves` of (step, validation loss), on separate axes because loss units differ between networks."""
    columns = min(len(curves), 3)
    rows = ceil(len(curves) / columns)
    figure = NotebookFigure(PAGE_WIDTH if columns > 1 else PAGE_WIDTH * 0.65, 2.7 * rows)
    for index, (name, curve) in enumerate(curves.items(), 1):
        axis, best = figure.add_subplot(rows, columns, index), curve[np.nanargmin(curve[:, 1])]
        axis.plot(*curve.T, ".-", color=ACCENT_COLOR, markersize=4)
        axis.plot(*best, "o", color=TEXT_COLOR, fillstyle="none", markersize=10, label=f"selected: step {best[0]:.0f}")
        axis.set(title=truncate_label(name), xlabel="optimizer step", ylabel="validation loss")
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        center = np.mean(axis.get_ylim())
        # Span at least +/- 2%, so that a negligible change in the loss appears flat.
        axis.update_datalim([(best[0], center * 0.98), (best[0], center * 1.02)])
        axis.autoscale()
        axis.legend()
    return figure
