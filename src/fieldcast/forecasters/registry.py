"""The model registry, read from one TOML file per family. It stores import paths, so it imports no model."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

from fieldcast.core.errors import make_unknown_name_error

_FAMILIES = (
    "auto",
    "baseline",
    "statistical",
    "classical",
    "hybrid",
    "pointwise",
    "convolutional",
    "recurrent",
    "transformer",
    "generative",
)


@dataclass(frozen=True)
class ModelSpec:
    """A registered model. `path` is the import path of a network's `Architecture`, or of a `Forecaster` class.

    A forecaster that has options receives them in its `settings` field. `family` only groups the catalog: code that
    depends on what a model can do reads the capability flags.
    """

    name: str
    family: str
    path: str
    summary: str
    cost: Literal["instant", "low", "medium", "high"]  # of fitting with the default options
    choose: str  # when to choose this model
    paper: str = ""
    departs: str = ""  # how the implementation differs from the paper
    stations: bool = False
    inputs: Sequence[str] = ("covariates", "known", "static")  # the input roles that it supports
    anomalies: bool = True  # whether it forecasts anomalies from the climatology by default
    baseline: str = "linear"  # the model that a network corrects by default
    budget: float = inf  # the default `time_budget`
    source: Any = None  # a custom network or regressor

    is_network: bool = False
    is_generative: bool = False  # forecasts by sampling, so it takes sampling options and can impute
    is_starima: bool = False  # has STARIMA orders, which determine its history, and a table of coefficients
    is_reference: bool = False  # is scored beside other models
    is_custom: bool = False  # is built from the user's `source`
    is_standardized: bool = True  # whether anomalies are scaled to unit variance, or stay in the data's units
    selects_models: bool = False  # selects its own options, transforms and candidate models
    uses_float64: bool = False  # is estimated in float64 if the data is, to match other software to many digits
    can_export: bool = False  # has an ONNX implementation
    can_correct_external: bool = False  # accepts an external forecast as `baseline`
    requires_starima_baseline: bool = False
    requires_full_fields: bool = False  # as a network's baseline, it disables the climatology by default

    @property
    def is_iterative(self) -> bool:
        """Whether the fit reports progress, and can be checkpointed and distributed."""
        return self.is_network or self.selects_models

    @property
    def can_be_baseline(self) -> bool:
        """Whether a network can correct this model."""
        return not self.is_iterative

    @property
    def can_pretrain(self) -> bool:
        """Whether the model supports masked-autoencoder pretraining."""
        return self.is_network and not self.is_generative

    @property
    def has_starima_stage(self) -> bool:
        """Whether every fit of this model has STARIMA residuals to diagnose."""
        return self.is_starima or self.requires_starima_baseline

    @property
    def is_custom_network(self) -> bool:
        """Whether loading the model requires the user's network, whose code is not saved."""
        return self.is_custom and self.is_network

    def load(self) -> Any:
        """Import and return the object at `path`."""
        return resolve_name(f"fieldcast.{self.path}")


def _read_specs() -> Iterator[ModelSpec]:
    """Yield the specs of all families. A file's `defaults` table applies to each of its models."""
    for family in _FAMILIES:
        rows = tomllib.loads((Path(__file__).parent / "specs" / f"{family}.toml").read_text("utf-8"))
        defaults = rows.pop("defaults", {})
        yield from (ModelSpec(name, family, **defaults | row) for name, row in rows.items())


MODELS = {spec.name: spec for spec in _read_specs()}
DEFAULT_MODEL = "auto"

_CUSTOM_NETWORK = ModelSpec(
    "own-network",
    "own",
    "nn.networks.custom:ARCHITECTURE",
    summary="",
    cost="medium",
    choose="",
    stations=True,
    is_custom=True,
    is_network=True,
    can_export=True,
    can_correct_external=True,
)
_CUSTOM_REGRESSOR = ModelSpec(
    "own-regressor",
    "classical",
    "forecasters.regressors.models:CustomRegressor",
    summary="",
    cost="medium",
    choose="",
    stations=True,
    is_custom=True,
)
_CUSTOM_SPECS = {spec.name: spec for spec in (_CUSTOM_NETWORK, _CUSTOM_REGRESSOR)}


def get_model_spec(model: object) -> ModelSpec:
    """Return the spec for a model name, a scikit-learn regressor, or a torch module or its factory."""
    if hasattr(model, "fit") and hasattr(model, "predict"):
        return replace(_CUSTOM_REGRESSOR, source=model)
    if callable(model):
        return replace(_CUSTOM_NETWORK, source=model)
    if (spec := (MODELS | _CUSTOM_SPECS).get(str(model).lower())) is None:
        raise make_unknown_name_error("model", model, MODELS)
    return spec
