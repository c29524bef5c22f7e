"""Accelerate as one process, which is the main one only on the chief.

Its state may have been made before `distribute`, and may be reset and made again. So the answers
are put on its classes, and what the instances hold is left as it is.
"""

import dis
import gc
import os
import sys
from collections.abc import Callable
from itertools import pairwise
from traceback import walk_stack
from types import FrameType
from typing import Any

from shoal.base.errors import ShoalError
from shoal.base.nests import map_tensors, tensors_in
from shoal.base.packages import is_library
from shoal.compat.sharding import is_shard
from shoal.groups.calls import named
from shoal.groups.messages import broadcast_value
from shoal.libraries.guards import Guards
from shoal.sharding.model import gathered_on_chief
from shoal.whole.boundary import as_plain
from shoal.whole.context import Context
from shoal.whole.files.patching import Function, patch

_TOO_LATE = (
    "Accelerate has taken this job for {} processes with a batch each, and {}. Under Shoal it is "
    "one process with the whole batch. Call `shoal.distribute(model)` before that."
)
_PLUGIN = (
    "Accelerate's {0} would take Shoal's place. Leave out its plugin and ACCELERATE_USE_{0}, and "
    "to divide the weights use `shoal.distribute(model, shard=True)`."
)
_SHARDED = (
    "Saving a sharded model takes every replica, as each holds a part. Move this call out of "
    "`if accelerator.is_main_process:`. The chief alone will still write."
)


def require_unused(context: Context) -> None:
    """Raise if the script has already acted on being distributed. Every replica calls this."""
    if (accelerate := sys.modules.get("accelerate")) is None:
        return
    state = accelerate.PartialState.__new__(accelerate.PartialState)  # `__init__` would set it up.
    if not state.initialized or (count := accelerate.PartialState().num_processes) == 1:
        return
    context.has_guards = True
    _refuse_plugins()
    gc.collect()  # The script may have done with them.
    prepared = accelerate.data_loader.DataLoaderAdapter, accelerate.scheduler.AcceleratedScheduler
    if any(issubclass(kind, prepared) for kind in {*map(type, gc.get_objects())}):
        raise ShoalError(_TOO_LATE.format(count, "`prepare` has set a loader or scheduler to that"))
    for frame, _ in walk_stack(sys._getframe()):  # Scripts scale their rates and schedules by it.
        if not _is_librarys(frame.f_globals) and (line := _line_that_read_the_count(frame)):
            place = f"{frame.f_code.co_filename}:{line}"
            raise ShoalError(_TOO_LATE.format(count, f"{place} reads `num_processes`"))


def _line_that_read_the_count(frame: FrameType) -> int | None:
    """A variable that holds something else, such as parsed arguments, has a count of its own."""
    variables = frame.f_globals | frame.f_locals
    for owner, each in pairwise(dis.get_instructions(frame.f_code)):
        is_read = each.opname == "LOAD_ATTR" and each.argval == "num_processes"
        if is_read and each.positions and each.offset < frame.f_lasti:
            is_known = owner.opname != "LOAD_ATTR" and owner.argval in variables
            kinds = type(variables.get(owner.argval)).__mro__
            if not is_known or any(kind.__module__.startswith("accelerate.") for kind in kinds):
                return each.positions.lineno
    return None


def adopt(accelerate: Any, context: Context) -> None:
    """It lasts until `context.patches` is closed."""
    guards, device, undo = Guards(context), context.replica.device, context.patches
    undo.callback(setattr, context, "is_apart", context.is_apart)
    context.is_apart = guards.is_apart
    answers: dict[str, Callable[[Any], Any]] = {
        "distributed_type": lambda _: accelerate.DistributedType.NO,
        "num_processes": lambda _: 1,
        "process_index": lambda _: 0,  # Libraries slice batches and seed by it.
        # They choose a GPU by this one, and show progress bars where it is 0.
        "local_process_index": lambda _: (
            device.index if device.type == "cuda" else guards.group.rank
        ),
        "device": lambda own: own if own is None or own.type == "cpu" else device,
    }
    for kind in accelerate.PartialState, accelerate.state.AcceleratorState:
        for name, answer in answers.items():
            setattr(kind, name, _overriding(name, answer))
            undo.callback(delattr, kind, name)
    for name in "is_main_process", "is_local_main_process":
        undo.callback(setattr, accelerate.PartialState, name, vars(accelerate.PartialState)[name])
        setattr(accelerate.PartialState, name, property(lambda _: guards.is_chief()))
    names = {hook: [f"accelerate.{name}" for name in each.split()] for hook, each in _HOOKS.items()}
    patch({hook: " ".join(each) for hook, each in names.items()}, guards, undo)


