"""One generation of this host's workers and `ps` tasks, and the variables that they start with."""

import os
import secrets
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

from torch.distributed.elastic.agent.server.api import Worker, WorkerGroup

from shoal.base import environment, timeline
from shoal.cluster.deadline import choose_timeout
from shoal.cluster.machine import usable_cores
from shoal.launcher.crew import Crew
from shoal.launcher.local_cluster import LocalCluster
from shoal.launcher.plan import Plan

_CLEAN_UP_SECONDS = 3.0
_TORCHRUN = (  # The variables that give a process its place among the replicas.
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
)


class Generation:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.workers = Crew(folder)
        self.servers = Crew(folder, is_ps=True) if plan.ps else None
        self._plan = plan
        self._cluster = LocalCluster(plan.replicas, plan.ps) if plan.ps else None
        self._secret = environment.secret() or secrets.token_hex(32)

    def start(self, group: WorkerGroup, restarts: int) -> dict[int, int]:
        """Start every process, and return the workers' pids by local rank."""
        if self.servers is not None:
            for index in range(self._plan.ps):
                self.servers.start(index, self._plan.command, self._ps_environment(index))
        return {
            worker.local_rank: self.workers.start(
                worker.global_rank, self._plan.command, self._environment(group, worker, restarts)
            )
            for worker in group.workers
        }

    def let_servers_finish(self) -> None:
        if self.servers is not None:
            self.servers.wait(_CLEAN_UP_SECONDS)  # They leave by themselves, as a rule.

    def stop(self, how: signal.Signals) -> None:
        """Give the processes this signal and a moment to clean up, and kill what is left."""
        with ExitStack() as stack:  # Workers first: they may need the servers as they clean up.
            if self._cluster is not None:
                stack.callback(self._cluster.close)
            if self.servers is not None:  # After SIGTERM they would serve on, for nobody.
                ending = signal.SIGKILL if how == signal.SIGTERM else how
                stack.callback(self.servers.stop, ending, _CLEAN_UP_SECONDS)
            stack.callback(self.workers.stop, how, _CLEAN_UP_SECONDS)

    def _environment(self, group: WorkerGroup, worker: Worker, restarts: int) -> dict[str, str]:
        """A replica's variables, which include those that torchrun sets."""
        torchrun = {
            "RANK": worker.global_rank,
            "WORLD_SIZE": worker.world_size,
            "LOCAL_RANK": worker.local_rank,
            "LOCAL_WORLD_SIZE": self._plan.replicas,
            "GROUP_RANK": group.group_rank,
            "GROUP_WORLD_SIZE": group.group_world_size,
            "ROLE_NAME": group.spec.role,
            "ROLE_RANK": worker.role_rank,
            "ROLE_WORLD_SIZE": worker.role_world_size,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_RUN_ID": group.spec.rdzv_handler.get_run_id(),
            "TORCHELASTIC_RESTART_COUNT": restarts,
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
            "SHOAL_GRACE": plan.grace_seconds,
            "SHOAL_MAX_LOST": plan.max_lost,
            "SHOAL_LAUNCHER_REPORTS_LOST": 1,
        }
        if self._cluster is not None:
            fixed["TF_CONFIG"] = self._cluster.tf_config(job, index)
        if plan.spans_hosts:
            fixed["SHOAL_HOST"] = plan.hosts[plan.host_rank].name
        else:
            fixed["SHOAL_SECRET"] = self._secret
            defaults["GLOO_SOCKET_IFNAME"] = loopback_interface()  # For the user's process group.
        if plan.profile:
            fixed[timeline.VARIABLE] = plan.profile
        if plan.interface:
            fixed["GLOO_SOCKET_IFNAME"] = plan.interface
            fixed["NCCL_SOCKET_IFNAME"] = f"={plan.interface}"  # Without "=" it is a prefix.
        return {name: str(value) for name, value in {**defaults, **os.environ, **fixed}.items()}


def loopback_interface() -> str:
    return "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"
