"""Refusing a job that is about to train apart from the hosts or processes that were meant for it.

Nothing else would show it: each part trains well by itself, on all of the data.
"""

import json
from collections.abc import Callable

from shoal.base.environment import may_train_alone, number, variable
from shoal.cluster import claims
from shoal.cluster.text import TooLargeError, read_text

_MEANT = "Or, to let it go on as it is, set SHOAL_TRAIN_ALONE=1."
_ALONE = "To train alone, use `shoal run -n 1 train.py`."
_LIST_HOSTS = "run `shoal run --hosts a:4,b:4 train.py` on each"
_NAME_THIS_HOST = "If one host is meant, say so with `shoal run --hosts localhost:N train.py`."


def refuse_idle_slurm_tasks() -> None:
    """Raise if this process, about to train alone, is one of several tasks that Slurm allocated."""
    name = "SLURM_STEP_NUM_TASKS" if claims.in_slurm_step() else "SLURM_NTASKS"
    tasks, per_node = number(name, number("SLURM_NTASKS", 1)), variable("SLURM_NTASKS_PER_NODE")
    if tasks > 1:
        _refuse(
            f"Slurm allocated {tasks} tasks (SLURM_NTASKS), but `srun` did not start this process. "
            f"Use `srun python train.py`. {_ALONE}"
        )
    if per_node.isdecimal() and int(per_node) > 1:
        _refuse(
            f"Slurm started 1 task (SLURM_NTASKS), but was asked for {per_node} a node "
            f"(SLURM_NTASKS_PER_NODE). Make --ntasks and --ntasks-per-node agree. {_ALONE}"
        )


def refuse_pod_without_launcher(size: int) -> None:
    """Kubeflow's RANK counts pods, but its WORLD_SIZE counts the processes that they will start."""
    per_pod, pods = variable("PET_NPROC_PER_NODE"), variable("PET_NNODES")
    is_several = per_pod.isdecimal() and int(per_pod) > 1  # It may be "auto", which counts as 1.
    if is_several and size > 1 and str(size) != pods and not variable("LOCAL_RANK"):
        raise ValueError(
            f"Kubeflow expects {per_pod} processes in each pod (PET_NPROC_PER_NODE), but no "
            "launcher started this one (LOCAL_RANK is unset), so the others would never come. Make "
            "the pods' command `torchrun train.py`, or set the job's `nprocPerNode` to 1."
        )


def refuse_training_alone() -> None:
    """For a process to which nothing has given a place in a job."""
    if problem := _other_processes() or _other_copies() or _idle_hosts():
        _refuse(problem)


def refuse_one_host_of_several(replicas: int) -> None:
    """For a launcher that knows of no other host. To ask it for one replica is to mean one."""
    if problem := _other_copies() or (replicas > 1 and (_idle_hosts() or _other_processes())):
        _refuse(problem)


def _refuse(problem: str) -> None:
    if not may_train_alone():
        raise ValueError(f"{problem} {_MEANT}")


def _other_processes() -> str:
    """A launcher started several, but has not said enough for them to meet."""
    if (started := claims.from_rarer_launcher()) and started.size > 1:
        return (
            f"This is {started}, but nothing says where process 0 is, so each would train alone. "
            f"Set MASTER_ADDR to its host in every process. {_ALONE}"
        )
    for name in filter(variable, claims.BARE_RANKS):
        if variable(name) != "0" or variable("PALS_LOCAL_SIZE") not in ("", "1"):
            return (
                f"A launcher started several processes ({name} is {variable(name)} here) without "
                "saying how many, so each would train alone. Tell them all: `mpiexec -n 8 env "
                f"WORLD_SIZE=8 MASTER_ADDR=node1 MASTER_PORT=29500 python train.py`. {_ALONE}"
            )
    return ""


def _other_copies() -> str:
    """A platform runs the same command on each of several hosts."""
    found = _several(
        ("Kubeflow", "PET_NNODES", lambda text: int(text.partition(":")[0])),  # Or "fewest:most".
        ("SageMaker", "SM_HOSTS", lambda text: len(json.loads(text))),
        ("AWS Batch", "AWS_BATCH_JOB_NUM_NODES", int),
    )
    if found:
        return (
            f"{found}, but this one would train apart from the others. To make them one job, "
            f"{_LIST_HOSTS}, or use `torchrun --nnodes`. {_NAME_THIS_HOST}"
        )
    # Inside a worker of torchrun or `shoal run`, these describe a job that has already formed.
    size = "" if variable("TORCHELASTIC_USE_AGENT_STORE") else variable("WORLD_SIZE")
    is_only_pod = variable("PET_NNODES") == "1"  # Its WORLD_SIZE counts what this launcher starts.
    if variable("RANK") and size.isdecimal() and int(size) > 1 and not is_only_pod:
        return (
            f"This launcher is itself process {variable('RANK')} of {size} (RANK and WORLD_SIZE), "
            "as in a Kubeflow pod, but its replicas would train apart from the others'. To make "
            f"them one job, start plain `python train.py`, or {_LIST_HOSTS}. {_NAME_THIS_HOST}"
        )
    return ""


def _idle_hosts() -> str:
    """A batch script runs on the first of its hosts. In a shell, one process is no mistake."""
    if variable("SLURM_JOB_ID") or variable("SLURM_PROCID"):
        # The shell of `salloc` has no SLURM_PROCID, or else a step's id too.
        is_batch = variable("SLURM_PROCID") and not variable("SLURM_STEP_ID")
        if not is_batch or claims.in_slurm_step() or variable("SLURM_NTASKS") == "1":
            return ""
        nodes = claims.first_number("SLURM_JOB_NUM_NODES", "SLURM_NNODES")
        nodes = nodes or len(claims.slurm_nodes())
        found, starter = f"Slurm gave this job {nodes} nodes" if nodes > 1 else "", "srun"
    elif variable("PBS_ENVIRONMENT") == "PBS_INTERACTIVE" or variable("LSB_INTERACTIVE"):
        return ""
    else:
        starter = "mpiexec"
        found = _several(
            ("PBS", "PBS_NODEFILE", lambda path: len(set(read_text(path).split()))),
            ("LSF", "LSB_MCPU_HOSTS", lambda text: len(set(text.split()[::2]))),  # "a 4 b 4"
            ("LSF", "LSB_HOSTS", lambda text: len(set(text.split()))),
            ("Grid Engine", "PE_HOSTFILE", lambda path: len(read_text(path).strip().split("\n"))),
        )
    return found and (
        f"{found}, but it would train on this one alone. Start it with `{starter} python "
        f"train.py`, or {_LIST_HOSTS}. {_NAME_THIS_HOST}"
    )


def _several(*sources: tuple[str, str, Callable[[str], int]]) -> str:
    """Word the first (platform, variable, how to count its hosts) that has more than one."""
    for platform, name, count in sources:
        try:
            if variable(name) and (hosts := count(variable(name))) > 1:
                return f"{platform} gave this job {hosts} hosts ({name})"
        except TooLargeError:  # Even with a line for each core, one host's list is far shorter.
            return f"{platform} gave this job a list of hosts that is over 1 MB ({name})"
        except (ValueError, TypeError, RecursionError):  # The name may mean something else here.
            continue
    return ""
