"""Errors of autoregressive rollouts beyond the fitted horizon."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import numpy as np

from fieldcast.core.capabilities import count_forward_passes
from fieldcast.core.errors import FieldcastError
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.core.sampling import sample_stratified
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.composite import remove_networks
from fieldcast.forecasters.rollout import roll_out

_MAX_HORIZONS = 8
_MIN_ORIGINS = 12
_MAX_ORIGINS = 48
_MAX_PROCESSED_VALUES = 2**24
"""Limit on the values passed to the forecaster. If the minimum number of origins exceeds it, no rollout is run."""

_MAX_EXTRA_CONTEXT = 256  # steps beyond `min_history`, for a forecaster with unbounded context


@dataclass(frozen=True, eq=False)
class FittedFold:
    """A fitted forecaster, and origins that follow all of its training steps."""

    forecaster: Forecaster
    origins: np.ndarray


def compute_rollout_mae(fitted_folds: Sequence[FittedFold], record: Record, task: ForecastTask) -> np.ndarray:
    """Return the MAE, (lead, target), for as many horizons as the record and the cost limit allow, possibly none."""
    empty = np.empty((0, record.n_targets))
    if not fitted_folds or record.external_forecast is not None:  # an external forecast cannot be rolled out
        return empty
    all_origins = np.sort(np.concatenate([fold.origins for fold in fitted_folds]))
    _, clip_ends = record.get_clip_bounds(all_origins - 1)
    available_steps = clip_ends + 1 - all_origins
    horizon_count = min(_MAX_HORIZONS, int(np.median(available_steps)) // task.horizon)
    if horizon_count < 2:
        return empty

    forecaster = fitted_folds[0].forecaster  # the folds have the same stages, so any of them gives the cost
    context_length = _limit_context_length(forecaster, record)
    values_per_origin = horizon_count * (context_length + task.horizon) * prod(record.frame_shape)
    origin_count = min(_MAX_PROCESSED_VALUES // (values_per_origin * count_forward_passes(forecaster)), _MAX_ORIGINS)
    if origin_count < _MIN_ORIGINS:
        return empty
    if remove_networks(forecaster) is None:  # as many forecasts as calibration used, to stay within the time budget
        origin_count = min(origin_count, max(len(all_origins) // horizon_count, _MIN_ORIGINS))

    lead_count = horizon_count * task.horizon
    selected_origins = sample_stratified(all_origins[available_steps >= lead_count], origin_count)
    sums, counts = np.zeros((2, lead_count, record.n_targets))
    for fold in fitted_folds:
        origins = np.intersect1d(fold.origins, selected_origins)
        if not len(origins):
            continue
        with suppress(FieldcastError), np.errstate(all="ignore"):  # the rollout may diverge
            forecast = roll_out(fold.forecaster, record, origins, task.horizon, lead_count, context_length)
            absolute_errors = np.abs(record.read_targets(origins, lead_count) - forecast)
            sums += absolute_errors.sum(axis=(0, 3), dtype=float, where=np.isfinite(absolute_errors))
            counts += np.isfinite(absolute_errors).sum(axis=(0, 3))
    return sums / counts.clip(min=1) if counts.any(axis=0).all() else empty


def _limit_context_length(forecaster: Forecaster, record: Record) -> int:
    """Return the number of steps before an origin that a rollout reads."""
    context_length = forecaster.context_length
    if context_length is None:
        context_length = forecaster.min_history + _MAX_EXTRA_CONTEXT
    return min(max(context_length, 1), record.span)
