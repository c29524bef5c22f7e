"""Each launcher's status, carried to all the others so that none of them is indispensable."""

import errno
import math
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from shoal.base.errors import ShoalError
from shoal.cluster.addresses import address_to_serve, resolve
from shoal.cluster.channel import (
    NEXT_TURN,
    BadMessage,
    Channel,
    Listener,
    Steps,
    WrongSecret,
    finish,
)
from shoal.cluster.secret import sign
from shoal.launcher.hosts.status import HostStatus

_POLL_SECONDS = 0.02
_RETRY_SECONDS = 0.1
_CONNECT_SECONDS = 2.0  # Left to itself, TCP retries ever more rarely.
_HEARTBEAT_SECONDS = 0.2
_LOOKUP_SECONDS = 2.0
_LINGER_SECONDS = 2.0  # For the last status to get out.
_LONGEST_STATUS = 64 << 20


class StatusBus:
    """Each launcher publishes on `port` of its own host, and subscribes to every other.

    No call waits for the network. A host is present until its connection closes, or it has been
    quiet for `silence` seconds. Only holders of `secret` hear or are heard. A bus of one host opens
    nothing.
    """

    def __init__(
        self,
        names: Sequence[str],
        mine: HostStatus,
        port: int,
        silence: float,
        secret: bytes,
        interface: str | None = None,
    ) -> None:
        host = mine.host
        self.mine = replace(mine, hears=1 << host)
        self.conflicting: HostStatus | None = None  # Has other options, or our own host rank.
        self.has_heard_noise = False  # Some message was no status, and was dropped.
        self.strangers: set[int] = set()  # The hosts whose launchers have another secret.
        self._names = {other: name for other, name in enumerate(names) if other != host}
        self._port = port
        self._silence = silence
        self._latest: dict[int, HostStatus] = {}
        self._heard_at = dict.fromkeys(self._names, -math.inf)
        self._key = sign(secret, "launchers", port)
        self._status = self.mine  # As the others are being told it.
        self._hearing = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="shoal-status-bus", daemon=True)
        self.address = names[host]  # At which it listens.
        if self._names:
            self.address = address_to_serve(names[host], interface, [*self._names.values()])
            self._open(names[host])
            self._thread.start()
        for other in self._names:  # A thread for each: a name server, or a host, may be slow.
            threading.Thread(None, self._follow, "shoal-host", [other], daemon=True).start()

    def publish(self, **changes: Any) -> None:
        self.mine = replace(self.mine, **changes)

    def read(self) -> tuple[dict[int, HostStatus], set[int]]:
        """The latest status of every host that has published one, and which of them are present."""
        present = self._present()  # Read first, so an absent host's last status is included.
        return self._latest | {self.mine.host: self._with_hosts_heard()}, present

    def linger(self) -> None:
        """Go on publishing for a moment, so that a launcher that has only just come hears us."""
        self._closing.wait(_LINGER_SECONDS)

    def has_heard(self, host: int, since: float) -> bool:
        return self._heard_at.get(host, math.inf) > since

    def close(self) -> None:
        self._closing.set()
        if self._names:
            self._thread.join(2 * _LINGER_SECONDS)

    def _present(self) -> set[int]:
        recently = time.monotonic() - self._silence
        return {self.mine.host, *(host for host in self._names if self.has_heard(host, recently))}

    def _with_hosts_heard(self) -> HostStatus:
        return replace(self.mine, hears=sum(1 << host for host in self._present()))

    def _open(self, name: str) -> None:
        try:
            self._listener = Listener(self.address, self._port, self._key, self._tell)
        except OSError as error:
            is_taken = error.errno == errno.EADDRINUSE
            reason = "is taken" if is_taken else f"cannot be opened ({error})"
            raise ShoalError(
                f"Port {self._port} {reason} on {name}. Give each host its own --host-rank, and "
                "each job its own --port."
            ) from None

    def _serve(self) -> None:
        with closing(self._listener):
            while not self._closing.is_set():
                self._listener.turn(_POLL_SECONDS)
                self._spread()
            self._spread()
            deadline = time.monotonic() + _LINGER_SECONDS
            while self._listener.is_sending() and time.monotonic() < deadline:
                self._listener.turn(_POLL_SECONDS)

    def _spread(self) -> None:
        self._status = self._with_hosts_heard()
        self._listener.turn(0)

    def _tell(self, channel: Channel) -> Steps[None]:
        sent, sent_at = None, -math.inf
        while True:
            while self._status != sent or time.monotonic() > sent_at + _HEARTBEAT_SECONDS:
                sent, sent_at = self._status, time.monotonic()
                yield from channel.send(sent.encode())
            yield NEXT_TURN

    def _follow(self, host: int) -> None:
        """Keep connecting to a host, which may return at a new address."""
        found, found_at = set[str](), -math.inf
        while not self._closing.is_set():
            if time.monotonic() > found_at + _LOOKUP_SECONDS:
                found, found_at = resolve(self._names[host]), time.monotonic()
            for address in sorted(found, key=lambda each: (":" in each, each)):  # IPv4 first.
                with suppress(OSError):
                    place = address, self._port
                    with socket.create_connection(place, _CONNECT_SECONDS) as connection:
                        self._listen(host, Channel(connection, is_caller=True))
            self._closing.wait(_RETRY_SECONDS)

    def _listen(self, host: int, channel: Channel) -> None:
        """Take in statuses, until the connection is of no more use."""
        heard_at = time.monotonic()

        def on_wait() -> None:
            # A host that lost power closed nothing, so its connection would stay mute for ever.
            if self._closing.is_set() or time.monotonic() > heard_at + self._silence:
                raise TimeoutError

        try:
            finish(channel.greet(self._key), on_wait)
            while not self._closing.is_set():
                text, _ = finish(channel.receive(_LONGEST_STATUS), on_wait)
                heard_at = time.monotonic()
                try:
                    with self._hearing:
                        self._hear(HostStatus.decode(text))
                except ValueError:
                    self.has_heard_noise = True
        except WrongSecret:
            self.strangers = self.strangers | {host}
        except BadMessage:
            self.has_heard_noise = True
        finally:
            self._heard_at[host] = -math.inf

    def _hear(self, status: HostStatus) -> None:
        host, now = status.host, time.monotonic()
        is_known = host in self._latest and status.launcher_id == self._latest[host].launcher_id
        if status.ending and not is_known:
            return  # It is from the job that had this port before.
        if status.options.keys() != self.mine.options.keys():
            raise ValueError("No launcher of this version has those options.")
        if status.options == self.mine.options and not status.fits(len(self._names) + 1):
            raise ValueError("It contradicts its own options.")
        if status.options != self.mine.options or host not in self._names:
            self.conflicting = status
        elif is_known or not self.has_heard(host, now - self._silence):
            self._latest = self._latest | {host: status}
            self._heard_at[host] = now
