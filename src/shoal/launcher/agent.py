"""Supervising a host's workers, as an agent of torch.distributed.elastic.

Elastic's loop starts a generation of workers, asks how it fares, and restarts it. Every launcher
of a job hears the same news and answers by the same rules, so all restart or end together.
"""

import signal
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch.distributed.elastic.agent.server import api as elastic
from torch.distributed.elastic.agent.server.api import WorkerState
from torch.distributed.elastic.events import Event, EventSource
from torch.distributed.elastic.rendezvous import RendezvousGracefulExitError

from shoal.base.errors import ReplicaLostError, name_replicas
from shoal.cluster.hosts import name_hosts
from shoal.launcher.generation import Generation
from shoal.launcher.losses import Losses
from shoal.launcher.meeting import Meeting, News
from shoal.launcher.notice import FAILED, FINISHED
from shoal.launcher.output import say
from shoal.launcher.plan import Plan
from shoal.launcher.report import STOPPED, Failure, Report
from shoal.launcher.signals import Interrupted, Preemption

_POLL_SECONDS = 0.02
_CAUSE_SECONDS = 1.0  # For the replica that others have lost to show why it left.


def run_job(plan: Plan) -> Report | None:
    """Run to the end, and return what went wrong, if anything did. No process is left.

    After SIGTERM, raises `Interrupted` once the workers have saved and exited.
    """
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder, Preemption() as preemption:
        return _Agent(plan, Path(folder), preemption).supervise()


