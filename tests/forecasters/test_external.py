"""Tests of external forecasts: reading, correcting, and writing backtests in the same layout."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.core.errors import DataError, FileError, OptionError
from fieldcast.data.schema import Schema
from fieldcast.evaluation.forecast_batch import ForecastBatch
from fieldcast.inference.backtest import ForecastCollector
from fieldcast.training.config import DataConfig
from fieldcast.training.data import resolve_roles
from fieldcast.training.external import open_external_forecaster

HOUR = np.timedelta64(1, "h")
LENGTHS = {"history": 4, "horizon": 3}


def make_runs(data, stride=6, leads=12, noise=0.0, seed=1):
    """Return the observations, plus optional noise, as forecast runs over (init_time, lead_time)."""
    starts = np.arange(0, data.sizes["time"] - leads, stride)
    steps = xr.DataArray(starts[:, None] + np.arange(1, leads + 1), dims=("init_time", "lead_time"))
    runs = data.isel(time=steps).drop_vars("time")
    for field in runs.data_vars.values():
        field.values += noise * np.random.default_rng(seed).normal(size=field.shape).astype("float32")
    return runs.assign_coords(init_time=data.time.values[starts], lead_time=np.arange(1, leads + 1) * HOUR)


def make_numbered_runs(data):
    """Return runs whose values identify them: 100 times the issue step, plus the lead."""
    runs = make_runs(data)
    runs.t2m.values[:] = (600 * np.arange(runs.sizes["init_time"])[:, None] + np.arange(1, 13))[:, :, None, None]
    return runs


def open_external(source, data, horizon=3):
    dataset = fc.read(data)
    schema = Schema.from_dataset(dataset, resolve_roles(DataConfig(), dataset))
    return open_external_forecaster(source, schema, horizon), schema.to_record(dataset)


def read_external_values(source, data, origins=(1, 6, 7, 9)):
    forecaster, record = open_external(source, data)
    return forecaster.predict(record, np.array(origins))


EXPECTED = [[1, 2, 3], [6, 7, 8], [601, 602, 603], [603, 604, 605]]


def with_hourly_leads(runs, name):
    return runs.rename(lead_time=name).assign_coords({name: (name, np.arange(1, 13), {"units": "hours"})})


LAYOUTS = {
    "ours": lambda runs: runs,
    "cfgrib": lambda runs: runs.rename(init_time="time", lead_time="step").pipe(
        lambda dataset: dataset.assign_coords(valid_time=dataset.time + dataset.step)
    ),
    "cf": lambda runs: with_hourly_leads(runs, "forecast_period").rename(init_time="forecast_reference_time"),
    "weatherbench": lambda runs: runs.rename(init_time="time", lead_time="prediction_timedelta").transpose(
        "prediction_timedelta", "lon", "time", "lat"
    ),
    "reversed": lambda runs: runs.isel(init_time=slice(None, None, -1), lat=slice(None, None, -1)),
    "members": lambda runs: xr.concat([runs - 2, runs + 2, runs * np.nan], "number"),
    "levels of one": lambda runs: runs.expand_dims(height=[2]),
    "renamed": lambda runs: runs.rename(t2m="temp", lat="latitude", lon="longitude"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_origin_uses_newest_run_issued_by_last_observed_step(layout, tmp_path):
    data = make_temperature(40)
    LAYOUTS[layout](make_numbered_runs(data)).to_netcdf(tmp_path / "runs.nc")
    result = read_external_values(tmp_path / "runs.nc", data)
    np.testing.assert_array_equal(result, np.broadcast_to(np.array(EXPECTED)[:, :, None, None], result.shape))


def test_runs_are_combined_from_per_run_lead_and_member_files(tmp_path):
    data = make_temperature(25)
    runs = make_numbered_runs(data).isel(lead_time=slice(8))
    runs.isel(init_time=0).to_netcdf(tmp_path / "first.nc")
    for lead in range(5):
        for member in (-1, 1):
            single_field = runs.isel(init_time=1, lead_time=lead) + member
            single_field.assign_coords(number=member).to_netcdf(tmp_path / f"{lead}_{member}.nc")
    np.testing.assert_array_equal(read_external_values(tmp_path, data)[:, :, 0, 0], EXPECTED)


def test_overlapping_grib_runs_are_read(tmp_path):
    import eccodes

    with (tmp_path / "runs.grib").open("wb") as file:
        for start, lead in [(start, lead) for start in (0, 6) for lead in range(1, 10)]:
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
            for key, value in {"dataDate": 20200101, "dataTime": 100 * start, "step": lead, "paramId": 167}.items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, np.full(eccodes.codes_get_size(message, "values"), 100.0 * start + lead))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    np.testing.assert_allclose(
        read_external_values(tmp_path / "runs.grib", make_temperature(40))[:, :, 0, 0], EXPECTED, rtol=1e-6
    )


def test_padded_run_falls_back_to_older_run_then_nan():
    data = make_temperature(40)
    runs = make_numbered_runs(data)
    runs.t2m[1, 2:] = np.nan
    forecaster, record = open_external(runs, data)
    origins = np.array([0, 7, 12])
    expected = [[np.nan] * 3, [601, 602, 9], [12, np.nan, np.nan]]
    np.testing.assert_array_equal(forecaster.predict(record, origins)[:, :, 0, 0], expected)
    assert forecaster.is_covered(record, origins, 3).tolist() == [False, True, False]


def test_run_issued_between_steps_is_available_from_later_step():
    data = make_temperature(40)
    runs = make_numbered_runs(data)
    half = np.timedelta64(30, "m")
    runs = runs.assign_coords(init_time=runs.init_time + half, lead_time=runs.lead_time - half)
    assert read_external_values(runs, data, (7, 8))[:, 0, 0, 0].tolist() == [7, 602]


def test_external_grid_is_interpolated_to_cells_and_stations():
    data = make_temperature(40)
    lat, lon = np.arange(54.0, 56.1, 0.5), np.arange(-1, 1.1, 0.5)
    coarse = make_numbered_runs(data).isel(lat=0, lon=0, drop=True) + xr.DataArray(
        3 * lat[:, None] + 7 * lon, {"lat": lat, "lon": lon}
    )
    plane = (3 * data.lat + 7 * data.lon).values.ravel()
    np.testing.assert_allclose(read_external_values(coarse, data)[0, 0, 0], 1 + plane, rtol=1e-6)
    stations = data.isel(lat=xr.Variable("station", [0, 2]), lon=xr.Variable("station", [1, 3]))
    stations = stations.assign_coords(station=["a", "b"])
    np.testing.assert_allclose(read_external_values(coarse, stations)[0, 0, 0], 1 + plane[[1, 13]], rtol=1e-6)


def test_matching_level_is_selected_and_directions_use_circular_mean():
    data = make_temperature(40)
    levels = xr.concat([make_numbered_runs(data) * 0, make_numbered_runs(data)], pd.Index([500, 850], name="level"))
    np.testing.assert_array_equal(read_external_values(levels, data.assign_coords(level=850))[:, :, 0, 0], EXPECTED)
    wind = make_grid(np.zeros((40, 2, 2)), name="wind_direction", units="degrees")
    sine, cosine = read_external_values(xr.concat([make_runs(wind) + 350, make_runs(wind) + 10], "member"), wind)[
        0, 0, :, 0
    ]
    assert abs(sine) < 1e-6 < cosine


@pytest.mark.parametrize(
    ("modify_runs", "message"),
    [
        (lambda runs: runs.assign(t2m=runs.t2m.assign_attrs(units="degC")), "is in degC, but the data is in K"),
        (lambda runs: runs.assign_coords(lead_time=np.arange(1, 13)), "not a known duration"),
        (lambda runs: runs.rename(init_time="run"), "has no initialization time"),
        (lambda runs: runs.rename(t2m="a").assign(b=lambda dataset: dataset.a), "has no variable t2m"),
        (lambda runs: runs.assign_coords(lat=runs.lat - 20), "does not cover"),
        (
            lambda runs: runs.assign_coords(lead_time=runs.lead_time + np.timedelta64(10, "m")),
            "one of the data's steps",
        ),
        (lambda runs: [runs, runs + 1], "more than once"),
        (lambda runs: xr.concat([runs, runs], "scenario"), "has the dimensions"),
    ],
)
def test_mismatched_external_forecast_raises(modify_runs, message):
    data = make_temperature(40)
    with pytest.raises(DataError, match=message):
        open_external(modify_runs(make_numbered_runs(data)), data)


def test_hourly_leads_are_rejected_for_daily_means():
    hourly = make_temperature(24 * 6)
    with pytest.raises(DataError, match="closer than the data's steps"):
        open_external(make_runs(hourly, 24, 48), hourly.resample(time="1D").mean())


@cache
def simulate_biased_forecast():
    """Return observations, and runs with 0.3 K of noise and a bias that depends on location and time of day."""
    data = make_temperature(620)
    daily = 1.5 * np.cos(2 * np.pi * data.time.dt.hour / 24)
    bias = xr.DataArray(np.random.default_rng(5).normal(2, 1, (4, 5)), dims=("lat", "lon")) + daily
    runs = make_runs(data.assign(t2m=data.t2m.copy(data=(data.t2m + bias).values.astype("float32"))), noise=0.3)
    return data.isel(time=slice(600)), runs


@cache
def fit_corrector(model="linear"):
    data, runs = simulate_biased_forecast()
    steps = {"max_steps": 10} if model != "linear" else {}
    return fc.fit(data.isel(time=slice(450)), model, baseline=runs, **LENGTHS, **steps)


def compute_rmse(model, data, **options):
    return fc.evaluate(model, data, by_lead=False, **options).loc[("t2m", model.name), "rmse"]


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_correction_reduces_error_to_noise_level(name):
    data, runs = simulate_biased_forecast()
    raw = float(np.sqrt(np.square(runs.t2m - make_runs(make_temperature(620)).t2m).mean()))
    uncorrected_linear_rmse = compute_rmse(fit_quickly(data.isel(time=slice(450)), "linear"), data)
    assert compute_rmse(fit_corrector(name), data, baseline=runs) < 0.34 < 1 < uncorrected_linear_rmse < raw


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_forecast_uses_newest_available_run_and_no_later_run(name):
    data, runs = simulate_biased_forecast()
    past = data.isel(time=slice(505))  # a run begins at step 504, the last one

    def predict_with_changed_runs(first_changed):
        changed = runs.where(runs.init_time < data.time.values[first_changed], runs + 5)
        return fit_corrector(name).predict(past, baseline=changed, horizon=9, quantiles=[0.1, 0.9])

    xr.testing.assert_identical(predict_with_changed_runs(505), predict_with_changed_runs(599))
    assert (predict_with_changed_runs(504).t2m > predict_with_changed_runs(505).t2m + 1).all()


def test_fit_ignores_runs_after_training_period():
    data, runs = simulate_biased_forecast()
    changed = runs.where(runs.init_time < data.time.values[449], runs + 5)
    refitted = fc.fit(data.isel(time=slice(450)), "linear", baseline=changed, **LENGTHS)
    xr.testing.assert_identical(
        *(model.predict(data, baseline=runs, quantiles=0.9) for model in (refitted, fit_corrector()))
    )


def test_corrected_forecast_is_calibrated():
    data, runs = simulate_biased_forecast()
    result = fc.backtest(fit_corrector(), data, baseline=runs, quantiles=[0.1, 0.9])
    truth = data.t2m.sel(time=result.time)
    low, high = (result.t2m_quantile.isel(quantile=index) for index in (0, 1))
    assert 0.75 < ((low < truth) & (truth < high)).mean() < 0.88


def test_only_covered_origins_are_used_and_missing_cells_are_noted():
    data, runs = simulate_biased_forecast()
    runs = runs.drop_isel(init_time=[*range(30), *range(80, 90)]).copy(deep=True)
    runs.t2m[..., 0, 0] = np.nan
    model = fit_quickly(data.isel(time=slice(450)), "linear", baseline=runs)
    result = fc.backtest(model, data, baseline=runs)
    errors = result.t2m - data.t2m.sel(time=result.time)
    assert result.sizes["init_time"] == 148 - 56
    assert np.isfinite(errors).all()
    assert np.sqrt(np.square(errors[..., 1:, :]).mean()) < 0.4
    assert "lacks 1 observed" in " ".join(model.notes)


def test_daily_cycle_bias_difference_is_significant():
    data, runs = simulate_biased_forecast()
    result = fc.compare(data, baseline=runs, **LENGTHS)
    assert "not statistically significant" not in " ".join(result.verdict)
    assert result.loc[("t2m", "outside"), "p_climatology"] < 0.001


@pytest.mark.parametrize(("name", "rows"), [("linear", {"new.nc"}), ("mlp", {"new.nc", "corrected new.nc"})])
def test_score_rows_are_named_after_scored_runs(name, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, runs = simulate_biased_forecast()
    runs.to_netcdf("new.nc")
    result = fc.evaluate(fit_corrector(name), data, baseline="new.nc")
    assert set(result.index.unique("model")) == {name, "persistence", *rows}


def test_cells_missing_from_new_runs_log_warning(caplog):
    data, runs = simulate_biased_forecast()
    fc.evaluate(fit_corrector(), data, baseline=runs)
    assert "lacks" not in caplog.text
    fc.evaluate(fit_corrector(), data, baseline=runs.where(runs.lon != runs.lon[0]))
    assert "lacks some of the scored values" in caplog.text


def test_multi_model_backtest_is_rejected_with_model_names():
    data = make_temperature(40)
    with pytest.raises(DataError, match="several models: a, b"):
        open_external(make_runs(data).expand_dims(model=["a", "b"]), data)


def test_loaded_model_requires_external_forecast(tmp_path):
    data, runs = simulate_biased_forecast()
    fit_corrector().save(tmp_path / "model.fieldcast")
    model = fc.load(tmp_path / "model.fieldcast")
    xr.testing.assert_identical(model.predict(data, baseline=runs), fit_corrector().predict(data, baseline=runs))
    for operation in (
        model.predict,
        lambda data: fc.evaluate(model, data),
        lambda data: fc.explain(model, data, at=(55, 0)),
    ):
        with pytest.raises(DataError, match="Give the runs for these steps as `baseline`"):
            operation(data)
    old = runs.isel(init_time=slice(50))
    with pytest.raises(DataError, match="has no forecast of 2020-01-26 00:00"):
        model.predict(data, baseline=runs.isel(init_time=slice(90)))
    with pytest.raises(DataError, match="Its runs are from"):
        fc.evaluate(model, data, baseline=old)
    with pytest.raises(DataError, match="has no forecast of"):
        model.predict(data, baseline=runs, horizon=12)


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_explain_supports_corrected_forecast(name):
    data, runs = simulate_biased_forecast()
    result = fc.explain(fit_corrector(name), data, at=(55, -0.25), baseline=runs).dataset
    assert float(result["forecast"]) == pytest.approx(
        float(fit_corrector(name).predict(data, baseline=runs).t2m[0, 0, 0])
    )


def test_unsupported_corrections_raise():
    data, runs = simulate_biased_forecast()
    with pytest.raises(OptionError, match="star cannot correct"):
        fc.fit(data, "star", baseline=runs)
    with pytest.raises(OptionError, match="auto cannot correct"):
        fc.fit(data, "auto", baseline=runs)
    with pytest.raises(DataError, match="covers 0 of the forecasts"):
        fc.fit(data, "linear", baseline=runs, horizon=13)
    with pytest.raises(FileError, match="No file matches"):
        fc.fit(data, "linear", baseline="absent.nc")
    with pytest.raises(OptionError, match="was not fitted to correct"):
        fit_quickly(data, "linear").predict(data, baseline=runs)


def make_series(times):
    return make_grid(generate_red_noise(len(times)), times, units="K")


def select_stations(data):
    station_data = data.isel(lat=xr.Variable("station", [0, 2, 3]), lon=xr.Variable("station", [1, 3, 0]))
    return station_data.assign_coords(station=["a", "b", "c"])


DATASET_FACTORIES = {
    "hourly": lambda: make_temperature(80),
    "monthly": lambda: make_series(pd.date_range("2000-01-01", periods=80, freq="MS")),
    "360 days": lambda: make_series(xr.date_range("2000-01-01", periods=80, calendar="360_day", use_cftime=True)),
    "numbers": lambda: make_series(5 + 0.5 * np.arange(80)),
    "stations": lambda: select_stations(make_temperature(80)),
    "levels": lambda: xr.concat(
        [make_temperature(80), make_temperature(80, seed=1)], pd.Index([500, 850], name="level")
    ),
}


@pytest.mark.parametrize(("kind", "suffix"), [*((kind, "nc") for kind in DATASET_FACTORIES), ("hourly", "zarr")])
def test_backtest_round_trips_with_same_scores_as_model(kind, suffix, tmp_path):
    data, path = DATASET_FACTORIES[kind](), tmp_path / f"backtest.{suffix}"
    model = fit_quickly(data.isel(time=slice(60)), "linear")
    result = fc.backtest(model, data, output=path)
    last = model.predict(data.isel(time=slice(77)))
    np.testing.assert_allclose(result.t2m[-1], last.t2m, rtol=1e-5)
    assert result.time[-1].values.tolist() == last.time.values.tolist()
    assert result.init_time.values.tolist() == data.time.values[59:77].tolist()
    forecaster, record = open_external(path, data)
    origins = np.arange(60, 78)
    errors = forecaster.predict(record, origins) - record.read_targets(origins, 3)
    scores = fc.evaluate(model, data, by_lead=False).xs("linear", level="model")
    np.testing.assert_allclose(errors.mean(axis=(0, 1, 3)), scores["bias"], atol=2e-3)
    np.testing.assert_allclose(np.sqrt(np.square(errors).mean(axis=(0, 1, 3))), scores["rmse"], rtol=2e-3)


def test_backtest_matches_its_model_in_comparison():
    data = make_temperature(200)
    past = fc.backtest(fit_quickly(data.isel(time=slice(170)), "linear"), data)
    rmse = fc.compare(data, {"saved": past}, **LENGTHS).loc["t2m", "rmse"]
    assert rmse["saved"] == pytest.approx(rmse["linear"])


def test_monthly_leads_count_from_init_month():
    data = make_series(pd.date_range("2000-01-01", periods=30, freq="MS") + pd.Timedelta(days=14))
    runs = make_numbered_runs(make_temperature(30)).assign_coords(
        init_time=pd.to_datetime(["2000-01-01", "2000-07-01", "2001-01-01"]),
        lead_time=("lead_time", np.arange(1, 13), {"units": "months"}),
    )
    np.testing.assert_array_equal(read_external_values(runs, data)[:, :, 0, 0], EXPECTED)


def test_written_forecasts_are_readable_as_runs(tmp_path):
    data = make_temperature(80)
    model = fit_quickly(data.isel(time=slice(60)), "linear", calibration=True)
    forecasts = [model.predict(data.isel(time=slice(end)), quantiles=0.5, members=2) for end in (62, 65)]
    for index, dataset in enumerate(forecasts):
        fc.write(dataset, tmp_path / f"{index}.nc")
    np.testing.assert_array_equal(
        read_external_values(tmp_path, data, (62, 65)).ravel(), np.ravel([dataset.t2m for dataset in forecasts])
    )


def test_backtest_applies_stride_and_size_limit(monkeypatch):
    data = make_temperature(80)
    model = fit_quickly(data.isel(time=slice(60)), "linear")
    xr.testing.assert_allclose(
        fc.backtest(model, data, every=5), fc.backtest(model, data).isel(init_time=slice(0, None, 5))
    )
    with pytest.raises(OptionError, match="every=0"):
        fc.backtest(model, data, every=0)
    with pytest.raises(FileError, match="two time axes"):
        fc.backtest(model, data, output="backtest.csv")
    monkeypatch.setattr("fieldcast.inference.backtest.MAX_BACKTEST_VALUES", 1000)
    with pytest.raises(OptionError, match="the limit is 1,000"):
        fc.backtest(model, data)


def test_collector_labels_forecasts_by_model():
    data = make_temperature(40)
    schema = fit_quickly(data, "persistence").schema
    collector, values = ForecastCollector(schema, schema.time_axis), np.arange(180.0).reshape(3, 3, 1, 20)
    for rows in ([0, 1], [2]):
        collector(
            10 + np.array(rows),
            {"a": ForecastBatch(values[rows], values[rows]), "b": ForecastBatch(-values[rows], values[rows])},
        )
    result = collector.to_dataset()
    assert result.t2m.dims == ("model", "init_time", "lead_time", "lat", "lon")
    assert result.t2m.sel(model="b", init_time="2020-01-01T11", lead_time=2 * HOUR)[0, 1] == -141


def test_cli_corrects_and_backtests_external_forecast(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, dataset in zip(("data.nc", "nwp.nc"), simulate_biased_forecast(), strict=True):
        dataset.to_netcdf(name)
    command_line("fit data.nc -o m.fieldcast --baseline nwp.nc --history 4 --horizon 3 --period /2020-01-18")
    command_line("predict m.fieldcast data.nc -o next.nc --baseline nwp.nc")
    command_line("evaluate m.fieldcast data.nc --baseline nwp.nc")
    command_line("forecast data.nc -o next.nc --baseline nwp.nc --history 4 --horizon 3")
    printed = command_line(
        "backtest m.fieldcast data.nc -o b.nc --baseline nwp.nc --every 24 --quantiles 0.1,0.9 --json"
    )
    assert json.loads(printed.out)["forecasts"] == 7
    with xr.open_dataset("b.nc") as written:
        assert written.t2m_quantile.dims == ("quantile", "init_time", "lead_time", "lat", "lon")
        assert written.lead_time.attrs["standard_name"] == "forecast_period"
    assert "one of the inputs" in command_line("backtest m.fieldcast data.nc -o nwp.nc --baseline nwp.nc", 2).err


def test_model_html_repr_escapes_variable_names():
    html = fit_quickly(
        make_temperature(60).rename(t2m="<script>").assign(x=lambda dataset: dataset["<script>"]),
        "persistence",
        target="<script>",
        covariates="x",
    )._repr_html_()
    assert "<script>" not in html
    assert all(text in html for text in ("&lt;script&gt;", "2020-01-01", "repeats the last", "makes no use of x"))
