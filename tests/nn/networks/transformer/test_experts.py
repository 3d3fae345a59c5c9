"""Routing and load balancing of the mixture of experts."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from support.fields import fit_quickly, make_temperature
from support.networks import build_network, make_batch, make_shapes

import fieldcast as fc
from fieldcast.forecasters.registry import MODELS
from fieldcast.nn.layers.transformer import FeedForward, MixtureOfExperts

TRANSFORMERS = [name for name, spec in MODELS.items() if spec.family == "transformer"]


def build_experts(count=4, active=2):
    return MixtureOfExperts(6, partial(FeedForward, 6, 2), count, active)


@pytest.mark.parametrize("active", [1, 2, 9])
def test_experts_match_masked_dense_mixture(active):
    experts, tokens = build_experts(active=active), torch.randn(3, 5, 2, 6, requires_grad=True)
    probabilities = experts.router(tokens).softmax(-1)
    ranks = (probabilities[..., None, :] > probabilities[..., None]).sum(-1)
    all_outputs = torch.stack([expert(tokens) for expert in experts.experts], -1)
    sparse, dense = experts(tokens), (all_outputs * (probabilities * (ranks < active))[..., None, :]).sum(-1)
    torch.testing.assert_close(sparse, dense)
    gradients = (
        torch.autograd.grad(output.square().sum(), [tokens, *experts.parameters()]) for output in (sparse, dense)
    )
    torch.testing.assert_close(*gradients)


def count_tokens_per_expert(experts, tokens):
    """Return the number of tokens that each expert processes."""
    token_counts = []
    hooks = [
        expert.register_forward_pre_hook(lambda _, inputs: token_counts.append(len(inputs[0])))
        for expert in experts.experts
    ]
    experts(tokens)
    for hook in hooks:
        hook.remove()
    return token_counts


def test_experts_token_load_is_independent_of_expert_count():
    assert sum(count_tokens_per_expert(build_experts(16), torch.randn(5, 10, 6))) == 2 * 50


def test_balance_loss_equalizes_expert_load():
    experts, tokens = build_experts(active=1), torch.randn(400, 6) + 3
    assert min(count_tokens_per_expert(experts, tokens)) < 10
    assert experts.load_balancing_loss > 1.5
    optimizer = torch.optim.Adam(experts.router.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        experts(tokens)
        experts.load_balancing_loss.backward()
        optimizer.step()
    assert count_tokens_per_expert(experts, tokens) == pytest.approx([100] * 4, abs=25)
    assert experts.load_balancing_loss.item() == pytest.approx(1, abs=0.05)


def test_experts_output_is_independent_of_other_tokens():
    experts, token = build_experts(), torch.randn(1, 1, 6)
    torch.testing.assert_close(experts(token.expand(50, 3, 6)), experts(token).expand(50, 3, 6))


def test_transformer_returns_weighted_balance_loss_only_in_training():
    network, batch = build_network("timesformer", make_shapes(), experts=4, balance_loss=0.5), make_batch(make_shapes())
    loss = network(batch).losses["balance"]
    assert loss.item() == pytest.approx(0.5, rel=0.3)
    loss.backward()
    assert all(module.router.weight.grad.any() for module in network.modules() if isinstance(module, MixtureOfExperts))
    assert not deepcopy(network).eval()(batch).losses


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_every_transformer_fits_saves_and_loads_with_experts(name, tmp_path):
    data, options = make_temperature(60, (6, 7)), {"baseline": None, "validation": 0, "max_steps": 3}
    model = fit_quickly(data, name, experts=4, **options)
    assert model.n_parameters > fit_quickly(data, name, **options).n_parameters
    model.save(tmp_path / "model.fieldcast")
    forecast = model.predict(data)["t2m"]
    assert np.isfinite(forecast).all()
    np.testing.assert_array_equal(fc.load(tmp_path / "model.fieldcast").predict(data)["t2m"], forecast)
