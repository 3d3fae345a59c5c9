"""Area weights, anomalies, events and spectra, and scores by location and season."""

import json

import numpy as np
import pandas as pd
import pytest
import scores
import xarray as xr
from scipy.ndimage import gaussian_filter
from scores.spatial import fss_2d
from sklearn.metrics import r2_score
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.core.geometry import Geometry
from fieldcast.evaluation.aggregation import Aggregator
from fieldcast.evaluation.forecast_batch import ForecastBatch
from fieldcast.evaluation.metrics.categorical import build_fss_metric
from fieldcast.evaluation.metrics.spatial import compute_spectrum_ratio, compute_wavelengths, sum_band_power

ALL_METRIC_OPTIONS = {"metrics": "acc,csi,pod,far,fss,spectrum,ssim,psnr", "thresholds": 1, "windows": [3, 4]}
TRAINING_STEPS, STEPS = 60, 84


def make_monthly_data(missing_fraction=0.0):
    data = make_grid(generate_red_noise(STEPS, (8, 9)), freq="MS", units="K")
    data = data.assign_coords(lat=data["lat"].copy(data=np.arange(75.0, 0, -10)))
    return data.where(np.random.default_rng(1).random(data["t2m"].shape) >= missing_fraction)


def make_forecast_case(missing_fraction=0.0):
    """Return a model, its data, and forecasts from `predict` with their truth, each (origin, lead, lat, lon)."""
    data = make_monthly_data(missing_fraction)
    model, starts = fit_quickly(data.isel(time=slice(TRAINING_STEPS)), "linear"), range(TRAINING_STEPS, STEPS - 2)
    predicted = [model.predict(data.isel(time=slice(start)))["t2m"].values for start in starts]
    observed = [data["t2m"].values[start : start + 3] for start in starts]
    predicted, observed = (
        xr.DataArray(np.array(values, float), dims=("origin", "lead", "lat", "lon")) for values in (predicted, observed)
    )
    return model, data, predicted, observed


@pytest.fixture(scope="module")
def case_with_gaps():
    return make_forecast_case(0.1)


@pytest.fixture(scope="module")
def complete_case():
    return make_forecast_case()


AREAS = xr.DataArray(np.cos(np.radians(np.arange(75, 0, -10))), dims="lat")


def test_evaluate_weights_cells_by_area_and_labels_table(case_with_gaps):
    model, data, predicted, observed = case_with_gaps
    table = fc.evaluate(model, data)
    for name, oracle in {"rmse": "rmse", "mae": "mae", "bias": "additive_bias"}.items():
        expected = getattr(scores.continuous, oracle)(predicted, observed, preserve_dims=["lead"], weights=AREAS)
        np.testing.assert_allclose(table.loc["t2m"].loc["linear", name], expected, atol=1e-5)
    is_observed, weights = observed.notnull().values, AREAS.broadcast_like(observed).values
    expected = r2_score(observed.values[is_observed], predicted.values[is_observed], sample_weight=weights[is_observed])
    assert fc.evaluate(model, data, by_lead=False)["r2"].iloc[0] == pytest.approx(expected, 1e-5)
    equal = fc.evaluate(model, data, equal_weights=True)
    assert (table.columns.name, equal.columns.name) == ("area-weighted", "equally weighted")
    assert not np.allclose(table["rmse"], equal["rmse"], rtol=1e-3)


def test_grid_without_latitudes_is_equally_weighted():
    values = generate_red_noise(80)
    assert fc.evaluate(fit_quickly(values[:60], "linear"), values).columns.name == "equally weighted"


def test_acc_uses_climatology_of_earlier_steps(case_with_gaps):
    model, data, predicted, observed = case_with_gaps
    training_data = data.isel(time=slice(TRAINING_STEPS))
    climatology = (
        fit_quickly(training_data, "climatology", horizon=STEPS - TRAINING_STEPS).predict(training_data)["t2m"].values
    )
    climatology = np.array([climatology[start : start + 3] for start in range(len(predicted))])
    predicted_anomaly, observed_anomaly = (predicted - climatology).where(observed.notnull()), observed - climatology
    cross_product, first, second = (
        (values * AREAS).sum(["origin", "lat", "lon"])
        for values in (predicted_anomaly * observed_anomaly, predicted_anomaly**2, observed_anomaly**2)
    )
    actual = fc.evaluate(model, data, metrics="acc").loc["t2m"].loc["linear", "acc"]
    np.testing.assert_allclose(actual, cross_product / np.sqrt(first * second), rtol=1e-4)
    with pytest.raises(fc.FieldcastError, match="Include the data that the model was fitted on"):
        fc.evaluate(model, data.isel(time=slice(TRAINING_STEPS, None)), metrics="acc")


