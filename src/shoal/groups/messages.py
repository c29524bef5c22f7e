"""Sending values between replicas as JSON and raw bytes, never as pickles."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.base.digests import digest
from shoal.groups.group import Call, Group

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, tensors: list[Tensor]) -> Any:
    """Describe `value` in JSON's terms. Its bulk data are appended to `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Tensor) and value.is_sparse:
        sparse = value.detach().coalesce()
        return {"sparse": encode([sparse.indices(), sparse.values(), list(sparse.shape)], tensors)}
    if isinstance(value, Tensor):
        tensors.append(value)
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor": [len(tensors) - 1, dtype, list(value.shape), value.is_cpu]}
    if isinstance(value, (bytes, bytearray)):
        return {"bytes": encode(torch.tensor(np.frombuffer(value, np.uint8)), tensors)}
    if isinstance(value, Mapping):
        return {"dict": [[encode(k, tensors), encode(v, tensors)] for k, v in value.items()]}
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            items = sorted(value, key=repr) if "set" in name else value
            return {name: [encode(item, tensors) for item in items]}
    raise TypeError(
        f"A {type(value).__name__} cannot be sent between replicas. Send tensors, None, booleans, "
        "numbers, strings, bytes, and lists, tuples, sets and dicts of those."
    )


def decode(description: Any, tensors: list[Tensor]) -> Any:
    """The inverse of `encode`. Containers come back as the built-in that they derive from."""
    if not isinstance(description, dict):
        return description
    ((kind, content),) = description.items()
    if kind == "tensor":
        return tensors[content[0]]
    if kind == "sparse":
        return torch.sparse_coo_tensor(*decode(content, tensors), check_invariants=True).coalesce()
    if kind == "bytes":
        return decode(content, tensors).numpy().tobytes()
    if kind == "dict":
        return {decode(key, tensors): decode(item, tensors) for key, item in content}
    return _SEQUENCES[kind](decode(item, tensors) for item in content)


def broadcast_value(group: Group, call: Call, value: Any, root: int, device: torch.device) -> Any:
    """`root`'s value; the others' are ignored. What was on an accelerator arrives on `device`."""
    tensors: list[Tensor] = []
    note = json.dumps(encode(value, tensors)).encode() if group.rank == root else b""
    note = group.all_gather_bytes(call, note)[root]

    def allocate(entry: dict[str, Any]) -> dict[str, Any]:
        if "tensor" in entry and group.rank != root:
            _, dtype, shape, on_cpu = entry["tensor"]
            where = "cpu" if on_cpu else device
            tensors.append(torch.empty(shape, dtype=getattr(torch, dtype), device=where))
        return entry

    description = json.loads(note, object_hook=allocate)
    if tensors:
        group.broadcast_many(call, tensors, [root] * len(tensors))
    return value if group.rank == root else decode(description, tensors)


def all_gather_json(group: Group, call: Call, value: Any) -> list[Any]:
    """Every member's value, which JSON can hold."""
    return [json.loads(note) for note in group.all_gather_bytes(call, json.dumps(value).encode())]


def all_equal(group: Group, call: Call, value: Any) -> bool:
    """Whether every member holds the same value, bit for bit. A dict's order does not count."""
    tensors: list[Tensor] = []

    def canonical(entry: dict[str, Any]) -> Any:
        if "tensor" in entry:
            return {"tensor": digest(tensors[entry["tensor"][0]].cpu())}
        return {"dict": sorted(entry["dict"], key=repr)} if "dict" in entry else entry

    outline = json.loads(json.dumps(encode(value, tensors)), object_hook=canonical)
    return len(set(all_gather_json(group, call, digest(repr(outline))))) == 1
