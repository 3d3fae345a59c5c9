"""Threshold and tercile probabilities, anomalies and regional statistics of an ensemble forecast."""

from collections.abc import Iterator, Mapping
from typing import Annotated

import numpy as np
import xarray as xr
from pydantic import Field

from fieldcast.core.config import Names, TupleOf
from fieldcast.core.errors import DataError, OptionError
from fieldcast.core.prediction import compute_required_draws
from fieldcast.data.normals import MIN_VALUES, WINDOW_DAYS, ReferenceClimatology
from fieldcast.data.variables import Thresholds, format_threshold
from fieldcast.io import units
from fieldcast.postprocessing.ensemble import EnsembleForecast
from fieldcast.postprocessing.regions import RegionOptions

_DEFAULT_QUANTILES = (0.05, 0.5, 0.95)
type ProductFields = Iterator[tuple[str, xr.DataArray]]
"""Products, each with the suffix that follows the target in its name."""


class ProductOptions(RegionOptions):
    """The validated options of `products`."""

    target: Names
    above: Thresholds
    below: Thresholds
    window: int | None = Field(ge=0, le=182)
    quantiles: TupleOf[Annotated[float, Field(gt=0, lt=1)]]


def average_over_regions(ensembles: list[EnsembleForecast], options: ProductOptions) -> list[EnsembleForecast]:
    first = ensembles[0]
    if any(ensemble.grid.sizes != first.grid.sizes or ensemble.grid.dims != first.grid.dims for ensemble in ensembles):
        raise DataError("The targets are on different grids, so they share no regions.\nChoose one with `target`.")
    covered = np.logical_or.reduce(np.concatenate([ensemble.valid_mask for ensemble in ensembles]))
    regions = options.build_regions(first.point_forecast, first.grid, covered)
    return [ensemble.average_over_regions(regions) for ensemble in ensembles]


def iter_products(
    ensemble: EnsembleForecast,
    options: ProductOptions,
    thresholds_by_side: Mapping[str, Mapping[float, list[str]]],
    reference_data: xr.Dataset | None,
) -> ProductFields:
    if options.has_regions:
        yield from _iter_regional_statistics(ensemble, sorted(set(options.quantiles or _DEFAULT_QUANTILES)))
    for side, thresholds in thresholds_by_side.items():
        for value, names in thresholds.items():
            if ensemble.variable.name in names:
                yield f"_{side}_{format_threshold(value)}", _compute_exceedance_probability(ensemble, side, value)
    if reference_data is not None:
        yield from _iter_climatological_products(ensemble, reference_data, options.window)


def _iter_regional_statistics(ensemble: EnsembleForecast, levels: list[float]) -> ProductFields:
    """Yield the regional mean and quantiles.

    Member k of m is the quantile k / (m + 1), which gives nominal coverage.
    """
    member_count, (extreme_level, required_count) = len(ensemble.members), compute_required_draws(levels)
    if member_count < required_count:
        raise DataError(
            f"The forecast has {member_count} members, but the quantile {extreme_level:g} requires {required_count}.\n"
            "Predict more members, or give `quantiles` nearer to 0.5."
        )
    attrs = ensemble.variable.attrs
    yield "", ensemble.to_dataarray(ensemble.forecast, **attrs)
    quantile_fields = [
        ensemble.to_dataarray(values, **attrs) for values in np.quantile(ensemble.members, levels, 0, method="weibull")
    ]
    yield (
        "_quantile",
        xr.concat(
            quantile_fields, xr.DataArray(levels, dims="quantile", name="quantile"), coords="minimal", compat="override"
        ),
    )


def _compute_exceedance_probability(ensemble: EnsembleForecast, side: str, value: float) -> xr.DataArray:
    members, variable = ensemble.members, ensemble.variable
    probability = np.mean(members > value if side == "above" else members < value, axis=0)
    event = f"{side} {format_threshold(value)} {variable.units}".strip()
    return _label_probability(ensemble, probability, event).assign_attrs(threshold=value)


def _label_probability(ensemble: EnsembleForecast, values: np.ndarray, event: str) -> xr.DataArray:
    values = np.where(np.isnan(ensemble.members).any(axis=0), np.nan, values.clip(0, 1))
    return ensemble.to_dataarray(values, long_name=f"probability that {_get_long_name(ensemble)} is {event}", units="1")


def _iter_climatological_products(
    ensemble: EnsembleForecast, reference_data: xr.Dataset, window: int | None
) -> ProductFields:
    """Yield the anomaly, the tercile probabilities and the normals, relative to `reference_data`."""
    name, unit, times = _get_long_name(ensemble), ensemble.variable.units, ensemble.point_forecast["time"].values
    record, remedy = (
        ensemble.align_reference(reference_data),
        "Give a longer reference, of the forecast's time of year and day.",
    )
    if window is not None and (record.time_axis.is_monthly or not record.time_axis.periods):
        raise OptionError(
            f"window={window} is for dated steps under a month, and these are of {record.time_axis.step_label}.\n"
            "Remove `window`."
        )
    climatology = ReferenceClimatology(record, remedy, WINDOW_DAYS if window is None else window)
    climatology.check_coverage(times)
    normals = climatology.compute_normals(times)
    if np.isnan(normals.mean + ensemble.forecast).all():
        raise DataError(
            f"The reference is too short: nowhere in the forecast does it have {MIN_VALUES} values of "
            f"{ensemble.variable.name} for the season.\nGive one with fewer gaps, or a wider `window`."
        )
    unit_attrs = {"units": unit} if unit else {}
    difference_attrs = (
        {"units_metadata": "temperature: difference"} if units.normalize_units(unit) in units.TEMPERATURE_UNITS else {}
    )
    anomaly = ensemble.forecast - normals.mean
    yield "_anomaly", ensemble.to_dataarray(anomaly, long_name=f"anomaly of {name}", **unit_attrs, **difference_attrs)
    lower, upper = (
        indicators.mean(axis=0, dtype=float) for indicators in normals.iter_cumulative_indicators(ensemble.members)
    )
    for category, probability in {"below": lower, "near": upper - lower, "above": 1 - upper}.items():
        probability = np.where(normals.has_distinct_terciles, probability, np.nan)
        yield f"_{category}_normal", _label_probability(ensemble, probability, f"{category} normal")
    for key, values in {"normal": normals.mean, "lower_tercile": normals.lower, "upper_tercile": normals.upper}.items():
        yield f"_{key}", ensemble.to_dataarray(values, long_name=f"{key.replace('_', ' ')} of {name}", **unit_attrs)


def _get_long_name(ensemble: EnsembleForecast) -> str:
    return str(ensemble.variable.attrs.get("long_name", ensemble.variable.name))
