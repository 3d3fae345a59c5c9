"""Tests of the forecasters that wrap scikit-learn regressors."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import skops.io
import xarray as xr
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, MultiTaskLasso, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from support.fields import compute_rmse, generate_red_noise, make_grid, make_temperature
from support.store_models import STORED_DIRECTORY

import fieldcast as fc
from fieldcast.forecasters.regressors import custom
from fieldcast.forecasters.regressors.models import SvrForecaster
from fieldcast.forecasters.regressors.trees import TreeEnsemble

REGRESSOR_MODELS = ["random-forest", "svr", "gradient-boosting"]
STANDALONE_OPTIONS = {"on_residuals": False, "samples": 300}


def fit_model(data, model, **options):
    return fc.fit(data, model, **({"history": 4, "horizon": 3} | options))


def simulate_nonlinear_field(steps=260, shape=(3, 4)):
    """Simulate cells driven by the cosine of their western neighbor, which a linear model cannot represent."""
    values = 0.3 * np.random.default_rng(0).normal(size=(steps, *shape))
    values[:, :, 0] /= 0.3
    for step in range(1, steps):
        values[step, :, 1:] += 2 * np.cos(2 * values[step - 1, :, :-1])
    return make_grid(values)


def make_regression_problem(outputs=2):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(600, 4)).astype(np.float32)
    return inputs, np.abs(inputs[:, :outputs]) + 0.1 * rng.normal(size=(600, outputs))


def get_innermost_forecaster(model):
    return model.forecaster.forecaster


@pytest.mark.parametrize("model", [*REGRESSOR_MODELS, HistGradientBoostingRegressor(max_iter=40)])
def test_regressor_outperforms_linear_on_nonlinear_field(model):
    data = simulate_nonlinear_field()
    linear_rmse, regressor_rmse = (
        compute_rmse(fit_model(data.isel(time=slice(220)), candidate, history=2, horizon=1), data)
        for candidate in ("linear", model)
    )
    assert regressor_rmse < 0.8 * linear_rmse


@pytest.mark.parametrize("model", REGRESSOR_MODELS)
def test_regressor_matches_linear_on_linear_field(model):
    data = make_grid(generate_red_noise(200))
    linear_rmse, regressor_rmse = (
        compute_rmse(fit_model(data.isel(time=slice(150)), candidate), data) for candidate in ("linear", model)
    )
    assert regressor_rmse < 1.01 * linear_rmse


@pytest.mark.parametrize("model", REGRESSOR_MODELS)
def test_regressor_uses_all_input_roles_with_missing_values(model):
    rng = np.random.default_rng(0)
    wind, sun, height = *rng.normal(size=(2, 160, 3, 4)), 1000 * (np.arange(12).reshape(3, 4) % 2)
    values = np.where(height, np.abs(sun), np.abs(np.roll(wind, 1, axis=0)))
    data = make_grid(np.where(rng.random(values.shape) < 0.2, np.nan, values))
    data = data.assign(wind=make_grid(wind)["t2m"], sun=make_grid(sun)["t2m"], height=(("lat", "lon"), height))
    options = {"covariates": "wind", "known": "sun", "static": "height", "climatology": False, "neighbours": False}
    fitted = fit_model(data.isel(time=slice(130)), model, history=1, horizon=1, on_residuals=False, **options)
    assert compute_rmse(fitted, data) < 0.62 * values.std()


def test_regressor_uses_nearest_station():
    values = np.random.default_rng(0).normal(size=(300, 9))
    values[1:, 1:8:2] = values[:-1, 0:8:2]
    lon = np.array([0, 0.1, 5, 5.1, 10, 10.1, 15, 15.1, 30])
    coords = {"time": pd.date_range("2020", periods=300, freq="h"), "station": list("abcdefghi")}
    coords |= {"lon": ("station", lon), "lat": ("station", 0 * lon), "follows": ("station", np.arange(9.0) % 2)}
    data = xr.Dataset({"value": (("time", "station"), values)}, coords)
    model = fit_model(data.isel(time=slice(299)), "gradient-boosting", history=1, horizon=1, static="follows")
    np.testing.assert_array_equal(
        get_innermost_forecaster(model).features.nearest_stations[0], [1, 0, 3, 2, 5, 4, 7, 6, 7]
    )
    actual = model.predict(data.isel(time=slice(299)))["value"].values
    np.testing.assert_allclose(actual[0, 1:8:2], values[-1, 1:8:2], atol=0.5)


@pytest.mark.parametrize("outputs", [1, 3])
def test_tree_ensemble_matches_scikit_learn(outputs):
    inputs, truth = make_regression_problem(outputs)
    forest = RandomForestRegressor(5, random_state=0).fit(inputs[:300], truth[:300].squeeze())
    np.testing.assert_allclose(TreeEnsemble.from_forest(forest)(inputs).squeeze(), forest.predict(inputs), atol=1e-5)
    boosters = [HistGradientBoostingRegressor(max_iter=5).fit(inputs[:300], output[:300]) for output in truth.T]
    expected = np.column_stack([booster.predict(inputs) for booster in boosters])
    np.testing.assert_allclose(TreeEnsemble.from_boosters(boosters)(inputs), expected, atol=1e-5)


def test_support_vectors_match_scikit_learn():
    inputs, truth = make_regression_problem()
    truth[::3, 1] = np.nan
    fitted_svr = SvrForecaster().fit_regressor(inputs, truth, 0)
    scaled = (inputs - fitted_svr.center) * fitted_svr.feature_scale
    for actual, output in zip(fitted_svr(inputs).T, truth.T, strict=True):
        reference = SVR(epsilon=0.3, gamma=1).fit(scaled[~np.isnan(output)], output[~np.isnan(output)])
        np.testing.assert_allclose(actual, reference.predict(scaled), atol=1e-3)


@pytest.mark.parametrize("name", ["children", "roots", "outputs"])
def test_tree_ensemble_rejects_out_of_range_indices(name):
    trees = TreeEnsemble.from_forest(RandomForestRegressor(2, max_depth=2).fit(*make_regression_problem()))
    with pytest.raises(ValueError, match="out of range"):
        replace(trees, **{name: getattr(trees, name) + 100})


@pytest.mark.parametrize("model", [*REGRESSOR_MODELS, RandomForestRegressor(3)])
def test_regressor_is_determined_by_seed_and_round_trips(model, tmp_path):
    data = make_temperature()
    data["t2m"][:, 0, 0] = np.nan
    first, repeated, other = (fit_model(data, model, seed=seed, **STANDALONE_OPTIONS) for seed in (2**62, 2**62, 1))
    repeated.save(tmp_path / "model")
    xr.testing.assert_identical(first.predict(data), fc.load(tmp_path / "model").predict(data))
    assert not first.predict(data).equals(other.predict(data))


@pytest.mark.parametrize("model", REGRESSOR_MODELS)
def test_regressor_forecasts_constant_field_without_linear_fit(model):
    data = make_grid(np.full((40, 1, 1), 3.0))
    np.testing.assert_allclose(fit_model(data, model, **STANDALONE_OPTIONS).predict(data)["t2m"], 3, atol=1e-4)


def test_exhausted_budget_reduces_sample_and_plan_reproduces_fit():
    data = simulate_nonlinear_field()
    time_limited = fit_model(data, "svr", time_budget=1e-6)
    assert time_limited.plan["samples"] < 750
    xr.testing.assert_identical(fc.fit(data, "svr", **time_limited.plan).predict(data), time_limited.predict(data))


@pytest.mark.parametrize("model", REGRESSOR_MODELS)
def test_regressor_as_network_baseline_round_trips(model, tmp_path):
    data = simulate_nonlinear_field(120)
    fitted = fit_model(data, "mlp", baseline=model, samples=300, max_steps=4)
    fitted.save(tmp_path / "model")
    xr.testing.assert_identical(fc.load(tmp_path / "model").predict(data), fitted.predict(data))


@pytest.mark.parametrize(
    "regressor",
    [
        make_pipeline(StandardScaler(copy=False), SVR()),
        make_pipeline(StandardScaler(), MultiTaskLasso(0.01)),
        GridSearchCV(Ridge(), {"alpha": [1, 10]}, cv=2),
        GradientBoostingRegressor(n_estimators=20),
        HistGradientBoostingRegressor(max_iter=20),
    ],
)
def test_custom_regressor_fits_and_round_trips_without_mutation(regressor, tmp_path):
    data, before = make_grid(generate_red_noise(200, autocorrelation=0.9)), (repr(regressor), set(vars(regressor)))
    model = fit_model(data.isel(time=slice(150)), regressor, horizon=2, **STANDALONE_OPTIONS)
    assert (repr(regressor), set(vars(regressor))) == before
    assert compute_rmse(model, data) < 0.75 * data["t2m"].std()
    model.save(tmp_path / "model")
    xr.testing.assert_identical(fc.load(tmp_path / "model").predict(data), model.predict(data))


@pytest.mark.parametrize(
    ("model", "message"),
    [(Ridge, "as an object"), ("own-regressor", "as an object"), (LogisticRegression(), "regressor")],
)
def test_non_regressor_is_rejected(model, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fit_model(make_temperature(), model)


class UnlistedRegressor(RegressorMixin, BaseEstimator):
    def fit(self, inputs, output):
        self.mean_ = output.mean()
        return self

    def predict(self, inputs):
        return np.full(len(inputs), self.mean_)


def test_unlisted_type_forecasts_but_cannot_be_saved_or_loaded(tmp_path, monkeypatch):
    data, path = make_temperature(), tmp_path / "model"
    model = fit_model(data, UnlistedRegressor(), **STANDALONE_OPTIONS)
    assert np.isfinite(model.predict(data)["t2m"]).all()
    path.write_text("an older model")
    with pytest.raises(fc.FieldcastError, match=r"cannot be saved .*UnlistedRegressor"):
        model.save(path)
    assert path.read_text() == "an older model"
    with monkeypatch.context() as patch:
        patch.setattr(custom, "_load_estimators", lambda skops, content: ())
        model.save(path)
    with pytest.raises(fc.FieldcastError, match=r"cannot be opened .*UnlistedRegressor"):
        fc.load(path)


@pytest.mark.parametrize("fault", ["loop", "child", "feature", "boosted"])
def test_deserialize_rejects_tree_with_invalid_nodes(fault):
    inputs, truth = make_regression_problem(1)
    regressor = HistGradientBoostingRegressor(max_iter=1) if fault == "boosted" else DecisionTreeRegressor(max_depth=2)
    regressor.fit(inputs, truth[:, 0])
    if fault == "boosted":
        regressor._predictors[0][0].nodes["left"][0] = 1000
    elif fault == "feature":
        regressor.tree_.feature[0] = 4
    else:
        regressor.tree_.children_left[0] = 0 if fault == "loop" else 1000
    with pytest.raises(fc.FieldcastError, match="out of range"):
        custom.deserialize_estimators(np.frombuffer(skops.io.dumps((make_pipeline(regressor),)), np.uint8))


def test_without_scikit_learn_predict_works_and_fit_reports_dependency():
    script = f"""
import sys
sys.modules["sklearn"] = sys.modules["skops"] = None
from support.store_models import STORED_DIRECTORY, fc, make_full_dataset
for name in {REGRESSOR_MODELS}:
    fc.load(STORED_DIRECTORY / (name + ".fieldcast")).predict(make_full_dataset())
assert "torch" not in sys.modules
fc.fit(make_full_dataset(), "svr", target="t2m")
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=STORED_DIRECTORY.parent, capture_output=True, text=True)
    assert 'pip install "scikit-learn>=' in result.stderr
