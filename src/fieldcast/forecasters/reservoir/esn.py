"""A bootstrap ensemble of quadratic and deep echo state networks (McDermott and Wikle, 2017 and 2019)."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fieldcast.core.capabilities import Probabilistic, Spread
from fieldcast.core.context import FitContext
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, subsample
from fieldcast.core.task import ForecastTask
from fieldcast.data.imputation import fill_gaps
from fieldcast.data.statistics import Statistics
from fieldcast.forecasters.linear.eofs import compute_leading_eofs, fill_forward, impute_with_ppca
from fieldcast.forecasters.linear.ridge import LinearForecaster
from fieldcast.forecasters.reservoir.reservoir import Readout
from fieldcast.forecasters.reservoir.selection import (
    MAX_MODES,
    EsnSettings,
    TrainingSamples,
    select_settings,
    split_settings,
)

_PRIOR_ERROR_COUNT = 10
"""Weight of the pooled error variance, in errors of one location."""

_MAX_DONOR_FIELDS = 16
_ORIGIN_LIMIT = SampleLimit(2**25, min_count=200, max_count=4000)  # origins at which the linear errors are read
_ERROR_FIELD_LIMIT = SampleLimit(2**22, min_count=8, max_count=300)
_FRAME_LIMIT = SampleLimit(2**22, min_count=100, max_count=2000)
_PATTERN_LIMIT = SampleLimit(512, min_count=4, max_count=MAX_MODES)  # each error EOF has one readout output per lead
_ORIGIN_BATCH_SIZE = 1024  # origins whose states are in memory at once

_MAX_NETWORK_VARIANCE_FRACTION = 0.5
"""Maximum fraction of the members' variance that comes from the networks rather than from error fields."""

_make_empty_array = partial(np.empty, 0)


