"""What sharding needs of torch's private parts; and recognising models that others have sharded.

FSDP and `DTensor` are slow to import. If they are not imported, none exist.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from shoal.base.errors import ShoalError
from shoal.compat.tracing import is_under_torch_func

_REPAIR = (
    "Give Shoal the plain model, and have it do the sharding: `distribute(model, shard=True)`. Or "
    "train without Shoal's strategies, and save with `torch.distributed.checkpoint`."
)
_GATHERED = "_shoal_gathered"
_MARKS = {_GATHERED: True, "_is_param": True}  # By the second, it counts as an `nn.Parameter`.
_PROPERTIES = """shape ndim dtype device layout nbytes is_cpu is_cuda is_meta is_sparse
    requires_grad grad _version _backward_hooks _post_accumulate_grad_hooks"""

# What `__torch_function__` may be given that runs no operator, and so needs no values.
DESCRIBING = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [Tensor.grad.__set__, Tensor.size, Tensor.numel, torch.numel, torch.is_complex]  # type: ignore[union-attr]
)


def is_shard(tensor: object) -> bool:
    """Whether it comes from `shard=`: a parameter, a gradient, or something made from those."""
    return issubclass(kind := type(tensor), Tensor) and hasattr(kind, "shard_memory")


def rows_of(shard: Any) -> slice:
    """The part of its first axis that this replica holds."""
    home = shard.shard_memory.home
    sizes, rank = home.sizes(len(shard)), home.group.rank
    return slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))


def laid_out_like(parameter: Any, value: Any) -> Any:
    """A plain tensor of a sharded parameter's shape, as a shard; anything else, as it is."""
    is_whole = type(value) is Tensor and value.layout is torch.strided and is_shard(parameter)
    return parameter.with_rows_of(value) if is_whole and value.shape == parameter.shape else value


def stand_in(shard: Any) -> Tensor:
    """A whole tensor made of this replica's rows, repeated, for a trial to use with no exchange."""
    rows: Tensor = shard.shard_memory.rows()
    if not len(rows) or not shard.fills_memory:
        return rows.new_ones(shard.shape, dtype=shard.dtype)
    return rows[torch.arange(len(shard), device=rows.device) % len(rows)]


def is_sharded(parameter: Tensor) -> bool:
    """Whether it is a shard, or has been gathered from shards. Its unit reduces its gradient."""
    return _GATHERED in vars(parameter) or is_shard(parameter)


# ---- Lending a module whole tensors ----


def dress_as(parameter: Tensor, whole: Tensor) -> Tensor:
    """Make `whole` pass for `parameter` during a call."""
    vars(whole).update(vars(parameter) | _MARKS)
    return whole


def take_attributes(parameter: Tensor, whole: Tensor) -> None:
    vars(parameter).update({k: v for k, v in vars(whole).items() if k not in _MARKS})


def places_of(model: nn.Module, parameters: Iterable[Tensor]) -> list[tuple[nn.Module, str, Any]]:
    """Each module that holds one of them, with its name there."""
    wanted = set(map(id, parameters))
    return [
        (module, name, held)
        for module in model.modules()
        for name, held in module._parameters.items()
        if id(held) in wanted
    ]


def swap_parameter(module: Any, name: str, old: Tensor, new: Tensor) -> None:
    """Unless the user has put something else there."""
    if name in module._parameters and module._parameters[name] is old:
        module._parameters[name] = new
        if isinstance(module, nn.RNNBase) and name in module._flat_weights_names:
            module._flat_weights[module._flat_weights_names.index(name)] = new


# ---- Autograd and dispatch ----


