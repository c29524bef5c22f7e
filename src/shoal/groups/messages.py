"""Sending values between replicas as JSON and raw bytes, never as pickles."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.base import codec
from shoal.base.nests import map_leaves
from shoal.groups.calls import Call
from shoal.groups.group import Group
from shoal.tensors.digests import digest

_REFUSAL = (
    "cannot be sent between replicas. Send tensors, None, booleans, numbers, strings, bytes, and "
    "lists, tuples, sets and dicts of those."
)


def pack(value: Any) -> tuple[bytes, list[Tensor]]:
    """JSON that outlines `value`, with each tensor's dtype and shape; and the tensors, in order."""
    tensors: list[Tensor] = []

    def keep(tensor: Tensor, _: str) -> list[Any]:
        tensors.append(tensor)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return [len(tensors) - 1, dtype, list(tensor.shape), tensor.is_cpu]

    plain = map_leaves(lambda leaf: leaf.item() if isinstance(leaf, np.generic) else leaf, value)
    return json.dumps(codec.encode(plain, "value", keep, _REFUSAL)).encode(), tensors


def broadcast_value(group: Group, call: Call, value: Any, root: int, device: torch.device) -> Any:
    """`root`'s value; the others' are ignored. What was on an accelerator arrives on `device`."""
    text, tensors = pack(value) if group.rank == root else (b"", [])

    def allocate(entry: dict[str, Any]) -> dict[str, Any]:
        if "tensor" in entry and group.rank != root:
            _, dtype, shape, on_cpu = entry["tensor"]
            where = "cpu" if on_cpu else device
            tensors.append(torch.empty(shape, dtype=getattr(torch, dtype), device=where))
        return entry

    outline = json.loads(group.all_gather_bytes(call, text)[root], object_hook=allocate)
    if tensors:
        group.broadcast_many(call, tensors, [root] * len(tensors))
    return value if group.rank == root else codec.decode(outline, lambda entry: tensors[entry[0]])


def all_gather_json(group: Group, call: Call, value: Any) -> list[Any]:
    """Every member's value, which JSON can hold."""
    return [json.loads(text) for text in group.all_gather_bytes(call, json.dumps(value).encode())]


def all_equal(group: Group, call: Call, value: Any) -> bool:
    """Whether every member holds the same value, bit for bit. A dict's order does not count."""
    text, tensors = pack(value)

    def canonical(entry: dict[str, Any]) -> Any:
        ((kind, content),) = entry.items()
        if kind in ("dict", "ordered", "counter"):
            return {"dict": sorted(content, key=repr)}
        if kind == "tensor":
            return {kind: digest(tensors[content[0]].cpu())}
        return {"tuple": content} if kind == "size" else entry

    outline = json.loads(text, object_hook=canonical)
    return len(set(all_gather_json(group, call, digest(repr(outline))))) == 1
