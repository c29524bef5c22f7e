"""Supervising a host's workers, as an agent of torch.distributed.elastic."""

import os
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.distributed import DistError
from torch.distributed.elastic.agent.server import api as elastic
from torch.distributed.elastic.events import Event, EventSource

from shoal.base.errors import ReplicaLostError
from shoal.cluster.hosts import Host
from shoal.cluster.machine import usable_cores
from shoal.cluster.patience import choose_timeout
from shoal.launch.crew import Crew
from shoal.launch.local_cluster import LocalCluster
from shoal.launch.losses import Losses
from shoal.launch.meeting import ManyHosts, Meeting, OneHost
from shoal.launch.report import Failure, Report

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 3.0  # For workers to clean up after a signal.
_CAUSE_SECONDS = 1.0  # For the replica that others have lost to show why it left.
_TORCHRUN = (  # The variables that give a process its place among the replicas.
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
)


@dataclass(frozen=True)
class Plan:
    """What to run, and how."""

    command: Sequence[str]  # A script or `-m module`, with its arguments.
    replicas: int  # On this host.
    timeout: float | None = None
    port: int = 0
    hosts: Sequence[Host] = ()  # All of the job's, where it has several.
    host_rank: int = 0
    interface: str | None = None
    ps: int = 0  # Parameter servers, which run the same command.
    max_lost: int = 0  # Replicas other than the chief that may die while the rest go on.

    @property
    def spans_hosts(self) -> bool:
        return len(self.hosts) > 1

    def __post_init__(self) -> None:
        if isinstance(self.replicas, bool) or not isinstance(self.replicas, int):
            raise TypeError(f"The number of replicas must be an int, not {self.replicas!r}.")
        if self.replicas < 1:
            raise ValueError(f"A job needs at least 1 replica, not {self.replicas}. Try 2.")
        if isinstance(self.ps, bool) or not isinstance(self.ps, int):
            raise TypeError(f"The number of ps tasks must be an int, not {self.ps!r}.")
        if self.ps < 0:
            raise ValueError(f"The number of ps tasks must be 0 or more, not {self.ps}. Try 1.")
        if self.ps and self.spans_hosts:
            raise ValueError(
                f"--ps starts parameter servers on one host, but this job has {len(self.hosts)}. "
                "Describe the cluster in TF_CONFIG, and start each task with `python train.py`."
            )
        if self.max_lost < 0:
            raise ValueError(f"--max-lost must be 0 or more, not {self.max_lost}. Try 1.")
        choose_timeout(self.timeout)


class Interrupted(BaseException):
    """The launcher got a signal, which the workers are to get too."""

    def __init__(self, how: signal.Signals) -> None:
        self.how = how


def run_job(plan: Plan) -> Report | None:
    """Run to the end, and return what went wrong, if anything did. No process is left."""
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        try:
            return _Agent(plan, Path(folder)).supervise()
        except DistError as error:
            raise ReplicaLostError(
                f"The job's store failed before the workers had started ({error}). See the output "
                "of the first host's launcher, and give each job its own --port."
            ) from None


def _meet(plan: Plan) -> Meeting:
    if plan.spans_hosts:
        return ManyHosts(plan.hosts, plan.host_rank, plan.port, choose_timeout(plan.timeout))
    return OneHost(plan.port)


