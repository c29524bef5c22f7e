"""Which hosts run the current generation of workers, and how they all fare."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.distributed import Store

from shoal.base import environment
from shoal.base.errors import MismatchError, name_replicas, warn
from shoal.cluster.addresses import (
    DEFAULT_PORT,
    LOOPBACK,
    gloo_interface,
    interface_address,
    is_loopback,
    own_addresses,
)
from shoal.cluster.hosts import Host, fill, name_hosts, ranks_by_host
from shoal.cluster.rendezvous import exits, serve_store
from shoal.cluster.secret import REPAIR, find_secret
from shoal.launcher.failures import STOPPED, Failure
from shoal.launcher.hosts.status import HostStatus, Roster
from shoal.launcher.hosts.status_bus import StatusBus
from shoal.launcher.hosts.vote import MembershipVote
from shoal.launcher.options import LaunchOptions
from shoal.launcher.terminal.keyboard import has_terminal
from shoal.launcher.terminal.output import say

_SILENCE_SECONDS = 5.0  # After which an elastic job goes on without a host.
_MARGIN_SECONDS = 3.0  # Past the workers' timeout, whose error can say where they waited.


class Placement(NamedTuple):
    """Where this host's workers stand in a generation."""

    roster: Roster
    ranks: range
    world_size: int
    slots: int | None  # The most replicas that these hosts take, if a list says.
    store_address: str
    can_debug: bool  # The chief's launcher has a terminal.
    secret: bytes


@dataclass
class JobStatus:
    """The statuses of a generation's hosts, combined. Hosts go by their place in the list."""

    failures: list[Failure] = field(default_factory=list)
    is_finished: bool = False  # Every replica has exited, with code 0 or under `--max-lost`.
    is_idle: bool = True  # No host that is still there has a worker left.
    wants_save: bool = False  # Some launcher has sent its workers SIGTERM.
    next_size: int = 0  # The replicas that workers asked for as they left; or 0.
    is_debugging: bool = False  # The chief is at its debugger's prompt.
    is_abandoned: bool = False  # Some launcher has ended, or waits for the next generation.
    lost: list[int] = field(default_factory=list)
    leaving: dict[int, int] = field(default_factory=dict)  # With the signal that each got.
    joining: list[int] = field(default_factory=list)

    @property
    def is_stopping(self) -> bool:
        """Whether a launcher or a worker, on any host, has been told to stop."""
        has_stopped = any(failure.exit_code == STOPPED for failure in self.failures)
        return bool(self.leaving) or self.wants_save or has_stopped


