"""Keeping the gradient of a split tensor split.

The gradient of a sum over all rows is a plain number, expanded. Autograd would go on from there
with plain tensors: for `logits.gather(...).sum()`, with one as large as the whole batch's logits.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal import compat
from shoal.whole.split.communicator import Communicator, Sizes
from shoal.whole.split.rules.operand import Source, Split
from shoal.whole.split.storage import Storage

# All that the hook keeps: holding the tensor would hold its memory until the backward.
_Division = tuple[type[Split], int, Sizes, Communicator, Source | None]


def keep_gradient_split(tensor: Split) -> None:
    if torch.is_grad_enabled() and tensor.grad_fn is not None:
        where = tensor.split_axis, tensor.split_sizes, tensor.communicator
        tensor.register_hook(partial(_divide, (type(tensor), *where, tensor.selected_from)))


@compat.uncompiled
def _divide(division: _Division, grad: Tensor | None) -> Tensor | None:
    if type(grad) is not Tensor or grad.is_sparse or not compat.dispatch.has_memory(grad):
        return None
    return _Divide.apply(grad, division) if grad.requires_grad else _own_rows(grad, division)


def _own_rows(whole: Tensor, division: _Division) -> Tensor:
    cls, axis, sizes, communicator, source = division
    communicator.note_operands([whole], "a reduction's backward")
    communicator.use(communicator.samples.held)
    part = communicator.own(whole.detach(), axis, sizes)
    # A write must not reach the plain tensor. An expanded part is copied when it is laid out.
    is_expanded = whole.stride(axis) == 0 and sizes[communicator.rank] > 1
    storage = Storage(part if is_expanded else part.clone(), axis, sizes, communicator)
    return cls.of_storage(storage, source)


class _Divide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, division: _Division) -> Tensor:
        return _own_rows(whole, division)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
