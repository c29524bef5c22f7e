"""Calling torch's fused kernels on a replica's shards, with the arguments kept ready.

The optimizer's own `step` gathers and sorts them anew each time, which for a small model takes
twice as long as the kernel. On CPUs its default is also a loop that passes over the weights many
times. The kernel does the same arithmetic in one pass, so it serves unless `fused=False` was given.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, final

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shoal import compat
from shoal.step.host.shards import Shard

State = Mapping[Tensor, Mapping[str, Tensor]]

_NUMBERS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_HALVES = torch.float16, torch.bfloat16  # The kernel rounds these less often than the loop does.


class FusedStep(ABC):
    """For shards of one parameter group and dtype, whose state stays where it is."""

    def __init__(self, shards: list[Shard], state: State, names: Sequence[str]) -> None:
        self.group = shards[0].group
        self._shards = shards
        self._weights = [shard.weights for shard in shards]
        self._state = [[state[shard.weights][name] for shard in shards] for name in names]

    @staticmethod
    @abstractmethod
    def state_names(settings: dict[str, Any]) -> tuple[str, ...] | None:
        """What the kernel needs for a group with these settings; None if it cannot serve."""

    @abstractmethod
    def step(self, settings: dict[str, Any]) -> None: ...


@final
class _Adam(FusedStep):
    def __init__(self, shards: list[Shard], state: State, names: Sequence[str]) -> None:
        super().__init__(shards, state, names)
        # Counting through torch would cost several microseconds a tensor.
        self._counts = [_NUMBERS[n.dtype].from_address(n.data_ptr()) for n in self._state[-1]]

    @staticmethod
    def state_names(settings: dict[str, Any]) -> tuple[str, ...] | None:
        is_plain = not (settings["amsgrad"] or settings["capturable"]) and _are_numbers(
            *settings["betas"], settings["eps"]
        )
        return ("exp_avg", "exp_avg_sq", "step") if is_plain else None

    def step(self, settings: dict[str, Any]) -> None:
        grads = [shard.gradient() for shard in self._shards]
        for count in self._counts:
            count.value += 1
        compat.optim.fused_adam(self._weights, grads, self._state, settings)


@final
class _SGD(FusedStep):
    @staticmethod
    def state_names(settings: dict[str, Any]) -> tuple[str, ...] | None:
        if not _are_numbers(settings["momentum"], settings["dampening"]):
            return None
        return ("momentum_buffer",) if settings["momentum"] else ()

    def step(self, settings: dict[str, Any]) -> None:
        grads = [shard.gradient() for shard in self._shards]
        compat.optim.fused_sgd(self._weights, grads, self._state, settings)


_KINDS: dict[type, type[FusedStep]] = {optim.Adam: _Adam, optim.AdamW: _Adam, optim.SGD: _SGD}

# For each parameter group: the state that its kernel needs, and whether the user asked for that.
Needs = list[tuple[tuple[str, ...] | None, bool]]


def find_needs(optimizer: Optimizer, by_default: bool) -> Needs:
    """Ask at every step. A `GradScaler`, for one, adds arguments that only the optimizer knows."""
    kind = _KINDS.get(type(optimizer))
    if kind is None or hasattr(optimizer, "found_inf"):
        return []
    needs: Needs = []
    for group in optimizer.param_groups:
        is_wanted = group["fused"] or (by_default and group["fused"] is None)
        is_plain = not group["differentiable"] and _are_numbers(group["lr"], group["weight_decay"])
        needs.append((kind.state_names(group) if is_wanted and is_plain else None, group["fused"]))
    return needs


def plan_steps(
    optimizer: Optimizer, needs: Needs, shards: Sequence[Shard], state: State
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
    steps = [_KINDS[type(optimizer)](each, state, names) for (*_, names), each in alike.items()]
    return steps, rest


def _fits(tensor: Tensor | None, name: str, dtype: torch.dtype) -> bool:
    return tensor is not None and tensor.dtype in (_NUMBERS if name == "step" else [dtype])


def _are_numbers(*values: object) -> bool:
    return all(map(isinstance, values, repeat((float, int))))
