import json
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.api.evaluate import score_data
from fieldcast.cli.main import main
from fieldcast.evaluation.metrics.spatial import compute_psnr, compute_ssim

IMAGE_METRICS = ["ssim", "psnr"]
DATA = make_temperature(60, (9, 12))


def fit_model(data, model="linear", **options):
    return fit_quickly(data.isel(time=slice(45)), model, **options)


def compute_overall_scores(data, model="linear", **options):
    return fc.evaluate(fit_model(data, model), data, by_lead=False, **options).iloc[0]


@pytest.mark.parametrize("data_range", [None, 40, (250, 320)])
def test_image_scores_match_scikit_image_on_training_range(data_range):
    data = DATA.copy(deep=True)
    data["t2m"][50:] += 9
    model, values = fit_model(data), data["t2m"].values.astype(float)
    lowest = values[:45].min()
    low, high = {None: (lowest, values[:45].max()), 40: (lowest, lowest + 40)}.get(data_range, data_range)
    pairs = [
        zip(values[start:] - low, model.predict(data.isel(time=slice(start)))["t2m"].values - low, strict=False)
        for start in range(45, 58)
    ]
    oracles = structural_similarity, peak_signal_noise_ratio
    expected = np.array(
        [
            [[oracle(*pair, data_range=high - low) for oracle in oracles] for pair in origin_pairs]
            for origin_pairs in pairs
        ]
    )
    by_lead, pooled = (
        fc.evaluate(model, data, by_lead=is_by_lead, metrics=IMAGE_METRICS, data_range=data_range)
        for is_by_lead in (1, 0)
    )
    np.testing.assert_allclose(by_lead[IMAGE_METRICS][:3], expected.mean(axis=0), rtol=1e-4)
    np.testing.assert_allclose(pooled[IMAGE_METRICS].iloc[0], expected.mean(axis=(0, 1)), rtol=1e-4)
    np.testing.assert_allclose(by_lead[["range_low", "range_high"]], [[low, high]] * 6)


def test_image_scores_are_equal_in_kelvin_and_celsius():
    kelvin, celsius = (
        compute_overall_scores(data, "persistence", metrics=IMAGE_METRICS)[IMAGE_METRICS]
        for data in (DATA, DATA - 273.15)
    )
    np.testing.assert_allclose(kelvin, celsius, rtol=1e-4)


def test_image_scores_exclude_missing_cells():
    forecast, truth = np.random.default_rng(0).random((2, 16, 20))
    similarity = structural_similarity(truth, forecast, data_range=1, full=True)[1]
    forecast[8, 9] = truth[8, 9] = np.nan
    similarity[5:12, 6:13] = np.nan
    assert compute_ssim(forecast, truth)[0] == pytest.approx(np.nanmean(similarity[3:-3, 3:-3]), 1e-9)
    is_observed = ~np.isnan(truth)
    assert compute_psnr(forecast, truth)[0] == pytest.approx(
        peak_signal_noise_ratio(truth[is_observed], forecast[is_observed]), 1e-9
    )


def test_masked_grid_scores_equal_cropped_grid_scores():
    options = {"metrics": IMAGE_METRICS, "frame_sums": True}
    masked, cropped = DATA.where(DATA["lon"] < DATA["lon"][9]), DATA.isel(lon=slice(9))
    pd.testing.assert_series_equal(
        compute_overall_scores(masked, "persistence", **options),
        compute_overall_scores(cropped, "persistence", **options),
    )


def test_image_scores_are_independent_of_chunking_with_invalid_frames(monkeypatch):
    data = DATA.copy(deep=True)
    data["t2m"][48::4, 4] = np.nan
    expected = compute_overall_scores(data, "persistence", metrics=IMAGE_METRICS)
    monkeypatch.setattr("fieldcast.core.limits.CHUNK_VALUES", 1000)
    assert expected.notna().all()
    pd.testing.assert_series_equal(compute_overall_scores(data, "persistence", metrics=IMAGE_METRICS), expected)


def test_perfect_frame_is_capped_and_missing_forecast_gives_nan():
    truth = np.random.default_rng(0).random((8, 8))
    assert (compute_ssim(truth, truth)[0], compute_psnr(truth, truth)[0]) == pytest.approx((1, 100))
    forecast = np.where(truth == truth.max(), np.nan, truth)
    assert np.isnan([compute_ssim(forecast, truth)[0], compute_psnr(forecast, truth)[0]]).all()


@pytest.mark.parametrize(
    ("data", "undefined_metrics", "reason"),
    [
        (make_grid(np.ones((60, 8, 8))), IMAGE_METRICS, "constant in training"),
        (DATA.where(DATA["lat"] != DATA["lat"][4]), ["ssim"], "no window"),
        (
            make_grid(180 + generate_red_noise(60, (8, 8)), standard_name="wind_from_direction", units="degree"),
            IMAGE_METRICS,
            "no range",
        ),
    ],
)
def test_undefined_image_score_is_omitted_with_reason(data, undefined_metrics, reason):
    scores = score_data(fit_model(data), data, metrics=IMAGE_METRICS)
    assert [name for name in IMAGE_METRICS if scores.overall[name].isna().all()] == undefined_metrics
    assert reason in scores.caveats["t2m"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (make_temperature(60), {"metrics": "ssim"}, "4 x 5"),
        (DATA.isel(lat=0, drop=True).drop_vars("lon").rename(lon="station"), {"metrics": "psnr"}, "not on a grid"),
        (DATA, {"metrics": "sim"}, "Did you mean 'ssim'"),
        (DATA, {"data_range": 1}, "neither is requested"),
        *(
            (DATA, {"metrics": IMAGE_METRICS, "data_range": data_range}, "data_range")
            for data_range in (0, (2, 1), (1, 2, 3), np.inf, "x")
        ),
    ],
)
def test_evaluate_rejects_invalid_image_options(data, options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        compute_overall_scores(data, **options)


@pytest.mark.parametrize("targets", [2, 5])
def test_evaluate_command_uses_saved_range_of_each_target(targets, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = xr.Dataset({f"v{n}": DATA["t2m"] * (n + 1) for n in range(targets)})
    data.to_netcdf("data.nc")
    fit_model(data, "persistence", target=list(data)).save("model")

    def run_evaluate(options):
        monkeypatch.setattr(sys, "argv", f"fieldcast evaluate model data.nc --metrics ssim,psnr {options}".split())
        with pytest.raises(SystemExit, match="0"):
            main()
        return capsys.readouterr().out

    printed, training_values = run_evaluate("--frame-sums"), data["v1"].values[:45]
    assert f"v1 is scored on the range {training_values.min():g} to {training_values.max():g}" in printed
    assert all(printed.count(label) == targets for label in ("SSIM", "PSNR (dB)", "MAE, frame sum"))
    row = json.loads(run_evaluate("--data-range=-5,900 --json"))["scores"]["overall"][0]
    assert (row["range_low"], row["range_high"]) == (-5, 900)
