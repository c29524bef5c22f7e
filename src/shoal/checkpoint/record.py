"""A state as it is stored: an outline in JSON, and the tensors that it refers to by key."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from shoal.base import codec
from shoal.base.digests import digest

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
