"""What one process asks for in each `save`: to write, to stop, or to go on at another size."""

from contextlib import AbstractContextManager, nullcontext
from typing import final

from shoal.checkpoint.agreement import Agreement, Enclosure, Vote, exchange
from shoal.checkpoint.group import Team
from shoal.checkpoint.roles import Role
from shoal.checkpoint.script.script import Script
from shoal.checkpoint.writing import Saver
from shoal.cluster.preemption import Notice

_LONGEST_WAIT = 64  # Calls of `save`, for an optimizer's step. Then its gradients are saved too.


@final
class Voter:
    """One checkpointer's. The snapshot for survivors travels with each vote."""

    def __init__(
        self, every: int, role: Role, script: Script | None, team: Team, saver: Saver
    ) -> None:
        self.notice = Notice()
        self.next_size: int | None = None  # What `strategy.resize` has asked for.
        self.tails_do_work = False  # Whether any replica has seen code after `save` do so.
        self._every, self._role, self._script = every, role, script
        self._team, self._saver = team, saver
        self._agreement = Agreement(team.local, self.notice, team.key)
        self._overdue = 0  # The calls of `save` since one was due, if that had to wait.

    def clear_overdue(self) -> None:
        self._overdue = 0

    def vote(self, step: int, force: bool, is_resumable: bool, waits_for_tail: bool) -> Vote:
        """Returns what any replica wants. A step in mid-accumulation waits, if it can."""
        script, notice, saver = self._script, self.notice, self._saver
        self._overdue += bool(self._overdue or step % self._every == 0)
        wants = self._overdue or notice.is_given or self.next_size
        is_mid_step = bool(script and (wants or saver.can_rescue) and script.is_accumulating())
        self._overdue += bool(wants and not self._overdue and is_mid_step)
        only_leaves = (notice.is_given or self.next_size) and step % self._every
        may_be_last = not (script and script.is_in_loop) and not only_leaves
        can_wait = is_mid_step and self._overdue <= _LONGEST_WAIT and not may_be_last
        is_resizing = bool(self.next_size) and self._role.is_resumed_from and not can_wait
        mine = Vote(
            is_due=force or is_resizing or (self._overdue > 0 and not can_wait),
            is_last=notice.is_given and (notice.is_pressing or not can_wait),
            is_resizing=is_resizing,
            has_seen_work=script is not None and script.tails.has_seen_work,
        )
        group, has_failed = self._team.group, saver.has_failed
        with self._snapshot(step, is_resumable, not (is_mid_step or waits_for_tail)) as extra:
            if self._team.is_independent:
                vote = self._agreement.at_own_pace(group, step, mine, has_failed)
            else:
                vote = self._agreement.in_step(group, step, mine, has_failed, extra)
        self.tails_do_work |= vote.has_seen_work
        return vote

    def vote_again(self, step: int, is_due: bool, takes_snapshot: bool) -> bool:
        """For a step whose state has changed since its `vote`: whether it is due anywhere."""
        is_whole = takes_snapshot and not (self._script and self._script.is_accumulating())
        with self._snapshot(step, takes_snapshot, is_whole) as extra:
            return exchange(self._team.group, step, Vote(is_due), extra).is_due

    def _snapshot(
        self, step: int, is_wanted: bool, is_whole: bool
    ) -> AbstractContextManager[Enclosure]:
        if self._saver.rescue is None or not is_wanted:
            return nullcontext(Enclosure())
        return self._saver.rescue.taking_snapshot(step, self._role.has_restored, is_whole)
