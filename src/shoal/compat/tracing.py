"""The private torch names needed to watch a module run, and to step outside the compiler."""

import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from shoal.compat.borrowing import borrow
from shoal.compat.core import in_autograd_grad, uncompiled

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = borrow("torch.utils._python_dispatch.TorchDispatchMode")

__all__ = ["TorchDispatchMode"]

_transforms: Any = borrow("torch._C._functorch.peek_interpreter_stack")

# Installs the compiler's callback for this thread, or None, and returns the one that was there.
set_compiler: Callable[[Any], Any] = borrow("torch._C._dynamo.eval_frame.set_eval_frame")
without_modes: Callable[[], AbstractContextManager[Any]] = borrow(
    "torch.utils._python_dispatch._disable_current_modes"
)
is_autocasting: Callable[[], bool] = borrow("torch._C._is_any_autocast_enabled")
without_function_modes: Callable[[], Any] = borrow("torch._C.DisableTorchFunction")
next_node_number: Callable[[], int] = borrow("torch._C._autograd._get_sequence_nr")

GLOBAL_MODULE_HOOKS = tuple(
    borrow(f"torch.nn.modules.module._global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
)


def outside_compiler(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that runs `fn(compiler, *args)` uncompiled, even when traced code calls it.

    `fn` can give `compiler` to `set_compiler`, to have some of what it calls compiled after all.
    """

    def call(*args: Any) -> Any:
        compiler = set_compiler(None)
        try:
            return fn(compiler, *args)
        finally:
            set_compiler(compiler)

    vars(call).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="Shoal divides a batch")
    return skip_frame(call)


def skip_frame(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler may inline `fn`, and compile what it calls, but does not start from it."""
    return uncompiled(fn, calls="DEFAULT")


def uncompiled_function(value: Any) -> Any:
    """The function that was given to `torch.compile` or `torch.compiler.disable`; or `value`."""
    if type(value) is FunctionType and value.__globals__ is _eval_frame_globals():
        return vars(value).get("_torchdynamo_orig_callable", value)
    return value


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """All but the hint that `mark_static_address` leaves for the compiler, as on a cache."""
    return {k: v for k, v in vars(tensor).items() if k != "_dynamo_static_input_type"}


def is_compiled(value: Any) -> bool:
    """Whether it is a function that `torch.compile` returned."""
    return uncompiled_function(value) is not value and not hasattr(value, "_torchdynamo_disable")


def _eval_frame_globals() -> object:
    return getattr(sys.modules.get("torch._dynamo.eval_frame"), "__dict__", None)


def is_under_torch_func() -> bool:
    return _transforms() is not None


def is_being_transformed() -> bool:
    """Whether `torch.func`, forward-mode autograd, a tracer or an exporter is running this code."""
    is_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return is_under_torch_func() or is_forward_mode or is_being_traced()


def is_being_traced() -> bool:
    return bool(
        torch._C._is_tracing()
        or torch.compiler.is_exporting()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """Run eagerly, out of the sight of the user's dispatch modes and of autocast's cache."""
    is_loaded = "torch._dynamo" in sys.modules
    eager: AbstractContextManager[Any] = (
        torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()
    )
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with eager, without_modes():
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


class OnlookingMode(TorchDispatchMode):
    """A mode that changes nothing, so that the compiler and our kernels can act as without it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def is_in_autograd_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, with gradients or without."""
    return not torch._C._is_fwd_grad_enabled()


def body_of(op: Any, tensor: Tensor) -> Callable[..., Any] | None:
    """The Python function that an operator from `torch.library.custom_op` runs on this tensor."""
    definition = torch._library.custom_ops.OPDEFS.get(op._name)
    bodies = {} if definition is None else definition._backend_fns
    body = bodies.get(tensor.device.type, bodies.get(None))
    return body and inspect.unwrap(body)


def is_default_generator(generator: Any) -> bool:
    """An operator is given None, or another Python object for the same generator."""
    defaults: Any = (torch.default_generator, *torch.cuda.default_generators)
    return generator is None or any(generator._cdata == each._cdata for each in defaults)


def is_gradient_watched(tensor: Tensor) -> bool:
    """Whether a hook of the user's, `retain_grad` or `autograd.grad` waits for its gradient."""
    if tensor.grad_fn is None:
        return False
    hooks = [getattr(hook, "func", hook) for hook in (tensor._backward_hooks or {}).values()]
    is_hooked = any(not getattr(hook, "__module__", "").startswith("shoal.") for hook in hooks)
    return (
        tensor.retains_grad
        or is_hooked
        or (in_autograd_grad() and torch._C._will_engine_execute_node(tensor.grad_fn))
    )


def node_number(node: Node) -> int:
    """Nodes of autograd's graph are numbered in the order of their making."""
    return int(node._sequence_nr())


def custom_function_of(node: Node) -> type | None:
    """The user's `autograd.Function` that made a node, if one did."""
    return getattr(node, "_forward_cls", None)


def arguments_of(op: Any) -> list[tuple[str, bool, Any]]:
    """The name of each of an operator's arguments, whether it is written to, and its default."""
    return [
        (each.name, bool(each.alias_info and each.alias_info.is_write), each.default_value)
        for each in op._schema.arguments
    ]


# The attributes of a module that say what runs around its `forward`.
CALL_HOOKS = frozenset(k for k in vars(nn.Module()) if k.startswith(("_forward_", "_backward_")))


def is_blind_hook(hook: object) -> bool:
    """Whether it sees nothing of the batch.

    Those for weight norm and pruning look only at weights. The one that Transformers and PEFT add
    for activation checkpointing only makes the embeddings require a gradient.
    """
    name = f"{getattr(hook, '__module__', '')} {getattr(hook, '__name__', '')}"
    is_for_checkpoints = re.fullmatch(r"(transformers|peft)\.\S+ make_inputs_require_grads?", name)
    return bool(is_for_checkpoints) or type(hook).__module__.startswith("torch.nn.utils")


def call_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """The dicts of the hooks that see a module's inputs, outputs or their gradients."""
    return [
        *(module._forward_pre_hooks, module._forward_hooks),
        *(module._backward_pre_hooks, module._backward_hooks),
    ]


def has_old_backward_hook(module: nn.Module) -> bool:
    """Whether it has one from `register_backward_hook`, or from the global function like that."""
    return bool(nn.Module._get_backward_hooks(module)[1])


def buffers(module: nn.Module) -> dict[str, Any]:
    return dict(module._buffers.items())


def buffer_slots(model: nn.Module) -> list[Iterable[Any]]:
    """For each layer that has buffers, a view that follows assignments to them."""
    return [module._buffers.values() for module in model.modules() if len(module._buffers)]


def members(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold a module's own parameters and children. TorchScript has none."""
    return [each for each in (module._parameters, module._modules) if isinstance(each, dict)]


# A tensor's two dicts of gradient hooks, for before and after accumulation. Either may be None.
gradient_hooks: Callable[[Tensor], tuple[Any, Any]] = operator.attrgetter(
    "_backward_hooks", "_post_accumulate_grad_hooks"
)
