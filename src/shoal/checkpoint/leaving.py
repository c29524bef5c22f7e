"""Ending the process once a step has been saved for a signal or a resize."""

import logging

from shoal.checkpoint.agreement import Vote
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.roles import Role
from shoal.checkpoint.script.tail import Tail
from shoal.checkpoint.voting import Voter
from shoal.cluster.preemption import EXIT_CODE

log = logging.getLogger("shoal")


def leave(step: int, vote: Vote, voter: Voter, role: Role, group: CheckpointGroup) -> None:
    """Raise `SystemExit`, now or at the end of this turn of the loop. Every process calls this.

    Any other checkpointers that the job resumes from get the rest of this step to save too.
    """

    def end() -> None:
        if group.rank == 0 and vote.is_last:
            how = voter.notice.signal.name
            log.warning("shoal: saved step %d after %s. Run again to resume.", step, how)
        elif group.rank == 0:
            log.warning("shoal: saved step %d, to go on at size %d.", step, voter.next_size)
        if vote.is_last:
            voter.notice.exit()
        raise SystemExit(EXIT_CODE)

    role.last_steps.append(step)
    others = [r for r in role.others() if r.is_resumed_from and (r.saves or role.calls == 1)]
    is_ready = len(role.last_steps) > 1 or all(step in each.last_steps for each in others)
    # One that was dropped may linger on some replicas only, so all go by the same answer.
    if not any(group.all_gather(is_ready, "Checkpointer.save(), leaving").values()):
        return
    if tail := Tail.current():
        tail.then = end
    else:
        end()
