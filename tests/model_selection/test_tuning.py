"""Hyperparameter search with `tune`."""

import json
import signal
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from sklearn.ensemble import RandomForestRegressor
from support.fields import make_grid, make_temperature

import fieldcast as fc
from fieldcast.core.errors import DataError, FileError, OptionError
from fieldcast.forecasters.builder import build_pipeline
from fieldcast.forecasters.registry import MODELS
from fieldcast.model_selection.search_space import Range, build_default_space
from fieldcast.model_selection.study import Study, TuningTrial, decode_draws
from fieldcast.runtime.fingerprint import RunFingerprint
from fieldcast.training.config import resolve_config
from fieldcast.training.data import load_training_data

SPACE = {"history": "1:12", "neighbours": [True, False]}


def make_lagged_data(steps=300):
    """Return data with an autoregressive lag of 30 steps, which exceeds the default history of 24."""
    noise = np.random.default_rng(0).normal(size=(steps, 3, 3))
    return make_grid(lfilter([1], [1, *[0] * 29, -0.9], noise, axis=0))


def run_tuning(data=None, **options):
    defaults = {"horizon": 2, "space": SPACE, "trials": 4, "climatology": False}
    return fc.tune(make_temperature() if data is None else data, "linear", **defaults | options)


def get_trial_results(result):
    return result.trials.drop(columns="seconds")


def test_the_default_space_finds_a_longer_history_and_the_holdout_confirms_it():
    data = make_lagged_data(600)
    result = fc.tune(data, "linear", horizon=2, trials=8, climatology=False)
    assert set(result.space) == {"history", "neighbours"}
    assert result.best["history"] >= 30
    assert result.holdout.loc[("t2m", "tuned"), "skill_low"] > 0.3
    for row, options in (("tuned", result.best), ("defaults", {"model": "linear", "horizon": 2, "climatology": False})):
        scores = fc.evaluate(fc.fit(data.isel(time=slice(510)), **options), data, by_lead=False)
        assert result.holdout.loc[("t2m", row), "rmse"] == pytest.approx(scores.loc[("t2m", "linear"), "rmse"])
    assert "optimistic" in result.notes[0]


def test_first_trial_scores_the_defaults_on_the_selection_period():
    data = make_temperature(200)
    model = fc.fit(data.isel(time=slice(136)), "linear", horizon=2, history=24, climatology=False)
    scores = fc.evaluate(model, data.isel(time=slice(170)), by_lead=False)
    assert run_tuning(data, trials=1).trials.loc[0, "rmse"] == pytest.approx(scores["rmse"].iloc[0])


def test_holdout_values_do_not_affect_trials():
    data = make_temperature()
    changed = data.copy(deep=True)
    changed.t2m[-22:] += np.random.default_rng(0).normal(size=(22, 4, 5)).astype("float32")
    first, second = run_tuning(data), run_tuning(changed)
    pd.testing.assert_frame_equal(get_trial_results(first), get_trial_results(second))
    assert not first.holdout.equals(second.holdout)


@pytest.mark.parametrize("name", [name for name, spec in MODELS.items() if spec.anomalies and name != "auto"])
def test_default_space_contains_only_valid_options(name):
    config = resolve_config(name, {})
    data = load_training_data(make_temperature(60, (8, 8)), config)
    space = build_default_space(config, data, data.record)
    assert not config.spec.is_network or ({"learning_rate", "history"} <= space.keys() and len(space) > 5)
    for option, dimension in space.items():
        for value in (dimension.low, dimension.high) if isinstance(dimension, Range) else dimension:
            config.with_options({option: value})


def test_sampler_converges_and_repeats_no_trial():
    space = {"x": Range(0.0, 1.0), "n": (1, 2, 4)}
    study = Study.open(None, RunFingerprint({}), space, None)
    for _ in range(35):
        draws = study.suggest(0, dict)
        study.add(TuningTrial(draws=draws, rmse=abs(decode_draws(draws, space).get("x", 0) - 0.8), seconds=0))
    errors = [trial.rmse for trial in study.trials]
    assert np.median(errors[-10:]) < 0.1 < np.median(errors[:9])
    result = run_tuning(space={"history": [1, 2, 3]}, trials=9)
    assert sorted(result.trials["history"][1:]) == [1, 2, 3]
    assert "no untried options" in result.notes[0]


def test_a_failing_trial_does_not_end_the_study():
    result = run_tuning(space={"history": [2, 140]}, trials=3)
    assert result.trials["rmse"].isna().tolist() == (result.trials["history"] == 140).tolist()
    assert "1 of 3 trials failed" in result.notes[0]


def test_tune_accepts_a_custom_regressor():
    forest = RandomForestRegressor(2, max_depth=2)
    result = fc.tune(make_temperature(), forest, horizon=1, space={"history": [1, 2]}, trials=2, holdout=0)
    assert result.best["model"] is forest
    assert result.trials["rmse"].notna().all()


def test_tune_reports_the_first_failure_if_all_trials_fail(monkeypatch):
    monkeypatch.setattr("fieldcast.training.runner.build_pipeline", lambda *_: 1 / 0)
    with pytest.raises(DataError, match=r"Every trial failed\.\nThe first: ZeroDivisionError"):
        run_tuning()


