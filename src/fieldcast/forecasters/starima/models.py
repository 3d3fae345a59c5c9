"""The STAR, STARIMA, GSTAR and GSTARIMA forecasters."""

from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy.special import ndtri

from fieldcast.core.capabilities import HasCoefficients, Probabilistic, Spread
from fieldcast.core.context import FitContext
from fieldcast.core.errors import DataError, OptionError, format_list
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.data.statistics import Statistics
from fieldcast.data.subsampling import read_latest_target, select_latest_steps
from fieldcast.forecasters.starima import error_covariance, order_selection
from fieldcast.forecasters.starima.config import Orders, StarimaSettings
from fieldcast.forecasters.starima.estimation import ConvergenceError, Estimates, estimate_model
from fieldcast.forecasters.starima.filtering import MIN_CONTEXT_STEPS, iter_filter_states
from fieldcast.forecasters.starima.garch import Garch
from fieldcast.forecasters.starima.kernels import FITTED
from fieldcast.forecasters.starima.optimizer import OptimizerTimeout
from fieldcast.forecasters.starima.panel import Panel, SeriesStatistics
from fieldcast.forecasters.starima.structure import ModelStructure
from fieldcast.forecasters.starima.summary import build_coefficient_table, iter_fit_warnings
from fieldcast.spatial.matrix import SparseMatrix
from fieldcast.spatial.weights import build_spatial_weights, describe_weights, get_max_spatial_order

_MAX_GRAM_VALUES = 2**27
_FLOAT32_MIN_VALUES = 2**23
"""A float32 record with more values than this is processed in float32. Sums are always float64."""

_CONTEXT_LIMITS = MIN_CONTEXT_STEPS, 20_000
_MIN_GARCH_ERRORS = 30
_MIN_WEIGHTING_STEPS = 500  # latest steps from which data-driven spatial weights are estimated

_MAX_ERROR_SAMPLE_VALUES = 2**21
_MIN_ERROR_SAMPLE_STEPS = 128
"""Without GARCH, the error covariance is estimated on the latest steps, within these limits."""


