"""Labels and options of the candidates in a comparison. This module reads no data."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xarray as xr

from fieldcast.core.config import parse_names
from fieldcast.core.errors import OptionError, UnknownOptionError, format_list
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.inference.model import FittedModel
from fieldcast.io.options import ReadOptions
from fieldcast.model_selection.references import NAIVE_REFERENCE_MODELS, REFERENCE_MODELS
from fieldcast.training.config import SHARED_OPTIONS, FitConfig, list_model_settings_classes, resolve_config
from fieldcast.training.external import CORRECTION_MODEL, is_external_forecast

_COMPARISON_OPTIONS = ("target", "horizon", *ReadOptions.model_fields)
_NETWORK_OPTIONS = ("baseline", "preset", "init", "freeze", "unrelated")


@dataclass(frozen=True)
class Candidate:
    """A model or external forecast to compare, with its label and options."""

    label: str
    model: Any
    options: Mapping[str, Any] = field(default_factory=dict)  # as the user gave them
    config: FitConfig | None = None  # set by `build_candidates`, except for an external forecast

    @property
    def is_external(self) -> bool:
        """Whether the candidate is an external forecast."""
        return is_external_forecast(self.model)

    @property
    def external_forecast(self) -> Any:
        """The external forecast that the candidate is or corrects, or None."""
        return next(
            (source for source in (self.model, self.options.get("baseline")) if is_external_forecast(source)), None
        )


def build_candidates(models: Any, shared_options: Mapping[str, Any]) -> list[Candidate]:
    """Return the reference models followed by `models`, validated, each with the `shared_options` it accepts."""
    requested = {candidate.label: candidate for candidate in parse_candidates(models)}
    baseline = shared_options.get("baseline")
    if is_external_forecast(baseline):  # also rank the raw forecast and its linear correction
        for candidate in parse_candidates([baseline, (CORRECTION_MODEL, {"baseline": baseline})]):
            requested.setdefault(candidate.label, candidate)
    candidates = [requested.pop(name, Candidate(name, name)) for name in REFERENCE_MODELS] + list(requested.values())
    accepted_options = {
        candidate.label: _list_accepted_options(candidate, shared_options)
        for candidate in candidates
        if not candidate.is_external
    }
    valid_names = dict.fromkeys(name for names in accepted_options.values() for name in names)
    valid_names |= {"baseline": None} if is_external_forecast(baseline) else {}
    if unknown_names := [name for name in shared_options if name not in valid_names]:
        subject = f"The comparison of {format_list(accepted_options)}"
        raise UnknownOptionError(unknown_names[0], valid_names, subject, "Remove it, or add a model that takes it.")
    return [
        candidate
        if candidate.is_external
        else _apply_shared_options(candidate, shared_options, accepted_options[candidate.label])
        for candidate in candidates
    ]


def parse_candidates(models: Any) -> Iterator[Candidate]:
    """Yield uniquely labeled candidates from a model, a comma-separated string, a sequence or a mapping."""
    if _is_mapping(models):
        labeled: list[tuple[str | None, Any]] = [(str(label), item) for label, item in models.items()]
    else:
        if isinstance(models, str):
            models = list(parse_names(models))
        is_sequence = isinstance(models, list) or (isinstance(models, tuple) and not _is_model_options_pair(models))
        labeled = [(None, item) for item in (models if is_sequence else [models])]
    used_labels = set()
    for label, item in labeled:
        if _is_mapping(item):
            parsed = list(parse_candidates(item))
        else:
            parsed = [
                _validate_candidate(
                    Candidate("", *item) if _is_model_options_pair(item) else Candidate("", item), label
                )
            ]
        for candidate in parsed:
            if candidate.label in used_labels:
                raise OptionError(
                    f"Two models are called {candidate.label}.\nName each once, or give each a label in a mapping."
                )
            used_labels.add(candidate.label)
            yield candidate


def _is_model_options_pair(value: Any) -> bool:
    """Return whether `value` is a (model, options) pair rather than two models."""
    return isinstance(value, tuple | list) and len(value) == 2 and _is_mapping(value[1])


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and not isinstance(value, xr.Dataset)


def _validate_candidate(candidate: Candidate, label: str | None) -> Candidate:
    """Validate `candidate`, and return it with `label` or its default label."""
    if isinstance(candidate.model, FittedModel):
        raise OptionError(
            f"compare fits each model itself, and this {candidate.model.name} is already fitted.\n"
            "Give its name and options, or score it with `evaluate`."
        )
    default_label = _make_default_label(candidate)
    label = label or default_label
    if label in REFERENCE_MODELS and (candidate.is_external or default_label != label):
        raise OptionError(f"The label {label} is reserved for the reference model of that name.\nChoose another.")
    if candidate.is_external and candidate.options:
        raise OptionError(f"{label} is an external forecast, so it takes no options.\nRemove them.")
    if overridden := [name for name in candidate.options if name in _COMPARISON_OPTIONS]:
        raise OptionError(
            f"{label} sets `{overridden[0]}`, which must be the same for all models.\nPass it to `compare` instead."
        )
    return replace(candidate, label=label)


def _make_default_label(candidate: Candidate) -> str:
    model = candidate.model
    if candidate.is_external:
        return "outside" if isinstance(model, list | tuple) else _format_label_value(model)
    spec = get_model_spec(model)
    name = spec.name if spec.source is None else getattr(model, "__name__", type(model).__name__)
    options = ", ".join(f"{option}={_format_label_value(value)}" for option, value in candidate.options.items())
    return f"{name}({options})" if options else name


def _format_label_value(value: Any) -> str:
    if is_external_forecast(value) and not isinstance(value, list | tuple):
        return Path(value).name if isinstance(value, str | os.PathLike) else "outside"
    text = str(value)
    return text if len(text) <= 40 and "\n" not in text else type(value).__name__


def _list_accepted_options(candidate: Candidate, shared_options: Mapping[str, Any]) -> list[str]:
    """Return the option names that `candidate` accepts.

    Persistence and climatology accept no option that would change their forecast.
    """
    spec = get_model_spec(candidate.model)
    excluded = set() if spec.is_network else set(_NETWORK_OPTIONS)
    if not spec.anomalies:
        excluded.add("climatology")
    names = [name for name in (*SHARED_OPTIONS, *ReadOptions.model_fields) if name not in excluded]
    if candidate.label in NAIVE_REFERENCE_MODELS:
        return names
    baseline = {**shared_options, **candidate.options}.get("baseline", spec.baseline)
    groups = list_model_settings_classes(spec, CORRECTION_MODEL if is_external_forecast(baseline) else baseline)
    return names + [name for group in groups for name in group.model_fields]


def _apply_shared_options(
    candidate: Candidate, shared_options: Mapping[str, Any], accepted_names: list[str]
) -> Candidate:
    """Return `candidate` with the `shared_options` in `accepted_names` merged in and validated."""
    options = {name: value for name, value in shared_options.items() if name in accepted_names}
    options |= candidate.options
    try:
        config = resolve_config(candidate.model, options)
    except OptionError as error:
        raise error if candidate.label in REFERENCE_MODELS else OptionError(f"{candidate.label}: {error}") from None
    return replace(candidate, options=options, config=config)
