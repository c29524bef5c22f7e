"""Cutting parameters into shards, so that each replica of a host has about as much to update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.step.gradients import memory_order, overlap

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
    """Consecutive elements of a parameter, in memory order, and the replica that updates them.

    The update writes to `weights`: the parameter's own memory, or that part of `shared` if given.
    """

    def __init__(
        self, parameter: Tensor, shared: Tensor | None, group: int, cut: tuple[int, int, int]
    ) -> None:
        self.parameter = parameter
        self.is_shared = shared is not None
        self.group = group
        self.start, self.stop, self.owner = cut
        self._order = None if parameter.is_contiguous() else memory_order(parameter)
        self.is_whole = self._order is None and self.stop - self.start == parameter.numel()
        self.weights = self.cut((parameter if shared is None else shared).detach()).detach()

    def cut(self, tensor: Tensor) -> Tensor:
        """This shard of something shaped like the parameter, contiguous, and a view if it can be.

        Scalars belong to every shard.
        """
        if self.is_whole or tensor.ndim == 0:
            return tensor.contiguous()
        tensor = tensor if self._order is None else tensor.permute(self._order)
        if not tensor.is_contiguous():
            return tensor.reshape(-1)[self.start : self.stop].contiguous()
        return tensor.as_strided(
            [self.stop - self.start], [1], tensor.storage_offset() + self.start
        )


def gradients(shards: Sequence[Shard]) -> list[Tensor]:
    """Their parts of their parameters' gradients, which must exist."""
    parts = []
    for shard in shards:
        grad: Any = shard.parameter.grad
        grad = grad.detach() if grad.requires_grad else grad
        parts.append(grad.contiguous() if shard.is_whole else shard.cut(grad))
    return parts


def flat(tensor: Tensor) -> Tensor:
    """A view of a tensor's elements in memory order."""
    return tensor.permute(memory_order(tensor)).view(-1)


def can_be_cut(parameter: Tensor, state: dict[str, Any]) -> bool:
    return (
        parameter.is_cpu
        and type(parameter) in (Tensor, torch.nn.Parameter)
        and getattr(parameter, "grad_dtype", parameter.dtype) == parameter.dtype  # From torch 2.10.
        and parameter.permute(memory_order(parameter)).is_contiguous()
        and all(isinstance(v, Tensor) and v.shape in ((), parameter.shape) for v in state.values())
    )


def are_apart(parameters: Sequence[Tensor]) -> bool:
    """Whether no two of these, which `can_be_cut`, are the same or lie on the same memory.

    One that is tied, as by `a.data = b.data`, gets both updates in turn. Two owners would each
    overwrite the other's.
    """
    return len(set(map(id, parameters))) == len(parameters) and not overlap(parameters)
