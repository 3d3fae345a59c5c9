"""The encoder, translator and decoder of SimVP (Gao et al., 2022), and the settings and presets of its variants."""

from collections.abc import Callable
from itertools import pairwise
from math import prod
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from fieldcast.core.config import Settings
from fieldcast.nn.architecture import PUBLISHED_OPTIONS, Preset, ProblemSize
from fieldcast.nn.layers.attention import VANBlock
from fieldcast.nn.layers.convolution import ConvStage, Head, Pointwise, Projection
from fieldcast.nn.network import Batch, Network, Prediction, Shapes
from fieldcast.nn.ops.memory import compute_chunk_size


class SimVPSettings(Settings):
    """Sizes shared by all networks of the SimVP family."""

    encoder_layers: int = Field(
        4, ge=1, le=12, description="Layers of the encoder, and of the decoder. Every second one halves the grid."
    )
    encoder_width: int = Field(16, ge=1, le=1024, description="Channels per frame in the encoder and decoder.")
    blocks: int = Field(10, ge=1, le=64, description="Blocks in the translator.")
    width: int = Field(256, ge=1, le=4096, description="Channels between the translator's blocks.")
    stack_time: bool = Field(
        False, description="Encode all steps as the channels of one frame, which is much faster than frame by frame."
    )


class SimVP(Network):
    """Encodes each frame separately, translates them jointly as channels, and decodes each lead separately.

    `build_translator(inputs, outputs)` builds the translator from its channel counts. It must preserve the grid size.
    """

    def __init__(
        self, shapes: Shapes, settings: SimVPSettings, build_translator: Callable[[int, int], nn.Module]
    ) -> None:
        super().__init__()
        self.horizon, self.stack_time = shapes.horizon, settings.stack_time
        width = settings.encoder_width
        if self.stack_time:
            self.frames_in = self.frames_out = 1
            self.stem = ConvStage(shapes.stacked, width, 1)
        else:
            self.frames_in, self.frames_out = shapes.history, shapes.horizon
            self.stem = ConvStage(shapes.inputs + shapes.static, width)

        self.floats_per_cell = max(self.frames_in, self.frames_out) * width

        resamples = [layer % 2 == 1 for layer in range(1, settings.encoder_layers)]
        self.stride = 2 ** sum(resamples)
        self.min_side = 2 * self.stride  # batch statistics are undefined for a single value
        self.encoder = nn.Sequential(*(ConvStage(width, width, halve=resample) for resample in resamples))

        self.translator = build_translator(self.frames_in * width, self.frames_out * width)

        self.decoder = nn.Sequential(*(ConvStage(width, width, double=resample) for resample in reversed(resamples)))
        self.known = Pointwise(shapes.known, width, bias=False) if shapes.known and not self.stack_time else None
        self.merge = ConvStage(width, width)
        self.head = Head(width, shapes.outputs * shapes.horizon // self.frames_out)

    def forward(self, batch: Batch) -> Prediction:
        # Only the translator uses batch statistics, so the full-resolution layers can process the batch in chunks.
        chunk_size = compute_chunk_size(batch.history, self.floats_per_cell)
        skips = [self.stem(frames.flatten(0, 1)) for frames in self._build_encoder_input(batch).split(chunk_size)]
        latent = torch.cat([_stack_frames(self.encoder(skip), self.frames_in) for skip in skips])
        chunks = zip(self.translator(latent).split(chunk_size), skips, batch.known.split(chunk_size), strict=True)
        return Prediction(torch.cat([self._decode(*chunk) for chunk in chunks]))

    def _decode(self, latent: Tensor, skip: Tensor, known: Tensor) -> Tensor:
        features = self.decoder(_unstack_frames(latent, self.frames_out))  # (batch * frames_out, channel, y, x)
        features = _add_skip_connection(features, skip, len(latent))
        if self.known is not None:
            features = features + self.known(known.flatten(0, 1))
        value = self.head(self.merge(features))
        return value.reshape(len(latent), self.horizon, -1, *value.shape[2:])

    def _build_encoder_input(self, batch: Batch) -> Tensor:
        """Return the encoder's input, of shape (batch, frames_in, channel, y, x)."""
        if self.stack_time:
            return torch.cat([batch.history.flatten(1, 2), batch.known.flatten(1, 2), batch.static], 1)[:, None]
        static = batch.static[:, None].expand(-1, batch.history.shape[1], -1, -1, -1)
        return torch.cat([batch.history, static], 2)


def _stack_frames(images: Tensor, frame_count: int) -> Tensor:
    """Reshape (batch * time, channel, y, x) to channels-last (batch, time * channel, y, x) in one copy."""
    return images.unflatten(0, (-1, frame_count)).permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2)


