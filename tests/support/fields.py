"""Small synthetic datasets with known properties, and fast fits."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.signal import lfilter

import fieldcast as fc
from fieldcast.data.schema import Schema
from fieldcast.forecasters.registry import MODELS
from fieldcast.training.config import DataConfig
from fieldcast.training.data import resolve_roles

_FAST_SAMPLING = {"draws": 2, "sampling_steps": 2}
FAST_OPTIONS = {
    "diffusion": _FAST_SAMPLING,
    "flow-matching": _FAST_SAMPLING,
    "random-forest": {"trees": 5},
    "gradient-boosting": {"trees": 5},
}
"""Options that reduce the number of draws or trees."""


def make_grid(values, times=None, name="t2m", freq="h", **attrs):
    steps, ny, nx = values.shape
    coords = {
        "time": pd.date_range("2020-01-01", periods=steps, freq=freq) if times is None else times,
        "lat": ("lat", 55 - 0.1 * np.arange(ny), {"units": "degrees_north"}),
        "lon": ("lon", -0.25 + 0.1 * np.arange(nx), {"units": "degrees_east"}),
    }
    return xr.Dataset({name: (("time", "lat", "lon"), values.astype("float32"), attrs)}, coords)


def generate_red_noise(steps, shape=(4, 5), autocorrelation=0.8, seed=0):
    return lfilter([1], [1, -autocorrelation], np.random.default_rng(seed).normal(size=(steps, *shape)), axis=0)


def make_temperature(steps=150, shape=(4, 5), seed=0):
    daily = 5 * np.sin(2 * np.pi * np.arange(steps) / 24)[:, None, None]
    level = np.random.default_rng(99).normal(280, 3, shape)
    return make_grid(
        level + daily + generate_red_noise(steps, shape, seed=seed), units="K", long_name="2 metre temperature"
    )


def get_quick_options(model):
    """Return options for a fast fit. Networks skip validation, so that shrinkage cannot hide a defect."""
    if model == "auto":
        return {"candidates": ("multiscale", "var", "persistence")}
    return {"max_steps": 4, "validation": 0} if MODELS[model].is_network else {}


def fit_quickly(data, model, **options):
    defaults = {"history": 4, "horizon": 3, "calibration": bool(options.get("validation"))}
    return fc.fit(data, model, **(defaults | get_quick_options(model) | options))


def fit_minimally(data, model, **options):
    """Fit with minimal work. A network takes two steps at a high learning rate.

    The first step updates only the zero-initialized head, and the second updates every layer.
    """
    training = {"max_steps": 2, "batch_size": 2, "learning_rate": 0.01} if MODELS[model].is_network else {}
    sampling = {"samples": 300} if model in ("svr", "random-forest", "gradient-boosting") else {}
    return fit_quickly(data, model, **training | sampling | FAST_OPTIONS.get(model, {}) | options)


def make_record(data, **roles):
    dataset = fc.read(data)
    return Schema.from_dataset(dataset, resolve_roles(DataConfig(**roles), dataset)).to_record(dataset)


def compute_rmse(model, data):
    return fc.evaluate(model, data, by_lead=False)["rmse"].iloc[0]
