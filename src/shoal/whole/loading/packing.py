"""Samples as JSON and raw bytes. They arrive with the very types that they had, or do not go.

By itself the codec turns a named tuple into a tuple and a `BatchEncoding` into a dict, which a
`collate_fn` can tell apart.
"""

import dataclasses
import json
from collections import OrderedDict, UserDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.base import codec
from shoal.tensors.digests import bytes_of

_IN_JSON = {type(None), bool, int, float, str}
_IN_CODEC = {*_IN_JSON, list, tuple, set, frozenset, dict, OrderedDict, bytes, complex}
_IN_CODEC |= {Tensor, np.ndarray, torch.Size, torch.dtype, torch.device}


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
        if kind is Tensor and (value.requires_grad or not value.is_cpu):
            raise CannotTravel("a tensor that is on a GPU or requires a gradient")
        if kind in _IN_CODEC:
            return None
        if kind is np.str_:
            return {"custom": encode(("text", str(value)))}
        if isinstance(value, np.generic):  # To the codec, a float64 is a Python float.
            return {"scalar": encode(torch.from_numpy(np.array(value)))}
        name, contents = f"{kind.__module__}.{kind.__qualname__}", _contents(value)
        self._classes[name] = kind
        return {"custom": encode((name, contents))}

    def _build(self, name: str, contents: Any) -> Any:
        if name == "text":
            return np.str_(contents)
        if (kind := self._classes.get(name)) is None:
            raise UnknownClass(name)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, contents)
        instance = object.__new__(kind)
        for attribute, value in contents.items():
            object.__setattr__(instance, attribute, value)  # It may be frozen.
        return instance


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
