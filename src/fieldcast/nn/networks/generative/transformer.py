"""A diffusion transformer (Peebles and Xie, 2023), with a token for each patch or station."""

from torch import Tensor, nn

from fieldcast.nn.layers.patches import compute_sinusoidal_encoding
from fieldcast.nn.layers.transformer import FeedForward, SelfAttention, TokenGrouping
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.generative.noise_embedding import EMBEDDING_WIDTH, Modulation
from fieldcast.nn.networks.generative.settings import DenoiserSettings
from fieldcast.nn.ops.kernel import to_channels_first, to_channels_last


class AdaLNZeroBlock(nn.Module):
    """An adaLN-Zero block: the noise level modulates the layer's input and gates its output, initially to 0."""

    def __init__(self, width: int, layer: nn.Module) -> None:
        super().__init__()
        self.norm, self.modulation = nn.LayerNorm(width, elementwise_affine=False), Modulation(width)
        self.layer, self.gate = layer, nn.Linear(EMBEDDING_WIDTH, width)
        for parameter in self.gate.parameters():
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, level_embedding: Tensor) -> Tensor:
        gate = self.gate(level_embedding)[:, None, None]
        return tokens + gate * self.layer(self.modulation(self.norm(tokens), level_embedding))


class DiffusionTransformer(nn.Module):
    """Maps (batch, y, x, input) to tokens. On a grid, each token also reads two cells around its patch.

    Station order is arbitrary, so stations get no position encoding; the learned location embedding distinguishes them.
    """

    def __init__(self, shapes: Shapes, settings: DenoiserSettings) -> None:
        super().__init__()
        width, self.has_position_encoding = settings.width, not shapes.stations
        self.patch, overlap = (1, 0) if shapes.stations else (settings.patch, 2)
        self.stride = self.patch
        self.embedding = nn.Conv2d(shapes.stacked, width, self.patch + 2 * overlap, self.patch, overlap)
        self.branches = nn.ModuleList(
            AdaLNZeroBlock(width, layer)
            for _ in range(settings.layers)
            for layer in (SelfAttention(width, settings.get_head_count(width), TokenGrouping()), FeedForward(width))
        )

    def forward(self, cells: Tensor, level_embedding: Tensor) -> Tensor:
        tokens = to_channels_last(self.embedding(to_channels_first(cells)))
        if self.has_position_encoding:
            tokens = tokens + 0.3 * compute_sinusoidal_encoding(tokens.shape[1:3], tokens.shape[-1], tokens.device)
        for branch in self.branches:
            tokens = branch(tokens, level_embedding)
        return tokens
