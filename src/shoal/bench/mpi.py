"""MPI as a contender, through mpi4py. Both are optional."""

import os
import pickle
import shutil
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from shoal.base.errors import ShoalError
from shoal.bench.jobs import running

T = TypeVar("T")

_DEADLINE_SECONDS = 3600.0
_REPAIR = "Run `pip install mpi4py mpich`"


def library_version() -> str:
    """The library's own name and version. Raises `ShoalError` without it, mpi4py or mpiexec."""
    try:
        import mpi4py

        mpi4py.rc.initialize = False  # This process is no rank.
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The latter if mpi4py finds no library.
        reason = str(error).partition("\n")[0]
        raise ShoalError(f"MPI cannot be loaded through mpi4py: {reason}. {_REPAIR}.") from None
    _find_mpiexec()
    return " ".join(MPI.Get_library_version().strip("\0").splitlines()[0].split())


def launch(fn: Callable[..., T], replicas: int, *args: Any) -> T:
    """Rank 0's result of `fn(*args)`, in a job that mpiexec starts."""
    worker = Path(__file__).parents[1] / "launcher" / "function_worker.py"
    # `-m mpi4py` aborts the job if a rank raises. Funneled, MPI takes no locks against threads.
    python = [sys.executable, "-m", "mpi4py", "-rc", "thread_level=funneled"]
    words = [_find_mpiexec(), "-n", str(replicas), *python, str(worker), "."]
    call = pickle.dumps(sys.path) + pickle.dumps((_run_rank, (replicas, fn, args)))
    with running(words, replicas, {"call": call}) as job:
        job.finish(_DEADLINE_SECONDS)
        result: T = pickle.loads((job.folder / "result").read_bytes())
    return result


def all_reduce(tensor: Tensor) -> Callable[[], None]:
    """A call that sums `tensor`, of float32, in place, with nothing left to look up or convert."""
    from mpi4py import MPI

    message = (MPI.buffer(tensor.numpy()), tensor.numel(), MPI.FLOAT)
    return partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, message, MPI.SUM)


def _run_rank(replicas: int, fn: Callable[..., object], args: tuple[Any, ...]) -> None:
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != replicas:
        raise ShoalError(
            f"mpiexec started {replicas} processes, but MPI counts {MPI.COMM_WORLD.size}: mpiexec "
            f"and mpi4py belong to different libraries. {_REPAIR} for a pair that match."
        )
    result = fn(*args)
    if MPI.COMM_WORLD.rank == 0:
        Path("result").write_bytes(pickle.dumps(result))


def _find_mpiexec() -> str:
    """This environment's own comes first, since mpi4py prefers this environment's library."""
    found = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if found is None:
        raise ShoalError(f"There is no mpiexec on the PATH. {_REPAIR}, or add your MPI's folder.")
    return os.path.abspath(found)
