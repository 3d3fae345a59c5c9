"""Search spaces for `tune`: defaults derived from a model's typed settings, and user-defined spaces.

By default, `history` ranges from a quarter to three times its default, except for clips and the STARIMA family.
Integers take half, once and twice their default, or values within 2 of a default of at most 4. Other numbers range from
a tenth to four times the default on a log scale, and dropout from 0 to 0.3. Switches and choices take every value.
Lists, and numbers that a model selects itself, are not searched. A network varies `width`, dropout, the settings of its
`auto` preset, `learning_rate`, `weight_decay` and `batch_size`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import numpy as np
from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from fieldcast.core.config import Settings, select_fields
from fieldcast.core.errors import OptionError, format_list
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.builder import compute_problem_size
from fieldcast.forecasters.config import PipelineConfig, TaskConfig, get_settings_class
from fieldcast.forecasters.neural.config import TrainingConfig
from fieldcast.training.config import SHARED_OPTIONS, FitConfig, list_model_settings_classes
from fieldcast.training.data import TrainingData

_EXCLUDED_OPTIONS = {"garch", "standard_errors", "power", "reservoirs"}
"""These do not affect the point forecast, depend on another option, or only trade time for lower variance."""

_COMMON_NETWORK_OPTIONS = ("width", "dropout", "drop_path")
_COMMON_MODEL_OPTIONS = ("history", "climatology", "baseline", "preset")
_BATCH_SIZES = (2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Range:
    """A numeric range, of integers if both bounds are integers."""

    low: float
    high: float
    log: bool = False

    def __str__(self) -> str:
        return f"{self.low}:{self.high}{':log' if self.log else ''}"


type Dimension = Range | tuple[Any, ...]
type SearchSpace = dict[str, Dimension]


def build_default_space(config: FitConfig, data: TrainingData, record: Record) -> SearchSpace:
    """Return a space centered on the model's defaults for `record`, without the options that the user fixed."""
    spec, space, splitter = config.spec, dict[str, Dimension](), data.build_splitter(config.task)
    if spec.anomalies:
        space["climatology"] = True, False
    # A statistical model's orders determine its history.
    if spec.anomalies and not spec.is_starima and record.n_clips == 1:
        history = splitter.history
        longer = (length for length in (2 * history, 3 * history) if length <= len(record.time_indices) // 8)
        space["history"] = tuple(sorted({max(1, history // 4), max(1, history // 2), history, *longer}))
    for group, names, defaults in _iter_tunable_settings(
        config, record, ForecastTask(splitter.history, splitter.horizon)
    ):
        fixed = select_fields(group, config.result_options)
        for name in names:
            dimension = _build_default_dimension(
                group.model_fields[name], defaults.get(name, group.model_fields[name].default)
            )
            if isinstance(dimension, tuple):  # drop invalid choices, such as even kernel sizes
                dimension = tuple(value for value in dimension if _is_valid(group, {**fixed, name: value}, defaults))
            space[name] = dimension
    if spec.is_network:
        space["batch_size"] = _BATCH_SIZES
    return {
        name: dimension
        for name, dimension in space.items()
        if name not in config.explicit_options and (isinstance(dimension, Range) or len(dimension) > 1)
    }


def _iter_tunable_settings(
    config: FitConfig, record: Record, task: ForecastTask
) -> Iterator[tuple[type[Settings], list[str], Mapping[str, Any]]]:
    """Yield each settings class, the names of its fields to vary, and the values that override its defaults.

    A network has dozens of settings. Those that its `auto` preset sets are the ones known to depend on the data.
    """
    if not config.spec.is_network:
        group = get_settings_class(config.spec)
        yield group, [name for name in group.model_fields if name not in _EXCLUDED_OPTIONS], {}
        return
    architecture, problem_size = config.spec.load(), compute_problem_size(config.runtime.device, record, task)
    defaults = architecture.presets[config.pipeline.preset](problem_size)
    data_dependent = {*architecture.presets["auto"](problem_size), *_COMMON_NETWORK_OPTIONS}
    yield (
        architecture.settings,
        [name for name in architecture.settings.model_fields if name in data_dependent],
        defaults,
    )
    yield TrainingConfig, ["learning_rate", "weight_decay"], defaults


def _build_default_dimension(field: FieldInfo, default: Any) -> Dimension:
    """Return choices or a range around `default`: empty for other types, and for a number that the model selects."""
    value_types = get_args(field.annotation) if NoneType in get_args(field.annotation) else (field.annotation,)
    value_type, unset = value_types[0], (None,) if default is None else ()
    if value_type is bool:
        return *unset, True, False
    if get_origin(value_type) is Literal:
        return *unset, *get_args(value_type)
    if default is None or value_type not in (int, float):
        return ()
    if value_type is int:  # halving and doubling keep a width a multiple of its heads
        return tuple(range(default - 2, default + 3)) if default <= 4 else (default // 2, default, 2 * default)
    limits = {
        name: getattr(constraint, name)
        for constraint in field.metadata
        for name in ("lt", "le")
        if hasattr(constraint, name)
    }
    if limits.get("lt") == 1:  # a dropout rate
        return Range(0.0, max(0.3, float(default)))
    low, high = (float(f"{end:.3g}") for end in (default / 10, min([4 * default, *limits.values()])))
    return Range(low, high, log=True) if default else ()


def _is_valid(group: type[Settings], values: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    try:
        group.parse(values, defaults)
    except OptionError:
        return False
    return True


def parse_space(definition: Any, config: FitConfig) -> SearchSpace:
    """Parse and validate a space from a mapping, or from strings such as `width=16,32`."""
    if not isinstance(definition, Mapping):
        pairs = [
            str(item).partition("=") for item in (definition if isinstance(definition, list | tuple) else [definition])
        ]
        definition = {name.strip(): values for name, _, values in pairs}
    groups: list[type[Settings]] = [
        *list_model_settings_classes(config.spec, config.pipeline.baseline),
        PipelineConfig,
        TaskConfig,
    ]
    space: SearchSpace = {}
    for name, values in ((str(name).replace("-", "_"), values) for name, values in definition.items()):
        group = next((settings_class for settings_class in groups if name in settings_class.model_fields), None)
        if name in config.explicit_options:
            raise OptionError(f"{name} is both fixed and in `space`.\nRemove one of them.")
        if group is None and name not in SHARED_OPTIONS:
            config.with_options({name: values})  # raises if the option is unknown
        if group is None or (group in (PipelineConfig, TaskConfig) and name not in _COMMON_MODEL_OPTIONS):
            raise OptionError(
                f"{name} must be the same in every trial.\n"
                f"Search {format_list(_COMMON_MODEL_OPTIONS)}, or the settings that "
                f"`fieldcast models {config.spec.name}` lists."
            )
        space[name] = _validate_dimension(group, name, _parse_dimension(name, values))
    return space


def _parse_dimension(name: str, values: Any) -> Dimension:
    if isinstance(values, str) and ":" in values:
        low, high, *scale = (part.strip() for part in values.split(":"))
        values = {"low": low, "high": high, "log": scale == ["log"]} if scale in ([], ["log"]) else ()
    elif isinstance(values, str):  # choices that contain commas, such as orders, are separated by semicolons
        texts = (part.strip() for part in values.split(";" if ";" in values else ","))
        values = [None if text.lower() == "none" else text for text in texts if text]
    if isinstance(values, Mapping) and {"low", "high"} <= values.keys() <= {"low", "high", "log"}:
        return Range(values["low"], values["high"], bool(values.get("log")))
    if isinstance(values, list | tuple | range | np.ndarray) and 0 < len(values) <= 10_000:
        return tuple(values.tolist() if isinstance(values, np.ndarray) else values)
    raise OptionError(
        f"The space of {name} is neither up to 10,000 choices nor a range.\n"
        f"Write {name}=16,32,64 or {name}=0.001:0.1:log; in Python, a list or a mapping with low, high and log."
    )


def _validate_dimension(group: type[Settings], name: str, dimension: Dimension) -> Dimension:
    """Coerce `dimension` to the setting's type, which determines whether a range is of integers."""
    if isinstance(dimension, tuple):
        coerced = [_coerce_value(group, name, value) for value in dimension]
        return tuple(value for index, value in enumerate(coerced) if value not in coerced[:index])
    low, high = (_coerce_value(group, name, end) for end in (dimension.low, dimension.high))
    if not {type(low), type(high)} <= {int, float} or low >= high or (dimension.log and low <= 0):
        raise OptionError(
            f"The range of `{name}` requires numbers with low < high, and low > 0 on a log scale; got {dimension}.\n"
            "Fix the range, or give a list of choices."
        )
    return Range(low, high, dimension.log)


def _coerce_value(group: type[Settings], name: str, value: Any) -> Any:
    """Validate `value` for one field. Constraints between fields are checked per trial, where the others may differ."""
    try:
        coerced = getattr(group(**{name: value}), name)
    except ValidationError as error:
        if error.errors()[0]["loc"]:
            group.parse({name: value})
        coerced = TypeAdapter(group.model_fields[name].rebuild_annotation()).validate_python(value)
    return coerced if isinstance(coerced, bool | int | float | str | tuple | None) else value
