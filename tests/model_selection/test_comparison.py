import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.linear_model import Ridge
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.evaluation.scores import Scores
from fieldcast.evaluation.summary import summarize_scores
from fieldcast.inference.model import FittedModel

SIZES = {"history": 4, "horizon": 3}
DATA = make_temperature(400)


class FailingRegressor(Ridge):
    """Raises `error` in `fit` if `stage` is "fit", and otherwise in `predict`."""

    def __init__(self, error=None, stage="fit"):
        super().__init__()
        self.error, self.stage = error, stage

    def fit(self, x, y, sample_weight=None):
        if self.stage == "fit":
            raise self.error
        return super().fit(x, y)

    def predict(self, x):
        raise self.error


@pytest.fixture(scope="module")
def ranking():
    return fc.compare(DATA, ["var", ("linear", {"history": 2}), Ridge()], metrics="acc", **SIZES)


@pytest.fixture
def fitted_models(monkeypatch):
    """Record every model that is fitted."""
    models = []

    def record_model(*arguments, **keywords):
        model = FittedModel(*arguments, **keywords)
        models.append(fc.Model.from_fitted(model))
        return model

    monkeypatch.setattr("fieldcast.training.runner.FittedModel", record_model)
    return models


def make_external_forecast(noise=0.1, every=2):
    """Return the truth plus `noise`, initialized at a stride of `every` steps."""
    starts, leads = np.arange(0, 396, every), np.arange(1, 4)
    values = DATA["t2m"].values[starts[:, None] + leads]
    values = values + np.random.default_rng(5).normal(0, noise, values.shape)
    coords = {"init_time": DATA["time"].values[starts], "lead_time": leads.astype("m8[h]")}
    dims = ("init_time", "lead_time", "lat", "lon")
    return xr.Dataset({"t2m": (dims, values, {"units": "K"})}, coords | {"lat": DATA["lat"], "lon": DATA["lon"]})


def test_compare_rows_match_evaluate_on_the_holdout(ranking):
    result = ranking.loc["t2m"]
    assert set(result.index) == {"persistence", "climatology", "linear", "var", "linear(history=2)", "Ridge"}
    assert result["rmse"].is_monotonic_increasing
    assert result["count"].nunique() == 1
    for name in ("var", "climatology"):
        expected = fc.evaluate(fit_quickly(DATA.isel(time=slice(340)), name), DATA, by_lead=False, metrics="acc").iloc[
            0
        ]
        np.testing.assert_allclose(result.loc[name, expected.index].astype(float), expected, rtol=1e-5)
    np.testing.assert_allclose(result["skill_persistence"], 1 - result["rmse"] / result["rmse"]["persistence"])
    best = result.iloc[0]
    assert 0 < best["skill_persistence_low"] < best["skill_persistence"] < best["skill_persistence_high"]
    assert (result[["fit_seconds", "predict_seconds"]] > 0).all(axis=None)


def test_weighted_losses_average_to_the_mse(ranking):
    losses = ranking.scores.losses
    assert losses["init_time"][0] == DATA["time"][339]
    pooled = losses.weighted(losses["weight"]).mean(["init_time", "lead", "target"])
    np.testing.assert_allclose(pooled, ranking.scores.overall["mse"])


def test_ranking_displays_and_pickles_with_its_metadata(ranking):
    assert "area-weighted" in repr(ranking)
    assert ranking.verdict[0] in ranking._repr_html_()
    assert pickle.loads(pickle.dumps(ranking)).notes == ranking.notes
    assert type(ranking.head(2)) is pd.DataFrame


def test_holdout_values_do_not_affect_fitted_models(fitted_models):
    changed = DATA.copy(deep=True)
    changed["t2m"][340:] = 3 * changed["t2m"][340:].values[::-1] - 500
    changed["t2m"][350:, 0, 0] = np.nan
    for data in (DATA, changed):
        assert not fc.compare(data, ["var", "gstar", "mlp"], max_steps=6, metrics="crps", members=4, **SIZES).failures
    training = DATA.isel(time=slice(340))
    assert len(fitted_models) == 12
    for first, second in zip(fitted_models[:6], fitted_models[6:], strict=True):
        assert (first.plan, first.notes) == (second.plan, second.notes)
        assert first.stages().equals(second.stages())
        xr.testing.assert_identical(*(item.predict(training, quantiles=[0.1, 0.9]) for item in (first, second)))


