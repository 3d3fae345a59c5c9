"""Video Swin's windows, position bias and patch merging."""

import torch
from support.networks import build_network, make_shapes
from support.receptive_field import compute_receptive_field, make_box_mask

AXES = (6, 12, 12)


def build_stages():
    return build_network("video-swin", make_shapes(), width=4, window=(2, 4, 4), locality=0).pyramid.stages


def test_receptive_field_covers_window_and_overlapping_shifted_windows():
    stage, tokens = build_stages()[0], torch.randn(1, *AXES, 4)
    assert torch.equal(
        compute_receptive_field(stage[:2], tokens, (1, 3, 0)), make_box_mask(AXES, slice(2), slice(4), slice(4))
    )
    assert torch.equal(
        compute_receptive_field(stage, tokens, (1, 3, 0)), make_box_mask(AXES, slice(4), slice(8), slice(4))
    )


def test_attention_bias_selects_relative_space_time_position():
    attention, tokens = build_stages()[0][1].attention, torch.randn(1, *AXES, 4)
    attention.grouping.bias_table.data.view(-1, 3, 7, 7)[:, 1 - 1, 3 + 2, 3 - 1] = 1000
    assert compute_receptive_field(attention, tokens, (3, 5, 6)).nonzero().tolist() == [[2, 7, 5]]


def test_patch_merging_combines_four_tokens_of_one_step():
    merge, tokens = build_stages()[1][0], torch.randn(1, *AXES, 4)
    assert merge(tokens).shape == (1, 6, 6, 6, 8)
    assert torch.equal(
        compute_receptive_field(merge, tokens, (3, 1, 2)), make_box_mask(AXES, 3, slice(2, 4), slice(4, 6))
    )
