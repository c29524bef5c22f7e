"""The variables that Slurm's `srun`, and the `mpiexec` of Open MPI and of MPICH, set."""

import os

import psutil

from shoal.base.environment import number, variable
from shoal.cluster.addresses import LOOPBACK
from shoal.cluster.claims import Claim, rank_and_size, require
from shoal.cluster.nodelist import expand

_SPECIAL_STEPS = 0xFFFFFFF0  # From here up are the ids of batch scripts and interactive shells.


def from_scheduler() -> Claim | None:
    """`mpiexec` comes first: inside an allocation, Slurm's variables describe only its daemons."""
    return _from_open_mpi() or _from_mpich() or _from_srun()


def refuse_idle_slurm_tasks() -> None:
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


def _from_open_mpi() -> Claim | None:
    names = [f"OMPI_COMM_WORLD_{end}" for end in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    if not any(map(variable, names[:2])):
        return None
    return _from_mpi("Open MPI", names, variable("PMIX_NAMESPACE"))


def _from_mpich() -> Claim | None:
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


def _from_mpi(maker: str, names: list[str], run_id: str) -> Claim:
    rank_name, size_name, local_rank_name, _ = names
    require((rank_name, size_name), f"Start with `mpiexec`, or unset {rank_name} and {size_name}.")
    rank, size = rank_and_size(rank_name, size_name)
    host = LOOPBACK if _on_one_host(names) else None
    source = f"{maker}'s {rank_name} and {size_name}"
    return Claim(source, rank, size, number(local_rank_name, 0), host, run_id=run_id)


def _in_slurm_step() -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, though it runs only once."""
    if step := variable("SLURM_STEP_ID"):
        return step.isdecimal() and int(step) < _SPECIAL_STEPS
    return bool(variable("SLURM_STEP_NUM_TASKS")) or number("SLURM_PROCID", 0) > 0


def _from_srun() -> Claim | None:
    if not _in_slurm_step():
        return None
    # A step may use only part of its allocation.
    size_name = "SLURM_STEP_NUM_TASKS" if variable("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    require(("SLURM_PROCID", size_name), "Start with `srun`, or unset Slurm's variables.")
    rank, size = rank_and_size("SLURM_PROCID", size_name)
    lists = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    name = next(filter(variable, lists), lists[0])
    try:
        nodes = expand(variable(name))
    except ValueError as error:
        raise ValueError(f"In {name}: {error}") from None
    host = LOOPBACK if len(nodes) == 1 else next(iter(nodes), None)
    run_id = f"{variable('SLURM_JOB_ID')}.{variable('SLURM_STEP_ID')}"
    source = f"Slurm's SLURM_PROCID and {size_name}"
    return Claim(source, rank, size, number("SLURM_LOCALID", 0), host, run_id=run_id)
