"""Calling torch's fused kernels on a replica's shards, with the arguments kept ready.

The optimizer's own `step` gathers and sorts them anew each time, which for a small model takes
twice as long as the kernel. On CPUs its default is also a loop that passes over the weights many
times. The kernel does the same arithmetic in one pass, so it serves unless `fused=False` was given.
"""

import ctypes
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, final

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shoal import compat
from shoal.step.host.shards import Shard, gradients

State = Mapping[Tensor, Mapping[str, Tensor]]

_NUMBERS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_HALVES = torch.float16, torch.bfloat16  # The kernel rounds these less often than the loop does.
_ADAM_STATE = "exp_avg", "exp_avg_sq", "step"

# For each parameter group: the state that its kernel needs, and whether the user asked for that.
Needs = list[tuple[tuple[str, ...] | None, bool]]


@final
class FusedStep:
    """For shards of one parameter group and dtype, whose state stays where it is."""

    def __init__(self, shards: list[Shard], state: State, names: Sequence[str]) -> None:
        self._shards = shards
        self._weights = [shard.weights for shard in shards]
        self._state = [[state[shard.weights][name] for shard in shards] for name in names]
        # Adam's. Counting through torch would cost several microseconds a tensor.
        steps = self._state[-1] if names == _ADAM_STATE else []
        self._counts = [_NUMBERS[each.dtype].from_address(each.data_ptr()) for each in steps]

    def step(self, optimizer: Optimizer) -> None:
        grads, settings = gradients(self._shards), optimizer.param_groups[self._shards[0].group]
        for count in self._counts:
            count.value += 1
        kernel = compat.optim.fused_adam if self._counts else compat.optim.fused_sgd
        kernel(self._weights, grads, self._state, settings)


def find_needs(optimizer: Optimizer, by_default: bool) -> Needs:
    """Ask at every step. A `GradScaler`, for one, adds arguments that only the optimizer knows."""
    kind = type(optimizer)
    if kind not in (optim.Adam, optim.AdamW, optim.SGD) or hasattr(optimizer, "found_inf"):
        return []
    needs: Needs = []
    for group in optimizer.param_groups:
        names: tuple[str, ...] | None
        if kind is optim.SGD:
            names = ("momentum_buffer",) if group["momentum"] else ()
            numbers = [group["momentum"], group["dampening"]]
        else:
            names = None if group["amsgrad"] or group["capturable"] else _ADAM_STATE
            numbers = [*group["betas"], group["eps"]]
        numbers += group["lr"], group["weight_decay"]
        is_plain = (
            all(map(isinstance, numbers, repeat((float, int)))) and not group["differentiable"]
        )
        is_wanted = group["fused"] or (by_default and group["fused"] is None)
        needs.append((names if is_wanted and is_plain else None, group["fused"]))
    return needs


def plan_steps(
    needs: Needs, shards: Sequence[Shard], state: State
) -> tuple[list[FusedStep], list[Shard]]:
    """The calls that step `shards`, and the shards that are left to the optimizer.

    Those include any whose state it has yet to create. So a resumed run takes the same path as an
    unbroken one, and gives the same bits.
    """
    alike: dict[tuple[int, torch.dtype, tuple[str, ...]], list[Shard]] = {}
    rest = []
    for shard in shards:
        names, is_asked_for = needs[shard.group] if needs else (None, False)
        dtype, has = shard.weights.dtype, state.get(shard.weights, {})
        suits = dtype in _NUMBERS or (is_asked_for and dtype in _HALVES)
        if suits and names is not None and all(_fits(has.get(n), n, dtype) for n in names):
            alike.setdefault((shard.group, dtype, names), []).append(shard)
        else:
            rest.append(shard)
    return [FusedStep(each, state, names) for (*_, names), each in alike.items()], rest


def _fits(tensor: Tensor | None, name: str, dtype: torch.dtype) -> bool:
    return tensor is not None and tensor.dtype in (_NUMBERS if name == "step" else [dtype])
