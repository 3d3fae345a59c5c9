"""Autoregressive forecasts of any length, from many origins at once."""

from dataclasses import replace
from math import ceil

import numpy as np

from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.core.time_axis import CLIP_STRIDE, remove_clip_offset
from fieldcast.evaluation.backtest import load_required_steps


def roll_out(
    forecaster: Forecaster,
    record: Record,
    origins: np.ndarray,
    horizon: int,
    lead_count: int,
    max_context: int | None = None,
) -> np.ndarray:
    """Forecast `lead_count` steps from each of the sorted `origins`: (origin, lead, target, location).

    `horizon` is the fitted horizon of `forecaster`. Beyond it, the forecaster reads its own forecasts as history, and
    covariates count as missing. No target or covariate from an origin on affects that origin's forecast.

    A rollout reads at most `max_context` steps before its origin, which limits the cost of an unbounded context.
    """
    context_length = _get_context_length(forecaster, record, origins)
    if lead_count <= horizon:
        batches = record.iter_batches(origins, context_length + horizon)
        forecasts = [_predict_batch(forecaster, record, batch, horizon) for batch in batches]
    else:
        context_length = min(context_length, max_context or context_length)
        step_count = ceil(lead_count / horizon) * horizon
        batches = record.iter_batches(origins, context_length + step_count)
        if record.external_forecast is not None:  # each origin may use different runs
            batches = iter(origins[:, None])
        forecasts = [
            _roll_out_batch(forecaster, record, batch, horizon, context_length, step_count) for batch in batches
        ]
    return np.concatenate(forecasts)[:, :lead_count]


def _get_context_length(forecaster: Forecaster, record: Record, origins: np.ndarray) -> int:
    """Return the largest number of steps that `forecaster` can read before any of `origins`. It is at least 1."""
    clip_starts, _ = record.get_clip_bounds(origins - 1)
    available_steps = int((origins - clip_starts).max())
    if forecaster.context_length is None:
        return available_steps
    return max(min(forecaster.context_length, available_steps), 1)


def _predict_batch(forecaster: Forecaster, record: Record, origins: np.ndarray, horizon: int) -> np.ndarray:
    """Forecast the fitted horizon. The context of a record without clips is read once for all stages."""
    if record.n_clips == 1:
        record = load_required_steps(record, origins, horizon, forecaster)
    return forecaster.predict(record, origins)


def _roll_out_batch(
    forecaster: Forecaster, record: Record, origins: np.ndarray, horizon: int, context_length: int, step_count: int
) -> np.ndarray:
    """Roll out `step_count` steps, a multiple of `horizon`, from the `context_length` steps before each origin.

    Each origin's steps are copied to a separate clip, so one `predict` call advances all origins by one horizon.
    """
    steps = np.arange(-context_length, step_count)
    values = record.read(origins[:, None] + steps)  # (origin, step, variable, location)
    values[:, context_length:, : record.n_targets + len(record.roles.covariates)] = np.nan
    clip_starts, _ = record.get_clip_bounds(origins - 1)
    is_in_clip = origins[:, None] + steps >= clip_starts[:, None]
    clip_origins = remove_clip_offset(origins) + CLIP_STRIDE * np.arange(len(origins))
    time_indices = clip_origins[:, None] + steps
    if record.external_forecast is not None:
        record = replace(record, external_forecast=record.external_forecast.select_before(int(origins[0])))
    lookback = len(steps) if forecaster.context_length is None else max(forecaster.context_length, 1)

    forecasts = []
    for start in range(context_length, len(steps), horizon):
        window = np.s_[:, max(start - lookback, 0) : start + horizon]
        mask = is_in_clip[window]
        clips = replace(record, time_indices=time_indices[window][mask], values=values[window][mask], chunk_starts=None)
        forecast = forecaster.predict(clips, time_indices[:, start])
        values[:, start : start + horizon, : record.n_targets] = forecast
        forecasts.append(forecast)
    return np.concatenate(forecasts, axis=1)
