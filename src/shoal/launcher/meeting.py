"""A launcher's dealings with the job's others: elastic's rendezvous, and the news in between."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import final

from torch.distributed import HashStore, Store
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from shoal.cluster.addresses import DEFAULT_PORT, LOOPBACK, is_loopback, own_addresses, resolve
from shoal.cluster.deadline import choose_timeout
from shoal.cluster.hosts import Host, ranks_by_host
from shoal.cluster.rendezvous import exit_key, serve_store
from shoal.launcher.board import Board
from shoal.launcher.lobby import Lobby
from shoal.launcher.notice import Notice, Roster
from shoal.launcher.plan import Plan
from shoal.launcher.report import Failure

_SILENCE_SECONDS = 5.0  # After which an elastic job goes on without a host.
_MARGIN_SECONDS = 3.0  # Past the timeout. Workers speak first: they can say where they waited.


@dataclass
class News:
    """How the current generation fares, on all its hosts. Hosts go by their place in the list."""

    failures: list[Failure] = field(default_factory=list)
    is_finished: bool = False  # Every replica has exited, with code 0 or under `--max-lost`.
    is_idle: bool = True  # No host that is still there has a worker left.
    wants_save: bool = False  # Some launcher has sent its workers SIGTERM.
    is_disbanded: bool = False  # Some launcher is through with this generation.
    lost: list[int] = field(default_factory=list)
    leaving: dict[int, int] = field(default_factory=dict)  # With the signal that each got.
    joining: list[int] = field(default_factory=list)


@final
class Meeting(RendezvousHandler):
    """Each generation gets a fresh store, so that no key of an earlier one can mislead it.

    `check` is called while this launcher waits for others, and may raise.
    """

    def __init__(self, plan: Plan, check: Callable[[], None]) -> None:
        self.hosts = plan.hosts if plan.spans_hosts else [Host(LOOPBACK, plan.replicas)]
        self.ranks: dict[int, range] = {}  # The replicas of each host of this generation.
        self.restarts = 0
        self.must_regroup = False
        self._plan = plan
        self._check = check
        self._store: Store | None = None
        self._exit_keys: set[int] = set()
        terms = f"--hosts {','.join(map(str, self.hosts))} --max-restarts {plan.max_restarts}"
        silence = choose_timeout(plan.timeout) + _MARGIN_SECONDS
        if plan.is_elastic:
            terms += f" --min-hosts {plan.fewest_hosts} --max-hosts {plan.most_hosts}"
            silence = _SILENCE_SECONDS
        names = [host.name for host in self.hosts]
        self.board = Board(names, plan.host_rank, plan.port or DEFAULT_PORT, terms, silence)

    def next_rendezvous(self) -> RendezvousInfo:
        self._store, self._exit_keys, self.must_regroup = None, set(), False
        lobby = Lobby(self._plan, self.hosts, self.board, self._serve)
        roster = lobby.wait(self.restarts, self._check)
        address = RendezvousStoreInfo(self._store_address(roster), roster.port)
        self.board.post(
            roster=roster, ticket="", exited=[], failures=[], is_idle=False, wants_save=False
        )
        ranks = ranks_by_host([self.hosts[host] for host in roster.hosts])
        self.ranks, self.restarts = dict(zip(roster.hosts, ranks, strict=True)), roster.restarts
        # Launchers have no use for the store: over a cut link, a call to it would not return.
        rank = roster.hosts.index(self._plan.host_rank)
        return RendezvousInfo(HashStore(), rank, len(roster.hosts), address)

    def news(self) -> News:
        notices, present = self.board.read()
        roster, news, exited = self.board.mine.roster, News(), set[int]()
        assert roster is not None
        for host, ticket in zip(roster.hosts, roster.tickets, strict=True):
            notice = notices[host]
            if notice.roster == roster:
                exited.update(notice.exited)
                news.failures += notice.failures
                news.wants_save |= notice.wants_save
                news.is_disbanded |= bool(notice.ticket or notice.ending)
                if notice.signal:
                    news.leaving[host] = notice.signal
                if host in present:
                    news.is_idle &= notice.is_idle
                elif not (notice.ending or (notice.signal and notice.is_idle)):
                    news.lost.append(host)
            elif host in present and notice.ticket == ticket:  # It has yet to see the roster.
                news.is_idle = False
            else:
                news.lost.append(host)
        news.is_finished = len(exited) == sum(map(len, self.ranks.values()))
        if len(roster.hosts) < self._plan.most_hosts:
            members = [notices[host] for host in roster.hosts]
            outsiders = (notices[host] for host in sorted(present - self.ranks.keys()))
            news.joining = [each.host for each in outsiders if _can_join(each, members)]
        self._tell_workers(exited)
        return news

    def all_have_spoken(self, since: float) -> bool:
        """Whether every host of this generation has been heard since then, or is known gone."""
        _, present = self.board.read()
        return all(self.board.has_heard(host, since) for host in present & self.ranks.keys())

    def _tell_workers(self, exited: Collection[int]) -> None:
        if self._store is not None:
            for rank in set(exited) - self._exit_keys:
                self._store.set(exit_key(rank), "")
                self._exit_keys.add(rank)

    def _serve(self) -> int:
        is_first = not self._plan.spans_hosts and self.board.mine.roster is None
        name = self.hosts[self._plan.host_rank].name
        store = self._store = serve_store(name, self._plan.port if is_first else 0)
        return store.port

    def _store_address(self, roster: Roster) -> str:
        """Many a machine resolves its own name to loopback, where no other could reach Gloo."""
        name = self.hosts[roster.hosts[0]].name
        if self._store is None or len(roster.hosts) == 1:
            return name
        seen = self.board.read()[0][roster.hosts[1]].leader_addresses
        shared = [address for address in seen if address in own_addresses()]
        return shared[0] if shared and any(map(is_loopback, resolve(name))) else name

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "shoal"

    def get_run_id(self) -> str:
        return self.board.mine.roster.run_id if self.board.mine.roster else ""

    def num_nodes_waiting(self) -> int:
        """Any but 0 makes elastic's agent regroup, without counting a restart."""
        return int(self.must_regroup)

    def is_closed(self) -> bool:
        return bool(self.board.mine.ending)

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        self.board.close()
        self._store = None
        return True


def _can_join(outsider: Notice, members: Sequence[Notice]) -> bool:
    return not (outsider.signal or outsider.ending) and all(map(outsider.is_in_touch, members))
