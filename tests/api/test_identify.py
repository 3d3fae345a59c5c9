import json
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fieldcast as fc

STAR_OPTIONS = {"order": (1, 0, 0), "climatology": False}
RING_WEIGHTS = (np.roll(np.eye(6), 1, axis=1) + np.roll(np.eye(6), -1, axis=1)) / 2


def simulate_stations(steps=400, nonlinear_coefficient=0.0, garch=False, name="wind"):
    """Simulate STAR(1;1) on a ring of six stations, with correlated errors."""
    rng = np.random.default_rng(1)
    values, variance = rng.normal(size=(steps, 6)) * 0.8 + rng.normal(size=(steps, 1)) * 0.6, 1
    for step in range(1, steps):
        values[step] *= np.sqrt(variance)
        variance = 0.1 + 0.2 * values[step] ** 2 + 0.7 * variance if garch else 1
        last = values[step - 1]
        values[step] += 0.4 * last + 0.3 * RING_WEIGHTS @ last - nonlinear_coefficient * (np.abs(last) - 1)
    angles = np.arange(6) * np.pi / 3
    coords = {"time": pd.date_range("2020", periods=steps), "station": list("abcdef")}
    coords |= {"lat": ("station", np.sin(angles)), "lon": ("station", np.cos(angles))}
    return xr.Dataset({name: (("time", "station"), values)}, coords)


def get_residual_tests(result):
    return result.residual_tests.set_index("test")


@pytest.fixture
def run_command(tmp_path, monkeypatch, command_line):
    monkeypatch.chdir(tmp_path)
    simulate_stations().to_netcdf("data.nc")
    pd.DataFrame(RING_WEIGHTS, list("abcdef"), list("abcdef")).to_csv("weights.csv")
    Path("places.csv").write_text("name,lat,lon\nmiddle,0.1,0.2\n")
    return command_line


def test_identify_recovers_known_model():
    data = simulate_stations(800)
    result = fc.identify(data, weights=RING_WEIGHTS)
    assert (result.orders.order, result.orders.spatial_order, result.d) == ((1, 0, 0), 1, 0)
    assert result.candidates["chosen"].sum() == 1
    assert result.stationarity["stationary"].tolist() == [True]
    partial = result.correlogram.set_index(["time_lag", "spatial_lag"])
    is_significant = partial["stpacf"].abs() > 1.5 * partial["stpacf_band"]
    assert is_significant[is_significant].index.tolist() == [(1, 0), (1, 1)]
    assert (get_residual_tests(result)["p_value"] > 0.01).all()
    assert get_residual_tests(result).loc["whiteness", "df"] == 30 - 2
    xr.testing.assert_equal(result.model.predict(data), fc.fit(data, "gstarima", weights=RING_WEIGHTS).predict(data))
    assert "No autocorrelation is left." in repr(result)


def test_identify_describes_untransformed_data():
    data = simulate_stations() + 10
    data["wind"][:100, 0] = np.nan
    data["gust"] = data["wind"] * -2 + np.arange(6)
    result = fc.identify(data, target="wind", covariates="gust", order=(1, 0, 0), cross=False)
    wind = result.statistics.iloc[0]
    expected = [data["wind"].mean(), data["wind"].std(ddof=1), data["wind"].max(), 100 / 2400]
    np.testing.assert_allclose(wind[["mean", "std", "max", "missing"]].astype(float), expected)
    first = result.location_statistics.iloc[0]
    assert (first["variable"], first["location"], first["count"]) == ("wind", "a", 300)
    assert result.correlations.loc["wind", "gust"] == pytest.approx(-1)
    pairs = result.location_correlations.set_index(["variable", "location", "other"])["correlation"]
    assert pairs["wind", "a", "c"] == pytest.approx(data["wind"].to_pandas().corr().loc["a", "c"])


def test_verdicts_suggest_remedy():
    assert (
        "gstarima-mlp"
        in get_residual_tests(fc.identify(simulate_stations(nonlinear_coefficient=0.4), **STAR_OPTIONS)).loc[
            "nonlinearity", "verdict"
        ]
    )
    assert (
        "higher order"
        in get_residual_tests(fc.identify(simulate_stations(), order=(0, 0, 0))).loc["whiteness", "verdict"]
    )


def test_garch_removes_detected_arch_effects():
    data = simulate_stations(800, garch=True)
    assert "--garch" in get_residual_tests(fc.identify(data, **STAR_OPTIONS)).loc["arch", "verdict"]
    assert not get_residual_tests(fc.identify(data, garch=True, **STAR_OPTIONS)).loc["arch", "rejected"]


