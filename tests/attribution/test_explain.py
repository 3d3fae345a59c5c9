"""Explanations against known truths: an upstream cell, weights times anomalies, and forecasts made by `predict`."""

import json

import numpy as np
import pytest
import xarray as xr
from scipy.ndimage import gaussian_filter
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature
from support.store_models import STORED_DIRECTORY, make_full_dataset

import fieldcast as fc
from fieldcast.forecasters.registry import MODELS

METHODS = "integrated-gradients", "occlusion"
CELL = {"row": 2, "column": 2}


def make_advected_field(steps=300, size=8):
    """Return a field whose value at a cell in n steps is now n columns to the right."""
    strip = gaussian_filter(np.random.default_rng(0).normal(size=(size, size + steps)), 0.5)
    strip[2, steps - 1 + 3] = 1.5  # the value about to arrive at `CELL` must differ from the reference
    return make_grid(np.stack([strip[:, step : step + size] for step in range(steps)]))


def make_station_data():
    names = ["$a_b$", "Cork, south", "7", "d"]
    coords = {"lat": ("station", [50.0, 51, 52, 53]), "lon": ("station", [-1.0, 1, 0, 2]), "station": names}
    return xr.Dataset(
        {"v": (("time", "station"), generate_red_noise(200, (4,)))}, {"time": make_temperature(200).time, **coords}
    )


@pytest.fixture(scope="module")
def masked_model_and_data():
    return fc.load(STORED_DIRECTORY / "linear.fieldcast"), make_full_dataset()


@pytest.mark.parametrize(
    ("name", "options"),
    [("linear", {}), ("st-resnet", {"max_steps": 4}), ("unet", {"baseline": None, "max_steps": 60})],
)
def test_both_methods_find_the_upstream_cell(name, options):
    data = make_advected_field()
    model = fit_quickly(data, name, history=2, horizon=1, climatology=False, calibration=False, **options)
    for method in METHODS:
        assert fc.explain(model, data, at=CELL, method=method).drivers(1).loc[0, ["lag", "location"]].tolist() == [
            1,
            19,
        ]


@pytest.mark.parametrize("method", METHODS)
def test_linear_effects_are_weights_times_anomalies(method):
    data = make_grid(10 + generate_red_noise(200))
    model = fit_quickly(data, "linear", neighbours=False, climatology=False)
    values, weights = data.t2m.values[:, 2, 2], model.forecaster.forecaster.weights[1, 0, :4]
    expected = np.zeros((4, 4, 5))
    expected[:, 2, 2] = (weights * (values[-4:] - values.mean()))[::-1]
    explanation = fc.explain(model, data, at=CELL, lead=2, method=method)
    np.testing.assert_allclose(explanation.attribution[0], expected, atol=1e-5)
    np.testing.assert_allclose(explanation.by_lag, expected[:, 2, 2], atol=1e-5)


def test_methods_agree_on_a_linear_model_with_gaps_and_all_input_roles(masked_model_and_data):
    model, data = masked_model_and_data[0], masked_model_and_data[1].copy(deep=True)
    data["t2m"][-4, 2, 2] = data["t2m"][-5, 2, 3] = data["wind"][-6, 2, 2] = data["sun"][-2, 2, 2] = np.nan
    first, second = (fc.explain(model, data, at=CELL, lead=2, method=item).attribution for item in METHODS)
    np.testing.assert_allclose(first, second, atol=1e-4)
    assert first.sel(variable="t2m", lag=1).isnull().sum() == 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mlp", {"echoes": [24]}),
        ("mlp", {"ensemble": 2, "objective": "gaussian"}),
        ("mlp", {"baseline": None}),
        ("mlp", {"baseline": "persistence"}),
        ("gstarima-mlp", {"order": (1, 0, 0)}),
    ],
)
def test_gradients_sum_to_forecast_minus_reference_forecast(name, options):
    data = make_full_dataset()
    roles = {"covariates": "wind", "known": "sun", "static": "height"}
    model = fit_quickly(data, name, learning_rate=0.05, calibration=False, **roles, **options)
    data["t2m"][-5, 2, 2] = np.nan
    explanation, reference_data = fc.explain(model, data, at=CELL, lead=2), data.copy(deep=True)
    for variable, reference in zip(explanation.by_variable.index, explanation.dataset["reference"], strict=True):
        reference_data[variable].loc[reference.time.values] = reference.values
    forecast, reference_forecast = (float(model.predict(item).t2m[1, 2, 2]) for item in (data, reference_data))
    assert (explanation.forecast, explanation.reference_forecast) == pytest.approx(
        (forecast, reference_forecast), abs=1e-4
    )
    assert float(explanation.attribution.sum()) == pytest.approx(forecast - reference_forecast, rel=0.01, abs=3e-4)


def test_effects_account_for_clipping_at_a_bound():
    data = make_grid(np.maximum(generate_red_noise(200), 0), name="rain")
    model = fit_quickly(data, "linear", neighbours=False)
    data["rain"][-1, 2, 2] = -20
    explanation = fc.explain(model, data, at=CELL)
    assert explanation.forecast == 0
    assert float(explanation.attribution.sum()) == pytest.approx(-explanation.reference_forecast, rel=1e-4)


