"""`FitConfig`, and the one function that builds it from the keyword options of a public call."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from fieldcast.core.config import Names, Settings, make_field, select_fields
from fieldcast.core.context import Executor, FitContext
from fieldcast.core.errors import (
    OptionError,
    UnknownOptionError,
    find_nearest_names,
    format_list,
    make_unknown_name_error,
)
from fieldcast.core.options import FIT_OPTIONS
from fieldcast.forecasters.config import (
    ForecasterConfig,
    ModelConfig,
    PipelineConfig,
    RuntimeConfig,
    TaskConfig,
    get_pipeline_defaults,
    get_settings_class,
    resolve_baseline,
)
from fieldcast.forecasters.constraint_config import ConstraintConfig
from fieldcast.forecasters.neural.config import MaskingConfig, PhysicsLossConfig, TrainingConfig
from fieldcast.forecasters.registry import DEFAULT_MODEL, MODELS, ModelSpec, get_model_spec
from fieldcast.inference.model import FittedModel
from fieldcast.io.options import ReadOptions
from fieldcast.io.paths import InputPaths
from fieldcast.io.read import Source
from fieldcast.training.external import CORRECTION_MODEL, check_can_correct, is_external_forecast
from fieldcast.training.fine_tuning import FineTuningConfig, FineTuningSource
from fieldcast.training.input_paths import collect_input_paths

SHARED_TRAINING_OPTIONS = ("batch_size", "max_steps")
"""The fields of `TrainingConfig` that every model accepts, so that one call can configure several models."""


class DataConfig(Settings):
    """The role of each variable, and the simulator of new training clips."""

    target: Names = make_field(FIT_OPTIONS["target"])
    covariates: Names = make_field(FIT_OPTIONS["covariates"])
    known: Names = make_field(FIT_OPTIONS["known"])
    static: Names = make_field(FIT_OPTIONS["static"])
    fresh: Callable[[int], Any] | None = make_field(FIT_OPTIONS["fresh"])

    @property
    def variables(self) -> tuple[str, ...]:
        return self.target + self.covariates + self.known + self.static


@dataclass(frozen=True, kw_only=True)
class FitConfig(ForecasterConfig):
    """Every option of one fit, validated. Each part records which of its fields were set explicitly."""

    data: DataConfig = field(default_factory=DataConfig)
    read: ReadOptions = field(default_factory=ReadOptions)
    fine_tuning: FineTuningConfig = field(default_factory=FineTuningConfig)
    init: FineTuningSource | None = None
    external_forecast: Source | None = None  # the forecast that the model corrects
    input_paths: InputPaths = ()  # the files that the options name

    @property
    def result_options(self) -> dict[str, Any]:
        """The explicit options that define the model: all but those of `runtime` and `read`."""
        parts = (
            self.data,
            self.task,
            self.pipeline,
            self.fine_tuning,
            self.model.settings,
            self.training,
            self.physics,
            self.model.baseline_settings,
            self.constraints,
        )
        return {name: value for part in parts for name, value in part.explicit_values.items()}

    @property
    def explicit_options(self) -> dict[str, Any]:
        """Every option that was set explicitly, or inherited from `init`."""
        return self.result_options | self.runtime.explicit_values | self.read.explicit_values

    def with_options(self, changes: Mapping[str, Any]) -> "FitConfig":
        """Return a copy with `changes` applied and validated."""
        return FitConfig(
            **_parse_parts(self.spec, {**self.explicit_options, **changes}),
            masking=self.masking,
            init=self.init,
            external_forecast=self.external_forecast,
            input_paths=self.input_paths,
        )

    def with_reference_model(self, name: str) -> "FitConfig":
        """Return the config of model `name` for the same task, with that model's defaults and no calibration."""
        task = self.task.model_copy(update={"calibration": False})
        return FitConfig(model=ModelConfig(get_model_spec(name)), task=task)

    @property
    def time_budget(self) -> float:
        """The seconds allowed for the fit, which are infinite by default for most models."""
        return self.runtime.time_budget or self.spec.budget

    def create_context(self, executor: Executor | None = None) -> FitContext:
        """Return the context of a fit whose time budget starts now."""
        return FitContext(monotonic() + self.time_budget, executor=executor)


