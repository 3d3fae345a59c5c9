"""Contract tests, which run for every model in the registry."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import xarray as xr
from support.fields import (
    FAST_OPTIONS,
    fit_minimally,
    generate_red_noise,
    get_quick_options,
    make_grid,
    make_temperature,
)

import fieldcast as fc
from fieldcast.data.schema import Schema
from fieldcast.forecasters.registry import MODELS
from fieldcast.serialization.model_file import to_bytes

INPUTS = {"target": "t2m", "covariates": ["wind", "index"], "known": "sun", "static": "height"}


def make_data_with_missing_steps():
    return make_temperature().drop_isel(time=[20, *range(60, 75), 148])


def fit_float32(model, data):
    return fit_minimally(data, model, **{"precision": "float32"} if MODELS[model].is_network else {})


def add_inputs(data):
    steps, *shape = data["t2m"].shape
    return data.assign(
        wind=data["t2m"].copy(data=generate_red_noise(steps, shape, seed=1)).drop_attrs(deep=False),
        index=("time", np.random.default_rng(2).normal(size=steps)),
        sun=data["t2m"].copy(data=generate_red_noise(steps, shape, seed=3)).drop_attrs(deep=False),
        height=(("lat", "lon"), np.random.default_rng(4).normal(size=shape)),
    )


def make_masked_data():
    """Return data in which 2 of the 20 cells are never observed."""
    data = make_temperature()
    data["t2m"][:, :2, 0] = np.nan
    return data


def make_data_with_gaps():
    return make_masked_data().isel(time=slice(120)).where(np.random.default_rng(0).random((120, 4, 5)) > 0.3)


def assert_gaps_change_forecast_little(fitted, data_with_gaps, complete_data):
    """Assert that the forecast is closer to the one from `complete_data` than any constant is."""
    actual, expected = (fitted.predict(data)["t2m"] for data in (data_with_gaps, complete_data))
    np.testing.assert_array_equal(np.isfinite(actual), expected.notnull())
    if MODELS[fitted.name].requires_full_fields:  # gaps corrupt the motion estimate on so small a grid
        assert complete_data["t2m"].min() <= actual.min() <= actual.max() <= complete_data["t2m"].max()
        assert actual.std() > 0.3 * expected.std()
    else:
        assert np.sqrt(np.square(actual - expected).mean()) < 0.8 * expected.std()


def get_saved_arrays(forecaster):
    """Return every array that a model file would hold for `forecaster`: its weights, coefficients and statistics."""
    return safetensors.numpy.load(to_bytes(forecaster))


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    """Module scope groups each model's tests, so that they share its fits."""
    return request.param


@pytest.fixture(scope="module")
def basic_model(model):
    return fit_float32(model, make_data_with_missing_steps())


@pytest.fixture(scope="module")
def model_with_inputs(model):
    return fit_minimally(add_inputs(make_temperature()).isel(time=slice(100)), model, **INPUTS)


@pytest.fixture(scope="module")
def model_with_gaps(model):
    """The fitted model, and the Dataset object that it was fitted on."""
    data = make_data_with_gaps()
    return fit_minimally(data, model), data


@pytest.mark.parametrize(
    ("shape", "history", "horizon"),
    [((59, 59), 1, 1), ((33, 49), 4, 3), ((5, 5), 3, 10), ((2, 150), 7, 3), ((1, 1), 4, 3)],
    ids=str,
)
def test_forecast_preserves_grid_for_any_shape_history_and_horizon(model, shape, history, horizon):
    large = np.prod(shape) > 100
    data = make_temperature(26 if large else 60, shape)
    steps = {"max_steps": 1} if large and MODELS[model].is_network else {}
    forecast = fit_minimally(data, model, history=history, horizon=horizon, **steps).predict(data)
    assert forecast["t2m"].dims == ("time", "lat", "lon")
    assert forecast["t2m"].attrs == data["t2m"].attrs
    assert np.isfinite(forecast["t2m"]).all()
    for name in ("lat", "lon"):
        assert forecast[name].variable.identical(data[name].variable)
    leads = pd.to_timedelta(np.arange(1, horizon + 1), "h")
    assert forecast["init_time"] == data["time"][-1]
    np.testing.assert_array_equal(forecast["lead_time"], leads)
    np.testing.assert_array_equal(forecast["time"], data.indexes["time"][-1] + leads)


