"""Out-of-core records. The memory limits are lowered, so that a few megabytes exceed them."""

import gc
import threading
from itertools import islice

import numpy as np
import pytest
import xarray as xr
from support.fields import compute_rmse, generate_red_noise, make_grid, make_record, make_temperature

import fieldcast as fc
from fieldcast.core.cache import BlockReader, LRUCache
from fieldcast.core.context import FitContext
from fieldcast.core.task import ForecastTask
from fieldcast.data import schema
from fieldcast.data.harmonics import fit_harmonics, predict_climatology
from fieldcast.data.statistics import Statistics
from fieldcast.forecasters.naive import Persistence
from fieldcast.forecasters.neural.data_loader import BlockShuffleSampler, WindowDataset
from fieldcast.forecasters.transforms import StandardScaler
from fieldcast.serialization.pickling import SerializedPayload

CELLS = 20


@pytest.fixture
def read_sizes(monkeypatch):
    """Lower the memory limits, and return a list that records the number of steps in each read."""
    monkeypatch.setattr("fieldcast.core.limits.MEMORY_VALUES", 1000 * CELLS)
    monkeypatch.setattr("fieldcast.core.limits.BUFFER_VALUES", 2000 * CELLS)
    monkeypatch.setattr("fieldcast.core.limits.BLOCK_VALUES", 48 * CELLS)
    counts, load = [], schema._load_rows
    monkeypatch.setattr(schema, "_load_rows", lambda *args: counts.append(len(args[-1])) or load(*args))
    return counts


@pytest.mark.parametrize("name", ["store.zarr", "file.nc"])
def test_reads_align_with_chunks_of_sliced_store(read_sizes, tmp_path, monkeypatch, name):
    data = make_temperature(3000)
    data.chunk(time=100).to_zarr(tmp_path / "store.zarr", consolidated=False)
    data.to_netcdf(tmp_path / "file.nc", encoding={"t2m": {"chunksizes": (100, 2, 5)}})
    monkeypatch.setattr("fieldcast.io.grids.cf._MIN_CHUNK_BYTES", 4 * 150 * CELLS)
    record = make_record(fc.read(tmp_path / name).isel(time=slice(130, None)))
    np.testing.assert_array_equal(record.chunk_starts - record.time_indices[0], [0, *range(70, 2870, 100)])
    np.testing.assert_array_equal(
        record.read(record.time_indices[165:175])[:, 0].ravel(), data["t2m"][295:305].values.ravel()
    )
    assert read_sizes == [100, 100]


def test_statistics_of_selection_are_exact_after_one_pass(read_sizes):
    values = 1000 + generate_red_noise(6400) + np.linspace(0, 9, 6400)[:, None, None]
    values[::50] = values[:5000, 0, 0] = np.nan
    values[77, 1, 1] = 0
    data = make_grid(values)
    record, values = make_record(data), data["t2m"].values.reshape(-1, CELLS).astype(float)
    Statistics.from_record(record)
    mask = (np.arange(6400) % 50 > 0) & (np.arange(6400) < 4321)
    actual, part = Statistics.from_record(record.select_steps(mask)), values[mask]
    assert sum(read_sizes) < 6400 + 200
    np.testing.assert_array_equal(actual.counts[0], np.isfinite(part).sum(axis=0))
    np.testing.assert_array_equal(actual.highs[0], np.fmax.reduce(part))
    np.testing.assert_allclose(actual.sums[0], np.nansum(part, axis=0), rtol=1e-6)
    np.testing.assert_allclose([actual.mean[0], actual.std[0]], [np.nanmean(part), np.nanstd(part)], rtol=1e-5)
    assert (actual.zero_counts[0], actual.low[0], actual.is_observed.shape) == (1, 0, (mask.sum(), 1))


class InProcessExecutor:
    """Runs each task in this process, and counts them."""

    task_count = 0
    serialize = staticmethod(SerializedPayload.from_object)

    def list_workers(self):
        return ["worker"]

    def map(self, function, shared_arguments, items):
        for item in items:
            self.task_count += 1
            yield function(*shared_arguments, item)


@pytest.mark.parametrize("stage_class", [Persistence, StandardScaler])
def test_fit_reads_uncached_statistics_on_executor(monkeypatch, tmp_path, stage_class):
    monkeypatch.setattr("fieldcast.core.limits.MEMORY_VALUES", 100 * CELLS)
    data = make_grid(generate_red_noise(400, (40, 50)))
    data.chunk(time=100).to_zarr(tmp_path / "store.zarr", consolidated=False)
    record, executor = make_record(fc.read(tmp_path / "store.zarr")), InProcessExecutor()
    stage = stage_class()
    stage.fit(record, ForecastTask(2, 1, validation_start=303), FitContext(executor=executor))
    assert executor.task_count > 0
    mean = stage.means.mean() if stage_class is Persistence else stage.mean.item()
    assert mean == pytest.approx(data["t2m"][:303].mean().item(), abs=1e-5)


def test_sampled_climatology_is_accurate_at_sparse_locations(read_sizes):
    hours = np.arange(60_000)[:, None, None]
    truth = 4 * np.sin(2 * np.pi * hours / 24) + 9 * np.cos(2 * np.pi * hours / 8766) + np.arange(CELLS).reshape(4, 5)
    values = truth + generate_red_noise(60_000, autocorrelation=0.5)
    rare = np.arange(60_000) % 499 > 0
    values[rare, 3, 4] = np.nan
    record = make_record(make_grid(values))
    fitted = predict_climatology(fit_harmonics(record, 1), record.time_axis, record.time_indices)
    errors = np.sqrt(np.square(fitted[:, 0] - truth.reshape(-1, CELLS)).mean(axis=0))
    assert errors[:-1].max() < 0.2
    assert errors[-1] < 0.8


