"""Which arguments Shoal's own collectives take, and how a call on them is named."""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.groups.calls import Call, describe, named

_form = attrgetter("dtype", "nbytes")


class Place(NamedTuple):
    """This process's rank in a group, and the group's size."""

    rank: int
    size: int


def is_dense(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)  # A subclass may have no memory of its own.
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_quantized
    )


def are_dense(tensors: Sequence[Tensor], count: int | None = None) -> bool:
    """Whether this is a list of dense CPU tensors: `count` of them, or else at least one."""
    return (
        isinstance(tensors, (list, tuple))
        and len(tensors) > 0
        and count in (None, len(tensors))
        and all(map(is_dense, tensors))
    )


def divide_evenly(wholes: Sequence[Tensor], parts: Sequence[Tensor], size: int) -> bool:
    """Whether each of `wholes` holds `size` times what its part does."""
    return (
        are_dense(wholes)
        and are_dense(parts, len(wholes))
        and all(
            (whole.dtype, whole.numel()) == (part.dtype, part.numel() * size)
            for whole, part in zip(wholes, parts, strict=True)
        )
    )


def call_on(name: str, tensors: Sequence[Tensor], *details: str) -> Call:
    # As on Gloo, ranks must agree on the number of elements but not on the shape.
    return _named(name, details, *map(_form, tensors))


@lru_cache(maxsize=4096)
def _named(name: str, details: tuple[str, ...], *forms: tuple[torch.dtype, int]) -> Call:
    described = [describe(dtype, [nbytes // dtype.itemsize]) for dtype, nbytes in forms]
    return named(f"{name}({', '.join([*described, *details])})")
