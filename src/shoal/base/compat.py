"""Every use of torch's private interface, so that a new torch release is checked in one place."""

import copy
import functools
import operator
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

DLPACK_FUNCTIONS = getattr(Tensor, "__dlpack_c_exchange_api__", None)  # Older torch has none.

TensorBase: type = torch._C.TensorBase
BatchNorm = nn.modules.batchnorm._BatchNorm

# ---- Autograd ----

NO_BACKWARD = -1  # The id outside a backward.
backward_id: Callable[[], int] = torch._C._current_graph_task_id
running_node: Callable[[], Node | None] = torch._C._current_autograd_node
mark_changed: Callable[[Iterable[Tensor]], None] = torch._C._increment_version
storage_id: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
without_subclasses: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
copy_each: Callable[[Any, Any], Any] = torch._foreach_copy_  # One kernel, on a GPU.
flatten_all: Callable[[list[Tensor]], Tensor] = torch._utils._flatten_dense_tensors
at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback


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


def has_joined_processes() -> bool:
    """Whether torch.distributed or its RPC was ever initialised here, even if it is closed now."""
    c10d, rpc = map(
        sys.modules.get, ["torch.distributed.distributed_c10d", "torch.distributed.rpc"]
    )
    return bool(
        getattr(c10d, "_default_pg_init_method", None)
        or getattr(rpc, "_init_counter", 0)
        or (c10d and c10d.is_initialized())
        # All that is left of a group that was given a store.
        or getattr(sys.excepthook, "__module__", "") == "torch.distributed.distributed_c10d"
    )


is_zero_tensor = Tensor._is_zerotensor  # A gradient that is known to be 0, and so has no memory.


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


def in_autograd_grad() -> bool:
    """Whether the running backward was asked for particular gradients only."""
    return not torch.autograd._is_checkpoint_valid()


def unnoticed(*tensors: Tensor) -> AbstractContextManager[None]:
    """Changes in this block do not invalidate graphs that hold the tensors."""
    return torch.autograd._unsafe_preserve_version_counter(tensors)


def storage_users(tensor: Tensor) -> int:
    """A count that rises with each further tensor on the same memory."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def shares_memory(one: Tensor, other: Tensor) -> bool:
    return storage_id(one) == storage_id(other)


def become(tensor: Tensor, value: Tensor) -> None:
    """Give `tensor` the memory and device of `value`, which is used up. It stays the same object.

    `tensor.data = value` cannot leave the meta device, and `torch.utils.swap_tensors` refuses the
    weights of recurrent layers, which refer to them weakly.
    """
    value.requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, value)
    if hasattr(value, "_local_tensor"):  # A DTensor keeps its rows in Python.
        tensor._local_tensor = value._local_tensor  # type: ignore[attr-defined]


# ---- torch.compile ----


def uncompiled(fn: F) -> F:
    """Keep the compiler out of a function that no traced code calls, and out of all it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


def eager(fn: F) -> F:
    """`torch.compiler.disable`, but cheaper to call, and without importing the compiler."""
    disabled = torch._disable_dynamo(fn)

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
    module.load_state_dict(state)


# ---- Hooks ----


class Handle(Protocol):
    def remove(self) -> None: ...


class Undo(NamedTuple):
    """The handle of something that torch gives none for."""

    remove: Callable[[], Any]


def remove_all(handles: Iterable[Handle]) -> None:
    for handle in handles:
        handle.remove()


def hook_forward(
    module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]
) -> list[RemovableHandle]:
    """Call `before(module, args, kwargs)` and `after(module, args, output)` around `forward`.

    A deep copy or pickle of the module has neither hook, and loads without Shoal.
    """
    first = module.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
    last = module.register_forward_hook(after)
    _keep_from_copies(module._forward_pre_hooks, first.id)
    _keep_from_copies(module._forward_pre_hooks_with_kwargs, first.id)
    _keep_from_copies(module._forward_hooks, last.id)
    return [first, last]


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """What `module.forward` is now. It follows a change of class, as when fx recompiles."""
    if "forward" in vars(module):
        return module.forward
    return lambda *args, **kwargs: type(module).forward(module, *args, **kwargs)


