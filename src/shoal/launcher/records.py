"""Reading a dataclass back from JSON that anyone may have written."""

from dataclasses import is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

_field_types = cache(get_type_hints)


def rebuild(kind: Any, value: object) -> Any:
    """`value` as a `kind`, with every field of its declared type. Raises `ValueError` otherwise."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType and parts[1:] == (NoneType,):
        return None if value is None else rebuild(parts[0], value)
    if origin is list and isinstance(value, list):
        return [rebuild(parts[0], item) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: rebuild(parts[1], item) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        types = _field_types(kind)
        if value.keys() == types.keys():
            return kind(**{name: rebuild(types[name], value[name]) for name in types})
    elif type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"A {type(value).__name__} is not a {kind}.")
