"""Each launcher's status, carried to all the others so that none of them is indispensable."""

import errno
import json
import math
import signal
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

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
from shoal.launcher.failures import Failure
from shoal.launcher.records import rebuild

FINISHED, FAILED = "finished", "failed"

_POLL_SECONDS = 0.02
_RETRY_SECONDS = 0.1
_CONNECT_SECONDS = 2.0  # Left to itself, TCP retries ever more rarely.
_HEARTBEAT_SECONDS = 0.2
_LOOKUP_SECONDS = 2.0
_LINGER_SECONDS = 2.0  # For the last status to get out.
_LONGEST_STATUS = 64 << 20


@dataclass(frozen=True)
class Roster:
    """The hosts that run one generation of workers. The first serves that generation's store."""

    hosts: list[int]  # Positions in the job's list, in order.
    tickets: list[str]  # Each host's `ticket`, by which it knows that this roster is for it.
    generation: int
    restarts: int
    size: int  # The replicas that the script last asked for; or 0.
    run_id: str
    port: int

    def key(self, secret: bytes) -> bytes:
        """No other generation of any job has it, so what is signed with it cannot be reused."""
        return sign(secret, "generation", self.run_id, self.generation)


@dataclass(frozen=True)
class HostStatus:
    """A launcher's whole state, never a change to it: only the latest status matters."""

    host: int
    launcher_id: str  # Random, so that a host that returns is told from its earlier launcher.
    options: dict[str, str]  # Those that all launchers must share.
    advised_options: dict[str, str] = field(default_factory=dict)  # And those that they should.
    has_terminal: bool = False
    hears: int = 0  # Bit h is set while this launcher hears host h.

    # While it waits for the next generation:
    ticket: str = ""  # Random, and new for each wait. Empty while its workers run.
    restarts: int = 0
    leader: int = -1  # The host that it votes for.
    store_address: str = ""  # Where it serves the store, if it is the first host of `roster`.

    # Of its latest generation:
    roster: Roster | None = None
    exited: list[int] = field(default_factory=list)  # With code 0, or lost under `--max-lost`.
    failures: list[Failure] = field(default_factory=list)
    is_idle: bool = False  # None of its workers is left.
    wants_save: bool = False  # It has sent its workers SIGTERM.
    next_size: int = 0  # What its workers asked for as they left; or 0.
    is_debugging: bool = False  # The chief is here, at its debugger's prompt.

    # As it leaves:
    signal: int = 0
    ending: str = ""  # FINISHED or FAILED, if the job ends with it.

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises `ValueError` unless it has the form of a status."""
        try:
            status: Self = rebuild(cls, json.loads(data))
        except RecursionError:
            raise ValueError("It is nested too deeply.") from None
        return status

    def fits(self, hosts: int) -> bool:
        """Whether a launcher could have said this, in a job of so many hosts."""
        listed = self.roster.hosts if self.roster else [self.host]
        return (
            self.host in listed
            and listed == sorted(set(listed) & set(range(hosts)))
            and (not self.roster or len(self.roster.tickets) == len(listed))
            and min(self.next_size, self.roster.size if self.roster else 0) >= 0
            and self.signal in (0, *signal.Signals)
            and self.ending in ("", FINISHED, FAILED)
        )

    def contrast(self, other: Self) -> str:
        """Word how the other's options differ: "--grace is 5 here but 9 on host 1"."""
        own, theirs = self.options | self.advised_options, other.options | other.advised_options
        return "; ".join(
            f"{name} is {value} here but {theirs.get(name)} on host {other.host}"
            for name, value in own.items()
            if value != theirs.get(name)
        )

    def is_in_touch(self, other: Self) -> bool:
        return bool(self.hears >> other.host & 1 and other.hears >> self.host & 1)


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
            threading.Thread(
                target=self._follow, args=[other], name="shoal-host", daemon=True
            ).start()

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
