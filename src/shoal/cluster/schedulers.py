"""What `srun`, `mpiexec` and their kin tell each process that they start."""

import os
from typing import NamedTuple

import psutil

from shoal.base.environment import number, variable
from shoal.cluster.addresses import LOOPBACK
from shoal.cluster.hosts import expand

BARE_RANKS = ("PALS_RANKID", "PMIX_RANK")  # Their launchers may put the job's size in no variable.

_SPECIAL_STEPS = 0xFFFFFFF0  # From here up are the ids of batch scripts and interactive shells.


class Scheduled(NamedTuple):
    """One of the processes that a scheduler started together."""

    source: str
    rank: int
    size: int
    local_rank: int | None
    host: str | None  # That of process 0, if the scheduler says.
    spans_hosts: bool  # False also where it does not say.
    run_id: str


class _Launcher(NamedTuple):
    """The names of a launcher's variables. Of several, the first that is set counts."""

    maker: str
    rank: str
    size: str
    local_rank: tuple[str, ...]
    local_size: tuple[str, ...]
    run_id: tuple[str, ...]

    def read(self) -> Scheduled:
        require_variables(
            (self.rank, self.size), f"Start with `mpiexec`, or unset {self.rank} and {self.size}."
        )
        rank, size = rank_and_size(self.rank, self.size)
        local_size = first_number(*self.local_size)
        return Scheduled(
            f"{self.maker}'s {self.rank} and {self.size}",
            rank,
            size,
            first_number(*self.local_rank),
            host=LOOPBACK if local_size == size else None,
            spans_hosts=local_size not in (None, size),
            run_id=next(filter(None, map(variable, self.run_id)), ""),
        )


def _prefixed(maker: str, prefix: str, *run_id: str) -> _Launcher:
    local = (f"{prefix}_LOCAL_RANK",), (f"{prefix}_LOCAL_SIZE",)
    return _Launcher(maker, f"{prefix}_RANK", f"{prefix}_SIZE", *local, run_id)


_OPEN_MPI = _prefixed("Open MPI", "OMPI_COMM_WORLD", "PMIX_NAMESPACE")
_MPICH = _Launcher(  # Intel MPI, Cray's PALS and Flux speak its protocol too.
    "MPICH",
    "PMI_RANK",
    "PMI_SIZE",
    ("MPI_LOCALRANKID", "PMI_LOCAL_RANK", "PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID"),
    ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"),
    ("PALS_APID", "FLUX_JOB_ID"),
)
_RARER = (
    _prefixed("MVAPICH", "MV2_COMM_WORLD"),
    _prefixed("jsrun", "JSM_NAMESPACE", "PMIX_NAMESPACE"),
    _Launcher(
        "Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", ("FLUX_TASK_LOCAL_ID",), (), ("FLUX_JOB_ID",)
    ),
)


def from_scheduler() -> Scheduled | None:
    # `mpiexec` comes first: inside an allocation, Slurm's variables describe only its daemons.
    if variable(_OPEN_MPI.rank) or variable(_OPEN_MPI.size):
        return _OPEN_MPI.read()
    return _from_mpich() or _from_srun()


def from_rarer_launcher() -> Scheduled | None:
    """These count only where nothing else describes a job, so they conflict with nothing."""
    return next(
        (each.read() for each in _RARER if variable(each.rank) and variable(each.size)), None
    )


def _from_mpich() -> Scheduled | None:
    if not variable(_MPICH.rank) and not variable(_MPICH.size):
        return None
    if in_slurm_step() and not variable("MPI_LOCALNRANKS"):  # `srun --mpi=pmi2` sets PMI_RANK.
        return None
    found = _MPICH.read()
    if found.run_id or found.host != LOOPBACK:
        return found
    # No variable tells MPICH's jobs apart, but on one host all ranks descend from one proxy.
    proxies = (p.pid for p in psutil.Process().parents() if "pmi_proxy" in p.name())
    return found._replace(run_id=str(next(proxies, os.getppid())))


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


def _from_srun() -> Scheduled | None:
    if not in_slurm_step():
        return None
    # A step may use only part of its allocation.
    size_name = "SLURM_STEP_NUM_TASKS" if variable("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    require_variables(("SLURM_PROCID", size_name), "Start with `srun`, or unset Slurm's variables.")
    rank, size = rank_and_size("SLURM_PROCID", size_name)
    nodes = slurm_nodes()
    return Scheduled(
        f"Slurm's SLURM_PROCID and {size_name}",
        rank,
        size,
        first_number("SLURM_LOCALID"),
        host=LOOPBACK if len(nodes) == 1 else next(iter(nodes), None),
        spans_hosts=len(nodes) > 1,
        run_id=f"{variable('SLURM_JOB_ID')}.{variable('SLURM_STEP_ID')}",
    )


def first_number(*names: str) -> int | None:
    """The value of the first of these variables that is set."""
    return next((number(name, 0) for name in names if variable(name)), None)


def require_variables(names: tuple[str, ...], repair: str) -> None:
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
