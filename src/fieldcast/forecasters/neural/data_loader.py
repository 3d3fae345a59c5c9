"""Loading of training and validation windows: shuffling, prefetching and caching on the device."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial
from itertools import count, islice, starmap
from math import prod
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from fieldcast.core import limits
from fieldcast.core.record import LazyArray, Record
from fieldcast.core.sampling import SampleLimit, sample_stratified
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.neural.devices import move_to_device
from fieldcast.forecasters.neural.network_wrapper import NetworkWrapper
from fieldcast.nn.network import Batch

Example = tuple[Batch, Tensor]
type EpochLoader = Callable[[int], Record]
"""Returns new clips for each epoch, in the original units."""

EpochKey = tuple[int, ...]
"""The seed and the epoch, which determine all randomness in loading a window."""

_PREFETCH_VALUES = 2**24
_MAX_PREFETCH_BATCHES = 8

_ACTIVE_CACHE_FRACTION = 0.7
"""Fraction of the cache for active blocks. The rest holds finished blocks until they are evicted."""

_DEVICE_CACHE_FRACTION = 0.3
"""Fraction of the memory that is free before training. The rest is for activations."""

_VALIDATION_CACHE_BYTES, _MIN_VALIDATION_WINDOWS = 2**28, 16
"""An out-of-core record is validated on as many windows as fit in this cache, so each is encoded once."""


@dataclass(frozen=True, eq=False)
class BlockShuffleSampler:
    """Shuffles an out-of-core record: blocks of consecutive windows become active one by one, in random order.

    A block's windows are scattered over the time in which `active_block_count` more blocks become active. That many
    blocks are mixed at any moment and stay in the record's cache, so an epoch reads each block once.
    """

    blocks: np.ndarray  # the zero-based block index of each training origin
    active_block_count: int

    @classmethod
    def from_record(
        cls, record: Record, origins: np.ndarray, history: int, horizon: int, seasonal_lag_count: int = 0
    ) -> "BlockShuffleSampler | None":
        """Return a sampler for `origins`, or None if the cache holds all blocks.

        A block consists of complete storage chunks and is longer than a window, since adjacent steps are read with it.
        """
        chunks = np.unique(record.get_chunk_indices(origins), return_inverse=True)[1]
        median_chunk_steps = np.median(np.unique(record.get_chunk_indices(record.time_indices), return_counts=True)[1])
        chunks_per_block = int(np.ceil(1.5 * (history + horizon) / median_chunk_steps))
        steps = (chunks_per_block * median_chunk_steps + 2 * (history + horizon)) * (1 + seasonal_lag_count)
        active_block_count = max(
            2, int(_ACTIVE_CACHE_FRACTION * limits.BUFFER_VALUES / (steps * prod(record.frame_shape)))
        )
        blocks = chunks // chunks_per_block
        return cls(blocks, active_block_count) if blocks[-1] >= active_block_count else None

    def sample_order(self, rng: np.random.Generator) -> np.ndarray:
        """Return a random permutation of the indices of the training origins."""
        entry_order = rng.permutation(self.blocks[-1] + 1)[self.blocks]
        return np.argsort(entry_order + self.active_block_count * rng.random(len(entry_order)))


@dataclass(frozen=True)
class WindowDataset:
    """The training and validation windows of a network, and the functions that load them."""

    training_origins: np.ndarray
    validation_origins: np.ndarray
    batch_size: int
    load: Callable[[np.ndarray], Example]
    load_training: Callable[[np.ndarray, EpochKey], Example] | None = None  # if set, `load` is used for validation only
    sampler: BlockShuffleSampler | None = None
    prefetch_count: int = 0  # batches that a background thread loads in advance

    def iter_shuffled(
        self, seed: int, start: int = 0, shard: tuple[int, int] = (0, 1)
    ) -> Generator[Example, None, None]:
        """Yield batches indefinitely from step `start`. Each depends only on `seed` and its step.

        `shard` is (rank, process count), and selects this process's part of every batch.
        """
        shards = ((origins[shard[0] :: shard[1]], key) for origins, key in self._iter_origin_batches(seed, start))
        load_training = self.load_training or (lambda origins, _: self.load(origins))
        yield from (
            _prefetch_batches(load_training, shards, self.prefetch_count)
            if self.prefetch_count
            else starmap(load_training, shards)
        )

    def _iter_origin_batches(self, seed: int, start: int) -> Iterator[tuple[np.ndarray, EpochKey]]:
        first_epoch, skipped = divmod(start, self.steps_per_epoch)
        for epoch in count(first_epoch):
            rng = np.random.default_rng([seed, epoch])
            order = (
                self.training_origins[self.sampler.sample_order(rng)]
                if self.sampler
                else rng.permutation(self.training_origins)
            )
            batches = order[: self.steps_per_epoch * self.batch_size].reshape(self.steps_per_epoch, -1)
            first_batch = skipped if epoch == first_epoch else 0
            yield from ((origins, (seed, epoch)) for origins in batches[first_batch:])

    @property
    def steps_per_epoch(self) -> int:
        return len(self.training_origins) // self.batch_size


def compute_prefetch_count(batch_values: int) -> int:
    """Return how many batches of `batch_values` values to prefetch to hide a block read, in bounded memory."""
    return SampleLimit(_PREFETCH_VALUES, max_count=_MAX_PREFETCH_BATCHES).compute_count(batch_values)


def _prefetch_batches(
    load_training: Callable[[np.ndarray, EpochKey], Example],
    shards: Iterator[tuple[np.ndarray, EpochKey]],
    prefetch_count: int,
) -> Iterator[Example]:
    """Load batches on a thread that ends with the iterator. An error is raised when its batch is requested."""
    pool = ThreadPoolExecutor(1, "fieldcast-prefetch")
    try:
        pending = deque(pool.submit(load_training, *shard) for shard in islice(shards, prefetch_count))
        for shard in shards:
            pending.append(pool.submit(load_training, *shard))
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def get_device_cache_capacity(device: torch.device) -> int:
    """Return the bytes available for caching windows: 0 except on CUDA, since other devices share host memory."""
    return int(_DEVICE_CACHE_FRACTION * torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else 0


class DeviceBatchCache:
    """Caches the results of a deterministic `load` on their device, if all windows fit in `capacity` bytes.

    A window is cached when first loaded, so a run that stops early loads no unused windows.
    """

    def __init__(self, load: Callable[[np.ndarray], Example], origins: np.ndarray, capacity: int) -> None:
        self._load, self._origins, self._capacity = load, np.unique(origins), capacity
        self._is_cached = np.zeros(len(self._origins), bool)
        self._store: dict[str, Tensor] = {}
        self._lock = Lock()  # batches may be loaded ahead, on other threads

    def __call__(self, origins: np.ndarray) -> Example:
        rows = np.searchsorted(self._origins, origins)
        if self._is_cached[rows].all():
            index = move_to_device(torch.from_numpy(rows), self._store["target"].device)
            parts = {name: store.index_select(0, index) for name, store in self._store.items()}
            target = parts.pop("target")
            return replace(Batch(**parts), origins=origins), target  # type: ignore[arg-type]
        batch, target = self._load(origins)
        with self._lock:
            self._insert_batch(rows, batch, target)
        return batch, target

    def _insert_batch(self, rows: np.ndarray, batch: Batch, target: Tensor) -> None:
        parts = {"target": target} | {
            batch_field.name: part
            for batch_field in fields(batch)
            if isinstance(part := getattr(batch, batch_field.name), Tensor)
        }
        if sum(part[0].nbytes for part in parts.values()) * len(self._origins) > self._capacity:
            return
        if not self._store:
            self._store = {name: part.new_empty(len(self._origins), *part.shape[1:]) for name, part in parts.items()}
        index = move_to_device(torch.from_numpy(rows), target.device)
        for name, part in parts.items():
            self._store[name].index_copy_(0, index, part)
        self._is_cached[rows] = True


def _transform_like(record: Record, epoch_record: Record) -> Record:
    """Return the steps of `record` with the values of `epoch_record`, which is in the original units."""

    def read_rows(rows: np.ndarray) -> np.ndarray:
        time_indices = record.time_indices[rows]
        return record.transforms.apply(time_indices, epoch_record.read(time_indices))

    return replace(record, values=LazyArray(read_rows))


def build_dataset(
    record: Record,
    task: ForecastTask,
    module: NetworkWrapper,
    load_example: Callable[[Record, np.ndarray], Example],
    batch_size: int,
    is_deterministic: bool,
    epoch_loader: EpochLoader | None,
) -> WindowDataset:
    """Build the dataset: cached on the device, prefetched from disk, or regenerated at each epoch.

    `is_deterministic` means that `load_example` uses none of torch's random numbers, which permits caching and
    prefetching.
    """
    origins, validation = task.find_training_origins(record), task.sample_validation_origins(record)
    load: Callable[[np.ndarray], Example] = partial(load_example, record)
    if (
        is_deterministic
        and not epoch_loader
        and (capacity := get_device_cache_capacity(next(module.parameters()).device))
    ):
        load = DeviceBatchCache(load, np.concatenate([origins, validation]), capacity)
    observed = np.flatnonzero(record.geometry.mask)

    @lru_cache(1)
    def load_epoch_record(epoch: int) -> Record:
        assert epoch_loader is not None
        return _transform_like(record, epoch_loader(epoch)).with_cache(task.history + task.horizon)

    def load_window(origins: np.ndarray, key: EpochKey = ()) -> Example:
        loaded = load_example(load_epoch_record(key[1]), origins) if key and epoch_loader else load(origins)
        return module.tiling.sample_tiles(*loaded, observed, key) if module.tiling else loaded

    if not record.is_out_of_core:
        return WindowDataset(origins, validation, batch_size, load_window, load_window)
    shapes = module.shapes
    channel_count = shapes.history * shapes.inputs + shapes.horizon * (shapes.known + shapes.targets) + shapes.static
    cached_count = _VALIDATION_CACHE_BYTES // (4 * (channel_count + shapes.history) * prod(module.grid))
    validation = sample_stratified(validation, max(cached_count, _MIN_VALIDATION_WINDOWS))
    sampler = BlockShuffleSampler.from_record(record, origins, shapes.history, shapes.horizon, shapes.echoes)
    prefetch_count = compute_prefetch_count(batch_size * channel_count * prod(module.grid)) if is_deterministic else 0
    return WindowDataset(
        origins,
        validation,
        batch_size,
        DeviceBatchCache(load_window, validation, _VALIDATION_CACHE_BYTES),
        load_window,
        sampler,
        prefetch_count,
    )
