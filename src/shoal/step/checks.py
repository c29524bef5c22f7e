"""The checks between replicas, which turn a difference into an error that names its cause.

Each replica sends one short message at the end of a backward, and one before a step. While those
are equal nothing more is said. When they differ, every replica sees that, and all raise.

On GPUs, a replica that could learn nothing from the others' messages but an error *goes ahead*: it
posts its own, and another thread judges them all. The others then have to act as it did, or raise.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NoReturn, final

from torch import Tensor
from torch.optim import Optimizer

from shoal.base.errors import MismatchError, ShoalError
from shoal.groups.background import Completion
from shoal.groups.calls import Call, named
from shoal.groups.group import Group
from shoal.step.bucketed_reducer import is_outdated
from shoal.step.comparing import differing_tensors, is_due, require_same, sample_of
from shoal.step.drift import explain_drift
from shoal.step.gradients import (
    ABSENT,
    EDITED,
    IS_EDITED,
    PENDING,
    REDUCED,
    STATE_MASK,
    Rows,
    gradients_of,
)
from shoal.step.hyperparameters import Hyperparameters
from shoal.step.loop import Scene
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
from shoal.step.samples import samples_for
from shoal.tensors.digests import checksum, digest, summarise
from shoal.tensors.host_copy import HostCopy

_STEPS_BEFORE_GOING_AHEAD = 2
_WHOLE_EDIT_BYTES = 1 << 20  # Reading so much takes a GPU less time than sampling takes the host.


@final
class Checks:
    def __init__(self, group: Group) -> None:
        self.samples = samples_for(group)  # Their digests ride on the messages.
        self.postponed = 0  # A hash of the batches whose backward ran under `no_sync`.
        self._group = group
        self._last_step = Completion.of()
        self._packed: dict[Call, tuple[Message, bytes]] = {}  # The latest, which is often the next.

    def note_postponed(self, scene: Scene) -> None:
        """This backward sends no message, so the next message must vouch for its batch too."""
        self.postponed = hash((self.postponed, scene.places)) or 1

    def announce_counting(self, scene: Scene) -> None:
        """At the start of a backward. A replica that sits it out hears this in its step."""
        message = BackwardMessage(hash((self.postponed, scene.places)), 0, 0, 0, False, True, {})
        self._judge_backward(message, scene)

    # ---- At the end of a backward ----

    def exchange_after_backward(
        self, scene: Scene, states: States, reducer: int, is_ahead: bool
    ) -> list[BackwardMessage]:
        """The distinct messages of the replicas that had a backward: usually just one."""
        progress, self.postponed = hash((self.postponed, scene.places)), 0
        batch = hash(scene.batch) if scene.batch else 0
        weights = hash((scene.factors, scene.is_guess and scene.input_rows))
        mine = BackwardMessage(progress, batch, weights, reducer, is_ahead, False, states)
        if self._group.on_nccl:
            self.samples.seal()
        if not is_ahead:
            return self._judge_backward(mine, scene)
        self._group.post(partial(self._judge_backward, mine, scene))
        return [mine]

    def _judge_backward(self, mine: BackwardMessage, scene: Scene) -> list[BackwardMessage]:
        if len(messages := self._exchange(BACKWARD, mine, scene)) == 1:
            return [mine]
        return self.require_same_backward(BACKWARD, messages, scene)

    def require_same_backward(
        self, call: Call, messages: list[Message], scene: Scene
    ) -> list[BackwardMessage]:
        """Returns the messages of those replicas that had a backward."""
        backwards = [message for message in messages if isinstance(message, BackwardMessage)]
        fail = partial(self._group.raise_mismatch, f"{call.text} {scene}")
        if any(isinstance(message, StepMessage) and not message.is_idle for message in messages):
            fail(
                "Some replicas stepped without a backward through a prepared model",
                "All must call `backward` equally often. To sit one out, call `strategy.weigh(0)` "
                "first; to cut a share into micro-batches, use `tensor_split`.",
            )
        if len({message.is_counting for message in backwards}) > 1:
            fail(
                "Replicas' losses came from different models",
                "Each `backward` must reach a prepared model on all replicas, or on none.",
            )
        if len({message.batch for message in backwards} - {0}) > 1:
            self._raise_out_of_step(call, scene)
        if len({message.loss_weights for message in backwards}) > 1:
            self._group.raise_mismatch(
                f"{call.text} after a forward on {scene.input_rows} rows",
                "Cannot tell which batch this loss came from, and the shares are uneven",
                "Call `strategy.weigh(len(batch))` before `backward` when you reuse batches.",
            )
        ahead = next((message for message in backwards if message.is_ahead), None)
        if ahead and not all(_can_follow(each, ahead) for each in messages):
            fail(
                "One replica's backward was not like the others', which had already gone on",
                "It skipped the model, or reached a parameter twice or one that they have frozen. "
                "Freeze and checkpoint layers alike on all. To sit a batch out, call "
                "`strategy.weigh(0)`.",
            )
        return backwards

    # ---- Before a step ----

    def exchange_before_step(
        self, tracked: TrackedOptimizer, optimizer: Optimizer, scene: Scene
    ) -> list[Message]:
        """The distinct messages of all replicas, some of which may still be in a backward."""
        group, settings, is_late = self._group, tracked.hyperparameters, self._group.on_nccl
        if is_late:
            self._last_step.wait()  # So a fault is raised within one step.
        states, edited = {}, []
        for table, rows in tracked.rows.items():
            states[table.number] = table.states(rows)
            if True in (is_edited := states[table.number].translate(IS_EDITED)):
                edited += gradients_of(compress(table.parameters, is_edited))
        if tracked.edits_agree and not is_due(tracked.steps + 1):
            edited = [_sample_edit(grad, tracked.steps) for grad in edited]
        # Clipping edits all replicas' gradients alike, and so costs no second exchange.
        edits, copies = _summarise_edits(edited, group) if edited and group.size > 1 else ([], [])
        mine = StepMessage(
            hash((self.postponed, scene.places)),
            scene.is_idle,
            0 if is_late else settings.digest,  # These two may have to wait for the GPU.
            0 if is_late or not edits else digest(edits),
            tracked.stream.offer() if tracked.stream else 0,
            tracked.are_weights_in_doubt or tracked.weights != tracked.mark_weights(),
            tracked.update.is_stale(optimizer),
            False,
            states,
        )
        self.postponed = 0
        if not is_late:
            if len(messages := self._exchange(STEP, mine, scene)) > 1:
                self._require_same_settings(settings, messages)
            return messages
        self.samples.seal()
        mine = mine._replace(is_ahead=_may_go_ahead(tracked, mine, scene, bool(edited)))
        judge = partial(self._judge_late, tracked, settings, edits, mine, scene)
        self._last_step = group.post(judge, copies + settings.copies)
        return [mine] if mine.is_ahead else self._last_step.wait()

    def _judge_late(
        self,
        tracked: TrackedOptimizer,
        settings: Hyperparameters,
        edits: list[Any],
        mine: StepMessage,
        scene: Scene,
    ) -> list[Message]:
        """On GPUs. If this raises, it must be before the next check."""
        mine = mine._replace(hyperparameters=settings.digest, edits=digest(edits) if edits else 0)
        messages = self._exchange(STEP, mine, scene)
        steps = [message for message in messages if isinstance(message, StepMessage)]
        if len(steps) < len(messages):
            self.require_same_backward(STEP, messages, scene)
            return messages
        self._require_same_settings(settings, messages)
        is_anyone_idle = any(each.is_idle for each in steps)  # Its gradients count as edited.
        if not is_anyone_idle and any(each.edits for each in steps):
            are_alike = len({each.edits for each in steps}) == 1
            tracked.edits_agree = are_alike and tracked.edits_agree is not False
        if len(steps) == 1 or not any(each.is_ahead for each in steps):
            return messages
        # Some replica has already stepped, so it is too late to average anything.
        pending, by_hand = self.find_local_gradients(tracked.rows, steps)
        if by_hand or any(pending.values()):
            self._group.raise_mismatch(
                f"{STEP.text} {scene}",
                "Replicas changed their gradients differently, after steps in which they had not",
                "On GPUs that is found after the step. Change gradients alike on all, or average "
                "your changes with `strategy.all_reduce`. If they differ from the first step on, "
                "Shoal averages them.",
            )
        # If some have written to weights, all compare them at the next step.
        tracked.are_weights_in_doubt = any(each.weights_changed for each in steps)
        return [mine._replace(weights_changed=False)]

    def _require_same_settings(self, mine: Hyperparameters, messages: list[Message]) -> None:
        steps = [message for message in messages if isinstance(message, StepMessage)]
        settings = {(each.hyperparameters, *each.states) for each in steps}
        if len(steps) == len(messages) and len(settings) > 1:
            problem = (
                "Replicas have different hyperparameters: {}. Set them from values that all share: "
                "give a scheduler `strategy.mean(loss)`, not the local loss, and step it on every "
                f"replica.{self._group.advise()}"
            )
            require_same(self._group, named("comparing hyperparameters"), mine.describe(), problem)
            raise MismatchError(problem.format("their order or their parameters differ"))

    @staticmethod
    def find_local_gradients(selected: Rows, steps: Sequence[StepMessage]) -> tuple[Rows, Rows]:
        """The gradients that differ between replicas: those pending, and those set by hand."""
        edits_differ = len({message.edits for message in steps}) > 1
        anyone_idle = any(message.is_idle for message in steps)
        pending: Rows = {table: [] for table in selected}
        by_hand: Rows = {}
        for table, rows in selected.items():
            for row in rows:
                states = {message.states[table.number][row] & STATE_MASK for message in steps}
                if PENDING in states:
                    pending[table].append(row)
                elif (EDITED in states and edits_differ) or (ABSENT in states and len(states) > 1):
                    is_one_sided = {REDUCED, EDITED} <= states and not anyone_idle
                    _require_clear_intent(table.names[row], is_one_sided, table.loss_is_summed)
                    by_hand.setdefault(table, []).append(row)
        return pending, by_hand

    def require_same_weights(self, tracked: TrackedOptimizer) -> None:
        """Someone has changed weights by hand. That is fine only if all did the same."""
        tracked.are_weights_in_doubt = False
        for table, rows in tracked.rows.items():
            if unhooked := [row for row in rows if not table.is_hooked(row)]:
                raise ShoalError(
                    f"`{table.names[unhooked[0]]}` changed dtype or device, and was used before "
                    "the model was next called, so its gradient was not averaged. Convert the "
                    "model first, and then prepare it."
                )
            weights = {(table.names[row], row): table.parameters[row] for row in rows}
            for key, who, _ in differing_tensors(self._group, named("comparing weights"), weights):
                raise MismatchError(
                    f"`{key[0]}` was changed outside the optimizer, and now differs between {who}. "
                    f"{explain_drift(self._group, table, weights.get(key))}"
                )

    # ---- For both ----

    def _exchange(self, call: Call, message: Message, scene: Scene) -> list[Message]:
        """The *distinct* messages of all replicas, in the same order on each."""
        if self._group.size == 1:
            return [message]
        if (packed := self._packed.get(call)) is None or packed[0] != message:
            packed = self._packed[call] = message, pack(message)
        payloads = self.samples.exchange(call, payload := packed[1])
        if payloads.count(payload) == len(payloads):
            return [message]
        messages = [unpack(other) for other in dict.fromkeys(payloads)]
        if len({other.progress for other in messages}) > 1:
            self._raise_out_of_step(call, scene)
        return messages

    def _raise_out_of_step(self, call: Call, scene: Scene) -> NoReturn:
        self._group.raise_mismatch(
            f"{call.text} {scene}",
            "Replicas are not training on the same batches",
            "No replica may skip a batch or leave the loop alone. To sit a batch out, call "
            "`strategy.weigh(0)`; to stop early, agree on it with `strategy.any(flag)`."
            + scene.advice,
        )


def _may_go_ahead(
    tracked: TrackedOptimizer, mine: StepMessage, scene: Scene, has_edits: bool
) -> bool:
    """Edits, such as clipping, are taken to be alike if they always have been."""
    tracked.steps += 1
    if tracked.steps <= _STEPS_BEFORE_GOING_AHEAD or tracked.edits_agree is False:
        return False
    if mine.weights_changed or mine.stream or (has_edits and not tracked.edits_agree):
        return False
    if mine.is_idle or not all(scene.factors):
        return False
    return not any(
        any(table.pending_states()) or table.lacks_any(rows, mine.states[table.number])
        for table, rows in tracked.rows.items()
    )


def _can_follow(message: Message, ahead: BackwardMessage) -> bool:
    """Whether its sender had a backward, and has nothing to send but what has gone `ahead`."""
    if isinstance(message, StepMessage) or is_outdated(message.reducer):
        return False
    return all(
        number in ahead.states
        and all(sent or not own for own, sent in zip(states, ahead.states[number], strict=False))
        for number, states in message.states.items()
    )


def _sample_edit(grad: Tensor, turn: int) -> Tensor:
    """Edits that have always been alike are not read in full at every step. A difference that a
    sample misses is in the weights from then on, and their next comparison finds it."""
    is_large = grad.is_cuda and not grad.is_sparse and grad.nbytes > _WHOLE_EDIT_BYTES
    return sample_of(grad, turn) if is_large else grad


def _summarise_edits(grads: list[Tensor], group: Group) -> tuple[list[Any], list[HostCopy]]:
    """Values whose digest stands for that of `grads`, and the copies that must first be ready."""
    on_gpu = [grad for grad in grads if grad.is_cuda and not grad.is_sparse]
    rest = checksum([grad for grad in grads if grad.is_sparse or not grad.is_cuda])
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
