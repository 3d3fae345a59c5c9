"""Write a model file and its forecast for each case that has none. Released files are never overwritten.

    cd tests && python -m support.store_models

The data of a case must never change, so it does not use a random number generator.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from support.fields import fit_quickly, make_grid

import fieldcast as fc
from fieldcast.forecasters.registry import MODELS

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
TINY_OPTIONS = {
    "blocks": 2,
    "width": 4,
    "encoder_width": 4,
    "filters": 2,
    "flow_width": 2,
    "layers": 2,
    "learning_rate": 0.3,
    "head_width": 4,
    "spatial_width": 4,
    "temporal_width": 4,
    "reservoirs": 2,
    "reservoir_size": 6,
    "draws": 2,
    "samples": 40,
    "on_residuals": False,  # otherwise shrinkage would remove the regressor
}
# With fewer steps, lstm would not differ from its baseline.
MODEL_OVERRIDES = {"crevnet": {"blocks": (2,), "patch": 1}, "lstm": {"max_steps": 16}}
INPUTS = {"covariates": "wind", "known": "sun", "static": "height"}
PROBABILISTIC_OPTIONS = {"quantiles": [0.1, 0.9], "members": 2}


def make_range(*shape):
    return np.arange(float(np.prod(shape))).reshape(shape)


def make_noise(*shape):
    return np.sin(make_range(*shape) ** 1.5)


def make_full_dataset():
    """Return a masked grid with a gap and every input role. The last steps have no target values."""
    values = 280 + 5 * np.sin(make_range(100, 4, 5) * np.pi / 240) + make_noise(100, 4, 5)
    data = make_grid(values, units="K", long_name="2 metre temperature")
    steps = data["t2m"].copy(data=make_range(100, 4, 5)).drop_attrs(deep=False)
    data = data.assign(wind=np.sin(steps), sun=np.cos(steps / 7), height=steps[0].drop_vars("time"))
    data["t2m"][:, 0, 0], data["t2m"][50, 1], data["t2m"][-3:] = np.nan, np.nan, np.nan
    return data


def make_target_dataset():
    return make_full_dataset()[["t2m"]].head(time=97)


def make_rain_dataset():
    return make_grid(np.maximum(make_target_dataset()["t2m"].values - 280, 0), name="rain", units="mm")


def make_station_dataset():
    values = 10 + make_noise(200, 8).cumsum(0) / 10 + make_noise(200, 8)[::-1] * (1.5 + np.sin(make_range(200, 1) / 9))
    coords = {
        "time": pd.date_range("2020-01-01", periods=200, freq="D"),
        "station": ["007", "Århus", *"cdefgh"],
        "lat": ("station", 52 + make_noise(16)[:8]),
        "lon": ("station", 5 + make_noise(16)[8:]),
        "delay": ("station", pd.to_timedelta(range(8), "min")),
    }
    return xr.Dataset({"speed": (("time", "station"), values, {"units": "m s-1"})}, coords)


def make_climate_dataset():
    """Return global monthly data in a 360-day calendar, with two levels and a direction."""
    times = xr.date_range("2000-01-01", periods=60, freq="MS", calendar="360_day", use_cftime=True).shift(15, "D")
    data = make_grid(make_noise(60, 2, 4) + np.sin(make_range(60, 1, 1) * np.pi / 6), times, name="t")
    data = data.assign_coords(lon=90.0 * np.arange(4))
    levels = xr.DataArray([1.0, 2.0], {"level": [850, 500]})
    return data.assign(t=data["t"] * levels, wind_direction=(40 * data["t"] % 360).assign_attrs(units="degrees"))


def make_clip_dataset():
    return xr.Dataset({"value": (("sample", "time", "y", "x"), make_noise(6, 8, 2, 3).cumsum(1))})


def make_random_walk():
    """Return a random walk, for which persistence gets a nonzero ensemble weight."""
    return make_grid(280 + make_noise(200, 2, 2).cumsum(0))


def make_external_forecast():
    """Return an external forecast with a warm bias, issued every three hours."""
    data, leads = make_target_dataset(), np.arange(1, 7)
    steps = xr.DataArray(np.arange(0, 97, 3)[:, None] + leads, dims=("init_time", "lead_time"))
    forecasts = data.isel(time=steps.clip(max=96)).drop_vars("time") + 1
    return forecasts.assign_coords(init_time=data["time"].values[::3], lead_time=leads * np.timedelta64(1, "h"))


def build_custom_network(shapes):
    from torch import nn

    mixing = nn.Conv2d(shapes.history * shapes.inputs, shapes.horizon * shapes.outputs, 1)
    return nn.Sequential(nn.Flatten(1, 2), mixing, nn.Unflatten(1, (shapes.horizon, shapes.outputs)))


def get_tiny_options(name, **options):
    settings = fc.models(name).index
    sizes = {key: size for key, size in TINY_OPTIONS.items() if key in settings}
    if MODELS[name].family == "recurrent" and "kernel_size" in settings:
        sizes["kernel_size"] = 3
    return sizes | MODEL_OVERRIDES.get(name, {}) | options


def make_large_dataset():
    """Return a grid that is larger than one tile."""
    return make_grid(280 + make_noise(60, 4, 24))


def make_fitter(name, **options):
    return lambda data: fit_quickly(data, name, **get_tiny_options(name, **options))


def fit_custom_network(data):
    return fc.fit(
        data, build_custom_network, history=4, horizon=3, max_steps=12, validation=0, learning_rate=0.3, baseline=None
    )


def fit_custom_regressor(data):
    from sklearn.linear_model import Ridge

    return fc.fit(data, Ridge(), history=4, horizon=3, on_residuals=False, calibration=False)


def pretrain(data):
    """Pretrain without the stages that fine-tuning refits, whose results a later release might change."""
    options = get_tiny_options("mslkstnet", baseline=None, climatology=False, max_steps=4, validation=0)
    return fc.pretrain(data, "mslkstnet", history=4, horizon=3, **options)


def fit_from_pretrained(data):
    return fc.fit(data, init=pretrain(data), max_steps=4, learning_rate=0.3, validation=0)


def predict_from_pretrained(pretrained, data):
    """Forecast after one negligible fine-tuning step, since a pretrained model cannot forecast.

    The result depends only on the pretrained weights and a new, seeded head.
    """
    options = {"climatology": False, "zero_start": False, "max_steps": 1, "learning_rate": 1e-9, "validation": 0}
    return fc.fit(data, init=pretrained, **options).predict(data)


def make_predictor(**options):
    return lambda model, data: model.predict(data, **options)


@dataclass(frozen=True)
class StoredModelCase:
    """A stored model's fit function, data, prediction function and `fc.load` options."""

    fit: Callable[[xr.Dataset], Any]
    data: Callable[[], xr.Dataset] = make_target_dataset
    predict: Callable[[Any, xr.Dataset], xr.Dataset] = make_predictor()  # noqa: RUF009
    load_options: dict[str, Any] = field(default_factory=dict)

    def serialize_forecast(self, model):
        """Return the forecast of `model` as stored: labels as text, and each variable's values."""
        forecast = self.predict(model, self.data())
        labels = {name: list(map(str, pd.Index(np.ravel(variable)))) for name, variable in forecast.coords.items()}
        labels |= {name: [*variable.dims, variable.attrs.get("units")] for name, variable in forecast.items()}
        values = {name: variable.values.astype(float).round(4).ravel().tolist() for name, variable in forecast.items()}
        return {"labels": labels, "values": values}


