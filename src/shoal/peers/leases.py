"""Freeing what a process keeps for the others' sake, once nobody can ask for it."""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from shoal.groups.calls import Call
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json


class _Lease(NamedTuple):
    name: str
    holder: weakref.ref[object]
    release: Callable[[], object]


class Leases:
    """A lease lasts until every process has dropped its holder of that name.

    One process cannot go by its own holder: another may still train the model that this one has
    dropped, and read its last weights.
    """

    def __init__(self) -> None:
        self._leases: list[_Lease] = []
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._leases)

    def add(self, name: str, holder: object, release: Callable[[], object]) -> None:
        """`release` must not refer to `holder`."""
        with self._lock:
            self._leases.append(_Lease(name, weakref.ref(holder), release))

    def cancel(self, name: str) -> None:
        with self._lock:
            self._leases = [lease for lease in self._leases if lease.name != name]

    def release_unheld(self, group: Group, call: Call) -> None:
        """Every member of `group` calls this, and waits for the others."""
        with self._lock:
            leases = self._leases.copy()
        mine = [lease.name for lease in leases if lease.holder() is not None]
        held = set().union(*all_gather_json(group, call, mine))
        for lease in leases:
            if lease.name not in held:
                self.cancel(lease.name)
                lease.release()