def test_contingency_scores_match_scores_package(case_with_gaps):
    model, data, predicted, observed = case_with_gaps
    actual = fc.evaluate(model, data, metrics="csi,pod,far", thresholds=[1, 99], equal_weights=True).loc["t2m"]
    events = scores.categorical.ThresholdEventOperator(default_op_fn=np.greater)
    table = events.make_contingency_manager(predicted, observed, event_threshold=1).transform(preserve_dims=["lead"])
    expected = table.critical_success_index(), table.probability_of_detection(), table.false_alarm_ratio()
    np.testing.assert_allclose(actual.loc["linear", ["csi_1", "pod_1", "far_1"]].T, expected)
    assert actual.filter(like="_99").isna().all(axis=None)


@pytest.mark.parametrize("window", [1, 3, 4, 8])
def test_fss_matches_scores_package(complete_case, window):
    model, data, predicted, observed = complete_case
    actual = fc.evaluate(model, data, metrics="fss", thresholds=1, windows=window, equal_weights=True)
    expected = fss_2d(
        predicted,
        observed,
        event_threshold=1,
        window_size=(window, window),
        spatial_dims=("lat", "lon"),
        preserve_dims=["lead"],
    )
    np.testing.assert_allclose(actual.loc["t2m"].loc["linear", f"fss_1_{window}"], expected, rtol=1e-5)


def compute_fss(predicted, observed, is_periodic=False):
    metric = build_fss_metric(
        0, 3, Geometry(observed.shape, np.ones(observed.size, bool), (False, is_periodic), np.ones(observed.size))
    )
    batch = ForecastBatch(predicted.reshape(1, 1, 1, -1), observed.reshape(1, 1, 1, -1))
    return next(Aggregator({"fss": metric})({"": batch}))[1].compute_score(metric).item()


def test_fss_ignores_missing_cells_and_wraps_periodic_axis():
    predicted, observed = np.array([[[1, 1, 0], [0, 0, 0], [0, 0, 1]], [[1, 0, 0], [0, 0, 0], [0, 0, np.nan]]])
    assert compute_fss(predicted, observed) == pytest.approx(1 - (2 / 8 - 1 / 8) ** 2 / ((2 / 8) ** 2 + (1 / 8) ** 2))
    predicted, observed = np.zeros((2, 3, 8))
    predicted[1, 0] = observed[1, -1] = 1
    assert (compute_fss(predicted, observed), compute_fss(predicted, observed, is_periodic=True)) == pytest.approx(
        (0, 2 / 3)
    )


def compute_band_power(predicted, observed):
    return sum_band_power(
        observed.shape[-2:], *(values.reshape(len(values), 1, 1, -1) for values in (predicted, observed))
    )[0, 0]


def test_spectrum_assigns_wave_variance_to_its_wavelength():
    wave = np.broadcast_to(np.cos(2 * np.pi * (np.arange(32) + 0.5) / 4), (1, 16, 32))
    actual = compute_band_power(280 + wave / 2, 280 + wave)
    np.testing.assert_allclose(actual[compute_wavelengths((16, 32)) == 4], [[1 / 8, 1 / 2]])
    assert actual.sum(axis=0) == pytest.approx([1 / 8, 1 / 2])
    assert compute_spectrum_ratio(actual) == pytest.approx(1 / 4)


def test_spectrum_ratio_detects_blur_despite_missing_cells():
    rng = np.random.default_rng(0)
    observed = gaussian_filter(rng.normal(size=(6, 40, 40)), (0, 0.7, 0.7)) + np.arange(40) / 10
    predicted = gaussian_filter(observed, (0, 1.5, 1.5))
    complete_ratio = compute_spectrum_ratio(compute_band_power(predicted, observed))
    observed[:, 25:, 25:], observed[rng.random(observed.shape) < 0.05] = np.nan, np.nan
    assert complete_ratio < 0.1
    assert compute_spectrum_ratio(compute_band_power(predicted, observed)) == pytest.approx(complete_ratio, abs=0.02)
    assert compute_spectrum_ratio(compute_band_power(observed, observed)) == 1