def resolve_config(
    model: Any, options: Mapping[str, Any], *, is_resumable: bool = False, masking: MaskingConfig | None = None
) -> FitConfig:
    """Validate the `model` and the keyword `options` of a public call, without reading its data.

    `is_resumable` says that this is the call's only fit, which allows `checkpoint` and `scheduler`. Raises
    `OptionError` if an option is unknown, invalid, or in conflict with another.
    """
    if isinstance(model, FittedModel):
        raise OptionError(
            f"The model is a {model.name} that is already trained.\nTo fine-tune a network, give it as `init`."
        )
    input_paths, options = collect_input_paths(None, options), dict(options)
    init_source, external_forecast = options.pop("init", None), None
    if is_external_forecast(options.get("baseline")):  # a network receives its `linear` correction
        external_forecast, options["baseline"] = options["baseline"], CORRECTION_MODEL

    if init_source is not None:
        init = FineTuningSource.open(init_source, model)
        spec, options = init.resolve_spec(model), init.merge_options(options)
    else:
        default_model = DEFAULT_MODEL if external_forecast is None else CORRECTION_MODEL
        spec, init = get_model_spec(default_model if model is None else model), None
    if external_forecast is not None:
        check_can_correct(spec)
        if not spec.is_network:
            del options["baseline"]

    config = FitConfig(
        **_parse_parts(spec, options),
        masking=masking,
        init=init,
        external_forecast=external_forecast,
        input_paths=input_paths,
    )
    _check_consistency(config, is_resumable)
    return config


def _check_consistency(config: FitConfig, is_resumable: bool) -> None:
    """Raise OptionError for a valid option that this fit cannot use."""
    if not is_resumable and config.runtime.checkpoint:
        raise OptionError(
            "checkpoint holds a single fit, so only fit, forecast and pretrain accept it.\nRemove `checkpoint`."
        )
    if not is_resumable and config.runtime.scheduler is not None:
        raise OptionError("This function runs its fits in one process, so it takes no `scheduler`.\nRemove it.")
    if not config.init and (config.fine_tuning.freeze or config.fine_tuning.unrelated):
        name = "freeze" if config.fine_tuning.freeze else "unrelated"
        raise OptionError(
            f"{name} applies to a network given as `init`, and there is none.\nPass `init`, or remove `{name}`."
        )


