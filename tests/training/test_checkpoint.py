"""Interrupted fits, damaged checkpoints, full disks, and NaN losses."""

import errno
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import xarray as xr
from support.fields import make_temperature
from support.training_hooks import assert_same_training, call_at_step, get_networks

import fieldcast as fc

DATA = make_temperature(120)
BASE_OPTIONS = {"history": 4, "horizon": 2, "max_steps": 12, "validate_every": 4}
QUICK_OPTIONS = BASE_OPTIONS | {"calibration": False}

SLOW_FIT_SCRIPT = """
import time
from torch.optim.optimizer import register_optimizer_step_post_hook
from fieldcast.cli.main import main
from fieldcast.forecasters.neural import trainer

trainer._CHECKPOINT_INTERVAL_SECONDS = 0.2
trainer._MAX_CHECKPOINT_TIME_FRACTION = 1
register_optimizer_step_post_hook(lambda *_: time.sleep(0.05))
main()
"""


def interrupt_at_step(step, call, signal_number=signal.SIGINT, exception_type=KeyboardInterrupt):
    with call_at_step(step, lambda _: signal.raise_signal(signal_number)), pytest.raises(exception_type):
        call()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_fit_command_resumes_identically_after_sigterm_and_sigkill(tmp_path, command_line):
    DATA.to_netcdf(tmp_path / "data.nc")
    command = f"fit {tmp_path}/data.nc --model mslkstnet --history 4 --horizon 2 --max-steps 60 --validate-every 7"
    command += " --blocks 1 --batch-size 4 --patience none --no-calibration --device cpu"
    resumed, entry = (
        f"{command} -o {tmp_path}/resumed --checkpoint {tmp_path}/run",
        tmp_path / "run/network.safetensors",
    )
    for signal_number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        before = entry.exists() and entry.stat().st_mtime_ns
        with subprocess.Popen(
            [sys.executable, "-c", SLOW_FIT_SCRIPT, *resumed.split()], stderr=subprocess.PIPE
        ) as process:
            while process.poll() is None and (entry.exists() and entry.stat().st_mtime_ns) == before:
                time.sleep(0.01)
            process.send_signal(signal_number)
            stderr = process.communicate()[1].decode()
        assert process.returncode == status, stderr
        assert ("Saved at step" in stderr) == (signal_number == signal.SIGTERM)
    with call_at_step(None) as steps:
        command_line(resumed)
    assert 0 < len(steps) < 58
    command_line(f"{command} -o {tmp_path}/unbroken")
    assert_same_training(fc.load(tmp_path / "resumed"), fc.load(tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("function", "model", "options"),
    [
        (fc.fit, "mlp", {"ensemble": 3, "max_steps": 4, "mc_dropout": 0.1}),
        (fc.fit, "convlstm", {"sampling": "scheduled", "schedule": "cosine", "averaging": 0, "validation": 0}),
        (fc.fit, "diffusion", {"sampling_steps": 2, "draws": 2}),
        (fc.pretrain, "unet", {}),
        (lambda *args, **options: fc.forecast(*args, **options).model, "mlp", {}),
    ],
)
def test_sigint_loses_no_training_step(function, model, options, tmp_path):
    options = (BASE_OPTIONS if function is fc.pretrain else QUICK_OPTIONS) | options | {"device": "cpu"}
    handlers = [signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)]
    interrupt_at_step(6, lambda: function(DATA, model, checkpoint=tmp_path, **options))
    assert handlers == [signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)]
    with call_at_step(None) as steps:
        resumed = function(DATA, model, checkpoint=tmp_path, **options)
        repeated = function(DATA, model, checkpoint=tmp_path, **options)
    assert len(steps) == 6
    uninterrupted = function(DATA, model, **options)
    assert_same_training(resumed, uninterrupted)
    assert_same_training(repeated, uninterrupted)
    assert repeated.plan == uninterrupted.plan
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"}


