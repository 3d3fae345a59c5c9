"""Training objectives: point forecasts, Gaussian and quantile heads, and masked reconstruction.

A head's point forecast is the mean, trained by least squares, and its spread starts as a normal distribution as wide as
the baseline's errors. The Gaussian head uses the beta-NLL loss. The quantile head learns a median and positive gaps for
the levels 0.01, 0.05, 0.1, 0.2, 0.35 and their complements, and other levels are linear in the normal score. Early
stopping uses the mean squared error plus the pinball loss.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor
from torch.nn import functional

from fieldcast.nn.network import Batch, Prediction

type ForwardFunction = Callable[[Batch], Prediction]

QUANTILE_LEVELS = (0.01, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.99)
"""The levels that a quantile head learns, and on which every head is validated."""

_NORMAL_SCORES = ndtri(QUANTILE_LEVELS)

_PINBALL_WEIGHTS = np.sqrt(2 * np.pi) * np.exp(_NORMAL_SCORES**2 / 2) / 2
"""One over twice the normal density, so that an error costs the same at every level as it does in the mean."""

_MIN_RELATIVE_WIDTH = 1e-3
"""Lower bound on a width, relative to its initial value. Without it, a constant field's width tends to zero."""


class Objective(ABC):
    """Defines the loss and the prediction. `target` is (batch, horizon, target, y, x), with NaN where unobserved."""

    spread_channel_count: int = 0
    """Additional channels per target that describe its spread. They follow the forecast channels."""

    @abstractmethod
    def count_output_channels(self, target_count: int) -> int:
        """Return the number of output channels per lead for `target_count` target variables."""

    @abstractmethod
    def compute_loss(self, network: ForwardFunction, batch: Batch, target: Tensor) -> Tensor:
        """Return the training loss, including the network's auxiliary terms."""

    @abstractmethod
    def compute_validation_loss(self, network: ForwardFunction, batch: Batch, target: Tensor) -> Tensor:
        """Return the validation loss. The network does not receive `target`."""

    @abstractmethod
    def predict(self, network: ForwardFunction, batch: Batch) -> Tensor:
        """Return one forecast, with the shape of a target."""


class MeanSquaredErrorObjective(Objective):
    """Predicts the mean by least squares."""

    def count_output_channels(self, target_count: int) -> int:
        return target_count

    def compute_loss(self, network: ForwardFunction, batch: Batch, target: Tensor) -> Tensor:
        prediction = network(replace(batch, teacher=target))
        return sum(prediction.losses.values(), compute_masked_mse(prediction.value, target))

    def compute_validation_loss(self, network: ForwardFunction, batch: Batch, target: Tensor) -> Tensor:
        return compute_masked_mse(self.predict(network, batch), target)

    def predict(self, network: ForwardFunction, batch: Batch) -> Tensor:
        return network(batch).value


class ReconstructionObjective(MeanSquaredErrorObjective):
    """The masked-autoencoder loss (He et al., 2022; Tong et al., 2022).

    `target` is NaN wherever the input is visible.
    """

    def compute_loss(self, network: ForwardFunction, batch: Batch, target: Tensor) -> Tensor:
        """Return the loss without teacher forcing, which would leak the masked frames to a recurrent network."""
        prediction = network(batch)
        return sum(prediction.losses.values(), compute_masked_mse(prediction.value, target))


