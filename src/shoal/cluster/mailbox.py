"""The file by which `shoal run` and one generation of its workers on a host leave each other word.

A file outlasts the process that wrote it, and needs no thread to listen for it. Each note has a
place of its own there and one writer, so nobody takes a lock, which a hung worker could keep. The
space between notes is never written, and takes no memory.

A worker loads this before its script, so it imports nothing of Shoal's.
"""

import json
import os
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast, final

_NOTES = (
    # One of each, from the launcher. All workers may write the last two, with the same bytes.
    *("slots", "lost", "earlier", "seed", "checkpointer"),
    # One of each for every process, at its *seat*. A worker's is its rank.
    *("rescue", "size", "saves", "failure", "imports"),
)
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
class Mailbox(NamedTuple):
    path: Path

    @staticmethod
    def of_launcher() -> "Mailbox | None":
        """None unless `shoal run` or `shoal.launch` started this process."""
        path = os.environ.get("SHOAL_MAILBOX", "").strip()
        return Mailbox(Path(path)) if path else None

    def write(self, name: str, value: object, seat: int = 0) -> bool:
        """Replace a note. False, with nothing changed, if it is too long or the file is gone."""
        text = json.dumps(value).encode()
        note = b"%08x%s\n" % (zlib.crc32(text), text)
        if len(note) <= _NOTE_BYTES:
            with suppress(OSError), open(self.path, "r+b", buffering=0) as file:
                return os.pwrite(file.fileno(), note, _offset(name, seat)) == len(note)
        return False

    def read(self, name: str, seat: int = 0) -> Any:
        """A note's value; None if it has never been written."""
        with suppress(OSError), open(self.path, "rb", buffering=0) as file:
            for _ in range(_READINGS):
                note = os.pread(file.fileno(), _NOTE_BYTES, _offset(name, seat))
                if note[:1] in (b"", b"\0"):
                    break
                text = note[8 : note.find(b"\n")]
                if note[:8] == b"%08x" % zlib.crc32(text):
                    return json.loads(text)
        return None

    def slots(self) -> int | None:
        """The most replicas that the job's hosts take; None if no list limits them."""
        return cast(int | None, self.read("slots"))

    def tell_lost(self, ranks: Collection[int]) -> None:
        """The launcher has given up on these replicas, whose connections may still seem open."""
        self.write("lost", sorted(ranks))

    def tell_seed(self, seed: int | None) -> None:
        self.write("seed", seed)

    def seed(self) -> int | None:
        """That of the earlier job which this one resumes, once workers have had to ask for it."""
        return cast(int | None, self.read("seed"))

    def tell_of_checkpointer(self) -> None:
        """The script may ask for another size, so the launcher is to be ready to start it again."""
        self.write("checkpointer", True)

    def tell_next_size(self, rank: int, replicas: int) -> None:
        self.write("size", replicas, rank)

    def tell_rescue(self, rank: int, report: RescueReport) -> None:
        self.write("rescue", report, rank)

    def rescue(self, rank: int) -> RescueReport:
        return RescueReport(*self.read("rescue", rank) or ())

    def tell_saves(self, rank: int, saves: Saves) -> None:
        self.write("saves", list(saves.items())[-_MOST_FOLDERS:], rank)

    def earlier_saves(self) -> Saves:
        """Those of this host's earlier generations."""
        return dict(self.read("earlier") or ())

    def bequest(self, ranks: Collection[int]) -> dict[str, object]:
        """The notes that the next generation starts with: the seed, and all saves so far."""
        saves = self.earlier_saves()
        for rank in ranks:
            for folder, step in self.read("saves", rank) or ():
                known = [each for each in (step, saves.get(folder)) if each is not None]
                saves[folder] = max(known, default=None)
        return {"seed": self.seed(), "earlier": list(saves.items())[-_MOST_FOLDERS:]}


def _offset(name: str, seat: int) -> int:
    return (seat * len(_NOTES) + _NOTES.index(name)) * _NOTE_BYTES