def test_auto_resumes_networks_and_replays_timing_decisions(tmp_path, monkeypatch):
    data = make_temperature(300, (8, 8))
    options = {"history": 4, "horizon": 2, "max_steps": 5, "candidates": ("mslkstnet", "mlp"), "time_budget": 1e4}
    interrupt_at_step(7, lambda: fc.fit(data, "auto", checkpoint=tmp_path, **options))
    with monkeypatch.context() as patch, call_at_step(None) as steps:
        patch.setattr("fieldcast.forecasters.auto.selector.ModelSelector.remaining_seconds", -1)
        resumed = fc.fit(data, "auto", checkpoint=tmp_path, **options)
    assert len(steps) == 3
    uninterrupted = fc.fit(data, "auto", **options)
    assert resumed.plan == uninterrupted.plan
    np.testing.assert_array_equal(resumed.summary()["rmse"], uninterrupted.summary()["rmse"])
    xr.testing.assert_equal(resumed.predict(data), uninterrupted.predict(data))


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_resume_counts_elapsed_time_against_budget(schedule, tmp_path, monkeypatch):
    """The mocked clock advances one second per training step, and not otherwise."""
    options = QUICK_OPTIONS | {"time_budget": 30, "max_steps": 100, "validation": 0, "schedule": schedule}
    with call_at_step(None) as steps:
        for target in (
            "fieldcast.training.config.monotonic",
            "fieldcast.forecasters.neural.trainer.monotonic",
            "fieldcast.core.context.monotonic",
        ):
            monkeypatch.setattr(target, lambda: len(steps))
        uninterrupted = fc.fit(DATA, "mlp", **options)
        interrupt_at_step(20, lambda: fc.fit(DATA, "mlp", checkpoint=tmp_path, **options))
        steps.extend([None] * 1000)
        resumed = fc.fit(DATA, "mlp", checkpoint=tmp_path, **options)
    assert 25 < uninterrupted.plan["max_steps"] <= 30
    assert_same_training(resumed, uninterrupted)


@pytest.fixture
def interrupted_checkpoint(tmp_path):
    interrupt_at_step(5, lambda: fc.fit(DATA, "mlp", checkpoint=tmp_path, **QUICK_OPTIONS), signal.SIGTERM, SystemExit)
    return tmp_path


def test_checkpoint_of_different_run_is_rejected(interrupted_checkpoint):
    changed = DATA.copy(deep=True)
    changed["t2m"][17, 1, 2] += 0.01
    for data, model, options, difference in [
        (changed, "mlp", {}, "the fingerprint of the values was"),
        (DATA.isel(time=slice(100)), "mlp", {}, 'the period was "120 steps'),
        (DATA, "unet", {}, 'model was "mlp" and is now "unet"'),
        (DATA, "mlp", {"seed": 1}, "seed was 0 and is now 1"),
        (DATA, "mlp", {"learning_rate": 0.1}, "learning_rate was not set and is now 0.1"),
    ]:
        with pytest.raises(fc.FieldcastError, match=f"belongs to another run: .*{difference}"):
            fc.fit(data, model, checkpoint=interrupted_checkpoint, **QUICK_OPTIONS | options)
    fc.fit(DATA, "mlp", checkpoint=interrupted_checkpoint, progress=False, device="cpu", seed=0, **QUICK_OPTIONS)


def test_fingerprint_includes_partial_loss_arguments(tmp_path):
    def compute_penalty(fields, weight):
        return weight * fields.forecast["t2m"].square().mean()

    fc.fit(DATA, "mlp", checkpoint=tmp_path, extra_loss=partial(compute_penalty, weight=1.0), **QUICK_OPTIONS)
    with pytest.raises(fc.FieldcastError, match="belongs to another run: extra_loss was"):
        fc.fit(DATA, "mlp", checkpoint=tmp_path, extra_loss=partial(compute_penalty, weight=2.0), **QUICK_OPTIONS)


def test_checkpoint_without_weights_accepts_new_options(tmp_path):
    with pytest.raises(fc.FieldcastError, match="diverged"):
        fc.fit(DATA, "mlp", checkpoint=tmp_path, learning_rate=1e30, **QUICK_OPTIONS)
    fc.fit(DATA, "mlp", checkpoint=tmp_path, **QUICK_OPTIONS)


def test_fingerprint_detects_changed_value_in_sampled_record(tmp_path, monkeypatch):
    monkeypatch.setattr("fieldcast.core.limits.MEMORY_VALUES", 0)
    monkeypatch.setattr("fieldcast.training.fingerprint._SAMPLE_STEPS", 1)
    fc.fit(DATA, "mlp", checkpoint=tmp_path, **QUICK_OPTIONS)
    changed = DATA.copy(deep=True)
    changed["t2m"][17, 1, 2] += 0.01
    with pytest.raises(fc.FieldcastError, match="fingerprint of the values"):
        fc.fit(changed, "mlp", checkpoint=tmp_path, **QUICK_OPTIONS)


