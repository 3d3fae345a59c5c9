"""Avoidance of page faults, which can take a third of a CPU training step.

Torch does not cache CPU memory, and the C library returns large blocks to the system as soon as they are freed.
The system then maps and zeroes the same pages again at every step.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_MAX_REUSED_BYTES = 32 << 20  # glibc allocates larger blocks with a new mmap each time

# The options of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def compute_chunk_size(batch: Tensor, channels: int) -> int:
    """Return how many samples of `batch` to process together, if each expands to `channels` float32 values per cell."""
    if not batch.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return batch.shape[0]
    sample_bytes = 4 * channels * batch.shape[-2] * batch.shape[-1]
    return max(1, _MAX_REUSED_BYTES // 2 // sample_bytes)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc's allocator reuse freed memory inside this context, such as a training loop.

    On exit, the memory is released and the thresholds are set to the values that glibc's dynamic adjustment would
    reach. Without glibc, it does nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, _MAX_REUSED_BYTES)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _MAX_REUSED_BYTES)
        libc.malloc_trim(0)
