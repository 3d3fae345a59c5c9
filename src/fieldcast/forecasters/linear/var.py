"""Ridge vector autoregression of every location and variable, through their leading EOFs."""

from dataclasses import dataclass, field
from functools import partial
from math import prod

import numpy as np
from pydantic import Field

from fieldcast.core import limits
from fieldcast.core.capabilities import Probabilistic, Spread
from fieldcast.core.config import Settings
from fieldcast.core.context import FitContext
from fieldcast.core.errors import DataError, OptionError
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, sample_stratified, subsample
from fieldcast.core.task import ForecastTask
from fieldcast.data.statistics import Statistics
from fieldcast.forecasters.linear import autoregression as ar
from fieldcast.forecasters.linear.eofs import compute_leading_eofs, fill_forward, impute_with_ppca
from fieldcast.forecasters.linear.exogenous import apply_responses, fit_responses
from fieldcast.forecasters.linear.var_estimation import (
    PrincipalComponents,
    VarHyperparameters,
    VarRegression,
    VarSearchSpace,
    select_hyperparameters,
)

_MODES = (16, 4, 8, 32, 64, 128)  # the search starts from the first value of each tuple
_LAGS = (2, 1, 3, 4, 6, 8, 12, 24)
_PENALTIES = (0.1, 1e3, 10, 3, 1, 0.3, 0.03, 0.01, 1e-3, 1e-4)
_MAX_FEATURES = 2000
_SMALL_SERIES_COUNT = 32
_KNOWN_LAGS = 4
_ORIGINS_PER_BLOCK = 256
_PRIOR_ERROR_COUNT = 10  # weight of the pooled error variance, in steps of one location

_make_empty_array = partial(np.empty, 0)


class VarSettings(Settings):
    lags: int | None = Field(None, ge=1, description="The order, at most the history. By default cross-validated.")
    modes: int | None = Field(None, ge=1, description="How many EOFs to keep. By default cross-validated, up to 128.")
    penalty: float | None = Field(
        None,
        ge=0,
        description="Ridge penalty relative to the variance; 0 for least squares. By default cross-validated.",
    )


