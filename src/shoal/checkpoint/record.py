"""A state as it is stored: an outline in JSON, and the tensors that it refers to by key.

Stored checkpoints depend on these tags, so they are never changed, only added to.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.base.digests import digest

_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "list": list}
_SEQUENCES |= {"set": set, "frozenset": frozenset}
_NOT_IN_SAFETENSORS = (torch.complex32, torch.complex128)


class Record(NamedTuple):
    """Named states. One replica's record may be laid over another's, and hold only what differs."""

    outlines: dict[str, Any]
    tensors: dict[str, Tensor]  # A key is the state's name, a slash, and the path within it.

    @classmethod
    def of(cls, states: Mapping[str, Any]) -> "Record":
        """It refers to the states' own tensors. Raises `TypeError` for what cannot be stored."""
        tensors: dict[str, Tensor] = {}
        return cls({name: _outline(each, name, tensors) for name, each in states.items()}, tensors)

    def state(self, name: str) -> Any:
        """New containers, around the record's own tensors."""
        return _fill(self.outlines[name], self.tensors)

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


def _outline(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    def of(item: Any, step: object) -> Any:
        return _outline(item, f"{path}/{step}", tensors)

    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": repr(float(value))}
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, Tensor):
        return _outline_tensor(value.detach(), path, tensors)
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: _outline(torch.from_numpy(np.array(value)), path, tensors)}
    if isinstance(value, (bytes, bytearray)):
        return {"bytes": _outline(torch.from_numpy(np.array(bytearray(value))), path, tensors)}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, (torch.dtype, torch.device)):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    if isinstance(value, deque):
        return {"deque": [_outline(list(value), path, tensors), value.maxlen]}
    if isinstance(value, Mapping):
        kind = next((tag for tag, base in _MAPPINGS.items() if isinstance(value, base)), "dict")
        return {kind: [[of(key, "key"), of(item, key)] for key, item in value.items()]}
    for kind, base in _SEQUENCES.items():
        if isinstance(value, base):
            items = sorted(value, key=repr) if "set" in kind else value
            return {kind: [of(item, index) for index, item in enumerate(items)]}
    raise TypeError(
        f"`{path}` is a {type(value).__name__}, which a checkpoint cannot hold: loading runs no "
        "code. Have `state_dict` return tensors, arrays, numbers, strings and containers of those."
    )


def _outline_tensor(tensor: Tensor, path: str, tensors: dict[str, Tensor]) -> Any:
    if tensor.is_sparse:
        sparse = tensor.coalesce()
        return {
            "sparse": _outline([sparse.indices(), sparse.values(), sparse.shape], path, tensors)
        }
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"`{path}` cannot be saved: only dense and sparse COO tensors can.")
    if tensor.dtype in _NOT_IN_SAFETENSORS:
        return {"pairs": _outline(torch.view_as_real(tensor.resolve_conj()), path, tensors)}
    while path in tensors:  # As with the keys 1 and "1".
        path += "'"
    tensors[path] = tensor
    return {"tensor": path}


def _fill(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_fill(k, tensors): _fill(v, tensors) for k, v in content})
    if kind in _SEQUENCES:
        return _SEQUENCES[kind]([_fill(item, tensors) for item in content])
    match kind, _fill(content, tensors):
        case "tensor", key:
            return tensors[key]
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
            return torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
        case "deque", (items, longest):
            return deque(_fill(items, tensors), longest)
    raise ValueError(f"it has a value of the unknown kind {kind!r}")
