"""No output equals, contains or lies inside an input."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from support.fields import make_temperature

import fieldcast as fc
from fieldcast.core.errors import FileError
from fieldcast.io.paths import SuffixRule, validate_output_path

OPTIONS = {"history": 4, "horizon": 3}
DATA = make_temperature(400)


@pytest.fixture(autouse=True)
def observed_file(tmp_path, monkeypatch):
    """Write observed.nc, and check afterwards that it is unchanged."""
    monkeypatch.chdir(tmp_path)
    DATA.to_netcdf("observed.nc")
    content = Path("observed.nc").read_bytes()
    yield
    assert (tmp_path / "observed.nc").read_bytes() == content


def fit_model(data="observed.nc", **options):
    return fc.fit(data, "persistence", **OPTIONS | options)


@pytest.mark.parametrize(
    ("data", "output", "message"),
    [
        ("site.zarr/observed", "site.zarr", "contains the input"),
        ("site.zarr/obs*", "site.zarr", "contains the input"),
        ("site.zarr/observed", "link.zarr", "contains the input"),
        ("link.zarr/observed", "site.zarr", "contains the input"),
        ("site.zarr/observed", "site.zarr/observed/t2m/next.zarr", "lies inside the input"),
        ("site.zarr/observed", "site.zarr/observed/next.nc", "lies inside the input"),
    ],
)
def test_forecast_command_rejects_output_that_overlaps_store(command_line, data, output, message):
    DATA.to_zarr("site.zarr", group="observed", consolidated=False)
    Path("link.zarr").symlink_to("site.zarr")
    assert message in command_line(f"forecast {data} -o {output} --model persistence", 2).err
    xr.testing.assert_equal(fc.read("site.zarr/observed")["t2m"], DATA["t2m"])


@pytest.mark.parametrize(
    "compute_result",
    [
        lambda: fc.read("observed.nc"),
        lambda: xr.load_dataset("observed.nc"),
        lambda: fc.forecast("observed.nc", "persistence", **OPTIONS).forecast,
        lambda: fc.forecast("*.nc", "persistence", by="location", **OPTIONS).scores.by("location"),
        lambda: fit_model().predict(DATA),
        lambda: fit_model(DATA).predict("observed.nc"),
        lambda: fit_model(DATA).predict(fc.read("observed.nc") - 1),
        lambda: fit_model(DATA).predict("observed.nc").isel(time=[0]) - 273.15,
        lambda: fc.backtest(fit_model(DATA.isel(time=slice(300))), "observed.nc"),
        lambda: fc.evaluate(fit_model(DATA.isel(time=slice(300))), "observed.nc", by="location"),
        lambda: fc.products(fit_model().predict(DATA, members=4), above=280),
        lambda: fc.explain(fit_model(DATA), "observed.nc", at={"row": 0, "column": 0}).dataset,
    ],
)
def test_write_rejects_file_that_result_was_computed_from(compute_result):
    with pytest.raises(FileError, match="one of the inputs"):
        fc.write(compute_result(), "observed.nc")


@pytest.mark.parametrize(
    "write_output",
    [
        lambda path: fit_model().save(path),
        lambda path: fc.explain(fit_model(), DATA, at={"row": 0, "column": 0}).save(path),
        lambda path: fc.backtest(fit_model(), DATA, output=path),
        lambda path: fc.compare("observed.nc", backtest=path),
        lambda path: fc.tune("observed.nc", "linear", output=path),
        lambda path: fc.tune("observed.nc", "linear", study=path),
    ],
)
@pytest.mark.parametrize("path", ["observed.nc", "symbolic.nc", "hard.nc"])
def test_functions_reject_input_under_any_name(write_output, path):
    Path("symbolic.nc").symlink_to("observed.nc")
    Path("hard.nc").hardlink_to("observed.nc")
    with pytest.raises(FileError, match="one of the inputs"):
        write_output(path)


def test_write_rejects_file_that_input_directory_links_to():
    Path("links").mkdir()
    Path("links/latest.nc").symlink_to("../observed.nc")
    with pytest.raises(FileError, match="links to it"):
        fc.write(fit_model("links").predict(DATA), "observed.nc")


def test_fit_rejects_checkpoint_directory_that_contains_input():
    with pytest.raises(FileError, match="contains the input"):
        fc.fit("observed.nc", "mlp", checkpoint=".", **OPTIONS)


def test_command_rejects_output_that_is_its_config_file(command_line):
    Path("job.toml").write_text('model = "persistence"')
    assert "one of the inputs" in command_line("fit observed.nc --config job.toml -o job.toml", 2).err
    assert Path("job.toml").read_text() == 'model = "persistence"'


@pytest.mark.parametrize("path", ["next.nc", "next.zarr"])
def test_write_replaces_earlier_output_and_stores_no_input_path(path):
    forecast = fit_model("*.nc").predict(DATA)
    fc.write(forecast, path)
    fc.write(forecast + 1, path)
    np.testing.assert_allclose(xr.load_dataset(path)["t2m"], forecast["t2m"] + 1)
    forecast.to_netcdf("plain.nc")
    assert b"observed.nc" not in Path("plain.nc").read_bytes()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("input.csv", "it is one of the inputs"),
        ("absent/output.csv", "there is no directory"),
        ("output.txt", "tables are text.\nEnd the name in .csv or .tsv."),
    ],
)
def test_validate_output_path_rejects_input_unwritable_path_and_wrong_suffix(tmp_path, name, message):
    (source := tmp_path / "input.csv").write_text("values")
    rule = SuffixRule((".csv", ".tsv"), "tables are text")
    validate_output_path(tmp_path / "OUTPUT.CSV", source, rule=rule)
    with pytest.raises(FileError, match=message):
        validate_output_path(tmp_path / name, source, rule=rule)
    assert not (tmp_path / "OUTPUT.CSV").exists()


@pytest.mark.parametrize("group", [None, "observed"])
def test_write_rejects_zarr_store_that_xarray_does_not_record(group):
    DATA.to_zarr("site.zarr", group=group, consolidated=False)
    field = xr.open_zarr("site.zarr", group=group, consolidated=False)["t2m"]
    with pytest.raises(FileError, match="holds t2m and is not a fieldcast forecast"):
        fc.write(fit_model(DATA).predict(field), "site.zarr")
    xr.testing.assert_equal(xr.open_zarr("site.zarr", group=group, consolidated=False)["t2m"], DATA["t2m"])


@pytest.mark.parametrize(
    "write_output",
    [
        lambda data, path: fc.write(fit_model(data).predict(data), path),
        lambda data, path: fc.forecast(data, "persistence", output=path, **OPTIONS),
        lambda data, path: fit_model(data).save(path),
    ],
)
def test_functions_reject_later_file_of_multifile_dataset(write_output):
    DATA.isel(time=slice(200)).to_netcdf("part1.nc")
    DATA.isel(time=slice(200, None)).to_netcdf("part2.nc")
    content = Path("part2.nc").read_bytes()
    with xr.open_mfdataset("part*.nc") as data, pytest.raises(FileError, match="Choose another output path"):
        write_output(data, "part2.nc")
    assert Path("part2.nc").read_bytes() == content