def test_multiple_targets_keep_their_scales_and_bounds(model):
    rain = np.maximum(generate_red_noise(150, autocorrelation=0.9, seed=2), 0) ** 2
    rain[-1] = 0
    data = make_temperature().merge(make_grid(rain, name="tp", units="mm"))
    data["msl"] = (1e5 + 300 * make_temperature(seed=1)["t2m"]).assign_attrs(units="Pa")
    forecast = fit_minimally(data, model, target=["t2m", "tp", "msl"], history=2).predict(data, horizon=9)
    assert (forecast["tp"] >= 0).all()
    assert forecast["msl"].attrs["units"] == "Pa"
    for name in ("t2m", "msl"):
        assert abs(forecast[name][:3].mean() - data[name].mean()) < 2 * data[name].std()


def test_masked_cells_stay_missing_and_unscored(model_with_gaps):
    fitted, data = model_with_gaps[0], make_masked_data()
    forecast, scores = fitted.predict(data), fc.evaluate(fitted, data)
    np.testing.assert_array_equal(forecast["t2m"].isnull(), data["t2m"][:3].isnull())
    assert (scores["count"] == 28 * 18).all()
    filled = data.fillna(1e4)
    xr.testing.assert_identical(fitted.predict(filled), forecast)
    pd.testing.assert_frame_equal(fc.evaluate(fitted, filled), scores)


def test_predict_handles_gaps_absent_from_training(basic_model):
    data_with_gaps = make_temperature()
    data_with_gaps["t2m"][-1], data_with_gaps["t2m"][:, 1, 1], data_with_gaps["t2m"][-2, 2, 2] = np.nan, np.nan, np.inf
    assert_gaps_change_forecast_little(basic_model, data_with_gaps, make_temperature())


def test_fit_imputes_gaps_without_modifying_input(model_with_gaps):
    fitted, data = model_with_gaps
    assert_gaps_change_forecast_little(fitted, data, make_temperature(120))
    xr.testing.assert_identical(data, make_data_with_gaps())


def test_constant_fields_are_forecast_exactly(model):
    levels = {"t2m": 273.15, "zero": 0}
    data = xr.merge([make_grid(np.full((80, 4, 5), value), name=name) for name, value in levels.items()])
    forecast = fit_minimally(data, model, target=list(levels)).predict(data)
    for name, value in levels.items():
        np.testing.assert_allclose(forecast[name], value, atol=1e-3)


def test_missing_steps_are_equivalent_to_nan(model, basic_model):
    data, nan_filled = make_data_with_missing_steps(), make_data_with_missing_steps().reindex_like(make_temperature())
    forecast = basic_model.predict(data)
    xr.testing.assert_allclose(forecast, fit_float32(model, nan_filled).predict(data))
    xr.testing.assert_allclose(forecast, basic_model.predict(nan_filled), atol=1e-3, rtol=0)


def test_predict_handles_missing_step_anywhere_in_history(basic_model):
    data = make_temperature()
    for step in (*range(141, 149), 126):
        nan_filled = data.where(data["time"] != data["time"][step])
        xr.testing.assert_allclose(
            basic_model.predict(data.drop_isel(time=step)), basic_model.predict(nan_filled), atol=0.1, rtol=0
        )


def test_forecast_is_independent_of_future_values_and_batch(model_with_inputs):
    data = add_inputs(make_temperature())
    batched = model_with_inputs.forecaster.predict(model_with_inputs.schema.to_record(data), np.array([130, 110, 120]))
    perturbed = data.copy(deep=True)
    perturbed["t2m"][110:], perturbed["wind"][110:], perturbed["index"][110:] = np.nan, 1e3, 1e3
    single = model_with_inputs.predict(perturbed)
    assert single["time"][0] == data["time"][110]
    np.testing.assert_allclose(single["t2m"].values.reshape(3, -1), batched[1, :, 0], atol=1e-3)


