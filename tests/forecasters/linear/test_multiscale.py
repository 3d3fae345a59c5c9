"""Tests of each feature group of the multiscale regression, on a process that requires it."""

import numpy as np
import pytest
from support.fields import compute_rmse, generate_red_noise, make_grid

import fieldcast as fc
from fieldcast.forecasters.linear import multiscale
from fieldcast.forecasters.linear.group_ridge import fit_group_ridge

HOURS = np.arange(1500)[:, None, None]


def compute_holdout_rmse(data, model="multiscale", **options):
    default_options = {"history": 6, "horizon": 6, "calibration": False, "target": "t2m"}
    return compute_rmse(fc.fit(data.isel(time=slice(1100)), model, **default_options | options), data)


def test_multiscale_tracks_level_shift_after_fit():
    data = make_grid(generate_red_noise(1500, autocorrelation=0.3) + 3 * (HOURS >= 1000))
    data["t2m"][1000:1100] -= 3
    assert compute_holdout_rmse(data) < 0.75 * compute_holdout_rmse(data, anchored=False)


def test_multiscale_tracks_varying_daily_amplitude():
    size = 5 + 0.15 * generate_red_noise(1500, autocorrelation=0.998)
    data = make_grid(size * np.sin(2 * np.pi * HOURS / 24) + generate_red_noise(1500, autocorrelation=0.3, seed=1))
    assert compute_holdout_rmse(data) < 0.9 * compute_holdout_rmse(data, "linear")


def test_multiscale_fits_location_dependent_autocorrelation():
    data = make_grid(
        np.concatenate([generate_red_noise(1500, (2, 5), 0.9), generate_red_noise(1500, (2, 5), -0.9, seed=1)], axis=1)
    )
    assert (
        compute_holdout_rmse(data, horizon=1, history=1)
        < 1.1
        < 2
        < compute_holdout_rmse(data, "linear", horizon=1, history=1)
    )


def test_multiscale_uses_known_inputs_and_covariates():
    sun, wind = generate_red_noise(1500, autocorrelation=0, seed=1), generate_red_noise(1501, autocorrelation=0, seed=2)
    data = make_grid(2 * sun + 2 * wind[:-1] + 0.3 * generate_red_noise(1500, autocorrelation=0))
    data = data.assign(sun=data["t2m"].copy(data=sun), wind=data["t2m"].copy(data=wind[1:]))
    assert compute_holdout_rmse(data, known="sun", covariates="wind", horizon=1) == pytest.approx(0.3, rel=0.1)


def test_multiscale_trees_fit_nonlinear_dynamics():
    values = np.random.default_rng(0).normal(0, 0.2, (1500, 4, 5))
    for step in range(1, 1500):
        values[step] += np.cos(2.5 * values[step - 1])
    assert (
        compute_holdout_rmse(make_grid(values), trees=60, horizon=1)
        < 0.3
        < 0.4
        < compute_holdout_rmse(make_grid(values), horizon=1)
    )


def test_group_ridge_matches_least_squares_with_missing_targets():
    rng = np.random.default_rng(0)
    shared, by_lead = rng.normal(size=(3, 4000)), rng.normal(size=(1, 2, 4000))
    truth = np.array([[1, -2, 0.5], [0, 1, 3]]) @ shared + 2 * by_lead[0] + rng.normal(size=(2, 4000))
    truth[0, ::3] = np.nan
    for lead, weights in enumerate(fit_group_ridge(shared, by_lead, truth, np.zeros(4, int))):
        is_observed, design = ~np.isnan(truth[lead]), np.vstack([shared, by_lead[:, lead]]).T
        np.testing.assert_allclose(
            weights, np.linalg.lstsq(design[is_observed], truth[lead, is_observed])[0], atol=2e-3
        )


def test_empty_lead_features_do_not_read_uninitialized_memory(monkeypatch):
    data, original_concatenate = make_grid(generate_red_noise(60)), multiscale._concatenate_groups
    model = fc.fit(data, "multiscale", history=3, horizon=2, climatology=False, calibration=False)
    expected = model.predict(data)["t2m"]

    def concatenate_over_nan_buffer(inputs):
        shared, by_lead = original_concatenate(inputs)
        assert not by_lead.size
        return shared, np.ndarray(by_lead.shape, by_lead.dtype, np.full(1, np.nan, by_lead.dtype), strides=(0, 0, 0))

    monkeypatch.setattr(multiscale, "_concatenate_groups", concatenate_over_nan_buffer)
    np.testing.assert_array_equal(model.predict(data)["t2m"], expected)