def test_score_maps_use_input_grid(case_with_gaps):
    model, data, predicted, observed = case_with_gaps
    maps = fc.evaluate(model, data, by="location", **ALL_METRIC_OPTIONS)
    assert maps["t2m_rmse"].dims == ("model", "lead", "lat", "lon")
    assert maps["lat"].equals(data["lat"])
    assert maps["t2m_rmse"].attrs["units"] == "K"
    assert {"t2m_acc", "t2m_csi_1"} < set(maps)
    np.testing.assert_allclose(
        maps["t2m_mae"][0], scores.continuous.mae(predicted, observed, reduce_dims=["origin"]), 1e-4
    )
    pooled = fc.evaluate(model, data, by="location", by_lead=False).sel(model="linear")
    np.testing.assert_allclose(
        pooled["t2m_rmse"], scores.continuous.rmse(predicted, observed, preserve_dims=["lat", "lon"]), 1e-4
    )
    np.testing.assert_array_equal(pooled["t2m_count"], observed.count(["origin", "lead"]))


def test_score_maps_are_separate_per_level_and_target():
    low = make_temperature()["t2m"]
    data = xr.Dataset({"t": xr.concat([low, 2 * low], pd.Index([850, 500], name="level")), "u": 5 * low})
    model = fit_quickly(data.isel(time=slice(120)), "persistence", target=["t", "u"], calibration=True)
    maps = fc.evaluate(model, data, by="location", by_lead=False, metrics="rank,crps", members=3)
    np.testing.assert_allclose(maps["t_mae"].sel(level=500), 2 * maps["t_mae"].sel(level=850), 1e-4)
    np.testing.assert_allclose(maps["u_mae"], 5 * maps["t_mae"].sel(level=850), 1e-4)
    np.testing.assert_allclose(sum(maps[f"u_rank_{rank}"] for rank in range(1, 5)), 1)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_seasonal_scores_group_by_valid_time(case_with_gaps, calendar):
    _, data, predicted, observed = case_with_gaps
    data = data.assign_coords(time=xr.date_range("2020-01-01", periods=STEPS, freq="MS", calendar=calendar))
    actual = fc.evaluate(fit_quickly(data.isel(time=slice(TRAINING_STEPS)), "linear"), data, by="season", by_lead=False)
    seasons = data["time"].dt.season.values[TRAINING_STEPS + np.arange(len(predicted))[:, None] + np.arange(3)]
    assert list(actual.index.unique("season")) == ["DJF", "MAM", "JJA", "SON"]
    for season, rmse in actual["rmse"].loc["t2m"].loc["linear"].items():
        season_values = observed.where(xr.DataArray(seasons == season, dims=("origin", "lead")))
        assert rmse == pytest.approx(scores.continuous.rmse(predicted, season_values, weights=AREAS).item(), 1e-3)


@pytest.mark.parametrize("by", ["lead", "season", "location", "wavelength"])
def test_score_breakdowns_are_independent_of_chunking(by, monkeypatch):
    data = make_monthly_data(0.01)
    model = fit_quickly(data.isel(time=slice(TRAINING_STEPS)), "linear")
    expected = fc.evaluate(model, data, by=by, **ALL_METRIC_OPTIONS)
    monkeypatch.setattr("fieldcast.core.limits.CHUNK_VALUES", 1100)
    assert_equal = pd.testing.assert_frame_equal if isinstance(expected, pd.DataFrame) else xr.testing.assert_allclose
    assert_equal(fc.evaluate(model, data, by=by, **ALL_METRIC_OPTIONS), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "csi"}, "Give `thresholds`"),
        ({"windows": 3}, "windows is for fss"),
        ({"metrics": "fss", "thresholds": 1, "windows": 9}, "8 x 9, but fss needs windows of 9 x 9"),
        ({"by": "seasons"}, "Did you mean 'season'"),
        ({"by": "wavelength"}, "Only the spectrum"),
    ],
)
def test_evaluate_rejects_invalid_spatial_options(complete_case, options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fc.evaluate(*complete_case[:2], **options)


def test_evaluate_command_prints_and_writes_spatial_scores(complete_case, command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    complete_case[0].save("m")
    complete_case[1].to_netcdf("d.nc")
    printed = command_line("evaluate m d.nc --metrics acc,fss,spectrum --thresholds 1,99 --by season -o s.csv").out
    for text in ("area-weighted", "ACC", "FSS, above 1, 3 x 3", "spectrum ratio", "JJA", "no event to detect above 99"):
        assert text in printed
    assert pd.read_csv("s.csv")[["season", "weighting"]].iloc[0].tolist() == ["DJF", "area-weighted"]
    output = json.loads(command_line("evaluate m d.nc -o s.nc --no-by-lead --equal-weights --json").out)
    assert output["scores"]["weighting"] == "equally weighted"
    assert xr.load_dataset("s.nc")["t2m_bias"].dims == ("model", "lat", "lon")
    assert "one of the inputs" in command_line("evaluate m d.nc -o d.nc", status=2).err
    assert "-o scores.nc" in command_line("evaluate m d.nc --by location", status=2).err
