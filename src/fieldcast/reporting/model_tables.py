"""Tables that describe a fitted model: its candidates, its coefficients and the tests of its residuals."""

import pandas as pd

from fieldcast.core.text import format_p_value
from fieldcast.evaluation.significance import SIGNIFICANCE_LEVEL
from fieldcast.reporting.tables import Column, Table, to_rows

_MAX_UNSUMMARIZED_COEFFICIENTS = 24
_TERM_KEYS = ["variable", "term", "lag", "spatial_lag", "source"]


def build_candidate_table(candidates: pd.DataFrame) -> Table:
    """Build the table of the models that `auto` compared, in descending order of weight."""
    columns = [
        Column.from_text("model"),
        Column.from_numbers("rmse", "relative RMSE"),
        Column.from_numbers("weight"),
        Column.from_numbers("seconds", "time (s)", "{:.2f}".format),
        Column.from_text("outcome"),
    ]
    rows = to_rows(candidates.sort_values(["weight", "rmse"], ascending=[False, True]))
    return Table(rows, columns, "The candidates, with their cross-validated RMSE relative to that of linear.")


def build_coefficient_table(coefficients: pd.DataFrame) -> Table:
    """Show every coefficient if they are pooled or few, and otherwise each term's distribution over locations."""
    term_columns = [Column.from_text("term"), Column.from_numbers("lag"), Column.from_numbers("spatial_lag")]
    if coefficients["variable"].nunique() > 1:
        term_columns.insert(0, Column.from_text("variable"))
    if (coefficients["source"] != coefficients["variable"]).any():
        term_columns.append(Column.from_text("source"))
    caption = ""
    if coefficients["penalised"].any():
        quantifier = "The" if coefficients["penalised"].all() else "Some"
        caption = f"{quantifier} estimates are penalized, so their standard errors and p-values are approximate."
    if coefficients.duplicated(_TERM_KEYS).any():
        if len(coefficients) > _MAX_UNSUMMARIZED_COEFFICIENTS:
            return _summarize_coefficients(coefficients, term_columns, caption)
        term_columns.insert(0, Column.from_text("location"))
    estimate_columns = [
        Column.from_numbers("estimate"),
        Column.from_numbers("std_error"),
        Column.from_numbers("p_value", "p-value", format_p_value),
    ]
    return Table(to_rows(coefficients), term_columns + estimate_columns, caption)


def _summarize_coefficients(coefficients: pd.DataFrame, term_columns: list[Column], caption: str) -> Table:
    """Show the quantiles of each term's estimates over locations, and the fraction that is significant."""
    is_significant = coefficients["p_value"] < SIGNIFICANCE_LEVEL
    terms = coefficients.assign(significant=is_significant).groupby(_TERM_KEYS, sort=False)
    statistics = {
        "locations": terms.size(),
        "median": terms["estimate"].median(),
        "5%": terms["estimate"].quantile(0.05),
        "95%": terms["estimate"].quantile(0.95),
        "median_std_error": terms["std_error"].median(),
    }
    columns = [
        *term_columns,
        *map(Column.from_numbers, statistics),
        Column.from_numbers("significant", f"p < {SIGNIFICANCE_LEVEL}", "{:.0%}".format),
    ]
    return Table(to_rows(pd.DataFrame(statistics).assign(significant=terms["significant"].mean())), columns, caption)


def build_residual_test_table(tests: pd.DataFrame) -> Table:
    """Build the table of the tests of whiteness, normality, nonlinearity and ARCH effects."""
    columns = [
        Column.from_text("test"),
        Column.from_numbers("statistic"),
        Column.from_numbers("df"),
        Column.from_numbers("p_value", "p-value", format_p_value),
        Column.from_text("verdict"),
    ]
    if tests["variable"].nunique() > 1:
        columns.insert(0, Column.from_text("variable"))
    return Table(to_rows(tests), columns, f"Tests of the residuals, at the {SIGNIFICANCE_LEVEL:.0%} level.")
