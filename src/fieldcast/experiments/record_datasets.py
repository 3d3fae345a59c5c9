"""Preparation of the experiments' records, which are split in time into training, validation and test periods."""

import numpy as np
import xarray as xr

from fieldcast.core.errors import DataError, format_list
from fieldcast.core.time_axis import format_time, infer_time_axis, to_time_indices
from fieldcast.experiments.datasets import (
    DatasetRequest,
    ExperimentData,
    TrainTestSplit,
    coarsen_grid,
    format_spatial_shape,
)
from fieldcast.io.coordinates import find_horizontal_coords, get_spatial_dims
from fieldcast.io.read import read
from fieldcast.training.config import DataConfig
from fieldcast.training.data import resolve_roles

_MONTHS_PER_YEAR = 12
_SPLIT_FRACTIONS = 0.7, 0.8
"""The fractions of the record at which validation and testing begin, if the paper gives none."""


def prepare_yearly_split(request: DatasetRequest) -> ExperimentData:
    """Split a grid with the last calendar year for testing and the previous year for validation.

    A record too short for that is split 7:1:1.
    """
    values = _read_gridded_target(request)
    year = values["time"].dt.year.values
    unique_years = np.unique(year)
    if len(unique_years) > 2 and np.sum(year < unique_years[-2]) >= np.sum(year == unique_years[-2]):
        split_indices = _validate_split_indices(len(year), np.searchsorted(year, unique_years[-2:]), request)
    else:
        split_indices = _validate_split_indices(len(year), np.multiply((7 / 9, 8 / 9), len(year)), request)
    dataset = values.to_dataset()
    properties = _describe_dataset(dataset, split_indices) | {
        "variable": str(values.name),
        "area": _describe_area(values),
    }
    return ExperimentData((_build_split("temperature", dataset, split_indices),), properties)


def prepare_monthly_anomalies(request: DatasetRequest) -> ExperimentData:
    """Prepare anomalies from the training period's monthly means, with and without a 12-month trailing mean.

    A centered mean would leak the future. Even a trailing mean shares 11 of its 12 terms with its next value, so the
    unsmoothed anomalies are also forecast and scored, on the same months.
    """
    values = _read_gridded_target(request)
    _check_consecutive_months(values)
    validation_start, test_start = _validate_split_indices(
        len(values), np.multiply(_SPLIT_FRACTIONS, len(values)), request, dropped_steps=_MONTHS_PER_YEAR - 1
    )
    departures = _subtract_monthly_means(values.load(), validation_start)
    series = {"smoothed": _compute_trailing_mean(departures), "unsmoothed": departures[_MONTHS_PER_YEAR - 1 :]}
    split_indices = validation_start - _MONTHS_PER_YEAR + 1, test_start - _MONTHS_PER_YEAR + 1
    splits = tuple(_build_split(name, array.to_dataset(), split_indices) for name, array in series.items())
    properties = _describe_dataset(series["smoothed"].to_dataset(), split_indices)
    return ExperimentData(splits, properties | {"record": f"{len(values):,} months", "area": _describe_area(values)})


def prepare_multivariate(request: DatasetRequest) -> ExperimentData:
    """Prepare several variables at the same stations or cells: by default all that vary in time."""
    dataset = _read_dataset(request)
    names = [
        name for name, variable in dataset.data_vars.items() if "time" in variable.dims and variable.dtype.kind in "iuf"
    ]
    if not names or not get_spatial_dims(dataset[names[0]]) or dataset[names[0]].isel(time=0).size < 2:
        raise DataError("The data has no variable at several locations.\nGive stations or a grid.")
    dataset, step_count = dataset[names], dataset.sizes["time"]
    split_indices = _validate_split_indices(step_count, np.multiply(_SPLIT_FRACTIONS, step_count), request)
    return ExperimentData(
        (_build_split("variables", dataset, split_indices),),
        _describe_dataset(dataset, split_indices) | {"variables": format_list(names)},
    )


def _read_dataset(request: DatasetRequest) -> xr.Dataset:
    dataset = read(
        request.source, **{**request.read_options, **({"variables": request.targets} if request.targets else {})}
    )
    if "sample" in dataset.dims:
        raise DataError("The data is a collection of clips, but this recipe needs one record.\nGive a single series.")
    return dataset.isel(time=slice(-request.sizes.steps, None)) if request.sizes.steps else dataset


