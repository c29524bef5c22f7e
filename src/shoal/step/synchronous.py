"""One synchronous training step, in the order in which it happens.

    loss.backward()     1. on_gradient      the loop weighs each parameter's gradient
                        2. end_backward     compare replicas, and average `.grad`
    optimizer.step()    3. before_step      compare again; the *update* takes the gradients
                        4. after_step       the update leaves all replicas with the new weights

One invariant holds throughout: **the true gradient is the plain mean of the replicas' `.grad`**.
An averaged gradient satisfies it, since all replicas hold the same. A new contribution keeps it,
since the model's `TrainingLoop` first weighs it. So averaging may be postponed, or done twice, and
accumulation needs no case of its own.

Each model has a *table* with a *row* for each parameter, which says whether its gradient is still
*pending*, that is, not averaged yet. To compare, replicas exchange messages and keep the distinct
ones. In a steady loop there is just one, and the methods named `_reconcile_...` never run.

A new way to apply gradients goes in `updates.py`.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress, count
from typing import Any, cast, final

from torch import Tensor
from torch.autograd.graph import Node
from torch.optim import Optimizer

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.compat.hooks import Handle
from shoal.groups.group import Group
from shoal.step.bucketed_reducer import BucketedReducer
from shoal.step.checks import Checks
from shoal.step.dropped_gradients import DroppedGradients
from shoal.step.gradients import GradientTable, Rows, average
from shoal.step.loop import Scene, TrainingLoop
from shoal.step.messages import BACKWARD, STEP, BackwardMessage, Message, StepMessage
from shoal.step.monitor import GradientMeter
from shoal.step.optimizers import StepStream, TrackedOptimizer
from shoal.step.tracking import Tracker


@final
class SynchronousStep:
    """Each replica has one, which serves all of its models: a backward may pass through several.

    Args:
        stream_for: The random stream on which an optimizer is to step, if it needs one.
        is_on_shares: Whether replicas are now working on different rows.
    """

    def __init__(
        self,
        group: Group,
        stream_for: Callable[[Optimizer], StepStream | None],
        is_on_shares: Callable[[], bool],
    ) -> None:
        self.no_sync_depth = 0  # How many `no_sync` blocks are open.
        self.is_paused = False  # Under `alone`, a backward is this replica's own business.
        self.updates_offered = 0  # From each on, the others may begin an update without waiting.
        self.updates_begun = 0  # From each on, the weights may be part old and part new.
        self.tracker = Tracker(group, self._hook_parameter, self._hook_optimizer, is_on_shares)
        self.checks = Checks(group)
        self.samples = self.checks.samples
        self.dropped_gradients = DroppedGradients()
        self.meters: list[GradientMeter] = []
        self._group = group
        self._stream_for = stream_for
        self._buckets = BucketedReducer(group) if group.overlaps else None
        self._backward_id: int | None = None  # Autograd's number for the backward under way.
        self._loop = TrainingLoop()  # The one that this backward goes by.
        self._is_reducing = False
        # Tables with pending gradients. Held strongly, or a dropped model's would be averaged on
        # only those replicas whose garbage collector had yet to run.
        self._unreduced: set[GradientTable] = set()
        if self._buckets:
            self.tracker.on_rehook = self._buckets.reset
            me = weakref.proxy(self)  # The group outlives a dropped strategy, and must not keep it.
            group.before_gpu_call = lambda: me._before_gpu_call()

    def reset(self) -> None:
        """Forget a step that failed part of the way through."""
        self._backward_id, self.checks.postponed = None, 0

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.no_sync_depth += 1
        try:
            yield
        finally:
            self.no_sync_depth -= 1

    def close(self) -> None:
        self._group.before_gpu_call = tuple
        self.tracker.close()
        self._unreduced.clear()
        if self._buckets:
            self._buckets.reset()

    # ---- loss.backward() ----

    def _hook_parameter(self, table: GradientTable, row: int, node: Node) -> list[Handle]:
        # The collector cannot see through a node, so a hook that held the table would never die.
        on_arrival = partial(self._on_arrival, weakref.ref(table), row)
        hooks: list[Handle] = [node.register_prehook(on_arrival)]
        if self._buckets:
            hooks.append(node.register_hook(partial(self._on_ready, id(table.parameters[row]))))
        return hooks

    @compat.uncompiled
    def _on_arrival(self, reference: weakref.ref[GradientTable], row: int, grads: Any) -> Any:
        if (table := reference()) is None or self.is_paused:
            return None
        if table.unweighted_in != compat.backward_id() or type(grads[0]) is not Tensor:
            return self.on_gradient(table, row, grads[0])
        table.pending[row] = True
        return None

    def on_gradient(
        self, table: GradientTable, row: int | None, grad: Tensor | None
    ) -> tuple[Tensor | None] | None:
        """What autograd is to add to `.grad` in place of `grad`, in a tuple; None to keep that.

        A sharded parameter has no `row`. Its gradient is weighed too, and its unit averages it.
        """
        loop = self.tracker.loops[table]
        if compat.backward_id() != self._backward_id:
            # Torch has no hook for the start of a backward, so the first gradient stands for it.
            loop.begin_backward()
            self._backward_id, self._loop = compat.backward_id(), loop
            compat.at_end_of_backward(self.end_backward)
            for postponed in self._unreduced.copy():
                self._enter(postponed)
        if table not in self._unreduced:
            self._enter(table)
        weighted = None if grad is None else loop.weigh(table, row, grad)
        if weighted is not None and row is not None:
            table.pending[row] = True
        return None if weighted is grad else (weighted,)

    def _enter(self, table: GradientTable) -> None:
        """Make a model's gradients fit to be added to by the running backward."""
        loop = self.tracker.loops[table]
        if loop.is_weighted and not self._loop.is_weighted:
            loop.begin_backward()
            self._loop = loop
        if table.postponed:
            table.resume()
        table.unweighted_in = compat.backward_id() if loop.on_reached(table) else None
        if self._buckets and table not in self._unreduced:
            self._buckets.on_reached(table.parameters)
        self._unreduced.add(table)

    @compat.uncompiled
    def _on_ready(self, parameter_id: int, *gradients: object) -> None:
        if self._buckets and not (self.is_paused or self.no_sync_depth):
            self._buckets.on_ready(parameter_id)

    def _before_gpu_call(self) -> None:
        is_in_backward = compat.backward_id() != compat.NO_BACKWARD
        if self._buckets and is_in_backward and not (self.no_sync_depth or self._is_reducing):
            self._buckets.on_gpu_call()

    @compat.uncompiled
    def end_backward(self) -> None:
        """When this returns, so does `backward()`, with the whole batch's gradient in `.grad`."""
        if self._backward_id is None or compat.defer_to_outer_backward(self.end_backward):
            return  # Reentrant checkpointing nests backwards. Only the outermost's end counts.
        self._backward_id, loop, buckets = None, self._loop, self._buckets
        self._unreduced |= self.tracker.adopt_added_parameters()
        self.samples.wants_gradient = True
        scene = loop.end_backward(self._unreduced)
        for meter in self.meters:
            meter.rows += scene.rows
        if self.no_sync_depth:
            self.checks.note_postponed(scene)
            for table in self._unreduced:
                table.postpone()
            return

        states, reached = {}, {}
        for table in sorted(self._unreduced, key=GradientTable.ORDER):
            if any(pending := table.pending_states()) or table.has_shards:
                states[table.number], reached[table] = pending, [*compress(count(), pending)]
        is_ahead = (
            self._group.on_nccl
            and bool(buckets and buckets.is_as_planned())
            and all(scene.factors)
            and self.tracker.has_reached_all(states)  # Then no replica has a gradient that we lack.
        )
        status = buckets.status() if buckets else 0
        backwards = self.checks.exchange_after_backward(scene, states, status, is_ahead)
        if len(backwards) > 1:
            reached = self._reconcile_backwards(backwards, loop, is_idle=False)
        self._average_reached(reached, backwards, loop)

    def _reconcile_backwards(
        self, backwards: list[BackwardMessage], loop: TrainingLoop, is_idle: bool
    ) -> Rows:
        """The gradients that any replica's backward reached. Afterwards this one has them all."""
        reached = {}
        for number in sorted({number for each in backwards for number in each.states}):
            table = self.tracker.table(number)
            states = [each.states[number] for each in backwards if number in each.states]
            if table not in self._unreduced and not is_idle:
                self._enter(table)
            if len(set(states)) > 1:
                loop.on_divergence(table)
            reached[table] = [*compress(count(), map(any, zip(*states, strict=True)))]
            table.conform(reached[table], states)
        return reached

    def _average_reached(
        self, reached: Rows, backwards: list[BackwardMessage], loop: TrainingLoop
    ) -> None:
        for meter in self.meters:
            meter.before_averaging(reached)
        self._is_reducing = True
        try:
            if self._buckets:
                self._buckets.after_backward(reached, [each.reducer for each in backwards])
            else:
                average(self._group, BACKWARD, reached)
        finally:
            self._is_reducing = False
        for meter in self.meters:
            meter.after_averaging(reached)
        self._mark_reduced(reached, loop)

    def _mark_reduced(self, averaged: Rows, loop: TrainingLoop) -> None:
        for table, rows in averaged.items():
            table.mark_reduced(rows)
        tables, self._unreduced = self._unreduced, set()
        for table in tables:
            # A model that was prepared meanwhile takes over the pending gradients that it shares.
            for each in (table, *table.ceded.values()):
                if True in each.pending and any(each.pending_states()):
                    self._unreduced.add(each)
        loop.on_averaged(averaged)

    # ---- optimizer.step() ----

    def _hook_optimizer(self, tracked: TrackedOptimizer, optimizer: Optimizer) -> list[Handle]:
        tracked.stream = self._stream_for(optimizer)
        before, after = partial(self.before_step, tracked), partial(self.after_step, tracked)
        return [*compat.hooks.hook_step(optimizer, before, after)]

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
        # A pre-hook that runs after ours may change what the step does, so it must see it all.
        if not compat.hooks.is_last_before_step(optimizer, tracked.hooks[0]):
            tracked.update.stop(optimizer)
        if len(args) > 1 and callable(args[1]):  # The gradients do not exist until it has run.
            args = args[0], self._wrap_closure(tracked, optimizer, args[1]), *args[2:]
        elif callable(closure := kwargs.get("closure")):
            kwargs = kwargs | {"closure": self._wrap_closure(tracked, optimizer, closure)}
        else:
            self._begin_update(tracked, optimizer)
        if tracked.stream:
            tracked.stream.enter()
        # The first argument of a step is the optimizer itself, which the update may replace.
        return (tracked.update.target(optimizer), *args[1:]), kwargs

    def _wrap_closure(
        self, tracked: TrackedOptimizer, optimizer: Optimizer, closure: Callable[[], Any]
    ) -> Callable[[], Any]:
        def evaluate() -> Any:
            if tracked.stream:
                tracked.stream.leave()  # The closure's dropout is this replica's own.
            loss = closure()
            self._begin_update(tracked, optimizer)
            if tracked.stream:
                tracked.stream.enter()
            return loss

        return compat.eager(tracked.loop.wrap_closure(evaluate, tracked.rows))

    def _begin_update(self, tracked: TrackedOptimizer, optimizer: Optimizer) -> None:
        """See that all have the same hyperparameters, gradients and weights; then hand over."""
        if tracked.refresh_settings(optimizer):
            self.tracker.follow_parameters(tracked, optimizer)
        self.updates_offered += 1
        scene = tracked.loop.before_step()
        steps: list[Any] = self.checks.exchange_before_step(tracked, optimizer, scene)
        is_stale = False
        if len(steps) > 1 or self._unreduced or steps[0].weights_changed or steps[0].is_stale:
            steps = self._reconcile_steps(tracked, optimizer, scene, steps)
            is_stale = any(each.is_stale for each in steps)
        for meter in self.meters:
            meter.on_step(tracked.rows)
        for table, rows in tracked.rows.items():
            table.mark_applied(rows, steps[0].states[table.number])
        tracked.loop.before_update(tracked.rows)
        if tracked.stream:
            tracked.stream.agree([each.stream for each in steps])
        self.updates_begun += 1
        tracked.update.begin(optimizer, is_stale)

    def _reconcile_steps(
        self, tracked: TrackedOptimizer, optimizer: Optimizer, scene: Scene, messages: list[Message]
    ) -> list[StepMessage]:
        """Make replicas' gradients the same, and see that their weights are; or raise."""
        while any(isinstance(each, BackwardMessage) for each in messages):
            self._join_backward(tracked, self.checks.require_same_backward(STEP, messages, scene))
            messages = self.checks.exchange_before_step(tracked, optimizer, scene)
        steps = cast(list[StepMessage], messages)
        if len(steps) > 1 or self._unreduced:
            self._average_local(tracked, steps)
        if any(each.is_stale or each.weights_changed for each in steps):
            self.checks.require_same_weights(tracked)
        return steps

    def _join_backward(self, tracked: TrackedOptimizer, backwards: list[BackwardMessage]) -> None:
        """The others are in a backward. Ours, being idle, reached no parameter: no hook ran."""
        loop, is_counting = tracked.loop, backwards[0].is_counting
        if not is_counting:
            reached = self._reconcile_backwards(backwards, loop, is_idle=True)
            self._average_reached(reached, backwards, loop)
            for table, rows in tracked.rows.items():
                table.mark_edited(rows)  # The others may clip theirs before they reach the step.
        loop.join_backward(is_counting)

    def _average_local(self, tracked: TrackedOptimizer, steps: list[StepMessage]) -> None:
        """Average gradients that `no_sync` left pending, or that the user set by hand."""
        local, by_hand = self.checks.find_local_gradients(tracked.rows, steps)
        are_different = len({each.edits for each in steps if not each.is_idle}) > 1
        if by_hand and tracked.loop.weigh_by_hand(by_hand, are_different):
            local = {table: sorted(rows + by_hand.get(table, [])) for table, rows in local.items()}
        for table, rows in local.items():
            table.conform(rows, [each.states[table.number] for each in steps])
        average(self._group, STEP, local)
        self._mark_reduced(local, tracked.loop)

    @compat.eager
    def after_step(self, tracked: TrackedOptimizer, optimizer: Optimizer, *_: Any) -> None:
        """When this returns every replica holds the new weights, bit for bit the same."""
        if tracked.stream:
            tracked.stream.leave()
        tracked.update.finish(optimizer)
        tracked.loop.after_step()
        self.dropped_gradients.begin_step()
        tracked.weights = tracked.mark_weights()  # So that the next step notices a change by hand.
