"""Two-process training with torchrun, compared with a single process."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from support import distributed_fits
from support.fields import compute_rmse, fit_quickly
from support.training_hooks import assert_same_training, get_networks

import fieldcast as fc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback interface name")


def run_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    # The script imports the `support` package.
    tests_directory = os.path.dirname(os.path.dirname(distributed_fits.__file__))  # noqa: PTH120
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [tests_directory, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *launcher.split(), *map(str, arguments)]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            out, err = process.communicate(timeout=180)
        finally:
            process.terminate()  # unlike SIGKILL, SIGTERM is forwarded to the launcher's child processes
    assert process.returncode == 0, err
    return out, err


def assert_equivalent_models(model, other, data):
    (actual,), (reference,) = get_networks(model), get_networks(other)
    assert actual.training_result.best_step == reference.training_result.best_step > 0
    np.testing.assert_allclose(actual.training_result.curve, reference.training_result.curve, rtol=2e-5)
    later = {name: data[name].assign_coords(time=data["time"] + np.timedelta64(30, "D")) for name in data}
    assert compute_rmse(model, later["t2m"]) == pytest.approx(compute_rmse(other, later["t2m"]), rel=2e-5)


def test_distributed_fit_command_matches_single_process_and_prints_once(tmp_path):
    data = distributed_fits.make_data_with_gaps()
    data.to_netcdf(tmp_path / "data.nc")
    flags = {f"--{name.replace('_', '-')}": value for name, value in distributed_fits.UNEVEN_BATCH_OPTIONS.items()}
    options = [f"--no{name[1:]}" if value is False else f"{name}={value}" for name, value in flags.items()]
    out, err = run_torchrun(
        "-m", "fieldcast", "fit", tmp_path / "data.nc", "-o", tmp_path / "model", "--model", "mslkstnet", *options
    )
    assert out.count("Wrote") == err.count("Training mslkstnet") == 1
    assert "Warning" not in err
    assert_equivalent_models(
        fc.load(tmp_path / "model"), fc.fit(data, "mslkstnet", **distributed_fits.UNEVEN_BATCH_OPTIONS), data
    )


def test_distributed_script_matches_single_process(tmp_path):
    run_torchrun(distributed_fits.__file__, tmp_path)
    data, distributed = (
        distributed_fits.make_data_with_gaps(),
        fc.load(tmp_path / "odd", network=distributed_fits.BatchNormNetwork),
    )
    single_process = fc.fit(data, distributed_fits.BatchNormNetwork, **distributed_fits.UNEVEN_BATCH_OPTIONS)
    assert_equivalent_models(distributed, single_process, data)
    for name, weights in get_networks(single_process)[0].weights.items():
        np.testing.assert_allclose(get_networks(distributed)[0].weights[name], weights, atol=1e-5, err_msg=name)
    assert_same_training(fc.load(tmp_path / "resumed", network=distributed_fits.BatchNormNetwork), distributed)
    assert [path.name for path in tmp_path.glob("run-*")] == ["run-0"]
    assert sorted(path.name for path in tmp_path.glob("written-*")) == ["written-by-0", "written-by-1"]
    main, other = (json.loads((tmp_path / f"results-{rank}.json").read_text()) for rank in (0, 1))
    assert "fingerprint of the values" in other.pop("other data")
    assert "differ in their data" in main.pop("other data")
    assert main == other
    assert main["resumed steps"] == 6
    curves, stayed_compiled = zip(*main["compiled"], strict=True)
    assert stayed_compiled == (True, False)
    np.testing.assert_allclose(curves, [get_networks(distributed)[0].training_result.curve] * 2, rtol=2e-5)
    assert main["auto"] == [["linear", "var", "mlp"], [5]]
    assert "batch_size=1 counts the windows of all 2 processes" in main["small batch"]


@pytest.mark.parametrize("command", ["fit", "forecast"])
def test_training_command_writes_on_rank_zero_only(command, tmp_path, monkeypatch, command_line):
    """Another machine may not even have the output directory."""
    distributed_fits.make_data_with_gaps().to_netcdf(tmp_path / "data.nc")
    monkeypatch.setattr("fieldcast.cli.distributed.disable", lambda level: None)
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    for output in ("output.nc", "missing/output.nc"):
        result = command_line(f"{command} {tmp_path}/data.nc --model persistence --horizon 2 -o {tmp_path}/{output}")
        assert result.out == result.err == ""
    assert [path.name for path in tmp_path.iterdir()] == ["data.nc"]


def test_evaluate_prints_on_rank_zero_only(tmp_path, monkeypatch, command_line):
    data = distributed_fits.make_data_with_gaps()
    data.to_netcdf(tmp_path / "data.nc")
    fit_quickly(data.isel(time=slice(100)), "linear").save(tmp_path / "model")
    command = f"evaluate {tmp_path}/model {tmp_path}/data.nc --json"
    single_process, printed = command_line(command).out, []
    for rank in "01":
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}.items():
            monkeypatch.setenv(name, value)
        printed.append(command_line(command).out)
    assert printed == [single_process, ""]
