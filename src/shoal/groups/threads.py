"""A group whose members are threads of one process."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, final

from torch import Tensor

from shoal.cluster.patience import DEFAULT_TIMEOUT, Patience
from shoal.groups.group import Call, Group, Op, fold, layout_key

_NAP = 0.05


@dataclass
class _Table:
    changed: threading.Condition = field(default_factory=threading.Condition)
    offers: dict[int, tuple[int, Any]] = field(default_factory=dict)  # Of the round under way.
    fates: dict[int, str] = field(default_factory=dict)


@final
class ThreadGroup(Group):
    transport = "threads"

    def __init__(self, rank: int, size: int, table: _Table, timeout: float) -> None:
        super().__init__(rank, size)
        self._table = table
        self._patience = Patience(rank, range(size), timeout)

    @classmethod
    def create(cls, size: int, timeout: float = DEFAULT_TIMEOUT) -> list["ThreadGroup"]:
        """Every member's end of a new group."""
        table = _Table()
        return [cls(rank, size, table, timeout) for rank in range(size)]

    def close(self) -> None:
        with self._table.changed:
            self._table.fates[self.rank] = "left the job"
            self._table.changed.notify_all()

    def _meet(self, call: Call, note: bytes) -> list[bytes] | None:
        return self._swap(call, call.key, note)

    def _reduce(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        everyone = self._swap(call, layout_key(call, tensors), tensors)
        if everyone is None:
            return False
        # Each member combines its own slice of each tensor, for all.
        for copies in zip(*everyone, strict=True):
            slices = [copy.view(-1).tensor_split(self.size)[self.rank] for copy in copies]
            result = fold(slices, op)
            for destination in slices:
                destination.copy_(result)
        return self._meet(call, b"") is not None

    def _spread(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> bool:
        everyone = self._swap(call, layout_key(call, tensors, roots), tensors)
        if everyone is None:
            return False
        for index, (tensor, root) in enumerate(zip(tensors, roots, strict=True)):
            if root != self.rank:
                tensor.view(-1).copy_(everyone[root][index].view(-1))
        return self._meet(call, b"") is not None

    def _swap(self, call: Call, key: int, offer: Any) -> list[Any] | None:
        """Every member's offer, or None if their keys differ."""
        table, start = self._table, time.monotonic()
        with table.changed:
            offers = table.offers
            offers[self.rank] = key, offer
            if len(offers) == self.size:
                table.offers = {}
                table.changed.notify_all()
            try:
                while missing := [rank for rank in range(self.size) if rank not in offers]:
                    self._patience.check(call.text, time.monotonic() - start, missing, table.fates)
                    table.changed.wait(_NAP)
            except BaseException:
                self.close()
                raise
        if any(other != key for other, _ in offers.values()):
            return None
        return [offers[rank][1] for rank in range(self.size)]