def test_out_of_core_fit_is_accurate_and_reads_additional_steps_once(read_sizes, monkeypatch):
    monkeypatch.setattr("fieldcast.core.limits.SAMPLE_VALUES", 3000)
    monkeypatch.setattr("fieldcast.core.limits.LARGE_RECORD_VALUES", 3000)
    monkeypatch.setattr("fieldcast.data.harmonics._MIN_SAMPLE_SIZE", (32, 0))
    data, totals = make_temperature(40_500), []
    for steps in (20_000, 40_000):
        read_sizes.clear()
        model = fc.fit(data.isel(time=slice(steps)), "mlp", history=4, horizon=1, max_steps=10, batch_size=8)
        totals.append(sum(read_sizes))
    assert totals[1] - totals[0] < 1.5 * 20_000
    assert compute_rmse(model, data) == pytest.approx(1, abs=0.04)
    assert model.predict(data, quantiles=[0.1, 0.9])["t2m_quantile"].diff("quantile").mean() == pytest.approx(
        2.56, 0.15
    )


def test_out_of_core_fit_is_independent_of_cache_size(read_sizes, monkeypatch):
    data, options = (
        make_temperature(5000),
        {"history": 4, "horizon": 2, "max_steps": 30, "batch_size": 8, "validation": 0},
    )
    first = fc.fit(data, "mlp", calibration=False, **options).predict(data)
    monkeypatch.setattr("fieldcast.forecasters.neural.data_loader.compute_prefetch_count", lambda values: 0)
    monkeypatch.setattr(schema, "BlockReader", lambda load, edges, _: BlockReader(load, edges, capacity=0))
    xr.testing.assert_identical(fc.fit(data, "mlp", calibration=False, **options).predict(data), first)


@pytest.mark.parametrize("clips", [False, True])
def test_out_of_core_fit_matches_in_memory_with_gaps_inputs_and_clips(read_sizes, monkeypatch, clips):
    data = make_temperature(4000)
    data["wind"] = data["t2m"].copy(data=generate_red_noise(4000, seed=1))
    data["t2m"][7::100] = data["t2m"][:, 0, 0] = data["wind"][::5, 1] = np.nan
    if clips:
        fields = {
            name: (("sample", *variable.dims), variable.values.reshape(200, 20, 4, 5))
            for name, variable in data.items()
        }
        data = xr.Dataset(fields, data.isel(time=slice(20)).coords)
    options = {"target": "t2m", "covariates": "wind", "history": 4, "horizon": 2, "max_steps": 3, "batch_size": 4}
    options |= {"calibration": False}
    actual = fc.fit(data, "mlp", **options).predict(data)
    monkeypatch.setattr("fieldcast.core.limits.MEMORY_VALUES", 2**27)
    xr.testing.assert_allclose(actual, fc.fit(data, "mlp", **options).predict(data), atol=0.05, rtol=0)


@pytest.fixture
def window_dataset(read_sizes):
    record = make_record(make_temperature(20_000)).with_cache(12)
    origins = record.find_origins(8, 4)

    def load(batch_origins):
        return batch_origins, record.read_history(batch_origins, 8)

    return WindowDataset(
        origins, origins[:0], 4, load, sampler=BlockShuffleSampler.from_record(record, origins, 8, 4), prefetch_count=3
    )


def take_origins(batches, count):
    return np.array([origins for origins, _ in islice(batches, count)])


def test_epoch_shuffles_windows_without_repeats_and_limits_rereads(window_dataset, read_sizes):
    order = take_origins(window_dataset.iter_shuffled(0), window_dataset.steps_per_epoch).ravel()
    assert len(np.unique(order)) == 4 * window_dataset.steps_per_epoch
    assert np.mean(np.abs(np.diff(order)) > 200) > 0.85
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.15
    # A block is read with its neighbors. A full shuffle would read 50 times as much.
    assert sum(read_sizes) < 4 * 20_000


def test_batch_depends_only_on_seed_and_step(window_dataset):
    start = window_dataset.steps_per_epoch - 5
    expected_origins = take_origins(window_dataset.iter_shuffled(1, start), 10)
    np.testing.assert_array_equal(take_origins(window_dataset.iter_shuffled(1, start + 7), 3), expected_origins[7:])
    np.testing.assert_array_equal(
        take_origins(window_dataset.iter_shuffled(1, start, (1, 2)), 10), expected_origins[:, 1::2]
    )
    assert not np.array_equal(take_origins(window_dataset.iter_shuffled(2, start), 10), expected_origins)


def list_prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("fieldcast-prefetch")]


def test_prefetch_thread_stops_with_iterator_and_propagates_errors():
    loaded = []

    def load(origins):
        loaded.append(threading.current_thread())
        if len(loaded) == 6:
            raise fc.FieldcastError("damaged")
        return origins, None

    dataset = WindowDataset(np.arange(100), np.arange(0), 2, load, prefetch_count=2)
    batches = dataset.iter_shuffled(0)
    assert len(take_origins(batches, 5)) == 5
    assert list_prefetch_threads() == loaded[:1]
    with pytest.raises(fc.FieldcastError, match="damaged"):
        next(batches)
    batches = dataset.iter_shuffled(0)
    next(batches)
    del batches
    assert not list_prefetch_threads()


def test_fitted_model_retains_no_block_cache(read_sizes):
    model = fc.fit(make_temperature(3000), "mlp", history=4, horizon=2, max_steps=2, calibration=False)
    gc.collect()
    assert model.plan["max_steps"] == 2
    assert not [instance for instance in gc.get_objects() if type(instance) is LRUCache and len(instance)]
