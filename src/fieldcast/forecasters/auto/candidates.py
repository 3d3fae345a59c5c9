"""The candidate models of `auto`, and their applicability to a record."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec

from fieldcast.core.config import Settings
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.data.schema import Schema
from fieldcast.forecasters.builder import build_pipeline
from fieldcast.forecasters.config import ForecasterConfig, ModelConfig, RuntimeConfig
from fieldcast.forecasters.linear.multiscale import MultiscaleSettings
from fieldcast.forecasters.linear.ridge import LinearForecaster
from fieldcast.forecasters.neural.config import TrainingConfig
from fieldcast.forecasters.pipeline import Pipeline
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.forecasters.transforms import Deseasonalizer, OriginalScale, StandardScaler

REFERENCE_NAME = "linear"
"""The candidate that is always evaluated, first. The errors and costs of the others are relative to it."""

HEDGE_NAME = "linear-climatology"
_MIN_FLEXIBLE_MODEL_FORECASTS = 10
"""With fewer validation forecasts, a flexible model is likely to rank first through sampling noise."""


@dataclass(frozen=True)
class CandidateSpec:
    """A model that `auto` can evaluate, with a cost estimate that decides whether to start it.

    One fold takes `relative_cost` times as long as a fold of `linear`; `overhead_seconds` is added once.
    """

    model: str
    relative_cost: float
    overhead_seconds: float = 0
    prior_weight: float = 0  # unnormalized weight in the prior that the ensemble weights are shrunk toward
    is_naive: bool = False  # a special case of the other models, so it is retained only if it outperforms them all
    min_forecast_count: int = 1  # validation forecasts required to evaluate it
    settings: Settings = field(default_factory=Settings)
    get_skip_reason: Callable[[Record], str] = lambda record: ""

    @property
    def is_network(self) -> bool:
        return get_model_spec(self.model).is_network

    def build(
        self, training: TrainingConfig, runtime: RuntimeConfig, schema: Schema, record: Record, task: ForecastTask
    ) -> Forecaster:
        """Build the forecaster without the transforms that the whole ensemble shares."""
        spec = get_model_spec(self.model)
        config = ForecasterConfig(model=ModelConfig(spec, self.settings), training=training, runtime=runtime)
        forecaster = build_pipeline(config, schema, record, task).forecaster
        return forecaster if spec.anomalies else Pipeline((OriginalScale(),), forecaster)


def build_hedge_forecaster() -> Forecaster:
    """Build the default `linear` pipeline, for an ensemble whose other forecasters are not deseasonalized."""
    return Pipeline((OriginalScale(), Deseasonalizer(), StandardScaler()), LinearForecaster())


def _check_sklearn_installed(record: Record) -> str:
    return "" if find_spec("sklearn") else "it needs the extra `sklearn`"


def _make_grid_size_check(min_side: int) -> Callable[[Record], str]:
    """Return a function that gives a skip reason unless the record is a grid of at least `min_side` per axis."""

    def check_grid_size(record: Record) -> str:
        is_large_enough = record.geometry.is_grid and min(record.geometry.shape) >= min_side
        return "" if is_large_enough else f"it needs a grid of at least {min_side} x {min_side}"

    return check_grid_size


def _check_motion_requirements(record: Record) -> str:
    """Return the reason that optical flow is not applicable to `record`, or an empty string."""
    is_step_too_long = record.time_axis.periods.get("day", 24) < 24
    return _make_grid_size_check(32)(record) or ("it needs steps of an hour or less" if is_step_too_long else "")


CANDIDATES = {
    REFERENCE_NAME: CandidateSpec("linear", 1, prior_weight=1),
    "optical-flow": CandidateSpec("optical-flow", 1.5, get_skip_reason=_check_motion_requirements),
    "multiscale": CandidateSpec("multiscale", 3, prior_weight=1.5),
    "var": CandidateSpec("var", 2, prior_weight=1),
    "multiscale-trees": CandidateSpec(
        "multiscale",
        12,
        4,
        prior_weight=1,
        min_forecast_count=_MIN_FLEXIBLE_MODEL_FORECASTS,
        settings=MultiscaleSettings(trees=100),
        get_skip_reason=_check_sklearn_installed,
    ),
    "esn": CandidateSpec("esn", 8, 5, prior_weight=1, min_forecast_count=_MIN_FLEXIBLE_MODEL_FORECASTS),
    "gstar": CandidateSpec("gstar", 6, 12, min_forecast_count=_MIN_FLEXIBLE_MODEL_FORECASTS),
    "climatology": CandidateSpec("climatology", 0.5, is_naive=True),
    "persistence": CandidateSpec("persistence", 0.2, is_naive=True),
    "mslkstnet": CandidateSpec(
        "mslkstnet", 8, 6, min_forecast_count=_MIN_FLEXIBLE_MODEL_FORECASTS, get_skip_reason=_make_grid_size_check(8)
    ),
    "mlp": CandidateSpec("mlp", 6, 5, min_forecast_count=_MIN_FLEXIBLE_MODEL_FORECASTS),
}
"""Candidates in evaluation order: by typical improvement relative to cost."""
