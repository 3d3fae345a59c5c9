"""Deep ensembles (Lakshminarayanan et al., 2017)."""

from dataclasses import dataclass, replace
from functools import partial
from math import ceil, isfinite
from time import monotonic
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

from fieldcast.core.capabilities import BaselinePredictions, Composite, NeuralModel, Probabilistic, Spread
from fieldcast.core.context import FitContext, ProgressCallback
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.neural.forecaster import NeuralForecaster
from fieldcast.nn.objectives import QUANTILE_LEVELS

_BISECTION_STEPS = 9
"""Bisections of the range of the components' quantiles. The remaining error is a thousandth of that range."""

_MIXTURE_CHUNK_SIZE = 2**12
"""Number of values solved together, small enough to stay in the CPU cache."""

_QUARTILES = (0.25, 0.75)
"""Two quantiles determine a normal distribution, and are faster to mix than all `QUANTILE_LEVELS`."""


def compute_mixture_quantiles(
    knots: np.ndarray, known_levels: tuple[float, ...], levels: tuple[float, ...]
) -> np.ndarray:
    """Return the quantiles, (level, ...), of an equal mixture whose components have quantiles `knots`.

    `knots` has shape (component, known level, ...). Other quantiles of a component are linear in the normal score.
    """
    flat = knots.reshape(*knots.shape[:2], -1)
    scores = ndtri(known_levels).astype(knots.dtype)
    chunks = np.split(flat, range(_MIXTURE_CHUNK_SIZE, flat.shape[2], _MIXTURE_CHUNK_SIZE), axis=2)
    quantiles = np.concatenate([_solve_quantiles(chunk, scores, levels) for chunk in chunks], axis=1)
    return np.maximum.accumulate(quantiles).reshape(len(levels), *knots.shape[2:])


def _solve_quantiles(knots: np.ndarray, scores: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    steps = np.diff(scores)[:, None]
    starts, slopes = knots[:, :-1], (np.diff(knots, axis=1) / steps).clip(min=1e-12)
    min_increment, max_increment = np.zeros_like(steps), steps.copy()  # bounds on the normal score that a segment adds
    min_increment[0], max_increment[-1] = -np.inf, np.inf

    def bisect_quantile(level: float) -> np.ndarray:
        increments = (float(ndtri(level)) - scores[:-1, None]).clip(min_increment, max_increment)
        component_quantiles = knots[:, 0] + (slopes * increments).sum(axis=1)
        low, high = component_quantiles.min(axis=0), component_quantiles.max(axis=0)
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            component_scores = scores[0] + ((middle - starts) / slopes).clip(min_increment, max_increment).sum(axis=1)
            is_below = ndtr(component_scores).mean(axis=0) < level
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        return (low + high) / 2

    return np.stack([bisect_quantile(level) for level in levels])


@dataclass(eq=False)
class DeepEnsemble(NeuralModel, Composite, Probabilistic):
    """One architecture trained from several seeds. The forecast is their mean, and the distribution their mixture.

    An ensemble of point forecasts has no quantiles. Its epistemic spread is a small part of the error, so it yields
    members, but intervals based on it would be far too narrow.
    """

    stage_label = "ensemble"

    networks: tuple[NeuralForecaster, ...]

    @classmethod
    def from_network(cls, network: NeuralForecaster, size: int) -> "DeepEnsemble":
        config = network.training_config
        return cls(tuple(replace(network, training_config=config.select_member(index)) for index in range(size)))

    def fit(
        self, record: Record, task: ForecastTask, context: FitContext, baseline: BaselinePredictions | None = None
    ) -> None:
        """Train each network for an equal fraction of the time.

        Time that one leaves unused is needed to evaluate it.
        """
        size = len(self.networks)
        seconds_per_network = context.remaining_seconds / size
        if isfinite(seconds_per_network):
            seconds_per_network = context.record_decision("seconds for each", float(seconds_per_network))
        for index, network in enumerate(self.networks):
            deadline = min(context.deadline, monotonic() + seconds_per_network)
            progress = partial(_report_progress, context.progress, index, size)
            member_task = replace(task, seed=_derive_seed(task.seed, index))
            member_context = replace(context, deadline=deadline, progress=progress)
            network.fit(record, member_task, member_context.with_checkpoint_suffix(str(index + 1)), baseline)

    def predict_distribution(
        self,
        record: Record,
        origins: np.ndarray,
        request: PredictionRequest,
        baseline: BaselinePredictions | None = None,
    ) -> RawPrediction:
        if request.is_imputation and request.members:
            return self.networks[request.member_index % len(self.networks)].predict_distribution(
                record, origins, request, baseline
            )
        known_levels = _QUARTILES if self.networks[0].training_config.objective == "gaussian" else QUANTILE_LEVELS
        member_request = replace(
            request, levels=known_levels if request.levels else (), members=ceil(request.members / len(self.networks))
        )
        predictions = [
            network.predict_distribution(
                record, origins, replace(member_request, seed=_derive_seed(request.seed, index)), baseline
            )
            for index, network in enumerate(self.networks)
        ]
        means = np.stack([prediction.forecast for prediction in predictions])
        forecast = means.mean(axis=0)
        deviations = (means - forecast)[:, None]
        offsets = draws = None
        if knots := [prediction.offsets for prediction in predictions if prediction.offsets is not None]:
            offsets = compute_mixture_quantiles(deviations + knots, known_levels, request.levels)
        if request.members:
            member_draws = [prediction.draws for prediction in predictions if prediction.draws is not None]
            interleaved = (deviations + member_draws if member_draws else deviations).swapaxes(0, 1)
            draws = interleaved.reshape(-1, *forecast.shape)[: request.members]
        return RawPrediction(forecast, offsets, draws)

    @property
    def children(self) -> tuple[Forecaster, ...]:
        return self.networks

    def with_children(self, *children: NeuralForecaster) -> Self:
        return replace(self, networks=children)

    @property
    def spread(self) -> Spread:
        network_spread = self.networks[0].spread or Spread(is_epistemic_only=True)
        if network_spread.sample_size is None:
            return network_spread
        return replace(network_spread, sample_size=network_spread.sample_size * len(self.networks))

    @property
    def forward_pass_count(self) -> int:
        return sum(network.forward_pass_count for network in self.networks)

    @property
    def context_length(self) -> int:
        return self.networks[0].context_length

    @property
    def resolved_options(self) -> dict[str, object]:
        reports = [network.training_result for network in self.networks]
        steps = tuple(report.step_count for report in reports)
        schedules = tuple(report.schedule_steps for report in reports if report.schedule_steps)
        member_options = {"max_steps": max(steps), "member_steps": steps, "member_schedule_steps": schedules}
        return self.networks[0].resolved_options | member_options

    def describe(self) -> str:
        return f"the mean of {len(self.networks)} networks from different seeds"


def _derive_seed(seed: int, index: int) -> int:
    """Hash `seed` and `index`. With their sum, ensembles with nearby seeds would share networks."""
    return int(np.random.default_rng([seed, index]).integers(2**63))


def _report_progress(progress: ProgressCallback, index: int, size: int, fraction_done: float, status: str) -> None:
    progress((index + min(fraction_done, 1)) / size, f"network {index + 1} of {size}, {status}")
