"""Adding up tensors whose rows are mostly zeros, such as the gradient of an embedding table.

The sum of a row that is zero on every member is already in place, so only the other rows travel.
Which those are is read from the tensors' own bits each time, so it does not matter what made them.
A NaN is not zero, and neither is -0.0: members must end with the same bits.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shoal.base.timeline import timed
from shoal.groups.calls import Call, Op, with_layout
from shoal.groups.group import Group, Route
from shoal.tensors.digests import bytes_of, memory_of

try:
    from shoal.groups._kernel import flag_nonzero_rows
except ImportError:
    _HAS_KERNEL = False
else:
    _HAS_KERNEL = True

# Smaller tensors travel whole in about the time that it takes to agree on their rows.
LEAST_BYTES = 2 << 20
LEAST_BYTES_ON_NCCL = 256 << 20  # The host must also wait for the GPU, which then stands idle.
_SAMPLED_ROWS = 128


def is_worth_a_look(group: Group, tensor: Tensor) -> bool:
    """Whether skipping rows could pay. This is the same on all members, and reads no values."""
    if not group.spans_hosts:
        return False  # Within a host, a tensor is summed about as fast as its rows are found.
    least = LEAST_BYTES_ON_NCCL if group.on_nccl else LEAST_BYTES
    return not tensor.is_sparse and tensor.nbytes >= least


def looks_mostly_zero(tensor: Tensor) -> bool:
    """Whether, by a sample of a mean, averaging the next one without its zero rows would pay."""
    if tensor.is_sparse or not (tensor.is_contiguous() and (tensor.is_cpu or tensor.is_cuda)):
        return False
    # An odd interval does not fall in step with a layout, such as that of attention's heads.
    sample = tensor.detach()[:: len(tensor) // _SAMPLED_ROWS | 1]
    return bool(_nonzero_rows(sample).mean() <= 1 / 4)


def all_reduce_gradient(group: Group, call: Call, grad: Tensor, op: Op) -> None:
    """Sum or average one that may be a table's, for a caller that knows nothing of earlier ones.

    On NCCL it travels whole, since looking would make the host wait for dense gradients too.
    """
    is_searched = not group.on_nccl and is_worth_a_look(group, grad)
    reduce_nonzero_rows(group, call, [grad], op, [0] if is_searched else [])


def reduce_nonzero_rows(
    group: Group,
    call: Call,
    tensors: Sequence[Tensor],
    op: Op,
    places: Sequence[int],
    route: Route | None = None,
) -> None:
    """As `all_reduce_many`, but without the zero rows of the tensors at these `places`."""
    places = [i for i in places if not tensors[i].is_sparse]
    found = _rows_that_any_has(group, call, [tensors[i] for i in places]) if places else []
    sent, chosen = list(tensors), {}
    for i, rows in zip(places, found, strict=True):
        if len(rows) <= len(tensors[i]) / 2:  # Or copying them costs more than it saves.
            sent[i], chosen[i] = tensors[i].detach().index_select(0, rows), rows
    group.all_reduce_many(call, sent, op, route)
    for i, rows in chosen.items():
        tensors[i].detach().index_copy_(0, rows, sent[i])


@timed("exchange", "finding the rows to send")
def _rows_that_any_has(group: Group, call: Call, tensors: list[Tensor]) -> list[Tensor]:
    """For each tensor, the indices of the rows that are not zero on some member."""
    mine = np.packbits(np.concatenate([*map(_nonzero_rows, tensors)]))
    everyones = group.all_gather_bytes(with_layout(call, tensors), mine.tobytes())
    either = np.bitwise_or.reduce([np.frombuffer(each, np.uint8) for each in everyones])
    *flags, _ = np.split(np.unpackbits(either).view(bool), [*accumulate(map(len, tensors))])
    return [
        torch.as_tensor(np.flatnonzero(own), device=tensor.device)
        for own, tensor in zip(flags, tensors, strict=True)
    ]


def _nonzero_rows(tensor: Tensor) -> np.ndarray:
    """A flag for each row: whether any of its bits is set."""
    data = bytes_of(tensor)
    if not (_HAS_KERNEL and data.is_cpu):
        return data.view(len(tensor), -1).amax(1).bool().cpu().numpy()
    flag_nonzero_rows(memory_of(data), (flags := np.zeros(len(tensor), bool)).data)
    return flags