def test_each_fold_uses_a_model_fitted_on_all_earlier_steps(fitted_models, tmp_path):
    result = fc.compare(DATA, holdout=0.3, folds=3, backtest=tmp_path / "b.nc", **SIZES)
    saved = xr.load_dataset(tmp_path / "b.nc")["t2m"]
    assert saved.dims == ("model", "init_time", "lead_time", "lat", "lon")
    np.testing.assert_array_equal(saved["init_time"], DATA["time"][279:397])
    assert result.scores.forecasts == 118
    assert [model.training_coverage.last for model in fitted_models if model.name == "linear"] == [279, 319, 359]
    for last, model in ((318, fitted_models[-3]), (319, fitted_models[-2]), (396, fitted_models[-1])):
        prediction = model.predict(DATA.isel(time=slice(last + 1)))["t2m"]
        np.testing.assert_allclose(saved.sel(model="linear", init_time=DATA["time"][last]), prediction, rtol=1e-6)


def test_shared_options_reach_only_models_that_accept_them(fitted_models):
    models = {"a": "seasonal-naive", "b": ("seasonal-naive", {"season": 6, "time_budget": 9})}
    result = fc.compare(DATA, models, season=12, climatology=True, time_budget=30, **SIZES)
    assert [model.options.get("season") for model in fitted_models] == [None, None, None, 12, 6]
    assert [model.options.get("climatology") for model in fitted_models] == [None, None, True, None, None]
    assert "b had a budget of 9 s, unlike the others." in result.notes


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        (["var"], {"season": 3}, "comparison of .* has no option 'season'"),
        (["var"], {"horizn": 3}, "Did you mean 'horizon'"),
        (["var"], {"baseline": "persistence"}, "has no option 'baseline'"),
        (["var", "lineer"], {}, "Did you mean 'linear'"),
        ([("var", {"horizon": 2})], {}, "the same for all"),
        ([("var", {"seed": -1})], {}, r"var\(seed=-1\): seed=-1"),
        (["var", "var"], {}, "Two models are called var"),
        ({"linear": "var"}, {}, "reserved for the reference"),
        (["absent.nc"], {}, "absent.nc"),
        ([], {"holdout": 0}, "holdout=0"),
        ([], {"folds": 50}, "folds=50 is too many"),
        ([], {"backtest": "no/folder.nc"}, "no directory"),
        ([], {"metrics": "ssim"}, "ssim needs windows"),
    ],
)
def test_invalid_arguments_are_rejected_before_fitting(models, options, message, fitted_models):
    with pytest.raises(fc.FieldcastError, match=message):
        fc.compare(DATA, models, **options)
    assert not fitted_models


def test_failed_model_does_not_affect_other_rows(ranking, tmp_path):
    models = {
        "memory": FailingRegressor(MemoryError()),
        "<late>": FailingRegressor(ZeroDivisionError("oops"), "predict"),
        "long": ("var", {"history": 900}),
        "var": "var",
    }
    result = fc.compare(DATA, models, backtest=tmp_path / "b.nc", **SIZES)
    assert list(result.failures) == ["memory", "<late>", "long"]
    for label, text in (("memory", "out of memory"), ("<late>", "oops"), ("long", "history=900")):
        assert text in result.failures[label]
    assert "<late>" not in result._repr_html_()
    pd.testing.assert_series_equal(result["rmse"], ranking["rmse"][result.index])
    assert xr.load_dataset(tmp_path / "b.nc").sizes["model"] == 4


def test_interrupt_keeps_finished_results():
    result = fc.compare(DATA, {"a": "var", "b": FailingRegressor(KeyboardInterrupt()), "c": "seasonal-naive"}, **SIZES)
    assert (result.interrupted, list(result.failures), len(result)) == (True, ["b", "c"], 4)


def test_external_forecast_restricts_scored_origins_and_cells():
    external = make_external_forecast()
    external["t2m"][:, :, 0, 0], external["t2m"][180, 1, 2, 2] = np.nan, np.nan
    result = fc.compare(DATA, {"nwp": external}, metrics="acc", **SIZES)
    assert list(result.index[result["acc"].isna()]) == [("t2m", "climatology")]
    assert result.index[0] == ("t2m", "nwp")
    assert result["rmse"].iloc[0] == pytest.approx(0.1, 0.1)
    assert (result["count"] == 27 * 3 * 19).all()
    assert "scored on the 27 of 58 origins that nwp covers" in result.notes[0]
    assert "1 locations where nwp has no forecast" in result.notes[1]


