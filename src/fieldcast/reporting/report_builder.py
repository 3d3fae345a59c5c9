"""The report builder, and the score sections that all reports share."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd

from fieldcast.core.errors import format_failure, format_list
from fieldcast.core.text import format_count
from fieldcast.evaluation.scores import Scores
from fieldcast.evaluation.summary import summarize_scores
from fieldcast.model_selection.references import REFERENCE_MODELS
from fieldcast.reporting.html_page import Block, HtmlPage, ImageBlock, ListBlock, TableBlock, TextBlock
from fieldcast.reporting.leaderboard import Leaderboard
from fieldcast.reporting.line_plots import draw_scores_by_lead, draw_skill
from fieldcast.reporting.style import NotebookFigure, suppress_glyph_warnings, truncate_label
from fieldcast.reporting.tables import Table

MAX_TARGETS = 4
_SECTIONS = (
    "Verdict",
    "Leaderboard",
    "What auto chose",
    "Error by lead",
    "A typical forecast",
    "Error by location",
    "The forecast",
    "Calibration",
    "Training",
    "Residuals",
    "The model",
    "Notes",
    "Reproduce it",
)

type BlockFactory = Callable[..., Iterable[Block]]


@dataclass
class ReportBuilder:
    """A report under construction. A block factory that raises is replaced by a warning, and the rest is unaffected."""

    targets: Sequence[str]
    sections: dict[str, list[Block]] = field(default_factory=lambda: {heading: [] for heading in _SECTIONS})

    def add_blocks(self, heading: str, factory: BlockFactory, *arguments: Any) -> None:
        """Append the blocks of `factory(*arguments)` to the section `heading`."""
        self.sections[heading] += self._collect_blocks(heading, partial(factory, *arguments))

    def add_per_target(self, heading: str, factory: BlockFactory, *arguments: Any) -> None:
        """Append the blocks of `factory(*arguments, target)` for each of the first `MAX_TARGETS` targets."""
        for target in self.targets[:MAX_TARGETS]:
            if blocks := self._collect_blocks(heading, partial(factory, *arguments, target)):
                if len(self.targets) > 1:
                    self.sections[heading].append(TextBlock(target, "heading"))
                self.sections[heading] += blocks

    def add_scores(self, scores: Scores, ranking: pd.DataFrame) -> None:
        """Add the leaderboard and the error by lead. `ranking` is from `rank_models`."""
        self.add_per_target("Leaderboard", _build_leaderboard_blocks, Leaderboard.from_ranking(ranking, scores))
        if remaining_targets := list(self.targets[MAX_TARGETS:]):
            rmse = scores.overall["rmse"].unstack("model").loc[remaining_targets, scores.models]
            self.sections["Leaderboard"] += [
                TextBlock("The RMSE of the other targets", "heading"),
                TableBlock(Table.from_matrix("target", rmse)),
            ]
        self.add_per_target("Error by lead", _build_lead_error_blocks, scores)

    def build_page(self, title: str, metadata: dict[str, str], notes: Sequence[str], command: str | None) -> HtmlPage:
        """Add `notes` and `command` to their sections, and return the page."""
        if remaining_targets := self.targets[MAX_TARGETS:]:
            omitted = format_list(remaining_targets, 12)
            notes = [*notes, f"Only the first {MAX_TARGETS} targets are drawn, which omits {omitted}."]
        if notes:
            self.sections["Notes"].append(ListBlock(notes))
        if command:
            self.sections["Reproduce it"].insert(0, TextBlock(command, "code"))
        return HtmlPage(title, metadata, self.sections)

    @staticmethod
    def _collect_blocks(heading: str, factory: Callable[[], Iterable[Block]]) -> list[Block]:
        """Return the blocks that `factory` yields, followed by a warning block if it raises."""
        blocks: list[Block] = []
        try:
            with suppress_glyph_warnings():
                blocks.extend(factory())
        except Exception as error:  # no plotting failure should discard the forecast or the rest of the page
            reason = format_failure(error)
            logging.getLogger("fieldcast").warning('"%s" could not be drawn in the report. %s', heading, reason)
            blocks.append(TextBlock(f"This part could not be drawn. {reason}", "warning"))
        return blocks


def build_verdict_blocks(scores: Scores) -> list[Block]:
    """Build the summary of `scores`, and a sentence on the period that they cover."""
    count = format_count(scores.forecasts, "forecast")
    return [
        ListBlock(summarize_scores(scores), "verdict"),
        TextBlock(f"Based on {count} of {format_period(scores.period)}, a period held out from fitting."),
    ]


def format_period(period: str) -> str:
    """Return `period` without times of day if both of its ends are at midnight."""
    return period.replace(" 00:00", "") if period.count(" 00:00 ") and period.endswith(" 00:00") else period


def format_horizon(horizon: int, step: str) -> str:
    return f"{format_count(horizon, 'step')} of {step}"


def select_references(scores: Scores, target: str) -> list[str]:
    """Return the reference models for the skill of `target`, simplest first."""
    rmse = scores.overall["rmse"].xs(target)
    usable = [name for name in scores.models if (scores.is_selected or name != scores.model) and rmse[name] > 0]
    return [name for name in REFERENCE_MODELS if name in usable] or usable[:1] or [scores.model]


def plot_skill(scores: Scores, target: str, references: Sequence[str]) -> NotebookFigure:
    return draw_skill({name: pd.DataFrame(scores.skill(name).xs(target)) for name in references}, scores.model)


def plot_scores_by_lead(scores: Scores, target: str, score: str = "rmse") -> NotebookFigure:
    """Plot each model's `score` for `target` against the lead."""
    table = pd.Series(scores.by_lead[score].xs(target)).unstack("model")[scores.models].dropna(axis=1, how="all")
    label = scores.metrics[score].format_heading(truncate_label(scores.units[target]))
    return draw_scores_by_lead(table, scores.model, f"{label}, {scores.weighting}", scores.step)


def _build_leaderboard_blocks(leaderboards: Mapping[str, Leaderboard], target: str) -> Iterator[Block]:
    """Yield the tables of `target`, the reasons for its undefined scores, and its skill plot."""
    leaderboard = leaderboards[target]
    scores = leaderboard.scores
    yield from map(TableBlock, leaderboard.build_tables())
    if target in scores.caveats:
        yield TextBlock(scores.caveats[target])
    if leaderboard.is_tested:
        figure = plot_skill(scores, target, select_references(scores, target))
        caption = "Skill with its 95% confidence interval. Positive is better. Both are clipped at -100%."
        yield ImageBlock.from_figure(figure, f"Each model's skill for {target}", caption)


def _build_lead_error_blocks(scores: Scores, target: str) -> Iterator[Block]:
    caption = f"Each point is over {scores.forecasts:,} forecasts. Lower is better."
    yield ImageBlock.from_figure(plot_scores_by_lead(scores, target), f"Each model's RMSE of {target} by lead", caption)