def replace_forward(
    module: nn.Module, forward: Callable[..., Any], **methods: Callable[..., Any]
) -> Handle:
    """Have `module`, but no copy or pickle of it, run `forward` and `methods` for its own."""
    attributes = vars(module)
    added = methods | {
        "forward": forward,
        "__getstate__": lambda: _without_overrides(type(module).__getstate__(module)),
        "__prepare_scriptable__": lambda: _scriptable_twin(module),
    }
    before = {name: attributes[name] for name in added if name in attributes}

    def undo(state: dict[str, Any]) -> None:
        for name in added:
            state.pop(name, None)
        state.update(before)

    attributes.update({name: _Override(fn).of(module, name, undo) for name, fn in added.items()})
    return Undo(lambda: undo(attributes))


def is_override(value: object) -> bool:
    """Whether `replace_forward` put it there. It is bound to that module, and to no copy."""
    return isinstance(value, _Override)


def overridden(value: Any) -> Any:
    """The method that `replace_forward` put `value` in the place of; or else `value`."""
    return value.original() if type(value) is _Override else value


def _without_overrides(state: dict[str, Any]) -> dict[str, Any]:
    while isinstance(latest := state.get("__getstate__"), _Override):
        latest.undo(state)
    return state


def _scriptable_twin(module: nn.Module) -> Any:
    """TorchScript compiles a plain copy, which shares the module's parameters and buffers."""
    shared = {id(each): each for each in [*module.parameters(), *module.buffers()]}
    twin = copy.deepcopy(module, shared)
    return getattr(twin, "__prepare_scriptable__", lambda: twin)()


class _Override(functools.partial[Any]):
    """A module's own attribute that stands for one of its methods, and has its signature."""

    def of(self, module: nn.Module, name: str, undo: Callable[..., None]) -> "_Override":
        self._module, self._name, self.undo = module, name, undo
        self.__wrapped__ = getattr(module, name, self.func)
        self.__name__, self.__doc__ = name, self.__wrapped__.__doc__
        self._is_of_class = name not in vars(module)
        return self

    def original(self) -> Any:
        kind = type(self._module)  # It may have changed since, as when fx recompiles.
        if self._is_of_class and hasattr(kind, self._name):
            return types.MethodType(getattr(kind, self._name), self._module)
        return self.__wrapped__

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # Some classes copy their attributes without `__getstate__`, as parametrized modules do.
        twin = copy.deepcopy(self._module, memo)
        return getattr(type(twin), self._name, lambda same: same).__get__(twin)


def after_loading(module: nn.Module, hook: Callable[[], None]) -> RemovableHandle:
    """Call `hook` after `module`, but no copy of it, has loaded a state dict."""
    handle = module.register_load_state_dict_post_hook(lambda *_: hook())
    _keep_from_copies(module._load_state_dict_post_hooks, handle.id)
    return cast(RemovableHandle, handle)


def attach(owner: nn.Module | Optimizer, thing: object) -> Handle:
    """Have `owner` hold `thing`, one of each class, where copies and pickles leave it out."""
    _keep_from_copies(_carrier(owner), -1)
    vars(_carrier(owner)).setdefault("attached", {})[type(thing)] = thing
    reference = weakref.ref(owner)
    return Undo(lambda: None if (alive := reference()) is None else detach(alive, thing))


def attached(owner: nn.Module | Optimizer, kind: type[T]) -> T | None:
    thing: T | None = vars(_carrier(owner)).get("attached", {}).get(kind)
    return thing


def detach(owner: nn.Module | Optimizer, thing: object) -> None:
    if attached(owner, type(thing)) is thing:
        del vars(_carrier(owner))["attached"][type(thing)]


def _carrier(owner: Any) -> Any:
    """A dict of hooks that every module or optimizer has, and that can carry attributes."""
    is_module = isinstance(owner, nn.Module)
    return owner._load_state_dict_post_hooks if is_module else owner._optimizer_step_pre_hooks