class DistributionalObjective(Objective):
    """Predicts a distribution per value. The first channels are means, fitted by least squares; the rest, the spread.

    The spread loss detaches the mean, so a wide spread cannot compensate for a poor mean (Stirn et al., 2023). A zero
    output represents a normal distribution with standard deviation `scale`, (lead, target).
    """

    def __init__(self, scale: np.ndarray) -> None:
        self.scale = torch.tensor(scale)[:, :, None, None]
        self.target_count = scale.shape[1]

    @abstractmethod
    def compute_offsets(self, raw: Tensor, levels: tuple[float, ...]) -> Tensor:
        """Return each quantile minus the mean.

        The channel axis of `raw` and the level axis of the result come first.
        """

    @abstractmethod
    def compute_spread_loss(self, raw: Tensor, errors: Tensor) -> Tensor:
        """Return the loss of the spread channels `raw`. `errors` is the target minus the mean."""

    def count_output_channels(self, target_count: int) -> int:
        return target_count * (1 + self.spread_channel_count)

    def compute_loss(self, network: ForwardFunction, batch: Batch, target: Tensor) -> Tensor:
        prediction = network(replace(batch, teacher=target))
        mean, raw = self._split_channels(prediction.value)
        spread_loss = self.compute_spread_loss(raw, target - mean.detach())
        return sum(prediction.losses.values(), compute_masked_mse(mean, target) + spread_loss)

    def compute_validation_loss(self, network: ForwardFunction, batch: Batch, target: Tensor) -> Tensor:
        """Return MSE plus pinball loss.

        Unlike a likelihood it is positive, as relative improvement needs, and robust.
        """
        mean, raw = self._split_channels(network(batch).value)
        return compute_masked_mse(mean, target) + self._compute_pinball_loss(raw, target - mean, 2)

    def predict(self, network: ForwardFunction, batch: Batch) -> Tensor:
        return self._split_channels(network(batch).value)[0]

    def predict_mean_and_offsets(self, network: ForwardFunction, batch: Batch, levels: tuple[float, ...]) -> Tensor:
        """Return the mean and the quantile offsets from one forward pass, stacked along a new first axis."""
        mean, raw = self._split_channels(network(batch).value)
        return torch.cat([mean[None], self.compute_offsets(raw, levels)])

    def _split_channels(self, value: Tensor) -> tuple[Tensor, Tensor]:
        channels = value.unflatten(2, (-1, self.target_count)).movedim(2, 0)
        return channels[0], channels[1:]

    def _compute_width(self, raw: Tensor) -> Tensor:
        """Map `raw` to a positive width: exponential below 0 for fast convergence, linear above against overflow."""
        return (1 + (1 - _MIN_RELATIVE_WIDTH) * functional.elu(raw)) * self.scale.to(raw.device)

    def _compute_pinball_loss(self, raw: Tensor, errors: Tensor, weights: Tensor | float) -> Tensor:
        residuals = errors.nan_to_num() - self.compute_offsets(raw, QUANTILE_LEVELS)
        losses = residuals * (_to_leading_axis(QUANTILE_LEVELS, raw) - (residuals < 0).float())
        return compute_masked_mean((weights * losses).mean(0), errors.isnan())


class GaussianObjective(DistributionalObjective):
    """Learns a standard deviation by the beta-NLL of Seitzer et al. (2022), with beta = 1/2.

    Each negative log-likelihood is weighted by its standard deviation, or low-variance cells would dominate the
    gradient.
    """

    spread_channel_count = 1

    def compute_offsets(self, raw: Tensor, levels: tuple[float, ...]) -> Tensor:
        return _to_leading_axis(ndtri(levels), raw) * self._compute_width(raw)

    def compute_spread_loss(self, raw: Tensor, errors: Tensor) -> Tensor:
        std = self._compute_width(raw[0])
        negative_log_likelihood = std.log() + (errors.nan_to_num() / std).square() / 2
        return compute_masked_mean(std.detach() * negative_log_likelihood, errors.isnan())


class QuantileObjective(DistributionalObjective):
    """Learns the quantiles at `QUANTILE_LEVELS` by the pinball loss, as a median and positive gaps, so none cross.

    Other levels are interpolated or extrapolated linearly in the normal score, which is exact for a normal
    distribution.
    """

    spread_channel_count = len(QUANTILE_LEVELS)

    def compute_offsets(self, raw: Tensor, levels: tuple[float, ...]) -> Tensor:
        shift, slopes = raw[0], self._compute_width(raw[1:])
        gaps = slopes * _to_leading_axis(np.diff(_NORMAL_SCORES), raw)
        lowest = shift * slopes.mean(0) - gaps[: QUANTILE_LEVELS.index(0.5)].sum(0)
        knots = torch.cat([lowest[None], gaps]).cumsum(0)
        if levels == QUANTILE_LEVELS:
            return knots
        scores = ndtri(levels)
        segment_indices = np.searchsorted(_NORMAL_SCORES[1:-1], scores)
        distances = _to_leading_axis(scores - _NORMAL_SCORES[segment_indices], raw)
        return knots[segment_indices] + slopes[segment_indices] * distances

    def compute_spread_loss(self, raw: Tensor, errors: Tensor) -> Tensor:
        return self._compute_pinball_loss(raw, errors, _to_leading_axis(_PINBALL_WEIGHTS, raw))


def compute_masked_mse(value: Tensor, target: Tensor) -> Tensor:
    """Return the MSE where `target` is not NaN. Masking precedes squaring, which keeps NaN out of the gradient."""
    missing = target.isnan()
    return (value - target).masked_fill(missing, 0).square().sum() / (~missing).sum().clamp(min=1)


def compute_masked_mean(losses: Tensor, missing: Tensor) -> Tensor:
    """Return the mean of `losses` where `missing` is False. `losses` must be finite everywhere."""
    return losses.masked_fill(missing, 0).sum() / (~missing).sum().clamp(min=1)


def _to_leading_axis(values: np.ndarray | tuple[float, ...], like: Tensor) -> Tensor:
    """Return `values` as a tensor that broadcasts along the first axis of `like`."""
    return like.new_tensor(values).view(-1, *[1] * (like.ndim - 1))
