"""The benchmarks of one operation: collectives, loader and masks."""

import os
import shutil
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from typer import Option

from shoal import OneDeviceStrategy, ShoalError, Strategy
from shoal.bench.contenders import join_gloo
from shoal.bench.report import Comparisons, Results
from shoal.bench.runner import Cases, Runner, benchmark, on_cpus
from shoal.bench.timing import Contenders, Samples
from shoal.whole import draws

_SIZES = {"B": (4, 256), "KiB": (4, 64, 256), "MiB": (1, 4, 16, 64)}
_REPAIR = "Run `pip install mpi4py mpich`"
_BATCHES = 4


@benchmark(replicas=2, rounds=9, seconds=0.1)
def collectives(
    runner: Runner,
    max_bytes: Annotated[int, Option(min=4, help="The largest size to try.")] = 64 << 20,
    mpi: Annotated[bool, Option("--mpi", help="Add MPI. It needs mpi4py and mpiexec.")] = False,
) -> Results:
    """All-reduce of float32, beside Gloo and MPI."""
    title, launchers = f"All-reduce on {runner.replicas} replicas", []
    if mpi:
        version, mpiexec = find_mpi()
        # `-m mpi4py` aborts the job if a rank raises. Funneled, MPI takes no locks against threads.
        python = [sys.executable, "-m", "mpi4py", "-rc", "thread_level=funneled"]
        title, launchers = f"{title} ({version})", [[mpiexec, "-n", str(runner.replicas), *python]]
    cases = runner.launch(partial(_time_all_reduces, runner, max_bytes, mpi), launchers)
    return Comparisons(title, "size", cases)


def _time_all_reduces(runner: Runner, max_bytes: int, with_mpi: bool) -> dict[str, Samples]:
    if with_mpi:
        from mpi4py import MPI

        if (counted := MPI.COMM_WORLD.size) != runner.replicas:
            raise ShoalError(
                f"mpiexec started {runner.replicas} processes, but MPI counts {counted}: mpiexec "
                f"and mpi4py belong to different libraries. {_REPAIR} for a matching pair."
            )
    join_gloo(strategy := on_cpus())

    def contenders(nbytes: int) -> Contenders:
        tensor = torch.empty(nbytes // 4).fill_(0)  # Zeros stay finite, however often summed.
        calls = {"Shoal": partial[Any](strategy.all_reduce, tensor)}
        calls["Gloo"] = partial(dist.all_reduce, tensor)
        if with_mpi:  # With nothing left to look up or convert.
            message = (MPI.buffer(tensor.numpy()), tensor.numel(), MPI.FLOAT)
            calls["MPI"] = partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, message, MPI.SUM)
        return calls

    sizes = [(f"{n} {unit}", n << 10 * i) for i, unit in enumerate(_SIZES) for n in _SIZES[unit]]
    return runner.compare(strategy, ((name, contenders(n)) for name, n in sizes if n <= max_bytes))


def has_mpi() -> bool:
    try:
        return bool(find_mpi())
    except ShoalError as error:
        print(f"Leaving MPI out. {error}", file=sys.stderr)
        return False


def find_mpi() -> tuple[str, str]:
    """The library's name and version, and its mpiexec. Raises `ShoalError` if any is missing."""
    try:
        import mpi4py

        mpi4py.rc.initialize = False  # This process is no rank.
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The latter if mpi4py finds no library.
        reason = str(error).partition("\n")[0]
        raise ShoalError(f"MPI cannot be loaded through mpi4py: {reason}. {_REPAIR}.") from None
    # This environment's own comes first, since mpi4py prefers this environment's library.
    found = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if found is None:
        raise ShoalError(f"There is no mpiexec on the PATH. {_REPAIR}, or add your MPI's folder.")
    version = " ".join(MPI.Get_library_version().strip("\0").splitlines()[0].split())
    return version, os.path.abspath(found)


@dataclass(eq=False)
class _Slow(Dataset[Any]):
    length: int
    make_row: Callable[[int], Any]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.001)
        return self.make_row(index)


@benchmark(replicas=2, rounds=9)
def loader(runner: Runner, rows: Annotated[int, Option(min=1, help="In a batch.")] = 64) -> Results:
    """A pass over rows that take 1 ms each: `distribute(loader)` beside the plain loader."""

    def cases(strategy: Strategy) -> Cases:
        """Images stay split among replicas. Texts are exchanged, and padded by each."""
        images = _Slow(_BATCHES * rows, lambda index: (torch.zeros(3, 32, 32), index % 10))
        texts = _Slow(_BATCHES * rows, lambda index: torch.arange(64 + index % 64))
        pad = partial(pad_sequence, batch_first=True)
        for name, data, collate in ("images", images, None), ("padded text", texts, pad):
            plain = DataLoader(data, rows, True, collate_fn=collate)
            loaders = {"Shoal": strategy.distribute(plain), "plain": plain}
            yield name, {who: partial(deque, each, maxlen=0) for who, each in loaders.items()}

    title = f"Loading {_BATCHES} batches of {rows} rows on {runner.replicas} replicas"
    return Comparisons(title, "rows", runner.race(cases))


@benchmark(rounds=15, seconds=0.05)
def masks(runner: Runner) -> Results:
    """One replica's rows of one process's dropout mask, beside torch drawing just that many."""
    own = torch.empty(4, 1 << 16, device="cpu")

    def cases() -> Cases:
        for replicas in 2, 8, 16, 64:
            part = draws.DrawnRows(0, (len(own),) * replicas, 1, None)
            ours = partial(draws.fill, torch.ops.aten.bernoulli_.float, own, part, 0.9)
            yield str(replicas), {"Shoal": ours, "torch": partial(own.bernoulli_, 0.9)}

    with OneDeviceStrategy("cpu") as strategy:
        samples = runner.compare(strategy, cases())
    return Comparisons(f"A mask of {own.numel():,} elements a replica", "replicas", samples)
