"""A variable as torch sees it: an object that stands for a tensor, and a tensor on each device."""

from collections.abc import Callable, Sequence
from typing import Any, Self, final

import torch
from torch import Tensor, nn

from shoal.base.nests import map_leaves
from shoal.replicas.distributed import Distributed

_OPERATORS = """
    add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow matmul rmatmul
    neg pos abs ne lt le gt ge len iter bool int float index format array
"""
_IN_PLACE = {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_"}


@final
class Component(nn.Parameter):
    """A variable's tensor on one device. Writing to it involves no other replica."""

    name: str = ""
    owner: Distributed | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def read_value(self) -> Tensor:
        return self.detach().clone()

    def assign(self, value: Any) -> Self:
        return self._write("copy_", value)

    def assign_add(self, value: Any) -> Self:
        return self._write("add_", value)

    def assign_sub(self, value: Any) -> Self:
        return self._write("sub_", value)

    def _write(self, method: str, value: Any) -> Self:
        getattr(self.detach(), method)(fitted(value, self, self.name))
        return self


def fitted(value: Any, target: Tensor, name: str) -> Tensor:
    """`value` as a tensor that can be written to `target`."""
    value = resolved(value)
    given = value if isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")
    if not torch.can_cast(given.dtype, target.dtype):
        raise TypeError(f"`{name}` holds {target.dtype}, so a value of {given.dtype} does not fit.")
    if given.ndim and given.shape != target.shape:
        raise ValueError(f"`{name}` has shape {tuple(target.shape)}, not {tuple(given.shape)}.")
    return torch.as_tensor(value, dtype=target.dtype, device=target.device).detach()


class TensorLike(Distributed):
    """Works in torch's functions, methods and operators, as whichever tensor it is just then."""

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
    return lambda self, other: self._change(method, [other], {})


for _name in _OPERATORS.split():
    setattr(TensorLike, f"__{_name}__", _reading(f"__{_name}__"))
for _name, _method in _IN_PLACE.items():
    setattr(TensorLike, f"__{_name}__", _writing(_method))
