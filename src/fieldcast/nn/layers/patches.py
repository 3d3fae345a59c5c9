"""Patch tokens of shape (batch, time, y, x, width): embeddings, multi-resolution pyramids and output heads."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from einops import rearrange
from einops.layers.torch import Rearrange
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.layers.convolution import Head
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.ops.kernel import to_channels_first


def compute_sinusoidal_encoding(axes: tuple[int, ...], width: int, device: torch.device) -> Tensor:
    """Return a positional encoding, (*axes, width), whose channels are divided among the axes. It fits any grid."""
    channels = torch.arange(width, device=device)
    wave, axis = channels // len(axes), channels % len(axes)
    frequencies = 1000 ** (-(wave // 2) * 2 * len(axes) / width)
    positions = torch.stack(torch.meshgrid([torch.arange(side, device=device) for side in axes], indexing="ij"), -1)
    return torch.sin(positions[..., axis] * frequencies + wave % 2 * torch.pi / 2)


class TubeletEmbedding(nn.Module):
    """Embeds each tubelet, `frames` steps of a patch plus `overlap` cells around it, as one token.

    The oldest tubelet is padded. The known inputs of all leads and the static fields are added to every token of a
    location. With `positions`, so are a learned time embedding and a sinusoidal spatial encoding.
    """

    def __init__(
        self, shapes: Shapes, patch: int, width: int, *, frames: int = 1, overlap: int = 0, positions: bool = True
    ) -> None:
        super().__init__()
        self.frames, self.steps = min(frames, shapes.history), -(-shapes.history // frames)
        window = (patch + 2 * overlap, patch, overlap)
        self.history = nn.Conv2d(self.frames * shapes.inputs, width, *window)
        self.context = nn.Conv2d(shapes.context, width, *window, bias=False) if shapes.context else None
        self.time_embeddings = nn.Parameter(0.1 * torch.randn(self.steps, 1, width)) if positions else None

    def forward(self, batch: Batch) -> Tensor:
        history = functional.pad(batch.history, (0, 0, 0, 0, 0, 0, -batch.history.shape[1] % self.frames, 0))
        tubelets = rearrange(history, "b (t f) c y x -> (b t) (f c) y x", f=self.frames)
        tokens = rearrange(self.history(tubelets), "(b t) w y x -> b t y x w", t=self.steps).to(history.dtype)
        if self.context is not None:
            tokens = tokens + self.context(batch.context).permute(0, 2, 3, 1)[:, None]
        if self.time_embeddings is None:
            return tokens
        spatial_encoding = compute_sinusoidal_encoding(tokens.shape[2:4], tokens.shape[-1], tokens.device)
        return tokens + (self.time_embeddings[:, None] + 0.3 * spatial_encoding)


class PatchHead(Head):
    """A linear layer from all tokens of a location, `features` values in total, to every lead of its patch."""

    def __init__(self, features: int, shapes: Shapes, patch: int) -> None:
        super().__init__(features, shapes.horizon * shapes.outputs * patch**2)
        self.horizon, self.patch = shapes.horizon, patch

    def forward(self, tokens: Tensor) -> Tensor:
        """Project `tokens`, dividing by the step count so that a longer history does not enlarge optimizer updates."""
        cells = super().forward(to_channels_first(rearrange(tokens, "b t y x w -> b y x (t w)"))) / tokens.shape[1]
        return rearrange(
            cells, "b (h c dy dx) y x -> b h c (y dy) (x dx)", h=self.horizon, dy=self.patch, dx=self.patch
        )


class LeadHead(PatchHead):
    """A linear layer from a lead's token to its patch, shared by all leads."""

    def __init__(self, width: int, shapes: Shapes, patch: int) -> None:
        super().__init__(width, replace(shapes, horizon=1), patch)

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens.flatten(0, 1)[:, None])[:, 0].unflatten(0, tokens.shape[:2])