def register_hooks_again(parameter: Any) -> None:
    """They are kept in Python, but called from the C++ object, which has been exchanged."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(parameter, name)) is not None:
            setattr(parameter, name, hooks)


class _Spared:
    """A hook that is called only if `arrival` has seen a gradient."""

    def __init__(self, hook: Callable[[Tensor], Any], arrival: "_Arrival") -> None:
        self._hook, self._arrival = hook, arrival

    def __call__(self, tensor: Tensor) -> Any:
        return self._hook(tensor) if self._arrival.has_gradient else None


class _Arrival:
    has_gradient = False

    def __call__(self, grad: Tensor | None) -> None:
        self.has_gradient = grad is not None


def spare_hooks_from_none(parameter: Any) -> None:
    """A unit's backward reaches its unused parameters too, whose hooks one process never calls."""
    after = parameter._post_accumulate_grad_hooks or {}
    if not (parameter.requires_grad and (parameter._backward_hooks or after)):
        return
    arrival = next(iter((parameter._backward_hooks or {}).values()), None)
    if not isinstance(arrival, _Arrival):
        ours = parameter.register_hook(arrival := _Arrival()).id
        before = parameter._backward_hooks
        for key in [key for key in before if key != ours]:
            before[key] = before.pop(key)  # Ours runs first. C++ ignores `move_to_end`.
    for hooks in (parameter._backward_hooks, after):
        for key, hook in [*hooks.items()]:
            if not isinstance(hook, (_Spared, _Arrival)):
                hooks[key] = _Spared(hook, arrival)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def can_hook_saved_tensors() -> bool:
    """Not under `torch.func.grad`, even in a dispatch mode, which sees no transform."""
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None


def is_batched(tensor: Tensor) -> bool:
    """Whether it is one of `vmap`'s wrappers, as a gradient is under `is_grads_batched`."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def outside_torch_func() -> AbstractContextManager[Any]:
    """What is computed in this block is a constant to `torch.func`. Autograd still follows it."""
    clear = sys.modules["torch._functorch.pyfunctorch"].temporarily_clear_interpreter_stack
    return clear() if is_under_torch_func() else nullcontext()


def call_past_override(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """From `__torch_function__`, which stays in force for whatever `func` calls."""
    return torch.overrides.redispatch_function(func, types, args, kwargs)


@cache
def before_custom_functions(convert: Callable[[Any], Any]) -> None:
    """From now on `Function.apply`, which no subclass can override, passes its arguments through.

    It looks this helper up at each call, so an `apply` that was bound earlier does so too.
    """
    helpers: Any = sys.modules["torch._functorch.utils"]
    unwrap = helpers.unwrap_dead_wrappers
    helpers.unwrap_dead_wrappers = lambda args: unwrap(convert(args))


def allow_foreach(*kinds: type) -> None:
    """Optimizers and clipping then treat a list of them in one call, as they do plain tensors."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        allowed = sys.modules[module]._foreach_supported_types
        allowed += [kind for kind in kinds if kind not in allowed]


# ---- Models that others have sharded ----


def require_whole_model(model: nn.Module, subject: str = "The model") -> None:
    """Raise `ShoalError` if any part of it is sharded by other than `shard=`."""
    wrappers = _classes("torch.distributed.fsdp", "FSDPModule", "FullyShardedDataParallel")
    # By class as well: during a forward, FSDP lends its modules whole parameters.
    for path, module in model.named_modules() if wrappers else ():
        if isinstance(module, wrappers):
            how = "FSDP" if hasattr(module, "_fsdp_wrapped_module") else "`fully_shard` (FSDP)"
            where = f", at `{path}`" if path else ""
            raise ShoalError(f"{subject} is sharded by {how}{where}. {_REPAIR}")
    tensors = (*model.named_parameters(), *model.named_buffers())
    require_whole_tensors(tensors, subject)


def require_whole_tensors(tensors: Iterable[tuple[str, Any]], subject: str) -> None:
    """Likewise, for these named tensors."""
    distributed = _classes("torch.distributed.tensor", "DTensor")
    sharded = _classes("torch.distributed._shard.sharded_tensor", "ShardedTensor")
    flat = _classes("torch.distributed.fsdp", "FlatParameter")
    for name, tensor in tensors if distributed or sharded or flat else ():
        if isinstance(tensor, distributed):
            what = "a DTensor, as `fully_shard` (FSDP) and tensor parallelism make"
        elif isinstance(tensor, sharded + flat) or getattr(tensor, "_fsdp_flattened", False):
            what = "a shard of FSDP's"
        else:
            continue
        raise ShoalError(f"{subject} is sharded: `{name}` is {what}. {_REPAIR}")


def _classes(module: str, *names: str) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if kind is not None)
