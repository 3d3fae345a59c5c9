"""Tests of motion estimation and the optical flow forecaster."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from support.fields import fit_quickly, make_grid, make_record

import fieldcast as fc
from fieldcast.core.context import FitContext
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.optical_flow import OpticalFlowForecaster, estimate_motion

NON_PERIODIC = (False, False)


def simulate_showers(side=96, size=3, seed=0):
    """Return a periodic, heavy-tailed field in which half of the cells are zero."""
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(side, side)), size, mode="wrap")
    return np.maximum(smooth / smooth.std(), 0) ** 2


def translate_field(field, velocity, steps=12):
    frames = [ndimage.shift(field, step * np.array(velocity), order=1, mode="grid-wrap") for step in range(steps)]
    return np.array(frames, np.float32)


def make_rain_data(frames, name="tp"):
    return make_grid(frames, name=name, freq="5min", units="mm")


def predict_frames(frames, **options):
    data = make_rain_data(frames)
    return fit_quickly(data, "optical-flow", **options).predict(data)["tp"].values


def compute_normalized_rmse(predicted, truth):
    """Return the RMSE divided by the standard deviation of `truth`."""
    return np.sqrt(np.mean((predicted - truth) ** 2)) / truth.std()


@pytest.mark.parametrize("velocity", [(0.4, -0.7), (2.5, 1), (-5, 9)])
def test_motion_recovers_translation_including_dry_cells(velocity):
    motion = estimate_motion(translate_field(simulate_showers(), velocity, 4)[None], 12, NON_PERIODIC)[0]
    assert np.abs(motion - np.array(velocity)[:, None, None]).mean() < 0.05


def test_rotation_is_recovered_and_extrapolated():
    frames = np.array(
        [ndimage.rotate(simulate_showers(), 3 * step, reshape=False, mode="grid-wrap") for step in range(18)]
    )
    frames = frames.clip(0).astype(np.float32)
    y, x = np.indices((96, 96)) - 47.5
    cos, sin, inside = np.cos(np.radians(3)), np.sin(np.radians(3)), np.hypot(y, x) < 36
    expected = np.stack([y - (cos * y + sin * x), x - (cos * x - sin * y)])
    assert np.abs(estimate_motion(frames[None, :4], 12, NON_PERIODIC)[0] - expected)[:, inside].mean() < 0.2
    assert compute_normalized_rmse(predict_frames(frames[:12], horizon=6)[-1][inside], frames[-1][inside]) < 0.35


def test_motion_is_robust_to_stationary_intense_cell():
    frames = translate_field(simulate_showers(), (0, 2), 4)
    frames += 300 * np.exp(-np.sum((np.indices((96, 96)) - 20) ** 2, axis=0) / 8)
    assert abs(np.median(estimate_motion(frames[None], 12, NON_PERIODIC)[0, 1]) - 2) < 0.1


def test_motion_is_invariant_to_units():
    frames = translate_field(simulate_showers(48), (1, 2), 4)[None]
    np.testing.assert_allclose(
        estimate_motion(frames / 1e4, 9, NON_PERIODIC), estimate_motion(frames + 5, 9, NON_PERIODIC), atol=0.01
    )


def test_long_leads_stay_sharp_and_inflow_repeats_edge():
    frames = translate_field(simulate_showers(), (0, 2.5), 20)
    predicted = predict_frames(frames[:12], horizon=8)[-1]
    assert compute_normalized_rmse(predicted[:, 20:], frames[-1, :, 20:]) < 0.1
    assert compute_normalized_rmse(predicted[:, 5], frames[11, :, 0]) < 0.15
    assert predicted.min() >= 0


def test_advection_wraps_around_periodic_axis():
    frames = translate_field(simulate_showers(48), (0, 3), 15)
    record, model = make_record(make_rain_data(frames)), OpticalFlowForecaster()
    record = replace(record, geometry=replace(record.geometry, periodic_axes=(False, True)))
    model.fit(record, ForecastTask(4, 3), FitContext())
    assert (
        compute_normalized_rmse(model.predict(record, record.time_indices[12:13]).reshape(3, 48, 48), frames[12:])
        < 0.05
    )


def test_missing_cells_are_imputed_by_advection():
    frames = translate_field(simulate_showers(), (0, 2), 15)
    observed = np.where(np.random.default_rng(0).random((12, 96, 96)) < 0.1, np.nan, frames[:12])
    observed[:, :10], observed[-1, 40:70] = np.nan, np.nan
    predicted = predict_frames(observed)
    assert np.isnan(predicted[:, :10]).all()
    assert compute_normalized_rmse(predicted[:, 12:, 12:], frames[12:, 12:, 12:]) < 0.1


def test_targets_have_separate_motion_and_may_be_missing():
    east, south = (
        translate_field(simulate_showers(48), (0, 2), 15),
        translate_field(simulate_showers(48, seed=1), (2, 0), 15),
    )
    data = make_rain_data(east[:12]).merge(make_rain_data(south[:12], "snow"))
    model = fit_quickly(data, "optical-flow", target=["tp", "snow"], history=6)
    predicted = model.predict(data)
    for name, truth in {"tp": east, "snow": south}.items():
        assert compute_normalized_rmse(predicted[name].values[:, 8:, 8:], truth[12:, 8:, 8:]) < 0.1
    data["snow"][-4:] = np.nan
    np.testing.assert_array_equal(model.predict(data)["snow"][-1], south[7])


def test_single_history_step_gives_persistence():
    frames = translate_field(simulate_showers(24), (0, 2))
    np.testing.assert_array_equal(predict_frames(frames, history=1), frames[[-1, -1, -1]])
    assert "persistence" in fit_quickly(make_rain_data(frames), "optical-flow", history=1).notes[0]


def test_forecast_of_sudden_rain_stays_in_range():
    frames = np.zeros((12, 32, 32))
    frames[-1, 10, 10] = 50
    predicted = predict_frames(frames)
    assert 0 <= predicted.min() <= predicted.max() <= 50


def test_optical_flow_works_as_network_baseline():
    frames = translate_field(simulate_showers(24), (0, 1), 33)
    data = make_rain_data(frames[:30])
    model = fit_quickly(data, "mlp", baseline="optical-flow", climatology=False, motion_steps=3, learning_rate=1e-6)
    assert compute_normalized_rmse(model.predict(data)["tp"].values[..., 4:], frames[30:, :, 4:]) < 0.1


@pytest.mark.parametrize(
    ("path", "name", "lead"),
    [("radar_bom_brisbane_20201031/*_0[0-6]????.*", "precipitation", 3), ("radar_knmi_20100826.nc", "precip", 6)],
)
def test_optical_flow_outperforms_persistence_on_radar_at_30_minutes(real_data, path, name, lead):
    data = fc.read(real_data / "grids" / path, variables=name).thin(y=2, x=2)
    model = fc.fit(data.isel(time=slice(16)), "optical-flow", history=4, horizon=lead, calibration=False)
    scores = fc.evaluate(model, data).loc[name][["rmse", "mae"]]
    assert (scores.loc["optical-flow", lead] < 0.85 * scores.loc["persistence", lead]).all()
