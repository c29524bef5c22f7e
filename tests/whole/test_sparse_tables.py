"""Pieces of a padded batch share one dense gradient of an embedding, or each make their own."""

import pytest
import torch
from torch import nn

from shoal.whole.padding.piecewise import _sparse_tables


@pytest.mark.parametrize("kind", ["usual", "float16", "by frequency", "plain weight"])
def test_an_embedding_gets_the_gradient_that_it_would_have_had(kind):
    dtype = torch.float16 if kind == "float16" else torch.float64
    layer = nn.Embedding(4096, 64, scale_grad_by_freq=kind == "by frequency", dtype=dtype)
    weight, pieces = layer.weight, torch.tensor([[1, 2, 2, 0], [5, 2, 1, 0]])
    if kind == "plain weight":
        del layer.weight
        layer.weight = weight = weight.detach().requires_grad_()

    with _sparse_tables(layer):
        assert layer.sparse == (kind == "usual")
        shared = sum(layer(piece).sum() for piece in pieces)
    apart = sum(layer(piece).sum() for piece in pieces)

    assert layer.weight is weight
    assert torch.equal(*torch.autograd.grad(shared, weight), *torch.autograd.grad(apart, weight))