def test_identify_differences_random_walk_before_correlogram():
    steps = simulate_stations()
    result = fc.identify(steps.cumsum("time").assign_coords(steps.coords), climatology=False)
    assert result.d == 1
    assert result.stationarity["stationary"].tolist() == [False, True]
    expected = fc.identify(steps.isel(time=slice(1, None)), **STAR_OPTIONS).correlogram["stacf"]
    np.testing.assert_allclose(result.correlogram["stacf"], expected, atol=1e-12)


def test_identify_notes_d_that_contradicts_stationarity_tests():
    assert "d = 1, but the tests suggest 0 for wind" in " ".join(
        fc.identify(simulate_stations(), order=(1, 1, 0)).notes
    )


def test_correlogram_removes_only_significant_mean():
    zero_mean, offset = (fc.identify(simulate_stations() + level, **STAR_OPTIONS) for level in (0, 50))
    assert ["mean was removed" in " ".join(result.notes) for result in (zero_mean, offset)] == [False, True]
    np.testing.assert_allclose(offset.correlogram["stacf"], zero_mean.correlogram["stacf"], atol=0.03)


def test_correlogram_treats_dropped_steps_as_missing():
    data = simulate_stations()
    is_selected = xr.DataArray(~np.isin(np.arange(400), [7, *range(100, 160)]), dims="time")
    dropped, masked = (
        fc.identify(data.isel(time=is_selected), **STAR_OPTIONS),
        fc.identify(data.where(is_selected), **STAR_OPTIONS),
    )
    pd.testing.assert_frame_equal(dropped.correlogram, masked.correlogram)
    values = np.nan_to_num(data["wind"].where(is_selected).values)
    covariance = (values[2:] * values[:-2]).sum() / np.count_nonzero(values[2:] * values[:-2])
    result = dropped.correlogram.set_index(["time_lag", "spatial_lag"])["stacf"]
    assert result[2, 0] == pytest.approx(covariance / np.mean(values[values != 0] ** 2))


def test_identify_tests_latest_steps_of_large_record(monkeypatch):
    monkeypatch.setattr("fieldcast.identification.residual_diagnostics._MAX_TESTED_VALUES", 6 * 200)
    result = fc.identify(simulate_stations(), **STAR_OPTIONS)
    assert "of the last 200 steps" in " ".join(result.notes)
    assert result.statistics["count"].item() == 2400
    pd.testing.assert_frame_equal(
        result.correlogram, fc.identify(simulate_stations().isel(time=slice(200, None)), **STAR_OPTIONS).correlogram
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "data",
    [
        simulate_stations(8),
        simulate_stations(60).isel(station=[0]),
        simulate_stations(60) * 0 + 1,
        simulate_stations(60) * xr.DataArray([0, np.nan, 1, 1, 1, 1], dims="station"),
        (simulate_stations(60) * 1e20).astype(np.float32),
        xr.DataArray(
            simulate_stations(96)["wind"].values.reshape(6, 16, 2, 3), dims=("sample", "time", "y", "x"), name="v"
        ),
    ],
    ids=["tiny", "one station", "constant", "flat and empty stations", "huge", "clips"],
)
def test_identify_handles_degenerate_data(data):
    result = fc.identify(data)
    assert len(result.residual_tests) == 4
    assert (result.residual_tests["p_value"].isna() == result.residual_tests["verdict"].str.contains("too few")).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "linear"}, "Choose from: star, starima, gstar, gstarima"),
        ({"model": "gstarima-mlp"}, "has no orders to identify"),
        ({"lags": 0}, "lags=0 is not allowed"),
        ({"lags": 40}, "over half of the 60 time steps"),
        ({"plot": "plot.txt"}, "End the name in .png"),
        ({"plot": "nowhere/plot.png"}, "there is no directory"),
    ],
)
def test_identify_rejects_invalid_options_before_fitting(options, message, monkeypatch):
    monkeypatch.delattr("fieldcast.training.runner.build_pipeline")
    with pytest.raises(fc.FieldcastError, match=message):
        fc.identify(simulate_stations(60), **options)


def test_plot_does_not_parse_names_as_mathtext(tmp_path):
    fc.identify(simulate_stations(name=r"$\nosuchsymbol$"), plot=tmp_path / "plot.png", **STAR_OPTIONS)
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0.1


def test_identify_command_reports_all_steps_and_saves_model(run_command):
    printed = run_command("identify data.nc --weights weights.csv -o model").out
    for text in ("1. The data", "ADF", "STPACF, spatial lag 1", "BIC", "std error", "nonlinearity", "Wrote model."):
        assert text in printed
    assert fc.load("model").name == "gstarima"


