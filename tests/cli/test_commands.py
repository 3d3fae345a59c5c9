import json
import re
import subprocess
import sys
from datetime import date
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import typer
import xarray as xr
from support.fields import generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.cli.main import app
from fieldcast.cli.output import print_json
from fieldcast.data.datasets.simulated import simulate_temperature


@pytest.fixture
def run_cli(tmp_path, monkeypatch, command_line):
    monkeypatch.chdir(tmp_path)
    data = make_temperature(200)
    data.to_netcdf("data.nc")
    data.isel(time=slice(150)).to_netcdf("early.nc")
    data.isel(time=slice(20)).to_netcdf("short.nc")
    (data * np.nan).to_netcdf("blank.nc")
    data.assign(dew=data["t2m"] - 3).to_netcdf("two.nc")
    data.expand_dims(level=[850, 500]).to_netcdf("levels.nc")
    return command_line


def test_forecast_prints_scores_and_writes_cf_netcdf(run_cli):
    output = run_cli("forecast data.nc --model mslkstnet --horizon 3 --max-steps 3 --width 16 -o out.nc")
    assert "Training mslkstnet" in output.err
    for word in ("RMSE (K)", "persistence", "seasonal-naive", "climatology", "linear", "refitted through"):
        assert word in output.out
    written = xr.load_dataset("out.nc")
    assert written["time"][0] == np.datetime64("2020-01-09T08:00")
    assert written["t2m"].shape == (3, 4, 5)
    assert written.attrs["Conventions"] == "CF-1.11"
    assert written.cf["forecast_reference_time"].name == "init_time"


def test_fit_predict_and_evaluate_match_python_api(run_cli):
    run_cli("fit early.nc --model linear -o model --history 5 --horizon 2 --no-neighbours")
    model = fc.fit("early.nc", "linear", history=5, horizon=2, neighbours=False)
    run_cli("predict model data.nc -o out.nc --horizon 4")
    xr.testing.assert_equal(xr.load_dataset("out.nc").drop_vars("crs"), model.predict("data.nc", horizon=4))
    rows = json.loads(run_cli("evaluate model data.nc --json").out)["scores"]["by_lead"]
    assert [row["rmse"] for row in rows] == list(fc.evaluate(model, "data.nc")["rmse"])


def test_command_line_overrides_config_file(run_cli):
    Path("job.toml").write_text(
        'model = "seasonal-naive"\nseason = 6\nhorizon = 5\ntarget = ["t2m", "dew"]\ntime-budget = 9'
    )
    plan = json.loads(run_cli("fit two.nc -o model --config job.toml --horizon 2 --json").out)["plan"]
    assert (plan["season"], plan["horizon"], plan["target"]) == (6, 2, ["t2m", "dew"])


def test_config_file_applies_to_saved_model_commands(run_cli):
    run_cli("fit early.nc --model linear -o model --horizon 2")
    Path("predict.toml").write_text('horizon = 5\ndevice = "cpu"')
    assert json.loads(run_cli("predict model data.nc -o out.nc --config predict.toml --json").out)["steps"] == 5
    Path("backtest.toml").write_text("every = 10")
    counts = [
        json.loads(run_cli(f"backtest model data.nc -o out.nc --config backtest.toml --json {extra_flags}").out)[
            "forecasts"
        ]
        for extra_flags in ("", "--every 1")
    ]
    assert counts == [5, 49]
    Path("evaluate.toml").write_text("by-lead = false")
    run_cli("evaluate model data.nc -o out.csv --config evaluate.toml")
    assert "lead" not in Path("out.csv").read_text()


@pytest.mark.parametrize("command", ["evaluate", "explain", "backtest -o out.nc", "predict -o out.nc"])
@pytest.mark.parametrize("option", ["model", "source"])
def test_option_that_duplicates_argument_is_rejected(run_cli, command, option):
    fc.fit("early.nc", "persistence", calibration=False).save("model")
    assert f"{option} is not an option" in run_cli(f"{command} model data.nc --{option} linear", status=2).err


def test_print_json_emits_strict_json(capsys):
    print_json(output=Path("out.nc"), psnr=np.inf, plan={"start": date(2020, 1, 2), "steps": np.int64(3)})
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert result == {"output": "out.nc", "psnr": None, "plan": {"start": "2020-01-02", "steps": 3}}


def test_every_command_and_option_has_help():
    for name, command in typer.main.get_command(app).commands.items():
        assert command.help, name
        for option in command.params:
            assert (option.help or "").partition("[default")[0].strip(), (name, option.name)


def test_inspect_and_models_print_summaries(run_cli):
    data = make_temperature(30).drop_isel(time=[4, 5, 9])
    data["t2m"].attrs["long_name"] = "[bold]hot[/x]"
    data.to_netcdf("holes.nc")
    output = run_cli("inspect holes.nc").out
    assert "step 1 hour, standard calendar, 3 steps missing in 2 gaps" in output
    assert "[bold]hot[/x]" in output
    assert [row["model"] for row in json.loads(run_cli("models --json").out)["models"]] == list(fc.models().index)
    assert "variant" in run_cli("models mslkstnet").out


def test_forecast_prints_one_table_for_many_channels(run_cli):
    (make_temperature(200) * xr.DataArray(range(1, 7), {"level": range(1, 7)})).to_netcdf("six.nc")
    output = run_cli("forecast six.nc --model linear --history 2 --no-neighbours -o out.csv").out
    rows = [line.split() for line in output.splitlines() if "[level=" in line]
    assert [row[0] for row in rows] == [f"t2m[level={level}]" for level in range(1, 7)]
    assert float(rows[5][-1]) == pytest.approx(6 * float(rows[0][-1]), 0.01)


