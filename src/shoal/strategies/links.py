"""A strategy's links to the job's other processes, which may have to outlast the strategy."""

import atexit
import gc
import itertools
import sys
from contextlib import ExitStack
from functools import partial

from shoal.base.forks import Creator
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.parameter_server.client import Servers
from shoal.peers.leases import Leases
from shoal.peers.store import PeerStore

_unclosed = Leases()
_numbers = itertools.count()  # Every process creates its strategies in the same order.


class Links:
    """They end at `close`, or at exit, or once every process has dropped the strategy.

    The last is found out when a later strategy is created. Every process constructs this.
    """

    def __init__(self, workers: Group, store: PeerStore, servers: Servers | None) -> None:
        self._workers = workers
        self._node = store.node
        self._servers = servers
        self._creator = Creator()
        self._name = ""
        if workers.size > 1 or servers is not None:
            atexit.register(self._at_exit)
        if workers.size > 1 and servers is None:
            if _unclosed:
                gc.collect()  # Strategies are in cycles, and descriptors prompt no collection.
            _unclosed.release_unheld(workers, named("creating the strategy"))
            self._name = str(next(_numbers))
            # Whatever can still use these links, such as a prepared model, holds the store.
            _unclosed.add(self._name, store, partial(self.close, may_wait=False))

    def close(self, may_wait: bool) -> None:
        """If it `may_wait`, tell the servers that this worker is done, and serve the peers on."""
        atexit.unregister(self._at_exit)
        _unclosed.cancel(self._name)
        with ExitStack() as stack:
            stack.callback(self._workers.close)
            self._leave(may_wait)

    def _leave(self, may_wait: bool) -> None:
        if self._creator.is_running:  # A forked child must not leave in its parent's name.
            if self._servers is not None:
                self._servers.close(has_failed=not may_wait)
            self._node.close(may_wait)

    def _at_exit(self) -> None:
        self._leave(may_wait=not hasattr(sys, "last_value"))
