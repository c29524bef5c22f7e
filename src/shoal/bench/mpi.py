"""MPI as a contender, through mpi4py. Both are optional."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from torch import Tensor

from shoal import ShoalError
from shoal.bench import jobs

T = TypeVar("T")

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


def launch(fn: Callable[[], T], replicas: int) -> T:
    """The result of `fn` in a job that mpiexec starts."""
    # `-m mpi4py` aborts the job if a rank raises. Funneled, MPI takes no locks against threads.
    python = [sys.executable, "-m", "mpi4py", "-rc", "thread_level=funneled"]
    words = [_find_mpiexec(), "-n", str(replicas), *python]
    return jobs.call([words], replicas, partial(_run_rank, replicas, fn))


def all_reduce(tensor: Tensor) -> Callable[[], None]:
    """A call that sums `tensor`, of float32, in place, with nothing left to look up or convert."""
    from mpi4py import MPI

    message = (MPI.buffer(tensor.numpy()), tensor.numel(), MPI.FLOAT)
    return partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, message, MPI.SUM)


def _run_rank(replicas: int, fn: Callable[[], T]) -> T:
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != replicas:
        raise ShoalError(
            f"mpiexec started {replicas} processes, but MPI counts {MPI.COMM_WORLD.size}: mpiexec "
            f"and mpi4py belong to different libraries. {_REPAIR} for a pair that match."
        )
    return fn()


def _find_mpiexec() -> str:
    """This environment's own comes first, since mpi4py prefers this environment's library."""
    found = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if found is None:
        raise ShoalError(f"There is no mpiexec on the PATH. {_REPAIR}, or add your MPI's folder.")
    return os.path.abspath(found)
