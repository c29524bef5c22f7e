"""Checking a model and its optimizers, and making them the same on every replica."""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from shoal import compat
from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.equalising import copy_from_chief
from shoal.algorithms.local_steps import keep_gradients_local
from shoal.algorithms.replica import Replica
from shoal.base import timeline
from shoal.base.allocator import keep_freed_memory
from shoal.base.errors import ShoalError, warn
from shoal.compat.sharding import require_whole_model
from shoal.groups.calls import describe, named
from shoal.per_replica.inputs import watch_inputs
from shoal.state.optimizers import parameters_of
from shoal.step.comparing import require_same
from shoal.step.gradients import memory_order
from shoal.step.prepared import PreparedModel
from shoal.strategies.devices import move_model
from shoal.strategies.sharded import Sharder
from shoal.tensors.digests import digest_text

_DIFFERENT_MODELS = (
    "Replicas built different models: {}. Build the model from the same configuration everywhere."
)
_OWN_DDP = (
    "Shoal takes the place of DistributedDataParallel (DDP), so a model cannot have both. Turn "
    "the script's own DDP code off or remove it: the wrapper, and seeds or batches that go by the "
    "rank. RANK and WORLD_SIZE may have switched it on, also in a library. Under Accelerate, call "
    "`shoal.distribute(model)` before `accelerator.prepare`. Under Lightning, give the Trainer "
    "`strategy=ShoalStrategy()` from `shoal.integrations.lightning`, or give Fabric one device."
)

_ddp_wrappers = weakref.WeakSet[DistributedDataParallel]()


def _on_new_submodule(owner: nn.Module, name: str, module: nn.Module | None) -> None:
    """A model cannot tell that DDP has wrapped it, so this watches DDP take its `module`."""
    if isinstance(owner, DistributedDataParallel) and module is not None:
        if any(map(PreparedModel.of, module.modules())):
            raise ValueError(_OWN_DDP)
        _ddp_wrappers.add(owner)


nn.modules.module.register_module_module_registration_hook(_on_new_submodule)


def _is_under_ddp(model: nn.Module) -> bool:
    return any(model in wrapper.modules() for wrapper in _ddp_wrappers)


def check_arguments(
    replica: Replica, model: Any, optimizers: Sequence[Any], algorithm: Any
) -> None:
    """Raise, before anything changes, if these cannot be prepared."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`prepare` takes a torch.nn.Module first, not a {type(model).__name__}: "
            "`strategy.prepare(model, optimizer)`."
        )
    if not isinstance(algorithm, Algorithm):
        raise TypeError(
            f"`algorithm` must be an algorithm object, not {algorithm!r}: "
            "`algorithm=shoal.SynchronousSGD()`."
        )
    if _is_under_ddp(model):
        gc.collect()  # The script may have done with the wrapper.
    has_ddp = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    if has_ddp or _is_under_ddp(model):
        raise ValueError(_OWN_DDP)
    own = {id(parameter) for parameter in model.parameters()}
    if own and own <= _prepared_parameters(replica):
        gc.collect()  # It may be part of a model that is only waiting to be collected.
    known = _prepared_parameters(replica)
    if any(map(PreparedModel.of, model.modules())) or (own and own <= known):
        raise ValueError(
            "This model is already prepared or distributed, in whole or in part. Give each model "
            "once to `distribute`, or once to `prepare` with all of its optimizers: "
            "`strategy.prepare(model, first, second)`."
        )
    if replica.num_replicas > 1:
        require_whole_model(model)
    for optimizer in optimizers:
        if not compat.hooks.takes_step_hooks(optimizer):
            raise TypeError(
                f"`prepare` takes one model and then its torch optimizers, not a "
                f"{type(optimizer).__name__}. Prepare each model in a call of its own, give "
                "loaders to `distribute_dataset`, and leave schedulers and wrappers out."
            )
        held = parameters_of(optimizer)
        if strays := [p for p in held if id(p) not in own and id(p) not in known]:
            raise ValueError(
                f"{len(strays)} of the optimizer's {len(held)} parameters are not the model's; the "
                f"first has shape {tuple(strays[0].shape)}. Build it from `model.parameters()`, or "
                "prepare one module that holds them all, such as `nn.ModuleList([model, head])`."
            )


def _prepared_parameters(replica: Replica) -> set[int]:
    models = [model for record in replica.models if (model := record.model()) is not None]
    return {id(parameter) for model in models for parameter in model.parameters()}


def prepare(
    replica: Replica,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    algorithm: Algorithm,
    sharder: Sharder | None = None,
) -> None:
    """Give every replica the chief's model and optimizer state, and attach the algorithm."""
    if sharder is None:  # Otherwise it may not fit on the device until it is sharded.
        _move(model, optimizers, replica.device)
    record = new_record(replica, model, optimizers, algorithm)
    watch_inputs(model, record, replica.loop)
    attach(replica, record, model, optimizers, algorithm, sharder)
    timeline.training_begins()


