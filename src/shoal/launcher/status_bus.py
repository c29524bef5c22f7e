"""Each launcher's status, carried to all the others so that none of them is indispensable."""

import json
import math
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import zmq
from zmq.utils.monitor import recv_monitor_message

from shoal.base.errors import ShoalError
from shoal.cluster.addresses import LOOPBACK, is_address, is_loopback, join_address, resolve
from shoal.launcher.failures import Failure
from shoal.launcher.records import rebuild

FINISHED, FAILED = "finished", "failed"

_POLL_MS = 20
_HEARTBEAT_SECONDS = 0.2
_LOOKUP_SECONDS = 2.0
_LINGER_SECONDS = 2.0  # For the last status to get out.
_LONGEST_STATUS = 64 << 20
_LONGEST_TURN_SECONDS = 1.0  # Of listening: a flood must not silence our own heartbeat.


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
    leader_addresses: list[str] = field(default_factory=list)  # That host's, as resolved here.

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
    quiet for `silence` seconds. A bus of one host opens nothing.
    """

    def __init__(self, names: Sequence[str], mine: HostStatus, port: int, silence: float) -> None:
        host = mine.host
        self.mine = replace(mine, hears=1 << host)
        self.conflicting: HostStatus | None = None  # Has other options, or our own host rank.
        self.has_heard_noise = False  # Some message was no status, and was dropped.
        self._names = {other: name for other, name in enumerate(names) if other != host}
        self._port = port
        self._silence = silence
        self._latest: dict[int, HostStatus] = {}
        self._heard_at = dict.fromkeys(self._names, -math.inf)
        self._endpoints: dict[int, str] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shoal-status-bus", daemon=True)
        if self._names:
            self._open(names[host])
            threading.Thread(target=self._look_up, name="shoal-lookup", daemon=True).start()
            self._thread.start()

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
        self._context = zmq.Context()
        self._out, self._in = self._context.socket(zmq.PUB), self._context.socket(zmq.SUB)
        self._out.ipv6 = ":" in name or not is_loopback(name)  # "*" then takes both families.
        self._in.maxmsgsize = _LONGEST_STATUS
        self._in.connect_timeout = 2000  # Left to itself, TCP retries ever more rarely.
        self._in.subscribe(b"")
        self._hangups = self._in.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        address = "*" if not is_loopback(name) else name if is_address(name) else LOOPBACK
        try:
            self._out.bind(f"tcp://{join_address(address, self._port)}")
        except zmq.ZMQError as error:
            self._context.destroy(0)
            is_taken = error.errno == zmq.EADDRINUSE
            reason = "is taken" if is_taken else f"cannot be opened ({error})"
            raise ShoalError(
                f"Port {self._port} {reason} on {name}. Give each host its own --host-rank, and "
                "each job its own --port."
            ) from None

    def _look_up(self) -> None:
        """Resolve absent hosts, which may return at a new address. A name server may be slow."""
        while True:
            for host in self._names.keys() - self._present():
                name = self._names[host]
                if found := [name] if is_address(name) else resolve(name):
                    address = min(found, key=lambda each: (":" in each, each))  # IPv4 first.
                    self._endpoints[host] = f"tcp://{join_address(address, self._port)}"
            if self._closing.wait(_LOOKUP_SECONDS):
                return

    def _run(self) -> None:
        connected: dict[int, str] = {}
        sent, sent_at, was_present = None, -math.inf, self._present()
        while not self._closing.is_set():
            closed = self._listen(connected)
            present = self._present()
            for host, endpoint in self._endpoints.copy().items():
                # A host that lost power closed nothing, so its connection would stay mute for ever.
                # And ZeroMQ never tries again where it has met a breach of its protocol.
                is_broken = host in was_present - present or endpoint in closed
                if connected.get(host) != endpoint or is_broken:
                    with suppress(KeyError, zmq.ZMQError):
                        self._in.disconnect(connected[host])
                    self._in.ipv6 = "[" in endpoint
                    self._in.connect(endpoint)
                    connected[host] = endpoint
            was_present = present
            status = self._with_hosts_heard()
            if status != sent or time.monotonic() > sent_at + _HEARTBEAT_SECONDS:
                self._out.send(status.encode())
                sent, sent_at = status, time.monotonic()
        self._out.send(self._with_hosts_heard().encode())
        self._in.disable_monitor()
        self._hangups.close(0)
        self._in.close(0)
        self._out.close(int(1000 * _LINGER_SECONDS))
        self._context.term()

    def _listen(self, connected: dict[int, str]) -> set[str]:
        """Take in what has come. Returns the endpoints whose connections have closed."""
        self._in.poll(_POLL_MS)
        closed = set()
        while self._hangups.poll(0):
            closed.add(recv_monitor_message(self._hangups)["endpoint"].decode())
        deadline = time.monotonic() + _LONGEST_TURN_SECONDS
        while self._in.poll(0) and time.monotonic() < deadline:
            try:
                self._hear(HostStatus.decode(self._in.recv()))
            except ValueError:
                self.has_heard_noise = True
        for host, endpoint in connected.items():
            if endpoint in closed:
                self._heard_at[host] = -math.inf
        return closed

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
