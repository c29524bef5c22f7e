"""Tensors as transports take them: contiguous, real and detached."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from shoal import compat

form_of = attrgetter("dtype", "is_cpu", "layout", "requires_grad")


def are_plain(form: tuple[Any, ...], tensors: Sequence[Tensor]) -> bool:
    """Whether `as_plain` would leave them all as they are, found without a Python call for each."""
    dtype, _, layout, requires_grad = form
    return (
        layout is torch.strided
        and not (requires_grad or dtype.is_complex)
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
    )


def as_plain(tensor: Tensor) -> Tensor:
    """The tensor as transports take it: itself, or a view of it, wherever that is possible."""
    if tensor.layout != torch.strided:
        raise TypeError(f"Tensors in {tensor.layout} are not supported. Use `.to_sparse_coo()`.")
    if tensor.is_complex():
        return torch.view_as_real(tensor.detach().resolve_conj().resolve_neg().contiguous())
    if tensor.requires_grad or not tensor.is_contiguous() or tensor.is_neg():
        return tensor.detach().resolve_neg().contiguous()
    return tensor


def write_back(tensors: Sequence[Tensor], plain: Sequence[Tensor]) -> None:
    compat.mark_changed(tensors)
    for tensor, result in zip(tensors, plain, strict=True):
        if result is not tensor and not compat.shares_memory(result, tensor):
            tensor.detach().copy_(torch.view_as_complex(result) if tensor.is_complex() else result)