RING_WEIGHTS = pd.DataFrame(np.roll(np.eye(8), 1, 0), *[make_station_dataset()["station"].values] * 2)
KRIGING_TARGETS = {"between": (52.2, 5.1)}
SEASONAL_OPTIONS = {"order": (1, 1, 1), "seasonal_order": (1, 0, 1, 7), "garch": True}

CASES = {name: StoredModelCase(make_fitter(name, **INPUTS), make_full_dataset) for name in MODELS} | {
    "calibrated": StoredModelCase(
        make_fitter("linear", calibration=True), make_rain_dataset, make_predictor(**PROBABILISTIC_OPTIONS)
    ),
    "stations": StoredModelCase(
        make_fitter("gstarima", weights=RING_WEIGHTS, **SEASONAL_OPTIONS),
        make_station_dataset,
        make_predictor(quantiles=[0.1, 0.9]),
    ),
    "kriged": StoredModelCase(
        make_fitter("gstar", order=(1, 0, 0), calibration=True),
        make_station_dataset,
        make_predictor(at=KRIGING_TARGETS, **PROBABILISTIC_OPTIONS),
    ),
    "deep-esn": StoredModelCase(
        make_fitter("esn", reservoir_layers=2), make_station_dataset, make_predictor(members=2)
    ),
    "station-trees": StoredModelCase(
        make_fitter("gradient-boosting", trees=3, samples=500, on_residuals=True), make_station_dataset
    ),
    "multiscale-trees": StoredModelCase(make_fitter("multiscale", trees=3), make_station_dataset),
    "360-day": StoredModelCase(make_fitter("linear", target=["t", "wind_direction"]), make_climate_dataset),
    "clips": StoredModelCase(make_fitter("persistence"), make_clip_dataset),
    "conserved": StoredModelCase(
        make_fitter("linear", bounds=(0, None), conserve=True, box=(-0.2, 54, 1, 56)), make_rain_dataset
    ),
    "blend": StoredModelCase(make_fitter("auto", candidates=("persistence",)), make_random_walk),
    "outside": StoredModelCase(
        make_fitter("linear", baseline=make_external_forecast()),
        predict=make_predictor(baseline=make_external_forecast()),
    ),
    "ensemble": StoredModelCase(
        make_fitter("mlp", objective="quantile", ensemble=2), predict=make_predictor(**PROBABILISTIC_OPTIONS)
    ),
    "gaussian": StoredModelCase(
        make_fitter("mlp", objective="gaussian", echoes=24), predict=make_predictor(quantiles=[0.1, 0.9])
    ),
    "experts": StoredModelCase(make_fitter("predformer", experts=2, active_experts=1)),
    "pretrained": StoredModelCase(pretrain, predict=predict_from_pretrained),
    "fine-tuned": StoredModelCase(fit_from_pretrained),
    "own-network": StoredModelCase(fit_custom_network, load_options={"network": build_custom_network}),
    "own-regressor": StoredModelCase(fit_custom_regressor),
}

# Together, these cases contain every kind. They are stored again in format 2.
FORMAT_2_CASES = {
    name: CASES[name]
    for name in (
        "auto",
        "blend",
        "calibrated",
        "climatology",
        "deep-esn",
        "diffusion",
        "ensemble",
        "gradient-boosting",
        "kriged",
        "optical-flow",
        "outside",
        "own-regressor",
        "pretrained",
        "random-forest",
        "seasonal-naive",
        "star",
        "starima",
        "stations",
        "svr",
    )
} | {"tiled": StoredModelCase(make_fitter("unet", tile=16, schedule="cosine"), make_large_dataset)}
STORED_CASES = CASES | {f"format-2/{name}": case for name, case in FORMAT_2_CASES.items()}
"""Each case by the path of its files, relative to `STORED_DIRECTORY` and without a suffix."""


if __name__ == "__main__":
    for name, case in STORED_CASES.items():
        if not (path := STORED_DIRECTORY / f"{name}.fieldcast").exists():
            path.parent.mkdir(exist_ok=True)
            model = case.fit(case.data())
            path.with_suffix(".json").write_text(json.dumps(case.serialize_forecast(model)) + "\n")
            model.save(path)
