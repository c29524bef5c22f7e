"""Fast 64-bit digests, by which replicas compare what they hold without sending it."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from shoal import compat
from shoal.base.nests import children
from shoal.tensors.buckets import bucketed

_FOLD_WIDTH = 4093  # A prime, so that the columns do not line up with a layer's.

_JOINED_BYTES = 32 << 20

_READ_ONLY, _WRITABLE = 0x100, 0x200
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def digest_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))


def digest(value: Any) -> int:
    """A digest of the contents of tensors, arrays, scalars and containers of them.

    An object of any other kind counts by its class alone: its `repr` may hold an address.
    """
    state = xxhash.xxh3_64()
    _feed(state, value)
    return state.intdigest()


def checksum(tensors: Sequence[Tensor]) -> int:
    """A digest of values alone, which is quicker than `digest` for many small CPU tensors."""
    return hash(tuple(map(_checksum, tensors)))


def persistent_checksum(tensors: Sequence[Tensor]) -> Callable[[], int]:
    """`checksum`, set up once for contiguous CPU tensors whose memory never moves."""
    memories = [*map(memory_of, tensors)]
    return lambda: hash(tuple(map(xxhash.xxh3_64_intdigest, memories)))


def _checksum(tensor: Tensor) -> int:
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return digest(tensor)
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    return xxhash.xxh3_64_intdigest(memory_of(plain))


def digest_each(tensors: list[Tensor | None]) -> list[int]:
    """One for each, to compare with another call's. The host waits only once for each GPU."""
    values = list(tensors)
    on_gpus: dict[torch.device, dict[int, Tensor]] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None and tensor.is_cuda and tensor.layout == torch.strided:
            on_gpus.setdefault(tensor.device, {})[index] = _folded(bytes_of(tensor))
    for sums in on_gpus.values():
        parts = torch.cat([*sums.values()]).cpu().split([*map(len, sums.values())])
        for index, part in zip(sums, parts, strict=True):
            values[index] = part
    return [*map(digest, values)]


def bytes_of(tensor: Tensor) -> Tensor:
    """A dense tensor's elements as flat bytes: a view where that is possible."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def memory_of(tensor: Tensor, is_writable: bool = False) -> memoryview:
    """A contiguous CPU tensor's bytes. After `numpy()`, it could never be resized again."""
    nbytes = tensor.nbytes
    if not nbytes or compat.is_zero_tensor(tensor):
        return memoryview(bytes(nbytes))
    return _memory_view(tensor.data_ptr(), nbytes, _WRITABLE if is_writable else _READ_ONLY)  # type: ignore[no-any-return]


def feed_memory(state: xxhash.xxh3_64, tensor: Tensor) -> None:
    state.update(memory_of(tensor))


def _feed(state: xxhash.xxh3_64, value: Any) -> None:
    if isinstance(value, Tensor) and value.layout != torch.strided:
        sparse = value.detach().to_sparse().coalesce()
        _feed(state, (sparse.indices(), sparse.values()))
    elif isinstance(value, Tensor):
        state.update(f"{value.dtype}{tuple(value.shape)}".encode())
        data = _folded(bytes_of(value)).cpu() if value.is_cuda else bytes_of(value.cpu())
        feed_memory(state, data)
    elif isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        state.update(value.tobytes())
    elif isinstance(value, (str, bytes, int, float, complex)):
        state.update(ascii(value).encode())
    elif (items := children(value)) is not None:
        state.update(b"[%d" % len(items))
        if type(value) is list and {*map(type, value)} == {int}:  # Such as a batch's indices.
            return state.update("".join(map(str, value)).encode())
        for item in (*value, *items) if isinstance(value, Mapping) else items:
            _feed(state, item)
    else:
        state.update(type(value).__name__.encode())


def _folded(data: Tensor) -> Tensor:
    """The sums of bytes by column, which is all that need leave a GPU."""
    whole = len(data) // _FOLD_WIDTH * _FOLD_WIDTH
    return torch.cat([data[:whole].view(-1, _FOLD_WIDTH).sum(0, dtype=torch.uint8), data[whole:]])


def summarise(tensors: Sequence[Tensor]) -> Tensor:
    """Some bytes that depend on all of one GPU's dense `tensors`, made in a few kernels."""
    joined = bucketed(tensors, _JOINED_BYTES, nbytes=attrgetter("nbytes"), key=attrgetter("dtype"))
    with torch.no_grad():
        return torch.cat([_folded(bytes_of(compat.flatten_all(each))) for each in joined])
