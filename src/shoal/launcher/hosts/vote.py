"""Agreeing on the hosts that run the next generation of workers.

Every waiting launcher picks hosts by the same rule, and votes for the first of its pick. A launcher
that has the votes of all its own pick leads: it serves the store and publishes the roster. So any
host can lead, and any can be missing.
"""

import math
import secrets
import time
import uuid
from collections.abc import Callable, Collection, Sequence

from shoal.base.errors import MismatchError, ReplicaLostError, StallError
from shoal.cluster.addresses import DEFAULT_PORT
from shoal.cluster.deadline import Deadline
from shoal.cluster.hosts import Host, name_hosts, ranks_by_host
from shoal.launcher.hosts.status import FINISHED, HostStatus, Roster
from shoal.launcher.hosts.status_bus import StatusBus
from shoal.launcher.options import LaunchOptions
from shoal.launcher.terminal.output import say

_POLL_SECONDS = 0.01
_LISTEN_SECONDS = 1.0  # For a newcomer to hear of a job that is under way.
_LAST_CALL_SECONDS = 3.0  # For more hosts to come, once there are enough to start.


class MembershipVote:
    """One launcher's wait for one roster. `serve` starts a store here, and returns its port."""

    def __init__(
        self,
        options: LaunchOptions,
        hosts: Sequence[Host],
        bus: StatusBus,
        serve: Callable[[], int],
    ) -> None:
        self._options = options
        self._hosts = hosts
        self._bus = bus
        self._serve = serve
        self._deadline = Deadline(options.host_rank, ranks_by_host(hosts), options.timeout_seconds)
        self._entered_at = time.monotonic()
        self._enough_at = math.inf
        self._has_warned = False

    def wait(self, restarts: int, check: Callable[[], None]) -> Roster | None:
        """The next roster that has this host; None if the job finishes first. `check` may raise."""
        ticket = secrets.token_hex(4)
        self._bus.publish(ticket=ticket, restarts=restarts, leader=-1, is_idle=True)
        while True:
            check()
            statuses, present = self._bus.read()
            for status in statuses.values():
                if status.roster and ticket in status.roster.tickets:
                    return status.roster
            if self._has_job_finished(statuses.values()):
                return None
            self._require_no_conflict()
            staying = [statuses[host] for host in sorted(present) if not statuses[host].signal]
            waiting = [status for status in staying if self._is_waiting(status)]
            running = [status.host for status in staying if not self._is_waiting(status)]
            picked = self._pick(waiting, statuses[self._options.host_rank])
            self._bus.publish(leader=picked[0].host)
            if not running and self._should_start(picked) and self._is_elected(picked):
                return self._make_roster(picked)
            self._explain_wait([status.host for status in picked], running)
            time.sleep(_POLL_SECONDS)

    def _is_waiting(self, status: HostStatus) -> bool:
        # A ticket in our last roster is used up: its host is slow, and has yet to see that roster.
        last = self._bus.mine.roster
        return bool(status.ticket) and not (last and status.ticket in last.tickets)

    def _pick(self, waiting: Sequence[HostStatus], mine: HostStatus) -> list[HostStatus]:
        """Hosts that all hear each other; first those that ran last, for their checkpoints."""
        picked: list[HostStatus] = []
        for status in sorted(waiting, key=_generation, reverse=True):
            if all(map(status.is_in_touch, [mine, *picked])):
                picked.append(status)
        return sorted(picked[: self._options.most_hosts], key=lambda status: status.host)

    def _is_elected(self, picked: Sequence[HostStatus]) -> bool:
        me = self._options.host_rank
        return picked[0].host == me and all(status.leader == me for status in picked[1:])

    def _should_start(self, picked: Sequence[HostStatus]) -> bool:
        now = time.monotonic()
        if len(picked) < self._options.fewest_hosts:
            self._enough_at = math.inf
            return False
        self._enough_at = min(self._enough_at, now)
        if len(picked) == len(self._hosts) or any(map(_generation, picked)):
            return True
        if len(picked) == self._options.most_hosts:
            return now > self._entered_at + _LISTEN_SECONDS
        return now > self._enough_at + _LAST_CALL_SECONDS

    def _make_roster(self, picked: Sequence[HostStatus]) -> Roster:
        last = max(picked, key=_generation).roster
        latest = [status for status in picked if status.roster == last]
        return Roster(
            hosts=[status.host for status in picked],
            tickets=[status.ticket for status in picked],
            generation=last.generation + 1 if last else 1,
            restarts=max(status.restarts for status in picked),
            size=max(status.next_size for status in latest) or (last.size if last else 0),
            run_id=last.run_id if last else uuid.uuid4().hex,
            port=self._serve(),
        )

    def _has_job_finished(self, statuses: Collection[HostStatus]) -> bool:
        """Raises if the job has failed."""
        for status in statuses:
            where = self._hosts[status.host].name
            if status.ending == FINISHED:
                say(f"the job finished on {where} while this host waited.")
                return True
            if status.ending:
                raise ReplicaLostError(f"The job has ended on {where}. See that launcher's output.")
        return False

    def _require_no_conflict(self) -> None:
        """A job that is under way goes on, and so does the lower host of an elastic one."""
        mine, other = self._bus.mine, self._bus.conflicting
        if other is None or mine.roster is not None:
            return
        if other.options == mine.options:
            problem = (
                f"Another launcher already runs as host {mine.host} "
                f"({self._hosts[mine.host].name}). Give each host its own --host-rank."
            )
        elif not self._options.is_elastic or other.roster is not None or other.host <= mine.host:
            problem = (
                f"The launchers' options differ: {mine.contrast(other)}. Give the same options "
                "everywhere, and each job its own --port."
            )
        else:
            return
        self._bus.linger()  # The other is to name the difference too.
        raise MismatchError(problem)

    def _explain_wait(self, picked: Collection[int], running: Collection[int]) -> None:
        """Say what holds this launcher up, and raise when the timeout has passed."""
        options, waited = self._options, time.monotonic() - self._entered_at
        missing = [host for host in range(len(self._hosts)) if host not in picked]
        if not options.is_elastic and missing:
            port = options.port or DEFAULT_PORT
            doing = f"the job's start (every host needs a launcher, with --port {port})"
            self._deadline.check(doing, waited, missing, {})
            return
        most, fewest = options.most_hosts, options.fewest_hosts
        if running:
            why = f"the job runs on {name_hosts(self._hosts, running)} without this host"
            repair = f"It takes up to {most}: raise --max-hosts, or --timeout to stand by."
        elif len(picked) < fewest:
            why = (
                f"the job has {len(picked)} of the {fewest} hosts that it needs, with "
                f"no word from {name_hosts(self._hosts, missing)}"
            )
            repair = "Unless it is already over, start them, or lower --min-hosts."
        elif time.monotonic() < self._enough_at + 2 * _LAST_CALL_SECONDS:
            return
        else:
            why, repair = "the hosts do not all hear each other", "Check the network between them."
        if waited > self._deadline.timeout:
            raise StallError(f"After {waited:.0f} s, {why}. {repair}")
        if waited > _LAST_CALL_SECONDS and not self._has_warned:
            self._has_warned = True
            say(f"{why}. Waiting for up to {self._deadline.timeout:g} s.")


def _generation(status: HostStatus) -> int:
    return status.roster.generation if status.roster else 0
