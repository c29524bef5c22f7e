"""The all-gather and reduce-scatter that FSDP is given in place of its own."""

import math
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from shoal.base.allocator import transient
from shoal.groups.calls import named
from shoal.groups.group import Group

SAME_PATH = "(every replica must run the same blocks of a sharded model, in the same order)"


@final
class Workspace:
    """The buffer that all of a model's blocks travel through on the CPU, one at a time.

    Were each to allocate its own, activations would settle in the hole that it leaves, the next
    would not fit there, and the heap would grow by the size of the whole model.
    """

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def lend(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(size) * dtype.itemsize
        if nbytes > len(self._memory):
            with torch.inference_mode(False):
                self._memory = transient([(nbytes, torch.uint8)], self._memory.device)[0]
        return self._memory[:nbytes].view(dtype).view(*size)


class _Collective:
    """As FSDP's `Comm`. Its call names the unit, so a replica on another path is found at once."""

    doing: str

    def __init__(self, unit: str, group: Group, workspace: Workspace | None) -> None:
        self._call = named(f"{self.doing} of {unit} {SAME_PATH}")
        self._group = group
        self._workspace = workspace

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._workspace is not None:
            return self._workspace.lend(size, dtype)
        return transient([(math.prod(size), dtype)], device)[0].view(*size)


@final
class AllGather(_Collective):
    doing = "gathering the weights"

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        rows = output_tensor.view(self._group.size, -1)
        self._group.all_gather_into(self._call, rows, input_tensor)


@final
class ReduceScatter(_Collective):
    doing = "reducing the gradients"
    _input_numel = 0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """FSDP asks for the input and then for the output, which lives on as the gradients."""
        numel = math.prod(size)
        if numel * self._group.size == self._input_numel:
            self._input_numel = 0
            return transient([(numel, dtype)], device)[0]
        self._input_numel = numel
        return super().allocate(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, op: Any, **_: object) -> None:
        self._group.reduce_scatter_into(
            self._call, output_tensor, input_tensor, "mean" if op == ReduceOp.AVG else "sum"
        )
