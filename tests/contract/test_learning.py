"""Every network must learn a moving field by itself. A baseline or a climatology could hide a broken network."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from support.fields import make_grid

import fieldcast as fc
from fieldcast.forecasters.registry import MODELS

GRID = (4, 16)
TRAINING_STEPS, TEST_STEPS = 200, 24
OPTIONS = {
    "history": 2,
    "horizon": 2,
    "baseline": None,
    "climatology": False,
    "calibration": False,
    "validation": 0,
    "max_steps": 60,
    "batch_size": 8,
    "learning_rate": 0.02,
    "schedule": "cosine",
    "averaging": 0,
    "precision": "float32",
}
SMALL_SETTINGS = {"width": 16, "encoder_width": 16, "outer_width": 16, "draws": 4, "sampling_steps": 3}

MAX_RELATIVE_RMSE = 0.75
"""Relative to the better of persistence and the mean. An untrained network forecasts the mean, so it scores 1."""


def make_drifting_noise():
    """Return noise that moves one column per step. A forecast from each cell's own history scores about 0.95."""
    step_count, (row_count, column_count) = TRAINING_STEPS + TEST_STEPS, GRID
    noise = np.random.default_rng(0).normal(size=(row_count, column_count + step_count))
    strip = gaussian_filter(noise, (2, 0.6))
    return np.stack([strip[:, step : step + column_count] for step in range(step_count)])


def make_traveling_wave():
    """Return a wave that each cell's last two values determine, for networks that may see only those."""
    step, row, column = np.ogrid[: TRAINING_STEPS + TEST_STEPS, : GRID[0], : GRID[1]]
    wave = np.sin(1.3 * step - 0.6 * column + 0.3 * row)
    return wave + np.random.default_rng(0).normal(0, 0.05, wave.shape)


def fit_network(data, name):
    spec = MODELS[name]
    architecture = spec.load()
    settings = {key: value for key, value in SMALL_SETTINGS.items() if key in architecture.settings.model_fields}
    if not spec.requires_starima_baseline:
        return fc.fit(data, name, **OPTIONS, **settings)
    # A hybrid cannot be fitted without its baseline, so its network is fitted as a custom one.
    return fc.fit(data, lambda shapes: architecture.network(shapes, architecture.settings(**settings)), **OPTIONS)


def compute_rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


@pytest.mark.parametrize("model", [name for name, spec in MODELS.items() if spec.is_network])
def test_network_beats_persistence_and_mean_without_baseline(model):
    spec = MODELS[model]
    values = make_traveling_wave() if spec.stations and not spec.is_generative else make_drifting_noise()
    data = make_grid(values)
    fitted = fit_network(data.head(time=TRAINING_STEPS), model)

    origins = np.arange(TRAINING_STEPS, len(values) - 1, 4)
    forecasts = np.stack([fitted.predict(data.isel(time=slice(origin)))["t2m"] for origin in origins])
    truth = values[origins[:, None] + np.arange(OPTIONS["horizon"])]
    persistence_rmse = compute_rms(truth - values[origins - 1, None])
    mean_rmse = compute_rms(truth - values[:TRAINING_STEPS].mean())
    assert compute_rms(truth - forecasts) < MAX_RELATIVE_RMSE * min(persistence_rmse, mean_rmse)
