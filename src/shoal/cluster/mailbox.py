"""The file by which `shoal run` and one generation of its workers on a host leave each other word.

A file outlasts the process that wrote it, and needs no thread to listen for it. Each note has a
place of its own there and one writer, so nobody takes a lock, which a hung worker could keep. The
space between notes is never written, and takes no memory.
"""

import json
import os
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, final

from shoal.base import environment

_NOTES = ("slots", "lost", "earlier", "seed", "checkpointer", "rescue", "size", "saves")
_NOTE_BYTES = 1 << 16
_READINGS = 10  # A note's checksum is wrong for the moment in which it is being replaced.
_MOST_FOLDERS = 100  # Only the latest are remembered, so that they fit in a note.

# The last step in each folder that the job would resume from, in the order of their first use.
Saves = dict[str, int | None]


class RescueReport(NamedTuple):
    """What a worker can do, or has done, about its last step if another replica is lost."""

    is_pending: bool = False  # It has a step to save, so the launcher is to wait.
    step: int = -1  # The one that it has saved.
    text: str = ""  # How that went, or why it will not try.
    is_writing: bool = False


@final
class Mailbox:
    def __init__(self, path: Path) -> None:
        self.path = path

    @staticmethod
    def of_launcher() -> "Mailbox | None":
        """None unless `shoal run` or `shoal.launch` started this process."""
        path = environment.mailbox()
        return Mailbox(Path(path)) if path else None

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

    def tell_earlier_saves(self, saves: Saves) -> None:
        self._write("earlier", list(saves.items())[-_MOST_FOLDERS:])

    def earlier_saves(self) -> Saves:
        """Those of this host's earlier generations."""
        return dict(self._read("earlier", ()))

    # ---- From either ----

    def tell_seed(self, seed: int | None) -> None:
        self._write("seed", seed)  # All workers write this one, with the same bytes.

    def seed(self) -> int | None:
        """That of the earlier job which this one resumes, once workers have had to ask for it."""
        seed: int | None = self._read("seed", None)
        return seed

    # ---- From the workers ----

    def tell_of_checkpointer(self) -> None:
        """The script may ask for another size, so the launcher is to be ready to start it again."""
        self._write("checkpointer", True)  # All workers write this one, with the same bytes.

    def has_checkpointer(self) -> bool:
        return bool(self._read("checkpointer", False))

    def tell_rescue(self, rank: int, report: RescueReport) -> None:
        self._write("rescue", report, rank)

    def rescue(self, rank: int) -> RescueReport:
        return RescueReport(*self._read("rescue", (), rank))

    def tell_next_size(self, rank: int, replicas: int) -> None:
        self._write("size", replicas, rank)

    def next_size(self, rank: int) -> int:
        """How many replicas that worker has asked for; or 0."""
        return int(self._read("size", 0, rank))

    def tell_saves(self, rank: int, saves: Saves) -> None:
        self._write("saves", list(saves.items())[-_MOST_FOLDERS:], rank)

    def saves(self, ranks: Collection[int]) -> Saves:
        """The earlier saves, and after them those of these workers."""
        found = self.earlier_saves()
        for rank in ranks:
            for folder, step in self._read("saves", (), rank):
                known = [each for each in (step, found.get(folder)) if each is not None]
                found[folder] = max(known, default=None)
        return found

    def _write(self, name: str, value: object, rank: int = 0) -> None:
        text = json.dumps(value).encode()
        note = b"%08x%s\n" % (zlib.crc32(text), text)
        with suppress(OSError), open(self.path, "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), note[:_NOTE_BYTES], _offset(name, rank))

    def _read(self, name: str, default: object, rank: int = 0) -> Any:
        with suppress(OSError), open(self.path, "rb", buffering=0) as file:
            for _ in range(_READINGS):
                note = os.pread(file.fileno(), _NOTE_BYTES, _offset(name, rank))
                if note[:1] in (b"", b"\0"):  # It has never been written.
                    break
                text = note[8 : note.find(b"\n")]
                if note[:8] == b"%08x" % zlib.crc32(text):
                    return json.loads(text)
        return default


def _offset(name: str, rank: int) -> int:
    return (rank * len(_NOTES) + _NOTES.index(name)) * _NOTE_BYTES
