"""Tests that exported graphs, fed according to their metadata, match `Model.predict`."""

import json
import os

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import xarray as xr
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature
from support.store_models import STORED_DIRECTORY, make_full_dataset

import fieldcast as fc
from fieldcast.core.errors import ExportError, FileError, OptionError
from fieldcast.core.time_axis import infer_time_axis
from fieldcast.forecasters.registry import MODELS
from fieldcast.onnx_export.layout import TimeAxisModule

NETWORKS = [name for name, spec in MODELS.items() if spec.is_network and spec.can_export]


def run_exported_model(path, data, last_indices, times):
    """Run the ONNX file at `path` on one batch of windows that end at `last_indices`, using only its metadata."""
    session = onnxruntime.InferenceSession(path)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["fieldcast"])
    feed = {"init_time": np.asarray(times, float)}
    for name in metadata["inputs"].keys() - {"init_time"}:
        (first, last), dims = metadata["inputs"][name]["steps"], metadata["inputs"][name]["dims"][1:]
        values = data[name].transpose(*dims).values.astype("float32")
        feed[name] = np.stack([values[index + first : index + last + 1] for index in last_indices])
    return dict(zip(metadata["outputs"], session.run(None, feed), strict=True))


def to_epoch_seconds(data, last_indices):
    return (data["time"].values[last_indices] - np.datetime64("1970-01-01")) / np.timedelta64(1, "s")


def assert_matches_predict(model, path, data, last_indices, times=None):
    actual = run_exported_model(
        path, data, last_indices, to_epoch_seconds(data, last_indices) if times is None else times
    )
    for row, last in enumerate(last_indices):
        future_steps = model.horizon if model.schema.roles.known else 0
        inputs = data.isel(time=slice(last + 1 + future_steps)).copy(deep=True)
        for name in model.schema.roles.targets:
            inputs[name][last + 1 :] = np.nan
        for name, expected in model.predict(inputs).data_vars.items():
            np.testing.assert_allclose(actual[f"{name}_forecast"][row], expected.values, atol=2e-3, rtol=0)


def check_stored_model_export(name, path):
    model = fc.load(STORED_DIRECTORY / f"{name}.fieldcast")
    fc.export(model, path)
    assert_matches_predict(model, path, make_full_dataset(), [96, 51, 53])


