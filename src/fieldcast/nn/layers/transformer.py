"""Attention and transformer blocks. Tokens have shape (batch, *axes, width), with any number of axes."""

from collections.abc import Callable
from math import inf, prod

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from fieldcast.nn.ops.kernel import can_use_custom_kernels
from fieldcast.nn.ops.precision import disable_autocast

_MAX_EXPLICIT_ATTENTION_KEYS = 1024
"""Up to this many keys, CPU training stores the attention scores. With more, saving memory is worth the time."""

_MAX_HEADS_PER_LAUNCH = 2**16 - 1
"""Samples times heads. CUDA kernels map both to axes of their launch grid, and fail to launch with more."""


class FeedForward(nn.Module):
    """A two-layer MLP applied to each token. `gated` makes the first layer a SwiGLU (Shazeer, 2020)."""

    def __init__(self, width: int, ratio: float = 4, *, gated: bool = False) -> None:
        super().__init__()
        hidden, self.gated = max(1, round(ratio * width)), gated
        self.up_projection = nn.Linear(width, 2 * hidden if gated else hidden)
        self.down_projection = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.gated:
            return self.down_projection(functional.gelu(self.up_projection(tokens)))
        gate, value = self.up_projection(tokens).chunk(2, -1)
        return self.down_projection(functional.silu(gate) * value)


class MixtureOfExperts(nn.Module):
    """A sparse mixture (Shazeer et al., 2017): a router sends each token to its `active` most probable experts.

    Experts have no capacity limit, so no token is dropped or depends on its batch. In training, the network collects
    `load_balancing_loss` (Fedus et al., 2022), which is 1 for a uniform load. It includes padding tokens, since experts
    process them and other tokens attend to them.
    """

    def __init__(self, width: int, expert: Callable[[], nn.Module], count: int, active: int) -> None:
        super().__init__()
        self.router, self.active_count = nn.Linear(width, count, bias=False), min(active, count)
        self.experts = nn.ModuleList(expert() for _ in range(count))
        self.load_balancing_loss: Tensor | None = None

    def forward(self, tokens: Tensor) -> Tensor:
        flat = tokens.flatten(0, -2)
        with disable_autocast(flat):  # rounding would change the routing
            probabilities = self.router(flat.to(self.router.weight.dtype)).softmax(-1)
        weights, expert_indices = probabilities.topk(self.active_count)
        if flat.is_meta:  # only shapes are needed, and meta tensors have no values to route by
            return self.experts[0](flat.repeat(self.active_count, 1))[: len(flat)].view(tokens.shape)
        if torch.compiler.is_exporting():  # a graph's sizes are fixed, so every expert sees every token
            dense_weights = torch.zeros_like(probabilities).scatter(-1, expert_indices, weights)
            outputs = torch.stack([expert(flat) for expert in self.experts], -1)
            return (outputs * dense_weights[:, None]).sum(-1).view(tokens.shape)
        order = expert_indices.flatten().argsort(stable=True)
        loads = expert_indices.flatten().bincount(minlength=len(self.experts))
        if self.training:
            self.load_balancing_loss = len(self.experts) * (loads / len(order) * probabilities.mean(0)).sum()
        rows = order // self.active_count
        parts = flat.index_select(0, rows).split(loads.tolist())
        results = torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)])
        results = results * weights.flatten()[order, None]
        return results.new_zeros(flat.shape).index_add(0, rows, results).view(tokens.shape)


class TokenGrouping(nn.Module):
    """Partitions tokens into groups that attend internally. The base class puts all tokens of a sample in one group."""

    def split(self, tokens: Tensor) -> Tensor:
        """Reshape `tokens` to (batch, group, token, width)."""
        return tokens.flatten(1, -2)[:, None]

    def join(self, groups: Tensor, axes: tuple[int, ...]) -> Tensor:
        """Invert `split`."""
        return groups[:, 0].unflatten(1, axes)

    def compute_bias(self, axes: tuple[int, ...]) -> Tensor | None:
        """Return the additive attention bias, (group, head, query, key), or None."""
        return None


