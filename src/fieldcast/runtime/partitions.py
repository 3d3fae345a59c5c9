"""Mapping a function over partitions of a record's time steps, locally or on the workers of an executor.

A cluster gets four partitions per worker, or more if one would exceed 2^25 values. Workers read lazily opened data from
its path, and receive other data with their partition. A worker first compares one step with the client's copy, because
a Zarr store that it lacks would read as entirely missing.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from math import ceil, prod
from threading import Lock
from typing import Any

import numpy as np

from fieldcast.core.context import Executor, Payload
from fieldcast.core.errors import ClusterError, FileError, OptionError, summarize_exception
from fieldcast.core.record import Record
from fieldcast.runtime.memory import limit_blas_threads

type RequiredSteps = Callable[[np.ndarray], np.ndarray]
"""Maps time indices to a mask of the record's steps that processing them may read."""

_PARTITIONS_PER_WORKER = 4
"""Several partitions per worker limit the cost of a slow or failed worker."""

_MAX_PARTITION_VALUES = 2**25
"""The maximum number of values in the steps that one partition spans."""

_WORKER_LOCK = Lock()
"""Serializes a worker's threads, which share the model's caches and Dask's configuration."""


def map_steps[T](
    function: Callable[[Record, np.ndarray], T],
    record: Record,
    time_indices: np.ndarray | list[np.ndarray],
    executor: Executor | None,
    required_steps: RequiredSteps | None = None,
) -> Iterator[T]:
    """Yield `function(record, partition)` for consecutive partitions of `time_indices`, in order.

    A list specifies the partitions. An array is split among the workers of `executor`, and is a single partition if
    that is None.

    Workers read lazily opened data directly. For in-memory data, each receives the steps that `required_steps` selects.
    Without `required_steps`, the function is assumed to be a simple pass that is faster than the data transfer, and
    in-memory data is processed locally.
    """
    local_partitions = time_indices if isinstance(time_indices, list) else [time_indices]
    source = _serialize_lazy_record(record, executor) if executor and len(time_indices) else None
    if executor is None or not len(time_indices) or not (source or required_steps):
        yield from (function(record, indices) for indices in local_partitions)
        return
    if not isinstance(time_indices, list):
        time_indices = _split_time_indices(record, time_indices, len(executor.list_workers()))
    if source is None:
        assert required_steps is not None
        source = _serialize_payload(_WorkerRecord.from_metadata(record), executor)
        partitions = (_Partition.with_values(indices, record, required_steps) for indices in time_indices)
    else:
        partitions = (_Partition(indices) for indices in time_indices)
    logged_messages: set[str] = set()
    for result, messages in executor.map(_run_partition, (_serialize_payload(function, executor), source), partitions):
        for message in messages:
            if message not in logged_messages:
                logged_messages.add(message)
                logging.getLogger("fieldcast").warning("%s", message)
        yield result


def _split_time_indices(record: Record, time_indices: np.ndarray, worker_count: int) -> list[np.ndarray]:
    value_count = np.count_nonzero(
        (record.time_indices >= time_indices[0]) & (record.time_indices <= time_indices[-1])
    ) * prod(record.frame_shape)
    return np.array_split(
        time_indices,
        min(len(time_indices), max(_PARTITIONS_PER_WORKER * worker_count, ceil(value_count / _MAX_PARTITION_VALUES))),
    )


@dataclass
class _WorkerRecord:
    """A record sent to workers, with one step as read by the client, for verifying their access to the data."""

    record: Record
    sample: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def from_metadata(cls, record: Record) -> "_WorkerRecord":
        """Wrap `record` without its values, which are sent with each partition."""
        return cls(replace(record, values=np.empty((0, *record.frame_shape), record.dtype)))

    def get_verified_record(self) -> Record:
        """Return the record, after checking once that this worker reads the same values as the client.

        A Zarr store that is missing on a worker raises no error: it reads as all NaN.
        """
        if self.sample is not None:
            time_index, expected = self.sample
            try:
                magnitude = np.nanmax(np.abs(expected), initial=0)
                is_equal = np.allclose(
                    self.record.read(time_index), expected, rtol=0, atol=1e-4 * magnitude, equal_nan=True
                )
                problem = "" if is_equal else "it reads different values"
            except FileError as error:
                problem = summarize_exception(error)
            if problem:
                raise ClusterError(
                    f"A worker cannot read the data as this machine does ({problem}).\n"
                    "Make the files available to every worker at the same path, or in Python pass "
                    "`fc.read(data).load()`."
                )
            self.sample = None
        return self.record


@dataclass(frozen=True)
class _Partition:
    """The time indices of one task, optionally with the data that it requires."""

    time_indices: np.ndarray
    data: tuple[np.ndarray, np.ndarray] | None = None  # time indices and values; None if workers read them

    @classmethod
    def with_values(cls, time_indices: np.ndarray, record: Record, required_steps: RequiredSteps) -> "_Partition":
        required_indices = record.time_indices[required_steps(time_indices)]
        return cls(time_indices, (required_indices, record.read(required_indices)))


def _serialize_lazy_record(record: Record, executor: Executor) -> Payload | None:
    """Serialize a lazy `record`. Return None if that fails or takes more than one byte per value."""
    max_bytes = len(record.time_indices) * prod(record.frame_shape)
    try:
        executor.serialize(record, max_bytes)
    except Exception:  # the record holds its values, or an unpicklable object such as an open file
        return None
    for time_index in record.time_indices[[-1, len(record.time_indices) // 2, 0], None]:
        if not np.isnan(values := record.read(time_index)).all():
            break
    return executor.serialize(_WorkerRecord(record, (time_index, values)))


def _serialize_payload(content: object, executor: Executor) -> Payload:
    """Serialize `content` for the workers. Raise `OptionError` if it cannot be pickled."""
    try:
        return executor.serialize(content)
    except Exception as error:  # pickling a custom model can raise any exception
        raise OptionError(
            f"The model cannot be sent to a cluster: {summarize_exception(error)}.\n"
            "Make the custom network or regressor picklable, or remove `scheduler`."
        ) from error


def _run_partition(function: Payload, source: Payload, partition: _Partition) -> tuple[Any, list[str]]:
    """Run `function` on `partition` in a worker, and return its result and warning messages.

    Reads use Dask's synchronous scheduler: new cluster tasks could deadlock if all worker threads wait here.
    """
    import dask

    with _WORKER_LOCK, dask.config.set(scheduler=dask.get), limit_blas_threads(), _capture_warnings() as log_records:
        record = source.content.get_verified_record()
        if partition.data is not None:
            record = replace(record, time_indices=partition.data[0], values=partition.data[1])
        return function.content(record, partition.time_indices), [log_record.getMessage() for log_record in log_records]


@contextmanager
def _capture_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collect fieldcast's warnings for the client, since the user does not see worker logs."""
    logger, handler = logging.getLogger("fieldcast"), BufferingHandler(2**31)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