@pytest.mark.parametrize("name", ["network.safetensors", "checkpoint.json"])
@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:-9], lambda content: content[:-1] + bytes([content[-1] ^ 1])]
)
def test_damaged_checkpoint_error_names_file(name, corrupt, interrupted_checkpoint):
    (interrupted_checkpoint / name).write_bytes(corrupt((interrupted_checkpoint / name).read_bytes()))
    with pytest.raises(fc.FieldcastError, match=f"{name} is damaged"):
        fc.fit(DATA, "mlp", checkpoint=interrupted_checkpoint, **QUICK_OPTIONS)


@pytest.mark.parametrize("has_weights", [False, True])
def test_format_1_checkpoint_is_rejected_and_unchanged(has_weights, tmp_path):
    files = {"checkpoint.json": json.dumps({"format": 1, "run": {"seed": "0"}, "decisions": {}, "seconds": {}})}
    if has_weights:
        files["network.safetensors"] = "weights"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(fc.FieldcastError, match="another version of fieldcast"):
        fc.fit(DATA, "mlp", checkpoint=tmp_path, **QUICK_OPTIONS)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files


def test_checkpoint_requires_dedicated_directory_and_single_fit(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for directory, problem in (("", "is in use"), ("notes.txt", "is in use"), ("notes.txt/run", "Cannot write")):
        with pytest.raises(fc.FieldcastError, match=problem):
            fc.fit(DATA, "mlp", checkpoint=tmp_path / directory, **QUICK_OPTIONS)
    with pytest.raises(fc.FieldcastError, match="single fit"):
        fc.tune(DATA, "mlp", checkpoint=tmp_path / "run")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_full_disk_preserves_checkpoint_and_continues_fit(interrupted_checkpoint, monkeypatch, caplog):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = {file.name: file.read_bytes() for file in interrupted_checkpoint.iterdir()}
    monkeypatch.setattr("fieldcast.forecasters.neural.trainer.TrainingTimer.is_save_due", True)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    model = fc.fit(DATA, "mlp", checkpoint=interrupted_checkpoint, **QUICK_OPTIONS)
    assert caplog.text.count("No space left") == 1
    assert before == {file.name: file.read_bytes() for file in interrupted_checkpoint.iterdir()}
    assert json.loads(before["checkpoint.json"])["state"]["seconds"]["network"] > 0
    assert_same_training(model, fc.fit(DATA, "mlp", checkpoint=interrupted_checkpoint / "new", **QUICK_OPTIONS))


def test_save_interval_grows_with_save_time(tmp_path, monkeypatch):
    """The mocked clock advances one second per training step and per save."""
    saves = []
    monkeypatch.setattr("fieldcast.training.checkpoint.NetworkCheckpoint.save", lambda *_: saves.append(len(steps)))
    with call_at_step(None) as steps:
        monkeypatch.setattr("fieldcast.forecasters.neural.trainer.monotonic", lambda: len(steps) + len(saves))
        fc.fit(DATA, "mlp", checkpoint=tmp_path, **QUICK_OPTIONS | {"max_steps": 100, "validation": 0})
    assert saves == [5, 45, 85, 100]


def test_checkpoint_saves_from_non_main_thread(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fc.fit, DATA, "mlp", checkpoint=tmp_path, **QUICK_OPTIONS).result()
    assert (tmp_path / "network.safetensors").exists()


def make_weight_scaler(factor):
    @torch.no_grad()
    def scale_weights(optimizer):
        for parameter in itertools.chain(*(group["params"] for group in optimizer.param_groups)):
            parameter *= factor

    return scale_weights


@pytest.mark.parametrize("options", [{"validation": 0}, {"validate_every": 1000}])
def test_nan_loss_restores_last_good_weights(options):
    options = QUICK_OPTIONS | {"max_steps": 500, "baseline": None, "climatology": False, "device": "cpu"} | options
    with call_at_step(35, make_weight_scaler(torch.nan)) as steps:
        model = fc.fit(DATA, "mlp", **options)
    assert len(steps) == 36
    assert "last good weights are used, those of step 20" in " ".join(model.notes)
    earlier = fc.fit(DATA, "mlp", **options | {"max_steps": 20})
    np.testing.assert_equal(get_networks(model)[0].weights, get_networks(earlier)[0].weights)


def test_finite_diverged_weights_are_not_snapshotted():
    with call_at_step(35, make_weight_scaler(30)), call_at_step(55, make_weight_scaler(torch.nan)):
        model = fc.fit(DATA, "mlp", **QUICK_OPTIONS | {"max_steps": 500, "validation": 0})
    assert "those of step 20" in " ".join(model.notes)
