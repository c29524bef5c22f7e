"""Comparing what replicas hold: how, when it is worth the cost, and what counts as equal.

Every replica calls the functions that take a group.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shoal.base.errors import MismatchError, contrast, holders
from shoal.groups.calls import Call, describe, named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.tensors.digests import digest, digest_text

Key = TypeVar("Key", str, tuple[Any, ...])  # It travels as JSON.

COMPARING = named("comparing what differs")

_WHOLE = 1 << 18  # Tensors of up to so many elements are compared in full, in under 0.1 ms.
_WHOLE_FLOATS_ON_GPU = 1 << 15  # There a step is quicker, and a sample must travel to the host.
_SAMPLE_ON_GPU = 1024  # Elements of a larger tensor, at even intervals.
_INTERVAL_ON_CPU = 255  # So the sample has something of every row that is longer than this.
_SUMS = 1021  # A prime, so that the columns do not line up with a layer's.


def differences(group: Group, call: Call, facts: Mapping[Key, str]) -> dict[Key, list[str]]:
    """The facts that differ, each with every replica's version. Usually just a digest travels."""
    if len(set(all_gather_json(group, call, digest_text(repr(facts))))) == 1:
        return {}
    everyone: list[dict[Any, str]] = [
        {key if isinstance(key, str) else tuple(key): fact for key, fact in theirs}
        for theirs in all_gather_json(group, call, [*facts.items()])
    ]
    keys = {key: None for theirs in everyone for key in theirs}
    versions = {key: [theirs.get(key, "missing") for theirs in everyone] for key in keys}
    return {key: each for key, each in versions.items() if len(set(each)) > 1}


def require_same(group: Group, call: Call, facts: Mapping[str, str], problem: str) -> None:
    """Raise `MismatchError` with `problem`, filled in with the first fact that differs."""
    for name, versions in differences(group, call, facts).items():
        raise MismatchError(problem.format(f"{name} is {contrast(versions)}"))


def differing_tensors(
    group: Group,
    call: Call,
    tensors: Mapping[Key, Tensor],
    summarise: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[tuple[Key, str, str | None]]:
    """Each tensor that differs: its key, who differs, and their dtypes and shapes if those do.

    Any bit counts; or, given `summarise`, only a difference in its result that is beyond rounding.
    """
    facts = {key: f"{describe(t.dtype, t.shape)}#{digest(t)}" for key, t in tensors.items()}
    for key, versions in differences(group, call, facts).items():
        forms = [each.partition("#")[0] for each in versions]
        if len(set(forms)) > 1:
            yield key, _name_camps(versions), contrast(forms)
        elif summarise is None:
            yield key, _name_camps(versions), None
        elif who := who_differs(group, summarise(tensors[key])):
            yield key, who, None


def who_differs(group: Group, summary: Tensor) -> str | None:
    """Such as "replica 0 and replicas 1-2"; None if all agree.

    Hosts of different kinds may round differently, and that is no difference.
    """
    everyone = group.gather(COMPARING, summary.cpu())
    camps = [next(i for i, one in enumerate(everyone) if _is_close(one, each)) for each in everyone]
    return _name_camps(camps) if any(camps) else None


def _name_camps(values: list[Any]) -> str:
    return " and ".join(holders(values).values())


def _is_close(one: Tensor, other: Tensor) -> bool:
    if not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    tolerance = torch.finfo(one.dtype).eps ** 0.5 if one.itemsize < 4 else 1e-4
    scale = one.abs().nan_to_num(0, 0, 0).double().mean().nan_to_num().item()
    return torch.allclose(one, other, tolerance, tolerance * scale, equal_nan=True)


def is_due(count: int) -> bool:
    """For costly checks: the first few times, and then at widening intervals."""
    return count & (count - 1) == 0 or count % 1024 == 0


def is_comparable(tensor: Tensor | None) -> bool:
    """Whether its bytes are its values. A subclass's need not be."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter):
        return False
    return not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def sample_of(tensor: Tensor, turn: int = 0) -> Tensor:
    """What is compared of a dense tensor, with its values in plain order in memory.

    A large one's sample moves with `turn`, so that a difference that lasts is found in time.
    """
    count = tensor.numel()
    if count > _WHOLE or (
        count > _WHOLE_FLOATS_ON_GPU and not tensor.is_cpu and tensor.is_floating_point()
    ):
        wanted = count // _INTERVAL_ON_CPU if tensor.is_cpu else _SAMPLE_ON_GPU
        tensor = tensor.detach()
        if tensor.is_contiguous():
            tensor = tensor.view(-1)
        while (count := tensor.numel()) > 2 * wanted:  # `reshape` would copy it all.
            length, interval = max(tensor.shape), count // wanted | 1
            tensor = tensor.movedim(tensor.shape.index(length), 0)
            tensor = tensor[turn % min(interval, length) :: interval]
    elif tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def column_sums(tensor: Tensor) -> Tensor:
    """A short summary that, unlike a sample, shows a change to a few rows of a large table."""
    flat = tensor.detach().to_dense().reshape(-1)
    whole = len(flat) // _SUMS * _SUMS
    sums = flat[:whole].view(-1, _SUMS).sum(0)
    return torch.cat([sums, flat[whole:].to(sums.dtype)])
