"""Freeing what a process keeps for the others' sake, once nobody can ask for it."""

import threading
import weakref
from collections.abc import Callable

from shoal.groups.calls import Call
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json


class Leases:
    """A lease lasts until every process has dropped its holder of that name.

    One process cannot go by its own holder: another may still train the model that this one has
    dropped, and read its last weights.
    """

    def __init__(self) -> None:
        self._leases: list[tuple[str, weakref.ref[object], Callable[[], object]]] = []
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._leases)

    def add(self, name: str, holder: object, release: Callable[[], object]) -> None:
        """`release` must not refer to `holder`."""
        with self._lock:
            self._leases.append((name, weakref.ref(holder), release))

    def cancel(self, name: str) -> None:
        with self._lock:
            self._leases = [lease for lease in self._leases if lease[0] != name]

    def release_unheld(self, group: Group, call: Call) -> None:
        """Every member of `group` calls this, and waits for the others."""
        leases = self._leases.copy()
        mine = [name for name, holder, _ in leases if holder() is not None]
        held = set().union(*all_gather_json(group, call, mine))
        for name, _, release in leases:
            if name not in held:
                self.cancel(name)
                release()
