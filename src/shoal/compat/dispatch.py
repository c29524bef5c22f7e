"""The private parts of torch's dispatcher that a tensor subclass needs."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial, wraps
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from shoal.base.nests import map_tensors
from shoal.compat.borrowing import borrow
from shoal.compat.core import F, uncompiled
from shoal.compat.tracing import without_modes

Operator = Any  # One overload, such as `torch.ops.aten.add.Tensor`.

NO_TORCH_FUNCTION: Any = borrow("torch._C._disabled_torch_function_impl")

# False for the wrappers of `vmap` and the like, whose type is `Tensor` too.
has_memory: Callable[[Tensor], bool] = borrow("torch._C._has_storage")

_make_wrapper = borrow("torch.Tensor._make_wrapper_subclass")
_functorch = borrow("torch._C._functorch")
_leave_transform = borrow("torch._functorch.pyfunctorch.temporarily_pop_interpreter_stack")
_INTERCEPTING = threading.Lock()
_MAKE_PLAIN: dict[type, Callable[[Any], Tensor]] = {}
_COMPOSITE = borrow("torch._C.DispatchKey.CompositeImplicitAutograd")
_OWN_KERNEL = borrow("torch._C.DispatchKey.CPU")

# Operators that do more than their schemas say.
_UNDECLARED_VIEWS = {"aten._unsafe_view", "aten.unsafe_split", "aten.unsafe_split_with_sizes"}
_UNDECLARED_WRITES = {"running_mean", "running_var"}


class Schema(NamedTuple):
    """What an operator declares about itself."""

    name: str  # Without the overload: "aten.add_".
    arguments: tuple[str, ...]
    positional: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]  # The arguments that it changes.
    has_out: bool
    is_view: bool
    changes_shape: bool  # In place, as `squeeze_` does.
    is_pointwise: bool
    is_random: bool
    run: Callable[..., Any]  # Calls it through the dispatcher, without a Python frame.
    decomposition: Callable[..., Any] | None  # If it is only ever made of other operators.


@cache
def schema_of(op: Operator) -> Schema:
    name, arguments = op._schema.name.replace("::", "."), op._schema.arguments
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_composite = (
        torch._C._dispatch_has_kernel(op.name())
        and has_kernel(_COMPOSITE)
        and not has_kernel(_OWN_KERNEL)
    )
    return Schema(
        name=name,
        arguments=tuple(argument.name for argument in arguments),
        positional=tuple(argument.name for argument in arguments if not argument.kwarg_only),
        defaults={argument.name: argument.default_value for argument in arguments},
        written=tuple(a.name for a in arguments if a.is_write or a.name in _UNDECLARED_WRITES),
        has_out=any(argument.is_out for argument in arguments),
        is_view=op.is_view or name in _UNDECLARED_VIEWS,
        changes_shape=torch.Tag.inplace_view in op.tags,
        is_pointwise=torch.Tag.pointwise in op.tags,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        run=op._op,
        decomposition=partial(op._op_dk, _COMPOSITE) if is_composite else None,
    )


def call_as_usual(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call an operator from `__torch_dispatch__`, where torch ignores lazy `conj()` and negation.

    Kernels such as `pinv`'s make those themselves, and would give wrong results.
    """
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.Conjugate, False), exclude(keys.Negative, False):
        return op(*args, **kwargs)