class Framewise(nn.Sequential):
    """Layers on (batch, y, x, width), applied to each frame alone."""

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens.flatten(0, 1)).unflatten(0, tokens.shape[:2])


def wrap_framewise(layer: nn.Module) -> nn.Module:
    """Wrap a (batch, channel, y, x) `layer` to apply to each frame. Tokens are channels-last, so nothing is copied."""
    return Framewise(Rearrange("n y x c -> n c y x"), layer, Rearrange("n c y x -> n y x c"))


def build_downsampler(inputs: int, outputs: int, factor: int = 2, *, overlap: int = 0) -> nn.Module:
    """Build a convolution with stride `factor` and kernel size `factor + overlap`, followed by layer normalization."""
    return nn.Sequential(
        wrap_framewise(nn.Conv2d(inputs, outputs, factor + overlap, factor, overlap)), nn.LayerNorm(outputs)
    )


def build_upsampler(inputs: int, outputs: int) -> nn.Module:
    """Build a layer that expands each token into 2 x 2 tokens."""
    unfold = Rearrange("b t y x (dy dx c) -> b t (y dy) (x dx) c", dy=2, dx=2)
    return nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, 4 * outputs), unfold)


def build_patch_merging(width: int) -> nn.Module:
    """Build a layer that merges each 2 x 2 tokens into one of twice the width."""
    gather = Rearrange("b (y dy) (x dx) c -> b y x (dy dx c)", dy=2, dx=2)
    return nn.Sequential(gather, nn.LayerNorm(4 * width), nn.Linear(4 * width, 2 * width, bias=False))


def build_patch_expanding(width: int) -> nn.Module:
    """Build a layer that expands each token into 2 x 2 tokens of half the width."""
    unfold = Rearrange("b y x (dy dx c) -> b (y dy) (x dx) c", dy=2, dx=2)
    return nn.Sequential(nn.Linear(width, 2 * width, bias=False), unfold, nn.LayerNorm(width // 2))


class Pyramid(nn.Module):
    """Encoder stages of `widths`, each at half the previous resolution, and a light decoder to the first resolution.

    From the coarsest level up, the decoder doubles the grid and adds that level's encoder output. The result has
    `outputs` channels, by default the first stage's width. The time axis keeps its length.
    """

    def __init__(self, stages: Sequence[nn.Module], widths: Sequence[int], outputs: int | None = None) -> None:
        super().__init__()
        decoded = [outputs or widths[0], *widths[1:]]
        self.stages = nn.ModuleList(stages)
        self.finest_projection = nn.Identity() if decoded[0] == widths[0] else nn.Linear(widths[0], decoded[0])
        self.upsamplers = nn.ModuleList(build_upsampler(coarse, fine) for coarse, fine in pairwise(decoded[::-1]))

    def forward(self, tokens: Tensor) -> Tensor:
        skips = []
        for stage in self.stages:
            tokens = stage(tokens)
            skips.append(tokens)
        skips[0] = self.finest_projection(skips[0])
        tokens = skips.pop()
        for upsample in self.upsamplers:
            tokens = skips.pop() + upsample(tokens)
        return tokens


class LeadTokens(nn.Module):
    """Query tokens, (batch, horizon, y, x, width): a learned embedding for each lead, plus its known inputs."""

    def __init__(self, shapes: Shapes, patch: int, width: int) -> None:
        super().__init__()
        self.patch, self.lead_embeddings = patch, nn.Parameter(torch.randn(shapes.horizon, 1, width))
        self.known = wrap_framewise(nn.Conv2d(shapes.known, width, patch, patch, bias=False)) if shapes.known else None

    def forward(self, known: Tensor) -> Tensor:
        if self.known is not None:
            return self.lead_embeddings[:, None] + self.known(known.movedim(2, -1))
        rows, columns = (side // self.patch for side in known.shape[-2:])
        return self.lead_embeddings[:, None].expand(len(known), -1, rows, columns, -1)
