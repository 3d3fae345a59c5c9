"""Imputation with `fill`."""

import json
from functools import cache

import numpy as np
import pytest
import xarray as xr
from scipy.ndimage import gaussian_filter
from support.fields import fit_quickly, make_grid, make_temperature
from support.space_time import make_station_dataset, simulate_starma

import fieldcast as fc
from fieldcast.forecasters.neural.generative import GenerativeForecaster
from fieldcast.forecasters.pipeline import get_networks

TINY = {"width": 8, "depth": 1, "sampling_steps": 2, "draws": 2}


@cache
def make_cloudy_weather():
    """Return smooth drifting anomalies on a daily cycle, and a copy masked by clouds."""
    rng = np.random.default_rng(0)
    values = gaussian_filter(rng.normal(size=(840, 12, 12)), (0, 1.5, 1.5), mode="wrap")
    for step in range(1, len(values)):
        values[step] = 0.95 * np.roll(values[step - 1], 1, axis=1) + 0.3 * values[step]
    truth = make_grid(280 + 10 * values + 3 * np.sin(np.arange(840) * np.pi / 12)[:, None, None], units="K")
    clouds = gaussian_filter(rng.normal(size=values.shape), (0, 2, 2))
    return truth, truth.where(clouds < np.quantile(clouds, 0.75))


@cache
def fit_masked_model():
    data = make_temperature()
    data["t2m"][:, 0, 0] = np.nan
    return fit_quickly(data, "diffusion", **TINY)


def make_incomplete_data(dtype="float32"):
    data = make_temperature(30).astype(dtype).assign_attrs(title="A record")
    data["t2m"].values += 1e-9
    for index in (np.s_[:, 0, 0], np.s_[0, 1:3], np.s_[10], np.s_[20, 2, 3:], np.s_[29, 3]):
        data["t2m"][index] = np.nan
    return data


@pytest.mark.parametrize(("model", "baseline"), [("diffusion", "linear"), ("flow-matching", None)])
def test_fill_beats_temporal_interpolation_on_cloudy_data(model, baseline):
    options = {"width": 16, "depth": 1, "max_steps": 300, "learning_rate": 0.01, "calibration": False, "draws": 4}
    options |= {"batch_size": 8}
    fitted = fc.fit(
        make_cloudy_weather()[1].isel(time=slice(800)), model, history=2, horizon=2, baseline=baseline, **options
    )
    truth, cloudy = (item["t2m"][800:].copy() for item in make_cloudy_weather())
    cloudy[0, 4:8, 4:8], cloudy[20] = np.nan, np.nan
    filled = fc.fill(fitted, cloudy, members=1)
    interpolated = cloudy.interpolate_na("time", fill_value="extrapolate")

    def compute_rmse(field, steps=slice(None)):
        return float(np.sqrt(np.square(field - truth).where(cloudy.isnull())[steps].mean()))

    assert compute_rmse(filled["t2m"]) < 0.75 * compute_rmse(interpolated)
    skill = filled["t2m_filled"].attrs
    assert skill["fill_rmse"] == pytest.approx(compute_rmse(filled["t2m"]), rel=0.3)
    assert skill["interpolation_rmse"] == pytest.approx(compute_rmse(interpolated), rel=0.3)
    assert compute_rmse(filled["t2m"], 0) < compute_rmse(interpolated, 0)
    assert 1.1 < compute_rmse(filled["t2m_member"][0]) / compute_rmse(filled["t2m"]) < 1.8


def test_imputed_value_depends_on_the_past_and_on_steps_within_the_horizon():
    def impute_step_20(perturbed_step):
        data = make_incomplete_data()
        data["t2m"][perturbed_step] += 5
        return fc.fill(fit_masked_model(), data)["t2m"].values[20, 2, 3:]

    default = impute_step_20([])
    assert [(impute_step_20(step) != default).any() for step in (19, 20, 22, 23)] == [True, True, True, False]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fill_changes_only_missing_values(dtype):
    data = make_incomplete_data(dtype)
    filled, is_missing = fc.fill(fit_masked_model(), data, members=2), data["t2m"].isnull()
    xr.testing.assert_identical(data, make_incomplete_data(dtype))
    xr.testing.assert_identical(filled[["t2m"]].where(~is_missing), data)
    xr.testing.assert_equal(filled["t2m_member"].isel(member=1, drop=True).where(~is_missing), data["t2m"])
    is_missing[:, 0, 0] = False
    np.testing.assert_array_equal(filled["t2m_filled"], is_missing)
    assert filled["t2m"].dtype == dtype
    assert filled["t2m"].isnull().sum() == filled["t2m"][:, 0, 0].isnull().sum() == 30
    assert (abs(filled["t2m"].values[is_missing] - make_temperature(30)["t2m"].values[is_missing]) < 8).all()
    np.testing.assert_array_equal(abs(filled["t2m_member"].diff("member")[0]) > 0, is_missing)


