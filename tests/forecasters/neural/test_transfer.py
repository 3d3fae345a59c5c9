"""Fine-tuning a network on other data."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature
from support.space_time import make_station_dataset

import fieldcast as fc
from fieldcast.core.errors import DataError, OptionError
from fieldcast.forecasters import pipeline
from fieldcast.forecasters.registry import MODELS
from fieldcast.training.config import resolve_config
from fieldcast.training.data import load_training_data

QUICK = {"max_steps": 2, "validation": 0, "calibration": False}
NO_UPDATE = QUICK | {"max_steps": 1, "learning_rate": 1e-12}
NETWORK_ONLY = {"baseline": None, "climatology": False}


def get_networks(model):
    return pipeline.get_networks(model.forecaster)


def get_weights(model):
    return get_networks(model)[0].weights


def encode_inputs(model, data, origin):
    record = model.forecaster.transform(model.read(data).record)
    return get_networks(model)[0].encoding.encode_inputs(record, np.array([origin]), None)


def shift_longitude(data):
    return data.assign_coords(lon=data["lon"].copy(data=data["lon"].values + 40))


def with_fields(data, *names):
    for name in names:
        data = data.assign({name: data["t2m"].copy(data=generate_red_noise(len(data["time"]), seed=ord(name[0])))})
    return data


@cache
def fit_source_model():
    return fit_quickly(make_temperature(100), "mlp", width=8, calibration=False)


@pytest.mark.parametrize("model", [name for name, spec in MODELS.items() if spec.is_network])
def test_every_network_transfers_all_weights_to_another_grid(model):
    first = fit_quickly(make_temperature(30, (8, 8)), model, **QUICK, batch_size=2)
    data = make_temperature(30, (5, 11), seed=1)
    tuned = fc.fit(data, init=first, **NO_UPDATE, batch_size=2)
    before, after = (dict(get_networks(item)[0]._module.network.named_parameters()) for item in (first, tuned))
    torch.testing.assert_close(after, before, atol=1e-8, rtol=0)
    forecast = tuned.predict(data)["t2m"]
    assert forecast.shape == (3, 5, 11)
    assert np.isfinite(forecast).all()


def test_transferred_network_has_skill_on_another_grid_without_training():
    def make_advected_field(steps, shape, seed):
        strip = np.random.default_rng(seed).normal(size=(shape[0], steps + shape[1]))
        return make_grid(np.stack([strip[:, step : step + shape[1]] for step in range(steps)]))

    first = fc.fit(
        make_advected_field(200, (8, 8), 0), "unet", history=2, horizon=1, **NETWORK_ONLY, **QUICK | {"max_steps": 80}
    )
    data = shift_longitude(make_advected_field(60, (6, 14), 1))
    tuned = fc.fit(data.isel(time=slice(30)), init=first, **NO_UPDATE)
    assert fc.evaluate(tuned, data)["rmse"].iloc[0] < 0.7  # 1 with no skill


def test_source_weights_are_restored_if_fine_tuning_worsens_validation():
    tuned = fc.fit(
        make_temperature(100, seed=1), init=fit_source_model(), max_steps=3, learning_rate=30, calibration=False
    )
    np.testing.assert_array_equal(
        get_weights(tuned)["network.head.weight"], get_weights(fit_source_model())["network.head.weight"]
    )


def test_fine_tuned_model_is_reproducible_and_loads_without_its_source(tmp_path):
    data = shift_longitude(make_temperature(60, (3, 6), seed=1) + 20)
    fit_source_model().save(tmp_path / "source.fc")
    tuned = fc.fit(data, init=tmp_path / "source.fc", freeze=0.5, **QUICK)
    tuned.save(tmp_path / "tuned.fc")
    (tmp_path / "source.fc").unlink()
    loaded, forecast = fc.load(tmp_path / "tuned.fc"), tuned.predict(data)
    assert (loaded.name, loaded.history, loaded.horizon, loaded.plan["width"]) == ("mlp", 4, 3, 8)
    assert abs(forecast["t2m"].mean() - data["t2m"].mean()) < 8
    xr.testing.assert_equal(loaded.predict(data), forecast)
    xr.testing.assert_equal(fc.fit(data, init=fit_source_model(), **loaded.plan).predict(data), forecast)


def test_calendar_phases_are_independent_of_record_start():
    data = make_temperature(120)
    first = fit_quickly(data, "mlp", **NETWORK_ONLY, **QUICK)
    second = fc.fit(data.isel(time=slice(7, 40)), init=first, **QUICK)
    third = fc.fit(data.isel(time=slice(12, 40)), init=second, **QUICK)
    phases = encode_inputs(first, data, 30)[2]
    assert phases.shape[1] == 2
    for model, start in ((second, 7), (third, 12)):
        np.testing.assert_allclose(encode_inputs(model, data, 30 - start)[2], phases, atol=1e-5)


def test_static_mask_and_gap_channels_keep_their_indices():
    def with_static(data, **seeds):
        fields = {name: np.random.default_rng(seed).normal(size=(4, 5)) for name, seed in seeds.items()}
        return data.assign({name: (("lat", "lon"), values) for name, values in fields.items()})

    incomplete = with_static(make_temperature(40), height=1, slope=2)
    incomplete["t2m"][:, 0, 0], incomplete["t2m"][::5, 2, 2] = np.nan, np.nan
    first = fit_quickly(incomplete, "mlp", target="t2m", static=["height", "slope"], **NETWORK_ONLY, **QUICK)
    data = with_static(make_temperature(40), slope=3, soil=4)
    tuned = fc.fit(data, init=first, target="t2m", static=["slope", "soil"], **QUICK)
    history, _, static = encode_inputs(tuned, data, 20)
    slope = data["slope"].values.ravel()
    np.testing.assert_allclose(static[0], [0 * slope, (slope - slope.mean()) / slope.std(), 0 * slope + 1], atol=1e-5)
    assert history.shape[2] == 2
    assert not history[:, :, 1].any()
    assert "no input for soil" in " ".join(tuned.notes)
    assert "read height" in " ".join(tuned.notes)
    gappy = fc.fit(incomplete[["t2m"]], init=fit_source_model(), **QUICK)
    assert "no input for the mask, the gaps in t2m" in " ".join(gappy.notes)
    assert np.isfinite(gappy.predict(incomplete)["t2m"]).sum() == 3 * 19


def test_variables_are_matched_by_name():
    data = with_fields(make_temperature(40), "sun", "wind")
    first = fit_quickly(data, "mlp", target="t2m", covariates=["sun", "wind"], **NETWORK_ONLY, **QUICK)
    tuned = fc.fit(data, init=first, target="t2m", covariates=["wind", "sun"], **QUICK)
    np.testing.assert_array_equal(encode_inputs(tuned, data, 20)[0], encode_inputs(first, data, 20)[0])
    with pytest.raises(DataError, match="covariates: sun, wind; but this fit has: sun, rain"):
        fc.fit(data.rename(wind="rain"), init=first, target="t2m", covariates=["sun", "rain"])
    assert (
        "for air started from one of t2m"
        in fc.fit(make_temperature(40).rename(t2m="air"), init=fit_source_model(), **QUICK).notes[0]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "linear"}, "don't fit linear"),
        ({"width": 16}, "width=16 conflicts.*width=8"),
        ({"history": 5}, "history=5 conflicts"),
        ({"echoes": 24}, "echoes=.* conflicts"),
        ({"baseline": None}, "baseline=None conflicts"),
        ({"climatology": False}, "climatology=False conflicts"),
        ({"freeze": "hid"}, "Choose from: body, hidden, head, hidden.0"),
        ({"freeze": 2}, "from 0 to 1"),
        ({"init": 3}, "not a int"),
        ({"init": None, "freeze": "body"}, "there is none"),
    ],
)
def test_fine_tuning_rejects_invalid_options(options, message):
    with pytest.raises(OptionError, match=message):
        fc.fit(make_temperature(40), **{"init": fit_source_model()} | QUICK | options)


def test_fine_tuning_rejects_another_time_step_or_a_source_without_a_network():
    with pytest.raises(DataError, match="steps of 1 hour, but the data has steps of 1 day"):
        fc.fit(make_grid(generate_red_noise(40), freq="D"), init=fit_source_model())
    with pytest.raises(OptionError, match="only a network"):
        fc.fit(make_temperature(40), init=fit_quickly(make_temperature(40), "linear"))


@pytest.mark.parametrize(
    ("freeze", "frozen"),
    [("body", {"hidden.0", "hidden.1"}), (0.5, {"hidden.0"}), ("hidden.1,head", {"hidden.1", "head"})],
)
def test_freeze_keeps_only_the_selected_layers_unchanged(freeze, frozen):
    tuned = fc.fit(make_temperature(40, seed=1), init=fit_source_model(), freeze=freeze, **QUICK)
    for name, before in get_weights(fit_source_model()).items():
        is_frozen = any(name.startswith(f"network.{layer}.") for layer in frozen)
        assert np.array_equal(get_weights(tuned)[name], before) == is_frozen, name


def test_ensemble_networks_transfer_pairwise_and_a_new_objective_resets_the_head():
    first = fit_quickly(make_temperature(40), "mlp", ensemble=2, **QUICK)
    tuned = fc.fit(make_temperature(40, (3, 3)), init=first, objective="gaussian", freeze="body", **NO_UPDATE)
    for before, after in zip(get_networks(first), get_networks(tuned), strict=True):
        name = next(name for name in before.weights if "hidden" in name)
        np.testing.assert_array_equal(after.weights[name], before.weights[name])
        assert abs(after.weights["network.head.weight"]).max() < 1e-8
    assert "with a new head" in tuned.notes[0]


def test_leakage_across_calendars_is_compared_by_month():
    def make_daily_data(calendar, start, steps):
        return make_grid(
            generate_red_noise(steps), xr.date_range(start, periods=steps, calendar=calendar, use_cftime=True)
        )

    first, data = (
        fit_quickly(make_daily_data("360_day", "2001-01-01", 100), "mlp", **QUICK),
        make_daily_data("noleap", "2001-02-01", 120),
    )
    tuned = fc.fit(data.isel(time=slice(40)), init=first, **QUICK)
    assert fc.evaluate(tuned, data)["count"].iloc[0] == (31 - 2) * 20  # May alone


def test_flipped_grid_adds_an_orientation_note():
    data = make_temperature(40, (3, 7))
    notes = [
        fc.fit(item, init=fit_source_model(), **QUICK).notes for item in (data, data.isel(lat=slice(None, None, -1)))
    ]
    assert ["orientation" in " ".join(item) for item in notes] == [False, True]


def test_grid_weights_transfer_to_stations_unless_they_depend_on_edge_types():
    data = make_station_dataset(generate_red_noise(40, (7,))).assign_coords(
        time=pd.date_range("2021", periods=40, freq="h")
    )
    assert np.isfinite(fc.fit(data, init=fit_source_model(), **QUICK).predict(data).to_dataarray()).all()
    with pytest.raises(DataError, match="each type of edge"):
        fc.fit(data, init=fit_quickly(make_temperature(40), "s-rnn", **QUICK), **QUICK)


def test_grid_specific_custom_layer_is_reinitialized(tmp_path):
    class GridSpecificModule(torch.nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.mix = torch.nn.Conv2d(shapes.history * shapes.inputs, shapes.horizon, 1)
            self.offsets = torch.nn.Parameter(torch.zeros(shapes.grid))

        def forward(self, frames):
            return (self.mix(frames.flatten(1, 2)) + self.offsets)[:, :, None]

    fc.fit(make_temperature(40), GridSpecificModule, history=4, horizon=3, **QUICK).save(tmp_path / "own.fc")
    tuned = fc.fit(make_temperature(40, (3, 3)), GridSpecificModule, init=tmp_path / "own.fc", **QUICK)
    assert "reinitialized: module" in " ".join(tuned.notes)
    assert fc.fit(make_temperature(40), init=tuned, **QUICK).name == "own-network"


def test_evaluate_skips_steps_the_source_trained_on_at_the_same_locations(tmp_path, caplog):
    data = make_temperature(120).isel(lon=slice(3))
    intermediate = fc.fit(shift_longitude(data).isel(time=slice(30)), init=fit_source_model(), **QUICK)
    fc.fit(data.isel(time=slice(40)), init=intermediate, **QUICK).save(tmp_path / "tuned.fc")
    tuned = fc.load(tmp_path / "tuned.fc")
    assert fc.evaluate(tuned, data)["count"].iloc[0] == (120 - 100 - 2) * 12
    assert "60 forecasts are not scored" in caplog.text
    with pytest.raises(DataError, match="trained on all of these steps"):
        fc.evaluate(tuned, data.isel(time=slice(100)))
    unrelated_model = fc.fit(data.isel(time=slice(40)), init=fit_source_model(), unrelated=True, **QUICK)
    assert fc.evaluate(unrelated_model, data)["count"].iloc[0] == (120 - 40 - 2) * 12


def test_evaluate_warns_if_the_source_trained_on_the_same_steps_nearby(caplog):
    data = make_temperature(100, (4, 10)).isel(lon=slice(5, None))
    tuned = fc.fit(data.isel(time=slice(40)), init=fit_source_model(), **QUICK)
    assert fc.evaluate(tuned, data)["count"].iloc[0] == (100 - 40 - 2) * 20
    assert "at other locations" in caplog.text


def test_evaluate_skips_array_frames_the_source_trained_on():
    values = generate_red_noise(100).astype("float32")
    tuned = fc.fit(values[:30], init=fit_quickly(values[:80], "mlp", **QUICK), **QUICK)
    assert fc.evaluate(tuned, values)["count"].iloc[0] == (100 - 80 - 2) * 20


def test_leaked_holdout_is_rejected_and_leaked_validation_adds_a_note():
    with pytest.raises(DataError, match="init was trained on"):
        fc.forecast(make_temperature(100), init=fit_source_model(), **QUICK)
    assert fc.forecast(make_temperature(130), init=fit_source_model(), **QUICK).scores.model == "mlp"
    assert "too narrow" in " ".join(
        fc.fit(make_temperature(100), init=fit_source_model(), max_steps=1, calibration=False).notes
    )


def test_note_lists_constraints_that_are_not_inherited():
    first = fit_quickly(make_temperature(40), "mlp", bounds=(0, 400), conserve=True, velocity=(0.1, 0), **QUICK)
    notes = " ".join(fc.fit(make_temperature(40), init=first, conserve=False, **QUICK).notes)
    assert "fitted with bounds, velocity, which" in notes


def test_unset_roles_inherit_available_source_variables():
    data = with_fields(make_temperature(40), "u", "v")
    source = fit_quickly(data, "mlp", target="t2m", covariates="u", **QUICK)
    roles = load_training_data(data, resolve_config(None, {"init": source})).schema.roles
    assert (roles.targets, roles.covariates) == (("t2m",), ("u",))
    renamed = data.rename(t2m="air").drop_vars("v")
    roles = load_training_data(renamed, resolve_config(None, {"init": source})).schema.roles
    assert (roles.targets, roles.covariates) == (("air",), ("u",))
    with pytest.raises(fc.FieldcastError, match="covariates: u; but this fit has: v"):
        load_training_data(data, resolve_config(None, {"init": source, "covariates": "v"}))
