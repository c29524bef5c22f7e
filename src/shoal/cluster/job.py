"""This process's place in a job, from its arguments, its launcher and its scheduler."""

import zlib
from dataclasses import dataclass

import torch.distributed as dist

from shoal.base.environment import number, variable
from shoal.cluster.addresses import DEFAULT_PORT, LOOPBACK, port_number
from shoal.cluster.claims import Claim, from_cluster, from_torchrun
from shoal.cluster.schedulers import from_scheduler, refuse_idle_slurm_tasks
from shoal.cluster.spec import TRAINING_JOBS, ClusterLike, ClusterSpec, Task, TaskLike

_DERIVED_PORTS = range(20000, 29400)  # Below torchrun's, and those that the system hands out.


@dataclass(frozen=True)
class Job:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    host: str | None = None  # Where the job's store listens. None: use torch.distributed's.
    port: int = 0
    cluster: ClusterSpec | None = None
    task: Task | None = None
    source: str = "no launcher, scheduler or cluster"
    run_id: str = ""  # Keeps apart two jobs that happen to derive the same port.

    @property
    def trains(self) -> bool:
        """False on a cluster's `ps` and `evaluator` tasks, each of which is a job of one."""
        return self.task is None or self.task.type in TRAINING_JOBS


def find_job(cluster: ClusterLike | None = None, task: TaskLike | None = None) -> Job:
    """The job that this process was started in; a job of one if nothing says otherwise.

    Raises `ValueError` if the settings are incomplete, or if two of them disagree.
    """
    declared = from_cluster(cluster, task)
    spec, own = (declared.cluster, declared.task) if declared else (None, None)
    if declared and own and own.type not in TRAINING_JOBS:
        return Job(cluster=spec, task=own, source=declared.source)
    if dist.is_available() and dist.is_initialized():
        rank, size, source = dist.get_rank(), dist.get_world_size(), "torch.distributed"
        local_rank = number("LOCAL_RANK", declared.local_rank if declared else rank)
        _require_agreement([Claim(source, rank, size, local_rank), *filter(None, [declared])])
        return Job(rank, size, local_rank, cluster=spec, task=own, source=source)

    launched, scheduled = from_torchrun(), from_scheduler()
    if scheduled and (launched or declared):
        # A scheduler may start one launcher a host, or one task that then starts the others.
        starts_launchers = launched and scheduled.size == number("GROUP_WORLD_SIZE", 0)
        # It may also start all of a cluster's tasks, and not only those that train.
        starts_tasks = not launched and spec and scheduled.size == sum(map(len, spec.values()))
        if scheduled.size == 1 or starts_launchers or starts_tasks:
            scheduled = None
    claims = [claim for claim in (launched, declared, scheduled) if claim]
    _require_agreement(claims)
    if not launched and not declared and (not scheduled or scheduled.size == 1):
        refuse_idle_slurm_tasks()
    if not claims:
        return Job()
    first = claims[0]
    if first.size == 1:
        return Job(cluster=spec, task=own, source=first.source)
    host, port = _meeting_place(first)
    return Job(
        first.rank, first.size, first.local_rank, host, port, spec, own, first.source, first.run_id
    )


def _require_agreement(claims: list[Claim]) -> None:
    if len({(claim.rank, claim.size) for claim in claims}) > 1:
        raise ValueError(
            f"The job's settings conflict: this is {', but '.join(map(str, claims))}. Start the "
            "job in one way only, or unset the variables that are left over from another."
        )


def _meeting_place(claim: Claim) -> tuple[str, int]:
    if claim.host and claim.port:
        return claim.host, claim.port
    host = LOOPBACK if claim.host == LOOPBACK else variable("MASTER_ADDR") or claim.host
    if host is None:
        raise ValueError(
            f"This is {claim}, but nothing says where process 0 is. Set MASTER_ADDR to its host "
            "in every process: `mpiexec -n 8 env MASTER_ADDR=node1 python train.py`."
        )
    if variable("MASTER_PORT"):
        return host, port_number(variable("MASTER_PORT"), "MASTER_PORT")
    if claim.run_id:
        return host, _DERIVED_PORTS[zlib.crc32(claim.run_id.encode()) % len(_DERIVED_PORTS)]
    return host, DEFAULT_PORT