def make_wrapper(
    cls: type,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """An instance of a tensor subclass that has no memory. Asking C++ for its address raises."""
    wrapper: Any = _make_wrapper(cls, shape, strides, offset, None, dtype, torch.strided, device)
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def before_taking_memory(kind: type, make_plain: Callable[[Any], Tensor]) -> None:
    """From now on, what would take over the memory of a `kind` of wrapper gets `make_plain`'s.

    No operator tells the wrapper of these. `Subclass(x)` and `_make_subclass` would raise,
    `Parameter(x)` would be another wrapper, and `plain.data = x` would leave a null address.
    """
    with _INTERCEPTING:  # Torch refuses a second kernel.
        _MAKE_PLAIN[kind] = make_plain
        _intercept()


@cache
def _intercept() -> object:
    def convert(value: Any) -> Any:
        for kind, make_plain in _MAKE_PLAIN.items():
            if isinstance(value, kind):
                return make_plain(value)
        return value

    def converting(construct: Callable[..., Any]) -> Any:
        @wraps(construct)
        def constructor(*args: Any, **kwargs: Any) -> Any:
            # A wrapper is a `Tensor` as it is, though older torch refuses to say so.
            if not any(each is Tensor for each in args) or torch.__version__ < "2.13":
                args, kwargs = (*map(convert, args),), {k: convert(v) for k, v in kwargs.items()}
            return construct(*args, **kwargs)

        return constructor

    for owner, name in (Tensor, "__new__"), (Tensor, "_make_subclass"), (nn.Parameter, "__new__"):
        setattr(owner, name, staticmethod(converting(getattr(owner, name))))
    Tensor.as_subclass = converting(Tensor.as_subclass)  # type: ignore[method-assign]

    may_take = torch.ops.aten._has_compatible_shallow_copy_type.default  # `.data =` asks this.

    def before_setting_data(taker: Tensor, giver: Tensor) -> Any:
        if any(isinstance(giver, kind) and not isinstance(taker, kind) for kind in _MAKE_PLAIN):
            replace_wrapper(giver, convert(giver))
        return may_take._op_dk(_COMPOSITE, taker, giver)

    library = torch.library.Library("aten", "IMPL")
    library.impl(may_take, before_setting_data, "PythonTLSSnapshot")  # Only wrappers have this key.
    return library  # The cache keeps it, and so the kernel, alive.


def replace_wrapper(wrapper: Tensor, other: Tensor) -> None:
    """Give a wrapper the shape, strides and dtype of another, unseen by autograd."""
    torch._C.TensorBase.data.__set__(wrapper, other)  # type: ignore[attr-defined]


def data_of(tensor: Tensor) -> Tensor:
    """`tensor.data`, for a subclass that overrides it."""
    return torch._C.TensorBase.data.__get__(tensor)  # type: ignore[attr-defined,no-any-return]


def accumulating_leaf() -> Tensor | None:
    """The tensor whose `.grad` autograd is now filling in, if any."""
    node = torch._C._current_autograd_node()
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None  # type: ignore[attr-defined]


def outside_vmap(method: F) -> F:
    """For a `method(owner, grad, ...)` that communicates, which `vmap`'s wrappers cannot do.

    Given a batch of gradients, as by `is_grads_batched`, it runs once on them all, stacked along a
    new last axis. The tensors that it returns must end with that axis too.
    """

    @wraps(method)
    @uncompiled
    def call(owner: Any, grad: Tensor, *args: Any) -> Any:
        top = _functorch.peek_interpreter_stack()
        if top is not None and top.key() == _functorch.TransformType.Vmap:
            level, add_axis = top.level(), _functorch._add_batch_dim
            stack, axis = _functorch._unwrap_batched(grad, level)
            outside: Any = _leave_transform()
        elif _functorch.is_legacy_batchedtensor(grad):  # Autograd has a `vmap` of its own.
            stacks = ((n, torch._remove_batch_dim(grad, n, 0, 0)) for n in range(63, 0, -1))
            level, stack = next(each for each in stacks if len(each[1]))  # Its innermost level.
            axis, add_axis, outside = 0, torch._add_batch_dim, nullcontext()
        else:
            return method(owner, grad, *args)
        with outside:
            if axis is None:
                return call(owner, stack, *args)
            results = call(owner, stack.movedim(axis, -1).contiguous(), *args)
            results = map_tensors(lambda each: each.movedim(-1, 0).contiguous(), results)
        return map_tensors(lambda each: add_axis(each, 0, level), results)

    return cast(F, call)


class Diversion:
    """Sends `ops` to `handler(op, *args, **kwargs)`, in a block and on one thread.

    A dispatch mode would do that too, but would make every other operator pay for a call of Python.
    `callers` are the operators whose own kernels call `ops`.
    """

    _KEY = "TESTING_ONLY_GenericMode"  # Torch itself has no kernel for this key.

    def __init__(
        self, ops: Sequence[Operator], callers: Sequence[Operator], handler: Callable[..., Any]
    ) -> None:
        key = torch._C._parse_dispatch_key(self._KEY)
        assert key is not None
        self.entered = partial(torch._C._IncludeDispatchKeyGuard, key)

        @uncompiled
        def divert(op: Operator, *args: Any, **kwargs: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
                return handler(op, *args, **kwargs)

        @uncompiled
        def pass_on(op: Operator, keys: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch._C._len_torch_dispatch_stack():
                return op.redispatch(keys.remove(key), *args, **kwargs)
            with without_modes():  # Below a mode, the key would be switched off.
                return op(*args, **kwargs)

        self._libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        self._libraries[0].fallback(torch.library.fallthrough_kernel, self._KEY)
        for op in ops:
            self._libraries[1].impl(op, partial(divert, op), self._KEY)
        for op in callers:
            self._libraries[1].impl(op, partial(pass_on, op), self._KEY, with_keyset=True)
