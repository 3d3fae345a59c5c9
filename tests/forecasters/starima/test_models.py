"""The STARIMA family against simulations of known truth, ordinary least squares and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.ndimage import gaussian_filter
from scipy.sparse import csr_array
from statsmodels.tsa.arima.model import ARIMA
from support.fields import make_grid
from support.space_time import (
    build_lag_matrix,
    fit_textbook_model,
    get_estimates,
    make_ring_weights,
    make_station_dataset,
    simulate_arma,
    simulate_noise,
    simulate_starma,
)

import fieldcast as fc
from fieldcast.core.prediction import PredictionRequest
from fieldcast.forecasters.starima.structure import ModelStructure

LEVELS = [0.025, 0.975]


def make_rook_weights(rows, columns, mask=None):
    y, x = np.divmod(np.arange(rows * columns), columns)
    adjacency = (abs(y[:, None] - y) + abs(x[:, None] - x) == 1) * (1.0 if mask is None else mask.ravel())
    return adjacency / adjacency.sum(axis=1, keepdims=True).clip(min=1)


def compute_spectral_radius(model, weights, term):
    """Return the spectral radius of the companion matrix built from the `term` rows of the model's summary."""
    table, size = model.summary().query("term == @term"), len(weights)
    blocks = np.zeros((table["lag"].max(), size, size))
    for (lag, spatial), rows in table.groupby(["lag", "spatial_lag"]):
        blocks[lag - 1] += rows["estimate"].to_numpy()[:, None] * (weights if spatial else np.eye(size))
    return abs(
        np.linalg.eigvals(np.vstack([np.hstack(blocks), np.eye(size * (len(blocks) - 1), size * len(blocks))]))
    ).max()


def test_gstar_equals_least_squares_at_each_cell_of_masked_grid():
    mask = np.random.default_rng(0).random((9, 14)) > 0.1
    weights = make_rook_weights(9, 14, mask)
    values = simulate_arma(
        simulate_noise(500, 126) * mask.ravel(), {1: build_lag_matrix(0.4, 0.3 * mask.ravel(), weights)}
    )
    data = make_grid(values.reshape(-1, 9, 14)).where(xr.DataArray(mask, dims=("lat", "lon")))
    values = data["t2m"].fillna(0).values.reshape(len(values), -1).astype(float)
    model = fit_textbook_model(data, "gstar", (2, 0, 0), spatial_order=(1, 0))
    regressors = np.stack([values[1:-1], values[1:-1] @ weights.T, values[:-2]], axis=-1)
    expected = [np.linalg.lstsq(regressors[:, cell], values[2:, cell])[0] for cell in np.flatnonzero(mask)]
    np.testing.assert_allclose(get_estimates(model), expected, atol=1e-9)
    first = model.summary().iloc[:3]
    assert first[["term", "lag", "spatial_lag"]].values.tolist() == [["ar", 1, 0], ["ar", 1, 1], ["ar", 2, 0]]
    assert first["lat"].eq(55).all()


@pytest.mark.parametrize("method", ["ls", "ml"])
@pytest.mark.parametrize("model", ["starima", "gstarima"])
def test_fit_recovers_coefficients_with_nominal_coverage(model, method):
    truth = np.array([0.4, 0.3, -0.3, -0.2])
    scores = []
    for seed in range(25 if model == "gstarima" else 120):
        values = simulate_starma(1000 if model == "gstarima" else 300, 8, truth[:2], truth[2:], seed, correlation=0.5)
        table = fit_textbook_model(values, model, (1, 0, 1), method=method).summary()
        assert not table["penalised"].any()
        actual, errors = (table[column].to_numpy().reshape(-1, len(truth)) for column in ("estimate", "std_error"))
        scores.append((actual - truth) / errors)
    assert 0.93 <= np.mean(np.abs(scores) < 1.96) <= 0.97
    assert np.abs(np.mean(scores, axis=(0, 1))).max() < 0.3


