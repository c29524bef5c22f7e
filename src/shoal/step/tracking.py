"""Which parameters and optimizers take part in the step.

A model keeps its gradient table alive, and so do its optimizers. The tracker itself holds neither,
so what the user drops is freed. That happens at another moment on each replica, so nothing that
they must agree on may depend on it.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import final

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal import compat
from shoal.base.errors import MismatchError
from shoal.compat.hooks import Handle
from shoal.compat.sharding import is_shard
from shoal.groups.calls import named
from shoal.groups.group import Group, Route
from shoal.state.optimizers import parameters_of
from shoal.step.gradients import GradientTable, HookInstaller, Rows, needs_a_row
from shoal.step.loop import TrainingLoop
from shoal.step.messages import States
from shoal.step.optimizer_finder import optimizer_finder
from shoal.step.optimizers import TrackedOptimizer

_params = itemgetter("params")


@final
class Tracker:
    """It puts the step's hooks on each parameter and optimizer, also on those that come later."""

    def __init__(
        self,
        group: Group,
        hook_parameter: HookInstaller,
        hook_optimizer: Callable[[TrackedOptimizer, Optimizer], list[Handle]],
        is_on_shares: Callable[[], bool],
    ) -> None:
        self.loops = weakref.WeakKeyDictionary[GradientTable, TrainingLoop]()
        self.on_rehook: Callable[[], object] = tuple  # A parameter has a new shape or dtype.
        self.is_on_shares = is_on_shares
        self._group = group
        self._hook_parameter = hook_parameter
        self._hook_optimizer = hook_optimizer
        self._numbers = itertools.count()
        self._tables = weakref.WeakValueDictionary[int, GradientTable]()
        self._newcomers: list[tuple[str, Tensor]] = []  # They await the chief's values.
        self._optimizers: list[weakref.ref[TrackedOptimizer]] = []  # In the order of their coming.

    # ---- Models ----

    def track(
        self, model: nn.Module, loop: TrainingLoop, loss_is_summed: bool, route: Route
    ) -> GradientTable:
        """Have the step average the gradients of `model`. Every replica calls this."""
        # Buckets are averaged in their own dtype, and a gradient must round alike without them.
        route = route._replace(widen=not self._group.overlaps)
        table = GradientTable(number := next(self._numbers), model, loss_is_summed, route)
        for name, parameter in model.named_parameters():
            if needs_a_row(parameter):
                self._add(table, name, parameter)
        self._tables[number], self.loops[table] = table, loop
        compat.hooks.attach(model, table)
        for tracked in self._tracked():
            if any(old.ceded for old in tracked.rows):
                self._select(tracked, tracked.parameters)
        optimizer_finder.add(self)
        return table

    def follow_model(self, table: GradientTable) -> None:
        """Catch up with parameters that were added, replaced, resized or converted.

        This involves no other replica: the chief may be evaluating alone.
        """
        for name, parameter in _named_parameters(table):
            # `functional_call` lends a module tensors that are not its own.
            is_own = isinstance(parameter, nn.Parameter) and not nn.parameter.is_lazy(parameter)
            if not (is_own and needs_a_row(parameter)):
                continue
            if (holder := self._find(parameter)) is None:
                self._add(table, name, parameter)
                self._newcomers.append((name, parameter))
            elif holder is table and table.rehook(
                table.row_of[id(parameter)], self._hook_parameter
            ):
                self._newcomers.append((name, parameter))
                self.on_rehook()

    def share_new_parameters(self) -> None:
        """Give them the chief's values. Every replica calls this."""
        while self._newcomers:
            name, parameter = self._newcomers.pop(0)
            call = named(f"adding `{name}`, of shape {tuple(parameter.shape)}")
            self._group.broadcast_many(call, [parameter.data], [0])

    @property
    def tables(self) -> list[GradientTable]:
        return list(self._tables.values())

    def table(self, number: int) -> GradientTable:
        if (table := self._tables.get(number)) is None:
            raise MismatchError(
                f"Other replicas are training a model that replica {self._group.rank} has deleted. "
                "Every replica must run the same loop."
            )
        return table

    def has_reached_all(self, states: States) -> bool:
        """Whether every trainable parameter of every model has a dense gradient in `states`."""
        return not any(
            table.lacks_any(range(len(table.names)), states.get(number) or bytes(len(table.names)))
            for number, table in list(self._tables.items())
        )

    def untrack(self, table: GradientTable) -> None:
        table.unhook()
        self._tables.pop(table.number, None)
        if (model := table.model()) is not None:
            compat.hooks.detach(model, table)
        for tracked in self._tracked():
            if table in tracked.rows and (optimizer := tracked.optimizer()):
                self._optimizers.remove(weakref.ref(tracked))
                compat.hooks.remove_all(tracked.hooks)
                tracked.update.release(optimizer)

    def close(self) -> None:
        for table in self.tables:
            self.untrack(table)
        optimizer_finder.discard(self)

    def _add(self, table: GradientTable, name: str, parameter: Tensor) -> int:
        row = table.add(name, parameter, self._hook_parameter)
        # The latest model to share a parameter tracks it, whether or not the others still exist.
        for other in self.tables:
            if other is not table and id(parameter) in other.row_of:
                other.cede(other.row_of[id(parameter)], table)
        return row

    def _find(self, parameter: Tensor) -> GradientTable | None:
        for table in self.tables:
            if (row := table.row_of.get(id(parameter))) is not None and row not in table.ceded:
                return table
        return None

    # ---- Optimizers ----

    def claim(self, optimizer: Optimizer) -> bool:
        """Track it if it steps any parameter of a tracked model. Returns whether it does."""
        ours = {id(p) for t in self.tables for p in (*t.parameters, *_parameters(t))}
        if is_ours := not ours.isdisjoint(map(id, parameters_of(optimizer))):
            self.track_optimizer(optimizer)
        return is_ours

    def track_optimizer(self, optimizer: Optimizer) -> None:
        if compat.hooks.attached(optimizer, TrackedOptimizer) is None:
            tracked = TrackedOptimizer(optimizer, self._group)
            self._optimizers = [*map(weakref.ref, [*self._tracked(), tracked])]
            hooks = self._hook_optimizer(tracked, optimizer)
            tracked.hooks = [*hooks, compat.hooks.attach(optimizer, tracked)]
            self.follow_parameters(tracked, optimizer)
            tracked.weights = tracked.mark_weights()

    def follow_parameters(self, tracked: TrackedOptimizer, optimizer: Optimizer) -> Rows:
        """Catch up with changes to the optimizer's parameters. Returns any rows that this adds."""
        groups = [[*map(id, group["params"])] for group in optimizer.param_groups]
        if groups == tracked.groups:
            return {}
        tracked.groups = groups
        tracked.update.invalidate()
        adopted = self._select(tracked, parameters_of(optimizer))
        for table in tracked.rows:
            table.has_optimizer = True
        return adopted

    def adopt_added_parameters(self) -> set[GradientTable]:
        """At the end of a backward, weigh the gradients of parameters that had no hook yet."""
        self.share_new_parameters()
        tables = set()
        for reference in self._optimizers:
            if not ((tracked := reference()) and (optimizer := tracked.optimizer())):
                continue
            if sum(map(len, map(_params, optimizer.param_groups))) > len(tracked.parameters):
                for table, rows in self.follow_parameters(tracked, optimizer).items():
                    table.weigh(rows, self.loops[table].weigh)
                    tables.add(table)
        return tables

    def _tracked(self) -> list[TrackedOptimizer]:
        return [tracked for reference in self._optimizers if (tracked := reference())]

    def _select(self, tracked: TrackedOptimizer, parameters: Sequence[Tensor]) -> Rows:
        """Find the rows of an optimizer's `parameters`. Returns those that had to be added."""
        shards = set(map(id, filter(is_shard, parameters)))
        rows: Rows = {t: [] for t in self.tables if shards and shards & {*map(id, _parameters(t))}}
        adopted: Rows = {}
        holders = [(each, self._find(each)) for each in parameters if needs_a_row(each)]
        beside = next((table for _, table in reversed(holders) if table), None)
        for parameter, table in holders:
            if table is None:
                table, name = self._place_newcomer(parameter, beside)
                self._newcomers.append((name, parameter))
                self.share_new_parameters()
                adopted.setdefault(table, []).append(self._add(table, name, parameter))
            rows.setdefault(table, []).append(table.row_of[id(parameter)])
        loops = [self.loops[table] for table in rows]
        loop = max(loops, key=attrgetter("is_weighted"), default=TrainingLoop())
        tracked.select(
            parameters, {t: rows[t] for t in sorted(rows, key=GradientTable.ORDER)}, loop
        )
        return adopted

    def _place_newcomer(
        self, parameter: Tensor, beside: GradientTable | None
    ) -> tuple[GradientTable, str]:
        """The table of the latest model that has come to hold it, and its name there."""
        for table in reversed(self.tables):
            for name, held in _named_parameters(table):
                if held is parameter:
                    return table, name
        return beside or self.tables[-1], "a parameter added after prepare"


def _named_parameters(table: GradientTable) -> Iterator[tuple[str, Tensor]]:
    """Those that its model has now."""
    if (model := table.model()) is not None:
        yield from model.named_parameters()


def _parameters(table: GradientTable) -> list[Tensor]:
    return [parameter for _, parameter in _named_parameters(table)]
