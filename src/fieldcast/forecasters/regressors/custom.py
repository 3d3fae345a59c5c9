"""Fitting and serialization of user-supplied regressors.

Serialization uses skops, which constructs only allowlisted types and never unpickles.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from fieldcast.core.errors import FileError, OptionError, format_list, summarize_exception
from fieldcast.core.optional import import_optional

_TREE = "sklearn.tree._tree.Tree"
_BOOSTED_TREE = "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"
_KERNELS = ("ConstantKernel", "DotProduct", "Matern", "Product", "RBF", "RationalQuadratic", "Sum", "WhiteKernel")

# Types allowed in addition to skops' defaults (scikit-learn's public estimators, arrays, ufuncs and plain containers).
# skops excludes the two tree types because compiled code follows their nodes unchecked; `_check_trees` validates them.
ALLOWED_TYPES = (
    _TREE,
    _BOOSTED_TREE,
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.TimeSeriesSplit",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.utils._bunch.Bunch",
    *(f"sklearn.gaussian_process.kernels.{name}" for name in _KERNELS),
)


def serialize_estimators(estimators: tuple[Any, ...]) -> np.ndarray:
    """Serialize `estimators` to bytes. Raise `FileError` if `deserialize_estimators` would reject the result."""
    skops = _import_skops("Saving")
    try:
        content = skops.dumps(estimators)
        _load_estimators(skops, content)
    except Exception as error:  # skops propagates any exception that an object raises
        raise FileError(
            f"Your regressor cannot be saved ({summarize_exception(error)}).\n"
            "Use only scikit-learn's built-in estimators, or fit the model again each time."
        ) from error
    return np.frombuffer(content, np.uint8)


def deserialize_estimators(archive: np.ndarray) -> tuple[Any, ...]:
    """Deserialize estimators from the bytes in `archive`. Raise `FileError` if they are invalid or untrusted."""
    skops = _import_skops("Opening")
    try:
        return _load_estimators(skops, archive.tobytes())
    except Exception as error:  # skops propagates any exception that an object raises
        raise FileError(
            f"The regressor in this model file cannot be opened ({summarize_exception(error)}).\n"
            "Use the version of scikit-learn that saved it, or fit the model again."
        ) from error


@dataclass(eq=False)
class PerOutputEstimators:
    """One fitted estimator per output. They are serialized only on save, so an unsupported type can still forecast."""

    fitted: Any = field(metadata={"saved_as": serialize_estimators})  # a tuple of estimators, or bytes when loading

    def __post_init__(self) -> None:
        if isinstance(self.fitted, np.ndarray):
            self.fitted = deserialize_estimators(self.fitted)

    @classmethod
    def fit(cls, source: Any, problems: Iterable[tuple[np.ndarray, np.ndarray]], seed: int) -> "PerOutputEstimators":
        """Fit a copy of `source` to each (inputs, output) pair in `problems`."""
        fitted, as_column = [], _requires_2d_output(source)
        for inputs, output in problems:
            fitted.append(_clone_with_seed(source, seed))
            fitted[-1].fit(inputs, output[:, None] if as_column else output)
        return cls(tuple(fitted))

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Predict all outputs. Each estimator gets a copy of `inputs`, since one with `copy=False` mutates them."""
        outputs = np.column_stack([estimator.predict(inputs.copy()) for estimator in self.fitted]).astype(np.float32)
        if not np.isfinite(outputs).all():
            raise OptionError(
                f"{type(self.fitted[0]).__name__} predicted values that are not finite.\n"
                "Change its parameters so that it predicts a finite value for every case."
            )
        return outputs

    @property
    def parameter_count(self) -> int:
        """Always 0: estimators have no common interface for their parameter count."""
        return 0


def _import_skops(action: str) -> ModuleType:
    return import_optional("skops.io", "sklearn", f"{action} a model of your own regressor")


def _load_estimators(skops: ModuleType, content: bytes) -> tuple[Any, ...]:
    if untrusted_types := [name for name in skops.get_untrusted_types(data=content) if name not in ALLOWED_TYPES]:
        raise TypeError(f"a model file may not hold {format_list(untrusted_types, 3)}")
    estimators = tuple(skops.loads(content, trusted=list(ALLOWED_TYPES)))
    _check_trees(estimators, 0, set())
    return estimators


def _check_trees(value: Any, feature_count: int, visited_ids: set[int]) -> None:
    """Raise `ValueError` unless every tree in `value` reaches a leaf using only its estimator's features."""
    type_name = f"{type(value).__module__}.{type(value).__name__}"
    if type_name == _TREE:
        if not 0 < value.node_count <= value.capacity:
            raise ValueError("a tree has fewer nodes than it claims")
        _check_nodes(value.children_left != -1, value.children_left, value.children_right, value.feature, feature_count)
    elif type_name == _BOOSTED_TREE:
        nodes = value.nodes
        if nodes["is_categorical"].any():
            raise ValueError("a model file may not hold categorical splits")
        _check_nodes(nodes["is_leaf"] == 0, nodes["left"], nodes["right"], nodes["feature_idx"], feature_count)
    elif id(value) not in visited_ids:
        visited_ids.add(id(value))
        feature_count = getattr(value, "__dict__", {}).get("n_features_in_", feature_count)
        for member in _iter_members(value):
            _check_trees(member, feature_count, visited_ids)


def _check_nodes(
    splits: np.ndarray, left: np.ndarray, right: np.ndarray, features: np.ndarray, feature_count: int
) -> None:
    """Raise `ValueError` unless each split reads a valid feature, and both its children are later nodes."""
    parents, children = np.flatnonzero(splits), np.stack([left[splits], right[splits]])
    is_valid = (
        (parents < children) & (children < len(splits)) & (features[splits] >= 0) & (features[splits] < feature_count)
    )
    if not (len(splits) and is_valid.all()):
        raise ValueError("a tree has a node or feature index that is out of range")


def _iter_members(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, list | tuple | set):
        yield from value
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from value.flat
    if not isinstance(value, type):
        yield from getattr(value, "__dict__", {}).values()


def _clone_with_seed(source: Any, seed: int) -> Any:
    """Clone `source` and set each unset `random_state` parameter to `seed`."""
    from sklearn.base import clone

    copy = clone(source, safe=False)
    parameters = copy.get_params() if hasattr(copy, "get_params") else {}
    unset = [name for name, value in parameters.items() if name.split("__")[-1] == "random_state" and value is None]
    if unset:
        copy.set_params(**dict.fromkeys(unset, seed))
    return copy


def _requires_2d_output(source: Any) -> bool:
    """Return whether `source`, or the last step of a pipeline, accepts only 2-D outputs."""
    from sklearn.base import BaseEstimator
    from sklearn.pipeline import Pipeline
    from sklearn.utils import get_tags

    if isinstance(source, Pipeline):
        return _requires_2d_output(source[-1])
    return isinstance(source, BaseEstimator) and not get_tags(source).target_tags.single_output
