"""Earthformer's cuboid patterns, global vectors and decoder."""

from itertools import product

import pytest
import torch
from support.networks import build_network, make_batch, make_shapes
from support.receptive_field import compute_receptive_field, make_box_mask

from fieldcast.nn.networks.transformer.earthformer import EarthformerSettings

AXES, ALL = (3, 6, 5), slice(None)


def build_blocks(pattern, cuboid):
    return EarthformerSettings(width=4, heads=2, pattern=pattern, cuboid=cuboid).build_cuboid_blocks(3, 0, 0)


def compute_attention(query, key, value, bias=0):
    """Compute attention with two heads of two channels on (token, width) tensors."""
    query, key, value = (tensor.view(-1, 2, 2).transpose(0, 1) for tensor in (query, key, value))
    return ((query @ key.mT / 2**0.5 + bias).softmax(-1) @ value).transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("pattern", "cuboid", "spans"),
    [
        ("axial", 8, [(1, ALL, 3), (1, 4, ALL)]),
        ("local-dilated", 3, [(1, slice(3, 6), slice(3, 5)), (1, slice(0, 6, 2), slice(1, 5, 2))]),
    ],
)
def test_cuboid_pattern_attends_along_time_then_two_spatial_decompositions(pattern, cuboid, spans):
    for block, span in zip(build_blocks(pattern, cuboid), [(ALL, 4, 3), *spans], strict=True):
        assert torch.equal(
            compute_receptive_field(block, torch.randn(1, *AXES, 4), (1, 4, 3)), make_box_mask(AXES, *span)
        )


@torch.no_grad()
def test_global_cuboid_block_matches_masked_attention():
    # This block is dilated, and padded along x.
    layer = build_network("earthformer", make_shapes(3), width=4, cuboid=3).encoder[0].blocks[2]
    block, tokens, vectors = layer.block, torch.randn(*AXES, 4), torch.randn(4, 4)
    block.attention.grouping.bias_table.zero_()
    cells = torch.tensor(list(product(*map(range, AXES))))
    cuboid_ids = cells % torch.tensor([3, 2, 2])
    allowed = torch.cat([(cuboid_ids == cuboid_ids[:, None]).all(-1), torch.ones(len(cells), 4)], 1)
    query, *local_key_value = block.attention.qkv_projection(block.norm(tokens.view(-1, 4))).chunk(3, -1)
    global_key_value = layer.key_value_projection(layer.norm(vectors)).chunk(2, -1)
    key, value = map(torch.cat, zip(local_key_value, global_key_value, strict=True))
    local_output = compute_attention(query, key, value, allowed.log())
    global_output = compute_attention(layer.query_projection(layer.norm(vectors)), key, value)
    mixed = tokens + block.attention.output_projection(local_output).view_as(tokens)
    updated = vectors + layer.output_projection(global_output)
    expected = (mixed + block.feed_forward(mixed))[None], updated[None]
    torch.testing.assert_close(layer(tokens[None], vectors[None]), expected)


def test_distant_cuboids_interact_only_through_global_vectors():
    stage = build_network("earthformer", make_shapes(3), width=4, pattern="axial", cuboid=2, depths=(1,)).encoder[0]

    def get_dependency_mask():
        return compute_receptive_field(
            lambda tokens: stage(tokens, torch.randn(1, 4, 4))[0], torch.randn(1, *AXES, 4), (0, 0, 0)
        )

    assert get_dependency_mask().all()
    for block in stage.blocks[:-1]:
        block.output_projection.weight.data.zero_()
    assert torch.equal(get_dependency_mask(), make_box_mask(AXES, ALL, slice(2), slice(2)))


def test_decoder_cross_attention_spans_history_of_one_location():
    cross_attention = build_network("earthformer", make_shapes(3), width=4).decoder[-1].cross_attention_blocks[0]
    leads = torch.randn(1, 2, 6, 5, 4)
    dependency_mask = compute_receptive_field(
        lambda memory: cross_attention(leads, memory), torch.randn(1, *AXES, 4), (1, 4, 3)
    )
    assert torch.equal(dependency_mask, make_box_mask(AXES, ALL, 4, 3))


def test_decoder_reads_encoder_stages_from_coarse_to_fine():
    network, encoded, decoded = build_network("earthformer", make_shapes(), width=4), [], []
    for encoder, decoder in zip(network.encoder, network.decoder, strict=True):
        encoder.register_forward_hook(lambda _, inputs, outputs: encoded.append(outputs[0]))
        decoder.register_forward_hook(lambda _, inputs, output: decoded.append((inputs[1], output.shape[1:])))
    network(make_batch(make_shapes()))
    memories, shapes = zip(*decoded, strict=True)
    assert shapes == ((3, 2, 3, 8), (3, 4, 6, 4))
    torch.testing.assert_close(memories, encoded[::-1])
