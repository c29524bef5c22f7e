"""This process's place in a job, from its arguments, its launcher and its scheduler.

Each of these sources may claim a `Job` for the process, and `find_job` reconciles the claims.
"""

import zlib
from dataclasses import replace

import torch.distributed as dist

from shoal.base.environment import launcher_reports_lost, number, variable
from shoal.cluster import addresses, allocation, claims
from shoal.cluster.addresses import DEFAULT_PORT, LOOPBACK, is_loopback, port_number
from shoal.cluster.claims import Job
from shoal.cluster.spec import TRAINING_JOBS, ClusterLike, ClusterSpec, TaskLike, find_task
from shoal.cluster.text import parse_json

_DERIVED_PORTS = range(20000, 29400)  # Below torchrun's, and those that the system hands out.


def find_job(cluster: ClusterLike | None = None, task: TaskLike | None = None) -> Job:
    """The job that this process was started in; a job of one if nothing says otherwise.

    Raises `ValueError` if the settings are incomplete, if two of them disagree, or if this process
    would train apart from others that were meant for the job.
    """
    declared = _from_cluster(cluster, task)
    spec, own = (declared.cluster, declared.task) if declared else (None, None)
    if declared and not declared.trains:
        return declared
    if dist.is_available() and dist.is_initialized():
        rank, size, source = dist.get_rank(), dist.get_world_size(), "torch.distributed"
        # A scheduler's variables may describe launchers here, so they give no local rank.
        local_rank = claims.first_number("LOCAL_RANK")
        job = Job(source, rank, size, local_rank, cluster=spec, task=own)
        _require_agreement([job, declared or job])
        return job

    launched = _from_torchrun()
    scheduled = claims.from_scheduler()
    if scheduled and (launched or declared):
        # A scheduler may start one launcher a host, or one task that then starts the others.
        starts_launchers = launched and scheduled.size == number("GROUP_WORLD_SIZE", 0)
        # It may also start all of a cluster's tasks, and not only those that train.
        starts_tasks = not launched and spec and scheduled.size == sum(map(len, spec.values()))
        if scheduled.size == 1 or starts_launchers or starts_tasks:
            scheduled = None
    places = [claim for claim in (launched, declared, scheduled) if claim]
    _require_agreement(places)
    if not launched and not declared and (not scheduled or scheduled.size == 1):
        allocation.refuse_idle_slurm_tasks()
    if not places:
        rarer = claims.from_rarer_launcher()
        if not rarer or not (rarer.size == 1 or rarer.host or variable("MASTER_ADDR")):
            allocation.refuse_training_alone()
            return Job()
        places = [rarer]
    first = places[0]
    is_torchrun = launched and not launcher_reports_lost()  # `shoal run` looks for itself.
    if is_torchrun and variable("GROUP_WORLD_SIZE") == "1":
        allocation.refuse_one_host_of_several(first.size)
    if first.size == 1:
        return Job(first.source, cluster=spec, task=own)
    host, port = _meeting_place(first)
    return replace(
        first,
        local_rank=next((c.local_rank for c in places if c.local_rank is not None), None),
        host=host,
        port=port,
        cluster=spec,
        task=own,
        spans_hosts=any(claim.spans_hosts for claim in places),
    )


def _require_agreement(places: list[Job]) -> None:
    if len({(claim.rank, claim.size) for claim in places}) > 1:
        raise ValueError(
            f"The job's settings conflict: this is {', but '.join(map(str, places))}. Start the "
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
    """torchrun's variables, which `shoal run` and Kubeflow set too."""
    if not variable("RANK") and not variable("WORLD_SIZE"):
        return None
    name = next(filter(variable, ("RANK", *claims.BARE_RANKS)), "RANK")
    if (number(name, 0), number("WORLD_SIZE", 0)) != (0, 1):
        claims.require_variables(
            [name, "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"],
            "Start with `shoal run` or `torchrun`, or unset RANK and WORLD_SIZE to train alone.",
        )
    rank, size = claims.rank_and_size(name, "WORLD_SIZE")
    allocation.refuse_pod_without_launcher(size)
    # Kubeflow's operator gives no local size, but has a pod for each rank and names the first so.
    is_pod = bool(variable("KUBERNETES_SERVICE_HOST")) and variable("HOSTNAME").endswith("master-0")
    spans_hosts = number("LOCAL_WORLD_SIZE", 1 if is_pod else size) < size
    local_rank = claims.first_number("LOCAL_RANK")
    return Job(f"{name} and WORLD_SIZE", rank, size, local_rank, spans_hosts=spans_hosts)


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
