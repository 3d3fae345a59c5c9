"""Connection to the Dask cluster that the `scheduler` option names."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from fieldcast.core.context import Executor
from fieldcast.core.errors import ClusterError, OptionError, summarize_exception
from fieldcast.core.optional import import_optional
from fieldcast.runtime import dask_executor

if TYPE_CHECKING:
    from distributed import Client

type Scheduler = str | Client | None


@contextmanager
def connect_cluster(scheduler: Scheduler) -> Iterator[Executor | None]:
    """Yield the executor of `scheduler`, or None if that is None. Dask's default client is ignored.

    A client that is passed in stays open after the block.
    """
    if scheduler is None:
        yield None
        return
    distributed = import_optional("distributed", "cluster", "A Dask cluster")
    from fieldcast.serialization.pickling import SerializedPayload  # imports cloudpickle, which Dask installs

    with ExitStack() as stack:
        if isinstance(scheduler, distributed.Client):
            client = scheduler
            address = "this client's address" if client.scheduler is None else client.scheduler.address
        else:
            client, address = _create_client(scheduler), str(scheduler)
            stack.callback(client.close)
        executor = dask_executor.DaskExecutor(client, address, SerializedPayload.from_object)
        executor.check_worker_versions()
        yield executor
    if not executor.submitted_task_count:
        logging.getLogger("fieldcast").warning("The data fits in memory, so no tasks were sent to the cluster.")


def _create_client(address: object) -> "Client":
    import asyncio

    from distributed import Client

    if not (isinstance(address, str) and address.rpartition(":")[2].isdigit()):
        raise OptionError(
            f"scheduler={address!r} is neither an address with a port nor a Dask Client.\n"
            "Specify an address such as tcp://127.0.0.1:8786."
        )
    try:
        with ThreadPoolExecutor(1) as executor:  # in a notebook, the current thread already runs an event loop
            executor.submit(asyncio.run, _verify_scheduler(address)).result()
        return Client(address, timeout=dask_executor.RESPONSE_TIMEOUT_SECONDS, set_as_default=False)
    except Exception as error:  # another service on that port can cause any exception
        raise ClusterError(
            f"No Dask scheduler answered at {address}: {summarize_exception(error)}.\n"
            "Check the address, start one with `dask scheduler`, or remove `scheduler`."
        ) from error


async def _verify_scheduler(address: str) -> None:
    """Raise `ConnectionError` unless a Dask scheduler responds at `address`.

    `Client` hangs on a port that accepts the connection but never responds, such as the dashboard's.
    """
    import asyncio

    from distributed import Security, rpc

    timeout = dask_executor.RESPONSE_TIMEOUT_SECONDS
    logger = logging.getLogger("distributed.comm.tcp")
    was_disabled, logger.disabled = logger.disabled, True  # suppress the log message about the abandoned connection
    try:
        async with rpc(address, connection_args=Security().get_connection_args("client")) as peer:
            peer_type = (await asyncio.wait_for(peer.identity(), timeout))["type"]
    except TimeoutError:
        peer_type = None
    finally:
        logger.disabled = was_disabled
    if peer_type != "Scheduler":
        raise ConnectionError(f"the peer is a {peer_type}" if peer_type else f"no response within {timeout:g} s")
