"""Integrated gradients of one network output with respect to the inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from fieldcast.core.capabilities import BaselinePredictions
from fieldcast.core.record import Record
from fieldcast.forecasters.neural.devices import find_device
from fieldcast.forecasters.neural.forecaster import NeuralForecaster
from fieldcast.nn.ops.kernel import disable_custom_kernels

_QUADRATURE_POINT_COUNTS = 16, 64, 256
_TOLERANCE = 0.002
_BATCH_CELLS = 2**12

type InputTensors = tuple[Tensor, ...]
"""The history and the known inputs of a batch."""


def compute_path_gradients(
    network: NeuralForecaster,
    endpoints: tuple[Record, Record],
    baselines: Sequence[BaselinePredictions | None],
    origin: int,
    lead: int,
    channel: int,
    location: int,
) -> list[np.ndarray]:
    """Return the gradients of one forecast value, averaged along the straight path between two records.

    `baselines` has the baseline predictions, if any, for each of `endpoints`.

    The arrays have shape (step, channel, location): one for the history and one for the known inputs. Quadrature
    points are added until the attributions sum to the change in the value. It uses float32 and torch's own operators,
    since the custom kernels target training, and cuDNN's recurrent layers have no backward pass in evaluation mode.
    """
    device, origins = find_device(network.device), np.array([origin])
    module = network.get_module(endpoints[0], origins, baselines[0])
    data, reference = (
        network.build_batch(record, device, origins, baseline)
        for record, baseline in zip(endpoints, baselines, strict=True)
    )
    start, stop = (reference.history, reference.known), (data.history, data.known)

    def compute_output(inputs: InputTensors) -> Tensor:
        history, known = inputs
        batch = replace(data, history=history, known=known, static=data.static.repeat(len(history), 1, 1, 1))
        return module(batch, location=location).value.flatten(3)[:, lead, channel, location]

    with disable_custom_kernels(), torch.enable_grad(), _disable_cudnn():
        change = float(compute_output(stop).detach() - compute_output(start).detach())
        for point_count in _QUADRATURE_POINT_COUNTS:
            gradients = _integrate_gradients(
                compute_output, start, stop, point_count, max(1, _BATCH_CELLS // endpoints[0].geometry.size)
            )
            attributions = torch.cat(
                [(gradient * (b - a)).ravel() for gradient, a, b in zip(gradients, start, stop, strict=True)]
            )
            magnitude = max(abs(change), float(attributions.abs().max()))
            if abs(float(attributions.sum()) - change) <= _TOLERANCE * magnitude:
                break
    return [gradient.flatten(2).cpu().numpy().astype(float) * network.encoding.unit[channel] for gradient in gradients]


@contextmanager
def _disable_cudnn() -> Iterator[None]:
    """Disable cuDNN.

    `cudnn.flags` is unusable: it reads the older TF32 flag, which fails once `fp32_precision` is set.
    """
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _integrate_gradients(
    compute_output: Callable[[InputTensors], Tensor],
    start: InputTensors,
    stop: InputTensors,
    point_count: int,
    batch_size: int,
) -> list[Tensor]:
    """Integrate by Gauss-Legendre quadrature. It is dense near zero input, where norm layers change fastest."""
    nodes, weights = (
        torch.tensor(values, dtype=torch.float32, device=start[0].device) for values in leggauss(point_count)
    )
    totals = [torch.zeros_like(values[0]) for values in start]
    for fraction, weight in zip(((nodes + 1) / 2).split(batch_size), (weights / 2).split(batch_size), strict=True):
        inputs = tuple(
            a.lerp(b, fraction.view(-1, 1, 1, 1, 1)).requires_grad_() for a, b in zip(start, stop, strict=True)
        )
        gradients = torch.autograd.grad(compute_output(inputs) @ weight, inputs, materialize_grads=True)
        for total, gradient in zip(totals, gradients, strict=True):
            total += gradient.sum(0)
    return totals
