"""The methods by which a strategy combines the replicas' values."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from shoal.algorithms.replica import Replica
from shoal.compat.core import eager
from shoal.groups import reductions
from shoal.groups.calls import Op, named
from shoal.groups.group import Group
from shoal.groups.messages import all_equal, broadcast_value
from shoal.replicas.distributed import (
    CommonNumber,
    Mapped,
    Mirrored,
    PerReplica,
    contributions,
    terms_of,
)
from shoal.replicas.tensor_like import resolved
from shoal.replicas.variables import Variable
from shoal.strategies.devices import canonical
from shoal.strategies.local import LocalReplicas

T = TypeVar("T")


class Collectives:
    """Part of `Strategy`, whose rules apply."""

    def __init__(self, local: LocalReplicas, reduces_on_one_device: bool) -> None:
        self._local = local
        self._reduces_on_one_device = reduces_on_one_device
        self._try_all_reduce = local.replicas[0].group.try_all_reduce

    # ---- Combining values ----

    @eager
    def reduce(self, op: str, value: Any, axis: int | None = None) -> Any:
        """Combine the replicas' values by "sum", "mean" or "only_first_replica".

        With `axis` it also reduces along that axis, on which parts may be uneven or empty; a mean
        then goes by the number of elements. Values are tensors, numbers and containers of those.
        """
        self._local.require_outside_run("reduce")
        if isinstance(value, Mapped):
            return _reduce_mapped(self._local.workers, op, value, axis)
        parts = PerReplica(contributions(op, value, self._local.count))
        result = self._local.collective(lambda r, v: reductions.reduce(r.group, op, v, axis), parts)
        return self._watched("reduce", value, result)

    def reduce_to(self, op: str, value: Any, destinations: Any) -> Mirrored:
        """Reduce a tensor onto a device, a list of them, or those of a variable or value."""
        return self.batch_reduce_to(op, [(value, destinations)])[0]

    @eager
    def batch_reduce_to(self, op: str, pairs: Iterable[tuple[Any, Any]]) -> list[Mirrored]:
        """`reduce_to` for each (value, destinations), in one fused exchange."""
        self._local.require_outside_run("reduce_to")
        local, pairs, doing = self._local, list(pairs), f"reduce_to({str(op)!r})"
        destinations = [self._devices_of(destination) for _, destination in pairs]
        terms = [terms_of(op, value, local.count) for value, _ in pairs]

        def reduce(group: Group, own: Sequence[Sequence[Tensor]]) -> list[Tensor]:
            return reductions.reduce_many(group, doing, op, own, local.context.size)

        if self._reduces_on_one_device:
            totals = reduce(local.workers, terms)
        else:
            parts = PerReplica([[each[index]] for each in terms] for index in range(local.count))
            totals = local.collective(lambda replica, own: reduce(replica.group, own), parts)
        return [
            Mirrored([total.to(device, copy=i > 0) for i, device in enumerate(devices)], devices)
            for total, devices in zip(totals, destinations, strict=True)
        ]

    @eager
    def gather(self, value: Any, axis: int = 0) -> Any:
        """Join the replicas' tensors along `axis`, in order. Parts may be uneven or empty."""
        self._local.require_outside_run("gather")
        result = self._local.collective(
            lambda r, v: reductions.gather(r.group, resolved(v), axis), value
        )
        return self._watched("gather", value, result)

    # ---- A replica's collectives ----

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> Tensor:
        """Replace `tensor` by its "sum", "mean", "min" or "max" over replicas, and return it."""
        # A small call takes under a microsecond, so even the `eager` wrapper would show.
        is_plain = not is_dynamo_compiling() and getattr(tensor, "grad_fn", None) is None
        if not is_plain or not self._try_all_reduce(tensor, op):
            self._all_reduce(tensor, op)
        return tensor

    @eager
    def _all_reduce(self, tensor: Tensor, op: Op) -> None:
        self._local.context.require_open("`all_reduce`")
        if isinstance(tensor, Tensor) and (replica := self._local.own) is not None:
            replica.step.dropped_gradients.watch_in_place(tensor, op)
            return replica.group.all_reduce(tensor, op)
        self._require_own_values("all_reduce", tensor)
        if not isinstance(tensor, PerReplica):
            raise TypeError(
                f"`all_reduce` works in place on a tensor, not on a {type(tensor).__name__}. "
                "For numbers and containers use `strategy.reduce('sum', value)`."
            )
        self._local.collective(lambda _, own: self.all_reduce(own, op), tensor)

    @eager
    def broadcast(self, value: T, root: int = 0) -> T:
        """Return replica `root`'s value: tensors, JSON scalars, bytes, or containers of those."""
        size = self._local.context.size
        if not isinstance(root, int) or not 0 <= root < size:
            raise ValueError(f"`root` must be from 0 to {size - 1}, not {root!r}.")
        call = named(f"broadcast(root={root})")

        def receive(replica: Replica, own: Any) -> Any:
            return broadcast_value(replica.group, call, resolved(own), root, replica.device)

        return cast(T, self._local.collective(receive, value))

    @eager
    def barrier(self) -> None:
        """Wait until every replica has arrived."""
        self._local.collective(lambda replica, _: replica.group.barrier())

    @eager
    def any(self, flag: object) -> bool:
        """Whether `flag` is true on any replica. This is how to stop a loop together."""
        votes = self._local.collective(
            lambda r, f: r.group.all_gather_bytes(named("any()"), bytes([bool(f)])), flag
        )
        return b"\1" in votes

    @eager
    def consensus(self, value: object) -> bool:
        """Whether all replicas hold the same value. It takes what `broadcast` does."""
        call = named("consensus()")
        return bool(
            self._local.collective(lambda r, v: all_equal(r.group, call, resolved(v)), value)
        )

    def _watched(self, method: str, given: Any, result: Any) -> Any:
        if (own := self._local.own) is None:
            return result
        return own.step.dropped_gradients.watch_result(method, given, result)

    def _require_own_values(self, method: str, value: object) -> None:
        if self._local.own is None and not isinstance(value, (PerReplica, CommonNumber)):
            raise RuntimeError(
                f"`{method}` takes each replica's own value, so it belongs inside a function that "
                "is given to `strategy.run`."
            )

    def _devices_of(self, destination: Any) -> Sequence[torch.device]:
        if isinstance(destination, (Variable, Mirrored)) and destination.devices:
            return destination.devices
        if isinstance(destination, (PerReplica, Tensor)):
            return self._local.context.devices
        listed = destination if isinstance(destination, (list, tuple)) else [destination]
        if not listed:
            raise ValueError(
                "There is no destination. Give a device, a list of them, or a variable."
            )
        return [canonical(device) for device in listed]


def _reduce_mapped(workers: Group, op: str, mapped: Mapped, axis: int | None) -> Tensor:
    """Every process adds up all of the items, so the rounding does not depend on who made them."""
    reductions.check_op(op)
    items = [reductions.as_tensor(item).cpu() for part in mapped.values for item in part]
    call = named("reducing a map")
    if not (first := broadcast_value(workers, call, items[:1], 0, torch.device("cpu"))):
        raise ValueError("`map` was given no items, so there is nothing to reduce.")
    stack: Tensor = reductions.gather(workers, torch.stack(items or first)[: len(items)], 0)
    if op == "only_first_replica":
        return stack[0]
    total = stack.sum(0) if axis is None else stack.sum(0).sum(axis)
    count = len(stack) * (1 if axis is None else stack[0].size(axis))
    return total / count if op == "mean" else total
