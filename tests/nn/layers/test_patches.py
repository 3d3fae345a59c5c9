"""Position encodings, tubelet embeddings and patch heads."""

from dataclasses import replace

import pytest
import torch
from support.networks import make_batch, make_shapes

from fieldcast.nn.layers.patches import PatchHead, TubeletEmbedding, compute_sinusoidal_encoding


@pytest.mark.parametrize("axes", [(40,), (12, 30), (3, 5, 7)])
def test_position_encodings_are_distinct(axes):
    assert torch.pdist(compute_sinusoidal_encoding(axes, 32, torch.device("cpu")).flatten(0, -2)).min() > 0.5


@pytest.mark.parametrize("part", ["history", "known", "static"])
@pytest.mark.parametrize(("overlap", "expected_tokens"), [(0, [[1, 1]]), (1, [[0, 1], [1, 1]])])
def test_embedding_token_depends_on_its_patch_and_overlap(part, overlap, expected_tokens):
    shapes = make_shapes(known=2, static=1)
    embedding, batch = TubeletEmbedding(shapes, 4, 8, overlap=overlap), make_batch(shapes)
    perturbed = getattr(batch, part).clone()
    perturbed[..., 4, 6] += 1
    change = embedding(replace(batch, **{part: perturbed})) - embedding(batch)
    assert (change.abs().amax((0, 1, 4)) > 1e-5).nonzero().tolist() == expected_tokens


def test_patch_head_decodes_token_into_its_patch():
    head, tokens = PatchHead(2 * 8, make_shapes(), 4), torch.randn(1, 2, 2, 3, 8)
    perturbed = tokens.clone()
    perturbed[0, 0, 1, 2] += 1
    expected = torch.zeros(1, 3, 1, 8, 12, dtype=torch.bool)
    expected[..., 4:, 8:] = True
    assert ((head(perturbed) != head(tokens)) == expected).all()
