"""Finding out who is missing from a collective, which Gloo and NCCL do not say."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from shoal.cluster.machine import Process
from shoal.cluster.signed_store import SignedStore

_ANSWER_SECONDS = 1.5


class MissingRanks:
    """A member that has waited a while checks in: it writes its round to the job's store."""

    def __init__(self, store: SignedStore, rank: int, processes: Sequence[Process]) -> None:
        self._store: SignedStore | None = store.within("rounds")
        self._rank = rank
        self._processes = processes
        self._asking: threading.Thread | None = None
        self._store.set(str(rank), "0")

    def find(self, round: int) -> tuple[list[int], dict[int, str]]:
        """Check in. Returns who has not for `round`, and what became of those known to be gone."""
        died = {r: "died" for r, process in enumerate(self._processes) if process.has_died()}
        entries = self._check_in(str(round), range(len(self._processes)))
        if not entries:  # The store is on replica 0's host, which is gone or cut off.
            remote = [r for r, process in enumerate(self._processes) if not process.is_visible]
            return list(died) or remote or [0], died
        missing = [r for r, entry in enumerate(entries) if int(entry.split()[0]) < round]
        return missing, died | {r: "left the job" for r in missing if b"left" in entries[r]}

    def leave(self, round: int) -> None:
        self._check_in(f"{round} left", ())
        self._store = None

    def _check_in(self, entry: str, wanted: Sequence[int]) -> list[bytes]:
        """The `wanted` members' entries, unless the store is slow to answer, as over a cut link."""
        store, entries = self._store, list[bytes]()

        def ask(store: SignedStore) -> None:
            with suppress(RuntimeError):
                store.set(str(self._rank), entry)
                entries.extend(store.multi_get([*map(str, wanted)]) if wanted else ())

        if store is not None and not (self._asking and self._asking.is_alive()):
            self._asking = threading.Thread(None, ask, "shoal-missing-ranks", [store], daemon=True)
            with suppress(RuntimeError):  # The interpreter is shutting down.
                self._asking.start()
                self._asking.join(_ANSWER_SECONDS)
        return entries.copy()
