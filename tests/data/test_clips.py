"""Tests of collections of clips, arrays without dates, and variables with channels."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.fields import fit_minimally, fit_quickly, generate_red_noise, make_record, make_temperature

import fieldcast as fc
from fieldcast.forecasters.registry import MODELS


def make_clips(count=12, seed=0):
    """Return clips with distinct mean levels, so that a window spanning two clips is detectable."""
    rng = np.random.default_rng(seed)
    values = (
        100 * rng.normal(size=(count, 1, 2, 1, 1))
        + np.arange(8)[:, None, None, None]
        + rng.normal(size=(count, 1, 2, 4, 5))
    )
    return xr.DataArray(
        values.astype("float32"), {"channel": ["u", "v"]}, ("sample", "time", "channel", "y", "x"), "flow"
    )


def test_windows_do_not_cross_clips():
    record = make_record(make_clips())
    origins = record.find_origins(4, 3)
    assert len(origins) == 12 * 2
    windows = np.concatenate([record.read_history(origins, 4), record.read_targets(origins, 3)], axis=1)
    np.testing.assert_allclose(np.diff(windows, axis=1), 1, atol=1e-3)


@pytest.mark.parametrize("model", [name for name in MODELS if name != "seasonal-naive"])
def test_clip_forecast_is_independent_of_other_clips(model):
    fitted, new = fit_minimally(make_clips(), model), make_clips(3, seed=1)
    forecast = fitted.predict(new, horizon=5)["flow"]
    assert dict(forecast.sizes) == {"sample": 3, "time": 5, "channel": 2, "y": 4, "x": 5}
    np.testing.assert_allclose(forecast[1], fitted.predict(new[1], horizon=5)["flow"], atol=1e-3)


@pytest.mark.parametrize("model", ["linear", "gstarima", "convlstm", "diffusion"])
def test_batched_clip_forecasts_match_sequential_rollout(model):
    fitted, new = fit_quickly(make_clips(), model), make_clips(3, seed=1)
    rolled = fitted.predict(new, horizon=fitted.horizon + 1)["flow"]
    for horizon in (1, fitted.horizon):
        np.testing.assert_allclose(fitted.predict(new, horizon=horizon)["flow"], rolled[:, :horizon], atol=1e-3)


def test_evaluate_scores_only_unseen_clips():
    data = make_clips()
    model = fit_quickly(data[:9], "persistence")
    for later in (data, data[9:], data[::-1]):
        scores = fc.evaluate(model, later).loc["flow[channel=v]"]
        np.testing.assert_allclose(scores["mae"], [1, 2, 3], atol=1e-3)
        assert (scores["count"] == 3 * 2 * 20).all()
    with pytest.raises(fc.FieldcastError, match="nothing to score"):
        fc.evaluate(model, data[:9])


def test_forecast_holds_out_entire_clips():
    result = fc.forecast(make_clips(20), "mslkstnet", max_steps=2)
    assert result.scores.forecasts == 3
    assert result.forecast.sizes["sample"] == 20


def test_fit_rejects_clips_shorter_than_window():
    with pytest.raises(fc.FieldcastError, match="The clips have 8 steps"):
        fc.fit(make_clips(), "linear", history=6, horizon=6)


def test_undated_array_forecast_is_independent_of_start():
    values = generate_red_noise(300) + np.arange(300)[:, None, None] / 10
    model = fit_quickly(values, "linear")
    np.testing.assert_allclose(model.predict(values[-24:])["value"], model.predict(values)["value"], atol=1e-4)


def test_evaluate_scores_only_unseen_frames_of_array():
    values = generate_red_noise(400)
    model = fit_quickly(values[100:300], "linear")
    expected = fc.evaluate(model, values[296:])
    assert (expected["count"] == 98 * 20).all()
    pd.testing.assert_frame_equal(fc.evaluate(model, values), expected, rtol=1e-4)
    assert (fc.evaluate(model, values[300:])["count"] == 94 * 20).all()
    with pytest.raises(fc.FieldcastError, match="nothing to score"):
        fc.evaluate(model, values[:300])


def test_levels_round_trip_through_channels():
    data = xr.concat([make_temperature(seed=1), make_temperature(seed=2) - 30], pd.Index([850, 500], name="level"))
    model = fit_quickly(data.transpose("time", "lat", "lon", "level"), "persistence")
    forecast = model.predict(data.sortby("level"))["t2m"]
    assert forecast.dims == ("time", "level", "lat", "lon")
    np.testing.assert_array_equal(forecast["level"], [850, 500])
    np.testing.assert_array_equal(forecast[0], data["t2m"][:, -1])


def test_overlapping_clips_are_scored_only_on_unseen_frames():
    frames = generate_red_noise(260)
    overlapping = xr.DataArray(
        [frames[start : start + 10] for start in range(0, 250, 2)], dims=("sample", "time", "y", "x")
    )
    # 19 clips are held out, and the first two forecast frames that end the training clips.
    assert fc.forecast(overlapping, "linear", history=5, horizon=5).scores.forecasts == 17
    with pytest.raises(fc.FieldcastError, match="nothing to score"):
        fc.evaluate(fc.fit(overlapping, "linear", history=5, horizon=5), overlapping)


def test_missing_first_frame_does_not_leak_training_frames():
    values = generate_red_noise(400)
    values[0] = np.nan
    with pytest.raises(fc.FieldcastError, match="nothing to score"):
        fc.evaluate(fit_quickly(values[200:], "linear"), values)