class AxialGrouping(TokenGrouping):
    """Groups the tokens that differ only along `axes`, counted from 0 after the batch axis."""

    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.source_axes, self.destination_axes = [axis + 1 for axis in axes], list(range(-1 - len(axes), -1))

    def split(self, tokens: Tensor) -> Tensor:
        moved = tokens.movedim(self.source_axes, self.destination_axes).flatten(self.destination_axes[0], -2)
        return moved.reshape(len(tokens), -1, *moved.shape[-2:])

    def join(self, groups: Tensor, axes: tuple[int, ...]) -> Tensor:
        other_sizes = [side for axis, side in enumerate(axes, 1) if axis not in self.source_axes]
        moved = groups.reshape(len(groups), *other_sizes, *(axes[axis - 1] for axis in self.source_axes), -1)
        return moved.movedim(self.destination_axes, self.source_axes)


class WindowGrouping(TokenGrouping):
    """Swin's attention windows (Liu et al., 2021) on any axes, with a learned relative position bias per head.

    `shifted` moves the windows by half their size. Windows split by an edge are computed together, and a mask separates
    their parts, as well as the padding of an axis that the window size does not divide. An axis that fits in one window
    is neither padded nor shifted.

    `dilated` spreads each window evenly over every axis, as in Earthformer (Gao et al., 2022). It disables `shifted`,
    which would have no effect.

    With `locality`, each head initially favors one of the nearest positions, like a convolution tap (d'Ascoli et al.,
    2021): its bias decreases by `locality` per squared step from that position.
    """

    def __init__(
        self, size: tuple[int, ...], heads: int, *, shifted: bool = False, dilated: bool = False, locality: float = 0
    ) -> None:
        super().__init__()
        self.size, self.shifted, self.dilated = size, shifted and not dilated, dilated
        offsets = _list_coordinates(tuple(2 * side - 1 for side in size)) - (torch.tensor(size) - 1)
        nearest = offsets.square().sum(1).argsort(stable=True).roll(-1)  # a token's own position comes last
        favored = offsets[nearest[torch.arange(heads) % len(nearest)]]
        distances = (offsets - favored[:, None]).square().sum(2)
        self.bias_table = nn.Parameter(0.02 * torch.randn(distances.shape) - locality * distances)  # (head, offset)

    def split(self, tokens: Tensor) -> Tensor:
        axes = tuple(tokens.shape[1:-1])
        window, counts, shifts = self._compute_layout(axes)
        margins = [count * side - length for count, side, length in zip(counts, window, axes, strict=True)]
        if any(margins):
            tokens = functional.pad(tokens, [0, 0, *(end for margin in margins[::-1] for end in (0, margin))])
        tokens = _roll_tokens(tokens, [-shift for shift in shifts])
        sides = _interleave_lists(window, counts) if self.dilated else _interleave_lists(counts, window)
        tokens = tokens.reshape(len(tokens), *sides, -1)
        return tokens.movedim(*self._get_count_axes()).reshape(len(tokens), prod(counts), prod(window), -1)

    def join(self, groups: Tensor, axes: tuple[int, ...]) -> Tensor:
        window, counts, shifts = self._compute_layout(axes)
        tokens = groups.reshape(len(groups), *counts, *window, -1).movedim(*self._get_count_axes()[::-1])
        tokens = tokens.reshape(len(groups), *map(prod, zip(counts, window, strict=True)), -1)
        return _roll_tokens(tokens, shifts)[:, *map(slice, axes)]

    def compute_bias(self, axes: tuple[int, ...]) -> Tensor:
        window, _, shifts = self._compute_layout(axes)
        device, offsets = self.bias_table.device, self.bias_table.shape[1]
        offset_indices = torch.arange(offsets, device=device).view([2 * side - 1 for side in self.size])
        positions = offset_indices[*map(slice, window)].flatten()
        relative = self.bias_table[:, positions - positions[:, None] + offsets // 2]
        # One bit for each axis along which a token wrapped around. Padding has region 0.
        regions = torch.ones(axes, dtype=torch.long, device=device)
        for axis, shift in enumerate(shifts):
            regions.narrow(axis, 0, shift).add_(2 << axis)
        regions = self.split(regions[None, ..., None])[0]
        return torch.where((regions == regions.mT)[:, None], relative, -inf)

    def _compute_layout(self, axes: tuple[int, ...]) -> tuple[list[int], list[int], list[int]]:
        """Return the window size, the window count and the shift along each axis."""
        window = [min(side, length) for side, length in zip(self.size, axes, strict=True)]
        counts = [-(-length // side) for side, length in zip(window, axes, strict=True)]
        shifts = [side // 2 if self.shifted and count > 1 else 0 for side, count in zip(window, counts, strict=True)]
        return window, counts, shifts

    def _get_count_axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the source and destination axes that move the counts of (batch, count, side, ...) to the front.

        In dilated windows, each side precedes its count.
        """
        axes = len(self.size)
        return tuple(range(2 if self.dilated else 1, 2 * axes + 1, 2)), tuple(range(1, axes + 1))


def _list_coordinates(sides: tuple[int, ...]) -> Tensor:
    """Return the coordinates of the cells of a box in C order, with shape (cell, axis)."""
    return torch.stack(torch.unravel_index(torch.arange(prod(sides)), sides), 1)


def _interleave_lists(first: list[int], second: list[int]) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _roll_tokens(tokens: Tensor, shifts: list[int]) -> Tensor:
    return tokens.roll(shifts, list(range(1, len(shifts) + 1))) if any(shifts) else tokens


def compute_attention(query: Tensor, key: Tensor, value: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """Compute multi-head attention (Vaswani et al., 2017) on (batch, group, token, width)."""
    # The bias varies by group, so groups then merge with heads to fit the four axes that fused kernels accept.
    fused = "(b g) h n d" if bias is None else "b (g h) n d"
    batch = len(query)
    query, key, value = (rearrange(tensor, f"b g n (h d) -> {fused}", h=heads) for tensor in (query, key, value))
    bias = None if bias is None else bias.flatten(0, 1)[None]
    if (
        query.requires_grad
        and query.dtype == torch.bfloat16
        and can_use_custom_kernels(query)
        and key.shape[-2] <= _MAX_EXPLICIT_ATTENTION_KEYS
    ):
        attended = _compute_explicit_attention(query, key, value, bias)
    else:
        attended = compute_fused_attention(query, key, value, bias)
    return rearrange(attended, f"{fused} -> b g n (h d)", b=batch, h=heads)


def compute_fused_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Apply torch's fused attention to (batch, head, token, width) of any size. `bias` is (1, head, query, key)."""
    sample_count, heads = query.shape[:2]
    if sample_count * heads <= _MAX_HEADS_PER_LAUNCH:
        return functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    axis = 0 if sample_count > 1 else 1
    biases = bias.chunk(2, axis) if bias is not None and axis else (bias, bias)
    halves = zip(query.chunk(2, axis), key.chunk(2, axis), value.chunk(2, axis), biases, strict=True)
    return torch.cat([compute_fused_attention(*half, scale) for half in halves], axis)


def _compute_explicit_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """Compute attention by matrix products.

    The fused CPU kernel's bfloat16 backward is slow, or float32 with a bias.
    """
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    return (scores if bias is None else scores + bias.to(scores.dtype)).softmax(-1) @ value


class CrossAttention(nn.Module):
    """Attention from `tokens` to `context`, per group. Both are (batch, group, token, width)."""

    def __init__(self, width: int, heads: int, context_width: int | None = None) -> None:
        super().__init__()
        self.heads = heads
        self.query_projection = nn.Linear(width, width)
        self.output_projection = nn.Linear(width, width)
        self.key_value_projection = nn.Linear(context_width or width, 2 * width)

    def forward(self, tokens: Tensor, context: Tensor, bias: Tensor | None = None) -> Tensor:
        key, value = self.key_value_projection(context).chunk(2, -1)
        return self.output_projection(compute_attention(self.query_projection(tokens), key, value, self.heads, bias))


class SelfAttention(nn.Module):
    """Self-attention within each group of tokens."""

    def __init__(self, width: int, heads: int, grouping: TokenGrouping) -> None:
        super().__init__()
        self.heads, self.grouping = heads, grouping
        self.qkv_projection, self.output_projection = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        axes = tuple(tokens.shape[1:-1])
        query, key, value = self.qkv_projection(self.grouping.split(tokens)).chunk(3, -1)
        attended = compute_attention(query, key, value, self.heads, self.grouping.compute_bias(axes))
        return self.grouping.join(self.output_projection(attended), axes)


class TransformerBlock(nn.Module):
    """A pre-norm residual block of attention and a feed-forward network.

    `drop_path` is the probability that a training sample skips either branch (Huang et al., 2016).
    """

    def __init__(
        self, width: int, heads: int, grouping: TokenGrouping, feed_forward: nn.Module, *, drop_path: float = 0
    ) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), SelfAttention(width, heads, grouping)
        self.feed_forward, self.drop_path = nn.Sequential(nn.LayerNorm(width), feed_forward), drop_path

    def forward(self, tokens: Tensor, attended: Tensor | None = None) -> Tensor:
        """Apply the block. `attended`, if given, replaces the normalized tokens as the attention's input."""
        tokens = self.add_residual(tokens, self.attention(self.norm(tokens) if attended is None else attended))
        return self.add_residual(tokens, self.feed_forward(tokens))

    def add_residual(self, tokens: Tensor, update: Tensor) -> Tensor:
        """Add `update` to `tokens`, with stochastic depth in training."""
        if not (self.training and self.drop_path):
            return tokens + update
        keep_mask = functional.dropout(tokens.new_ones(len(tokens), *[1] * (tokens.ndim - 1)), self.drop_path)
        return torch.addcmul(tokens, keep_mask, update)


class DividedBlock(nn.Module):
    """The attention `first` followed by `block`: two attentions that share one feed-forward network."""

    def __init__(self, first: nn.Module, block: TransformerBlock) -> None:
        super().__init__()
        self.norm, self.first, self.block = nn.LayerNorm(block.norm.normalized_shape[0]), first, block

    def forward(self, tokens: Tensor) -> Tensor:
        return self.block(self.block.add_residual(tokens, self.first(self.norm(tokens))))


class GlobalCuboidBlock(nn.Module):
    """Earthformer's cuboid block (Gao et al., 2022) with global vectors, (batch, vector, width).

    Tokens are (batch, time, y, x, width). Each cuboid attends to its own tokens and to the vectors. With `updates`, the
    vectors attend to all tokens and to each other, through separate projections.
    """

    def __init__(self, block: TransformerBlock, width: int, *, updates: bool = True) -> None:
        super().__init__()
        self.block, self.norm, self.key_value_projection = block, nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.query_projection, self.output_projection = (nn.Linear(width, width) if updates else None for _ in range(2))

    def forward(self, tokens: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        block, attention, axes = self.block, self.block.attention, tuple(tokens.shape[1:-1])
        cuboids, normalized = attention.grouping, self.norm(vectors)[:, None]
        projected = attention.qkv_projection(block.norm(tokens))
        global_key_value = self.key_value_projection(normalized).chunk(2, -1)

        query, *local_key_value = cuboids.split(projected).chunk(3, -1)
        bias = cuboids.compute_bias(axes)
        bias = None if bias is None else functional.pad(bias, (0, vectors.shape[1]))
        key, value = map(_append_shared_tokens, local_key_value, global_key_value)
        local_output = compute_attention(query, key, value, attention.heads, bias)
        tokens = block.add_residual(tokens, cuboids.join(attention.output_projection(local_output), axes))

        if self.query_projection is not None and self.output_projection is not None:
            token_key_value = projected.flatten(1, -2)[:, None].chunk(3, -1)[1:]
            key, value = map(_append_shared_tokens, token_key_value, global_key_value)
            global_output = compute_attention(self.query_projection(normalized), key, value, attention.heads)
            vectors = vectors + self.output_projection(global_output)[:, 0]
        return block.add_residual(tokens, block.feed_forward(tokens)), vectors


def _append_shared_tokens(groups: Tensor, shared: Tensor) -> Tensor:
    """Append the `shared` tokens to every group."""
    return torch.cat([groups, shared.expand(-1, groups.shape[1], -1, -1)], 2)


class CuboidCrossAttentionBlock(nn.Module):
    """Earthformer's cross-attention from each location's leads to its encoded history, then a feed-forward network."""

    def __init__(self, width: int, heads: int, feed_forward: nn.Module) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = CrossAttention(width, heads)
        self.location_grouping = AxialGrouping(0)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), feed_forward)

    def forward(self, leads: Tensor, memory: Tensor) -> Tensor:
        attended = self.attention(self.location_grouping.split(self.norm(leads)), self.location_grouping.split(memory))
        leads = leads + self.location_grouping.join(attended, tuple(leads.shape[1:-1]))
        return leads + self.feed_forward(leads)
