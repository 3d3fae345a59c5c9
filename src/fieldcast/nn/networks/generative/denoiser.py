"""The denoising network of `diffusion` and `flow-matching`."""

from typing import Any

from torch import Tensor, nn

from fieldcast.core.errors import OptionError
from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.denoising import Diffusion, FlowMatching
from fieldcast.nn.layers.patches import PatchHead
from fieldcast.nn.layers.series import concatenate_features
from fieldcast.nn.network import Batch, Network, Prediction, Shapes
from fieldcast.nn.networks.generative.noise_embedding import EMBEDDING_WIDTH, Modulation, NoiseLevelEmbedding
from fieldcast.nn.networks.generative.settings import DenoiserSettings, get_auto_preset, get_paper_preset
from fieldcast.nn.networks.generative.transformer import DiffusionTransformer
from fieldcast.nn.networks.generative.unet import DiffusionUNet
from fieldcast.nn.ops.precision import disable_autocast


class MixtureHead(nn.Module):
    """A linear layer, plus the noisy mixture times a gain for each noise level, lead and target.

    Without this skip connection, a backbone with fewer channels than leads times targets could not propagate the noise.
    """

    def __init__(self, shapes: Shapes, width: int, patch: int) -> None:
        super().__init__()
        self.cells = PatchHead(width, shapes, patch)
        self.gain = nn.Linear(EMBEDDING_WIDTH, shapes.horizon * shapes.outputs)

    def forward(self, features: Tensor, level_embedding: Tensor, mixture: Tensor) -> Tensor:
        with disable_autocast(mixture):
            gain = self.gain(level_embedding.to(mixture.dtype)).view(*mixture.shape[:3], 1, 1)
        return self.cells(features[:, None]) + gain * mixture


class Denoiser(Network):
    """Estimates v for all leads at once. `DenoisingObjective` appends the noisy mixture to the known channels."""

    patch_setting = "patch"

    def __init__(self, shapes: Shapes, settings: DenoiserSettings) -> None:
        super().__init__()
        if shapes.stations and settings.denoiser == "unet":
            raise OptionError(
                "denoiser='unet' requires a grid, but the data has stations.\nSet denoiser='transformer'."
            )
        self.body = (
            DiffusionUNet(shapes, settings) if settings.denoiser == "unet" else DiffusionTransformer(shapes, settings)
        )
        self.targets, self.stride, self.wraps = shapes.outputs, self.body.stride, settings.denoiser == "unet"
        self.level_embedding, self.modulation = NoiseLevelEmbedding(), Modulation(settings.width)
        self.head = MixtureHead(shapes, settings.width, self.body.patch)

    def forward(self, batch: Batch) -> Prediction:
        levels = batch.known.new_ones(len(batch.known)) if batch.noise_level is None else batch.noise_level
        level_embedding = self.level_embedding(levels)
        cells = concatenate_features(batch.history, batch.known, batch.static)
        features = self.modulation(self.body(cells, level_embedding), level_embedding)
        return Prediction(self.head(features, level_embedding, batch.known[:, :, -self.targets :]))


class DiffusionSettings(Diffusion, DenoiserSettings):
    """Settings of the `diffusion` model."""


class FlowMatchingSettings(FlowMatching, DenoiserSettings):
    """Settings of the `flow-matching` model."""


type GenerativeSettings = DiffusionSettings | FlowMatchingSettings


def _get_ddpm_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_paper_preset(problem_size) | {"noise_schedule": "linear", "weighting": "noise", "sampling_steps": 20}


DIFFUSION = Architecture(Denoiser, DiffusionSettings, {"auto": get_auto_preset, "paper": _get_ddpm_preset})
FLOW_MATCHING = Architecture(Denoiser, FlowMatchingSettings, {"auto": get_auto_preset, "paper": get_paper_preset})
