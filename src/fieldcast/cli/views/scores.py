"""Terminal and JSON output of `forecast`, `evaluate` and `compare`."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd

from fieldcast.core.text import format_count, format_number
from fieldcast.evaluation.metrics import specs
from fieldcast.evaluation.scores import Scores
from fieldcast.evaluation.summary import summarize_many_targets, summarize_scores, summarize_target
from fieldcast.reporting.leaderboard import Leaderboard, select_metrics, tabulate_metrics
from fieldcast.reporting.tables import Column, Part, Row, Table, to_rows

if TYPE_CHECKING:
    from fieldcast.api.ranking import Ranking

_MAX_TARGET_TABLES = 4
_HISTOGRAM_BARS = " ▁▂▃▄▅▆▇█"
_SUMMARY_SPECS = (specs.RMSE, specs.MAPE, specs.R2)


def serialize_scores(scores: Scores | None) -> dict[str, Any] | None:
    """Return the JSON content of `scores`, or None if there are none."""
    if scores is None:
        return None
    content = {
        "period": scores.period,
        "forecasts": scores.forecasts,
        "step": scores.step,
        "units": scores.units,
        "baseline": scores.baseline,
        "caveats": scores.caveats,
        "quantiles": list(scores.request.levels),
        "members": scores.request.members,
        "weighting": scores.weighting,
        "verdict": summarize_scores(scores),
    }
    if "season" in scores.breakdowns:
        content["by_season"] = scores.by("season")
    if "wavelength" in scores.breakdowns:
        content["by_wavelength"] = scores.by("wavelength").to_dataframe()
    return content | {"overall": scores.overall, "by_lead": scores.by_lead}


def serialize_ranking(ranking: "Ranking") -> dict[str, Any]:
    """Return the JSON content of `ranking`."""
    return {
        "verdict": ranking.verdict,
        "notes": ranking.notes,
        "failures": ranking.failures,
        "interrupted": ranking.interrupted,
        "ranking": ranking,
        "scores": serialize_scores(ranking.scores),
    }


def describe_ranking(ranking: "Ranking") -> Iterator[Part]:
    """Yield the verdict and the leaderboard of each target, followed by any seasonal scores and the remarks."""
    scores = ranking.scores
    yield from (_describe_test_period(scores), "")
    for target, leaderboard in Leaderboard.from_ranking(ranking, scores).items():
        yield from (*summarize_target(scores, target), "")
        yield from leaderboard.build_tables()
    yield from _build_seasonal_tables(scores)
    yield from ranking.remarks


def describe_scores(scores: Scores | None) -> Iterator[Part]:
    """Yield a table of scores by lead for each target, or one summary table if there are many targets."""
    if scores is None:
        yield "No steps were held out, so there are no scores."
        return
    yield from (_describe_test_period(scores), "")
    if len(scores.units) > _MAX_TARGET_TABLES:
        yield from _describe_many_targets(scores)
    else:
        for target in scores.units:
            yield from _describe_target(scores, target)
    yield from _build_seasonal_tables(scores)


def build_spectrum_tables(scores: Scores) -> Iterator[Table]:
    """Yield each target's ratio of forecast to observed variance by wavelength, over all leads."""
    ratios = scores.by("wavelength")["ratio"]
    for target in scores.units:
        caption = f"{target}: ratio of forecast to observed variance, by wavelength in cells"
        yield Table.from_matrix("wavelength", ratios.sel(target=target).to_pandas().T, caption)


def _describe_test_period(scores: Scores) -> str:
    count = format_count(scores.forecasts, "forecast")
    return f"{count} of {scores.period}, held out from fitting and model selection; {scores.weighting}"


def _describe_target(scores: Scores, target: str) -> Iterator[Part]:
    """Yield the RMSE of `target` by lead and its scores over all leads, followed by the verdict and notes."""
    overall = tabulate_metrics(scores, target, select_metrics(scores, target))
    by_lead = scores.by_lead["rmse"].xs(target).unstack("model")[overall.columns]
    caption = f"{target}: {specs.RMSE.format_heading(scores.units[target])} by lead, in steps of {scores.step}"
    yield Table.from_matrix("lead", pd.concat([by_lead, overall]), caption, section_starts=[len(by_lead)])
    yield from summarize_target(scores, target)
    if scores.baseline is not None:
        yield _describe_network_effect(scores, target, scores.baseline)
    yield from _iter_metric_notes(scores, target)
    if target in scores.caveats:
        yield scores.caveats[target]
    yield ""


