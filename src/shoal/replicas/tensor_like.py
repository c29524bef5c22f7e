"""Letting an object stand for a tensor in torch's functions, methods and operators."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shoal.base.nests import map_leaves

_OPERATORS = """
    add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow matmul rmatmul
    neg pos abs ne lt le gt ge len iter bool int float index format array
"""
_IN_PLACE = {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_"}


class TensorLike:
    """Subclasses say which tensor they are at the moment, and how they are changed in place."""

    def _tensor(self) -> Tensor:
        raise NotImplementedError

    def _any_tensor(self) -> Tensor:
        """One of the right shape and dtype, which costs no communication."""
        raise NotImplementedError

    def _set_grad(self, grad: Tensor | None) -> None:
        raise NotImplementedError

    def _change(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if not args and isinstance(kwargs.get("tensor"), TensorLike):  # As `nn.init` passes it.
            target = kwargs.pop("tensor")
            return target._change("copy_", [func(target._tensor().detach().clone(), **kwargs)], {})
        if args and isinstance(args[0], TensorLike) and _is_in_place(getattr(func, "__name__", "")):
            return args[0]._change(func.__name__, args[1:], kwargs)
        if isinstance(kwargs.get("out"), TensorLike):
            raise TypeError("A variable cannot be `out=`. Use `variable.assign(result)`.")
        return func(*resolved(args), **resolved(kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == "data":
            return self  # Writes through it must follow the variable's rules too.
        if name in ("shape", "dtype", "ndim", "size", "dim", "numel", "requires_grad"):
            return getattr(self._any_tensor(), name)
        if _is_in_place(name):
            return lambda *args, **kwargs: self._change(name, args, kwargs)
        return getattr(self._tensor(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "grad":
            self._set_grad(value)
        elif name == "data":
            if value is not self:
                self._change("copy_", [value], {})
        elif name == "requires_grad":
            self._change("requires_grad_", [value], {})
        else:
            super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Tensor:
        return self._tensor()[resolved(key)].clone()  # A view could change one component alone.

    def __setitem__(self, key: Any, value: Any) -> None:
        changed = self._tensor().detach().clone()
        changed[resolved(key)] = resolved(value)
        self._change("set_", [changed], {})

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
