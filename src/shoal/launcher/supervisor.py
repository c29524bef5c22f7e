"""The launcher's loop: agree on the hosts, start the workers, watch them, and end or start again.

Every launcher of a job sees the same statuses and applies the same rules, so all of them restart
or end together, and none is in charge.
"""

import signal
import sys
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from enum import Enum, auto

from shoal.base.errors import (
    FolderTakenError,
    NotResumedError,
    ReplicaLostError,
    ShoalError,
    StallError,
    name_replicas,
)
from shoal.cluster import preemption
from shoal.launcher.failures import STOPPED, Failure, FailureReport, ToleratedFailures
from shoal.launcher.hosts.membership import JobStatus, Membership
from shoal.launcher.hosts.status import FAILED, FINISHED
from shoal.launcher.options import LaunchOptions
from shoal.launcher.terminal.output import flush, say
from shoal.launcher.workers.generation import Generation
from shoal.launcher.workers.template import Starter

_POLL_SECONDS = 0.02
_CAUSE_SECONDS = 1.0  # For the replica that others have lost to show why it left.
_LAST_OUTPUT_SECONDS = 3.0  # For a reader to take what a failed or stopped job has printed.
_WHAT_A_RESTART_WOULD_DO = {
    FolderTakenError.__name__: "resume another run",
    NotResumedError.__name__: "lose the same steps",
}


class Next(Enum):
    """What follows a generation of workers, unless the job has failed."""

    FINISH = auto()
    RESTART = auto()  # Uses up one of `--max-restarts`.
    REGROUP = auto()  # Hosts have come or gone, or the script has asked. That uses up none.


class Interrupted(BaseException):
    """The launcher got a signal, which the workers are to get too."""

    def __init__(self, how: signal.Signals) -> None:
        self.how = how


class _DeferredSigterm:
    """Until closed, SIGTERM is only noted, so that the launcher outlasts the workers' save.

    SIGUSR1 counts as SIGTERM. A handler that the program has installed stays in charge.
    """

    def __init__(self) -> None:
        self.has_come = False
        self._previous = {}
        is_main = threading.current_thread() is threading.main_thread()
        for how in preemption.signals_to_put_off():
            if is_main and isinstance(signal.getsignal(how), signal.Handlers):
                self._previous[how] = signal.signal(how, self._note)

    def close(self) -> None:
        for how, previous in self._previous.items():
            signal.signal(how, previous)

    def check(self) -> None:
        if self.has_come:
            raise Interrupted(signal.SIGTERM)

    def _note(self, number: int, frame: object) -> None:
        self.has_come = True


def require_launcher() -> None:
    if sys.platform == "win32":
        raise ShoalError(
            "Shoal cannot start a job on Windows, which lacks the signals that supervise one. Run "
            "the script with plain `python`, for one replica, or start the job under WSL."
        )


def run_job(options: LaunchOptions) -> FailureReport | None:
    """Run to the end, and return what went wrong, if anything did. No process is left.

    After SIGTERM, raises `Interrupted` once the workers have saved and exited.
    """
    require_launcher()
    with closing(_DeferredSigterm()) as sigterm:
        try:
            report = _run_generations(options, sigterm)
            if report is None:  # A slow reader, such as a pager, is to miss nothing.
                flush(options.timeout_seconds, check=sigterm.check)
            return report
        finally:
            flush(_LAST_OUTPUT_SECONDS)


def _run_generations(options: LaunchOptions, sigterm: _DeferredSigterm) -> FailureReport | None:
    with (
        closing(Starter(lambda: sigterm.has_come)) as starter,
        closing(Membership(options)) as membership,
    ):
        bus, generation, restarts, notes = membership.bus, None, 0, dict[str, object]()
        try:
            while placement := membership.join(restarts, sigterm.check):
                generation = Generation(options, placement, starter)
                generation.start(notes)
                outcome = _Supervisor(options, membership, generation, sigterm).watch()
                if isinstance(outcome, FailureReport):
                    bus.publish(ending=FAILED)
                    return outcome
                if outcome is Next.FINISH:
                    return None
                generation.stop(signal.SIGKILL)  # They have saved what they could.
                notes = generation.mailbox.bequest(placement.ranks)
                generation.close()
                restarts = placement.roster.restarts + (outcome is Next.RESTART)
            return None  # The job has finished without this host.
        except (KeyboardInterrupt, Interrupted) as interruption:
            how = interruption.how if isinstance(interruption, Interrupted) else signal.SIGINT
            bus.publish(signal=how)
            if generation:
                generation.stop(how)
            is_needed = generation and not options.is_elastic
            bus.publish(is_idle=True, ending=FAILED if is_needed else "")
            raise
        finally:
            if generation:
                generation.close()