def _describe_many_targets(scores: Scores) -> Iterator[Part]:
    """Yield one table with a few scores of each target over all leads, followed by the verdict and notes."""
    model_keys = {model: f"model {model}" for model in scores.models}  # distinct from the keys of the other columns
    rows: list[Row] = []
    section_starts = []
    for target, units in scores.units.items():
        metrics = [
            spec for spec in select_metrics(scores, target) if spec in _SUMMARY_SPECS or spec not in specs.DEFAULT_SPECS
        ]
        matrix = tabulate_metrics(scores, target, metrics).rename(columns=model_keys)
        first_row, *other_rows = to_rows(matrix.rename_axis("metric"))
        section_starts.append(len(rows))
        rows += [first_row | {"target": target, "units": units}, *other_rows]
    columns = [Column.from_text(key) for key in ("target", "units", "metric")]
    columns += [Column.from_numbers(key, model) for model, key in model_keys.items()]
    yield Table(rows, columns, "Scores over all leads (--json has each lead)", section_starts=section_starts)
    yield summarize_many_targets(scores)
    for target in scores.units:
        if scores.baseline is not None:
            yield f"{target}: {_describe_network_effect(scores, target, scores.baseline)}"
        yield from _iter_metric_notes(scores, target)
    yield from (*scores.caveats.values(), "")


def _build_seasonal_tables(scores: Scores) -> Iterator[Table]:
    if "season" not in scores.breakdowns:
        return
    for target in scores.units:
        rmse = scores.by("season")["rmse"].xs(target)
        matrix = rmse.unstack("model").loc[rmse.index.unique("season"), scores.models]
        yield Table.from_matrix("season", matrix, f"{target}: RMSE by season, {scores.weighting}")


def _describe_network_effect(scores: Scores, target: str, baseline: str) -> str:
    """Describe how the network changed the scores of its `baseline`."""
    matrix = tabulate_metrics(scores, target, _SUMMARY_SPECS)
    before, after = matrix[baseline], matrix[scores.model]
    if before.equals(after):
        return f"The network did not change the scores of {baseline}."
    changes = [
        f"{label} from {format_number(before[label])} to {format_number(after[label])}"
        for label in after.dropna().index
    ]
    return f"Relative to {baseline}, the network changed {', '.join(changes)}."


def _iter_metric_notes(scores: Scores, target: str) -> Iterator[str]:
    """Yield sentences on the data range, the interval coverage and the rank histogram of `target`, if computed."""
    values = scores.overall.xs((target, scores.model)).dropna().to_dict()
    if specs.RANGE_LOW.column in values:
        low, high = values[specs.RANGE_LOW.column], values[specs.RANGE_HIGH.column]
        yield f"As an image, {target} is scored on the range {low:g} to {high:g}."
    if specs.COVERAGE.column in values:
        nominal_percent = 100 * (scores.request.levels[-1] - scores.request.levels[0])
        coverage = values[specs.COVERAGE.column]
        yield f"The {nominal_percent:.4g}% interval of {target} covered {coverage:.1%} of the observations."
    if frequencies := [
        value for column, value in values.items() if scores.metrics[str(column)].name == specs.RANK.name
    ]:
        yield _describe_rank_histogram(target, frequencies)


def _describe_rank_histogram(target: str, frequencies: list[float]) -> str:
    sparkline = ""
    if (sys.stdout.encoding or "").lower().startswith("utf"):
        heights = [round((len(_HISTOGRAM_BARS) - 1) * frequency / max(frequencies)) for frequency in frequencies]
        sparkline = f" |{''.join(_HISTOGRAM_BARS[height] for height in heights)}|"
    return (
        f"Rank histogram of {target} among {len(frequencies) - 1} ensemble members:{sparkline} {frequencies[0]:.1%} "
        f"below all and {frequencies[-1]:.1%} above all; a calibrated ensemble gives {1 / len(frequencies):.1%}."
    )
