"""Model fitting."""

from collections.abc import Callable
from datetime import date, timedelta
from typing import Any

from fieldcast.api.cluster import Scheduler, connect_cluster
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
from fieldcast.core.options import FIT_OPTIONS, READ_OPTIONS, RUN_OPTIONS
from fieldcast.io.read import Source
from fieldcast.runtime.atomic_write import PathLike
from fieldcast.training.config import FitConfig, resolve_config
from fieldcast.training.data import load_training_data
from fieldcast.training.resume import fit_resumably


@suggest_parameters
def fit(
    data: Source,
    model: Any = None,
    *,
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
    """Fit a model on all of `data`.

    An option that is omitted takes its value from `init`, then from the preset, then from the default below. In the
    signature, omission is None, or `UNSET` where None is itself a value.

    Parameters
    ----------
    data
        Files, or data in memory: anything that `read` accepts.
    model
        A name from `models()`, a scikit-learn regressor, or a torch module or a function that builds one from shapes.
        Default: "auto", or the network of `init`.
    target
        The variables to forecast. Default: the only candidate.
    covariates
        Inputs that are observed only in the past.
    known
        Inputs whose future values are known.
    static
        Inputs that are constant in time.
    history
        The number of past steps that the model reads. Default: from the time step. That is 12 steps; a day for steps of
        30 minutes to 2 hours; 14 for days; or 8 for seasons and years.
    horizon
        The number of steps to forecast. Default: from the time step.
    climatology
        Remove the trend and the cycles that the record can support. Default: on for most models.
    baseline
        The forecast to correct: an external forecast or, for a network, a model's name or none. Default: linear for
        most networks. An external forecast is a path or a Dataset over `init_time` and `lead_time`. None trains a
        network alone.
    preset
        A network's configuration: auto, or a published one such as paper. Default: auto.
    validation
        The final fraction of the steps, on which a network is stopped and selected. Default: 0.15. By default it grows
        to three horizons if a third of the record allows.
    calibration
        Calibrate quantiles and members on out-of-sample errors. Default: True.
    bounds
        The lower and upper limit of all targets or of each named one, or off. Either side may be open. Default:
        inferred from the data. Pass `(low, high)` with None for an open side, a mapping from targets to such pairs, or
        None for no limits.
    conserve
        Conserve the area-weighted total of every target, or of those named. Default: False.
    init
        A fitted or pretrained network to fine-tune, or its path.
    freeze
        The layers of `init` to freeze: body, a fraction of the first layers, or their names.
    unrelated
        `init` was trained on unrelated data, such as a simulation, so shared dates are not leakage. Default: False.
    fresh
        For simulated clips, a function from an epoch's number to that epoch's training clips. They must have the shape
        of `data`, which still determines the scaling, the bounds and the validation steps.
    time_budget
        Seconds for the entire fit. Default: 120 for auto; otherwise until early stopping.
    max_steps
        The maximum number of optimizer steps for a network.
    batch_size
        The number of windows per optimizer step. Default: fewer on larger grids.
    seed
        The random seed. Default: 0.
    device
        Where a network runs: cpu, cuda, cuda:1 or mps. auto prefers a GPU. Default: auto.
    progress
        Show a progress bar. Default: on in terminals and notebooks, and on the command line.
    checkpoint
        A directory for training checkpoints. Repeating the call resumes from it.
    scheduler
        The address of a Dask scheduler to distribute the work on, or in Python a `Client`.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`.
    **settings
        The model's own settings, which `models(name)` lists, and the other options of `read`, such as `encoding`.

    Returns
    -------
    Model
        The fitted model.

    Raises
    ------
    OptionError
        If an option is unknown or invalid.
    DataError
        If the data is invalid, or too short for `history` and `horizon`.
    FileError
        If a file cannot be read.
    ClusterError
        If `scheduler` cannot be reached.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "linear", target="t2m", history=24, horizon=6)
    >>> forecast = model.predict("era5.nc")
    >>> again = fc.fit("era5.nc", model.name, **model.plan)
    """
    options = collect_options(locals(), FIT_OPTIONS, RUN_OPTIONS, READ_OPTIONS) | settings
    return fit_all_steps(data, resolve_config(model, options, is_resumable=True))


def fit_all_steps(source: Source, config: FitConfig) -> Model:
    """Read `source`, and fit the model of `config` on all of its steps."""
    with connect_cluster(config.runtime.scheduler) as executor:
        context = config.create_context(executor)
        data = load_training_data(source, config, executor)
        return Model.from_fitted(fit_resumably(config, data, data.record, context))
