"""The note that replicas swap to agree on which gradients to exchange."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = struct.Struct("<??BqqqQI")
_MODEL = struct.Struct("<II")


class Report(NamedTuple):
    """What a replica tells the others at the end of a backward, or before a step."""

    stepping: bool
    idle: bool  # It has no weight.
    changes: int  # Flags for what has changed under a plan: since the last step, or a bucket.
    progress: int  # A hash of how far it is in its data.
    batch: int  # A hash of the batch that the gradients came from, or 0 if that is unknown.
    settings: int  # A hash of the weights in a backward, or of the hyperparameters in a step.
    edits: int  # A digest of the gradients that the user has edited.
    sent: int  # Buckets that went ahead during the backward.
    codes: bytes  # One for each gradient.

    def pack(self) -> bytes:
        return _HEADER.pack(*self[:-1]) + self.codes

    @classmethod
    def unpack(cls, note: bytes) -> "Report":
        return cls._make([*_HEADER.unpack_from(note), note[_HEADER.size :]])


def of_model(number: int, codes: bytes) -> bytes:
    """One model's part of a backward's `codes`."""
    return _MODEL.pack(number, len(codes)) + codes


def by_model(codes: bytes) -> Iterator[tuple[int, bytes]]:
    while codes:
        number, count = _MODEL.unpack_from(codes)
        yield number, codes[_MODEL.size : _MODEL.size + count]
        codes = codes[_MODEL.size + count :]
