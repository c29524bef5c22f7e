"""A tensor that acts as the whole, and holds this replica's rows.

Operators go to `rules.py`. This file covers autograd, and what Python can do without an operator.
"""

import copy
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.base.nests import map_tensors, tensors_in
from shoal.sharding import rules, saved
from shoal.sharding.memory import Home, Memory
from shoal.whole.split.storage import dense_strides, look_through

# By each shard's `id`. An attribute would be among the user's own, and a parameter cannot change
# to a class that has slots.
_memories: dict[int, tuple[Memory, object]] = {}

_RUN_BACKWARD = (torch.autograd.backward, torch.autograd.grad, Tensor.backward)


class _NeedsWhole(Exception):
    """An operator was about to read a shard, in a function that must be given whole tensors."""


class _Running(threading.local):
    stops: Callable[[Any, Any], bool] | None = None  # Says which operators raise `_NeedsWhole`.


_running = _Running()


class ShardedTensor(Tensor):
    """Every replica must do the same things to it."""

    @staticmethod
    def of(memory: Memory) -> "ShardedTensor":
        """The tensor that fills `memory`."""
        return _wrap(memory, memory.shape, dense_strides(memory.shape, None), 0, memory.dtype)

    @property
    def shard_memory(self) -> Memory:
        return _memories[id(self)][0]

    @property
    def fills_memory(self) -> bool:
        """False for a view of a part, or in another shape."""
        memory = self.shard_memory
        is_alike = self.shape == memory.shape and self.dtype == memory.dtype
        return is_alike and self.is_contiguous()

    @property
    def is_in_rows(self) -> bool:
        """Whether an elementwise operator can work on this replica's rows alone."""
        return self.fills_memory and not self.shard_memory.is_lent

    def view_through(self, like: Tensor) -> "ShardedTensor":
        """A tensor that lies in the same memory as `like` does in its own."""
        with torch.inference_mode(self.is_inference()):  # A view is like its base.
            return _wrap(self.shard_memory, *rules.window_of(like), like.dtype)

    def with_rows(self, rows: Tensor | None, shape: Any = None) -> Any:
        """A tensor of the same job, and by default of the same shape, with these as its rows."""
        home = self.shard_memory.home
        return None if rows is None else self.of(Memory(rows, shape or self.shape, home))

    def with_rows_of(self, whole: Tensor) -> "ShardedTensor":
        """A plain tensor as a shard on this one's device. It involves no other replica."""
        return self.of(self.shard_memory.home.cut(whole, self.device))

    def to_local(self) -> Tensor:
        """This replica's rows. Autograd does not see this."""
        if not self.fills_memory:
            raise ShoalError("This view of a sharded tensor has no rows. Use `full_tensor()`.")
        return self.shard_memory.rows()

    def full_tensor(self) -> Tensor:
        """A plain copy, through which gradients flow. Every replica calls this."""
        whole = _gathered(self, "full_tensor()", {})
        return whole if self.fills_memory and self.shard_memory.whole is None else whole.clone()

    # ---- Operators ----

    @classmethod
    @compat.uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Where gradients or a replica's own rows are involved, gather in autograd's sight.

        Only running `func` tells whether it reads any values, as `size` and `register_hook` do not.
        """
        kwargs = kwargs or {}
        if func in compat.sharding.DESCRIBING:  # A step asks each parameter some twenty of these.
            with compat.without_subclasses():
                return func(*args, **kwargs)
        if func in _RUN_BACKWARD:
            return compat.sharding.call_past_override(func, types, args, kwargs)
        with compat.without_subclasses():
            outer, _running.stops = _running.stops, _what_stops(tensors_in([args, kwargs]))
            try:
                with saved.unseen_by_other_hooks() if _running.stops else nullcontext():
                    return func(*args, **kwargs)
            except _NeedsWhole:
                pass
            finally:
                _running.stops = outer
        return _on_wholes(func, args, kwargs)

    @classmethod
    @compat.uncompiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        schema, kwargs, stops = compat.dispatch.schema_of(op), kwargs or {}, _running.stops
        with compat.without_subclasses():
            if op is torch.ops.aten.detach.default and not stops:  # Each gradient comes by here.
                return args[0].view_through(args[0])
            if schema.decomposition is not None:  # It gets here under `inference_mode`.
                return schema.decomposition(*args, **kwargs)
            if stops and stops(schema, dict(zip(schema.arguments, args, strict=False), **kwargs)):
                raise _NeedsWhole
            _running.stops = None
            try:
                return rules.dispatch(op, args, kwargs)
            finally:
                _running.stops = stops

    # ---- Reading the values ----

    def _plain(self, doing: str) -> Tensor:
        whole = look_through(self.shard_memory.gather(doing), self.dtype, rules.window_of(self))
        return self._dressed(whole.clone())

    def _dressed(self, data: Tensor) -> Tensor:
        return data.requires_grad_(self.requires_grad)

    def tolist(self) -> Any:
        return self._plain("tolist()").tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain("printing"))

    def __format__(self, spec: str) -> str:
        return format(self._plain("printing"), spec)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        plain = self._plain("pickling")
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        twin = self._dressed(self.data)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            return Tensor.__deepcopy__(self.full_tensor(), memo)  # type: ignore[no-any-return]  # It raises.
        with compat.without_subclasses():
            twin = memo[id(self)] = self._dressed(self.detach().clone())
        if not isinstance(self, nn.Parameter):  # As in torch.
            twin.grad = copy.deepcopy(self.grad, memo)
            vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    # ---- Handing out the memory ----

    def _exported(self, doing: str = "a tensor subclass or `.data =`") -> Tensor:
        whole = self.shard_memory.export(doing)
        return look_through(whole, self.dtype, rules.window_of(self)).data

    def numpy(self, *, force: bool = False) -> Any:
        return self._exported("numpy()").requires_grad_(self.requires_grad).numpy(force=force)

    def data_ptr(self) -> int:
        return self._exported("saving, or data_ptr(),").data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._exported("saving, or untyped_storage(),").untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._exported("DLPack").requires_grad_(self.requires_grad).__dlpack__(**options)

    __dlpack_c_exchange_api__ = None  # It would bypass `__dlpack__`.

    def share_memory_(self) -> NoReturn:
        raise ShoalError("A sharded tensor cannot move to shared memory. Use `full_tensor()`.")

    @property
    def data(self) -> Tensor:
        return compat.dispatch.data_of(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        """As in torch, tensors that shared the old memory keep it."""
        old = self.shard_memory
        if old.is_lent and old.whole is not None and isinstance(self, nn.Parameter):
            old.whole.data = (
                _gathered(value, "`.data =`", {}) if isinstance(value, ShardedTensor) else value
            )
            return
        with compat.without_subclasses():
            if not value.ndim:
                raise ShoalError("A sharded tensor cannot become a scalar. Make a new parameter.")
            if not (isinstance(value, ShardedTensor) and value.fills_memory):
                if isinstance(value, ShardedTensor):
                    _require_untied(self, value.shard_memory)
                    with torch.no_grad():
                        value = value.full_tensor()
                old.home.expect_alike("the new `.data`", value)
                value = self.of(old.home.cut(value))
            compat.dispatch.replace_wrapper(self, value)
        _hold(self, memory := value.shard_memory)
        if memory is not old:
            memory.writes = max(memory.writes, old.writes) + 1


def _require_untied(shard: ShardedTensor, memory: Memory) -> None:
    """`shard` is about to get a copy of a view of `memory`, which one process would share."""
    held = {id(p): _memories[id(p)][0] for p in memory.home.parameters() if id(p) in _memories}
    if held.pop(id(shard), memory) is not memory and memory in held.values():
        raise ShoalError(
            "A sharded parameter cannot share a part or a transpose of another's memory. Tie them "
            "before sharding, or assign a `.clone()` if they are to be trained apart."
        )


class ShardedParameter(ShardedTensor, nn.Parameter):
    def _dressed(self, data: Tensor) -> Tensor:
        if not isinstance(data, ShardedTensor):
            return nn.Parameter(data, self.requires_grad)
        data.__class__ = type(self)
        return data.requires_grad_(self.requires_grad)


def shard_in_place(parameter: nn.Parameter, home: Home, device: torch.device) -> None:
    """It stays the same object, and keeps its attributes, hooks, gradient and optimizers."""
    compat.dispatch.before_taking_memory(ShardedTensor, ShardedTensor._exported)
    compat.sharding.before_custom_functions(_for_custom_function)
    if isinstance(parameter, ShardedTensor):  # It is a copy of another model's.
        parameter.shard_memory.home = home
        return
    grad, memory = parameter.grad, home.cut(parameter, device)
    compat.become(parameter, ShardedTensor.of(memory))
    parameter.__class__ = _sharded_class(type(parameter))
    _hold(parameter, memory)
    compat.sharding.register_hooks_again(parameter)
    if grad is not None:
        parameter.grad = ShardedTensor.of(home.cut(grad.to_dense(), device))


@cache
def _sharded_class(kind: type) -> type:
    sharded: type = ShardedParameter
    if kind is not nn.Parameter:
        sharded = type(kind.__name__, (ShardedParameter, kind), {"__module__": __name__})
    compat.sharding.allow_foreach(ShardedTensor, sharded)
    return sharded


def _wrap(memory: Memory, shape: Any, strides: Any, offset: int, dtype: Any) -> ShardedTensor:
    where = shape, strides, offset, dtype, memory.device
    shard: ShardedTensor = compat.dispatch.make_wrapper(ShardedTensor, *where)
    _hold(shard, memory)
    return shard


def _hold(shard: Tensor, memory: Memory) -> None:
    """The entry goes when the shard does. `pop` takes the dead reference for its default."""
    _memories[id(shard)] = memory, weakref.ref(shard, partial(_memories.pop, id(shard)))


# ---- Gathering in autograd's sight ----


def _what_stops(tensors: list[Tensor]) -> Callable[[Any, Any], bool] | None:
    stops = None
    for tensor in tensors:
        if not isinstance(tensor, ShardedTensor):
            stops = stops if compat.holds_own_data(tensor) else stops or _reads_values
        elif (memory := tensor.shard_memory).is_lent:
            return lambda schema, given: True  # The whole is at hand.
        elif tensor.requires_grad and compat.tracing.is_under_torch_func():
            return lambda schema, given: True  # A view would come back in a wrapper that hides it.
        elif memory.home.is_in_call:
            stops = _gives_values
        elif tensor.requires_grad and torch.is_grad_enabled():
            stops = stops or _reads_values
    return stops


def _gives_values(schema: Any, given: Any) -> bool:
    is_new = schema.name.startswith("aten.new_")  # Its result is plain as it is.
    return not (schema.is_view or is_new or rules.written_shards(schema, given))


def _reads_values(schema: Any, given: Any) -> bool:
    return _gives_values(schema, given) and not rules.needs_no_values(schema)


def _on_wholes(func: Any, args: Any, kwargs: Any) -> Any:
    regathers: dict[Tensor, saved.Regather] = {}
    wholes: dict[int, tuple[Tensor, Tensor, int]] = {}

    def whole(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        if id(tensor) not in wholes:
            plain = _gathered(tensor, getattr(func, "__name__", "a use"), regathers)
            wholes[id(tensor)] = tensor, plain, saved.version_of(plain)
        return wholes[id(tensor)][1]

    args, kwargs = map_tensors(whole, (args, kwargs))
    with saved.left_out(regathers):
        result = func(*args, **kwargs)
    for shard, plain, version in wholes.values():
        if saved.version_of(plain) != version and shard.shard_memory.whole is None:  # type: ignore[attr-defined]
            with compat.without_subclasses():
                shard.detach().copy_(plain.detach())
    return result


def _for_custom_function(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """It may hand its arguments to a kernel, and its backward knows nothing of other replicas."""
    if not any(map(compat.sharding.is_shard, args)):
        return args
    return (*(_gathered(a, "a use", {}) if isinstance(a, ShardedTensor) else a for a in args),)


def _gathered(shard: ShardedTensor, doing: str, regathers: dict[Tensor, saved.Regather]) -> Tensor:
    """A plain tensor for `shard`. If it is a copy, `regathers` learns how to make another."""
    with compat.without_subclasses(), compat.sharding.outside_torch_func():
        memory, base = shard.shard_memory, compat.base_of(shard)
        is_in_base = base is not shard and isinstance(base, ShardedTensor) and base.fills_memory
        if is_in_base and (base.dtype, base.requires_grad) == (shard.dtype, shard.requires_grad):
            whole = _gathered(base, doing, regathers)  # type: ignore[arg-type]
            return whole.as_strided(*rules.window_of(shard))
        if memory.lender == id(shard) and shard.requires_grad and memory.whole is not None:
            return memory.whole  # Its gradient goes with the rest of its unit's.
        plain: Tensor = compat.applying(_Gather)(shard, doing)
        if memory.whole is None:
            regathers[plain] = partial(_again, shard.detach(), saved.version_of(shard))
        return plain


def _again(shard: Any, version: int) -> Tensor:
    saved.require_unchanged(shard, version)
    memory: Memory = shard.shard_memory
    return memory.gather("the backward")


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: ShardedTensor, doing: str) -> Tensor:
        memory = shard.shard_memory
        ctx.home, ctx.fills_memory = memory.home, shard.fills_memory
        return look_through(memory.gather(doing), shard.dtype, rules.window_of(shard)).detach()

    @staticmethod
    @compat.uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        mean = ctx.home.average(grad)
        return ShardedTensor.of(ctx.home.cut(mean)) if ctx.fills_memory else mean, None