@dataclass(eq=False)
class SpaceTimeArima(Forecaster, Probabilistic, HasCoefficients):
    """Space-time ARIMA: equation 4 of the GSTARIMA paper. Covariates add equations, and known inputs add terms."""

    is_pooled: ClassVar[bool]
    supports_ma: ClassVar[bool]  # whether MA terms are allowed

    settings: StarimaSettings = field(default_factory=StarimaSettings)
    horizon: int = 0
    names: tuple[str, ...] = ()
    orders: Orders = field(default_factory=Orders)
    ranking: tuple[tuple[Orders, float], ...] = ()  # the best candidates, if the order was selected automatically
    matrices: tuple[SparseMatrix, ...] = ()
    weighting: str = ""
    series_statistics: SeriesStatistics = field(default=None)  # type: ignore[assignment]
    estimates: Estimates = field(default=None)  # type: ignore[assignment]
    gain: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    resumed_weights: np.ndarray = field(default_factory=lambda: np.empty(0))
    shocks: np.ndarray = field(default_factory=lambda: np.empty((0, 0, 0)))
    last_levels: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    garch: Garch | None = None
    fit_warnings: tuple[str, ...] = ()
    _cached_responses: error_covariance.ImpulseResponses | None = field(
        default=None, repr=False, metadata={"saved": False}
    )
    _timeout_seconds: float = field(default=np.inf, repr=False, metadata={"saved": False})  # per estimation

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        record, settings = task.select_training_steps(record), self.settings
        if not self.supports_ma and (settings.order or (0, 0, 0))[2] + (settings.seasonal_order or (0, 0, 0))[2]:
            name = self.stage_label
            raise OptionError(f"{name} has no moving-average terms.\nUse {name}ima, or set q and Q to 0.")
        if settings.order:
            spatial_order = settings.spatial_order or (min(1, int(record.geometry.mask.sum()) - 1),)
            self.orders = settings.build_orders(
                settings.order, spatial_order, record.frame_shape[0] - len(record.roles.known)
            )
        else:
            self.ranking = tuple(self._rank_orders(record, task))
            self.orders = self.ranking[0][0]
        self._timeout_seconds = _compute_fit_timeout(task, context)
        try:
            self.refit(record, task, context)
        except ConvergenceError:
            linear_candidates = [
                candidate for candidate, _ in self.ranking if candidate.is_linear and candidate != self.orders
            ]
            if not linear_candidates:
                raise
            self.orders = linear_candidates[0]
            self.refit(record, task, context)

    def _rank_orders(self, record: Record, task: ForecastTask) -> order_selection.OrderRanking:
        """Return the ten best candidate orders, and the next linear one as a fallback."""
        settings = self.settings
        spatial_order = settings.spatial_order or (
            min(get_max_spatial_order(settings, record.geometry), order_selection.MAX_SPATIAL_ORDER),
        )
        orders = settings.build_orders(
            (0, order_selection.select_difference_order(record, settings), 0), spatial_order, 1
        )
        structure, series = self._build_structure(record, orders, spatial_order[0])
        max_lags = min(task.history, order_selection.MAX_AR_LAGS)
        ranking = order_selection.rank_orders(structure, series, settings, max_lags, self.supports_ma, self.is_pooled)
        return ranking[:10] + [pair for pair in ranking[10:] if pair[0].is_linear][:1]

    def refit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        """Estimate the coefficients with unchanged orders, so that a network trained on the residuals stays valid."""
        full_record = record
        record = self._drop_unused_covariates(record)
        timeout = OptimizerTimeout(monotonic() + self._timeout_seconds)
        self.horizon, self.names, self._cached_responses = task.horizon, record.roles.variables, None
        structure, series = self._build_structure(record, self.orders, self.orders.spatial_order)
        self.matrices = tuple(map(SparseMatrix.from_array, structure.matrices))
        self.series_statistics = structure.series_statistics
        self.weighting = describe_weights(self.settings, record.geometry) if self.matrices else ""
        self.estimates = estimate_model(structure, series, self.settings, self.is_pooled, self._penalty, timeout)
        recursion = structure.build_recursion(self.estimates.coefficients)
        if not self.settings.garch:
            min_steps = _MIN_ERROR_SAMPLE_STEPS + 4 * self.orders.conditioning_steps
            series = select_latest_steps(series, _MAX_ERROR_SAMPLE_VALUES, min_steps)
        panel = structure.build_panel(series)
        for _ in range(2 if len(panel.states) else 1):
            structure.run_recursion(recursion, panel)
            structure = error_covariance.fit_imputation(structure, panel)
        self.gain, self.resumed_weights = structure.gain, structure.resumed_weights
        self.shocks = error_covariance.compute_shocks(panel, self.estimates.variance)
        if self.settings.garch:
            errors = self._standardize_errors(panel)
            errors[:, panel.counts < _MIN_GARCH_ERRORS] = np.nan
            self.garch = Garch.fit(errors, self.is_pooled)
        if self.orders.difference_factors:
            self.last_levels = _find_last_values(record)[: len(self.gain)]
        self.fit_warnings = tuple(
            iter_fit_warnings(structure, self.estimates, full_record, bool(self._penalty), timeout.has_timed_out)
        )

    def _drop_unused_covariates(self, record: Record) -> Record:
        """Return `record` without its covariates if there are no cross terms to read them."""
        if self.orders.cross or not record.roles.covariates:
            return record
        is_selected = [name not in record.roles.covariates for name in record.roles.variables]
        return replace(record.map(lambda _, values: values[:, is_selected]), roles=replace(record.roles, covariates=()))

    def _build_structure(self, record: Record, orders: Orders, spatial_order: int) -> tuple[ModelStructure, Record]:
        """Return the model structure for `orders`, and the differenced `record`."""
        series, known_count = orders.difference_record(record), len(record.roles.known)
        shape = record.frame_shape[0] - known_count, record.geometry.size
        _validate_size(record, series, orders, len(orders.list_terms(shape[0], known_count)))
        matrices = build_spatial_weights(
            self.settings, record.geometry, spatial_order, partial(read_latest_target, series, _MIN_WEIGHTING_STEPS)
        )
        use_float32 = (
            record.dtype == np.float32 and len(record.time_indices) * np.prod(record.frame_shape) > _FLOAT32_MIN_VALUES
        )
        series_statistics = SeriesStatistics.from_record(series, self._has_constant)
        csr = tuple(matrix.csr for matrix in matrices)
        dtype = np.float32 if use_float32 else np.float64
        return ModelStructure(orders, csr, series_statistics, np.zeros(shape), np.ones(shape[0]), dtype), series

    @property
    def _has_constant(self) -> bool:
        return self.settings.order is None if self.settings.constant is None else self.settings.constant

    @property
    def _penalty(self) -> float | None:
        return 1.0 if self.settings.penalty is None and self.settings.order is None else self.settings.penalty

    @property
    def _responses(self) -> error_covariance.ImpulseResponses:
        if self._cached_responses is None:
            structure = ModelStructure(
                self.orders,
                tuple(matrix.csr for matrix in self.matrices),
                self.series_statistics,
                self.gain,
                self.resumed_weights,
            )
            self._cached_responses = error_covariance.ImpulseResponses(
                structure, structure.build_recursion(self.estimates.coefficients), self.shocks
            )
        return self._cached_responses

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        return self.predict_distribution(record, origins, PredictionRequest()).forecast

    def predict_distribution(self, record: Record, origins: np.ndarray, request: PredictionRequest) -> RawPrediction:
        """Return the forecast, with Gaussian quantile offsets if `request` has quantile levels."""
        forecast = np.empty((len(origins), self.horizon, record.n_targets, record.geometry.size), record.dtype)
        horizon = (request.horizon or self.horizon) if request.levels else 0
        variance = np.empty((len(origins), horizon, *self.gain.shape))
        responses, model_record = self._responses, self._drop_unused_covariates(record)
        lookback = self._compute_lookback(model_record, origins)
        states = iter_filter_states(
            responses.structure, responses.recursion, model_record, origins, self.horizon, lookback
        )
        for state in states:
            state_forecast = state.compute_forecasts(self.horizon, self.last_levels)
            forecast[state.origin_indices] = state_forecast[:, :, : record.n_targets]
            if request.levels:
                variance_ratios = None
                if self.garch:
                    errors = self._standardize_errors(state.panel)
                    variance_ratios = self.garch.forecast_variance_ratios(errors, state.rows, horizon)
                variance[state.origin_indices] = state.compute_variances(horizon, responses, variance_ratios)
        if not request.levels:
            return RawPrediction(forecast)
        std = np.sqrt(variance[:, :, : record.n_targets].clip(min=0))
        return RawPrediction(forecast, np.multiply.outer(ndtri(request.levels), std))

    def _compute_lookback(self, record: Record, origins: np.ndarray) -> int:
        """Return the number of past steps that forecasts from `origins` depend on.

        A pure autoregression reads beyond its lags only to impute missing values in them.
        """
        if self.garch or not self.orders.is_linear:
            return self._memory_steps
        lags = np.unique(origins[:, None] - np.arange(1, self.min_history + 1))
        values = (record.read(time_indices)[:, : len(self.gain)] for time_indices in record.iter_batches(lags))
        has_gaps = any((np.isnan(batch) & self.series_statistics.mask).any() for batch in values)
        return self._memory_steps if has_gaps else self.min_history + self.orders.max_lag

    @property
    def spread(self) -> Spread:
        return Spread()

    def _standardize_errors(self, panel: Panel) -> np.ndarray:
        errors = panel.get_errors()
        errors /= self.estimates.scale
        return errors

    def compute_residuals(self, record: Record) -> tuple[np.ndarray, np.ndarray]:
        """Return time indices and their one-step errors, (step, variable, location), with NaN where undefined."""
        structure, recursion = self._responses.structure, self._responses.recursion
        panel = structure.build_panel(self.orders.difference_record(self._drop_unused_covariates(record)))
        structure.run_recursion(recursion, panel)
        rows = np.flatnonzero(np.isin(panel.time_indices, record.time_indices) & (panel.kinds == FITTED))
        return panel.time_indices[rows], np.where(structure.is_varying, panel.get_errors(rows), np.nan)

    def get_coefficients(self) -> pd.DataFrame:
        locations = np.array([-1]) if self.is_pooled else np.flatnonzero(self.series_statistics.mask)
        return build_coefficient_table(
            self._responses.structure.terms, self.names, self.estimates, self.garch, locations
        )

    def get_order_table(self) -> pd.DataFrame:
        """Return the best candidate orders, each with its BIC minus the lowest BIC."""
        rows = [(str(orders), score, orders == self.orders) for orders, score in self.ranking]
        return pd.DataFrame(rows, columns=["order", "criterion", "chosen"])

    @property
    def n_parameters(self) -> int:
        terms = len(self._responses.structure.terms) + (2 if self.settings.garch else 0)
        return terms * len(self.gain) * (1 if self.is_pooled else int(self.series_statistics.mask.sum()))

    @property
    def context_length(self) -> int | None:
        return None if self.orders.difference_factors else self._memory_steps

    @property
    def _memory_steps(self) -> int:
        """The number of steps after which the initial state of the invertible recursion is below rounding error."""
        radii = self.estimates.radii
        rate = max(radii["ma"], radii["seasonal_ma"] ** (1 / max(self.orders.season, 1)), 0.5)
        memory = max(np.log(1e-10) / np.log(min(rate, 0.9999)), self.garch.memory_steps if self.garch else 0)
        return self.min_history + self.orders.max_lag + int(np.clip(memory, *_CONTEXT_LIMITS))

    @property
    def min_history(self) -> int:
        return max(1, self.orders.differencing_steps + self.orders.conditioning_steps)

    @property
    def notes(self) -> tuple[str, ...]:
        return self.fit_warnings

    @property
    def resolved_options(self) -> dict[str, object]:
        orders = self.orders
        if not self.ranking:
            return {}
        return {
            "order": orders.order,
            "spatial_order": orders.ar + orders.ma or (orders.spatial_order,),
            "seasonal_order": orders.seasonal_order,
            "seasonal_spatial_order": next(iter(orders.seasonal_ar + orders.seasonal_ma), None),
            "cross": orders.cross,
            "known_lags": orders.known_lags,
            "constant": self._has_constant,
            "penalty": self._penalty,
        }

    def describe(self) -> str:
        covariance = {"common": "", "own": ", a variance for each series", "full": ", full covariance"}
        method = f"maximum likelihood{covariance[self.estimates.covariance]}"
        parts = [
            f"order {self.orders}{' (chosen)' if self.ranking else ''}",
            self.weighting,
            "least squares" if self.settings.method == "ls" else method,
            "penalised" if self.estimates.is_penalized.any() else "",
            "GARCH(1,1)" if self.settings.garch else "",
            f"{'time-clustered' if self.estimates.is_clustered else 'classical'} standard errors",
        ]
        return "; ".join(filter(None, parts))


