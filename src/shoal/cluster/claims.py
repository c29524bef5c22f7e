"""A process's place in a job, and what `srun`, `mpiexec` and their kin claim it to be."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil

from shoal.base.environment import number, variable
from shoal.cluster.addresses import LOOPBACK
from shoal.cluster.hosts import expand
from shoal.cluster.spec import TRAINING_JOBS, ClusterSpec, Task

BARE_RANKS = ("PALS_RANKID", "PMIX_RANK")  # Their launchers may put the job's size in no variable.

_SPECIAL_STEPS = 0xFFFFFFF0  # From here up are the ids of batch scripts and interactive shells.


@dataclass(frozen=True)
class Job:
    source: str = "no launcher, scheduler or cluster"
    rank: int = 0
    size: int = 1
    local_rank: int | None = 0  # Among the processes on its host. None if nothing says.
    host: str | None = None  # Where the job's store listens. None: unknown, or torch.distributed's.
    port: int = 0
    cluster: ClusterSpec | None = None
    task: Task | None = None
    run_id: str = ""  # The same in all of the job's processes, and in no other job's.
    spans_hosts: bool = False  # False also where nothing says.

    def __str__(self) -> str:
        return f"process {self.rank} of {self.size} by {self.source}"

    @property
    def trains(self) -> bool:
        """False on a cluster's `ps` and `evaluator` tasks, each of which is a job of one."""
        return self.task is None or self.task.type in TRAINING_JOBS


class _Launcher(NamedTuple):
    """The names of a launcher's variables. Of several, the first that is set counts."""

    maker: str
    rank: str
    size: str
    local_rank: list[str]
    local_size: list[str]
    run_id: list[str]

    def claim(self, repair: str = "") -> Job:
        repair = repair or f"Start with `mpiexec`, or unset {self.rank} and {self.size}."
        require_variables([self.rank, self.size], repair)
        rank, size = rank_and_size(self.rank, self.size)
        local_size = first_number(*self.local_size)
        return Job(
            f"{self.maker}'s {self.rank} and {self.size}",
            rank,
            size,
            first_number(*self.local_rank),
            host=LOOPBACK if local_size == size else None,
            spans_hosts=local_size not in (None, size),
            run_id=next(filter(None, map(variable, self.run_id)), ""),
        )


def _prefixed(maker: str, prefix: str, *run_id: str) -> _Launcher:
    local = [f"{prefix}_LOCAL_RANK"], [f"{prefix}_LOCAL_SIZE"]
    return _Launcher(maker, f"{prefix}_RANK", f"{prefix}_SIZE", *local, [*run_id])


_OPEN_MPI = _prefixed("Open MPI", "OMPI_COMM_WORLD", "PMIX_NAMESPACE")
_MPICH = _Launcher(  # Intel MPI, Cray's PALS and Flux speak its protocol too.
    "MPICH",
    "PMI_RANK",
    "PMI_SIZE",
    ["MPI_LOCALRANKID", "PMI_LOCAL_RANK", "PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID"],
    ["MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"],
    ["PALS_APID", "FLUX_JOB_ID"],
)
_RARER = (
    _prefixed("MVAPICH", "MV2_COMM_WORLD"),
    _prefixed("jsrun", "JSM_NAMESPACE", "PMIX_NAMESPACE"),
    _Launcher(
        "Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", ["FLUX_TASK_LOCAL_ID"], [], ["FLUX_JOB_ID"]
    ),
)


def from_scheduler() -> Job | None:
    # `mpiexec` comes first: inside an allocation, Slurm's variables describe only its daemons.
    if variable(_OPEN_MPI.rank) or variable(_OPEN_MPI.size):
        return _OPEN_MPI.claim()
    is_mpich = variable(_MPICH.rank) or variable(_MPICH.size)
    # `srun --mpi=pmi2` sets PMI_RANK too.
    if in_slurm_step() and not (is_mpich and variable("MPI_LOCALNRANKS")):
        return _from_srun()
    if not is_mpich:
        return None
    job = _MPICH.claim()
    if job.run_id or job.host != LOOPBACK:
        return job
    # No variable tells MPICH's jobs apart, but on one host all ranks descend from one proxy.
    proxies = (p.pid for p in psutil.Process().parents() if "pmi_proxy" in p.name())
    return replace(job, run_id=str(next(proxies, os.getppid())))


def from_rarer_launcher() -> Job | None:
    """These count only where nothing else describes a job, so they conflict with nothing."""
    present = (each for each in _RARER if variable(each.rank) and variable(each.size))
    return next((each.claim() for each in present), None)


def in_slurm_step() -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, though it runs only once."""
    if step := variable("SLURM_STEP_ID"):
        return step.isdecimal() and int(step) < _SPECIAL_STEPS
    return bool(variable("SLURM_STEP_NUM_TASKS")) or number("SLURM_PROCID", 0) > 0


def slurm_nodes() -> list[str]:
    """Those of this step, or else of the allocation."""
    lists = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    name = next(filter(variable, lists), lists[0])
    try:
        return expand(variable(name))
    except ValueError as error:
        raise ValueError(f"In {name}: {error}") from None


def _from_srun() -> Job:
    # A step may use only part of its allocation.
    size = "SLURM_STEP_NUM_TASKS" if variable("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    srun, nodes = _Launcher("Slurm", "SLURM_PROCID", size, ["SLURM_LOCALID"], [], []), slurm_nodes()
    return replace(
        srun.claim("Start with `srun`, or unset Slurm's variables."),
        host=LOOPBACK if len(nodes) == 1 else next(iter(nodes), None),
        spans_hosts=len(nodes) > 1,
        run_id=f"{variable('SLURM_JOB_ID')}.{variable('SLURM_STEP_ID')}",
    )


def first_number(*names: str) -> int | None:
    """The value of the first of these variables that is set."""
    return next((number(name, 0) for name in names if variable(name)), None)


def require_variables(names: list[str], repair: str) -> None:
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