class _Agent(elastic.SimpleElasticAgent):
    def __init__(self, plan: Plan, folder: Path, preemption: Preemption) -> None:
        self._plan = plan
        self._folder = folder
        self._preemption = preemption
        self._meeting = Meeting(plan, preemption.check)
        self._board = self._meeting.board
        self._generation: Generation | None = None
        self._losses = Losses(plan.max_lost)
        self._report: Report | None = None
        super().__init__(
            elastic.WorkerSpec(
                role="default",
                local_world_size=plan.replicas,
                rdzv_handler=self._meeting,
                entrypoint=plan.command[0],
                max_restarts=plan.max_restarts,
                monitor_interval=_POLL_SECONDS,
            )
        )

    def supervise(self) -> Report | None:
        try:
            self._invoke_run()
            if self._report is None and self._generation is not None:
                self._generation.let_servers_finish()
                self._losses.sum_up()
        except RendezvousGracefulExitError:  # The job has finished without this host.
            pass
        except KeyboardInterrupt:
            self._leave(signal.SIGINT)
            raise
        except Interrupted as interruption:
            self._leave(interruption.how)
            raise
        finally:
            self._shutdown()
            self._meeting.shutdown()
        return self._report

    def _leave(self, how: signal.Signals) -> None:
        self._board.post(signal=how)
        self._shutdown(how)
        is_missed = self._board.mine.roster and not self._plan.is_elastic
        self._board.post(is_idle=True, ending=FAILED if is_missed else "")

    # What elastic's loop calls.

    def _assign_worker_ranks(self, *_: Any, **__: Any) -> list[elastic.Worker]:
        size = sum(map(len, self._meeting.ranks.values()))
        ranks = self._meeting.ranks[self._plan.host_rank]
        return [elastic.Worker(local, rank, rank, size, size) for local, rank in enumerate(ranks)]

    def _start_workers(self, worker_group: elastic.WorkerGroup) -> dict[int, Any]:
        plan, meeting = self._plan, self._meeting
        if plan.is_elastic:
            replicas = name_replicas(meeting.ranks[plan.host_rank])
            say(f"the job runs on {self._name(meeting.ranks)}, with {replicas} here.")
        self._remaining_restarts = plan.max_restarts - meeting.restarts
        self._losses = Losses(plan.max_lost)
        self._generation = Generation(plan, self._folder)
        return self._generation.start(worker_group, meeting.restarts)

    def _monitor_workers(self, worker_group: elastic.WorkerGroup) -> elastic.RunResult:
        return elastic.RunResult(self._decide())

    def _stop_workers(self, worker_group: elastic.WorkerGroup, *_: Any, **__: Any) -> None:
        # With a peer dead, no worker can save. One that tries would only hold up the restart.
        self._shutdown(signal.SIGTERM if self._report else signal.SIGKILL)

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 0) -> None:
        generation, self._generation = self._generation, None
        if generation is not None:
            generation.stop(death_sig)

    def _exit_barrier(self) -> None:
        pass  # Success is that of all hosts, and unlike the inherited wait ours notices a lost one.

    def _construct_event(self, state: str, source: EventSource, *_: Any, **__: Any) -> Event:
        # The inherited one looks up this machine's name, which can take many seconds to fail.
        return Event(f"shoal.{state}", source)

    # The rules.

    def _decide(self) -> WorkerState:
        assert self._generation is not None
        news = self._compare_notes()
        if news.is_finished and not news.failures:
            return self._finish()
        if not _is_interrupted(news) and self._losses.tolerate(news.failures):
            for failure in news.failures:  # One that raised may linger, and seem alive.
                self._generation.workers.kill(failure.rank)
            news.failures = []
        if news.failures:
            news = self._find_cause(news)
        if news.lost:
            return self._lose(news)
        if _is_interrupted(news) or (news.joining and not news.failures):
            return self._wind_down(news)
        if news.failures:
            return self._fail(news.failures)
        return self._regroup() if news.is_disbanded else WorkerState.HEALTHY

    def _compare_notes(self) -> News:
        """Tell the other hosts how this one fares. Losses that were tolerated are no news."""
        assert self._generation is not None
        workers, servers = self._generation.workers, self._generation.servers
        codes = workers.exit_codes()
        self._board.post(
            exited=[
                rank for rank, code in codes.items() if code == 0 or rank in self._losses.ranks
            ],
            failures=workers.failures() + (servers.failures() if servers else []),
            is_idle=None not in codes.values(),
            signal=signal.SIGTERM if self._preemption.has_come else 0,
        )
        news = self._meeting.news()
        news.failures = self._losses.new(news.failures)
        return news

    def _find_cause(self, news: News) -> News:
        """Wait while the failures may yet turn out to follow from another, or from a lost host."""
        start = time.monotonic()
        while not news.lost and not _is_interrupted(news):
            is_unexplained = all(failure.is_consequence for failure in news.failures)
            is_early = time.monotonic() < start + _CAUSE_SECONDS
            # A host that does not speak is lost within seconds.
            is_quiet = self._plan.is_elastic and not self._meeting.all_have_spoken(start)
            if not (is_unexplained and is_early) and not is_quiet:
                return self._compare_notes()
            time.sleep(_POLL_SECONDS)
            news = self._compare_notes()
        return news

    def _wind_down(self, news: News) -> WorkerState:
        """Let the workers of all hosts save and exit. Then regroup, or end."""
        if news.joining:
            say(f"saving, to go on with {self._name(news.joining)} too.")
        news = self._await_save(news)
        self._preemption.check()
        if news.is_finished:
            return self._finish()
        if news.lost:
            return self._lose(news)
        if self._plan.is_elastic and (news.wants_save or news.leaving):
            if news.leaving:
                say(f"{self._name(news.leaving)} left the job.")
            return self._regroup()
        if not news.leaving:
            return self._end(Report([f for f in news.failures if f.exit_code == STOPPED]))
        host, how = min(news.leaving.items())
        code = STOPPED if how == signal.SIGTERM else -how
        remark = f"The launcher on {self._name([host])} got {signal.Signals(how).name}."
        return self._end(
            Report([Failure(rank, code) for rank in self._meeting.ranks[host]], remark)
        )

    def _await_save(self, news: News) -> News:
        """Meanwhile the store and the `ps` tasks stay up."""
        assert self._generation is not None
        workers, grace = self._generation.workers, self._plan.grace_seconds
        deadline = time.monotonic() + grace
        while True:
            if (
                news.leaving or news.joining or news.wants_save
            ) and not self._board.mine.wants_save:
                self._board.post(wants_save=True)
                workers.send(signal.SIGTERM)
            time.sleep(_POLL_SECONDS)
            news = self._compare_notes()
            if news.is_idle or news.lost or time.monotonic() > deadline:
                break
        late = [rank for rank, code in workers.exit_codes().items() if code is None]
        if late and not news.lost:
            say(
                f"killed {name_replicas(late)}, still running {grace:g} s after SIGTERM. If a step "
                "and a save take so long, raise --grace."
            )
        if crashes := [failure for failure in news.failures if failure.is_crash]:
            say(f"as the workers stopped, {Report(crashes)}")
        self._shutdown(signal.SIGKILL)
        return news

    def _lose(self, news: News) -> WorkerState:
        self._preemption.check()
        names = self._name(news.lost)
        if self._plan.is_elastic:
            say(f"lost {names}. Going back to the last checkpoint.")
            return self._regroup()
        text = f"The launcher on {names} is gone or cut off. Check that host and the network."
        ranks = [rank for host in news.lost for rank in self._meeting.ranks[host]]
        lost = [Failure(rank, 1, time.time(), ReplicaLostError.__name__, text) for rank in ranks]
        remark = "To go on without a host, add --min-hosts." if self._plan.max_restarts else ""
        return self._end(Report(news.failures + lost, remark))

    def _fail(self, failures: list[Failure]) -> WorkerState:
        remark, limit = self._losses.explain(failures), self._plan.max_restarts
        if self._remaining_restarts > 0:
            self._meeting.restarts += 1
            say(f"{Report(failures, remark)}\nThis is restart {self._meeting.restarts} of {limit}.")
            return WorkerState.FAILED
        if limit:
            remark = f"{remark}\nNo restart is left of --max-restarts {limit}.".lstrip()
        return self._end(Report(failures, remark))

    def _regroup(self) -> WorkerState:
        self._meeting.must_regroup = True
        return WorkerState.HEALTHY

    def _finish(self) -> WorkerState:
        self._board.post(ending=FINISHED)
        return WorkerState.SUCCEEDED

    def _end(self, report: Report) -> WorkerState:
        self._report, self._remaining_restarts = report, 0
        self._board.post(ending=FAILED)
        return WorkerState.FAILED

    def _name(self, hosts: Collection[int]) -> str:
        return name_hosts(self._meeting.hosts, hosts)


def _is_interrupted(news: News) -> bool:
    """Whether a launcher or a worker, on any host, has been told to stop."""
    has_stopped = any(failure.exit_code == STOPPED for failure in news.failures)
    return bool(news.leaving) or news.wants_save or has_stopped
