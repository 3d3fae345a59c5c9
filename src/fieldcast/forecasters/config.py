"""The typed options from which a pipeline is built. This module does not import torch."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from fieldcast.core.config import Settings, StepCount, make_field
from fieldcast.core.errors import OptionError, format_list
from fieldcast.core.options import FIT_OPTIONS, RUN_OPTIONS
from fieldcast.forecasters.constraint_config import ConstraintConfig
from fieldcast.forecasters.neural.config import MaskingConfig, PhysicsLossConfig, TrainingConfig
from fieldcast.forecasters.registry import MODELS, ModelSpec, get_model_spec


class TaskConfig(Settings):
    """The window lengths, the validation split and the seed. A length of None is chosen from the data."""

    history: StepCount | None = make_field(FIT_OPTIONS["history"])
    horizon: StepCount | None = make_field(FIT_OPTIONS["horizon"])
    validation: float = make_field(FIT_OPTIONS["validation"], ge=0, le=0.5)
    calibration: bool = make_field(FIT_OPTIONS["calibration"])
    seed: int = make_field(FIT_OPTIONS["seed"], ge=0, lt=2**63)


class PipelineConfig(Settings):
    """The stages that surround a model. Their defaults depend on the model and its preset."""

    preset: str = make_field(FIT_OPTIONS["preset"])
    climatology: bool = make_field(FIT_OPTIONS["climatology"])
    baseline: str | None = make_field(FIT_OPTIONS["baseline"])


def _validate_directory(directory: Any) -> Any:
    if directory == "" or isinstance(directory, bool):
        raise ValueError("it should be the path of a directory")
    return directory


class RuntimeConfig(Settings):
    """Where and for how long a fit runs. These options are not saved with the model."""

    time_budget: float | None = make_field(FIT_OPTIONS["time_budget"], gt=0)
    device: str = make_field(FIT_OPTIONS["device"])
    progress: bool | None = make_field(FIT_OPTIONS["progress"])
    checkpoint: Annotated[Path | None, BeforeValidator(_validate_directory)] = make_field(RUN_OPTIONS["checkpoint"])
    scheduler: Any = make_field(RUN_OPTIONS["scheduler"])


@dataclass(frozen=True)
class ModelConfig:
    """A model, with its own settings and those of the baseline that it corrects."""

    spec: ModelSpec
    settings: Settings = field(default_factory=Settings)
    baseline_settings: Settings = field(default_factory=Settings)


@dataclass(frozen=True, kw_only=True)
class ForecasterConfig:
    """The options that `build_pipeline` needs.

    A preset depends on the size of the data, so the builder applies it to every field that was not set explicitly.
    """

    model: ModelConfig
    task: TaskConfig = field(default_factory=TaskConfig)
    pipeline: PipelineConfig = field(default_factory=PipelineConfig)
    constraints: ConstraintConfig = field(default_factory=ConstraintConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    physics: PhysicsLossConfig = field(default_factory=PhysicsLossConfig)
    masking: MaskingConfig | None = None  # set for pretraining
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec


def get_settings_class(spec: ModelSpec) -> type[Settings]:
    """Return the class of the model's own settings: `Settings`, which has no fields, if it has none."""
    if spec.is_network:
        return spec.load().settings
    field_types: dict[str, Any] = {field.name: field.type for field in fields(spec.load())}
    return field_types.get("settings", Settings)


def get_pipeline_defaults(spec: ModelSpec) -> dict[str, Any]:
    """Return the model's defaults for the fields of `PipelineConfig`."""
    return {"climatology": spec.anomalies, "baseline": spec.baseline if spec.is_network else None}


def resolve_baseline(network: ModelSpec, name: str | None) -> ModelSpec | None:
    """Return the spec of baseline `name`, or None. Raise `OptionError` if `network` cannot correct it."""
    spec = get_model_spec(name) if name else None
    if network.requires_starima_baseline and not (spec and spec.is_starima):
        choices = format_list(name for name, other_spec in MODELS.items() if other_spec.is_starima)
        raise OptionError(
            f"{network.name} corrects a model of the STARIMA family, so baseline={name!r} is not allowed.\n"
            f"Choose from: {choices}; or use mlp, which takes any baseline or none."
        )
    if spec and not spec.can_be_baseline:
        choices = format_list(name for name, other_spec in MODELS.items() if other_spec.can_be_baseline)
        reason = "is itself a network" if spec.is_network else "may itself hold networks"
        raise OptionError(f"baseline={name!r} {reason}.\nChoose from: {choices}, none.")
    return spec
