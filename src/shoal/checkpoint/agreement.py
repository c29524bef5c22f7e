"""How replicas agree, in each `save`, on whether to write and whether to stop."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, final

from shoal.base.errors import MismatchError, contrast
from shoal.checkpoint.group import CheckpointGroup
from shoal.cluster.preemption import Notice
from shoal.groups.background import Completion
from shoal.strategies.local import LocalReplicas

_SAVE = "Checkpointer.save()"
_OTHER_STEPS = (
    "Replicas are saving different steps: {}. Each must count its own steps, from what "
    "`restore()` returned, and call `save` after every one."
)
_OTHER_FORCE = (
    "At step {}, `force` is {}. On GPUs a replica with nothing to save does not wait for the "
    "others, so agree first: `save(step, force=strategy.any(flag))`."
)
_POLL_SECONDS = 0.1  # How often an asynchronous replica asks the store whether to stop.


class Enclosure(NamedTuple):
    """A value that travels with the exchange, which saves it one of its own."""

    mine: Any = None
    receive: Callable[[list[Any]], None] = lambda everyones: None


class Vote(NamedTuple):
    """What one replica wants; and once they have agreed, what any does."""

    is_due: bool = False
    is_last: bool = False  # It has been told to stop.
    is_resizing: bool = False
    has_seen_work: bool = False  # In the tail of a step.


@final
class Agreement:
    """`key` is the checkpointer's own, in the job's store."""

    def __init__(self, local: LocalReplicas, notice: Notice, key: str) -> None:
        self._local = local
        self._notice = notice
        self._key = key
        self._stop_step: int | None = None
        self._polled_at = 0.0
        self._has_news = Completion.of(False)  # On GPUs: whether any replica has had to be heard.

    def in_step(
        self, group: CheckpointGroup, step: int, mine: Vote, has_failed: bool, extra: Enclosure
    ) -> Vote:
        """For replicas that take each step together. A failed background write makes all wait."""
        if self._local.workers.on_nccl and self._is_quiet(group, step, mine.is_due, has_failed):
            return Vote()
        return exchange(group, step, mine._replace(is_due=mine.is_due or has_failed), extra)

    def at_own_pace(self, group: CheckpointGroup, step: int, mine: Vote, has_failed: bool) -> Vote:
        """Asynchronous replicas communicate only when a save is due or a stop was requested.

        To stop, those that are behind catch up with the one in front, which waits.
        """
        if self._stop_step is not None and step < self._stop_step:
            return Vote()
        if not (self._is_stop_requested() or mine.is_due or self._stop_step is not None):
            return Vote()
        if servers := self._local.servers:
            servers.mark_idle()
        while True:
            mine = mine._replace(is_due=mine.is_due or has_failed, is_last=self._notice.is_given)
            steps, *wishes = zip(*group.all_gather([step, *mine], _SAVE).values(), strict=True)
            vote = Vote(*map(any, wishes))
            if len(set(steps)) == 1 or not vote.is_last:
                _require_one_step(steps)
                return vote
            self._stop_step = max(steps)
            if step < self._stop_step:
                return Vote()

    def _is_quiet(self, group: CheckpointGroup, step: int, is_due: bool, has_failed: bool) -> bool:
        """On GPUs the host does not wait to hear of a signal or a failure. It acts a step later."""

        def judge(mine: list[Any]) -> bool:
            steps, due, news = zip(*group.all_gather(mine, _SAVE).values(), strict=True)
            _require_one_step(steps)
            if len(set(due)) > 1:
                raise MismatchError(_OTHER_FORCE.format(step, contrast(due)))
            return any(news)

        if self._has_news.wait():
            return False
        mine = [step, is_due, self._notice.is_given or has_failed]
        self._has_news = self._local.workers.post(partial(judge, mine))
        return not is_due

    def _is_stop_requested(self) -> bool:
        origin = self._local.workers.origin
        assert origin is not None
        with suppress(RuntimeError):  # The job's store may have gone with a chief that is done.
            if self._notice.is_given:
                origin.store.set(self._key, "")
            elif time.monotonic() > self._polled_at + _POLL_SECONDS:
                self._polled_at = time.monotonic()
                return origin.store.check([self._key])
        return self._notice.is_given


def exchange(group: CheckpointGroup, step: int, mine: Vote, extra: Enclosure) -> Vote:
    gathered = group.all_gather([step, extra.mine, *mine], _SAVE)
    steps, enclosed, *wishes = zip(*gathered.values(), strict=True)
    _require_one_step(steps)
    extra.receive(list(enclosed))
    return Vote(*map(any, wishes))


def _require_one_step(steps: tuple[int, ...]) -> None:
    if len(set(steps)) > 1:
        raise MismatchError(_OTHER_STEPS.format(contrast(steps)))