def _keep_from_copies(hooks: dict[int, Any], key: int) -> None:
    # `copy` and `pickle` look `__reduce_ex__` up on the instance. The dict itself has to stay,
    # because the handles of the user's own hooks refer to it.
    private = vars(hooks).setdefault("private", set())
    private.add(key)
    reference = weakref.ref(hooks)

    def reduce(protocol: int) -> tuple[Any, ...]:
        kept = [item for item in (reference() or {}).items() if item[0] not in private]
        return OrderedDict, (), None, None, iter(kept)

    vars(hooks)["__reduce_ex__"] = reduce


MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
MODULE_MEMBERS = frozenset(["_parameters", "_buffers", "_modules"])
MODULE_HOOKS = MODULE_INTERNALS - MODULE_MEMBERS
MODULE_MACHINERY = MODULE_HOOKS | {"__getstate__", "__prepare_scriptable__"}


def persistent_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    fleeting = module._non_persistent_buffers_set
    return [item for item in module.named_buffers(recurse=False) if item[0] not in fleeting]


def forward_hook_ids(module: nn.Module) -> list[int]:
    return [*module._forward_pre_hooks, *module._forward_hooks, *module._backward_hooks]


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def is_last_before_step(optimizer: Optimizer, handle: RemovableHandle) -> bool:
    return bool(next(reversed(optimizer._optimizer_step_pre_hooks)) == handle.id)


def hook_step(
    optimizer: Optimizer, before: Callable[..., Any], after: Callable[..., Any]
) -> list[RemovableHandle]:
    """Hook a step as closely as can be: after the other pre-hooks, before the other post-hooks."""
    handles = [optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)]
    cast(OrderedDict[int, Any], optimizer._optimizer_step_post_hooks).move_to_end(
        handles[1].id, last=False
    )
    return handles


def unscale_before_step(optimizer: Optimizer) -> Handle:
    """Stop a `GradScaler` from leaving the unscaling to a fused optimizer's step."""
    attributes, name = vars(optimizer), "_step_supports_amp_scaling"
    before, attributes[name] = attributes.get(name, False), False
    return Undo(lambda: attributes.update({name: before}))


def mark_stepped(optimizer: Optimizer) -> None:
    """Tell schedulers that it has stepped, when the call did not go through their wrapper."""
    vars(optimizer)["_opt_called"] = True


def scheduler_classes(scheduler: object) -> str:
    """Its class, and those of the schedulers that it chains: "SequentialLR(LinearLR, StepLR)"."""
    inner = ", ".join(map(scheduler_classes, getattr(scheduler, "_schedulers", ())))
    return type(scheduler).__name__ + (f"({inner})" if inner else "")


def takes_step_hooks(optimizer: object) -> bool:
    """False for a wrapper that subclasses `Optimizer` but never initialises it."""
    return isinstance(optimizer, Optimizer) and hasattr(optimizer, "_optimizer_step_pre_hooks")


# ---- torch.distributed ----


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def attach_backends(
    groups: list[dist.ProcessGroup],
    store: dist.Store,
    address: str | None,
    timeout: Any,
    on_gpu: bool,
) -> None:
    """Give `groups` one new Gloo backend between them, and NCCL for CUDA tensors if `on_gpu`.

    Every rank calls this. Gloo listens on `address`, or where torch would choose if that is None.
    """
    c10d: Any = dist
    place, kinds = (groups[0].rank(), groups[0].size()), groups[0].BackendType
    options = timeout
    if address is not None:
        options = c10d.ProcessGroupGloo._Options()
        options._devices = [c10d.ProcessGroupGloo.create_device(hostname=address)]
        options._timeout = timeout
    gloo = c10d.ProcessGroupGloo(dist.PrefixStore("gloo", store), *place, options)
    backends = dict.fromkeys(["cpu", "cuda"], (kinds.GLOO, gloo))
    if on_gpu and dist.is_nccl_available():
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = timeout
        nccl = c10d.ProcessGroupNCCL(dist.PrefixStore("nccl", store), *place, options)
        backends["cuda"] = kinds.NCCL, nccl
    for group in groups:
        group._set_default_backend(kinds.GLOO)
        for device, (kind, backend) in backends.items():
            group._register_backend(torch.device(device), kind, backend)
