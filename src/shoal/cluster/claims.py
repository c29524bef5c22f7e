"""What each way of starting a job says about this process's place in it."""

from dataclasses import dataclass

from shoal.base.environment import number, variable
from shoal.cluster.addresses import LOOPBACK, is_loopback, require_reachable, split_address
from shoal.cluster.spec import TRAINING_JOBS, ClusterLike, ClusterSpec, Task, TaskLike, find_task
from shoal.cluster.text import parse_json


@dataclass(frozen=True)
class Claim:
    """The rank and size that one source, such as TF_CONFIG or Slurm, gives this process."""

    source: str
    rank: int
    size: int
    local_rank: int
    host: str | None = None  # Where the job meets, as far as this source knows.
    port: int = 0
    run_id: str = ""  # The same in all of the job's processes, and in no other job's.
    cluster: ClusterSpec | None = None
    task: Task | None = None

    def __str__(self) -> str:
        return f"process {self.rank} of {self.size} by {self.source}"


def require(names: tuple[str, ...], repair: str) -> None:
    if unset := [name for name in names if not variable(name)]:
        raise ValueError(
            f"The environment describes only part of a job: it lacks {', '.join(unset)}. {repair}"
        )


def rank_and_size(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = number(rank_name, 0), number(size_name, 1)
    if rank >= size:
        raise ValueError(
            f"{rank_name} is {rank}, but must be less than {size_name}, which is {size}."
        )
    return rank, size


def from_torchrun() -> Claim | None:
    """torchrun's variables, which `shoal run` sets too."""
    if not variable("RANK") and not variable("WORLD_SIZE"):
        return None
    if (number("RANK", 0), number("WORLD_SIZE", 0)) != (0, 1):
        require(
            ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
            "Start with `shoal run` or `torchrun`, or unset RANK and WORLD_SIZE to train alone.",
        )
    rank, size = rank_and_size("RANK", "WORLD_SIZE")
    return Claim("RANK and WORLD_SIZE", rank, size, number("LOCAL_RANK", rank))


def from_cluster(cluster: ClusterLike | None, task: TaskLike | None) -> Claim | None:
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


def _place(source: str, jobs: ClusterLike, named: object) -> Claim:
    cluster = ClusterSpec(jobs)
    if not (workers := cluster.workers):
        raise ValueError(f"{cluster} has no task to train on. Add a 'chief' or a 'worker' job.")
    task = find_task(cluster, named)
    if task.type not in TRAINING_JOBS:
        return Claim(source, 0, 1, 0, cluster=cluster, task=task)
    rank = workers.index(task)
    places = [split_address(cluster[kind][index]) for kind, index in workers]
    require_reachable([host for host, _ in places])
    machines = [LOOPBACK if is_loopback(host) else host for host, _ in places]
    host, port = places[0]
    if len(set(machines)) == 1 and not is_loopback(host):
        host = LOOPBACK
    local_rank = machines[:rank].count(machines[rank])
    return Claim(source, rank, len(workers), local_rank, host, port, cluster=cluster, task=task)