def test_gstarima_recovers_per_location_coefficients():
    truth = np.array([0.4, 0.2, -0.4, -0.2]) + np.random.default_rng(1).uniform(-0.2, 0.2, (6, 4))
    values = simulate_starma(20_000, 6, truth.T[:2], truth.T[2:])
    np.testing.assert_allclose(get_estimates(fit_textbook_model(values, "gstarima", (1, 0, 1))), truth, atol=0.05)


def test_maximum_likelihood_beats_least_squares_with_correlated_errors():
    simulations = [simulate_starma(200, 8, seed=seed, correlation=0.8) for seed in range(20)]
    errors = {
        method: np.mean(
            [
                (get_estimates(fit_textbook_model(values, "gstar", (1, 0, 0), method=method)) - [0.5, 0.3]) ** 2
                for values in simulations
            ]
        )
        for method in ("ls", "ml")
    }
    assert errors["ml"] < 0.6 * errors["ls"]


@pytest.mark.parametrize(
    ("order", "seasonal", "ar", "ma"),
    [
        ((2, 0, 0), None, {1: 0.5, 2: -0.3}, {}),
        ((1, 0, 1), None, {1: 0.7}, {1: -0.4}),
        ((1, 1, 2), None, {1: 1.5, 2: -0.5}, {1: -0.3, 2: 0.2}),
        ((1, 0, 0), (1, 0, 0, 4), {1: 0.5, 4: 0.6, 5: -0.3}, {}),
        ((0, 1, 1), (0, 1, 1, 4), {1: 1, 4: 1, 5: -1}, {1: 0.4, 4: 0.6, 5: -0.24}),
    ],
)
def test_single_location_fit_matches_statsmodels(order, seasonal, ar, ma):
    values = simulate_arma(
        simulate_noise(2100, 1),
        *({lag: np.array([[coefficient]]) for lag, coefficient in polynomial.items()} for polynomial in (ar, ma)),
    )
    model = fit_textbook_model(values, "gstarima", order, seasonal_order=seasonal, spatial_order=0)
    reference = ARIMA(values[:, 0], order=order, seasonal_order=seasonal or (0, 0, 0, 0), trend="n").fit()
    table = model.summary()
    names = [f"{term[-2:]}.{'S.' * ('seasonal' in term)}L{lag}" for term, lag in table[["term", "lag"]].values]
    rows = [reference.param_names.index(name) for name in names]
    signs = np.where(table["term"].str.endswith("ma"), -1, 1)
    np.testing.assert_allclose(signs * table["estimate"], reference.params[rows], atol=0.01)
    np.testing.assert_allclose(table["std_error"], reference.bse[rows], rtol=0.1)
    forecast, expected = (
        model.predict(make_station_dataset(values), horizon=10, quantiles=LEVELS),
        reference.get_forecast(10),
    )
    np.testing.assert_allclose(forecast["z"][:, 0], expected.predicted_mean, atol=0.05)
    np.testing.assert_allclose(
        np.ptp(forecast["z_quantile"].values[..., 0], axis=0), np.ptp(expected.conf_int(), 1), rtol=0.02
    )


@pytest.mark.parametrize("location_count", [6, 300])
def test_interval_width_matches_impulse_response_variance(location_count):
    """Above 256 series, the covariance is represented by sampled error fields."""
    phi, theta, weights = (0.3, 0.55), (-0.3, 0.2), make_ring_weights(location_count)
    values = simulate_starma(1500, location_count, phi, theta, correlation=0.6).cumsum(axis=0)
    model = fit_textbook_model(values, "starima", (1, 1, 1), weights=csr_array(weights))
    width = np.ptp(
        model.predict(make_station_dataset(values), horizon=12, quantiles=LEVELS)["z_quantile"].values, axis=0
    )
    ar = build_lag_matrix(*phi, weights)
    responses = [
        np.eye(location_count),
        *(np.linalg.matrix_power(ar, k) @ (ar - build_lag_matrix(*theta, weights)) for k in range(11)),
    ]
    variance = np.cumsum(
        [
            np.diag(response @ (0.6 + 0.4 * np.eye(location_count)) @ response.T)
            for response in np.cumsum(responses, axis=0)
        ],
        axis=0,
    )
    np.testing.assert_allclose(width.mean(axis=1), 2 * 1.96 * np.sqrt(variance.mean(axis=1)), rtol=0.08)


