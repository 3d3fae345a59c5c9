"""Imputation of a Dataset: inserting its absent steps, and labeling the imputed values."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import xarray as xr
from pydantic import Field

from fieldcast.core.config import Settings
from fieldcast.core.errors import DataError
from fieldcast.core.external_forecast import ExternalForecast
from fieldcast.core.time_axis import TimeAxis, match_month_anchor, to_time_indices
from fieldcast.data.grid import Grid
from fieldcast.data.variables import Variable
from fieldcast.inference.imputation import Imputer
from fieldcast.inference.model import FittedModel
from fieldcast.runtime.memory import limit_blas_threads
from fieldcast.runtime.progress import show_progress

_MAX_VALUES = 2**30
SKILL_ATTRIBUTES = ("values_checked", "fill_rmse", "interpolation_rmse")
_FLAG_ATTRS = {"flag_values": np.array([0, 1], np.int8), "flag_meanings": "as_given filled"}


class ImputationConfig(Settings):
    """The validated options of `fill`."""

    members: int = Field(0, ge=0, le=1000)
    seed: int = Field(0, ge=0)
    max_gap: int = Field(ge=0)
    progress: bool | None = None


def impute_dataset(
    model: FittedModel, dataset: xr.Dataset, external_forecast: ExternalForecast | None, config: ImputationConfig
) -> xr.Dataset:
    """Return the targets of `dataset` with their missing values imputed, with flags and any members."""
    schema = model.schema
    time_axis = match_month_anchor(schema.time_axis, dataset["time"].values)
    time_indices = to_time_indices(schema.time_axis, dataset["time"].values)
    missing_steps = _find_missing_steps(time_indices, config.max_gap)
    _check_size(dataset, len(missing_steps), config.members)
    dataset = _insert_steps(dataset, time_indices, missing_steps, time_axis)
    record = replace(schema.to_record(dataset, external_forecast), time_axis=time_axis)
    imputer = Imputer(model.forecaster, record, model.history, model.horizon)
    skill = _estimate_skill(model, imputer)
    filled = dataset[list(schema.roles.targets)].copy()
    for variable, is_imputed, versions in _split_by_variable(
        model, imputer.original_values, _impute_versions(imputer, config)
    ):
        field, name = dataset[variable.name], variable.name
        cell_indices = _map_cell_indices(field, variable.layers + schema.grid)
        mean_field, *member_fields = (
            _insert_imputed_values(field, imputer.rows, cell_indices, is_imputed, values) for values in versions
        )
        flags = _insert_imputed_values(
            xr.zeros_like(field, np.int8), imputer.rows, cell_indices, is_imputed, is_imputed
        )
        filled[name] = mean_field
        attrs = {"long_name": f"where {name} was filled", **_FLAG_ATTRS, **skill.get(name, {})}
        filled[f"{name}_filled"] = flags.dims, flags.values, attrs
        if member_fields:
            filled[f"{name}_member"] = xr.Variable.concat(member_fields, "member").transpose(
                "sample", ..., missing_dims="ignore"
            )
    if config.members:
        filled = filled.assign_coords(member=("member", np.arange(config.members), {"standard_name": "realization"}))
    return filled


def _find_missing_steps(time_indices: np.ndarray, max_gap: int) -> np.ndarray:
    """Return the time indices in gaps of up to `max_gap` steps, and warn about longer gaps."""
    gaps = np.diff(time_indices) - 1
    if long_gap_count := int((gaps > max_gap).sum()):
        logging.getLogger("fieldcast").warning(
            "%d gaps in the time axis are not filled, because they exceed max_gap=%d steps.", long_gap_count, max_gap
        )
    is_short = (gaps > 0) & (gaps <= max_gap)
    ranges = (
        previous_index + np.arange(1, gap + 1)
        for previous_index, gap in zip(time_indices[:-1][is_short], gaps[is_short], strict=True)
    )
    return np.concatenate([time_indices[:0], *ranges])


def _check_size(dataset: xr.Dataset, added_steps: int, member_count: int) -> None:
    value_count = sum(field.size for field in dataset.data_vars.values()) * (1 + added_steps / dataset.sizes["time"])
    if (total_count := value_count * (1 + member_count)) > _MAX_VALUES:
        raise DataError(
            f"The filled record would hold {total_count:,.0f} values, and the limit is 2**30.\n"
            "Fill one `period` at a time, or reduce `members`."
        )


def _insert_steps(
    dataset: xr.Dataset, time_indices: np.ndarray, missing_steps: np.ndarray, time_axis: TimeAxis
) -> xr.Dataset:
    """Insert `missing_steps` as NaN. Existing timestamps are preserved, even if slightly off `time_axis`."""
    if not len(missing_steps):
        return dataset
    times = dataset["time"].values
    timestamps = np.concatenate([times, time_axis.to_times(missing_steps).astype(times.dtype)])
    return dataset.reindex(time=timestamps[np.argsort(np.concatenate([time_indices, missing_steps]))])


@limit_blas_threads()
def _impute_versions(imputer: Imputer, options: ImputationConfig) -> np.ndarray:
    """Impute the incomplete steps with the mean and then with each member: (version, step, channel, location)."""
    seeds = [None, *np.random.SeedSequence(options.seed).generate_state(options.members).tolist()]
    versions = np.empty((len(seeds), *imputer.original_values.shape), np.float32)
    with show_progress("Filling", options.progress) as report_progress:
        for version, seed in enumerate(seeds):
            for step, frame in enumerate(imputer.iter_imputed_frames(seed, version - 1)):
                versions[version, step] = frame
                report_progress(
                    (version + (step + 1) / len(imputer.rows)) / len(seeds), f"step {step + 1} of {len(imputer.rows)}"
                )
    return versions


@limit_blas_threads()
def _estimate_skill(model: FittedModel, imputer: Imputer) -> dict[str, dict[str, float]]:
    """Return the RMSE of the model and of temporal interpolation on masked observations, per incomplete target."""
    if not (samples := list(imputer.iter_validation_samples())):
        return {}
    truth, *estimates = map(np.stack, zip(*samples, strict=True))
    errors = np.stack([np.subtract(*model.schema.decode_for_scoring(estimate, truth)) for estimate in estimates])
    targets, skill = model.schema.targets, {}
    split_indices = np.cumsum([variable.layers.size for variable in targets])[:-1]
    for target, target_errors in zip(targets, np.split(errors, split_indices, axis=-2), strict=True):
        if not (is_valid := np.isfinite(target_errors).all(axis=0)).any():
            continue
        model_rmse, interpolation_rmse = np.sqrt(
            np.square(target_errors[:, is_valid], dtype=float).mean(axis=1)
        ).tolist()
        skill[target.name] = dict(
            zip(SKILL_ATTRIBUTES, (int(is_valid.sum()), model_rmse, interpolation_rmse), strict=True)
        )
        if model_rmse > interpolation_rmse:
            logging.getLogger("fieldcast").warning(
                "On hidden values of %s, this model is worse than interpolation in time: its RMSE is %.3g against "
                "%.3g. Train it for longer, or interpolate.",
                *(target.name, model_rmse, interpolation_rmse),
            )
    return skill


def _split_by_variable(
    model: FittedModel, original: np.ndarray, versions: np.ndarray
) -> Iterator[tuple[Variable, np.ndarray, np.ndarray]]:
    """Yield each target, its imputation mask and its decoded versions, over (step, layer, location)."""
    targets = model.schema.targets
    split_indices = np.cumsum([target.layers.size for target in targets])[:-1]
    before, after = (np.split(model.schema.decode(values), split_indices, axis=-2) for values in (original, versions))
    return (
        (target, np.isnan(old) & ~np.isnan(new[0]), new)
        for target, old, new in zip(targets, before, after, strict=True)
    )


def _map_cell_indices(field: xr.DataArray, layout: Grid) -> np.ndarray:
    """Return the flat index of each model cell in one step of `field`, which may be larger or ordered differently."""
    step = field.isel(sample=0, time=0, missing_dims="ignore", drop=True)
    return layout.align(step.copy(data=np.arange(step.size).reshape(step.shape))).values.ravel()


def _insert_imputed_values(
    field: xr.DataArray, rows: np.ndarray, cell_indices: np.ndarray, is_imputed: np.ndarray, values: np.ndarray
) -> xr.Variable:
    """Return a copy of `field` with `values` set where `is_imputed`. Both are over (row, layer, location)."""
    ordered = field.variable.transpose("sample", "time", ..., missing_dims="ignore")
    cells = np.array(ordered.values, np.result_type(field.dtype, values.dtype), order="C")
    steps, layers, locations = np.nonzero(is_imputed)
    by_step = cells.reshape(field.sizes.get("sample", 1) * field.sizes["time"], -1)
    by_step[rows[steps], cell_indices[layers * is_imputed.shape[2] + locations]] = values[is_imputed]
    encoding = {name: value for name, value in field.encoding.items() if name == "grid_mapping"}
    return xr.Variable(ordered.dims, cells, field.attrs, encoding).transpose(*field.dims)
