"""The opened data of a fit, with the roles of its variables and the default window lengths."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import xarray as xr

from fieldcast.core.context import Executor
from fieldcast.core.errors import OptionError, format_list, make_unknown_name_error
from fieldcast.core.record import Record, VariableRoles
from fieldcast.data.schema import Schema
from fieldcast.evaluation.splitters import TemporalSplitter, drop_missing_steps
from fieldcast.forecasters.config import TaskConfig
from fieldcast.inference.model import get_sample_labels
from fieldcast.io.coordinates import get_spatial_dims
from fieldcast.io.paths import InputPaths, get_input_paths, validate_no_overlap
from fieldcast.io.read import Source, read_dataset
from fieldcast.training.config import DataConfig, FitConfig
from fieldcast.training.epoch_data import build_epoch_loader
from fieldcast.training.external import open_baseline_forecast


@dataclass(frozen=True)
class TrainingData:
    """The data of a fit, as records in the layout of `schema`."""

    schema: Schema
    source: Record  # every step that was read
    record: Record  # the steps of `source` at which a target has any value
    samples: xr.Variable | None  # the clip labels, if the data is a collection of clips
    default_splitter: TemporalSplitter
    input_paths: InputPaths  # of the data, and of the files that the options name
    epoch_loader: Callable[[int], Record] | None = None  # returns the `fresh` clips of each epoch

    def build_splitter(self, task: TaskConfig) -> TemporalSplitter:
        """Return the splitter for the window lengths of `task`, or for the default of each that it leaves unset."""
        default = self.default_splitter
        return replace(default, history=task.history or default.history, horizon=task.horizon or default.horizon)


def load_training_data(source: Source, config: FitConfig, executor: Executor | None = None) -> TrainingData:
    """Read `source` as `config` specifies, and check that the model can be fitted on its variables."""
    input_paths = tuple(dict.fromkeys(get_input_paths(source) + config.input_paths))
    if config.runtime.checkpoint:
        validate_no_overlap(config.runtime.checkpoint, input_paths)
    read_options = config.read.with_variables(config.data.variables) if config.data.target else config.read
    dataset = read_dataset(source, read_options)

    roles = resolve_roles(_inherit_roles(config, dataset), dataset)
    schema = Schema.from_dataset(dataset, roles, preserve_float64=config.spec.uses_float64)
    if config.init:
        config.init.check_schema(schema)
    external_forecast = None
    if config.external_forecast is not None:
        external_forecast = open_baseline_forecast(dataset, config.external_forecast, schema)

    all_steps = schema.to_record(dataset, external_forecast).load()
    record = drop_missing_steps(all_steps, executor)
    epoch_loader = None
    if config.data.fresh:
        epoch_loader = build_epoch_loader(config.data.fresh, config.spec, schema, all_steps, config.read)
    samples = get_sample_labels(dataset)
    splitter = TemporalSplitter(
        *_choose_window_lengths(record), len(record.time_indices), has_clips=samples is not None
    )
    return TrainingData(schema, all_steps, record, samples, splitter, input_paths, epoch_loader)


def _inherit_roles(config: FitConfig, dataset: xr.Dataset) -> DataConfig:
    """Return the roles, in the channel order of `init` where they name the same variables.

    Without a `target`, each unset role takes the variables of `init` that `dataset` has.
    """
    if config.init is None:
        return config.data
    explicit_roles, inherited = config.data.explicit_values, {}
    for role, names in get_role_options(config.init.model.schema.roles).items():
        if role != "static" and set(names) == set(explicit_roles.get(role, ())):
            inherited[role] = names
        elif role not in explicit_roles and not config.data.target:
            unassigned = (name for name in names if name not in config.data.variables)
            inherited[role] = tuple(name for name in unassigned if name in dataset.variables)
    return config.data.model_copy(update=inherited)


def get_role_options(roles: VariableRoles) -> dict[str, tuple[str, ...]]:
    """Return the variables of each role, keyed by the option of `fit` that sets it."""
    return {"target": roles.targets, "covariates": roles.covariates, "known": roles.known, "static": roles.static}


def resolve_roles(config: DataConfig, dataset: xr.Dataset) -> VariableRoles:
    """Return the roles of the variables of `dataset`. Without a `target`, the only candidate is the target."""
    for name in config.variables:
        if name not in dataset.variables:
            raise make_unknown_name_error("variable", name, dataset.data_vars)
        if config.variables.count(name) > 1:
            raise OptionError(
                f"{name} is named twice among target, covariates, known and static.\n"
                "Give it one role. A target's own past is always an input."
            )
    targets = config.target or (_infer_target(dataset, config.variables),)
    return VariableRoles(targets, config.covariates, config.known, config.static)


def _infer_target(dataset: xr.Dataset, assigned_variables: tuple[str, ...]) -> str:
    """Return the one unassigned numeric time series that has the most spatial dimensions."""
    ranks = {
        str(name): len(get_spatial_dims(field))
        for name, field in dataset.data_vars.items()
        if "time" in field.dims and field.dtype.kind in "biuf" and name not in assigned_variables
    }
    candidates = [name for name, rank in ranks.items() if rank == max(ranks.values())]
    if len(candidates) != 1:
        raise OptionError(
            f"Specify which variable to forecast, with `target`.\nChoose from: {format_list(candidates)}."
        )
    return candidates[0]


def _choose_window_lengths(record: Record) -> tuple[int, int]:
    """Return the default `history` and `horizon`, which depend on the time step and shrink for a short record."""
    periods = record.time_axis.periods or {"day": 0, "week": 0, "year": 0}
    history, horizon = 12, 12
    if 12 <= periods["day"] <= 48:
        history = round(periods["day"])
    elif periods["day"] == 1:
        history, horizon = 14, 7
    elif 0 < periods["year"] < 6:
        history, horizon = 8, 4
    max_length = max(1, record.span // 2 if record.n_clips > 1 else len(record.time_indices) // 8)
    return min(history, max_length), min(horizon, max_length)
