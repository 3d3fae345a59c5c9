"""Compare a model's ensemble CRPS with the optimum, on a process whose forecast distribution is known.

At each step the field moves one cell east on a periodic grid, decays, and receives spatially correlated Gaussian noise.
Uncalibrated members are scored by the fair CRPS, relative to the exact distribution's CRPS on the same outcomes.
"""

import argparse
from dataclasses import replace
from time import process_time

import numpy as np
import pandas as pd
import xarray as xr
from scipy.ndimage import gaussian_filter
from scipy.stats import norm

import fieldcast as fc
from fieldcast.core.capabilities import with_sampling_options
from fieldcast.core.prediction import PredictionRequest
from fieldcast.forecasters.registry import get_model_spec

AR_COEFFICIENT, SIDE, HISTORY, HORIZON, TRAINING_STEPS = 0.9, 8, 2, 2, 3000
LEADS = np.arange(1, HORIZON + 1)


def simulate_process(steps: int, seed: int = 0) -> xr.Dataset:
    """Simulate `steps` steps of the process, with unit variance."""
    random, blur = np.random.default_rng(seed), {"sigma": 1.0, "mode": "wrap", "axes": (-2, -1)}
    impulse = np.zeros((SIDE, SIDE))
    impulse[0, 0] = 1
    values = gaussian_filter(random.normal(size=(steps, SIDE, SIDE)), **blur)
    values /= np.linalg.norm(gaussian_filter(impulse, **blur))
    for step in range(1, steps):
        values[step] = (
            AR_COEFFICIENT * np.roll(values[step - 1], 1, axis=-1) + np.sqrt(1 - AR_COEFFICIENT**2) * values[step]
        )
    coords = {
        "time": pd.date_range("2020-01-01", periods=steps, freq="h"),
        "lat": ("lat", np.linspace(-7, 7, SIDE), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(SIDE) * 360 / SIDE, {"units": "degrees_east"}),
    }
    return xr.Dataset({"field": (("time", "lat", "lon"), values.astype("float32"))}, coords)


def compute_exact_crps(last: np.ndarray, truth: np.ndarray) -> float:
    """Return the exact distribution's CRPS of `truth`, (origin, lead, y, x), given `last`, (origin, y, x)."""
    mean = np.stack([AR_COEFFICIENT**lead * np.roll(last, lead, axis=-1) for lead in LEADS], axis=1)
    deviation = np.sqrt(1 - AR_COEFFICIENT ** (2 * LEADS))[:, None, None]
    z = (truth - mean) / deviation
    return float(np.mean(deviation * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - 1 / np.sqrt(np.pi))))


def compute_fair_crps(members: np.ndarray, truth: np.ndarray) -> float:
    """Return Ferro's (2014) CRPS estimate, whose expectation is independent of the ensemble size."""
    count = len(members)
    mean_pair_distance = np.abs(members[:, None] - members).sum(axis=(0, 1)) / (count * (count - 1))
    return float(np.mean(np.abs(members - truth).mean(axis=0) - mean_pair_distance / 2))


def score_model(model: fc.Model, data: xr.Dataset, forecasts: int, members: int) -> dict[str, float]:
    """Return the CRPS and spread as ratios to their exact values, and the CPU seconds of the forecasts."""
    values, origins = data["field"].values, TRAINING_STEPS + HISTORY + 5 * np.arange(forecasts)
    truth, record = values[origins[:, None] + LEADS - 1], model.schema.to_record(data).load()
    start_time = process_time()
    prediction = model.forecaster.predict_distribution(record, origins, PredictionRequest(members=members))
    seconds = process_time() - start_time
    samples = (prediction.forecast + prediction.draws).reshape(-1, *truth.shape)
    spread = np.sqrt(samples.var(axis=0, ddof=1).mean() / np.mean(1 - AR_COEFFICIENT ** (2 * LEADS)))
    crps = compute_fair_crps(samples, truth) / compute_exact_crps(values[origins - 1], truth)
    return {"crps": crps, "spread": float(spread), "seconds": seconds}


def with_sampler(model: fc.Model, **options: object) -> fc.Model:
    """Return a copy of `model` that uses the sampling `options`."""
    return replace(model, forecaster=with_sampling_options(model.forecaster, options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["diffusion", "flow-matching", "esn"])
    parser.add_argument("--max-steps", type=int, default=600, help="training steps of a network")
    parser.add_argument("--compared", type=int, default=48, help="forecasts on which DDIM and DDPM are compared")
    args = parser.parse_args()
    data, diffusion_model = simulate_process(TRAINING_STEPS + 600), None
    print("| model | baseline | CRPS / exact | spread / exact | CPU seconds to fit |\n|---|---|---|---|---|")
    for name in args.models:
        is_network = get_model_spec(name).is_network
        for options in (
            [{"baseline": baseline, "max_steps": args.max_steps} for baseline in ("linear", None)]
            if is_network
            else [{}]
        ):
            start_time, past = process_time(), data.isel(time=slice(TRAINING_STEPS))
            model = fc.fit(past, name, history=HISTORY, horizon=HORIZON, calibration=False, **options)
            seconds, scores = process_time() - start_time, score_model(model, data, 100, 8)
            row = f"{options.get('baseline') or 'none'} | {scores['crps']:.3f} | {scores['spread']:.2f} | {seconds:.0f}"
            print(f"| {name} | {row} |", flush=True)
            diffusion_model = model if name == "diffusion" else diffusion_model
    if diffusion_model is None or not args.compared:
        return
    print("\n| sampler | steps | CRPS / exact | spread / exact | CPU seconds |\n|---|---|---|---|---|")
    for sampler, steps in (("ddim", 10), ("ddim", 20), ("ddpm", 1000)):
        scores = score_model(
            with_sampler(diffusion_model, sampler=sampler, sampling_steps=steps, draws=2), data, args.compared, 8
        )
        print(f"| {sampler} | {steps} | {scores['crps']:.3f} | {scores['spread']:.2f} | {scores['seconds']:.1f} |")


if __name__ == "__main__":
    main()
