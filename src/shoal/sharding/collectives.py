"""The all-gather and reduce-scatter that FSDP is given in place of its own."""

import math
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from shoal import compat
from shoal.base.allocator import Workspace, transient
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.sharding.memory import Memory

SAME_PATH = "(every replica must run the same blocks of a sharded model, in the same order)"


class _Collective:
    """As FSDP's `Comm`. Its call names the unit, so a replica on another path is found at once."""

    doing: str

    def __init__(self, unit: str, group: Group, workspace: Workspace) -> None:
        self._call = named(f"{self.doing} of {unit} {SAME_PATH}")
        self._group = group
        self._workspace = workspace

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return transient([(math.prod(size), dtype)], device, self._workspace)[0].view(*size)


@final
class AllGather(_Collective):
    doing = "gathering the weights"

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        rows = output_tensor.view(self._group.size, -1)
        self._group.all_gather_into(self._call, rows, input_tensor)

    def in_place(self, memories: Sequence[Memory]) -> list[Tensor]:
        """The whole tensors, with no flat buffer between: shared memory needs none."""
        wanted = [(each.shape.numel(), each.dtype) for each in memories]
        flats = transient(wanted, memories[0].device, self._workspace)
        wholes = [flat.view(each.shape) for flat, each in zip(flats, memories, strict=True)]
        group, sizes = self._group, memories[0].home.sizes
        parts = [part for whole in wholes for part in whole.split_with_sizes(sizes(whole.shape[0]))]
        compat.copy_each(parts[group.rank :: group.size], [each.rows() for each in memories])
        group.broadcast_many(self._call, parts, [*range(group.size)] * len(wholes))
        return wholes


@final
class ReduceScatter(_Collective):
    doing = "reducing the gradients"
    _input_numel = 0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """FSDP asks for the input and then for the output, which lives on as the gradients."""
        numel = math.prod(size)
        if numel * self._group.size == self._input_numel:
            self._input_numel = 0
            return transient([(numel, dtype)], device, Workspace(self._workspace.least_bytes))[0]
        self._input_numel = numel
        return super().allocate(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, op: Any, **_: object) -> None:
        self._group.reduce_scatter_into(
            self._call, output_tensor, input_tensor, "mean" if op == ReduceOp.AVG else "sum"
        )
