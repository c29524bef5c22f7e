"""When a job saves: at steps that are due, and at one that all agree on after SIGTERM."""

import logging
import math
import os
import secrets
import time
from contextlib import suppress
from functools import partial
from typing import Any, final

from shoal.base import compat
from shoal.base.arguments import require_whole_number
from shoal.base.errors import CheckpointError, MismatchError, contrast, warn_on_chief
from shoal.base.timeline import timed
from shoal.checkpoint import restoring, saving, strays
from shoal.checkpoint.background import BackgroundWriter, await_writes
from shoal.checkpoint.entries import entries_for
from shoal.checkpoint.entries.prepared import ModelEntry
from shoal.checkpoint.folder import Folder, Replay
from shoal.checkpoint.group import CheckpointGroup, SurvivorGroup
from shoal.checkpoint.locating import locate
from shoal.checkpoint.writer import Writer
from shoal.cluster import preemption
from shoal.groups.background import Handle
from shoal.strategies.strategy import Strategy

log = logging.getLogger("shoal")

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
        timeout = local.store.timeout
        self._background = BackgroundWriter(self._folder, timeout) if background else None
        self._survivors = SurvivorGroup(local.workers, local.replicas[0], self._key)
        self._writer: Writer | None = None  # Until the folder is claimed.
        self._has_saved = False  # Whether `save` has been called, be it due or not.
        self._resumed_from: int | None = None  # Also 0, after a run that died before it wrote.
        self._restored_at = self._wrote_at = -math.inf
        self._notice = preemption.Notice()
        self._paces: set[bool] = set()  # Whether each of its prepared models is asynchronous.
        self._stop_step: int | None = None
        self._polled_at = 0.0
        self._has_news = Handle.of(False)  # On GPUs: whether any replica has had to be heard.
        local.checkpointers.add(self)

    @compat.eager
    def restore(self) -> int:
        """Load the newest whole checkpoint, and return its step; or 0 if there is none.

        A damaged one is reported and passed over. Raises `CheckpointError`, with no object
        changed, if all are damaged, or the checkpoint does not fit or has a newer format.
        """
        self.wait()
        self._refuse_foreign_shards()
        self._await_writes(self._everyone)
        step = restoring.restore(self._folder, self._entries, self._everyone)
        self._restored_at = time.monotonic()
        self._resumed_from = 0 if step is None and self._folder.exists() else step
        self._warn_of_strays(step)
        if step is not None and self._has_optimizer and self._everyone.rank == 0:
            self._report_other_writer(step)
        return step or 0

    @compat.eager
    def save(self, step: int, *, force: bool = False) -> None:
        """Call this last in each step, with the number of steps done. It writes if that is due.

        With `force` it writes, and waits for the disk. Once any replica has had SIGTERM or SIGUSR1,
        all write one step and raise `SystemExit(143)`. Raises `CheckpointError` if a write fails;
        and at the first call, due or not, if the folder is unwritable or another job saves there.
        """
        self._require_outside_run()
        step = require_whole_number("`step`", step, 0)
        # Of several checkpointers, the one with the most entries handles SIGTERM.
        self._notice.claim = len(self._entries)
        is_due, is_last = self._agree(step, bool(force) or step % self._every == 0)
        if self._writer is None:
            self._claim(is_together=is_due or is_last or not self._is_independent)
        if is_due or is_last:
            self._write(step)
        if force or is_last:
            self.wait()
        if is_last:
            if self._group.rank == 0:
                how = self._notice.signal.name
                log.warning("shoal: saved step %d after %s. Run again to resume.", step, how)
            self._notice.exit()

    def wait(self) -> None:
        """Return once the latest save is on every disk. Raises `CheckpointError` if it failed."""
        self._require_outside_run()
        if self._background is not None:
            self._group.run_on_all(self._background.wait, "Checkpointer.wait()")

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

    def _agree(self, step: int, is_due: bool) -> tuple[bool, bool]:
        """Whether to write now, and whether to exit afterwards.

        Asynchronous replicas communicate only when a save is due or a stop was requested. To stop,
        those that are behind catch up with the one in front, which waits.
        """
        has_failed = self._background is not None and self._background.failure is not None
        if self._is_independent:
            if self._stop_step is not None and step < self._stop_step:
                return False, False
            if not (self._is_stop_requested() or is_due or self._stop_step is not None):
                return False, False
            if servers := self._local.servers:
                servers.mark_idle()
        elif self._local.workers.on_nccl and self._is_quiet(step, is_due, has_failed):
            return False, False
        while True:
            gathered = self._group.all_gather(
                [step, is_due, self._is_ready_to_stop(), has_failed], _SAVE
            )
            steps, due, stopping, failed = zip(*gathered.values(), strict=True)
            if len(set(steps)) == 1:
                return any(due) or any(failed), any(stopping)
            if not (self._is_independent and any(stopping)):
                raise MismatchError(_OTHER_STEPS.format(contrast(steps)))
            self._stop_step = max(steps)
            if step < self._stop_step:
                return False, False

    def _is_quiet(self, step: int, is_due: bool, has_failed: bool) -> bool:
        """On GPUs the host does not wait to hear of a signal or a failure. It acts a step later."""

        def judge(mine: list[Any]) -> bool:
            steps, due, news = zip(*self._everyone.all_gather(mine, _SAVE).values(), strict=True)
            if len(set(steps)) > 1:
                raise MismatchError(_OTHER_STEPS.format(contrast(steps)))
            if len(set(due)) > 1:
                raise MismatchError(_OTHER_FORCE.format(step, contrast(due)))
            return any(news)

        if self._has_news.wait():
            return False
        mine = [step, is_due, self._notice.is_given or has_failed]
        self._has_news = self._local.workers.post(partial(judge, mine))
        return not is_due

    def _is_ready_to_stop(self) -> bool:
        """Gradients are not saved, so an accumulation may finish its step if time allows."""
        notice, progress = self._notice, self._local.replicas[0].progress
        can_wait = progress.is_accumulating and self._has_optimizer and not self._is_independent
        return notice.is_given and (notice.is_pressing or not can_wait)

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

    def _claim(self, is_together: bool) -> None:
        """Find out now, and not at the first step that is due, whether this job can save here."""
        if is_together:
            self._refuse_foreign_shards()
            self._await_writes(self._group)
            timeout = self._local.store.timeout
            self._writer = Writer(self._folder, self._background, self._group, timeout)
        elif not self._has_saved and self._group.rank == 0:  # It does not wait for the others.
            self._folder.hold()
        if not self._has_saved:
            for leader in self._leaders():
                with suppress(OSError, CheckpointError):  # It shows a restart that a run had begun.
                    leader._folder.make()
        self._has_saved = True

    @timed("saving", "a checkpoint")
    def _write(self, step: int) -> None:
        group, writer, replay = self._group, self._writer, self._replay(step)
        assert writer is not None
        self.wait()
        self._local.workers.settle()  # No step that fails a check may be saved.
        self._refuse_foreign_shards()
        if self._wrote_at == -math.inf:
            self._warn_of_unsaved_data()
        self._warn_of_a_shared_folder()
        self._local.for_each(lambda _: None)  # Copies take up what has changed outside `run`.
        checkpoint, divided = saving.collect(step, self._entries, group, writer.commits)
        if divided is None:
            writer.write(checkpoint, replay, group)
        else:
            writer.write_sharded(step, checkpoint, divided, replay, group)
        self._wrote_at = time.monotonic()

    def _await_writes(self, group: CheckpointGroup) -> None:
        timeout = self._local.store.timeout
        group.run_on_all(lambda: await_writes(self._folder, timeout), "Checkpointer, waiting")

    def _leaders(self) -> list["Checkpointer"]:
        """Those that have restored some of its objects from another folder, since it last wrote."""
        return [
            other
            for other in self._local.checkpointers
            if other._restored_at > self._wrote_at
            and other._folder.path != self._folder.path
            and other._has_optimizer >= self._has_optimizer
            and not set(map(id, other._objects)).isdisjoint(map(id, self._objects))
        ]

    def _replay(self, step: int) -> Replay:
        """A job that resumes takes some steps again, which one for the best model has seen before.

        Only if the job saves where it resumed from is it surely the same run, and not one that
        starts from another's weights.
        """
        replay = Replay.REFUSE
        for leader in self._leaders():
            start = leader._resumed_from
            if start is not None and (step >= start or leader._has_optimizer > self._has_optimizer):
                if start and leader._has_saved:
                    return Replay.DELETE
                replay = Replay.SET_ASIDE
        return replay

    def _warn_of_strays(self, step: int | None) -> None:
        names = {entry.name for entry in self._entries}
        others = {other._folder.path for other in self._local.checkpointers}
        own = list(map(str, strays.find(self._folder, names, step, others)))
        found = next(
            filter(None, self._everyone.all_gather(own, "Checkpointer.restore()").values()), None
        )
        if found:
            outcome = "starts afresh" if step is None else f"resumes from step {step}"
            more = f" and {len(found) - 1} more" if len(found) > 1 else ""
            warn_on_chief(
                f"The job {outcome}, though it found {found[0]}{more}. `restore` reads only "
                f"folders named like `step-000000120`, directly in {self._folder.path}. Move or "
                "rename a checkpoint to resume from it, or move it out of there.",
                self._everyone.rank,
            )

    def _report_other_writer(self, step: int) -> None:
        if writer := self._folder.path.other_writer():
            log.warning(
                "shoal: restored step %d of another job (%s), which is still saving to %s.",
                step,
                writer,
                self._folder.path,
            )

    def _warn_of_a_shared_folder(self) -> None:
        """Checkpointers may follow one another in a folder, but unlike ones may not take turns."""
        names = {entry.name for entry in self._entries}
        for other in self._local.checkpointers:
            is_between = -math.inf < self._wrote_at < other._wrote_at
            is_unlike = names != {entry.name for entry in other._entries}
            is_here = other._folder.path == self._folder.path
            if is_between and is_unlike and is_here:
                warn_on_chief(
                    f"Two checkpointers save different objects to {self._folder.path}, so each "
                    "prunes the other's steps, and `restore` may find the wrong one's. Give each "
                    "a folder of its own.",
                    self._everyone.rank,
                )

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
