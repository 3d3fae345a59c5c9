import base64
import io
import json
import re
import shlex
import shutil
import warnings
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from PIL import Image
from support.fields import generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.core.errors import DataError, FileError, OptionError
from fieldcast.reporting import forecast_report as reporting
from fieldcast.reporting.holdout_diagnostics import ErrorMapAccumulator, compute_coverage
from fieldcast.reporting.output_paths import format_python_call

SHORT_WINDOW = {"history": 4, "horizon": 3}
INJECTION_TEXT = (
    '</title></style></script><script>window.ran=1</script><img src="x.png" onerror="window.ran=1">$\\no$ 雨'
)
BROWSER_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync"
)


def forecast_with_report(tmp_path, data, model="linear", **options):
    result = fc.forecast(data, model, report=tmp_path / "report.html", **SHORT_WINDOW | options)
    assert not result.failures, result.notes
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "could not be drawn" not in page, re.findall("could not be drawn.*", page)
    return result, page


def find_headings(page):
    return re.findall("<h2>(.*)</h2>", page)


def make_stations(names=tuple("abcdefg"), located=True, name="wind", **attrs):
    coordinates = np.random.default_rng(0).uniform([52, -10], [55, -6], (len(names), 2))
    coords = {"time": pd.date_range("2020-01-01", periods=200), "station": list(names)}
    coords |= {"lat": ("station", coordinates[:, 0]), "lon": ("station", coordinates[:, 1])} if located else {}
    return xr.Dataset({name: (("time", "station"), 10 + generate_red_noise(200, (len(names),)), attrs)}, coords)


def make_region(name, west, south, east, north):
    ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
    return {"type": "Feature", "properties": {"name": name}, "geometry": {"type": "Polygon", "coordinates": [ring]}}


@pytest.fixture(scope="module")
def injection_report(tmp_path_factory):
    data = make_stations(
        [INJECTION_TEXT, *"bcdefg"], name=INJECTION_TEXT, units=INJECTION_TEXT, long_name=INJECTION_TEXT
    )
    directory = tmp_path_factory.mktemp("hostile")
    _, page = forecast_with_report(
        directory, data, "star", horizon=5, regions=make_region(INJECTION_TEXT, -11, 51, -5, 56), command=INJECTION_TEXT
    )
    return directory / "report.html", page


def test_station_report_has_all_sections_and_escapes_user_text(injection_report):
    _, page = injection_report
    expected = [
        "Leaderboard",
        "Error by lead",
        "A typical forecast",
        "Error by location",
        "The forecast",
        "Calibration",
    ]
    assert find_headings(page)[:8] == ["Verdict", *expected, "Residuals"]
    assert "kriged surface" in page
    assert page.count("<script") == 1
    assert set(re.findall(r' (?:src|href)="(#|\w*)', page)) == {"#", "data"}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS.split())


def test_browser_slider_works_and_user_text_is_not_executed(browser, injection_report):
    tab, console_errors, requests = browser.new_page(), [], []
    tab.on("console", lambda message: console_errors.append(message.text))
    tab.on("pageerror", lambda error: console_errors.append(error))
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(injection_report[0].as_uri())
    slider = tab.locator(".slider").first
    frame = slider.locator(".frame:visible img")
    before = frame.screenshot()
    slider.locator("input").press("ArrowRight")
    assert slider.locator("output").inner_text().startswith("+4 days")
    assert frame.screenshot() != before
    slider.locator("input").press("ArrowLeft")
    assert frame.screenshot() == before
    assert tab.locator("pre").first.inner_text() == INJECTION_TEXT
    assert "</title></style>" in tab.locator("h1").inner_text()
    assert tab.evaluate("window.ran") is None
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert [url for url in requests if not url.startswith("data:")] == [injection_report[0].as_uri()]
    assert console_errors == []


def test_slider_shows_three_leads_without_javascript(browser, injection_report):
    tab = browser.new_context(java_script_enabled=False).new_page()
    tab.goto(injection_report[0].as_uri())
    slider = tab.locator(".slider").first
    assert [text[:2] for text in slider.locator(".frame:visible p").all_inner_texts()] == ["+1", "+3", "+5"]
    assert not slider.locator("input").is_visible()


