"""Terminal and JSON output of `identify`. Long tables are truncated in the terminal, but not in JSON."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd

from fieldcast.core.text import format_p_value
from fieldcast.reporting.model_tables import build_coefficient_table, build_residual_test_table
from fieldcast.reporting.tables import Column, Part, Table, to_rows

if TYPE_CHECKING:
    from fieldcast.api.identification import Identification

_MAX_CORRELATED_VARIABLES = 8
_MAX_CORRELOGRAMS = 2
_MAX_ROWS = 32
_MAX_LAGS = 6
_MAX_CANDIDATES = 5


def serialize_identification(identification: "Identification") -> dict[str, Any]:
    """Return the JSON content of `identification`."""
    correlations = identification.correlations
    return {
        "model": identification.model.name,
        "order": str(identification.orders),
        "d": identification.d,
        "plan": identification.model.plan,
        **identification.tables,
        "correlations": dict(zip(correlations.index, to_rows(correlations.reset_index(drop=True)), strict=True)),
        "notes": identification.notes,
    }


def describe_identification(identification: "Identification") -> Iterator[Part]:
    """Yield the six sections of the Box-Jenkins report."""
    stages = identification.model.stages().set_index("stage")["description"]

    yield from ("1. The data", "", _build_statistics_table(identification))
    if 1 < len(identification.correlations) <= _MAX_CORRELATED_VARIABLES:
        yield Table.from_matrix("correlation", identification.correlations)

    series = f"the anomalies (the model {stages['deseasoned']})" if "deseasoned" in stages else "the original data"
    yield from (f"2. Stationarity of {series}", "")
    if len(identification.stationarity):
        yield _build_stationarity_table(identification.stationarity)
    yield from (f"The model has d = {identification.d}. Differencing is applied only if ADF and KPSS agree.", "")

    qualifier = " after differencing" if identification.orders.differencing_steps else ""
    yield from (f"3. Space-time correlations{qualifier}; * is outside the 95% confidence band", "")
    yield from _describe_correlograms(identification.correlogram)

    if len(identification.candidates):
        yield from (f"4. The selected order: {identification.orders}", "")
        yield _build_order_table(identification.candidates)
    else:
        yield from (f"4. The specified order: {identification.orders}", "")

    yield from (f"5. Coefficients of {identification.model.name}: {stages.iloc[-1]}", "")
    yield describe_coefficients(identification.coefficients)
    yield from ("6. Residuals", "", build_residual_test_table(identification.residual_tests).truncate(_MAX_ROWS))
    yield from identification.notes


def describe_coefficients(coefficients: pd.DataFrame) -> Part:
    """Return the table of `coefficients`, or a sentence if there are none."""
    if coefficients.empty:
        return "The model has no coefficients.\n"
    return build_coefficient_table(coefficients).truncate(_MAX_ROWS)


def _build_statistics_table(identification: "Identification") -> Table:
    median_correlations = identification.location_correlations.groupby("variable")["correlation"].median()
    statistics = identification.statistics
    columns = [
        Column.from_text("variable"),
        *map(Column.from_numbers, ("count", "mean", "std", "min", "max")),
        Column.from_numbers("missing", format_value="{:.1%}".format),
        Column.from_numbers("location_correlation"),
    ]
    rows = to_rows(statistics.assign(location_correlation=statistics["variable"].map(median_correlations)))
    return Table(rows, columns).truncate(_MAX_ROWS)


def _build_stationarity_table(tests: pd.DataFrame) -> Table:
    columns = [
        Column.from_text("variable"),
        Column.from_numbers("differences", "d"),
        Column.from_numbers("adf", "ADF"),
        Column.from_numbers("adf_p_value", "p (unit root)", format_p_value),
        Column.from_numbers("kpss", "KPSS"),
        Column.from_numbers("kpss_p_value", "p (stationary)", format_p_value),
        Column.from_numbers("kpss_trend", "trend KPSS (critical value 0.176)"),
        Column("verdict", lambda row: "stationary" if row["stationary"] else "not stationary", is_numeric=False),
    ]
    return Table(to_rows(tests), columns).truncate(_MAX_ROWS)


def _describe_correlograms(correlogram: pd.DataFrame) -> Iterator[Part]:
    """Yield the STACF and STPACF of the first variables, with a row per spatial lag and a column per time lag."""
    names = correlogram["variable"].unique()
    for name in names[:_MAX_CORRELOGRAMS]:
        short_lags = correlogram[(correlogram["variable"] == name) & (correlogram["time_lag"] <= _MAX_LAGS)]
        cells = {}
        for kind in ("stacf", "stpacf"):
            for spatial_lag, rows in short_lags.groupby("spatial_lag"):
                label = f"{kind.upper()}, spatial lag {spatial_lag}"
                cells[label] = list(map(_format_correlation, rows[kind], rows[f"{kind}_band"]))
        matrix = pd.DataFrame(cells, short_lags["time_lag"].unique()).T
        yield Table.from_matrix(f"{name}, time lag", matrix, section_starts=[len(matrix) // 2])
    if len(names) > _MAX_CORRELOGRAMS:
        yield from (f"--json has the other {len(names) - _MAX_CORRELOGRAMS}.", "")


def _format_correlation(value: float, band: float) -> str:
    """Format `value` to three decimals, with an asterisk if its magnitude exceeds the confidence `band`."""
    if pd.isna(value):
        return ""
    return f"{value:z.3f}{'*' if abs(value) > band else ''}"


def _build_order_table(candidates: pd.DataFrame) -> Table:
    columns = [
        Column.from_text("order"),
        Column.from_numbers("criterion", "BIC minus the lowest"),
        Column("", lambda row: "selected" if row["chosen"] else "", is_numeric=False),
    ]
    return Table(to_rows(candidates[(candidates.index < _MAX_CANDIDATES) | candidates["chosen"]]), columns)
