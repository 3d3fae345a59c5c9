"""Normalization layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.ops.kernel import can_use_custom_kernels
from fieldcast.nn.ops.normalization import apply_batch_norm
from fieldcast.nn.ops.precision import get_compute_dtype


class BatchNorm(nn.Module):
    """`nn.BatchNorm2d` with its defaults, for a convolution's input. It trains with the custom CPU kernel."""

    momentum, eps = 0.1, 1e-5
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        count = features.numel() // features.shape[1]
        training = self.training and count > 1  # one sample of one cell has no variance
        if not (training and can_use_custom_kernels(features)):
            running = self.running_mean, self.running_var
            return functional.batch_norm(features, *running, self.weight, self.bias, training, self.momentum, self.eps)
        output, mean, variance = apply_batch_norm(
            features, self.weight, self.bias, self.eps, get_compute_dtype(features)
        )
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance * (count / (count - 1)), self.momentum)
        return output
