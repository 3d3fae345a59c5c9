"""Host resources: the process's memory limit, releasing memory, and limiting BLAS threads."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from threadpoolctl import ThreadpoolController

_CGROUP_MEMBERSHIP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILENAMES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller name, which is empty in cgroup v2 and "memory" in cgroup v1."""


def get_host_memory_limit() -> int:
    """Return the memory limit in bytes: the machine's total, or a lower cgroup limit of a container or batch job."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _iter_limit_files():
        with suppress(OSError, ValueError):  # the cgroup is hidden from the container, or its limit is "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _iter_limit_files() -> Iterator[Path]:
    """Yield the memory limit files of this process's cgroup and its ancestors.

    A container sets its limit on the root cgroup, and Slurm on an intermediate one.
    """
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if _CGROUP_MEMBERSHIP_FILE.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in _LIMIT_FILENAMES:
            group = Path(name.lstrip("/"))
            yield from (
                _CGROUP_ROOT / controller / ancestor / _LIMIT_FILENAMES[controller]
                for ancestor in (group, *group.parents)
            )


def release_memory() -> None:
    """Return freed memory to the operating system. glibc otherwise retains it in per-thread arenas."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _get_blas_controller() -> ThreadpoolController:
    import numpy  # noqa: F401 (the controller finds only the libraries that are loaded)

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the block.

    Non-neural stages run many small products and solves, which gain nothing from threads. Idle BLAS threads also spin,
    which takes cores from the network that runs next, or stalls on a busy machine.
    """
    with _get_blas_controller().limit(limits=1):
        yield
