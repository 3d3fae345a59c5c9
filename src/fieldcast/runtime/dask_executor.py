"""An ordered map over a Dask cluster that yields each result exactly once, even if workers die."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from math import inf
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from fieldcast.core.context import Payload
from fieldcast.core.errors import ClusterError, summarize_exception
from fieldcast.core.version import __version__

if TYPE_CHECKING:
    from distributed import Client, Future

RESPONSE_TIMEOUT_SECONDS = 5.0
"""The timeout for the scheduler to respond, and then for its first worker to join."""

_RESTART_TIMEOUT_SECONDS = 60.0
"""The timeout for a worker to join after all workers are lost during a computation."""

_MAX_PENDING_PER_WORKER = 3
"""More pending tasks would only use more memory for their inputs and results."""


@dataclass
class DaskExecutor:
    """The `Executor` of a connected Dask client."""

    client: "Client"
    address: str  # of the scheduler
    serializer: Callable[[object, float], Payload]
    submitted_task_count: int = 0

    def list_workers(self, timeout: float = _RESTART_TIMEOUT_SECONDS) -> list[str]:
        """Return the sorted worker addresses. If there is none, wait up to `timeout` seconds for one to join."""
        with self._translate_connection_errors():
            while not (addresses := self.client.nthreads()):
                try:
                    self.client.wait_for_workers(1, timeout)
                except TimeoutError as error:
                    raise ClusterError(
                        f"The Dask scheduler at {self.address} has had no worker for {timeout:g} s.\n"
                        f"Start some with `dask worker {self.address}`, and wait until they have joined."
                    ) from error
        return sorted(addresses)

    def serialize(self, content: object, max_bytes: float = inf) -> Payload:
        return self.serializer(content, max_bytes)

    def map(
        self, function: Callable[..., Any], shared_arguments: Iterable[object], items: Iterable[object]
    ) -> Iterator[Any]:
        """Yield `function(*shared_arguments, item)` for each item, in order.

        Dask reruns a task if its worker dies, so tasks must have no side effects, and each result is fetched once.
        Shared arguments are submitted as tasks too, because scattered data is lost with the workers that hold it.
        """
        shared_futures = [self._submit_task(copy, argument) for argument in shared_arguments]
        pending: deque[Future] = deque()
        try:
            for item in items:
                workers = self.list_workers()
                # Assign round-robin: Dask would run all short tasks on the worker that has the shared data.
                placement = {
                    "workers": [workers[self.submitted_task_count % len(workers)]],
                    "allow_other_workers": True,
                }
                pending.append(self._submit_task(function, *shared_futures, item, **placement))
                self.submitted_task_count += 1
                if len(pending) >= _MAX_PENDING_PER_WORKER * len(workers):
                    yield self._fetch_result(pending.popleft())
            while pending:
                yield self._fetch_result(pending.popleft())
        finally:
            for future in (*pending, *shared_futures):
                future.release()

    def check_worker_versions(self) -> None:
        """Raise `ClusterError` unless there are workers and all run this version of fieldcast."""
        self.list_workers(RESPONSE_TIMEOUT_SECONDS)
        with self._translate_connection_errors():
            versions = self.client.run(resolve_name, "fieldcast.core.version:__version__", on_error="return")
        for worker, version in versions.items():
            if version != __version__:
                problem = f"has fieldcast {version}" if isinstance(version, str) else "cannot import fieldcast"
                raise ClusterError(
                    f"The worker {worker} {problem}, and this is fieldcast {__version__}.\n"
                    "Install the same version for the scheduler and every worker."
                )

    def _submit_task(self, function: Callable[..., Any], *arguments: object, **placement: Any) -> "Future":
        with self._translate_connection_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(function, *arguments, pure=False, **placement)

    def _fetch_result(self, future: "Future") -> Any:
        """Wait for `future` and return its result. Raise `ClusterError` if workers or the connection are lost."""
        from distributed import KilledWorker

        try:
            while not future.done():
                try:
                    future.exception(RESPONSE_TIMEOUT_SECONDS)
                except TimeoutError:
                    self.list_workers()
            return future.result()
        except KilledWorker as error:
            raise ClusterError(
                "One task killed several workers in succession, probably by running out of memory.\n"
                "Increase their --memory-limit, or check their logs."
            ) from error
        except CancelledError as error:
            raise self._make_connection_error(error) from error
        finally:
            future.release()

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        """Convert connection failures in the block to `ClusterError`."""
        if self.client.status != "running":
            raise self._make_connection_error(ConnectionError(f"its client is {self.client.status}"))
        try:
            yield
        except (OSError, CancelledError) as error:
            raise self._make_connection_error(error) from error

    def _make_connection_error(self, error: BaseException) -> ClusterError:
        return ClusterError(
            f"There is no connection to the Dask scheduler at {self.address}: {summarize_exception(error)}.\n"
            "Check that the scheduler is running, and retry."
        )
