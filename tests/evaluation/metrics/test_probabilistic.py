import json
import operator
from functools import reduce
from operator import add

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scores.continuous import quantile_score
from scores.probability import brier_score_for_ensemble, crps_for_ensemble, rank_histogram
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.api.evaluate import score_data
from fieldcast.core.prediction import PredictionRequest
from fieldcast.data.normals import Normals
from fieldcast.evaluation.aggregation import Aggregator
from fieldcast.evaluation.forecast_batch import ForecastBatch
from fieldcast.evaluation.metrics.probabilistic import MEMBER_SCORES, build_brier_metric

PROBABILISTIC_METRICS = ["crps", "pinball", "coverage", "spread", "rank", "brier"]
DIMS = ("origin", "lead", "target", "location")
ENSEMBLE_METRICS = {name: metric for columns in MEMBER_SCORES.values() for name, metric in columns.items()}


def score_ensemble(members, truth, names, normals=None, chunk_count=1):
    metrics = {name: (ENSEMBLE_METRICS | {"brier": build_brier_metric(0, np.array([True]))})[name] for name in names}
    pieces = zip(np.array_split(members, chunk_count, 1), np.array_split(truth, chunk_count), strict=True)
    chunks = [
        {"m": ForecastBatch(predicted.mean(0), observed, {}, predicted, normals)} for predicted, observed in pieces
    ]
    sums = reduce(add, (next(Aggregator(metrics)(chunk))[1] for chunk in chunks)).sum_over_leads()
    return {name: sums.compute_score(metric)[..., 0] for name, metric in metrics.items()}


@pytest.fixture(scope="module")
def fitted():
    data = make_temperature(400)
    data = data.where(np.random.default_rng(0).random(data["t2m"].shape) > 0.05)
    return fit_quickly(data.isel(time=slice(370)), "linear", calibration=True), data


@pytest.mark.parametrize("chunk_count", [1, 7])
def test_ensemble_scores_with_ties_match_scores_package(chunk_count):
    values = np.random.default_rng(0).normal(size=(8, 20, 2, 1, 9)).clip(min=0)
    members, truth = values[1:], np.where(values[0] > 1.5, np.nan, values[0])
    actual = score_ensemble(members, truth, ["crps", "brier", "rank"], chunk_count=chunk_count)
    predicted, observed = xr.DataArray(members, dims=("member", *DIMS)), xr.DataArray(truth, dims=DIMS)
    assert actual["crps"] == pytest.approx(crps_for_ensemble(predicted, observed, "member", method="fair").item())
    brier = brier_score_for_ensemble(predicted, observed, "member", 0, event_threshold_operator=operator.gt)
    assert actual["brier"] == pytest.approx(brier.item())
    np.testing.assert_allclose(actual["rank"], rank_histogram(predicted, observed, "member"), rtol=1e-6)


@pytest.mark.parametrize(("member_count", "scale"), [(2, 1), (20, 1), (20, 0.5)])
def test_spread_skill_ratio_matches_theory_for_any_ensemble_size(member_count, scale):
    values = np.random.default_rng(0).normal(size=(member_count + 1, 100, 1, 1, 200))
    expected = np.sqrt(scale**2 * (1 + 1 / member_count) / (1 + scale**2 / member_count))
    assert score_ensemble(scale * values[1:], values[0], ["spread_skill"])["spread_skill"] == pytest.approx(
        expected, 0.02
    )


def test_missing_member_makes_all_scores_nan():
    values = np.random.default_rng(0).normal(size=(4, 3, 1, 1, 2))
    values[1, 0, 0, 0, 0] = np.nan
    normals = Normals(*np.array([0, -0.4, 0.4, 0, 0]))
    assert all(
        np.isnan(values).all()
        for values in score_ensemble(values[1:], values[0], [*ENSEMBLE_METRICS, "brier"], normals).values()
    )


@pytest.mark.parametrize(("floor", "tie_fraction"), [(-9, 0), (0, 2 / 3)])
def test_rpss_is_zero_for_climatological_ensemble(floor, tie_fraction):
    values = np.random.default_rng(0).normal(size=(4, 200, 1, 1, 200)).clip(min=floor)
    normals = Normals(*np.array([0, max(floor, -0.4307), 0.4307, tie_fraction, 0]))
    assert score_ensemble(values[1:], values[0], ["rpss"], normals)["rpss"] == pytest.approx(0, abs=0.01)


