"""A sharded model: whichever of its modules is called, the units that it needs are gathered."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, final

import torch
from torch import Tensor, nn

from shoal.base import compat, compat_hooks, compat_sharding, compat_tracing
from shoal.base.allocator import release_freed_memory
from shoal.base.errors import ShoalError
from shoal.sharding.blocks import Layout
from shoal.sharding.collectives import Workspace
from shoal.training.prepared import PreparedModel
from shoal.whole.context import Context

if TYPE_CHECKING:
    from shoal.sharding.unit import Unit

_ALONE = (
    "A sharded model cannot be called inside `strategy.alone()`, since other replicas hold most "
    "of its weights. Call it on every replica, or load `strategy.full_state_dict(model)` into a "
    "plain model."
)
_NOT_GATHERED = (
    "A sharded parameter was used outside a call of the block that holds it. Use it inside that "
    "block's `forward`, or give `shard=` the classes of larger blocks; `shard=()` makes the whole "
    "model one."
)


@final
class ShardedModel:
    """Making one shards `model` for good. Its replicas must be equal, or on the meta device."""

    def __init__(
        self, model: nn.Module, layout: Layout, record: PreparedModel, context: Context
    ) -> None:
        from shoal.base.compat_fsdp import unmark  # These take a second to import.
        from shoal.sharding.mesh import Mesh
        from shoal.sharding.unit import Unit

        self._record = record
        self._context = context
        self._depth = 0  # How many calls are running that gathered something.
        replica = context.replica
        mesh = Mesh(replica.group, replica.device)
        names = {module: f"`{compat.plain_key(path)}`" for path, module in model.named_modules()}
        names[model] = "the model"
        on_gradient = functools.partial(_on_gradient, weakref.ref(self))
        workspace = Workspace() if replica.device.type == "cpu" else None
        units: dict[nn.Module, Unit] = {}
        while layout.parameters:  # The root comes last. Each unit's whole weights go at once.
            module, parameters = layout.parameters.popitem()
            for parameter in parameters:
                parameter.data = parameter.data.contiguous()
                compat_sharding.mark_replaced(parameter)
            # The root may be far larger than a block, and travels too seldom to keep room for.
            inner, room = (list(units.values()), None) if module is model else ([], workspace)
            units[module] = Unit(
                names[module], module, parameters, inner, mesh, replica.group, room, on_gradient
            )
        del parameters
        release_freed_memory()
        unmark(model)
        self.root, self._units = units[model], list(units.values())
        for module, needed in layout.needs.items():
            if needed and compat.uncompiled_module(module) is module:
                forward = self.wrap(
                    compat_hooks.own_forward(module), [units[each] for each in needed]
                )
                compat_hooks.replace_forward(module, forward)
        compat_hooks.attach(model, self)

    def wrap(self, fn: Callable[..., Any], units: Sequence["Unit"]) -> Callable[..., Any]:
        """`fn`, with `units` gathered while it runs."""
        call = compat_tracing.outside_compiler(functools.partial(self._call, fn, units))

        def forward(*args: Any, **kwargs: Any) -> Any:
            for unit in units:
                if not unit.is_open:
                    return call(args, kwargs)
            return fn(*args, **kwargs)

        return compat_tracing.skip_frame(forward)

    def _call(
        self, fn: Callable[..., Any], units: Sequence["Unit"], compiler: Any, args: Any, kwargs: Any
    ) -> Any:
        closed = [unit for unit in units if not unit.is_open]
        if self._context.scope == "alone":
            raise ShoalError(_ALONE)

        def run(args: Any, kwargs: Any) -> Any:
            compat_tracing.set_compiler(compiler)
            try:
                return fn(*args, **kwargs)
            finally:
                compat_tracing.set_compiler(None)

        call: Callable[..., Any] = run
        for unit in reversed(closed):
            call = functools.partial(unit.call, call)
        if compat.backward_id() != compat.NO_BACKWARD:  # Activation checkpointing.
            return call(args, kwargs)
        self._begin_call(closed)
        self._depth += 1
        try:
            return call(args, kwargs)
        except BaseException as error:
            if self._depth == 1:
                self.root.reset()
                if isinstance(error, RuntimeError) and "Tensor and DTensor" in str(error):
                    raise ShoalError(_NOT_GATHERED) from error
            raise
        finally:
            self._depth -= 1

    def _begin_call(self, closed: Sequence["Unit"]) -> None:
        if self.root.state.has_unfinished_backward:
            self.root.reset()
            for unit in self._units:
                unit.drop_gradients()
        for unit in closed if self.root.state.is_started else self._units:
            unit.follow()
        self.root.state.start_as_root()

    def on_gradient(self, grad: Tensor | None) -> tuple[Tensor | None] | None:
        table = self._record.gradients
        return None if table is None else self._context.replica.step.on_gradient(table, None, grad)


@compat.uncompiled
def _on_gradient(model: weakref.ref[ShardedModel], grads: tuple[Any]) -> Any:
    # The collector cannot see through autograd's nodes, so their hooks hold nothing strongly.
    alive = model()
    return alive and alive.on_gradient(grads[0])


def gathered(model: nn.Module, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, to be run as the model's `forward` is: with the weights outside its blocks gathered."""
    sharded = compat_hooks.attached(compat.uncompiled_module(model), ShardedModel)
    return fn if sharded is None else functools.wraps(fn)(sharded.wrap(fn, [sharded.root]))


@torch.no_grad()
def full_state_dict(model: nn.Module, is_chief: bool) -> dict[str, Any]:
    """One tensor is gathered at a time, so only the chief ever holds them all."""
    state = compat.uncompiled_module(model).state_dict(keep_vars=True)
    whole: dict[int, Any] = {}  # By `id`, so that tied weights stay tied.
    for value in state.values():
        if isinstance(value, Tensor) and id(value) not in whole:
            shard: Any = value
            tensor = shard.full_tensor() if compat_sharding.is_shard(value) else value
            whole[id(value)] = tensor.detach().to("cpu", copy=True) if is_chief else None
    if not is_chief:
        return {}
    return {compat.plain_key(key): whole.get(id(value), value) for key, value in state.items()}