def test_cli_writes_report_and_gif_and_quotes_command(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_temperature().to_netcdf("it's;$a.nc")
    Path("areas.json").write_text(json.dumps(make_region("west", -1, 54, 0, 56)))
    command = (
        "forecast it's;$a.nc -o out.nc --model linear --history 4 --horizon 3 --report out.html --gif out.gif "
        "--regions areas.json --metrics csi --thresholds 280"
    )
    assert "Wrote out.html" in command_line(command).out
    page = Path("out.html").read_text("utf-8")
    assert shlex.split(unescape(re.search("<code>(.*)</code>", page)[1])) == ["fieldcast", *command.split()]
    assert "CSI, above 280" in page
    assert "area-weighted" in page
    assert "could not be drawn" not in page
    with Image.open("out.gif") as gif:
        assert gif.n_frames == 3


def test_format_python_call_is_executable():
    arguments = {"model": "it's", "output": Path('a "b".nc'), "bounds": (0, np.inf), "select": {"level": [np.int64(5)]}}
    call = format_python_call("forecast", make_temperature(), arguments | {"weights": np.eye(20)}).splitlines()[-1]
    fake = type("fc", (), {"forecast": staticmethod(lambda data, **options: options)})
    actual = eval(call, {"fc": fake, "data": None, "weights": "mine"})
    assert actual == arguments | {"output": 'a "b".nc', "weights": "mine"}


def test_report_shows_median_forecast_from_before_refit(tmp_path, monkeypatch):
    data, captured, build_slider = make_temperature(), [], reporting._build_slider
    monkeypatch.setattr(
        reporting,
        "_build_slider",
        lambda plot_data, *rest: captured.append(plot_data) or build_slider(plot_data, *rest),
    )
    result, _ = forecast_with_report(tmp_path, data, equal_weights=True)
    losses = result.scores.losses.sel(model="linear").mean(["lead", "target"]).values
    assert np.mean(captured[0].error ** 2) == pytest.approx(np.sort(losses)[len(losses) // 2], rel=1e-4)
    assert np.array_equal(captured[0].truth, data["t2m"].sel(time=captured[0].times).values.reshape(3, -1))
    np.testing.assert_allclose(captured[1].forecast, result.forecast["t2m"].values.reshape(3, -1))
    xr.testing.assert_identical(result.forecast, fc.forecast(data, "linear", **SHORT_WINDOW).forecast)


def test_median_origin_excludes_constant_truth():
    errors = ErrorMapAccumulator("m", origins=[np.arange(10, 17)], has_variation=[np.arange(7)[:, None] > 3])
    dims = ("model", "init_time", "lead", "target")
    coords = {"model": ["m"], "weight": (dims[1:], np.ones((7, 1, 1)))}
    assert errors.find_median_origin(
        xr.DataArray(np.reshape([0, 0, 0, 0, 9, 1, 5.0], (1, 7, 1, 1)), coords, dims), 0
    ) == (16, 3)


def test_coverage_drops_when_holdout_variance_rises():
    values = np.random.default_rng(0).normal(size=(900, 4, 5))
    values[700:] *= 2
    model = fc.fit(make_grid(values[:500]), "climatology", **SHORT_WINDOW)
    record = model.read(make_grid(values)).record
    stationary, volatile = (
        compute_coverage(model, record, np.arange(first, first + 150))[0]["t2m"].mean() for first in (510, 720)
    )
    assert stationary[0.9] == pytest.approx(0.9, abs=0.03)
    assert volatile[0.9] == pytest.approx(0.59, abs=0.04)  # a normal value is within 1.645 / 2 this often


def make_levels_and_direction():
    levels = xr.concat(
        [make_temperature(60, seed=seed)["t2m"] for seed in range(4)], pd.Index([9, 8, 7, 6], name="level")
    )
    direction = make_grid((40 * generate_red_noise(60)) % 360, name="wind_direction", units="degrees")
    return direction.assign(t=levels.transpose("time", ...))


DATA_CASES = {
    "series": (lambda: make_temperature().isel(lat=0, lon=0, drop=True), {}, "one series"),
    "unlocated": (lambda: make_stations(located=False), {}, "The error of wind at each location"),
    "no holdout": (make_temperature, {"holdout": 0, "horizon": 1}, "No steps were held out"),
    "uncalibrated": (make_temperature, {"calibration": False}, "no intervals"),
    "dry": (lambda: make_grid(np.zeros((60, 4, 5)), name="precip", units="mm"), {}, "A typical forecast"),
    "cftime": (
        lambda: make_grid(
            generate_red_noise(90), xr.date_range("2000-01-01", periods=90, freq="MS", calendar="360_day")
        ),
        {},
        "+3 months, valid at 2007-09-01",
    ),
    "clips": (
        lambda: np.random.default_rng(0).random((20, 8, 6, 6)),
        {"axes": "sample,time,y,x"},
        "first of the 20 clips",
    ),
    "layers": (
        make_levels_and_direction,
        {"target": ["wind_direction", "t"], "neighbours": False, "horizon": 2},
        "omits t[level=6]",
    ),
}


@pytest.mark.parametrize("kind", DATA_CASES)
def test_report_renders_for_all_data_layouts(kind, tmp_path):
    data, options, expected = DATA_CASES[kind]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="matplotlib|fieldcast.reporting")
        assert expected in forecast_with_report(tmp_path, data(), **options)[1]


def test_report_includes_network_training_curve(tmp_path):
    assert "Training" in find_headings(
        forecast_with_report(tmp_path, make_stations("ab"), "mlp", max_steps=4, calibration=False)[1]
    )


def test_ranking_writes_report(tmp_path):
    ranking = fc.compare(make_temperature(), ["var", "optical-flow"], **SHORT_WINDOW)
    ranking.write_report(tmp_path / "ranking.html", command="fieldcast compare <data>")
    page = (tmp_path / "ranking.html").read_text("utf-8")
    assert "could not be drawn" not in page
    assert re.findall(r'<td class="number">\d</td><td>([\w-]+)</td>', page) == list(
        ranking.index.get_level_values("model")
    )
    assert all(text in unescape(page) for text in (ranking.verdict[0], "fit (s)", "fieldcast compare <data>"))
    Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]+)"', page)[1]))).verify()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"report": "absent/report.html"}, FileError, "no directory"),
        ({"report": "out.nc"}, OptionError, "End the name in .html"),
        ({"gif": "out.png"}, OptionError, "End the name in .gif"),
        ({"regions": "areas.json"}, OptionError, "neither is requested"),
        ({"report": "r.html", "regions": "absent.json"}, FileError, "Cannot read polygons"),
        ({"report": "r.html", "regions": make_region("far", 100, 0, 110, 5)}, DataError, "lies in any region"),
        ({"gif": "out.gif", "select": {"lat": 55, "lon": -0.25}}, DataError, "A map needs"),
        ({"metrics": "ssim"}, DataError, "needs windows"),
        ({"metrics": "acc", "holdout": 0}, OptionError, "holdout=0"),
    ],
)
def test_invalid_report_options_fail_before_training(options, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fieldcast.training.runner.build_pipeline", None)
    with pytest.raises(error, match=message):
        fc.forecast(make_temperature(), "linear", **options)
    assert not list(tmp_path.iterdir())


def test_forecast_scores_requested_quantiles():
    result = fc.forecast(make_temperature(300), "linear", quantiles=[0.25, 0.75], metrics="coverage", **SHORT_WINDOW)
    assert result.scores.overall["coverage"].iloc[0] == pytest.approx(0.5, abs=0.1)


def raise_error(*_, **__):
    raise RuntimeError("out of ink")


def test_section_failure_preserves_other_sections(tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "compute_coverage", raise_error)
    fc.forecast(make_stations("ab", located=False), "linear", report=tmp_path / "report.html", **SHORT_WINDOW)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("could not be drawn. RuntimeError: out of ink") == 1
    assert "The forecast" in find_headings(page)


def test_report_failure_preserves_forecast_and_previous_report(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fieldcast.reporting.html_page.HtmlPage.render_html", raise_error)
    make_stations("ab", located=False).to_netcdf("data.nc")
    Path("out.html").write_text("old")
    output = command_line("forecast data.nc -o out.nc --model persistence --holdout 0 --report out.html", status=2)
    assert "out of ink" in output.out
    assert "The forecast itself is in out.nc" in output.err
    assert xr.load_dataset("out.nc")["wind"].notnull().all()
    assert Path("out.html").read_text() == "old"


def test_auto_report_shows_selection_and_resolved_options(tmp_path):
    candidates = "linear,multiscale,var,climatology,persistence,optical-flow,multiscale-trees"
    result, page = forecast_with_report(tmp_path, make_stations(), "auto", candidates=candidates, time_budget=600)
    assert "What auto chose" in find_headings(page)
    assert "optical-flow" not in result.model.plan["candidates"]
    for name in ("candidates", "climatology", "network_steps"):
        assert f"{name}={result.model.plan[name]!r}" in unescape(page)