def test_block_refinement_finds_the_exact_top_drivers():
    data = make_advected_field(100, 24)
    model = fit_quickly(data, "linear", calibration=False)
    exact = fc.explain(model, data, at=CELL).drivers(2)
    refined = fc.explain(model, data, at=CELL, method="occlusion", max_forecasts=256).drivers(2)
    np.testing.assert_allclose(refined[["lag", "location", "effect"]], exact[["lag", "location", "effect"]], atol=1e-5)


def test_explain_includes_lags_beyond_the_history():
    data = make_temperature()
    repeated = fc.explain(fit_quickly(data, "seasonal-naive"), data, at=CELL, lead=2)
    assert repeated.drivers()[["lag", "location"]].to_numpy().tolist() == [[23, 12]]
    shocks = np.random.default_rng(0).normal(size=(401, 1, 3))
    data = make_grid(shocks[1:] + 0.8 * shocks[:-1])
    moving = fc.explain(fit_quickly(data, "starima", order=(0, 0, 1)), data, at={"row": 0, "column": 1})
    assert moving.by_lag.loc[5:].abs().sum() > 0.1
    assert moving.remainder == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("name", {spec.family: name for name, spec in MODELS.items()}.values())
def test_explain_matches_predict_for_every_model_family(name):
    data, path = make_full_dataset(), STORED_DIRECTORY / f"{name}.fieldcast"
    sampled = {"sampling_steps": 2, "draws": 2} if MODELS[name].is_generative else {}
    model = fit_quickly(data[["t2m"]].head(time=97), name, **sampled) if sampled else fc.load(path)
    data = data.head(time=97) if sampled else data
    before = model.predict(data).t2m
    explanation = fc.explain(model, data, at=CELL, lead=2, max_forecasts=16)
    assert explanation.forecast == pytest.approx(float(before[1, 2, 2]), abs=1e-3)
    assert np.isfinite(explanation.remainder)
    xr.testing.assert_identical(model.predict(data).t2m, before)


def test_explain_supports_directions_levels_and_clips():
    wind = (5 + 20 * generate_red_noise(120, (2, 2, 2, 3))) % 360
    field = xr.DataArray(
        wind, {"time": make_temperature(120).time, "level": [500, 850]}, ("time", "sample", "level", "y", "x")
    )
    data = field.assign_attrs(standard_name="wind_from_direction", units="degree").to_dataset(name="wd")
    explanation = fc.explain(fit_quickly(data, "persistence"), data, at=(1, 2), target="wd[level=850]", sample=1)
    assert explanation.forecast == pytest.approx(wind[-1, 1, 1, 1, 2], abs=1e-2)
    assert explanation.drivers()[["variable", "lag", "location"]].to_numpy().tolist() == [["wd[level=850]", 1, 5]]
    assert explanation.remainder == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("at", [(54.81, -0.06), "54.8,359.95", "lon=-0.05, lat=54.8", "row=2,column=2"])
def test_at_accepts_coordinates_and_indices(masked_model_and_data, at):
    assert fc.explain(*masked_model_and_data, at=at)._location.index == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": (40, 0)}, "km from the nearest"),
        ({"at": (55, -0.25)}, "never observed"),
        ({"at": "row=4,column=0"}, "no row 4"),
        ({"at": None}, "not a location"),
        ({"lead": 4}, "beyond the 3 steps"),
        ({"target": "wind"}, "no target"),
        ({"method": "shap"}, "occlusion"),
    ],
)
def test_explain_rejects_invalid_arguments(masked_model_and_data, options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fc.explain(*masked_model_and_data, **{"at": CELL} | options)


def test_explain_command_prints_and_writes_attributions(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = make_station_data()
    data.to_netcdf("in.nc")
    fit_quickly(data, "persistence").save("m")
    printed = json.loads(command_line("explain m in.nc --at 7 --lead 2 -o out.nc --json").out)
    assert printed["forecast"] == pytest.approx(float(data.v[-1, 2]))
    assert float(xr.load_dataset("out.nc").attribution.sel(station="7").sum()) == pytest.approx(
        float(data.v[-1, 2] - data.v[:, 2].mean()), abs=1e-5
    )
    assert "at $a_b$" in command_line("explain m in.nc --at 50.1,-1 -o out.png").out
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "one of the inputs" in command_line("explain m in.nc --at 7 -o in.nc", 2).err
    assert "no gradients" in command_line("explain m in.nc --at 7 --method integrated-gradients", 2).err


def test_weighted_ensemble_of_linear_models_has_no_remainder():
    data = make_grid(280 + generate_red_noise(60))
    model = fc.fit(data, "auto", history=3, horizon=2, candidates="multiscale", time_budget=600)
    assert (model.summary()["weight"] > 0).all(), model.summary().to_string()
    explanation = fc.explain(model, data, at=CELL, lead=2)
    assert explanation.forecast == pytest.approx(float(model.predict(data).t2m[1, 2, 2]), abs=1e-3)
    assert explanation.by_lag.loc[4:].abs().sum() > 0.01
    assert explanation.remainder == pytest.approx(0, abs=0.01)
