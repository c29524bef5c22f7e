"""A group of groups: members act among themselves first, and their leaders across groups."""

import json
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import final

from torch import Tensor

from shoal.groups.group import WIDER, Call, Group, Op, layout_key


@final
class NestedGroup(Group):
    """Part `part` has `sizes[part]` consecutive members, and its first is also in `outer`."""

    def __init__(
        self, inner: Group, outer: Group | None, sizes: Sequence[int], part: int, transport: str
    ) -> None:
        self._starts = [0, *accumulate(sizes)]
        super().__init__(self._starts[part] + inner.rank, self._starts[-1])
        self.transport = transport
        self.inner = inner
        self.outer = outer
        self._part = part

    @property
    def host(self) -> Group | None:
        return self.inner.host

    def close(self) -> None:
        self.inner.close()
        if self.outer is not None:
            self.outer.close()

    def _meet(self, call: Call, note: bytes) -> list[bytes] | None:
        local, relayed = self.inner._meet(call, note), b""
        if self.outer is not None:
            # A part that disagrees within itself makes a call that no other part can match.
            key = call.key if local else self._part
            parts = self.outer._meet(Call(key, call.text), _join(local or []))
            relayed = _join([note for part in parts for note in _split(part)]) if parts else b""
        relayed = self.inner.meet(Call(0, call.text), relayed)[0]
        return _split(relayed) if relayed else None

    def _reduce(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        if self._meet(Call(layout_key(call, tensors), call.text), b"") is None:
            return False
        self._reduce_agreed(call, tensors, op)
        return True

    def _reduce_agreed(self, call: Call, tensors: list[Tensor], op: Op) -> None:
        wide = [tensor.to(WIDER.get(tensor.dtype, tensor.dtype)) for tensor in tensors]
        partial_op: Op = "sum" if op == "mean" else op
        self.inner.reduce(call, wide, partial_op, agreed=True)
        if self.outer is not None:
            self.outer.reduce(call, wide, partial_op, agreed=True)
            for tensor in wide if op == "mean" else ():
                tensor.div_(self.size)
        self.inner.spread(call, wide, [0] * len(wide))
        for tensor, result in zip(tensors, wide, strict=True):
            if result is not tensor:
                tensor.copy_(result)

    def _spread(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> bool:
        if self._meet(Call(layout_key(call, tensors, roots), call.text), b"") is None:
            return False
        parts = [bisect_right(self._starts, root) - 1 for root in roots]
        ours = [index for index, part in enumerate(parts) if part == self._part]
        first = self._starts[self._part]
        self.inner.spread(call, [tensors[i] for i in ours], [roots[i] - first for i in ours])
        if self.outer is not None:
            self.outer.spread(call, tensors, parts)
        theirs = [tensor for tensor, part in zip(tensors, parts, strict=True) if part != self._part]
        self.inner.spread(call, theirs, [0] * len(theirs))
        return True


def _join(notes: Sequence[bytes]) -> bytes:
    return b"%b\n%b" % (json.dumps([len(note) for note in notes]).encode(), b"".join(notes))


def _split(joined: bytes) -> list[bytes]:
    lengths, _, data = joined.partition(b"\n")
    return [data[start:stop] for start, stop in pairwise([0, *accumulate(json.loads(lengths))])]
