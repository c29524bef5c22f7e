"""The methods by which a strategy runs code on this process's replicas."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from shoal.data.splitting import share_of
from shoal.replicas import updates
from shoal.replicas.context import state
from shoal.replicas.distributed import Mapped, PerReplica, local_results, regroup
from shoal.replicas.variables import Variable
from shoal.strategies.local import LocalReplicas


class Running:
    """Part of `Strategy`, whose rules apply."""

    _local: LocalReplicas

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Make variables that are created inside this block belong to this strategy."""
        context, device = self._local.context, self._local.replicas[0].device
        context.require_open("`scope`")
        if state.worker not in (None, context):
            raise RuntimeError(
                "Another strategy's scope is open. Leave it before entering this one."
            )
        # With a single device there is no doubt where new tensors belong.
        is_settled = self._local.count == 1 and device != torch.device("cpu")
        with (
            context.acting_as(context.running_index(), state.in_run),
            device if is_settled else nullcontext(),
        ):
            yield

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Call `fn` once on each replica of this process, with its part of each argument.

        Returns the results' structure, with `PerReplica` leaves where they are not one shared
        object. Grad mode and autocast carry in. If a replica raises, the others are stopped and the
        exception is raised here.
        """
        local = self._local
        local.require_outside_run("run")
        if not isinstance(args, (tuple, list)):
            raise TypeError(
                f"`args` must be a tuple, not a {type(args).__name__}: `args=(value,)`."
            )

        def work(index: int) -> Any:
            its_args = local.select(args, index) if args else ()
            return fn(*its_args, **local.select(kwargs, index) if kwargs else {})

        return regroup(local.run(work))

    def map(self, fn: Callable[[Any], Any], items: Iterable[Any]) -> PerReplica:
        """Call `fn` on each item, in a share for each replica. `reduce` combines all results."""
        self._local.require_outside_run("map")
        items, ids = list(items), self._local.context.ids
        shares = [items[share_of(len(items), self._local.context.size, replica)] for replica in ids]
        return Mapped(self._local.run(lambda index: [fn(item) for item in shares[index]]))

    def local_results(self, value: Any) -> tuple[Any, ...]:
        """The components that this process holds of a value or variable, in replica order."""
        return local_results(value, self._local.count)

    def variables(self, model: nn.Module) -> dict[str, Variable]:
        """A prepared model's parameters as mirrored variables, by name."""
        self._local.context.require_open("`variables`")
        return self._local.variables.of(model, self._local.copies_of(model))

    def update(
        self,
        var: Variable,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Call `fn(component, *args)` on each component of `var`, to change it in place."""
        self._local.require_outside_run("update")
        return updates.update(self._local.context, var, fn, args, kwargs or {})