def test_seed_affects_only_members():
    first, repeated, other = (
        fc.fill(fit_masked_model(), make_incomplete_data(), members=1, seed=seed) for seed in (0, 0, 1)
    )
    xr.testing.assert_identical(first, repeated)
    xr.testing.assert_identical(first["t2m"], other["t2m"])
    assert not first["t2m_member"].equals(other["t2m_member"])


def test_fill_preserves_dimension_order_and_extent():
    def reorder_grid(data):
        wider = data.reindex(lon=[*data["lon"].values, 0.25])
        return wider.isel(lat=slice(None, None, -1)).transpose("time", "lon", "lat")

    filled = fc.fill(fit_masked_model(), reorder_grid(make_incomplete_data()))["t2m"]
    xr.testing.assert_equal(
        filled.transpose("time", "lon", "lat"), reorder_grid(fc.fill(fit_masked_model(), make_incomplete_data())["t2m"])
    )


def test_fill_inserts_missing_steps_up_to_max_gap(caplog):
    data = make_incomplete_data()
    xr.testing.assert_identical(fc.fill(fit_masked_model(), data.drop_isel(time=10)), fc.fill(fit_masked_model(), data))
    split = data.drop_isel(time=range(10, 20))
    filled = fc.fill(fit_masked_model(), split)
    assert "max_gap=7" in caplog.text
    xr.testing.assert_identical(filled["time"], split["time"])
    xr.testing.assert_identical(
        filled["t2m"][10:], fc.fill(fit_masked_model(), split.isel(time=slice(10, None)))["t2m"]
    )
    assert fc.fill(fit_masked_model(), split, max_gap=10).sizes["time"] == 30


def test_fill_runs_the_model_only_on_incomplete_steps(monkeypatch):
    calls, original_method = [], GenerativeForecaster.predict_distribution
    monkeypatch.setattr("fieldcast.inference.imputation._VALIDATION_SAMPLE_COUNT", 0)
    monkeypatch.setattr(
        GenerativeForecaster, "predict_distribution", lambda *args: calls.extend(args[2]) or original_method(*args)
    )
    fc.fill(fit_masked_model(), make_incomplete_data())
    assert not fc.fill(fit_masked_model(), make_temperature(), members=2)["t2m_filled"].any()
    assert calls == [0, 10, 20, 29]


def test_fill_supports_levels_directions_bounds_and_calendars():
    rng, times = np.random.default_rng(0), xr.date_range("2001-01-01", periods=60, calendar="360_day")
    data = make_grid(rng.normal(size=(60, 4, 5)).clip(min=0), times, "tp", units="mm")
    data["wind"] = data["tp"].copy(data=rng.normal(0, 5, (60, 4, 5)) % 360)
    data["wind"].attrs = {"standard_name": "wind_from_direction", "units": "degree"}
    data["t"] = (data["tp"].drop_attrs(deep=False) + xr.DataArray([250, 280], {"level": [500, 850]})).transpose(
        "time", "level", ...
    )
    model = fit_quickly(data, "flow-matching", target=["wind", "t", "tp"], **TINY)
    data["wind"][5, 1], data["t"][6, 1, 2], data["tp"][7] = np.nan, np.nan, np.nan
    filled = fc.fill(model, data.drop_isel(time=30), members=1)
    np.testing.assert_array_equal(filled["time"], times)
    assert [filled[f"{name}_filled"].sum() for name in ("wind", "t", "tp")] == [25, 45, 40]
    assert (np.cos(np.radians(filled["wind"])) > 0.8).all()
    assert (abs(filled["t"].sel(level=850) - 280) < 5).all()
    assert filled["tp_member"].min() == 0


def test_clips_are_filled_independently():
    clips = xr.DataArray(
        make_temperature(96)["t2m"].values.reshape(12, 8, 4, 5), dims=("sample", "time", "y", "x"), name="v"
    )
    model = fit_quickly(clips, "diffusion", **TINY)
    clips[1, 0, 1], clips[0, 7, 2] = np.nan, np.nan
    filled = fc.fill(model, clips, members=1)
    assert filled["v_member"].dims == ("sample", "member", "time", "y", "x")
    np.testing.assert_allclose(filled["v"][1], fc.fill(model, clips[1])["v"], atol=1e-4)