def test_export_network_with_baseline_and_all_input_roles(tmp_path, capfd):
    check_stored_model_export("mslkstnet", tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.skipif(not os.environ.get("FIELDCAST_TEST_EXPORTS"), reason="FIELDCAST_TEST_EXPORTS is not set")
@pytest.mark.parametrize("name", NETWORKS)
def test_export_matches_predict_for_all_networks(name, tmp_path):
    check_stored_model_export(name, tmp_path / "model.onnx")


def test_export_linear_with_weekends_bounds_levels_and_direction(tmp_path):
    hours = np.arange(24 * 28)
    busy = (1 + np.sin(hours * np.pi / 12)) * np.where((hours // 24 + 2) % 7 < 5, 6, 1)  # from a Wednesday
    trips = make_grid((busy[:, None, None] + generate_red_noise(len(hours))).clip(min=0), name="trips")["trips"]
    wind = make_grid(
        20 * generate_red_noise(len(hours), seed=1) % 360, standard_name="wind_from_direction", units="degrees"
    )["t2m"]
    data = xr.Dataset({"trips": xr.concat([trips, 2 * trips], pd.Index([1, 2], name="level")), "wind": wind})
    data = data.transpose("time", "level", ...)
    model = fit_quickly(data, "linear", target=["trips", "wind"])
    assert "weekends" in model.stages()["description"][1]
    metadata = fc.export(model, path := tmp_path / "model.onnx")
    assert metadata["outputs"]["trips_forecast"]["shape"] == [None, 3, 2, 4, 5]
    assert metadata["coords"]["level"]["values"] == [1, 2]
    assert_matches_predict(model, path, data, [70, 90, 118, 640])
    assert run_exported_model(path, data, [88], to_epoch_seconds(data, [88]))["trips_forecast"].min() >= 0


def test_export_renames_output_that_collides_with_input(tmp_path):
    data = make_temperature()
    data["t2m_forecast"] = data["t2m"] + generate_red_noise(data.sizes["time"], data["t2m"].shape[1:], seed=3)
    model = fit_quickly(data, "linear", target="t2m", known="t2m_forecast", climatology=False)
    fc.export(model, path := tmp_path / "model.onnx")
    inputs = data.isel(time=slice(61 + model.horizon)).copy(deep=True)
    inputs["t2m"][61:] = np.nan
    actual = run_exported_model(path, data, [60], to_epoch_seconds(data, [60]))
    np.testing.assert_allclose(actual["t2m_forecast_"][0], model.predict(inputs)["t2m"], atol=2e-3, rtol=0)


def test_export_ensemble_without_baseline_on_monthly_stations(tmp_path):
    times = xr.date_range("1990-01-01", periods=120, freq="MS", calendar="360_day", use_cftime=True)
    values = (
        10 * np.sin(np.arange(120) * np.pi / 6)[:, None] + np.arange(120)[:, None] / 10 + generate_red_noise(120, (3,))
    )
    data = xr.Dataset({"t": (("time", "station"), values)}, {"time": times, "station": ["a", "b", "c"]})
    model = fit_quickly(data, "mlp", baseline=None, ensemble=2, echoes=12, objective="gaussian", learning_rate=0.05)
    metadata = fc.export(model, path := tmp_path / "model.onnx")
    assert metadata["inputs"]["init_time"]["units"] == "months since 1970-01"
    assert_matches_predict(model, path, data, [100, 119], [240 + 100, 240 + 119])


@pytest.mark.parametrize(
    ("times", "init_time"),
    [
        (np.datetime64("2020-01-01") + np.arange(5) * np.timedelta64(10, "s"), 18262 * 86400 + 40),
        (xr.date_range("1971-01-01", periods=5, calendar="noleap", use_cftime=True).values, (365 + 4) * 86400),
        (np.array(["1971-12-19", "1971-12-27", "1972-01-01", "1972-01-09", "1972-01-17"], "M8[ns]"), 2 * 46 + 2),
        (1000 + 0.5 * np.arange(5), 1002),
    ],
)
def test_init_time_follows_documented_convention(times, init_time):
    time_axis = TimeAxisModule(infer_time_axis(times))
    assert time_axis.to_init_times(np.array([5])) == init_time
    assert time_axis.to_origin(torch.tensor(init_time, dtype=torch.float64)) == 5


def test_export_rejects_data_dependent_branch_without_output(tmp_path, capfd):
    class BranchingNetwork(torch.nn.Module):
        def forward(self, frames):
            return frames[:, :3, :1] if frames.sum() > 0 else frames[:, 1:, :1]

    model = fc.fit(
        make_temperature(), BranchingNetwork(), history=4, horizon=3, max_steps=1, validation=0, baseline=None
    )
    with pytest.raises(ExportError, match="ONNX cannot express this model"):
        fc.export(model, tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")


def test_export_command_prints_layout(tmp_path, command_line):
    output = command_line(f"export {STORED_DIRECTORY / 'linear.fieldcast'} -o {tmp_path / 'model.onnx'}")
    assert all(text in output.out for text in ("t2m_forecast", "-3 to 3", "seconds since 1970"))
    assert not output.err
    assert_matches_predict(
        fc.load(STORED_DIRECTORY / "linear.fieldcast"), tmp_path / "model.onnx", make_full_dataset(), [51]
    )


def test_failed_verification_preserves_existing_file(tmp_path, monkeypatch):
    monkeypatch.setattr("fieldcast.onnx_export.stages.fill_gaps", lambda windows: windows.nan_to_num())
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(ExportError, match="differs from the model's"):
        fc.export(fit_quickly(make_temperature(), "linear", climatology=False), path)
    assert [item.read_text() for item in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("auto", "weighted ensemble"),
        ("diffusion", "random samples"),
        ("gstarima-cnn", "STARIMA"),
        ("var", "only linear and"),
    ],
)
def test_export_rejects_unsupported_model_with_remedy(name, reason, tmp_path):
    with pytest.raises(ExportError, match=f"{reason}.*\nFit .*fieldcast predict"):
        fc.export(fc.load(STORED_DIRECTORY / f"{name}.fieldcast"), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_rejects_unsupported_options_and_arguments(tmp_path):
    path, data = tmp_path / "model.onnx", make_temperature()
    with pytest.raises(ExportError, match="baseline linear or none"):
        fc.export(fit_quickly(data, "mlp", baseline="persistence"), path)
    with pytest.raises(ExportError, match="without `conserve`"):
        fc.export(fit_quickly(data, "linear", conserve=True), path)
    with pytest.raises(FileError, match=r"\.onnx"):
        fc.export(fit_quickly(data, "linear"), tmp_path / "model.fieldcast")
    with pytest.raises(OptionError, match="fitted model"):
        fc.export("model.fieldcast", path)
