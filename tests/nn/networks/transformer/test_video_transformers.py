"""Compare TimeSformer, ViViT, MTV and PredFormer with masked attention over all tokens."""

from dataclasses import replace

import pytest
import torch
from support.fields import fit_quickly, make_temperature
from support.networks import build_network, make_batch, make_shapes
from torch.nn import functional

import fieldcast as fc
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.transformer.mtv import CrossViewAttention

VIVIT_VARIANTS = ["joint", "encoder", "self-attention", "dot-product"]
NETWORKS = [
    *((name, {}) for name in ("timesformer", "mtv", "predformer")),
    *(("vivit", {"variant": variant}) for variant in VIVIT_VARIANTS),
    ("mtv", {"views": 3, "layers": 2, "tubelet": 1}),
    ("predformer", {"framewise": True, "experts": 3}),
]
parametrize_networks = pytest.mark.parametrize(("name", "settings"), NETWORKS)

AXES = (3, 2, 4)
STEP_INDEX, LOCATION_INDEX = torch.arange(24) // 8, torch.arange(24) % 8
MASKS = {
    "t": LOCATION_INDEX[:, None] == LOCATION_INDEX,
    "s": STEP_INDEX[:, None] == STEP_INDEX,
    "a": torch.ones(24, 24, dtype=torch.bool),
}


def compute_masked_attention(projected, heads, mask):
    query, key, value = projected.flatten(1, 3).unflatten(-1, (3, heads, -1)).unbind(2)
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    weights = scores.masked_fill(~MASKS[mask], -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, value).flatten(2).unflatten(1, AXES)


def apply_attention(attention, tokens, mask):
    return attention.output_projection(
        compute_masked_attention(attention.qkv_projection(tokens), attention.heads, mask)
    )


def apply_block(block, tokens, mask):
    tokens = tokens + apply_attention(block.attention, block.norm(tokens), mask)
    return tokens + block.feed_forward(tokens)


@pytest.fixture
def tokens():
    return torch.randn(2, *AXES, 32)


def test_timesformer_attends_along_time_then_space(tokens):
    blocks, expected = build_network("timesformer", make_shapes()).blocks, tokens
    for divided in blocks:
        attention, linear = divided.first
        expected = apply_block(
            divided.block, expected + linear(apply_attention(attention, divided.norm(expected), "t")), "s"
        )
    torch.testing.assert_close(blocks(tokens), expected)


def test_joint_vivit_attends_to_every_token(tokens):
    first, second = blocks = build_network("vivit", make_shapes(), variant="joint").blocks
    torch.testing.assert_close(blocks(tokens), apply_block(second, apply_block(first, tokens, "a"), "a"))


def test_factorized_encoder_applies_spatial_layers_before_temporal(tokens):
    first, second, norm, last = blocks = build_network("vivit", make_shapes(), variant="encoder").blocks
    expected = apply_block(last, norm(apply_block(second, apply_block(first, tokens, "s"), "s")), "t")
    torch.testing.assert_close(blocks(tokens), expected)


def test_factorized_self_attention_applies_space_then_time_per_layer(tokens):
    divided = build_network("vivit", make_shapes(), variant="self-attention").blocks[0]
    expected = apply_block(divided.block, tokens + apply_attention(divided.first, divided.norm(tokens), "s"), "t")
    torch.testing.assert_close(divided(tokens), expected)


def test_factorized_dot_product_splits_heads_between_space_and_time(tokens):
    attention = build_network("vivit", make_shapes(), variant="dot-product", heads=4).blocks[0].attention
    in_space, in_time = attention.qkv_projection(tokens).chunk(2, -1)
    expected = attention.output_projection(
        torch.cat([compute_masked_attention(in_space, 2, "s"), compute_masked_attention(in_time, 2, "t")], -1)
    )
    torch.testing.assert_close(attention(tokens), expected)


def test_factorized_dot_product_rejects_odd_head_count():
    with pytest.raises(fc.FieldcastError, match="heads=1 should be even"):
        build_network("vivit", make_shapes(), variant="dot-product", heads=1)


def get_steps_per_token(embedding, shapes):
    """Return, for each token along time, the history steps that it depends on."""
    batch = make_batch(shapes, 1)
    jacobian = torch.func.jacrev(lambda history: embedding(replace(batch, history=history)).sum((0, 2, 3, 4)))
    return [row.nonzero().flatten().tolist() for row in jacobian(batch.history).abs().sum((1, 3, 4, 5))]


def test_tubelets_align_to_latest_step():
    embedding = build_network("vivit", make_shapes(5)).embedding
    assert get_steps_per_token(embedding, make_shapes(5)) == [[0], [1, 2], [3, 4]]


def test_mtv_coarser_views_have_longer_tubelets_and_fewer_channels():
    embeddings = build_network("mtv", make_shapes(5), views=3, tubelet=1).embeddings
    spans = [[[0], [1], [2], [3], [4]], [[0], [1, 2], [3, 4]], [[0], [1, 2, 3, 4]]]
    assert [get_steps_per_token(embedding, make_shapes(5)) for embedding in embeddings] == spans
    assert [embedding(make_batch(make_shapes(5))).shape[-1] for embedding in embeddings] == [32, 16, 8]


