"""The checks between replicas, which turn a difference into an error that names its cause.

Each replica sends one short message at the end of a backward, and one before a step. While those
are equal nothing more is said. When they differ, every replica sees that, and all raise.

On GPUs, a replica that could learn nothing from the others' messages but an error *goes ahead*: it
posts its own, and another thread judges them all. The others then have to act as it did, or raise.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from shoal.base.errors import MismatchError, ShoalError, first_difference, holders
from shoal.data import randomness
from shoal.data.progress import DataProgress
from shoal.data.shares import Place
from shoal.groups.background import Handle
from shoal.groups.calls import Call, named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.per_replica.loss_weights import LossWeights
from shoal.step.comparing import is_due, sample_of
from shoal.step.drift import explain_drift
from shoal.step.gradients import ABSENT, EDITED, PENDING, REDUCED, STATE_MASK, GradientTable
from shoal.step.hyperparameters import Hyperparameters
from shoal.step.messages import (
    BACKWARD,
    STEP,
    BackwardMessage,
    Message,
    States,
    StepMessage,
    pack,
    unpack,
)
from shoal.step.optimizers import TrackedOptimizer
from shoal.step.reducers import Reducer
from shoal.step.samples import samples_for
from shoal.tensors.digests import digest, summarise
from shoal.tensors.host_copy import HostCopy

_STEPS_BEFORE_GOING_AHEAD = 2
_WHOLE_EDIT_BYTES = 1 << 20  # Reading so much takes a GPU less time than sampling takes the host.
_receive = attrgetter("receive")


class _Scene(NamedTuple):
    """Where the loop was when a message was sent, for an error that may be raised later."""

    places: tuple[Place, ...]
    last: Place | None
    rows: int

    def __str__(self) -> str:
        places = self.places or ([self.last] if self.last else [])
        return f"on {' and '.join(map(str, places))}" if places else "outside any batch loop"


class Checks:
    def __init__(
        self, group: Group, progress: DataProgress, weights: LossWeights, reducer: Reducer
    ) -> None:
        self.samples = samples_for(group)  # The whole-batch loop's, which ride on the messages.
        self._group = group
        self._progress = progress
        self._weights = weights
        self._reducer = reducer
        self._postponed = 0  # A hash of the batches whose backward ran under `no_sync`.
        self._last_step = Handle.of()

    def note_postponed(self) -> None:
        """This backward sends no message, so the next message must vouch for its batch too."""
        self._postponed = self._progress_hash() or 1

    def clear_postponed(self) -> None:
        self._postponed = 0

    def announce_counting(self) -> None:
        """At the start of a backward. A replica that sits it out hears this in its step."""
        message = BackwardMessage(self._progress_hash(), 0, 0, 0, False, True, {})
        self._judge_backward(message, None)

    # ---- At the end of a backward ----

    def exchange_after_backward(
        self, tables: Collection[GradientTable], has_reached_all: Callable[[States], bool]
    ) -> list[BackwardMessage]:
        """The distinct messages of the replicas that had a backward: usually just one."""
        shares = self._weights.last_backward
        states = {table.number: table.pending_states() for table in tables}
        is_weighted = None in map(_receive, tables)
        is_ahead = (
            self._group.on_nccl
            and self._reducer.is_as_planned()
            and all(shares.parts)
            and has_reached_all(states)  # Then no other replica can have a gradient that we lack.
        )
        message = BackwardMessage(
            self._progress_hash(),
            hash(shares.place) if shares.place else 0,
            hash((shares.factors, is_weighted and self._weights.rows_in_doubt(shares))),
            self._reducer.status(),
            is_ahead,
            False,
            {t.number: states[t.number] for t in tables if t.has_shards or any(states[t.number])},
        )
        self._postponed = 0
        self.samples.seal()
        if is_ahead:
            self._group.post(partial(self._judge_backward, message, self._scene()))
            return [message]
        return self._judge_backward(message, None)

    def _judge_backward(self, mine: BackwardMessage, scene: _Scene | None) -> list[BackwardMessage]:
        messages = self._exchange(BACKWARD, mine, scene)
        return (
            [mine] if len(messages) == 1 else self.require_same_backward(BACKWARD, messages, scene)
        )

    def require_same_backward(
        self, call: Call, messages: list[Message], scene: _Scene | None = None
    ) -> list[BackwardMessage]:
        """Returns the messages of those replicas that had a backward."""
        backwards = [message for message in messages if isinstance(message, BackwardMessage)]
        scene = scene or self._scene()
        if any(isinstance(message, StepMessage) and not message.is_idle for message in messages):
            self._group.raise_mismatch(
                f"{call.text} {scene}",
                "Some replicas stepped without a backward through a prepared model",
                "All must call `backward` equally often. To sit one out, call `strategy.weigh(0)` "
                "first; to cut a share into micro-batches, use `tensor_split`.",
            )
        if len({message.is_counting for message in backwards}) > 1:
            self._group.raise_mismatch(
                f"{call.text} {scene}",
                "Replicas' losses came from different models",
                "Each `backward` must reach a prepared model on all replicas, or on none.",
            )
        if len({message.batch for message in backwards} - {0}) > 1:
            self._raise_out_of_step(call, scene)
        if len({message.loss_weights for message in backwards}) > 1:
            self._group.raise_mismatch(
                f"{call.text} after a forward on {scene.rows} rows",
                "Cannot tell which batch this loss came from, and the shares are uneven",
                "Call `strategy.weigh(len(batch))` before `backward` when you reuse batches.",
            )
        if ahead := next((message for message in backwards if message.is_ahead), None):
            can_follow = len(backwards) == len(messages) and all(
                _is_within(each.states, ahead.states)
                and not self._reducer.is_outdated(each.reducer)
                for each in backwards
            )
            if not can_follow:
                self._group.raise_mismatch(f"{call.text} {scene}", *_OTHER_BACKWARD)
        return backwards

    # ---- Before a step ----

    def exchange_before_step(self, tracked: TrackedOptimizer, is_idle: bool) -> list[Message]:
        """The distinct messages of all replicas, some of which may still be in a backward."""
        group = self._group
        if group.on_nccl:
            self._last_step.wait()  # So a fault is raised within one step.
        states, edited = {}, []
        for table, rows in tracked.selections:
            states[table.number] = table.states(rows)
            edited += table.edited_gradients(states[table.number])
        hyperparameters = tracked.hyperparameters()
        if group.on_nccl and tracked.edits_agree and not is_due(tracked.steps + 1):
            edited = [_sample_edit(grad, tracked.steps) for grad in edited]
        edits, copies = _summarise_edits(edited, group)
        message = StepMessage(
            self._progress_hash(),
            is_idle,
            0 if group.on_nccl else hyperparameters.digest(),  # It may have to wait for the GPU.
            tracked.stream.offer(),
            0,  # So may the digest of the edits.
            tracked.have_weights_changed(),
            tracked.update.is_stale(tracked.optimizer),
            False,
            states,
        )
        self._postponed = 0
        if not group.on_nccl:
            return self._judge_step(tracked, hyperparameters, edits, message, None)
        self.samples.seal()
        judge = partial(self._judge_step, tracked, hyperparameters, edits)
        message = message._replace(is_ahead=self._may_go_ahead(tracked, message, bool(edited)))
        copies += hyperparameters.copies
        self._last_step = group.post(partial(judge, message, self._scene()), copies)
        return [message] if message.is_ahead else self._last_step.wait()

    def _may_go_ahead(self, tracked: TrackedOptimizer, mine: StepMessage, has_edits: bool) -> bool:
        """Edits, such as clipping, are taken to be alike if they always have been."""
        tracked.steps += 1
        if tracked.steps <= _STEPS_BEFORE_GOING_AHEAD or tracked.edits_agree is False:
            return False
        if mine.weights_changed or mine.stream or (has_edits and not tracked.edits_agree):
            return False
        if mine.is_idle or not all(self._weights.last_backward.parts):
            return False
        return not any(
            table.has_pending() or table.lacks_any(rows, mine.states[table.number])
            for table, rows in tracked.selections
        )

    def _judge_step(
        self,
        tracked: TrackedOptimizer,
        hyperparameters: Hyperparameters,
        edits: list[Any],
        mine: StepMessage,
        scene: _Scene | None,
    ) -> list[Message]:
        if self._group.size == 1:
            return [mine]
        # Clipping edits all replicas' gradients alike, and so costs no second exchange.
        if edits or scene is not None:
            mine = mine._replace(
                hyperparameters=hyperparameters.digest(), edits=digest(edits) if edits else 0
            )
        messages = self._exchange(STEP, mine, scene)
        if scene is None and len(messages) == 1:
            return messages
        steps = [message for message in messages if isinstance(message, StepMessage)]
        if len(steps) < len(messages):
            if scene is not None:  # On GPUs. If this raises, it must be before the next check.
                self.require_same_backward(STEP, messages, scene)
            return messages
        if len(steps) > 1 and len({(each.hyperparameters, *each.states) for each in steps}) > 1:
            self._raise_for_hyperparameters(hyperparameters)
        is_anyone_idle = any(each.is_idle for each in steps)  # Its gradients count as edited.
        if scene is not None and not is_anyone_idle and any(each.edits for each in steps):
            are_alike = len({each.edits for each in steps}) == 1
            tracked.edits_agree = are_alike and tracked.edits_agree is not False
        if len(steps) > 1 and any(each.is_ahead for each in steps):
            self._require_able_to_follow(tracked, steps, scene or self._scene())
            return [mine._replace(weights_changed=False)]
        return messages

    def _require_able_to_follow(
        self, tracked: TrackedOptimizer, steps: list[StepMessage], scene: _Scene
    ) -> None:
        """Some replica has already stepped, so it is too late to average anything."""
        for table, rows in tracked.selections:
            if self.find_local_gradients(table, rows, steps)[0]:
                self._group.raise_mismatch(f"{STEP.text} {scene}", *_OTHER_EDITS)
        # If some have written to weights, all compare them at the next step.
        tracked.are_weights_in_doubt = any(each.weights_changed for each in steps)

    def _raise_for_hyperparameters(self, mine: Hyperparameters) -> NoReturn:
        everyone = all_gather_json(self._group, named("comparing hyperparameters"), mine.describe())
        difference = first_difference(everyone) or "their order or their parameters differ"
        raise MismatchError(
            f"Replicas have different hyperparameters: {difference}. Set them from values that all "
            "share: give a scheduler `strategy.mean(loss)`, not the local loss, and step it on "
            f"every replica.{randomness.advice()}"
        )

    def find_local_gradients(
        self, table: GradientTable, rows: list[int], steps: Sequence[StepMessage]
    ) -> tuple[list[int], list[int]]:
        """The gradients that differ between replicas, and those of them that were set by hand."""
        edits_differ = len({message.edits for message in steps}) > 1
        anyone_idle = any(message.is_idle for message in steps)
        local, set_by_hand = [], []
        for row in rows:
            states = {message.states[table.number][row] & STATE_MASK for message in steps}
            if PENDING in states:
                local.append(row)
            elif (EDITED in states and edits_differ) or (ABSENT in states and len(states) > 1):
                is_one_sided = {REDUCED, EDITED} <= states and not anyone_idle
                _require_clear_intent(table.names[row], is_one_sided, table.loss_is_summed)
                local.append(row)
                set_by_hand.append(row)
        return local, set_by_hand

    def require_same_weights(self, tracked: TrackedOptimizer) -> None:
        """Someone has changed weights by hand. That is fine only if all did the same."""
        tracked.are_weights_in_doubt = False
        for table, rows in tracked.selections:
            table.require_hooked(rows)
        places = [(table, row) for table, rows in tracked.selections for row in rows]
        digests = [digest(table.parameters[row]) for table, row in places]
        everyone = all_gather_json(self._group, named("comparing weights"), digests)
        for (table, row), *column in zip(places, *everyone, strict=True):
            if len(camps := holders(column)) > 1:
                raise MismatchError(
                    f"`{table.names[row]}` was changed outside the optimizer, and now differs "
                    f"between {' and '.join(camps.values())}. "
                    f"{explain_drift(table, table.parameters[row])}"
                )

    # ---- For both ----

    def _exchange(self, call: Call, message: Message, scene: _Scene | None) -> list[Message]:
        """The *distinct* messages of all replicas, in the same order on each."""
        if self._group.size == 1:
            return [message]
        payload = pack(message)
        payloads = self.samples.exchange(call, payload)
        if payloads.count(payload) == len(payloads):
            return [message]
        messages = [unpack(other) for other in dict.fromkeys(payloads)]
        if len({other.progress for other in messages}) > 1:
            self._raise_out_of_step(call, scene or self._scene())
        return messages

    def _progress_hash(self) -> int:
        return hash((self._postponed, self._progress.places))

    def _scene(self) -> _Scene:
        weights = self._weights
        return _Scene(self._progress.places, weights.last_backward.place, weights.input_rows)

    def _raise_out_of_step(self, call: Call, scene: _Scene) -> NoReturn:
        self._group.raise_mismatch(
            f"{call.text} {scene}",
            "Replicas are not training on the same batches",
            "No replica may skip a batch or leave the loop alone. To sit a batch out, call "
            "`strategy.weigh(0)`; to stop early, agree on it with `strategy.any(flag)`."
            + randomness.OWN_STREAMS
            * bool(scene.places),
        )


_OTHER_BACKWARD = (
    "One replica's backward was not like the others', which had already gone on",
    "It skipped the model, or reached a parameter twice or one that they have frozen. Freeze and "
    "checkpoint layers alike on all. To sit a batch out, call `strategy.weigh(0)`.",
)
_OTHER_EDITS = (
    "Replicas changed their gradients differently, after steps in which they had not",
    "On GPUs that is found after the step. Change gradients alike on all, or average your changes "
    "with `strategy.all_reduce`. If they differ from the first step on, Shoal averages them.",
)


def _is_within(states: States, others: States) -> bool:
    """Whether each row that has a gradient in `states` has one in `others`."""
    return all(
        number in others and all(b or not a for a, b in zip(rows, others[number], strict=False))
        for number, rows in states.items()
    )


def _sample_edit(grad: Tensor, turn: int) -> Tensor:
    """Edits that have always been alike are not read in full at every step. A difference that a
    sample misses is in the weights from then on, and their next comparison finds it."""
    is_large = grad.is_cuda and not grad.is_sparse and grad.nbytes > _WHOLE_EDIT_BYTES
    return sample_of(grad, turn) if is_large else grad


def _summarise_edits(grads: list[Tensor], group: Group) -> tuple[list[Any], list[HostCopy]]:
    """Values whose digest stands for that of `grads`, and the copies that must first be ready."""
    if not grads or group.size == 1:
        return [], []
    on_gpu = [grad for grad in grads if grad.is_cuda and not grad.is_sparse]
    rest = group.checksum([grad for grad in grads if grad.is_sparse or not grad.is_cuda])
    if not on_gpu:
        return [rest], []
    if not group.on_nccl:
        return [rest, summarise(on_gpu)], []
    copy = HostCopy(summarise(on_gpu))
    return [rest, copy.tensor], [copy]


def _require_clear_intent(name: str, is_one_sided: bool, loss_is_summed: bool) -> None:
    """A gradient that differs by replica is taken for a local one, unless that makes no sense."""
    if is_one_sided:
        raise MismatchError(
            f"Only some replicas changed the gradient of `{name}`. Clip it on all; inside `run`, "
            "take the parameters from the prepared model each time."
        )
    if loss_is_summed:
        raise ShoalError(
            f"The gradient of `{name}` was set or changed differently on each replica, and with "
            "`reduction='sum'` it is unclear what to add up. Call "
            "`strategy.all_reduce(parameter.grad)` on gradients that you make by hand."
        )