@dataclass
class _Supervisor:
    """Watches one generation of workers, on all its hosts, and decides how it ends."""

    options: LaunchOptions
    membership: Membership
    generation: Generation
    sigterm: _DeferredSigterm

    def __post_init__(self) -> None:
        self.tolerated = ToleratedFailures(self.options.max_lost)

    def watch(self) -> Next | FailureReport:
        while True:
            self.generation.prepare_successors()
            job = self._poll()
            if job.is_finished and not job.failures:
                return self._finish()
            if not job.is_stopping and self.tolerated.tolerate(job.failures):
                for failure in job.failures:  # One that raised may linger, and seem alive.
                    self.generation.kill(failure.rank)
                job.failures = []
            if job.failures:
                job = self._await_cause(job)
            if job.lost:
                return self._on_lost_hosts(job)
            if job.is_stopping or (job.joining and not job.failures):
                return self._on_request_to_stop(job)
            if job.failures:
                return self._on_failures(job.failures)
            if job.is_abandoned:
                return Next.REGROUP
            time.sleep(_POLL_SECONDS)

    def _poll(self) -> JobStatus:
        """Publish this host's status, and return the job's, less the failures already tolerated."""
        codes, tolerated = self.generation.exit_codes(), self.tolerated.ranks
        self.membership.bus.publish(
            exited=[rank for rank, code in codes.items() if code == 0 or rank in tolerated],
            failures=(failures := self.generation.failures()),
            is_idle=None not in codes.values(),
            next_size=self.generation.next_size(failures),
            is_debugging=self.generation.is_debugging,
            signal=signal.SIGTERM if self.sigterm.has_come else 0,
        )
        job = self.membership.job_status()
        if job.is_debugging:
            self.generation.pause_deadlines()
        job.failures = [each for each in job.failures if each.is_ps or each.rank not in tolerated]
        return job

    def _await_cause(self, job: JobStatus) -> JobStatus:
        """Wait while the failures may yet turn out to follow from another, or from a lost host."""
        start = time.monotonic()
        while not job.lost and not job.is_stopping:
            is_unexplained = all(failure.is_consequence for failure in job.failures)
            is_early = time.monotonic() < start + _CAUSE_SECONDS
            # This wait is short too: a silent host of an elastic job counts as lost in seconds.
            is_any_silent = self.options.is_elastic and not self.membership.has_heard_all(start)
            if not (is_unexplained and is_early) and not is_any_silent:
                return self._poll()
            time.sleep(_POLL_SECONDS)
            job = self._poll()
        return job

    def _on_request_to_stop(self, job: JobStatus) -> Next | FailureReport:
        """Let the workers of all hosts save and exit. Then regroup, or end."""
        name = self.membership.name_hosts
        if job.joining:
            say(f"saving, to go on with {name(job.joining)} too.")
        job = self._await_save(job)
        self.sigterm.check()
        if job.is_finished:
            return self._finish()
        if job.lost:
            return self._on_lost_hosts(job)
        if (job.next_size or self.generation.wants_another_seed()) and not job.leaving:
            return Next.REGROUP
        if self.options.is_elastic and (job.wants_save or job.leaving):
            if job.leaving:
                say(f"{name(job.leaving)} left the job.")
            return Next.REGROUP
        if not job.leaving:
            return FailureReport([each for each in job.failures if each.exit_code == STOPPED])
        host, how = min(job.leaving.items())
        code = STOPPED if how == signal.SIGTERM else -how
        remark = f"The launcher on {name([host])} got {signal.Signals(how).name}."
        return FailureReport([Failure(rank, code) for rank in self.membership.ranks[host]], remark)

    def _await_save(self, job: JobStatus) -> JobStatus:
        """Give the workers the grace period. Meanwhile the store and the `ps` tasks stay up."""
        bus, grace = self.membership.bus, self.options.grace_seconds
        deadline = time.monotonic() + grace
        while True:
            if (job.leaving or job.joining or job.wants_save) and not bus.mine.wants_save:
                bus.publish(wants_save=True)
                self.generation.signal_workers(signal.SIGTERM)
            time.sleep(_POLL_SECONDS)
            job = self._poll()
            if job.is_idle or job.lost or time.monotonic() > deadline:
                break
        late = [rank for rank, code in self.generation.exit_codes().items() if code is None]
        if late and not job.lost:
            say(
                f"killed {name_replicas(late)}, still running {grace:g} s after SIGTERM. If a step "
                "and a save take so long, raise --grace."
            )
        causes = [failure for failure in job.failures if not failure.is_consequence]
        if crashes := [each for each in causes if each.exit_code not in (STOPPED, -signal.SIGTERM)]:
            say(f"as the workers stopped, {FailureReport(crashes)}")
        self.generation.stop(signal.SIGKILL)
        return job

    def _on_lost_hosts(self, job: JobStatus) -> Next | FailureReport:
        self.sigterm.check()
        names = self.membership.name_hosts(job.lost)
        ranks = [rank for host in job.lost for rank in self.membership.ranks[host]]
        if self.options.is_elastic:
            say(f"lost {names}.")
        self._await_rescue(ranks)
        if self.options.is_elastic:
            return Next.REGROUP
        text = f"The launcher on {names} is gone or cut off. Check that host and the network."
        lost = [Failure(r, 1, False, time.time(), ReplicaLostError.__name__, text) for r in ranks]
        remark = "To go on without a host, add --min-hosts." if self.options.max_restarts else ""
        return FailureReport(job.failures + lost, remark)

    def _on_failures(self, failures: list[Failure]) -> Next | FailureReport:
        lost = [f.rank for f in failures if not (f.is_ps or f.is_consequence)]
        kinds = {failure.kind for failure in failures}
        self._await_rescue(lost, has_stalled=StallError.__name__ in kinds)
        remark, limit = self.tolerated.explain(failures), self.options.max_restarts
        if limit and (reason := max(_WHAT_A_RESTART_WOULD_DO.get(kind, "") for kind in kinds)):
            return FailureReport(failures, f"A restart would {reason}, so none is made.")
        if (used := self.generation.placement.roster.restarts) < limit:
            say(f"{FailureReport(failures, remark)}\nThis is restart {used + 1} of {limit}.")
            return Next.RESTART
        if limit:
            remark = f"{remark}\nNo restart is left of --max-restarts {limit}.".lstrip()
        return FailureReport(failures, remark)

    def _await_rescue(self, lost: list[int], has_stalled: bool = False) -> None:
        if outcome := self.generation.await_rescue(lost, has_stalled):
            say(outcome)

    def _finish(self) -> Next:
        self.membership.bus.publish(ending=FINISHED)
        self.generation.let_servers_finish()
        if self.tolerated.ranks:
            say(f"the job finished without {name_replicas(self.tolerated.ranks)}.")
        return Next.FINISH
