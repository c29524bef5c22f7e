"""Finding out who is missing from a collective, which Gloo and NCCL do not say."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from shoal.cluster.machine import Process
from shoal.cluster.signed_store import SignedStore

T = TypeVar("T")

_ANSWER_SECONDS = 1.5


class MissingRanks:
    """A member that has waited a while checks in: it writes its round to the job's store."""

    def __init__(self, store: SignedStore, rank: int, processes: Sequence[Process]) -> None:
        self._store = store.within("rounds")
        self._rank = rank
        self._processes = processes
        self._keys = [str(member) for member in range(len(processes))]
        self._asking: threading.Thread | None = None
        self._store.set(str(rank), "0")

    def find(self, round: int) -> tuple[list[int], dict[int, str]]:
        """Check in. Returns who has not for `round`, and what became of those known to be gone."""

        def ask() -> list[bytes]:
            self._store.set(str(self._rank), str(round))
            return self._store.multi_get(self._keys)

        died = {r: "died" for r, process in enumerate(self._processes) if process.has_died()}
        entries = self._ask_store(ask)
        if entries is None:  # The store is on replica 0's host, which is gone or cut off.
            remote = [r for r, process in enumerate(self._processes) if not process.is_visible]
            return list(died) or remote or [0], died
        missing = [r for r, entry in enumerate(entries) if int(entry.split()[0]) < round]
        return missing, died | {r: "left the job" for r in missing if b"left" in entries[r]}

    def leave(self, round: int) -> None:
        self._ask_store(lambda: self._store.set(str(self._rank), f"{round} left"))

    def _ask_store(self, ask: Callable[[], T]) -> T | None:
        """The answer, or None if the store gives none soon: over a cut link it never will."""
        answers: list[T] = []

        def run() -> None:
            with suppress(RuntimeError):
                answers.append(ask())

        if self._asking is None or not self._asking.is_alive():
            try:
                self._asking = threading.Thread(target=run, name="shoal-missing-ranks", daemon=True)
                self._asking.start()
            except RuntimeError:  # The interpreter is shutting down.
                return None
            self._asking.join(_ANSWER_SECONDS)
        return answers[0] if answers else None
