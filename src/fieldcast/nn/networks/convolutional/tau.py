"""The temporal attention unit (Tan et al., 2023): SimVP with static and dynamic attention, and a divergence loss."""

import torch
from pydantic import Field
from torch import Tensor

from fieldcast.nn.architecture import Architecture
from fieldcast.nn.layers.attention import LargeKernelAttention, SqueezeExcitation
from fieldcast.nn.network import Batch, Prediction, Shapes
from fieldcast.nn.networks.convolutional.simvp import ATTENTION_PRESETS, AttentionSimVP, AttentionSimVPSettings
from fieldcast.nn.objectives import compute_masked_mean


class TAUSettings(AttentionSimVPSettings):
    """Settings of `TAU`. The loss defaults are those of the authors' code."""

    divergence_weight: float = Field(0.1, ge=0, description="Weight of the loss on the changes from lead to lead.")
    temperature: float = Field(0.1, ge=1e-3, description="Softmax temperature of that loss. Lower weights fewer cells.")


class TAU(AttentionSimVP):
    """SimVP whose static attention is VAN's large kernel and whose dynamic attention is squeeze-and-excitation."""

    def __init__(self, shapes: Shapes, settings: TAUSettings) -> None:
        super().__init__(shapes, settings, lambda width: LargeKernelAttention(width, temporal=SqueezeExcitation(width)))
        self.divergence_weight, self.temperature = settings.divergence_weight, settings.temperature

    def forward(self, batch: Batch) -> Prediction:
        value = super().forward(batch).value
        if batch.teacher is None or not self.divergence_weight:
            return Prediction(value)
        divergence = compute_differential_divergence(
            value[:, :, : batch.teacher.shape[2]], batch.teacher, self.temperature
        )
        return Prediction(value, {"divergence": self.divergence_weight * divergence})


def compute_differential_divergence(value: Tensor, truth: Tensor, temperature: float) -> Tensor:
    """Compute KL(forecast, truth) between per-frame softmaxes of the lead-to-lead differences.

    Only observed differences contribute. The sum is divided by their count, as in a mean squared error.
    """
    changes = [frames.diff(dim=1).flatten(2) / temperature for frames in (value, truth)]
    is_missing = changes[1].isnan()
    # With a finite fill value, an entirely missing frame gives two equal distributions instead of NaN.
    forecast_log_prob, truth_log_prob = (
        change.masked_fill(is_missing, torch.finfo(change.dtype).min / 2).log_softmax(2) for change in changes
    )
    return compute_masked_mean(forecast_log_prob.exp() * (forecast_log_prob - truth_log_prob), is_missing)


ARCHITECTURE = Architecture(TAU, TAUSettings, ATTENTION_PRESETS)
