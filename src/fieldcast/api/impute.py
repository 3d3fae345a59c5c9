"""Imputation of missing values with a generative model."""

from dataclasses import replace
from datetime import date, timedelta
from typing import Any

import xarray as xr

from fieldcast.api.model import Model, check_fitted
from fieldcast.core.arguments import (
    UNSET,
    Box,
    NameOrNames,
    Period,
    Selection,
    StationTable,
    Unset,
    collect_options,
    suggest_parameters,
)
from fieldcast.core.capabilities import with_sampling_options
from fieldcast.core.errors import OptionError, format_list
from fieldcast.core.options import MODEL_INPUT_OPTIONS, SAMPLER_OPTIONS
from fieldcast.forecasters.registry import MODELS, get_model_spec
from fieldcast.inference.imputed_dataset import ImputationConfig, impute_dataset
from fieldcast.io.paths import attach_input_paths
from fieldcast.io.read import Source
from fieldcast.training.input_paths import collect_input_paths


@suggest_parameters
def fill(
    model: Model,
    data: Source,
    *,
    members: int | None = None,
    seed: int = 0,
    max_gap: int | None = None,
    progress: bool | None = None,
    sampler: str | None = None,
    sampling_steps: int | None = None,
    draws: int | None = None,
    baseline: Source | None = None,
    variables: NameOrNames | None = None,
    select: Selection | Unset | None = UNSET,
    box: Box | Unset | None = UNSET,
    period: Period | None = None,
    resample: str | Unset | None = UNSET,
    amounts: NameOrNames | Unset | None = UNSET,
    states: NameOrNames | Unset | None = UNSET,
    deaccumulate: NameOrNames | Unset | None = UNSET,
    stations: StationTable | None = None,
    dayfirst: bool | Unset | None = UNSET,
    axes: NameOrNames | Unset | None = UNSET,
    start: str | date | None = None,
    step: str | timedelta | None = None,
    **format_options: Any,
) -> xr.Dataset:
    """Impute the missing values of the model's targets in `data`.

    Each missing value gets the mean of the model's samples, conditional on the imputed past and on the observations at
    its own step and at later steps within the horizon. Cells that were never observed in training are unchanged.

    Some observed values are also masked and imputed, to estimate the error. A warning is logged if linear interpolation
    in time is more accurate.

    Parameters
    ----------
    model
        A fitted `diffusion` or `flow-matching` model.
    data
        The record to impute, which may be the training data.
    members
        The number of imputed records to add as `<name>_member`. Each is one sample, conditional on its own past.
    seed
        The random seed of the samples.
    max_gap
        The longest run of steps absent from the time axis to insert. Default: history plus horizon.
    progress
        Show a progress bar. Default: on in terminals and notebooks.
    sampler, sampling_steps, draws
        As for `Model.predict`.
    baseline
        The runs of the external forecast that the model was fitted to correct.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`. The options given to `fit` apply by default, except `period`, `start`, `step` and `stations`.
        None cancels an option that was given to `fit`.
    **format_options
        The other options of `read`, such as `encoding` or `date_pattern`.

    Returns
    -------
    xarray.Dataset
        The imputed targets, and flags `<name>_filled`, which have the attributes `fill_rmse` and `interpolation_rmse`.

    Raises
    ------
    OptionError
        If the model is not generative, or an option is unknown or invalid.
    DataError
        If the data does not match the model's.
    FileError
        If a file cannot be read.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "flow-matching", target="t2m", time_budget=60)
    >>> filled = fc.fill(model, "era5.nc")
    """
    options = collect_options(locals(), SAMPLER_OPTIONS, MODEL_INPUT_OPTIONS) | format_options
    check_fitted(model, "fill")
    if not get_model_spec(model.name).is_generative:
        generative_models = format_list(name for name, spec in MODELS.items() if spec.is_generative)
        raise OptionError(
            f"{model.name} is not a generative model, so it cannot impute missing values.\n"
            f"Fit one of: {generative_models}."
        )
    gap = model.history + model.horizon if max_gap is None else max_gap
    config = ImputationConfig.parse({"members": members or 0, "seed": seed, "max_gap": gap, "progress": progress})
    sampling = {name: options.pop(name) for name in SAMPLER_OPTIONS if name in options}
    forecaster = with_sampling_options(model.forecaster, sampling) if sampling else model.forecaster
    inputs = model.read(data, **options)
    filled = impute_dataset(
        replace(model, forecaster=forecaster), inputs.dataset, inputs.record.external_forecast, config
    )
    return attach_input_paths(filled, model, collect_input_paths(data, options))
