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
from shoal.tensors.digests import digest_each, digest_text

Key = TypeVar("Key", str, tuple[Any, ...])  # It travels as JSON.
# An error's text, with a place for the finding; and the name of the value that is compared.
Subject = tuple[str, str]

COMPARING = named("comparing what differs")

_WHOLE = 1 << 18  # Tensors of up to so many elements are compared in full, in under 0.1 ms.
_WHOLE_FLOATS_ON_GPU = 1 << 15  # There a step is quicker, and a sample must travel to the host.
_SAMPLE_ON_GPU = 1024  # Elements of a larger tensor, at even intervals.
_INTERVAL_ON_CPU = 255  # So the sample has something of every row that is longer than this.
_PIECE = 1 << 22  # Elements that travel at a time, to see how far tensors differ.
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
    read: Callable[[Tensor], Tensor] = Tensor.detach,
) -> Iterator[tuple[Key, str, str | None]]:
    """Each tensor that differs in any bit of what `read` gives.

    Yields its key, who differs, and their dtypes and shapes if those do.
    """
    digests = digest_each([*map(read, tensors.values())])
    facts = {
        key: f"{describe(tensor.dtype, tensor.shape)}#{digest}"
        for (key, tensor), digest in zip(tensors.items(), digests, strict=True)
    }
    for key, versions in differences(group, call, facts).items():
        forms = [each.partition("#")[0] for each in versions]
        yield key, _name_camps(versions), contrast(forms) if len(set(forms)) > 1 else None


def require_close(
    group: Group,
    tensors: Mapping[tuple[Any, ...], Tensor],
    read: Callable[[Tensor], Tensor] = Tensor.detach,
) -> list[tuple[Any, ...]]:
    """Raise `MismatchError` unless what `read` gives of each tensor is the same, to rounding.

    Each key begins with a `Subject`. Returns the keys of those that differ by rounding.
    """
    rounded = []
    for key, _, forms in differing_tensors(group, COMPARING, tensors, read):
        problem, name = key[:2]
        if forms:
            raise MismatchError(problem.format(f"{name} is {forms}"))
        if who := who_differs(group, read(tensors[key])):
            raise MismatchError(problem.format(f"{name} differs between {who}"))
        rounded.append(key)
    return rounded


def who_differs(group: Group, tensor: Tensor) -> str | None:
    """Such as "replica 0 and replicas 1-2"; None if all agree. All give one shape and dtype.

    Hosts of different kinds may round differently, and that is no difference.
    """
    for piece in tensor.detach().to_dense().reshape(-1).split(_PIECE):
        pieces = group.gather(COMPARING, piece.cpu())
        camps = [next(i for i, one in enumerate(pieces) if _is_close(one, each)) for each in pieces]
        if any(camps):
            return _name_camps(camps)
    return None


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
