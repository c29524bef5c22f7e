"""Ports that stay free until a test's job listens on them.

The kernel would give a port that it had chosen to another test's connection meanwhile. These lie
below those that it chooses from, and each of pytest's workers has its own thousand.
"""

import itertools
import os
import socket
from contextlib import suppress

_FIRST = 10_000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_turns = itertools.count(os.getpid())


def free_port():
    for turn in itertools.islice(_turns, 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", _FIRST + turn % 1000)) as probe:
            return probe.getsockname()[1]
    raise OSError(f"No port from {_FIRST} on is free.")
