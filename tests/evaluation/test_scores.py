import numpy as np
import pandas as pd
import pytest
import scores.continuous as oracle
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mean_absolute_percentage_error, r2_score
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.api.evaluate import score_data
from fieldcast.cli.views.scores import describe_scores
from fieldcast.evaluation.aggregation import Aggregator
from fieldcast.evaluation.forecast_batch import ForecastBatch
from fieldcast.evaluation.metrics.deterministic import METRICS
from fieldcast.reporting.tables import render_text


def aggregate_batch(forecast, truth):
    return next(Aggregator(METRICS)({"": ForecastBatch(forecast, truth)}))[1]


def test_evaluate_matches_reference_scores_on_held_out_steps():
    data = make_temperature().assign(dew=make_temperature(seed=1)["t2m"] * 2)
    data = data.where(np.random.default_rng(0).random(data["t2m"].shape) > 0.1)
    model = fit_quickly(data.isel(time=slice(130)), "linear", target=["t2m", "dew"])
    by_lead, overall = (
        fc.evaluate(model, data, by_lead=is_by_lead, equal_weights=True) for is_by_lead in (True, False)
    )
    oracles = {"mse": oracle.mse, "rmse": oracle.rmse, "mae": oracle.mae, "bias": oracle.additive_bias}
    for name in ("t2m", "dew"):
        predicted = xr.DataArray([model.predict(data.isel(time=slice(start)))[name] for start in range(130, 148)])
        truth = xr.DataArray([data[name][start : start + 3] for start in range(130, 148)])
        for metric, score in oracles.items():
            actual = by_lead[metric].loc[name].loc["linear"]
            np.testing.assert_allclose(actual, score(predicted, truth, preserve_dims=["dim_1"]), atol=1e-4, rtol=1e-4)
            assert overall.loc[(name, "linear"), metric] == pytest.approx(score(predicted, truth).item(), 1e-4, 1e-4)
        for actual, leads in ((overall.loc[(name, "linear")], slice(None)), (by_lead.loc[(name, "linear", 2)], 1)):
            is_observed = truth[:, leads].notnull().values
            pair = [array.values[:, leads][is_observed].astype(float) for array in (truth, predicted)]
            assert actual["mape"] == pytest.approx(100 * mean_absolute_percentage_error(*pair), 1e-4)
            assert actual["r2"] == pytest.approx(r2_score(*pair), 1e-4)


@given(st.integers(1, 9))
def test_aggregation_is_independent_of_chunking(split_index):
    forecast, truth = np.random.default_rng(split_index).normal(9, size=(2, 10, 3, 2, 5))
    truth[truth > 10], truth[:3, 0] = np.nan, np.nan
    expected = aggregate_batch(forecast, truth)
    chunked = aggregate_batch(forecast[:split_index], truth[:split_index]) + aggregate_batch(
        forecast[split_index:], truth[split_index:]
    )
    for metric in METRICS.values():
        np.testing.assert_allclose(chunked.compute_score(metric), expected.compute_score(metric), equal_nan=False)


def test_missing_forecast_makes_score_nan():
    forecast, truth = np.ones((2, 4, 1, 1, 3))
    forecast[0, 0, 0, 0] = np.nan
    assert np.isnan(aggregate_batch(forecast, truth).compute_score(METRICS["mae"])).all()


def test_evaluate_uses_first_steps_of_new_data_as_history():
    data = make_temperature()
    scores = fc.evaluate(fit_quickly(data.isel(time=slice(100)), "linear"), data.isel(time=slice(100, None)))
    assert (scores["count"] == (50 - 4 - 2) * 20).all()


def test_evaluate_never_scores_training_steps():
    data = make_temperature()
    with pytest.raises(fc.FieldcastError, match="nothing to score"):
        fc.evaluate(fit_quickly(data, "linear"), data)


def test_r2_is_accurate_with_large_offset():
    truth, noise = np.random.default_rng(0).normal(size=(2, 50, 2, 1, 40))
    forecast, truth = 1e8 + truth + noise / 2, 1e8 + truth
    sums = (aggregate_batch(forecast[:20], truth[:20]) + aggregate_batch(forecast[20:], truth[20:])).sum_over_leads()
    assert sums.compute_score(METRICS["r2"]) == pytest.approx(r2_score(truth.ravel(), forecast.ravel()), 1e-6)


@pytest.mark.parametrize(
    ("values", "attrs", "undefined_metrics", "reason"),
    [
        (generate_red_noise(80) - 50, {}, [], "MAPE (%)"),
        (generate_red_noise(80), {}, ["mape"], "range includes zero"),
        (generate_red_noise(80).clip(min=0), {}, ["mape"], "range includes zero"),
        (np.full((80, 4, 5), 273.15), {}, ["r2"], "every scored value is 273.15"),
        (
            180 + generate_red_noise(80),
            {"standard_name": "wind_from_direction", "units": "degree"},
            ["mape", "r2"],
            "direction",
        ),
    ],
)
def test_undefined_score_is_omitted_with_reason(values, attrs, undefined_metrics, reason):
    data = make_grid(values, name="field", **attrs)
    scores = score_data(fit_quickly(data.isel(time=slice(60)), "linear"), data)
    for table in (scores.overall, scores.by_lead):
        assert list(table.columns[table.isna().all()]) == list(table.columns[table.isna().any()]) == undefined_metrics
    printed = render_text(describe_scores(scores))
    assert reason in printed
    assert ("MAPE (%)" in printed) == ("mape" not in undefined_metrics)


def test_evaluate_also_scores_baseline_of_hybrid():
    data = make_temperature()
    train = data.isel(time=slice(120))
    hybrid, baseline_scores = (fc.evaluate(fit_quickly(train, name), data).loc["t2m"] for name in ("mlp", "linear"))
    assert list(hybrid.index.unique("model")) == ["mlp", "linear", "persistence"]
    pd.testing.assert_frame_equal(hybrid.loc["linear"], baseline_scores.loc["linear"])
    assert not hybrid.loc["mlp"].equals(hybrid.loc["linear"])


@pytest.mark.parametrize(("baseline", "rows"), [(None, []), ("persistence", ["anomaly persistence"])])
def test_evaluate_always_includes_persistence(baseline, rows):
    data = make_temperature()
    scores = fc.evaluate(fit_quickly(data.isel(time=slice(120)), "mlp", baseline=baseline), data, by_lead=False)
    assert list(scores.loc["t2m"].index) == ["mlp", *rows, "persistence"]


@pytest.mark.parametrize("targets", [1, 8])
def test_forecast_reports_baseline_once_with_network_improvement(targets):
    data = xr.Dataset({f"v{seed}": make_temperature(seed=seed)["t2m"] for seed in range(targets)})
    scores = fc.forecast(data, "mlp", target=list(data), history=4, horizon=3, max_steps=20, validation=0).scores
    actual = scores.overall.loc["v0"]
    assert list(actual.index).count("linear") == 1
    printed = render_text(describe_scores(scores))
    assert printed.count("Relative to linear, the network changed RMSE from") == targets
    for label, name in (("MAPE (%)", "mape"), ("R2", "r2")):
        assert f"{label} from {actual[name]['linear']:#.4g} to {actual[name]['mlp']:#.4g}" in printed
