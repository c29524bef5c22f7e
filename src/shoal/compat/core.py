"""Torch's private names for tensors, autograd and the compiler."""

import functools
import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from shoal.compat.borrowing import Missing, borrow

F = TypeVar("F", bound=Callable[..., Any])

DLPACK_FUNCTIONS = getattr(Tensor, "__dlpack_c_exchange_api__", None)  # Older torch has none.

TensorBase: type = borrow("torch._C.TensorBase")
if TYPE_CHECKING:
    BatchNorm = nn.modules.batchnorm._BatchNorm
else:
    BatchNorm = borrow("torch.nn.modules.batchnorm._BatchNorm")

# ---- Autograd ----

NO_BACKWARD = -1  # The id outside a backward.
backward_id: Callable[[], int] = borrow("torch._C._current_graph_task_id")
running_node: Callable[[], Node | None] = borrow("torch._C._current_autograd_node")
mark_changed: Callable[[Iterable[Tensor]], None] = borrow("torch._C._increment_version")
storage_id: Callable[[Tensor], int] = borrow("torch._C._storage_address")
without_subclasses: Callable[[], Any] = borrow("torch._C.DisableTorchFunctionSubclass")
copy_each: Callable[[Any, Any], Any] = borrow("torch._foreach_copy_")  # One kernel, on a GPU.
flatten_all: Callable[[list[Tensor]], Tensor] = borrow("torch._utils._flatten_dense_tensors")
at_end_of_backward = borrow("torch.autograd.Variable._execution_engine.queue_callback")


# A count that rises with each change in place, except one made through `.data`.
version: Callable[[Tensor], int] = operator.attrgetter("_version")


def has_run_backward() -> bool:
    """Whether this process has. Torch numbers them from 0, so this runs one: ask only once."""
    numbers = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(lambda _: numbers.append(backward_id()))
        leaf.backward()
    return numbers != [0]


# A gradient that is known to be 0, and so has no memory.
is_zero_tensor: Callable[[Tensor], bool] = borrow("torch.Tensor._is_zerotensor")


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def holds_own_data(tensor: Tensor) -> bool:
    """False for a subclass that takes over its operators, such as a split or a sharded tensor."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def defer_to_outer_backward(callback: Callable[[], None]) -> bool:
    """At the end of a backward that runs inside another, queue `callback` for that one's end."""
    node = running_node()
    if node is not None:
        node.register_hook(uncompiled(lambda *_: at_end_of_backward(callback)))
    return node is not None


