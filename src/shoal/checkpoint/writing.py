"""A checkpointer's hold on its folder: claiming it, writing a step, and waiting for the disk."""

from collections.abc import Callable, Sequence
from typing import final

from shoal.base.timeline import timed
from shoal.checkpoint import continuity
from shoal.checkpoint.background import BackgroundWriter, await_writes
from shoal.checkpoint.entries import Entry, refuse_foreign_shards
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.group import CheckpointGroup, Team
from shoal.checkpoint.rescue.survivors import Rescue
from shoal.checkpoint.roles import Role
from shoal.checkpoint.save import Writer
from shoal.checkpoint.script.script import Script
from shoal.checkpoint.script.variables import calling_frame


@final
class Saver:
    """One checkpointer's. Every process calls the same methods."""

    def __init__(
        self,
        folder: Folder,
        entries: Sequence[Entry],
        role: Role,
        script: Script | None,
        team: Team,
        background: bool,
    ) -> None:
        self._folder, self._entries, self._role, self._script = folder, entries, role, script
        self._team, self._local, self._timeout = team, team.local, team.local.store.timeout
        self._background = BackgroundWriter(folder, self._timeout) if background else None
        self._writer: Writer | None = None  # Until the folder is claimed.
        self.rescue: Rescue | None = None  # Likewise.
        self._unnoted_step: int | None = None  # Written, but perhaps not yet whole.

    @property
    def has_claimed(self) -> bool:
        return self._writer is not None

    @property
    def has_failed(self) -> bool:
        """Whether a background write has, which `wait` is yet to raise."""
        return self._background is not None and self._background.failure is not None

    @property
    def can_rescue(self) -> bool:
        return self.rescue is not None and self.rescue.is_possible

    def claim(self, is_together: bool) -> None:
        """Find out now, and not at the first step that is due, whether this job can save here."""
        group = self._team.group
        self._role.begin_saving()
        if is_together:
            self.make_ready(group, "Checkpointer.save()")
            self._writer = Writer(self._folder, self._background, group, self._timeout)
            lack = self._script.unsaved if self._script else str
            self.rescue = Rescue(self._entries, self._local, self._folder, lack)
        elif not self._role.saves and group.rank == 0:  # It does not wait for the others.
            self._folder.hold()
        self._role.saves = True
        if self._role.may_be_resumed_from:
            continuity.begin_saving(str(self._folder.path), group.rank)

    def make_ready(self, group: CheckpointGroup, call: str) -> None:
        """Check the objects, and wait for whatever any checkpointer is writing to this folder."""
        refuse_foreign_shards(self._entries)
        group.run_on_all(lambda: await_writes(self._folder, self._timeout), f"{call}, waiting")

    @timed("saving", "a checkpoint")
    def write(self, step: int, on_begin: Callable[[], None]) -> None:
        """`on_begin` is called once the last write has ended well, and this step may be saved."""
        group, writer, replay = self._team.group, self._writer, self._role.replay(step)
        assert writer is not None
        self.wait()
        for replica in self._local.replicas:
            replica.step.samples.catch_up()
        self._local.workers.settle()  # No step that fails a check may be saved.
        refuse_foreign_shards(self._entries)
        if self._script is not None:
            self._script.companions = self._role.companions()
            self._script.adopt(group, calling_frame())
        self._folder.begun = step
        on_begin()
        self._local.for_each(lambda _: None)  # Copies take up what has changed outside `run`.
        writer.write(step, self._entries, replay, group)
        self._role.wrote(step)
        self._unnoted_step = step
        if self._background is None:
            self.wait()

    def wait(self) -> None:
        if self._background is not None:
            self._team.group.run_on_all(self._background.wait, "Checkpointer.wait()")
        if (step := self._unnoted_step) is not None:
            self._unnoted_step = None
            continuity.note_saved(str(self._folder.path), step, self._local.workers.rank)

    def mark_unended(self, step: int) -> None:
        if self._writer is not None and self._writer.commits:
            self._folder.mark_unended(step)

    def mark_ended(self, step: int) -> None:
        self._folder.mark_ended(step)

    def stand_down(self) -> None:
        """Survivors are to write nothing, until the next snapshot."""
        if self.rescue is not None:
            self.rescue.stand_down()

    def close(self) -> None:
        self.stand_down()
        await_writes(self._folder, self._timeout)
        self._folder.release()
