"""A group of groups: members act among themselves first, and their leaders across groups."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import final

import torch
from torch import Tensor

from shoal.groups.calls import Call, Op, with_layout
from shoal.groups.group import WIDER, Group, GroupSpec, Route, join_payloads, split_payloads


@final
class NestedGroup(Group):
    """`parts` lists the ranks in each inner group. The first of each is also in `outer`.

    `make_flat` makes a plain group of the same members, for routes that are not hierarchical.
    """

    def __init__(
        self,
        spec: GroupSpec,
        inner: Group,
        outer: Group | None,
        parts: Sequence[Sequence[int]],
        make_flat: Callable[[], Group] | None = None,
    ) -> None:
        super().__init__(spec)
        self._inner, self._reaches = inner, inner._reaches
        self._outer = outer
        self._places = {r: (p, i) for p, ranks in enumerate(parts) for i, r in enumerate(ranks)}
        self._part = self._places[self.rank][0]
        self._make_flat = make_flat
        self._flat: Group | None = None
        self._round = 0

    @classmethod
    def of_threads(cls, threads: Group, workers: Group) -> "NestedGroup":
        """All of a job's replicas, from the group of this worker's threads and that of workers."""
        replicas = [[replica] for member in workers.members for replica in member]
        rank = workers.members[workers.rank][threads.rank]
        spec = GroupSpec(
            rank, replicas, f"threads+{workers.transport}", spans_hosts=workers.spans_hosts
        )
        return cls(spec, threads, None if threads.rank else workers, workers.members)

    @property
    def host(self) -> Group | None:
        return self._inner.host

    def rounds(self, is_exact: bool = False) -> int:
        return self._round

    def settle(self) -> None:
        if self._outer is not None:
            self._outer.settle()

    def _disconnect(self) -> None:
        self._make_flat = None  # It holds the store.
        for group in filter(None, (self._inner, self._outer, self._flat)):
            group.close()

    def _all_gather_bytes(self, call: Call, payload: bytes) -> list[bytes] | None:
        self._round += 1  # Every collective begins with this one.
        local, relayed = self._inner._all_gather_bytes(call, payload), b""
        with self._between_parts() as outer:
            if outer is not None:
                # A part that disagrees within itself makes a call that no other part can match.
                key = call.key if local else self._part
                relayed = join_payloads(
                    outer._all_gather_bytes(Call(key, call.text), join_payloads(local or [])) or []
                )
            relayed = self._inner.all_gather_bytes(call._replace(key=0), relayed)[0]
        parts = [split_payloads(part) for part in split_payloads(relayed)]
        return [parts[p][i] for _, (p, i) in sorted(self._places.items())] if parts else None

    def _reduce(self, call: Call, tensors: list[Tensor], op: Op, route: Route | None) -> None:
        if route is None:
            self.all_gather_bytes(with_layout(call, tensors))
            route = Route()
        if self._make_flat is not None and not route.hierarchical:
            self._flat = self._flat or self._make_flat()
            return self._flat.all_reduce_many(call, tensors, op, route)
        # A sum of float16 may overflow, so that is widened whatever the route.
        is_narrow = not route.widen and tensors[0].dtype is torch.bfloat16
        wide = [t if is_narrow else t.to(WIDER.get(t.dtype, t.dtype)) for t in tensors]
        partial_op: Op = "sum" if op == "mean" else op
        self._inner.all_reduce_many(call, wide, partial_op, Route())
        with self._between_parts() as outer:
            if outer is not None:
                outer.all_reduce_many(call, wide, partial_op, route)
                for tensor in wide if op == "mean" else ():
                    tensor.div_(self.size)
            self._inner.broadcast_many(call, wide, [0] * len(wide))
        for tensor, result in zip(tensors, wide, strict=True):
            if result is not tensor:
                tensor.copy_(result)

    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> None:
        self.all_gather_bytes(with_layout(call, tensors, roots))
        places = [self._places[root] for root in roots]
        ours = [index for index, (part, _) in enumerate(places) if part == self._part]
        self._inner.broadcast_many(call, [tensors[i] for i in ours], [places[i][1] for i in ours])
        theirs = [t for t, (part, _) in zip(tensors, places, strict=True) if part != self._part]
        with self._between_parts() as outer:
            if outer is not None:
                outer.broadcast_many(call, tensors, [part for part, _ in places])
            self._inner.broadcast_many(call, theirs, [0] * len(theirs))

    @contextmanager
    def _between_parts(self) -> Iterator[Group | None]:
        """The leaders' group, if this is a leader. Its own part does not blame it for the wait."""
        was_lenient, self._inner.is_lenient = self._inner.is_lenient, True
        try:
            yield self._outer
        except BaseException:
            if self._inner.host is not None:
                self._inner.close()  # So that the other processes here stop waiting.
            raise
        finally:
            self._inner.is_lenient = was_lenient
