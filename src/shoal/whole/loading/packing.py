"""Samples as JSON and raw bytes. They arrive with the very types that they had, or do not go.

By itself the codec turns a named tuple into a tuple and a `BatchEncoding` into a dict, which a
`collate_fn` can tell apart.
"""

import dataclasses
import json
from collections import OrderedDict, UserDict
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal import compat
from shoal.base import codec
from shoal.step.comparing import is_comparable
from shoal.tensors.digests import bytes_of

_IN_JSON = {type(None), bool, int, float, str}
_IN_CODEC = {*_IN_JSON, list, tuple, set, frozenset, dict, OrderedDict, bytes, complex}
_IN_CODEC |= {Tensor, np.ndarray, torch.Size, torch.dtype, torch.device}
_MOST_JOINED_BYTES = 16 << 10  # To copy a larger tensor once more costs more than to describe it.


class CannotTravel(Exception):
    """Its message describes the value, as in "a JpegImageFile"."""


class UnknownClass(Exception):
    """This process has not yet packed anything of a class that it is to unpack."""


class Packer:
    """It builds only classes that it has itself packed, so a message can name no code to run."""

    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}

    def pack(self, value: Any) -> tuple[str, Tensor]:
        """An outline, and the bytes of all tensors and arrays. Raises `CannotTravel`."""
        chunks, end = [torch.empty(0, dtype=torch.uint8, device="cpu")], 0

        def keep(tensor: Tensor, _: str) -> list[Any]:
            nonlocal end
            chunks.append(bytes_of(tensor))
            start, end = end, end + tensor.nbytes
            return [start, end, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]

        try:
            outline = codec.encode(value, "samples", keep, "", self._outline)
        except (TypeError, ValueError):
            raise CannotTravel("an array or tensor of an unusual dtype or layout") from None
        return json.dumps(outline), torch.cat(chunks)

    def unpack(self, outline: str, data: Tensor) -> Any:
        """Raises `UnknownClass`."""

        def fetch(reference: list[Any]) -> Tensor:
            start, stop, dtype, shape = reference
            return data[start:stop].clone().view(getattr(torch, dtype)).view(shape)

        return codec.decode(json.loads(outline), fetch, self._build)

    def _outline(self, value: Any, encode: Callable[[Any], Any]) -> Any:
        kind = type(value)
        if kind is list and _IN_JSON.issuperset(map(type, value)):
            return value  # Such as tokens, which would take long one by one.
        if kind is list and (together := _as_one(value)):
            return {"custom": encode(together)}
        if kind is Tensor and (value.requires_grad or not value.is_cpu):
            raise CannotTravel("a tensor that is on a GPU or requires a gradient")
        if kind in _IN_CODEC:
            return None
        if kind is np.str_:
            return {"custom": encode(("text", (str(value),)))}
        if isinstance(value, np.generic):  # To the codec, a float64 is a Python float.
            return {"scalar": encode(torch.from_numpy(np.array(value)))}
        name, contents = f"{kind.__module__}.{kind.__qualname__}", _contents(value)
        self._classes[name] = kind
        return {"custom": encode((name, contents))}

    def _build(self, name: str, contents: Any) -> Any:
        if name in _BUILDERS:
            return _BUILDERS[name](*contents)
        if (kind := self._classes.get(name)) is None:
            raise UnknownClass(name)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, contents)
        instance = object.__new__(kind)
        for attribute, value in contents.items():
            object.__setattr__(instance, attribute, value)  # It may be frozen.
        return instance


def _as_one(items: list[Any]) -> tuple[str, tuple[Any, ...]] | None:
    """Like samples as columns, or small tensors joined: a builder's name, and its arguments.

    Each value in an outline costs several microseconds on every replica, whatever its size.
    """
    first, kind = items[0], type(items[0])
    if len(items) < 2 or {*map(type, items)} != {kind}:
        return None
    if kind is tuple and first and {*map(len, items)} == {len(first)}:
        return "tuples", (*map(list, zip(*items, strict=True)),)
    # Keys of other kinds can be equal though they differ, as do 1 and True.
    if kind is dict and {type(key) for each in items for key in each} == {str}:
        is_alike = len({*map(tuple, items)}) == 1
        return ("dicts", ([*first], [(*each.values(),) for each in items])) if is_alike else None
    if kind is Tensor and all(each.dtype is first.dtype and _can_join(each) for each in items):
        return "tensors", (compat.flatten_all(items), json.dumps([each.shape for each in items]))
    return None


def _can_join(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and is_comparable(tensor)
    is_plain = is_dense and tensor.is_cpu and not tensor.requires_grad
    return is_plain and tensor.nbytes <= _MOST_JOINED_BYTES


def _cut_up(joined: Tensor, text: str) -> list[Tensor]:
    """Each has memory of its own, as a sample's tensor would."""
    shapes = json.loads(text)
    parts: Any = torch.ops.aten.split_with_sizes_copy(joined, [*map(prod, shapes)])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


_BUILDERS: dict[str, Callable[..., Any]] = {
    "text": np.str_,
    "tuples": lambda *columns: [*zip(*columns, strict=True)],
    "dicts": lambda keys, rows: [dict(zip(keys, row, strict=True)) for row in rows],
    "tensors": _cut_up,
}


def _contents(value: Any) -> Any:
    """The items of a named tuple, or the attributes of a dataclass or a `UserDict`."""
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, tuple) and hasattr(value, "_fields") and not attributes:
        return list(value)
    if isinstance(value, UserDict):
        return attributes
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, dict, list, tuple)):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)} | attributes
    raise CannotTravel(f"an object of the class `{type(value).__name__}`")
