"""When a job saves: at steps that are due, before it stops or resizes, and after a death."""

import itertools
import logging
import math
import os
import secrets
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any, final

from shoal import compat
from shoal.base.arguments import require_whole_number
from shoal.base.errors import CheckpointError, MismatchError, contrast
from shoal.base.refusals import refuse
from shoal.base.timeline import timed
from shoal.checkpoint import continuity, restore
from shoal.checkpoint.agreement import Agreement, Enclosure, Vote, exchange
from shoal.checkpoint.background import BackgroundWriter, await_writes
from shoal.checkpoint.entries import entries_for
from shoal.checkpoint.entries.prepared import ModelEntry
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.group import CheckpointGroup, SurvivorGroup
from shoal.checkpoint.newest import refuse_strays
from shoal.checkpoint.rescue.survivors import Rescue
from shoal.checkpoint.roles import Role, folders_in_use
from shoal.checkpoint.save import Writer
from shoal.checkpoint.script.loops import Loop
from shoal.checkpoint.script.script import Script
from shoal.checkpoint.script.tail import Ending, Tail
from shoal.checkpoint.script.variables import calling_frame
from shoal.checkpoint.storage.urls import locate
from shoal.cluster import preemption
from shoal.cluster.mailbox import Mailbox
from shoal.strategies.strategy import Strategy

log = logging.getLogger("shoal")

