"""The options that select optional metrics, and their validation against the data."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from fieldcast.core.config import Names, Settings, TupleOf, make_field, parse_names, parse_numbers
from fieldcast.core.errors import DataError, OptionError, format_list, make_unknown_name_error
from fieldcast.core.geometry import Geometry
from fieldcast.core.options import SCORE_OPTIONS, SEASON_OPTIONS
from fieldcast.core.prediction import PredictionRequest
from fieldcast.data.variables import Thresholds, Variable, assign_thresholds
from fieldcast.evaluation.metrics.categorical import CONTINGENCY_METRICS, build_contingency_metrics, build_fss_metric
from fieldcast.evaluation.metrics.deterministic import (
    ANOMALY_CORRELATION,
    METRICS,
    Metric,
    index_by_column,
    restrict_to_targets,
)
from fieldcast.evaluation.metrics.probabilistic import MEMBER_SCORES, build_brier_metric, build_quantile_metrics
from fieldcast.evaluation.metrics.spatial import (
    IMAGE_SCORES,
    MAX_SHORT_WAVELENGTH,
    SSIM_WINDOW,
    FrameTotals,
    sum_band_power,
    sum_frame_scores,
)

_DEFAULT_LEVELS = (0.05, 0.5, 0.95)
_DEFAULT_MEMBER_COUNT = 32
_QUANTILE_METRICS = tuple(build_quantile_metrics(_DEFAULT_LEVELS))
_ENSEMBLE_METRICS = (*MEMBER_SCORES, "brier")
_EVENT_METRICS = (*CONTINGENCY_METRICS, "fss", "brier")
_OPTIONAL_METRICS = (
    "acc",
    *CONTINGENCY_METRICS,
    "fss",
    *IMAGE_SCORES,
    "spectrum",
    *_QUANTILE_METRICS,
    *_ENSEMBLE_METRICS,
)
_DEFAULT_WINDOWS = (3, 9, 27)
_BREAKDOWNS = ("lead", "season", "location", "wavelength")
_ALIASES = {"width": "coverage", "spread_skill": "spread", "rank_histogram": "rank", "spectrum_ratio": "spectrum"}


def parse_breakdown(by: object) -> str:
    if (name := str(by).strip().lower()) not in _BREAKDOWNS:
        raise make_unknown_name_error("breakdown by", by, _BREAKDOWNS)
    return name


class ScoreOptions(Settings):
    """The metrics to compute in addition to the default ones, their parameters, and the breakdowns."""

    metrics: Names = make_field(SCORE_OPTIONS["metrics"])
    data_range: tuple[float, ...] | None = make_field(SCORE_OPTIONS["data_range"])
    frame_sums: bool = make_field(SCORE_OPTIONS["frame_sums"])
    quantiles: TupleOf[Annotated[float, Field(gt=0, lt=1)]] = make_field(SCORE_OPTIONS["quantiles"])
    members: Annotated[int, Field(ge=2, le=1000)] | None = make_field(SCORE_OPTIONS["members"])
    thresholds: Thresholds = make_field(SCORE_OPTIONS["thresholds"])
    windows: TupleOf[Annotated[int, Field(ge=1)]] = make_field(SCORE_OPTIONS["windows"])
    seed: int = make_field(SCORE_OPTIONS["seed"], ge=0)
    equal_weights: bool = make_field(SCORE_OPTIONS["equal_weights"])
    by: Names = make_field(SEASON_OPTIONS["by"])

    @field_validator("by")
    @classmethod
    def _validate_breakdowns(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(parse_breakdown, value))

    @field_validator("metrics")
    @classmethod
    def _parse_optional_metrics(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        names = [name.lower() for entry in entries for name in parse_names(entry)]
        names = [_ALIASES.get(name, name) for name in names]
        if unknown_names := [name for name in names if name not in (*_OPTIONAL_METRICS, *METRICS)]:
            raise make_unknown_name_error("metric", unknown_names[0], [*_OPTIONAL_METRICS, *METRICS])
        return tuple(name for name in _OPTIONAL_METRICS if name in names)

    @field_validator("data_range", mode="before")
    @classmethod
    def _parse_data_range(cls, value: Any) -> Any:
        return None if value is None else parse_numbers(value)

    @field_validator("data_range")
    @classmethod
    def _validate_data_range(cls, bounds: tuple[float, ...] | None) -> tuple[float, ...] | None:
        match bounds:
            case None:
                return None
            case (width,) if width > 0:
                return bounds
            case (low, high) if low < high:
                return bounds
        raise ValueError("expected a positive width, or (low, high) with low < high")

    @model_validator(mode="after")
    def _validate_dependencies(self) -> Self:
        dependencies = (
            ("quantiles", self.quantiles, _QUANTILE_METRICS),
            ("members", self.members, _ENSEMBLE_METRICS),
            ("thresholds", self.thresholds, _EVENT_METRICS),
            ("windows", self.windows, ("fss",)),
        )
        for option, value, dependent_metrics in dependencies:
            if value and not self._filter_requested(dependent_metrics):
                raise OptionError(
                    f"{option} is for {format_list(dependent_metrics)}, which is not requested.\nAdd it to `metrics`."
                )
        if (events := self._filter_requested(_EVENT_METRICS)) and not self.thresholds:
            raise OptionError(f"{events[0]} requires an exceedance threshold.\nGive `thresholds`.")
        if "wavelength" in self.by and "spectrum" not in self.metrics:
            raise OptionError(
                "Only the spectrum can be broken down by wavelength, and it is not requested.\nAdd it to `metrics`."
            )
        if "coverage" in self.metrics and len(self.levels) < 2:
            raise OptionError(
                f"quantiles={self.levels[0]:g} bounds no interval, but coverage requires one.\n"
                "Give two levels, as in 0.05,0.95."
            )
        return self

    def _filter_requested(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in self.metrics if name in names)

    @property
    def image_metrics(self) -> tuple[str, ...]:
        return self._filter_requested(tuple(IMAGE_SCORES))

    @property
    def levels(self) -> tuple[float, ...]:
        return tuple(sorted(set(self.quantiles or _DEFAULT_LEVELS)))

    @property
    def request(self) -> PredictionRequest:
        """The quantiles and ensemble members that the metrics require from a model."""
        members = (self.members or _DEFAULT_MEMBER_COUNT) if self._filter_requested(_ENSEMBLE_METRICS) else 0
        levels = self.levels if self._filter_requested(_QUANTILE_METRICS) else ()
        return PredictionRequest(levels, members, seed=self.seed)

    def get_location_weights(self, geometry: Geometry) -> np.ndarray | None:
        """Return the area weight of each location, or None for equal weights."""
        if geometry.is_grid and geometry.is_geographic and not self.equal_weights:
            return geometry.areas.astype(float)
        return None

    def build_pointwise_metrics(self, targets: Sequence[Variable], geometry: Geometry) -> dict[str, Metric]:
        """Return the default and the requested pointwise metrics, by column name."""
        requested = [name for name in self.metrics if name not in IMAGE_SCORES]
        if requested and all(variable.is_circular for variable in targets):
            target_names = format_list(variable.name for variable in targets)
            raise OptionError(
                f"{target_names} is a direction, which has no {format_list(requested)}.\nRemove it from `metrics`."
            )
        metrics = dict(METRICS)
        if "acc" in self.metrics:
            metrics |= index_by_column(ANOMALY_CORRELATION)
        probabilistic_metrics = build_quantile_metrics(self.levels) | MEMBER_SCORES
        for name in self._filter_requested(tuple(probabilistic_metrics)):
            metrics |= probabilistic_metrics[name]
        channel_names = [variable.name for variable in targets for _ in variable.labels]
        for threshold, names in assign_thresholds(self.thresholds, targets).items():
            metrics |= index_by_column(*self._build_event_metrics(threshold, np.isin(channel_names, names), geometry))
        return metrics

    def _build_event_metrics(self, threshold: float, targets: np.ndarray, geometry: Geometry) -> list[Metric]:
        """Build the requested metrics of exceeding `threshold`, with NaN outside the mask `targets`."""
        contingency_metrics = build_contingency_metrics(threshold)
        metrics = [contingency_metrics[name] for name in self._filter_requested(CONTINGENCY_METRICS)]
        metrics += [build_fss_metric(threshold, window, geometry) for window in self._resolve_windows(geometry)]
        metrics = [restrict_to_targets(targets, metric) for metric in metrics]
        if "brier" in self.metrics:
            metrics.append(build_brier_metric(threshold, targets))
        return metrics

    def _resolve_windows(self, geometry: Geometry) -> list[int]:
        if "fss" not in self.metrics:
            return []
        _validate_grid("fss", geometry, max(self.windows or _DEFAULT_WINDOWS[:1]))
        return sorted(set(self.windows)) or [window for window in _DEFAULT_WINDOWS if window <= min(geometry.shape)]

    def resolve_ranges(self, training_range: np.ndarray) -> np.ndarray:
        """Return each target's low and high, (target, 2), from `data_range` or `training_range`.

        An empty range is NaN.
        """
        if self.data_range and not self.image_metrics:
            raise OptionError("data_range requires SSIM or PSNR, and neither is requested.\nAdd one to `metrics`.")
        match self.data_range:
            case (low, high):
                return np.full(training_range.shape, (low, high))
            case (width,):
                return training_range[:, :1] + np.array([0, width])
        return np.where(training_range[:, :1] < training_range[:, 1:], training_range, np.nan)

    def build_frame_statistics(self, geometry: Geometry, ranges: np.ndarray) -> dict[str, FrameTotals]:
        """Return the functions that sum each requested metric of entire frames, by name."""
        for name in self._filter_requested((*IMAGE_SCORES, "spectrum")):
            _validate_grid(name, geometry, {"ssim": SSIM_WINDOW, "spectrum": MAX_SHORT_WAVELENGTH}.get(name, 1))
        metrics: dict[str, FrameTotals] = {
            name: partial(sum_frame_scores, IMAGE_SCORES[name], geometry.shape, ranges) for name in self.image_metrics
        }
        if "spectrum" in self.metrics:
            metrics["spectrum"] = partial(sum_band_power, geometry.shape)
        return metrics


def _validate_grid(name: str, geometry: Geometry, min_side: int) -> None:
    if not geometry.is_grid:
        raise DataError(f"{name} scores images, but the data is not on a grid.\nRemove it from `metrics`.")
    if min(geometry.shape) < min_side:
        remedy = "a larger area or smaller `windows`" if name == "fss" else "a larger area"
        raise DataError(
            f"The grid is {geometry.shape[0]} x {geometry.shape[1]}, but {name} needs windows of "
            f"{min_side} x {min_side}.\nRemove it from `metrics`, or use {remedy}."
        )