def test_inspect_suggests_runnable_command(run_cli):
    suggested = run_cli("inspect two.nc --period 2020-01-02/ --resample 2h").out.split("Next: fieldcast ")[1]
    assert "in steps of 2 hours" in run_cli(suggested).out


def test_inspect_reports_inferred_target(run_cli):
    data = make_temperature(300, (2, 2)).assign_coords(lat=[1 / 3, 2 / 3])
    data.assign(parts=data["t2m"].expand_dims(part=[np.nan, np.nan], axis=1).drop_attrs()).to_netcdf("odd.nc")
    output = run_cli("inspect odd.nc").out
    for line in ("lat: 2 from 0.33333 to 0.66667\n", "part: 2\n", "t2m was inferred", "--target=t2m -o forecast.nc"):
        assert line in output
    assert "was inferred" not in run_cli("inspect data.nc").out


def test_forecast_notes_better_baseline_and_missing_yearly_cycle(run_cli):
    make_grid(generate_red_noise(100, autocorrelation=0.98), freq="D").to_netcdf("days.nc")
    output = run_cli("forecast days.nc --model seasonal-naive --horizon 1 -o out.nc").out
    assert re.search("still that of seasonal-naive. For that of (persistence|linear|var),", output)
    assert "climatology has no yearly cycle" in output
    assert "t2m for 2020-04-10 00:00." in output
    output = run_cli("forecast data.nc --model linear --horizon 1 -o out.nc").out
    assert "still that of" not in output
    assert "no yearly cycle" not in output


def test_uncalibrated_quantile_preserves_forecast_and_scores(run_cli):
    base_command = "forecast data.nc --model linear --horizon 2 --json"
    baseline_result = json.loads(run_cli(f"{base_command} -o plain.nc").out)
    output = run_cli(f"{base_command} -o out.nc --quantiles 0.0003,0.5 --metrics pinball", status=2)
    result = json.loads(output.out)
    assert list(result["failures"]) == ["metrics", "uncertainty"]
    assert "Request quantiles from" in result["notes"][-1]
    assert "The forecast itself is in out.nc" in output.err
    assert result["scores"] == baseline_result["scores"]
    xr.testing.assert_equal(xr.load_dataset("out.nc"), xr.load_dataset("plain.nc"))


def test_demo_writes_forecast_figure_and_report(run_cli, monkeypatch):
    """Use a smaller simulation; `make package` runs the full demo."""
    monkeypatch.setattr("fieldcast.api.demo.simulate_temperature", lambda: simulate_temperature(15, (10, 15)))
    assert "simulated" in run_cli("demo --time-budget 1").out
    assert xr.load_dataset("fieldcast-demo/simulated-forecast.nc")["t2m"].isnull().mean() == pytest.approx(
        0.2, abs=0.01
    )
    assert matplotlib.image.imread("fieldcast-demo/simulated-forecast.png").std() > 0.1
    assert "<h2>Verdict</h2>" in Path("fieldcast-demo/simulated-forecast.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("absent.nc", "No file matches absent.nc"),
        ("data.nc --target t2", "Did you mean 't2m'?"),
        ("two.nc", "Choose from: t2m, dew"),
        ("two.nc --target t2m --covariates t2m", "named twice"),
        ("two.nc --target t2m --static dew", "changes in time"),
        ("two.nc --target t2m --known dew", "dew is a known input"),
        ("levels.nc --select level=700", "Choose from: 850, 500"),
        ("data.nc -m linear", "no option -m"),
        ("data.nc --data x", "not an option"),
        ("data.nc --model mslkst", "Did you mean 'mslkstnet'"),
        ("data.nc --horizn 3", "Did you mean 'horizon'?"),
        ("data.nc --horizon 0", "horizon=0 is not allowed"),
        ("data.nc --variant 6", "variant='6' is not allowed"),
        ("data.nc --preset papr", "Did you mean 'paper'"),
        ("data.nc --device tpu", "not available"),
        ("data.nc --baseline mslkstnet", "itself a network"),
        ("data.nc --quantiles 0.0001", "requires 9,999 independent errors to calibrate, but the record has only 4,000"),
        ("data.nc --holdout 1", "holdout=1.0 is not allowed"),
        ("data.nc --config absent.toml", "Cannot read absent.toml"),
        ("short.nc --history 12 --horizon 12", "t2m has 20 time steps, but history=12 and horizon=12 need at least 24"),
        ("blank.nc", "Every value of t2m"),
        ("data.nc -o nowhere/out.nc", "there is no directory"),
        ("data.nc -o ~nobody-of-that-name/out.nc", "there is no directory"),
        ("~$data.nc", "No file matches"),
        ("data.nc -o .", "it contains the input"),
        ("data.nc -o out.txt", "End the name in .nc"),
        ("data.nc -o data.nc", "one of the inputs"),
    ],
)
def test_invalid_input_fails_before_training_and_preserves_output(run_cli, arguments, expected_message):
    Path("out.nc").write_text("precious")
    output = run_cli(f"forecast --model mslkstnet -o out.nc {arguments}", status=2)
    assert output.err.startswith("error: ")
    assert expected_message in output.err
    assert len(output.err.splitlines()) <= 2
    assert Path("out.nc").read_text() == "precious"


@pytest.mark.parametrize(
    ("code", "forbidden"),
    [
        ("import fieldcast.cli.main", {"torch", "numpy", "xarray", "pydantic"}),
        ("import fieldcast as fc, numpy; fc.forecast(numpy.ones((99, 2, 2)), 'var'); fc.models()", {"torch", "numba"}),
    ],
)
def test_heavy_libraries_are_imported_lazily(code, forbidden):
    process = subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], capture_output=True, text=True, check=True
    )
    assert not forbidden & set(process.stdout.split())
