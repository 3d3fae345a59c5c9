"""Tests of `auto`: model selection, its notes, and the absence of leakage from held-out steps."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.ndimage import gaussian_filter
from support.fields import compute_rmse, generate_red_noise, make_grid, make_temperature
from support.space_time import make_station_dataset, simulate_starma

import fieldcast as fc
from fieldcast.forecasters.auto.ensemble_weights import compute_error_products, solve_ensemble_weights

FAST_CANDIDATES = ("multiscale", "var", "climatology", "persistence")


def fit_auto(data, candidates=FAST_CANDIDATES, **options):
    return fc.fit(data, **{"horizon": 3, "candidates": candidates} | options)


def get_candidate_table(model):
    return model.summary().set_index("model")


def test_auto_is_default_model_and_reports_selection():
    model = fit_auto(make_temperature(400))
    table = get_candidate_table(model)
    assert model.name == "auto"
    assert table["weight"].sum() == pytest.approx(1)
    assert table.loc["linear", "rmse"] == 1
    assert table.loc["persistence", "outcome"].startswith("dropped")
    assert all(f"% {name}" in model.notes[0] for name in table.index[table["weight"] > 0])


def test_auto_gives_largest_weight_to_much_better_model():
    values = np.random.default_rng(0).normal(size=(900, 1, 12))
    order = np.random.default_rng(1).permutation(12)
    for step in range(1, 900):
        values[step] += 0.9 * values[step - 1][:, order]
    model = fit_auto(make_grid(values)[{"time": slice(700)}], ("var", "climatology"))
    assert get_candidate_table(model).loc["var", "weight"] > 0.85
    assert compute_rmse(model, make_grid(values)) < 0.8 * compute_rmse(
        fc.fit(make_grid(values[:700]), "linear", horizon=3), make_grid(values)
    )


def test_ensemble_weights_vary_by_lead_and_shrink_toward_prior():
    errors = np.random.default_rng(0).normal(size=(2, 400, 8, 1, 50))
    errors[0, :, 0] *= 0.1
    errors[1, :, 4:] *= 0.1
    weights = solve_ensemble_weights(compute_error_products(errors), np.array([0.5, 0.5]))[:, :, 0]
    np.testing.assert_allclose(weights.sum(axis=0), 1)
    assert weights[0, 0] > 0.85 > 0.15 > weights[0, -1]
    near_duplicates = np.stack([errors[0], errors[0] + 0.01 * errors[1]])
    assert solve_ensemble_weights(compute_error_products(near_duplicates), np.array([1.0, 0]))[0].min() > 0.9


def test_auto_lengthens_history_unless_specified():
    values = np.random.default_rng(0).normal(size=(900, 4, 5))
    for step in range(20, 900):
        values[step] += 0.9 * values[step - 20]
    data = make_grid(values, freq="D")
    model = fit_auto(data, "persistence")
    assert model.history == 28
    assert any("history of 28 steps, not 14" in note for note in model.notes)
    assert fit_auto(data, "persistence", history=14).history == 14


def test_auto_hedges_trend_rejected_by_few_folds():
    data = make_grid(100 + (0.5 + generate_red_noise(90, autocorrelation=0.7)).cumsum(axis=0), freq="MS")
    model = fit_auto(data, "var", horizon=10)
    hedge_weight = get_candidate_table(model).loc["linear-climatology", "weight"]
    assert model.plan["climatology"] is False
    assert 0.25 < hedge_weight < 0.5
    deseasonalized = fc.fit(data, "linear", horizon=10, history=model.history).predict(data)
    unhedged = fc.fit(data, **model.plan | {"hedge": 0}).predict(data)
    np.testing.assert_allclose(
        model.predict(data)["t2m"], (hedge_weight * deseasonalized + (1 - hedge_weight) * unhedged)["t2m"], rtol=1e-4
    )
    xr.testing.assert_identical(fc.fit(data, **model.plan).predict(data), model.predict(data))


def test_auto_selects_useful_network_and_plan_reproduces_fit():
    strip = gaussian_filter(np.random.default_rng(0).normal(size=(8, 2 * 500 + 8)), 0.7)
    data = make_grid(np.stack([strip[:, 2 * step : 2 * step + 8] for step in range(500)]))
    model = fit_auto(data, "mslkstnet", history=2, horizon=1, max_steps=60)
    assert get_candidate_table(model).loc["mslkstnet", "weight"] > 0.5
    predict_options = {"quantiles": [0.1, 0.9]}
    xr.testing.assert_identical(
        fc.fit(data, **model.plan).predict(data, **predict_options), model.predict(data, **predict_options)
    )
    assert list(fc.evaluate(model, xr.concat([data, make_continuation(data)], "time")).index.unique("model")) == [
        "auto",
        "persistence",
    ]


def make_continuation(data):
    return data.assign_coords(time=data["time"] + pd.Timedelta(hours=data.sizes["time"])) * 1.1


def test_auto_falls_back_to_linear_without_time():
    model = fc.fit(data := make_temperature(300), time_budget=1e-3, horizon=3)
    assert "too short to try multiscale" in model.notes[-1]
    xr.testing.assert_allclose(model.predict(data), fc.fit(data, "linear", horizon=3).predict(data), atol=1e-3)


def test_auto_is_rejected_as_baseline():
    with pytest.raises(fc.FieldcastError, match="baseline='auto' may itself hold networks") as exc_info:
        fc.fit(make_temperature(), "mlp", baseline="auto")
    assert "auto" not in str(exc_info.value).splitlines()[1]


def test_auto_handles_record_too_short_for_cross_validation():
    model = fit_auto(data := make_temperature(8), history=4)
    assert "too short" in model.notes[0]
    assert np.isfinite(model.predict(data)["t2m"]).all()


def test_auto_on_short_record_selects_simple_models_and_gives_intervals():
    data = make_grid(np.random.default_rng(0).normal(size=(60, 8, 8)).cumsum(axis=0))
    model = fc.fit(training_data := data.isel(time=slice(20)), horizon=3)
    assert compute_rmse(model, data) < 0.9 * compute_rmse(fc.fit(training_data, "linear", horizon=3), data)
    assert (
        get_candidate_table(model)
        .loc[["esn", "mslkstnet", "mlp"], "outcome"]
        .str.contains("10 validation forecasts")
        .all()
    )
    low, high = model.predict(training_data, quantiles=[0.05, 0.95])["t2m_quantile"].values
    truth = data["t2m"].values[20:23]
    assert 0.8 < np.mean((low < truth) & (truth < high)) < 1


def test_auto_skips_failing_and_inapplicable_candidates(monkeypatch):
    def raise_error(*_):
        raise fc.FieldcastError("Not today.\nTry tomorrow.")

    monkeypatch.setattr("fieldcast.forecasters.linear.var.VarForecaster.fit", raise_error)
    table = get_candidate_table(
        fit_auto(make_station_dataset(simulate_starma(300, 5)), ("var", "mslkstnet", "multiscale"))
    )
    assert table.loc["var", "outcome"].startswith("failed: Not today")
    assert table.loc["mslkstnet", "outcome"].startswith("not tried: it needs a grid")


def test_auto_selection_ignores_held_out_steps():
    data = make_temperature(400)
    perturbed = data.copy(deep=True)
    perturbed["t2m"][340:] += 30 * generate_red_noise(60, seed=5).astype("float32")
    first, second = (fc.forecast(dataset, horizon=3, candidates=FAST_CANDIDATES).model for dataset in (data, perturbed))
    pd.testing.assert_frame_equal(
        *(model.summary().drop(columns="seconds") for model in (first, second)), check_exact=True
    )
    assert (first.plan, first.notes) == (second.plan, second.notes)


def test_auto_intervals_have_nominal_coverage():
    data = make_temperature(1500)
    scores = fc.evaluate(fit_auto(data.isel(time=slice(900))), data, metrics="coverage")
    np.testing.assert_allclose(scores["coverage"].xs("auto", level="model"), 0.9, atol=0.03)


def test_cli_fits_auto_with_candidates(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_temperature(300).to_netcdf("data.nc")
    result = json.loads(command_line("fit data.nc --candidates var,persistence -o model --json").out)
    assert (
        [row["model"] for row in result["candidates"]]
        == result["plan"]["candidates"]
        == ["linear", "var", "persistence"]
    )
    assert "auto chose" in command_line("forecast data.nc --candidates var -o out.nc").out
    assert "unet is not among linear" in command_line("fit data.nc --candidates unet -o model", status=2).err


def test_time_reserved_for_networks_excludes_only_expensive_candidates(monkeypatch):
    monkeypatch.setattr("fieldcast.forecasters.auto.selector.ModelSelector.compute_reserved_seconds", lambda *_: np.inf)
    options = {"history": 4, "horizon": 2, "max_steps": 1, "calibration": False, "time_budget": 10**4}
    model = fc.fit(make_temperature(300), candidates=("var", "esn", "mlp"), **options)
    assert model.plan["candidates"] == ("linear", "var", "mlp")
