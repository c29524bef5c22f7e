"""The checks between replicas, which turn a difference into an error that names its cause.

Each replica sends one short message at the end of a backward, and one before a step. While those
are equal nothing more is said. When they differ, every replica sees that, and all raise.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from shoal.base.digests import digest
from shoal.base.errors import MismatchError, ShoalError, first_difference, holders
from shoal.data import randomness
from shoal.data.progress import DataProgress
from shoal.groups.group import Call, Group, named
from shoal.groups.messages import all_gather_json
from shoal.training.drift import explain_drift
from shoal.training.gradients import ABSENT, EDITED, PENDING, REDUCED, STATE_MASK, GradientTable
from shoal.training.loss_weights import LossWeights
from shoal.training.optimizers import TrackedOptimizer

# The two calls share a key, so that a replica that had no backward can join one from its step.
BACKWARD = named("backward()")
STEP = Call(BACKWARD.key, "optimizer.step()")

# By the number of a model's gradient table: a byte for each row, as `gradients.py` describes.
States = dict[int, bytes]


class BackwardMessage(NamedTuple):
    progress: int  # A hash of how far the replica is in its data.
    batch: int  # A hash of the batch that the loss came from, or 0 if that is unknown.
    loss_weights: int  # A hash of what it took each replica to count for.
    reducer: int  # The reducer's `status()`.
    states: States  # Of the gradients that this backward reached.


class StepMessage(NamedTuple):
    progress: int
    is_idle: bool  # The replica has no weight in this batch.
    hyperparameters: int  # A digest of the optimizer's.
    stream: int  # A digest of the random stream that it would draw from, if it may draw.
    edits: int  # A digest of the gradients that the user has set or changed.
    weights_changed: bool  # By something other than this optimizer, since its last step.
    update_is_stale: bool
    states: States  # Of the optimizer's gradients.


Message = BackwardMessage | StepMessage

_BACKWARD_HEADER = struct.Struct("<?qqqq")  # Each starts with whether it is a step's.
_STEP_HEADER = struct.Struct("<?q?QQQ??")
_TABLE_HEADER = struct.Struct("<II")


def pack(message: Message) -> bytes:
    is_step = type(message) is StepMessage
    payload = (_STEP_HEADER if is_step else _BACKWARD_HEADER).pack(is_step, *message[:-1])
    for number, states in sorted(message.states.items()):
        payload += _TABLE_HEADER.pack(number, len(states)) + states
    return payload


def unpack(payload: bytes) -> Message:
    header = _STEP_HEADER if payload[0] else _BACKWARD_HEADER
    is_step, *fields = header.unpack_from(payload)
    states, offset = {}, header.size
    while offset < len(payload):
        number, rows = _TABLE_HEADER.unpack_from(payload, offset)
        offset += _TABLE_HEADER.size + rows
        states[number] = payload[offset - rows : offset]
    return (StepMessage if is_step else BackwardMessage)._make([*fields, states])


def states_by_table(messages: Sequence[BackwardMessage]) -> list[tuple[int, list[bytes]]]:
    """For each table that any backward reached, in order: its number, and its states in each."""
    tables: dict[int, list[bytes]] = {}
    for message in messages:
        for number, states in message.states.items():
            tables.setdefault(number, []).append(states)
    return sorted(tables.items())


class Checks:
    def __init__(self, group: Group, progress: DataProgress, weights: LossWeights) -> None:
        self._group = group
        self._progress = progress
        self._weights = weights
        self._postponed = 0  # A hash of the batches whose backward ran under `no_sync`.

    def note_postponed(self) -> None:
        """This backward sends no message, so the next message must vouch for its batch too."""
        self._postponed = self._progress_hash() or 1

    def clear_postponed(self) -> None:
        self._postponed = 0

    def exchange(self, call: Call, message: Message) -> list[Message]:
        """The *distinct* messages of all replicas, in the same order on each: usually just one."""
        self.clear_postponed()
        if self._group.size == 1:
            return [message]
        payload = pack(message)
        payloads = self._group.all_gather_bytes(call, payload)
        if payloads.count(payload) == len(payloads):
            return [message]
        messages = [unpack(other) for other in dict.fromkeys(payloads)]
        if len({other.progress for other in messages}) > 1:
            self._raise_out_of_step(call)
        return messages

    # ---- At the end of a backward ----

    def backward_message(self, states: States, reducer_status: int) -> BackwardMessage:
        shares = self._weights.last_backward
        return BackwardMessage(
            self._progress_hash(),
            hash(shares.place) if shares.place else 0,
            hash((shares.factors, self._weights.rows_in_doubt(shares))),
            reducer_status,
            {number: rows for number, rows in states.items() if any(rows)},
        )

    def require_same_backward(self, call: Call, messages: list[Message]) -> list[BackwardMessage]:
        """Returns the messages of those replicas that had a backward."""
        backwards = [message for message in messages if isinstance(message, BackwardMessage)]
        if len(messages) == 1:
            return backwards
        if any(isinstance(message, StepMessage) and not message.is_idle for message in messages):
            self._group.raise_mismatch(
                f"{call.text} {self._whereabouts()}",
                "Some replicas stepped without a backward through a prepared model",
                "All must call `backward` equally often. To sit one out, call `strategy.weigh(0)` "
                "first; to cut a share into micro-batches, use `tensor_split`.",
            )
        if len({message.batch for message in backwards} - {0}) > 1:
            self._raise_out_of_step(call)
        if len({message.loss_weights for message in backwards}) > 1:
            self._group.raise_mismatch(
                f"{call.text} after a forward on {self._weights.input_rows} rows",
                "Cannot tell which batch this loss came from, and the shares are uneven",
                "Call `strategy.weigh(len(batch))` before `backward` when you reuse batches.",
            )
        return backwards

    # ---- Before a step ----

    def step_message(self, tracked: TrackedOptimizer, is_idle: bool) -> StepMessage:
        states, edited = {}, []
        for table, rows in tracked.selections:
            states[table.number] = table.states(rows)
            edited += table.edited_gradients(states[table.number])
        has_peers = self._group.size > 1
        return StepMessage(
            self._progress_hash(),
            is_idle,
            tracked.digest_hyperparameters() if has_peers else 0,
            tracked.stream.offer(),
            # Clipping edits all replicas' gradients alike, and so costs no second exchange.
            digest(edited) if edited and has_peers else 0,
            tracked.have_weights_changed(),
            tracked.update.is_stale(tracked.optimizer),
            states,
        )

    def require_same_hyperparameters(
        self, tracked: TrackedOptimizer, steps: Sequence[StepMessage]
    ) -> None:
        if len(steps) == 1 or len({(each.hyperparameters, *each.states) for each in steps}) == 1:
            return
        call = named("comparing hyperparameters")
        everyone = all_gather_json(self._group, call, tracked.describe_hyperparameters())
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

    def _progress_hash(self) -> int:
        return hash((self._postponed, self._progress.places))

    def _raise_out_of_step(self, call: Call) -> NoReturn:
        self._group.raise_mismatch(
            f"{call.text} {self._whereabouts()}",
            "Replicas are not training on the same batches",
            "No replica may skip a batch or leave the loop alone. To sit a batch out, call "
            "`strategy.weigh(0)`; to stop early, agree on it with `strategy.any(flag)`."
            + randomness.OWN_STREAMS
            * self._progress.in_pass,
        )

    def _whereabouts(self) -> str:
        last = self._weights.last_backward.place
        places = self._progress.places or ([last] if last else [])
        return f"on {' and '.join(map(str, places))}" if places else "outside any batch loop"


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
