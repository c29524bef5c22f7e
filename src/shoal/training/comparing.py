"""Comparing tensors between replicas: when it is worth the cost, and what counts as equal."""

import torch
from torch import Tensor, nn

from shoal.base.errors import holders
from shoal.groups.calls import named
from shoal.groups.group import Group

COMPARING = named("comparing what differs")

_SAMPLE = 1024  # Elements of a large tensor, at even intervals.
_SMALL = 1 << 15  # Elements. Up to here, reading them all is about as quick as taking a sample.
_SMALL_OF_INTEGERS = 1 << 18  # Labels and masks, of which a single one may differ.


def is_due(count: int) -> bool:
    """For costly checks: the first few times, and then at widening intervals."""
    return count & (count - 1) == 0 or count % 1024 == 0


def is_comparable(tensor: Tensor | None) -> bool:
    """Whether its bytes are its values. A subclass's need not be."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter):
        return False
    return not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def sample_of(tensor: Tensor) -> Tensor:
    """What is compared of a dense tensor, with its values in plain order in memory."""
    count = tensor.numel()
    if count > _SMALL and (count > _SMALL_OF_INTEGERS or tensor.is_floating_point()):
        tensor = tensor.detach()
        if tensor.is_contiguous():
            tensor = tensor.view(-1)
        while (count := tensor.numel()) > 2 * _SAMPLE:  # `reshape` would copy it all.
            axis = tensor.shape.index(max(tensor.shape))
            tensor = tensor.movedim(axis, 0)[:: count // _SAMPLE | 1]
    elif tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def who_differs(group: Group, summary: Tensor) -> str | None:
    """Such as "replica 0 and replicas 1-2"; None if all agree. Every replica calls this.

    Hosts of different kinds may round differently, and that is no difference.
    """
    everyone = group.gather(COMPARING, summary.cpu())
    camps = [next(i for i, one in enumerate(everyone) if _is_close(one, each)) for each in everyone]
    return " and ".join(holders(camps).values()) if any(camps) else None


def _is_close(one: Tensor, other: Tensor) -> bool:
    if not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    tolerance = torch.finfo(one.dtype).eps ** 0.5 if one.itemsize < 4 else 1e-4
    scale = one.abs().nan_to_num(0, 0, 0).double().mean().nan_to_num().item()
    return torch.allclose(one, other, tolerance, tolerance * scale, equal_nan=True)