def test_evaluate_scores_model_distribution(fitted):
    model, data = fitted
    actual = fc.evaluate(
        model,
        data,
        metrics=PROBABILISTIC_METRICS,
        quantiles=[0.1, 0.5, 0.9],
        members=9,
        thresholds=[280, 283.5],
        equal_weights=True,
    )
    record, origins = model.read(data).record, np.arange(370, 398)
    predicted = model.predict_distribution(record, origins, PredictionRequest((0.1, 0.5, 0.9), 9))
    truth, members = (
        xr.DataArray(record.read_targets(origins, 3), dims=DIMS),
        xr.DataArray(predicted.members, dims=("m", *DIMS)),
    )
    low, middle, high = (xr.DataArray(quantile, dims=DIMS).where(truth.notnull()) for quantile in predicted.quantiles)
    by_lead, reduced_dims = {"preserve_dims": ["lead"]}, ["origin", "target", "location"]
    losses = [
        quantile_score(quantile, truth, level, **by_lead)
        for quantile, level in ((low, 0.1), (middle, 0.5), (high, 0.9))
    ]
    expected = {
        "crps": crps_for_ensemble(members, truth, "m", method="fair", **by_lead),
        "pinball": sum(losses) / 3,
        "coverage": ((low <= truth) & (truth <= high)).where(truth.notnull()).mean(reduced_dims),
        "width": (high - low).mean(reduced_dims),
        "brier_283.5": brier_score_for_ensemble(members, truth, "m", 283.5, **by_lead).squeeze(),
        "rank_10": rank_histogram(members, truth, "m", **by_lead).isel(rank=-1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(actual.loc["t2m", "linear"][name], values, rtol=2e-3, err_msg=name)
    point = actual.loc["t2m", "persistence"]
    np.testing.assert_allclose(point[["crps", "pinball"]], np.outer(point["mae"], [1, 0.5]), rtol=1e-5)
    assert list(point.columns[point.isna().all()]) == [
        *("coverage", "width", "spread", "spread_skill"),
        *(f"rank_{rank}" for rank in range(1, 11)),
    ]


@pytest.mark.parametrize("name", ["linear", "persistence"])
def test_probabilistic_scores_are_independent_of_chunking(name, monkeypatch):
    data = make_grid(
        280 + generate_red_noise(400) * np.exp(generate_red_noise(400, autocorrelation=0.97, seed=1) / 4)
    )  # varying volatility
    fitted = fit_quickly(data.isel(time=slice(370)), name, calibration=True), data
    expected = fc.evaluate(*fitted, metrics=PROBABILISTIC_METRICS, members=5, thresholds=280)
    monkeypatch.setattr("fieldcast.core.limits.CHUNK_VALUES", 3000)
    pd.testing.assert_frame_equal(
        fc.evaluate(*fitted, metrics=PROBABILISTIC_METRICS, members=5, thresholds=280), expected, rtol=1e-4
    )


def test_rpss_uses_monthly_terciles_of_earlier_steps():
    values = 10 * np.sin(np.arange(360) * np.pi / 6)[:, None, None] + generate_red_noise(360, autocorrelation=0.9)
    data = make_grid(values, freq="MS")
    model = fit_quickly(data.isel(time=slice(300)), "linear", calibration=True, horizon=1)
    actual = fc.evaluate(model, data, metrics="rpss", by_lead=False, equal_weights=True).loc["t2m", "rpss"]
    values = data["t2m"].values
    edges = np.tile(np.quantile(values[:300].reshape(25, 12, 4, 5), [1 / 3, 2 / 3], axis=0), (1, 5, 1, 1))
    outcomes, thirds = values[300:] < edges, np.array([1 / 3, 2 / 3])[:, None, None, None]
    climatology_score = np.square(thirds - outcomes).sum()
    assert actual["persistence"] == pytest.approx(1 - ((values[299:-1] < edges) != outcomes).sum() / climatology_score)
    assert actual["linear"] > 0.3
    with pytest.raises(fc.FieldcastError, match=r"reference is too short.*\n.*earlier years"):
        fc.evaluate(model, data.isel(time=slice(280, None)), metrics="rpss")


def test_probabilistic_scores_skip_directions_and_apply_thresholds_per_target():
    data = make_temperature(300).assign(wd=make_grid(180 + 9 * generate_red_noise(300), units="degree")["t2m"])
    data["rain"] = make_grid(generate_red_noise(300, seed=1).clip(min=0), units="mm")["t2m"]
    model = fit_quickly(data.isel(time=slice(280)), "linear", calibration=True, target=["wd", "t2m", "rain"])
    scores = score_data(model, data, metrics=PROBABILISTIC_METRICS, thresholds={"rain": 0, "t2m": 280}, members=4)
    actual = scores.overall.xs("linear", level="model")[["crps", "coverage", "brier_0", "brier_280"]]
    assert actual.notna().values.tolist() == [[False] * 4, [True, True, False, True], [True, True, True, False]]
    assert "a direction has no order" in scores.caveats["wd"]
    with pytest.raises(fc.FieldcastError, match="units differ"):
        fc.evaluate(model, data, metrics="brier", thresholds=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "brier"}, "Give `thresholds`"),
        ({"thresholds": 280}, "thresholds is for .*brier"),
        ({"metrics": "brier", "thresholds": "t2=1"}, "Did you mean 't2m'"),
        ({"metrics": "coverage", "quantiles": 0.5}, "bounds no interval"),
        ({"metrics": "pinball", "quantiles": [0.5, 1]}, "less than 1"),
        ({"metrics": "crps", "members": 1}, "members=1"),
    ],
)
def test_evaluate_rejects_invalid_probabilistic_options(fitted, options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fc.evaluate(*fitted, **options)


def test_evaluate_command_prints_probabilistic_scores_and_rank_histogram(fitted, command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted[0].save("m")
    fitted[1].to_netcdf("data.nc")
    command = (
        f"evaluate m data.nc --metrics {','.join(PROBABILISTIC_METRICS)} --members 4 --quantiles 0.1,0.9 "
        f"--thresholds t2m=280,283"
    )
    printed = command_line(command).out
    assert all(text in printed for text in ("CRPS", "Brier, above 283", "The 80% interval", "among 4 ensemble members"))
    model, persistence = json.loads(command_line(f"{command} --json").out)["scores"]["overall"]
    assert sum(model[f"rank_{rank}"] for rank in range(1, 6)) == pytest.approx(1)
    assert persistence["rank_1"] is None
