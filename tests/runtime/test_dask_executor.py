"""Backtests and statistics on a two-worker Dask cluster, compared with local results."""

import json
import logging
import os
import socket
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from support.fields import fit_quickly, make_record, make_temperature

import fieldcast as fc
from fieldcast.api.cluster import connect_cluster
from fieldcast.core.errors import ClusterError, OptionError
from fieldcast.core.record import LazyArray
from fieldcast.core.sampling import SampleLimit
from fieldcast.data.harmonics import fit_harmonics
from fieldcast.data.statistics import Statistics
from fieldcast.runtime import dask_executor as clusters
from fieldcast.runtime.partitions import map_steps
from fieldcast.serialization.pickling import SerializedPayload

CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
}
SCORE_OPTIONS = {"metrics": "crps,coverage,pinball,rank,brier,csi,fss,acc,psnr", "thresholds": 280, "members": 4}


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=logging.CRITICAL, **CLUSTER_OPTIONS) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def data():
    """Data with a masked cell, missing values, and missing steps at the start of some partitions."""
    data = make_temperature(420, (8, 10))
    values = data["t2m"].values
    values[np.random.default_rng(1).random(values.shape) < 0.02] = np.nan
    values[:, 0, 0], values[305::9] = np.nan, np.nan
    return data


@pytest.fixture(scope="module")
def store(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "data.zarr"
    data.to_zarr(path, encoding={"t2m": {"chunks": (60, 8, 10)}}, consolidated=False)
    return path


@pytest.fixture(scope="module")
def linear(data):
    return fit_quickly(data.isel(time=slice(300)), "linear", calibration=True)


def count_tasks(client):
    """Return the number of tasks that each worker has executed."""
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


def assert_same(actual, expected):
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-5, atol=1e-5)
        np.testing.assert_array_equal(actual["count"], expected["count"])
    else:
        xr.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("by", "lazy"), [("lead", True), ("location", True), ("season", False)])
def test_cluster_scores_match_local(client, linear, data, store, by, lazy):
    source, before = store if lazy else data, count_tasks(client)
    actual = fc.evaluate(linear, source, by=by, scheduler=client, **SCORE_OPTIONS)
    assert_same(actual, fc.evaluate(linear, source, by=by, **SCORE_OPTIONS))
    assert all(count > before[worker] + 1 for worker, count in count_tasks(client).items())


