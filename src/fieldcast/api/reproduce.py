"""Reproduction of a published experiment from its recipe."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any, overload

import pandas as pd

from fieldcast.core.arguments import (
    Box,
    NameOrNames,
    Period,
    Selection,
    StationTable,
    collect_options,
    suggest_parameters,
)
from fieldcast.core.errors import FileError, summarize_exception
from fieldcast.core.options import EXPERIMENT_OPTIONS, READ_OPTIONS
from fieldcast.experiments.config import list_recipes, load_recipe
from fieldcast.experiments.plan import ExperimentPlan
from fieldcast.experiments.results import Reproduction, validate_results_path
from fieldcast.experiments.runner import ExperimentRun
from fieldcast.io.paths import validate_no_overlap
from fieldcast.runtime.atomic_write import PathLike, expand_user_path
from fieldcast.runtime.process_group import is_main_process
from fieldcast.training.input_paths import collect_input_paths

_LOGGER = logging.getLogger("fieldcast")


@overload
def reproduce() -> pd.DataFrame: ...
@overload
def reproduce(
    name: str,
    data: Any = None,
    *,
    small: bool = False,
    models: Sequence[str] | str = (),
    seeds: int | None = None,
    checkpoint: PathLike | None = None,
    output: PathLike | None = None,
    announce: Callable[[str], None] = _LOGGER.info,
    epochs: int | None = None,
    target: NameOrNames | None = None,
    device: str | None = None,
    progress: bool | None = None,
    variables: NameOrNames | None = None,
    select: Selection | None = None,
    box: Box | None = None,
    period: Period | None = None,
    resample: str | None = None,
    amounts: NameOrNames | None = None,
    states: NameOrNames | None = None,
    deaccumulate: NameOrNames | None = None,
    stations: StationTable | None = None,
    dayfirst: bool | None = None,
    axes: NameOrNames | None = None,
    start: str | date | None = None,
    step: str | timedelta | None = None,
    **settings: Any,
) -> Reproduction: ...
@suggest_parameters
def reproduce(
    name: str | None = None,
    data: Any = None,
    *,
    small: bool = False,
    models: Sequence[str] | str = (),
    seeds: int | None = None,
    checkpoint: PathLike | None = None,
    output: PathLike | None = None,
    announce: Callable[[str], None] = _LOGGER.info,
    epochs: int | None = None,
    target: NameOrNames | None = None,
    device: str | None = None,
    progress: bool | None = None,
    variables: NameOrNames | None = None,
    select: Selection | None = None,
    box: Box | None = None,
    period: Period | None = None,
    resample: str | None = None,
    amounts: NameOrNames | None = None,
    states: NameOrNames | None = None,
    deaccumulate: NameOrNames | None = None,
    stations: StationTable | None = None,
    dayfirst: bool | None = None,
    axes: NameOrNames | None = None,
    start: str | date | None = None,
    step: str | timedelta | None = None,
    **settings: Any,
) -> Reproduction | pd.DataFrame:
    """Run a paper's experiment, and compare its scores with the published ones. Without `name`, list the recipes.

    Parameters
    ----------
    name
        A recipe, such as "mslkstnet-ablation".
    data
        The data that the recipe requires. For Moving MNIST it is MNIST, which is otherwise downloaded.
    small
        Use narrow networks, small frames and few steps, for two cores. This is not the published experiment.
    models
        The rows to run. Persistence always runs.
    seeds
        The number of fits of each network, from seed 0. Default: 1, or 3 if `small`.
    checkpoint
        A directory for finished rows and training checkpoints. Repeating the call resumes from it.
    output
        A JSON or CSV file for the results.
    announce
        A function that receives a message as each fit starts.
    epochs
        The number of passes over the training data. Default: from the recipe.
    target, device, progress
        As for `fit`.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`.
    **settings
        Other options of `fit` and `read`, each for the rows that accept it, and the sizes that the recipe sets:
        `clips`, `test_clips`, `fresh`, `cells` or `steps`.

    Returns
    -------
    Reproduction or pandas.DataFrame
        The `scores` with the published ones, the `verdicts` on the paper's ranking, and all `differences` in
        configuration. Without `name`, a table of the recipes.

    Raises
    ------
    OptionError
        If the recipe or an option is unknown, `data` is missing, or `checkpoint` belongs to another run.
    DataError
        If the data does not suit the recipe.
    FileError
        If a file cannot be read, or an output cannot be written or overlaps an input.

    Examples
    --------
    >>> recipes = fc.reproduce()
    >>> result = fc.reproduce("mslkstnet-ablation", "mnist.npz", small=True, seeds=1)
    """
    options = collect_options(locals(), EXPERIMENT_OPTIONS, READ_OPTIONS) | settings
    if name is None:
        return _build_recipe_table()
    if not is_main_process():
        output = None
    plan = ExperimentPlan.from_config(load_recipe(name), small, data, options | {"models": models, "seeds": seeds})
    input_paths = collect_input_paths(data, options)
    if output is not None:
        validate_results_path(output, input_paths)
    if checkpoint:
        validate_no_overlap(checkpoint, input_paths)
    experiment_data = plan.prepare_data()
    checkpoint_directory = (
        None if checkpoint is None else _create_checkpoint_directory(checkpoint, f"{name}-small" if small else name)
    )
    runs = [
        ExperimentRun(plan, row, split, seed, checkpoint_directory)
        for split in experiment_data.splits
        for row in plan.rows
        for seed in plan.get_seeds(row)
    ]
    # Load all cached results first, so that a mismatched checkpoint fails before any training.
    cached_results = [run.load_cached_result() for run in runs]
    results = []
    with _deduplicate_warnings():
        for number, (run, cached_result) in enumerate(zip(runs, cached_results, strict=True), 1):
            announce(f"Fit {number} of {len(runs)}: {run}{', is already finished' if cached_result else ''}")
            results.append(cached_result or run.run())
    result = replace(Reproduction.from_results(plan, experiment_data.properties, results), input_paths=input_paths)
    if output is not None:
        result.save(output)
    return result


def _build_recipe_table() -> pd.DataFrame:
    rows = [
        (recipe.name, recipe.title, recipe.needs, list(recipe.rows), recipe.request)
        for recipe in map(load_recipe, list_recipes())
    ]
    return pd.DataFrame(rows, columns=["name", "experiment", "data", "rows", "request"]).set_index("name")


def _create_checkpoint_directory(checkpoint: PathLike, name: str) -> Path:
    """Create the subdirectory `name` of `checkpoint`, so that all recipes and sizes can share one checkpoint."""
    directory = expand_user_path(checkpoint) / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(
            f"Cannot write to the checkpoint {checkpoint}: {summarize_exception(error)}.\nChoose another directory."
        ) from error
    return directory


@contextmanager
def _deduplicate_warnings() -> Iterator[None]:
    """Log each distinct message once, since every fit would repeat the warnings about the data."""
    logged_messages: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        is_duplicate = record.getMessage() in logged_messages
        logged_messages.add(record.getMessage())
        return not is_duplicate

    _LOGGER.addFilter(is_new)
    try:
        yield
    finally:
        _LOGGER.removeFilter(is_new)