def _parse_parts(spec: ModelSpec, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the typed parts of a `FitConfig`. An option goes to every part that has a field of its name."""

    def parse_part[Part: Settings](part_class: type[Part], defaults: Mapping[str, Any] | None = None) -> Part:
        return part_class.parse(select_fields(part_class, options), defaults)

    pipeline, runtime = parse_part(PipelineConfig, get_pipeline_defaults(spec)), parse_part(RuntimeConfig)
    preset = _get_nominal_preset(spec, pipeline.preset)
    if spec.is_network:
        from fieldcast.forecasters.neural.devices import find_device

        find_device(runtime.device)
    elif pipeline.baseline:
        raise OptionError(f"Only a network corrects a baseline, and {spec.name} is not one.\nRemove `baseline`.")

    valid_names = list_option_names(spec, pipeline.baseline)
    for name in options:
        if name not in valid_names:
            raise _make_option_error(spec, name, valid_names)

    baseline_settings = parse_part(_get_baseline_settings_class(spec, pipeline.baseline), preset)
    return {
        "model": ModelConfig(spec, parse_part(get_settings_class(spec), preset), baseline_settings),
        "training": parse_part(TrainingConfig, preset) if spec.is_network else _parse_shared_training(options),
        "physics": parse_part(PhysicsLossConfig, preset) if spec.is_network else PhysicsLossConfig(),
        "constraints": parse_part(ConstraintConfig, preset),
        "pipeline": pipeline,
        "runtime": runtime,
        "read": parse_part(ReadOptions),
        "data": parse_part(DataConfig),
        "task": parse_part(TaskConfig),
        "fine_tuning": parse_part(FineTuningConfig),
    }


def _parse_shared_training(options: Mapping[str, Any]) -> TrainingConfig:
    return TrainingConfig.parse({name: options[name] for name in SHARED_TRAINING_OPTIONS if name in options})


def _get_nominal_preset(spec: ModelSpec, name: str) -> Mapping[str, Any]:
    """Return the preset's values for a typical grid, against which the options are checked before reading."""
    preset_names = spec.load().presets if spec.is_network else ["auto"]
    if name not in preset_names:
        raise make_unknown_name_error(f"{spec.name} preset", name, preset_names)
    if not spec.is_network:
        return {}
    from fieldcast.nn.architecture import ProblemSize

    return spec.load().presets[name](ProblemSize((64, 64), 1, False))


def _get_baseline_settings_class(spec: ModelSpec, baseline_name: str | None) -> type[Settings]:
    """Return the settings class of the baseline. A hybrid always has one, even if `baseline_name` is None."""
    if spec.requires_starima_baseline:
        baseline_name = baseline_name or spec.baseline
    baseline = resolve_baseline(spec, baseline_name)
    return get_settings_class(baseline) if baseline else Settings


def list_model_settings_classes(spec: ModelSpec, baseline_name: str | None) -> list[type[Settings]]:
    """Return the settings classes that depend on the model and on the baseline that it corrects."""
    if not spec.is_network:
        return [get_settings_class(spec), ConstraintConfig]
    baseline_class = _get_baseline_settings_class(spec, baseline_name)
    return [get_settings_class(spec), TrainingConfig, PhysicsLossConfig, baseline_class, ConstraintConfig]


SHARED_OPTIONS = (
    *DataConfig.model_fields,
    *TaskConfig.model_fields,
    *PipelineConfig.model_fields,
    *RuntimeConfig.model_fields,
    *FineTuningConfig.model_fields,
    *SHARED_TRAINING_OPTIONS,
    "init",
)
"""The options of `fit` that every model accepts, other than those of `read` and the constraints."""


def list_option_names(spec: ModelSpec, baseline_name: str | None) -> list[str]:
    """Return the name of every option that `fit` accepts for the model."""
    classes: list[type[Settings]] = [*list_model_settings_classes(spec, baseline_name), ReadOptions]
    return [*SHARED_OPTIONS, *(name for settings_class in classes for name in settings_class.model_fields)]


def _make_option_error(spec: ModelSpec, name: str, valid_names: Iterable[str]) -> OptionError:
    """Return the error for an option that the model lacks: the models that have it, or else the nearest names."""
    if name in ("quantiles", "members"):
        return OptionError(f"{name} is an option of prediction, not of fitting.\nPass it to `predict` or `forecast`.")
    if name in TrainingConfig.model_fields or name in PhysicsLossConfig.model_fields:
        return OptionError(
            f"{spec.name} has no option {name!r}, which is a setting of the networks.\n"
            f"Remove `{name}`, or choose a network, such as mlp or unet."
        )
    owners = _find_models_with_setting(name, is_network=False)
    # Importing the networks takes seconds, so a non-neural model does so only if the name is no misspelling.
    if spec.is_network or not (owners or find_nearest_names(name, valid_names)):
        owners += _find_models_with_setting(name, is_network=True)
    if owners:
        return OptionError(f"{spec.name} has no option {name!r}.\nThese models do: {format_list(owners, 6)}.")
    return UnknownOptionError(name, valid_names, spec.name, f"`fieldcast models {spec.name}` lists its options.")


def _find_models_with_setting(name: str, is_network: bool) -> list[str]:
    specs = (spec for spec in MODELS.values() if spec.is_network == is_network)
    return [spec.name for spec in specs if name in get_settings_class(spec).model_fields]
