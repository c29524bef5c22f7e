"""Letting an object stand for a tensor in torch's functions, methods and operators."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shoal.base.nests import map_leaves

_OPERATORS = """
    add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow matmul rmatmul
    neg pos abs lt le gt ge getitem len iter bool int float index format array
"""
_IN_PLACE = {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_"}


class TensorLike:
    """Subclasses say which tensor they are at the moment, and how they are changed in place."""

    def _tensor(self) -> Tensor:
        raise NotImplementedError

    def _change(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], TensorLike) and _is_in_place(getattr(func, "__name__", "")):
            return args[0]._change(func.__name__, args[1:], kwargs)
        if isinstance(kwargs.get("out"), TensorLike):
            raise TypeError("A variable cannot be `out=`. Use `variable.assign(result)`.")
        return func(*resolved(args), **resolved(kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if _is_in_place(name):
            return lambda *args, **kwargs: self._change(name, args, kwargs)
        return getattr(self._tensor(), name)

    def __eq__(self, other: object) -> Any:
        return self._tensor() == resolved(other)

    def __hash__(self) -> int:
        return id(self)


def resolved(nest: Any) -> Any:
    return map_leaves(lambda leaf: leaf._tensor() if isinstance(leaf, TensorLike) else leaf, nest)


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _reading(name: str) -> Callable[..., Any]:
    def operator(self: TensorLike, *args: Any) -> Any:
        tensor = self._tensor()
        is_conversion = name in ("__float__", "__array__")
        return getattr(tensor.detach() if is_conversion else tensor, name)(*resolved(args))

    return operator


def _writing(method: str) -> Callable[..., Any]:
    def operator(self: TensorLike, other: Any) -> TensorLike:
        self._change(method, [other], {})
        return self

    return operator


for _name in _OPERATORS.split():
    setattr(TensorLike, f"__{_name}__", _reading(f"__{_name}__"))
for _name, _method in _IN_PLACE.items():
    setattr(TensorLike, f"__{_name}__", _writing(_method))
