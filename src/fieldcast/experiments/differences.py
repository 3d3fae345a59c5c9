"""The differences between a run of an experiment and the published one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fieldcast.core.errors import format_list
from fieldcast.experiments.plan import ExperimentPlan
from fieldcast.experiments.runner import RunResult

_NEUTRAL_OPTIONS = ("device", "progress", "compile", "precision")
"""Options that affect results only through rounding."""


def build_headline(
    plan: ExperimentPlan, properties: Mapping[str, str], results: Sequence[RunResult]
) -> tuple[bool, str]:
    """Return whether the run matches the published experiment, and a sentence that states this."""
    if not any(row.published for row in plan.recipe.rows.values()):
        prefix = "A small run. " if plan.is_small else ""
        return False, f"{prefix}The paper reports no experiment, so this tests its hypothesis."
    reasons = {
        "it is a small run": plan.is_small,
        "the data differs": any(_iter_data_differences(plan, properties)),
        "options were changed": any(_iter_option_differences(plan)),
        "training deviated from the recipe": any(_iter_training_deviations(plan, results)),
    }
    if applicable := [reason for reason, applies in reasons.items() if applies]:
        return (
            False,
            f"NOT the published experiment: {format_list(applicable)}. The figures are not comparable with the "
            f"paper's.",
        )
    return True, "The published size and schedule, as far as the paper states them. Read the differences below."


def list_differences(
    plan: ExperimentPlan, properties: Mapping[str, str], results: Sequence[RunResult]
) -> tuple[str, ...]:
    """List how the run differs from the paper: first by its data and options, and then by the recipe itself."""
    unpublished = (
        f"{name.capitalize()}: {value}." for name, value in properties.items() if name not in plan.recipe.setup
    )
    skipped_rows = [name for name in plan.recipe.rows if name not in plan.rows]
    return (
        *_iter_data_differences(plan, properties),
        *unpublished,
        *_iter_option_differences(plan),
        *([f"Not run: {format_list(skipped_rows)}."] if skipped_rows else []),
        *_iter_training_summaries(results),
        *_iter_training_deviations(plan, results),
        *_group_by_rows(
            (result.row, note) for result in results if not plan.rows[result.row].reference for note in result.notes
        ),
        *plan.size.differences,
        *plan.recipe.differences,
    )


def _iter_data_differences(plan: ExperimentPlan, properties: Mapping[str, str]) -> Iterator[str]:
    for name, published in plan.recipe.setup.items():
        if properties[name] != published:
            yield f"{name.capitalize()}: {properties[name]}. The paper has {published}."
    recipe, request = plan.recipe, plan.dataset_request
    if (request.history, request.horizon) != (recipe.history, recipe.horizon):
        yield (
            f"{request.horizon} steps are forecast from {request.history}, not {recipe.horizon} from {recipe.history}."
        )


def _iter_option_differences(plan: ExperimentPlan) -> Iterator[str]:
    return _group_by_rows(
        (row, f"{name}={value} was given{_describe_recipe_value(plan.get_recipe_options(row), name)}.")
        for row in plan.rows
        for name, value in plan.get_overrides(row).items()
        if name not in _NEUTRAL_OPTIONS and str(value) != str(plan.get_recipe_options(row).get(name, "unset"))
    )


def _describe_recipe_value(declared: Mapping[str, Any], name: str) -> str:
    return f", where the recipe has {declared[name]}" if name in declared else ""


def _iter_training_summaries(results: Sequence[RunResult]) -> Iterator[str]:
    steps: dict[tuple[str, str], list[int]] = {}
    for result in results:
        if training := result.training:
            settings = f"steps at a batch size of {training.batch_size}, in {training.precision} on {training.device}"
            steps.setdefault((result.row, settings), []).append(training.steps)
    spans = {
        key: " to ".join(f"{count:,}" for count in sorted({min(step_counts), max(step_counts)}))
        for key, step_counts in steps.items()
    }
    return _group_by_rows((row, f"trained for {span} {settings}.") for (row, settings), span in spans.items())


def _iter_training_deviations(plan: ExperimentPlan, results: Sequence[RunResult]) -> Iterator[str]:
    return _group_by_rows((result.row, text) for result in results for text in _iter_run_deviations(plan, result))


def _iter_run_deviations(plan: ExperimentPlan, result: RunResult) -> Iterator[str]:
    if (training := result.training) is None:
        return
    if training.batch_size < (requested := int(plan.get_fit_options(result.row).get("batch_size") or 0)):
        yield f"the batch size was lowered from {requested} because of insufficient memory or too few windows."
    if training.tile:
        yield f"the grid was cut into tiles of {training.tile} cells a side."
    if training.diverged:
        yield "training diverged and stopped early."


def _group_by_rows(notes: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Deduplicate the (row, note) pairs `notes`, and prefix each note with the rows that it applies to."""
    rows: dict[str, dict[str, None]] = {}
    for row, note in notes:
        rows.setdefault(note, {})[row] = None
    return (f"{format_list(names)}: {note}" for note, names in rows.items())
