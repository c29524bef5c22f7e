"""The work behind a strategy's cross-replica methods."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.algorithms.algorithm import Replica
from shoal.base.nests import map_leaves
from shoal.groups import reductions
from shoal.groups.group import named
from shoal.groups.messages import broadcast_value
from shoal.replicas.combining import contributions, reduce_all
from shoal.replicas.context import state
from shoal.replicas.distributed import Mapped, Mirrored, PerReplica, regroup
from shoal.replicas.variables import SyncOnReadVariable, Variable
from shoal.strategies.devices import canonical
from shoal.strategies.local import LocalReplicas


def require_outside_run(local: LocalReplicas, method: str) -> None:
    if state.in_run and state.site is local.site:
        raise RuntimeError(
            f"`{method}` speaks for all replicas, so it belongs outside `run`, or in a function "
            "given to `merge_call`. Within a replica, combine with `all_reduce` or `mean`."
        )


def reduce(local: LocalReplicas, op: str, value: Any, axis: int | None) -> Any:
    if not isinstance(value, Mapped):
        parts = contributions(local.site, op, value)
        return local.together(lambda r, part: reductions.reduce(r.group, op, part, axis), parts)
    items = [reductions.as_tensor(item).cpu() for part in value.values for item in part]
    workers, call = local.site.workers, named("reducing a map")
    if not (first := broadcast_value(workers, call, items[:1], 0, torch.device("cpu"))):
        raise ValueError("`map` was given no items, so there is nothing to reduce.")
    stack = reductions.gather(workers, torch.stack(items) if items else first[0][None][:0], 0)
    reductions.check_op(op)
    if op == "only_first_replica":
        return stack[0]
    total = stack.sum(0) if axis is None else stack.sum(0).sum(axis)
    return total / (stack.numel() // total.numel()) if op == "mean" else total


def batch_reduce_to(
    local: LocalReplicas, op: str, pairs: Sequence[tuple[Any, Any]]
) -> list[Mirrored]:
    def add_up(replica: Replica, tensors: list[Tensor]) -> list[Tensor]:
        forms = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        replica.group.all_reduce_many(named(f"reduce_to({str(op)!r}) of {forms}"), tensors, "sum")
        return tensors

    def all_reduce(rows: list[list[Tensor]]) -> list[Tensor]:
        return list(local.together(add_up, rows))

    destinations = [_devices_of(local, destination) for _, destination in pairs]
    values = [value for value, _ in pairs]
    totals = reduce_all(local.site, op, values, None if local.on_one_device else all_reduce)
    return [
        Mirrored(
            [total.to(device, copy=index > 0) for index, device in enumerate(devices)], devices
        )
        for total, devices in zip(totals, destinations, strict=True)
    ]


def _devices_of(local: LocalReplicas, destination: Any) -> Sequence[torch.device]:
    if isinstance(destination, Variable):
        return destination._homes
    if isinstance(destination, Mirrored) and destination.devices:
        return destination.devices
    if isinstance(destination, (PerReplica, Tensor)):
        return local.site.devices
    listed = destination if isinstance(destination, (list, tuple)) else [destination]
    if not listed:
        raise ValueError("There is no destination. Give a device, a list of them, or a variable.")
    return [canonical(device) for device in listed]


@torch.no_grad()
def update(
    local: LocalReplicas, variable: Variable, fn: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    if not isinstance(variable, Variable):
        raise TypeError(
            f"`update` takes a shoal.Variable, not a {type(variable).__name__}. For a model's "
            "parameters, use `strategy.variables(model)`."
        )

    def check(leaf: Any) -> Any:
        if type(leaf) is PerReplica and not isinstance(variable, SyncOnReadVariable):
            raise ValueError(
                f"Different arguments would leave the components of `{variable.name}` different. "
                "Combine them first, with `strategy.reduce_to`."
            )
        return leaf.read_value() if isinstance(leaf, Variable) else leaf

    arguments, results = map_leaves(check, [list(args), dict(kwargs)]), []
    with local.site.acting(None), variable._updating() as components:
        for index, component in enumerate(components):
            its_args, its_kwargs = local.select(arguments, index)
            results.append(fn(component, *its_args, **its_kwargs))
    return regroup(results)
