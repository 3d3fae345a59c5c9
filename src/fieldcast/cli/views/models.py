"""Terminal and JSON output of the commands that fit, tune, explain and export a model."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd

from fieldcast.cli.views.identification import describe_coefficients
from fieldcast.reporting.model_tables import build_candidate_table
from fieldcast.reporting.tables import Column, Part, Row, Table

if TYPE_CHECKING:
    from fieldcast.api.explanation import Explanation
    from fieldcast.api.model import Model
    from fieldcast.model_selection.tuning import Tuning

_MAX_DISPLAYED_TRIALS = 10
_LONG_CATALOG_COLUMNS = ("inputs", "choose", "paper", "departs")


def build_catalog_table(catalog: pd.DataFrame) -> Table:
    """Build the table of the models or of one model's settings. Columns of long text appear only in JSON."""
    return Table.from_frame(catalog, hidden=_LONG_CATALOG_COLUMNS)


def serialize_model(model: "Model") -> dict[str, Any]:
    """Return the JSON content of a fitted `model`."""
    content = {"plan": model.plan, "stages": model.stages()}
    if (candidates := model.get_candidate_table()) is not None:
        content["candidates"] = candidates
    elif (coefficients := model.get_coefficient_table()) is not None:
        content["coefficients"] = coefficients
    return content | {"notes": model.notes}


def describe_model(model: "Model") -> Iterator[Part]:
    """Yield the stages of `model`, its candidates or coefficients if it has any, and its notes."""
    yield Table.from_frame(model.stages())
    if (candidates := model.get_candidate_table()) is not None:
        yield build_candidate_table(candidates)
    elif (coefficients := model.get_coefficient_table()) is not None:
        yield describe_coefficients(coefficients)
    yield from model.notes


def describe_tuning(tuning: "Tuning") -> Iterator[Part]:
    """Yield the best trials and the defaults, their scores on the holdout, and the notes."""
    ranked = tuning.trials.dropna(subset="rmse").sort_values("rmse", kind="stable")
    is_displayed = (ranked.index == 0) | ranked.index.isin(ranked.index[:_MAX_DISPLAYED_TRIALS])
    caption = f"The best of {len(tuning.trials)} trials. Trial 0 uses the defaults."
    yield Table.from_frame(ranked[is_displayed], caption, hidden=["failure"])
    if tuning.holdout is not None:
        yield Table.from_frame(tuning.holdout, "On the holdout, which no trial used:")
    yield from tuning.notes


def serialize_explanation(explanation: "Explanation") -> dict[str, Any]:
    """Return the JSON content of `explanation`."""
    return {
        **explanation.dataset.attrs,
        "units": explanation.attribution.attrs.get("units"),
        "forecast": explanation.forecast,
        "reference_forecast": explanation.reference_forecast,
        "remainder": explanation.remainder,
        "drivers": explanation.drivers(),
        "by_lag": explanation.by_lag.to_frame("effect"),
        "by_variable": explanation.by_variable.to_frame("effect"),
        "sentences": explanation.sentences,
    }


def describe_graph(metadata: dict[str, Any]) -> Iterator[Part]:
    """Yield the inputs and outputs of an ONNX graph, from the `metadata` that `export` returns."""
    rows = [array | {"direction": "input", "name": name} for name, array in metadata["inputs"].items()]
    rows += [array | {"direction": "output", "name": name} for name, array in metadata["outputs"].items()]
    columns = [
        Column.from_text("direction", ""),
        Column.from_text("name"),
        Column("dimensions", _format_dimensions, is_numeric=False),
        Column("steps", lambda row: " to ".join(map(str, row.get("steps", ()))), is_numeric=False),
        Column.from_text("units"),
    ]
    yield Table(rows, columns)
    yield f"The time step is {metadata['step']}. Steps are relative to init_time, the last observed step."


def _format_dimensions(row: Row) -> str:
    sizes = zip(row["dims"][1:], row.get("shape", [None])[1:], strict=True)
    return ", ".join(["batch", *(f"{dim}={size}" for dim, size in sizes)])
