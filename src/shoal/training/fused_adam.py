"""Calling torch's fused Adam kernel on a replica's shards, with the arguments kept ready.

The optimizer's own `step` gathers and sorts them anew each time, which for a small model takes
twice as long as the kernel. The kernel and its arguments are the same, and so is the result.
"""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shoal.base import compat
from shoal.training.shards import Shard

State = Mapping[Tensor, Mapping[str, Tensor]]

_NUMBERS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}


def takes_plain_step(optimizer: Optimizer) -> bool:
    """Whether this is an ordinary step of fused Adam: a `GradScaler`, for one, adds arguments."""
    if type(optimizer) not in (optim.Adam, optim.AdamW) or hasattr(optimizer, "found_inf"):
        return False
    for group in optimizer.param_groups:
        if not group["fused"] or group["amsgrad"] or group["differentiable"]:
            return False
        if not all(map(float.__instancecheck__, (group["lr"], *group["betas"]))):
            return False
    return True


def plan_calls(shards: Sequence[Shard], state: State) -> list["FusedAdam"]:
    """For `shards` that have gradients, and state that stays where it is."""
    alike: dict[tuple[int, object], list[Shard]] = {}
    for shard in shards:
        alike.setdefault((shard.group, shard.parameter.dtype), []).append(shard)
    return [FusedAdam(group, each, state) for (group, _), each in alike.items()]


class FusedAdam:
    def __init__(self, group: int, shards: list[Shard], state: State) -> None:
        self.group = group
        self._shards = shards
        self._weights = [shard.as_parameter for shard in shards]
        self._averages, self._squares, self._steps = (
            [state[shard.as_parameter][name] for shard in shards]
            for name in ("exp_avg", "exp_avg_sq", "step")
        )
        # Counting through torch would cost several microseconds a tensor.
        self._counts = [_NUMBERS[step.dtype].from_address(step.data_ptr()) for step in self._steps]

    def step(self, settings: dict[str, Any]) -> None:
        grads = [shard.gradient() for shard in self._shards]
        for count in self._counts:
            count.value += 1
        compat.fused_adam(
            self._weights, grads, self._averages, self._squares, self._steps, settings
        )
