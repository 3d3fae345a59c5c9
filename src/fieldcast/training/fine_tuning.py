"""The options and weights that fine-tuning inherits from a source model, and the compatibility checks."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from fieldcast.core.config import Settings, parse_names, select_fields
from fieldcast.core.errors import DataError, OptionError, format_list
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.data.schema import Schema
from fieldcast.evaluation.leakage import PretrainingCoverage, PretrainingSources
from fieldcast.forecasters.config import ForecasterConfig, PipelineConfig, TaskConfig
from fieldcast.forecasters.neural.config import TrainingConfig
from fieldcast.forecasters.pipeline import get_networks
from fieldcast.forecasters.registry import ModelSpec, get_model_spec
from fieldcast.inference.model import FittedModel, load_model

if TYPE_CHECKING:
    from fieldcast.forecasters.neural.forecaster import NeuralForecaster
    from fieldcast.forecasters.neural.transfer import PretrainedWeights

_INPUT_CHANNEL_OPTIONS = {"calendar", "residuals_only", "echoes", "location_channels"}
"""The fields of `TrainingConfig` that determine the input channels."""

_OVERRIDABLE_OPTIONS = {
    *("dropout", "drop_path", "sampling", "sampling_share", "temperature", "divergence_weight"),
    *("history_loss", "difference_loss", "balance_loss", "consistency_loss", "decoupling_loss", "moment_loss"),
    *("sampler", "sampling_steps", "draws", "fill_share"),
}
"""Architecture settings that affect training or sampling, but not the meaning of any weight."""


def _parse_freeze(value: Any) -> Any:
    """Parse a fraction or layer names, either of which may be a string from the command line."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            return parse_names(value)
    if isinstance(value, int | float) and not 0 <= value <= 1:
        raise ValueError("a fraction of the layers should be from 0 to 1")
    return () if value is None else value


class FineTuningConfig(Settings):
    """The options that require `init`."""

    freeze: Annotated[tuple[str, ...] | float, BeforeValidator(_parse_freeze)] = ()
    unrelated: bool = False


