"""Schedules and samplers against exact results, with the ideal denoiser of Gaussian data."""

from math import cos, sin

import numpy as np
import pytest
import torch
from scipy.stats import norm

from fieldcast.nn.denoising import DenoisingObjective, Diffusion, FlowMatching, sample_conditioning_mask
from fieldcast.nn.network import Batch, Prediction

MEAN = torch.tensor([1.0, -0.5], dtype=torch.float64)
COVARIANCE = torch.tensor([[1.0, 0.4], [0.4, 0.25]], dtype=torch.float64)


def denoise_exactly(mixture, angle):
    covariance = cos(angle) ** 2 * COVARIANCE + sin(angle) ** 2 * torch.eye(2)
    whitened = torch.linalg.solve(covariance, (mixture - cos(angle) * MEAN).T).T
    data, noise = MEAN + cos(angle) * whitened @ COVARIANCE, sin(angle) * whitened
    return cos(angle) * noise - sin(angle) * data


def make_noise_sampler(count):
    generator = torch.Generator().manual_seed(0)
    return lambda: torch.randn(count, 2, generator=generator, dtype=torch.float64)


@pytest.mark.parametrize(
    ("process", "tolerance"),
    [
        (Diffusion(sampler="ddpm"), 0.04),
        (Diffusion(sampler="ddpm", noise_schedule="linear"), 0.04),
        (Diffusion(sampling_steps=500), 0.04),
        (Diffusion(sampling_steps=20), 0.15),
        (FlowMatching(sampler="euler", sampling_steps=500), 0.04),
        (FlowMatching(), 0.04),
    ],
)
def test_samplers_reproduce_a_gaussian(process, tolerance):
    angles = []

    def denoise_and_record(mixture, angle):
        angles.append(angle)
        return denoise_exactly(mixture, angle)

    samples = process.generate(denoise_and_record, make_noise_sampler(20_000))
    np.testing.assert_allclose(samples.mean(0), MEAN, atol=0.03)
    np.testing.assert_allclose(samples.T.cov(), COVARIANCE, rtol=tolerance)
    assert len(angles) == process.forward_pass_count


@pytest.mark.parametrize("process", [Diffusion(sampling_steps=1000), FlowMatching(sampling_steps=50)])
def test_deterministic_samplers_follow_the_exact_flow(process):
    """For Gaussian data, the exact flow multiplies the noise by the symmetric square root of the covariance."""
    values, vectors = torch.linalg.eigh(COVARIANCE)
    exact = MEAN + make_noise_sampler(50)() @ (vectors * values.sqrt()) @ vectors.T
    np.testing.assert_allclose(process.generate(denoise_exactly, make_noise_sampler(50)), exact, atol=0.01)


def test_ddpm_matches_published_algorithm_2():
    betas, noise = np.linspace(1e-4, 0.02, 1000), make_noise_sampler(5)
    alpha_bars, x = np.cumprod([1, *(1 - betas)]), noise()
    for t in range(1000, 0, -1):
        angle, beta = np.arccos(alpha_bars[t] ** 0.5), betas[t - 1]
        epsilon = sin(angle) * x + cos(angle) * denoise_exactly(x, angle)
        x = (x - beta / (1 - alpha_bars[t]) ** 0.5 * epsilon) / (1 - beta) ** 0.5
        x = x + (beta * (1 - alpha_bars[t - 1]) / (1 - alpha_bars[t])) ** 0.5 * noise()
    samples = Diffusion(sampler="ddpm", noise_schedule="linear").generate(denoise_exactly, make_noise_sampler(5))
    np.testing.assert_allclose(samples, x, atol=1e-8)


def test_noise_schedules_match_published_values():
    assert Diffusion(noise_schedule="linear").alpha_bar[[0, 1, -1]] == pytest.approx([1, 0.9999, 4.036e-5], rel=1e-3)
    assert Diffusion().alpha_bar[500] == pytest.approx(0.4938, abs=1e-4)


@pytest.mark.parametrize(
    ("process", "expected_loss"),
    [(Diffusion(), 1), (Diffusion(weighting="noise"), 0.496), (FlowMatching(), np.pi / 2)],
)
def test_loss_on_white_noise_equals_known_minimum(process, expected_loss):
    """The optimum is v = 0. The losses are the level means of 1, alpha bar, and 1 / (t**2 + (1 - t)**2)."""
    target = 3 * torch.tensor(norm.rvs(size=(500, 1, 1, 8, 8), random_state=0), dtype=torch.float32)
    target[:, :, :, 0] = torch.nan
    objective = DenoisingObjective(process, torch.full((1, 1, 1, 1), 3.0), torch.zeros(1, 64, dtype=torch.bool), 2, 0)

    def predict_zeros(batch):
        assert batch.known.isfinite().all()
        return Prediction(torch.zeros_like(target))

    batch = Batch(target[:, :, :0], target[:, :, :0], target[:, 0, :0], origins=np.arange(500))
    score = objective.compute_validation_loss(predict_zeros, batch, target)
    assert score == pytest.approx(expected_loss, rel=0.02)
    assert objective.compute_validation_loss(predict_zeros, batch, target) == score


def test_conditioning_masks_range_from_empty_to_full():
    mask = sample_conditioning_mask(torch.zeros(2000, 2, 1, 8, 8), 0.3, torch.Generator().manual_seed(0))
    coverage = mask.float().mean((2, 3, 4))
    conditioned = coverage[coverage.sum(1) > 0]
    assert len(conditioned) == pytest.approx(600, rel=0.15)
    assert (conditioned == 0).sum() > 80
    assert (conditioned == 1).sum() > 80
    assert ((conditioned > 0.3) & (conditioned < 0.7)).sum() > 80
