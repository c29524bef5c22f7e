"""Writing safetensors files as streams.

The library writes only to a path on a disk, by a rename, or else builds the whole file in memory.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
import xxhash
from safetensors.torch import save
from torch import Tensor

from shoal.base.errors import CheckpointError
from shoal.checkpoint.location import Location
from shoal.checkpoint.rows import Form
from shoal.tensors.digests import bytes_of, memory_of

_HEADER_BYTES = 100_000_000  # The library reads no longer one.


def save_file(tensors: Mapping[str, Tensor], path: Location) -> dict[str, Any]:
    """Returns the manifest's entry for the file. Tied weights go in once for each name."""

    def blocks() -> Iterator[bytes | memoryview]:
        forms = {name: Form.of(tensors[name]) for name in sorted(tensors)}
        names = aligned(forms, forms)
        yield header({name: forms[name] for name in names})
        for name in names:
            data = bytes_of(tensors[name].cpu())  # It must outlive the view of its memory.
            yield memory_of(data)

    checksum, nbytes = xxhash.xxh3_128(), 0
    with path.create() as file:
        for block in blocks():
            file.write(block)
            checksum.update(block)
            nbytes += len(block)
    return {"bytes": nbytes, "xxh128": checksum.hexdigest()}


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
