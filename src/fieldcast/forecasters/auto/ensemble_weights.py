"""Estimation of the ensemble weights of `auto` from out-of-fold errors."""

from dataclasses import dataclass

import numpy as np

from fieldcast.forecasters.auto.candidates import CANDIDATES, HEDGE_NAME
from fieldcast.forecasters.auto.folds import TransformedFold
from fieldcast.forecasters.auto.selector import CandidateResult

_RESAMPLE_COUNT = 20
_BLOCKS_PER_FOLD = 4
_SHRINKAGE_STRENGTH = 5  # penalty for a unit change of weight, in standard deviations of that forecast's log MSE ratio
_FOLD_WEIGHT_DECAY = 0.6  # weight of a fold relative to the next newer one
_NETWORK_PRIOR_WEIGHT = 0.3  # total prior weight of the networks in the second stage
_MIN_WEIGHT = 0.04  # a candidate with a smaller weight at every lead does not justify its run time


@dataclass(frozen=True, eq=False)
class EnsembleFit:
    """The weights of an ensemble, and its forecasts on the folds that they were estimated from."""

    weights: dict[str, np.ndarray]  # by candidate name: (lead, target)
    forecasts: list[np.ndarray]  # on each fold, newest first


def fit_ensemble_weights(
    results: list[CandidateResult], folds: list[TransformedFold], hedge_weight: float
) -> EnsembleFit:
    """Weight the non-neural candidates on all `folds`, then the networks against that ensemble, then the hedge.

    `folds` are ordered newest first.
    """
    candidates = [result for result in results if result.name != HEDGE_NAME]
    networks = [result for result in candidates if CANDIDATES[result.name].is_network]
    ensemble = _weight_non_neural([result for result in candidates if result not in networks], folds)
    if networks:
        ensemble = _add_networks(ensemble, networks, newest_fold=folds[0])
    hedge = next((result for result in results if result.name == HEDGE_NAME), None)
    return ensemble if hedge is None else _add_hedge(ensemble, hedge, hedge_weight)


def _weight_non_neural(results: list[CandidateResult], folds: list[TransformedFold]) -> EnsembleFit:
    fold_forecasts = [[result.forecasts[index] for result in results] for index in range(len(folds))]
    sums = [
        compute_error_products(np.array(forecasts) - fold.truth)
        for forecasts, fold in zip(fold_forecasts, folds, strict=True)
    ]
    block_weights = np.concatenate(
        [np.full(len(block_sums), _FOLD_WEIGHT_DECAY**age) for age, block_sums in enumerate(sums)]
    )
    prior = np.array([CANDIDATES[result.name].prior_weight for result in results])
    weights = _prune_weights(solve_ensemble_weights(np.concatenate(sums), prior / prior.sum(), block_weights))
    return EnsembleFit(
        {result.name: result_weights for result, result_weights in zip(results, weights, strict=True)},
        [_compute_weighted_mean(forecasts, weights) for forecasts in fold_forecasts],
    )


def _add_networks(ensemble: EnsembleFit, networks: list[CandidateResult], newest_fold: TransformedFold) -> EnsembleFit:
    """Weight `networks` against `ensemble` on the newest fold, the only one for which they have forecasts."""
    newest_forecast, *older_forecasts = ensemble.forecasts
    forecasts = [newest_forecast, *(forecast for network in networks for forecast in network.forecasts)]
    prior = np.r_[1 - _NETWORK_PRIOR_WEIGHT, np.full(len(networks), _NETWORK_PRIOR_WEIGHT / len(networks))]
    sums = compute_error_products(np.array(forecasts) - newest_fold.truth)
    stage_weights = _prune_weights(solve_ensemble_weights(sums, prior))
    ensemble_weight, *network_weights = stage_weights
    weights = {name: weight * ensemble_weight for name, weight in ensemble.weights.items()}
    weights |= {network.name: weight for network, weight in zip(networks, network_weights, strict=True)}
    return EnsembleFit(weights, [_compute_weighted_mean(forecasts, stage_weights), *older_forecasts])


