"""Samples as JSON and raw bytes. They arrive with the very types that they had, or do not go.

The codec alone would not do: it turns a named tuple into a tuple and a `BatchEncoding` into a
dict, which a `collate_fn` can tell apart.
"""

import dataclasses
import json
from collections import OrderedDict, UserDict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.base import codec
from shoal.tensors.digests import bytes_of

_IN_JSON = {type(None), bool, int, float, str}
_IN_CODEC = {Tensor, np.ndarray, bytes, complex, torch.Size, torch.dtype, torch.device}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class CannotTravel(Exception):
    """Its message describes the value, as in "a JpegImageFile"."""


class UnknownClass(Exception):
    """This process has not yet packed anything of a class that it is to unpack."""


class Parcel(NamedTuple):
    outline: str
    data: Tensor  # The bytes of all tensors and arrays, end to end.


class Packer:
    """It builds only classes that it has itself packed, so a message can name no code to run."""

    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}

    def pack(self, value: Any) -> Parcel:
        """Raises `CannotTravel`."""
        chunks = [torch.empty(0, dtype=torch.uint8, device="cpu")]
        end = 0

        def keep(tensor: Tensor, _: str) -> list[Any]:
            nonlocal end
            chunks.append(bytes_of(tensor))
            start, end = end, end + tensor.nbytes
            return [start, end, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]

        return Parcel(json.dumps(self._outline(value, keep)), torch.cat(chunks))

    def unpack(self, parcel: Parcel) -> Any:
        """Raises `UnknownClass`."""

        def fetch(reference: list[Any]) -> Tensor:
            start, stop, dtype, shape = reference
            return parcel.data[start:stop].clone().view(getattr(torch, dtype)).view(shape)

        return self._build(json.loads(parcel.outline), fetch)

    def _outline(self, value: Any, keep: Any) -> Any:
        kind = type(value)
        if kind in _IN_JSON or (kind is list and _IN_JSON.issuperset(map(type, value))):
            return value
        if kind is list:
            return [self._outline(item, keep) for item in value]
        if kind in _SEQUENCES.values():
            return {kind.__name__: self._outline(list(value), keep)}
        if kind in _MAPPINGS.values():
            return {kind.__name__: self._outline([list(value), list(value.values())], keep)}
        if kind is np.str_:
            return {"text": str(value)}
        if isinstance(value, np.generic):  # To the codec, a float64 is a Python float.
            return {"scalar": self._outline(np.asarray(value), keep)}
        if kind in _IN_CODEC:
            return {"codec": _encode(value, keep)}
        name = f"{kind.__module__}.{kind.__qualname__}"
        outline = {"object": [name, self._outline(_contents(value), keep)]}
        self._classes[name] = kind
        return outline

    def _build(self, outline: Any, fetch: Any) -> Any:
        if isinstance(outline, list):
            return [
                item if type(item) in _IN_JSON else self._build(item, fetch) for item in outline
            ]
        if not isinstance(outline, dict):
            return outline
        ((tag, content),) = outline.items()
        if tag == "codec":
            return codec.decode(content, fetch)
        content = self._build(content, fetch)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](content)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](zip(*content, strict=True))
        if tag == "text":
            return np.str_(content)
        return content[()] if tag == "scalar" else self._instance(*content)

    def _instance(self, name: str, contents: Any) -> Any:
        if (kind := self._classes.get(name)) is None:
            raise UnknownClass(name)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, contents)
        instance = object.__new__(kind)
        for attribute, value in contents.items():
            object.__setattr__(instance, attribute, value)  # It may be frozen.
        return instance


def _encode(value: Any, keep: Any) -> Any:
    if isinstance(value, Tensor) and (value.requires_grad or not value.is_cpu):
        raise CannotTravel("a tensor that is on a GPU or requires a gradient")
    try:
        return codec.encode(value, "sample", keep, "")
    except (TypeError, ValueError):
        raise CannotTravel(f"an unusual {type(value).__name__} of {value.dtype}") from None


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
