"""Estimation of a training step's memory on the meta device, without allocating it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class _AttentionScoreCounter(TorchFunctionMode):
    """Counts the bytes of attention scores. A fused kernel never stores them all, but its run time grows with them."""

    total_bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        query, key, value = args[:3]
        self.total_bytes += 4 * query.shape[:-1].numel() * key.shape[-2]
        return query[..., :1] * key[..., :1, :1] * value[..., :1, :]


@torch.enable_grad()
def estimate_training_bytes(module: nn.Module, forward: Callable[[], object], uses_bfloat16: bool) -> int:
    """Return the bytes of weights, gradients, Adam's moments, activations and attention scores.

    `uses_bfloat16` halves the last two. `module` and the inputs that `forward` passes to it must be on the meta device.
    """
    saved_tensors: dict[int, Tensor] = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, nn.Parameter):
            saved_tensors[id(base)] = base
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor),
        _AttentionScoreCounter() as scores,
    ):
        forward()
    weight_bytes = sum(parameter.nbytes for parameter in module.parameters())
    activation_bytes = sum(tensor.nbytes for tensor in saved_tensors.values()) + scores.total_bytes
    if uses_bfloat16:
        activation_bytes //= 2
    return 4 * weight_bytes + activation_bytes
