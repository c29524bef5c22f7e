"""This process's place in a job, from its arguments, its launcher and its scheduler.

Each of these sources may claim a `Job` for the process, and `find_job` reconciles the claims.
"""

import os
import zlib
from dataclasses import dataclass, replace

import psutil
import torch.distributed as dist

from shoal.base.environment import number, variable
from shoal.cluster import addresses
from shoal.cluster.addresses import DEFAULT_PORT, LOOPBACK, is_loopback, port_number
from shoal.cluster.hosts import expand
from shoal.cluster.spec import TRAINING_JOBS, ClusterLike, ClusterSpec, Task, TaskLike, find_task
from shoal.cluster.text import parse_json

_DERIVED_PORTS = range(20000, 29400)  # Below torchrun's, and those that the system hands out.
_SPECIAL_STEPS = 0xFFFFFFF0  # From here up are the ids of batch scripts and interactive shells.


@dataclass(frozen=True)
class Job:
    source: str = "no launcher, scheduler or cluster"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    host: str | None = None  # Where the job's store listens. None: unknown, or torch.distributed's.
    port: int = 0
    cluster: ClusterSpec | None = None
    task: Task | None = None
    run_id: str = ""  # The same in all of the job's processes, and in no other job's.

    def __str__(self) -> str:
        return f"process {self.rank} of {self.size} by {self.source}"

    @property
    def trains(self) -> bool:
        """False on a cluster's `ps` and `evaluator` tasks, each of which is a job of one."""
        return self.task is None or self.task.type in TRAINING_JOBS


def find_job(cluster: ClusterLike | None = None, task: TaskLike | None = None) -> Job:
    """The job that this process was started in; a job of one if nothing says otherwise.

    Raises `ValueError` if the settings are incomplete, or if two of them disagree.
    """
    declared = _from_cluster(cluster, task)
    spec, own = (declared.cluster, declared.task) if declared else (None, None)
    if declared and not declared.trains:
        return declared
    if dist.is_available() and dist.is_initialized():
        rank, size, source = dist.get_rank(), dist.get_world_size(), "torch.distributed"
        local_rank = number("LOCAL_RANK", declared.local_rank if declared else rank)
        job = Job(source, rank, size, local_rank, cluster=spec, task=own)
        _require_agreement([job, declared or job])
        return job

    launched = _from_torchrun()
    # `mpiexec` comes first: inside an allocation, Slurm's variables describe only its daemons.
    scheduled = _from_open_mpi() or _from_mpich() or _from_srun()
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
        _refuse_idle_slurm_tasks()
    if not claims:
        return Job()
    first = claims[0]
    if first.size == 1:
        return Job(first.source, cluster=spec, task=own)
    host, port = _meeting_place(first)
    return replace(first, host=host, port=port, cluster=spec, task=own)


def _require_agreement(claims: list[Job]) -> None:
    if len({(claim.rank, claim.size) for claim in claims}) > 1:
        raise ValueError(
            f"The job's settings conflict: this is {', but '.join(map(str, claims))}. Start the "
            "job in one way only, or unset the variables that are left over from another."
        )


def _meeting_place(claim: Job) -> tuple[str, int]:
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


def _from_torchrun() -> Job | None:
    """torchrun's variables, which `shoal run` sets too."""
    if not variable("RANK") and not variable("WORLD_SIZE"):
        return None
    if (number("RANK", 0), number("WORLD_SIZE", 0)) != (0, 1):
        _require(
            ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
            "Start with `shoal run` or `torchrun`, or unset RANK and WORLD_SIZE to train alone.",
        )
    rank, size = _rank_and_size("RANK", "WORLD_SIZE")
    return Job("RANK and WORLD_SIZE", rank, size, number("LOCAL_RANK", rank))


def _from_cluster(cluster: ClusterLike | None, task: TaskLike | None) -> Job | None:
    """The arguments; and `TF_CONFIG`, for whichever of them is None."""
    if cluster is not None and task is not None:
        return _place("the `cluster` argument", cluster, task)
    config = parse_json(variable("TF_CONFIG") or "{}", "TF_CONFIG")
    for key in config:
        if "cluster" not in config and key not in ("task", "environment", "rpc_layer", "job"):
            raise ValueError(f'TF_CONFIG has {key!r} but no `cluster`. Put jobs under "cluster".')
    chosen = config.get("task") or None if task is None else task
    if cluster is not None:
        return _place("the `cluster` argument", cluster, chosen)
    if config.get("cluster") in (None, {}):
        if chosen is not None:
            raise ValueError(
                "There is a `task` but no `cluster`, as an argument or in TF_CONFIG. Give both, "
                "or neither to train alone."
            )
        return None
    try:
        return _place("TF_CONFIG", config["cluster"], chosen)
    except ValueError as error:
        raise ValueError(f"In TF_CONFIG: {error}") from None


