"""Device selection, floating-point precision and seeding for networks."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from fieldcast.core.errors import OptionError
from fieldcast.nn.ops.precision import has_bfloat16
from fieldcast.runtime.process_group import get_process_rank


def find_device(name: str) -> torch.device:
    """Return the device called `name`; "auto" prefers an accelerator.

    Under torchrun, return the local rank's device.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        name = accelerator.type if accelerator else "cpu"
    device_count = torch.accelerator.device_count() if accelerator else 0
    available_names = ["cpu"]
    if accelerator:
        available_names += [accelerator.type, *(f"{accelerator.type}:{index}" for index in range(device_count))]
    if name not in available_names:
        raise OptionError(
            f"device={name!r} is not available on this machine.\nChoose from: auto, {', '.join(available_names)}."
        )
    if name == "cpu" or get_process_rank().size == 1:
        return torch.device(name)
    return _get_local_device(name, device_count)


def _get_local_device(name: str, device_count: int) -> torch.device:
    device_type, _, index = name.partition(":")
    if index:
        raise OptionError(f"device={name!r} would put every process on one device.\nSet device={device_type!r}.")
    if get_process_rank().local_rank >= device_count:
        raise OptionError(
            f"This machine has {device_count} {device_type} device(s), and more processes than that.\n"
            f"Start it with --nproc-per-node {device_count}, or set device='cpu'."
        )
    return torch.device(device_type, get_process_rank().local_rank)


def move_to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy `values` to `device`, through pinned memory on CUDA so that the host does not wait for the GPU's queue."""
    if device.type != "cuda":
        return values.to(device)
    with torch.cuda.device(device):  # otherwise a loader thread pins through GPU 0 and allocates memory there
        return values.pin_memory().to(device, non_blocking=True)


@contextmanager
def use_device(device: torch.device, precision: str) -> Iterator[None]:
    """Make `device` the current GPU, and allow TF32 for float32 operations unless `precision` is "float32"."""
    if device.type != "cuda":
        yield
        return
    # Only the newer flags are always readable, and only setting the older ones keeps both sets consistent.
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    previous_flags = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    matmul.allow_tf32 = cudnn.allow_tf32 = precision != "float32"
    try:
        with torch.cuda.device(device):
            yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = previous_flags


def seed_generators(device: torch.device, *key: int) -> None:
    """Seed the generators of the CPU and the current device from `key`. Call it inside `use_seed`."""
    seed = int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def make_autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return the autocast context for `precision`. "auto" uses bfloat16 only if native, since emulation is slower."""
    enabled = precision == "bfloat16" or (precision == "auto" and has_bfloat16(device))
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@contextmanager
def use_seed(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and of all devices of this type, and restore their states on exit."""
    accelerators = range(0 if device.type == "cpu" else torch.accelerator.device_count())
    with torch.random.fork_rng(accelerators, device_type=device.type):
        (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(seed)
        yield
