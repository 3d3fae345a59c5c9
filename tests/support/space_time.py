"""Space-time ARMA processes, simulated from the textbook equation with dense matrices."""

import numpy as np
import pandas as pd
import xarray as xr

import fieldcast as fc


def make_station_dataset(values, name="z", freq="D", seed=0):
    location_count = values.shape[1]
    lat, lon = np.random.default_rng(seed).uniform((50, 0), (54, 6), (location_count, 2)).T
    coords = {
        "time": pd.date_range("2000-01-01", periods=len(values), freq=freq),
        "station": [f"s{index}" for index in range(location_count)],
        "lat": ("station", lat),
        "lon": ("station", lon),
    }
    return xr.Dataset({name: (("time", "station"), values)}, coords)


def make_ring_weights(location_count):
    """Return ring weights that are asymmetric, so that tests detect a transposed matrix."""
    return 0.7 * np.roll(np.eye(location_count), 1, axis=1) + 0.3 * np.roll(np.eye(location_count), -2, axis=1)


def simulate_noise(step_count, location_count, seed=0, correlation=0.0):
    """Return unit Gaussian noise, (step, location), with `correlation` between any two locations."""
    rng = np.random.default_rng(seed)
    local_noise = rng.normal(size=(step_count, location_count))
    shared_noise = rng.normal(size=(step_count, 1))
    return np.sqrt(1 - correlation) * local_noise + np.sqrt(correlation) * shared_noise


def build_lag_matrix(temporal_coefficient, spatial_coefficient, weights):
    """Return the matrix of one lag. Each coefficient is a scalar or has one value per location."""
    temporal_term = np.reshape(temporal_coefficient, (-1, 1)) * np.eye(len(weights))
    return temporal_term + np.reshape(spatial_coefficient, (-1, 1)) * weights


def simulate_arma(errors, ar=None, ma=None, burn_in=100):
    """Return z(t) = sum(ar[k] z(t - k)) - sum(ma[k] e(t - k)) + e(t). `ar` and `ma` map lags to matrices."""
    values = errors.copy()
    for lag, matrix in (ma or {}).items():
        values[lag:] -= errors[:-lag] @ matrix.T
    for step in range(len(values)):
        values[step] += sum(matrix @ values[step - lag] for lag, matrix in (ar or {}).items() if lag <= step)
    return values[burn_in:]


def simulate_starma(step_count, location_count, phi=(0.5, 0.3), theta=None, seed=0, correlation=0.0):
    weights = make_ring_weights(location_count)
    ma = {1: build_lag_matrix(*theta, weights)} if theta is not None else None
    errors = simulate_noise(step_count + 100, location_count, seed, correlation)
    return simulate_arma(errors, {1: build_lag_matrix(*phi, weights)}, ma)


def fit_textbook_model(values, model, order, **options):
    """Fit `model` without climatology or calibration, with ring weights if there are more than three stations."""
    data = values if isinstance(values, xr.Dataset) else make_station_dataset(values)
    location_count = data.sizes.get("station", 0)
    defaults = {"climatology": False, "horizon": 4, "calibration": False}
    if location_count > 3:
        defaults["weights"] = make_ring_weights(location_count)
    return fc.fit(data, model, order=order, **defaults | options)


def get_estimates(model, column="estimate"):
    """Return `column` of the coefficient table as (location, term)."""
    table = model.summary()
    return table[column].to_numpy().reshape(table["location"].nunique(), -1)
