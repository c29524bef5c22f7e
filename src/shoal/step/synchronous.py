"""One synchronous training step, in the order in which it happens.

    loss.backward()     1. begin_backward   find this replica's share of the batch
                        2. on_gradient      scale each parameter's gradient by it
                        3. end_backward     compare replicas; the *reducer* averages `.grad`
    optimizer.step()    4. before_step      compare again; the *update* takes the gradients
                        5. after_step       the update leaves all replicas with the new weights

One invariant holds throughout: **the true gradient is the plain mean of the replicas' `.grad`**.
An averaged gradient satisfies it, since all replicas hold the same. A new contribution keeps it,
since it is first scaled by a *factor*, `replicas * share of the batch`. So averaging may be
postponed, or done twice, and accumulation needs no case of its own.

Each model has a *table* with a *row* for each parameter, which says whether its gradient is still
*pending*, that is, not averaged yet. A replica is *idle* if it has no share of the batch. To
compare, replicas exchange messages and keep the distinct ones, so one message means that all agree.
On GPUs a replica in a steady loop does not wait for the others' messages: see `checks.py`.

Before all this, `denominators.py` reweights any mean in the loss that is not over rows.
`tracking.py` installs the torch hooks that call these methods. A new way to average goes in
`reducers.py`, and a new way to apply gradients in `updates.py`.
"""

import weakref
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.data.shares import Shares
from shoal.per_replica.denominators import Denominators
from shoal.step.bucketed_reducer import choose_reducer
from shoal.step.checks import Checks
from shoal.step.gradients import GradientTable, Selection
from shoal.step.messages import STEP, BackwardMessage, StepMessage, states_by_table
from shoal.step.monitor import Probes
from shoal.step.optimizers import TrackedOptimizer
from shoal.step.tracking import Tracker

if TYPE_CHECKING:
    from shoal.step.replica import Replica

# These run at every step, where a generator would cost more than the work that it does.
_weights_changed, _update_is_stale = attrgetter("weights_changed"), attrgetter("update_is_stale")
_stream, _table = attrgetter("stream"), attrgetter("table")


