"""Helpers that find which inputs an output depends on."""

import torch


def compute_receptive_field(layer, tokens, index):
    """Return a mask over the axes of `tokens`, (1, *axes, width), of those that the output at `index` depends on."""
    tokens = tokens.clone().requires_grad_()
    output = layer(tokens)[0, *index]
    return torch.autograd.grad(output @ torch.randn_like(output), tokens)[0][0].any(-1)


def make_box_mask(axes, *spans):
    """Return a Boolean mask of shape `axes` that is true within `spans`."""
    mask = torch.zeros(axes, dtype=torch.bool)
    mask[spans] = True
    return mask