def test_holdout_does_not_leak_into_scored_models(model, monkeypatch):
    from fieldcast.api import forecast as workflow

    data, predictions, parameters, score = make_temperature(100), [], [], workflow.score_holdout
    perturbed = data.copy(deep=True)
    perturbed["t2m"][85:] += 50 * generate_red_noise(15, seed=5).astype("float32")

    def record_and_score(fitted, fold, *args, reference_models, **kwargs):
        origins = np.array([50, 85])
        predictions.append(
            [forecaster.predict(fold.record, origins) for forecaster in (fitted.forecaster, *reference_models.values())]
        )
        parameters.append(get_saved_arrays(fitted.forecaster))
        return score(fitted, fold, *args, reference_models=reference_models, **kwargs)

    monkeypatch.setattr(workflow, "score_holdout", record_and_score)
    if model != "mlp":  # the reference models are the same for every model, and mlp uses all of them
        monkeypatch.setattr(workflow, "fit_baselines", lambda *_, **__: ({}, []))
    options = get_quick_options(model) | FAST_OPTIONS.get(model, {}) | {"history": 4, "horizon": 3, "validation": 0.15}
    # Train on every window once. Use no baseline, or shrinkage could remove the network and hide a leak.
    if MODELS[model].is_network:
        options |= {"max_steps": None, "epochs": 1, "batch_size": 33}
        if not MODELS[model].requires_starima_baseline:
            options["baseline"] = None
    results = [fc.forecast(dataset, model, **options) for dataset in (data, perturbed)]
    assert model != "mlp" or len(predictions[0]) > 4
    np.testing.assert_array_equal(*predictions)
    assert parameters[0]
    np.testing.assert_equal(*parameters)
    assert results[0].scores.period.startswith("2020-01-04 13:00")
    assert results[0].model.period == "2020-01-01 00:00 to 2020-01-05 03:00"


def test_save_and_load_round_trip(model_with_inputs, tmp_path):
    data = add_inputs(make_temperature())
    data["t2m"][-3:] = np.nan
    model_with_inputs.save(tmp_path / "model.fieldcast")
    loaded = fc.load(tmp_path / "model.fieldcast")
    xr.testing.assert_identical(loaded.predict(data.drop_vars("height")), model_with_inputs.predict(data))
    pd.testing.assert_frame_equal(loaded.summary(), model_with_inputs.summary())
    assert (loaded.plan, loaded.notes) == (model_with_inputs.plan, model_with_inputs.notes)


def test_longer_horizon_extends_forecast_autoregressively(basic_model):
    data = make_temperature()
    first, longer = basic_model.predict(data)["t2m"], basic_model.predict(data, horizon=8)["t2m"]
    second = basic_model.predict([data, first.reset_coords(drop=True)])["t2m"]
    assert len(longer) == 8
    np.testing.assert_allclose(longer[:6], np.concatenate([first, second]), atol=1e-3)
    np.testing.assert_array_equal(basic_model.predict(data, horizon=2)["t2m"], first[:2])


def test_quantiles_and_members_are_valid_and_reproducible(model, tmp_path):
    rain = np.maximum(generate_red_noise(120), 0) ** 2
    rain[:, 0, 0] = np.nan
    data = make_grid(rain, name="tp", units="mm")
    fitted, request = (
        fit_minimally(data, model, validation=0.15),
        {"quantiles": [0.9, 0.5, 0.1], "members": 5, "horizon": 5},
    )
    forecast = fitted.predict(data, **request)
    xr.testing.assert_identical(forecast["tp"], fitted.predict(data, horizon=5)["tp"])
    for name, dim in (("tp_quantile", "quantile"), ("tp_member", "member")):
        assert forecast[name].dims == (dim, "time", "lat", "lon")
        assert ((forecast[name] >= 0) == forecast["tp"].notnull()).all()
    assert forecast["tp_quantile"].diff("quantile").min() >= 0
    assert forecast["tp_member"].std("member").mean() > 0.3
    fitted.save(tmp_path / "model")
    xr.testing.assert_identical(fc.load(tmp_path / "model").predict(data, **request), forecast)


def test_out_of_core_record_gives_same_forecast(model, basic_model, monkeypatch):
    data = make_temperature()
    expected = basic_model.predict(data)
    monkeypatch.setattr("fieldcast.core.limits.MEMORY_VALUES", 0)
    monkeypatch.setattr("fieldcast.core.limits.CHUNK_VALUES", 1000)
    records, to_record = [], Schema.to_record

    def capture_record(*args, **kwargs):
        records.append(to_record(*args, **kwargs))
        return records[-1]

    monkeypatch.setattr(Schema, "to_record", capture_record)
    fitted = fit_float32(model, make_data_with_missing_steps())
    assert records
    assert all(record.load().is_out_of_core for record in records)
    xr.testing.assert_allclose(fitted.predict(data), expected, atol=2e-2, rtol=0)
