"""`shoal bench collectives`. MPI takes part through mpi4py, and both are optional."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import torch.distributed as dist
import typer

from shoal import MultiWorkerMirroredStrategy, ShoalError, launch
from shoal.bench import jobs
from shoal.bench.contenders import join_gloo, leaving_torch_group
from shoal.bench.options import Replicas, Rounds, Seconds
from shoal.bench.report import Chart, Comparisons
from shoal.bench.timing import Samples, compare

_SIZES = {"B": (4, 256), "KiB": (4, 64, 256), "MiB": (1, 4, 16, 64)}
_REPAIR = "Run `pip install mpi4py mpich`"


def collectives(
    replicas: Replicas = 2,
    rounds: Rounds = 9,
    seconds: Seconds = 0.1,
    max_bytes: Annotated[int, typer.Option(min=4, help="The largest size to try.")] = 64 << 20,
    with_mpi: Annotated[
        bool, typer.Option("--mpi", help="Add MPI. It needs mpi4py and mpiexec.")
    ] = False,
) -> Chart:
    """All-reduce of float32, beside Gloo and MPI."""
    title = f"All-reduce on {replicas} replicas"
    measure = partial(_measure, replicas, max_bytes, rounds, seconds, with_mpi)
    if not with_mpi:
        return Comparisons(title, "size", launch(measure, replicas)[0]).show()
    title += f" ({mpi_version()})"
    # `-m mpi4py` aborts the job if a rank raises. Funneled, MPI takes no locks against threads.
    python = [sys.executable, "-m", "mpi4py", "-rc", "thread_level=funneled"]
    words = [_find_mpiexec(), "-n", str(replicas), *python]
    return Comparisons(title, "size", jobs.call([words], replicas, measure)).show()


@leaving_torch_group()
def _measure(
    replicas: int, max_bytes: int, rounds: int, seconds: float, with_mpi: bool
) -> dict[str, Samples]:
    if with_mpi:
        from mpi4py import MPI

        if MPI.COMM_WORLD.size != replicas:
            raise ShoalError(
                f"mpiexec started {replicas} processes, but MPI counts {MPI.COMM_WORLD.size}: "
                f"mpiexec and mpi4py belong to different libraries. {_REPAIR} for a matching pair."
            )
    strategy = MultiWorkerMirroredStrategy(["cpu"])
    join_gloo(strategy)

    def compare_at(nbytes: int) -> Samples:
        tensor = torch.empty(nbytes // 4).fill_(0)  # Zeros stay finite, however often summed.
        calls: dict[str, Callable[[], object]] = {
            "Shoal": partial(strategy.all_reduce, tensor),
            "Gloo": partial(dist.all_reduce, tensor),
        }
        if with_mpi:  # With nothing left to look up or convert.
            message = (MPI.buffer(tensor.numpy()), tensor.numel(), MPI.FLOAT)
            calls["MPI"] = partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, message, MPI.SUM)
        return compare(strategy, calls, rounds, seconds)

    return {
        f"{size} {unit}": compare_at(nbytes)
        for power, (unit, sizes) in enumerate(_SIZES.items())
        for size in sizes
        if (nbytes := size * 1024**power) <= max_bytes
    }


def has_mpi() -> bool:
    try:
        return bool(mpi_version())
    except ShoalError as error:
        print(f"Leaving MPI out. {error}", file=sys.stderr)
        return False


def mpi_version() -> str:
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


def _find_mpiexec() -> str:
    """This environment's own comes first, since mpi4py prefers this environment's library."""
    found = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if found is None:
        raise ShoalError(f"There is no mpiexec on the PATH. {_REPAIR}, or add your MPI's folder.")
    return os.path.abspath(found)