@dataclass(eq=False)
class EsnForecaster(Forecaster, Probabilistic):
    """Reservoirs driven by the leading EOFs of all variables, whose readouts predict a linear forecast's errors.

    The linear forecast uses each location's lags and neighbors, which preserves the detail that the EOFs omit. A series
    is one variable at one location.
    """

    stage_label = "esn"

    settings: EsnSettings = field(default_factory=EsnSettings)
    selected_settings: EsnSettings = field(default_factory=EsnSettings)  # `settings` with every None resolved
    linear: LinearForecaster = field(default_factory=LinearForecaster)
    mean: np.ndarray = field(default_factory=_make_empty_array)  # (series,), NaN for one that was never observed
    factors: np.ndarray = field(default_factory=_make_empty_array)  # (factor, series), for imputation
    eofs: np.ndarray = field(default_factory=_make_empty_array)  # (mode, series)
    error_eofs: np.ndarray = field(default_factory=_make_empty_array)  # (pattern, target, location), of linear errors
    readouts: tuple[Readout, ...] = ()  # empty if all gains are zero
    gains: np.ndarray = field(default_factory=_make_empty_array)  # (lead, pattern)
    error_std: np.ndarray = field(default_factory=_make_empty_array)  # (lead, target, location)
    residuals: np.ndarray = field(default_factory=_make_empty_array)  # (sample, lead, target, location), standardized
    network_weights: np.ndarray = field(default_factory=_make_empty_array)  # a member's weight on its network
    residual_weights: np.ndarray = field(default_factory=_make_empty_array)  # a member's weight on its error field

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        self.selected_settings = self.settings
        self.refit(record, task, context)

    def refit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        """Refit with the hyperparameters that `fit` selected."""
        self.linear.fit(record, task, context)
        record, size = task.select_training_steps(record), task.horizon * record.n_targets * record.geometry.size
        origins = subsample(task.find_training_origins(record), size, _ORIGIN_LIMIT)
        selected = subsample(np.arange(len(origins)), size, _ERROR_FIELD_LIMIT)
        errors = np.concatenate(
            [
                self._compute_linear_errors(record, batch)
                for batch in record.iter_batches(origins[selected], task.horizon)
            ]
        )
        self._fit_eofs(record, errors)
        self.readouts, self.gains = (), np.zeros((task.horizon, len(self.error_eofs)), np.float32)
        corrections = np.zeros((1, len(selected), *self.gains.shape), np.float32)
        if len(self.eofs) and len(self.error_eofs):
            corrections = self._fit_networks(self._build_samples(record, origins), task, selected)
        self._fit_spread(errors, corrections, task.seed)

    def _compute_linear_errors(self, record: Record, origins: np.ndarray) -> np.ndarray:
        return record.read_targets(origins, self.linear.horizon) - self.linear.predict(record, origins)

    def _fit_eofs(self, record: Record, errors: np.ndarray) -> None:
        """Fit the EOFs of a sample of frames, and those of a sample of errors."""
        statistics = Statistics.from_record(record)
        self.mean = np.where(statistics.counts > 0, statistics.location_means, np.nan).ravel().astype(np.float32)
        frames = self._read_frames(record, subsample(record.time_indices, self.mean.size, _FRAME_LIMIT))
        self.factors, shift = impute_with_ppca(frames)
        self.mean += shift
        self.eofs = compute_leading_eofs(frames, self.settings.modes or MAX_MODES)[0]
        fields = np.nan_to_num(errors).reshape(-1, errors[0, 0].size)
        error_eofs = compute_leading_eofs(fields, _PATTERN_LIMIT.compute_count(errors.shape[1]))[0]
        self.error_eofs = error_eofs.reshape(len(error_eofs), *errors.shape[2:])

    def _build_samples(self, record: Record, origins: np.ndarray) -> TrainingSamples:
        """Pair the history of each of `origins` with the linear forecast's errors, projected on their EOFs."""
        errors = [
            np.tensordot(np.nan_to_num(self._compute_linear_errors(record, batch)), self.error_eofs, ((2, 3), (1, 2)))
            for batch in record.iter_batches(origins, self.linear.horizon)
        ]
        return TrainingSamples(
            origins, self._read_windows(record, origins), np.moveaxis(np.concatenate(errors), 0, -1).copy()
        )

    def _fit_networks(self, samples: TrainingSamples, task: ForecastTask, selected: np.ndarray) -> np.ndarray:
        """Fit the readouts. Return their out-of-fold corrections at `selected`: (network, origin, lead, pattern)."""
        self.selected_settings = select_settings(self.selected_settings, samples, task.seed)
        hyperparameters, penalties = split_settings(self.selected_settings)
        readouts, total, corrections = [], np.zeros(samples.errors.shape, np.float32), []
        for rng in np.random.default_rng(task.seed).spawn(self.settings.reservoirs):
            regression = samples.build_regression(hyperparameters, rng, block_length=task.horizon)
            readouts.append(regression.fit_readout(penalties))
            out_of_fold = regression.predict_out_of_fold(penalties).reshape(total.shape)
            total += out_of_fold
            corrections.append(np.moveaxis(out_of_fold[..., selected], -1, 0))
        self.gains = samples.estimate_gains(total / len(readouts))
        self.readouts = tuple(readouts) if self.gains.any() else ()
        return self.gains * np.stack(corrections)

    def _fit_spread(self, errors: np.ndarray, corrections: np.ndarray, seed: int) -> None:
        """Fit the error distribution. It already includes the between-network variance, so the two partition it."""
        mean = corrections.mean(axis=0)
        self.error_std, self.residuals = standardize_errors(
            errors - self._reconstruct_fields(mean), np.random.default_rng(seed)
        )
        overlaps = np.einsum("pvl,qvl->vpq", self.error_eofs, self.error_eofs)
        products = np.einsum("mohp,mohq->hpq", corrections - mean, corrections - mean, optimize=True)
        network_variance = np.einsum("hpq,vpq->hv", products, overlaps) / (len(corrections) * len(errors))
        observed = ~np.isnan(errors).all(axis=(0, 1))
        total_variance = np.sum(self.error_std**2, axis=-1, where=observed).clip(min=1e-30)
        variance_fraction = (network_variance / total_variance)[..., None]  # (lead, target, 1)
        self.network_weights = np.sqrt(
            _MAX_NETWORK_VARIANCE_FRACTION / variance_fraction.clip(min=_MAX_NETWORK_VARIANCE_FRACTION)
        )
        self.residual_weights = np.sqrt(1 - variance_fraction.clip(0, _MAX_NETWORK_VARIANCE_FRACTION))

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        return self.predict_distribution(record, origins, PredictionRequest()).forecast

    def predict_distribution(self, record: Record, origins: np.ndarray, request: PredictionRequest) -> RawPrediction:
        """Return the forecast with empirical error quantiles.

        A member is one network's forecast plus one error field.
        """
        corrections = self._predict_corrections(record, origins)
        mean = corrections.mean(axis=0)
        forecast = self.linear.predict(record, origins) + self._reconstruct_fields(mean)
        offsets = draws = None
        if request.levels:
            quantiles = compute_pooled_quantiles(self.residuals, request.levels) * self.error_std
            offsets = quantiles[:, None].repeat(len(origins), axis=1)
        if request.members:
            draws = np.empty((request.members, *forecast.shape), np.float32)
            for index, origin in enumerate(origins):
                draws[:, index] = self._draw_members(corrections[:, index] - mean[index], int(origin), request)
        return RawPrediction(forecast, offsets, draws)

    def _draw_members(self, deviations: np.ndarray, origin: int, request: PredictionRequest) -> np.ndarray:
        """Draw members with a generator seeded by `origin`.

        Networks and fields repeat only after all have been used.
        """
        rng = np.random.default_rng([request.seed, origin % 2**63])
        networks, fields = (
            np.resize(rng.permutation(len(population)), request.members) for population in (deviations, self.residuals)
        )
        return (
            self.network_weights * self._reconstruct_fields(deviations[networks])
            + self.residual_weights * self.error_std * self.residuals[fields]
        )

    def _predict_corrections(self, record: Record, origins: np.ndarray) -> np.ndarray:
        """Return each network's corrections, with shape (network, origin, lead, pattern)."""
        corrections = np.zeros((len(self.readouts) or 1, len(origins), *self.gains.shape), np.float32)
        if not self.readouts:
            return corrections
        for start in range(0, len(origins), _ORIGIN_BATCH_SIZE):
            batch = slice(start, start + _ORIGIN_BATCH_SIZE)
            windows = self._read_windows(record, origins[batch])
            for correction, readout in zip(corrections, self.readouts, strict=True):
                correction[batch] = self.gains * readout(windows).T.reshape(-1, *self.gains.shape)
        return corrections

    def _reconstruct_fields(self, corrections: np.ndarray) -> np.ndarray:
        return np.tensordot(corrections, self.error_eofs, 1)

    def _read_windows(self, record: Record, origins: np.ndarray) -> np.ndarray:
        """Return the principal components of each history, (step, mode, origin), reading each step once."""
        window_indices = origins[:, None] + np.arange(-self.context_length, 0)
        time_indices, rows = np.unique(window_indices, return_inverse=True)
        components = np.concatenate(
            [self._compute_components(record, batch) for batch in record.iter_batches(time_indices)]
        )
        return np.moveaxis(fill_gaps(components[rows.reshape(window_indices.shape), None])[:, :, 0], 0, -1).copy()

    def _compute_components(self, record: Record, time_indices: np.ndarray) -> np.ndarray:
        """Return the components, (step, mode). Missing values are imputed within a frame; an empty frame gives NaN."""
        frames = self._read_frames(record, time_indices)
        is_all_missing = (np.isnan(frames) | np.isnan(self.mean)).all(axis=1, keepdims=True)
        components = fill_forward(frames[:, None], self.factors, np.zeros(1))[:, 0] @ self.eofs.T
        return np.where(is_all_missing, np.nan, components)

    def _read_frames(self, record: Record, time_indices: np.ndarray) -> np.ndarray:
        """Return centered frames, (step, series). A never-observed series is zero, so it is not imputed."""
        frames = (record.read(time_indices).reshape(len(time_indices), -1) - self.mean).astype(np.float32, copy=False)
        frames[:, np.isnan(self.mean)] = 0
        return frames

    @property
    def spread(self) -> Spread:
        return Spread(sample_size=len(self.residuals))

    @property
    def context_length(self) -> int:
        return self.linear.context_length

    @property
    def min_history(self) -> int:
        return self.linear.min_history

    @property
    def n_parameters(self) -> int:
        fitted = [self.eofs, self.error_eofs, *(readout.weights for readout in self.readouts)] if self.readouts else []
        return self.linear.n_parameters + sum(array.size for array in fitted)

    @property
    def notes(self) -> tuple[str, ...]:
        message = "The reservoirs gave no significant improvement in cross-validation, so the forecast is linear."
        return () if self.readouts else (message,)

    def describe(self) -> str:
        if not self.readouts:
            return self.linear.describe()
        hyperparameters = split_settings(self.selected_settings)[0]
        variant = "quadratic " if hyperparameters.quadratic else ""
        return (
            f"{len(self.readouts)} {variant}echo state networks of {hyperparameters.reservoir_layers} x "
            f"{hyperparameters.reservoir_size} units on {hyperparameters.modes} EOFs "
            f"(input scale {hyperparameters.input_scale:g}, spectral radius {hyperparameters.spectral_radius:g}, "
            f"leak {hyperparameters.leak:g}), which correct a {self.linear.describe()}"
        )