@pytest.mark.parametrize("options", [{"order": (1, 0, 1), "climatology": False}, {}])
def test_forecast_intervals_have_nominal_coverage(options):
    values = simulate_starma(4000, 10, (0.4, 0.4), (-0.3, -0.2), correlation=0.3)
    data = make_station_dataset(values)
    model = fc.fit(data.isel(time=slice(1500)), "gstarima", weights=make_ring_weights(10), horizon=6, **options)
    record, origins = model.schema.to_record(data), np.arange(1500, 3990)
    errors = record.read_targets(origins, 6) - model.forecaster.predict(record, origins)
    low, high = model.forecaster.predict_distribution(
        record, origins, PredictionRequest(tuple(LEVELS), horizon=6)
    ).offsets
    covered = ((low < errors) & (errors < high)).mean(axis=(0, 2, 3))
    assert ((covered >= 0.93) & (covered <= 0.97)).all()


def test_interval_widens_at_station_with_missing_recent_values():
    values = simulate_starma(500, 6, (0.8, 0.1))
    model = fit_textbook_model(values, "star", (1, 0, 0))
    before = model.predict(make_station_dataset(values), quantiles=LEVELS)["z_quantile"].diff("quantile")[0]
    values[-3:, 2] = np.nan
    after = model.predict(make_station_dataset(values), quantiles=LEVELS)["z_quantile"].diff("quantile")[0]
    np.testing.assert_allclose(after[0, 2], before[3, 2])
    np.testing.assert_allclose(after[:, 3], before[:, 3])


def test_garch_widens_intervals_after_large_errors():
    errors, variance = simulate_noise(4100, 6), np.ones(6)
    for step in range(1, len(errors)):
        variance = 0.05 + 0.15 * errors[step - 1] ** 2 + 0.8 * variance
        errors[step] *= np.sqrt(variance)
    values = simulate_arma(errors, {1: build_lag_matrix(0.5, 0.2, make_ring_weights(6))})
    model = fit_textbook_model(values, "star", (1, 0, 0), garch=True)
    np.testing.assert_allclose(get_estimates(model), [[0.5, 0.2, 0.15, 0.8]], atol=0.03)
    record, origins = model.schema.to_record(make_station_dataset(values)), np.arange(100, 3990)
    absolute_errors = abs(record.read_targets(origins, 4) - model.forecaster.predict(record, origins))
    half_width = model.forecaster.predict_distribution(record, origins, PredictionRequest((0.975,), horizon=4)).offsets[
        0
    ]
    is_volatile = half_width > np.quantile(half_width, 0.8, axis=0)
    assert half_width[is_volatile].mean() > 1.4 * half_width[~is_volatile].mean()
    for mask in (is_volatile, ~is_volatile):
        assert 0.93 <= np.mean((absolute_errors < half_width)[mask]) <= 0.97


def test_fit_recovers_known_input_and_cross_terms():
    weights, sun = make_ring_weights(6), simulate_noise(3000, 6, seed=1)
    wind = simulate_starma(3000, 6, (0.6, 0.0), seed=2)
    drive = 0.8 * sun + np.roll(wind @ build_lag_matrix(0.3, -0.4, weights).T, 1, axis=0)
    values = simulate_arma(simulate_noise(3000, 6) + drive, {1: build_lag_matrix(0.5, 0.2, weights)}, burn_in=0)
    data = xr.merge(
        [make_station_dataset(values), make_station_dataset(1000 * wind, "wind"), make_station_dataset(sun, "sun")],
        compat="override",
    )
    model = fit_textbook_model(data, "star", (1, 0, 0), target="z", covariates="wind", known="sun")
    table = model.summary().query("variable == 'z'")
    assert table["source"].tolist() == ["z", "z", "wind", "wind", "sun"]
    np.testing.assert_allclose(table["estimate"] * [1, 1, 1000, 1000, 1], [0.5, 0.2, 0.3, -0.4, 0.8], atol=0.03)
    data["z"][-2:], data["wind"][-2:] = np.nan, np.nan
    first = build_lag_matrix(0.5, 0.2, weights) @ values[-3] + drive[-2]
    second = (
        build_lag_matrix(0.5, 0.2, weights) @ first
        + 0.8 * sun[-1]
        + build_lag_matrix(0.3, -0.4, weights) @ (0.6 * wind[-3])
    )
    np.testing.assert_allclose(model.predict(data, horizon=2)["z"], [first, second], atol=0.12)
    assert fc.fit(data, "gstarima", target="z", covariates="wind", known="sun", weights=weights).plan["cross"]


