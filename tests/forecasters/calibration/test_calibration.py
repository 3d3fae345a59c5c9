"""Tests of calibrated quantiles and members on simulations with known distributions."""

import numpy as np
import pytest
import xarray as xr
from scipy.ndimage import gaussian_filter
from scipy.signal import lfilter
from scipy.stats import norm
from sklearn.neighbors import KNeighborsRegressor
from support.fields import generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.core.prediction import PredictionRequest
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.calibration.conformal import ConformalQuantiles
from fieldcast.forecasters.calibration.rollouts import FittedFold, compute_rollout_mae

INTERVAL_90_LEVELS = (0.05, 0.95)
TRUE_ERROR_STD = np.sqrt(np.cumsum(0.64 ** np.arange(30)))  # of `red_noise`, by lead


def fit_model(data, model="linear", **options):
    return fc.fit(data, model, **{"history": 6, "horizon": 4} | options)


def compute_interval_hits(data, steps, model="linear", **options):
    """Return whether each later observation is inside the 90% interval, with shape (origin, lead, location)."""
    fitted = fit_model(data.isel(time=slice(steps)), model, **options)
    record = fitted.schema.to_record(data)
    origins = np.arange(steps, data.sizes["time"] - fitted.horizon)
    low, high = fitted.predict_distribution(record, origins, PredictionRequest(INTERVAL_90_LEVELS)).quantiles
    truth = record.read_targets(origins, fitted.horizon)
    return ((low <= truth) & (truth <= high))[:, :, 0]


def test_interval_width_varies_by_lead_and_location():
    sizes = np.geomspace(0.1, 30, 20).reshape(4, 5)
    data = make_grid(generate_red_noise(2000) * sizes)
    width = fit_model(data).predict(data, quantiles=INTERVAL_90_LEVELS)["t2m_quantile"].diff("quantile")[0]
    np.testing.assert_allclose(width, 2 * norm.ppf(0.95) * TRUE_ERROR_STD[:4, None, None] * sizes, rtol=0.25)


@pytest.mark.parametrize("model", ["persistence", "climatology", "linear", "var", "gstarima", "mlp"])
def test_intervals_have_nominal_coverage_at_every_lead(model):
    is_covered = compute_interval_hits(make_temperature(1500), 900, model, max_steps=30)
    np.testing.assert_allclose(is_covered.mean(axis=(0, 2)), 0.9, atol=0.03)


def test_overfitted_model_is_calibrated_out_of_sample():
    """A 1-nearest-neighbor regressor has zero in-sample error."""
    is_covered = compute_interval_hits(
        make_grid(generate_red_noise(400)), 200, KNeighborsRegressor(1), on_residuals=False, horizon=1
    )
    assert 0.86 < is_covered.mean() < 0.94


def test_skewed_errors_give_skewed_interval():
    data = make_grid(280 + np.random.default_rng(0).exponential(size=(1500, 4, 5)))
    result = fit_model(data).predict(data, quantiles=[0.05, 0.5, 0.95])["t2m_quantile"].mean(["time", "lat", "lon"])
    np.testing.assert_allclose(result - 280, -np.log([0.95, 0.5, 0.05]), atol=0.12)


def test_intervals_cover_high_and_low_volatility_regimes():
    is_volatile = np.arange(3000) // 60 % 2 == 1
    shocks = np.random.default_rng(0).normal(size=(3000, 4, 5)) * np.where(is_volatile, 4, 1)[:, None, None]
    is_covered = compute_interval_hits(make_grid(lfilter([1], [1, -0.7], shocks, axis=0)), 2000)
    for regime in (is_volatile, ~is_volatile):
        assert 0.85 < is_covered[regime[2000:-4]].mean() < 0.95


def test_intervals_cover_sparse_counts():
    rates = np.geomspace(0.02, 30, 20).reshape(4, 5) * np.exp(0.3 * generate_red_noise(1500))
    is_covered = compute_interval_hits(make_grid(np.random.default_rng(0).poisson(rates), name="count"), 1000)
    assert is_covered.mean(axis=(0, 1)).min() > 0.85
    assert is_covered[..., -3:].mean() < 0.94