class SynchronousStep:
    """Each replica has one, which serves all of its models: a backward may pass through several."""

    def __init__(self, replica: "Replica") -> None:
        self.no_sync_depth = 0  # How many `no_sync` blocks are open.
        self.is_paused = False  # Under `alone`, a backward is this replica's own business.
        self.updates_offered = 0  # From each on, the others may begin an update without waiting.
        self.updates_begun = 0  # From each on, the weights may be part old and part new.
        self.reducer = choose_reducer(replica.group)
        self.tracker = Tracker(self, replica)
        self.probes = Probes()  # For `GradientMonitor`. They only measure.
        self._replica = replica
        self._group = replica.group
        self._loss_weights = replica.loss_weights  # Knows which batch a loss came from.
        self._checks = Checks(replica.group, replica.progress, replica.loss_weights, self.reducer)
        self.samples = self._checks.samples
        self.denominators = Denominators(replica, self._checks.announce_counting)
        self._backward_id: int | None = None  # Autograd's number for the backward under way.
        self._shares = Shares((1,))  # What each replica counts for in that backward.
        self._factor = 1.0
        self._is_reducing = False
        me = weakref.proxy(self)  # The group outlives a dropped strategy, and must not keep it.
        self._group.before_gpu_call = lambda: me._before_gpu_call()
        # Tables with pending gradients. Held strongly, or a dropped model's would be averaged on
        # only those replicas whose garbage collector had yet to run.
        self._unreduced: set[GradientTable] = set()

    # ---- loss.backward() ----

    def begin_backward(self) -> None:
        """Torch has no hook for this moment, so the first gradient to arrive calls it."""
        self._shares = self._loss_weights.for_backward()
        self._factor = self._shares.factors[self._group.rank]
        for table in self._unreduced:  # Left by a backward under `no_sync`.
            table.begin_backward(self._shares, self._group.rank)
        self._backward_id = compat.backward_id()
        compat.at_end_of_backward(self.end_backward)

    def on_gradient(
        self, table: GradientTable, row: int | None, grad: Tensor | None
    ) -> tuple[Tensor | None] | None:
        """What autograd is to add to `.grad` in place of `grad`, in a tuple; None to keep that.

        A sharded parameter has no `row`. Its gradient is scaled here too, and its unit averages it.
        """
        if compat.backward_id() != self._backward_id:
            self.begin_backward()
        if table not in self._unreduced:
            self._include(table)
        factor = self._factor
        if grad is None or (table.receive is None and not factor):
            return (None,)  # Left out rather than multiplied by 0: an empty share's loss is NaN.
        if row is not None:
            table.pending[row] = True
        if table.receive is not None:
            if self.samples.wants_gradient and row is not None:
                self.samples.add_gradient(table.names[row], grad)
            return None if type(grad) is Tensor else (table.receive(grad),)
        if table.loss_is_summed:
            factor = self._group.size  # This turns the mean over replicas into their sum.
        return None if factor == 1 else (grad * factor,)

    def on_accumulated(self, parameter_id: int) -> None:
        """A parameter's `.grad` is complete. Only a reducer that `starts_early` hears of it."""
        if not self.no_sync_depth:
            self.reducer.on_ready(parameter_id)

    def _before_gpu_call(self) -> None:
        is_in_backward = compat.backward_id() != compat.NO_BACKWARD
        if is_in_backward and not (self.no_sync_depth or self._is_reducing):
            self.reducer.on_gpu_call()

    @compat.uncompiled
    def end_backward(self) -> None:
        """When this returns, so does `backward()`, with the whole batch's gradient in `.grad`."""
        if self._backward_id is None or compat.defer_to_outer_backward(self.end_backward):
            return  # Reentrant checkpointing nests backwards. Only the outermost's end counts.
        self._backward_id, self.samples.wants_gradient = None, True
        self._replica.is_asynchronous = False  # Even if another of its models trains that way.
        self._unreduced |= self.tracker.adopt_added_parameters(self._shares)
        self._loss_weights.on_backward(self._shares)
        self._replica.audit.on_backward(self._unreduced)
        self.probes.count_samples(self._loss_weights)
        if self.no_sync_depth:
            self._checks.note_postponed()
            for table in self._unreduced:
                table.postpone()
            return

        backwards = self._checks.exchange_after_backward(
            self._unreduced, self.tracker.has_reached_all
        )
        self._is_reducing = True
        try:
            self._reduce_after_backward(backwards, is_idle=False)
        finally:
            self._is_reducing = False

    def _reduce_after_backward(self, backwards: list[BackwardMessage], is_idle: bool) -> None:
        """Average every gradient that the backward reached on any replica."""
        is_unanimous = len(backwards) == 1 and not is_idle
        to_reduce = []
        for number, states in states_by_table(backwards):
            table = self.tracker.table(number)
            if table not in self._unreduced and not is_idle:
                self._include(table)  # Only the others' backward reached it.
            if not is_unanimous and len(set(states)) > 1:
                self._replica.audit.on_divergence(table)
            to_reduce.append(table.select_reached(states, is_unanimous))

        measuring = self.probes.before_reducing(to_reduce)
        self.reducer.after_backward(to_reduce, [message.reducer for message in backwards])
        self.probes.after_reducing(measuring)
        self._mark_reduced(to_reduce)

    # ---- optimizer.step() ----

    @compat.eager
    def before_step(
        self, tracked: TrackedOptimizer, optimizer: Optimizer, args: Any, kwargs: Any
    ) -> tuple[Any, Any]:
        """Make the step the same on every replica. Returns the arguments that it is to run on."""
        if compat.backward_id() != compat.NO_BACKWARD:
            raise ShoalError(
                "`optimizer.step()` was called during `backward`, while gradients are only this "
                "replica's. Step after `backward` has returned."
            )
        tracked.stop_update_if_hooked_later()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if callable(closure):  # The gradients do not exist until it has run.
            closure = tracked.wrap_closure(closure, self._begin_update, self._loss_weights)
            if len(args) > 1:
                args = (args[0], closure, *args[2:])
            else:
                kwargs = kwargs | {"closure": closure}
        else:
            self._begin_update(tracked)
        tracked.stream.enter()
        # The first argument of a step is the optimizer itself, which the update may replace.
        return (tracked.update.target(optimizer), *args[1:]), kwargs

    def _begin_update(self, tracked: TrackedOptimizer) -> None:
        """See that all have the same hyperparameters, gradients and weights; then hand over."""
        self.tracker.follow_parameters(tracked)
        self.updates_offered += 1
        steps = self._exchange_step_messages(tracked)
        if len(steps) > 1 or self._unreduced:
            self._reduce_before_step(tracked, steps)
        self._loss_weights.on_step()
        self.probes.on_step(tracked.selections)
        for table, rows in tracked.selections:
            table.mark_applied(rows, steps[0].states[table.number])
        is_stale = any(map(_update_is_stale, steps))
        if is_stale or any(map(_weights_changed, steps)):
            self._checks.require_same_weights(tracked)
        self._replica.audit.before_update(map(_table, tracked.selections))
        tracked.stream.agree([*map(_stream, steps)])
        self.updates_begun += 1
        tracked.update.begin(tracked.optimizer, is_stale)

    def _exchange_step_messages(self, tracked: TrackedOptimizer) -> list[StepMessage]:
        if is_idle := self._loss_weights.is_idle:
            self._loss_weights.join_counting()
        while True:
            messages = self._checks.exchange_before_step(tracked, is_idle)
            steps = [message for message in messages if isinstance(message, StepMessage)]
            if len(steps) == len(messages):
                return steps
            # The others are ending a backward. We are idle, and ours reached no parameter, so no
            # hook ran. Join them now, and then ask again.
            backwards = self._checks.require_same_backward(STEP, messages)
            if backwards[0].is_counting:  # They have only begun theirs.
                self.denominators.sit_out()
                continue
            self._reduce_after_backward(backwards, True)
            self._loss_weights.on_weighted(self._loss_weights.for_backward())
            for table, rows in tracked.selections:
                table.mark_edited(rows)  # The others may clip theirs before they reach the step.

    def _reduce_before_step(self, tracked: TrackedOptimizer, steps: list[StepMessage]) -> None:
        """Average gradients that `no_sync` left pending, or that the user set by hand."""
        to_reduce, shares = [], None
        for table, rows in tracked.selections:
            local, set_by_hand = self._checks.find_local_gradients(table, rows, steps)
            if set_by_hand:  # No hook has scaled these.
                if len({each.edits for each in steps if not each.is_idle}) > 1:
                    self._replica.audit.on_local_gradients(table, set_by_hand)
                shares = shares or self._loss_weights.for_gradients_set_by_hand()
                table.scale(set_by_hand, shares.factors[self._group.rank])
                if not any(shares.parts):  # All are idle, so scaling has dropped them.
                    local = [row for row in local if row not in set_by_hand]
            to_reduce.append(table.conform(local, [each.states[table.number] for each in steps]))
        if shares is not None:
            self._loss_weights.on_weighted(shares)
        self.reducer.reduce(STEP, to_reduce)
        self._mark_reduced(to_reduce)

    @compat.eager
    def after_step(self, tracked: TrackedOptimizer, optimizer: Optimizer, *_: Any) -> None:
        """When this returns every replica holds the new weights, bit for bit the same."""
        tracked.stream.leave()
        tracked.update.finish(optimizer)
        self._loss_weights.on_step()  # The optimizer may have differentiated the model itself.
        self._replica.dropped_gradients.begin_step()
        self._replica.audit.streams = None
        tracked.note_weights()  # So that the next step notices any change by hand.

    # ---- Bookkeeping ----

    def reset(self) -> None:
        """Forget a step that failed part of the way through."""
        self._backward_id = None
        self._checks.clear_postponed()

    def close(self) -> None:
        self._group.before_gpu_call = tuple
        self.tracker.close()
        self.denominators.close()
        self._unreduced.clear()
        self.reducer.reset()

    def _include(self, table: GradientTable) -> None:
        self._unreduced.add(table)
        self.reducer.on_reached(table.parameters)
        table.begin_backward(self._shares, self._group.rank)

    def _mark_reduced(self, selections: list[Selection]) -> None:
        for table, rows in selections:
            table.mark_reduced(rows)
        tables, self._unreduced = self._unreduced, set()
        for table in tables:
            # A model that was prepared meanwhile takes over the pending gradients that it shares.
            for each in (table, *table.ceded.values()):
                if each.has_pending():
                    self._unreduced.add(each)
        if averaged := [table for table, rows in selections if rows or table.has_shards]:
            self._replica.audit.on_averaged(averaged)