@pytest.mark.parametrize("theta", [None, (-0.3, -0.2)])
def test_fit_recovers_coefficients_with_missing_values(theta):
    values = simulate_starma(3000, 12, (0.4, 0.3), theta)
    values[np.random.default_rng(0).random(values.shape) < 0.2] = np.nan
    values[:2000, 0], values[1000:1400] = np.nan, np.nan
    actual = get_estimates(fit_textbook_model(values, "starima", (1, 0, int(bool(theta)))))
    np.testing.assert_allclose(actual, [[0.4, 0.3, *(theta or ())]], atol=0.035)


def test_differenced_model_propagates_level_across_gap():
    values = 500 + simulate_starma(300, 5).cumsum(axis=0)
    model, with_gaps = fit_textbook_model(values, "gstar", (1, 1, 0)), values.copy()
    with_gaps[-2:] = np.nan
    expected = model.predict(make_station_dataset(values[:-2]), horizon=6)["z"][2:]
    np.testing.assert_allclose(model.predict(make_station_dataset(with_gaps))["z"], expected, atol=1e-9)
    with_gaps[:, 1] = np.nan
    assert abs(model.predict(make_station_dataset(with_gaps[-20:]))["z"][0, 1] - values[-1, 1]) < 25


@pytest.mark.parametrize(
    ("order", "seasonal", "gap"),
    [
        ((0, 1, 0), None, slice(-60, -1)),
        ((0, 1, 0), None, slice(-400, None)),
        ((0, 2, 0), None, slice(-21, -1)),
        ((0, 1, 0), (0, 1, 0, 12), slice(-24, -12)),
        ((0, 0, 0), (0, 1, 0, 12), slice(-30, -2)),
    ],
)
def test_differenced_forecast_with_gaps_matches_kalman_filter(order, seasonal, gap):
    values = (
        simulate_noise(1200, 2).cumsum(axis=0).cumsum(axis=0)
        if order[1] == 2
        else simulate_noise(1200, 2).cumsum(axis=0)
    )
    model = fit_textbook_model(values[:500], "gstar", order, seasonal_order=seasonal)
    values[gap, 0] = np.nan
    forecast = model.predict(make_station_dataset(values), horizon=14, quantiles=LEVELS).isel(station=0)
    variance = model.forecaster.forecaster.estimates.variance[0, 0]
    reference = (
        ARIMA(values[:, 0], order=order, seasonal_order=seasonal or (0, 0, 0, 0)).filter([variance]).get_forecast(14)
    )
    np.testing.assert_allclose(forecast["z"], reference.predicted_mean, atol=1e-3)
    np.testing.assert_allclose(forecast["z_quantile"].T, reference.conf_int(), atol=1e-2)


def test_fit_handles_constant_and_duplicate_stations():
    values = simulate_starma(500, 6)
    values[:, 0], values[:, 2] = 3, values[:, 1]
    forecast = fit_textbook_model(values, "starima", (1, 0, 1)).predict(make_station_dataset(values), quantiles=LEVELS)
    np.testing.assert_allclose(forecast["z_quantile"][..., 0], 3)
    assert (
        "a variance for each series"
        in fit_textbook_model(values, "gstar", (1, 0, 0), method="ml").stages().iloc[-1, -1]
    )