@dataclass(eq=False)
class VarForecaster(Forecaster, Probabilistic):
    """A vector autoregression on the leading EOFs, with a univariate autoregression on the residuals.

    A series is a target or covariate at one location, minus its mean and its response to the known inputs.
    """

    stage_label = "var"

    settings: VarSettings = field(default_factory=VarSettings)
    history: int = 0
    horizon: int = 0
    penalty: float = 0
    mean: np.ndarray = field(default_factory=_make_empty_array)  # (variable, location), the known inputs included
    responses: np.ndarray = field(default_factory=_make_empty_array)  # (lag, known, variable, location)
    observed: np.ndarray = field(default_factory=_make_empty_array)  # (variable, location)
    autocorrelation: np.ndarray = field(default_factory=_make_empty_array)  # (variable,), at lag 1
    factors: np.ndarray = field(default_factory=_make_empty_array)  # (factor, series), for imputation
    eofs: np.ndarray = field(default_factory=_make_empty_array)  # (mode, series)
    weights: np.ndarray = field(default_factory=_make_empty_array)  # (lag, mode, mode)
    constant: np.ndarray = field(default_factory=_make_empty_array)  # (mode,)
    innovation_covariance: np.ndarray = field(default_factory=_make_empty_array)  # (mode, mode)
    residual_weights: np.ndarray = field(default_factory=_make_empty_array)  # (target, lag)
    residual_variances: np.ndarray = field(default_factory=_make_empty_array)  # (target, location), of one-step errors

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        self.history, self.horizon = task.history, task.horizon
        origins = _subsample_origin_blocks(task.find_training_origins(record), record)
        record = task.select_training_steps(record)
        # With many series, in-sample persistence is overestimated for the EOFs and underestimated for the residuals.
        use_all_origins = (
            self.settings.penalty == 0 or record.frame_shape[0] * record.geometry.mask.sum() <= _SMALL_SERIES_COUNT
        )
        validation_origins = origins if use_all_origins else origins[2 * len(origins) // 3 :]
        statistics = Statistics.from_record(record)
        self._fit_eof_basis(record, statistics, np.inf if use_all_origins else validation_origins[0])
        components = self._compute_components(record, origins)
        targets = self.eofs[:, : record.n_targets * record.geometry.size]
        hyperparameters = select_hyperparameters(
            components, validation_origins, self.horizon, targets @ targets.T, self._get_search_space()
        )
        self._fit_modes(components, hyperparameters)
        time_indices = components.time_indices[components.find_rows(hyperparameters.lags)]
        self._fit_residuals(record, time_indices[time_indices >= validation_origins[0]])
        if statistics.has_gaps[: record.n_targets].any():
            self._add_innovation_variance(self._estimate_variance_deficit(record, time_indices))

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        targets, lags = record.n_targets, len(self.weights)
        propagators = np.stack(
            [ar.compute_propagator(lag_weights, self.horizon) for lag_weights in self.residual_weights]
        ).astype(np.float32)
        forecast = np.empty((len(origins), self.horizon, targets, record.geometry.size), np.float32)
        for batch in record.iter_batches(np.arange(len(origins)), self.context_length + self.horizon):
            past = self._read_imputed_series(record, origins[batch] - self.history, self.history)[:, -lags:]
            components, residuals = self._decompose_series(past, targets)
            anomalies = self._reconstruct_fields(
                ar.iterate_autoregression(components, self.weights, self.horizon, self.constant), targets
            )
            anomalies += (propagators @ residuals.swapaxes(1, 2)).swapaxes(1, 2)
            forecast[batch] = (
                anomalies + self._compute_expected_values(record, origins[batch], self.horizon)[..., :targets, :]
            )
        return forecast

    def predict_distribution(self, record: Record, origins: np.ndarray, request: PredictionRequest) -> RawPrediction:
        """Return the forecast with Gaussian quantile offsets, which are the same for every origin."""
        from scipy.special import ndtri

        forecast = self.predict(record, origins)
        if not request.levels:
            return RawPrediction(forecast)
        deviation = np.sqrt(self._compute_error_variances(request.horizon or self.horizon))
        offsets = np.multiply.outer(ndtri(request.levels), deviation).astype(np.float32)
        return RawPrediction(forecast, offsets[:, None].repeat(len(origins), axis=1))

    @property
    def spread(self) -> Spread:
        return Spread()

    def _compute_error_variances(self, horizon: int) -> np.ndarray:
        """Return the forecast error variances, with shape (lead, target, location)."""
        eofs = self.eofs[:, : self.residual_variances.size]
        covariances = ar.compute_error_covariances(self.weights, self.innovation_covariance, horizon)
        variances = np.stack([np.sum(covariance @ eofs * eofs, axis=0) for covariance in covariances])
        growth = [
            ar.compute_error_covariances(lag_weights[:, None, None], np.eye(1), horizon)
            for lag_weights in self.residual_weights
        ]
        residual_variances = np.hstack(growth) * self.residual_variances
        return (variances.reshape(residual_variances.shape) + residual_variances).clip(min=0)

    def _fit_eof_basis(self, record: Record, statistics: Statistics, end_index: float) -> None:
        """Fit the means, input responses, imputation factors and the EOFs of steps before `end_index`, on a sample."""
        variables = len(record.roles.targets + record.roles.covariates)
        self.mean, self.observed = statistics.location_means, statistics.counts[:variables] > 0
        time_indices = _subsample_time_indices(record.time_indices, record, 100, steps=1)
        pair_origins = sample_stratified(time_indices, 100) + 1
        self.autocorrelation = _compute_autocorrelation(record.read_history(pair_origins, 2) - self.mean)[:variables]
        self.responses = fit_responses(
            record, time_indices + 1, min(_KNOWN_LAGS, self.history), self.mean, self.autocorrelation
        )
        frames = np.concatenate(
            [self._read_series(record, batch, 1)[:, 0] for batch in record.iter_batches(time_indices, _KNOWN_LAGS)]
        )
        self.factors, shift = impute_with_ppca(frames)
        self.mean[:variables] += shift.reshape(variables, -1)
        earlier = frames[: max(1, int(np.searchsorted(time_indices, end_index)))]
        self.eofs = compute_leading_eofs(earlier, self.settings.modes or max(_MODES))[0]

    def _compute_components(self, record: Record, origins: np.ndarray) -> PrincipalComponents:
        time_indices = np.unique(origins[:, None] + np.arange(-self.history, self.horizon))
        batches = [
            batch
            for segment in np.split(time_indices, np.flatnonzero(np.diff(time_indices) > 1) + 1)
            for batch in record.iter_batches(segment)
        ]
        values = [self._read_imputed_series(record, batch[:1], len(batch))[0] @ self.eofs.T for batch in batches]
        return PrincipalComponents(time_indices, np.concatenate(values), np.isin(time_indices, record.time_indices))

    def _get_search_space(self) -> VarSearchSpace:
        """Return the candidate values of each hyperparameter.

        An explicit setting is the only candidate. With `penalty=0` all modes are retained, as in an ordinary VAR.
        """
        lags, penalty = self.settings.lags, self.settings.penalty
        if lags and lags > self.history:
            raise OptionError(f"lags={lags} reaches beyond history={self.history}.\nLengthen history, or lower lags.")
        use_all_modes = self.settings.modes or penalty == 0
        space = VarSearchSpace(
            modes=[len(self.eofs)] if use_all_modes else [min(value, len(self.eofs)) for value in _MODES],
            lags=[lags] if lags else [min(value, self.history) for value in _LAGS],
            penalties=_PENALTIES if penalty is None else [penalty],
        )
        if space.start.input_count > _MAX_FEATURES:
            raise OptionError(
                f"{space.start.lags} lags of {space.start.modes} modes give var {space.start.input_count} inputs, "
                f"and its limit is {_MAX_FEATURES}.\nLower `lags` or `modes`."
            )
        return space

    def _fit_modes(self, components: PrincipalComponents, hyperparameters: VarHyperparameters) -> None:
        """Fit the vector autoregression and its innovation covariance, and drop the EOFs that it does not use."""
        modes, lags, penalty = hyperparameters
        regression = VarRegression(components, modes, lags)
        if not penalty and len(regression.rows) <= hyperparameters.input_count + 1:
            raise DataError(
                f"{len(regression.rows)} steps are too few for least squares on {lags} lags of {modes} modes.\n"
                "Remove `penalty`, or lower `lags` or `modes`."
            )
        weights, self.constant = regression.fit(penalty)
        self.weights = ar.stabilize_weights(weights)
        self.eofs = self.eofs[:modes].copy()
        self.penalty = penalty
        errors = regression.compute_out_of_fold_errors(penalty, regression.rows, horizon=1)[:, 0].astype(float)
        self.innovation_covariance = errors.T @ errors / max(len(errors), 1)

    def _fit_residuals(self, record: Record, time_indices: np.ndarray) -> None:
        """Fit one autoregression per target, shared by all locations, to the residuals of the EOF projection."""
        steps = len(self.weights) + 1
        time_indices = _subsample_time_indices(time_indices, record, 30, steps)
        products, squares = np.zeros((record.n_targets, steps, steps)), np.zeros(self.mean[: record.n_targets].shape)
        for batch in record.iter_batches(time_indices, steps):
            series = self._read_imputed_series(record, batch + 1 - steps, steps)
            _, residuals = self._decompose_series(series, record.n_targets)
            products += [
                ar.compute_pooled_products(target_residuals) for target_residuals in np.moveaxis(residuals, 2, 0)
            ]
            squares += np.einsum("otvl,otvl->vl", residuals, residuals)
        self.residual_weights = np.stack([ar.fit_univariate_weights(target_products) for target_products in products])
        filters = np.pad(-self.residual_weights, ((0, 0), (0, 1)), constant_values=1)
        unexplained = np.einsum("vi,vij,vj->v", filters, products, filters).clip(min=0) / max(len(time_indices), 1)
        self.residual_variances = squares * (unexplained / squares.sum(axis=1).clip(min=1e-30))[:, None]

    def _estimate_variance_deficit(self, record: Record, time_indices: np.ndarray) -> np.ndarray:
        """Return the underestimate of the one-step variances, (target, location), caused by imputation.

        Imputed values are easier to forecast. The deficit is measured against the errors at observed steps, and capped
        at the missing fraction of that variance.
        """
        time_indices = _subsample_time_indices(time_indices, record, 30, self.context_length + self.horizon)
        squares, counts = np.zeros((2, *self.residual_variances.shape))
        for batch in record.iter_batches(time_indices, self.context_length + self.horizon):
            errors = record.read_targets(batch, 1)[:, 0] - self.predict(record, batch)[:, 0]
            squares += np.nansum(np.square(errors), axis=0)
            counts += np.isfinite(errors).sum(axis=0)
        pooled = squares.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True).clip(min=1)
        actual = (squares + _PRIOR_ERROR_COUNT * pooled) / (counts + _PRIOR_ERROR_COUNT)
        missing = (1 - counts / max(len(time_indices), 1)) * self.observed[: record.n_targets]
        return (actual - self._compute_error_variances(1)[0]).clip(0, missing * actual)

    def _add_innovation_variance(self, variances: np.ndarray) -> None:
        """Add independent innovation `variances`, (target, location), which the modes propagate in space and time."""
        required_variances, eofs = self._compute_error_variances(1)[0] + variances, self.eofs[:, : variances.size]
        self.innovation_covariance += eofs * variances.ravel() @ eofs.T
        self.residual_variances += (required_variances - self._compute_error_variances(1)[0]).clip(min=0)

    def _compute_expected_values(self, record: Record, starts: np.ndarray, steps: int) -> np.ndarray:
        """Return the mean plus the response to known inputs, broadcastable to (start, step, variable, location)."""
        mean, known_mean = np.split(self.mean, [len(self.observed)])
        if not record.roles.known:
            return mean
        lag_count = len(self.responses) - 1
        return mean + apply_responses(
            record.read_known_inputs(starts - lag_count, lag_count + steps) - known_mean, self.responses
        )

    def _read_series(self, record: Record, starts: np.ndarray, steps: int) -> np.ndarray:
        """Return centered series, (start, step, series). A never-observed series is zero, so it is not imputed."""
        expected = self._compute_expected_values(record, starts, steps)
        values = record.read_history(starts + steps, steps)[:, :, : len(self.observed)] - expected
        values[:, :, ~self.observed] = 0
        return values.reshape(len(starts), steps, -1).astype(np.float32, copy=False)

    def _read_imputed_series(self, record: Record, starts: np.ndarray, steps: int) -> np.ndarray:
        return fill_forward(
            self._read_series(record, starts, steps), self.factors, self.autocorrelation.repeat(record.geometry.size)
        )

    def _decompose_series(self, series: np.ndarray, targets: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the principal components, and the targets' residuals as (origin, step, target, location)."""
        components = np.tensordot(series, self.eofs, (2, 1))
        fields = series.reshape(*series.shape[:2], *self.observed.shape)
        return components, fields[:, :, :targets] - self._reconstruct_fields(components, targets)

    def _reconstruct_fields(self, components: np.ndarray, targets: int) -> np.ndarray:
        return np.tensordot(components, self.eofs.reshape(len(self.eofs), *self.observed.shape)[:, :targets], 1)

    @property
    def context_length(self) -> int:
        return self.history + (len(self.responses) - 1 if self.responses.size else 0)

    @property
    def min_history(self) -> int:
        return len(self.weights)

    @property
    def n_parameters(self) -> int:
        return sum(
            array.size for array in (self.responses, self.eofs, self.weights, self.constant, self.residual_weights)
        )

    def describe(self) -> str:
        return (
            f"vector autoregression of order {len(self.weights)} on {len(self.eofs)} EOFs of {self.observed.sum()} "
            f"series, with a ridge penalty of {self.penalty:g}"
        )


def _subsample_origin_blocks(origins: np.ndarray, record: Record) -> np.ndarray:
    """Subsample blocks of consecutive origins, which share their time steps, to bound the read time."""
    blocks = np.arange(len(origins)) // _ORIGINS_PER_BLOCK
    limit = SampleLimit(16 * limits.SAMPLE_VALUES, min_count=4, max_count=80)
    selected_blocks = subsample(np.unique(blocks), _ORIGINS_PER_BLOCK * prod(record.frame_shape), limit)
    return origins[np.isin(blocks, selected_blocks)]


def _subsample_time_indices(time_indices: np.ndarray, record: Record, min_count: int, steps: int) -> np.ndarray:
    """Subsample `time_indices`, at each of which `steps` frames will be read."""
    limit = SampleLimit(2 * limits.SAMPLE_VALUES, min_count, max_count=2000)
    return subsample(time_indices, steps * prod(record.frame_shape), limit)


def _compute_autocorrelation(pairs: np.ndarray) -> np.ndarray:
    """Return each variable's lag-1 autocorrelation from centered `pairs`, (origin, 2, variable, location)."""
    pairs = np.where(np.isnan(pairs).any(axis=1, keepdims=True), 0, pairs)
    products = np.einsum("oivl,ojvl->ijv", pairs, pairs, dtype=float)
    return (2 * products[0, 1] / np.trace(products).clip(min=1e-30)).astype(np.float32)
