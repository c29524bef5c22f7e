"""When a job saves: at steps that are due, before it stops or resizes, and after a death."""

import math
import os
import secrets
from typing import Any, final

from shoal import compat
from shoal.base.arguments import require_whole_number
from shoal.base.errors import MismatchError, contrast
from shoal.checkpoint import continuity, restore
from shoal.checkpoint.after_save import UnendedStep
from shoal.checkpoint.entries import entries_for, refuse_foreign_shards
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.group import CheckpointGroup, Team
from shoal.checkpoint.leaving import leave
from shoal.checkpoint.newest import refuse_strays
from shoal.checkpoint.roles import Role, folders_in_use
from shoal.checkpoint.script.script import Script
from shoal.checkpoint.script.variables import calling_frame
from shoal.checkpoint.storage.urls import locate
from shoal.checkpoint.voting import Voter
from shoal.checkpoint.writing import Saver
from shoal.cluster.mailbox import Mailbox
from shoal.strategies.strategy import Strategy


@final
class Checkpointer:
    """Saves a job, so that it resumes as if it had never stopped.

    Every process makes the same one, after `prepare`, and calls its methods outside `run`. A
    checkpoint also holds each replica's random state and each model's algorithm's state; and,
    given an optimizer or a loader, whatever else of the script's it finds that training changes.

    A state may hold tensors, NumPy arrays, numbers, strings, bytes and containers. A subclass, such
    as a `defaultdict`, comes back as its built-in base. Give a URL as a string, since `Path` drops
    a slash. A failed background write is raised by the next `save`, or else the process fails at
    exit. A checkpointer with no optimizer saves after a death only if it has called `restore`.
    Under an asynchronous algorithm, replicas wait for one another at each step that is due.

    Args:
        folder: A path or an fsspec URL. Hosts need not share it. From the first `save` until this
            is dropped or the strategy is closed, no other job can save there.
        every: A step is due when it is a multiple of this.
        keep: How many checkpoints stay. The oldest goes only once the newest is whole.
        background: Whether `save` returns as soon as it has copied the state.
        objects: By name: models, optimizers, variables, distributed datasets, and anything else
            with `state_dict` and `load_state_dict`, such as schedulers and scalers.
    """

    def __init__(
        self,
        strategy: Strategy,
        folder: str | os.PathLike[str],
        *,
        every: int = 1,
        keep: int = 3,
        background: bool = False,
        **objects: Any,
    ) -> None:
        _check_arguments(strategy, folder, objects)
        self._local = local = strategy._local
        self._require_outside_run()
        location = locate(folder, local.store.timeout)
        every = require_whole_number("`every`", every, 1)
        keep = require_whole_number("`keep`", keep, 1)
        self._entries = entries = entries_for(objects, local)
        refuse_foreign_shards(entries)
        settings = f"every={every}, background={background}, objects {sorted(objects)}"
        token = _agree_on_token(CheckpointGroup(local.workers), settings)
        self._team = team = Team(local, entries, f"shoal/checkpoints/{token}")
        self._folder = Folder(location, keep, token)
        self._role = role = Role(self._folder, objects, entries, local)
        self._script: Script | None = None
        if any(entry.kind in ("optimizer", "dataset") for entry in entries):
            self._script = Script(entries, local, role.restored_objects)
            self._folder.resumes_training = True
        self._saver = Saver(self._folder, entries, role, self._script, team, background)
        self._voter = Voter(every, role, self._script, team, self._saver)
        if mailbox := Mailbox.of_launcher():
            mailbox.tell_of_checkpointer()
        local.checkpointers.add(self)

    @compat.eager
    def restore(self) -> int:
        """Load the newest whole checkpoint, and return its step; or 0 if there is none.

        A damaged one is reported and passed over. Raises `CheckpointError`, with no object
        changed, if all are damaged, or the checkpoint does not fit or has a newer format.
        """
        script, role, everyone = self._script, self._role, self._team.everyone
        self.wait()
        self._saver.stand_down()
        self._saver.make_ready(everyone, "Checkpointer.restore()")
        refuse_strays(self._folder, role.names, folders_in_use(), everyone)
        entries = script.before_restore() if script else self._entries
        step, restored = restore.restore(self._folder, entries, everyone)
        if script and step is not None:
            script.after_restore(restored, step)
        self._voter.clear_overdue()
        continuity.note_restored(str(self._folder.path), step)
        role.restored(step)
        role.require_companions_in_step(script.companions if script else ())
        return step or 0

    @compat.eager
    def save(self, step: int, *, force: bool = False) -> None:
        """Call this after each step, with the number of steps done. It writes if that is due.

        In a loop, a due step waits for an optimizer that is accumulating. With `force` it writes
        now, and waits for the disk. Once any replica has had SIGTERM or SIGUSR1, or after
        `strategy.resize`, all write one step, and raise `SystemExit(143)` at the end of that turn
        of the loop. If a replica dies, the others write the last step that was given to this.

        Raises `CheckpointError` if a write fails; and at the first call, due or not, if the folder
        is unwritable, another job saves there, or it holds another run's steps.

        If code after it in the loop changes any state, the step is written again when that turn
        ends.
        """
        self._require_outside_run()
        step = require_whole_number("`step`", step, 0)
        script, role, team = self._script, self._role, self._team
        saver, voter = self._saver, self._voter
        frame, is_resumable = calling_frame(), role.may_be_resumed_from
        voter.notice.claim = math.inf if is_resumable else len(role.names)
        role.on_save(step)
        if not saver.has_claimed and not team.is_independent:
            saver.claim(is_together=True)
        loop = script.on_save(frame, step) if script else None
        loop = loop if is_resumable else None
        keeps_snapshots = is_resumable and saver.can_rescue
        waits_for_tail = loop is not None and voter.tails_do_work
        vote = voter.vote(step, bool(force), is_resumable, waits_for_tail)
        # Only now: a replica that is lost in a wait before the snapshot would cost this step.
        is_time_to_look = keeps_snapshots and role.calls.bit_count() == 1
        if script and is_time_to_look and script.adopt(team.group, frame) and not waits_for_tail:
            voter.vote_again(step, False, takes_snapshot=True)  # The first lacks what was found.
        is_leaving = vote.is_last or vote.is_resizing
        is_written, is_final = vote.is_due or is_leaving, force or is_leaving
        if not saver.has_claimed:
            saver.claim(is_together=is_written)
        unended = UnendedStep(step, is_written, voter, saver)
        if loop and voter.tails_do_work:
            unended.doubt()
        if is_written:
            saver.write(step, on_begin=voter.clear_overdue)
        if is_final:
            saver.wait()
        # A snapshot from before the first step would keep the weights from moving to shared memory.
        if is_final or step == 0:
            saver.stand_down()
        if script and loop:
            is_noted = keeps_snapshots and not is_final and step > 0
            unended.follow(script, frame, loop, is_noted)
        if is_leaving:
            leave(step, vote, voter, role, team.group)

    def wait(self) -> None:
        """Return once the latest save is on every disk. Raises `CheckpointError` if it failed."""
        self._require_outside_run()
        self._saver.wait()

    def _require_outside_run(self) -> None:
        self._local.require_whole_process("Checkpointer")

    # ---- For the strategy ----

    @property
    def _is_resumed_from(self) -> bool:
        return self._role.is_resumed_from

    def _resize_to(self, replicas: int | None) -> None:
        self._voter.next_size, self._role.last_steps = replicas, []

    def _close(self) -> None:
        """The strategy is closing, so this can never save again."""
        self._voter.notice.close()
        if self._script is not None:
            self._script.close()
        self._saver.close()


def _agree_on_token(everyone: CheckpointGroup, settings: str) -> str:
    """A random name for this checkpointer, which all processes share if their settings agree."""
    gathered = everyone.all_gather([settings, secrets.token_hex(4)], "Checkpointer()")
    if len({theirs for theirs, _ in gathered.values()}) > 1:
        found = contrast(theirs for theirs, _ in gathered.values())
        raise MismatchError(f"Replicas made different checkpointers: {found}. Make the same.")
    return str(gathered[0][1])


def _check_arguments(strategy: object, folder: object, objects: dict[str, Any]) -> None:
    example = "`shoal.Checkpointer(strategy, 'checkpoints', model=model, optimizer=optimizer)`"
    if not isinstance(strategy, Strategy) or not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"A Checkpointer takes the strategy and then a folder: {example}.")
    if not objects:
        raise ValueError(f"Name what is to be saved: {example}.")
    for name in objects:
        if not name.isidentifier():
            raise ValueError(f"{name!r} cannot name a file. Use letters, digits and underscores.")
