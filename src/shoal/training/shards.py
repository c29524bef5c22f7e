"""Cutting parameters into shards, so that each replica of a host has about as much to update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.training.gradients import memory_order

_OVERHEAD = 8192  # Handling a tensor at all costs about as much as updating this many elements.
_GRAIN = 1024  # Cuts fall on multiples of this, so each element meets the same vector code.


def divide(sizes: Sequence[int], owners: int) -> list[list[tuple[int, int, int]]]:
    """Cut tensors of these sizes into (start, stop, owner), giving each owner about as much."""
    quota = (sum(sizes) + _OVERHEAD * len(sizes)) / owners
    cuts, done = [], 0
    for size in sizes:
        shards: list[tuple[int, int, int]] = []
        start = 0
        while start < size or not shards:
            owner = min(int((done + start + _OVERHEAD) / quota), owners - 1)
            room = int(quota * (owner + 1) - done) // _GRAIN * _GRAIN
            stop = max(room, start + _OVERHEAD)
            stop = size if stop > size - _OVERHEAD or owner == owners - 1 else stop
            shards.append((start, stop, owner))
            start = stop
        cuts.append(shards)
        done += size + _OVERHEAD
    return cuts


class Shard:
    """Consecutive elements of a parameter, in memory order, and the replica that updates them."""

    def __init__(self, parameter: Tensor, group: int, start: int, stop: int, owner: int) -> None:
        self.parameter = parameter
        self.group = group
        self.start, self.stop = start, stop
        self.owner = owner
        self.is_whole = stop - start == parameter.numel()
        order = memory_order(self.parameter)
        self.order = None if self.parameter.is_contiguous() else order
        flat = self.parameter.detach().permute(order).view(-1)
        self.weights = flat[self.start : self.stop].detach()  # A view would keep `flat` too.
        # What the owner's optimizer takes for a parameter.
        self.as_parameter = self.parameter if self.is_whole else self.weights.detach()

    def gradient(self) -> Tensor | None:
        grad = self.parameter.grad
        return grad if self.is_whole or grad is None else self.cut(grad)

    def cut(self, tensor: Tensor) -> Tensor:
        """This shard of something shaped like the parameter. Scalars belong to every shard."""
        if self.is_whole or tensor.ndim == 0:
            return tensor
        flat = tensor if self.order is None else tensor.permute(self.order)
        if not flat.is_contiguous():
            return flat.reshape(-1)[self.start : self.stop]
        return flat.as_strided([self.stop - self.start], [1], flat.storage_offset() + self.start)


def can_be_cut(parameter: Tensor, state: dict[str, Any]) -> bool:
    return (
        parameter.is_cpu
        and type(parameter) in (Tensor, torch.nn.Parameter)
        and parameter.permute(memory_order(parameter)).is_contiguous()
        and all(isinstance(v, Tensor) and v.shape in ((), parameter.shape) for v in state.values())
    )
