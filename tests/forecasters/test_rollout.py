"""Autoregressive rollouts, compared with a recursion worked by hand and with repeated calls of `predict`."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fields import fit_minimally, make_grid, make_record, make_temperature

from fieldcast.forecasters.naive import Persistence
from fieldcast.forecasters.rollout import roll_out

_HORIZON = 3
_MODEL_OPTIONS = {
    "linear": {"covariates": "wind", "known": "sun"},
    "seasonal-naive": {},
    "multiscale": {},
    "gstarima": {"order": (1, 1, 1)},  # its context is unbounded
}


@dataclass(eq=False)
class FibonacciForecaster(Persistence):
    """Forecasts one step, as the sum of the last two."""

    lookback_periods: int = 2

    def predict(self, record, origins):
        return record.read_history(origins, 2).sum(axis=1, keepdims=True)


@cache
def fit_with_missing_steps(name):
    """Return a fitted forecaster, and a record with missing steps after its training period."""
    data = make_temperature(200, (2, 2))
    data["wind"], data["sun"] = (make_temperature(200, (2, 2), seed).t2m for seed in (1, 2))
    data = data.drop_isel(time=[150, 151, 152, 153, 160, 175])
    model = fit_minimally(data.isel(time=slice(140)), name, target="t2m", **_MODEL_OPTIONS[name])
    return model.forecaster, model.read(data).record


def roll_out_one_origin(forecaster, record, origin, lead_count):
    """Overwrite the record's future with each forecast in turn."""
    time_indices = np.union1d(record.time_indices, origin + np.arange(lead_count + _HORIZON))
    values, first_row = record.read(time_indices), np.searchsorted(time_indices, origin)
    values[first_row:, : len(record.roles.targets + record.roles.covariates)] = np.nan
    for lead in range(0, lead_count, _HORIZON):
        extended = replace(record, time_indices=time_indices, values=values.copy())
        forecast = forecaster.predict(extended, np.array([origin + lead]))[0]
        values[first_row + lead : first_row + lead + _HORIZON, : record.n_targets] = forecast
    return values[first_row : first_row + lead_count, : record.n_targets]


def test_roll_out_feeds_forecasts_back_as_history():
    record = make_record(make_grid(np.array([1, 1, 7, 7, 7.0])[:, None, None] * np.ones((2, 2))))
    forecast = roll_out(FibonacciForecaster(), record, np.array([2, 3]), horizon=1, lead_count=4)
    assert forecast[:, :, 0, 0].tolist() == [[2, 3, 5, 8], [8, 15, 23, 38]]


@pytest.mark.parametrize("name", _MODEL_OPTIONS)
@settings(max_examples=8, deadline=None)
@given(rows=st.sets(st.integers(140, 180), min_size=1, max_size=4), lead_count=st.integers(1, 10))
def test_batched_roll_out_equals_one_origin_at_a_time(name, rows, lead_count):
    forecaster, record = fit_with_missing_steps(name)
    origins = record.time_indices[sorted(rows)] + 1
    expected = [roll_out_one_origin(forecaster, record, origin, lead_count) for origin in origins]
    np.testing.assert_allclose(roll_out(forecaster, record, origins, _HORIZON, lead_count), expected, atol=1e-3)


def test_roll_out_is_independent_of_the_batch_size(monkeypatch):
    forecaster, record = fit_with_missing_steps("linear")
    origins = record.time_indices[140:150]
    expected = roll_out(forecaster, record, origins, _HORIZON, 7)
    monkeypatch.setattr("fieldcast.core.limits.CHUNK_VALUES", 500)
    assert len(list(record.iter_batches(origins, 13))) > 1
    np.testing.assert_allclose(roll_out(forecaster, record, origins, _HORIZON, 7), expected, atol=1e-3)
