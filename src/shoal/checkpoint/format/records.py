"""A job's state as checkpoints hold it: JSON outlines, and the tensors that they refer to."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.base import codec
from shoal.compat.sharding import require_whole_tensors
from shoal.tensors.digests import digest

_REFUSAL = (
    "a checkpoint cannot hold: loading runs no code. Have `state_dict` return tensors, arrays, "
    "numbers, strings and containers of those."
)


class Record(NamedTuple):
    """Named states. One replica's record may be laid over another's, and hold only what differs."""

    outlines: dict[str, Any]
    tensors: dict[str, Tensor]  # A key is the state's name, a slash, and the path within it.

    @classmethod
    def of(cls, states: Mapping[str, Any]) -> "Record":
        """It refers to the states' own tensors. Raises `TypeError` for what cannot be stored."""
        tensors: dict[str, Tensor] = {}

        def keep(tensor: Tensor, path: str) -> str:
            while path in tensors:  # As with the keys 1 and "1".
                path += "'"
            tensors[path] = tensor
            return path

        outlines = {name: codec.encode(each, name, keep, _REFUSAL) for name, each in states.items()}
        require_whole_tensors(tensors.items(), "What the Checkpointer was given")
        return cls(outlines, tensors)

    def state(self, name: str) -> Any:
        """New containers, around the record's own tensors."""
        return codec.decode(self.outlines[name], self.tensors.__getitem__)

    def over(self, base: "Record") -> "Record":
        return Record(base.outlines | self.outlines, base.tensors | self.tensors)

    def digests(self) -> dict[str, int]:
        """One for each tensor, by its key; and for each outline, by its name and a colon."""
        outlines = {f"{name}:": digest(repr(outline)) for name, outline in self.outlines.items()}
        return outlines | {key: digest(tensor) for key, tensor in self.tensors.items()}

    def only(self, keys: Container[str]) -> "Record":
        """The parts that `digests` calls by these keys."""
        return Record(
            {name: outline for name, outline in self.outlines.items() if f"{name}:" in keys},
            {key: tensor for key, tensor in self.tensors.items() if key in keys},
        )

    def without(self, keys: Container[str]) -> "Record":
        """All but these tensors. The outlines still refer to them."""
        return Record(self.outlines, {k: t for k, t in self.tensors.items() if k not in keys})


@dataclass(frozen=True)
class Checkpoint:
    """A whole job at one step."""

    step: int
    about: dict[str, dict[str, Any]]  # For each state: its "kind", and what it must fit.
    records: list[Record]  # Replica 0's, and then what differs from it on each other replica.
    sharded: frozenset[str] = frozenset()  # The keys of the tensors that were shards.

    def states(self, name: str) -> list[Any]:
        """Each replica's. Those that are the same as replica 0's are the same object."""
        base = self.records[0]
        first = base.state(name)
        return [first] + [
            own.over(base).state(name)
            if name in own.outlines or any(key.partition("/")[0] == name for key in own.tensors)
            else first
            for own in self.records[1:]
        ]


def merged(values: list[Any]) -> Any:
    """One value for a model from each replica's: their mean, if they have drifted apart."""
    first = values[0]
    if not (isinstance(first, Tensor) and first.is_floating_point()):
        return first
    # A buffer whose shape differs between replicas is a cache.
    if all(each is first for each in values) or any(each.shape != first.shape for each in values):
        return first
    return torch.stack([each.detach().cpu() for each in values]).mean(0)
