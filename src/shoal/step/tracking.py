"""Which parameters and optimizers take part in the step, and the torch hooks that lead to it.

A model keeps its gradient table alive, and so do its optimizers. The tracker itself holds neither,
so what the user drops is freed. That happens at another moment on each replica, so nothing that
they must agree on may depend on it.
"""

import itertools
import weakref
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer

from shoal import compat
from shoal.base.errors import MismatchError
from shoal.compat.sharding import is_shard
from shoal.data.shares import Shares
from shoal.groups.calls import named
from shoal.groups.group import Route
from shoal.state.optimizers import parameters_of
from shoal.step.gradients import GradientTable, Selection, needs_a_row
from shoal.step.messages import States
from shoal.step.optimizer_finder import optimizer_finder
from shoal.step.optimizers import TrackedOptimizer
from shoal.step.step_stream import stream_for

if TYPE_CHECKING:
    from shoal.step.replica import Replica
    from shoal.step.synchronous import SynchronousStep


class Tracker:
    def __init__(self, step: "SynchronousStep", replica: "Replica") -> None:
        self._step = step
        self._replica = replica
        self._group = replica.group
        self._numbers = itertools.count()
        self._tables = weakref.WeakValueDictionary[int, GradientTable]()
        self._newcomers: list[tuple[str, Tensor]] = []  # They await the chief's values.
        self._optimizers: list[weakref.ref[TrackedOptimizer]] = []  # In the order of their coming.

    # ---- Models ----

    def track(
        self, model: nn.Module, optimizers: Sequence[Optimizer], summed: bool, route: Route
    ) -> GradientTable:
        """Have the step average the gradients of `model`. Every replica calls this."""
        table = GradientTable(next(self._numbers), model, summed, route)
        for name, parameter in model.named_parameters():
            if needs_a_row(parameter):
                self._add(table, name, parameter)
        self._tables[table.number] = table
        compat.hooks.attach(model, table)
        for tracked in self._tracked():
            if any(old.ceded for old, _ in tracked.selections):
                known = [p for selection in tracked.selections for p in selection.parameters]
                tracked.selections = self._select(known, [])
        for optimizer in optimizers:
            self.track_optimizer(optimizer)
        optimizer_finder.add(self)
        self._replica.audit.on_prepare()
        return table

    def follow_model(self, table: GradientTable) -> None:
        """Catch up with parameters that were added, replaced, resized or converted.

        This involves no other replica: the chief may be evaluating alone.
        """
        model = table.model()
        for name, parameter in model.named_parameters() if model is not None else ():
            # `functional_call` lends a module tensors that are not its own.
            if not isinstance(parameter, nn.Parameter) or not needs_a_row(parameter):
                continue
            if nn.parameter.is_lazy(parameter):
                continue
            row = table.row_of.get(id(parameter))
            if row is None and self._find(parameter) is None:
                self._add(table, name, parameter)
                self._newcomers.append((name, parameter))
            elif row is not None and row not in table.ceded and table.rehook(row, self._hook):
                self._newcomers.append((name, parameter))
                self._step.reducer.reset()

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
            if any(table is its_table for its_table, _ in tracked.selections):
                tracked.remove()

    def close(self) -> None:
        for table in list(self._tables.values()):
            self.untrack(table)
        optimizer_finder.discard(self)

    def _add(self, table: GradientTable, name: str, parameter: Tensor) -> int:
        row = table.add(name, parameter, self._hook)
        # The latest model to share a parameter tracks it, whether or not the others still exist.
        for other in self._tables.values():
            if other is not table and id(parameter) in other.row_of:
                other.cede(other.row_of[id(parameter)], table)
        return row

    def _hook(self, table: GradientTable, row: int, node: Node) -> list[compat.hooks.Handle]:
        # The collector cannot see through a node, so a hook that held the table would never die.
        hooks: list[compat.hooks.Handle] = [
            node.register_prehook(partial(_on_gradient, self._step, weakref.ref(table), row))
        ]
        if self._step.reducer.starts_early:
            parameter_id = id(table.parameters[row])
            hooks.append(node.register_hook(partial(_on_accumulated, self._step, parameter_id)))
        return hooks

    # ---- Optimizers ----

    @property
    def is_in_distributed_loop(self) -> bool:
        return self._group.size > 1 and self._replica.progress.in_pass

    def concerns(self, optimizer: Optimizer) -> bool:
        """Whether it steps any parameter of a tracked model."""
        tables = list(self._tables.values())
        models = [model for table in tables if (model := table.model()) is not None]
        ours = {id(p) for model in models for p in model.parameters()}
        return not ours.union(*(t.row_of for t in tables)).isdisjoint(
            map(id, parameters_of(optimizer))
        )

    def track_optimizer(self, optimizer: Optimizer) -> None:
        if compat.hooks.attached(optimizer, TrackedOptimizer) is not None:
            return
        tracked = TrackedOptimizer(optimizer, self._group, stream_for(optimizer, self._replica))
        before = partial(self._step.before_step, tracked)
        after = partial(self._step.after_step, tracked)
        tracked.hooks = [
            *compat.hooks.hook_step(optimizer, before, after),
            compat.hooks.attach(optimizer, tracked),
        ]
        self._optimizers = [*map(weakref.ref, self._tracked()), weakref.ref(tracked)]
        self.follow_parameters(tracked)
        tracked.note_weights()

    def follow_parameters(self, tracked: TrackedOptimizer) -> list[Selection]:
        """Catch up with changes to the optimizer's parameters. Returns any rows that this adds."""
        adopted: list[Selection] = []
        if tracked.have_parameters_changed():
            parameters = list(filter(needs_a_row, parameters_of(tracked.optimizer)))
            selections = self._select(parameters, adopted)
            tracked.select(selections + self._select_sharded(tracked.optimizer, selections))
        return adopted

    def adopt_added_parameters(self, shares: Shares) -> set[GradientTable]:
        """At the end of a backward, weight the gradients of parameters that had no hook yet."""
        self.share_new_parameters()
        tables = set()
        for reference in self._optimizers:
            if (tracked := reference()) is not None and tracked.has_grown():
                factor = shares.factors[self._group.rank]
                for table, rows in self.follow_parameters(tracked):
                    is_summed = table.loss_is_summed and factor
                    table.scale(rows, self._group.size if is_summed else factor)
                    tables.add(table)
        return tables

    def _tracked(self) -> list[TrackedOptimizer]:
        return [tracked for reference in self._optimizers if (tracked := reference())]

    def _select(self, parameters: Sequence[Tensor], adopted: list[Selection]) -> list[Selection]:
        """The rows of `parameters`. Those that have none get one, which is added to `adopted`."""
        rows: dict[GradientTable, list[int]] = {}
        known = [self._find(parameter) for parameter in parameters]
        for parameter, table in zip(parameters, known, strict=True):
            if table is None:
                adopted.append(self._adopt(parameter, next(filter(None, reversed(known)), None)))
                table = adopted[-1].table
            rows.setdefault(table, []).append(table.row_of[id(parameter)])
        return [Selection(*pair) for pair in sorted(rows.items(), key=lambda pair: pair[0].number)]

    def _select_sharded(self, optimizer: Optimizer, known: list[Selection]) -> list[Selection]:
        """No rows of each further model whose shards it steps."""
        shards = set(map(id, filter(is_shard, parameters_of(optimizer))))
        return [
            Selection(table, [])
            for table in (self._tables.values() if shards else ())
            if all(table is not each.table for each in known)
            if (model := table.model()) is not None
            if not shards.isdisjoint(map(id, model.parameters()))
        ]

    def _find(self, parameter: Tensor) -> GradientTable | None:
        for table in self._tables.values():
            if (row := table.row_of.get(id(parameter))) is not None and row not in table.ceded:
                return table
        return None

    def _find_new(self, parameter: Tensor) -> tuple[GradientTable, str] | None:
        """The latest model that has come to hold a parameter, and its name there."""
        for table in reversed(list(self._tables.values())):
            model = table.model()
            for name, held in model.named_parameters() if model is not None else ():
                if held is parameter:
                    return table, name
        return None

    def _adopt(self, parameter: Tensor, beside: GradientTable | None) -> Selection:
        """Track a parameter that was added after `prepare`, starting from the chief's value."""
        fallback = beside or self._tables[max(self._tables)], "a parameter added after prepare"
        table, name = self._find_new(parameter) or fallback
        self._newcomers.append((name, parameter))
        self.share_new_parameters()
        return Selection(table, [self._add(table, name, parameter)])


# ---- The hooks, which only forward to the step ----


@compat.uncompiled
def _on_gradient(
    step: "SynchronousStep", table: weakref.ref[GradientTable], row: int, grads: tuple[Any]
) -> tuple[Tensor | None] | None:
    alive = table()
    return None if alive is None or step.is_paused else step.on_gradient(alive, row, grads[0])


@compat.uncompiled
def _on_accumulated(step: "SynchronousStep", parameter_id: int, *gradients: object) -> None:
    if not step.is_paused:
        step.on_accumulated(parameter_id)
