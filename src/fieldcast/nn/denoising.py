"""Generative training and sampling: the denoising objective, diffusion and flow matching.

Both processes mix data with Gaussian noise. At unit variance, a mixture is `cos(angle) * data + sin(angle) * noise`,
and a denoiser estimates `v = cos(angle) * noise - sin(angle) * data` (Salimans and Ho, 2022). An estimate of zero is
exact for standard normal data, so an untrained network generates zero-mean white noise.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import atan2, ceil, cos, hypot, pi, sin, sqrt, tan
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional

from fieldcast.core.config import Settings
from fieldcast.nn.network import Batch
from fieldcast.nn.objectives import ForwardFunction, Objective, compute_masked_mse

type DenoiseFunction = Callable[[Tensor, float], Tensor]
"""Maps a mixture and its angle to v."""

type NoiseSampler = Callable[[], Tensor]
"""Returns new standard normal noise at each call."""

CONDITIONING_CHANNELS = 3
"""Channels per target at the end of a denoiser's known inputs: observed values, a flag and the mixture."""

SAMPLING_BATCH_CELLS = 2**14
"""Approximate number of cells denoised at once, small enough to stay in the CPU cache."""

_VALIDATION_DRAWS = 2
_DDIM_STEPS = 10


class GenerativeProcess(Settings, ABC):
    """A noising process and its sampler."""

    @abstractmethod
    def compute_noise_levels(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Map `uniform`, in [0, 1), to training angles and the weight of the squared error of v at each."""

    @abstractmethod
    def generate(self, denoise: DenoiseFunction, sample_noise: NoiseSampler) -> Tensor:
        """Integrate from noise to a data sample."""

    @property
    @abstractmethod
    def forward_pass_count(self) -> int:
        """The number of denoiser calls in `generate`."""


class Diffusion(GenerativeProcess):
    """DDPM (Ho et al., 2020), sampled as there or by DDIM (Song et al., 2021)."""

    diffusion_steps: int = Field(1000, ge=50, le=10_000, description="Number of noise levels in training.")
    noise_schedule: Literal["cosine", "linear"] = Field("cosine", description="How the noise grows with the level.")
    weighting: Literal["velocity", "noise"] = Field(
        "velocity", description="The quantity whose squared error is the loss. DDPM's `noise` learns the mean slowly."
    )
    sampler: Literal["ddim", "ddpm"] = Field("ddim", description="`ddpm` adds new noise at every step.")
    sampling_steps: int | None = Field(
        None, ge=1, description=f"Steps from noise to a member. By default {_DDIM_STEPS} for ddim, and all for ddpm."
    )

    @model_validator(mode="after")
    def _validate_sampling_steps(self) -> Self:
        if self.forward_pass_count > self.diffusion_steps:
            raise ValueError(
                f"sampling_steps={self.forward_pass_count} should be at most diffusion_steps={self.diffusion_steps}"
            )
        return self

    @property
    def forward_pass_count(self) -> int:
        return self.sampling_steps or (_DDIM_STEPS if self.sampler == "ddim" else self.diffusion_steps)

    @property
    def alpha_bar(self) -> np.ndarray:
        """The data's fraction of the variance after 0, 1, ... steps: the cumulative product of 1 - beta."""
        steps = self.diffusion_steps
        if self.noise_schedule == "linear":
            betas = np.linspace(1e-4, 0.02, steps) * 1000 / steps
        else:  # Nichol and Dhariwal (2021)
            curve = np.cos((np.linspace(0, 1, steps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
            betas = (1 - curve[1:] / curve[:-1]).clip(max=0.999)
        return np.cumprod([1, *(1 - betas)])

    @property
    def _angles(self) -> np.ndarray:
        return np.arccos(np.sqrt(self.alpha_bar))

    def compute_noise_levels(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        steps = (uniform * self.diffusion_steps).long().clamp(max=self.diffusion_steps - 1)
        angles = uniform.new_tensor(self._angles[1:])[steps]
        return angles, angles.cos().square() if self.weighting == "noise" else torch.ones_like(angles)

    def generate(self, denoise: DenoiseFunction, sample_noise: NoiseSampler) -> Tensor:
        """Apply DDIM's equation 12. DDPM is the case in which `sigma` is the forward posterior's standard deviation."""
        step_indices = np.linspace(self.diffusion_steps, 0, self.forward_pass_count + 1).round().astype(int)
        mixture = sample_noise()
        for angle, next_angle in pairwise(self._angles[step_indices].tolist()):
            v = denoise(mixture, angle)
            data, predicted_noise = cos(angle) * mixture - sin(angle) * v, sin(angle) * mixture + cos(angle) * v
            sigma = 0.0
            if self.sampler == "ddpm":
                sigma = sin(next_angle) / sin(angle) * sqrt(1 - (cos(angle) / cos(next_angle)) ** 2)
            if sigma:  # the two noise terms have a total variance of sin(next_angle)**2
                noise_coefficient = sin(next_angle) * tan(next_angle) / tan(angle)
                mixture = cos(next_angle) * data + noise_coefficient * predicted_noise + sigma * sample_noise()
            else:
                mixture = cos(next_angle) * data + sin(next_angle) * predicted_noise
        return mixture


class FlowMatching(GenerativeProcess):
    """Flow matching (Lipman et al., 2023) on the straight path `(1 - time) * data + time * noise`."""

    sampler: Literal["midpoint", "euler"] = Field("midpoint", description="`midpoint` takes two passes a step.")
    sampling_steps: int = Field(5, ge=1, le=10_000, description="Steps from noise to a member.")

    @property
    def forward_pass_count(self) -> int:
        return self.sampling_steps * (2 if self.sampler == "midpoint" else 1)

    def compute_noise_levels(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Return angles, and weights that make the loss the squared error of the path's velocity, `noise - data`."""
        time = 1 - uniform
        return torch.atan2(time, 1 - time), 1 / (time.square() + (1 - time).square())

    def generate(self, denoise: DenoiseFunction, sample_noise: NoiseSampler) -> Tensor:
        def compute_velocity(point: Tensor, time: float) -> Tensor:
            norm = hypot(time, 1 - time)
            return ((2 * time - 1) * point / norm + denoise(point / norm, atan2(time, 1 - time))) / norm

        point = sample_noise()
        for current_time, next_time in pairwise(np.linspace(1, 0, self.sampling_steps + 1).tolist()):
            slope = compute_velocity(point, current_time)
            if self.sampler == "midpoint":
                slope = compute_velocity(point + (next_time - current_time) / 2 * slope, (current_time + next_time) / 2)
            point = point + (next_time - current_time) * slope
        return point


@dataclass(frozen=True)
class SampleSpec:
    """One field to generate. Its noise depends only on `key`, so it is the same in any batch and on any device."""

    row: int  # index in the batch
    key: tuple[int, ...]
    sign: int = 1


@dataclass(frozen=True, eq=False)
class DenoisingObjective(Objective):
    """Denoises the future given the history and, optionally, part of that future.

    Each future cell is flagged as to be generated (0), observed (1) or missing (-1). No fill value for a missing target
    enters the mixture, so gaps do not reduce the ensemble spread.
    """

    process: GenerativeProcess
    scale: Tensor  # the target scale, by which `NetworkWrapper` multiplies the output: (horizon, target, 1, 1)
    unobserved_mask: Tensor  # the cells never observed in training: (target, location)
    member_count: int  # the members whose mean is the forecast
    imputation_fraction: float  # the fraction of training windows whose target is partly observed

    def count_output_channels(self, target_count: int) -> int:
        return target_count

    def compute_loss(self, network: ForwardFunction, batch: Batch, target: Tensor) -> Tensor:
        return self._compute_denoising_loss(network, batch, target, None)

    def compute_validation_loss(self, network: ForwardFunction, batch: Batch, target: Tensor) -> Tensor:
        """Return the training loss with the same noise levels, noise and masks at every validation."""
        generator = torch.Generator(target.device).manual_seed(0 if batch.origins is None else int(batch.origins[0]))
        return torch.stack(
            [self._compute_denoising_loss(network, batch, target, generator) for _ in range(_VALIDATION_DRAWS)]
        ).mean()

    def predict(self, network: ForwardFunction, batch: Batch) -> Tensor:
        return self.generate_fixed_ensemble(network, batch).mean(0)

    def generate_fixed_ensemble(
        self, network: ForwardFunction, batch: Batch, conditioning: Tensor | None = None
    ) -> Tensor:
        """Return the members whose mean is the forecast, (member, batch, ...), generated from fixed noise.

        Members form antithetic pairs, whose noise cancels in the mean to the extent that the distribution is symmetric.
        """
        rows = range(len(batch.history))
        members = [
            SampleSpec(row, (0, member_index // 2), (-1) ** member_index)
            for member_index in range(self.member_count)
            for row in rows
        ]
        return self.generate(network, batch, members, conditioning).unflatten(0, (self.member_count, -1))

    def generate(
        self, network: ForwardFunction, batch: Batch, members: Sequence[SampleSpec], conditioning: Tensor | None
    ) -> Tensor:
        """Generate one field per member. `conditioning` has the target's shape, with NaN in the cells to generate."""
        if conditioning is None:
            shape = len(batch.known), *self.scale.shape[:2], *batch.known.shape[-2:]
            conditioning = self.scale.new_full(shape, torch.nan)
        batch_size = max(1, SAMPLING_BATCH_CELLS * (1 if conditioning.is_cpu else 16) // self.unobserved_mask.shape[1])
        member_batches = (members[start : start + batch_size] for start in range(0, len(members), batch_size))
        return torch.cat(
            [self._generate_batch(network, batch, member_batch, conditioning) for member_batch in member_batches]
        )

    def _generate_batch(
        self, network: ForwardFunction, batch: Batch, members: Sequence[SampleSpec], conditioning: Tensor
    ) -> Tensor:
        rows = [member.row for member in members]
        batch, conditioning = Batch(batch.history[rows], batch.known[rows], batch.static[rows]), conditioning[rows]
        streams = [(member.sign, np.random.default_rng(member.key)) for member in members]
        is_missing = self.unobserved_mask.view(conditioning.shape[2:]) & conditioning.isnan()
        scaled = conditioning / self.scale

        def sample_noise() -> Tensor:
            fields = [sign * stream.standard_normal(conditioning.shape[1:], np.float32) for sign, stream in streams]
            return torch.from_numpy(np.stack(fields)).to(conditioning.device)

        def denoise(mixture: Tensor, angle: float) -> Tensor:
            v = self._predict_v(network, batch, mixture, mixture.new_full((len(rows),), angle), scaled, is_missing)
            return v.masked_fill(is_missing, 0)  # untrained cells remain white noise

        generated = self.process.generate(denoise, sample_noise) * self.scale
        return torch.where(conditioning.isnan(), generated, conditioning)

    def _compute_denoising_loss(
        self, network: ForwardFunction, batch: Batch, target: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        data, device = target / self.scale, target.device
        # Stratified noise levels reduce the gradient's variance.
        strata = torch.arange(len(target), device=device) / len(target)
        offset = torch.rand(1, generator=generator, device=device)
        angles, weights = self.process.compute_noise_levels((offset + strata) % 1)
        angle, weight = angles.view(-1, 1, 1, 1, 1), weights.sqrt().view(-1, 1, 1, 1, 1)
        noise = torch.randn(target.shape, generator=generator, device=device)
        is_visible = sample_conditioning_mask(target, self.imputation_fraction, generator)
        mixture, target_v = angle.cos() * data + angle.sin() * noise, angle.cos() * noise - angle.sin() * data
        v = self._predict_v(network, batch, mixture, angles, data.masked_fill(~is_visible, torch.nan), target.isnan())
        return compute_masked_mse(weight * v, weight * target_v.masked_fill(is_visible, torch.nan))

    def _predict_v(
        self,
        network: ForwardFunction,
        batch: Batch,
        mixture: Tensor,
        angles: Tensor,
        conditioning: Tensor,
        is_missing: Tensor,
    ) -> Tensor:
        is_visible = ~conditioning.isnan()
        channels = (
            conditioning.nan_to_num(),
            is_visible.float() - is_missing.float(),
            mixture.masked_fill(is_visible | is_missing, 0),
        )
        batch = replace(batch, known=torch.cat([batch.known, *channels], 2), noise_level=angles / (pi / 2))
        return network(batch).value / self.scale


def sample_conditioning_mask(target: Tensor, fraction: float, generator: torch.Generator | None) -> Tensor:
    """Return a random mask of the target cells that are observed, which is nonempty in `fraction` of the windows.

    Hidden regions vary in size and coverage, like clouds. Some steps are entirely hidden and some entirely observed.
    In half of the windows, all target variables share one mask.
    """

    def sample_uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=target.device)

    window_count, lead_count, target_count, *grid = target.shape
    patch_size = max(2, *grid) ** (0.8 * sample_uniform(1).item())
    coarse = sample_uniform(window_count, lead_count * target_count, *(ceil(side / patch_size) + 1 for side in grid))
    random_field = functional.interpolate(coarse, grid, mode="bilinear", align_corners=True).view(target.shape)
    is_visible = random_field > 1.1 * sample_uniform(window_count, lead_count, target_count, 1, 1) - 0.1
    is_visible &= sample_uniform(window_count, lead_count, target_count, 1, 1) > 0.1
    is_visible = torch.where(sample_uniform(window_count, 1, 1, 1, 1) < 0.5, is_visible, is_visible[:, :, :1])
    return is_visible & (sample_uniform(window_count, 1, 1, 1, 1) < fraction)
