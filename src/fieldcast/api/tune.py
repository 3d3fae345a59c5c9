"""Hyperparameter search, with an unbiased estimate of the gain on a holdout."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import date, timedelta
from time import monotonic
from typing import Any

import numpy as np

from fieldcast.api.model import Model
from fieldcast.core.arguments import (
    UNSET,
    Bounds,
    Box,
    NameOrNames,
    Period,
    Selection,
    StationTable,
    Unset,
    collect_options,
    suggest_parameters,
)
from fieldcast.core.errors import FileError
from fieldcast.core.optional import import_optional
from fieldcast.core.options import FIT_OPTIONS, READ_OPTIONS, exclude_options
from fieldcast.forecasters.config import RuntimeConfig
from fieldcast.io.paths import validate_output_path
from fieldcast.io.read import Source
from fieldcast.model_selection.study import Study
from fieldcast.model_selection.tuning import HyperparameterSearch, SearchConfig, Tuning, to_toml
from fieldcast.runtime.atomic_write import PathLike, expand_user_path
from fieldcast.runtime.progress import show_progress
from fieldcast.training.config import resolve_config
from fieldcast.training.data import load_training_data
from fieldcast.training.input_paths import collect_input_paths


@suggest_parameters
def tune(
    data: Source,
    model: Any = None,
    *,
    trials: int = 30,
    time_budget: float | None = None,
    trial_budget: float | None = None,
    study: PathLike | None = None,
    space: Mapping[str, Any] | list[str] | None = None,
    selection: float = 0.2,
    holdout: float = 0.15,
    output: PathLike | None = None,
    target: NameOrNames | None = None,
    covariates: NameOrNames | None = None,
    known: NameOrNames | None = None,
    static: NameOrNames | None = None,
    history: int | None = None,
    horizon: int | None = None,
    climatology: bool | None = None,
    baseline: Source | Unset | None = UNSET,
    preset: str | None = None,
    validation: float | None = None,
    calibration: bool | None = None,
    bounds: Bounds | Unset | None = UNSET,
    conserve: bool | NameOrNames | None = None,
    init: Model | PathLike | None = None,
    freeze: NameOrNames | float | None = None,
    unrelated: bool | None = None,
    fresh: Callable[[int], Source] | None = None,
    max_steps: int | Unset | None = UNSET,
    batch_size: int | Unset | None = UNSET,
    seed: int | None = None,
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
) -> Tuning:
    """Search a model's options with Optuna, and test the best against the defaults on steps that no trial used.

    Parameters
    ----------
    data
        Files, or data in memory: anything that `read` accepts.
    model
        As for `fit`, other than "auto".
    trials
        The total number of trials, including the first, which uses the defaults, and those already in `study`.
    time_budget
        Seconds for this call. A trial does not start if it is expected to exceed them.
    trial_budget
        Seconds for each fit of a network. Default: an equal part of any `time_budget`.
    study
        A JSON file that records each finished trial. Repeating the call resumes from it.
    space
        The options to search instead of the default ones. Each has a list of choices, or a range such as `{"low": 1e-4,
        "high": 1e-2, "log": True}` or "1e-4:1e-2:log".
    selection
        The final fraction of the steps before the holdout, on which trials are scored.
    holdout
        The final fraction of all steps, on which the best trial and the defaults are scored.
    output
        A TOML file for the best options, for use with `--config`.
    target, covariates, known, static, history, horizon, climatology, baseline, preset, validation, calibration, bounds
        As for `fit`. Those that are given are the same in every trial, and are not searched.
    conserve, init, freeze, unrelated, fresh, max_steps, batch_size, seed, device, progress
        As for `fit`. Those that are given are the same in every trial, and are not searched.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`.
    **settings
        The model's own settings, which `models(name)` lists, and the other options of `read`, such as `encoding`.

    Returns
    -------
    Tuning
        The `trials`, the `best` options, and their scores on the `holdout`.

    Raises
    ------
    OptionError
        If an option or `space` is invalid, or `study` belongs to another search.
    DataError
        If the data is too short, or every trial fails.
    FileError
        If a file cannot be read, or an output cannot be written or overlaps an input.

    Examples
    --------
    >>> tuning = fc.tune("era5.nc", "linear", target="t2m", trials=5, space={"history": [12, 24, 48]})
    >>> model = fc.fit("era5.nc", **tuning.best)
    """
    options = collect_options(locals(), exclude_options(FIT_OPTIONS, "time_budget"), READ_OPTIONS) | settings
    start_time, budgets = monotonic(), {"time_budget": time_budget, "trial_budget": trial_budget}
    config = SearchConfig.parse({"trials": trials, "selection": selection, "holdout": holdout, **budgets})
    import_optional("optuna", "tune", "Tuning")
    fixed_options = {
        name: value for name, value in options.items() if name not in RuntimeConfig.model_fields and name != "period"
    }
    for path in (output, study):
        if path is not None:
            validate_output_path(path, collect_input_paths(data, options))
    if output is not None:
        _check_differs_from_study(output, study)
        to_toml({"model": model, **fixed_options}, output)  # fails before the search if TOML cannot hold an option
    fit_config = resolve_config(model, options)
    search = HyperparameterSearch.from_data(fit_config, load_training_data(data, fit_config), space, config)
    opened_study = Study.open(study, search.fingerprint, search.space, search.trial_budget)
    with show_progress(f"Tuning {fit_config.spec.name}", fit_config.runtime.progress) as report_progress:
        notes = search.run(opened_study, start_time + (config.time_budget or np.inf), report_progress)
        result = replace(
            search.build_result(opened_study, fixed_options, notes, report_progress),
            input_paths=search.data.input_paths,
        )
    if output is not None:
        result.save(output)
    return result


def _check_differs_from_study(output: PathLike, study: PathLike | None) -> None:
    if study is not None and expand_user_path(study).resolve() == expand_user_path(output).resolve():
        raise FileError(f"Cannot write {output}: it is also the study.\nUse different paths for `output` and `study`.")