@dataclass(frozen=True)
class FineTuningSource:
    """The model to fine-tune and its networks, of which an ensemble has several."""

    model: FittedModel
    networks: tuple["NeuralForecaster", ...]

    @classmethod
    def open(cls, init: Any, requested_model: Any) -> "FineTuningSource":
        """Load and validate `init`. `requested_model` is required to load the file of a custom network."""
        if isinstance(init, str | os.PathLike):
            is_custom = requested_model is not None and get_model_spec(requested_model).is_custom_network
            init = load_model(init, network=requested_model if is_custom else None)
        if not isinstance(init, FittedModel):
            raise OptionError(f"init takes a model or its path, not a {type(init).__name__}.\nGet one from `fit`.")
        if not get_model_spec(init.name).is_network:
            raise OptionError(
                f"init holds {init.name}, and only a network can be fine-tuned.\nRemove `init` to fit from scratch."
            )
        return cls(init, tuple(get_networks(init.forecaster)))

    def resolve_spec(self, requested_model: Any) -> ModelSpec:
        """Return the spec of the source's model. Raise OptionError if `requested_model` differs from it."""
        spec = get_model_spec(
            requested_model if requested_model is not None else self.networks[0].source or self.model.name
        )
        if spec.name != self.model.name:
            raise OptionError(f"init holds {self.model.name}, whose weights don't fit {spec.name}.\nRemove `model`.")
        return spec

    def merge_options(self, user_options: Mapping[str, Any]) -> dict[str, Any]:
        """Return `user_options` with defaults from the source, rejecting any that change the meaning of a weight."""
        settings, training = self.networks[0].settings, self.networks[0].training_config
        fixed = {
            **settings.model_dump(exclude=_OVERRIDABLE_OPTIONS),
            **training.model_dump(include=_INPUT_CHANNEL_OPTIONS),
            "history": self.model.history,
            "horizon": self.model.horizon,
            "climatology": self.model.forecaster.deseasonalizer is not None,
        }
        defaults = {
            **settings.model_dump(include=_OVERRIDABLE_OPTIONS),
            **training.model_dump(include={"objective", "mc_dropout"}),
            "ensemble": len(self.networks),
            "preset": self.model.options.get("preset", "auto"),
            "baseline": self._baseline,
        }
        if user_options.get("sampler", defaults.get("sampler")) != defaults.get("sampler"):
            defaults.pop("sampling_steps", None)  # they were chosen for the other sampler
        explicit = {
            name: value
            for name, value in user_options.items()
            if value is not None or name not in TaskConfig.model_fields
        }
        options = fixed | defaults | explicit
        validated_options = {
            name: value
            for group in (type(settings), TrainingConfig, PipelineConfig, TaskConfig)
            for name, value in group.parse(select_fields(group, options))
        }
        for name in fixed:
            if validated_options[name] != fixed[name]:
                raise _make_conflict_error(name, validated_options[name], fixed[name])
        if bool(validated_options["baseline"]) != bool(self._baseline):
            raise _make_conflict_error("baseline", validated_options["baseline"], self._baseline)
        return options

    @property
    def _baseline(self) -> str | None:
        requested_model = self.model.options.get("baseline") or get_model_spec(self.model.name).baseline
        return requested_model if self.networks[0].training_result.has_baseline else None

    def check_schema(self, schema: Schema) -> None:
        """Raise DataError if the time step or the variables of `schema` differ from the source's."""
        source = self.model.schema
        if schema.time_axis.step_label != source.time_axis.step_label:
            raise DataError(
                f"init was fitted on steps of {source.time_axis.step_label}, but the data has steps of "
                f"{schema.time_axis.step_label}.\n`resample` the finer of the two, or remove `init`."
            )
        for role in ("targets", "covariates", "known"):
            source_channels, channels = (_list_channels(compared_schema, role) for compared_schema in (source, schema))
            if source_channels != channels and not (role == "targets" and _is_renamed_target(source, schema)):
                raise DataError(
                    f"init was fitted with these {role}: {format_list(source_channels)}; but this fit has: "
                    f"{format_list(channels)}.\n"
                    "Use the same variables with the same names, or remove `init`."
                )

    def get_pretraining_sources(self, config: FineTuningConfig) -> PretrainingSources:
        """Return the coverage of all data that the source's weights were trained on, directly or indirectly."""
        coverage, schema = self.model.training_coverage, self.model.schema
        return (
            ()
            if config.unrelated
            else (*coverage.sources, (coverage.direct_coverage, schema.time_axis, schema.geometry))
        )

    def build_pretrained_weights(
        self,
        config: ForecasterConfig,
        fine_tuning: FineTuningConfig,
        schema: Schema,
        record: Record,
        task: ForecastTask,
    ) -> list["PretrainedWeights"]:
        """Return the initial weights for each network, with notes on the transfer."""
        from fieldcast.forecasters.neural.pretraining import MaskedAutoencoder
        from fieldcast.forecasters.neural.transfer import PretrainedWeights

        first_network = self.networks[0]
        has_same_objective = config.training.objective == first_network.training_config.objective
        should_keep_head = has_same_objective and not isinstance(first_network, MaskedAutoencoder)
        overlap_notes = _describe_overlap(self.get_pretraining_sources(fine_tuning), record, task)
        notes = (
            self._describe_source(schema, should_keep_head),
            *self._describe_dropped_constraints(config),
            *overlap_notes,
        )
        return [
            PretrainedWeights(
                network.name,
                network.weights,
                network.encoding,
                network.graph,
                self.model.schema,
                should_keep_head,
                fine_tuning.freeze,
                notes,
            )
            for network in self.networks
        ]

    def _describe_dropped_constraints(self, config: ForecasterConfig) -> list[str]:
        """Return a note on the source's constraints and physics losses, which may not hold for the new data."""
        names = []
        for part in (config.constraints, config.physics):
            source_part = type(part).parse(select_fields(type(part), self.model.options))
            names += [
                name for name in source_part.model_dump(exclude_defaults=True) if name not in part.model_fields_set
            ]
        if not names:
            return []
        return [
            f"The source was fitted with {format_list(names)}, which this fit does not inherit. Pass any that apply."
        ]

    def _describe_source(self, schema: Schema, should_keep_head: bool) -> str:
        return (
            f"The network for {format_list(schema.roles.targets)} started from one of "
            f"{format_list(self.model.schema.roles.targets)} over {self.model.period}"
            f"{'' if should_keep_head else ', with a new head'}."
        )


def _make_conflict_error(name: str, value: object, source_value: object) -> OptionError:
    return OptionError(
        f"{name}={value!r} conflicts with `init`, whose weights were trained with {name}={source_value!r}.\n"
        f"Remove `{name}`, or fit without `init`."
    )


def _list_channels(schema: Schema, role: str) -> list[str]:
    return [channel for name in getattr(schema.roles, role) for channel in schema.variables[name].channels]


def _is_renamed_target(source: Schema, schema: Schema) -> bool:
    """Return whether both schemas have one target of the same kind and layers, so channels match unambiguously."""
    kinds = [
        [
            (target.is_circular, [label.removeprefix(target.name) for label in target.labels])
            for target in compared_schema.targets
        ]
        for compared_schema in (source, schema)
    ]
    return len(kinds[0]) == 1 and kinds[0] == kinds[1]


def _describe_overlap(source_fields: PretrainingSources, record: Record, task: ForecastTask) -> list[str]:
    """Return a note if the source's training data overlaps the validation steps, or if that is undecidable."""
    origins, sources = (
        task.sample_validation_origins(record),
        [PretrainingCoverage(*fields) for fields in source_fields],
    )
    if any(source.find_leaks(record, origins, task.horizon).any() for source in sources):
        return [
            "The source was trained on validation steps at these locations, so the network may be weighted too "
            "heavily, and intervals may be too narrow."
        ]
    if any(len(source.coverage.fingerprints) for source in sources):
        return [
            "The source's steps have no dates, so only exact copies of its frames are excluded from scores. "
            "A cropped frame is not detected."
        ]
    return []
