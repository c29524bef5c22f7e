"""A sharded model: whichever of its modules is called, the units that it needs are gathered."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, final

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.allocator import keep_freed_memory, release_freed_memory
from shoal.base.errors import ShoalError
from shoal.base.nests import map_tensors
from shoal.sharding.blocks import Layout
from shoal.sharding.memory import Home, Memory
from shoal.sharding.tensor import shard_in_place
from shoal.step.prepared import PreparedModel
from shoal.step.sharded_update import TRIM_BYTES
from shoal.whole.context import Context

if TYPE_CHECKING:
    from shoal.sharding.traffic import Load
    from shoal.sharding.unit import Unit

_TRACED = (
    "A sharded model cannot be traced or exported, since other replicas hold most of its weights. "
    "Load `strategy.full_state_dict(model)` into a plain model, and use that."
)
_DIFFERENTIATED = (
    "`torch.func` cannot differentiate by sharded parameters that autograd follows too. Give it "
    "`parameter.detach()`, or use `shoal.distribute` in place of `prepare`."
)
_INSIDE_FORWARD = (
    "`torch.func.grad` and its kin cannot run inside a sharded model's `forward`. Use "
    "`torch.autograd.grad` there, or do not shard this model."
)


@final
class ShardedModel:
    """Making one shards `model` for good. Its replicas must be equal, or on the meta device."""

    def __init__(
        self, model: nn.Module, layout: Layout, record: PreparedModel, context: Context
    ) -> None:
        from shoal.sharding.traffic import Traffic  # These take a second to import.
        from shoal.sharding.unit import Unit

        device = context.replica.device
        self._context = context
        self._is_whole_batch = record.is_whole_batch
        self._home = Home(context, record)
        is_small = sum(each.nbytes for each in model.parameters()) < TRIM_BYTES
        self._traffic = Traffic(self._home, device, is_small)
        self._earlier: list[Load] = []  # The units that the running call has been through.
        self.is_whole = False  # For a while, by `whole_on_chief`.
        names = {module: f"`{compat.plain_key(path)}`" for path, module in model.named_modules()}
        names[model] = "the model"
        units: dict[nn.Module, Unit] = {}
        for module, parameters in layout.parameters.items():
            for parameter in parameters:
                shard_in_place(parameter, self._home, device)
            inside = (*(names[each] for each in layout.around[module][:-1]),)
            units[module] = Unit(
                names[module], inside, module, parameters, self._traffic, record.is_whole_batch
            )
        for tensor in [*model.parameters(), *model.buffers()]:
            if not tensor.is_meta and tensor.device.type != device.type:
                tensor.data = tensor.data.to(device)
        release_freed_memory()
        if device.type == "cpu" and is_small:
            keep_freed_memory(0)
        for module, needed in layout.needs.items():
            if needed and compat.uncompiled_module(module) is module:
                own_units = [units[each] for each in needed]
                forward = self._wrap(compat.hooks.own_forward(module), own_units)
                compat.hooks.replace_forward(module, forward)
        compat.hooks.attach(model, self)

    def _wrap(self, fn: Callable[..., Any], units: Sequence["Unit"]) -> Callable[..., Any]:
        """`fn`, with `units` gathered while it runs."""
        call = compat.tracing.outside_compiler(partial(self._call, fn, units))

        def forward(*args: Any, **kwargs: Any) -> Any:
            for unit in units:
                if not (unit.is_in_modules or self.is_whole):
                    return call(args, kwargs)
            return fn(*args, **kwargs)

        return compat.tracing.skip_frame(forward)

    def _call(
        self, fn: Callable[..., Any], units: Sequence["Unit"], compiler: Any, args: Any, kwargs: Any
    ) -> Any:
        def run() -> Any:
            compat.tracing.set_compiler(compiler)
            try:
                return fn(*args, **kwargs)
            finally:
                compat.tracing.set_compiler(None)

        if compat.tracing.is_being_traced():
            raise ShoalError(_TRACED)
        if compat.tracing.is_under_torch_func():  # It brings tensors of its own, or reads shards.
            if not self._is_whole_batch and any(map(_hides_shard, self._home.parameters())):
                raise ShoalError(_DIFFERENTIATED)
            return run()
        call: Callable[[], Any] = run
        # An opened module keeps its parameters, as its children are watched for any change.
        is_opened = self._is_whole_batch and self._context.scope == "whole batch"
        for unit in reversed(units):
            if not (is_opened or unit.is_in_modules):
                call = partial(unit.call_in_modules, call)
            if not unit.is_open:
                call = partial(unit.call, call, self._earlier)
        is_outermost = not self._home.calls and compat.backward_id() == compat.NO_BACKWARD
        if is_outermost:
            self._traffic.settle()  # A backward may have raised.
        self._home.calls += 1
        try:
            return call()
        except RuntimeError as error:
            if "support saved tensor hooks" in str(error):  # They are `saved.py`'s.
                raise ShoalError(_INSIDE_FORWARD) from error
            raise
        finally:
            self._home.calls -= 1
            if not self._home.calls:
                self._earlier.clear()
            if is_outermost:
                self._traffic.settle()


def _hides_shard(tensor: Tensor) -> bool:
    """Its gradient would reach the parameter unseen, and so be only this replica's."""
    inner = torch.func.debug_unwrap(tensor)
    return inner is not tensor and compat.sharding.is_shard(inner) and inner.requires_grad


