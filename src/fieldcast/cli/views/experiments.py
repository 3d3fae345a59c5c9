"""Terminal output of `reproduce`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from fieldcast.core.text import format_count, format_number
from fieldcast.evaluation.metrics.specs import DEFAULT_SPECS, FRAME_SPECS
from fieldcast.reporting.tables import Part, Table, to_rows

if TYPE_CHECKING:
    from fieldcast.experiments.results import Reproduction

_METRIC_LABELS = {spec.column: spec.label for spec in (*DEFAULT_SPECS, *FRAME_SPECS)}


def describe_recipes(recipes: pd.DataFrame) -> Iterator[str]:
    """Yield a paragraph on each of `recipes`: its experiment, its data and its rows."""
    for recipe in to_rows(recipes):
        yield recipe["name"]
        yield f"  {recipe['experiment']}"
        yield f"  Data: {recipe['data']}"
        yield f"  Rows: {', '.join(recipe['rows'])}"
        if recipe["request"]:
            yield "  To download it, with a Copernicus account:"
            yield from (f"    {line}" for line in recipe["request"].splitlines())
        yield ""
    yield "Next: fieldcast reproduce NAME --small --data PATH"


def describe_reproduction(result: "Reproduction") -> Iterator[Part]:
    """Yield each table of scores with its verdict, and the differences from the paper."""
    yield from (result.title, result.headline, "")
    for name, verdict in result.verdicts.items():
        yield _build_score_table(name, result.scores.loc[[name]].reset_index(), result.as_published)
        yield from (*verdict, "")
    yield "Differences from the paper:"
    yield from (f"- {difference}" for difference in result.differences)
    yield ""
    fit_count, minutes = format_count(len(result.fits), "fit"), result.fits["cpu_seconds"].sum() / 60
    yield f"{fit_count} in {minutes:.1f} CPU minutes. Scores are mean +/- standard deviation over seeds."
    yield result.headline


def _build_score_table(name: str, scores: pd.DataFrame, is_as_published: bool) -> Table:
    """Build a table with each metric of `scores` beside its published value.

    Unless `is_as_published`, the headings of published values say so, in case the table is quoted without its context.
    """
    qualifier = "" if is_as_published else " (different setup)"
    cells = {}
    for metric, metric_scores in scores.set_index("row").groupby("metric", sort=False):
        label = _METRIC_LABELS[str(metric)]
        cells[label] = metric_scores["mean"].combine(metric_scores["spread"], _format_mean_and_spread)
        if len(published := metric_scores["published"].dropna()):
            cells[f"paper's {label}{qualifier}"] = published.map("{:g}".format)  # with the paper's own precision
    return Table.from_matrix(name, pd.DataFrame(cells).reindex(scores["row"].unique()))


def _format_mean_and_spread(mean: float, spread: float) -> str:
    return f"{format_number(mean)} +/- {spread:.2g}" if spread > 0 else format_number(mean)
