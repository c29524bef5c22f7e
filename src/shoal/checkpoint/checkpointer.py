"""When a job saves: at steps that are due, before it stops or resizes, and after a death."""

import itertools
import logging
import math
import os
import secrets
import time
from contextlib import ExitStack
from typing import Any, final

from shoal.base import compat
from shoal.base.arguments import require_whole_number
from shoal.base.errors import MismatchError, contrast
from shoal.base.timeline import timed
from shoal.checkpoint import continuity, restoring, saving, strays
from shoal.checkpoint.agreement import Agreement, Enclosure, Verdict
from shoal.checkpoint.background import BackgroundWriter, await_writes
from shoal.checkpoint.entries import entries_for
from shoal.checkpoint.entries.prepared import ModelEntry
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.group import CheckpointGroup, SurvivorGroup
from shoal.checkpoint.locating import locate
from shoal.checkpoint.ownership import Ownership, folders_in_use
from shoal.checkpoint.rescue import Rescue
from shoal.checkpoint.writer import Writer
from shoal.cluster import preemption
from shoal.cluster.mailbox import Mailbox
from shoal.strategies.strategy import Strategy

log = logging.getLogger("shoal")

_numbers = itertools.count()


@final
class Checkpointer:
    """Saves a job, so that it resumes as if it had never stopped.

    Every process makes the same one, after `prepare`, and calls its methods outside `run`. A
    checkpoint also holds each replica's random state and each model's algorithm's state.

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
        self._objects = list(objects.values())
        self._has_optimizer = any(entry.kind == "optimizer" for entry in self._entries)
        self._everyone = CheckpointGroup(local.workers)
        settings = f"every={every}, background={background}, objects {sorted(objects)}"
        gathered = self._everyone.all_gather([settings, secrets.token_hex(4)], "Checkpointer()")
        if len({theirs for theirs, _ in gathered.values()}) > 1:
            found = contrast(theirs for theirs, _ in gathered.values())
            raise MismatchError(f"Replicas made different checkpointers: {found}. Make the same.")
        self._key = f"shoal/checkpoints/{gathered[0][1]}"
        self._folder = Folder(location, keep, gathered[0][1])
        self._ownership = Ownership(self._folder, objects, self._has_optimizer)
        timeout = local.store.timeout
        self._background = BackgroundWriter(self._folder, timeout) if background else None
        self._survivors = SurvivorGroup(local.workers, local.replicas[0], self._key)
        self._writer: Writer | None = None  # Until the folder is claimed.
        self._rescue: Rescue | None = None  # Likewise.
        self._has_saved = False  # Whether `save` has been called, be it due or not.
        self._restored_at = self._wrote_at = -math.inf
        self._unnoted_step: int | None = None  # Written, but perhaps not yet whole.
        self._notice = preemption.Notice()
        self._paces: set[bool] = set()  # Whether each of its prepared models is asynchronous.
        self._agreement = Agreement(local, self._notice, self._key, self._has_optimizer)
        self._number = next(_numbers)
        self._next_size: int | None = None  # What `strategy.resize` has asked for.
        self._has_saved_to_resize = False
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
        names = {entry.name for entry in self._entries}
        strays.refuse(self._folder, names, folders_in_use(), self._everyone)
        step = restoring.restore(self._folder, self._entries, self._everyone)
        self._restored_at = time.monotonic()
        continuity.note_restored(str(self._folder.path), step)
        self._ownership.restored(step)
        return step or 0

    @compat.eager
    def save(self, step: int, *, force: bool = False) -> None:
        """Call this last in each step, with the number of steps done. It writes if that is due.

        With `force` it writes, and waits for the disk. Once any replica has had SIGTERM or SIGUSR1,
        or after `strategy.resize`, all write one step and raise `SystemExit(143)`. If a replica
        dies, the others write the last step that was given to this, due or not.

        Raises `CheckpointError` if a write fails; and at the first call, due or not, if the folder
        is unwritable, another job saves there, or it holds another run's steps.
        """
        self._require_outside_run()
        step = require_whole_number("`step`", step, 0)
        # Of several checkpointers, the one with the most entries handles SIGTERM.
        self._notice.claim = len(self._entries)
        if self._writer is None and not self._is_independent:
            self._claim(is_together=True)
        is_mid_step = self._local.replicas[0].progress.is_accumulating and self._has_optimizer
        next_size = None if is_mid_step else self._size_to_save_for
        force = bool(force or next_size)
        is_due, is_last = self._agree(step, force or step % self._every == 0)
        if self._writer is None:
            self._claim(is_together=is_due or is_last)
        if is_due or is_last:
            self._write(step)
        if force or is_last:
            self.wait()
        # A snapshot from before the first step would keep the weights from moving to shared memory.
        if self._rescue is not None and (force or is_last or step == 0):
            self._rescue.stand_down()
        if is_last:
            if self._group.rank == 0:
                how = self._notice.signal.name
                log.warning("shoal: saved step %d after %s. Run again to resume.", step, how)
            self._notice.exit()
        if next_size:
            self._leave_to_resize(step, next_size)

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
    def _is_main(self) -> bool:
        """Whether it outranks all that share an object with it, such as one for the best model."""
        return len(self._local.checkpointers) == 1 or all(
            other._rank <= self._rank or not self._shares_objects_with(other)
            for other in self._local.checkpointers
        )

    @property
    def _rank(self) -> tuple[float, ...]:
        """Among equals, one that only loads a start, or served an earlier phase, comes second."""
        is_in_use = self._has_restored and self._has_saved
        return len(self._entries), is_in_use, self._restored_at, -self._number

    @property
    def _has_restored(self) -> bool:
        return self._restored_at > -math.inf

    @property
    def _is_resumed_from(self) -> bool:
        return self._has_restored and self._is_main

    @property
    def _size_to_save_for(self) -> int | None:
        return self._next_size if self._next_size and self._is_resumed_from else None

    def _shares_objects_with(self, other: "Checkpointer") -> bool:
        return not set(map(id, other._objects)).isdisjoint(map(id, self._objects))

    def _agree(self, step: int, is_due: bool) -> Verdict:
        agreement, group = self._agreement, self._group
        has_failed = self._background is not None and self._background.failure is not None
        with ExitStack() as stack:
            extra = Enclosure()
            # One that can resume no training may be for the best model, which this step is not.
            if self._rescue and (self._has_restored or self._has_optimizer) and self._is_main:
                extra = stack.enter_context(self._rescue.taking_snapshot(step, self._has_restored))
            if self._is_independent:
                return agreement.at_own_pace(group, step, is_due, has_failed)
            return agreement.in_step(group, step, is_due, has_failed, extra)

    def _resize_to(self, replicas: int | None) -> None:
        self._next_size = replicas
        self._has_saved_to_resize = False

    def _leave_to_resize(self, step: int, replicas: int) -> None:
        """Any others that the job resumes from get the rest of this step to save too."""
        is_second_time, self._has_saved_to_resize = self._has_saved_to_resize, True
        others = [each for each in self._local.checkpointers if each._size_to_save_for]
        is_ready = is_second_time or all(each._has_saved_to_resize for each in others)
        # One that was dropped may linger on some replicas only, so all go by the same answer.
        if any(self._group.all_gather(is_ready, "Checkpointer.save(), resizing").values()):
            if self._group.rank == 0:
                log.warning("shoal: saved step %d, to go on at size %d.", step, replicas)
            raise SystemExit(preemption.EXIT_CODE)

    def _claim(self, is_together: bool) -> None:
        """Find out now, and not at the first step that is due, whether this job can save here."""
        self._ownership.begin_saving()
        if is_together:
            self._refuse_foreign_shards()
            self._await_writes(self._group, "Checkpointer.save()")
            timeout = self._local.store.timeout
            self._writer = Writer(self._folder, self._background, self._group, timeout)
            self._rescue = Rescue(self._entries, self._local, self._folder)
        elif not self._has_saved and self._group.rank == 0:  # It does not wait for the others.
            self._folder.hold()
        self._has_saved = True
        if (self._has_restored or self._has_optimizer) and self._is_main:
            continuity.begin_saving(str(self._folder.path), self._everyone.rank)

    @timed("saving", "a checkpoint")
    def _write(self, step: int) -> None:
        group, writer, replay = self._group, self._writer, self._ownership.replay(step)
        assert writer is not None
        self.wait()
        for replica in self._local.replicas:
            replica.step.samples.catch_up()
        self._local.workers.settle()  # No step that fails a check may be saved.
        self._refuse_foreign_shards()
        if self._wrote_at == -math.inf:
            self._warn_of_unsaved_data()
        self._folder.begun = step
        self._local.for_each(lambda _: None)  # Copies take up what has changed outside `run`.
        checkpoint, divided = saving.collect(step, self._entries, group, writer.commits)
        if divided is None:
            writer.write(checkpoint, replay, group)
        else:
            writer.write_sharded(step, checkpoint, divided, replay, group)
        self._wrote_at = time.monotonic()
        self._ownership.wrote(step)
        self._unnoted_step = step
        if self._background is None:
            self.wait()

    def _await_writes(self, group: CheckpointGroup, call: str) -> None:
        timeout = self._local.store.timeout
        group.run_on_all(lambda: await_writes(self._folder, timeout), f"{call}, waiting")

    def _warn_of_unsaved_data(self) -> None:
        is_needed = self._has_optimizer and self._local.replicas[0].progress.has_trained_on_a_pass
        is_saved = any(entry.kind == "dataset" for entry in self._entries)
        if is_needed and not is_saved and self._group.rank == 0:
            log.warning(
                "shoal: these checkpoints lack the position in the data, so a resumed run starts "
                "from the first batch. Add what `distribute(loader)` or `distribute_dataset` "
                "returned: `batches=batches`."
            )

    def _close(self) -> None:
        """The strategy is closing, so this can never save again."""
        self._notice.close()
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
