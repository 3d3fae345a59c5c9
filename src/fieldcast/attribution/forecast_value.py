"""Attribution of one forecast value: the choice of its target, method and reference."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from pydantic import BeforeValidator, Field

from fieldcast.attribution.dataset import build_explanation_dataset
from fieldcast.attribution.gradients import compute_integrated_gradients
from fieldcast.attribution.inputs import AttributionInputs, OutputIndex, ReferenceFunction
from fieldcast.attribution.location import format_location
from fieldcast.attribution.occlusion import Occluder
from fieldcast.core.capabilities import count_forward_passes
from fieldcast.core.config import Settings
from fieldcast.core.errors import DataError, OptionError, make_unknown_name_error
from fieldcast.core.record import Record
from fieldcast.core.sampling import sample_stratified
from fieldcast.data.harmonics import describe_harmonics, predict_climatology
from fieldcast.data.schema import Schema
from fieldcast.data.statistics import Statistics
from fieldcast.data.variables import Variable
from fieldcast.forecasters.linear.ridge import LinearForecaster
from fieldcast.forecasters.naive import Persistence
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.inference.model import FittedModel
from fieldcast.inference.request import find_next_origin, warn_if_stale
from fieldcast.runtime.progress import show_progress

_MEAN_SAMPLE_STEPS = 512
_GRADIENTS = "integrated-gradients"


class ExplainConfig(Settings):
    """The validated options of `explain`."""

    target: Any
    lead: int = Field(ge=1)
    method: Annotated[
        Literal["auto", "integrated-gradients", "occlusion"],
        BeforeValidator(lambda name: _GRADIENTS if name in ("gradients", "integrated_gradients") else name),
    ]
    sample: int | None = Field(ge=0)
    max_forecasts: int | None = Field(ge=16, le=10**6)
    progress: bool | None


@dataclass(frozen=True)
class _ExplainedTarget:
    """The target layer whose forecast is explained."""

    variable: Variable
    label: str
    layer: int  # index among the layers of all targets
    channel: int  # for a direction, the sine channel


def attribute_forecast(model: FittedModel, record: Record, location_index: int, config: ExplainConfig) -> xr.Dataset:
    """Return the effect of each input value on the forecast after `record`, at one location and lead."""
    schema, geometry = model.schema, model.schema.geometry
    selected_target = _select_target(schema, config.target)
    location_name = format_location(location_index, geometry)
    output_index = OutputIndex(config.lead - 1, selected_target.channel, location_index)
    _check_output_index(model, output_index, selected_target, location_name)
    method = _select_method(model, selected_target, config.method)
    origin = find_next_origin(record, model.forecaster.min_history, model.history, model.horizon)
    if model.forecaster.min_history:
        warn_if_stale(record, origin, model.history)
    reference, reference_description = _build_reference(model, record)
    window = AttributionInputs.from_record(
        model.forecaster, record, origin, model.horizon, reference, _map_channels_to_layers(schema)
    )
    endpoint_forecasts = window.predict_endpoints(model.forecaster)[:, output_index.lead, :, output_index.location]

    def decode_output(forecasts: np.ndarray) -> np.ndarray:
        """Decode (copy, channel) forecasts. A direction is unwrapped to within 180 degrees of the explained one."""
        decoded = schema.decode_for_scoring(forecasts[..., None], endpoint_forecasts[0, :, None])[0]
        return decoded[:, selected_target.layer, 0].astype(float)

    def compute_output(copies: Record, origins: np.ndarray) -> np.ndarray:
        return decode_output(model.forecaster.predict(copies, origins)[:, output_index.lead, :, output_index.location])

    with show_progress("Explaining", config.progress) as report_progress:
        report_progress(0, method.replace("-", " "))
        occluder = Occluder(config.max_forecasts, count_forward_passes(model.forecaster), report_progress)
        if method == _GRADIENTS:
            attribution = compute_integrated_gradients(model.forecaster, window, output_index, model.horizon, occluder)
        else:
            attribution = occluder(compute_output, window, output_index.location)
    attrs = {
        "model": model.name,
        "target": selected_target.label,
        "place": location_name,
        "lead": config.lead,
        "method": method,
        "reference": reference_description,
    }
    return build_explanation_dataset(
        schema, window, attribution, decode_output(endpoint_forecasts), selected_target.variable.units, attrs
    )


def _select_target(schema: Schema, name: str | None) -> _ExplainedTarget:
    targets: dict[str, _ExplainedTarget] = {}
    first_channel = 0
    for variable in schema.targets:
        for index, label in enumerate(variable.labels):
            targets[label] = _ExplainedTarget(variable, label, len(targets), first_channel + index)
        first_channel += len(variable.channels)
    if name is None and len(targets) > 1:
        raise OptionError(f"The model has {len(targets)} targets.\nChoose one as `target`: {'; '.join(targets)}.")
    if name is not None and str(name) not in targets:
        raise make_unknown_name_error("target", name, targets)
    return next(iter(targets.values())) if name is None else targets[str(name)]


def _check_output_index(
    model: FittedModel, output_index: OutputIndex, target: _ExplainedTarget, location_name: str
) -> None:
    if output_index.lead >= model.horizon:
        raise OptionError(
            f"lead={output_index.lead + 1} is beyond the {model.horizon} steps that the model was fitted for.\n"
            "Choose an earlier lead, or fit with a longer `horizon`."
        )
    if not model.forecaster.constraints.observed[output_index.channel, output_index.location]:
        raise DataError(
            f"{target.label} was never observed at {location_name}, so it has no forecast there.\n"
            "Choose a location that has observations."
        )


def _select_method(model: FittedModel, target: _ExplainedTarget, requested: str) -> str:
    spec = get_model_spec(model.name)
    restrictions = {
        f"{model.name} has no gradients": not (
            spec.is_network or isinstance(model.forecaster.flatten().forecaster, LinearForecaster)
        ),
        f"{model.name} forecasts by sampling": spec.is_generative,
        f"{target.label} is a direction": target.variable.is_circular,
        f"{target.label} has a conserved total": target.label in model.forecaster.constraints.conserved,
    }
    restriction = next((text for text, applies in restrictions.items() if applies), None)
    if restriction and requested == _GRADIENTS:
        raise OptionError(f"{restriction}, so method={requested!r} does not apply.\nUse occlusion, or remove `method`.")
    return "occlusion" if restriction or requested == "occlusion" else _GRADIENTS


def _map_channels_to_layers(schema: Schema) -> np.ndarray:
    """Return the layer index of each channel."""
    variables = [schema.variables[name] for name in schema.roles.variables]
    offsets = np.cumsum([0, *(variable.layers.size for variable in variables)])
    return np.concatenate(
        [
            offset + np.arange(len(variable.channels)) % variable.layers.size
            for offset, variable in zip(offsets, variables, strict=False)
        ]
    )


def _build_reference(model: FittedModel, record: Record) -> tuple[ReferenceFunction, str]:
    """Return the reference function and its description. A model without a climatology stores only target means."""
    if deseasonalizer := model.forecaster.deseasonalizer:
        description = f"the model's climatology ({describe_harmonics(deseasonalizer.cycles)})"
        return partial(predict_climatology, deseasonalizer.cycles, record.time_axis), description
    assert isinstance(model.persistence_model, Persistence)
    means = model.persistence_model.means
    if record.frame_shape[0] > len(means):
        subsample = record.select_steps(
            np.isin(record.time_indices, sample_stratified(record.time_indices, _MEAN_SAMPLE_STEPS))
        )
        means = np.concatenate(
            [means, Statistics.from_record(subsample).location_means[len(means) :].astype(means.dtype)]
        )
    return lambda time_indices: np.broadcast_to(means, (len(time_indices), *means.shape)), "each location's mean"
