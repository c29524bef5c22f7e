"""Fast 64-bit digests, by which replicas compare what they hold without sending it."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from shoal.base.nests import children

_FOLD_WIDTH = 4093  # A prime, so that the columns do not line up with a layer's.

_READ_ONLY = 0x100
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


def bytes_of(tensor: Tensor) -> Tensor:
    """A dense tensor's elements as flat bytes: a view where that is possible."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def feed_memory(state: xxhash.xxh3_64, tensor: Tensor) -> None:
    """Hash a contiguous CPU tensor. After `numpy()`, it could never be resized again."""
    if nbytes := tensor.nbytes:
        state.update(_memory_view(tensor.data_ptr(), nbytes, _READ_ONLY))


def _feed(state: xxhash.xxh3_64, value: Any) -> None:
    if isinstance(value, Tensor) and value.layout != torch.strided:
        sparse = value.detach().to_sparse().coalesce()
        _feed(state, (sparse.indices(), sparse.values()))
    elif isinstance(value, Tensor):
        state.update(f"{value.dtype}{tuple(value.shape)}".encode())
        feed_memory(state, _on_host(bytes_of(value if value.is_cuda else value.cpu())))
    elif isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        state.update(value.tobytes())
    elif isinstance(value, (str, bytes, int, float, complex)):
        state.update(ascii(value).encode())
    elif (items := children(value)) is not None:
        state.update(b"[%d" % len(items))
        for item in (*value, *items) if isinstance(value, Mapping) else items:
            _feed(state, item)
    else:
        state.update(type(value).__name__.encode())


def _on_host(data: Tensor) -> Tensor:
    """Bring bytes to the host; from a GPU, only their sums by column."""
    if data.is_cpu:
        return data
    whole = len(data) // _FOLD_WIDTH * _FOLD_WIDTH
    folded = data[:whole].view(-1, _FOLD_WIDTH).sum(0, dtype=torch.uint8)
    return torch.cat([folded, data[whole:]]).cpu()
