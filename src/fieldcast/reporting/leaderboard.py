"""The leaderboard: models ranked by RMSE, as a DataFrame and as the tables that every output shows."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from fieldcast.core.text import format_p_value
from fieldcast.evaluation.metrics.specs import BIAS, MAE, RMSE, MetricSpec
from fieldcast.evaluation.scores import Scores
from fieldcast.model_selection.references import REFERENCE_MODELS
from fieldcast.reporting.tables import Column, Row, Table, to_rows

TIMING_HEADINGS = {"fit_seconds": "fit (s)", "predict_seconds": "predict (s)"}
_ERROR_SPECS = (RMSE, MAE, BIAS)


@dataclass(frozen=True)
class _SkillColumns:
    """The ranking's columns for the skill against `reference`."""

    reference: str

    @property
    def keys(self) -> dict[str, str]:
        """The ranking's name for each column of `Scores.skill`."""
        return {
            "skill": f"skill_{self.reference}",
            "skill_low": f"skill_{self.reference}_low",
            "skill_high": f"skill_{self.reference}_high",
            "p_value": f"p_{self.reference}",
        }

    def is_tested(self, row: Row) -> bool:
        return row["model"] != self.reference and row.get(self.keys["skill_low"]) is not None

    def format_row(self, row: Row) -> str:
        """Format the skill in percent, with its interval and p-value if the period was long enough for them."""
        skill, low, high, p_value = (row.get(key) for key in self.keys.values())
        if row["model"] == self.reference or skill is None:
            return ""
        text = f"{100 * skill:+z.1f}"
        if low is not None and high is not None:
            text += f" ({100 * low:+z.1f} to {100 * high:+z.1f}) {format_p_value(p_value, is_labeled=True)}"
        return text


def rank_models(scores: Scores, timings: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return a row per target and model, sorted by RMSE, with its place, its scores and its skill.

    `timings` is indexed by model, and has the keys of `TIMING_HEADINGS` as columns.
    """
    overall = scores.overall
    ranks = overall["rmse"].groupby("target").rank(method="min", na_option="bottom").astype(int)
    parts: list[pd.DataFrame] = [ranks.to_frame("place"), overall]
    for skill in _list_skill_columns(scores):
        parts.append(scores.skill(skill.reference)[list(skill.keys)].rename(columns=skill.keys))
    if timings is not None:
        parts.append(timings.loc[overall.index.get_level_values("model")].set_axis(overall.index))
    targets = list(scores.units)
    order = sorted(overall.index, key=lambda label: (targets.index(label[0]), ranks[label]))
    return pd.concat(parts, axis=1).loc[order].rename_axis(columns=scores.weighting)


def select_metrics(scores: Scores, target: str) -> list[MetricSpec]:
    """Return the metrics to display for `target`: RMSE, and the others that any model has a value for."""
    has_value = pd.DataFrame(scores.overall.xs(target)).notna().any()
    return [
        spec for column, spec in scores.metrics.items() if spec == RMSE or (spec.is_tabulated and has_value[column])
    ]


def tabulate_metrics(scores: Scores, target: str, metrics: Sequence[MetricSpec]) -> pd.DataFrame:
    """Return `metrics` of `target` over all leads, with a row for each label and a column for each model."""
    values = pd.DataFrame(scores.overall.xs(target))[[spec.column for spec in metrics]]
    return values.set_axis([spec.label for spec in metrics], axis=1).T


@dataclass(frozen=True)
class Leaderboard:
    """The ranked rows of one target."""

    scores: Scores
    target: str
    rows: Sequence[Row]

    @classmethod
    def from_ranking(cls, ranking: pd.DataFrame, scores: Scores) -> dict[str, "Leaderboard"]:
        """Return the leaderboard of each target in `ranking`, which is from `rank_models`."""
        rows_by_target: dict[str, list[Row]] = {}
        for row in to_rows(ranking):
            rows_by_target.setdefault(row["target"], []).append(row)
        return {target: cls(scores, target, rows) for target, rows in rows_by_target.items()}

    @property
    def is_tested(self) -> bool:
        """Whether the scored period was long enough for confidence intervals and significance tests."""
        return any(skill.is_tested(row) for skill in _list_skill_columns(self.scores) for row in self.rows)

    def build_tables(self) -> list[Table]:
        """Build the table of errors, and those of skill and of the other metrics if there are any."""
        tables = [self._build_error_table()]
        skill_columns = [
            Column(f"skill vs {skill.reference}", skill.format_row) for skill in _list_skill_columns(self.scores)
        ]
        if skill_columns := [column for column in skill_columns if any(map(column.format_row, self.rows))]:
            tables.append(self._build_skill_table(skill_columns))
        if metrics := [spec for spec in select_metrics(self.scores, self.target) if spec not in _ERROR_SPECS]:
            matrix = tabulate_metrics(self.scores, self.target, metrics)[[row["model"] for row in self.rows]]
            tables.append(Table.from_matrix("metric", matrix, "Other metrics, over all leads."))
        return tables

    def _build_error_table(self) -> Table:
        units = self.scores.units[self.target]
        columns = [Column.from_numbers("place", "rank"), Column.from_text("model")]
        columns += [Column.from_numbers(spec.column, spec.format_heading(units)) for spec in _ERROR_SPECS]
        for key, heading in TIMING_HEADINGS.items():
            if key in self.rows[0]:
                columns.append(Column.from_numbers(key, heading, "{:.2f}".format))
        caption = f"Errors of {self.target} over all leads, {self.scores.weighting}."
        return Table(self.rows, columns, caption, self._find_highlighted_row())

    def _build_skill_table(self, skill_columns: Sequence[Column]) -> Table:
        caption = "Skill: the reduction in RMSE from each reference model, in percent"
        if self.is_tested:
            caption += ", with its 95% block-bootstrap interval and unadjusted Diebold-Mariano p-value."
        else:
            caption += ". The period is too short for a confidence interval or a significance test."
        return Table(self.rows, [Column.from_text("model"), *skill_columns], caption, self._find_highlighted_row())

    def _find_highlighted_row(self) -> int | None:
        return next((index for index, row in enumerate(self.rows) if row["model"] == self.scores.model), None)


def _list_skill_columns(scores: Scores) -> list[_SkillColumns]:
    return [_SkillColumns(name) for name in REFERENCE_MODELS if name in scores.models]
