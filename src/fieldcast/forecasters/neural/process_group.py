"""The group of processes started by `torchrun`."""

import atexit
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import distributed

from fieldcast.core.context import ProcessGroup
from fieldcast.core.errors import FieldcastError


class TorchProcessGroup(ProcessGroup):
    """Reduces gradients through the device's backend, and control values through gloo, which never waits for a GPU."""

    def __init__(self, device: torch.device) -> None:
        if not distributed.is_initialized():
            _initialize_default_group(device)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._host_group = cast(distributed.ProcessGroup, distributed.new_group(backend="gloo"))

    def broadcast_result[T](self, function: Callable[[], T]) -> T:
        message: list[Any] = [None, None]
        if not self.rank:
            try:
                message[0] = function()
            except FieldcastError as error:
                message[1] = error
        distributed.broadcast_object_list(message, 0, self._host_group)
        if message[1]:
            raise message[1]
        return message[0]

    def all_gather(self, *values: float) -> list[list[float]]:
        local_values = torch.tensor(values, dtype=torch.float64)
        rows = [torch.empty_like(local_values) for _ in range(self.size)]
        distributed.all_gather(rows, local_values, self._host_group)
        return torch.stack(rows, 1).tolist()


def _initialize_default_group(device: torch.device) -> None:
    """Join the launcher's processes with the backend of `device`: NCCL for CUDA, gloo for the CPU."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    atexit.register(_destroy_default_group)


def _destroy_default_group() -> None:
    if distributed.is_initialized():  # the user's script may have destroyed it
        distributed.destroy_process_group()


@cache
def join_process_group(device: torch.device) -> TorchProcessGroup:
    """Return the process group. The first call blocks until all processes have joined."""
    return TorchProcessGroup(device)
