"""The compiled recursion against finite differences, and agreement between alternative estimation paths."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from support.fields import make_grid
from support.space_time import (
    fit_textbook_model,
    get_estimates,
    make_ring_weights,
    make_station_dataset,
    simulate_noise,
    simulate_starma,
)

from fieldcast.forecasters.starima.likelihood import Likelihood
from fieldcast.forecasters.starima.quadratic import invert_grams


@pytest.mark.parametrize("seasonal", [None, (1, 0, 0, 3), (0, 0, 1, 3), (1, 1, 1, 3)])
@pytest.mark.parametrize(
    ("covariance", "missing_fraction"), [("common", 0), ("common", 0.2), ("own", 0.2), ("full", 0)]
)
def test_adjoint_gradient_matches_finite_differences(missing_fraction, seasonal, covariance):
    rng = np.random.default_rng(0)
    datasets = [
        make_station_dataset(simulate_starma(150, 5, seed=seed, correlation=0.5), name)
        for seed, name in enumerate(["a", "b", "sun"])
    ]
    data = xr.merge(datasets, compat="override").where(rng.random((150, 5)) >= missing_fraction)
    model = fit_textbook_model(
        data, "starima", (2, 0, 1), seasonal_order=seasonal, target=["a", "b"], known="sun", spatial_order=2
    )
    structure = model.forecaster.forecaster._responses.structure
    likelihood = Likelihood(
        structure, structure.build_panel(structure.orders.difference_record(model.schema.to_record(data))), covariance
    )
    point, direction = rng.normal(0, 0.08, (2, 2, 5, len(structure.terms)))
    directional_derivative = np.vdot(likelihood.compute_loss(point)[1](), direction)
    difference = (
        likelihood.compute_loss(point + 1e-6 * direction)[0] - likelihood.compute_loss(point - 1e-6 * direction)[0]
    ) / 2e-6
    assert directional_derivative == pytest.approx(difference, rel=1e-5)


@given(st.integers(1, 6), st.integers(0, 1000))
def test_invert_grams_drops_collinear_term(width, seed):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(3, 30, width)) * 10 ** rng.uniform(-4, 4, width)
    repeated = np.concatenate([columns, 3 * columns[..., :1]], axis=-1)
    actual = invert_grams(repeated.swapaxes(1, 2) @ repeated)
    np.testing.assert_allclose(actual[:, :-1, :-1], np.linalg.inv(columns.swapaxes(1, 2) @ columns), rtol=1e-6)
    assert not actual[:, -1].any()


@pytest.mark.parametrize("order", [(1, 0, 0), (1, 0, 1)])
def test_float32_fit_with_sampled_initialization_matches_float64(order, monkeypatch):
    data = make_grid(simulate_starma(1200, 600, (0.4, 0.0), (-0.4, 0.0)).reshape(-1, 20, 30))
    exact = fit_textbook_model(data, "gstarima", order, penalty=0)
    monkeypatch.setattr("fieldcast.forecasters.starima.models._FLOAT32_MIN_VALUES", 0)
    monkeypatch.setattr("fieldcast.forecasters.starima.estimation._MAX_INITIAL_VALUES", 0)
    monkeypatch.setattr("fieldcast.core.limits.CHUNK_VALUES", 100_000)
    approximate = fit_textbook_model(data, "gstarima", order, penalty=0)
    assert np.abs((get_estimates(approximate) - get_estimates(exact)) / get_estimates(exact, "std_error")).mean() < 0.05
    np.testing.assert_allclose(get_estimates(approximate, "std_error"), get_estimates(exact, "std_error"), rtol=0.05)


def test_truncated_context_matches_full_history():
    values = simulate_starma(3000, 5, (0.2, 0.1), (0.9, 0.0))
    model = fit_textbook_model(values, "starima", (1, 0, 1))
    phi, theta = (
        np.eye(5) * own_coefficient + make_ring_weights(5) * spatial
        for own_coefficient, spatial in get_estimates(model).reshape(2, 2)
    )
    error = np.zeros(5)
    for step in range(1, len(values)):
        error = values[step] - phi @ values[step - 1] + theta @ error
    assert model.forecaster.context_length < 1000
    np.testing.assert_allclose(
        model.predict(make_station_dataset(values))["z"][0], phi @ values[-1] - theta @ error, atol=1e-8
    )


def test_recursion_restarts_for_each_clip():
    values = 0.9 ** np.arange(6)[:, None] * 50 * simulate_noise(40, 4)[:, None] + 1e-3 * simulate_noise(240, 4).reshape(
        40, 6, 4
    )
    clips = xr.DataArray(values.reshape(40, 6, 2, 2), dims=("sample", "time", "y", "x")).to_dataset(name="z")
    actual = get_estimates(fit_textbook_model(clips, "star", (1, 0, 0), history=2, horizon=2))
    np.testing.assert_allclose(actual, [[0.9, 0]], atol=1e-4)