class Star(SpaceTimeArima):
    """Space-time autoregression, with coefficients shared by all locations."""

    stage_label = "star"

    is_pooled, supports_ma = True, False


class Starima(SpaceTimeArima):
    """Space-time ARIMA, with coefficients shared by all locations."""

    stage_label = "starima"

    is_pooled, supports_ma = True, True


class Gstar(SpaceTimeArima):
    """Generalized space-time autoregression, with coefficients for each location."""

    stage_label = "gstar"

    is_pooled, supports_ma = False, False


class Gstarima(SpaceTimeArima):
    """Generalized space-time ARIMA, with coefficients for each location."""

    stage_label = "gstarima"

    is_pooled, supports_ma = False, True


def _compute_fit_timeout(task: ForecastTask, context: FitContext) -> float:
    """Return the time limit of one estimation, in seconds.

    A refit takes as long as the fit. Below a network, the fit and all refits together get half of the time budget.
    Distributed processes and resumed runs must produce identical estimates, so they have no limit.
    """
    if context.process_group.size > 1 or context.checkpoint:
        return np.inf
    if task.validation_start is None:
        return context.remaining_seconds
    return context.remaining_seconds / (2 * (1 + context.refit_time_factor))


def _validate_size(record: Record, series: Record, orders: Orders, term_count: int) -> None:
    """Raise an error if `record` is too short for `orders`, or the normal equations would be too large."""
    required_steps = max(
        orders.differencing_steps * record.n_clips, len(record.time_indices) - len(series.time_indices)
    )
    required_steps += orders.conditioning_steps * record.n_clips + term_count + 2
    if len(record.time_indices) < required_steps:
        raise DataError(
            f"{format_list(record.roles.targets)} has {len(record.time_indices)} time steps, too few for order "
            f"{orders}, which needs at least {required_steps}.\nLower the order, or add more data."
        )
    if term_count**2 * np.prod(record.frame_shape) > _MAX_GRAM_VALUES:
        raise OptionError(
            f"Order {orders} gives each of {np.prod(record.frame_shape):,} series {term_count} terms, and series times "
            f"terms squared is limited to {_MAX_GRAM_VALUES:,}.\n"
            "Lower the orders, set cross=False, or use fewer variables."
        )


def _find_last_values(record: Record) -> np.ndarray:
    """Return the last observed value of each series, or its variable's mean if it has none."""
    statistics, levels = Statistics.from_record(record), np.full(record.frame_shape, np.nan)
    for time_indices in record.iter_batches(record.time_indices[::-1], 8):
        values = record.read(time_indices)
        latest = np.take_along_axis(values, np.isnan(values).argmin(axis=0)[None], axis=0)[0]
        levels = np.where(np.isnan(levels), latest, levels)
        if not np.isnan(levels[statistics.counts > 0]).any():
            break
    return np.where(np.isnan(levels), statistics.location_means, levels)
