"""Products of an ensemble forecast: threshold and tercile probabilities, anomalies and regional means."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any

import xarray as xr

from fieldcast.core.arguments import Box, NameOrNames, Selection, StationTable, collect_options, suggest_parameters
from fieldcast.core.config import select_fields
from fieldcast.core.errors import DataError, OptionError
from fieldcast.core.options import READ_OPTIONS
from fieldcast.core.time_axis import format_time
from fieldcast.data.variables import ThresholdsLike, assign_thresholds
from fieldcast.io.options import ReadOptions
from fieldcast.io.paths import attach_input_paths
from fieldcast.io.read import Source, read
from fieldcast.postprocessing.ensemble import EnsembleForecast, open_forecast
from fieldcast.postprocessing.products import ProductOptions, average_over_regions, iter_products
from fieldcast.runtime.atomic_write import PathLike
from fieldcast.training.input_paths import collect_input_paths

_REGION_OPTION_NAMES = "`domain`, `boxes`, `groups`, `mask` or `polygons`"


@suggest_parameters
def products(
    forecast: xr.Dataset | PathLike,
    *,
    target: Sequence[str] | str = (),
    above: ThresholdsLike = None,
    below: ThresholdsLike = None,
    reference: Source | None = None,
    reference_period: str | tuple[str | None, str | None] | None = None,
    window: int | None = None,
    domain: bool = False,
    boxes: Mapping[str, Sequence[float]] | None = None,
    groups: Mapping[str, Sequence[object]] | None = None,
    mask: xr.DataArray | xr.Dataset | PathLike | None = None,
    mask_variable: str | None = None,
    polygons: Any = None,
    name_property: str | None = None,
    quantiles: Sequence[float] | float | None = None,
    select: Selection | None = None,
    box: Box | None = None,
    resample: str | None = None,
    amounts: NameOrNames | None = None,
    states: NameOrNames | None = None,
    deaccumulate: NameOrNames | None = None,
    stations: StationTable | None = None,
    dayfirst: bool | None = None,
    axes: NameOrNames | None = None,
    start: str | date | None = None,
    step: str | timedelta | None = None,
    **format_options: Any,
) -> xr.Dataset:
    """Derive probabilities, terciles, anomalies and regional means from an ensemble forecast.

    Without regions, each product is on the locations of the forecast. With regions, each member is first averaged by
    area over each region, and every product is computed from those means.

    Parameters
    ----------
    forecast
        The result of `predict(members=...)`, or its NetCDF file or Zarr store.
    target
        The targets to use. Default: all that have members.
    above
        Thresholds in the units of the targets, or a mapping from targets to thresholds. Each adds the probability
        `<name>_above_<value>`.
    below
        The same, for `<name>_below_<value>`.
    reference
        Past data, as for `read`. It adds `<name>_normal`, `<name>_anomaly`, and the probabilities
        `<name>_below_normal`, `_near_normal` and `_above_normal`, which are separated at `_lower_tercile` and
        `_upper_tercile`.
    reference_period
        The part of `reference` to use, such as "1991/2020".
    window
        For steps shorter than a month, the days on each side of a date that count as its season. Default: 15.
    domain
        Add the region "domain", which has all locations.
    boxes
        Regions by name, each as west, south, east and north.
    groups
        Regions by name, each a list of stations.
    mask
        A field of weights from 0 to 1, or of a code or label for each region; a file with such a field; or the name of
        such a coordinate of the forecast.
    mask_variable
        The variable in the file `mask`, if it has several.
    polygons
        GeoJSON, its path, or a GeoDataFrame.
    name_property
        The property that names each polygon. Default: `name`, or a similar one.
    quantiles
        The levels of `<name>_quantile` for regions. Default: 0.05, 0.5 and 0.95.
    select, box, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
        As for `read`. They apply to `reference`.
    **format_options
        The other options of `read`, such as `encoding` or `date_pattern`.

    Returns
    -------
    xarray.Dataset
        The products, which `write` accepts.

    Raises
    ------
    OptionError
        If no product is requested, or an option is unknown or invalid.
    DataError
        If the forecast has no members, or `reference` or a region does not match it.
    FileError
        If a file cannot be read.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
    >>> forecast = model.predict("era5.nc", members=50)
    >>> probabilities = fc.products(forecast, above=300, domain=True)
    """
    read_options = collect_options(locals(), READ_OPTIONS) | format_options
    ReadOptions.parse(read_options)  # rejects an unknown option before its prerequisite is checked
    options = ProductOptions.parse(select_fields(ProductOptions, locals()))
    _check_options(
        options, reference is not None, {"reference_period": reference_period, "window": window, **read_options}
    )
    dataset = open_forecast(forecast)
    ensembles = EnsembleForecast.from_dataset(dataset, options.target)
    targets = [ensemble.variable for ensemble in ensembles]
    thresholds_by_side = {
        "above": assign_thresholds(options.above, targets),
        "below": assign_thresholds(options.below, targets),
    }
    attrs, reference_data = dict(dataset.attrs), None
    if options.has_regions:
        ensembles = average_over_regions(ensembles, options)
        attrs.pop("featureType", None)
    if reference is not None:
        reference_data = _read_reference(
            reference, reference_period, {"variables": [variable.name for variable in targets]} | read_options
        )
        attrs["reference_period"] = " to ".join(map(format_time, reference_data["time"].values[[0, -1]]))
    fields = {
        f"{ensemble.variable.name}{suffix}": field
        for ensemble in ensembles
        for suffix, field in iter_products(ensemble, options, thresholds_by_side, reference_data)
    }
    inputs = {"reference": reference, "mask": mask, "polygons": polygons, **read_options}
    return attach_input_paths(xr.Dataset(fields, attrs=attrs), collect_input_paths(forecast, inputs))


def _check_options(options: ProductOptions, has_reference: bool, reference_options: Mapping[str, Any]) -> None:
    """Reject options whose prerequisite is missing, and calls that request no product."""
    missing_requirements = {
        name: "`reference`" for name, value in reference_options.items() if value is not None and not has_reference
    }
    for name, requirement in (("mask_variable", "mask"), ("name_property", "polygons")):
        if getattr(options, name) is not None and getattr(options, requirement) is None:
            missing_requirements[name] = f"`{requirement}`"
    if options.quantiles and not options.has_regions:
        missing_requirements["quantiles"] = _REGION_OPTION_NAMES
    for name, requirement in missing_requirements.items():
        raise OptionError(f"{name} is for {requirement}, which is not given.\nPass that too, or remove `{name}`.")
    if not (options.above or options.below or has_reference or options.has_regions):
        raise OptionError(f"No product is requested.\nGive `above`, `below`, `reference`, {_REGION_OPTION_NAMES}.")


def _read_reference(source: Source, period: Any, read_options: dict[str, Any]) -> xr.Dataset:
    """Read the reference data, and raise DataError if it lacks the first or last year of `period`."""
    read_options = read_options if period is None else read_options | {"period": period}
    reference_data = read(source, **read_options)
    requested, actual = (
        ReadOptions.parse(read_options).period,
        [format_time(time) for time in reference_data["time"].values[[0, -1]]],
    )
    if (
        requested
        and reference_data["time"].dtype.kind in "MO"
        and any(
            requested_time and requested_time[:4] != actual_time[:4]
            for requested_time, actual_time in zip(requested, actual, strict=True)
        )
    ):
        raise DataError(
            f"The reference is too short for the period {'/'.join(end or '' for end in requested)}: within it, it runs "
            f"from {actual[0]} to {actual[1]}.\nAdd the other years, or name a period that it covers."
        )
    return reference_data
