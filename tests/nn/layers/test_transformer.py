"""Compare the attention layers with torch's masked full attention."""

from itertools import product
from math import inf, prod

import pytest
import torch
from torch import nn

from fieldcast.nn.layers.transformer import (
    AxialGrouping,
    CrossAttention,
    FeedForward,
    SelfAttention,
    TokenGrouping,
    TransformerBlock,
    WindowGrouping,
    compute_attention,
)


def build_reference_attention(attention):
    reference = nn.MultiheadAttention(attention.output_projection.in_features, attention.heads, batch_first=True)
    reference.in_proj_weight, reference.in_proj_bias = attention.qkv_projection.weight, attention.qkv_projection.bias
    reference.out_proj = attention.output_projection
    return reference


def compute_pairwise_bias(windows, axes):
    """Return the (head, query, key) bias over the full grid, without rolling or padding."""
    table = windows.bias_table.unflatten(1, [2 * side - 1 for side in windows.size])
    cells = list(product(*map(range, axes)))
    shifts = [side // 2 if windows.shifted and n > side else 0 for side, n in zip(windows.size, axes, strict=True)]
    window_ids = (torch.tensor(cells) - torch.tensor(shifts)) // torch.tensor(windows.size)
    bias = torch.full((len(table), len(cells), len(cells)), -inf)
    for query, key in (window_ids == window_ids[:, None]).all(2).nonzero().tolist():
        offset = (k - q + side - 1 for q, k, side in zip(cells[query], cells[key], windows.size, strict=True))
        bias[:, query, key] = table[:, *offset]
    return bias


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    ("axes", "size"),
    [((8, 8), (4, 4)), ((5, 7), (4, 3)), ((2, 9), (4, 4)), ((1, 1), (2, 2)), ((11,), (4,)), ((3, 4, 5), (2, 3, 4))],
)
@torch.no_grad()
def test_window_attention_matches_masked_full_attention(axes, size, shifted):
    windows = WindowGrouping(size, 2, shifted=shifted)
    windows.bias_table.normal_()
    attention, tokens = SelfAttention(6, 2, windows), torch.randn(3, *axes, 6)
    flat, mask = tokens.reshape(3, prod(axes), 6), compute_pairwise_bias(windows, axes).repeat(3, 1, 1)
    expected = build_reference_attention(attention)(flat, flat, flat, attn_mask=mask)[0]
    torch.testing.assert_close(attention(tokens), expected.view_as(tokens))


def test_locality_biases_heads_toward_distinct_neighbors():
    center = WindowGrouping((3, 3), 4, locality=2).compute_bias((3, 3))[0, :, 4]
    assert sorted(center.argmax(1).tolist()) == [1, 3, 5, 7]


def test_window_padding_keeps_bfloat16_gradients_finite():
    block = TransformerBlock(8, 2, WindowGrouping((4, 4), 2, shifted=True), FeedForward(8))
    with torch.autocast("cpu", torch.bfloat16):
        block(torch.randn(2, 5, 6, 8)).square().sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in block.parameters())


def test_transformer_block_matches_torch_pre_norm_layer():
    block, tokens = TransformerBlock(8, 2, TokenGrouping(), FeedForward(8, 2)), torch.randn(3, 4, 5, 8)
    reference = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=True)
    reference.self_attn = build_reference_attention(block.attention)
    reference.linear1, reference.linear2 = block.feed_forward[1].up_projection, block.feed_forward[1].down_projection
    torch.testing.assert_close(block(tokens), reference(tokens.flatten(1, 2)).view_as(tokens))


def test_drop_path_skips_entire_samples_only_in_training():
    block, tokens = TransformerBlock(4, 1, TokenGrouping(), FeedForward(4), drop_path=0.5), torch.randn(400, 3, 4)
    assert (block(tokens) == tokens).flatten(1).all(1).float().mean() == pytest.approx(0.25, abs=0.08)
    assert (block.eval()(tokens) != tokens).flatten(1).any(1).all()


@pytest.mark.parametrize("along", [(0,), (1,), (2,), (1, 2), (2, 0), (0, 1, 2)])
def test_axial_attention_matches_masked_full_attention(along):
    attention, tokens = SelfAttention(6, 2, AxialGrouping(*along)), torch.randn(3, 2, 3, 4, 6)
    others = torch.tensor(list(product(range(2), range(3), range(4))))[:, sorted({0, 1, 2} - set(along))]
    flat = tokens.flatten(1, 3)
    expected = build_reference_attention(attention)(flat, flat, flat, attn_mask=(others != others[:, None]).any(2))[0]
    torch.testing.assert_close(attention(tokens), expected.view_as(tokens))


@pytest.mark.parametrize("has_bias", [False, True])
def test_cross_attention_matches_torch_per_group(has_bias):
    attention, tokens, others = CrossAttention(6, 2, 4), torch.randn(3, 2, 5, 6), torch.randn(3, 2, 7, 4)
    reference, bias = nn.MultiheadAttention(6, 2, kdim=4, vdim=4, batch_first=True), torch.randn(2, 2, 5, 7)
    reference.q_proj_weight, reference.out_proj = attention.query_projection.weight, attention.output_projection
    reference.k_proj_weight, reference.v_proj_weight = map(nn.Parameter, attention.key_value_projection.weight.chunk(2))
    reference.in_proj_bias = nn.Parameter(
        torch.cat([attention.query_projection.bias, attention.key_value_projection.bias])
    )
    mask, keys = bias.flatten(0, 1).repeat(3, 1, 1) if has_bias else None, others.flatten(0, 1)
    expected = reference(tokens.flatten(0, 1), keys, keys, attn_mask=mask)[0]
    torch.testing.assert_close(attention(tokens, others, bias if has_bias else None), expected.view_as(tokens))


@pytest.mark.parametrize("has_bias", [False, True])
def test_attention_bfloat16_matches_float32_values_and_gradients(has_bias):
    parts = [torch.randn(3, 2, tokens, 16, requires_grad=True) for tokens in (5, 7, 7)]
    biases = [torch.randn(2, 2, 5, 7).index_fill(3, torch.tensor(1), -inf).requires_grad_()] if has_bias else []
    results, direction = [], torch.randn(3, 2, 5, 16)
    for dtype in (torch.bfloat16, torch.float32):
        value = compute_attention(*(part.to(dtype) for part in parts), 2, *biases).float()
        results.append([value, *torch.autograd.grad(value, parts + biases, direction)])
    torch.testing.assert_close(*results, atol=0.04, rtol=0.03)


@pytest.mark.parametrize(("samples", "groups", "has_bias"), [(3, 30_000, False), (3, 10, True), (2, 40_000, True)])
def test_attention_respects_cuda_launch_limit(samples, groups, has_bias, monkeypatch):
    kernel, launch_sizes = nn.functional.scaled_dot_product_attention, []

    def record_launch(query, *args, **options):
        launch_sizes.append(query.shape[:2].numel())
        return kernel(query, *args, **options)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", record_launch)
    query, key, value = torch.randn(3, samples, groups, 2, 2)
    bias = torch.randn(groups, 2, 2, 2) if has_bias else torch.zeros(groups, 2, 2, 2)
    scores = torch.einsum("bgqh,bgkh->bghqk", query, key) + bias
    expected = torch.einsum("bghqk,bgkh->bgqh", scores.softmax(-1), value)
    torch.testing.assert_close(compute_attention(query, key, value, 2, bias if has_bias else None), expected)
    assert max(launch_sizes) < 2**16