def test_fill_supports_stations_with_an_unbounded_context_baseline():
    """The network is almost untrained, so the imputed values follow the baseline's one-step forecast."""
    levels = 100.0 * np.arange(5)
    truth = levels + simulate_starma(300, 5, phi=(0.9, 0))
    values = truth.copy()
    model = fit_quickly(make_station_dataset(truth), "diffusion", baseline="gstarima", **TINY)
    missing_steps = np.arange(50, 300, 50)
    values[0, 1], values[missing_steps, 1:] = np.nan, np.nan
    filled = fc.fill(model, make_station_dataset(values))["z"].values
    np.testing.assert_allclose(filled[~np.isnan(values)], truth[~np.isnan(values)])
    assert filled[0, 1] == pytest.approx(levels[1], abs=3)
    expected_anomalies = 0.9 * (truth - levels)[missing_steps - 1, 1:]
    errors = (filled - levels)[missing_steps, 1:] - expected_anomalies
    assert np.linalg.norm(errors) < 0.3 * np.linalg.norm(expected_anomalies)


def test_fill_rejects_invalid_arguments(monkeypatch):
    for model, data, options, message in [
        (fit_quickly(make_temperature(), "linear"), make_incomplete_data(), {}, "diffusion"),
        (
            fit_quickly(make_temperature(), "diffusion", fill_share=0, **TINY),
            make_incomplete_data(),
            {},
            "fill_share=0",
        ),
        (fit_masked_model(), make_incomplete_data() * np.nan, {}, "Every value"),
        (fit_masked_model(), make_incomplete_data(), {"members": -1}, "members"),
        (fit_masked_model(), make_incomplete_data(), {"member": 2}, "member"),
    ]:
        with pytest.raises(fc.FieldcastError, match=message):
            fc.fill(model, data, **options)
    monkeypatch.setattr("fieldcast.inference.imputed_dataset._MAX_VALUES", 1000)
    with pytest.raises(fc.FieldcastError, match="limit"):
        fc.fill(fit_masked_model(), make_incomplete_data(), members=1)


def test_fill_command_writes_imputed_data(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit_masked_model().save("m.fieldcast")
    make_incomplete_data().to_netcdf("in.nc")
    printed = command_line("fill m.fieldcast in.nc -o out.nc --members 2 --json")
    assert json.loads(printed.out)["filled"] == {"t2m": 36}
    with xr.open_dataset("out.nc") as written:
        expected = fc.fill(fit_masked_model(), make_incomplete_data(), members=2)
        for name in expected:
            np.testing.assert_array_equal(written[name], expected[name])
    for output in ("out.csv", "out.zarr"):
        assert "36 values of t2m" in command_line(f"fill m.fieldcast in.nc -o {output}").out
    assert (
        "interpolation in time"
        in command_line("fill m.fieldcast in.nc -o few.nc --sampler ddpm --sampling-steps 1 --draws 4").out
    )
    assert "one of the inputs" in command_line("fill m.fieldcast in.nc -o in.nc", 2).err


def test_fill_warns_if_worse_than_interpolation(caplog):
    data = make_grid(280 + np.arange(30.0)[:, None, None] * np.ones((4, 5)), units="K")
    data["t2m"][10, 1] = np.nan
    skill = fc.fill(fit_masked_model(), data)["t2m_filled"].attrs
    assert skill["interpolation_rmse"] < 1e-4 < skill["fill_rmse"]
    assert "worse than interpolation" in caplog.text


def test_members_alternate_between_ensemble_networks(monkeypatch):
    model = fit_quickly(make_temperature(), "diffusion", ensemble=2, calibration=False, max_steps=2, **TINY)
    calls, original_method = [], GenerativeForecaster.predict_distribution
    monkeypatch.setattr(
        GenerativeForecaster, "predict_distribution", lambda *args: calls.append(args) or original_method(*args)
    )
    fc.fill(
        model, make_incomplete_data().isel(time=[10]).combine_first(make_temperature(12).isel(time=[9, 11])), members=3
    )
    first, second = get_networks(model.forecaster)
    assert [network for network, *_, request, _baseline in calls if request.members] == [first, second, first]


def test_fill_applies_sampling_options():
    """Compare members, since the noise cancels in a barely trained model's mean for any sampler."""
    choices = {}, {"sampling_steps": 2}, {"sampling_steps": 3}
    default, same, other = (
        fc.fill(fit_masked_model(), make_incomplete_data(), members=1, **item)["t2m_member"] for item in choices
    )
    assert default.equals(same)
    assert not default.equals(other)
