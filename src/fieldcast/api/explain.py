"""Attribution of a forecast value to past cells, lags and variables."""

from datetime import date, timedelta
from typing import Any

from fieldcast.api.explanation import Explanation
from fieldcast.api.model import Model, check_fitted
from fieldcast.attribution.forecast_value import ExplainConfig, attribute_forecast
from fieldcast.attribution.location import LocationSpec, resolve_location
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
from fieldcast.core.errors import OptionError
from fieldcast.core.options import MODEL_INPUT_OPTIONS
from fieldcast.core.record import Record
from fieldcast.io.paths import attach_input_paths
from fieldcast.io.read import Source
from fieldcast.runtime.memory import limit_blas_threads
from fieldcast.training.input_paths import collect_input_paths


@limit_blas_threads()
@suggest_parameters
def explain(
    model: Model,
    data: Source,
    *,
    at: LocationSpec = None,
    lead: int = 1,
    target: str | None = None,
    method: str = "auto",
    sample: int | None = None,
    max_forecasts: int | None = None,
    progress: bool | None = None,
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
) -> Explanation:
    """Attribute one value of `model.predict(data)` to the input cells, lags and variables.

    Parameters
    ----------
    model
        A fitted model, from `fit` or `load`.
    data
        As for `Model.predict`.
    at
        The location: (lat, lon) or (y, x), which selects the nearest one; a station name; or zero-based indices, as
        `{"row": 3, "column": 5}` or `{"index": 3}`. A single series needs none.
    lead
        The lead to explain. 1 is the step after the data.
    target
        The target, if there are several. A level is written as in `t[level=850]`.
    method
        "integrated-gradients" for `linear` and networks, "occlusion" for any model, or "auto".
    sample
        The zero-based index of the clip, if there are several.
    max_forecasts
        The maximum number of forecasts for occlusion. More resolve more individual values.
    progress
        Show a progress bar. Default: on in terminals and notebooks.
    baseline
        The runs of the external forecast that the model was fitted to correct.
    variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`. The options given to `fit` apply by default, except `period`, `start`, `step` and `stations`.
        None cancels an option that was given to `fit`.
    **format_options
        The other options of `read`, such as `encoding` or `date_pattern`.

    Returns
    -------
    Explanation
        The effect of each input value, with a summary in words and a figure.

    Raises
    ------
    OptionError
        If `model` is not a fitted model, or an option is unknown or invalid.
    DataError
        If the data does not match the model's, or is too short.
    FileError
        If a file cannot be read.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
    >>> explanation = fc.explain(model, "era5.nc", at=(52.5, -1.9), lead=3)
    >>> explanation.save("explanation.png")
    """
    read_options = collect_options(locals(), MODEL_INPUT_OPTIONS) | format_options
    check_fitted(model, "explain")
    config = ExplainConfig.parse(
        {
            "target": target,
            "lead": lead,
            "method": method,
            "sample": sample,
            "max_forecasts": max_forecasts,
            "progress": progress,
        }
    )
    geometry = model.schema.geometry
    location = resolve_location(at, geometry)
    record = _read_clip(model, data, config.sample, read_options)
    dataset = attribute_forecast(model, record, location.index, config)
    return Explanation(attach_input_paths(dataset, model, collect_input_paths(data, read_options)), geometry, location)


def _read_clip(model: Model, data: Source, sample: int | None, read_options: dict[str, Any]) -> Record:
    clips = list(model.read(data, **read_options).relabeled_record.iter_clips())
    if (len(clips) > 1 and sample is None) or (sample or 0) >= len(clips):
        raise OptionError(
            f"sample={sample} names none of the data's {len(clips)} clips.\nGive a number from 0 to {len(clips) - 1}."
        )
    return clips[sample or 0]