def new_record(
    replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer], algorithm: Algorithm
) -> PreparedModel:
    record = PreparedModel(model, replica.loop, algorithm, bool(optimizers))
    _watch_for_shards(record, replica.num_replicas)
    replica.models.add(record)
    replica.loop.use(record)
    return record


def _watch_for_shards(record: PreparedModel, num_replicas: int) -> None:
    """Tell of a model that is sharded, now or when called. On one replica it still trains."""
    reference, has_warned = record.model, False

    def look() -> None:
        nonlocal has_warned
        try:
            if not has_warned and (model := reference()) is not None:
                require_whole_model(model)
        except ShoalError as error:
            if num_replicas > 1:
                raise
            has_warned = True
            warn(f"{error} As it is, it runs on one replica only.")

    look()
    record.on_change.append(look)


def attach(
    replica: Replica,
    record: PreparedModel,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    algorithm: Algorithm,
    sharder: Sharder | None,
    then: Callable[[PreparedModel], None] = lambda record: None,
) -> None:
    """Make replicas equal and attach the algorithm: now, or once a lazy model has its weights."""

    def finish() -> None:
        _make_equal(replica, model, optimizers, algorithm)
        if sharder is not None:
            sharder(record)
        elif replica.group.size > 1 and replica.device.type == "cpu":
            dense = [p.nbytes for p in model.parameters() if not p.is_sparse]
            keep_freed_memory(max(dense, default=0))
        if not algorithm.averages_gradients:
            record.own(keep_gradients_local(replica, model, optimizers, algorithm.asynchronous))
        record.own(algorithm.attach(replica, model, optimizers) or ())
        then(record)

    if _is_lazy(model):
        _finish_at_first_call(model, record, finish)
    else:
        finish()


def _move(model: nn.Module, optimizers: Sequence[Optimizer], device: torch.device) -> None:
    """Moving to some devices, XLA's among them, replaces the parameters. Optimizers follow."""
    before = dict(model.named_parameters(remove_duplicate=False))
    move_model(model, device)
    moved: dict[Tensor, nn.Parameter] = {}
    for name, old in before.items():
        new = moved.setdefault(old, model.get_parameter(name))
        if new is not old:  # Setting it under every name keeps tied weights tied.
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, new)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [moved.get(old, old) for old in group["params"]]
        for key in list(optimizer.state):
            optimizer.state[moved.get(key, key)] = optimizer.state.pop(key)


def _is_lazy(model: nn.Module) -> bool:
    return any(map(is_lazy, _tensors(model).values()))


def _finish_at_first_call(
    model: nn.Module, record: PreparedModel, finish: Callable[[], None]
) -> None:
    """A lazy layer has no weights to copy or hook until an input has shown their shape."""

    def unhook() -> None:
        record.finish = None
        compat.hooks.remove_all(handles)

    def on_loaded() -> None:
        unhook()
        finish()

    @compat.eager
    def on_call(module: nn.Module, args: Any, kwargs: Any) -> None:
        if module is not model:
            raise RuntimeError("A lazy model's first call must be to the whole of it: `model(x)`.")
        unhook()
        modes = {each: each.training for each in model.modules()}
        if _is_lazy(model):
            with torch.no_grad():
                model.eval().forward(*args, **kwargs)
        for each, training in modes.items():
            each.training = training
        if _is_lazy(model):
            raise RuntimeError(
                "The first call left some lazy layers unused. Give them their sizes."
            )
        finish()

    hooked = [each for each in model.modules() if each is model or _is_lazy(each)]
    handles = [each.register_forward_pre_hook(on_call, with_kwargs=True) for each in hooked]
    record.own(handles)
    record.finish = on_loaded


def _make_equal(
    replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer], algorithm: Algorithm
) -> None:
    tensors = _tensors(model)
    facts = {"the algorithm": repr(algorithm)}
    facts["the list of optimizers"] = str([type(optimizer).__name__ for optimizer in optimizers])
    facts |= {f"`{name}`": _describe(tensor) for name, tensor in tensors.items()}
    facts["the order of its tensors"] = f"#{digest_text(repr([*tensors])):x}"
    require_same(replica.group, named("prepare()"), facts, _DIFFERENT_MODELS)
    copy_from_chief(replica, model, optimizers)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _describe(tensor: Tensor) -> str:
    text = describe(tensor.dtype, tensor.shape, tensor.is_sparse)
    if tensor.is_sparse or tensor.is_contiguous():
        return text
    return f"{text} in memory order {memory_order(tensor)}"