def _overriding(name: str, answer: Callable[[Any], Any]) -> property:
    def get(state: Any) -> Any:
        if name not in vars(state):
            raise AttributeError(name)
        return answer(vars(state)[name])

    return property(get, lambda state, value: vars(state).update({name: value}))


def _is_librarys(module: dict[str, Any]) -> bool:
    return is_library(str(module.get("__name__")).partition(".")[0])


def _refuse_plugins() -> None:
    for name in "DEEPSPEED", "FSDP", "MEGATRON_LM":  # Passing a plugin sets its variable.
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
            raise ShoalError(_PLUGIN.format(name))


def _prepare(guards: Guards, real: Function, *args: Any, **kwargs: Any) -> Any:
    _refuse_plugins()
    return real(*args, **kwargs)


def _on_chief(guards: Guards, real: Function, *args: Any, **kwargs: Any) -> Any:
    return real(*args, **kwargs) if guards.is_chief() else lambda *args, **kwargs: None


def _wait(guards: Guards, real: Function, *_: Any) -> None:
    """A library may wait under the script's guard. The script may wait on two different lines."""
    guards.wait(is_for_all=not _is_librarys(sys._getframe(1).f_globals))


def _chief_first(guards: Guards, real: Function, *_: Any) -> Any:
    return guards.chief_first()


def _gather(guards: Guards, real: Function, *args: Any, **kwargs: Any) -> Any:
    """Every replica has the whole batch already, though a large output may still be split."""
    return map_tensors(as_plain, real(*args, **kwargs))


def _broadcast(guards: Guards, real: Function, *args: Any, **kwargs: Any) -> Any:
    """This is how a script hands on what it made under a guard. Accelerate's loaders need none."""
    given = real(*args, **kwargs)
    if sys._getframe(1).f_globals.get("__package__") == "accelerate":
        return given
    device, plain = guards.context.replica.device, map_tensors(as_plain, given)
    chiefs = broadcast_value(guards.group, named("Accelerate's broadcast"), plain, 0, device)
    if isinstance(given, list):
        given[:] = chiefs
    elif guards.group.rank:
        for ours, theirs in zip(tensors_in(given), tensors_in(chiefs), strict=True):
            ours.detach().copy_(theirs)
    return given


def _check_trigger(guards: Guards, real: Function, accelerator: Any) -> bool:
    return b"\1" in guards.group.all_gather_bytes(
        named("check_trigger"), bytes([real(accelerator)])
    )


def _whole(guards: Guards, state: Any) -> Any:
    """As under FSDP, the chief gets a sharded state whole, and the others an empty one."""
    if not any(map(is_shard, tensors_in(state))):
        return state
    if guards.is_apart():
        raise ShoalError(_SHARDED)
    state = gathered_on_chief(state, guards.is_chief())
    return state if guards.is_chief() else {}


def _get_state_dict(guards: Guards, real: Function, *args: Any, **kwargs: Any) -> Any:
    return _whole(guards, real(*args, **kwargs))


def _save(guards: Guards, real: Function, obj: Any, *args: Any, **kwargs: Any) -> Any:
    return real(_whole(guards, obj), *args, **kwargs)


def _load_state(guards: Guards, real: Function, *args: Any, **kwargs: Any) -> None:
    real(*args, **kwargs)
    guards.wait()  # The file has a stream for each GPU, and only the chief's was in use.


# Each hook, and what it stands in for. `no_sync` is left to do nothing, as in one process: a script
# may read gradients while they accumulate, and would get only one replica's part.
_HOOKS: dict[Function, str] = {
    _prepare: "Accelerator.prepare",
    _on_chief: "PartialState.on_main_process PartialState.on_local_main_process",
    _wait: "Accelerator.wait_for_everyone PartialState.wait_for_everyone utils.wait_for_everyone",
    _chief_first: "PartialState.main_process_first PartialState.local_main_process_first",
    _gather: "utils.gather utils.reduce",
    _broadcast: "utils.broadcast utils.broadcast_object_list",
    _check_trigger: "Accelerator.check_trigger",
    _get_state_dict: "Accelerator.get_state_dict",
    _save: "utils.save",
    _load_state: "Accelerator.load_state",
}