class _Agent(elastic.SimpleElasticAgent):
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan = plan
        self._folder = folder
        self._meeting = _meet(plan)
        self._crew: Crew | None = None
        self._servers: Crew | None = None
        self._cluster = LocalCluster(plan.replicas, plan.ps) if plan.ps else None
        self._secret = os.environ.get("SHOAL_SECRET") or secrets.token_hex(32)
        self._losses = Losses(plan.max_lost)
        self._report: Report | None = None
        super().__init__(
            elastic.WorkerSpec(
                role="default",
                local_world_size=plan.replicas,
                rdzv_handler=self._meeting,
                entrypoint=plan.command[0],
                max_restarts=0,
                monitor_interval=_POLL_SECONDS,
            )
        )

    def supervise(self) -> Report | None:
        try:
            self._invoke_run()
            if self._report is None and self._servers is not None:
                self._servers.wait(_GRACE_SECONDS)  # They leave by themselves, as a rule.
        except KeyboardInterrupt:
            self._abandon(signal.SIGINT)
            raise
        except Interrupted as interruption:
            self._abandon(interruption.how)
            raise
        finally:
            self._shutdown()
            self._meeting.shutdown()
            if self._cluster is not None:
                self._cluster.close()
        if self._report is None:
            self._losses.sum_up()
        return self._report

    def _abandon(self, how: signal.Signals) -> None:
        ranks = self._crew.exit_codes() if self._crew else {}
        self._meeting.announce(ranks, [Failure(rank, -how) for rank in ranks])
        self._shutdown(how)

    def _start_workers(self, worker_group: elastic.WorkerGroup) -> dict[int, Any]:
        if self._cluster is not None:
            self._servers = Crew(self._folder, is_ps=True)
            for index in range(self._plan.ps):
                self._servers.start(index, self._plan.command, self._ps_environment(index))
        crew = self._crew = Crew(self._folder)
        return {
            worker.local_rank: crew.start(
                worker.global_rank, self._plan.command, self._environment(worker_group, worker)
            )
            for worker in worker_group.workers
        }

    def _monitor_workers(self, worker_group: elastic.WorkerGroup) -> elastic.RunResult:
        assert self._crew is not None
        codes = self._crew.exit_codes()
        failures = self._compare_notes(self._crew)
        if self._losses.tolerate(failures):
            for failure in failures:
                self._crew.kill(failure.rank)  # One that raised may linger, and seem alive.
        else:
            deadline = time.monotonic() + _CAUSE_SECONDS
            while all(f.is_consequence for f in failures) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                failures = self._compare_notes(self._crew) or failures
            self._report = Report(failures, self._losses.explain(failures))
            return elastic.RunResult(elastic.WorkerState.FAILED)
        # After a loss, go round once more, to tell the other hosts.
        if failures or None in codes.values() or self._meeting.is_needed():
            return elastic.RunResult(elastic.WorkerState.HEALTHY)
        return elastic.RunResult(elastic.WorkerState.SUCCEEDED)

    def _compare_notes(self, crew: Crew) -> list[Failure]:
        """Tell the other hosts how this one's workers fare, and return all new failures."""
        exited = [rank for rank, code in crew.exit_codes().items() if code == 0]
        failures = crew.failures()
        self._meeting.announce([*exited, *self._losses.ranks], failures)
        servers = self._servers.failures() if self._servers else []
        return self._losses.new([*failures, *servers, *self._meeting.failures_elsewhere()])

    def _exit_barrier(self) -> None:
        pass  # `is_needed` has done this, and unlike the inherited one it notices a lost host.

    def _stop_workers(self, worker_group: elastic.WorkerGroup, *_: Any, **__: Any) -> None:
        self._shutdown()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 0) -> None:
        crews, self._servers, self._crew = (self._servers, self._crew), None, None
        with ExitStack() as stack:  # Workers first: they may need the servers as they clean up.
            for crew in filter(None, crews):
                stack.callback(crew.stop, death_sig, _GRACE_SECONDS)

    def _construct_event(self, state: str, source: EventSource, *_: Any, **__: Any) -> Event:
        # The inherited one looks up this machine's name, which can take many seconds to fail.
        return Event(f"shoal.{state}", source)

    def _environment(self, group: elastic.WorkerGroup, worker: elastic.Worker) -> dict[str, str]:
        """A replica's variables, which include those that torchrun sets."""
        plan = self._plan
        torchrun = {
            "RANK": worker.global_rank,
            "WORLD_SIZE": worker.world_size,
            "LOCAL_RANK": worker.local_rank,
            "LOCAL_WORLD_SIZE": plan.replicas,
            "GROUP_RANK": group.group_rank,
            "GROUP_WORLD_SIZE": group.group_world_size,
            "ROLE_NAME": group.spec.role,
            "ROLE_RANK": worker.role_rank,
            "ROLE_WORLD_SIZE": worker.role_world_size,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_RUN_ID": self._meeting.get_run_id(),
            "TORCHELASTIC_RESTART_COUNT": group.spec.max_restarts - self._remaining_restarts,
            "TORCHELASTIC_MAX_RESTARTS": group.spec.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        own = {name: str(value) for name, value in torchrun.items()}
        return self._task_environment("worker", worker.global_rank) | own

    def _ps_environment(self, index: int) -> dict[str, str]:
        """A `ps` task is no replica, even where the launcher has inherited a rank."""
        variables = self._task_environment("ps", index)
        return {name: value for name, value in variables.items() if name not in _TORCHRUN}

    def _task_environment(self, job: str, index: int) -> dict[str, str]:
        """The user's variables, over our defaults and under those that describe the job."""
        plan = self._plan
        defaults: dict[str, object] = {
            "OMP_NUM_THREADS": max(1, usable_cores() // (plan.replicas + plan.ps)),
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        }
        fixed: dict[str, object] = {
            "SHOAL_TIMEOUT": choose_timeout(plan.timeout),
            "SHOAL_MAX_LOST": plan.max_lost,
            "SHOAL_LAUNCHER_REPORTS_LOST": 1,
        }
        if self._cluster is not None:
            fixed["TF_CONFIG"] = self._cluster.tf_config(job, index)
        if plan.spans_hosts:
            fixed["SHOAL_HOST"] = plan.hosts[plan.host_rank].name
        else:
            fixed["SHOAL_SECRET"] = self._secret
            defaults["GLOO_SOCKET_IFNAME"] = _loopback_interface()  # For the user's process group.
        if plan.interface:
            fixed["GLOO_SOCKET_IFNAME"] = plan.interface
            fixed["NCCL_SOCKET_IFNAME"] = f"={plan.interface}"  # Without "=" it is a prefix.
        return {name: str(value) for name, value in {**defaults, **os.environ, **fixed}.items()}


def _loopback_interface() -> str:
    return "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"