def test_custom_network_ensemble_runs_on_cluster(client, data):
    import torch

    def build_network(shapes):
        class CustomNetwork(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.head = torch.nn.Conv2d(shapes.history * shapes.inputs, shapes.horizon, 3, padding=1)

            def forward(self, frames):
                return self.head(frames.flatten(1, 2))[:, :, None]

        return CustomNetwork()

    options = {"history": 4, "horizon": 3, "max_steps": 5, "learning_rate": 0.05, "validation": 0, "calibration": False}
    model = fc.fit(data.isel(time=slice(300)), build_network, ensemble=2, **options)
    request = {"metrics": "crps", "members": 2}
    assert_same(fc.evaluate(model, data, scheduler=client, **request), fc.evaluate(model, data, **request))


def test_cluster_backtest_and_compare_match_local(client, linear, data, store, tmp_path):
    request = {"every": 2, "quantiles": [0.1, 0.9]}
    assert_same(fc.backtest(linear, store, scheduler=client, **request), fc.backtest(linear, store, **request))
    request = {"history": 4, "horizon": 3, "folds": 2, "holdout": 0.25}
    remote, local = (
        fc.compare(data, backtest=tmp_path / f"{name}.nc", scheduler=scheduler, **request)
        for name, scheduler in (("there", client), ("here", None))
    )
    assert not remote.failures
    assert_same(remote.scores.by_lead, local.scores.by_lead)
    assert_same(remote.scores.losses, local.scores.losses)
    assert_same(*(xr.load_dataset(tmp_path / f"{name}.nc") for name in ("there", "here")))


def test_evaluate_command_accepts_scheduler_address(client, linear, store, tmp_path, command_line):
    linear.save(path := tmp_path / "model.fieldcast")
    before = sum(count_tasks(client).values())
    remote = command_line(f"evaluate {path} {store} --scheduler {client.scheduler.address}")
    assert sum(count_tasks(client).values()) > before
    assert (remote.out, remote.err) == (command_line(f"evaluate {path} {store}").out, "")


def test_forecast_command_scores_on_cluster_and_writes_report(client, store, tmp_path, command_line):
    command, before = (
        f"forecast {store} --model linear --history 4 --horizon 3 --json",
        sum(count_tasks(client).values()),
    )
    extra = f"--scheduler {client.scheduler.address} --report {tmp_path}/report.html"
    remote = json.loads(command_line(f"{command} -o {tmp_path}/there.nc {extra}").out)
    assert sum(count_tasks(client).values()) >= before + 8
    local = json.loads(command_line(f"{command} -o {tmp_path}/here.nc").out)
    assert_same(*(pd.DataFrame(output["scores"]["by_lead"]) for output in (remote, local)))
    assert_same(*(xr.load_dataset(tmp_path / f"{name}.nc") for name in ("there", "here")))


def test_pretrain_accepts_scheduler(client, data, caplog):
    model = fc.pretrain(data, "mlp", history=4, horizon=2, max_steps=1, scheduler=client)
    assert "no tasks were sent" in caplog.text
    assert "scheduler" not in model.options


def test_payload_serializes_model_on_nonzero_rank(linear, data, monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert_same(SerializedPayload.from_object(linear).content.predict(data), linear.predict(data))


def test_default_client_is_ignored(client, linear, data):
    before = count_tasks(client)
    with client.as_current():
        fc.evaluate(linear, data)
    assert count_tasks(client) == before


def test_statistics_and_climatology_run_on_cluster(client, data, store, monkeypatch):
    monkeypatch.setattr("fieldcast.core.limits.MEMORY_VALUES", 1000)
    monkeypatch.setattr("fieldcast.data.statistics._SEGMENT_LIMIT", SampleLimit(2**22, min_count=4, max_count=8))
    record, before = make_record(store), sum(count_tasks(client).values())
    with connect_cluster(client) as executor:
        actual, (regression,) = Statistics.from_record(record, executor), fit_harmonics(record, 1, executor)
    assert sum(count_tasks(client).values()) >= before + 16
    values = data["t2m"].values.reshape(420, -1).astype(float)
    np.testing.assert_array_equal(actual.counts[0], np.isfinite(values).sum(axis=0))
    np.testing.assert_array_equal(actual.is_observed[:, 0], np.isfinite(values).any(axis=1))
    np.testing.assert_allclose(actual.sums[0], np.nansum(values, axis=0), rtol=1e-7)
    np.testing.assert_array_equal([actual.lows[0], actual.highs[0]], [np.fmin.reduce(values), np.fmax.reduce(values)])
    np.testing.assert_allclose([actual.mean[0], actual.std[0]], [np.nanmean(values), np.nanstd(values)], rtol=1e-6)
    np.testing.assert_allclose(regression.coefficients, fit_harmonics(make_record(data), 1)[0].coefficients, atol=1e-4)
    before, options = sum(count_tasks(client).values()), {"history": 4, "horizon": 3, "calibration": False}
    remote, local = (fc.fit(store, "linear", scheduler=scheduler, **options) for scheduler in (client, None))
    assert sum(count_tasks(client).values()) >= before + 16
    assert remote.plan == local.plan
    assert_same(remote.predict(data), local.predict(data))


def test_map_steps_sends_only_required_steps(client, data, store):
    def summarize_partition(record, time_indices):
        return (
            time_indices,
            len(record.time_indices),
            isinstance(record.values, np.ndarray),
            np.nansum(record.read(time_indices - 1)),
        )

    for source, in_memory in ((data, True), (store, False)):
        record = make_record(source)
        with connect_cluster(client) as executor:
            results = list(
                map_steps(
                    summarize_partition,
                    record,
                    record.time_indices[100:],
                    executor,
                    lambda time_indices: np.isin(np.arange(420), time_indices - 1),
                )
            )
        time_indices, lengths, sent, sums = zip(*results, strict=True)
        np.testing.assert_array_equal(np.concatenate(time_indices), np.arange(100, 420))
        assert (set(lengths), set(sent)) == ({40 if in_memory else 420}, {in_memory})
        assert sum(sums) == pytest.approx(np.nansum(data["t2m"].values[99:-1], dtype=float), rel=1e-6)


def test_map_steps_rejects_worker_with_different_data(client, store):
    record, client_pid = make_record(store), os.getpid()
    inconsistent = record.map(lambda _, values: values if os.getpid() == client_pid else np.full_like(values, np.nan))
    with (
        pytest.raises(ClusterError, match="cannot read the data as this machine does"),
        connect_cluster(client) as executor,
    ):
        list(map_steps(type(inconsistent).read, inconsistent, inconsistent.time_indices, executor))


def test_payload_excludes_model_caches(data):
    model = fit_quickly(data.isel(time=slice(100)), "mlp")
    payload = SerializedPayload.from_object(model)
    assert b"torch" not in payload.pickled
    assert_same(payload.content.predict(data), model.predict(data))


def test_samples_are_counted_once_after_worker_failure(client, linear, data, tmp_path):
    """The worker exits on reading a middle step, after it has scored earlier ones."""
    from fieldcast.evaluation.options import ScoreOptions
    from fieldcast.model_selection.scoring import drop_empty_steps, score_new_data

    path, marker, client_pid = tmp_path / "data.npy", tmp_path / "died", os.getpid()
    record = drop_empty_steps(linear.schema.to_record(fc.read(data)), None)
    np.save(path, record.read(record.time_indices))

    def read(rows):
        if os.getpid() != client_pid and 360 in rows and not marker.exists():
            marker.touch()
            os._exit(1)
        return np.load(path)[rows]

    with connect_cluster(client) as executor:
        actual = score_new_data(linear, replace(record, values=LazyArray(read)), ScoreOptions(), executor=executor)
    expected = score_new_data(linear, record, ScoreOptions())
    assert marker.exists()
    assert_same(actual.by_lead, expected.by_lead)
    assert_same(actual.losses, expected.losses)
    client.wait_for_workers(2)


@pytest.mark.parametrize("listening", [False, True])
def test_unresponsive_scheduler_raises_cluster_error(linear, data, listening, monkeypatch):
    monkeypatch.setattr(clusters, "RESPONSE_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ClusterError, match=f"No Dask scheduler answered at {address}"):
            fc.evaluate(linear, data, scheduler=address)


def test_scheduler_without_workers_raises_cluster_error(linear, data, monkeypatch):
    monkeypatch.setattr(clusters, "RESPONSE_TIMEOUT_SECONDS", 0.5)
    with LocalCluster(n_workers=0, **CLUSTER_OPTIONS) as empty, pytest.raises(ClusterError, match=r"^The .* no worker"):
        fc.backtest(linear, data, scheduler=empty.scheduler_address)


@pytest.mark.parametrize("scheduler", ["", "threads", 8786])
def test_invalid_scheduler_address_is_rejected(linear, data, scheduler):
    with pytest.raises(OptionError, match="neither an address"):
        fc.evaluate(linear, data, scheduler=scheduler)
