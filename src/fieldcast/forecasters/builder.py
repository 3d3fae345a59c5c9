"""Construction of an unfitted pipeline of transforms and forecasters from its config."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import TYPE_CHECKING

from fieldcast.core.capabilities import NeuralModel
from fieldcast.core.config import Settings
from fieldcast.core.errors import DataError, OptionError, format_list
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.data.schema import Schema
from fieldcast.forecasters.composite import ResidualCorrector
from fieldcast.forecasters.config import (
    ForecasterConfig,
    ModelConfig,
    get_pipeline_defaults,
    get_settings_class,
    resolve_baseline,
)
from fieldcast.forecasters.external import ExternalForecaster
from fieldcast.forecasters.neural.config import MaskingConfig
from fieldcast.forecasters.pipeline import Pipeline, get_networks
from fieldcast.forecasters.registry import MODELS, ModelSpec, get_model_spec
from fieldcast.forecasters.transforms import (
    ConstraintTransform,
    build_anomaly_transforms,
)

if TYPE_CHECKING:
    from fieldcast.forecasters.neural.transfer import PretrainedWeights
    from fieldcast.nn.architecture import ProblemSize


def build_pipeline(
    config: ForecasterConfig,
    schema: Schema,
    record: Record,
    task: ForecastTask,
    pretrained_weights: Sequence["PretrainedWeights"] = (),
    epoch_loader: Callable[[int], Record] | None = None,
) -> Pipeline:
    """Build the unfitted pipeline: constraints, deseasonalizer, scaler, then baseline and network, where each applies.

    Networks are initialized from `pretrained_weights` in turn, and train on the clips of `epoch_loader` if it is
    given. With `config.masking` the network is pretrained, and there is no baseline.
    """
    spec = config.spec
    constraints = ConstraintTransform.from_constraints(schema, config.constraints)
    if spec.selects_models:  # it fits the transforms itself, once per validation fold
        auto_forecaster = spec.load()(settings=config.model.settings, config=config, schema=schema)
        return Pipeline((constraints,), auto_forecaster)
    _check_layout(spec, schema, record)
    config = apply_preset(config, record, task)
    if config.masking:
        forecaster = _build_autoencoder(config, config.masking)
    elif spec.is_network:
        forecaster = corrector = _build_network(config, pretrained_weights)
        if baseline := resolve_baseline(spec, config.pipeline.baseline):
            _check_layout(baseline, schema, record)
            forecaster = ResidualCorrector(
                _build_non_neural(baseline, config.model.baseline_settings, record), corrector
            )
    else:
        forecaster = _build_non_neural(spec, config.model.settings, record)
    for network in get_networks(forecaster):
        network.epoch_loader = epoch_loader
    transforms = build_anomaly_transforms(config.pipeline.climatology, spec.anomalies and spec.is_standardized)
    return Pipeline((constraints, *transforms), forecaster)


def apply_preset(config: ForecasterConfig, record: Record, task: ForecastTask) -> ForecasterConfig:
    """Return `config` with every field that was not set explicitly at the model's default for this data."""
    spec, defaults = config.spec, get_pipeline_defaults(config.spec)
    explicit_baseline = config.pipeline.explicit_values.get("baseline")
    if explicit_baseline and get_model_spec(explicit_baseline).requires_full_fields:
        defaults["climatology"] = False
    if spec.is_network:
        defaults |= spec.load().presets[config.pipeline.preset](
            compute_problem_size(config.runtime.device, record, task)
        )

    pipeline = config.pipeline.with_defaults(defaults)
    baseline = resolve_baseline(spec, pipeline.baseline)
    baseline_settings = (
        get_settings_class(baseline).parse(config.model.baseline_settings.explicit_values, defaults)
        if baseline
        else Settings()
    )
    settings = get_settings_class(spec).parse(config.model.settings.explicit_values, defaults)
    return replace(
        config,
        model=ModelConfig(spec, settings, baseline_settings),
        pipeline=pipeline,
        constraints=config.constraints.with_defaults(defaults),
        training=config.training.with_defaults(defaults),
        physics=config.physics.with_defaults(defaults),
    )


def compute_problem_size(device: str, record: Record, task: ForecastTask) -> "ProblemSize":
    """Return the quantities that a network's preset is sized from."""
    from fieldcast.forecasters.neural.devices import find_device
    from fieldcast.nn.architecture import ProblemSize

    has_accelerator = find_device(device).type != "cpu"
    periods = record.time_axis.get_seasonal_periods(task.select_training_steps(record).span / 3)
    return ProblemSize(record.geometry.shape, len(task.find_training_origins(record)), has_accelerator, periods)


def _check_layout(spec: ModelSpec, schema: Schema, record: Record) -> None:
    """Raise `DataError` if the model requires a grid and the data is not gridded."""
    if not (spec.stations or record.geometry.is_grid):
        raise DataError(
            f"{spec.name} needs a grid, but the data is over {format_list(('time', *schema.grid.dims))}.\n"
            f"Choose from: {format_list(name for name, other_spec in MODELS.items() if other_spec.stations)}."
        )


def _build_non_neural(spec: ModelSpec, settings: Settings, record: Record) -> Forecaster:
    """Build a non-neural forecaster, wrapped as the corrector of the record's external forecast if there is one."""
    if spec.source is not None:
        forecaster = spec.load()(settings=settings, source=spec.source)
    elif type(settings).model_fields:
        forecaster = spec.load()(settings=settings)
    else:
        forecaster = spec.load()()
    return forecaster if record.external_forecast is None else ExternalForecaster(forecaster)


def _build_network(config: ForecasterConfig, pretrained_weights: Sequence["PretrainedWeights"]) -> NeuralModel:
    from fieldcast.forecasters.neural.ensemble import DeepEnsemble
    from fieldcast.forecasters.neural.forecaster import NeuralForecaster
    from fieldcast.forecasters.neural.generative import GenerativeForecaster

    spec, training = config.spec, config.training
    if training.residuals_only and not config.pipeline.baseline:
        raise OptionError(
            "residuals_only uses a baseline's errors as the network's input, but there is no baseline.\n"
            "Set `baseline`, or remove `residuals_only`."
        )
    if training.residuals_only and training.echoes:
        raise OptionError("residuals_only allows no other network input, so no echoes.\nRemove one of the two options.")
    forecaster_class: type[NeuralForecaster] = GenerativeForecaster if spec.is_generative else NeuralForecaster
    network = forecaster_class(
        spec.name,
        config.model.settings,
        training,
        device=config.runtime.device,
        source=spec.source,
        physics=config.physics,
    )
    forecaster = DeepEnsemble.from_network(network, training.ensemble) if training.ensemble > 1 else network
    members = get_networks(forecaster)
    for member, weights in zip(members, cycle(pretrained_weights)):
        member.pretrained_weights = weights
    return forecaster


def _build_autoencoder(config: ForecasterConfig, masking: MaskingConfig) -> Forecaster:
    from fieldcast.forecasters.neural.pretraining import MaskedAutoencoder

    if config.training.residuals_only:
        raise OptionError(
            "With residuals_only the network has no input variable, so there is nothing to mask.\n"
            "Set residuals_only=False, or pretrain by forecasting, with `fit`."
        )
    return MaskedAutoencoder(
        config.spec.name,
        config.model.settings,
        config.training,
        masking=masking,
        device=config.runtime.device,
        source=config.spec.source,
        has_baseline=bool(config.pipeline.baseline),
    )
