"""The names of collectives, by which members find that they are making the same one."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from shoal.tensors.digests import digest_text

Op = Literal["sum", "mean", "min", "max"]

_FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGRAL = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool)
REAL_DTYPES = _FLOATING + _INTEGRAL  # In the order in which kernel/combine.h numbers them.
_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)


class Call(NamedTuple):
    """Names a collective. Members compare keys, and show the texts if those differ."""

    key: int
    text: str


@lru_cache(maxsize=4096)
def named(text: str) -> Call:
    return Call(digest_text(text), text)


def describe(dtype: torch.dtype, shape: Sequence[int], sparse: bool = False) -> str:
    return f"{'sparse ' if sparse else ''}{str(dtype).removeprefix('torch.')} {tuple(shape)}"


@lru_cache(maxsize=4096)
def all_reduce_call(op: Op, dtype: torch.dtype, shape: torch.Size, sparse: bool = False) -> Call:
    """Name an all-reduce, or raise if there is no such thing."""
    if op not in get_args(Op):
        raise ValueError(f"Unknown op {op!r}. Use 'sum', 'mean', 'min' or 'max'.")
    if dtype not in REAL_DTYPES + _COMPLEX:
        raise TypeError(f"Tensors of {dtype} cannot be combined. Convert them to float32 or int64.")
    if op == "mean" and dtype in _INTEGRAL:
        raise TypeError(f"A mean does not fit in {dtype}. Pass `tensor.float()`, or use 'sum'.")
    if op in ("min", "max") and (sparse or dtype in _COMPLEX):
        raise TypeError(f"{op!r} needs a dense tensor of real numbers. Convert it, or use 'sum'.")
    return named(f"all_reduce({describe(dtype, shape, sparse)}, {op!r})")


def with_layout(call: Call, tensors: Sequence[Tensor], roots: Sequence[int] = ()) -> Call:
    """The call, with a key that also covers each tensor's dtype, length and root."""
    layout = f"{[(t.dtype, t.numel()) for t in tensors]}{list(roots)}"
    return Call(digest_text(f"{call.key}{layout}"), call.text)
