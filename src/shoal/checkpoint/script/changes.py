"""Telling cheaply whether a state has changed, even through `.data`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from shoal.checkpoint.format.records import Record
from shoal.compat.sharding import is_shard
from shoal.tensors.digests import digest, digest_each

_PLACES = 64  # Along each axis of a large tensor. They stand for all of it.


def fingerprint(state: Any) -> int:
    """Raises `TypeError` for what a checkpoint cannot hold."""
    record = Record.of({"": state})
    return digest([record.outlines, fingerprint_tensors(record.tensors.values())])


def fingerprint_tensors(tensors: Iterable[Tensor]) -> int:
    return digest(digest_each([*map(_sample, tensors)]))


def _sample(tensor: Tensor) -> Tensor | None:
    if is_shard(tensor):
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    if is_lazy(tensor) or tensor.is_meta or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if tensor.numel() <= _PLACES**3:
        return tensor.detach()
    return tensor.detach()[tuple(slice(None, None, -(-size // _PLACES)) for size in tensor.shape)]