def standardize_errors(errors: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's error standard deviation, and the standardized, centered and imputed `errors`.

    `errors` is (sample, lead, target, location). Missing values are copied from another field, which preserves the
    correlation between cells that are missing together.
    """
    is_observed = ~np.isnan(errors)
    squares, counts = np.nansum(np.square(errors), axis=0), is_observed.sum(axis=0)
    pooled = squares.sum(axis=-1, keepdims=True) / counts.sum(axis=-1, keepdims=True).clip(min=1)
    error_std = np.sqrt((squares + _PRIOR_ERROR_COUNT * pooled) / (counts + _PRIOR_ERROR_COUNT)).astype(np.float32)
    scaled = errors / np.sqrt(squares / counts.clip(min=1)).clip(min=1e-30).astype(np.float32)
    fields = scaled.copy()
    donor_count = _MAX_DONOR_FIELDS if (counts % len(errors)).any() else 0
    for shift in 1 + rng.permutation(len(errors) - 1)[:donor_count]:
        np.copyto(fields, np.roll(scaled, shift, axis=0), where=np.isnan(fields))
    missing = np.isnan(fields)
    fields[missing] = rng.standard_normal(np.count_nonzero(missing))
    fields -= fields.mean(axis=0)
    return error_std, (fields / fields.std(axis=0).clip(min=1e-6)).astype(np.float16)


def compute_pooled_quantiles(fields: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    """Return the quantiles of `fields` over samples and non-constant locations, with shape (level, lead, target, 1)."""
    quantiles = np.zeros((len(levels), *fields.shape[1:3], 1), np.float32)
    for lead, target in np.ndindex(fields.shape[1:3]):
        values = fields[:, lead, target].astype(np.float32)
        if (varying := values.any(axis=0)).any():
            quantiles[:, lead, target, 0] = np.quantile(values[:, varying], levels)
    return quantiles