def _add_hedge(ensemble: EnsembleFit, hedge: CandidateResult, hedge_weight: float) -> EnsembleFit:
    """Give `hedge` a fixed weight at every lead."""
    weights = {name: (1 - hedge_weight) * weight for name, weight in ensemble.weights.items()}
    weights[hedge.name] = np.full_like(next(iter(weights.values())), hedge_weight)
    forecasts = [
        (1 - hedge_weight) * forecast + hedge_weight * hedge_forecast
        for forecast, hedge_forecast in zip(ensemble.forecasts, hedge.forecasts, strict=True)
    ]
    return EnsembleFit(weights, forecasts)


def _prune_weights(weights: np.ndarray) -> np.ndarray:
    """Zero the candidates whose weight is always below `_MIN_WEIGHT`, and renormalize."""
    weights = weights * (weights.max(axis=(1, 2), keepdims=True) >= _MIN_WEIGHT)
    return (weights / weights.sum(axis=0)).astype(np.float32)


def _compute_weighted_mean(forecasts: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    terms = (forecast * weight[:, :, None] for forecast, weight in zip(forecasts, weights, strict=True) if weight.any())
    return sum(terms, np.zeros_like(forecasts[0]))


def compute_error_products(errors: np.ndarray) -> np.ndarray:
    """Return the sums of one fold's error cross products, with shape (block, lead, target, forecast, forecast).

    `errors` has shape (forecast, origin, lead, target, location). The sums are normalized so that folds have equal
    weight regardless of their error variance.
    """
    errors = np.where(np.isnan(errors).any(axis=0), 0, errors)
    blocks = np.array_split(errors.transpose(2, 3, 0, 1, 4), min(_BLOCKS_PER_FOLD, errors.shape[1]), axis=3)
    flat = (block.reshape(*block.shape[:3], -1).astype(float) for block in blocks)
    sums = np.array([block @ block.swapaxes(-1, -2) for block in flat])
    best = np.einsum("shtff->htf", sums).min(axis=-1)
    return sums / np.where(best > 0, best, 1)[:, :, None, None]


def solve_ensemble_weights(sums: np.ndarray, prior: np.ndarray, block_weights: np.ndarray | float = 1) -> np.ndarray:
    """Return non-negative weights that sum to one, with shape (forecast, lead, target).

    `sums` comes from `compute_error_products`. Plain least squares would overfit so few blocks, so nearby leads are
    pooled, the solution is averaged over resamples of the blocks, and a penalty shrinks it toward `prior`. The penalty
    is high for a forecast whose relative error varies between blocks, and low for one that is consistently better or
    worse.
    """
    from scipy.optimize import nnls

    count, leads = sums.shape[-1], np.log(np.arange(1, sums.shape[1] + 1))
    pooled = np.einsum("gh,shtab->sgtab", np.exp(-2 * np.square(leads[:, None] - leads)), sums)
    resamples = np.random.default_rng(0).dirichlet(np.ones(len(sums)), _RESAMPLE_COUNT) * block_weights
    weights = np.zeros((count, *sums.shape[1:3]))
    prior_deviation = np.eye(count) - prior[:, None]  # maps weights that sum to one to their difference from the prior
    for lead, target in np.ndindex(*weights.shape[1:]):
        blocks = pooled[:, lead, target]
        log_mse_ratios = np.log((np.einsum("sff->sf", blocks) + 1e-12) / (blocks @ prior @ prior + 1e-12)[:, None])
        ratio_std = np.hypot(log_mse_ratios.std(axis=0), 0.1 / len(blocks) ** 2)
        penalties = 0.002 + _SHRINKAGE_STRENGTH * ratio_std / (1 + (log_mse_ratios.mean(axis=0) / ratio_std) ** 2)
        matrices = np.tensordot(resamples, blocks, 1)
        matrices /= np.einsum("rff->rf", matrices).min(axis=1).clip(min=1e-12)[:, None, None]
        values, vectors = np.linalg.eigh(matrices + prior_deviation.T * penalties @ prior_deviation)
        for root in np.sqrt(values.clip(min=0))[:, :, None] * vectors.swapaxes(1, 2):
            solution = nnls(np.vstack([root, np.ones(count)]), np.eye(count + 1)[-1])[0]
            weights[:, lead, target] += solution / solution.sum() if solution.any() else prior
    return weights / _RESAMPLE_COUNT
