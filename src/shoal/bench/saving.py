"""`shoal bench save`."""

import itertools
import tempfile
import time
from pathlib import Path
from typing import Annotated

import psutil
import torch
import typer
from torch import nn

from shoal import Checkpointer, MultiWorkerMirroredStrategy, launch
from shoal.bench.options import Rounds
from shoal.bench.report import Chart, Comparisons
from shoal.bench.timing import Contenders, Samples, take_turns

_TENSOR_BYTES = 1 << 22


def save(
    replicas: Annotated[int, typer.Option("-n", "--replicas", min=1, help="Processes.")] = 2,
    rounds: Rounds = 9,
    megabytes: Annotated[int, typer.Option(min=1, help="Of weights and Adam's state.")] = 1000,
    folder: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="On the disk to write to.")
    ] = Path(),
) -> Chart:
    """How long a checkpoint holds training, beside torch.save."""
    samples, copies = launch(_measure, replicas, (megabytes * 10**6, rounds, folder))[0]
    chart = Comparisons(
        f"A save on {replicas} replicas", "state", {f"{megabytes} MB": samples}
    ).show()
    print(f"Saving in the background added {copies:.2f} copies of the state to peak memory.")
    return chart


def _measure(nbytes: int, rounds: int, folder: Path) -> tuple[Samples, float]:
    """How long each way of saving holds training; and the copies that a background save needs.

    Each writes a new file and drops an old one, outside the time where it can. Only Shoal flushes.
    """
    strategy, process = MultiWorkerMirroredStrategy(["cpu"]), psutil.Process()
    count = max(1, round(nbytes / 3 / _TENSOR_BYTES))  # Adam keeps two more of each.
    model = nn.ParameterList([torch.randn(_TENSOR_BYTES // 4) for _ in range(count)])
    model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters(), fused=True))
    torch.stack([parameter.sum() for parameter in model]).sum().backward()
    optimizer.step()

    with tempfile.TemporaryDirectory(prefix="shoal-bench-", dir=folder) as own:
        root, steps = Path(strategy.broadcast(own)), itertools.count(1)
        behind, blocking = (
            Checkpointer(strategy, root / str(b), keep=1, background=b, m=model, o=optimizer)
            for b in (True, False)
        )

        def save_with_torch() -> None:
            if strategy.is_chief:
                torch.save([model.state_dict(), optimizer.state_dict()], root / "torch.pt")

        contenders: Contenders = {
            "background": lambda: behind.save(next(steps)),
            "torch.save": save_with_torch,
            "blocking": lambda: blocking.save(next(steps)),
        }

        def hold(who: str) -> float:
            strategy.barrier()
            start = time.perf_counter()
            contenders[who]()
            strategy.barrier()
            seconds = time.perf_counter() - start
            behind.wait()
            (root / "torch.pt").unlink(missing_ok=True)
            return seconds

        hold("blocking")  # This maps the optimizer's state, which counts as memory.
        before = process.memory_info().rss
        samples = take_turns(contenders, rounds, hold)
        peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        grown = strategy.reduce("sum", 1024 * int(peak_kib) - before)
    return samples, grown / (3 * count * _TENSOR_BYTES)