def test_correction_is_ranked_with_the_raw_forecast_and_linear():
    biased = make_external_forecast(every=1) + 2
    rmse = fc.compare(DATA, baseline=biased, **SIZES).loc["t2m", "rmse"]
    assert rmse["linear(baseline=outside)"] < 0.3 < 1 < rmse["linear"] < rmse["outside"]


def test_compare_supports_clips_and_stations():
    clips = generate_red_noise(7, (80, 3, 4)).swapaxes(0, 1)
    result = fc.compare(clips, axes="sample,time,y,x", holdout=0.25, folds=2, **SIZES)
    assert (result.scores.forecasts, result.scores.overlap, result.failures) == (20, 1, {})
    stations = xr.Dataset({"no2": (("time", "station"), generate_red_noise(200, (3,)))}, {"time": DATA["time"][:200]})
    result = fc.compare(stations, "unet", max_steps=1, **SIZES)
    assert (result.scores.weighting, "needs a grid" in result.failures["unet"]) == ("equally weighted", True)


def test_verdict_reports_only_significant_differences(ranking):
    text = " ".join(ranking.verdict)
    assert "persistence" in next(item for item in ranking.verdict if " significantly better " in item)
    assert "not statistically significant" in text
    assert "as the best of 6" in text
    short = " ".join(fc.compare(DATA.isel(time=slice(70)), **SIZES).verdict)
    assert "too short" in short
    assert "significantly better" not in short
    summary = " ".join(summarize_scores(replace(ranking.scores, model="persistence", is_selected=False)))
    assert "persistence is significantly worse than" in summary


def test_verdict_controls_false_positives_among_equal_models(ranking, monkeypatch):
    from fieldcast.evaluation.significance import PairedLossTest

    rng, scores, claims, naive = np.random.default_rng(0), ranking.scores, 0, 0
    for _ in range(200):
        losses = dict(zip(scores.models, rng.chisquare(20, (6, 200)), strict=True))
        monkeypatch.setattr(
            Scores, "build_paired_test", lambda _, target, a, b, losses=losses: PairedLossTest(losses[a], losses[b], 1)
        )
        means = pd.Series(losses).map(np.mean)
        summary = " ".join(summarize_scores(replace(scores, overall=scores.overall.assign(rmse=means.values))))
        claims += "significantly better" in summary
        naive += scores.build_paired_test("t2m", means.idxmin(), means.idxmax()).compute_p_value() < 0.05
    assert claims <= 14 < 40 < naive


def test_verdict_explains_multiple_comparison_correction(ranking, monkeypatch):
    monkeypatch.setattr("fieldcast.evaluation.significance.PairedLossTest.compute_p_value", lambda _: 0.02)
    text = " ".join(summarize_scores(ranking.scores))
    assert "significantly better" not in text
    assert "p is below 0.05 only before correcting" in text


def test_compare_command_prints_and_writes_the_ranking(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_grid(DATA["t2m"].values, name="t2m", units="K").to_netcdf("d.nc")
    make_external_forecast(every=1).to_netcdf("=nwp.nc")
    base_command = "compare d.nc --horizon 3 --models var,=nwp.nc"
    printed = command_line(f"{base_command} --metrics crps,coverage --members 4 -o t.csv").out
    for text in (
        "area-weighted",
        "=nwp.nc is significantly better",
        "CRPS",
        "coverage",
        "fit (s)",
        ") p<0.001",
        "Wrote t.csv",
    ):
        assert text in printed
    assert pd.read_csv("t.csv")[["model", "weighting"]].iloc[0].tolist() == ["'=nwp.nc", "area-weighted"]
    (tmp_path / "c.toml").write_text('[models]\nshort = ["var", {history = 2}]')
    payload = json.loads(command_line("compare d.nc --config c.toml --json").out)
    assert "short" in [row["model"] for row in payload["ranking"]]
    for arguments, message in {
        "--backtest =nwp.nc": "one of the inputs",
        "--report no/r.html": "no directory",
        "-o t.nc": "End the name in .csv",
        "-o t.csv --report t.csv": "same path",
    }.items():
        assert message in command_line(f"{base_command} {arguments}", status=2).err


def test_compare_command_writes_a_report(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_netcdf("d.nc")
    command_line("compare d.nc --horizon 3 --report r.html")
    assert "fieldcast compare d.nc" in (tmp_path / "r.html").read_text("utf-8")


def test_time_budget_none_removes_the_default_limit(ranking):
    assert "Each fit was allowed 120 s." in ranking.notes
    assert not any("allowed" in note for note in fc.compare(DATA, time_budget=None, **SIZES).notes)