def require_unsharded(model: nn.Module) -> None:
    """A deep copy of a sharded model passes, though it holds shards."""
    if any(compat.hooks.attached(module, ShardedModel) for module in model.modules()):
        raise ValueError(
            "This model is already sharded, in whole or in part, so it cannot be distributed again "
            "with other options, with `weights`, or by another strategy. Build it anew first."
        )


@torch.no_grad()
def gathered_on_chief(nest: Any, is_chief: bool, copies_all: bool = False) -> Any:
    """`nest`, with its shards whole on the chief's CPU. Every replica calls this.

    One is gathered at a time, so only the chief ever holds them all. Tied weights stay tied.
    """
    done: dict[Any, Tensor | None] = {}

    def collect(tensor: Any) -> Tensor | None:
        is_shard = compat.sharding.is_shard(tensor)
        if not (is_shard or copies_all):
            return tensor  # type: ignore[no-any-return]
        key = tensor.shard_memory if is_shard and tensor.fills_memory else id(tensor)
        if key not in done:
            whole = tensor.full_tensor() if is_shard else tensor
            done[key] = whole.detach().to("cpu", copy=not is_shard) if is_chief else None
        return done[key]

    gathered = map_tensors(collect, nest)
    for group in {key.home.group for key in done if isinstance(key, Memory)}:
        group.settle()  # On GPUs the others would go ahead, and perhaps exit.
    return gathered


@contextmanager
def whole_on_chief(model: nn.Module, is_chief: bool) -> Iterator[None]:
    """In this block the chief's `model` holds whole copies of its tensors, on the CPU.

    So code that knows nothing of shards can save it, or call it under `alone`. Every replica enters
    the block. What is written to the copies is lost.
    """
    parameters, buffers = [*model.parameters()], [*model.buffers()]
    wholes = gathered_on_chief([*parameters, *buffers], is_chief, copies_all=True)
    with ExitStack() as undo:
        if is_chief:
            copies = dict(zip(map(id, [*parameters, *buffers]), wholes, strict=True))
            for each in parameters:
                copies[id(each)] = nn.Parameter(copies[id(each)], each.requires_grad)
                vars(copies[id(each)]).update(vars(each))
            for module, name, own in compat.sharding.places_of(model, parameters):
                compat.sharding.swap_parameter(module, name, own, copies[id(own)])
                undo.callback(compat.sharding.swap_parameter, module, name, copies[id(own)], own)
            for module in model.modules():
                for name, own in [*module.named_buffers(recurse=False, remove_duplicate=False)]:
                    setattr(module, name, copies[id(own)])
                    undo.callback(setattr, module, name, own)
                if sharded := compat.hooks.attached(module, ShardedModel):
                    sharded.is_whole = True
                    undo.callback(setattr, sharded, "is_whole", False)
        yield


def full_state_dict(model: nn.Module, is_chief: bool) -> dict[str, Any]:
    state = compat.uncompiled_module(model).state_dict(keep_vars=True)
    state = gathered_on_chief(state, is_chief, copies_all=True)
    return {compat.plain_key(key): value for key, value in state.items()} if is_chief else {}
