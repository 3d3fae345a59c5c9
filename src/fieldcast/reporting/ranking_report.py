"""The HTML report of `compare`."""

from collections.abc import Mapping, Sequence

import pandas as pd

from fieldcast.core.errors import format_list
from fieldcast.evaluation.scores import Scores
from fieldcast.reporting.html_page import HtmlPage, TextBlock
from fieldcast.reporting.report_builder import ReportBuilder, build_verdict_blocks, format_horizon, format_period
from fieldcast.reporting.style import truncate_label


def build_ranking_report(
    ranking: pd.DataFrame, scores: Scores, failures: Mapping[str, str], notes: Sequence[str], command: str | None
) -> HtmlPage:
    """Build the page for `ranking`, which is from `rank_models`. `failures` has the reason for each unranked model."""
    builder = ReportBuilder(list(scores.units))
    builder.add_blocks("Verdict", build_verdict_blocks, scores)
    for name, reason in failures.items():
        builder.sections["Verdict"].append(TextBlock(f"{name} is not ranked. {reason}", "warning"))
    builder.add_scores(scores, ranking)
    metadata = {
        "Models": str(len(scores.models)),
        "Leads": format_horizon(scores.losses.sizes["lead"], scores.step),
        "Scored on": format_period(scores.period),
    }
    title = f"Models compared on {truncate_label(format_list(scores.units, 4), 80)}"
    return builder.build_page(title, metadata, notes, command)
