"""The Box-Jenkins workflow: describe the data, select the orders, estimate the model, and test its residuals."""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

from fieldcast.api.identification import Identification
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
from fieldcast.core.errors import OptionError, format_list
from fieldcast.core.options import FIT_OPTIONS, READ_OPTIONS, STARIMA_OPTIONS
from fieldcast.forecasters.registry import MODELS, get_model_spec
from fieldcast.identification.residual_diagnostics import DiagnosticTests, ResidualAnalysis
from fieldcast.io.read import Source
from fieldcast.reporting.output_paths import validate_figure_path
from fieldcast.runtime.atomic_write import PathLike
from fieldcast.runtime.memory import limit_blas_threads
from fieldcast.training.config import resolve_config
from fieldcast.training.data import load_training_data
from fieldcast.training.input_paths import collect_input_paths
from fieldcast.training.runner import fit_model


@suggest_parameters
def identify(
    data: Source,
    model: str = "gstarima",
    *,
    lags: int | None = None,
    classical: bool = False,
    plot: PathLike | None = None,
    order: str | Sequence[int] | None = None,
    weights: Any = None,
    target: NameOrNames | None = None,
    covariates: NameOrNames | None = None,
    known: NameOrNames | None = None,
    static: NameOrNames | None = None,
    history: int | None = None,
    horizon: int | None = None,
    climatology: bool | None = None,
    calibration: bool | None = None,
    bounds: Bounds | Unset | None = UNSET,
    conserve: bool | NameOrNames | None = None,
    time_budget: float | None = None,
    seed: int | None = None,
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
) -> Identification:
    """Fit a model of the STARIMA family, with the evidence for its orders and tests of its residuals.

    Parameters
    ----------
    data
        Files, or data in memory: anything that `read` accepts.
    model
        "star", "starima", "gstar" or "gstarima".
    lags
        The number of time lags in the STACF, the STPACF and the whiteness test. Default: 10, or more if the model
        requires.
    classical
        Use the textbook bands and tests, which assume independent locations.
    plot
        A .png, .pdf or .svg file for the STACF, STPACF and residuals of the first four targets.
    order
        The AR lags, differences and MA lags, such as `(1, 0, 1)`. Default: selected from the data.
    weights
        A kind of spatial weights, such as "rook" or "knn", or a matrix or its file. Default: "auto".
    target, covariates, known, static, history, horizon, climatology, calibration, bounds, conserve, time_budget, seed
        As for `fit`.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`.
    **settings
        The model's own settings, which `models(name)` lists, and the other options of `read`, such as `encoding`.

    Returns
    -------
    Identification
        The tables of each step, and the fitted `model`.

    Raises
    ------
    OptionError
        If the model is not of the STARIMA family, or an option is unknown or invalid.
    DataError
        If the data is invalid, or too short for `history` and `horizon`.
    FileError
        If a file cannot be read, or an output cannot be written or overlaps an input.

    Examples
    --------
    >>> identification = fc.identify("wind.csv", "gstar", stations="stations.csv", order=(1, 0, 0))
    >>> coefficients = identification.model.summary()
    """
    options = collect_options(locals(), STARIMA_OPTIONS, FIT_OPTIONS, READ_OPTIONS) | settings
    diagnostic_tests = DiagnosticTests.parse({"lags": lags, "classical": classical})
    _validate_model(model)
    if plot is not None:
        validate_figure_path("plot", plot, collect_input_paths(data, options))
    config = resolve_config(model, options)
    context = config.create_context()
    training_data = load_training_data(data, config)
    record = training_data.record
    if diagnostic_tests.lags and 2 * diagnostic_tests.lags > record.span:
        raise OptionError(
            f"lags={diagnostic_tests.lags} is over half of the {record.span} time steps.\nReduce or omit `lags`."
        )
    fitted = fit_model(config, training_data, record, context)
    with limit_blas_threads():
        analysis = ResidualAnalysis.from_model(fitted, record, diagnostic_tests)
        result = Identification.from_analysis(analysis, record)
    if plot is not None:
        from fieldcast.reporting.residual_plots import plot_diagnostics
        from fieldcast.reporting.style import save_figure

        save_figure(plot_diagnostics(analysis, result.correlogram, result.residual_correlogram), plot)
    return result


def _validate_model(model: str) -> None:
    if not (spec := get_model_spec(model)).is_starima:
        choices = format_list(name for name, candidate in MODELS.items() if candidate.is_starima)
        raise OptionError(f"{spec.name} has no orders to identify.\nChoose from: {choices}.")
