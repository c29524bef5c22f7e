"""Writing an update by hand: the work behind `strategy.variables` and `strategy.update`."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, final
from weakref import WeakKeyDictionary

import torch
from torch import nn

from shoal.base.nests import map_leaves
from shoal.replicas.context import WorkerContext, scoped
from shoal.replicas.copies import Copies
from shoal.replicas.distributed import PerReplica, regroup, select
from shoal.replicas.variables import (
    Aggregation,
    Synchronization,
    SyncOnReadVariable,
    Variable,
    empty_variable,
)


@final
class ModelVariables:
    """Prepared models' parameters as mirrored variables, which are made when first asked for."""

    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._uses: Counter[str] = Counter()
        self._models: WeakKeyDictionary[nn.Module, tuple[str, dict[str, Variable]]]
        self._models = WeakKeyDictionary()

    def add(self, model: nn.Module) -> None:
        """Name it in the open scopes: "encoder/linear", and "encoder/linear_1" for the next."""
        kind = getattr(model, "cls_to_become", None) or type(model)
        snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind.__name__).lower()
        name = scoped(snake_case, "name", "variable")
        self._models[model] = f"{name}_{self._uses[name]}" if self._uses[name] else name, {}
        self._uses[name] += 1

    def of(self, model: nn.Module, copies: Copies | None) -> dict[str, Variable]:
        primary = model if copies is None else copies.primary
        if primary not in self._models:
            raise ValueError("This model is not prepared. Pass what `strategy.prepare` returned.")
        (prefix, known), rules = self._models[primary], (Aggregation.MEAN, Synchronization.AUTO)
        owners = [primary] if copies is None or self._worker.central_device else copies.copies
        for name, _ in primary.named_parameters():
            if name not in known:
                full_name = f"{prefix}/{name.replace('.', '/')}"
                known[name] = empty_variable(self._worker, full_name, *rules, may_be_remote=False)
                known[name]._parts = [owner.get_parameter(name) for owner in owners]
        return dict(known)


@torch.no_grad()
def update(
    worker: WorkerContext, variable: Variable, fn: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call `fn(component, *args, **kwargs)` on each component, in cross-replica context."""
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
    with worker.acting_as(None), variable._updating() as components:
        for index, component in enumerate(components):
            its_args, its_kwargs = select(arguments, index, worker.count)
            results.append(fn(component, *its_args, **its_kwargs))
    return regroup(results)