class Membership:
    """This launcher's part in a job. A job on one host is a membership of one."""

    def __init__(self, options: LaunchOptions) -> None:
        self.ranks: dict[int, range] = {}  # The replicas of each host of this generation.
        listed = options.hosts if options.spans_hosts else [Host(LOOPBACK, options.replicas)]
        self._hosts = fill(listed, options.replicas)  # With the replicas that each has at first.
        self._options = options
        self._store: Store | None = None  # Only on the generation's first host.
        self._marked_exited: set[int] = set()
        self._said: set[str] = set()
        silence = (
            _SILENCE_SECONDS if options.is_elastic else options.timeout_seconds + _MARGIN_SECONDS
        )
        names, port = [host.name for host in self._hosts], options.port or DEFAULT_PORT
        flags = options.shared_options, options.advised_options
        mine = HostStatus(options.host_rank, secrets.token_hex(4), *flags, has_terminal())
        drawn = secrets.token_hex(32).encode()
        self._secret = find_secret() if options.spans_hosts else environment.secret() or drawn
        interface = options.interface or gloo_interface()
        self.bus = StatusBus(names, mine, port, silence, self._secret, interface)

    def join(self, restarts: int, check: Callable[[], None]) -> Placement | None:
        """Wait for a place in the next generation. None if the job finishes without this host.

        Each generation gets a fresh store, so that no key of an earlier one can mislead it.
        `check` is called during the wait, and may raise.
        """
        self._store, self._marked_exited = None, set()
        vote = MembershipVote(self._options, self._hosts, self.bus, self._serve_store)

        def between_polls() -> None:
            check()
            self._require_one_secret()
            self._tell_of_strangers()

        if (roster := vote.wait(restarts, between_polls)) is None:
            return None
        statuses, _ = self.bus.read()
        self._warn_of_differences([statuses[host] for host in roster.hosts])
        afresh = {"exited": [], "failures": [], "next_size": 0, "wants_save": False}
        self.bus.publish(roster=roster, ticket="", is_idle=False, **afresh)
        size = roster.size or self._options.replicas
        listed = [self._options.hosts[host] for host in roster.hosts if self._options.hosts]
        slots = sum(host.slots for host in listed) or None
        ranks = ranks_by_host(fill(listed, min(size, slots))) if slots else [range(size)]
        self.ranks = dict(zip(roster.hosts, ranks, strict=True))
        own = self.ranks[self._options.host_rank]
        if self._options.is_elastic:
            here = name_replicas(own) if own else "no replica"
            say(f"the job runs on {self.name_hosts(self.ranks)}, with {here} here.")
        first, world_size = statuses[roster.hosts[0]], ranks[-1].stop
        return Placement(
            roster, own, world_size, slots, first.store_address, first.has_terminal, self._secret
        )

    def job_status(self) -> JobStatus:
        self._tell_of_strangers()
        statuses, present = self.bus.read()
        roster, job, exited = self.bus.mine.roster, JobStatus(), set[int]()
        assert roster is not None
        for host, ticket in zip(roster.hosts, roster.tickets, strict=True):
            status = statuses[host]
            if status.roster == roster:
                exited.update(status.exited)
                job.failures += status.failures
                job.wants_save |= status.wants_save
                job.next_size = max(job.next_size, status.next_size)
                job.is_debugging |= status.is_debugging and host in present
                job.is_abandoned |= bool(status.ticket or status.ending)
                if status.signal:
                    job.leaving[host] = status.signal
                if host in present:
                    job.is_idle &= status.is_idle
                elif not (status.ending or (status.signal and status.is_idle)):
                    job.lost.append(host)
            elif host in present and status.ticket == ticket:  # It has yet to see the roster.
                job.is_idle = False
            else:
                job.lost.append(host)
        job.is_finished = len(exited) == sum(map(len, self.ranks.values()))
        if len(roster.hosts) < self._options.most_hosts:
            members = [statuses[host] for host in roster.hosts]
            outsiders = (statuses[host] for host in sorted(present - self.ranks.keys()))
            job.joining = [each.host for each in outsiders if _can_join(each, members)]
        if self._store is not None:  # So that no worker waits at the start for one that has exited.
            for rank in exited - self._marked_exited:
                exits(self._store, roster.key(self._secret)).set(str(rank), "")
            self._marked_exited |= exited
        return job

    def has_heard_all(self, since: float) -> bool:
        """Whether every host of this generation has been heard since then, or is known gone."""
        _, present = self.bus.read()
        return all(self.bus.has_heard(host, since) for host in present & self.ranks.keys())

    def name_hosts(self, hosts: Collection[int]) -> str:
        return name_hosts(self._hosts, hosts)

    def close(self) -> None:
        self.bus.close()
        self._store = None

    def _require_one_secret(self) -> None:
        """A job that is under way goes on. A newcomer must not start a second beside it."""
        if self.bus.strangers and not any(each.roster for each in self.bus.read()[0].values()):
            self.bus.linger()  # The other is to name the difference too.
            where = self.name_hosts(self.bus.strangers)
            raise MismatchError(f"The launcher on {where} has another secret. {REPAIR}")

    def _tell_of_strangers(self) -> None:
        for host in self.bus.strangers:
            if self.bus.mine.roster and self._is_news(f"secret {host}"):
                where = self.name_hosts([host])
                say(f"ignoring the launcher on {where}, which has another secret. {REPAIR}")
        mine, other = self.bus.mine, self.bus.conflicting
        if self.bus.has_heard_noise and self._is_news("noise"):
            say(
                "ignoring a message that is not a launcher's. Check that every host has the same "
                "version of Shoal, and that nothing else uses --port."
            )
        goes_on = self._options.is_elastic or mine.roster is not None
        if other and goes_on and self._is_news(other.launcher_id):
            why = mine.contrast(other) or f"it runs as host {mine.host} too"
            say(f"another launcher cannot be in one job with this one: {why}.")

    def _warn_of_differences(self, members: Sequence[HostStatus]) -> None:
        difference = next(filter(None, map(self.bus.mine.contrast, members)), "")
        if difference and self._is_news(difference):
            warn(
                f"The launchers' options differ: {difference}. Each host follows its own, so one "
                "may give up a wait before the others."
            )

    def _is_news(self, topic: str) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def _serve_store(self) -> int:
        # With several hosts `--port` is the bus's. After a restart it may not be free again yet.
        is_first = not self._options.spans_hosts and self.bus.mine.roster is None
        address, interface = self.bus.address, self._options.interface
        if interface and not is_loopback(address) and address not in own_addresses(interface):
            address = interface_address(interface, address) or address
        store = self._store = serve_store(address, self._options.port if is_first else 0)
        self.bus.publish(store_address=address)
        return store.port


def _can_join(outsider: HostStatus, members: Sequence[HostStatus]) -> bool:
    return not (outsider.signal or outsider.ending) and all(map(outsider.is_in_touch, members))
