"""Data-parallel training: the loss, gradients and batch statistics of a batch that is sharded across processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from warnings import catch_warnings, filterwarnings

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from fieldcast.core.context import ProcessGroup
from fieldcast.core.errors import OptionError
from fieldcast.nn.layers.normalization import BatchNorm
from fieldcast.nn.network import Batch

_BATCH_NORM_TYPES = (BatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)

type LossFunction = Callable[[Batch, Tensor], Tensor]

_STATIC_GRAPH_PACKAGES = ("fieldcast.", "torch.", "einops.")


@contextmanager
def synchronize_batch_norms(module: nn.Module, process_group: ProcessGroup) -> Iterator[None]:
    """Compute batch statistics over all processes. Torch's `SyncBatchNorm` needs a GPU and replaces the layers."""
    norms = [layer for layer in module.modules() if process_group.size > 1 and isinstance(layer, _BATCH_NORM_TYPES)]
    for norm in norms:
        norm.forward = partial(_apply_synchronized_norm, norm)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for norm in norms:
            del norm.forward


def _apply_synchronized_norm(norm: Any, features: Tensor) -> Tensor:
    if not norm.training:
        return type(norm).forward(norm, features)
    values, axes = features.float(), (0, *range(2, features.ndim))
    variance, mean = (moment.double() for moment in torch.var_mean(values, axes, correction=0, keepdim=True))
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    count, total, squares = _AllReduceSum.apply(moments * (values.numel() // values.shape[1]))
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if norm.running_mean is not None:
        _update_running_statistics(norm, mean.detach(), (variance * count / (count - 1)).detach())
    output = (values - mean.float()) * (variance + norm.eps).rsqrt().float()
    if norm.weight is not None:
        output = output * norm.weight.view_as(mean)
    return (output if norm.bias is None else output + norm.bias.view_as(mean)).to(features.dtype)


def _update_running_statistics(norm: Any, mean: Tensor, variance: Tensor) -> None:
    if hasattr(norm, "num_batches_tracked"):
        norm.num_batches_tracked += 1
    momentum = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean.flatten().float(), momentum)
    norm.running_var.lerp_(variance.flatten().float(), momentum)


def sum_across_processes(local_value: Tensor) -> Tensor:
    """Return the sum of `local_value` over all processes."""
    total = local_value.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total


class _AllReduceSum(torch.autograd.Function):
    """A differentiable all-reduce. Every process's loss depends on every term, so gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, local_value: Tensor) -> Tensor:
        return sum_across_processes(local_value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sum_across_processes(gradient)


def validate_batch_size(batch_size: int, process_group: ProcessGroup) -> None:
    if batch_size < process_group.size:
        raise OptionError(
            f"batch_size={batch_size} counts the windows of all {process_group.size} processes, so some would have "
            "none.\n"
            "Raise it, or start fewer processes."
        )


@contextmanager
def wrap_data_parallel(loss: LossFunction, module: nn.Module, process_group: ProcessGroup) -> Iterator[LossFunction]:
    """Yield a loss whose mean over processes is the full batch's loss, and whose `backward` gives the full gradient.

    All processes start from the main process's weights. A parameter that none uses has no gradient and no decay.
    """
    if process_group.size == 1:
        yield loss
        return
    # Custom code may use different parameters at each step. Detecting them blocks the host, so built-ins skip it.
    has_custom_code = any(not type(layer).__module__.startswith(_STATIC_GRAPH_PACKAGES) for layer in module.modules())
    with catch_warnings():
        filterwarnings("ignore", "Grad strides do not match")  # they differ along the axes of 1 x 1 kernels alone
        weighted = _CountWeightedLoss(loss, module, process_group.size)
        yield DistributedDataParallel(
            weighted, find_unused_parameters=has_custom_code, static_graph=not has_custom_code
        )


class _CountWeightedLoss(nn.Module):
    """Weights a process's mean loss by its count of observed values, which varies with gaps and uneven shards."""

    def __init__(self, loss: LossFunction, module: nn.Module, process_count: int) -> None:
        super().__init__()
        self.loss, self.module, self.process_count = loss, module, process_count

    def forward(self, batch: Batch, target: Tensor) -> Tensor:
        observed_count = (~target.isnan()).sum()
        total = sum_across_processes(observed_count)
        return self.loss(batch, target) * (self.process_count * observed_count / total).where(total > 0, 1)
