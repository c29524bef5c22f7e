"""Python values as tagged JSON, with their tensors set aside: for messages and for checkpoints.

Decoding runs no code, unlike unpickling. Stored checkpoints depend on the tags, so those are never
changed, only added to.
"""

import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "list": list}
_SEQUENCES |= {"set": set, "frozenset": frozenset}
_NOT_IN_SAFETENSORS = (torch.complex32, torch.complex128)

MOST_DEPTH = 300  # A dict in an outline takes three levels.
MOST_MARKS = 1 << 25  # Brackets, commas and quotes: what parsing allocates goes by their number.
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{},"'))
_LEVELS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))


def parse(text: bytes) -> Any:
    """`json.loads`, for text from outside. Raises `ValueError`, also for what is beyond limits."""
    require_within_limits(text)
    return json.loads(text.decode())


def require_within_limits(text: bytes) -> None:
    """Raise `ValueError` if parsing this JSON could exhaust the memory or the stack."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    if len(marks) > MOST_MARKS:
        raise ValueError(f"it has more than the limit of {MOST_MARKS} brackets, commas and quotes")
    is_quoted = np.logical_xor.accumulate(np.frombuffer(marks, np.uint8) == ord('"'))
    changes = np.frombuffer(marks.translate(_LEVELS), np.int8)[~is_quoted]
    # The sum passes the limit long before it could overflow.
    if changes.cumsum(dtype=np.int16).max(initial=0) > MOST_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MOST_DEPTH} levels")


def encode(
    value: Any, path: str, keep: Callable[[Tensor, str], Any], refusal: str, custom: Any = None
) -> Any:
    """An outline of `value` that JSON can hold.

    `keep(tensor, its path)` takes each dense tensor, and returns what the outline refers to it by.
    Any unknown kind of value raises `TypeError`: "`path` is a Thing, which {refusal}".
    `custom(value, encode)` is asked first, and returns an outline of its own or None.
    """

    def inner(item: Any, *steps: object) -> Any:
        return encode(item, "/".join([path, *map(format, steps)]), keep, refusal, custom)

    if custom and (outline := custom(value, inner)) is not None:
        return outline
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": repr(float(value))}
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, Tensor):
        tensor = value.detach()
        if tensor.is_sparse:
            tensor = tensor.coalesce()
            return {"sparse": inner([tensor.indices(), tensor.values(), tensor.shape])}
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise TypeError(f"`{path}` cannot be saved or sent: make it dense or sparse COO.")
        if tensor.dtype in _NOT_IN_SAFETENSORS:
            return {"pairs": inner(torch.view_as_real(tensor.resolve_conj()))}
        return {"tensor": keep(tensor, path)}
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: inner(torch.from_numpy(np.array(value)))}
    if isinstance(value, (bytes, bytearray)):
        return {"bytes": inner(torch.from_numpy(np.array(bytearray(value))))}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, (torch.dtype, torch.device)):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    if isinstance(value, deque):
        return {"deque": [inner(list(value)), value.maxlen]}
    if isinstance(value, Mapping):
        kind = next((tag for tag, base in _MAPPINGS.items() if isinstance(value, base)), "dict")
        return {kind: [[inner(key, "key"), inner(item, key)] for key, item in value.items()]}
    for kind, base in _SEQUENCES.items():
        if isinstance(value, base):
            items = sorted(value, key=repr) if "set" in kind else value
            return {kind: [inner(item, index) for index, item in enumerate(items)]}
    raise TypeError(f"`{path}` is a {type(value).__name__}, which {refusal}")


def decode(outline: Any, fetch: Callable[[Any], Tensor], custom: Any = None) -> Any:
    """The inverse of `encode`. `fetch` gives the tensor for what `keep` returned, and `custom` the
    value for the decoded content of an outline that is tagged "custom"."""
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    inner = partial(decode, fetch=fetch, custom=custom)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({inner(key): inner(item) for key, item in content})
    if kind in _SEQUENCES:
        return _SEQUENCES[kind]([*map(inner, content)])
    match kind, inner(content):
        case "custom", parts if custom:
            return custom(*parts)
        case "tensor", reference:
            return fetch(reference)
        case "float", text:
            return float(text)
        case "complex", text:
            return complex(text)
        case "device", text:
            return torch.device(text)
        case "dtype", text if isinstance(dtype := vars(torch).get(text), torch.dtype):
            return dtype
        case "array", tensor:
            return tensor.numpy().copy()
        case "scalar", tensor:
            return tensor.numpy()[()]
        case "bytes", tensor:
            return tensor.numpy().tobytes()
        case "pairs", tensor:
            return torch.view_as_complex(tensor)
        case "sparse", parts:
            indices, values, shape = parts
            return torch.sparse_coo_tensor(
                indices, values, shape, device=values.device, check_invariants=True
            ).coalesce()
        case "deque", (items, longest):
            return deque(inner(items), longest)
    raise ValueError(f"it has a value of the unknown kind {kind!r}")