def test_dry_cell_error_tail_does_not_inflate_heavy_rain_spread():
    clouds = gaussian_filter(np.random.default_rng(0).normal(size=(400, 24, 24)), 2, mode="wrap")
    data = make_grid(np.maximum(clouds / clouds.std() - 1, 0) ** 2, name="tp", units="mm")
    model = fit_model(data.isel(time=slice(300)), "persistence", horizon=1)
    record, origins = model.schema.to_record(data), np.arange(300, 400)
    result = model.predict_distribution(record, origins, PredictionRequest(members=20))
    errors = record.read_targets(origins, 1) - result.forecast
    assert 0.7 < (result.members - result.forecast).std() / errors.std() < 1.7


def test_rain_probability_is_reliable():
    data = make_grid(np.maximum(generate_red_noise(1500) - 1, 0) ** 2, name="tp", units="mm")
    model = fit_model(data.isel(time=slice(1000)))
    record, origins = model.schema.to_record(data), np.arange(1000, 1490)
    probability, is_wet = (
        (model.predict_distribution(record, origins, PredictionRequest(members=50)).members > 0).mean(0),
        record.read_targets(origins, 4) > 0,
    )
    for low, high in ((0, 0.2), (0.2, 0.5), (0.5, 1)):
        is_in_bin = (low <= probability) & (probability <= high)
        assert probability[is_in_bin].mean() == pytest.approx(is_wet[is_in_bin].mean(), abs=0.06)


def test_zero_errors_do_not_count_toward_effective_sample_size():
    rain = np.maximum(generate_red_noise(360), 0)
    rain[150:] = 0
    with pytest.raises(fc.FieldcastError, match="too little calibration data"):
        fit_model(data := make_grid(rain, name="tp"), "persistence").predict(data, quantiles=INTERVAL_90_LEVELS)


@pytest.mark.parametrize("gap", [slice(600, 990), slice(597)])
def test_intervals_cover_stale_and_undersampled_locations(gap):
    values = generate_red_noise(1000, autocorrelation=0.98) * np.r_[10, np.ones(19)].reshape(4, 5)
    incomplete = values.copy()
    incomplete[gap, 0, 0] = np.nan
    model, origins = fit_model(make_grid(incomplete[:600]), "persistence", history=3), np.arange(650, 980)
    low, high = model.predict_distribution(
        model.schema.to_record(make_grid(incomplete)), origins, PredictionRequest(INTERVAL_90_LEVELS)
    ).quantiles[:, :, 0, 0, 0]
    assert np.mean((low < values[origins, 0, 0]) & (values[origins, 0, 0] < high)) > 0.75


def test_members_at_nearby_locations_are_correlated():
    model = fit_model(data := make_temperature(300))
    members = model.predict(data, members=200, at=[(54.85, -0.1), (54.8501, -0.1)])["t2m_member"][:, 0]
    assert np.corrcoef(members.T)[0, 1] > 0.99


def test_missing_recent_observations_widen_interval():
    data = make_grid(generate_red_noise(1000))
    model = fit_model(data)
    data["t2m"][-3:, 1, 1] = np.nan
    width = model.predict(data, quantiles=INTERVAL_90_LEVELS)["t2m_quantile"].diff("quantile")[0, 0]
    assert width[1, 1] / width.median() == pytest.approx(TRUE_ERROR_STD[3], rel=0.15)


def test_location_without_errors_is_scaled_by_its_range():
    values = generate_red_noise(1000)
    values[:, 0, 0] *= 10
    values[:900, 0, 0] = np.nan
    forecast = fit_model(make_grid(values)).predict(make_grid(values), quantiles=INTERVAL_90_LEVELS, members=50)
    for spread in (forecast["t2m_quantile"].diff("quantile")[0, 0], forecast["t2m_member"].std("member")[0]):
        assert 5 < spread[0, 0] / spread.median() < 15


@pytest.mark.parametrize(("memory", "model"), [(0.8, "linear"), (1.0, "persistence"), (0.8, "gstar")])
def test_intervals_beyond_fitted_horizon_match_true_spread(memory, model):
    data = make_grid(generate_red_noise(1500, autocorrelation=memory))
    forecast = fit_model(data, model).predict(data, horizon=30, quantiles=INTERVAL_90_LEVELS, members=200)
    true_std = np.sqrt(np.cumsum(memory ** (2 * np.arange(30))))
    width = forecast["t2m_quantile"].diff("quantile")[0] / (2 * norm.ppf(0.95))
    for result in (width, forecast["t2m_member"].std("member")):
        ratio = result.mean(["lat", "lon"]) / true_std
        assert 0.9 < ratio.min() < ratio.max() < 1.6


