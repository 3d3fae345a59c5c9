"""Evaluation of a fitted model on time steps after its training period."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, timedelta
from typing import Any

from fieldcast.api.cluster import Scheduler, connect_cluster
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
from fieldcast.core.config import select_fields
from fieldcast.core.options import MODEL_INPUT_OPTIONS, SCORE_OPTIONS
from fieldcast.data.variables import ThresholdsLike
from fieldcast.evaluation.options import ScoreOptions, parse_breakdown
from fieldcast.evaluation.scores import Scores
from fieldcast.io.read import Source
from fieldcast.model_selection.scoring import drop_empty_steps, score_new_data, select_required_steps
from fieldcast.training.input_paths import collect_input_paths


@suggest_parameters
def evaluate(
    model: Model,
    data: Source,
    *,
    by: str = "lead",
    by_lead: bool = True,
    metrics: Sequence[str] | str = (),
    quantiles: Sequence[float] | float | None = None,
    members: int | None = None,
    thresholds: ThresholdsLike = None,
    windows: Sequence[int] | int | None = None,
    equal_weights: bool = False,
    seed: int = 0,
    data_range: tuple[float, float] | float | None = None,
    frame_sums: bool = False,
    scheduler: Scheduler = None,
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
) -> Any:
    """Score a model, and persistence, on the steps of `data` after its training period.

    A forecast starts at every such step that has a full horizon after it, and earlier steps serve as history. A network
    that corrects a baseline is also scored without the network, in a row named after the baseline. In a collection of
    clips, those used in training are excluded.

    Parameters
    ----------
    model
        A fitted model, from `fit` or `load`.
    data
        Data that includes steps after the training period: anything that `read` accepts.
    by
        "lead" or "season" for a table; "location" or "wavelength" for a Dataset.
    by_lead
        Whether to report each lead separately.
    metrics
        Additional metrics: acc, csi, pod, far, fss, spectrum, ssim, psnr, crps, pinball, coverage, spread, rank, brier
        or rpss. See Notes for the columns that each adds.
    quantiles
        The levels for pinball. The outermost two bound the interval. Default: 0.05, 0.5 and 0.95.
    members
        The number of members for crps, spread, rank, brier and rpss. Default: 32.
    thresholds
        Event thresholds for csi, pod, far, fss and brier, for all targets or for each named one. Pass numbers in the
        units of the targets, or a mapping from targets to numbers.
    windows
        The window sizes for fss, in cells. Default: those of 3, 9 and 27 that fit.
    equal_weights
        Weight the cells of a latitude-longitude grid equally, and not by area. Default: False.
    seed
        The random seed of the ensemble members. Default: 0.
    data_range
        The range for ssim and psnr: a low and a high, or a width above the lowest training value. Default: that of the
        training data.
    frame_sums
        Add MSE and MAE summed over a frame, as in the Moving MNIST tables. Default: False.
    scheduler
        The address of a Dask scheduler to distribute the work on, or in Python a `Client`.
    baseline
        The runs of the external forecast that the model was fitted to correct.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`. The options given to `fit` apply by default, except `period`, `start`, `step` and `stations`.
        None cancels an option that was given to `fit`.
    **format_options
        The other options of `read`, such as `encoding` or `date_pattern`.

    Returns
    -------
    pandas.DataFrame or xarray.Dataset
        `mse`, `rmse`, `mae`, `bias` (forecast minus observation), `mape` (percent), `r2` and the `count` of values,
        indexed by target, model and, if `by_lead`, lead in steps. `r2` pools all locations and times. `mape` is NaN
        where the values reach or cross zero, `r2` where they are constant, and both for a direction. The name of the
        columns states how the cells were weighted.

        By location, `<target>_<score>` over model, lead and the spatial dimensions. By wavelength, the variance of the
        `forecast` and of the `truth`, and their `ratio`.

    Raises
    ------
    OptionError
        If `model` is not a fitted model, or an option is unknown or invalid.
    DataError
        If the data does not match the model's, or has no forecast period after the training steps.
    FileError
        If a file cannot be read.
    ClusterError
        If `scheduler` cannot be reached.

    Notes
    -----
    "acc" is the anomaly correlation. "spectrum" adds `spectrum_ratio`, which is below 1 for a blurred forecast.

    For events, "csi", "pod" and "far" add columns such as `csi_<threshold>`, and "fss" adds `fss_<threshold>_<window>`.

    For quantiles there are "pinball" and "coverage", which also adds `width`. For ensemble members there are "crps",
    "spread" (with `spread_skill`), "rank" (the histogram, as `rank_1`, `rank_2` and so on), "brier" (as
    `brier_<threshold>`) and "rpss".

    For the frames of a grid, "ssim" and "psnr" (dB) also add their range as `range_low` and `range_high`. `frame_sums`
    adds `frame_mse` and `frame_mae`.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
    >>> scores = fc.evaluate(model, "era5.nc", metrics=["crps", "coverage"])
    >>> maps = fc.evaluate(model, "era5.nc", by="location")
    """
    options = collect_options(locals(), SCORE_OPTIONS, MODEL_INPUT_OPTIONS) | format_options
    by = parse_breakdown(by)
    return score_data(model, data, by=by, scheduler=scheduler, **options).by(by, by_lead)


def score_data(model: Model, data: Source, **options: Any) -> Scores:
    """Read `data` and score `model` on it. `options` holds score options, read options and `scheduler`."""
    check_fitted(model, "evaluate")
    score_config, scheduler = ScoreOptions.parse(select_fields(ScoreOptions, options)), options.pop("scheduler", None)
    read_options = {name: value for name, value in options.items() if name not in ScoreOptions.model_fields}
    record = model.read(data, **read_options).record
    record = select_required_steps(model, record, score_config)
    with connect_cluster(scheduler) as executor:
        scores = score_new_data(model, drop_empty_steps(record, executor), score_config, executor=executor)
    return replace(scores, input_paths=collect_input_paths([data, model], read_options))
