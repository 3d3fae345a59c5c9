"""Tests of the recipes, their datasets, and the reported differences from the papers."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import ttest_ind
from support.fields import generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.experiments import runner
from fieldcast.experiments.claims import describe_ranking, evaluate_claims
from fieldcast.experiments.config import list_recipes, load_recipe
from fieldcast.experiments.differences import build_headline, list_differences
from fieldcast.experiments.plan import ExperimentPlan

QUICK_OPTIONS = {"small": True, "seeds": 1, "max_steps": 1, "history": 2, "horizon": 2, "batch_size": 2}
SMALL_CLIP_COUNTS = {"clips": 4, "test_clips": 3}


@pytest.fixture(scope="module")
def mnist(tmp_path_factory):
    path, images = (
        tmp_path_factory.mktemp("mnist") / "mnist.npz",
        np.random.default_rng(0).integers(0, 256, (9, 28, 28)),
    )
    np.savez(path, x_train=images[:6], x_test=images[6:])
    return path


@pytest.fixture(scope="module")
def kth(tmp_path_factory):
    """Write videos in which brightness encodes the person and a bright column encodes the frame index."""
    directory = tmp_path_factory.mktemp("kth")
    for person, action in ((1, "boxing"), (16, "walking"), (17, "boxing"), (20, "walking"), (21, "boxing")):
        (directory / action).mkdir(exist_ok=True)
        with av.open(directory / action / f"person{person:02}_{action}_d1_uncomp.avi", "w") as file:
            stream = file.add_stream("ffv1", rate=25, width=16, height=8, pix_fmt="bgr0")
            for index in range(12):
                frame = np.full((8, 16, 3), 10 * person, "uint8")
                frame[:, index] = 255
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
            file.mux(stream.encode())
    (directory / "00sequences.txt").write_text("not a video")
    return directory


def make_monthly_data(steps=120):
    season = 5 * np.cos(2 * np.pi * np.arange(steps) / 12)[:, None, None]
    return make_grid(15 + season + generate_red_noise(steps, (7, 8)), name="sst", freq="MS", units="degC")


def prepare_recipe_data(name, data, small=False, **options):
    return ExperimentPlan.from_config(load_recipe(name), small, data, options).prepare_data()


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize("name", list_recipes())
def test_recipe_rows_have_valid_model_options(name, small):
    plan = ExperimentPlan.from_config(load_recipe(name), small, "unread", {})
    assert list(plan.rows) == ["persistence", *plan.recipe.rows]
    assert plan.recipe.ranked_pairs
    assert not any("time_budget" in plan.get_fit_options(row) for row in plan.rows)


def test_ablation_recipe_matches_paper(mnist):
    plan = ExperimentPlan.from_config(load_recipe("mslkstnet-ablation"), False, mnist, {"models": "method-5"})
    assert plan.rows["method-5"].published == {"frame_mse": 28.682, "frame_mae": 82.049, "ssim": 0.9350}
    expected = {"preset": "paper-mnist", "epochs": 100, "batch_size": 16, "variant": 5, "history": 10, "horizon": 10}
    assert plan.get_fit_options("method-5").items() >= expected.items()
    [split] = plan.prepare_data().splits
    assert (split.validation_fraction, plan.seed_count) == (0, 1)
    assert split.train["pixels"].shape == split.generate_epoch(1)["pixels"].shape == (10_000, 20, 64, 64)
    assert not split.generate_epoch(1)["pixels"][0].equals(split.generate_epoch(2)["pixels"][0])


@pytest.mark.parametrize(
    ("name", "row", "tables"),
    [
        ("mslkstnet-mnist", "simvp", ["two digits"]),
        ("mslkstnet-ablation", "method-1", ["two digits"]),
        ("mslkstnet-temperature", "unet", ["temperature"]),
        ("bi-predrnn-mnist", "bi-predrnn", ["two digits", "three digits", "6 frames"]),
        ("bi-predrnn-kth", "predrnn++", ["KTH"]),
        ("bi-predrnn-sst", "convlstm", ["smoothed", "unsmoothed"]),
        ("bi-predrnn-air", "bi-predrnn", ["smoothed", "unsmoothed"]),
    ],
)
def test_small_run_reports_row_persistence_and_published_scores(name, row, tables, mnist, kth):
    recipe = load_recipe(name)
    data = {"actions": kth, "years": make_temperature(45), "anomalies": make_monthly_data(60)}.get(
        recipe.preparation, mnist
    )
    result = fc.reproduce(name, data, models=row, **QUICK_OPTIONS, **(SMALL_CLIP_COUNTS if data is mnist else {}))
    index = pd.MultiIndex.from_product([tables, ["persistence", row], recipe.metrics])
    assert set(result.scores.index) == set(index)
    published = result.scores["published"].dropna().to_dict()
    assert published == {(tables[0], row, metric): item for metric, item in recipe.rows[row].published.items()}
    assert not result.as_published
    assert result.headline.startswith("NOT the published experiment: it is a small run")
    assert any(item.startswith(f"{row}: max_steps=1 was given, where the recipe has") for item in result.differences)


def test_mape_is_omitted_for_values_crossing_zero():
    noise = generate_red_noise(80, (2, 2))
    data = make_grid(noise, name="wind").merge(make_grid(1000 + noise[::-1], name="pressure"))
    result = fc.reproduce("gstarima-dnn", data, order=(1, 0, 0), **QUICK_OPTIONS)
    metrics = result.scores.reset_index().groupby("table")["metric"].agg(set)
    assert metrics.to_dict() == {"wind": {"rmse", "mae"}, "pressure": {"rmse", "mae", "mape"}}
    assert len(result.claims) == 4
    assert "reports no experiment" in result.headline


def test_persistence_rollout_is_scored_against_true_frames(mnist):
    options = {"models": "persistence", "history": 2, "horizon": 3, **SMALL_CLIP_COUNTS}
    scores = fc.reproduce("bi-predrnn-mnist", mnist, **options).scores["mean"]
    for table, digits, frames in (("9 frames", 2, 11), ("three digits", 3, 5)):
        clips = fc.moving_mnist(mnist, split="test", clips=3, digits=digits, frames=frames)["pixels"].values
        expected = np.square(clips[:, 2:] - clips[:, 1:2]).sum((2, 3)).mean()
        assert scores[table, "persistence", "frame_mse"] == pytest.approx(expected, rel=1e-5)


def test_kth_splits_by_person_into_consecutive_frames(kth):
    [split] = prepare_recipe_data("bi-predrnn-kth", kth, history=2, horizon=2, clips=6).splits
    fitted, test = split.train["pixels"].values, split.tests["KTH"]["pixels"].values
    persons = [np.round(25.5 * clips[:, 0, 0, -1]).tolist() for clips in (fitted, test)]
    assert persons == [[1] * 3 + [16] * 3 + [17] * 3 + [20] * 3, [21] * 3]
    assert split.validation_fraction == 0.5
    assert test[:, :, 0].argmax(-1).tolist() == np.arange(12).reshape(3, 4).tolist()


def test_partial_kth_reports_video_count(kth):
    assert prepare_recipe_data("bi-predrnn-kth", kth, history=2, horizon=2).properties["videos"] == str(
        len([*kth.rglob("person*")])
    )
    assert load_recipe("bi-predrnn-kth").setup["videos"] == "about 600"


def test_reproduce_rejects_output_that_overwrites_input(tmp_path):
    (path := tmp_path / "values.csv").write_text("time,a,b")
    with pytest.raises(fc.FieldcastError, match="one of the inputs"):
        fc.reproduce("gstarima-dnn", path, output=path)


def test_kth_requires_test_persons(kth):
    with pytest.raises(fc.FieldcastError, match="no video of persons 21 to 25"):
        fc.reproduce("bi-predrnn-kth", [kth / "walking"])


def test_anomalies_equal_trailing_mean_minus_training_mean():
    data = make_monthly_data(130)  # 91 months for training, of which 84 form complete years
    smoothed, unsmoothed = prepare_recipe_data("bi-predrnn-sst", data).splits
    expected = (data.rolling(time=12).mean() - data.isel(time=slice(84)).mean("time")).isel(time=slice(11, None))
    xr.testing.assert_allclose(smoothed.tests["smoothed"], expected, atol=1e-4)
    expected = data.groupby("time.month") - data.isel(time=slice(84)).groupby("time.month").mean()
    np.testing.assert_allclose(unsmoothed.tests["unsmoothed"]["sst"], expected["sst"][11:], atol=1e-4)
    assert smoothed.train["time"].equals(data["time"][11:104])


@pytest.mark.parametrize("first", [84, 100])
def test_anomalies_do_not_depend_on_later_months(first):
    data, changed = make_monthly_data(), make_monthly_data()
    changed["sst"][first:] += 10
    for original_split, changed_split in zip(
        *(prepare_recipe_data("bi-predrnn-air", item).splits for item in (data, changed)), strict=True
    ):
        differs = (original_split.tests[original_split.name] != changed_split.tests[original_split.name])["sst"].any(
            ["lat", "lon"]
        )
        assert differs["time"][differs][0] == data["time"][first]


def test_published_period_and_area_match_recipe_setup():
    times = pd.date_range("2015-01-01", "2023-12-31 23:00", freq="h")
    values = xr.DataArray(np.float32(280)).chunk().expand_dims(time=times, lat=128, lon=128)
    data = values.assign_coords(lat=np.linspace(36.7, 24, 128), lon=np.linspace(103, 115.7, 128)).to_dataset(name="t2m")
    plan = ExperimentPlan.from_config(load_recipe("mslkstnet-temperature"), False, data, {})
    actual = plan.prepare_data()
    assert actual.properties == plan.recipe.setup
    assert actual.splits[0].validation_fraction * actual.splits[0].train.sizes["time"] == pytest.approx(8760)


def test_download_request_covers_published_hours_and_area(monkeypatch):
    requests = []
    client = SimpleNamespace(retrieve=lambda dataset, request, file: requests.append(request))
    monkeypatch.setitem(sys.modules, "cdsapi", SimpleNamespace(Client=lambda: client))
    exec(fc.reproduce().loc["mslkstnet-temperature", "request"], {})
    assert sum(len(item["day"]) * len(item["time"]) for item in requests) == (9 * 365 + 2) * 24
    assert requests[0]["area"] == [36.7, 103.0, 24.0, 115.7]


def test_as_published_requires_published_data_and_schedule():
    recipe = load_recipe("mslkstnet-ablation")
    summary = runner.TrainingSummary(
        steps=62_500, batch_size=16, tile=None, device="cuda", precision="bfloat16", diverged=False
    )

    def describe_run(options=(), properties=(), **training):
        plan, properties = (
            ExperimentPlan.from_config(recipe, False, None, dict(options)),
            recipe.setup | dict(properties),
        )
        results = [SimpleNamespace(row="method-5", notes=(), training=summary.model_copy(update=training))]
        return build_headline(plan, properties, results)[0], "\n".join(list_differences(plan, properties, results))

    assert describe_run({"compile": True, "epochs": 100})[0]
    assert "method-5: trained for 62,500 steps at a batch size of 16, in bfloat16 on cuda." in describe_run()[1]
    for (published, text), expected in (
        (describe_run({"epochs": 10}), "epochs=10 was given, where the recipe has 100"),
        (describe_run({"horizon": 5}), "5 steps are forecast from 10"),
        (describe_run(properties={"digits": "4,000"}), "Digits: 4,000. The paper has 60,000"),
        (describe_run(batch_size=8), "lowered from 16"),
        (describe_run(diverged=True), "diverged"),
    ):
        assert not published
        assert expected in text


def test_epochs_override_max_steps_of_small_recipe():
    plan = ExperimentPlan.from_config(load_recipe("mslkstnet-temperature"), True, "unread", {"epochs": 2})
    assert "max_steps" not in plan.get_fit_options("unet")
    assert "epochs" not in plan.get_fit_options("linear")
    assert "max_steps" in replace(plan, user_options={}).get_fit_options("unet")


def test_evaluate_claims_uses_welch_interval():
    scores = {"a": [1.0, 1.1, 1.3], "b": [2.0, 2.4, 2.1], "c": [1.0, 1.5, 2.9]}
    runs = pd.DataFrame([("t", row, x) for row, item in scores.items() for x in item], columns=["table", "row", "mse"])
    claims = evaluate_claims(runs, [("a", "b"), ("b", "a"), ("a", "c"), ("a", "not run")], "mse", set(scores))
    assert claims["verdict"].tolist() == ["held", "reversed", "unclear"]
    low, high = ttest_ind(scores["b"], scores["a"], equal_var=False).confidence_interval()
    assert claims.loc[0, ["margin", "interval"]].tolist() == pytest.approx([(high + low) / 2, (high - low) / 2])
    text = " ".join(describe_ranking(claims, {"persistence": 2.0, "a": 1.1, "b": 2.2}, ["persistence"]))
    assert all(part in text for part in ("did not hold", "b lost to a", "No better than persistence: b."))
    one_seed = evaluate_claims(runs[::3], [("a", "b")], "mse", set(scores))
    assert "untested" in " ".join(describe_ranking(one_seed, {}, []))


def test_checkpoint_skips_completed_fits_and_rejects_other_run(tmp_path, monkeypatch):
    data, options = make_temperature(45), QUICK_OPTIONS | {"models": "unet", "checkpoint": tmp_path}
    first = fc.reproduce("mslkstnet-temperature", data, **options)
    assert (tmp_path / "mslkstnet-temperature-small/unet-temperature-0/network.safetensors").exists()
    seeds, fit = [], runner.fit_resumably
    monkeypatch.setattr(
        runner, "fit_resumably", lambda config, *args: seeds.append(config.task.seed) or fit(config, *args)
    )
    second = fc.reproduce("mslkstnet-temperature", data, **options | {"seeds": 2})
    assert seeds == [1]
    pd.testing.assert_frame_equal(second.runs[:2], first.runs)
    assert second.scores.loc[("temperature", "unet", "mse"), "spread"] == pytest.approx(second.runs["mse"][1:].std())
    with pytest.raises(fc.FieldcastError, match=r"max_steps was \d+ and is now 2"):
        fc.reproduce("mslkstnet-temperature", data, **options | {"max_steps": 2})
    with pytest.raises(fc.FieldcastError, match="the fingerprint of the values was"):
        fc.reproduce("mslkstnet-temperature", data + 1, **options)


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("mslkstnet", None, {}, "Did you mean 'mslkstnet-mnist'"),
        ("mslkstnet-temperature", None, {}, r"(?s)needs `data`.*reanalysis-era5-land"),
        ("mslkstnet-temperature", make_temperature(40), {}, "40 steps leave 31 for training"),
        ("mslkstnet-temperature", make_temperature().isel(lat=0), {}, "one variable on a grid"),
        ("bi-predrnn-sst", make_temperature(), {}, "one step for every month"),
        ("bi-predrnn-sst", make_monthly_data().drop_isel(time=50), {}, "2024-02-01 00:00 is followed by 2024-04-01"),
        ("gstarima-dnn", make_temperature().isel(lat=0, lon=0), {}, "no variable at several locations"),
        ("mslkstnet-ablation", "absent.npz", {}, "Cannot read MNIST"),
        ("mslkstnet-ablation", "unread", {"models": "method5"}, "Did you mean 'method-5'"),
        ("mslkstnet-ablation", "unread", {"widht": 8}, "Did you mean 'width'"),
        ("mslkstnet-ablation", "unread", {"seed": 1}, "Pass `seeds`"),
        ("mslkstnet-ablation", "unread", {"seeds": 0}, "seeds=0"),
        ("mslkstnet-ablation", "unread", {"period": "2020"}, "takes no period"),
        ("mslkstnet-ablation", "unread", {"output": "scores.nc"}, "JSON or CSV"),
    ],
)
def test_reproduce_rejects_invalid_arguments(name, data, options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fc.reproduce(name, data, **options)


def test_cli_without_name_lists_recipes(command_line):
    output = command_line("reproduce").out
    assert all(part in output for part in (*list_recipes(), "person01_boxing", "reanalysis-era5-land"))
    assert len(json.loads(command_line("reproduce --json").out)["recipes"]) == 8


def test_cli_prints_and_saves_results_with_headline(command_line, mnist, tmp_path):
    command = (
        f"reproduce mslkstnet-ablation --data {mnist} --small --models method-4,method-5 --seeds 1 --epochs 1 "
        f"--device cpu --clips 4 --test-clips 2 --history 2 --horizon 2 --width 8 --checkpoint {tmp_path}"
    )
    output = command_line(f"{command} -o {tmp_path}/scores.csv").out
    assert all(part in output for part in ("NOT the published", "28.682", "persistence", "untested", "width=8"))
    saved = pd.read_csv(tmp_path / "scores.csv")
    assert saved["experiment"].str.startswith("NOT").all()
    actual = json.loads(command_line(f"{command} --json").out)
    assert [item["mean"] for item in actual["scores"]] == pytest.approx(saved["mean"].tolist())
    assert (actual["as_published"], actual["fits"][-1]["steps"]) == (False, 1)