@pytest.mark.parametrize(
    ("ar", "ma", "difference_order", "order", "spatial"),
    [
        ({}, {}, 0, (0, 0, 0), (0,)),
        ({1: (0.5, 0.3)}, {}, 0, (1, 0, 0), (1,)),
        ({1: (0.4, 0.2), 2: (-0.3, 0.0)}, {}, 0, (2, 0, 0), (1, 0)),
        ({}, {1: (-0.6, 0.0)}, 0, (0, 0, 1), (0,)),
        ({1: (0.5, 0.2)}, {1: (-0.4, -0.3)}, 0, (1, 0, 1), (1, 1)),
        ({1: (0.3, 0.3)}, {}, 1, (1, 1, 0), (1,)),
    ],
)
@pytest.mark.parametrize("model", ["starima", "gstarima"])
def test_order_selection_recovers_true_order(model, ar, ma, difference_order, order, spatial):
    polynomials = (
        {lag: build_lag_matrix(*coefficients, make_ring_weights(10)) for lag, coefficients in polynomial.items()}
        for polynomial in (ar, ma)
    )
    values = simulate_arma(simulate_noise(1100, 10, correlation=0.5), *polynomials)
    data = make_station_dataset(20 + (values.cumsum(axis=0) if difference_order else values))
    fitted = fc.fit(data, model, weights=make_ring_weights(10), climatology=False)
    assert (fitted.plan["order"], fitted.plan["spatial_order"]) == (order, spatial)
    pd.testing.assert_frame_equal(fc.fit(data, model, **fitted.plan).summary(), fitted.summary())


def test_order_selection_detects_season():
    values = simulate_arma(simulate_noise(1100, 6), {1: 0.5 * np.eye(6), 7: 0.4 * np.eye(6), 8: -0.2 * np.eye(6)})
    assert fc.fit(make_station_dataset(values), "star", history=4).plan["seasonal_order"] == (1, 0, 0, 7)


def test_shrinkage_reduces_error_on_short_record_and_is_flagged():
    truth = np.array([0.4, 0.3]) + np.random.default_rng(0).normal(0, 0.05, (60, 2))
    values = simulate_starma(80, 60, truth.T)
    unpenalized, shrunk = (fit_textbook_model(values, "gstar", (1, 0, 0), penalty=penalty) for penalty in (0, 1))
    assert np.mean((get_estimates(shrunk) - truth) ** 2) < 0.5 * np.mean((get_estimates(unpenalized) - truth) ** 2)
    assert np.mean(np.abs(get_estimates(shrunk) - truth) < 1.96 * get_estimates(shrunk, "std_error")) > 0.88
    assert shrunk.summary()["penalised"].all()
    assert not unpenalized.summary()["penalised"].any()


@pytest.mark.parametrize("model", ["starima", "gstarima"])
@pytest.mark.parametrize("seed", range(4))
def test_fit_is_stable_on_short_and_overdifferenced_records(model, seed):
    fitted = fit_textbook_model(simulate_noise(40, 8, seed), model, (2, seed % 2, 2))
    assert compute_spectral_radius(fitted, make_ring_weights(8), "ar") < 1
    assert compute_spectral_radius(fitted, make_ring_weights(8), "ma") < 1


@pytest.mark.parametrize("model", ["star", "gstar", "gstarima"])
def test_smooth_field_model_is_stationary_and_tolerates_missing_cell(model):
    strip = gaussian_filter(np.random.default_rng(0).normal(size=(400, 12, 60)), (3, 2.5, 2.5))
    data = make_grid(strip[:, :, :20] / strip.std() + np.random.default_rng(1).normal(0, 1e-4, (400, 12, 20)))
    fitted = fit_textbook_model(data.isel(time=slice(300)), model, (2, 0, int(model == "gstarima")))
    assert compute_spectral_radius(fitted, make_rook_weights(12, 20), "ar") < 1
    scores = fc.evaluate(fitted, data)["rmse"]["t2m"]
    assert scores[model, 1] < 0.6 * scores["persistence", 1]
    complete_forecast = fitted.predict(data)["t2m"]
    data["t2m"][-100:, 5, 5] = np.nan
    assert abs(fitted.predict(data)["t2m"] - complete_forecast).max() < 1


