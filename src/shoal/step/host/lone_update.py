"""The update of a replica that is alone on its host, in a job whose other replicas are too."""

import platform
from typing import Any, final

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal import compat
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_equal
from shoal.step.host.fused_steps import FusedStep, find_needs, plan_steps
from shoal.step.host.shards import Shard, are_apart, can_be_cut
from shoal.step.host.twin import TwinUpdate

_COMPARING = named("optimizer.step(), comparing processors")
_LEAST_ELEMENTS = 1 << 15  # The loop steps fewer in the time that it takes to plan a kernel's call.


@final
class LoneUpdate(TwinUpdate):
    """It has nobody to divide the work with, but steps large parameters by a fused kernel.

    A twin steps the rest. A kernel may round otherwise than the optimizer's loop, so the choice
    rests only on what is the same on every replica.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._is_on = True
        self._are_hosts_alike: bool | None = None
        self._twin: Any = None
        self._fused: list[FusedStep] = []
        self._changed: list[Tensor] = []

    def begin(self, optimizer: Optimizer, is_stale: bool) -> None:
        if not self._is_on:
            return
        if self._are_hosts_alike is None:
            mine = [
                f"{torch.__version__}",
                platform.machine(),
                torch.backends.cpu.get_cpu_capability(),
            ]
            self._are_hosts_alike = all_equal(self._group, _COMPARING, mine)
        groups, needs = optimizer.param_groups, find_needs(optimizer, self._are_hosts_alike)
        shards = [
            Shard(parameter, None, index, (0, parameter.numel(), 0))
            for index, (names, is_fused_already) in enumerate(needs)
            if names and not is_fused_already
            for parameter in groups[index]["params"]
            if _suits(parameter, optimizer.state.get(parameter, {}))
        ]
        shards = shards if are_apart([shard.parameter for shard in shards]) else []
        state = {shard.weights: optimizer.state.get(shard.parameter, {}) for shard in shards}
        self._fused, unfused = plan_steps(needs, shards, state)
        taken = {shard.parameter for shard in shards if shard not in unfused}
        self._changed = [each for p in taken for each in (p, *optimizer.state[p].values())]
        self.target(optimizer).__dict__ = vars(optimizer).copy()
        self._twin.param_groups = [
            group | {"params": [each for each in group["params"] if each not in taken]}
            for group in groups
        ]

    def finish(self, optimizer: Optimizer) -> None:
        while self._fused:
            self._fused.pop().step(optimizer)
        compat.mark_changed(self._changed)
        self._twin, self._changed = None, []

    def stop(self, optimizer: Optimizer) -> None:
        self._is_on, self._fused = False, []


def _suits(parameter: Tensor, state: dict[str, Any]) -> bool:
    if parameter.numel() < _LEAST_ELEMENTS or parameter.grad is None or parameter.grad.is_sparse:
        return False
    tensors = parameter, *state.values()
    return can_be_cut(parameter, state) and all(map(Tensor.is_contiguous, tensors))