def test_identify_json_includes_all_tables(run_command):
    result = json.loads(run_command("identify data.nc --model star --order 1,0,0 --lags 4 --classical --json").out)
    expected = fc.identify("data.nc", "star", order=(1, 0, 0), lags=4, classical=True)
    assert result.keys() >= expected.tables.keys()
    assert [row["stpacf"] for row in result["correlogram"]] == expected.correlogram["stpacf"].tolist()
    assert result["correlogram"][0]["stacf_band"] == pytest.approx(1.96 / np.sqrt(6 * 399), rel=1e-4)
    assert result["correlations"] == {"wind": {"wind": pytest.approx(1)}}


def test_identify_command_summarizes_grid_coefficients(run_command):
    values = np.random.default_rng(0).normal(size=(60, 24, 24))
    xr.DataArray(values, {"time": pd.date_range("2020", periods=60)}, ("time", "y", "x"), "v").to_netcdf("grid.nc")
    printed = run_command("identify grid.nc --order 1,0,0").out
    assert len(printed.splitlines()) < 60
    assert "median" in printed
    assert len(json.loads(run_command("identify grid.nc --order 1,0,0 --json").out)["coefficients"]) == 2 * 24 * 24


def test_fit_prints_coefficients_for_models_that_have_them(run_command):
    assert "std error" in run_command("fit data.nc --model gstar --order 1,0,0 -o model").out
    result = json.loads(run_command("fit data.nc --model star --order 1,0,0 --weights weights.csv -o model --json").out)
    assert [row["estimate"] for row in result["coefficients"]] == pytest.approx([0.4, 0.3], abs=0.1)
    assert result["stages"][-1]["stage"] == "star"
    assert "coefficients" not in json.loads(run_command("fit data.nc --model linear -o model --json").out)


def test_commands_forward_quantiles_and_locations(run_command):
    run_command("forecast data.nc --model star --order 1,0,0 --holdout 0 --quantiles 0.1,0.9 -o out.nc")
    assert xr.load_dataset("out.nc")["quantile"].values.tolist() == [0.1, 0.9]
    run_command("fit data.nc --model star --order 1,0,0 -o model")
    run_command("predict model data.nc --quantiles 0.05,0.5,0.95 --at places.csv -o out.nc")
    assert dict(xr.load_dataset("out.nc")["wind_quantile"].sizes) == {"quantile": 3, "time": 7, "station": 1}
    assert "one of the inputs" in run_command("predict model data.nc --at places.csv -o places.csv", status=2).err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit data.nc --model star --weights weights.csv -o weights.csv", "one of the inputs"),
        ("identify data.nc --weights weights.csv -o weights.csv", "one of the inputs"),
        ("identify data.nc -o data.nc", "one of the inputs"),
        ("identify data.nc --plot out.png -o out.png", "two outputs have the same path"),
    ],
)
def test_commands_refuse_to_overwrite_inputs(run_command, command, message):
    assert message in run_command(command, status=2).err


def test_diagnostics_import_no_heavy_libraries():
    code = (
        "import sys, fieldcast.forecasters.starima.diagnostics.residuals;"
        "import fieldcast.forecasters.starima.diagnostics.stationarity;"
        "sys.exit(bool({'torch', 'numba', 'statsmodels', 'scipy.stats'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_irish_wind_matches_the_reference(real_data):
    directory = real_data / "reference" / "irish_wind_starima"
    expected = pd.read_csv(directory / "stacf_stpacf.csv")
    wind = pd.read_csv(directory / "wind_input.csv", index_col=0, parse_dates=True)
    data = xr.DataArray(wind, dims=("time", "station"), name="wind")
    options = {"order": (2, 0, 0), "climatology": False, "weights": str(directory / "weights.csv")}
    result = fc.identify(data, "star", classical=True, **options)
    for name in ("stacf", "stpacf"):
        np.testing.assert_allclose(result.correlogram[name], expected[f"{name}_numpy"], rtol=0, atol=1e-10)
    portmanteau = json.loads((directory / "star_2_1.json").read_text())["numpy_ols"]["portmanteau_lag10"]
    whiteness_row = get_residual_tests(result).loc["whiteness"]
    assert (whiteness_row["statistic"], whiteness_row["df"]) == (
        pytest.approx(portmanteau["statistic"]),
        portmanteau["df"],
    )


@pytest.mark.parametrize(("name", "d"), [("gstar_cpi_java", 1), ("irish_wind", 0), ("german_pm10", 0)])
def test_identify_differences_prices_but_not_weather(real_data, name, d):
    directory = real_data / "stations" / name
    result = fc.identify(directory / "values.csv", "star", stations=directory / "stations.csv")
    assert result.d == d
    assert result.residual_tests["p_value"].notna().all()