def test_resumed_study_matches_an_uninterrupted_one(tmp_path, monkeypatch):
    uninterrupted, fits = run_tuning(trials=11, holdout=0), []

    def build_with_interrupt(*arguments):
        fits.append(arguments)
        if len(fits) == 10:
            raise KeyboardInterrupt
        return build_pipeline(*arguments)

    monkeypatch.setattr("fieldcast.training.runner.build_pipeline", build_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_tuning(trials=11, holdout=0, study=tmp_path / "study.json")
    resumed = run_tuning(trials=11, holdout=0, study=tmp_path / "study.json")
    assert len(fits) == 12
    pd.testing.assert_frame_equal(get_trial_results(resumed), get_trial_results(uninterrupted))


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_process_killed_during_save_loses_only_that_trial(tmp_path):
    make_temperature().to_netcdf(tmp_path / "data.nc")
    script = f"""
import os, signal, fieldcast as fc
saves = []
def fsync(file):
    saves.append(file)
    if len(saves) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
fc.tune("data.nc", "linear", horizon=2, space={SPACE}, trials=4, climatology=False, study="study.json")
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    journal = json.loads((tmp_path / "study.json").read_text())["state"]["journal"]
    stored_trials = [entry["user_attrs"] for entry in journal if "user_attrs" in entry]
    resumed = run_tuning(study=tmp_path / "study.json")
    assert len(stored_trials) == 2
    assert resumed.trials["seconds"][:2].tolist() == [trial["seconds"] for trial in stored_trials]
    pd.testing.assert_frame_equal(get_trial_results(resumed), get_trial_results(run_tuning()))


@pytest.mark.parametrize(
    ("change", "field_name"),
    [
        ({"data": make_temperature(seed=1)}, "the fingerprint of the values"),
        ({"horizon": 3}, "horizon"),
        ({"space": {"history": "1:6"}}, "space"),
        ({"holdout": 0.2}, "holdout"),
        ({"seed": 1}, "seed"),
    ],
)
def test_study_rejects_different_data_or_settings(change, field_name, tmp_path):
    run_tuning(trials=1, study=tmp_path / "study.json")
    with pytest.raises(OptionError, match=f"belongs to another run: {field_name} was"):
        run_tuning(study=tmp_path / "study.json", **change)


def test_study_rejects_unrelated_files_and_concurrent_searches(tmp_path):
    (tmp_path / "notes.json").write_text('{"trials": []}')
    with pytest.raises(FileError, match="not a fieldcast study"):
        run_tuning(study=tmp_path / "notes.json")
    assert (tmp_path / "notes.json").read_text() == '{"trials": []}'
    first, second = (Study.open(tmp_path / "study.json", RunFingerprint({}), {}, None) for _ in range(2))
    first.add(TuningTrial(draws={}, rmse=1, seconds=0))
    with pytest.raises(FileError, match="changed by another run"):
        second.add(TuningTrial(draws={}, rmse=2, seconds=0))


def test_study_restores_failed_trials_and_first_trial_budget(tmp_path):
    space = {"x": Range(0.0, 1.0), "name": ("b", "a")}
    trials = [TuningTrial({}, 2.0, 0.5), TuningTrial({"x": 0.123456789, "name": 1}, None, 1.5, "ValueError")]
    study = Study.open(tmp_path / "study.json", RunFingerprint({}), space, 10.0)
    for trial in trials:
        study.add(trial)
    resumed = Study.open(tmp_path / "study.json", RunFingerprint({}), space, 20.0)
    assert (resumed.trials, resumed.trial_budget) == (trials, 10.0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"fieldcast_study": 1, "terms": {}, "trial_budget": None, "trials": []}, "another version of fieldcast"),
        ({"format": 2, "fingerprint": {}, "state": {"trial_budget": None, "journal": [{"op_code": 0}]}}, "is damaged"),
    ],
)
def test_format_1_or_damaged_study_is_rejected_and_unchanged(content, message, tmp_path):
    (tmp_path / "study.json").write_text(json.dumps(content))
    with pytest.raises(FileError, match=message):
        Study.open(tmp_path / "study.json", RunFingerprint({}), {}, None)
    assert json.loads((tmp_path / "study.json").read_text()) == content


def test_exhausted_time_budget_ends_the_search():
    result = run_tuning(time_budget=1e-6)
    assert len(result.trials) == 1
    assert "time_budget ended the search after 1 of 4" in result.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"histroy": [1]}}, "Did you mean 'history'"),
        ({"space": {"history": [0, 2]}}, "history=0 is not allowed"),
        ({"space": {"history": "9:3"}}, "requires numbers with low < high"),
        ({"space": {"history": 3}}, "neither up to 10,000 choices nor a range"),
        ({"space": {"seed": [1, 2]}}, "the same in every trial"),
        ({"history": 3}, "both fixed and in `space`"),
        ({"space": None, "history": 3, "neighbours": False}, "no option left to search"),
        ({"trials": 0}, "trials=0 is not allowed"),
    ],
)
def test_tune_rejects_invalid_search_options(options, message):
    with pytest.raises(OptionError, match=message):
        run_tuning(**options)


def test_tune_rejects_auto():
    with pytest.raises(OptionError, match="selects its own options"):
        fc.tune(make_temperature(), "auto")


def test_tune_command_writes_a_valid_config_file(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_lagged_data().to_netcdf("data.nc")
    command = "tune data.nc --model mlp --horizon 2 --max-steps 2 --trials 3 --study s.json -o best.toml"
    command += " --space history=31,32 --space learning-rate=1e-4:1e-2:log --space clip_norm=none"
    assert "On the holdout" in command_line(command).out
    result = json.loads(command_line(f"{command} --json").out)
    best = tomllib.loads((tmp_path / "best.toml").read_text())
    assert len(result["trials"]) == 3
    assert best == result["best"] | {"clip_norm": "none"}
    command_line("fit data.nc -o m.fieldcast --config best.toml")
    model = fc.load("m.fieldcast")
    assert (model.name, model.history, model.plan["learning_rate"]) == ("mlp", best["history"], best["learning_rate"])
