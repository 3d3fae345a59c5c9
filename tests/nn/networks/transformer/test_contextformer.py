"""Contextformer's spatial reduction attention and receptive fields."""

from dataclasses import replace

import torch
from support.networks import build_network, make_batch, make_shapes
from support.receptive_field import compute_receptive_field, make_box_mask
from torch.nn import functional

ALL = slice(None)


def build_narrow_network(shapes, preset="auto"):
    return build_network("contextformer", shapes, preset, width=8, encoder_width=4)


@torch.no_grad()
def test_spatial_reduction_attention_uses_downsampled_keys_and_values():
    layer, frame = build_narrow_network(make_shapes(), "paper").encoder.stages[0][1].attention, torch.randn(16, 24, 4)
    convolution, attention = layer.reduce[0][1], layer.attention
    reduced = functional.conv2d(frame.permute(2, 0, 1), convolution.weight, convolution.bias, stride=8)
    key, value = attention.key_value_projection(functional.layer_norm(reduced.flatten(1).T, (4,))).chunk(2, -1)
    assert len(key) == 2 * 3
    expected = attention.output_projection((attention.query_projection(frame) @ key.T / 2).softmax(-1) @ value)
    torch.testing.assert_close(layer(frame[None, None])[0, 0], expected)


def test_contextformer_encoder_spans_one_frame_and_temporal_blocks_one_series():
    network, axes = build_narrow_network(make_shapes()), (3, 8, 12)
    assert torch.equal(
        compute_receptive_field(network.encoder, torch.randn(1, *axes, 4), (1, 2, 3)), make_box_mask(axes, 1)
    )
    assert torch.equal(
        compute_receptive_field(network.temporal, torch.randn(1, *axes, 8), (1, 2, 3)), make_box_mask(axes, ALL, 2, 3)
    )


def test_masked_token_encodes_known_inputs_of_its_lead():
    shapes = make_shapes(known=2)
    network, batch = build_narrow_network(shapes), make_batch(shapes, 1)

    def compute_forecast(known):
        return network(replace(batch, known=known.movedim(-1, 2))).value.movedim(2, -1)

    known, axes, patch = batch.known.movedim(2, -1), (3, 8, 12), (slice(2, 4), slice(4, 6))
    assert torch.equal(compute_receptive_field(compute_forecast, known, (1, 3, 4)), make_box_mask(axes, ALL, *patch))
    network.temporal = torch.nn.Identity()
    assert torch.equal(compute_receptive_field(compute_forecast, known, (1, 3, 4)), make_box_mask(axes, 1, *patch))
