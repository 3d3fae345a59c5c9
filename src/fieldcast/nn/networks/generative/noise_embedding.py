"""Noise level conditioning. Features have shape (batch, y, x, width)."""

import torch
from torch import Tensor, nn

EMBEDDING_WIDTH = 64
"""The width of a noise level's embedding."""


class NoiseLevelEmbedding(nn.Sequential):
    """Maps noise levels in [0, 1], of shape (batch,), through sinusoids to (batch, EMBEDDING_WIDTH)."""

    def __init__(self) -> None:
        super().__init__(
            nn.Linear(EMBEDDING_WIDTH // 2, EMBEDDING_WIDTH),
            nn.SiLU(),
            nn.Linear(EMBEDDING_WIDTH, EMBEDDING_WIDTH),
            nn.SiLU(),
        )

    def forward(self, levels: Tensor) -> Tensor:
        phases = levels[:, None] * torch.logspace(0, 1.5, EMBEDDING_WIDTH // 4, device=levels.device)
        return super().forward(torch.cat([phases.sin(), phases.cos()], 1))


class Modulation(nn.Linear):
    """Scales and shifts each channel as a function of the noise level (FiLM; Perez et al., 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__(EMBEDDING_WIDTH, 2 * width)

    def forward(self, features: Tensor, level_embedding: Tensor) -> Tensor:  # type: ignore[override]
        scale, shift = super().forward(level_embedding)[:, None, None].chunk(2, -1)
        return torch.addcmul(shift, features, 1 + scale)
