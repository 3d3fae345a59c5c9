"""Pretraining a network as a masked autoencoder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import date, timedelta
from typing import Any

from fieldcast.api.cluster import Scheduler
from fieldcast.api.fit import fit_all_steps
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
from fieldcast.core.config import select_fields
from fieldcast.core.errors import OptionError, format_list
from fieldcast.core.options import FIT_OPTIONS, MASKING_OPTIONS, READ_OPTIONS, RUN_OPTIONS
from fieldcast.forecasters.constraint_config import ConstraintConfig
from fieldcast.forecasters.neural.config import MaskingConfig, PhysicsLossConfig, TrainingConfig
from fieldcast.forecasters.registry import MODELS, get_model_spec
from fieldcast.io.read import Source
from fieldcast.runtime.atomic_write import PathLike
from fieldcast.training.config import resolve_config


@suggest_parameters
def pretrain(
    data: Source,
    model: Any,
    *,
    mask_ratio: float | None = None,
    mask_patch: int | None = None,
    mask_steps: int | None = None,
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
    bounds: Bounds | Unset | None = UNSET,
    fresh: Callable[[int], Source] | None = None,
    time_budget: float | None = None,
    max_steps: int | Unset | None = UNSET,
    batch_size: int | Unset | None = UNSET,
    seed: int | None = None,
    device: str | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
    scheduler: Scheduler = None,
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
) -> Model:
    """Train a network to reconstruct masked parts of `data`. The result cannot forecast: it is an `init` for `fit`.

    The variables, `history`, `horizon` and the settings of the architecture also apply to the later fit.

    Parameters
    ----------
    data
        Files, or data in memory: anything that `read` accepts.
    model
        A network from `models()`, or a custom one.
    mask_ratio
        The fraction of the tubes (patches over several steps) to mask. Default: 0.75.
    mask_patch
        The width of a tube on a grid, in cells. Default: 4.
    mask_steps
        The length of a tube, in steps. Default: a third of the history.
    target, covariates, known, static, history, horizon, climatology, baseline, preset, validation, bounds, fresh
        As for `fit`.
    time_budget, max_steps, batch_size, seed, device, progress, checkpoint, scheduler
        As for `fit`.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`.
    **settings
        The model's own settings, which `models(name)` lists, and the other options of `read`, such as `encoding`.

    Returns
    -------
    Model
        The pretrained network, to save or to pass to `fit`.

    Raises
    ------
    OptionError
        If the model cannot be pretrained, or an option is unknown or invalid.
    DataError
        If the data is invalid, or too short for `history` and `horizon`.
    FileError
        If a file cannot be read.
    ClusterError
        If `scheduler` cannot be reached.

    Examples
    --------
    >>> pretrained = fc.pretrain("era5.nc", "unet", target="t2m", time_budget=60)
    >>> model = fc.fit("era5.nc", init=pretrained, time_budget=60)
    """
    options = collect_options(locals(), MASKING_OPTIONS, FIT_OPTIONS, RUN_OPTIONS, READ_OPTIONS) | settings
    if not (spec := get_model_spec(model)).can_pretrain:
        choices = format_list((name for name, candidate_spec in MODELS.items() if candidate_spec.can_pretrain), 60)
        raise OptionError(f"{spec.name} cannot be pretrained by masking.\nChoose from: {choices}.")
    if unsupported := _find_forecast_only_options(options):
        raise OptionError(f"{unsupported[0]} does not apply to pretraining.\nPass it to `fit` when you fine-tune.")
    masking = MaskingConfig.parse(select_fields(MaskingConfig, options))
    fit_options = {name: value for name, value in options.items() if name not in MaskingConfig.model_fields}
    fitted = fit_all_steps(
        data, resolve_config(model, fit_options | {"calibration": False}, is_resumable=True, masking=masking)
    )
    return replace(fitted, options={name: value for name, value in fitted.options.items() if name != "calibration"})


def _find_forecast_only_options(options: Mapping[str, Any]) -> list[str]:
    """Return the `options` that pretraining cannot use. Defaults are allowed, since `Model.plan` lists them."""
    changed = TrainingConfig.parse(select_fields(TrainingConfig, options)).model_dump(
        include={"ensemble", "objective", "mc_dropout"}, exclude_defaults=True
    )
    changed |= ConstraintConfig.parse(select_fields(ConstraintConfig, options)).model_dump(
        include={"conserve"}, exclude_defaults=True
    )
    return [
        *changed,
        *(name for name in ("init", "freeze", "calibration", *PhysicsLossConfig.model_fields) if name in options),
    ]