def _read_gridded_target(request: DatasetRequest) -> xr.DataArray:
    """Read the single gridded target of `request`, coarsened to the requested size."""
    dataset = _read_dataset(request)
    name, *other_targets = resolve_roles(DataConfig(target=request.targets), dataset).targets
    values = dataset[name].squeeze([dim for dim, size in dataset[name].sizes.items() if size == 1 and dim != "time"])
    if other_targets or values.ndim != 3 or len(get_spatial_dims(values)) != 2:
        raise DataError(
            f"This recipe needs one variable on a grid, not {format_list((name, *other_targets))} over "
            f"{format_list(values.dims)}.\n"
            "Give gridded data, and choose with `target` and `select`."
        )
    if values["time"].dtype.kind in "iuf":
        raise DataError(f"The steps of {name} have no dates.\nSpecify them with `start` and `step`.")
    coarsened = coarsen_grid(values, request.sizes.cells)
    return coarsened if request.sizes.cells is None else coarsened.load()


def _check_consecutive_months(values: xr.DataArray) -> None:
    months = (_MONTHS_PER_YEAR * values["time"].dt.year + values["time"].dt.month).values
    if len(breaks := np.flatnonzero(np.diff(months) != 1)):
        before, after = map(format_time, values["time"].values[breaks[0] : breaks[0] + 2])
        raise DataError(
            f"This recipe needs one step for every month, but {before} is followed by {after}.\n"
            "Pass resample=1MS for shorter steps, or a `period` without gaps."
        )


def _subtract_monthly_means(values: xr.DataArray, training_steps: int) -> xr.DataArray:
    """Subtract each calendar month's mean over the complete years in the first `training_steps`.

    A 12-month mean of the result therefore equals the smoothed value minus the cell's overall mean.
    """
    result = values.values.astype(np.float32)
    for month in range(_MONTHS_PER_YEAR):
        result[month::_MONTHS_PER_YEAR] -= (
            values[month : training_steps - training_steps % _MONTHS_PER_YEAR : _MONTHS_PER_YEAR].mean("time").values
        )
    attrs = {"long_name": f"anomaly of {values.name}", "units": values.attrs.get("units", "")}
    return xr.DataArray(result, values.coords, values.dims, values.name, attrs)


def _compute_trailing_mean(values: xr.DataArray) -> xr.DataArray:
    """Return the 12-month trailing mean, summed by slices because a rolling window copies the record 12 times."""
    total = values[_MONTHS_PER_YEAR - 1 :].copy()
    for lag in range(1, _MONTHS_PER_YEAR):
        total += values.values[_MONTHS_PER_YEAR - 1 - lag : -lag]
    return total.copy(data=total.values / _MONTHS_PER_YEAR)


def _validate_split_indices(
    step_count: int, split_indices: np.ndarray, request: DatasetRequest, dropped_steps: int = 0
) -> tuple[int, int]:
    """Return the first indices of the validation and test periods, after checking that each period is long enough.

    The first `dropped_steps` steps are not available for training.
    """
    validation_start, test_start = (int(index) for index in split_indices.round())
    if (
        validation_start - dropped_steps < request.window_length
        or min(test_start - validation_start, step_count - test_start) < request.horizon
    ):
        raise DataError(
            f"The data's {step_count} steps leave {max(0, validation_start - dropped_steps)} for training, "
            f"{test_start - validation_start} for validation and "
            f"{step_count - test_start} for the test, but those need {request.window_length}, {request.horizon} "
            f"and {request.horizon}.\n"
            "Pass a longer record, or use `period` to end it with a complete year."
        )
    return validation_start, test_start


def _build_split(name: str, dataset: xr.Dataset, split_indices: tuple[int, int]) -> TrainTestSplit:
    """Split `dataset` at `split_indices`.

    The test set keeps all earlier steps as history for its first forecasts; `evaluate` scores only the later ones.
    """
    validation_start, test_start = split_indices
    return TrainTestSplit(
        name, dataset.isel(time=slice(test_start)), {name: dataset}, (test_start - validation_start) / test_start
    )


def _describe_dataset(dataset: xr.Dataset, split_indices: tuple[int, int]) -> dict[str, str]:
    times, first = dataset["time"].values, next(iter(dataset.data_vars.values()))
    time_axis = infer_time_axis(times)
    periods = (f"{format_time(part[0])} to {format_time(part[-1])}" for part in np.split(times, split_indices))
    properties = {"locations": format_spatial_shape(first), "step": time_axis.step_label}
    if missing := int(np.ptp(to_time_indices(time_axis, times))) + 1 - len(times):
        properties["step"] += f", with {missing:,} missing"
    return properties | dict(zip(("training", "validation", "test"), periods, strict=True))


def _describe_area(values: xr.DataArray) -> str:
    if (names := find_horizontal_coords(values.coords, geographic=True)) is None:
        return "without latitudes and longitudes"
    bounds = (float(reduce(values[name])) for name in names for reduce in (np.min, np.max))
    return "latitudes {:.1f} to {:.1f}, longitudes {:.1f} to {:.1f}".format(*bounds)
