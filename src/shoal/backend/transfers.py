"""The collectives that copy tensors between ranks, through shared memory.

Each function takes the arguments of a `ProcessGroup` method and returns a plan, or None to leave
the call to Gloo or NCCL. That choice rests only on what is equal on all ranks. Invalid arguments
are left to them too, so that they raise torch's usual errors.

Plans write to `.data`: like Gloo's, these collectives are invisible to autograd.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.backend.tensors import Place, are_dense, call_on, divide_evenly
from shoal.groups.group import Group


class Transfer(NamedTuple):
    name: str
    run: Callable[[Group], None]
    outputs: list[Tensor]
    fits_shared_memory: bool = True


def broadcast(place: Place, tensors: list[Tensor], options: Any) -> Transfer | None:
    root = options.rootRank
    if not (are_dense(tensors, 1) and 0 <= root < place.size):
        return None
    call, data = call_on("broadcast", tensors, f"src={root}"), [tensors[0].data]
    return Transfer("broadcast", lambda group: group.broadcast_many(call, data, [root]), [*tensors])


def all_gather(
    place: Place, outputs: list[list[Tensor]], tensors: list[Tensor], options: Any
) -> Transfer | None:
    if not (len(outputs) == 1 and are_dense(outputs[0])):
        return None
    return all_gather_coalesced(place, [[part] for part in outputs[0]], tensors, options)


def all_gather_coalesced(
    place: Place, outputs: list[list[Tensor]], tensors: list[Tensor], options: Any
) -> Transfer | None:
    """`outputs[r]` receives rank r's `tensors`."""
    if not (are_dense(tensors) and len(outputs) == place.size):
        return None
    if not all(are_dense(parts) and _forms(parts) == _forms(tensors) for parts in outputs):
        return None
    sources = [tensor.data for tensor in tensors]
    targets = [[parts[i].data for parts in outputs] for i in range(len(tensors))]
    filled = [part for parts in outputs for part in parts]
    return Transfer("all_gather", lambda group: _gather(group, targets, sources), filled)


def all_gather_single(place: Place, whole: Tensor, part: Tensor, options: Any) -> Transfer | None:
    return all_gather_single_coalesced(place, [whole], [part], options)


def all_gather_single_coalesced(
    place: Place, wholes: list[Tensor], parts: list[Tensor], options: Any
) -> Transfer | None:
    if not divide_evenly(wholes, parts, place.size):
        return None
    sources, targets = [part.data for part in parts], [whole.data for whole in wholes]

    def run(group: Group) -> None:
        staged = [target.contiguous() for target in targets]
        by_rank = [
            list(whole.view(group.size, *source.shape))
            for whole, source in zip(staged, sources, strict=True)
        ]
        _gather(group, by_rank, sources)
        for target, whole in zip(targets, staged, strict=True):
            if whole is not target:
                target.copy_(whole)

    return Transfer("all_gather", run, [*wholes])


def _gather(group: Group, targets: list[list[Tensor]], sources: list[Tensor]) -> None:
    """Fill `targets[i][r]` with rank r's `sources[i]`, all in one exchange."""
    for parts, source in zip(targets, sources, strict=True):
        parts[group.rank].copy_(source)
    every_part = [part for parts in targets for part in parts]
    roots = [*range(group.size)] * len(targets)
    group.broadcast_many(call_on("all_gather", sources), every_part, roots)


def _forms(tensors: list[Tensor]) -> list[tuple[torch.dtype, torch.Size]]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors]
