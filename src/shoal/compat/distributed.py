"""The private parts of torch.distributed."""

import sys
from typing import Any

import torch
import torch.distributed as dist


def has_joined_processes() -> bool:
    """Whether torch.distributed or its RPC was ever initialised here, even if it is closed now."""
    c10d, rpc = map(
        sys.modules.get, ["torch.distributed.distributed_c10d", "torch.distributed.rpc"]
    )
    return bool(
        getattr(c10d, "_default_pg_init_method", None)
        or getattr(rpc, "_init_counter", 0)
        or (c10d and c10d.is_initialized())
        # All that is left of a group that was given a store.
        or getattr(sys.excepthook, "__module__", "") == "torch.distributed.distributed_c10d"
    )


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def attach_backends(
    groups: list[dist.ProcessGroup],
    store: dist.Store,
    address: str | None,
    timeout: Any,
    nccl_store: dist.Store | None,
) -> None:
    """Give `groups` one new Gloo backend between them, and NCCL if it is given a store.

    Every rank calls this. Gloo listens on `address`, or where torch would choose if that is None.
    """
    c10d: Any = dist
    place, kinds = (groups[0].rank(), groups[0].size()), groups[0].BackendType
    options = timeout
    if address is not None:
        options = c10d.ProcessGroupGloo._Options()
        options._devices = [c10d.ProcessGroupGloo.create_device(hostname=address)]
        options._timeout = timeout
    gloo = c10d.ProcessGroupGloo(dist.PrefixStore("gloo", store), *place, options)
    backends = dict.fromkeys(["cpu", "cuda"], (kinds.GLOO, gloo))
    if nccl_store is not None and dist.is_nccl_available():
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = timeout
        nccl = c10d.ProcessGroupNCCL(dist.PrefixStore("nccl", nccl_store), *place, options)
        backends["cuda"] = kinds.NCCL, nccl
    for group in groups:
        group._set_default_backend(kinds.GLOO)
        for device, (kind, backend) in backends.items():
            group._register_backend(torch.device(device), kind, backend)


def all_gather_flat(group: Any, whole: torch.Tensor, part: torch.Tensor) -> dist.Work:
    """As FSDP gathers. On NCCL, the form that takes a list goes through a buffer of its own."""
    work: dist.Work = group._allgather_base(whole, part)
    return work


def reduce_scatter_flat(group: Any, part: torch.Tensor, whole: torch.Tensor, op: Any) -> dist.Work:
    options = dist.ReduceScatterOptions()
    options.reduceOp = op
    work: dist.Work = group._reduce_scatter_base(part, whole, options)
    return work
