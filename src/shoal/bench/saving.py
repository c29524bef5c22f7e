"""`shoal bench save` and `shoal bench checkpoints`."""

import gc
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable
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


def checkpoints(
    replicas: Annotated[int, typer.Option("-n", "--replicas", min=1, help="Processes.")] = 1,
    rounds: Rounds = 9,
    layers: Annotated[int, typer.Option(min=1, help="Each has 8 tensors, with Adam's.")] = 200,
    kept: Annotated[int, typer.Option(min=1, help="Steps in the full folder.")] = 1000,
    shard: Annotated[bool, typer.Option(help="Shard the model.")] = False,
) -> Chart:
    """The CPU time of a save and a restore, with ten times the layers and with many steps kept."""
    cases = launch(_measure_growth, replicas, (rounds, layers, kept, shard))[0]
    return Comparisons(f"The chief's CPU time on {replicas} replicas", "call", cases).show()


def _measure_growth(rounds: int, layers: int, kept: int, shard: bool) -> dict[str, Samples]:
    strategy, steps = MultiWorkerMirroredStrategy(["cpu"]), itertools.count(kept + 1)

    def filled(folder: Path, layers: int, keep: int) -> Checkpointer:
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
        model = strategy.distribute(model, shard=shard)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(8, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpointer = Checkpointer(strategy, folder, keep=keep, m=model, o=optimizer)
        checkpointer.save(keep)
        for step in range(1, keep) if strategy.is_chief else ():  # Far quicker than saving each.
            saved, copy = folder / f"step-{keep:09d}", folder / f"step-{step:09d}"
            shutil.copytree(saved, copy, copy_function=os.link)
        return checkpointer

    def cpu_seconds(call: Callable[[], object]) -> float:
        gc.collect()  # Or one case would pay for another's garbage.
        strategy.barrier()
        start = time.process_time()
        call()
        return time.process_time() - start

    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as own:
        root = Path(strategy.broadcast(own))
        cases = {
            f"{layers} layers": filled(root / "usual", layers, 1),
            f"{10 * layers} layers": filled(root / "deep", 10 * layers, 1),
            f"{kept} steps kept": filled(root / "full", layers, kept),
        }
        saves = take_turns(cases, rounds, lambda c: cpu_seconds(lambda: cases[c].save(next(steps))))
        restores = take_turns(cases, rounds, lambda c: cpu_seconds(cases[c].restore))
    return {"save": saves, "restore": restores}
