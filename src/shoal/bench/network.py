"""Two hosts on one machine: network namespaces joined by a link. It needs root, `ip` and `tc`."""

import os
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from shoal import ShoalError


@dataclass(frozen=True)
class Namespace:
    name: str
    address: str
    interface: str = "link0"

    @property
    def prefix(self) -> list[str]:
        """The words to put before a command to run it on this host."""
        return ["ip", "netns", "exec", self.name]

    def ip(self, *words: str) -> str:
        return _run("ip", "-n", self.name, *words)


@contextmanager
def two_hosts(rate: str | None = None) -> Iterator[tuple[Namespace, Namespace]]:
    """`rate`, such as "1gbit", limits each direction of the link."""
    stem = f"shoal-{os.getpid()}-{secrets.token_hex(2)}"
    a, b = Namespace(f"{stem}-a", "10.77.0.1"), Namespace(f"{stem}-b", "10.77.0.2")
    with ExitStack() as stack:
        for host in (a, b):
            _run("ip", "netns", "add", host.name)
            stack.callback(_run, "ip", "netns", "delete", host.name)
        a.ip("link", "add", a.interface, "type", "veth", "peer", b.interface, "netns", b.name)
        for host in (a, b):
            host.ip("address", "add", f"{host.address}/24", "dev", host.interface)
            host.ip("link", "set", "lo", "up")
            host.ip("link", "set", host.interface, "up")
            if rate is not None:
                limit = ("root", "tbf", "rate", rate, "burst", "128kb", "latency", "50ms")
                _run(*host.prefix, "tc", "qdisc", "add", "dev", host.interface, *limit)
        yield a, b


def _run(*words: str) -> str:
    try:
        return subprocess.run(words, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip()
        raise ShoalError(
            f"`{' '.join(words)}` failed: {reason}. It needs root and iproute2."
        ) from None
