"""Small tensors for contracts to try things on."""

import torch
from torch import Tensor


def ones(*shape: int) -> Tensor:
    return torch.ones(shape or (2,), device="cpu")


def new_leaf(*shape: int) -> Tensor:
    return ones(*shape).requires_grad_()
