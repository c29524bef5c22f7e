"""Which processes write a checkpoint's files, and in what order."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import TypeVar, final

from shoal.checkpoint import gathering
from shoal.checkpoint.background import BackgroundWriter, await_writes
from shoal.checkpoint.files import Checkpoint
from shoal.checkpoint.folder import Folder, Replay
from shoal.checkpoint.gathering import Divided
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.parts import Part, Receipts

T = TypeVar("T")

_CALL = "Checkpointer.save(), writing"


@final
class Writer:
    """One process's role in filling its folder. Every process calls the same methods.

    Each folder gets a whole checkpoint, so that the job can go on without any one disk. The first
    of the processes that share a folder locks it and commits each step. The others write only
    their part of a sharded job's files.
    """

    def __init__(
        self,
        folder: Folder,
        background: BackgroundWriter | None,
        group: CheckpointGroup,
        timeout: float,
    ) -> None:
        self._folder = folder
        self._background = background
        self._timeout = timeout
        self._sharers = _claim(folder, group)
        self.commits = self._sharers[0] == group.rank

    def write(self, checkpoint: Checkpoint | None, replay: Replay, group: CheckpointGroup) -> None:
        """Save a job that has no shards. Only a process that `commits` has its `checkpoint`."""

        def write() -> None:
            if checkpoint is not None:
                self._admit(checkpoint.step, replay)
                self._run(partial(self._folder.add, self._lasting(checkpoint), replay))

        group.run_on_all(write, _CALL)

    def write_sharded(
        self,
        step: int,
        checkpoint: Checkpoint | None,
        divided: Divided,
        replay: Replay,
        group: CheckpointGroup,
    ) -> None:
        folder, sharers, size = self._folder, self._sharers, len(group.members)
        planned = divided.files(lanes=size)
        own = [file for file in planned if sharers[file.lane % len(sharers)] == group.rank]
        # With several folders, a copy of its files would be far more than a replica's share of
        # the state. They then go to the operating system at once, and only the flush is put off.
        holder = self._background if len(sharers) == size else None
        memory = holder.reserve(sum(file.nbytes for file in own)) if holder else None

        def begin() -> str | None:
            if not self.commits:
                return None
            self._admit(step, replay)
            path = folder.begin(step)
            on_failure.callback(folder.abandon, path)
            return path.name

        def open_part() -> Part:
            try:
                return on_failure.enter_context(closing(Part(path, group.rank, own, memory)))
            except OSError as error:
                raise folder.unsaved(step, error) from None

        with ExitStack() as on_failure:
            path = folder.path / group.all_gather(group.run_on_all(begin, _CALL), _CALL)[sharers[0]]
            part = group.run_on_all(open_part, _CALL)
            receipts = Receipts(path, sharers, self._timeout) if self.commits else None
            gathering.gather(divided, planned, part, group)
            lasting = checkpoint and self._lasting(checkpoint)
            on_failure.pop_all()

        def commit() -> None:
            if lasting and receipts:
                folder.add(lasting, replay, path, receipts.collect)

        def finish() -> None:
            part.finish()
            commit()

        if self._background:
            group.run_on_all(partial(self._background.start, finish), _CALL)
        else:
            with ExitStack() as on_failure:
                if self.commits:
                    on_failure.callback(folder.abandon, path)
                group.run_on_all(part.finish, _CALL)  # This notices a death, as receipts may not.
                on_failure.pop_all()
            group.run_on_all(commit, _CALL)

    def _admit(self, step: int, replay: Replay) -> None:
        await_writes(self._folder, self._timeout)
        self._folder.admit(step, replay)

    def _lasting(self, checkpoint: Checkpoint) -> Checkpoint:
        return self._background.copy(checkpoint) if self._background else checkpoint

    def _run(self, write: Callable[[], None]) -> None:
        return self._background.start(write) if self._background else write()


def _claim(folder: Folder, group: CheckpointGroup) -> list[int]:
    """The processes that share this one's folder. The first of them locks it."""

    def run_on_all(work: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return work()
            except OSError as error:
                raise folder.unwritable(error) from None

        return group.run_on_all(attempt, _CALL)

    def mark() -> None:
        folder.make()
        folder.marker(group.rank).write_bytes(b"")

    def find_first() -> int:
        earlier = (rank for rank in range(group.rank) if folder.marker(rank).exists())
        return next(earlier, group.rank)

    run_on_all(mark)
    first = run_on_all(find_first)
    firsts = group.all_gather(first, _CALL)
    run_on_all(folder.marker(group.rank).unlink)
    group.run_on_all(lambda: folder.hold() if first == group.rank else None, _CALL)
    return sorted({first} | {rank for rank, theirs in firsts.items() if theirs == first})