def simulate_long_cycle(steps):
    phases = np.random.default_rng(0).uniform(0, 7, (4, 5))
    return np.sin(2 * np.pi * np.arange(steps)[:, None, None] / 70 + phases) + 0.02 * generate_red_noise(
        steps, autocorrelation=0
    )


def evaluate_long_horizon(values, model, horizon, **options):
    """Return, by lead, the coverage and the half width divided by the 90% error quantile, after step 600."""
    data = make_grid(values)
    fitted, origins = fit_model(data.isel(time=slice(600)), model, **options), range(600, 700, 11)
    forecasts = [
        fitted.predict(data.isel(time=slice(origin)), horizon=horizon, quantiles=INTERVAL_90_LEVELS)
        for origin in origins
    ]
    truth = np.stack([values[origin : origin + horizon] for origin in origins])
    low, high = np.stack([forecast["t2m_quantile"] for forecast in forecasts], axis=1)
    errors = np.abs(truth - np.stack([forecast["t2m"] for forecast in forecasts]))
    reduced_axes = (0, 2, 3)
    return ((low <= truth) & (truth <= high)).mean(reduced_axes), (high - low).mean(reduced_axes) / 2 / np.quantile(
        errors, 0.9, reduced_axes
    )


@pytest.mark.parametrize("allow_rollouts", [True, False])
def test_intervals_beyond_horizon_cover_unmodeled_cycle(allow_rollouts, monkeypatch):
    if not allow_rollouts:
        monkeypatch.setattr("fieldcast.forecasters.calibration.rollouts._MAX_PROCESSED_VALUES", 0)
    coverage, width = evaluate_long_horizon(simulate_long_cycle(800), "persistence", 48)
    assert coverage[4:].min() > 0.85
    assert width[4:40].max() < 1.6


@pytest.mark.parametrize(("model", "options"), [("linear", {}), ("auto", {"candidates": "var"})])
def test_intervals_stop_widening_when_error_saturates(model, options):
    coverage, width = evaluate_long_horizon(make_temperature(800)["t2m"].values, model, 24, **options)
    assert 0.86 < coverage[12:].mean() < 0.95
    assert width[12:].mean() < 1.2


def test_batched_rollout_errors_match_predict():
    data = make_temperature(200)
    data["wind"], data["sun"] = data["t2m"].shift(time=-1), data["t2m"] + generate_red_noise(200, seed=1)
    data["t2m"][148, 1] = np.nan
    model, origins = (
        fit_model(data.isel(time=slice(140)), target="t2m", covariates="wind", known="sun"),
        np.array([150, 153]),
    )
    absolute_errors = []
    for origin in origins:
        masked = data.assign(data[["t2m", "wind"]].where(data["time"] < data["time"][origin]))
        absolute_errors.append(
            np.abs(model.predict(masked, horizon=32)["t2m"].values - data["t2m"].values[origin : origin + 32])
        )
    result = compute_rollout_mae(
        [FittedFold(model.forecaster, origins)], model.schema.to_record(data), ForecastTask(6, 4)
    )
    np.testing.assert_allclose(result[:, 0], np.mean(absolute_errors, axis=(0, 2, 3)), rtol=1e-3)


def test_members_reproduce_error_correlations():
    shocks = gaussian_filter(np.random.default_rng(0).normal(size=(1500, 8, 8)), (0, 1.5, 1.5), mode="wrap")
    data = make_grid(lfilter([1], [1, -0.8], shocks, axis=0))
    forecast = fit_model(data).predict(data, members=2000, quantiles=INTERVAL_90_LEVELS)
    members = (forecast["t2m_member"] - forecast["t2m"]).values

    def compute_correlation(first, second):
        return np.corrcoef(first.ravel(), second.ravel())[0, 1]

    for cells in (1, 3):
        expected = compute_correlation(shocks, np.roll(shocks, cells, -1))
        assert compute_correlation(members, np.roll(members, cells, -1)) == pytest.approx(expected, abs=0.08)
    assert compute_correlation(members[:, 0], members[:, 1]) == pytest.approx(0.8 / TRUE_ERROR_STD[1], abs=0.08)
    assert float((forecast["t2m_member"] < forecast["t2m_quantile"][0]).mean()) == pytest.approx(0.05, abs=0.015)
    assert len(np.unique(members[:, 0, 0, 0])) > 1900