def test_cross_view_attention_reads_fine_tokens_of_same_steps():
    fuse, coarse = CrossViewAttention(4, 2, 8), torch.randn(1, 3, 2, 2, 4)
    jacobian = torch.autograd.functional.jacobian(
        lambda fine: fuse(coarse, fine)[0, :, 0, 0, 0], torch.randn(1, 5, 2, 2, 8)
    )
    spans = torch.tensor([[1, 0, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 0, 1, 1]], dtype=torch.bool)
    assert (jacobian[:, 0].any(-1) == spans[..., None, None]).all()


def test_mtv_fuses_fine_to_coarse_then_applies_global_encoder():
    shapes = make_shapes(3, grid=(4, 8))
    network, batch = build_network("mtv", shapes, tubelet=1, layers=3), make_batch(shapes)
    fine, coarse = (embedding(batch) for embedding in network.embeddings)
    for layer in range(3):
        if layer > 0:
            coarse = network.fusions[str(layer)][0](coarse, fine)
        fine, coarse = apply_block(network.views[0][layer], fine, "s"), network.views[1][layer](coarse)
    both = torch.cat([network.norms[0](fine), network.norms[1](coarse)[:, [0, 1, 1]]], -1)
    block, norm = network.global_encoder
    torch.testing.assert_close(network(batch).value, network.head(norm(apply_block(block, both, "t"))))


@pytest.mark.parametrize(
    ("variant", "masks"), [("tsst", "tssttsst"), ("sts", "stssts"), ("ts", "tsts"), ("fac-st", "sstt"), ("full", "aa")]
)
def test_predformer_interleaves_gated_blocks(tokens, variant, masks):
    network, expected = build_network("predformer", make_shapes(), variant=variant, layers=2), tokens
    for block, mask in zip(network.blocks[::2], masks, strict=True):
        expected = expected + apply_attention(block.attention, block.norm(expected), mask)
        norm, gated = block.feed_forward
        gate, value = gated.up_projection(norm(expected)).chunk(2, -1)
        expected = functional.layer_norm(expected + gated.down_projection(gate * gate.sigmoid() * value), (32,))
    torch.testing.assert_close(network.norm(network.blocks(tokens)), expected)


def test_framewise_predformer_decodes_lead_from_matching_step(tokens):
    head = build_network("predformer", make_shapes(3, 3), framewise=True).head
    torch.testing.assert_close(head(tokens.flip(1)), head(tokens).flip(1))


@pytest.mark.parametrize(
    ("name", "millions"), [("predformer", 33.7), ("timesformer", 121.4), ("vivit", 115.1), ("mtv", 310)]
)
def test_video_transformers_match_published_sizes(name, millions):
    with torch.device("meta"):
        network = build_network(name, Shapes(10, 10, 1, 1, (64, 64)), "paper")
    # The classifiers' counts have no forecasting head.
    counted_parameters = [
        parameter for key, parameter in network.named_parameters() if name == "predformer" or not key.startswith("head")
    ]
    assert sum(parameter.numel() for parameter in counted_parameters) == pytest.approx(millions * 1e6, rel=0.05)


@parametrize_networks
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("history", "horizon", "grid"), [(1, 1, (2, 2)), (5, 2, (2, 30)), (2, 7, (6, 4))])
def test_forecast_has_expected_shape_for_any_input_shape(name, settings, device, history, horizon, grid):
    shapes = Shapes(history, horizon, 3, 2, grid, known=2, static=1)
    with torch.device(device):
        assert build_network(name, shapes, **settings)(make_batch(shapes)).value.shape == (3, horizon, 2, *grid)


@parametrize_networks
def test_parameters_get_bfloat16_gradients_and_zero_head_forecasts_zero(name, settings):
    shapes = make_shapes(4, 4, known=1, static=2)
    network, batch = build_network(name, shapes, **settings).to(memory_format=torch.channels_last), make_batch(shapes)
    with torch.autocast("cpu", torch.bfloat16):
        value = network(batch).value
    value.square().sum().backward()
    assert value.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in network.parameters())
    for parameter in network.head.parameters():
        torch.nn.init.zeros_(parameter)
    assert not network(batch).value.any()


def test_joint_attention_on_large_grid_is_rejected_before_training():
    options = {"variant": "joint", "patch": 1, "tubelet": 1, "experts": 2, "baseline": None, "tile": None}
    with pytest.raises(fc.FieldcastError, match=r"would need [\d,.]+ GiB(.|\n)*Set patch="):
        fit_quickly(make_temperature(30, (400, 400)), "vivit", **options)


def test_default_heads_adapt_to_width_and_explicit_heads_are_validated():
    assert build_network("vivit", make_shapes(), "paper", width=16, layers=1).blocks[0].attention.heads == 4
    with pytest.raises(fc.FieldcastError, match="width=16 should be a multiple of heads=12"):
        build_network("vivit", make_shapes(), "paper", width=16, heads=12)


def test_stochastic_depth_increases_with_layer_index():
    blocks = build_network("timesformer", make_shapes(), layers=3, drop_path=0.2).blocks
    assert [divided_block.block.drop_path for divided_block in blocks] == pytest.approx([0, 0.1, 0.2])