def _place(source: str, jobs: ClusterLike, named: object) -> Job:
    cluster = ClusterSpec(jobs)
    if not (workers := cluster.workers):
        raise ValueError(f"{cluster} has no task to train on. Add a 'chief' or a 'worker' job.")
    task = find_task(cluster, named)
    if task.type not in TRAINING_JOBS:
        return Job(source, cluster=cluster, task=task)
    rank = workers.index(task)
    places = [addresses.split_address(cluster[kind][index]) for kind, index in workers]
    addresses.require_reachable([host for host, _ in places])
    machines = [LOOPBACK if is_loopback(host) else host for host, _ in places]
    host, port = places[0]
    if len(set(machines)) == 1 and not is_loopback(host):
        host = LOOPBACK
    local_rank = machines[:rank].count(machines[rank])
    return Job(source, rank, len(workers), local_rank, host, port, cluster, task)


def _from_open_mpi() -> Job | None:
    names = [f"OMPI_COMM_WORLD_{end}" for end in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    if not any(map(variable, names[:2])):
        return None
    return _from_mpi("Open MPI", names, variable("PMIX_NAMESPACE"))


def _from_mpich() -> Job | None:
    names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    if not any(map(variable, names[:2])):
        return None
    if _in_slurm_step() and not variable("MPI_LOCALNRANKS"):  # `srun --mpi=pmi2` sets PMI_RANK.
        return None
    # No variable tells MPICH's jobs apart, but on one host all ranks descend from one proxy.
    proxies = (p.pid for p in psutil.Process().parents() if "pmi_proxy" in p.name())
    run_id = str(next(proxies, os.getppid())) if _on_one_host(names) else ""
    return _from_mpi("MPICH", names, run_id)


def _on_one_host(names: list[str]) -> bool:
    return number(names[3], 0) == number(names[1], 1)


def _from_mpi(maker: str, names: list[str], run_id: str) -> Job:
    rank_name, size_name, local_rank_name, _ = names
    _require((rank_name, size_name), f"Start with `mpiexec`, or unset {rank_name} and {size_name}.")
    rank, size = _rank_and_size(rank_name, size_name)
    host = LOOPBACK if _on_one_host(names) else None
    source = f"{maker}'s {rank_name} and {size_name}"
    return Job(source, rank, size, number(local_rank_name, 0), host, run_id=run_id)


def _in_slurm_step() -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, though it runs only once."""
    if step := variable("SLURM_STEP_ID"):
        return step.isdecimal() and int(step) < _SPECIAL_STEPS
    return bool(variable("SLURM_STEP_NUM_TASKS")) or number("SLURM_PROCID", 0) > 0


def _from_srun() -> Job | None:
    if not _in_slurm_step():
        return None
    # A step may use only part of its allocation.
    size_name = "SLURM_STEP_NUM_TASKS" if variable("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    _require(("SLURM_PROCID", size_name), "Start with `srun`, or unset Slurm's variables.")
    rank, size = _rank_and_size("SLURM_PROCID", size_name)
    lists = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    name = next(filter(variable, lists), lists[0])
    try:
        nodes = expand(variable(name))
    except ValueError as error:
        raise ValueError(f"In {name}: {error}") from None
    host = LOOPBACK if len(nodes) == 1 else next(iter(nodes), None)
    run_id = f"{variable('SLURM_JOB_ID')}.{variable('SLURM_STEP_ID')}"
    source = f"Slurm's SLURM_PROCID and {size_name}"
    return Job(source, rank, size, number("SLURM_LOCALID", 0), host, run_id=run_id)


def _refuse_idle_slurm_tasks() -> None:
    """Raise if this process, about to train alone, is one of several tasks that Slurm allocated."""
    name = "SLURM_STEP_NUM_TASKS" if _in_slurm_step() else "SLURM_NTASKS"
    tasks, per_node = number(name, number("SLURM_NTASKS", 1)), variable("SLURM_NTASKS_PER_NODE")
    alone = "To train alone, use `shoal run -n 1 train.py`."
    if tasks > 1:
        raise ValueError(
            f"Slurm allocated {tasks} tasks (SLURM_NTASKS), but `srun` did not start this process. "
            f"Use `srun python train.py`. {alone}"
        )
    if per_node.isdecimal() and int(per_node) > 1:
        raise ValueError(
            f"Slurm started 1 task (SLURM_NTASKS), but was asked for {per_node} a node "
            f"(SLURM_NTASKS_PER_NODE). Make --ntasks and --ntasks-per-node agree. {alone}"
        )


def _require(names: tuple[str, ...], repair: str) -> None:
    if unset := [name for name in names if not variable(name)]:
        raise ValueError(
            f"The environment describes only part of a job: it lacks {', '.join(unset)}. {repair}"
        )


def _rank_and_size(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = number(rank_name, 0), number(size_name, 1)
    if rank >= size:
        raise ValueError(
            f"{rank_name} is {rank}, but must be less than {size_name}, which is {size}."
        )
    return rank, size
