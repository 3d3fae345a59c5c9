"""Properties shared by all four hierarchical transformers."""

import pytest
import torch
from support.networks import build_network, make_batch, make_shapes

from fieldcast.nn.layers.patches import Pyramid, build_downsampler
from fieldcast.nn.layers.transformer import FeedForward, MixtureOfExperts
from fieldcast.nn.network import Shapes

parametrize_networks = pytest.mark.parametrize("name", ["uniformer", "video-swin", "earthformer", "contextformer"])


def count_parameters_in_millions(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters()) / 1e6


def test_pyramid_decoder_combines_fine_and_enclosing_coarse_tokens():
    pyramid, tokens = Pyramid([torch.nn.Identity(), build_downsampler(4, 8)], [4, 8]), torch.randn(1, 2, 4, 6, 4)
    jacobian = torch.autograd.functional.jacobian(lambda inputs: pyramid(inputs)[0, 1, 3, 2].sum(), tokens)
    dependency_mask = jacobian[0].any(-1)
    assert dependency_mask.nonzero().tolist() == [[1, 2, 2], [1, 2, 3], [1, 3, 2], [1, 3, 3]]
    for parameter in pyramid.upsamplers.parameters():
        parameter.data.zero_()
    assert torch.equal(pyramid(tokens), tokens)


@pytest.mark.parametrize(
    ("name", "parts", "published"),
    [
        ("uniformer", ["embedding", "pyramid.stages"], 21.4),  # classifiers, which have no decoder
        ("video-swin", ["embedding", "pyramid.stages"], 28.2),
        ("earthformer", [""], 7.6),
        ("contextformer", [""], 6.1),
    ],
)
def test_paper_preset_matches_published_size_on_meta_device(name, parts, published):
    shapes = Shapes(10, 10, 1, 1, (64, 64))
    with torch.device("meta"):
        network = build_network(name, shapes, "paper")
        assert network(make_batch(shapes, 1)).value.shape == (1, 10, 1, 64, 64)
    assert count_parameters_in_millions(*map(network.get_submodule, parts)) == pytest.approx(published, rel=0.05)


@parametrize_networks
@pytest.mark.parametrize(("history", "horizon"), [(1, 1), (5, 2), (1, 3)])
def test_network_trains_in_bfloat16_on_different_grid(name, history, horizon):
    sizes = {"history": history, "horizon": horizon, "outputs": 2, "known": 2, "static": 1}
    network = build_network(name, make_shapes(**sizes), width=8)
    grid = (network.min_side, 5 * network.stride)
    batch = make_batch(make_shapes(**sizes, grid=grid), 2)
    with torch.autocast("cpu"):
        value = network(batch).value
    assert (value.shape, value.dtype) == ((2, horizon, 2, *grid), torch.float32)
    value.square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    for parameter in network.head.parameters():
        parameter.data.zero_()
    assert not network(batch).value.any()


@parametrize_networks
def test_experts_replace_every_feed_forward_layer(name):
    dense, sparse = (build_network(name, make_shapes(), width=8, experts=count) for count in (1, 3))
    layer_count = sum(isinstance(module, FeedForward) for module in dense.modules())
    assert sum(isinstance(module, MixtureOfExperts) for module in sparse.modules()) == layer_count > 0
    assert sparse(make_batch(make_shapes())).losses["balance"] > 0


def test_stochastic_depth_increases_linearly_across_stages():
    network = build_network("video-swin", make_shapes(), depths=(2, 2), drop_path=0.3)
    rates = [block.drop_path for stage in network.pyramid.stages for block in stage[1:]]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3])
