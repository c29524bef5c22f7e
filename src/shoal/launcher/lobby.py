"""Agreeing on the hosts that run the next generation of workers.

Every waiting launcher picks hosts by the same rule, and backs the first of its pick. A launcher
that all of its own pick back draws up the roster. So any host can lead, and any can be missing.
"""

import math
import secrets
import time
import uuid
from collections.abc import Callable, Collection, Sequence

from torch.distributed.elastic.rendezvous import RendezvousGracefulExitError

from shoal.base.errors import MismatchError, ReplicaLostError, StallError
from shoal.cluster.addresses import resolve
from shoal.cluster.deadline import Deadline, choose_timeout
from shoal.cluster.hosts import Host, name_hosts, ranks_by_host
from shoal.launcher.board import Board
from shoal.launcher.notice import FINISHED, Notice, Roster
from shoal.launcher.output import say
from shoal.launcher.plan import Plan

_POLL_SECONDS = 0.01
_LISTEN_SECONDS = 1.0  # For a newcomer to hear of a job that is under way.
_LAST_CALL_SECONDS = 3.0  # For more hosts to come, once there are enough to start.


class Lobby:
    """One launcher's wait for one roster. `serve` starts a store here, and returns its port."""

    def __init__(
        self, plan: Plan, hosts: Sequence[Host], board: Board, serve: Callable[[], int]
    ) -> None:
        self._plan = plan
        self._hosts = hosts
        self._board = board
        self._serve = serve
        self._patience = Deadline(
            plan.host_rank, ranks_by_host(hosts), choose_timeout(plan.timeout)
        )
        self._entered_at = time.monotonic()
        self._enough_at = math.inf
        self._has_spoken = False

    def wait(self, restarts: int, check: Callable[[], None]) -> Roster:
        """The next roster that has this host. `check` may raise, to end the wait."""
        ticket = secrets.token_hex(4)
        self._board.post(ticket=ticket, restarts=restarts, leader=-1, is_idle=True)
        while True:
            check()
            notices, present = self._board.read()
            for notice in notices.values():
                if notice.roster and ticket in notice.roster.tickets:
                    return notice.roster
            self._check_company(notices.values())
            staying = [notices[host] for host in sorted(present) if not notices[host].signal]
            waiting = [notice for notice in staying if self._is_waiting(notice)]
            running = [notice.host for notice in staying if not self._is_waiting(notice)]
            picked = self._pick(waiting, notices[self._plan.host_rank])
            self._back(picked[0].host)
            if not running and self._is_time(picked) and self._is_backed(picked):
                return self._draw_up(picked)
            self._judge([notice.host for notice in picked], running)
            time.sleep(_POLL_SECONDS)

    def _is_waiting(self, notice: Notice) -> bool:
        last = self._board.mine.roster  # A slow host may not have seen even that one yet.
        return bool(notice.ticket) and not (last and notice.ticket in last.tickets)

    def _pick(self, waiting: Sequence[Notice], mine: Notice) -> list[Notice]:
        """Hosts that all hear each other. The latest to have run have the newest checkpoint."""
        picked: list[Notice] = []
        for notice in sorted(waiting, key=_generation, reverse=True):
            if all(map(notice.is_in_touch, [mine, *picked])):
                picked.append(notice)
        return sorted(picked[: self._plan.most_hosts], key=lambda notice: notice.host)

    def _back(self, leader: int) -> None:
        if leader != self._board.mine.leader:
            addresses = sorted(resolve(self._hosts[leader].name))
            self._board.post(leader=leader, leader_addresses=addresses)

    def _is_backed(self, picked: Sequence[Notice]) -> bool:
        me = self._plan.host_rank
        return picked[0].host == me and all(notice.leader == me for notice in picked[1:])

    def _is_time(self, picked: Sequence[Notice]) -> bool:
        now = time.monotonic()
        if len(picked) < self._plan.fewest_hosts:
            self._enough_at = math.inf
            return False
        self._enough_at = min(self._enough_at, now)
        if len(picked) == len(self._hosts) or any(map(_generation, picked)):
            return True
        if len(picked) == self._plan.most_hosts:
            return now > self._entered_at + _LISTEN_SECONDS
        return now > self._enough_at + _LAST_CALL_SECONDS

    def _draw_up(self, picked: Sequence[Notice]) -> Roster:
        last = max(picked, key=_generation).roster
        return Roster(
            hosts=[notice.host for notice in picked],
            tickets=[notice.ticket for notice in picked],
            generation=last.generation + 1 if last else 1,
            restarts=max(notice.restarts for notice in picked),
            run_id=last.run_id if last else uuid.uuid4().hex,
            port=self._serve(),
        )

    def _check_company(self, notices: Collection[Notice]) -> None:
        """Raise if the job is over, or if this launcher does not belong in it."""
        for notice in notices:
            where = self._hosts[notice.host].name
            if notice.ending == FINISHED:
                say(f"the job finished on {where} while this host waited.")
                raise RendezvousGracefulExitError
            if notice.ending:
                raise ReplicaLostError(f"The job has ended on {where}. See that launcher's output.")
        mine, other = self._board.mine, self._board.stranger
        if other is None or mine.roster is not None:
            return
        if other.terms == mine.terms:
            raise MismatchError(
                f"Another launcher already runs as host {mine.host} "
                f"({self._hosts[mine.host].name}). Give each host its own --host-rank."
            )
        if other.roster is not None or other.host <= mine.host:  # Otherwise it gives way.
            raise MismatchError(
                f"This launcher has `{mine.terms}`, but that of host {other.host} has "
                f"`{other.terms}`. Give the same options everywhere, and each job its own --port."
            )

    def _judge(self, picked: Collection[int], running: Collection[int]) -> None:
        """Say what holds this launcher up, and raise when the timeout has passed."""
        plan, waited = self._plan, time.monotonic() - self._entered_at
        missing = [host for host in range(len(self._hosts)) if host not in picked]
        if not plan.is_elastic and missing:
            self._patience.check("the job's start", waited, missing, {})
            return
        if running:
            why = f"the job runs on {name_hosts(self._hosts, running)} without this host"
            repair = (
                f"It takes up to {plan.most_hosts}: raise --max-hosts, or --timeout to stand by."
            )
        elif len(picked) < plan.fewest_hosts:
            why = (
                f"the job has {len(picked)} of the {plan.fewest_hosts} hosts that it needs, with "
                f"no word from {name_hosts(self._hosts, missing)}"
            )
            repair = "Unless it is already over, start them, or lower --min-hosts."
        elif time.monotonic() < self._enough_at + 2 * _LAST_CALL_SECONDS:
            return
        else:
            why, repair = "the hosts do not all hear each other", "Check the network between them."
        if waited > self._patience.timeout:
            raise StallError(f"After {waited:.0f} s, {why}. {repair}")
        if waited > _LAST_CALL_SECONDS and not self._has_spoken:
            self._has_spoken = True
            say(f"{why}. Waiting for up to {self._patience.timeout:g} s.")


def _generation(notice: Notice) -> int:
    return notice.roster.generation if notice.roster else 0