_LONGEST_WAIT = 64  # Calls of `save`, for an optimizer's step. Then its gradients are saved too.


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
        self._every = require_whole_number("`every`", every, 1)
        keep = require_whole_number("`keep`", keep, 1)
        self._entries = entries_for(objects, local)
        self._refuse_foreign_shards()
        self._everyone = CheckpointGroup(local.workers)
        settings = f"every={every}, background={background}, objects {sorted(objects)}"
        gathered = self._everyone.all_gather([settings, secrets.token_hex(4)], "Checkpointer()")
        if len({theirs for theirs, _ in gathered.values()}) > 1:
            found = contrast(theirs for theirs, _ in gathered.values())
            raise MismatchError(f"Replicas made different checkpointers: {found}. Make the same.")
        self._key = f"shoal/checkpoints/{gathered[0][1]}"
        self._folder = Folder(location, keep, gathered[0][1])
        self._role = Role(self._folder, objects, self._entries, local)
        timeout = local.store.timeout
        self._background = BackgroundWriter(self._folder, timeout) if background else None
        self._survivors = SurvivorGroup(local.workers, local.replicas[0], self._key)
        self._writer: Writer | None = None  # Until the folder is claimed.
        self._rescue: Rescue | None = None  # Likewise.
        self._unnoted_step: int | None = None  # Written, but perhaps not yet whole.
        self._notice = preemption.Notice()
        self._paces: set[bool] = set()  # Whether each of its prepared models is asynchronous.
        self._agreement = Agreement(local, self._notice, self._key)
        self._next_size: int | None = None  # What `strategy.resize` has asked for.
        self._steps = (-1, -1)  # The last two that `save` was given.
        self._restored_step = 0
        self._overdue = 0  # The calls of `save` since one was due, if that had to wait.
        self._saves = 0
        self._last_steps: list[int] = []  # Those that it has written so that the job can leave.
        self._tails_do_work = False  # Whether any replica has seen one do so.
        self._script: Script | None = None
        if any(entry.kind in ("optimizer", "dataset") for entry in self._entries):
            self._script = Script(self._entries, local, self._role.restored_objects)
            self._folder.resumes_training = True
        if mailbox := Mailbox.of_launcher():
            mailbox.tell_of_checkpointer()
        local.checkpointers.add(self)

    @compat.eager
    def restore(self) -> int:
        """Load the newest whole checkpoint, and return its step; or 0 if there is none.

        A damaged one is reported and passed over. Raises `CheckpointError`, with no object
        changed, if all are damaged, or the checkpoint does not fit or has a newer format.
        """
        self.wait()
        if self._rescue is not None:
            self._rescue.stand_down()
        self._refuse_foreign_shards()
        self._await_writes(self._everyone, "Checkpointer.restore()")
        refuse_strays(self._folder, self._role.names, folders_in_use(), self._everyone)
        entries = self._script.before_restore() if self._script else self._entries
        step, restored = restore.restore(self._folder, entries, self._everyone)
        if self._script and step is not None:
            self._script.after_restore(restored, step)
        self._restored_step, self._overdue = step or 0, 0
        continuity.note_restored(str(self._folder.path), step)
        self._role.restored(step)
        self._require_companions_in_step()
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
        script, frame, is_resumable = self._script, calling_frame(), self._role.may_be_resumed_from
        self._notice.claim = math.inf if is_resumable else len(self._role.names)
        self._steps, self._saves = (self._steps[1], step), self._saves + 1
        if self._writer is None and not self._is_independent:
            self._claim(is_together=True)
        loop = script.on_save(frame, step) if script else None
        loop = loop if is_resumable else None
        keeps_snapshots = is_resumable and self._rescue is not None and self._rescue.is_possible
        waits_for_tail = loop is not None and self._tails_do_work
        vote = self._agree(step, bool(force), is_resumable, waits_for_tail)
        # Only now: a replica that is lost in a wait before the snapshot would cost this step.
        is_time_to_look = keeps_snapshots and self._saves.bit_count() == 1
        if script and is_time_to_look and script.adopt(self._group, frame) and not waits_for_tail:
            self._agree_again(step, Vote(), takes_snapshot=True)  # The first lacks what was found.
        is_leaving = vote.is_last or vote.is_resizing
        is_written, is_final = vote.is_due or is_leaving, force or is_leaving
        if self._writer is None:
            self._claim(is_together=is_written)
        if loop and self._tails_do_work:
            self._doubt(step, is_written)
        if is_written:
            self._write(step)
        if is_final:
            self.wait()
        # A snapshot from before the first step would keep the weights from moving to shared memory.
        if self._rescue is not None and (is_final or step == 0):
            self._rescue.stand_down()
        if loop:
            is_noted = keeps_snapshots and not is_final and step > 0
            self._follow_tail(frame, loop, step, is_written, is_noted)
        if is_leaving:
            self._leave(step, vote)

    def wait(self) -> None:
        """Return once the latest save is on every disk. Raises `CheckpointError` if it failed."""
        self._require_outside_run()
        if self._background is not None:
            self._group.run_on_all(self._background.wait, "Checkpointer.wait()")
        if (step := self._unnoted_step) is not None:
            self._unnoted_step = None
            continuity.note_saved(str(self._folder.path), step, self._everyone.rank)

    @property
    def _is_independent(self) -> bool:
        """Whether replicas go at their own pace: by its models, or failing those the one in use."""
        if not self._paces:
            models = [entry for entry in self._entries if isinstance(entry, ModelEntry)]
            self._paces = {r.is_asynchronous for m in models for r in m.records(0).values()}
        paces = self._paces or {self._local.replicas[0].is_asynchronous}
        return any(paces) and len(self._everyone.members) > 1

    @property
    def _group(self) -> CheckpointGroup:
        may_lose = self._is_independent and self._local.replicas[0].survivors.max_lost
        return self._survivors if may_lose else self._everyone

    @property
    def _is_resumed_from(self) -> bool:
        return self._role.is_resumed_from

    def _require_companions_in_step(self) -> None:
        """Two that save the same steps write one after the other, and a job may die in between."""
        restored = [each for each in self._local.checkpointers if each._role.has_restored]
        restored.sort(key=lambda each: -each._restored_step)
        for one, other in itertools.permutations(restored, 2):
            is_pair = one._script and str(other._folder.path) in one._script.companions
            if is_pair and one._restored_step != other._restored_step and not one._role.saves:
                message = (
                    f"{one._folder.path} has resumed from step {one._restored_step}, and "
                    f"{other._folder.path} from step {other._restored_step}. Move the later steps "
                    "out of their folder. To keep this from happening, give one Checkpointer all."
                )
                refuse("lost_state", message, CheckpointError)

    def _companions(self) -> list[str]:
        return [
            str(other._folder.path)
            for other in self._local.checkpointers
            if other._role.saves and other._is_resumed_from and other._steps[1] in self._steps
            if not self._role.shares_objects_with(other._role)
        ]

    def _agree(self, step: int, force: bool, is_resumable: bool, waits_for_tail: bool) -> Vote:
        script, notice, group = self._script, self._notice, self._group
        self._overdue += bool(self._overdue or step % self._every == 0)
        wants = self._overdue or notice.is_given or self._next_size
        is_asked = wants or (self._rescue is not None and self._rescue.is_possible)
        is_mid_step = bool(script and is_asked and script.is_accumulating())
        self._overdue += bool(wants and not self._overdue and is_mid_step)
        only_leaves = (notice.is_given or self._next_size) and step % self._every
        may_be_last = not (script and script.is_in_loop) and not only_leaves
        can_wait = is_mid_step and self._overdue <= _LONGEST_WAIT and not may_be_last
        is_resizing = bool(self._next_size) and self._is_resumed_from and not can_wait
        mine = Vote(
            is_due=force or is_resizing or (self._overdue > 0 and not can_wait),
            is_last=notice.is_given and (notice.is_pressing or not can_wait),
            is_resizing=is_resizing,
            has_seen_work=script is not None and script.tails.has_seen_work,
        )
        has_failed = self._background is not None and self._background.failure is not None
        with self._snapshot(step, is_resumable, not (is_mid_step or waits_for_tail)) as extra:
            if self._is_independent:
                vote = self._agreement.at_own_pace(group, step, mine, has_failed)
            else:
                vote = self._agreement.in_step(group, step, mine, has_failed, extra)
        self._tails_do_work |= vote.has_seen_work
        return vote

    def _agree_again(self, step: int, mine: Vote, takes_snapshot: bool) -> Vote:
        is_whole = takes_snapshot and not (self._script and self._script.is_accumulating())
        with self._snapshot(step, takes_snapshot, is_whole) as extra:
            return exchange(self._group, step, mine, extra)

    def _snapshot(
        self, step: int, is_wanted: bool, is_whole: bool
    ) -> AbstractContextManager[Enclosure]:
        if self._rescue is None or not is_wanted:
            return nullcontext(Enclosure())
        return self._rescue.taking_snapshot(step, self._role.has_restored, is_whole)

    # ---- The tail of a step: see `script/tail.py` ----

    def _doubt(self, step: int, is_written: bool) -> None:
        """Until the tail has ended, a job that resumed from this step would skip some of it."""
        if self._rescue is not None:
            self._rescue.spoil(step, f"the code after `save({step})` had work to do")
        if is_written and self._writer is not None and self._writer.commits:
            self._folder.mark_unended(step)

    def _follow_tail(
        self, frame: FrameType, loop: Loop, step: int, is_written: bool, is_noted: bool
    ) -> None:
        script, takes_snapshot = self._script, is_noted and self._tails_do_work
        assert script is not None

        def finish(ending: Ending, has_changed: bool) -> None:
            if ending is Ending.NEXT_TURN and (is_written or takes_snapshot):
                mine = Vote(is_due=is_written and has_changed)
                if self._agree_again(step, mine, takes_snapshot).is_due:
                    self._write(step)
                    self.wait()
            if ending is not Ending.RAISED:
                self._folder.mark_ended(step)

        doubt = partial(self._doubt, step, is_written)
        has_trained = script.watch_for_backward()
        script.tails.begin(frame, loop, is_written, is_noted, has_trained, doubt, finish)

    # ---- Leaving ----

    def _resize_to(self, replicas: int | None) -> None:
        self._next_size, self._last_steps = replicas, []

    def _leave(self, step: int, vote: Vote) -> None:
        """Any others that the job resumes from get the rest of this step to save too."""
        self._last_steps.append(step)
        savers = [
            each for each in self._local.checkpointers if each._role.saves or self._saves == 1
        ]
        others = [each for each in savers if each._is_resumed_from and each is not self]
        is_ready = len(self._last_steps) > 1 or all(step in each._last_steps for each in others)
        # One that was dropped may linger on some replicas only, so all go by the same answer.
        if not any(self._group.all_gather(is_ready, "Checkpointer.save(), leaving").values()):
            return
        if tail := Tail.current():
            tail.then = partial(self._exit, step, vote)
        else:
            self._exit(step, vote)

    def _exit(self, step: int, vote: Vote) -> None:
        if self._group.rank == 0 and vote.is_last:
            how = self._notice.signal.name
            log.warning("shoal: saved step %d after %s. Run again to resume.", step, how)
        elif self._group.rank == 0:
            log.warning("shoal: saved step %d, to go on at size %d.", step, self._next_size)
        if vote.is_last:
            self._notice.exit()
        raise SystemExit(preemption.EXIT_CODE)

    # ---- Writing ----

    def _claim(self, is_together: bool) -> None:
        """Find out now, and not at the first step that is due, whether this job can save here."""
        self._role.begin_saving()
        if is_together:
            self._refuse_foreign_shards()
            self._await_writes(self._group, "Checkpointer.save()")
            timeout = self._local.store.timeout
            self._writer = Writer(self._folder, self._background, self._group, timeout)
            lack = self._script.unsaved if self._script else str
            self._rescue = Rescue(self._entries, self._local, self._folder, lack)
        elif not self._role.saves and self._group.rank == 0:  # It does not wait for the others.
            self._folder.hold()
        self._role.saves = True
        if self._role.may_be_resumed_from:
            continuity.begin_saving(str(self._folder.path), self._everyone.rank)

    @timed("saving", "a checkpoint")
    def _write(self, step: int) -> None:
        group, writer, replay = self._group, self._writer, self._role.replay(step)
        assert writer is not None
        self.wait()
        for replica in self._local.replicas:
            replica.step.samples.catch_up()
        self._local.workers.settle()  # No step that fails a check may be saved.
        self._refuse_foreign_shards()
        if self._script is not None:
            self._script.companions = self._companions()
            self._script.adopt(group, calling_frame())
        self._folder.begun, self._overdue = step, 0
        self._local.for_each(lambda _: None)  # Copies take up what has changed outside `run`.
        writer.write(step, self._entries, replay, group)
        self._role.wrote(step)
        self._unnoted_step = step
        if self._background is None:
            self.wait()

    def _await_writes(self, group: CheckpointGroup, call: str) -> None:
        timeout = self._local.store.timeout
        group.run_on_all(lambda: await_writes(self._folder, timeout), f"{call}, waiting")

    def _close(self) -> None:
        """The strategy is closing, so this can never save again."""
        self._notice.close()
        if self._script is not None:
            self._script.close()
        if self._rescue is not None:
            self._rescue.stand_down()
        await_writes(self._folder, self._local.store.timeout)
        self._folder.release()

    def _refuse_foreign_shards(self) -> None:
        for entry in self._entries:
            entry.refuse_foreign_shards()

    def _require_outside_run(self) -> None:
        self._local.require_whole_process("Checkpointer")


def _check_arguments(strategy: object, folder: object, objects: dict[str, Any]) -> None:
    example = "`shoal.Checkpointer(strategy, 'checkpoints', model=model, optimizer=optimizer)`"
    if not isinstance(strategy, Strategy) or not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"A Checkpointer takes the strategy and then a folder: {example}.")
    if not objects:
        raise ValueError(f"Name what is to be saved: {example}.")
    for name in objects:
        if not name.isidentifier():
            raise ValueError(f"{name!r} cannot name a file. Use letters, digits and underscores.")
