"""The collective methods of a `ProcessGroup`: their names, their arguments and their plans."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from shoal.backend import reductions, transfers
from shoal.backend.reductions import Reduction
from shoal.backend.tensors import Place
from shoal.backend.transfers import Transfer
from shoal.compat.c10d import AllgatherOptions

Plan = Reduction | Transfer


class Method(NamedTuple):
    """A collective that Shoal can carry. Its full form is some tensors, and then its options."""

    planner: Callable[..., Plan | None]
    options: type
    depths: tuple[int, ...]  # Of each argument: 0 is a tensor, 1 a list, and 2 a list of lists.

    def plan(
        self, place: Place, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[Plan | None, Any]:
        """The plan of a call, or None if it is left to Gloo or NCCL; and its options."""
        if keywords or not (arguments and isinstance(arguments[-1], self.options)):
            arguments = self._full_form(arguments, keywords)
        if len(arguments) != len(self.depths) + 1:
            return None, None
        return self.planner(place, *arguments), arguments[-1]

    def _full_form(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """Spell out shorthand such as `allreduce(tensor, op)`. Empty if it is not understood.

        Both forms must take one route. Under DDP's `join`, a rank that has run out of data answers
        in shorthand the calls that the others make in full.
        """
        outputs_first = sorted(keywords, key=lambda name: not name.startswith("output"))
        tensors, options = [], self.options()
        for value in (*arguments, *map(keywords.get, outputs_first)):
            if isinstance(value, (Tensor, list, tuple)):
                tensors.append(value)
            elif isinstance(value, self.options):
                options = value
            elif isinstance(value, dist.ReduceOp) and hasattr(options, "reduceOp"):
                options.reduceOp = value
            elif isinstance(value, int) and hasattr(options, "rootRank"):
                options.rootRank = value
            elif value is not None:  # Such as a timeout of the call's own.
                return []
        if len(tensors) != len(self.depths):
            return []
        return [*map(_nested, tensors, self.depths), options]


def _nested(value: Any, depth: int) -> Any:
    """`value`, in as many more lists as put its tensors at `depth`."""
    inner = value
    while isinstance(inner, (list, tuple)) and inner:
        inner, depth = inner[0], depth - 1
    for _ in range(depth):
        value = [value]
    return value


_ALL_GATHER_SINGLE = Method(transfers.all_gather_single, AllgatherOptions, (0, 0))
_ALL_GATHER_SINGLES = Method(transfers.all_gather_single_coalesced, AllgatherOptions, (1, 1))
_REDUCE_SCATTER_SINGLE = Method(reductions.reduce_scatter_single, dist.ReduceScatterOptions, (0, 0))
_REDUCE_SCATTER_SINGLES = Method(
    reductions.reduce_scatter_single_coalesced, dist.ReduceScatterOptions, (1, 1)
)

# The collectives that the group does not spell out, under each name that some release of torch
# calls them by. Those with None are always Gloo's or NCCL's, as sends and receives are.
METHODS: dict[str, Method | None] = {
    "allreduce": Method(reductions.all_reduce, dist.AllreduceOptions, (1,)),
    "allreduce_coalesced": Method(
        reductions.all_reduce_coalesced, dist.AllreduceCoalescedOptions, (1,)
    ),
    "reduce": Method(reductions.reduce, dist.ReduceOptions, (1,)),
    "reduce_scatter": Method(reductions.reduce_scatter, dist.ReduceScatterOptions, (1, 2)),
    "reduce_scatter_single": _REDUCE_SCATTER_SINGLE,
    "_reduce_scatter_base": _REDUCE_SCATTER_SINGLE,
    "reduce_scatter_single_coalesced": _REDUCE_SCATTER_SINGLES,
    "reduce_scatter_tensor_coalesced": _REDUCE_SCATTER_SINGLES,
    "broadcast": Method(transfers.broadcast, dist.BroadcastOptions, (1,)),
    "allgather": Method(transfers.all_gather, AllgatherOptions, (2, 1)),
    "allgather_coalesced": Method(transfers.all_gather_coalesced, AllgatherOptions, (2, 1)),
    "all_gather_single": _ALL_GATHER_SINGLE,
    "_allgather_base": _ALL_GATHER_SINGLE,
    "all_gather_single_coalesced": _ALL_GATHER_SINGLES,
    "allgather_into_tensor_coalesced": _ALL_GATHER_SINGLES,
    "gather": None,
    "scatter": None,
    "alltoall": None,
    "all_to_all_single": None,
    "alltoall_base": None,
}
