"""A simulated temperature dataset for demonstrations."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import ndimage

_LAPSE_RATE = 0.0065  # K per metre


def simulate_temperature(days: int = 120, shape: tuple[int, int] = (32, 48), seed: int = 0) -> xr.Dataset:
    """Simulate hourly `t2m` and static `elevation`, with terrain, a daily cycle and advected weather.

    Sea cells are NaN.
    """
    rng = np.random.default_rng(seed)
    times = pd.date_range("2024-04-01", periods=24 * days, freq="h")
    lat, lon = 52 - 0.25 * np.arange(shape[0]), 0.25 * np.arange(shape[1])
    elevation = _simulate_terrain(rng, shape)
    inland = np.tanh(ndimage.distance_transform_edt(~np.isnan(elevation)) / 4)
    solar_hour = times.hour.to_numpy()[:, None, None] + lon / 15
    daily = (2 + 4 * inland) * np.cos(2 * np.pi * (solar_hour - 15) / 24)
    weather = _simulate_weather(rng, len(times), shape)
    # Warm air comes with clear skies, which widen the daily cycle.
    t2m = 288 - 0.7 * (lat[:, None] - lat.mean()) - _LAPSE_RATE * elevation + 3 * weather
    t2m = t2m + daily * (1 + 0.4 * np.tanh(weather)) + rng.normal(0, 0.1, t2m.shape)
    attrs = {"units": "K", "standard_name": "air_temperature", "long_name": "simulated 2 m temperature"}
    return xr.Dataset(
        {
            "t2m": (("time", "lat", "lon"), t2m.astype(np.float32), attrs),
            "elevation": (("lat", "lon"), elevation, {"units": "m", "long_name": "simulated elevation"}),
        },
        {
            "time": times,
            "lat": ("lat", lat, {"units": "degrees_north"}),
            "lon": ("lon", lon, {"units": "degrees_east"}),
        },
        {"title": "Simulated data: no real place or weather"},
    )


def _generate_smooth_noise(
    rng: np.random.Generator, shape: tuple[int, ...], width: float | tuple[float, ...]
) -> np.ndarray:
    """Generate standardized white noise smoothed by a Gaussian filter of standard deviation `width`."""
    noise = ndimage.gaussian_filter(rng.normal(size=shape), width, mode="wrap")
    return (noise - noise.mean()) / noise.std()


def _simulate_terrain(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Simulate elevation that rises eastward from a sea of NaN cells."""
    height = 0.5 * _generate_smooth_noise(rng, shape, 4) + 0.25 * _generate_smooth_noise(rng, shape, 1.5)
    height += np.linspace(-1.5, 1, shape[1]).clip(max=0.3)
    height -= np.quantile(height, 0.2)
    return np.where(height > 0, 350 * height, np.nan)


def _simulate_weather(rng: np.random.Generator, steps: int, shape: tuple[int, int]) -> np.ndarray:
    """Simulate a slowly evolving anomaly field that is advected eastward, with a varying meridional wind."""
    domain = (2 * shape[0], 2 * shape[1])  # doubled, so that periodic wraparound is not immediate
    ky, kx = np.fft.fftfreq(domain[0])[:, None], np.fft.rfftfreq(domain[1])
    spectrum = np.exp(-2 * (4 * np.pi) ** 2 * (kx**2 + ky**2))
    eastward = 0.8 + 0.2 * _generate_smooth_noise(rng, (steps,), 24)
    southward = 0.4 * _generate_smooth_noise(rng, (steps,), 24)
    autocorrelation = np.exp(-1 / 72)
    state = np.fft.rfft2(rng.normal(size=domain))
    fields = np.empty((steps, *shape))
    for step in range(steps):
        advected = state * np.exp(-2j * np.pi * (kx * eastward[step] + ky * southward[step]))
        state = autocorrelation * advected + np.sqrt(1 - autocorrelation**2) * np.fft.rfft2(rng.normal(size=domain))
        fields[step] = np.fft.irfft2(state * spectrum, domain)[: shape[0], : shape[1]]
    return fields / fields.std()