def test_members_are_determined_by_seed():
    model = fit_model(data := make_temperature(300))
    first, repeated, other = (model.predict(data, members=3, seed=seed)["t2m_member"] for seed in (1, 1, 2))
    xr.testing.assert_identical(first, repeated)
    assert (first != other).all()


def test_constant_field_has_zero_spread():
    data = make_grid(np.full((200, 4, 5), 7.0))
    forecast = fit_model(data).predict(data, quantiles=INTERVAL_90_LEVELS, members=2)
    for name in ("t2m_quantile", "t2m_member"):
        np.testing.assert_allclose(forecast[name], 7, atol=1e-3)


def test_duplicate_locations_do_not_increase_effective_sample_size():
    noise = np.random.default_rng(0).normal(size=(200, 1, 50))
    independent_count, duplicated_count = (
        ConformalQuantiles.fit(scores).effective_counts[0] for scores in (noise, noise[..., :1].repeat(50, axis=2))
    )
    assert 120 < duplicated_count <= 200 < 5000 < independent_count


@pytest.mark.parametrize("count", [19, 60])
def test_conformal_quantiles_cover_on_average_for_small_samples(count):
    rng = np.random.default_rng(0)
    tables = (ConformalQuantiles.fit(rng.normal(size=(count, 1, 1))) for _ in range(300))
    assert (
        0.89
        < np.mean([np.diff(norm.cdf(table.compute_quantiles(np.array(INTERVAL_90_LEVELS), 0))) for table in tables])
        < 0.94
    )


@pytest.mark.parametrize(
    ("steps", "options", "predict_options", "message"),
    [
        (200, {}, {"quantiles": 0.001}, r"too little calibration data for quantile 0.001: .* size of 999, .*\nRequest"),
        (30, {}, {"members": 5}, "too little calibration data for members"),
        (12, {}, {"quantiles": 0.5}, "no calibration data"),
        (200, {}, {"quantiles": [0.5, 1]}, "less than 1"),
        (200, {}, {"quantiles": 0}, "greater than 0"),
        (200, {}, {"members": 0}, "members=0"),
        (200, {"calibration": False}, {"quantiles": 0.5}, "calibration=False"),
        (200, {"model": "mlp", "validation": 0, "max_steps": 2}, {"members": 2}, "validation=0"),
    ],
)
def test_unavailable_quantiles_and_members_raise(steps, options, predict_options, message):
    model = fit_model(data := make_temperature(steps, (1, 1)), **options)
    with pytest.raises(fc.FieldcastError, match=message):
        model.predict(data, **predict_options)


def test_calibration_does_not_change_point_forecast():
    data = make_temperature(300)
    xr.testing.assert_identical(fit_model(data).predict(data), fit_model(data, calibration=False).predict(data))


def test_circular_target_members_wrap_around():
    data = make_grid((5 * generate_red_noise(400)) % 360, name="wind_direction", units="degrees")
    members = fit_model(data).predict(data, members=20)["wind_direction_member"]
    assert (np.minimum(members, 360 - members) < 50).all()
    assert members.min() < 5 < 355 < members.max()


def test_calibration_supports_clips():
    values = np.stack([generate_red_noise(12, seed=seed) for seed in range(60)])
    data = xr.Dataset({"z": (("sample", "time", "y", "x"), values)})
    forecast = fit_model(data).predict(data.isel(sample=slice(3)), quantiles=INTERVAL_90_LEVELS, members=4)
    assert forecast["z_member"].dims == ("sample", "member", "time", "y", "x")
    width = forecast["z_quantile"].diff("quantile").mean(["sample", "quantile", "y", "x"])
    np.testing.assert_allclose(width, 2 * norm.ppf(0.95) * TRUE_ERROR_STD[:4], rtol=0.15)


def test_cli_predicts_quantiles_and_members(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_temperature(300).to_netcdf("data.nc")
    command_line("fit data.nc --model linear -o model")
    command_line("predict model data.nc --quantiles 0.1,0.9 --members 4 --seed 3 -o out.nc")
    expected = fc.load("model").predict("data.nc", quantiles=[0.1, 0.9], members=4, seed=3)
    xr.testing.assert_equal(xr.load_dataset("out.nc", decode_timedelta=True).drop_vars("crs"), expected)
    command_line("forecast data.nc --model linear --members 3 -o out.nc")
    assert xr.load_dataset("out.nc").sizes["member"] == 3
