"""The attributions of a forecast as a labeled Dataset."""

from typing import Any

import numpy as np
import xarray as xr

from fieldcast.attribution.inputs import AttributionInputs
from fieldcast.attribution.occlusion import Attribution
from fieldcast.core.version import __version__
from fieldcast.data.schema import Schema
from fieldcast.io.coordinates import is_crs


def build_explanation_dataset(
    schema: Schema,
    window: AttributionInputs,
    attribution: Attribution,
    endpoint_forecasts: np.ndarray,
    units: str,
    metadata: dict[str, Any],
) -> xr.Dataset:
    """Build the Dataset of an explanation. `endpoint_forecasts` holds the forecast and the reference forecast."""
    variables = [schema.variables[name] for name in schema.roles.variables]
    channels = np.split(window.reference, np.cumsum([len(variable.channels) for variable in variables])[:-1], axis=1)
    reference = np.concatenate(
        [variable.decode(part) for variable, part in zip(variables, channels, strict=True)], axis=1
    )
    time_axis, grid, unit_attrs = window.source.time_axis, schema.grid, {"units": units} if units else {}

    def build_variable(values: np.ndarray, name: str, attrs: dict[str, str]) -> xr.Variable:
        """Convert (step, layer, location) values to a variable ordered from the newest step."""
        values = values[::-1].swapaxes(0, 1).reshape(values.shape[1], len(values), *grid.sizes.values())
        mappings = [{"grid_mapping": name} for name, coord in grid.coords.items() if is_crs(coord.attrs)]
        return xr.Variable(
            ("variable", "lag", *grid.dims), values, {"long_name": name, **attrs}, next(iter(mappings), {})
        )

    effects = np.where(np.isnan(reference), np.nan, attribution.effects)
    totals = attribution.effects.sum(axis=2)
    summaries = {
        "by_variable": ("variable", totals.sum(axis=0), "effects summed over lags and locations"),
        "by_lag": ("lag", totals.sum(axis=1)[::-1], "effects summed over variables and locations"),
        "forecast": ((), endpoint_forecasts[0], "the forecast that is explained"),
        "reference_forecast": ((), endpoint_forecasts[1], "the forecast with every input at the reference"),
        "remainder": (
            (),
            endpoint_forecasts[0] - endpoint_forecasts[1] - totals.sum(),
            "forecast minus reference forecast, minus all effects",
        ),
    }
    data = {
        "attribution": build_variable(effects, f"effect on the forecast of {metadata['target']}", unit_attrs),
        "reference": build_variable(reference, "the value that each input is measured from, in its own units", {}),
        "block": build_variable(
            attribution.blocks, "number of values that were occluded together and share one effect", {}
        ),
        **{key: (dims, values, {"long_name": name, **unit_attrs}) for key, (dims, values, name) in summaries.items()},
    }
    coords = {
        "variable": [label for variable in variables for label in variable.labels],
        "variable_units": ("variable", [variable.units for variable in variables for _ in variable.labels]),
        "lag": (
            "lag",
            window.origin - window.time_indices[::-1],
            {"long_name": "steps before the first forecast step"},
        ),
        "time": ("lag", time_axis.to_times(window.time_indices[::-1])),
        **{name: (coord.dims, np.copy(coord.values), coord.attrs) for name, coord in grid.coords.items()},
    }
    valid_time = time_axis.format_index(window.origin + metadata["lead"] - 1)
    return xr.Dataset(data, coords, metadata | {"valid_time": valid_time, "source": f"fieldcast {__version__}"})
