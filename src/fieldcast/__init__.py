"""Spatiotemporal forecasting from grid or station files, with georeferenced output and baseline comparisons.

Public names are imported lazily, so that the command line starts quickly and only neural models import torch.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from fieldcast.core.errors import FieldcastError
from fieldcast.core.version import __version__

if TYPE_CHECKING:
    from fieldcast.api import plot as plot
    from fieldcast.api.backtest import backtest
    from fieldcast.api.catalog import models
    from fieldcast.api.compare import compare
    from fieldcast.api.evaluate import evaluate
    from fieldcast.api.explain import explain
    from fieldcast.api.explanation import Explanation
    from fieldcast.api.export import export
    from fieldcast.api.fit import fit
    from fieldcast.api.forecast import ForecastResult, forecast
    from fieldcast.api.identification import Identification
    from fieldcast.api.identify import identify
    from fieldcast.api.impute import fill
    from fieldcast.api.inspect import inspect
    from fieldcast.api.model import Model, load
    from fieldcast.api.pretrain import pretrain
    from fieldcast.api.products import products
    from fieldcast.api.ranking import Ranking
    from fieldcast.api.reproduce import reproduce
    from fieldcast.api.tune import tune
    from fieldcast.data.datasets.moving_mnist import moving_mnist
    from fieldcast.evaluation.scores import Scores
    from fieldcast.experiments.results import Reproduction
    from fieldcast.io.read import read
    from fieldcast.io.write import write
    from fieldcast.model_selection.tuning import Tuning

__all__ = [
    "Explanation",
    "FieldcastError",
    "ForecastResult",
    "Identification",
    "Model",
    "Ranking",
    "Reproduction",
    "Scores",
    "Tuning",
    "__version__",
    "backtest",
    "compare",
    "evaluate",
    "explain",
    "export",
    "fill",
    "fit",
    "forecast",
    "identify",
    "inspect",
    "load",
    "models",
    "moving_mnist",
    "plot",
    "pretrain",
    "products",
    "read",
    "reproduce",
    "tune",
    "write",
]

_MODULES = {
    "read": "io.read",
    "write": "io.write",
    "models": "api.catalog",
    "evaluate": "api.evaluate",
    "fit": "api.fit",
    "export": "api.export",
    "backtest": "api.backtest",
    "tune": "api.tune",
    "compare": "api.compare",
    "pretrain": "api.pretrain",
    "products": "api.products",
    "reproduce": "api.reproduce",
    "fill": "api.impute",
    "explain": "api.explain",
    "forecast": "api.forecast",
    "identify": "api.identify",
    "inspect": "api.inspect",
    "moving_mnist": "data.datasets.moving_mnist",
    "Model": "api.model",
    "load": "api.model",
    "Explanation": "api.explanation",
    "ForecastResult": "api.forecast",
    "Identification": "api.identification",
    "Ranking": "api.ranking",
    "Reproduction": "experiments.results",
    "Scores": "evaluation.scores",
    "Tuning": "model_selection.tuning",
}


def _import_attribute(name: str) -> Any:
    """Import and return the public attribute `name`."""
    if name == "plot":
        return resolve_name("fieldcast.api.plot")
    if name not in _MODULES:
        raise AttributeError(f"module 'fieldcast' has no attribute {name!r}")
    return resolve_name(f"fieldcast.{_MODULES[name]}:{name}")


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # a visible `__getattr__` would make type checkers accept any misspelled name
    __getattr__ = _import_attribute