def test_explosive_series_is_damped_with_warning():
    fitted = fit_textbook_model(1.02 ** np.arange(200)[:, None] + 0.01 * simulate_noise(200, 5), "star", (1, 0, 0))
    assert compute_spectral_radius(fitted, make_ring_weights(5), "ar") < 1
    assert "not stationary" in fitted.notes[0]
    assert fitted.summary()["penalised"].all()


@pytest.mark.parametrize("model", ["starima", "gstarima"])
def test_expired_time_budget_stops_optimizer_with_warning(model, monkeypatch):
    values, gradient_calls = simulate_starma(600, 6, (0.5, 0.2), (-0.5, -0.3)), []
    gradient = ModelStructure.compute_gradient
    monkeypatch.setattr(ModelStructure, "compute_gradient", lambda *args: gradient_calls.append(1) or gradient(*args))
    converged_model = fit_textbook_model(values, model, (1, 0, 1), time_budget=1000)
    converged_call_count = len(gradient_calls)
    gradient_calls.clear()
    timed_out_model = fit_textbook_model(values, model, (1, 0, 1), time_budget=1e-6, calibration=True)
    assert (
        len(gradient_calls) <= 4 * 2 < 2 * converged_call_count
    )  # one fit and three calibration refits, of at most two searches each
    assert "time_budget" in timed_out_model.notes[0]
    assert not converged_model.notes
    np.testing.assert_allclose(get_estimates(timed_out_model), get_estimates(converged_model), atol=0.1)


def test_nonconvergence_raises_or_falls_back_to_linear_order(monkeypatch):
    monkeypatch.setattr(
        "fieldcast.forecasters.starima.estimation.minimize_loss", lambda _, start, *rest: (start, False)
    )
    values = simulate_starma(600, 6, (0.5, 0.2), (-0.5, -0.3))
    with pytest.raises(fc.FieldcastError, match="did not converge"):
        fit_textbook_model(values, "gstarima", (1, 0, 1))
    assert fc.fit(make_station_dataset(values), "gstarima", weights=make_ring_weights(6)).plan["order"][2] == 0


