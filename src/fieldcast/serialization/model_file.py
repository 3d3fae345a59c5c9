"""The model file: arrays in safetensors, everything else as JSON metadata, and a checksum over both.

Objects are stored as their dataclass fields, under the names in `KINDS`. Only those classes can be instantiated from a
file, so loading executes no untrusted code. docs/development.md specifies the format and its versioning.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import fields
from math import isfinite
from pkgutil import resolve_name
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fieldcast.core.config import Settings
from fieldcast.core.errors import FileError, OptionError, format_list, summarize_exception
from fieldcast.core.version import __version__
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.runtime.atomic_write import PathLike, expand_user_path, write_atomically
from fieldcast.serialization.migrations import migrate_tree

FORMAT = 2

# These keys and the saved fields of their classes define the format. Classes may be moved or renamed.
KINDS = {
    "model": "inference.model:FittedModel",
    "training-coverage": "evaluation.leakage:TrainingCoverage",
    "schema": "data.schema:Schema",
    "variable": "data.variables:Variable",
    "coordinate": "data.grid:Coordinate",
    "grid": "data.grid:Grid",
    "roles": "core.record:VariableRoles",
    "calendar": "core.time_axis:Calendar",
    "time-axis": "core.time_axis:TimeAxis",
    "geometry": "core.geometry:Geometry",
    "harmonic-regression": "data.harmonics:HarmonicRegression",
    "harmonic-basis": "data.harmonics:HarmonicBasis",
    "persistence": "forecasters.naive:Persistence",
    "seasonal-naive": "forecasters.naive:SeasonalNaive",
    "seasonal-naive-settings": "forecasters.naive:SeasonalNaiveSettings",
    "climatology": "forecasters.naive:ClimatologyForecaster",
    "linear": "forecasters.linear.ridge:LinearForecaster",
    "linear-settings": "forecasters.linear.ridge:LinearSettings",
    "var": "forecasters.linear.var:VarForecaster",
    "var-settings": "forecasters.linear.var:VarSettings",
    "sparse-matrix": "spatial.matrix:SparseMatrix",
    "custom-weights": "spatial.custom_weights:CustomWeights",
    "star": "forecasters.starima.models:Star",
    "starima": "forecasters.starima.models:Starima",
    "gstar": "forecasters.starima.models:Gstar",
    "gstarima": "forecasters.starima.models:Gstarima",
    "starima-settings": "forecasters.starima.config:StarimaSettings",
    "orders": "forecasters.starima.config:Orders",
    "series-statistics": "forecasters.starima.panel:SeriesStatistics",
    "estimates": "forecasters.starima.estimation:Estimates",
    "garch": "forecasters.starima.garch:Garch",
    "lag-features": "forecasters.linear.features:LagFeatures",
    "random-forest": "forecasters.regressors.models:RandomForestForecaster",
    "random-forest-settings": "forecasters.regressors.models:ForestSettings",
    "svr": "forecasters.regressors.models:SvrForecaster",
    "svr-settings": "forecasters.regressors.models:SvrSettings",
    "gradient-boosting": "forecasters.regressors.models:GradientBoostingForecaster",
    "gradient-boosting-settings": "forecasters.regressors.models:BoostingSettings",
    "custom-regressor": "forecasters.regressors.models:CustomRegressor",
    "regressor-settings": "forecasters.regressors.adapter:RegressorSettings",
    "trees": "forecasters.regressors.trees:TreeEnsemble",
    "support-vectors": "forecasters.regressors.models:SupportVectors",
    "estimators": "forecasters.regressors.custom:PerOutputEstimators",
    "optical-flow": "forecasters.optical_flow:OpticalFlowForecaster",
    "optical-flow-settings": "forecasters.optical_flow:OpticalFlowSettings",
    "pipeline": "forecasters.pipeline:Pipeline",
    "constraint-transform": "forecasters.transforms:ConstraintTransform",
    "deseasonalizer": "forecasters.transforms:Deseasonalizer",
    "standard-scaler": "forecasters.transforms:StandardScaler",
    "residual-corrector": "forecasters.composite:ResidualCorrector",
    "neural": "forecasters.neural.forecaster:NeuralForecaster",
    "training-settings": "forecasters.neural.config:TrainingConfig",
    "masking-settings": "forecasters.neural.config:MaskingConfig",
    "ensemble": "forecasters.neural.ensemble:DeepEnsemble",
    "generative": "forecasters.neural.generative:GenerativeForecaster",
    "masked-autoencoder": "forecasters.neural.pretraining:MaskedAutoencoder",
    "esn": "forecasters.reservoir.esn:EsnForecaster",
    "esn-settings": "forecasters.reservoir.selection:EsnSettings",
    "reservoir": "forecasters.reservoir.reservoir:Reservoir",
    "readout": "forecasters.reservoir.reservoir:Readout",
    "calibration": "forecasters.calibration.calibration:Calibration",
    "error-scale": "forecasters.calibration.error_scale:ErrorScaleModel",
    "error-growth": "forecasters.calibration.scale_features:ErrorGrowthCurve",
    "conformal-quantiles": "forecasters.calibration.conformal:ConformalQuantiles",
    "stratified-quantiles": "forecasters.calibration.conformal:StratifiedQuantiles",
    "zero-probability": "forecasters.calibration.calibration:ZeroProbabilityModel",
    "gaussian-copula": "forecasters.calibration.calibration:GaussianCopula",
    "external-forecaster": "forecasters.external:ExternalForecaster",
    "auto": "forecasters.auto.forecaster:AutoForecaster",
    "auto-settings": "forecasters.auto.forecaster:AutoSettings",
    "weighted-ensemble": "forecasters.composite:WeightedEnsemble",
    "original-scale": "forecasters.transforms:OriginalScale",
    "multiscale": "forecasters.linear.multiscale:MultiscaleForecaster",
    "multiscale-settings": "forecasters.linear.multiscale:MultiscaleSettings",
    "multiscale-regression": "forecasters.linear.multiscale:TargetRegression",
    "multiscale-features": "forecasters.linear.multiscale_features:MultiscaleFeatures",
    "training-report": "forecasters.neural.training_report:TrainingReport",
    "input-encoder": "forecasters.neural.encoding:InputEncoder",
}
_KINDS_BY_PATH = {f"fieldcast.{path}": kind for kind, path in KINDS.items()}
_NETWORK_KINDS = ("neural", "generative", "masked-autoencoder")
_REGISTERED_KINDS = ("model", *_NETWORK_KINDS)
"""The kinds whose `name` field refers to a model in the registry."""

type Arrays = dict[str, np.ndarray]


def to_bytes(root: object) -> bytes:
    """Serialize `root` to the contents of a model file."""
    arrays: Arrays = {}
    tree = json.dumps(_pack_value(root, arrays), allow_nan=False)
    header = {"format": str(FORMAT), "fieldcast": __version__, "tree": tree, "sha256": _compute_checksum(tree, arrays)}
    return save(arrays, header)


def write(root: object, path: PathLike) -> None:
    """Write `root` to `path` atomically."""
    content = to_bytes(root)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def read(path: PathLike) -> Any:
    """Load the object stored at `path`. Raise `FileError` if the file is missing, damaged or unsupported."""
    if not expand_user_path(path).is_file():
        raise FileError(f"There is no model file {path}.\nCheck the path, or create one with `fieldcast fit`.")
    try:
        with safe_open(expand_user_path(path), "numpy") as file:
            header = file.metadata() or {}
            if int(header["format"]) > FORMAT:
                raise _UnsupportedFormatError(f"format {header['format']}")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if _compute_checksum(header["tree"], arrays) != header["sha256"]:
            raise ValueError("its checksum does not match")
        return _unpack_value(migrate_tree(json.loads(header["tree"]), int(header["format"])), arrays)
    except _UnsupportedFormatError as unsupported:
        raise FileError(
            f"{path} was saved by fieldcast {header.get('fieldcast')}, and has {unsupported}, which this version "
            f"({__version__}) does not support.\nUpgrade fieldcast to open it."
        ) from None
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else summarize_exception(error)
        raise FileError(
            f"{path} is damaged, or is not a fieldcast model ({reason}).\nCopy it again, or refit the model."
        ) from error


def resolve_class(kind: str) -> type:
    return resolve_name(f"fieldcast.{KINDS[kind]}")


def get_saved_fields(cls: type[Any]) -> dict[str, Callable[[Any], Any]]:
    """Map each saved field of `cls` to the function that converts its value for storage.

    A dataclass field's metadata can exclude it (`saved`) or specify the converter (`saved_as`).
    """
    if issubclass(cls, Settings):
        return dict.fromkeys(cls.model_fields, _identity)
    return {
        field.name: field.metadata.get("saved_as", _identity)
        for field in fields(cls)
        if field.metadata.get("saved", True)
    }


class _UnsupportedFormatError(Exception):
    """An intact file uses a feature of a later version. Ignoring the feature could change the forecast."""


def _identity(value: Any) -> Any:
    return value


def _compute_checksum(tree: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _pack_value(value: Any, arrays: Arrays) -> Any:
    """Convert `value` to a JSON tree, adding its arrays to `arrays`.

    Every JSON object in the tree is a type tag, so a user's dictionary key cannot be mistaken for one.
    """
    if isinstance(value, np.ndarray | np.generic):
        return _pack_array(np.asarray(value), arrays)
    if isinstance(value, float) and not isfinite(value):
        return {"number": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [_pack_value(item, arrays) for item in value]
    if isinstance(value, dict):
        return {"dict": {key: _pack_value(item, arrays) for key, item in value.items()}}
    kind = _KINDS_BY_PATH[f"{type(value).__module__}:{type(value).__name__}"]
    stored = {name: convert(getattr(value, name)) for name, convert in get_saved_fields(type(value)).items()}
    return {"kind": kind, "fields": {name: _pack_value(item, arrays) for name, item in stored.items()}}


def _pack_array(array: np.ndarray, arrays: Arrays) -> dict[str, Any]:
    if array.dtype.kind in "mM":
        return {"times": _pack_array(array.astype(np.int64), arrays), "type": array.dtype.name}
    if array.dtype.kind not in "biuf":
        texts = [
            element.decode(errors="replace") if isinstance(element, bytes) else str(element) for element in array.flat
        ]
        return {"text": np.reshape(texts, array.shape).tolist()}
    arrays[name := str(len(arrays))] = np.array(array, array.dtype.newbyteorder("="), order="C")
    return {"array": name}


def _unpack_value(value: Any, arrays: Arrays) -> Any:
    """Rebuild a value from its JSON tree and `arrays`. Lists become tuples."""
    match value:
        case list():
            return tuple(_unpack_value(item, arrays) for item in value)
        case {"number": text}:
            return float(text)
        case {"array": name}:
            return arrays[name][()]
        case {"times": counts, "type": str(name)}:
            return np.asarray(_unpack_value(counts, arrays)).astype(name)[()]
        case {"text": text}:
            return np.array(text, str)[()]
        case {"dict": dict(items)}:
            return {key: _unpack_value(item, arrays) for key, item in items.items()}
        case {"kind": kind, "fields": dict(items)}:
            cls, values = _resolve_supported_class(kind, items), _unpack_value({"dict": items}, arrays)
            if kind in _NETWORK_KINDS:
                values["settings"] = _build_network_settings(values["name"], values["settings"])
            return cls(**values)
        case dict():
            raise _UnsupportedFormatError(f"the tag {format_list(value)}")
    return value


def _build_network_settings(name: str, values: dict[str, Any]) -> Settings:
    """Return the settings of network `name`. They have no kind, because its architecture declares their class."""
    settings_class = get_model_spec(name).load().settings
    if unknown_fields := sorted(values.keys() - settings_class.model_fields.keys()):
        raise _UnsupportedFormatError(f"the setting {unknown_fields[0]} of {name}")
    return settings_class(**values)


def _resolve_supported_class(kind: str, stored_fields: dict[str, Any]) -> type:
    """Return the class for `kind`, after checking that this version supports all of `stored_fields`."""
    if kind not in KINDS:
        raise _UnsupportedFormatError(f"the kind {kind}")
    if kind in _REGISTERED_KINDS:
        try:
            get_model_spec(stored_fields["name"])
        except OptionError:
            raise _UnsupportedFormatError(f"the model {stored_fields['name']}") from None
    cls = resolve_class(kind)
    if unknown_fields := sorted(stored_fields.keys() - get_saved_fields(cls).keys()):
        raise _UnsupportedFormatError(f"the field {unknown_fields[0]} of {kind}")
    return cls
