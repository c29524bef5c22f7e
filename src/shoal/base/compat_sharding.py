"""Recognising FSDP and `DTensor`, whose modules are slow to import: if unimported, none exist."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from shoal.base.errors import ShoalError

_REPAIR = (
    "Shoal keeps a whole copy of the model on each replica. Give it the plain model, and do not "
    "shard it afterwards; or train without Shoal's strategies, and save with "
    "`torch.distributed.checkpoint`."
)


def require_whole_model(model: nn.Module, subject: str = "The model") -> None:
    """Raise `ShoalError` if any part of it is sharded."""
    wrappers = _classes("torch.distributed.fsdp", "FSDPModule", "FullyShardedDataParallel")
    # By class as well: during a forward, FSDP lends its modules whole parameters.
    for path, module in model.named_modules() if wrappers else ():
        if isinstance(module, wrappers):
            how = "FSDP" if hasattr(module, "_fsdp_wrapped_module") else "`fully_shard` (FSDP)"
            where = f", at `{path}`" if path else ""
            raise ShoalError(f"{subject} is sharded by {how}{where}. {_REPAIR}")
    require_whole_tensors((*model.named_parameters(), *model.named_buffers()), subject)


def require_whole_tensors(tensors: Iterable[tuple[str, Any]], subject: str) -> None:
    """Raise `ShoalError` if any of these named tensors is a shard."""
    distributed = _classes("torch.distributed.tensor", "DTensor")
    sharded = _classes("torch.distributed._shard.sharded_tensor", "ShardedTensor")
    flat = _classes("torch.distributed.fsdp", "FlatParameter")
    for name, tensor in tensors if distributed or sharded or flat else ():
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
