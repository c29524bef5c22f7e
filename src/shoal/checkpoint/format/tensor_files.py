"""Writing safetensors files as streams, and mapping them.

The library writes only to a path on a disk, by a rename, or else builds the whole file in memory.
"""

import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash
from safetensors.torch import load, load_file, save
from torch import Tensor

from shoal.base.errors import CheckpointError
from shoal.checkpoint.storage.location import Location, Write
from shoal.tensors.devices import on_the_host
from shoal.tensors.digests import bytes_of, memory_of

_HEADER_BYTES = 100_000_000  # The library reads no longer one.

Listing = dict[str, dict[str, Any]]  # The size and checksum of each file, as a manifest has them.


class Form(NamedTuple):
    """A whole tensor, without its values."""

    dtype: torch.dtype
    shape: Sequence[int]

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tensor.dtype, tensor.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, rank: int, size: int) -> range:
        """Those of one replica among `size`. As with `torch.chunk`, the last may have none."""
        each = -(-self.shape[0] // size)
        return range(self.shape[0])[rank * each : (rank + 1) * each]

    def byte_range(self, rank: int, size: int) -> range:
        """Where those rows lie among the whole tensor's bytes."""
        rows, width = self.rows(rank, size), math.prod(self.shape[1:]) * self.dtype.itemsize
        return range(rows.start * width, rows.stop * width)


@contextmanager
def creating(path: Location, listed: Listing) -> Iterator[Write]:
    """To write a file from front to back. Once it is closed, it is `listed`."""
    checksum, nbytes = xxhash.xxh3_128(), 0

    def write(block: bytes | memoryview) -> None:
        nonlocal nbytes
        write_block(block)
        checksum.update(block)
        nbytes += len(block)

    with path.create() as write_block:
        yield write
    listed[path.name] = {"bytes": nbytes, "xxh128": checksum.hexdigest()}


def save_file(tensors: Mapping[str, Tensor], path: Location, listed: Listing) -> None:
    """Tied weights go in once for each name."""
    forms = {name: Form.of(tensors[name]) for name in sorted(tensors)}
    names = aligned(forms, forms)
    with creating(path, listed) as write:
        write(header({name: forms[name] for name in names}))
        for name in names:
            data = bytes_of(tensors[name].cpu())  # It must outlive the view of its memory.
            write(memory_of(data))


def map_file(file: BinaryIO) -> dict[str, Tensor]:
    with on_the_host():
        lasting = f"/proc/self/fd/{file.fileno()}"  # The library maps only a path.
        path = lasting if os.path.exists(lasting) else file.name
        # On Windows a mapped file's folder could not be pruned or renamed. A download has no name.
        if sys.platform == "win32" or not isinstance(path, str):
            file.seek(0)
            return load(file.read())
        return load_file(path)


def aligned(keys: Iterable[str], forms: Mapping[str, Form]) -> list[str]:
    """The widest dtypes go first, so that every tensor is aligned when the file is mapped."""
    return sorted(keys, key=lambda key: -forms[key].dtype.itemsize)


def header(forms: Mapping[str, Form]) -> bytes:
    """What precedes these tensors' bytes, which follow in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, form in forms.items():
        tag, packed = _described(form.dtype)
        shape = [*form.shape[:-1], *(length * packed for length in form.shape[-1:])]
        span = [offset, offset := offset + form.nbytes]
        entries[name] = {"dtype": tag, "shape": shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _HEADER_BYTES:
        raise CheckpointError(
            f"{len(forms)} tensors cannot be saved: the list of them has {len(text)} bytes, and "
            f"the limit is {_HEADER_BYTES}. Have `state_dict` stack small tensors into large ones."
        )
    return len(text).to_bytes(8, "little") + text


@cache
def _described(dtype: torch.dtype) -> tuple[str, int]:
    """What safetensors calls it, such as "BF16", and how many values it counts in one element.

    The library keeps its table private.
    """
    sample = save({"sample": torch.empty(1, dtype=dtype, device="cpu")})
    entry = json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])["sample"]
    return entry["dtype"], entry["shape"][0]