def _unstack_frames(latent: Tensor, frame_count: int) -> Tensor:
    """Invert `_stack_frames`."""
    return latent.unflatten(1, (frame_count, -1)).permute(0, 1, 3, 4, 2).flatten(0, 1).permute(0, 3, 1, 2)


def _add_skip_connection(features: Tensor, skip: Tensor, batch_size: int) -> Tensor:
    """Add input frame i's `skip` to lead i, as SimVP does, or the last frame's if the frame counts differ."""
    if len(features) == len(skip):
        return features + skip
    last_skip = skip.unflatten(0, (batch_size, -1))[:, -1:]
    return (features.unflatten(0, (batch_size, -1)) + last_skip).flatten(0, 1)


class AttentionSimVPSettings(SimVPSettings):
    """SimVP sizes, plus those of a VAN block."""

    mlp_ratio: float = Field(4, gt=0, le=16, description="Ratio of a block's feed-forward width to the block's width.")
    dropout: float = Field(0, ge=0, lt=1, description="Dropout probability of the feed-forward activations.")
    layer_scale: float = Field(0.01, gt=0, le=1, description="Initial weight of each residual branch.")


class AttentionSimVP(SimVP):
    """SimVP with a translator of VAN blocks. Its variants differ only in the attention module.

    `attention(width)` builds one block's attention. The first and last blocks are followed by a width projection.
    """

    def __init__(
        self,
        shapes: Shapes,
        settings: AttentionSimVPSettings,
        attention: Callable[[int], nn.Module],
        *,
        shortcut: bool = True,
    ) -> None:
        options = settings.model_dump(include={"mlp_ratio", "dropout", "layer_scale"})

        def build_translator(input_channels: int, output_channels: int) -> nn.Module:
            layers = nn.Sequential()
            hidden_widths = [settings.width] * (settings.blocks - 1)
            for inputs, outputs in pairwise([input_channels, *hidden_widths, output_channels]):
                layers.append(VANBlock(inputs, attention(inputs), shortcut=shortcut, **options))
                if inputs != outputs:
                    layers.append(Projection(inputs, outputs))
            return layers

        super().__init__(shapes, settings, build_translator)


def choose_simvp_sizes(problem_size: ProblemSize) -> dict[str, Any]:
    """Return sizes that train in a minute on two cores, or larger ones given a long record and an accelerator."""
    width, blocks = (128, 6) if problem_size.is_large else (48, 3)
    layers = 2 if prod(problem_size.grid) <= 96**2 else 4
    return {"stack_time": True, "encoder_layers": layers, "encoder_width": width, "blocks": blocks, "width": width}


def get_moving_mnist_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the configuration in which OpenSTL compares the SimVP family on Moving MNIST."""
    sizes = {"encoder_width": 64, "blocks": 8, "width": 512}
    return {
        **PUBLISHED_OPTIONS,
        **sizes,
        "batch_size": 16,
        "learning_rate": 1e-3,
        "schedule": "one-cycle",
        "epochs": 200,
    }


ATTENTION_PRESETS: dict[str, Preset] = {
    "auto": lambda problem_size: choose_simvp_sizes(problem_size) | {"layer_scale": 0.1},
    "paper": lambda problem_size: get_moving_mnist_preset(problem_size) | {"mlp_ratio": 8},
}
"""Presets of the variants whose translator consists of VAN blocks."""