def applying(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply`, without the Python that prepares it for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def keep_with(node: Any, thing: object) -> None:
    """Keep `thing` alive for as long as a node of autograd's graph is."""
    node.metadata[id(thing)] = thing


def is_kept_with(node: Any, thing: object) -> bool:
    return id(thing) in node.metadata


def in_autograd_grad() -> bool:
    """Whether the running backward was asked for particular gradients only."""
    return not torch.autograd._is_checkpoint_valid()


def unnoticed(*tensors: Tensor) -> AbstractContextManager[None]:
    """Changes in this block do not invalidate graphs that hold the tensors."""
    return torch.autograd._unsafe_preserve_version_counter(tensors)


def when_cuda_starts(call: Callable[[], None]) -> None:
    """Have the thread that starts CUDA make this call first. If it has started, nothing happens."""
    if not torch.cuda.is_initialized() and hasattr(torch.cuda, "_lazy_call"):
        torch.cuda._lazy_call(call)


def has_manual_seed() -> bool:
    """Whether `torch.manual_seed` was called. It seeds CUDA too, or leaves a note to do so."""
    if torch.cuda.is_initialized():
        return torch.cuda.initial_seed() == torch.initial_seed()
    return torch.cuda._lazy_seed_tracker.manual_seed_all_cb is not None


def storage_users(tensor: Tensor) -> int:
    """How many tensors lie on this one's memory, itself included."""
    storage = tensor.untyped_storage()  # It counts too; but on torch 2.9, only while it is held.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def shares_memory(one: Tensor, other: Tensor) -> bool:
    return storage_id(one) == storage_id(other)


def become(tensor: Tensor, value: Tensor) -> None:
    """Give `tensor` the memory and device of `value`, which is used up. It stays the same object.

    `tensor.data = value` cannot leave the meta device, and `torch.utils.swap_tensors` refuses the
    weights of recurrent layers, which refer to them weakly.
    """
    value.requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, value)


# ---- torch.compile ----


def uncompiled(fn: F, *, calls: str = "SKIP") -> F:
    """Keep the compiler out of a function that no traced code calls, and out of all it `calls`."""
    code = fn.__code__
    try:
        frames: Any = torch._C._dynamo.eval_frame
        actions = frames._FrameAction.SKIP, getattr(frames._FrameAction, calls)
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(*actions))
    except (AttributeError, TypeError):  # This is a decorator, so it runs during `import shoal`.
        missing = Missing("torch._C._dynamo.eval_frame.set_code_exec_strategy")
        return cast(F, functools.wraps(fn)(lambda *_, **__: missing.refuse()))
    return fn


def eager(fn: F) -> F:
    """`torch.compiler.disable`, but cheaper to call, and without importing the compiler."""
    disable = borrow("torch._disable_dynamo")
    disabled = disable if isinstance(disable, Missing) else disable(fn)

    @uncompiled
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch.compiler.is_dynamo_compiling() else fn)(*args, **kwargs)

    return cast(F, functools.update_wrapper(call, fn))


def uncompiled_module(module: nn.Module) -> nn.Module:
    """The module that was given to `torch.compile`."""
    children = vars(module).get("_modules", {})  # TorchScript's is no dict.
    return cast(nn.Module, children["_orig_mod"] if "_orig_mod" in children else module)  # noqa: SIM401


def plain_key(key: str) -> str:
    """A key of a state dict, as it would be if no module in the model were compiled."""
    if "_orig_mod" not in key:
        return key
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def is_extra_state(key: str) -> bool:
    """Whether a key of a state dict is for what a module's `get_extra_state` returned."""
    return key.endswith("_extra_state")


def load_by_key(module: nn.Module, value_of: Callable[[str], Any]) -> None:
    """Load a state dict that carries the versions which the module's own would."""
    state = module.state_dict()
    state.update({key: value_of(key) for key in state})
    if getattr(module.load_state_dict, "__func__", None) is nn.Module.load_state_dict:
        _load_in_linear_time(module, state)
    else:
        module.load_state_dict(state)


def _load_in_linear_time(root: nn.Module, state: Any) -> None:
    """What `load_state_dict` does. That goes through all of a module's keys for each child."""
    metadata = getattr(state, "_metadata", {})
    odd = nn.modules.module._IncompatibleKeys([], [])
    errors: list[str] = []

    def load(module: nn.Module, own: dict[str, Any], prefix: str) -> None:
        module._load_from_state_dict(own, prefix, metadata.get(prefix[:-1], {}), True, *odd, errors)
        by_child: dict[str, list[str]] = {}
        for key in own:  # Only now, since a module may rename its children's keys.
            by_child.setdefault(key[len(prefix) :].partition(".")[0], []).append(key)
        for name, child in module._modules.items():
            if child is not None:
                keys, inner = by_child.get(name.partition(".")[0], ()), f"{prefix}{name}."
                load(child, {key: own[key] for key in keys if key.startswith(inner)}, inner)
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, odd)

    load(root, state, "")
    errors += [f"`{key}` is missing" for key in odd.missing_keys]
    errors += [f"`{key}` is unexpected" for key in odd.unexpected_keys]
    if errors:
        raise RuntimeError(f"{type(root).__name__} could not load its state: {'; '.join(errors)}")
