"""The files by which `shoal run` and one generation of its workers on a host leave each other word.

A file outlasts the process that wrote it, and needs no thread to listen for it.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, final

from shoal.base import environment


class RescueReport(NamedTuple):
    """What a worker can do, or has done, about its last step if another replica is lost."""

    is_pending: bool = False  # It has a step to save, so the launcher is to wait.
    step: int = -1  # The one that it has saved.
    text: str = ""  # How that went, or why it will not try.
    is_writing: bool = False


@final
class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    def of_launcher() -> "Mailbox | None":
        """None unless `shoal run` or `shoal.launch` started this process."""
        folder = environment.mailbox()
        return Mailbox(Path(folder)) if folder else None

    # ---- From the launcher ----

    def tell_slots(self, slots: int | None) -> None:
        self._write("slots", slots)

    def slots(self) -> int | None:
        """The most replicas that the job's hosts take; None if no list limits them."""
        slots: int | None = self._read("slots", None)
        return slots

    def tell_lost(self, ranks: Collection[int]) -> None:
        self._write("lost", sorted(ranks))

    def lost(self) -> set[int]:
        """The replicas that the launcher has given up on. Their connections may still seem open."""
        return set(self._read("lost", ()))

    # ---- From the workers ----

    def tell_of_checkpointer(self) -> None:
        """The script may ask for another size, so the launcher is to be ready to start it again."""
        with suppress(OSError):
            (self.folder / "checkpointer").touch()

    def has_checkpointer(self) -> bool:
        return (self.folder / "checkpointer").exists()

    def tell_rescue(self, rank: int, report: RescueReport) -> None:
        with suppress(OSError):  # Training is not to fail for want of it.
            self._write(f"rescue-{rank}", report)

    def rescue(self, rank: int) -> RescueReport:
        return RescueReport(*self._read(f"rescue-{rank}", ()))

    def tell_next_size(self, rank: int, replicas: int) -> None:
        self._write(f"size-{rank}", replicas)

    def next_size(self, rank: int) -> int:
        """How many replicas that worker has asked for; or 0."""
        return int(self._read(f"size-{rank}", 0))

    def _write(self, name: str, value: object) -> None:
        (part := self.folder / f"{name}.part").write_text(json.dumps(value))
        part.replace(self.folder / name)

    def _read(self, name: str, default: object) -> Any:
        try:
            return json.loads((self.folder / name).read_text())
        except FileNotFoundError:
            return default