@pytest.mark.parametrize("order", [(1, 0, 0), (1, 0, 1), None])
@pytest.mark.parametrize("climatology", [False, True])
def test_fit_handles_constant_empty_isolated_and_duplicate_stations(order, climatology):
    values, weights = simulate_starma(1500, 8, (0.5, 0.0)), make_ring_weights(8)
    values[:, 0], values[:, 1], weights[2] = 7.3, np.nan, 0
    values[:, 7] = values[:, 6]
    model = fit_textbook_model(values, "gstarima", order, weights=weights, spatial_order=1, climatology=climatology)
    forecast = model.predict(make_station_dataset(values), quantiles=LEVELS)
    np.testing.assert_allclose(forecast["z_quantile"][..., 0], 7.3, atol=1e-3)
    assert forecast["z_quantile"].isnull().sum(["quantile", "time"]).values.tolist() == [0, 8, 0, 0, 0, 0, 0, 0]
    table = model.summary().query("term == 'ar' and lag == 1").set_index(["location", "spatial_lag"])
    assert "s1" not in table.index
    assert table.loc[("s2", 0), "estimate"] == pytest.approx(0.5, abs=0.1)
    assert any("neighbour" in note and "s2" in note for note in model.notes)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("gstarima", {"order": (12, 0, 0)}, "30 time steps, too few for order"),
        ("gstarima", {"seasonal_order": (0, 1, 0, 30)}, "too few"),
        ("gstar", {"order": (1, 0, 1)}, "Use gstarima"),
        ("linear", {"order": (1, 0, 0)}, "These models do: star"),
        ("star", {"order": (1, 0)}, r"\(p, d, q\)"),
        ("star", {"order": (-1, 0, 0)}, "order=-1"),
        ("star", {"order": (2, 0, 0), "spatial_order": (1, 1, 1)}, "one number for each lag"),
        ("star", {"seasonal_order": (1, 0, 0, 1)}, "season"),
        ("star", {"weights": np.ones((3, 3))}, "3 x 3"),
        ("star", {"weights": make_ring_weights(5) * np.nan}, "NaN|missing|finite"),
    ],
)
def test_fit_rejects_invalid_options(model, options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fc.fit(make_station_dataset(simulate_starma(30, 5)), model, **options)


def test_string_orders_and_custom_weights_survive_save_and_load(tmp_path):
    data = make_station_dataset(simulate_starma(300, 5))
    labeled_weights = pd.DataFrame(make_ring_weights(5), data["station"].values, data["station"].values)
    model = fit_textbook_model(
        data, "gstarima", "(1, 0, 1)", spatial_order="1,0", weights=labeled_weights.iloc[::-1, ::-1], garch=True
    )
    pd.testing.assert_frame_equal(
        model.summary(),
        fit_textbook_model(data, "gstarima", np.array([1, 0, 1]), spatial_order=[1, 0], garch=True).summary(),
    )
    model.save(tmp_path / "model")
    xr.testing.assert_identical(
        fc.load(tmp_path / "model").predict(data, quantiles=LEVELS), model.predict(data, quantiles=LEVELS)
    )


def test_quantiles_respect_bounds_and_reject_invalid_levels():
    data = make_station_dataset(np.maximum(simulate_starma(300, 5), 0), "rain")
    forecast = fc.forecast(data, "gstar", quantiles=[0.9, 0.1, 0.5], calibration=False).forecast
    assert forecast["rain_quantile"].dims == ("quantile", "time", "station")
    assert forecast["rain_quantile"].min() == 0
    assert (forecast["rain_quantile"].diff("quantile") >= 0).all()
    np.testing.assert_array_equal(forecast["rain_quantile"].sel(quantile=0.5), forecast["rain"])
    with pytest.raises(fc.FieldcastError, match=r"quantiles=95.*less than 1"):
        fc.forecast(data, "gstar", quantiles=[0.05, 95])


def test_kriging_predicts_held_out_station():
    data = make_station_dataset(np.zeros((600, 40)))
    coordinates = np.c_[data["lat"], data["lon"]]
    root = np.linalg.cholesky(np.exp(-np.linalg.norm(coordinates[:, None] - coordinates, axis=-1) / 4))
    data["z"][:] = simulate_arma(simulate_noise(700, 40) @ root.T, {1: 0.9 * np.eye(40)})
    model, training_data = (
        fit_textbook_model(data, "gstar", (1, 0, 0), weights="knn"),
        data.isel(station=slice(5, None)),
    )
    held_out_model = fit_textbook_model(training_data, "gstar", (1, 0, 0), weights="knn")
    at = dict(zip(data["station"].values[:6], coordinates[:6], strict=True))
    actual, expected = held_out_model.predict(training_data, at=at, quantiles=LEVELS), model.predict(data)["z"][:, :6]
    assert float(abs(actual["z"] - expected).mean()) < 0.5 * data["z"].std()
    width, station_quantiles = (
        actual["z_quantile"].diff("quantile")[0, 0],
        held_out_model.predict(training_data, quantiles=LEVELS)["z_quantile"],
    )
    np.testing.assert_allclose(actual["z_quantile"][..., 5], station_quantiles[..., 0], atol=1e-6)
    assert width[:5].min() > width[5]
    assert held_out_model.summary(at=at).query("spatial_lag == 0")["estimate"].between(0.8, 1).all()


def test_plan_reproduces_selected_seasonal_term():
    values = simulate_arma(simulate_noise(1700, 6), {1: build_lag_matrix(0.3, 0.3, make_ring_weights(6))})
    for step in range(24, len(values)):
        values[step] += 0.5 * values[step - 24]
    data = make_station_dataset(values).assign_coords(time=pd.date_range("2020", periods=len(values), freq="h"))
    model = fit_textbook_model(data, "gstarima", None)
    assert "seasonal_ar" in set(model.summary()["term"])
    pd.testing.assert_frame_equal(fc.fit(data, "gstarima", **model.plan).summary(), model.summary())
