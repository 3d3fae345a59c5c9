"""Runs compiled kernels on torch's own threads.

Numba's `parallel=True` would bring a second pool that spins against torch's, is on some systems unsafe to enter
from two threads, and compiles slowly. So a kernel is a C callback, which torch's OpenMP runtime calls once on
each of its threads. It sees tensors as addresses and sizes, so it is compiled once for all shapes and types.

Numba's cache watches only the file that holds a kernel. After editing a helper in another file, such as this
one, delete the `__pycache__` beside it.
"""

import ctypes
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numba
import torch
from numba import types
from torch import Tensor

from fieldcast.nn.ops import vectors

_CACHE_LINE = 64
_CUSTOM_KERNELS_ENABLED = ContextVar("custom_kernels_enabled", default=True)

inline = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
"""Decorator that compiles a helper function for inlining into kernels."""


class TensorView(NamedTuple):
    """A kernel's view of a contiguous (samples, rows, columns, channels) tensor. Missing leading sizes are 1."""

    address: int
    itemsize: int
    samples: int
    rows: int
    columns: int
    channels: int


class ThreadGroup(NamedTuple):
    """The threads that run one kernel call. `counter` is the address of their atomic thread counter."""

    counter: int
    size: int


@contextmanager
def disable_custom_kernels() -> Iterator[None]:
    """Make every layer use torch's operators, which are the reference for the custom kernels."""
    token = _CUSTOM_KERNELS_ENABLED.set(False)
    try:
        yield
    finally:
        _CUSTOM_KERNELS_ENABLED.reset(token)


def can_use_custom_kernels(features: Tensor) -> bool:
    """Return whether the custom kernels apply to `features`.

    They cannot be traced, so exports use torch's operators.
    """
    return (
        features.is_cpu
        and features.dtype in (torch.float32, torch.bfloat16)
        and features.numel() > 0
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and _CUSTOM_KERNELS_ENABLED.get()
    )


def to_channels_last(features: Tensor) -> Tensor:
    """Return (batch, channel, y, x) as a contiguous (batch, y, x, channel), copying only if necessary."""
    return features.permute(0, 2, 3, 1).contiguous()


def to_channels_first(features: Tensor) -> Tensor:
    """Invert `to_channels_last`, as a view."""
    return features.permute(0, 3, 1, 2)


def compile_kernel(*argument_types: type) -> Callable[[Callable[[Any], None]], Callable[..., None]]:
    """Return a decorator that makes `body` a function of tensors and integers, compiled at its first call.

    Each of `argument_types` is `TensorView` or `int`. On each thread, `body` receives a pointer to the tuple
    `(thread_group, *arguments)`.
    """
    members = [
        types.int64
        if argument_type is int
        else types.NamedUniTuple(types.int64, len(argument_type.__annotations__), argument_type)
        for argument_type in (ThreadGroup, *argument_types)
    ]
    signature = types.void(types.CPointer(types.Tuple(members)))

    def decorate(body: Callable[[Any], None]) -> Callable[..., None]:
        compiled = cache(lambda: numba.cfunc(signature, cache=True, error_model="numpy", _nrt=False)(body))

        def launch(*arguments: Tensor | int) -> None:
            counter, threads = array("q", [0]), torch.get_num_threads()
            words = array("q", ThreadGroup(counter.buffer_info()[0], threads))
            for argument in arguments:
                words.extend(_describe_tensor(argument) if isinstance(argument, Tensor) else [argument])
            while counter[0] < threads:  # OpenMP may grant fewer threads than it is asked for
                _run_parallel(compiled().address, words.buffer_info()[0], threads - counter[0])

        return launch

    return decorate


def _describe_tensor(tensor: Tensor) -> tuple[int, ...]:
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.dtype in (torch.float32, torch.bfloat16)):
        raise TypeError(f"Kernels take contiguous float32 or bfloat16 on the CPU, not this {tensor.type()}.")
    return tensor.data_ptr(), tensor.itemsize, *[1] * (4 - tensor.ndim), *tensor.shape


@cache
def _load_openmp() -> Any:
    """Return the GNU entry point of the OpenMP runtime that torch links to, or None if there is none."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def _run_parallel(function: int, arguments: int, threads: int) -> None:
    if parallel := _load_openmp():
        parallel(function, arguments, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function), [arguments] * threads)


@inline
def claim_tasks(thread_group: ThreadGroup, task_count: int) -> tuple[int, int, int]:
    """Return this thread's index, and the start and stop of its task range. Call it once per kernel call."""
    thread = vectors.fetch_and_increment(thread_group.counter)
    return thread, task_count * thread // thread_group.size, task_count * (thread + 1) // thread_group.size


@inline
def _get_address(view: TensorView, pixel: int, channel: int) -> int:
    address = view.address + (pixel * view.channels + channel) * view.itemsize
    # Kernels iterate over pixels before channels, a pattern that hardware prefetchers do not predict.
    vectors.prefetch(address + _CACHE_LINE)
    return address


@inline
def read_vector(view: TensorView, pixel: int, channel: int) -> Any:
    """Load the vector that starts at `channel`, with zeros after the last channel.

    `pixel` counts across all samples.
    """
    address, count = _get_address(view, pixel, channel), view.channels - channel
    return vectors.load_bfloat16(address, count) if view.itemsize == 2 else vectors.load_float32(address, count)


@inline
def write_vector(view: TensorView, pixel: int, channel: int, value: Any) -> None:
    """Store `value` at the position that `read_vector` loads from."""
    address, count = _get_address(view, pixel, channel), view.channels - channel
    if view.itemsize == 2:
        vectors.store_bfloat16(address, count, value)
    else:
        vectors.store_float32(address, count, value)


@inline
def claim_rows(thread_group: ThreadGroup, view: TensorView) -> tuple[int, int]:
    """Return the start and stop of this thread's rows, counted across all samples."""
    return claim_tasks(thread_group, view.samples * view.rows)[1:]
