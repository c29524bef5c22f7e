"""Recognising FSDP and `DTensor`, whose modules are slow to import: if unimported, none exist."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shoal.base.errors import ShoalError

_REPAIR = (
    "Give Shoal the plain model, and have it do the sharding: `distribute(model, shard=True)`. Or "
    "train without Shoal's strategies, and save with `torch.distributed.checkpoint`."
)
_GATHERED, _REPLACED = "_shoal_gathered", "_shoal_replaced"  # Attributes of parameters.

P = TypeVar("P", bound=Tensor)


def is_shard(tensor: object) -> bool:
    """Whether it is a `DTensor` that comes from `shard=`: a parameter, a gradient or state."""
    return hasattr(getattr(tensor, "device_mesh", None), "is_shoals")


def rows_of(shard: Any) -> slice:
    """The part of its first axis that this replica holds."""
    mesh, length = shard.device_mesh, shard.shape[0]
    each = -(-length // mesh.size())
    start = min(mesh.get_rank() * each, length)
    return slice(start, min(start + each, length))


def stand_in(shard: Any) -> Tensor:
    """A whole tensor made of this replica's rows, repeated, for a trial to use with no exchange."""
    rows: Tensor = shard._local_tensor.detach()
    if not len(rows):
        return rows.new_ones(shard.shape)
    return rows[torch.arange(len(shard), device=rows.device) % len(rows)]


def mark_gathered(parameter: P) -> P:
    """It is the whole tensor that a module holds in place of a shard, during a call."""
    vars(parameter)[_GATHERED] = True
    return parameter


def is_sharded(parameter: Tensor) -> bool:
    """Whether it is a shard, or has been gathered from shards. FSDP reduces its gradient."""
    return _GATHERED in vars(parameter) or is_shard(parameter)


def mark_replaced(parameter: Tensor) -> None:
    """A shard has taken its place, so it will never have a gradient again."""
    vars(parameter)[_REPLACED] = True


def was_replaced(parameter: Tensor) -> bool:
    return _REPLACED in vars(parameter)


def require_whole_model(
    model: nn.Module, subject: str = "The model", *, or_ours: bool = False
) -> None:
    """Raise `ShoalError` if any part of it is sharded; with `or_ours`, by other than `shard=`."""
    wrappers = _classes("torch.distributed.fsdp", "FSDPModule", "FullyShardedDataParallel")
    # By class as well: during a forward, FSDP lends its modules whole parameters.
    for path, module in model.named_modules() if wrappers else ():
        if isinstance(module, wrappers):
            how = "FSDP" if hasattr(module, "_fsdp_wrapped_module") else "`fully_shard` (FSDP)"
            where = f", at `{path}`" if path else ""
            raise ShoalError(f"{subject} is sharded by {how}{where}. {_REPAIR}")
    tensors = (*model.named_parameters(), *model.named_buffers())
    require_whole_tensors(tensors, subject, or_ours=or_ours)


def require_whole_tensors(
    tensors: Iterable[tuple[str, Any]], subject: str, *, or_ours: bool = False
) -> None:
    """Likewise, for these named tensors."""
    distributed = _classes("torch.distributed.tensor", "DTensor")
    sharded = _classes("torch.distributed._shard.sharded_tensor", "ShardedTensor")
    flat = _classes("torch.distributed.fsdp", "FlatParameter")
    for name, tensor in tensors if distributed or sharded or flat else ():
        if or_ours and is_shard(tensor):
            continue
        if isinstance(tensor, distributed):
            what = "a DTensor, as `fully_shard` (FSDP) and tensor parallelism make"
        elif isinstance(tensor, sharded + flat) or getattr(tensor, "_fsdp_flattened", False):
            what = "a shard of FSDP's"
        else:
            continue
        raise ShoalError(f"{subject} is sharded: `{name}` is {what}. {_REPAIR}")


def _classes(module: str, *names: str) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if kind is not None)
