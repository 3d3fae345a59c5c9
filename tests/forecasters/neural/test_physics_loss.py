"""Physics loss terms, tested against exact solutions of the advection-diffusion equation."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.core.config import select_fields
from fieldcast.data.statistics import Statistics
from fieldcast.forecasters.neural.config import PhysicsLossConfig
from fieldcast.forecasters.neural.encoding import InputEncoder
from fieldcast.forecasters.neural.physics_loss import AdvectionLoss, UnscaledBatch

EARTH_RADIUS = 6371008.8
TINY_OPTIONS = {"calibration": False, "width": 8, "precision": "float32", "learning_rate": 0.03}


def make_dataset(values, times, **coords):
    return xr.Dataset({"c": (("time", *coords), values.astype("float32"))}, {"time": times, **coords})


def make_wave(u, v, diffusivity, times=None):
    """Return a decaying wave on a plane with descending y, 2 km between rows and an uneven 1 km between columns."""
    times = pd.date_range("2020", periods=24, freq="10min") if times is None else times
    t = np.array([(time - times[0]).total_seconds() for time in times])[:, None, None]
    y, x = -2.0 * np.arange(24), np.arange(32) + 0.004 * np.arange(32) ** 2
    ky, kx = 2 * np.pi / 40e3, 2 * np.pi / 25e3
    phase = ky * (1000 * y[:, None] - v * t) + kx * (1000 * x - u * t)
    values = 280 + np.exp(-diffusivity * (kx**2 + ky**2) * t) * np.sin(phase)
    return make_dataset(values, times, y=("y", y, {"units": "km"}), x=("x", x, {"units": "km"}))


def compute_residual(data, monkeypatch, covariates=(), **physics_options):
    """Return the residual of a perfect forecast, made through the climatology, the scaler and a baseline."""
    captured = {}

    def capture_residual(objective, physics, record, task, encoder: InputEncoder, baseline):
        origins = task.find_training_origins(record)[:3]
        output = torch.tensor(np.nan_to_num(encoder.encode_targets(record, origins, baseline))).unflatten(
            -1, record.geometry.shape
        )
        term = AdvectionLoss(physics, record, Statistics.from_record(record).counts[:1] > 0)
        captured["residual"] = term._compute_residual(UnscaledBatch(record, encoder, baseline, origins, output)).numpy()
        raise InterruptedError

    monkeypatch.setattr("fieldcast.forecasters.neural.forecaster.add_physics_terms", capture_residual)
    with pytest.raises(InterruptedError):
        fit_quickly(data, "mlp", target="c", covariates=covariates, history=2, **TINY_OPTIONS, **physics_options)
    return captured["residual"]


def compute_rms(values):
    assert np.isfinite(values).mean() > 0.3
    return np.sqrt(np.nanmean(values**2))


def test_residual_vanishes_on_plane_at_courant_number_above_four(monkeypatch):
    data = make_wave(7.3, -4.1, 1000)
    exact = compute_rms(compute_residual(data, monkeypatch, velocity=(7.3, -4.1), diffusivity=1000))
    assert exact < 1e-3
    for wrong in ({"velocity": (7.3, 4.1), "diffusivity": 1000}, {"velocity": (7.3, -4.1)}):
        assert compute_rms(compute_residual(data, monkeypatch, **wrong)) > 20 * exact


def test_residual_uses_length_of_each_month(monkeypatch):
    data = make_wave(2e-3, 0, 0, xr.date_range("2001", periods=24, freq="MS", calendar="noleap"))
    assert compute_rms(compute_residual(data, monkeypatch, velocity="0.002,0")) < 2e-3


@pytest.mark.parametrize("dims", [("lat", "lon"), ("lon", "lat")])
def test_residual_vanishes_for_solid_body_rotation(monkeypatch, dims):
    """A degree-2 spherical harmonic decays at 6 kappa / R^2 and rotates 2.3 cells per step. The wind is in knots."""
    lat, lon, t = np.linspace(90, -90, 37), np.arange(0.0, 360, 5), 21600 * np.arange(24)[:, None, None]
    angular_velocity, kappa, cosine = np.radians(11.5) / 21600, 1e7, np.cos(np.radians(lat))[:, None]
    values = np.exp(-6 * kappa * t / EARTH_RADIUS**2) * cosine**2 * np.cos(2 * (np.radians(lon) - angular_velocity * t))
    data = make_dataset(values, pd.date_range("2020", periods=24, freq="6h"), lat=lat, lon=lon)
    data["u"] = (0 * data["c"] + angular_velocity * EARTH_RADIUS * cosine * 3600 / 1852).assign_attrs(units="knots")
    data = data.assign(v=0 * data["c"]).transpose("time", *dims)
    residuals = compute_residual(data, monkeypatch, ("u", "v"), velocity=("u", "v"), diffusivity=kappa)
    assert compute_rms(residuals) < 2e-4
    assert np.isfinite(np.moveaxis(residuals, 3 + dims.index("lat"), 0)[5:-5]).all()
    assert compute_rms(compute_residual(data, monkeypatch, ("u", "v"), velocity=("u", "v"))) > 5e-3


def test_residual_excludes_masked_cells_and_gaps(monkeypatch):
    data = make_wave(1000 / 600, 0, 0).assign_coords(x=("x", np.arange(32.0), {"units": "km"}))
    data["c"][:, 5, 5], data["c"][1, 9, 9] = np.nan, np.nan
    is_undefined = np.isnan(compute_residual(data, monkeypatch, velocity=(2.5, 0))[0, :, 0, :, 3:-1])
    expected = np.zeros((3, 24, 32), bool)
    expected[:, 5, 5:9], expected[0, 9, 9:13] = True, True
    np.testing.assert_array_equal(is_undefined, expected[..., 3:-1])


def test_physics_loss_reduces_equation_violation(caplog):
    """Noise has no motion to learn, so any motion in the forecast comes from the loss: one cell along x per step."""
    values = generate_red_noise(200, (8, 8), autocorrelation=0)
    violations = []
    for physics_options in ({}, {"velocity": (1, 0), "physics_weight": 10}):
        model = fit_quickly(
            values, "convgru", history=1, horizon=1, baseline=None, max_steps=80, **TINY_OPTIONS, **physics_options
        )
        violations.append(np.square(model.predict(values)["value"].values[0, :, 1:] - values[-1, :, :-1]).mean())
    assert violations[1] < 0.25 * violations[0]
    assert "the grid's own units and steps" in caplog.text


def test_gradient_is_finite_with_gaps_and_poles():
    data = make_grid(generate_red_noise(80, (7, 12))).assign_coords(
        lat=np.linspace(90, -90, 7), lon=np.arange(0.0, 360, 30)
    )
    data["u"] = 300 * data["t2m"].roll(time=9)
    data = data.where(np.random.default_rng(0).random((80, 7, 12)) > 0.03)
    data["t2m"][:, 3, 3] = np.nan
    physics_options = {"covariates": "u", "velocity": ("u", 0), "diffusivity": 1e9}
    constrained, unconstrained = (
        fit_quickly(data, "unet", **TINY_OPTIONS, **options)
        for options in (physics_options, physics_options | {"physics_weight": 0})
    )
    assert 1e-4 < abs(constrained.predict(data)["t2m"] - unconstrained.predict(data)["t2m"]).max() < 10


def test_extra_loss_receives_full_forecast_in_data_units():
    data, captured = make_temperature(100), []
    data["t2m"][:, 0, 0] = np.nan

    def capture_fields(fields):
        captured.append(fields)
        return 0 * fields.forecast["t2m"].mean()

    fit_quickly(data, "mlp", extra_loss=capture_fields, max_steps=1, **TINY_OPTIONS)
    fields, values = captured[0], data["t2m"].values
    origin = 1 + np.nanmax(np.abs(values - fields.past["t2m"][0, -1].numpy()), axis=(1, 2)).argmin()
    np.testing.assert_allclose(fields.future["t2m"][0], values[origin : origin + 3], atol=1e-3)
    baseline = fit_quickly(data, "linear", calibration=False).predict(data.isel(time=slice(origin)))["t2m"]
    forecast = fields.forecast["t2m"][0].detach().where(fields.mask["t2m"], torch.nan)
    np.testing.assert_allclose(forecast, baseline, atol=1e-3)


def test_save_omits_extra_loss(tmp_path):
    model = fit_quickly(
        make_temperature(40), "mlp", extra_loss=lambda fields: fields.forecast["t2m"].mean(), **TINY_OPTIONS
    )
    model.save(tmp_path / "model.fieldcast")
    assert "extra_loss" not in fc.load(tmp_path / "model.fieldcast").plan


def test_extra_loss_affects_training_and_early_stopping():
    data = make_temperature(100)
    options = {"baseline": None, "max_steps": 60, "validation": 0.2, "climatology": False}
    model = fit_quickly(
        data, "mlp", extra_loss=lambda fields: (fields.forecast["t2m"] - 290).square().mean(), **options, **TINY_OPTIONS
    )
    assert model.predict(data)["t2m"].mean() > 286


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"velocity": 3}, r"should be \(u, v\)"),
        ({"velocity": "u,v"}, "not among the inputs"),
        ({"velocity": "t2m,0", "advected": "t2m"}, "no known unit of speed"),
        ({"velocity": (1e4, 0)}, "no cell can be traced back"),
        ({"velocity": (np.nan, 0)}, "not allowed"),
        ({"diffusivity": -1}, "diffusivity=-1"),
        ({"diffusivity": 1, "advected": "rain"}, "no target to advect 'rain'"),
        ({"physics_weight": 1}, "need a `velocity`"),
        ({"extra_loss": "smooth"}, "callable"),
        ({"extra_loss": lambda fields: fields.forecast["t2m"]}, "not a tensor of one value"),
        ({"extra_loss": lambda fields: fields.past["t2m"].mean()}, "no gradient"),
        ({"extra_loss": lambda fields: fields.forecast["t2m"].mean() * torch.nan}, "returned nan"),
    ],
)
def test_fit_rejects_invalid_physics_options(options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fit_quickly(make_temperature(40), "mlp", **TINY_OPTIONS, **options)


def test_physics_loss_rejects_stations():
    with pytest.raises(fc.FieldcastError, match="not 20 stations"):
        fit_quickly(
            xr.DataArray(generate_red_noise(40, (20,)), dims=("time", "station")), "mlp", diffusivity=1, **TINY_OPTIONS
        )


def test_cli_passes_physics_options_to_model(tmp_path, command_line):
    make_grid(generate_red_noise(60, (6, 6))).to_netcdf(tmp_path / "t.nc")
    physics_options = "--velocity -1,0.5 --diffusivity 100 --physics-weight 0.5"
    command_line(
        f"fit {tmp_path}/t.nc -o {tmp_path}/t.fieldcast --model mlp --max-steps 2 --no-calibration {physics_options}"
    )
    plan = fc.load(tmp_path / "t.fieldcast").plan
    assert PhysicsLossConfig.parse(select_fields(PhysicsLossConfig, plan)) == PhysicsLossConfig(
        velocity=(-1, 0.5), diffusivity=100, physics_weight=0.5
    )


@pytest.mark.parametrize(
    ("unit", "factor"), [("meter/sec", 1), ("meters per second", 1), ("centimeter/s", 100), ("km/hr", 3.6)]
)
def test_static_velocity_converts_unit_spellings_and_mixed_axis_units(monkeypatch, unit, factor):
    data = make_wave(7.3, -4.1, 0)
    data = data.assign_coords(x=("x", 1000 * data["x"].values, {"units": "metres"}))
    data["y"].attrs["units"] = "kilometers" if factor == 1 else "kilometre"
    data["us"] = ("y", "x"), np.full(data["c"].shape[1:], 7.3 * factor), {"units": unit}
    assert compute_rms(compute_residual(data, monkeypatch, static="us", velocity=("us", -4.1))) < 1e-3
